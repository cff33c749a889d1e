import numpy as np
import pytest

from sysuq_ros import Tracker
from sysuq_ros.evaluation.tuning_box_correction import fit_box_correction
from sysuq_ros.inference.settings import RUNWAY_TUNED
from sysuq_ros.tracking.fitted_tracker import FittedTracker


def simulate_pairs(width_ratios):
    """Return a recording for each ratio, whose true boxes are wider by it, and lower by a tenth of their height."""
    rng = np.random.default_rng(0)
    pairs = []
    for ratio in width_ratios:
        centres, sides = rng.uniform(0, 500, (200, 2)), rng.uniform(20, 80, (200, 2))
        true_centres, true_sides = centres + sides * (0, 0.1 * (ratio != 1)), sides * (ratio, 1)
        true_corners = np.hstack((true_centres - true_sides / 2, true_centres + true_sides / 2))
        pairs.append((np.hstack((centres - sides / 2, centres + sides / 2)), true_corners + rng.normal(0, 1, (200, 4))))
    return pairs


def test_saved_box_correction_recovers_bias_without_extrapolating(tmp_path):
    correction = fit_box_correction(simulate_pairs([1.2] * 4))
    FittedTracker.load(RUNWAY_TUNED).model_copy(update={"box_correction": correction}).save(tmp_path / "tuned.json")
    tracks = Tracker(fitted=tmp_path / "tuned.json").update([[0, 0, 50, 50], [0, 99, 1000, 1099]], [0.99] * 2, 0.0)
    assert tracks.boxes[0] == pytest.approx([-5, 5, 55, 55], abs=0.3)
    assert tracks.boxes[1] == pytest.approx([-100, 199, 1100, 1199], abs=6)


@pytest.mark.parametrize("width_ratios", [[1] * 4, [1.2], [1.4, 0.6], []], ids=["unbiased", "single", "mixed", "none"])
def test_box_correction_needs_gain_on_held_out_recordings(width_ratios):
    assert fit_box_correction(simulate_pairs(width_ratios)) is None
