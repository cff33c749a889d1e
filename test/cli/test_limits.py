import os
import resource
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import bags
from support.scenes import write_mot_sequence, write_street_scene

from sysuq_ros import InputError, Monitor, Tracker, evaluate
from sysuq_ros.messages.definitions import IMAGE
from sysuq_ros.messages.images import LazyImage, decode_image

MAX_DATA_BYTES = 1500 << 20


def assert_rejected_under_limits(*arguments, max_file_bytes=resource.RLIM_INFINITY):
    """Run the command under resource limits, assert that it exits with one error line, and return that line."""

    def set_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_DATA_BYTES,) * 2)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes,) * 2)

    command = [sys.executable, "-m", "sysuq_ros", *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        command, preexec_fn=set_limits, env=environment, capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
    return result.stderr


def make_png_with_header_size(side_px):
    """Return a 2 x 2 PNG file whose header states a size of `side_px` x `side_px`."""
    data = bytearray(cv2.imencode(".png", np.zeros((2, 2), np.uint8))[1])
    data[16:24] = struct.pack(">II", side_px, side_px)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize("side_px", [9200, 30_000])
def test_oversized_image_file_is_rejected_before_decoding(side_px):
    image = LazyImage.from_file_bytes(make_png_with_header_size(side_px), "image.png")
    with pytest.raises(InputError, match="limit"):
        image.decode()


def test_oversized_image_message_is_rejected_before_decoding():
    _, image = decode_image(bags.serialize_image(1, np.zeros((2, 2, 3), np.uint8), width=10**5, height=10**5))
    with pytest.raises(InputError, match="limit"):
        image.decode()


def test_tracker_rejects_too_many_boxes():
    with pytest.raises(InputError, match="20,000"):
        Tracker().update(np.zeros((20_001, 4)), np.ones(20_001), 0.0)


def test_monitor_rejects_too_many_classes():
    with pytest.raises(InputError, match="classes"):
        Monitor.calibrate(np.zeros((2, 100_001)), [0, 1])


@pytest.mark.parametrize(
    ("box_count", "study_text", "expected_text"),
    [
        (20_001, "", "20000"),
        (9000, "", "overlap"),
        (1, "robustness: {grid_step: 1e-9}", "grid_step"),
        (1, "title: " + "[" * 9000, "20 levels"),
    ],
    ids=["boxes", "overlaps", "grid", "nesting"],
)
def test_oversized_input_is_rejected_within_memory_limit(tmp_path, box_count, study_text, expected_text):
    detections = [[frame, -1, 0, 0, 9, 9, 0.9] for frame in (1, 2)] * box_count
    write_mot_sequence(tmp_path / "scene", 2, [[1, 1, 0, 0, 9, 9, 1]], detections)
    (tmp_path / "study.yaml").write_text(f"recordings: scene\n{study_text}")
    error = assert_rejected_under_limits("evaluate", tmp_path / "study.yaml", "--out", tmp_path / "out")
    assert expected_text in error.replace(",000", "000")


def test_full_disk_preserves_previous_results(tmp_path):
    scene, output_directory = write_street_scene(tmp_path / "scene"), tmp_path / "out"
    evaluate(scene).save(output_directory)
    previous_files = {path: path.read_bytes() for path in output_directory.iterdir()}
    arguments = ("evaluate", scene, "--out", output_directory, "--overwrite", "--alpha", 0.3)
    assert_rejected_under_limits(*arguments, max_file_bytes=100_000)
    assert {path: path.read_bytes() for path in output_directory.iterdir()} == previous_files
    assert sorted(tmp_path.iterdir()) == [output_directory, scene]


def test_full_disk_leaves_no_partial_bag(tmp_path):
    scene = write_street_scene(tmp_path / "scene")
    assert_rejected_under_limits("convert", scene, tmp_path / "bag", max_file_bytes=100_000)
    assert list(tmp_path.iterdir()) == [scene]


def test_input_bag_is_not_modified(sysuq):
    bag = bags.write_bag(Path("bag"), {"/image": (IMAGE, [bags.serialize_image(1, np.zeros((2, 2, 3), np.uint8))])})
    modification_times = {path: path.stat().st_mtime_ns for path in (bag, *bag.iterdir())}
    for path in modification_times:
        path.chmod(0o555)
    sysuq("frames", bag, "frames")
    assert {path: path.stat().st_mtime_ns for path in (bag, *bag.iterdir())} == modification_times
