import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sysuq_ros.core.boxes import Boxes
from sysuq_ros.metrics.detection import DetectionMatches

FRAME_COUNT = 8


def generate_boxes(rng, box_count):
    origins = rng.uniform(0, 20, (box_count, 2))
    frames = np.sort(rng.integers(FRAME_COUNT, size=box_count))
    corners = np.hstack((origins, origins + 30))
    return Boxes.from_columns(frames, corners, rng.random(box_count), 0, np.arange(box_count), classes=["car"])


@given(st.integers(0, 999))
def test_select_frames_equals_matching_selected_frames(seed):
    rng = np.random.default_rng(seed)
    detections, truth = generate_boxes(rng, 30), generate_boxes(rng, 20)
    labelled_mask, frame_mask = rng.random((2, FRAME_COUNT)) < 0.7
    frame_mask[rng.integers(FRAME_COUNT)] = True
    new_frames = np.where(frame_mask, frame_mask.cumsum() - 1, -1)
    expected = DetectionMatches.from_boxes(
        detections.remap_frames(new_frames), truth.remap_frames(new_frames), labelled_mask[frame_mask], 0.5
    )
    actual = DetectionMatches.from_boxes(detections, truth, labelled_mask, 0.5).select_frames(frame_mask)
    np.testing.assert_array_equal(actual.matched_ids, expected.matched_ids)
    np.testing.assert_array_equal(actual.is_recalled, expected.is_recalled)
    np.testing.assert_array_equal(actual.objects.frame, expected.objects.frame)
    np.testing.assert_array_equal(actual.detections.frame, expected.detections.frame)
