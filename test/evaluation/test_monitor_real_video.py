"""Calibrate on short real clips without labels, and monitor clips from other sources.

benchmarks/health/real_video.py measures the same with longer clips and more perturbed frames.
"""

import csv
from pathlib import Path

import numpy as np
import pytest
from support.browser import inspect_page

from sysuq_ros import Detector, calibrate, perturbation
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.datasets.loading import LabelPolicy
from sysuq_ros.datasets.settings import DatasetSettings
from sysuq_ros.evaluation.monitor_replay import replay_monitor
from sysuq_ros.perturbations.registry import BUILTIN_PERTURBATIONS
from sysuq_ros.perturbations.schedule import AllFrames, PerturbationStep
from sysuq_ros.recordings.reader import open_source
from sysuq_ros.reports.monitor_replay import write_replay_page

CLIP_NAMES = ("camvid_street", "city_a", "drone_boat", "drone_road", "forest_empty", "kitti_avenue", "kitti_queue")
CLIP_DURATION_S = 3
PERTURBED_FRAME_COUNT = 1000
ONSET_FRAME = 20
NOISE_AMOUNTS = (0.01, 0.08, 0.3)


@pytest.fixture(scope="module")
def model_path(data_directory):
    return data_directory / "models/yolox_nano_416x256.onnx"


@pytest.fixture(scope="module")
def report(data_directory, model_path):
    clips = [data_directory / f"footage/clean/{name}.mp4" for name in CLIP_NAMES]
    return calibrate(clips, model=model_path, end=CLIP_DURATION_S, spoilt_frames=PERTURBED_FRAME_COUNT)


@pytest.fixture(scope="module")
def replay_clip(data_directory, model_path, report):
    def replay(name, perturbation_name=None, amount=0.0, end_s=None, **options):
        settings = DatasetSettings(
            recordings=data_directory / f"footage/{name}.mp4", streams={"end": end_s}, detector={"model": model_path}
        )
        schedule = AllFrames()
        if perturbation_name:
            schedule = AllFrames((PerturbationStep(BUILTIN_PERTURBATIONS[perturbation_name], amount),), ONSET_FRAME)
        dataset = Dataset.open(settings, label_policy=LabelPolicy.OPTIONAL)
        return replay_monitor(dataset, report.monitor(), schedule, **options)

    return replay


@pytest.fixture(scope="module")
def noise_replays(replay_clip):
    return [
        replay_clip("clean/highway_b", "gaussian_noise", amount, end_s=3, with_details=True) for amount in NOISE_AMOUNTS
    ]


def test_calibration_validates_on_held_out_recordings(report):
    assert "On recordings held out of the fit" in "\n".join(report.summary())


def test_calibration_has_health_map(report):
    assert "The health map has 26 x 15 cells" in "\n".join(report.summary())


def test_monitor_raises_no_alarm_on_harmless_dusk(replay_clip):
    assert replay_clip("adverse/camvid_dusk_1hz").alarms == []


@pytest.mark.parametrize("name", ["adverse/fog_wet_lens", "adverse/drone_night"])
def test_monitor_raises_alarm_on_harmful_clip(replay_clip, name):
    assert replay_clip(name, end_s=2).alarms


def test_monitor_raises_no_alarm_on_mild_underexposure(replay_clip):
    assert replay_clip("clean/highway_b", "exposure", -1.0, end_s=4).alarms == []


def test_monitor_without_images_has_no_health(replay_clip):
    assert np.isnan(replay_clip("clean/highway_b", end_s=1, use_images=False).get_health()).all()


def test_health_decreases_with_noise(noise_replays):
    min_healths = [np.nanmin(replay.get_health()) for replay in noise_replays]
    assert min_healths == sorted(min_healths, reverse=True)


def test_monitor_raises_alarm_within_ten_frames_of_strong_noise(noise_replays):
    assert ONSET_FRAME <= noise_replays[-1].alarms[0].start_frame < ONSET_FRAME + 10


def test_replay_page_shows_cause_with_frames(noise_replays, tmp_path):
    write_replay_page(noise_replays[-1:], tmp_path / "out.html")
    page = inspect_page(tmp_path / "out.html", tmp_path / "browser")
    assert "low health: the image looks noisy" in page["text"]
    assert len(page["images"]) == 4  # the signals, the maps and two frames


def test_replay_gives_same_health_as_streaming_monitor(data_directory, model_path, report, noise_replays):
    detector, monitor = Detector(model_path), report.monitor()
    add_noise = perturbation("gaussian_noise", NOISE_AMOUNTS[-1])
    frames = open_source(data_directory / "footage/clean/highway_b.mp4").images.read()
    for expected, (stamp_ns, lazy_image) in zip(noise_replays[-1].readings, frames, strict=False):
        image = add_noise(lazy_image.decode(), stamp_ns) if expected.frame >= ONSET_FRAME else lazy_image.decode()
        assert monitor.update(detector(image), image, stamp_ns / 1e9).health == pytest.approx(expected.health, abs=1e-6)


def test_monitor_command_replays_clean_clip_from_cache(sysuq, data_directory, model_path, report, inferences):
    report.save("c.json")
    clip = data_directory / "footage/clean/highway_b.mp4"
    for expected_inference_count in (111, 0):
        inferences.clear()
        sysuq("monitor", clip, "--model", model_path, "--calibration", "c.json", "-o", "out.csv", "--overwrite")
        assert len(inferences) == expected_inference_count
        rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
        assert all(row["out_of_calibration"] == row["warming_up"] for row in rows)
        assert {row["out_of_calibration"] for row in rows[30:]} == {"False"}
        assert all(0 <= float(row["health"]) <= 1 for row in rows)
