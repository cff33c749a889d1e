"""The verdicts on the twelve simulated landings, with the shipped detector."""

import json
import runpy
from dataclasses import replace

import numpy as np
import pytest
from support.degradation import write_topics
from support.manual import REPOSITORY_ROOT

from sysuq_ros import Detector, compare, evaluate
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.messages.images import LazyImage
from sysuq_ros.recordings.bag_writer import encode_box_topic, encode_source_topics, write_bag
from sysuq_ros.recordings.source import BoxStream
from sysuq_ros.simulation.landings import LANDINGS
from sysuq_ros.simulation.recording import create_landing_source


@pytest.fixture(scope="module")
def landings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("landings")
    detector = Detector(RUNWAY_MODEL, threads=1, device="cpu")
    rng = np.random.default_rng(0)
    paths = []
    for name, landing in LANDINGS.items():
        source = create_landing_source(landing)
        stamps_ns, truth = source.truth.stamps_ns, source.truth.boxes
        frames = [detector(image.decode()).as_boxes(detector.classes) for _, image in source.images.read()]
        boxes = replace(Boxes.concatenate(frames, [1] * len(frames)), class_scores=None)
        topics = {
            "ground_truth": truth,
            "detections": boxes,
            "no_vehicles": boxes[~boxes.get_class_mask(["vehicle"])],
            "empty": boxes[:0],
            "dropped": boxes[rng.random(len(boxes)) > 0.0275],  # a fifth of the dropped boxes have a duplicate
        }
        frame_indices = np.arange(len(stamps_ns))
        sparse_truth = truth.remap_frames(np.where(frame_indices % 5, -1, frame_indices // 5))
        other_topics = {
            "/runway": encode_source_topics(source)["/runway"],
            "/every_fifth": encode_box_topic(BoxStream(stamps_ns[::5], sparse_truth, "")),
        }
        paths.append(write_topics(directory / name, stamps_ns, topics, **other_topics))
    return paths


@pytest.mark.parametrize(("new_topic", "status"), [("detections", 0), ("no_vehicles", 1), ("empty", 1)])
def test_compare_passes_only_undegraded_detector(sysuq, landings, new_topic, status):
    sysuq("compare", *landings, "--detections", "detections", "--detections", new_topic, status=status)


def test_compare_resolves_recall_drop_of_two_points(landings):
    recall = compare(landings, detections=["detections", "dropped"]).differences[0]
    assert (recall.name, recall.change, recall.verdict) == ("recall", pytest.approx(-0.02, abs=0.003), "fails")


def test_contract_failure_probability_grows_with_degradation(sysuq, landings):
    sysuq("spec", *landings, "--threshold", 0.4, "--alpha", 0.65, "-o", "contract.json")
    original, no_vehicles, empty = (
        json.loads(sysuq("check", "contract.json", *landings, "--detections", topic, "--json", status=status).out)
        for topic, status in (("detections", 0), ("no_vehicles", 3), ("empty", 1))
    )
    assert original["probability"] < no_vehicles["probability"] < empty["probability"] == 1


@pytest.mark.parametrize("tracker", ["naive", "baseline"])
def test_metrics_agree_with_labels_on_every_fifth_frame(landings, tracker):
    costs = ["miss_rate", "false_positive_rate", "motp", "dece", "failing_share", "hazard_share", "false_alert_share"]
    scores = ["recall", "precision", "vehicle.recall", "hota", "idf1", "mota", "alerted_share"]
    rates = ["false_tracks_per_hour<9", "false_alerts_per_hour<9"]
    requirements = [*(f"{name}<0.5" for name in costs), *(f"{name}>0.5" for name in scores), *rates]
    dense, sparse = (
        evaluate(landings, ground_truth=topic, require=requirements, designs=[tracker])
        for topic in ("ground_truth", "every_fifth")
    )
    for expected, actual in zip(dense.requirements, sparse.requirements, strict=True):
        lower, upper = expected.interval
        assert abs(actual.measured - expected.measured) < (upper - lower) / 4, expected.name
    assert sparse.incursions[tracker].clear_seconds == pytest.approx(dense.incursions[tracker].clear_seconds, rel=0.05)


def test_recommendation_penalizes_false_alerts(landings):
    results = evaluate(landings)
    recommendation = results.recommendation
    assert {recommendation.design, recommendation.ranking[1]} == {"naive", "histogram"}
    assert recommendation.ranking[-1] == "baseline"  # it alerts the most, in occupied and in clear time
    assert not recommendation.clear_winner
    assert "no clear winner" in results.render_html()


def test_recommendation_excludes_tracker_that_confirms_nothing(landings):
    results = evaluate(landings, tracker={"false_confirmation": 1e-300}, designs=["naive", "baseline"])
    assert (results.recommendation.design, results.recommendation.silent) == ("baseline", ["naive"])


def test_report_recommends_no_tracker_without_detections(landings):
    assert "None: even" in evaluate(landings, detections="empty").render_html()


def test_dirt_over_runway_alone_reads_unknown(tmp_path):
    """A truck is on the runway, and the dirt hides it without lowering the overall health enough for an alarm."""
    create_faults = runpy.run_path(str(REPOSITORY_ROOT / "benchmarks/dirty_runway.py"))["create_faults"]
    source = create_landing_source(LANDINGS["overcast_truck_stopped"], range(50, 70))
    apply_dirt = create_faults(1)["Dirt over the runway"]
    images = [
        (stamp_ns, LazyImage.from_pixels(apply_dirt(image.decode(), outline)))
        for (stamp_ns, image), outline in zip(source.images.read(), source.outlines.polygons, strict=True)
    ]
    dirty_source = replace(source, images=replace(source.images, read=lambda: iter(images)))
    write_bag(tmp_path / "bag", encode_source_topics(dirty_source))
    options = {"model": RUNWAY_MODEL, "designs": ["naive"], "sweep": False, "trust_inputs": True}
    assert evaluate(tmp_path / "bag", **options).incursions["naive"].hazard_share > 0.5
    result = evaluate(tmp_path / "bag", calibration=RUNWAY_CALIBRATION, **options).zones["runway"]["naive"]
    assert result.hazard_share == 0
    assert result.by_recording["bag"].states[-1].cause == "the detector is blind on the runway"
