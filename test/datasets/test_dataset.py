"""The stages of Dataset, and the summaries that spare it from reloading a recording."""

import numpy as np
import pytest
from support import models
from support.scenes import write_squares_scene, write_street_scene

from sysuq_ros.core.spill import SpilledArrays
from sysuq_ros.datasets.dataset import Dataset, load_tracking_dataset
from sysuq_ros.datasets.loading import LabelPolicy
from sysuq_ros.datasets.settings import DatasetSettings
from sysuq_ros.inference.outputs import FeatureLevel
from sysuq_ros.perturbations.registry import BUILTIN_PERTURBATIONS
from sysuq_ros.perturbations.schedule import PerturbationStep

FRAME_COUNT = 12
DARKENING = (PerturbationStep(BUILTIN_PERTURBATIONS["brightness"], -90.0),)


@pytest.fixture
def model_settings(tmp_path):
    model = models.save_bright_cell_detector(tmp_path / "cells.onnx")
    return DatasetSettings(
        recordings=write_squares_scene(tmp_path / "scene", 0, FRAME_COUNT), detector={"model": model}
    )


@pytest.fixture(scope="module")
def recorded_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    scenes = [write_street_scene(directory / f"scene{seed}", seed) for seed in range(2)]
    return load_tracking_dataset(DatasetSettings(recordings=scenes))


def test_open_runs_no_model_on_frames(model_settings, inferences):
    Dataset.open(model_settings)
    assert inferences == []


def test_infer_runs_each_chain_once(model_settings, inferences):
    dataset = Dataset.open(model_settings)
    dataset.infer()
    assert len(inferences) == FRAME_COUNT
    dataset.infer([DARKENING])
    dataset.infer([DARKENING])
    assert len(inferences) == 2 * FRAME_COUNT


def test_infer_adds_image_features_at_higher_level(model_settings):
    dataset = Dataset.open(model_settings)
    dataset.infer()
    assert dataset.load_image_features(0) is None
    dataset.infer(feature_level=FeatureLevel.IMAGE_SUMMARIES)
    assert len(dataset.load_image_features(0).statistics) == FRAME_COUNT


def test_summaries_match_loaded_recordings(recorded_dataset):
    recordings = list(recorded_dataset.iter_recordings())
    for index, recording in enumerate(recordings):
        assert recorded_dataset.get_detection_count(index) == len(recording.detections)
        assert recorded_dataset.get_confident_detection_count(index) == (recording.detections.score >= 0.5).sum()
        assert recorded_dataset.get_object_count(index) == (~recording.truth.get_reserved_mask()).sum()
    assert recorded_dataset.provenance.min_score == min(recording.detections.score.min() for recording in recordings)


def test_summaries_load_no_arrays(recorded_dataset, monkeypatch):
    monkeypatch.delattr(SpilledArrays, "load")
    assert recorded_dataset.get_object_classes() == ["pedestrian"]
    assert recorded_dataset.get_detection_count(1) > 0
    assert recorded_dataset.count_unmatched_detections() == recorded_dataset.count_unmatched_labels() == {}
    assert recorded_dataset.collect_warnings() == []


def test_open_reads_stored_scores_as_independent_samples(tmp_path):
    probabilities = np.array([[0.25, 0.75], [0.5, 0.5]])
    np.savez(tmp_path / "scores.npz", probabilities=probabilities)
    dataset = Dataset.open(DatasetSettings(recordings=tmp_path / "scores.npz"), label_policy=LabelPolicy.OPTIONAL)
    assert (dataset.get_task(0), dataset.get_frame_times(0)) == ("classifier", [None, None])
    np.testing.assert_array_equal(dataset.load_outputs(0).probabilities, probabilities)
