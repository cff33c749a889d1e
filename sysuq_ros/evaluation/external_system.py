"""Estimate the sub-level sets of external systems: commands that take parameter values and print a cost."""

import glob
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, model_validator

from sysuq_ros import __version__
from sysuq_ros.analysis.sublevel_search import SearchSettings, find_sublevel_sets, format_failure_reason
from sysuq_ros.analysis.sublevel_set import SublevelSet, SublevelSetSummary
from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.cache import ArrayCache, compute_cache_key
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import hash_files
from sysuq_ros.core.progress import AdvanceCallback, ProgressCallback
from sysuq_ros.evaluation.external_command import CommandError, get_last_line, run_command
from sysuq_ros.metrics.confidence_intervals import to_finite_list

# A longer argument is inline source code, and a file lookup on it would fail with ENAMETOOLONG.
MAX_FILENAME_LENGTH = 200
NUMBER_PATTERN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


class ExternalSystemSettings(SearchSettings):
    """The keys of a study file for external systems."""

    title: str = "Robustness of your system"
    systems: dict[str, Annotated[tuple[str, ...], Field(min_length=1)]] = Field(min_length=1, max_length=20)
    parameters: dict[str, tuple[float, float]] = Field(min_length=1, max_length=4)
    threshold: float
    nominal: dict[str, float] = Field(
        {}, description="The unperturbed value of each parameter. By default 0, or the bound nearest to it."
    )
    timeout: float = Field(600.0, gt=0, le=1e6)
    depends_on: tuple[str, ...] | None = Field(None, description="Glob patterns of every file that costs depend on.")
    cache: ArrayCache = ArrayCache()

    @model_validator(mode="after")
    def _validate_parameter_names(self) -> "ExternalSystemSettings":
        for name in self.parameters:
            if not any(f"{{{name}}}" in argument for command in self.systems.values() for argument in command):
                raise ValueError(f'no command takes the parameter {name}: add "{{{name}}}" as an argument')
        if unknown_names := self.nominal.keys() - self.parameters.keys():
            raise ValueError(f"nominal has the key '{min(unknown_names)}', which is not in parameters: correct it")
        return self

    def get_nominal_point(self) -> FloatArray:
        values = [self.nominal.get(name, np.clip(0, *bounds)) for name, bounds in self.parameters.items()]
        return np.array(values, float)


@dataclass(frozen=True)
class FailedEvaluation:
    point: list[float]
    reason: str


@dataclass(frozen=True, kw_only=True)
class SystemCost(SublevelSetSummary):
    values: list[float | None]  # the cost at each evaluated point; None where the command failed
    failures: list[FailedEvaluation]

    @classmethod
    def from_sublevel_set(cls, sublevel_set: SublevelSet, nominal_cost: float | Exception) -> "SystemCost":
        return cls(
            threshold=sublevel_set.threshold,
            cost=None if isinstance(nominal_cost, Exception) else nominal_cost,
            size=sublevel_set.size,
            size_interval=sublevel_set.size_interval,
            values=to_finite_list(sublevel_set.values),
            failures=[FailedEvaluation(point, reason) for point, reason in sublevel_set.failures],
        )


@dataclass(frozen=True, repr=False)
class ExternalSystemSummary:
    """The content of results.json."""

    version: str
    robustness: dict[str, dict[str, SystemCost]]  # by system, then by its single cost name, "cost"
    points: list[list[float]]  # the same for every system
    settings: ExternalSystemSettings


@dataclass(frozen=True, repr=False)
class ExternalSystemResults(ExternalSystemSummary):
    sets: dict[str, SublevelSet]  # by system


def evaluate_external_systems(
    settings: ExternalSystemSettings, working_directory: Path, progress: ProgressCallback
) -> ExternalSystemResults:
    """Search for the sub-level set of each system. Commands run in `working_directory`, that of the study file."""
    cost_function = _CachedCostFunction(settings, working_directory, progress("Evaluating", settings.evaluations + 1))
    nominal_point = settings.get_nominal_point()
    nominal_costs = cost_function(nominal_point)
    thresholds = dict.fromkeys(settings.systems, settings.threshold)
    sets = find_sublevel_sets(cost_function, list(settings.parameters.values()), thresholds, settings)
    for name, cost in nominal_costs.items():
        if isinstance(cost, Exception):
            sets[name].add_failure(nominal_point, format_failure_reason(cost))
    if settings.depends_on is None:  # with unknown dependencies, cached costs only serve to resume an interrupted run
        cost_function.clear_cache_entries()
    return ExternalSystemResults(
        version=__version__,
        robustness={name: {"cost": SystemCost.from_sublevel_set(sets[name], nominal_costs[name])} for name in sets},
        points=next(iter(sets.values())).points.tolist(),
        settings=settings,
        sets=sets,
    )


class _CachedCostFunction:
    """Maps a point to the cost of every system, or to the error of its command."""

    def __init__(self, settings: ExternalSystemSettings, working_directory: Path, advance: AdvanceCallback) -> None:
        self._settings = settings
        self._working_directory = working_directory
        self._advance = advance
        self._dependency_hashes = {
            name: _hash_dependencies(command, settings.depends_on or (), working_directory)
            for name, command in settings.systems.items()
        }
        self._evaluation_counts = Counter[str]()
        self._cache_keys: list[str] = []

    def __call__(self, point: FloatArray) -> dict[str, float | Exception]:
        parameter_values = dict(zip(self._settings.parameters, point.tolist(), strict=True))
        costs = {name: self._evaluate_system(name, parameter_values) for name in self._settings.systems}
        self._advance()
        return costs

    def clear_cache_entries(self) -> None:
        for key in self._cache_keys:
            self._settings.cache.remove(key)

    def _evaluate_system(self, name: str, parameter_values: Mapping[str, float]) -> float | Exception:
        command = self._settings.systems[name]
        point_key = compute_cache_key(command, self._dependency_hashes[name], parameter_values, __version__)
        # The count is part of the key, so that repeated evaluations of a noisy cost are independent samples.
        self._evaluation_counts[point_key] += 1
        key = compute_cache_key(point_key, self._evaluation_counts[point_key])
        self._cache_keys.append(key)
        if entry := self._settings.cache.get(key):
            return float(entry["cost"])
        try:
            cost = _parse_cost(run_command(command, parameter_values, self._working_directory, self._settings.timeout))
        except CommandError as error:
            return error
        self._settings.cache.put({key: {"cost": cost}})
        return cost


def _hash_dependencies(command: Sequence[str], patterns: Sequence[str], directory: Path) -> str:
    """Hash `directory`, and the files in it that are arguments of `command` or match `patterns`."""
    candidates = [directory / argument for argument in command if len(argument) < MAX_FILENAME_LENGTH]
    files = list(filter(Path.is_file, candidates))
    for pattern in patterns:
        matches = [directory / match for match in sorted(glob.glob(pattern, root_dir=directory, recursive=True))]
        if not any(map(Path.is_file, matches)):
            raise InputError(f"no file matches '{pattern}' of depends_on: paths are relative to the study file")
        files += filter(Path.is_file, matches)
    return compute_cache_key(directory.resolve(), hash_files(files))


def _parse_cost(stdout: str) -> float:
    last_line = get_last_line(stdout)
    if not NUMBER_PATTERN.fullmatch(last_line) or not np.isfinite(float(last_line)):
        raise CommandError(f"the last line of output, '{last_line:.60}', is not a finite number")
    return float(last_line)
