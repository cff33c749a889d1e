"""Box overlap and linear assignment. Only overlapping pairs are stored, so a crowded frame needs no dense matrix."""

import numpy as np

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.jit import jit, jit_inline

FrameOffsets = IntArray | tuple[int, int]  # the first row of each frame, then the row count
UNMATCHED = -1
BOXES_PER_STRIP = 2
MAX_PAIR_COUNT = 30_000_000
MAX_PAIRS_PER_FRAME = 4_000_000
TOO_MANY_PAIRS_MESSAGE = (
    f"more than {MAX_PAIRS_PER_FRAME:,} pairs of boxes overlap in one frame, or {MAX_PAIR_COUNT:,} in total: "
    "apply non-maximum suppression, or split the recording"
)
# The assignment's work budget. A real scene needs a few visits per pair, and n near-identical boxes would need n.
VISIT_BUDGET_PER_PAIR = 20
BASE_VISIT_BUDGET = 1_000_000


@jit_inline
def compute_iou(a: FloatArray, i: int, b: FloatArray, j: int, margin: float) -> float:
    """Return the intersection over union of a[i] and b[j], both padded by `margin` pixels on every side."""
    padding = 2 * margin
    width = min(a[i, 2], b[j, 2]) - max(a[i, 0], b[j, 0]) + padding
    if width <= 0:
        return 0.0
    height = min(a[i, 3], b[j, 3]) - max(a[i, 1], b[j, 1]) + padding
    if height <= 0:
        return 0.0
    area_a = (a[i, 2] - a[i, 0] + padding) * (a[i, 3] - a[i, 1] + padding)
    area_b = (b[j, 2] - b[j, 0] + padding) * (b[j, 3] - b[j, 1] + padding)
    return width * height / (area_a + area_b - width * height)


@jit_inline
def compute_fraction_inside(a: FloatArray, i: int, b: FloatArray, j: int) -> float:
    """Return the fraction of the area of a[i] that lies inside b[j]."""
    width = max(min(a[i, 2], b[j, 2]) - max(a[i, 0], b[j, 0]), 0.0)
    height = max(min(a[i, 3], b[j, 3]) - max(a[i, 1], b[j, 1]), 0.0)
    return width * height / ((a[i, 2] - a[i, 0]) * (a[i, 3] - a[i, 1])) if width * height else 0.0


@jit_inline
def _find_strip(x: float, min_x: float, scale: float, strip_count: int) -> int:
    position = (x - min_x) * scale
    return strip_count - 1 if position >= strip_count else int(position) if position > 0 else 0  # NaN maps to 0


@jit_inline
def _sort_into_strips(
    corners: FloatArray, start: int, stop: int, order: IntArray, offsets: IntArray
) -> tuple[float, float, int, float]:
    """Counting-sort rows start:stop by left edge, so that vertical strip k holds order[offsets[k] : offsets[k + 1]].

    Returns the last three arguments of `_find_strip`, and the maximum box width.
    """
    min_x = np.inf
    max_x = -np.inf
    max_width = 0.0
    strip_count = (stop - start) // BOXES_PER_STRIP + 1
    for row in range(start, stop):
        left = corners[row, 0]
        width = corners[row, 2] - corners[row, 0]
        min_x = left if left < min_x else min_x
        max_x = left if left > max_x else max_x
        max_width = width if width > max_width else max_width
    scale = strip_count / (max_x - min_x + 1)
    for strip in range(strip_count + 1):
        offsets[strip] = 0
    for row in range(start, stop):
        offsets[_find_strip(corners[row, 0], min_x, scale, strip_count)] += 1
    for strip in range(strip_count):
        offsets[strip + 1] += offsets[strip]
    for row in range(stop - 1, start - 1, -1):
        strip = _find_strip(corners[row, 0], min_x, scale, strip_count)
        offsets[strip] -= 1
        order[offsets[strip]] = row
    return min_x, scale, strip_count, max_width


@jit_inline
def _are_labels_compatible(a_labels: IntArray | None, i: int, b_labels: IntArray | None, j: int) -> bool:
    if a_labels is None or b_labels is None:
        return True
    return a_labels[i] == b_labels[j] or a_labels[i] < 0 or b_labels[j] < 0


@jit
def find_overlaps(
    a: FloatArray,
    a_labels: IntArray | None,
    a_offsets: FrameOffsets,
    b: FloatArray,
    b_labels: IntArray | None,
    b_offsets: FrameOffsets,
    margin: float,
) -> tuple[IntArray, IntArray, FloatArray]:
    """Return the row in `a`, the row in `b` and the IoU of each overlapping pair of the same frame and class.

    Pairs are sorted by their row in `a`. A negative label, or None for the labels, matches every class.
    """
    capacity = 4 * (len(a) + len(b))
    order = np.empty(len(b), np.int64)
    strip_offsets = np.empty(len(b) + 2, np.int64)
    while True:
        a_rows = np.empty(capacity, np.int64)
        b_rows = np.empty(capacity, np.int64)
        ious = np.empty(capacity)
        pair_count = 0
        for frame in range(len(a_offsets) - 1):
            min_x, scale, strip_count, max_width = _sort_into_strips(
                b, b_offsets[frame], b_offsets[frame + 1], order, strip_offsets
            )
            pair_limit = min(pair_count + MAX_PAIRS_PER_FRAME, MAX_PAIR_COUNT)
            for i in range(a_offsets[frame], a_offsets[frame + 1]):
                if pair_count > pair_limit:
                    raise InputError(TOO_MANY_PAIRS_MESSAGE)
                first_strip = _find_strip(a[i, 0] - 2 * margin - max_width, min_x, scale, strip_count)
                last_strip = _find_strip(a[i, 2] + 2 * margin, min_x, scale, strip_count)
                for index in range(strip_offsets[first_strip], strip_offsets[last_strip + 1]):
                    j = order[index]
                    iou = compute_iou(a, i, b, j, margin)
                    if iou > 0 and _are_labels_compatible(a_labels, i, b_labels, j):
                        if pair_count < capacity:
                            a_rows[pair_count] = i
                            b_rows[pair_count] = j
                            ious[pair_count] = iou
                        pair_count += 1
        if pair_count <= capacity:
            return a_rows[:pair_count], b_rows[:pair_count], ious[:pair_count]
        capacity = pair_count


@jit
def solve_block_assignment(rows: IntArray, columns: IntArray, weights: FloatArray, block_offsets: IntArray) -> IntArray:
    """Run `solve_assignment` per block of pairs, which keeps its work arrays small. Blocks share no row or column."""
    selected_pairs = np.empty(len(rows), np.int64)
    match_count = 0
    for block in range(len(block_offsets) - 1):
        start = block_offsets[block]
        stop = block_offsets[block + 1]
        for pair in solve_assignment(rows[start:stop], columns[start:stop], weights[start:stop]):
            selected_pairs[match_count] = start + pair
            match_count += 1
    return selected_pairs[:match_count]


@jit
def solve_assignment(rows: IntArray, columns: IntArray, weights: FloatArray) -> IntArray:
    """Return the indices of the pairs in the maximum-weight one-to-one matching.

    `rows` must be sorted. Pairs without a positive weight are never selected. The method is shortest augmenting
    paths (Jonker and Volgenant) with cost -weight, where any row may stay unmatched at cost 0.
    Once the visit budget is exhausted, each remaining row greedily takes its best free column.
    """
    if len(rows) == 0:
        return np.empty(0, np.int64)
    first_row = rows[0]
    first_column = columns[0]
    last_column = columns[0]
    for column in columns:
        first_column = min(first_column, column)
        last_column = max(last_column, column)
    row_count = rows[-1] - first_row + 1
    column_count = last_column - first_column + 1

    row_state = np.empty((2, row_count + 1), np.int64)
    column_state = np.empty((4, column_count), np.int64)
    row_state[:], column_state[:] = UNMATCHED, UNMATCHED
    row_offsets, pair_by_row = row_state[0], row_state[1]
    row_by_column, predecessor_pair = column_state[0], column_state[1]
    visited_by_root, frontier = column_state[2], column_state[3]
    prices = np.zeros((3, max(row_count, column_count)))
    row_price, column_price, distance = prices[0], prices[1], prices[2]
    pair = 0
    for row in range(row_count + 1):
        while pair < len(rows) and rows[pair] - first_row < row:
            pair += 1
        row_offsets[row] = pair

    visit_budget = BASE_VISIT_BUDGET + VISIT_BUDGET_PER_PAIR * len(rows)
    for root in range(row_count):
        is_greedy = visit_budget < 0
        # frontier[:settled_count] are the columns whose distance from the root is final.
        row = root
        path_length = 0.0
        settled_count = 0
        visited_count = 0
        exit_row = root
        exit_length = np.inf
        free_column = UNMATCHED
        while True:
            if path_length - row_price[row] < exit_length:
                exit_row = row
                exit_length = path_length - row_price[row]
            visit_budget -= row_offsets[row + 1] - row_offsets[row]
            for pair in range(row_offsets[row], row_offsets[row + 1]):
                column = columns[pair] - first_column
                if weights[pair] <= 0 or (is_greedy and row_by_column[column] != UNMATCHED):
                    continue
                new_distance = path_length - weights[pair] - row_price[row] - column_price[column]
                if row != root:
                    new_distance = max(new_distance, path_length)  # rounding must not reopen a settled column
                if visited_by_root[column] != root:
                    visited_by_root[column] = root
                    frontier[visited_count] = column
                    visited_count += 1
                elif new_distance >= distance[column]:
                    continue
                distance[column] = new_distance
                predecessor_pair[column] = pair
            nearest = settled_count
            for index in range(settled_count + 1, visited_count):
                if distance[frontier[index]] < distance[frontier[nearest]]:
                    nearest = index
            if settled_count == visited_count or distance[frontier[nearest]] >= exit_length:
                path_length = exit_length
                break
            column = frontier[nearest]
            frontier[nearest] = frontier[settled_count]
            frontier[settled_count] = column
            path_length = distance[column]
            if row_by_column[column] == UNMATCHED:
                free_column = column
                break
            settled_count += 1
            row = row_by_column[column]

        row_price[root] += path_length
        for column in frontier[:settled_count]:
            row_price[row_by_column[column]] += path_length - distance[column]
            column_price[column] -= path_length - distance[column]
        if free_column == UNMATCHED:
            if exit_row == root:
                continue
            free_column = columns[pair_by_row[exit_row]] - first_column
            pair_by_row[exit_row] = UNMATCHED
        while True:
            pair = predecessor_pair[free_column]
            row = rows[pair] - first_row
            row_by_column[free_column] = row
            pair, pair_by_row[row] = pair_by_row[row], pair
            if row == root:
                break
            free_column = columns[pair] - first_column

    match_count = 0
    for row in range(row_count):
        if pair_by_row[row] != UNMATCHED:
            pair_by_row[match_count] = pair_by_row[row]
            match_count += 1
    return pair_by_row[:match_count]
