import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import models
from support.scenes import write_squares_scene

from sysuq_ros import perturbation
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.datasets.settings import DatasetSettings
from sysuq_ros.perturbations.registry import BUILTIN_PERTURBATIONS
from sysuq_ros.perturbations.schedule import PerturbationStep, restore_chain_boxes

SIDE_PX = 400


def create_chain(angle):
    return (PerturbationStep(BUILTIN_PERTURBATIONS["rotation"], angle),)


def find_box(image):
    left, top, width, height = cv2.boundingRect((image > 127).view(np.uint8))
    return Boxes.from_columns([0], [left, top, left + width, top + height])


@pytest.mark.parametrize("quarter_count", [-1, 1, 2])
def test_rotation_by_quarter_turns_matches_numpy(quarter_count):
    image = np.random.default_rng(0).integers(256, size=(30, 30, 3), dtype=np.uint8)
    assert np.array_equal(perturbation("rotation", 90 * quarter_count)(image), np.rot90(image, quarter_count))


@given(st.integers(-2, 1), st.floats(0, 25), st.integers(-60, 60), st.integers(15, 50), st.integers(15, 50))
def test_restored_box_matches_upright_ellipse(quarter_count, tilt, offset_px, half_width, half_height):
    image = np.zeros((SIDE_PX, SIDE_PX), np.uint8)
    cv2.ellipse(image, (200 + offset_px, 170), (half_width, half_height), 0, 0, 360, 255, -1)
    angle = 90 * quarter_count + tilt
    rotated_box = find_box(perturbation("rotation", angle)(image))
    restored = restore_chain_boxes(rotated_box, create_chain(angle), (SIDE_PX, SIDE_PX))
    np.testing.assert_allclose(restored.corners, find_box(image).corners, atol=3)


def test_box_in_reflected_corner_is_dropped():
    boxes = Boxes.from_columns([0, 0], [[0, 0, 10, 10], [195, 195, 205, 205]])
    assert len(restore_chain_boxes(boxes, create_chain(45), (SIDE_PX, SIDE_PX))) == 1


def test_sweep_scores_detections_of_inverted_camera_against_upright_labels(tmp_path):
    model = models.save_bright_cell_detector(tmp_path / "cells.onnx")  # it finds squares in any orientation
    scene = write_squares_scene(tmp_path / "scene", 0, 12)
    dataset = Dataset.open(DatasetSettings(recordings=scene, detector={"model": model}))
    dataset.infer([create_chain(180)])
    upright, inverted = (dataset.load_detections(0, chain) for chain in ((), create_chain(180)))
    assert len(upright) > 0
    assert sorted(inverted.corners.round(6).tolist()) == sorted(upright.corners.tolist())
