"""The specification and the contract of a tracker: how its observations, levels l and onboard risk are derived.

There is one observation per labelled object, and one failing observation per false confirmed track. Rejected clutter
adds none, so a detector cannot lower the failure probability by reporting more of it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator

from sysuq_ros.analysis.contract import NEVER_CONFIRMED, NEVER_DETECTED, TRACKED, Contract
from sysuq_ros.analysis.failure_probability import Observations, Specification, evaluate_specification
from sysuq_ros.conformal.probabilities import convert_to_distributions
from sysuq_ros.conformal.sets import PredictionSets
from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.chunks import iter_group_masks
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.settings import Settings, to_lower_case, validate_settings
from sysuq_ros.metrics.confidence_intervals import check_upper_limit
from sysuq_ros.metrics.dece import bin_by_rounding, compute_grouped_dece
from sysuq_ros.metrics.object_coverage import ObjectCoverage, estimate_failure_rate
from sysuq_ros.metrics.units import Unit, estimate_by_group, get_group_indices
from sysuq_ros.tracking.fitted_tracker import FittedTracker
from sysuq_ros.tracking.risk import RECENT_TRACK_COUNT, RiskEstimator, RiskTable
from sysuq_ros.tracking.settings import TrackerSettings
from sysuq_ros.tracking.track_log import TrackLog
from sysuq_ros.tracking.tracker import Tracker
from sysuq_ros.tracking.tracker_types import TrackerTypeName

LevelName = Annotated[Literal["dece", "mean_confidence", "mean_set_size"], BeforeValidator(to_lower_case)]
# Maps (detections, their outcomes, their groups, the group count) to the level l of each group.
LevelFunction = Callable[[Boxes, FloatArray, IntArray, int], FloatArray]


def make_dece_level_function(confidence_bin: float, box_bin: float | None) -> LevelFunction:
    def compute_levels(detections: Boxes, outcomes: FloatArray, groups: IntArray, group_count: int) -> FloatArray:
        bin_indices = bin_by_rounding(detections.score, detections.corners, confidence_bin, box_bin)
        return compute_grouped_dece(detections.score, outcomes, bin_indices, groups, group_count)[0]

    return compute_levels


class TrackSystem(Settings):
    """The part of a contract that defines its tracker and its level l. The fields are keys of the contract file."""

    design: TrackerTypeName
    level: LevelName
    settings: TrackerSettings
    match_iou: float
    confidence_bin: float
    box_bin: float | None
    fitted: FittedTracker | None = None
    sets: PredictionSets | None = None  # over the two classes object and background
    recordings: dict[str, tuple[str, float, float]] = {}

    @classmethod
    def from_contract(cls, contract: Contract) -> "TrackSystem":
        if contract.system is None:
            raise InputError("the contract was made from a table, and names no tracker: check it against a table")
        return validate_settings(cls, contract.system, "the contract")

    def create_tracker(self) -> Tracker:
        return Tracker(self.design, self.fitted, self.settings)

    def make_level_function(self) -> LevelFunction:
        if self.level == "dece":
            return make_dece_level_function(self.confidence_bin, self.box_bin)
        return self._compute_mean_levels

    def compute_detection_levels(self, scores: FloatArray) -> FloatArray:
        """Return the per-detection values whose mean is a label-free l: the scores, or the prediction set sizes.

        The sets use a fixed draw of 0.5, so that the result is deterministic.
        """
        if self.sets is None or len(scores) == 0:
            return scores
        return self.sets(convert_to_distributions(scores), np.full(len(scores), 0.5)).sum(axis=1).astype(np.float64)

    def _compute_mean_levels(
        self, detections: Boxes, outcomes: FloatArray, groups: IntArray, group_count: int
    ) -> FloatArray:
        sums = np.bincount(groups, self.compute_detection_levels(detections.score), group_count)
        return sums / np.bincount(groups, minlength=group_count).clip(1)


@dataclass(frozen=True)
class ObjectObservations:
    """The observations of one recording: its objects, followed by its false tracks."""

    cost: FloatArray
    level: FloatArray
    z: NDArray[np.str_]
    weight: FloatArray
    unit: Unit | None = None  # None takes the recording as independent of all others


def build_object_observations(
    coverage: ObjectCoverage, log: TrackLog, detections: Boxes, matched_ids: IntArray, level_function: LevelFunction
) -> ObjectObservations:
    """Build one recording's observations. `matched_ids` is the result of `match_detections` for `detections`.

    An object's l comes from the detections matched to it, and a false track's l from the track's detections.
    """
    object_count = len(coverage.object_ids)
    false_track_count = len(coverage.false_track_ids)
    observation_count = object_count + false_track_count
    true_positive_rows = np.flatnonzero(matched_ids >= 0)
    is_in_false_track = np.isin(log.published_id, coverage.false_track_ids) & (log.detection_index >= 0)
    detection_rows = np.append(true_positive_rows, log.detection_index[is_in_false_track])
    observation_indices = np.append(
        np.searchsorted(coverage.object_ids, matched_ids[true_positive_rows]),
        object_count + np.searchsorted(coverage.false_track_ids, log.published_id[is_in_false_track]),
    )
    del true_positive_rows  # as long as the recording's detections

    levels = np.zeros(observation_count)
    for chunk_mask in iter_group_masks(observation_indices):
        indices = observation_indices[chunk_mask]
        rows = detection_rows[chunk_mask]
        outcomes = (matched_ids[rows] >= 0).astype(np.float64)
        levels[indices] = level_function(detections[rows], outcomes, indices, observation_count)[indices]

    is_detected = np.bincount(observation_indices, minlength=observation_count) > 0
    is_confirmed = np.append(coverage.existence > 0, np.ones(false_track_count, bool))
    scenarios = np.select([~is_detected, ~is_confirmed], [NEVER_DETECTED, NEVER_CONFIRMED], TRACKED)
    return ObjectObservations(coverage.get_costs(), levels, scenarios, coverage.get_weights())


def concatenate_observations(recordings: Sequence[ObjectObservations]) -> Observations:
    """Return the observations of all `recordings`, with their groups."""
    return Observations.from_columns(
        np.concatenate([recording.cost for recording in recordings]),
        np.concatenate([recording.level for recording in recordings]),
        np.concatenate([recording.z for recording in recordings]),
        np.repeat(
            get_group_indices([recording.unit for recording in recordings]),
            [len(recording.cost) for recording in recordings],
        ),
    )


def evaluate_object_specification(
    recordings: Sequence[ObjectObservations], threshold: float, alpha: float, bin_width: float, confidence: float
) -> Specification:
    """Evaluate a tracker's specification. The bins take observations as independent, and the verdict groups."""
    if threshold >= 1:
        raise InputError(
            f"the threshold is {threshold:g}, but a tracker's costs are 1 at most, so none can fail: "
            "make the contract again with a threshold below 1"
        )
    observations = replace(concatenate_observations(recordings), group=None)
    ungrouped = evaluate_specification(observations, threshold, alpha, (bin_width,), None, confidence)
    failure_rate = estimate_by_group(
        lambda rows: estimate_failure_rate([row.cost for row in rows], [row.weight for row in rows], threshold),
        recordings,
        [recording.unit for recording in recordings],
    )
    significance_level = 1 - confidence
    lower, upper = failure_rate.compute_bounds(significance_level)
    verdict = check_upper_limit(alpha, (lower, upper))
    required_count = None
    if verdict == "undecided":
        required_count = failure_rate.estimate_required_units(
            lambda bounds: check_upper_limit(alpha, bounds) != "undecided", significance_level
        )
    return replace(
        ungrouped,
        probability=failure_rate.value,
        lower_bound=lower,
        upper_bound=upper,
        verdict=verdict,
        units=failure_rate.unit_count,
        more_units=required_count and required_count - failure_rate.unit_count,
        assured_shift=alpha - upper if verdict == "holds" else None,
    )


def build_risk_table(contract: Contract) -> RiskTable:
    """Return the failure rate of tracked objects by level, and the fraction of observations that are not tracked."""
    (bin_width,) = contract.widths
    tracked_terms = [term for term in contract.terms if term.z == TRACKED]
    rates = {round(term.level[0] / bin_width): term.failures / term.count for term in tracked_terms}
    tracked_fraction = sum(term.count for term in tracked_terms) / max(sum(term.count for term in contract.terms), 1)
    return RiskTable(rates, bin_width, 1 - tracked_fraction)


def create_risk_estimate(contract: Contract, recent_track_count: int = RECENT_TRACK_COUNT) -> RiskEstimator:
    """Create the onboard estimator of the failure probability, which needs a contract with a label-free level."""
    system = TrackSystem.from_contract(contract)
    if system.level == "dece":
        raise InputError(
            "the contract's level is dece, which needs labels and is not available onboard: "
            "make the contract with `sysuq spec --level mean_confidence`"
        )
    return RiskEstimator(build_risk_table(contract), system.compute_detection_levels, recent_track_count)
