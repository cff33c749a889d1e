import numpy as np
import pytest
from scipy.stats import entropy
from support.classifiers import simulate_classifier_outputs

from sysuq_ros import normalised_entropy, softmax
from sysuq_ros.conformal.probabilities import fit_temperature


def test_fit_temperature_recovers_logit_scale():
    rows, labels = simulate_classifier_outputs(20_000)
    assert fit_temperature(softmax(2.5 * np.log(rows)), labels) == pytest.approx(2.5, rel=0.03)


def test_normalised_entropy_matches_scipy():
    rows, _ = simulate_classifier_outputs(20_000)
    np.testing.assert_allclose(normalised_entropy(rows), entropy(rows, base=5, axis=1))
