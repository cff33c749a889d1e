"""Count each row of a table of costs once, however often it was copied.

Equal rows are common by chance, as with a cost of 0 or 1 and a binned level. So only a match that chance cannot
explain is a copy: of a run of irregular rows, or of a row with many digits.
"""

import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sysuq_ros.analysis.failure_probability import Observations
from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import hash_files
from sysuq_ros.core.row_hashes import hash_rows
from sysuq_ros.datasets.grouping.links import Link, Reason, label_components, match_group_name
from sysuq_ros.recordings.cost_tables import read_costs

RUN_LENGTH = 16
MIN_DISTINCT_STEP_COUNT = 8  # between the consecutive values of an irregular run; a grid of settings has two
MAX_CHANCE_DECIMALS = 5  # a cost with more identifies its row


class CostTable(NamedTuple):
    observations: Observations
    level_columns: tuple[str, ...]
    warnings: list[str]


def load_cost_tables(
    paths: Sequence[Path], level_columns: Sequence[str], require_costs: bool, group_by: str | None
) -> CostTable:
    """Read `paths` as `read_costs` does, without copies. `group_by` matches a row's group, or else its table's name."""
    paths_by_digest: dict[str | Path, Path] = {}
    warnings = []
    for path in paths:
        digest = hash_files([path]) if len(paths) > 1 and path.is_file() else path
        if digest in paths_by_digest:
            warnings.append(f"{path} is a copy of {paths_by_digest[digest]}, and counts once")
        paths_by_digest.setdefault(digest, path)
    get_group = None if group_by is None else cache(partial(_match_group, _compile_pattern(group_by)))
    observations, columns = read_costs(list(paths_by_digest.values()), level_columns, require_costs, get_group)
    distinct = remove_copied_rows(observations)
    if copy_count := len(observations) - len(distinct):
        warnings.append(f"{copy_count:,} of {len(observations):,} rows are copies of earlier rows, and count once")
    return CostTable(distinct, columns, warnings)


def _compile_pattern(group_by: str) -> re.Pattern[str]:
    """Compile `group_by` to ignore case, because `read_costs` gives the groups in lower case."""
    from sysuq_ros.datasets.settings import compile_group_pattern  # it imports the readers, which tables do not need

    return re.compile(compile_group_pattern(group_by).pattern, re.IGNORECASE)


def _match_group(pattern: re.Pattern[str], path: Path, cell: str | None) -> str:
    """Return a row's group."""
    texts = (path.name, str(path)) if cell is None else (cell, path.name, str(path))
    if group := match_group_name(pattern, *texts):
        return group.lower()
    subject = path if cell is None else f"the group '{cell}' of {path}"
    raise InputError(f"`group_by=` '{pattern.pattern}' does not match {subject}: correct it")


def remove_copied_rows(observations: Observations) -> Observations:
    """Return `observations` without the rows that repeat earlier ones. A copy joins its group to the original's."""
    values = (
        observations.level if observations.cost is None else np.column_stack((observations.level, observations.cost))
    )
    scenario_indices = np.unique(observations.z, return_inverse=True)[1]
    row_keys = hash_rows(np.column_stack(((values + 0.0).view(np.int64), scenario_indices)))
    rows = np.arange(len(observations))
    original_rows = rows.copy()
    if observations.cost is not None:
        original_rows = np.where(_is_identifying(observations.cost), _find_first_occurrences(row_keys), rows)
    if len(rows) > RUN_LENGTH:
        original_starts = _find_first_occurrences(hash_rows(sliding_window_view(row_keys.view(np.int64), RUN_LENGTH)))
        starts = np.flatnonzero(original_starts + RUN_LENGTH <= np.arange(len(original_starts)))
        starts = starts[_is_irregular(values, starts)]
        for offset in range(RUN_LENGTH):
            original_rows[starts + offset] = original_starts[starts] + offset
    is_original = original_rows == rows
    if is_original.all():
        return observations
    groups = observations.group
    if groups is not None:
        pairs = np.unique(np.column_stack((groups, groups[original_rows]))[~is_original], axis=0).tolist()
        links = (Link(first, second, Reason.SAME_SOURCE) for first, second in pairs)
        groups = label_components(int(groups.max()) + 1, links)[groups[is_original]]
    cost = None if observations.cost is None else observations.cost[is_original]
    return Observations(cost, observations.level[is_original], observations.z[is_original], groups)


def _find_first_occurrences(keys: NDArray[np.uint64]) -> IntArray:
    _, first_indices, key_indices = np.unique(keys, return_index=True, return_inverse=True)
    return first_indices[key_indices]


def _is_identifying(costs: FloatArray) -> BoolArray:
    """Return the mask of the `costs` that chance would not repeat. A ratio of small counts, such as 1/3, recurs."""
    finite_costs = np.nan_to_num(costs, posinf=0, neginf=0)
    is_identifying = np.ones(len(costs), bool)
    for denominator in (10**MAX_CHANCE_DECIMALS, *range(51, 101)):  # their divisors include every smaller count
        is_identifying &= np.abs(finite_costs - np.rint(finite_costs * denominator) / denominator) > 1e-9
    return is_identifying


def _is_irregular(values: FloatArray, starts: IntArray) -> BoolArray:
    is_irregular = np.zeros(len(starts), bool)
    for column in values.T:
        steps = np.diff(np.nan_to_num(column, posinf=0, neginf=0)).round(9)
        run_steps = np.sort(sliding_window_view(steps, RUN_LENGTH - 1)[starts], axis=1)
        is_irregular |= (np.diff(run_steps, axis=1) != 0).sum(axis=1) + 1 >= MIN_DISTINCT_STEP_COUNT
    return is_irregular
