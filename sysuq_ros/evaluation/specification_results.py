"""The `specification` section of results.json: each tracker's P(C > c | l), and the D-ECE level that it allows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import dropwhile, takewhile

import numpy as np

from sysuq_ros.analysis.contract import NEVER_DETECTED
from sysuq_ros.analysis.failure_probability import ProbabilityBounds, SpecificationSummary, specification
from sysuq_ros.analysis.tracker_contract import concatenate_observations, evaluate_object_specification
from sysuq_ros.core.arrays import BoolArray, FloatArray
from sysuq_ros.core.numerics import round_to_bins
from sysuq_ros.evaluation.settings import SpecificationSettings
from sysuq_ros.evaluation.tracker_results import ExistenceResult, TrackRows


@dataclass(frozen=True)
class LevelBin:
    """The observations whose D-ECE rounds to `level`. An empty bin is unknown, and does not count as safe."""

    level: float
    count: int
    failures: int
    probability: float | None
    lower_bound: float
    upper_bound: float
    z: str | None = None  # this field and the following ones are those of FailureBin, and None for an empty bin
    units: int | None = None
    share: float | None = None
    largest_share: float | None = None


@dataclass(frozen=True)
class LevelTable:
    bins: list[LevelBin]
    lowest_level: float | None
    allowed_level: float | None  # any P(l) with all its mass in the bins up to this level meets alpha
    assured_level: float | None  # the same by the bins' upper bounds


@dataclass(frozen=True)
class TrackTable(LevelTable):
    """The table of Deglurkar et al. (2024), with one observation per track.

    Correctly rejected clutter dilutes its failure probability, so it has no verdict.
    """

    tracks: int
    probability: float | None


@dataclass(frozen=True)
class SpecificationResult(LevelTable, SpecificationSummary):
    """One tracker's specification. Its bins exclude objects that were never detected, which have no D-ECE."""

    groups: ProbabilityBounds
    objects: int
    failing_objects: int
    never_detected: int
    false_tracks: int
    by_track: TrackTable
    confirmed_probability: float | None  # this field and the next two are over tracks, as in `by_track`
    mean_dece: float | None
    mean_noise_floor: float | None


def build_specification_result(
    recordings: Sequence[ExistenceResult], settings: SpecificationSettings
) -> SpecificationResult:
    """Aggregate one tracker's results on `recordings`."""
    recording_observations = [recording.observations for recording in recordings]
    result = evaluate_object_specification(
        recording_observations, settings.threshold, settings.alpha, settings.bin_width, settings.confidence
    )
    observations = concatenate_observations(recording_observations)
    assert observations.cost is not None
    is_detected = observations.z != NEVER_DETECTED
    object_table = _build_level_table(
        observations.cost[is_detected], observations.level[is_detected, 0], float((~is_detected).mean()), settings
    )
    false_track_count = sum(recording.false_track_count for recording in recordings)

    tracks = TrackRows.concatenate(recording.rows for recording in recordings)
    costs, levels, noise_floors, is_confirmed = tracks.load_columns("cost", "dece", "noise_floor", "confirmed")
    track_table = TrackTable(
        **vars(_build_level_table(costs, levels, 0.0, settings)),
        tracks=len(costs),
        probability=_compute_mean(costs > settings.threshold),
    )
    return SpecificationResult(
        **{field.name: getattr(result, field.name) for field in fields(SpecificationSummary)},
        **vars(object_table),
        groups=result.get_bounds(),
        objects=len(observations) - false_track_count,
        failing_objects=int((observations.cost > settings.threshold).sum()) - false_track_count,
        never_detected=int((~is_detected).sum()),
        false_tracks=false_track_count,
        by_track=track_table,
        confirmed_probability=_compute_mean(costs[is_confirmed] > settings.threshold),
        mean_dece=_compute_mean(levels),
        mean_noise_floor=_compute_mean(noise_floors),
    )


def _build_level_table(
    costs: FloatArray, levels: FloatArray, undetected_fraction: float, settings: SpecificationSettings
) -> LevelTable:
    """Tabulate P(C > c | l) for every bin in [0, 1].

    `undetected_fraction` is the fraction of all observations that have no level, and fail at any calibration.
    """
    bin_width = settings.bin_width
    result = specification(
        costs,
        levels,
        threshold=settings.threshold,
        alpha=settings.alpha,
        bin_width=bin_width,
        confidence=settings.confidence,
    )
    occupied_bins = {failure_bin.level[0]: failure_bin for failure_bin in result.bins}
    bins = [
        replace(LevelBin(**vars(occupied_bins[level])), level=level)
        if level in occupied_bins
        else LevelBin(level, count=0, failures=0, probability=None, lower_bound=0.0, upper_bound=1.0)
        for level in (bin_width * np.arange(round_to_bins(np.ones(1), bin_width)[0] + 1)).round(9).tolist()
    ]

    def find_max_level(get_rate: Callable[[LevelBin], float | None]) -> float | None:
        """Return the highest level up to which every bin meets alpha, starting at the lowest non-empty bin."""

        def meets_alpha(level_bin: LevelBin) -> bool:
            rate = get_rate(level_bin)
            return rate is not None and undetected_fraction + (1 - undetected_fraction) * rate < settings.alpha

        candidates = dropwhile(lambda level_bin: level_bin.count == 0, bins)
        return max((level_bin.level for level_bin in takewhile(meets_alpha, candidates)), default=None)

    return LevelTable(
        bins=bins,
        lowest_level=min(occupied_bins, default=None),
        allowed_level=find_max_level(lambda level_bin: level_bin.probability),
        assured_level=find_max_level(lambda level_bin: level_bin.upper_bound),
    )


def _compute_mean(values: FloatArray | BoolArray) -> float | None:
    return float(values.mean()) if len(values) else None
