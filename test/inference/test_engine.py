import json
from pathlib import Path

import numpy as np
import pytest
from support import models
from support.scenes import write_squares_scene
from support.videos import write_video

from sysuq_ros import Detector, compare, evaluate
from sysuq_ros.core.cache import ArrayCache
from sysuq_ros.core.progress import ignore_progress
from sysuq_ros.inference import image_sequence, parallel
from sysuq_ros.inference.engine import InferenceEngine, InferenceRequest
from sysuq_ros.inference.image_sequence import ImageSequence
from sysuq_ros.inference.jobs import InferenceJob, run_job
from sysuq_ros.inference.outputs import FeatureLevel
from sysuq_ros.perturbations.schedule import AllFrames, SelectedFrames
from sysuq_ros.recordings.reader import open_images
from sysuq_ros.recordings.source import ReaderSettings
from sysuq_ros.recordings.video_decoding import DisplayTransform

FRAME_COUNT = 24


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write_squares_scene(tmp_path_factory.mktemp("scenes") / "valid", 0, FRAME_COUNT)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return models.save_bright_cell_detector(tmp_path_factory.mktemp("model") / "cells.onnx")


def run_engine(model, scene, feature_level=FeatureLevel.OUTPUTS, max_cache_gb=1):
    images = open_images(scene, ReaderSettings())
    sequence = ImageSequence.from_images(scene, ReaderSettings(), images.get_stamps_ns(), images)
    engine = InferenceEngine(model, ArrayCache(max_gb=max_cache_gb))
    ((outputs,),) = engine.run([InferenceRequest(sequence, [AllFrames()])], feature_level, ignore_progress, "")
    return outputs


def test_engine_runs_model_without_onnx_session(scene, model_path):
    class ConstantClassifier:
        sha256 = "digest"
        runtime_version = ""
        provenance = Detector(model_path).provenance
        device = "cpu"
        batch_size = 1
        resolved_settings = Detector(model_path).resolved_settings

        def __call__(self, image):
            return np.array([0.25, 0.75])

    assert run_engine(ConstantClassifier(), scene).probabilities.tolist() == [[0.25, 0.75]] * FRAME_COUNT


class BatchProbe:
    """A classifier that returns each image's grey level, and the grey level of the first image in its batch."""

    device = "cpu"
    batch_size = 4

    def predict_batch(self, images):
        return [np.array([image[0, 0, 0], images[0][0, 0, 0]], float) for image in images]


@pytest.fixture(scope="module")
def counting_video(tmp_path_factory):
    """A lossless video with a keyframe every 10 frames, in which frame k has the grey level k."""
    images = [np.full((64, 128, 3), level, np.uint8) for level in range(70)]
    path = write_video(tmp_path_factory.mktemp("video") / "a.mkv", images, codec="ffv1", g="10")
    stream = open_images(path, ReaderSettings())
    return ImageSequence.from_images(path, ReaderSettings(), stream.get_stamps_ns(), stream)


@pytest.mark.parametrize("worker_count", [1, 2, 7])
def test_job_batches_segments_independently_of_worker_count(counting_video, monkeypatch, worker_count):
    monkeypatch.setattr(parallel, "WORKER_COUNT", worker_count)
    monkeypatch.setattr(image_sequence, "MIN_SEGMENT_FRAME_COUNT", 25)
    (outputs,) = run_job(InferenceJob(counting_video, (AllFrames(),), FeatureLevel.OUTPUTS, True), BatchProbe())
    # The segments start at the frames 0, 30 and 60.
    assert outputs.probabilities.tolist() == [[level, level - level % 30 % 4] for level in range(70)]


def test_job_fills_batches_with_selected_frames(counting_video):
    levels = (3, 3, 25, 26, 48, 69)
    job = InferenceJob(counting_video, (SelectedFrames(levels, ((),) * 6),), FeatureLevel.OUTPUTS, True)
    (outputs,) = run_job(job, BatchProbe())
    assert outputs.probabilities[:, 0].tolist() == list(levels)
    assert outputs.probabilities[:4, 1].tolist() == [3] * 4


def test_compare_decodes_each_frame_once(counting_video, model_path, monkeypatch, inferences, tmp_path):
    decoded_pts = []
    convert_frame = DisplayTransform.convert_frame

    def record_and_convert(self, frame):
        decoded_pts.append(frame.pts)
        return convert_frame(self, frame)

    monkeypatch.setattr(DisplayTransform, "convert_frame", record_and_convert)
    compare(
        counting_video.path, model=[model_path, models.save_bright_cell_detector(tmp_path / "b.onnx", "Pedestrian")]
    )
    assert len(inferences) == 2 * 70
    assert len([pts for pts in decoded_pts if pts > 0]) == 69  # the first frame is also read for its size


def test_engine_adds_image_summaries_to_cached_outputs(scene, model_path, inferences):
    first = run_engine(Detector(model_path), scene)
    second = run_engine(Detector(model_path), scene, FeatureLevel.IMAGE_SUMMARIES)
    assert len(inferences) == FRAME_COUNT
    np.testing.assert_equal(second.boxes.to_arrays(), first.boxes.to_arrays())
    assert second.image_summaries.resolution.tolist() == [[128, 64]] * FRAME_COUNT


def test_engine_applies_higher_min_score_to_cached_outputs(scene, model_path, inferences):
    strict_detector = Detector(model_path, min_score=0.993)
    unfiltered = run_engine(Detector(model_path), scene)
    filtered = run_engine(strict_detector, scene)
    assert len(inferences) == FRAME_COUNT
    assert 0 < len(filtered.boxes) < len(unfiltered.boxes)
    np.testing.assert_equal(filtered.to_arrays(), run_engine(strict_detector, scene, max_cache_gb=0).to_arrays())


def test_dry_run_counts_uncached_inferences(sysuq, scene, model_path):
    scenes = (scene, write_squares_scene("second", 1, FRAME_COUNT))
    stdout = sysuq("evaluate", *scenes, "--model", model_path, "--dry-run").out
    assert f"{2 * 11 * FRAME_COUNT} inferences" in stdout


def test_evaluate_validates_all_recordings_before_inference(sysuq, scene, model_path, inferences):
    corrupt_scene = write_squares_scene("corrupt", 1)
    Path("corrupt/img1/000001.png").write_text("not an image")
    sysuq("evaluate", scene, corrupt_scene, "--model", model_path, error="000001.png")
    assert not inferences


def test_before_labels_limits_inference_to_selected_frames(scene, model_path, inferences, tmp_path):
    labels = {
        "images": [{"id": 1, "file_name": "000010.png"}, {"id": 2, "file_name": "000020.png"}],
        "categories": [{"id": 1, "name": "pedestrian"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9], "track_id": 1}],
    }
    labels_path = tmp_path / "coco.json"
    labels_path.write_text(json.dumps(labels))
    results = evaluate(scene, model=model_path, labels=labels_path, before_labels=0.3, sweep=False)
    assert len(inferences) == results.recordings[0].frames == 8
