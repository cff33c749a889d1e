import json
from pathlib import Path

import numpy as np
import pytest
from support.scenes import read_results

from sysuq_ros.experiments.driving.experiment import evaluate_predictor
from sysuq_ros.experiments.driving.log_reader import read_scenes
from sysuq_ros.experiments.driving.predictor import Predictor
from sysuq_ros.experiments.driving.samples import extract_samples
from sysuq_ros.experiments.driving.traffic_simulation import generate_scene


def format_row(frame, vehicle_id, x=0, y=0, heading=0):
    return f"{frame} {vehicle_id} Car {'-1 ' * 10}{x} 0 {y} {heading} 1 -1 -1\r\n"


@pytest.fixture
def log_directory(tmp_path):
    """A study file, and two junction scenes in the nuScenes layout. The ego lacks frame 10, and s2 has no lanes."""
    (tmp_path / "study.yaml").write_text("system: driving\nsearch: {evaluations: 8, initial: 6, grid: [50, 40]}\n")
    directory = tmp_path / "log"
    (directory / "label/val").mkdir(parents=True)
    (directory / "lanes").mkdir()
    for seed in (0, 2):
        scene = generate_scene(seed)
        rows = [
            format_row(frame, vehicle or 99, *pose)
            for vehicle, track in enumerate(scene.poses)
            for frame, pose in enumerate(track)
            if np.isfinite(pose[0]) and (vehicle, frame) != (0, 10)
        ]
        (directory / f"label/val/s{seed}.txt").write_text("".join(rows))
    lanes = {
        str(index): {"points": scene.lanes.points[scene.lanes.lane_indices == index].tolist()}
        for index in np.unique(scene.lanes.lane_indices)
    }
    (directory / "lanes/town.json").write_text(json.dumps(lanes))
    (directory / "scenes.csv").write_text("scene,city\ns0,town\ns2,\n")
    return directory


@pytest.fixture(scope="module")
def nuscenes(data_directory):
    return read_scenes(data_directory / "driving/nuscenes", "val")[0]


def test_evaluate_reports_excluded_samples_by_reason(sysuq, log_directory):
    stderr = sysuq("evaluate", "study.yaml", log_directory, "--out", "out").err
    excluded_counts = read_results()["samples"]["left_out"]
    assert excluded_counts["a gap in the ego's track"] == 2 * 8  # a sample spans 8 frames
    assert excluded_counts["the scene has no lanes"] > 100
    assert any(" 16 " in line and "a gap in the ego's track" in line for line in stderr.splitlines())


@pytest.mark.parametrize(
    ("invalid_row", "invalid_value"),
    [(format_row(0, 99), "vehicle 99"), ("3 1 Car", "3 values"), (format_row("x", 99), "'x'")],
    ids=["duplicate", "too_short", "not_numeric"],
)
def test_invalid_row_error_names_line_and_value(sysuq, log_directory, invalid_row, invalid_value):
    label_path = Path("log/label/val/s0.txt")
    label_path.write_text("\n".join([*label_path.read_text().splitlines()[:4], invalid_row]))
    assert invalid_value in sysuq("evaluate", "study.yaml", "log", error="s0.txt, line 5").err


def test_nuscenes_matches_published_baseline(nuscenes):
    result = evaluate_predictor(Predictor(), nuscenes)
    assert (len(nuscenes), result.rows) == (138, 7787)
    assert [result.constant_velocity.ade, result.constant_velocity.fde] == pytest.approx([1.66, 3.46], abs=0.005)


def test_nuscenes_gives_planning_samples(nuscenes):
    samples, _ = extract_samples(nuscenes, any_ego=False)
    assert len(samples) > 2000
