"""Compare the noise and brightness perturbations with OpenCV and albumentations."""

from functools import partial

import albumentations
import cv2
import numpy as np
from scipy import stats

from benchmarks.peers.inputs import render_runway_image
from benchmarks.peers.timing import BenchmarkRunner
from sysuq_ros import perturbation

GAUSSIAN_STD = 0.08
PHOTON_COUNT = 60
IMPULSE_FRACTION = 0.03
BRIGHTNESS_OFFSET = 40
GREY_LEVEL = 128
PARITY_RATIO = 0.95  # the ratio of two identical workloads varies by this much between runs


def add_opencv_gaussian_noise(image):
    noise = np.empty(image.shape, np.int16)
    cv2.randn(noise.reshape(len(image), -1), 0, 255 * GAUSSIAN_STD)
    return cv2.add(image, noise, dtype=cv2.CV_8U)


def add_opencv_impulse_noise(image):
    values = image.reshape(len(image), -1)
    draws = np.empty(values.shape, np.uint16)
    cv2.randu(draws, 0, 2**16)
    salt_mask = cv2.compare(draws, 2**16 * (1 - IMPULSE_FRACTION / 2), cv2.CMP_GE)
    not_pepper_mask = cv2.compare(draws, 2**15 * IMPULSE_FRACTION, cv2.CMP_GE)
    return cv2.bitwise_and(cv2.bitwise_or(values, salt_mask), not_pepper_mask).reshape(image.shape)


def wrap_transform(transform_class, amount):
    transform = transform_class((amount, amount), p=1)
    return lambda image: transform(image=image)["image"]


LEVELS = np.arange(255)
NOISE_CASES = {  # the amount, the CDF of the output level for GREY_LEVEL, and the peers
    "gaussian_noise": (
        GAUSSIAN_STD,
        stats.norm.cdf(LEVELS + 0.5, GREY_LEVEL, 255 * GAUSSIAN_STD),
        {
            "OpenCV": add_opencv_gaussian_noise,
            "albumentations": wrap_transform(albumentations.GaussNoise, GAUSSIAN_STD),
        },
    ),
    "shot_noise": (
        PHOTON_COUNT,
        stats.poisson.cdf(np.ceil((LEVELS + 0.5) * PHOTON_COUNT / 255) - 1, PHOTON_COUNT * GREY_LEVEL / 255),
        {"albumentations": wrap_transform(albumentations.ShotNoise, 1 / PHOTON_COUNT)},
    ),
    "impulse_noise": (
        IMPULSE_FRACTION,
        np.where(LEVELS < GREY_LEVEL, IMPULSE_FRACTION / 2, 1 - IMPULSE_FRACTION / 2),
        {
            "OpenCV": add_opencv_impulse_noise,
            "albumentations": wrap_transform(albumentations.SaltAndPepper, IMPULSE_FRACTION),
        },
    ),
}


def check_noise(add_noise, expected_cdf, shape):
    first, second = (add_noise(np.full(shape, GREY_LEVEL, np.uint8)).ravel() for _ in range(2))
    empirical_cdf = np.bincount(first, minlength=256).cumsum()[:-1] / first.size
    np.testing.assert_allclose(empirical_cdf, expected_cdf, atol=0.002)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.005, "the noise of two frames is correlated"


def iter_rows(runner: BenchmarkRunner):
    for width, height in ((1280, 720), (1920, 1080))[: 1 if runner.quick else 2]:
        image = render_runway_image((width, height))
        for name, (amount, expected_cdf, peer_functions) in NOISE_CASES.items():
            add_noise = perturbation(name, amount)
            check_noise(add_noise, expected_cdf, image.shape)
            peers = {peer: partial(function, image) for peer, function in peer_functions.items()}
            title = f"{name.replace('_', ' ').capitalize()}, {height}p"
            yield runner.compare(title, 3, partial(add_noise, image), peers)
        for amount, operation in ((BRIGHTNESS_OFFSET, cv2.add), (-BRIGHTNESS_OFFSET, cv2.subtract)):
            yield runner.compare(
                f"Brightness {amount:+}, {height}p",
                PARITY_RATIO,
                partial(perturbation("brightness", amount), image),
                {"OpenCV": partial(operation, image, (BRIGHTNESS_OFFSET,) * 4)},
                np.testing.assert_array_equal,
            )
