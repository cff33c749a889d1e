"""Generated inputs that several benchmarks share."""

import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np

from sysuq_ros import softmax
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.simulation.landings import LANDINGS
from sysuq_ros.simulation.world import World

SYSUQ_EXECUTABLE = Path(sys.executable).with_name("sysuq")


def run_sysuq(*arguments):
    subprocess.run([SYSUQ_EXECUTABLE, *arguments], check=True, stdout=subprocess.DEVNULL)


def simulate_crowd(object_count, frame_count) -> Boxes:
    """Return detections of people at constant velocity, with the same density for any `object_count`.

    Per frame, 10% of the objects are missed, and there are false positives for 5%.
    """
    rng = np.random.default_rng(0)
    side_px = 250 * object_count**0.5
    origins = rng.uniform(0, side_px, (object_count, 2))
    velocities = rng.normal(0, 1.5, (object_count, 2))
    sizes = rng.uniform(30, 60, (object_count, 1)) * (1, 2.5)
    frames = []
    for frame_index in range(frame_count):
        detected_mask = rng.random(object_count) < 0.9
        clutter_mask = rng.random(object_count) < 0.05
        clutter_positions = rng.uniform(0, side_px, (clutter_mask.sum(), 2))
        positions = np.vstack(((origins + frame_index * velocities)[detected_mask], clutter_positions))
        corners = np.hstack((positions, positions + np.vstack((sizes[detected_mask], sizes[clutter_mask]))))
        scores = np.append(rng.beta(8, 1, detected_mask.sum()), rng.beta(2, 3, clutter_mask.sum()))
        corners += rng.normal(0, 1, corners.shape)
        frames.append(Boxes.from_columns([0] * len(scores), corners, scores, 0, classes=["person"]))
    return Boxes.concatenate(frames, [1] * frame_count)


def render_runway_image(image_size):
    return cv2.resize(World(LANDINGS["noon_truck_crossing"]).render_image(90), image_size)


def simulate_classifier_outputs(sample_count, class_count, seed=0):
    """Return the probabilities and labels of a calibrated classifier."""
    rng = np.random.default_rng(seed)
    logits = 4 * rng.normal(size=(sample_count, class_count))
    return softmax(logits), (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
