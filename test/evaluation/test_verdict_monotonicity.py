"""Degrading a detector improves no verdict, specification or tolerated range."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from support import bags, models
from support.degradation import DEGRADATIONS, drop_all, drop_frames, generate_traffic, write_topics
from support.scenes import write_squares_scene

from sysuq_ros import Detector, compare, evaluate
from sysuq_ros.core.detections import Detections

VERDICT_RANKS = {"fails": 0, "undecided": 1, "holds": 2}
STRENGTHS = (0.3, 1.0)
FRAME_COUNT = 200
# The original detector's verdicts. It fails the last three through its false negatives.
EXPECTED_VERDICTS = {
    ("false_tracks_per_hour<1500",): "holds",
    ("precision>0.9",): "holds",
    ("vehicle.recall>0.8", "false_positive_rate<0.2", "failing_share<0.3"): "holds",
    ("false_positive_rate<0.1", "miss_rate<0.03"): "fails",
    ("hota>0.9",): "fails",
    ("failing_share<0.02",): "fails",
}
# A set without a limit on misses gets the default one, so it needs its own evaluation. The others share one.
SHARED_REQUIREMENTS = tuple(text for requirements in list(EXPECTED_VERDICTS)[2:] for text in requirements)


def get_topic_names(degrade):
    return [f"{degrade.__name__}_{index}" for index in range(len(STRENGTHS))]


@pytest.fixture(scope="module", params=[0, 1], ids="seed{}".format)
def recordings(request, tmp_path_factory):
    """Bags with the topic `original`, and one topic for each degradation and strength."""
    directory = tmp_path_factory.mktemp("traffic")
    paths = []
    for index in range(8):
        rng = np.random.default_rng((request.param, index))
        truth, original = generate_traffic(rng, FRAME_COUNT)
        degraded = {
            topic: degrade(original, FRAME_COUNT, strength, rng)
            for degrade in DEGRADATIONS
            for topic, strength in zip(get_topic_names(degrade), STRENGTHS, strict=True)
        }
        topics = {"ground_truth": truth, "original": original, **degraded}
        paths.append(
            write_topics(directory / str(index), np.array(bags.make_stamps_ns(FRAME_COUNT, bags.SECOND_NS)), topics)
        )
    return tuple(paths)


@cache
def evaluate_topic(recordings, topic, requirements):
    return evaluate(recordings, detections=topic, require=requirements, designs=["baseline", "naive"], alpha=0.3)


def compute_verdict(recordings, topic, requirements):
    if requirements[0] not in SHARED_REQUIREMENTS:
        return evaluate_topic(recordings, topic, requirements).verdict
    results = evaluate_topic(recordings, topic, SHARED_REQUIREMENTS).requirements
    return min((results[SHARED_REQUIREMENTS.index(text)].verdict for text in requirements), key=VERDICT_RANKS.get)


@pytest.mark.parametrize("degrade", DEGRADATIONS)
def test_verdict_never_improves(recordings, degrade):
    for requirements, expected_verdict in EXPECTED_VERDICTS.items():
        original, mild, severe = (
            compute_verdict(recordings, topic, requirements) for topic in ("original", *get_topic_names(degrade))
        )
        assert VERDICT_RANKS[original] >= VERDICT_RANKS[mild] >= VERDICT_RANKS[severe]
        assert original == expected_verdict
        if degrade is drop_all:
            assert severe == "fails"


@pytest.mark.parametrize("degrade", DEGRADATIONS)
def test_failure_probability_never_improves(recordings, degrade):
    original, mild, severe = (
        evaluate_topic(recordings, topic, SHARED_REQUIREMENTS).specification["naive"]
        for topic in ("original", *get_topic_names(degrade))
    )
    assert original.verdict == "holds"
    assert min(mild.probability, severe.probability) >= original.lower_bound


@pytest.mark.parametrize("degrade", DEGRADATIONS)
def test_comparison_never_passes_degraded_detector(recordings, degrade):
    mild, severe = (compare(recordings, detections=["original", topic]).verdict for topic in get_topic_names(degrade))
    assert mild != "holds"
    assert severe == "fails"


def test_miss_rate_limit_bounds_trade_for_false_positives(recordings):
    """Two limits cannot forbid a trade between them. A comparison does."""
    original, mild, severe = (
        evaluate(recordings, detections=topic, designs=["naive"])
        for topic in ("original", *get_topic_names(drop_frames))
    )
    assert mild.trackers["naive"].false_positive_rate < original.trackers["naive"].false_positive_rate
    assert [results.requirements[0].verdict for results in (original, mild, severe)] == ["holds", "holds", "fails"]
    assert severe.verdict == "fails"


def test_contract_passes_only_original_detector_on_held_out_recordings(sysuq, recordings):
    limits = ("--threshold", 0.4, "--alpha", 0.35, "--level", "mean_confidence")
    sysuq("spec", *recordings[:4], "--detections", "original", *limits, "-o", "contract.json")
    sysuq("check", "contract.json", *recordings[4:], "--detections", "original")
    for degrade in DEGRADATIONS[1:]:
        topic = get_topic_names(degrade)[-1]
        output = sysuq("check", "contract.json", *recordings[4:], "--detections", topic, "--json", status=1)
        assert json.loads(output.out)["probability"] >= 0.5, topic


@pytest.fixture(scope="module")
def sweep_options(tmp_path_factory):
    directory = tmp_path_factory.mktemp("squares")
    return {
        "recordings": [write_squares_scene(directory / str(seed), seed) for seed in range(6)],
        "model": models.save_bright_cell_detector(directory / "cells.onnx"),
        "designs": ["naive"],
        "cache": {"max_gb": 0},
        "require": ["miss_rate<0.4", "false_positive_rate<0.4"],
        "robustness": {"samples": 9},
    }


@pytest.fixture(scope="module")
def original_sweep(sweep_options):
    return evaluate(**sweep_options).trackers["naive"]


def test_tolerated_range_matches_known_detector(original_sweep):
    # Squares of 175 and the ground of 50 are confirmed above a grey level of 125.
    assert original_sweep.operating_range == (-25, 75)
    miss_rate, false_positive_rate = original_sweep.requirement_sweep
    assert miss_rate.measured[0] == 1
    assert np.logical_and(miss_rate.met, false_positive_rate.met).tolist() == [False] * 3 + [True] * 5 + [False]


@pytest.mark.parametrize("degrade", DEGRADATIONS)
def test_tolerated_range_never_grows(sweep_options, original_sweep, monkeypatch, degrade):
    detect = Detector.__call__
    degraded_images = []

    def detect_degraded(self, image):
        degraded_images.append(image.shape)
        rng = np.random.default_rng(int(image.sum()))
        boxes = detect(self, image).as_boxes(self.classes)
        boxes = degrade(replace(boxes, frame=boxes.frame + rng.integers(10)), 10, 0.5, rng)
        return Detections(boxes.corners, boxes.score, boxes.label, None, self.classes)

    monkeypatch.setattr(Detector, "__call__", detect_degraded)
    degraded_sweep = evaluate(**sweep_options).trackers["naive"]
    assert len(degraded_images) == 6 * 24 * 9
    assert not (np.array(degraded_sweep.tolerated) & ~np.array(original_sweep.tolerated)).any()
