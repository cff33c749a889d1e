"""Drift detection with a known false-alarm rate. There are two one-sided tests per statistic: falling and rising.

A statistic's rank among the calibration samples gives a conformal p-value, whose surprisal is -ln p. The p-value
becomes the e-value kappa p^(kappa - 1), whose mean on clean input is at most 1. Over a block of frames, with the sum s
and the mean m of its e-values, a test's evidence goes from R to R m + s. That is the Shiryaev-Roberts statistic counted
in frames: its mean grows by at most 1 per frame, so the weighted sum over tests reaches a limit B at most once in B
frames.

Only R m needs independent blocks; s is valid under any dependence. Independent frames are blocks of one. On video a
block lasts until the scene has changed, and odd and even blocks keep separate evidence, because a scene may span two
adjacent blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, log, log1p, sqrt
from typing import Any

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat

from sysuq_ros.core.arrays import FloatArray, IntArray, RecordArray
from sysuq_ros.core.jit import jit
from sysuq_ros.monitor.calibration import Calibration
from sysuq_ros.monitor.drift_statistics import Statistic

MIN_GROUP_SIZE = 30  # independent samples; a class with fewer is ranked among all samples
TAIL_SAMPLE_COUNT = 20
SAFETY_STANDARD_ERRORS = 3
# Video of a few scenes understates the spread. For an image statistic, this is a change of 10%.
MIN_TAIL_SCALE = 0.1
# The header of a reference row. Its sorted values start at FIRST_VALUE.
VALUE_COUNT, INDEPENDENT_COUNT, LOWER_TAIL_SCALE, UPPER_TAIL_SCALE, FIRST_VALUE = range(5)

SCENE_MEMORY_SIZE = 16
SCENE_RADIUS = 0.4  # as a fraction of the median distance between two unrelated samples of one class
MAX_UNCORRELATED_COEFFICIENT = 0.1

KAPPAS = (0.15, 0.55)  # for large changes, and for small ones
MAX_SURPRISAL = 7.5  # of an independent frame, so that a few outliers cannot raise an alarm
MIN_VIDEO_FRAME_COUNT = 30  # the same on video: one frame adds at most the limit divided by this
OUTLIER_BUDGET_FRACTION = 0.3  # on video, reserved for OutlierScoreRule
EVIDENCE_MEMORY_FRAMES = 900  # the time constant of the evidence's decay on video
SURPRISAL_MEMORY_FRAMES = 10
# The CUSUM's allowance, between the mean surprisal of clean input, which is 1, and that of a detectable change.
VIDEO_ALLOWANCE = 4.0
INDEPENDENT_ALLOWANCE = 1.4
NO_ACTIVE_TEST = -1

TEST_DTYPE = np.dtype(
    [
        ("weight", float),  # its fraction of the budget
        ("alarm_surprisal", float),  # the mean surprisal that activated it; 0 while it is inactive
        ("mean_surprisal", float),  # an exponential moving average
        ("nominal_frame_count", int),
        ("cusum", float),
        ("onset", int),
        ("block_sum", float, len(KAPPAS)),  # s, for each kappa
        ("evidence", float, len(KAPPAS)),  # R
        ("alternate_evidence", float, len(KAPPAS)),  # R of the blocks of the other parity
    ]
)
STREAM_DTYPE = np.dtype(
    [
        ("limit", float),
        ("min_block_length", int),
        ("clear_after", int),
        ("frame_index", int),
        ("block_length", int),
        ("block_weight", float),  # its length, with decay
        ("scene_count", int),
    ]
)


class ReferenceSamples:
    """The calibration's samples, arranged for ranking. A frame's group is the samples of its predicted class."""

    def __init__(self, calibration: Calibration, statistics: list[Statistic]) -> None:
        """`statistics` lists those of the scores channel first."""
        columns = [calibration.statistics[statistic.name] for statistic in statistics]
        self.statistics = statistics
        self.table = np.array([column.samples for column in columns], np.float64).T.copy()
        self.spacing = np.array([column.spacing for column in columns])
        self.score_column_count = sum(statistic.channel == "scores" for statistic in statistics)

        is_classifier = calibration.task == "classifier"
        predicted = np.array(calibration.predicted)
        class_count = calibration.classes if is_classifier else 1
        self.groups, group_by_class = _group_by_class(predicted, class_count, self.spacing.max())
        self.group_by_class: list[int] = group_by_class.tolist()
        self.group_by_sample: IntArray = group_by_class[predicted]
        # A classifier's scores have heavier tails than an exponential, so only their ranks are used.
        first_tail_column = self.score_column_count if is_classifier else 0
        self.rows, self.row_starts = build_reference_rows(self.table, self.groups, self.spacing, first_tail_column)


@dataclass(frozen=True)
class ActiveTest:
    """A test that is in alarm, as it is stored."""

    index: NonNegativeInt
    alarm_surprisal: PositiveFloat


class DriftDetector:
    """Test 2 k is for statistic k falling, and test 2 k + 1 for it rising."""

    evidence = 0.0  # as a fraction of its limit
    score_surprisal = 0.0  # of the last frame, summed over the score statistics

    def __init__(self, samples: ReferenceSamples, calibration: Calibration) -> None:
        self.samples = samples
        self._calibration = calibration
        self._scene_memory = _create_scene_memory(samples.table[:, : samples.score_column_count], samples.groups)
        self.reset(0)

    def reset(self, frame_index: int) -> None:
        weights = [(statistic.falling_weight, statistic.rising_weight) for statistic in self.samples.statistics]
        self._tests = np.zeros(2 * len(weights), TEST_DTYPE)
        self._tests["weight"] = np.ravel(weights)
        self._tests["onset"] = frame_index
        self._stream = np.zeros(1, STREAM_DTYPE)
        self._stream["limit"] = self._calibration.limit
        self._stream["min_block_length"] = max(self._calibration.block or 0, MIN_VIDEO_FRAME_COUNT)
        self._stream["clear_after"] = self._calibration.settings.clear_after
        self._stream["frame_index"] = frame_index

    def update(self, values: FloatArray, predicted_class: int, is_video: bool) -> tuple[int, int]:
        """Take one frame's statistics, and return the strongest active test or NO_ACTIVE_TEST, and its onset."""
        samples = self.samples
        self.evidence, test_index, onset, self.score_surprisal = _update_tests(
            values,
            samples.group_by_class[predicted_class],
            samples.rows,
            samples.row_starts,
            self._scene_memory,
            self._tests,
            self._stream,
            is_video,
        )
        return test_index, onset

    def export_active_tests(self) -> tuple[ActiveTest, ...]:
        surprisals = self._tests["alarm_surprisal"].tolist()
        return tuple(ActiveTest(index, surprisal) for index, surprisal in enumerate(surprisals) if surprisal)

    def restore_active_tests(self, active_tests: Sequence[ActiveTest]) -> None:
        """Activate `active_tests`, or raise ValueError for one that this calibration does not run."""
        for active_test in active_tests:
            if active_test.index >= len(self._tests) or not self._tests["weight"][active_test.index]:
                raise ValueError(f"the calibration has no drift test {active_test.index}")
            test = self._tests[active_test.index]
            test["alarm_surprisal"] = test["mean_surprisal"] = active_test.alarm_surprisal


def build_reference_rows(
    table: FloatArray, groups: list[IntArray], spacing: FloatArray, first_tail_column: int
) -> tuple[FloatArray, IntArray]:
    """Return the concatenated reference rows of each group and column of `table`, and the offset of each.

    One sample in every `spacing` is independent. Columns from `first_tail_column` on get exponential tails.
    """
    rows = []
    for members in groups:
        for column, column_spacing in enumerate(spacing):
            values = np.sort(table[members, column])
            values = values[~np.isnan(values)]
            tail_length = min(int(TAIL_SAMPLE_COUNT * column_spacing), len(values) // 3)
            scales = [0.0, 0.0]
            if column >= first_tail_column and tail_length:
                lower_scale = values[tail_length] - values[:tail_length].mean()
                upper_scale = values[-tail_length:].mean() - values[-tail_length - 1]
                scales = [max(lower_scale, MIN_TAIL_SCALE), max(upper_scale, MIN_TAIL_SCALE)]
            rows.append(np.append((len(values), len(values) / column_spacing, *scales), values))
    return np.concatenate(rows), np.cumsum([0, *map(len, rows[:-1])]).reshape(len(groups), -1)


def compute_correlation_lengths(table: FloatArray) -> IntArray:
    """Return, for each column of a time series, the first lag at which its ranks are uncorrelated."""
    from scipy.stats import rankdata

    ranks = rankdata(table, axis=0, nan_policy="omit")
    ranks = np.nan_to_num(ranks - (np.isfinite(ranks).sum(axis=0) + 1) / 2)
    power = np.abs(np.fft.rfft(ranks, 2 * len(ranks), axis=0)) ** 2
    covariance = np.fft.irfft(power, axis=0)[: len(ranks) + 1]
    noise_level = 3 / np.sqrt(len(ranks))  # three standard errors of the correlation of independent values
    is_uncorrelated = covariance[1:] <= max(MAX_UNCORRELATED_COEFFICIENT, noise_level) * covariance[0] + 1e-9
    return np.argmax(is_uncorrelated, axis=0) + 1


def _group_by_class(predicted: IntArray, class_count: int, spacing: float) -> tuple[list[IntArray], IntArray]:
    """Return the sample indices of each group, and each class's group index."""
    frequent_classes = np.flatnonzero(np.bincount(predicted, minlength=class_count) >= MIN_GROUP_SIZE * spacing)
    groups = [np.flatnonzero(predicted == label) for label in frequent_classes]
    group_by_class = np.full(class_count, len(frequent_classes))
    group_by_class[frequent_classes] = np.arange(len(frequent_classes))
    if len(frequent_classes) < class_count:
        groups.append(np.arange(len(predicted)))
    return groups, group_by_class


def _create_scene_memory(table: FloatArray, groups: list[IntArray]) -> FloatArray:
    """Return an array whose first row scales each statistic so that a scene has radius 1. The others hold scenes."""
    rng = np.random.default_rng(0)
    differences = np.nan_to_num(np.concatenate([table[rows] - table[rng.permutation(rows)] for rows in groups]))
    memory = np.zeros((1 + SCENE_MEMORY_SIZE, table.shape[1]))
    memory[0] = 1 / np.maximum(differences.std(axis=0), 1e-3)
    memory[0] /= SCENE_RADIUS * max(float(np.median(np.linalg.norm(differences * memory[0], axis=1))), 1.0)
    return memory


@jit
def compute_surprisal(row: FloatArray, value: float, is_rising: bool) -> float:
    """Return -ln p, for the conformal p-value of being at least as high as `value`, or as low, in the reference `row`.

    Beyond the last calibration value, ranks have no more information. The excess is then modelled as exponential, with
    its scale estimated from k tail samples, which makes (1 + excess / (k scale))^-k a p-value too.
    """
    count = int(row[VALUE_COUNT])
    if count == 0 or np.isnan(value):
        return np.nan
    values = row[FIRST_VALUE : FIRST_VALUE + count]
    tail_count = count - np.searchsorted(values, value) if is_rising else np.searchsorted(values, value, side="right")
    surprisal = log((1 + row[INDEPENDENT_COUNT]) / (1 + row[INDEPENDENT_COUNT] * tail_count / count))
    scale = row[UPPER_TAIL_SCALE] if is_rising else row[LOWER_TAIL_SCALE]
    if tail_count == 0 and scale > 0:
        excess = value - row[FIRST_VALUE + count - 1] if is_rising else row[FIRST_VALUE] - value
        surprisal += TAIL_SAMPLE_COUNT * log1p(excess / (TAIL_SAMPLE_COUNT * scale))
    # Its mean varies between calibration sets by 1 / sqrt(n), and that error would accumulate over frames.
    return surprisal - SAFETY_STANDARD_ERRORS / sqrt(1 + row[INDEPENDENT_COUNT])


@jit
def compute_e_value(surprisal: float, kappa: float) -> float:
    return kappa * exp((1 - kappa) * surprisal)


@jit
def _update_tests(
    values: FloatArray,
    group: int,
    rows: FloatArray,
    row_starts: IntArray,
    scene_memory: FloatArray,
    tests: RecordArray,
    streams: RecordArray,
    is_video: bool,
) -> tuple[float, int, int, float]:
    """Return the evidence, the strongest active test, its onset, and the summed surprisal of the scores."""
    stream = streams[0]
    surprisals = np.zeros(len(tests))
    for index in range(len(tests)):
        if tests[index].weight:
            column = index // 2
            surprisals[index] = compute_surprisal(rows[row_starts[group, column] :], values[column], index % 2 == 1)

    ends_block = not is_video
    is_block_full = is_video and stream.block_length + 1 >= stream.min_block_length
    if is_block_full and _register_scene(values, scene_memory, stream.scene_count):
        ends_block = True
        stream.scene_count += 1
    evidence = _accumulate_evidence(tests, surprisals, stream, is_video, ends_block)

    active_index = NO_ACTIVE_TEST
    max_surprisal = 0.0
    for index in range(len(tests)):
        if tests[index].alarm_surprisal > max_surprisal:
            active_index = index
            max_surprisal = tests[index].alarm_surprisal
    return evidence, active_index, tests[active_index].onset, np.nansum(surprisals[: 2 * scene_memory.shape[1]])


@jit
def _register_scene(values: FloatArray, memory: FloatArray, scene_count: int) -> bool:
    """Return whether `values` is outside every scene in `memory`. If so, it replaces the oldest."""
    for scene in range(1, 1 + min(scene_count, SCENE_MEMORY_SIZE)):
        distance = 0.0
        for column in range(memory.shape[1]):
            if not np.isnan(values[column] - memory[scene, column]):
                distance += ((values[column] - memory[scene, column]) * memory[0, column]) ** 2
        if distance <= 1:
            return False
    for column in range(memory.shape[1]):
        memory[1 + scene_count % SCENE_MEMORY_SIZE, column] = values[column]
    return True


@jit
def _accumulate_evidence(
    tests: RecordArray, surprisals: FloatArray, stream: Any, is_video: bool, ends_block: bool
) -> float:
    """Add one frame's `surprisals`, and return the total evidence as a fraction of the limit."""
    limit = stream.limit / (1 - OUTLIER_BUDGET_FRACTION) if is_video else stream.limit
    decay = 1 - 1 / EVIDENCE_MEMORY_FRAMES if is_video else 1.0
    allowance = VIDEO_ALLOWANCE if is_video else INDEPENDENT_ALLOWANCE
    stream.block_length += 1
    stream.block_weight = stream.block_weight * decay + 1
    span = stream.block_weight
    if is_video:
        span = max(span, min(stream.min_block_length, EVIDENCE_MEMORY_FRAMES / 2))

    total_evidence = max_evidence = 0.0
    strongest_index = 0
    for index in range(len(tests)):
        test = tests[index]
        if test.weight == 0:
            continue
        is_measured = not np.isnan(surprisals[index])  # a missing statistic is evidence of neither drift nor recovery
        surprisal = surprisals[index] if is_measured else 0.0
        surprisal = surprisal if is_video else min(surprisal, MAX_SURPRISAL)
        max_e_value = limit / (test.weight * MIN_VIDEO_FRAME_COUNT) if is_video else np.inf
        evidence = 0.0
        for bet in range(len(KAPPAS)):
            e_value = min(compute_e_value(surprisal, KAPPAS[bet]), max_e_value)
            evidence += _add_e_value(test, bet, e_value, decay, span, is_video, ends_block) * test.weight / len(KAPPAS)
        total_evidence += evidence
        if evidence > max_evidence:
            strongest_index = index
            max_evidence = evidence
        if is_measured:
            _update_onset_and_recovery(test, min(surprisal, MAX_SURPRISAL), allowance, stream)

    if ends_block:
        stream.block_length = 0
        stream.block_weight = 0
    if total_evidence >= limit:
        _activate_test(tests, strongest_index, allowance, stream.frame_index)
    stream.frame_index += 1
    return total_evidence / limit


@jit
def _add_e_value(
    test: Any, bet: int, e_value: float, decay: float, span: float, is_video: bool, ends_block: bool
) -> float:
    """Add `e_value` to the evidence for KAPPAS[bet], and return that evidence."""
    block_sum = test.block_sum[bet] * decay + e_value
    evidence = block_sum * (1 + test.evidence[bet] * decay / span)
    alternate_evidence = test.alternate_evidence[bet] * decay if is_video else 0.0
    if not ends_block:
        test.block_sum[bet] = block_sum
        test.evidence[bet] *= decay
        test.alternate_evidence[bet] = alternate_evidence
    elif is_video:  # swap the odd and the even blocks
        test.block_sum[bet] = 0.0
        test.evidence[bet] = alternate_evidence
        test.alternate_evidence[bet] = evidence
    else:
        test.block_sum[bet] = 0.0
        test.evidence[bet] = evidence
    return evidence + alternate_evidence


@jit
def _activate_test(tests: RecordArray, index: int, allowance: float, frame_index: int) -> None:
    """Put test `index` in alarm, and reset the evidence of all tests."""
    test = tests[index]
    frames_since_onset = max(frame_index + 1 - test.onset, 1)  # evidence can also grow while the CUSUM is 0
    test.alarm_surprisal = allowance + test.cusum / frames_since_onset
    test.mean_surprisal = max(test.mean_surprisal, test.alarm_surprisal)
    test.nominal_frame_count = 0
    test.onset = min(test.onset, frame_index)
    for any_test in tests:
        for bet in range(len(KAPPAS)):
            any_test.block_sum[bet] = any_test.evidence[bet] = any_test.alternate_evidence[bet] = 0.0


@jit
def _update_onset_and_recovery(test: Any, surprisal: float, allowance: float, stream: Any) -> None:
    """Set the onset to the CUSUM's last zero, and deactivate `test` after `clear_after` nominal frames."""
    test.cusum = max(test.cusum + surprisal - allowance, 0.0)
    test.mean_surprisal += (surprisal - test.mean_surprisal) / SURPRISAL_MEMORY_FRAMES
    if test.alarm_surprisal:
        is_nominal = test.mean_surprisal < (1 + test.alarm_surprisal) / 2
        test.nominal_frame_count = test.nominal_frame_count + 1 if is_nominal else 0
        if test.nominal_frame_count >= stream.clear_after:
            test.alarm_surprisal = 0
            test.cusum = 0
    if test.cusum == 0 and not test.alarm_surprisal:
        test.onset = stream.frame_index + 1
