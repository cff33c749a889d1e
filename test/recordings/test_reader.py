"""Container detection, image directories, and the equivalence of containers."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import models
from support.scenes import write_squares_scene
from support.videos import write_video

from sysuq_ros import evaluate
from sysuq_ros.recordings.reader import open_source
from sysuq_ros.recordings.source import ReaderSettings

GREY_LEVELS = list(range(20, 220, 5))
GREY_IMAGES = [np.full((64, 128, 3), level, np.uint8) for level in GREY_LEVELS]


def read_images(path, **settings):
    """Return the stamp in nanoseconds and the pixels of each frame."""
    stream = open_source(Path(path), ReaderSettings(**settings)).images
    stamps_ns, images = zip(*stream.read(), strict=True)
    assert list(stamps_ns) == stream.get_stamps_ns().tolist()
    return np.array(stamps_ns), [image.decode() for image in images]


def test_reader_rejects_directory_of_videos(sysuq):
    write_video(Path("a.mp4"), GREY_IMAGES[:3])
    sysuq("info", ".", error="./*.mp4")


def test_reader_rejects_topic_option_for_video(sysuq):
    sysuq("frames", write_video(Path("a.mp4"), GREY_IMAGES[:3]), "out", "--images", "/camera", error="--images")


@pytest.mark.parametrize(
    "format_filename",
    [
        pytest.param(lambda index: f"{index}.png", id="integer"),
        pytest.param(lambda index: f"{'Ff'[index % 2]}rame_{index}_left.PNG", id="mixed_case"),
        pytest.param(lambda index: f"{9 + index / 8}.png", id="decimal"),
    ],
)
def test_image_directory_uses_natural_sort_order(tmp_path, format_filename):
    for index, image in enumerate(GREY_IMAGES):
        cv2.imwrite(format_filename(index), image)
    Path("._0.png").write_text("macOS metadata")
    stamps_ns, images = read_images(tmp_path, frame_rate=5)
    assert [image[0, 0, 0] for image in images] == GREY_LEVELS
    np.testing.assert_allclose(np.diff(stamps_ns), 0.2e9)


def test_image_directory_warns_about_default_frame_rate(tmp_path):
    for index, image in enumerate(GREY_IMAGES):
        cv2.imwrite(f"{index}.png", image)
    (warning,) = open_source(tmp_path).collect_warnings()
    assert "30 Hz" in warning and "`frame_rate=`" in warning


@pytest.mark.parametrize("command", ["frames", "convert"])
def test_exported_images_keep_their_stamps(sysuq, command):
    video = write_video(Path("a.mkv"), GREY_IMAGES, np.arange(len(GREY_IMAGES)) ** 1.5 / 10)
    sysuq(command, video, "out")
    for actual, expected in zip(read_images("out"), read_images(video), strict=True):
        np.testing.assert_array_equal(actual, expected)
    topics = json.loads(sysuq("info", "out", "--json").out)["topics"]
    assert topics["/image_raw/compressed"]["count"] == len(GREY_IMAGES)


@pytest.fixture(scope="module")
def equivalent_recordings(tmp_path_factory):
    """A detector, labels, and a scene as a MOT sequence, a video and an image directory, each with its frame rate."""
    directory = tmp_path_factory.mktemp("containers")
    scene = write_squares_scene(directory / "scene")
    video = write_video(directory / "scene.mkv", read_images(scene)[1], codec="ffv1")
    (scene / "gt/labels.txt").write_text("pedestrian\n")
    recordings = [(scene, None), (video, None), (scene / "img1", 10)]
    return models.save_bright_cell_detector(directory / "cells.onnx"), scene / "gt/gt.txt", recordings


def test_containers_give_equal_recall(equivalent_recordings):
    model, labels, recordings = equivalent_recordings
    for path, frame_rate in recordings:
        results = evaluate(path, model=model, labels=labels, frame_rate=frame_rate, sweep=False, designs=["naive"])
        assert results.detector.recall == 1, path


def test_containers_give_equal_tracks(sysuq, equivalent_recordings):
    model, _, recordings = equivalent_recordings
    track_files = set()
    for path, frame_rate in recordings:
        options = ("--frame-rate", frame_rate) if frame_rate else ()
        sysuq("track", path, *options, "--model", model, "--tracker", "naive", "-o", "tracks.txt", "--overwrite")
        track_files.add(Path("tracks.txt").read_text())
    assert len(track_files) == 1
    assert "" not in track_files
