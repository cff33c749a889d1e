"""The evaluator with labels and tracking."""

import os
import shutil
import subprocess
import sys
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
from support import bags, models
from support.scenes import read_results, write_squares_scene, write_street_scene

from sysuq_ros import evaluate
from sysuq_ros.api.settings import build_settings
from sysuq_ros.api.study_file import load_study
from sysuq_ros.core.chunks import use_chunk_size
from sysuq_ros.core.progress import ignore_progress
from sysuq_ros.datasets.dataset import Dataset, load_tracking_dataset
from sysuq_ros.evaluation.settings import EvaluationSettings
from sysuq_ros.inference.onnx_model import ImageRunner
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.messages.definitions import DETECTIONS
from sysuq_ros.metrics.detection import DetectionMatches
from sysuq_ros.reports.report import Report

REPOSITORY_ROOT = Path(__file__).parents[2]
SAMPLE_BAGS = sorted(path for path in (REPOSITORY_ROOT / "bags").iterdir() if path.is_dir())


def flatten_values(value):
    if isinstance(value, dict | list):
        return [
            leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in flatten_values(item)
        ]
    return [value]


@pytest.fixture
def skip_figures(monkeypatch):
    """Render pages without their plots, which take most of the time of a small report."""
    monkeypatch.setattr(Report, "render_figure_urls", lambda report: dict.fromkeys(report.get_figure_builders(), ""))


def test_evaluate_reports_every_tracker_on_mot17(sysuq, mot17, skip_figures):
    stdout = sysuq("evaluate", *mot17, "--out", "out").out
    results = read_results()
    assert list(results["trackers"]) == ["baseline", "naive", "regression", "histogram"]
    assert list(results["specification"]) == ["naive", "regression", "histogram"]
    assert f"{results['trackers']['histogram']['hota']:.3f}" in stdout
    assert "recordings with images" in Path("out/report.html").read_text()


def test_evaluate_gives_equal_results_for_mot17_converted_to_bags(sysuq, mot17):
    sequences = [sequence for sequence in mot17 if sequence.name.startswith(("MOT17-05", "MOT17-10"))]
    for sequence in sequences:
        sysuq("convert", sequence, f"bags/{sequence.name}")
    expected, actual = evaluate(sequences), evaluate(sorted(Path("bags").iterdir()))
    for section in ("detector", "trackers", "specification", "robustness", "tracks"):
        assert getattr(actual, section) == getattr(expected, section), section


def test_evaluate_rejects_scores_outside_unit_interval(sysuq, data_directory):
    sysuq("evaluate", data_directory / "tracking/MOT15/TUD-Campus", error="probabilities")


def test_evaluate_matches_each_recording_once(sysuq, monkeypatch, skip_figures):
    matched_counts = Counter()
    match = DetectionMatches.from_boxes

    def count_and_match(detections, *arguments):
        matched_counts[len(detections)] += 1
        return match(detections, *arguments)

    monkeypatch.setattr(DetectionMatches, "from_boxes", count_and_match)
    sysuq("evaluate", *SAMPLE_BAGS, "--end", 4, "--out", "out")
    assert matched_counts == Counter(recording["detections"] for recording in read_results()["recordings"])


def test_results_save_without_recordings(tmp_path, monkeypatch):
    bag = shutil.copytree(SAMPLE_BAGS[0], tmp_path / "bag")
    results = evaluate(bag, clip="bag", end=1.5, designs=["naive"])
    results.save(tmp_path / "before")
    shutil.rmtree(bag)
    monkeypatch.delattr(Dataset, "load_recording")
    results.save(tmp_path / "after")
    for name in ("report.html", "boxes.csv", "clip.webp"):
        assert (tmp_path / "after" / name).read_bytes() == (tmp_path / "before" / name).read_bytes(), name


def test_sweep_finds_failure_range_of_known_detector(tmp_path, inferences):
    scenes = [write_squares_scene(tmp_path / f"scene{seed}", seed) for seed in range(3)]
    results = evaluate(scenes, model=models.save_bright_cell_detector(tmp_path / "cells.onnx"))
    assert len(inferences) == 3 * 24 * 11  # each frame once at each sample
    # Scores pass the cut-off of 0.2 at grey level 111: squares of 175 vanish near -64, the ground of 50 shows at +61.
    baseline = results.robustness["baseline"]
    assert list(baseline["miss_rate"].intervals[0]) == [pytest.approx(-62, abs=9), 100]
    assert baseline["miss_rate"].sample_mean[:2] == [1, 1]
    assert [value > 1 for value in baseline["false_positive_rate"].sample_mean] == [False] * 9 + [True] * 2
    assert baseline["miss_rate"].cost == pytest.approx(2 / 24)
    assert set(results.unfitted) == {"regression", "histogram"}


def test_inference_memory_is_independent_of_image_count(tmp_path):
    model = models.save_bright_cell_detector(tmp_path / "cells.onnx")

    def measure_peak_bytes(frame_count):
        scene = write_squares_scene(tmp_path / str(frame_count), frames=frame_count)
        settings = EvaluationSettings(recordings=[scene], detector={"model": model})
        tracemalloc.start()
        load_tracking_dataset(settings, ignore_progress)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(5)  # imports and compilation
    assert measure_peak_bytes(600) - measure_peak_bytes(100) < 500 * (64 * 128 * 3) / 10


def test_results_are_independent_of_chunk_size(tmp_path, skip_figures):
    evaluate(SAMPLE_BAGS[1:]).save(tmp_path / "default")
    with use_chunk_size(70):
        evaluate(SAMPLE_BAGS[1:]).save(tmp_path / "chunked")
    expected, actual = (read_results(tmp_path / name) | {"overview": None} for name in ("default", "chunked"))
    assert min(recording["detections"] for recording in actual["recordings"]) > 2 * 70
    assert flatten_values(actual) == pytest.approx(flatten_values(expected), abs=1e-7)
    assert (tmp_path / "chunked/boxes.csv").read_text() == (tmp_path / "default/boxes.csv").read_text()


def test_cache_serves_every_command_at_higher_min_score(sysuq, monkeypatch, skip_figures):
    recordings, model = SAMPLE_BAGS[:2], ("--model", RUNWAY_MODEL)
    options = {"model": RUNWAY_MODEL, "min_score": 0.45, "sweep": False, "calibration": RUNWAY_CALIBRATION}
    expected = evaluate(recordings, **options, cache={"max_gb": 0})
    sysuq("compare", *recordings, *model, *model)

    monkeypatch.delattr(ImageRunner, "run")
    cached = evaluate(recordings, **options)
    for section in ("detector", "trackers", "incursions"):
        assert getattr(cached, section) == getattr(expected, section), section
    sysuq("tune", *recordings, *model, "--trials", 40, "-o", "tuned.json")
    sysuq("track", recordings[0], *model, "--calibration", RUNWAY_CALIBRATION, "-o", "tracks.mcap")
    sysuq("monitor", recordings[0], *model, "--calibration", RUNWAY_CALIBRATION, "--min-score", 0.3)
    with pytest.raises(AttributeError, match="run"):
        evaluate(recordings[0], model=RUNWAY_MODEL, min_score=0.1, sweep=False)


def test_compilation_notice_appears_only_in_first_run(tmp_path):
    command = [sys.executable, "-m", "sysuq_ros", "frames", SAMPLE_BAGS[0], tmp_path / "frames", "--every", "50"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    has_notice = []
    for _ in range(2):
        stderr = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
        has_notice.append("compil" in stderr)
        shutil.rmtree(tmp_path / "frames")
    assert has_notice == [True, False]


@pytest.fixture
def mixed_class_bag(tmp_path):
    def build_topic(*objects):
        boxes = [((x, 50, 20, 20), {name: 1.0}, str(x)) for name, x in objects]
        return DETECTIONS, [bags.serialize_detections(stamp_ns, boxes) for stamp_ns in bags.make_stamps_ns(10)]

    detections = build_topic(("Car", 0), ("truck", 100), ("bird", 200), ("car", 300))
    truth = build_topic(("car", 0), ("lorry", 100), ("deer", 300))
    return bags.write_bag(tmp_path / "bag", {"/detections": detections, "/ground_truth": truth})


def test_class_map_joins_classes_by_name(sysuq, mixed_class_bag, skip_figures):
    sysuq("evaluate", mixed_class_bag, "--class-map", "truck=lorry", "--out", "out")
    detector, naive = read_results()["detector"], read_results()["trackers"]["naive"]
    assert (detector["unmatched_detections"], detector["unmatched_labels"]) == ({"bird": 10}, {"deer": 10})
    assert (naive["miss_rate"], naive["false_positive_rate"]) == pytest.approx((1 / 3, 1 / 3))


def test_class_map_suggests_label_for_misspelled_class(sysuq, mixed_class_bag):
    sysuq("evaluate", mixed_class_bag, "--class-map", "truck=lory", error="'lorry'")


def test_evaluate_accepts_non_utf8_directory_name(sysuq, skip_figures):
    scene = write_street_scene(os.fsdecode(b"caf\xe9/scene"))
    sysuq("evaluate", scene, "--out", "out")
    assert read_results()["recordings"][0]["path"] == str(scene)


def test_evaluate_replaces_only_its_results_with_overwrite(sysuq, skip_figures):
    sysuq("evaluate", write_street_scene("scene"), "--out", "out")
    Path("out/notes.txt").write_text("user notes")
    sysuq("evaluate", "scene", "--out", "out", "--alpha", 0.5, error="out exists")
    assert read_results()["settings"]["specification"]["alpha"] == 0.1
    sysuq("evaluate", "scene", "--out", "out", "--alpha", 0.5, "--overwrite")
    assert read_results()["settings"]["specification"]["alpha"] == 0.5
    assert Path("out/notes.txt").read_text() == "user notes"


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        ("tracker: {windw: 3}", "tracker: unknown key 'windw': did you mean 'window'?"),
        ("designs: [nave]", "'naive'"),
        ("specification: {alpha: 5}", "specification.alpha"),
        ("robustness: {range: [10, 500]}", "[-255, 255]"),
        ("detector: {model: study.yaml}", "study.yaml cannot be loaded"),
        ("detector: {model: absent.onnx}", "absent.onnx does not exist"),
    ],
)
def test_invalid_study_file_gets_one_error_line(sysuq, line, expected_error):
    Path("study.yaml").write_text(f"recordings: [{write_street_scene('scene')}]\n{line}")
    sysuq("evaluate", "study.yaml", "--out", "nested/out", error=expected_error)


def test_shipped_study_file_runs_unchanged():
    assert len(evaluate(REPOSITORY_ROOT / "config/study.yaml").recordings) == 3


def test_shipped_study_file_lists_every_default(tmp_path):
    text = (REPOSITORY_ROOT / "config/study.yaml").read_text()
    (tmp_path / "study.yaml").write_text(text.replace("../bags/*/", "a"))
    defaults = EvaluationSettings(recordings=[tmp_path / "a"], command_folder=tmp_path)
    settings = build_settings(EvaluationSettings, load_study(tmp_path / "study.yaml"), {})
    assert settings.model_dump(exclude_unset=True, exclude={"recordings"}) == defaults.model_dump(
        exclude={"recordings"}
    )
    assert settings.recordings[0].path == tmp_path / "a"
