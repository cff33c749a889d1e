import shutil

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from sysuq_ros.inference.settings import RUNWAY_MODEL


def load_weights(path):
    return [numpy_helper.to_array(tensor).ravel() for tensor in onnx.load(path).graph.initializer]


def test_corrupt_flips_requested_bit_count(sysuq):
    sysuq("corrupt", RUNWAY_MODEL, "--bit-flips", 25, "-o", "flipped.onnx")
    original, flipped = (
        np.concatenate([values.view(np.uint8) for values in load_weights(path)])
        for path in (RUNWAY_MODEL, "flipped.onnx")
    )
    assert np.unpackbits(original ^ flipped).sum() == 25


def test_corrupt_scales_noise_by_tensor_std(sysuq):
    sysuq("corrupt", RUNWAY_MODEL, "--noise", 0.5, "-o", "noisy.onnx")
    sysuq("corrupt", RUNWAY_MODEL, "--noise", 0.1, "-o", "noisy.onnx", "--overwrite")
    original, noisy = (max(load_weights(path), key=len) for path in (RUNWAY_MODEL, "noisy.onnx"))
    assert (noisy - original).std() / original.std() == pytest.approx(0.1, rel=0.03)


def test_corrupt_does_not_overwrite_its_input(sysuq):
    shutil.copy(RUNWAY_MODEL, "model.onnx")
    sysuq("corrupt", "model.onnx", "--noise", 0.1, "-o", "model.onnx", "--overwrite", error="input")
