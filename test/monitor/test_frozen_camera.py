from itertools import cycle, islice

import cv2
import numpy as np
import pytest
from support.classifiers import simulate_classifier_outputs
from support.videos import write_video

from sysuq_ros import Monitor, perturbation
from sysuq_ros.recordings.reader import open_source
from sysuq_ros.simulation.landings import LANDINGS
from sysuq_ros.simulation.world import World

ROWS = simulate_classifier_outputs(300)[0]
FRAMES = [World(LANDINGS["noon_clear"]).render_image(frame) for frame in range(100, 108)]
STATIC_IMAGE = FRAMES[0]


def draw_clock(images):
    return [
        cv2.putText(image.copy(), f"12:00:{index / 7:06.3f}", (5, 280), 0, 0.8, (255,) * 3)
        for index, image in enumerate(images)
    ]


def generate_static_scene(count):
    return [perturbation("gaussian_noise", 1.5 / 255)(STATIC_IMAGE, frame) for frame in range(count)]


def find_freeze_alarm(images, rate_hz=30):
    monitor = Monitor.calibrate(ROWS)
    readings = (
        monitor.update(row, image, index / rate_hz) for index, (row, image) in enumerate(zip(cycle(ROWS), images))
    )
    return next((reading.frame for reading in readings if reading.cause == "frozen camera"), None)


@pytest.mark.parametrize("buffer_count", [1, 2, 8])
@pytest.mark.parametrize("overlay", [list, draw_clock])
@pytest.mark.parametrize("rate_hz", [10, 30])
def test_freeze_alarms_one_second_after_last_new_image(buffer_count, overlay, rate_hz):
    images = overlay([*generate_static_scene(5), *islice(cycle(FRAMES[:buffer_count]), 60)])
    assert find_freeze_alarm(images, rate_hz) == 5 + (buffer_count - 1) + (rate_hz - 1)


def test_uniform_image_is_frozen():
    assert find_freeze_alarm([np.zeros_like(STATIC_IMAGE)] * 60) == 29


def test_static_scene_is_not_frozen():
    assert find_freeze_alarm(generate_static_scene(200)) is None


def test_duplicated_frames_are_not_frozen():
    assert (
        find_freeze_alarm(np.repeat(generate_static_scene(50), 4, axis=0)) is None
    )  # a slow sensor behind a fast driver


def test_letterbox_is_not_frozen():
    letterboxed = np.array(generate_static_scene(100))
    letterboxed[:, :100] = letterboxed[:, -100:] = 0
    assert find_freeze_alarm(letterboxed) is None


def test_h264_neither_hides_nor_causes_freeze(tmp_path):
    def transcode_h264(images):
        return (image.decode() for _, image in open_source(write_video(tmp_path / "a.mp4", images)).images.read())

    assert find_freeze_alarm(transcode_h264(draw_clock([STATIC_IMAGE] * 100)), rate_hz=10) < 50
    assert find_freeze_alarm(transcode_h264(generate_static_scene(100)), rate_hz=10) is None


def test_real_static_cameras_are_not_frozen(data_directory):
    for clip in ("tracking/MOT15/PETS09-S2L1", "footage/labelled/MOT16-09", "footage/clean/kitti_queue.mp4"):
        assert (
            find_freeze_alarm((image.decode() for _, image in open_source(data_directory / clip).images.read()), 10)
            is None
        )
