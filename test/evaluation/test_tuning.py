import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from support import models
from support.browser import inspect_page
from support.degradation import drop_all, drop_boxes, jitter_boxes, write_topics
from support.manual import REPOSITORY_ROOT
from support.runway import SQUARE
from support.tuning import FRAME_COUNT, STAMPS_NS, fit_saved_tracker, load_tuning_recordings, write_recordings
from typer.testing import CliRunner

from sysuq_ros import Detector, InputError, Monitor, Tracker, evaluate, read, tune
from sysuq_ros.cli.main import app
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.evaluation.requirement_checks import RequirementChecker
from sysuq_ros.evaluation.requirements import Requirement, parse_requirement
from sysuq_ros.evaluation.tuning import widen_to_final_tracker
from sysuq_ros.evaluation.tuning_results import score_recording
from sysuq_ros.evaluation.tuning_search import count_false_tracks, score_trial
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL, RUNWAY_TUNED
from sysuq_ros.metrics.confidence_intervals import MetricEstimate
from sysuq_ros.metrics.track_costs import ErrorRate

BAG = REPOSITORY_ROOT / "bags/noon_truck_crossing"
REQUIREMENTS = ["miss_rate<0.5", "false_positive_rate<0.15"]
RUNWAY_OPTIONS = {"runway_polygon": SQUARE.tolist(), "designs": ["naive"]}


@pytest.fixture(scope="module")
def training_paths(tmp_path_factory):
    return write_recordings(tmp_path_factory.mktemp("training"), np.random.default_rng(0), 12)


@pytest.fixture(scope="module")
def validation_paths(tmp_path_factory):
    return write_recordings(tmp_path_factory.mktemp("validation"), np.random.default_rng(1), 8)


@pytest.fixture(scope="module")
def population(tmp_path_factory):
    paths = write_recordings(tmp_path_factory.mktemp("population"), np.random.default_rng(99), 60)
    return load_tuning_recordings(paths)


@pytest.fixture(scope="module")
def tuned_path(training_paths, tmp_path_factory):
    path = tmp_path_factory.mktemp("tuned") / "tuned.json"
    flags = [word for requirement in REQUIREMENTS for word in ("--require", requirement)]
    result = CliRunner().invoke(app, ["tune", *map(str, training_paths), *flags, "--trials", "40", "-o", str(path)])
    assert result.exit_code == 0, result.output
    return path


@pytest.fixture(scope="module")
def tuned_evaluation(validation_paths, tuned_path):
    return evaluate(validation_paths, require=REQUIREMENTS, fitted=tuned_path, designs=["naive"])


def test_evaluate_suggests_tuning_for_miscalibrated_scores(validation_paths, capsys, monkeypatch):
    directory = validation_paths[0].parent
    monkeypatch.chdir(directory.parent)
    report = evaluate([path.relative_to(directory.parent) for path in validation_paths])
    report.print_summary()
    assert f"sysuq tune {directory.name}/r00*" in capsys.readouterr().out
    assert report.recalibration.dece < report.detector.dece / 2


def test_tuning_page_renders_on_narrow_screen(tuned_path, tmp_path):
    page = inspect_page(tuned_path.with_suffix(".html"), tmp_path / "browser", width=400)
    assert "Pass." in page["text"]
    assert (len(page["images"]), page["overflow"]) == (2, False)


def test_tune_rejects_existing_output(sysuq, training_paths, tuned_path):
    sysuq("tune", *training_paths, "-o", tuned_path, error=str(tuned_path))


def test_evaluate_rejects_training_recordings_of_tuned_tracker(training_paths, tuned_path):
    with pytest.raises(InputError, match="fitted on"):
        evaluate(training_paths, fitted=tuned_path)


def test_requirements_apply_to_tuned_tracker(tuned_evaluation):
    assert {result.tracker for result in tuned_evaluation.requirements} == {"tuned"}
    assert tuned_evaluation.verdict == "holds"


def test_tuned_tracker_gives_same_tracks_in_every_interface(sysuq, validation_paths, tuned_path, tuned_evaluation):
    path = validation_paths[0]
    sysuq("track", path, "--fitted", tuned_path, "-o", "tracks.txt")
    exported = evaluate(path, tracks={"exported": "tracks.txt"}, designs=["naive"]).trackers["exported"]
    assert exported.hota == pytest.approx(tuned_evaluation.trackers["tuned"].by_recording["r000"].hota)

    tracker = Tracker(fitted=tuned_path)
    row_count = 0
    for frame in read(path):
        detections = frame.detections
        tracks = tracker.update(detections.boxes, detections.scores, frame.stamp, detections.labels, detections.classes)
        row_count += tracks.confirmed.sum()
    assert row_count == len(Path("tracks.txt").read_text().splitlines())


def test_held_out_recording_does_not_influence_its_tracker(training_paths, tmp_path, monkeypatch):
    tuned_trackers = []

    def record_tracker(held_out, sample, tracker, spill_store):
        if tracker.fitted:
            tuned_trackers.append(tracker.fitted)
        return score_recording(held_out, sample, tracker, spill_store)

    monkeypatch.setattr("sysuq_ros.evaluation.tuning.score_recording", record_tracker)
    (replacement,) = write_recordings(tmp_path, np.random.default_rng(5), 1)
    tune(training_paths[:3], trials=40)
    tune([replacement, *training_paths[1:3]], trials=40)
    assert len(tuned_trackers) == 12  # each run scores the three folds' trackers, and then the final one three times
    is_unchanged = [first == second for first, second in zip(tuned_trackers[:3], tuned_trackers[6:9], strict=True)]
    assert is_unchanged == [True, False, False]


@pytest.fixture(scope="module", params=["naive", "regression", "histogram"])
def population_scores(request, training_paths, population):
    paths = training_paths[:8]
    tracker = fit_saved_tracker(paths, designs=[request.param], tracker={"false_confirmation": 0.1}, trials=60)
    return [score_recording(recording, None, tracker, None) for recording in population]


def test_existence_probability_beats_raw_score(population_scores):
    _, existence_error, raw_score_error = np.sum([score.brier_sums for score in population_scores], axis=0)
    assert existence_error < raw_score_error


def test_false_confirmation_limit_holds_on_new_recordings(population_scores):
    assert ErrorRate.sum([score.false_confirmations for score in population_scores]).rate < 0.1


@pytest.mark.parametrize("degrade", [drop_boxes, jitter_boxes, drop_all])
def test_degraded_detector_fails_with_closest_tracker(sysuq, degrade):
    rng = np.random.default_rng(0)
    paths = write_recordings("recordings", rng, 10, lambda boxes: degrade(boxes, FRAME_COUNT, 1.0, rng))
    flags = ("--require", "mota>0.7", "--trials", 40, "--tracker", "naive", "--trust-inputs", "-o", "tuned.json")
    output = sysuq("tune", *paths, *flags, status=1).out
    assert "this is the nearest" in " ".join(output.split())
    assert Tracker(fitted="tuned.json").score_map


def test_infeasible_false_positive_limit_does_not_suppress_all_tracks(training_paths):
    report = tune(training_paths[:3], require=["false_positive_rate<0.00001", "miss_rate<0.05"], trials=60)
    assert not report.found
    assert report.after.miss_rate < 0.6


def test_unreachable_default_limits_do_not_steer_search(tmp_path):
    rng = np.random.default_rng(0)
    paths = write_recordings(tmp_path, rng, 2, lambda boxes: boxes[boxes.frame < FRAME_COUNT / 3])
    unreachable = [Requirement("miss_rate", None, limit, source="the paper's") for limit in (0.01, 0.2)]
    trackers = [fit_saved_tracker(paths, limits, designs=["naive"], trials=40) for limits in ([], unreachable)]
    assert trackers[0].settings == trackers[1].settings


def test_objective_penalizes_only_far_more_false_tracks_than_untuned(population):
    inputs = [recording.untuned_inputs for recording in population]
    checker, count = RequirementChecker((), "", 0.4, 0.05), count_false_tracks(inputs)
    halved, equal, doubled = (
        score_trial(inputs, checker, untuned).objective for untuned in (2 * count, count, count // 2)
    )
    assert halved == equal > doubled


def test_single_recording_is_undecided(training_paths):
    assert tune(training_paths[0], require=["miss_rate<0.99"], trials=40).verdict == "undecided"


@pytest.fixture(scope="module")
def mot17_tuning(mot17):
    polygon = [[400, 500], [900, 500], [900, 700], [400, 700]]
    return tune(
        mot17, false_confirmation=0.05, require=["miss_rate<0.6"], trials=40, designs=["naive"], runway_polygon=polygon
    )


def test_mot17_hazard_does_not_increase(mot17_tuning):
    assert mot17_tuning.after.hazard_share <= mot17_tuning.before.hazard_share


def test_mot17_false_confirmation_limit_holds(mot17_tuning):
    assert mot17_tuning.after.false_confirmations.rate < 0.05 < mot17_tuning.before.false_confirmations.rate


def test_mot17_existence_probability_beats_raw_score(mot17_tuning):
    assert mot17_tuning.after.existence_brier < mot17_tuning.after.raw_score_brier


@pytest.fixture(scope="module")
def detection_pairs():
    """Twelve frames, each with its detections before and after the score map."""
    detectors = [Detector(RUNWAY_MODEL, device="cpu", fitted=path) for path in (None, RUNWAY_TUNED)]
    return [(frame, [detector(frame.image) for detector in detectors]) for frame in islice(read(BAG), 12)]


def test_detector_keeps_raw_scores_of_mapped_detections(detection_pairs):
    for _, (raw, mapped) in detection_pairs:
        assert np.array_equal(mapped.raw_scores, raw.scores)
        assert np.abs(mapped.scores - raw.scores).mean() > 0.05


def test_tracker_does_not_map_scores_twice(detection_pairs):
    trackers = [Tracker(fitted=RUNWAY_TUNED) for _ in range(2)]
    for frame, pair in detection_pairs:
        from_raw, from_mapped = (
            tracker.update(detections.boxes, detections.scores, frame.stamp, detections.labels)
            for tracker, detections in zip(trackers, pair, strict=True)
        )
        assert np.array_equal(from_raw.existence, from_mapped.existence)
    assert from_raw.confirmed.any()


def test_monitor_uses_raw_scores(detection_pairs):
    raw_monitor, mapped_monitor = (Monitor.load(RUNWAY_CALIBRATION) for _ in range(2))
    for frame, (raw, mapped) in detection_pairs:
        expected = raw_monitor.update(raw, frame.image, frame.stamp)
        assert mapped_monitor.update(mapped, frame.image, frame.stamp) == expected
    with pytest.raises(InputError, match="raw scores"):
        raw_monitor.update(mapped.scores[:3], frame.image, frame.stamp + 1)


def test_tuned_file_rejects_other_model(sysuq):
    model = models.save_bright_cell_detector("cells.onnx", "vehicle")
    with pytest.raises(InputError, match="another model"):
        Detector(model, fitted=RUNWAY_TUNED)
    sysuq("evaluate", BAG, "--model", model, "--fitted", RUNWAY_TUNED, error="another model")
    sysuq("track", BAG, "--model", model, "--fitted", RUNWAY_TUNED, "-o", "tracks.txt", error="another model")


def test_tuned_file_without_score_map_is_rejected(sysuq):
    Path("incomplete.json").write_text(json.dumps(json.loads(RUNWAY_TUNED.read_text()) | {"score_map": None}))
    sysuq("track", BAG, "--fitted", "incomplete.json", "-o", "tracks.txt", error="incomplete.json")


def build_static_boxes(objects):
    """Return the boxes of `objects`, each given as its frames, its left edge and its score."""
    rows = [
        (frame, (left, 150, left + 40, 180), score, track_id)
        for track_id, (frames, left, score) in enumerate(objects)
        for frame in frames
    ]
    frames, corners, scores, ids = zip(*rows, strict=True)
    return Boxes.from_columns(frames, corners, scores, 0, ids, ["vehicle"])


def write_low_confidence_incursions(directory, with_runway_false_positive):
    """Write six recordings in which the vehicle on the runway has the same score as persistent false positives."""
    paths = []
    for index in range(6):
        parked = [(range(FRAME_COUNT), 400 + 60 * column + index, 0.95) for column in range(6)]
        objects = [*parked, (range(20, 50), 180 + index, 0.75)]
        false_positives = [(range(FRAME_COUNT), 900 + 60 * column, 0.75) for column in range(4)]
        if with_runway_false_positive:
            false_positives.append((range(80, 110), 120, 0.75))
        topics = {
            "ground_truth": build_static_boxes(objects),
            "detections": build_static_boxes(objects + false_positives),
        }
        paths.append(write_topics(directory / f"r{index}", STAMPS_NS, topics))
    return paths


@pytest.fixture(scope="module")
def incursion_paths(tmp_path_factory):
    return write_low_confidence_incursions(tmp_path_factory.mktemp("incursions"), with_runway_false_positive=False)


@pytest.fixture(scope="module")
def incursion_tuning(incursion_paths):
    return tune(incursion_paths[:4], require=REQUIREMENTS, trials=40, **RUNWAY_OPTIONS)


def test_false_positive_limit_does_not_weaken_advisory(incursion_tuning):
    before, after = incursion_tuning.before, incursion_tuning.after
    assert after.false_positive_rate < 0.15 < before.false_positive_rate
    assert after.hazard_share <= before.hazard_share < 0.2
    assert not incursion_tuning.needs_hazard_limit


def test_fallback_tracker_detects_incursions_that_tuned_tracker_misses(incursion_tuning, incursion_paths, tmp_path):
    def evaluate_incursions(alerts_alone):
        path = tmp_path / f"{alerts_alone}.json"
        incursion_tuning.fitted.model_copy(update={"alerts_alone": alerts_alone}).save(path)
        return evaluate(incursion_paths[4:], fitted=path, **RUNWAY_OPTIONS).incursions

    with_fallback, without_fallback = evaluate_incursions(False), evaluate_incursions(True)
    assert with_fallback["tuned"].hazard_share == with_fallback["naive"].hazard_share
    assert (with_fallback["tuned"].missed, without_fallback["tuned"].missed) == (0, 2)


def test_false_alert_limit_met_by_missing_incursions_needs_hazard_limit(tmp_path):
    paths = write_low_confidence_incursions(tmp_path, with_runway_false_positive=True)
    requirements = ["miss_rate<0.5", "false_alert_share<0.2"]
    report = tune(paths, require=requirements, trials=40, **RUNWAY_OPTIONS)
    assert report.fitted.alerts_alone
    assert {result.verdict for result in report.requirements} == {"holds"}
    assert (report.after.hazard_share, report.verdict) == (1, "undecided")
    assert "clear for 100% of the time" in report.render_html().split("<table")[0]
    report = tune(paths[:2], require=[*requirements, "hazard_share<=1"], trials=40, **RUNWAY_OPTIONS)
    assert (report.fitted.alerts_alone, report.needs_hazard_limit) == (True, False)


@pytest.mark.parametrize(
    ("held_out_misses", "final_misses", "expected_verdict"),
    [(10, 10, "holds"), (10, 29, "undecided"), (40, 38, "fails"), (40, 10, "undecided")],
)
def test_verdict_accounts_for_saved_tracker(held_out_misses, final_misses, expected_verdict):
    requirement = parse_requirement("miss_rate<0.3")
    checker = RequirementChecker([requirement], "tuned", 0.4, 0.05)
    held_out, final = (
        checker.check_estimate(requirement, MetricEstimate.from_ratio(misses + np.arange(-4, 5), [100] * 9), 9)
        for misses in (held_out_misses, final_misses)
    )
    result = widen_to_final_tracker(requirement, held_out, final)
    assert result.verdict == requirement.compute_verdict(result.interval) == expected_verdict
    assert result.bound == max(held_out.bound, final.bound)
