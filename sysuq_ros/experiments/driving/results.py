"""The results of the driving study. Field names are the keys of results.json."""

from dataclasses import dataclass

from sysuq_ros.analysis.failure_probability import FailureBin, Specification
from sysuq_ros.analysis.sublevel_set import SublevelSetSummary
from sysuq_ros.experiments.driving.settings import DrivingSettings


@dataclass(frozen=True)
class DisplacementErrors:
    ade: float  # average displacement error, in metres
    fde: float  # final displacement error, in metres


@dataclass(frozen=True)
class PredictorResult:
    """The accuracy of the predictor's most likely mode. The metrics are None if `rows` is too small."""

    file: str
    sha256: str
    rows: int
    ade: float | None = None
    fde: float | None = None
    constant_velocity: DisplacementErrors | None = None
    correlation: dict[str, float] | None = None  # by uncertainty measure: Spearman's correlation with the error


@dataclass(frozen=True)
class SamplesSummary:
    scenes: int
    scenes_used: int
    count: int
    left_out: dict[str, int]  # excluded samples, by reason
    no_candidate: int  # samples without a feasible candidate
    trained_on: int  # scenes that are also in the predictor's training set
    sha256: str | None  # of the scene files
    milliseconds_each: float  # the latency of predictor, planner and controller for one sample

    def format_summary(self) -> str:
        return f"{self.count:,} samples, of which {self.no_candidate:,} have no feasible candidate."

    def collect_warnings(self) -> list[str]:
        return [f"{count:,} samples were excluded: {reason}" for reason, count in self.left_out.items()]


@dataclass(frozen=True, kw_only=True)
class DrivingCost(SublevelSetSummary):
    sample_mean: list[float]  # the mean cost at each of `DrivingResults.points`


@dataclass(frozen=True, repr=False)
class DrivingResults:
    version: str
    predictor: PredictorResult
    samples: SamplesSummary
    specification: dict[str, dict[str, Specification]]  # by stack variant and cost, with the predicted sigma
    failure_tables: dict[str, dict[str, list[FailureBin]]]  # by planner and cost, with sigma fixed to each grid value
    robustness: dict[str, dict[str, DrivingCost]]  # by stack variant and cost
    points: list[list[float]]  # the evaluated (acceleration error, turn rate error) pairs
    settings: DrivingSettings
