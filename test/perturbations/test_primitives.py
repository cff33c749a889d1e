import pickle

import numpy as np
import pytest

from sysuq_ros.perturbations.primitives import PRIMITIVES, SCENE_VARIATION
from sysuq_ros.perturbations.schedule import PerturbationStep, apply_chain

TYPES = {perturbation_type.name: perturbation_type for perturbation_type in (SCENE_VARIATION, *PRIMITIVES)}
IMAGE = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8).repeat(6, 0).repeat(8, 1)


def apply_type(perturbation_type, image, amount, seed):
    return apply_chain(image, (PerturbationStep(perturbation_type, amount, seed),), 0)


@pytest.mark.parametrize("name", TYPES)
def test_primitive_preserves_format_of_any_image(name):
    amounts = TYPES[name].trial_amounts
    for seed in range(24):
        view = (IMAGE, IMAGE[:2, :2], IMAGE[::2, ::3])[seed % 3]
        result = apply_type(TYPES[name], view, amounts[seed % len(amounts)], seed)
        assert (result.shape, result.dtype) == (view.shape, np.uint8)


@pytest.mark.parametrize("name", TYPES)
def test_primitive_gives_same_image_on_worker(name):
    copy = pickle.loads(pickle.dumps(TYPES[name]))
    assert np.array_equal(apply_type(copy, IMAGE, 0.7, 3), apply_type(TYPES[name], IMAGE, 0.7, 3))


@pytest.mark.parametrize("name", [name for name in TYPES if name not in ("scene variation", "random orientation")])
def test_primitive_error_increases_with_amount(name):
    errors = [
        np.mean([np.abs(apply_type(TYPES[name], IMAGE, amount, seed) - IMAGE.astype(float)) for seed in range(8)])
        for amount in (0.2, 1)
    ]
    assert 0 < errors[0] < errors[1]
