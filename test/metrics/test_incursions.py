import json

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2
from support import bags
from support.runway import PARKED, TRUCK, make_boxes
from support.scenes import write_mot_sequence

from sysuq_ros import evaluate
from sysuq_ros.messages.definitions import DETECTIONS, POLYGON
from sysuq_ros.messages.detections import encode_detections
from sysuq_ros.messages.polygons import encode_polygon
from sysuq_ros.tracking.outlines import is_in_contact

RUNWAY = [[100, 0], [200, 0], [200, 400], [100, 400]]
STAMPS_NS = bags.make_stamps_ns(100)


def make_box_topic(objects):
    """Return a detection topic for `objects`, each of which is (frames, x, y)."""
    messages = []
    for frame, stamp_ns in enumerate(STAMPS_NS):
        boxes = [((x, y, 20, 20), {"car": 1.0}, str(y)) for frames, x, y in objects if frame in frames]
        messages.append(bags.serialize_detections(stamp_ns, boxes))
    return DETECTIONS, messages


def make_outline_topic(stamps_ns):
    polygon = {"points": [{"x": x, "y": y} for x, y in RUNWAY]}
    return POLYGON, [bags.serialize_message("humble", POLYGON, stamp_ns, polygon=polygon) for stamp_ns in stamps_ns]


@pytest.fixture(scope="module")
def outline_topic():
    return make_outline_topic(STAMPS_NS)


@pytest.fixture(scope="module")
def evaluate_bag(tmp_path_factory):
    """A function that evaluates a bag of default topics and its `topics`. The recorded tracker is named custom."""
    truth = make_box_topic([(range(10, 30), 150, 50), (range(50, 60), 150, 150), (range(100), 20, 250)])
    # The first intruder is detected late. The second is missed, while a false positive is elsewhere on the runway.
    # A later false positive is on an empty runway.
    boxes = make_box_topic(
        [(range(14, 33), 150, 50), (range(52, 56), 150, 350), (range(80, 85), 150, 300), (range(100), 20, 250)]
    )

    def run_evaluation(topics, **options):
        default_topics = {"/ground_truth": truth, "/detections": boxes, "/custom": boxes}
        path = bags.write_bag(tmp_path_factory.mktemp("incursions") / "bag", default_topics | topics)
        return evaluate(path, tracks={"custom": "/custom"}, designs=["baseline"], **options)

    return run_evaluation


@pytest.fixture(scope="module")
def advisories(evaluate_bag, outline_topic):
    return evaluate_bag({"/runway": outline_topic}).incursions


@given(st.integers(0, 999))
def test_contact_mask_equals_opencv(seed):
    rng = np.random.default_rng(seed)
    polygon = rng.uniform(0, 100, (6, 2))
    left, bottom, width = rng.uniform(1, (100, 100, 30))
    contour = polygon.astype(np.float32)
    depth = max(cv2.pointPolygonTest(contour, (x, bottom), True) for x in np.linspace(left, left + width, 2000))
    if abs(depth) > 0.02:
        assert is_in_contact(np.array([left, bottom - 50, left + width, bottom]), polygon, 0.0) == (depth > 0)


def test_advisory_counts_events(advisories):
    advisory = advisories["custom"]
    assert (advisory.incursions, advisory.missed, advisory.false_alerts, advisory.unknown_frames) == (2, 1, 1, 0)


def test_advisory_measures_time_to_alert(advisories):
    assert advisories["custom"].median_time_to_alert == pytest.approx(0.4)
    assert advisories["baseline"].median_time_to_alert == pytest.approx(0.6)


def test_false_alert_rate_has_poisson_bound(advisories):
    advisory = advisories["custom"]
    assert advisory.clear_seconds == pytest.approx(3.0, abs=0.21)
    assert advisory.false_alerts_per_hour == pytest.approx(3600 / advisory.clear_seconds)
    expected_bound = chi2.ppf(0.95, 4) / 2 * advisory.false_alerts_per_hour
    assert advisory.false_alerts_per_hour_upper_bound == pytest.approx(expected_bound)


def test_advisory_measures_time_fractions(advisories):
    advisory = advisories["custom"]
    # Frames 10 to 29 and 50 to 59 are occupied. Alerts start at frames 14 and 52. The first 5 frames are the warm-up.
    assert advisory.alerted_share == pytest.approx((16 + 8) / 30)
    assert advisory.hazard_share == pytest.approx(6 / 30)
    assert advisory.longest_gap == pytest.approx(0.4)
    assert advisory.unknown_share == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("detected_segments", "missed_count", "gap_s"),
    [([range(10, 90)], 0, 0), ([[10]], 1, 6.9), ([range(80, 90)], 1, 7), ([range(10, 40), range(70, 90)], 1, 2)],
)
def test_incursion_is_missed_without_sustained_alert(
    evaluate_bag, outline_topic, detected_segments, missed_count, gap_s
):
    boxes = make_box_topic([(frames, 150, 50) for frames in detected_segments])
    truth = make_box_topic([(range(10, 90), 150, 50)])
    topics = {"/runway": outline_topic, "/ground_truth": truth, "/custom": boxes, "/detections": boxes}
    advisory = evaluate_bag(topics).incursions["custom"]
    assert (advisory.incursions, advisory.missed, advisory.longest_gap) == (1, missed_count, pytest.approx(gap_s))


def test_permanent_alert_counts_as_false_alert(evaluate_bag, outline_topic):
    results = evaluate_bag({"/runway": outline_topic, "/custom": make_box_topic([(range(10, 100), 150, 50)])})
    assert results.incursions["custom"].false_alerts == 1


def test_advisory_is_unknown_on_invalid_input(evaluate_bag):
    # Frames 0 to 49 have an outline with another frame_id, and frames 70 to 99 have a non-finite score.
    outlines, detections = [], []
    for frame, stamp_ns in enumerate(STAMPS_NS):
        outlines.append(encode_polygon(stamp_ns, "map" if frame < 50 else "camera", np.array(RUNWAY)))
        boxes = make_boxes([(PARKED, 1), (TRUCK, np.nan if frame >= 70 else 0.1)], "car")
        detections.append(encode_detections(stamp_ns, "camera", boxes))
    topics = {
        "/runway": (POLYGON, outlines),
        "/detections": (DETECTIONS, detections),
        "/custom": make_box_topic([([0], 9, 9)]),
    }
    results = evaluate_bag(topics, trust_inputs=True)  # by design, the detections match no label
    states = [(run.state, run.frames) for run in results.incursions["custom"].by_recording["bag"].states]
    assert states == [("unknown", 50), ("unknown", 5), ("clear", 15), ("unknown", 30)]
    assert "'map'" in results.recordings[0].notes[0]


def test_advisory_is_unknown_with_stale_outline(evaluate_bag, tmp_path):
    results = evaluate_bag({"/runway": make_outline_topic(STAMPS_NS[10:20])})
    advisory = results.incursions["custom"]
    assert (advisory.unknown_frames, advisory.clear_seconds, advisory.false_alerts_per_hour) == (85, 0, None)
    results.save(tmp_path / "out")
    assert "85 labelled frames" in (tmp_path / "out/report.html").read_text()


def test_polygon_topic_with_other_name_is_ignored(evaluate_bag, outline_topic):
    assert evaluate_bag({"/footprint": outline_topic}).incursions == {}


@pytest.mark.parametrize("setting", [f"runway_polygon: {RUNWAY}", "labels: coco.json"])
def test_outline_is_read_from_settings_or_labels(tmp_path, monkeypatch, setting):
    monkeypatch.chdir(tmp_path)
    frames = (1, 2, 3)
    rows = [[frame, 1, 140, 40, 20, 20, 1] for frame in frames]
    write_mot_sequence("scene", 3, rows, rows[1:])
    shapes = (
        {"category_id": 1, "bbox": rows[0][2:6], "track_id": 1},
        {"category_id": 2, "segmentation": [np.ravel(RUNWAY).tolist()]},
    )
    labels = {
        "categories": [{"id": 1, "name": "car"}, {"id": 2, "name": "Runway"}],
        "images": [{"id": frame, "file_name": f"{frame:06d}.jpg"} for frame in frames],
        "annotations": [{"image_id": frame, **shape} for frame in frames for shape in shapes],
    }
    (tmp_path / "coco.json").write_text(json.dumps(labels))
    (tmp_path / "study.yaml").write_text(f"recordings: scene\nstreams:\n  {setting}")
    results = evaluate("study.yaml")
    assert results.incursions["naive"].median_time_to_alert == pytest.approx(0.1)
    assert results.incursions["baseline"].missed == 1
    assert results.recommendation.ranking == ["naive", "baseline"]
