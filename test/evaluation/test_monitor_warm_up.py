"""Offline, the monitor's warm-up makes the advisory unknown, and counts as no alarm."""

import csv
from pathlib import Path

import cv2
import pytest
from support.scenes import read_results

from sysuq_ros import evaluate, read
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL

SAMPLE_BAG = Path(__file__).parents[2] / "bags/gusts_clear"
MONITOR_OPTIONS = ("--model", RUNWAY_MODEL, "--calibration", RUNWAY_CALIBRATION)
WARM_UP_FRAME_COUNT = 9  # at the sample bag's 6 Hz


def read_flags():
    rows = csv.DictReader(Path("out.csv").read_text().splitlines())
    return [(row["out_of_calibration"], row["warming_up"]) for row in rows]


def write_images(frame_count):
    Path("images").mkdir()
    for frame in read(SAMPLE_BAG, end=frame_count / 6):
        cv2.imwrite(f"images/{frame.number:03}.png", frame.image[..., ::-1])


def test_monitor_command_reports_warm_up_as_no_alarm(sysuq):
    output = sysuq("monitor", SAMPLE_BAG, *MONITOR_OPTIONS, "--end", 3, "--latch", "-o", "out.csv").out
    flags = read_flags()
    assert flags == [("True", "True")] * WARM_UP_FRAME_COUNT + [("False", "False")] * (len(flags) - WARM_UP_FRAME_COUNT)
    assert f"after {WARM_UP_FRAME_COUNT} of warm-up" in output
    assert "0.00 at frame" not in output


def test_monitor_command_gives_no_result_within_warm_up(sysuq):
    assert "No result" in sysuq("monitor", SAMPLE_BAG, *MONITOR_OPTIONS, "--end", 1).out


@pytest.mark.parametrize("is_image_dataset", [False, True])
def test_monitor_command_skips_warm_up_for_image_dataset(sysuq, monkeypatch, is_image_dataset):
    monkeypatch.setattr("sysuq_ros.recordings.reader.are_images_independent", lambda _: is_image_dataset)
    write_images(4)
    sysuq("monitor", "images", *MONITOR_OPTIONS, "-o", "out.csv")
    assert set(read_flags()) == {(str(not is_image_dataset),) * 2}


def test_evaluator_advisory_is_unknown_during_warm_up(sysuq):
    sysuq(
        "evaluate", SAMPLE_BAG, *MONITOR_OPTIONS, "--end", 3, "--require", "naive.miss_rate<0.6", "-o", "out", status=3
    )
    first_run = read_results()["incursions"]["naive"]["by_recording"][SAMPLE_BAG.name]["states"][0]
    assert (first_run["state"], first_run["frames"]) == ("unknown", WARM_UP_FRAME_COUNT)
    assert "warming up" in first_run["cause"]


def test_timeline_excludes_warm_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(12)
    results = evaluate("images", model=RUNWAY_MODEL, calibration=RUNWAY_CALIBRATION, frame_rate=6)
    assert not results.details.timelines["images"].flagged.any()
