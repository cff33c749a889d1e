"""How well a tracker's confirmed tracks cover each labelled object, and which confirmed tracks are false.

Only confirmed tracks count, because a vehicle acts on no others.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.metrics.confidence_intervals import MetricEstimate, make_binomial_bounds
from sysuq_ros.metrics.label_density import compute_event_weights
from sysuq_ros.metrics.matching import TrackOverlaps


@dataclass(frozen=True)
class ObjectCoverage:
    object_ids: IntArray  # ascending
    existence: FloatArray  # of the matched track, averaged over the object's labelled frames, with 0 where unmatched
    false_track_ids: IntArray  # of confirmed tracks that match no object in most of their labelled frames
    false_track_weights: FloatArray  # the number of false tracks that each represents, above 1 with sparse labels

    def get_costs(self) -> FloatArray:
        """Return the cost of each object, followed by a cost of 1 for each false track."""
        return np.append(1 - self.existence, np.ones(len(self.false_track_ids)))

    def get_weights(self) -> FloatArray:
        """Return the weight of each element of `get_costs`."""
        return np.append(np.ones(len(self.object_ids)), self.false_track_weights)


def compute_object_coverage(overlaps: TrackOverlaps) -> ObjectCoverage:
    object_rows, track_rows, iou = overlaps.pairs
    assigned = overlaps.assign_pairs(iou * overlaps.is_matchable)
    matched_rows = track_rows[assigned]
    object_box_counts = overlaps.count_object_boxes()
    existence_sums = np.bincount(
        overlaps.object_indices[object_rows[assigned]], overlaps.existence[matched_rows], len(object_box_counts)
    )

    is_unmatched = overlaps.is_evaluated.copy()
    is_unmatched[matched_rows] = False
    labelled_box_counts = overlaps.count_track_boxes(overlaps.labelled_mask[overlaps.track_frames])
    is_false = overlaps.count_track_boxes(is_unmatched) > labelled_box_counts / 2
    track_lengths = np.bincount(overlaps.track_indices, minlength=len(is_false))
    return ObjectCoverage(
        object_ids=overlaps.object_ids,
        existence=existence_sums / object_box_counts,
        false_track_ids=overlaps.track_ids[is_false],
        false_track_weights=compute_event_weights(track_lengths[is_false], overlaps.labelled_mask),
    )


def estimate_failure_rate(
    costs: Sequence[FloatArray], weights: Sequence[FloatArray], threshold: float
) -> MetricEstimate:
    """Estimate the weighted fraction of costs above `threshold`. `costs` and `weights` have one array per recording."""
    failures = [weight[cost > threshold].sum() for cost, weight in zip(costs, weights, strict=True)]
    totals = [weight.sum() for weight in weights]
    return MetricEstimate.from_ratio(failures, totals, count_bounds=make_binomial_bounds(sum(failures), sum(totals)))
