"""Split conformal margins for the edges of confirmed tracks, fitted with MAPIE, and their coverage.

A margin covers its fraction of boxes that are exchangeable with those it was fitted on. Recordings differ, so that
holds at best pooled over many, and `tune` reports the coverage of each held-out recording.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.metrics.matching import match_detections, select_objects
from sysuq_ros.recordings.recording import Recording
from sysuq_ros.tracking.box_margins import EDGE_NAMES, BoxMargins

MARGIN_CONFIDENCE = 0.9
SIZE_OFFSET_PX = 8.0
MIN_BOX_COUNT = 100  # with fewer, zones keep the fixed margin
# A looser match than that of the metrics, which would exclude the very errors that a margin is for.
MIN_MATCH_IOU = 0.3
EDGE_COLUMNS = [0, 2, 3]  # of a box's corners, for EDGE_NAMES
SIDE_COLUMNS = [0, 0, 1]  # of its width and height


@dataclass(frozen=True)
class MarginCoverage:
    """For each edge, the fraction of matched boxes whose labelled edge is within the margin."""

    recording: str
    box_count: int
    left: float
    right: float
    bottom: float
    all_edges: float


def pair_with_truth(recording: Recording, tracks: Boxes) -> tuple[FloatArray, FloatArray]:
    """Return the corners of the `tracks` that match a ground-truth box, and the corners of those boxes."""
    object_ids = match_detections(tracks, recording.truth, recording.labelled_mask, MIN_MATCH_IOU)
    tracks, object_ids = tracks[object_ids >= 0], object_ids[object_ids >= 0]
    objects = select_objects(recording.truth)
    _, id_ranks = np.unique(np.append(objects.id, object_ids), return_inverse=True)
    keys = id_ranks * len(recording.stamps_ns) + np.append(objects.frame, tracks.frame)
    order = np.argsort(keys[: len(objects)])
    rows = order[np.searchsorted(keys[order], keys[len(objects) :])]
    return tracks.corners, objects.corners[rows]


def compute_edge_errors(recording: Recording, tracks: Boxes) -> FloatArray:
    """Return a row for each of `tracks` that matches a label: its errors at EDGE_NAMES, in the margins' unit."""
    corners, true_corners = pair_with_truth(recording, tracks)
    sides = (corners[:, 2:] - corners[:, :2])[:, SIDE_COLUMNS]
    return np.asarray((true_corners - corners)[:, EDGE_COLUMNS] / (sides + SIZE_OFFSET_PX))


def fit_box_margins(edge_errors: Sequence[FloatArray]) -> BoxMargins | None:
    """Return the margins for the `compute_edge_errors` of several recordings, or None if they have too few rows."""
    errors = np.concatenate(edge_errors)
    if len(errors) < MIN_BOX_COUNT:
        return None
    from mapie.regression import SplitConformalRegressor  # slow to import, and only `tune` needs it
    from sklearn.dummy import DummyRegressor

    # The tracker is the model, and it predicts an error of 0.
    features = np.zeros((len(errors), 1))
    model = DummyRegressor(strategy="constant", constant=0.0).fit(features, errors[:, 0])
    ratios = {}
    for name, targets in zip(EDGE_NAMES, errors.T, strict=True):
        regressor = SplitConformalRegressor(model, confidence_level=MARGIN_CONFIDENCE, prefit=True)
        _, intervals = regressor.conformalize(features, targets).predict_interval(features[:1])
        ratios[name] = float(intervals[0, 1, 0])
    return BoxMargins(**ratios, size_offset=SIZE_OFFSET_PX, confidence=MARGIN_CONFIDENCE)


def measure_coverage(recording: Recording, tracks: Boxes, margins: BoxMargins | None) -> MarginCoverage | None:
    """Return the coverage of `margins` for the confirmed `tracks`, or None without margins or matches."""
    if margins is None or len(errors := compute_edge_errors(recording, tracks)) == 0:
        return None
    is_covered = np.abs(errors) <= margins.ratios
    left, right, bottom = is_covered.mean(axis=0).tolist()
    return MarginCoverage(recording.name, len(errors), left, right, bottom, float(is_covered.all(axis=1).mean()))
