"""Synthetic classifier outputs and images."""

import numpy as np

from sysuq_ros import softmax


def simulate_classifier_outputs(count, classes=5, seed=0, sharpness=3.0):
    """Return `count` rows of probabilities, and labels sampled from them, so that the classifier is calibrated."""
    rng = np.random.default_rng(seed)
    probabilities = softmax(sharpness * rng.normal(size=(count, classes)))
    return probabilities, (probabilities.cumsum(axis=1) < rng.random((count, 1))).sum(axis=1)


def generate_images(count, seed=0):
    """Yield `count` noisy vertical gradients of 32 x 32 pixels."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        gradient = rng.uniform(80, 120) + np.linspace(0, rng.uniform(20, 60), 32)[:, None, None]
        yield (gradient + rng.normal(0, 1.5, (32, 32, 3))).astype(np.uint8)
