from pathlib import Path

import numpy as np
import pytest
from support import bags
from support.scenes import write_squares_scene, write_street_scene
from support.videos import write_video

from sysuq_ros import InputError, read
from sysuq_ros.messages.definitions import DETECTIONS, IMAGE

GREY_IMAGES = [np.full((64, 128, 3), 40 * index, np.uint8) for index in range(5)]
STAMPS_NS = bags.make_stamps_ns(3)


@pytest.fixture(scope="module")
def bag_frames(tmp_path_factory):
    """Three frames: one detection, no detection message but a label, and an empty detection message."""
    car = [((50, 40, 20, 10), {"car": 0.75}, "7")]
    images = [bags.serialize_image(stamp_ns, image) for stamp_ns, image in zip(STAMPS_NS, GREY_IMAGES, strict=False)]
    detections = [bags.serialize_detections(STAMPS_NS[0], car), bags.serialize_detections(STAMPS_NS[2], [])]
    topics = {
        "/image": (IMAGE, images),
        "/detections": (DETECTIONS, detections),
        "/ground_truth": (DETECTIONS, [bags.serialize_detections(STAMPS_NS[1], car)]),
    }
    frames = list(read(bags.write_bag(tmp_path_factory.mktemp("read") / "bag", topics)))
    assert len(frames) == 3
    return frames


def test_read_video_yields_images_with_timestamps(tmp_path):
    frames = list(read(write_video(tmp_path / "video.mkv", GREY_IMAGES, codec="ffv1"), start=0.15))
    assert [(frame.number, frame.stamp) for frame in frames] == [(2, 0.2), (3, 0.3), (4, 0.4)]
    assert all(np.array_equal(frame.image, GREY_IMAGES[frame.number]) for frame in frames)
    assert all(frame.detections is None and frame.truth is None for frame in frames)


def test_read_bag_yields_recorded_boxes(bag_frames):
    first, second, _ = bag_frames
    assert first.stamp == STAMPS_NS[0] / 1e9
    assert (first.detections.boxes.tolist(), first.detections.scores.tolist()) == ([[40, 35, 60, 45]], [0.75])
    assert (second.truth.ids.tolist(), second.truth.classes[second.truth.labels[0]]) == ([7], "car")


def test_read_distinguishes_missing_message_from_empty_message(bag_frames):
    first, second, third = bag_frames
    assert (first.truth, second.detections, len(third.detections.boxes)) == (None, None, 0)


def test_read_yields_writable_images(bag_frames):
    assert bag_frames[2].image.flags.writeable


def test_read_without_images_yields_detection_rows(tmp_path):
    rows = np.loadtxt(write_street_scene(tmp_path) / "det/det.txt", delimiter=",")
    frames = list(read(tmp_path))
    assert (len(frames), frames[0].image) == (150, None)
    for frame in frames:
        assert frame.detections.scores.tolist() == rows[rows[:, 0] == frame.number + 1, 6].tolist()


def test_read_warns_about_assumed_frame_rate(tmp_path):
    with pytest.warns(UserWarning, match="30.*`frame_rate=`"):
        read(write_squares_scene(tmp_path) / "img1")


def test_read_rejects_missing_file_before_iteration():
    with pytest.raises(InputError, match=r"absent\.mp4"):
        read(Path("absent.mp4"))


def test_read_rejects_unknown_option(tmp_path):
    with pytest.raises(InputError, match=r"'framerate'.*'frame_rate'"):
        read(tmp_path, framerate=10)
