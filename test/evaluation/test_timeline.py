"""The evaluator without labels."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import models
from support.browser import inspect_page
from support.degradation import drop_frames, generate_traffic, write_topics
from support.scenes import read_results, write_squares_scene

from sysuq_ros import evaluate
from sysuq_ros.perturbations.registry import BUILTIN_PERTURBATIONS


def test_unlabelled_report_finds_dark_segment(sysuq, tmp_path, inferences):
    scene = write_squares_scene("scene", frames=100)
    shutil.rmtree(scene / "gt")
    for frame in range(51, 71):
        cv2.imwrite(f"scene/img1/{frame:06d}.png", np.full((64, 128, 3), 5, np.uint8))
    stdout = sysuq("evaluate", scene, "--model", models.save_bright_cell_detector("m.onnx"), "-o", "out").out
    assert 100 < len(inferences) <= len(BUILTIN_PERTURBATIONS) * 11 * 100 / 3
    results = read_results()
    segment = results["stretches"][0]
    assert results["verdict"] is None
    assert (segment["start_s"], segment["end_s"]) == pytest.approx((5, 7), abs=1)
    assert results["stress"]["brightness"]["breaks_at"] == -80
    page = inspect_page(Path("out/report.html"), tmp_path / "browser", width=400)
    assert "No verdict" in page["text"]
    assert not page["overflow"]
    assert not any(word in (page["text"] + stdout).lower() for word in ("accura", "recall", "precision"))


def test_unlabelled_report_leads_with_missing_detections(tmp_path):
    scene = write_squares_scene(tmp_path / "scene")
    shutil.rmtree(scene / "gt")
    results = evaluate(scene, model=models.save_bright_cell_detector(tmp_path / "m.onnx"), min_score=1)
    assert "no detection in any frame" in results.overview.findings[0]
    assert results.stress == {}


def test_flicker_grows_with_dropped_frames(tmp_path):
    rng = np.random.default_rng(0)
    _, detections = generate_traffic(rng)

    def measure_flicker(name, boxes):
        bag = write_topics(tmp_path / name, 10**8 * np.arange(1, 201), {"detections": boxes})
        return np.nanmean(np.array(evaluate(bag).table("timeline")["flicker"], float))

    assert measure_flicker("original", detections) < measure_flicker("gaps", drop_frames(detections, 200, 0, rng))
    assert measure_flicker("alternating", detections[detections.frame % 2 == 0]) == 1
