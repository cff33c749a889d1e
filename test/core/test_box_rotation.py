from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog
from scipy.spatial import ConvexHull, HalfspaceIntersection
from support import bags

from sysuq_ros import evaluate
from sysuq_ros.core.boxes import Boxes, rotate_boxes
from sysuq_ros.messages.definitions import DETECTIONS
from sysuq_ros.messages.detections import DetectionDecoder, encode_detections
from sysuq_ros.metrics.matching import compute_region_overlap, find_overlapping_pairs

ANGLES = st.floats(-7, 7) | st.sampled_from([0, np.pi / 4, np.pi / 2, -np.pi])
RECTANGLES = st.tuples(st.floats(0, 60), st.floats(0, 60), st.floats(2, 80), st.floats(2, 80), ANGLES)


def make_boxes(rectangles, class_name="ship"):
    """Return a frame for each of `rectangles`, which are rows of centre x, centre y, width, height and angle."""
    rows = np.array(rectangles, np.float64)
    corners, vertex_offsets = rotate_boxes(rows[:, :4], rows[:, 4])
    return Boxes.from_columns(range(len(rows)), corners, label=0, classes=[class_name], vertex_offsets=vertex_offsets)


def compute_ious(first, second):
    pairs = find_overlapping_pairs(first, second, len(first))
    return np.bincount(pairs.first, pairs.iou, len(first))


def compute_reference_area(*rectangles):
    """Intersect the rectangles' half-planes with Qhull. OpenCV's intersection is off by up to 0.001 in IoU."""
    half_planes = np.array(
        [
            (normal_x, normal_y, -normal_x * x - normal_y * y - size / 2)
            for x, y, width, height, angle in rectangles
            for turn, size in enumerate((width, height, width, height))
            for normal_x, normal_y in [(np.cos(angle + turn * np.pi / 2), np.sin(angle + turn * np.pi / 2))]
        ]
    )
    constraints = np.column_stack((half_planes[:, :2], np.ones(8)))
    *centre, radius = linprog([0, 0, -1], constraints, -half_planes[:, 2], bounds=(None, None)).x
    return ConvexHull(HalfspaceIntersection(half_planes, np.array(centre)).intersections).volume if radius > 0 else 0


@pytest.fixture(scope="module")
def random_pairs():
    """Two sets of rectangles, a third of them unrotated, and the areas of their intersections."""
    rng = np.random.default_rng(0)
    first, second = rng.uniform((0, 0, 2, 2, -7), (60, 60, 80, 80, 7), (2, 300, 5))
    first[::3, 4] = second[:100, 4] = 0
    return first, second, np.array(list(map(compute_reference_area, first, second)))


def test_rotated_iou_matches_qhull(random_pairs):
    first, second, areas = random_pairs
    expected = areas / (first[:, 2] * first[:, 3] + second[:, 2] * second[:, 3] - areas)
    assert compute_ious(make_boxes(first), make_boxes(second)) == pytest.approx(expected, abs=1e-9)


def test_rotated_region_overlap_matches_qhull(random_pairs):
    first, second, areas = random_pairs
    fractions = compute_region_overlap(make_boxes(first), make_boxes(second, "ignore_region"), len(first))
    assert fractions == pytest.approx(areas / (first[:, 2] * first[:, 3]), abs=1e-9)


def test_rotated_iou_is_invariant_to_stretching(random_pairs):
    first, second = map(make_boxes, random_pairs[:2])
    stretched = (replace(boxes, corners=boxes.corners * [3, 0.5, 3, 0.5] + 1e4) for boxes in (first, second))
    assert compute_ious(*stretched) == pytest.approx(compute_ious(first, second), abs=1e-9)


@given(RECTANGLES)
def test_rotated_box_equals_its_quarter_turn_with_swapped_sides(rectangle):
    x, y, width, height, angle = rectangle
    boxes = make_boxes([rectangle])
    assert compute_ious(boxes, boxes).tolist() == [1]
    assert compute_ious(boxes, make_boxes([(x, y, height, width, angle + np.pi / 2)])) == pytest.approx(1, abs=1e-4)
    assert boxes.compute_sizes() == pytest.approx(np.sqrt(width * height))


@given(RECTANGLES)
def test_encoded_detections_keep_rotation(rectangle):
    boxes = make_boxes([rectangle])
    _, decoded = DetectionDecoder().decode([encode_detections(0, "camera", boxes)])
    assert compute_ious(boxes, decoded) == pytest.approx(1, abs=1e-4)


def test_unrotated_boxes_have_no_vertex_offsets():
    assert make_boxes([(5, 5, 4, 2, 0), (5, 5, 4, 2, float(np.float32(np.pi / 2)))]).vertex_offsets is None


def make_ship_topic(angle, track_id="", missed_frames=()):
    """Return two ships of 100 x 10 pixels: one at `angle`, and one at 45 degrees."""
    ships = [
        {
            "bbox": {"center": {"position": {"x": x, "y": 200.0}, "theta": theta}, "size_x": 100.0, "size_y": 10.0},
            "results": [{"hypothesis": {"class_id": "ship", "score": 0.99}}],
            "id": track_id and f"{track_id}{x}",
        }
        for x, theta in ((200.0, angle), (600.0, np.pi / 4))
    ]
    return DETECTIONS, [
        bags.serialize_message("humble", DETECTIONS, stamp_ns, detections=[] if index in missed_frames else ships)
        for index, stamp_ns in enumerate(bags.make_stamps_ns(40))
    ]


@pytest.mark.parametrize(("angle", "matched_fraction"), [(np.pi / 4, 1), (-np.pi / 4, 0.5)])
def test_evaluate_matches_boxes_by_rotated_iou(tmp_path, angle, matched_fraction):
    """Both angles give the same envelope."""
    topics = {
        "/ground_truth": make_ship_topic(np.pi / 4, "ship"),
        "/detections": make_ship_topic(angle, missed_frames=[20]),
        "/external": make_ship_topic(angle, "track"),
    }
    bag = bags.write_bag(tmp_path / "bag", topics)
    results = evaluate(bag, detections="/detections", tracks={"external": "/external"}, designs=["naive"])
    assert results.detector.recall == matched_fraction * 39 / 40
    assert (results.detector.ap > 0.9) == (matched_fraction == 1)
    assert results.trackers["external"].miss_rate == 1 - matched_fraction
    assert results.trackers["naive"].miss_rate == pytest.approx(1 - matched_fraction, abs=0.06)
