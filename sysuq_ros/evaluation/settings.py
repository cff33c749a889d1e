"""The settings model of each command, and the sections that the models share.

`api/settings.py` builds a model from a study file and options. A study file has the keys of `EvaluationSettings`, and
every other command takes the keys that its own model has. Defaults follow Deglurkar et al. (2024) where possible.
"""

import re
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sysuq_ros.analysis.gaussian_process import PriorMean
from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.option_help import OPTION_HELP
from sysuq_ros.core.settings import Settings, split_commas, to_lower_case, validate_settings
from sysuq_ros.datasets.settings import DatasetSettings
from sysuq_ros.evaluation.requirements import RequirementSetting
from sysuq_ros.monitor.settings import MonitorSettings
from sysuq_ros.perturbations.registry import (
    BUILTIN_PERTURBATIONS,
    PerturbationSetting,
    list_perturbation_types,
    resolve_perturbation_type,
)
from sysuq_ros.perturbations.schedule import PerturbationChain, PerturbationStep
from sysuq_ros.tracking.advisory import DEFAULT_TIMEOUT_S, AdvisorySettings
from sysuq_ros.tracking.fitted_tracker import TUNED
from sysuq_ros.tracking.settings import TrackerSettings
from sysuq_ros.tracking.tracker_types import TRACKER_TYPES, TrackerTypeName, get_tracker_type

ALL_PERTURBATIONS = "all"
MAX_SWEEP_SAMPLE_COUNT = 500
MAX_GRID_POINT_COUNT = 100_000
GRID_STEP_COUNT_1D = 400
GRID_STEP_COUNT_2D = 50  # along each axis
MIN_TRIAL_COUNT = 40
MAX_TRIAL_COUNT = 100_000


class SpecificationSettings(Settings):
    """The specification P(C > c) < alpha, and the bins of its table P(C > c | l)."""

    threshold: float = Field(0.4, ge=0, lt=1, description="c: an object fails if its cost exceeds it.")
    alpha: float = Field(0.1, gt=0, lt=1, description=OPTION_HELP["alpha"])
    confidence: float = Field(0.95, gt=0.5, lt=1, description="The confidence level of each one-sided bound.")
    bin_width: float = Field(0.1, ge=0.01, le=1, description="The bin width of l, a track's D-ECE.")
    confidence_bin: float = Field(0.05, ge=0.001, le=1, description="The D-ECE bin width for the score.")
    box_bin: float | None = Field(
        50.0, ge=1, description="The D-ECE bin width for box centre and size, in pixels; null disables these bins."
    )


class CostThresholds(Settings):
    miss_rate: float = Field(0.45, gt=0, le=1)
    false_positive_rate: float = Field(0.11, gt=0)
    motp: float = Field(0.39, gt=0, le=1)


class SweepAxis(Settings):
    """One perturbation to sweep, and its amounts."""

    perturbation: PerturbationSetting = BUILTIN_PERTURBATIONS["brightness"]
    range: tuple[float, float] | None = Field(
        None, description="The lowest and highest amount, in the perturbation's unit. Each perturbation has a default."
    )
    samples: int = Field(11, ge=3, le=201, description="The number of evenly spaced amounts. The neutral one is added.")
    grid_step: float | None = Field(None, gt=0, description="The spacing of the grid that measures a set's size.")

    @model_validator(mode="after")
    def _validate_range(self) -> "SweepAxis":
        low, high = self.amount_range
        limits = self.perturbation.limits
        if not limits[0] <= low < high <= limits[1]:
            raise ValueError(
                f"range is [{low:g}, {high:g}]: give an increasing range within {list(limits)} "
                f"({self.perturbation.unit})"
            )
        if self.grid_step and not 2 <= (high - low) / self.grid_step <= MAX_GRID_POINT_COUNT:
            raise ValueError(
                f"grid_step is {self.grid_step:g}: choose one that gives a grid of 3 to {MAX_GRID_POINT_COUNT} points"
            )
        return self

    @property
    def amount_range(self) -> tuple[float, float]:
        return self.range or self.perturbation.sweep_range

    def build_amounts(self) -> FloatArray:
        """Return the sampled amounts in increasing order, with the neutral amount if it lies in the range."""
        low, high = self.amount_range
        neutral = self.perturbation.neutral
        neutral_amounts = [neutral] if neutral is not None and low <= neutral <= high else []
        # Adding 0.0 turns -0.0 into 0.0.
        return np.union1d(np.linspace(low, high, self.samples).round(9), neutral_amounts) + 0.0

    def build_grid(self, step_count: int) -> FloatArray:
        """Return the grid over the range, spaced by `grid_step`, or else divided into `step_count` steps."""
        low, high = self.amount_range
        step = self.grid_step or (high - low) / step_count
        return (low + step * np.arange(int((high - low) / step + 1e-9) + 1)).round(9)


class RobustnessSettings(SweepAxis):
    """The perturbation sweep, and the sub-level sets that are fitted to it."""

    sweep: bool = Field(True, description="Whether to run the sweep. It needs a model and images.")
    gamma: float = Field(0.9, gt=0.5, lt=1, description="The confidence that a point needs to be in a sub-level set.")
    prior_mean: Annotated[PriorMean, BeforeValidator(to_lower_case)] = Field(
        "quadratic", description="The prior mean of the Gaussian process: quadratic or zero."
    )
    thresholds: CostThresholds = Field(CostThresholds(), description="The threshold c of each cost.")
    seed: int = Field(0, ge=0, description="The seed of random perturbations.")
    second: SweepAxis | None = Field(None, description="A second perturbation, applied after the first: a 2-D sweep.")

    @model_validator(mode="after")
    def _validate_size(self) -> "RobustnessSettings":
        sample_count = len(self.build_points())
        grid_point_count = np.prod([len(grid) for grid in self.build_grids()])
        if sample_count > MAX_SWEEP_SAMPLE_COUNT or grid_point_count > MAX_GRID_POINT_COUNT:
            raise ValueError(
                f"the sweep has {sample_count} samples and {grid_point_count} grid points, and the limits are "
                f"{MAX_SWEEP_SAMPLE_COUNT} samples and {MAX_GRID_POINT_COUNT} grid points: "
                "lower samples, or raise grid_step"
            )
        return self

    def get_axes(self) -> list[SweepAxis]:
        return [self, self.second] if self.second else [self]

    def build_grids(self) -> list[FloatArray]:
        step_count = GRID_STEP_COUNT_2D if self.second else GRID_STEP_COUNT_1D
        return [axis.build_grid(step_count) for axis in self.get_axes()]

    def build_points(self) -> FloatArray:
        """Return the sample points, with one row per point and one column per axis."""
        return np.array(list(product(*(axis.build_amounts() for axis in self.get_axes()))))

    def build_perturbation_chains(self) -> list[PerturbationChain]:
        """Return the perturbations to apply at each sample point, without the steps at a neutral amount."""
        return [
            tuple(
                PerturbationStep(axis.perturbation, amount, self.seed + axis_index)
                for axis_index, (axis, amount) in enumerate(zip(self.get_axes(), point, strict=True))
                if amount != axis.perturbation.neutral
            )
            for point in self.build_points().tolist()
        ]


class IncursionSettings(AdvisorySettings):
    """The zones' advisory, and how its alerts are scored."""

    timeout: float = Field(
        DEFAULT_TIMEOUT_S, gt=0, description="The interval between two frames, in seconds, that is a gap."
    )
    max_outline_age: float = Field(0.5, ge=0, description="The age in seconds after which an outline is stale.")
    grace: float = Field(1.0, ge=0, description="The seconds around an incursion in which an alert is not false.")


def to_sequence(value: Any) -> Any:
    """Wrap a single string in a list, and replace None with an empty tuple."""
    return [value] if isinstance(value, str) else value or ()


def _parse_perturbation_types(value: Any) -> Any:
    """Resolve names, comma-separated names, functions and "all" to perturbation types, without duplicates."""
    items = [item for part in to_sequence(value) for item in (split_commas(part) if isinstance(part, str) else [part])]
    explicit = [item for item in items if not (isinstance(item, str) and item.lower() == ALL_PERTURBATIONS)]
    includes_all = len(explicit) < len(items)
    resolved = list_perturbation_types(explicit) if includes_all else map(resolve_perturbation_type, explicit)
    return list({perturbation_type.name: perturbation_type for perturbation_type in resolved}.values())


def _normalize_fitted_name(name: str) -> str:
    return TUNED if name.lower() == TUNED else get_tracker_type(name).name


class TrackingRunSettings(DatasetSettings):
    """The settings of `sysuq fit`, `sysuq spec` and `sysuq check`, and the base of every command that tracks."""

    designs: tuple[TrackerTypeName, ...] = Field(
        tuple(TRACKER_TYPES), min_length=1, description="The built-in trackers to run."
    )
    fitted: dict[Annotated[str, AfterValidator(_normalize_fitted_name)], Path] = Field(
        {}, description="Files from `sysuq fit` or `sysuq tune`, by tracker name."
    )
    tracker: TrackerSettings = TrackerSettings()
    specification: SpecificationSettings = SpecificationSettings()


class TrackExportSettings(TrackingRunSettings):
    """The settings of `sysuq track`."""

    calibration: Path | None = Field(None, description="A monitor calibration, to add its readings to an MCAP file.")


class ScoringSettings(TrackingRunSettings):
    """The settings that `sysuq evaluate` and `sysuq tune` share."""

    requirements: Annotated[tuple[RequirementSetting, ...], BeforeValidator(to_sequence)] = Field(
        (), description="Limits such as miss_rate<0.3. If there are any, they determine the exit status."
    )
    robustness: RobustnessSettings = RobustnessSettings()
    incursions: IncursionSettings = IncursionSettings()


class EvaluationSettings(ScoringSettings):
    """The settings of `sysuq evaluate`. Its fields are the keys of a study file, and of `settings` in results.json."""

    title: str = "Detector and tracker evaluation"
    stress: Annotated[tuple[PerturbationSetting, ...], BeforeValidator(_parse_perturbation_types)] = Field(
        (), description="The perturbations whose breaking points are searched, or all."
    )
    calibration: Path | None = Field(None, description=OPTION_HELP["calibration"])
    tracker_commands: dict[str, Annotated[tuple[str, ...], Field(min_length=1)]] = Field(
        {}, description="The argument list of each external tracker, by name."
    )
    command_timeout: float = Field(600.0, gt=0, le=1e6, description="The timeout of each tracker command, in seconds.")
    command_folder: Path = Field(Path(), description="The working directory of the tracker commands.")
    clip: str | None = Field(None, description=OPTION_HELP["clip"])

    def with_default_title(self, title: str) -> "EvaluationSettings":
        """Return these settings with `title`, unless the user has set a title."""
        return self if "title" in self.model_fields_set else self.model_copy(update={"title": title})


class TuningSettings(ScoringSettings):
    """The settings of `sysuq tune`."""

    trials: int = Field(900, description="The number of tracker settings that each search evaluates.")

    @model_validator(mode="after")
    def _validate_trials(self) -> "TuningSettings":
        if not MIN_TRIAL_COUNT <= self.trials <= MAX_TRIAL_COUNT:
            raise ValueError(f"`trials=` is {self.trials}: give a value from {MIN_TRIAL_COUNT} to {MAX_TRIAL_COUNT:,}")
        return self


class ComparisonSettings(Settings):
    """The settings of `sysuq compare`. The two sides differ only in their model or their recorded detections."""

    old: EvaluationSettings
    new: EvaluationSettings
    margin: float = Field(description="The loss of recall or precision at which the comparison fails.")

    @model_validator(mode="after")
    def _validate_margin(self) -> "ComparisonSettings":
        if not 0 < self.margin < 1:
            raise ValueError(f"`margin=` is {self.margin:g}: give a fraction of recall or precision, such as 0.01")
        return self


class MonitorInputSettings(DatasetSettings):
    """The settings that `sysuq calibrate` and `sysuq monitor` share."""

    logits: bool = Field(False, description="Whether stored scores are logits. Negative scores always are.")
    use_images: bool = Field(True, description="Whether to monitor the images as well as the scores.")


class CalibrationSettings(MonitorInputSettings):
    """The settings of `sysuq calibrate`."""

    monitor: MonitorSettings = MonitorSettings()
    false_alarm_every: float | str = Field(
        100_000, description='The false-alarm budget: clean frames per false alarm, or hours as in "2h".'
    )

    def resolve_monitor_settings(self, measured_frame_rate: float | None) -> MonitorSettings:
        """Return `monitor` with the false-alarm budget in frames. A configured frame rate overrides the measured."""
        budget = self.false_alarm_every
        if match := re.fullmatch(r"(\d+\.?\d*|\.\d+) *h(ours?)?", str(budget).lower()):
            if (frame_rate := self.streams.frame_rate or measured_frame_rate) is None:
                raise InputError(f"`false_alarm_every=` is {budget}, and the frame rate is unknown: give `frame_rate=`")
            budget = float(match[1]) * 3600 * frame_rate
        values = self.monitor.model_dump(exclude_unset=True)
        return validate_settings(MonitorSettings, values | {"false_alarm_every": budget}, "")


class ReplaySettings(MonitorInputSettings):
    """The settings of `sysuq monitor`."""

    calibration: Path
    latch: bool = False
    perturb: str | None = None
    onset: int = Field(0, ge=0)
    any_model: bool = False

    @model_validator(mode="after")
    def _validate_onset(self) -> "ReplaySettings":
        if self.onset and not self.perturb:
            raise ValueError(f"`onset=` is {self.onset}, but no perturbation is given: add `perturb=` TYPE=AMOUNT")
        return self
