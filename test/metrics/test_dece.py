import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from netcal.metrics import ECE
from pycocotools.mask import iou

from sysuq_ros import InputError, dece, evaluate, pooled_dece
from sysuq_ros.metrics.dece import BinnedDetections, bin_by_rounding

MOT_PEDESTRIAN_CLASS = 1
MOT_IGNORED_CLASSES = (2, 7, 8, 12)


def match_mot_detections(sequence_path):
    """Return the scores and outcomes of a MOT sequence's detections, by an independent greedy matching."""
    truth, detections = (np.loadtxt(sequence_path / name, delimiter=",") for name in ("gt/gt.txt", "det/det.txt"))
    truth = truth[np.isin(truth[:, 7], (MOT_PEDESTRIAN_CLASS, *MOT_IGNORED_CLASSES))]
    scores, outcomes = [], []
    for frame in np.unique(detections[:, 0]):
        boxes, labels = detections[detections[:, 0] == frame], truth[truth[:, 0] == frame]
        overlaps = iou(boxes[:, 2:6], labels[:, 2:6], [0] * len(labels))
        is_pedestrian = labels[:, 7] == MOT_PEDESTRIAN_CLASS
        is_unmatched = is_pedestrian.copy()
        for score in np.unique(boxes[:, 6])[::-1]:
            pending_rows = list(np.flatnonzero(boxes[:, 6] == score))
            while pending_rows:
                row = pending_rows.pop(np.argmax((overlaps[pending_rows] * is_unmatched).max(axis=1)))
                is_true_positive = (overlaps[row] * is_unmatched).max() >= 0.5
                if is_true_positive:
                    is_unmatched[(overlaps[row] * is_unmatched).argmax()] = False
                if is_true_positive or (overlaps[row] * ~is_pedestrian).max() < 0.5:
                    scores.append(score)
                    outcomes.append(int(is_true_positive))
    return np.array(scores), np.array(outcomes)


@given(st.integers(0, 999), st.integers(0, 3), st.sampled_from([5, 10, 15]))
def test_pooled_dece_equals_netcal(seed, feature_count, bin_count):
    rng = np.random.default_rng(seed)
    values = rng.random((400, 1 + feature_count)).round(2)  # rounding puts many values on a bin edge
    outcomes = (rng.random(400) < values[:, 0] ** 2).astype(int)
    expected = ECE(bins=bin_count, detection=True).measure(values, outcomes)
    assert pooled_dece(values[:, 0], outcomes, values[:, 1:], bins=bin_count).value == pytest.approx(expected, abs=1e-9)


def test_reported_dece_equals_netcal_on_mot17(mot17):
    expected = ECE(bins=10, detection=True).measure(*match_mot_detections(mot17[3]))
    assert evaluate(mot17[3], designs=["baseline"]).detector.dece == pytest.approx(expected, abs=1e-9)


def test_dece_bins_scores_by_rounding():
    assert dece([0.58, 0.62, 0.9, 0.9], [1, 0, 1, 0]).value == pytest.approx((0.2 + 0.8) / 4)


def test_dece_bins_boxes_by_rounding():
    boxes = [[0, 0, 10, 10], [10, 10, 20, 20], [0, 0, 10, 10], [100, 0, 110, 10]]
    assert dece([0.58, 0.62, 0.9, 0.9], [1, 0, 1, 0], boxes).value == pytest.approx((0.2 + 0.1 + 0.9) / 4)


@pytest.mark.parametrize("detection_count", [1, 10, 100, 3000])
def test_noise_floor_equals_mean_dece_of_calibrated_detector(detection_count):
    rng = np.random.default_rng(0)
    scores = rng.random(detection_count)
    expected = np.mean([dece(scores, rng.random(detection_count) < scores).value for _ in range(2000)])
    assert dece(scores, np.ones(detection_count)).noise_floor == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    ("scores", "outcomes", "pattern"),
    [
        ([], [], r"confidence=.*\(0,\)"),
        ([37], [1], "confidence=.*37"),
        ([np.nan], [1], "confidence=.*nan"),
        ([0.5], [2], "correct=.*2"),
        ([0.5], [1, 0], r"correct=.*\(2,\)"),
    ],
)
def test_dece_rejects_invalid_detections(scores, outcomes, pattern):
    with pytest.raises(InputError, match=pattern):
        dece(scores, outcomes)


@pytest.mark.parametrize("value", [0, -1, np.nan])
@pytest.mark.parametrize(("function", "option"), [(dece, "confidence_bin"), (dece, "box_bin"), (pooled_dece, "bins")])
def test_dece_rejects_non_positive_bin_option(function, option, value):
    with pytest.raises(InputError, match=f"{option}=.*{value}"):
        function([0.2, 0.7], [0, 1], **{option: value})


@given(st.integers(0, 999), st.integers(0, 300))
def test_binned_detections_are_additive(seed, split_index):
    rng = np.random.default_rng(seed)
    scores = rng.random(300)
    outcomes = (rng.random(300) < scores).astype(float)
    corners = np.sort(rng.uniform(0, 200, (300, 2, 2)), axis=1).reshape(-1, 4)
    first, second = (
        BinnedDetections.from_detections(
            scores[rows], outcomes[rows], bin_by_rounding(scores[rows], corners[rows], 0.05, 50)
        )
        for rows in (slice(split_index), slice(split_index, None))
    )
    assert vars((first + second).compute_dece()) == pytest.approx(vars(dece(scores, outcomes, corners)))
