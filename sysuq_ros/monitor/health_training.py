"""Train the health model, and set its limits by cross-validation over recordings."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingRegressor
from threadpoolctl import threadpool_limits

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.numerics import limit_blas_threads
from sysuq_ros.core.progress import AdvanceCallback
from sysuq_ros.monitor.health import (
    AVERAGING_WINDOW_S,
    Health,
    HealthEstimator,
    HealthPredictor,
    list_absolute_features,
)
from sysuq_ros.monitor.health_examples import TrainingSet, build_training_sets
from sysuq_ros.monitor.health_features import (
    GLOBAL_FEATURE_COUNT,
    REFERENCE_LAG_S,
    RELATIVE_FEATURES,
)
from sysuq_ros.monitor.health_model import (
    NO_SYMPTOM,
    STORED_DECIMALS,
    FaultCheck,
    HealthCheck,
    HealthLimits,
    HealthModel,
    SymptomClassifier,
    TreeEnsemble,
)
from sysuq_ros.monitor.health_samples import HARMFUL_RETENTION, HARMLESS_RETENTION, PerturbedFrames, RecordingSamples
from sysuq_ros.monitor.image_features import GLOBAL_FEATURES, Float32Array
from sysuq_ros.monitor.map_network import CellEncoder, MapModel
from sysuq_ros.monitor.map_training import train_map

FOLD_COUNT = 4
FIT_COUNT = FOLD_COUNT + 2
TREE_COUNT = 400
MAP_TREE_COUNT = 150  # of an absolute estimate that has the map's features
BIN_COUNT = 63  # per feature, in the trees
MIN_DELTA_SCALE = 0.01  # for features that are constant on clean video
MIN_SYMPTOM_SAMPLE_COUNT = 5
LEAD_IN_S = 2 * REFERENCE_LAG_S  # of clean video before a validation case
SMALL_SAMPLE_MARGIN = 2.0  # divided by the recording count, it is subtracted from a limit above `default_max`
NO_LIMITS = HealthLimits(health=1e-6, lasting=1e-6)  # their log-odds are finite


class LimitRule(NamedTuple):
    """Sets a limit at `margin` below the lowest estimate on clean video."""

    margin: float
    min_limit: float  # so that one outlier recording cannot disable the alarm
    default_max: float  # so that new scenes do not raise it
    max_limit: float  # which needs high estimates on many recordings

    def compute_limit(self, minima: FloatArray) -> float:
        """Return the limit for `minima`, the lowest estimate on each held-out recording."""
        empirical_limit = float(minima.min()) - self.margin
        default_limit = min(max(empirical_limit, self.min_limit), self.default_max)
        supported_limit = min(empirical_limit - SMALL_SAMPLE_MARGIN / len(minima), self.max_limit)
        return round(max(default_limit, supported_limit), 2)


HEALTH_LIMIT_RULE = LimitRule(margin=0.02, min_limit=0.6, default_max=0.68, max_limit=0.75)
# The absolute estimate varies much more between scenes.
ABSOLUTE_LIMIT_RULE = LimitRule(margin=0.2, min_limit=0.36, default_max=0.5, max_limit=0.62)
# With a map, it is the main estimate, and the relative one is needed only for what the map cannot see.
MAP_ABSOLUTE_LIMIT_RULE = LimitRule(margin=0.1, min_limit=0.55, default_max=0.68, max_limit=0.68)
MAP_AND_TREES_LIMIT_RULE = MAP_ABSOLUTE_LIMIT_RULE._replace(default_max=0.62)
MAP_RELATIVE_LIMIT_RULE = LimitRule(margin=0.1, min_limit=0.45, default_max=0.5, max_limit=0.6)


@dataclass(frozen=True)
class _HeldOutRecording:
    """A recording, with a predictor that was trained without it."""

    samples: RecordingSamples
    predictor: HealthPredictor

    def replay_clean_frames(self, limits: HealthLimits) -> list[Health]:
        estimator = HealthEstimator(self.predictor, limits)
        return list(map(estimator.update, self.samples.feature_vectors, self.samples.durations_s.tolist()))

    def find_minima(self, has_map: bool) -> tuple[float, float, float]:
        """Return the lowest settled estimates: relative, absolute, and absolute with the trees beside the map."""
        durations_s = self.samples.durations_s
        first_index = min(int(AVERAGING_WINDOW_S / 2 / durations_s.mean()), len(durations_s) - 1)
        estimates = lowered = self.replay_clean_frames(NO_LIMITS)[first_index:]
        if has_map:
            lowered = self.replay_clean_frames(NO_LIMITS.model_copy(update={"trees_may_lower": True}))[first_index:]
        return (
            min(health.relative for health in estimates),
            min(health.absolute for health in estimates),
            min(health.absolute for health in lowered),
        )

    def is_detected(self, case: PerturbedFrames, limits: HealthLimits) -> bool:
        """Return whether health is low in any frame of `case`, after a lead-in of clean video."""
        estimator = HealthEstimator(self.predictor, limits)
        durations_s = self.samples.durations_s
        onset = case.frame_indices[0]
        for index in range(max(onset - round(LEAD_IN_S / durations_s.mean()), 0), onset):
            estimator.update(self.samples.feature_vectors[index], durations_s[index])
        frames = zip(case.feature_vectors, durations_s.take(case.frame_indices, mode="clip"), strict=True)
        return any(estimator.update(*frame).is_low for frame in frames)


@limit_blas_threads()
def train_health_model(
    recordings: Sequence[RecordingSamples],
    encoder: CellEncoder | None,
    seed: int,
    clear_after: int,
    advance: AdvanceCallback,
) -> HealthModel:
    """Return a model of all `recordings`, with cross-validated limits. `advance` is called FIT_COUNT times.

    With the `encoder` of their cells, the model has a health map. The estimates then learn from maps of held-out
    frames, so that they know how a map errs on a new scene.
    """
    perturbed_frames = [recording.select_perturbed_frames().frame_indices for recording in recordings]
    splits_by_recording = sum(len(frames) > 0 for frames in perturbed_frames) >= 2
    frame_folds = _assign_folds(recordings, perturbed_frames, splits_by_recording)
    map_model = map_limit = None
    if encoder:
        map_model, map_limit, recordings = train_map(encoder, recordings, frame_folds, np.random.default_rng(seed))
    advance()
    held_out_units = list(_iter_held_out(recordings, frame_folds, map_model, seed, advance))
    minima = np.array([held_out.find_minima(map_model is not None) for held_out in held_out_units])

    false_alarm_count = 0
    case_results = []
    for index, held_out in enumerate(held_out_units):
        limits = _compute_limits(np.delete(minima, index, axis=0), map_limit)  # it is held out of its limits too
        is_low = [health.is_low for health in held_out.replay_clean_frames(limits)]
        low_frames = held_out.samples.frame_counts.cumsum()[is_low]
        false_alarm_count += int((np.diff(low_frames, prepend=-np.inf) > clear_after + 1).sum())
        case_results += [(case, held_out.is_detected(case, limits)) for case in held_out.samples.iter_cases()]
    check = HealthCheck(
        left_out="recordings" if splits_by_recording else "stretches",
        clean_frames=sum(int(held_out.samples.frame_counts.sum()) for held_out in held_out_units),
        false_alarms=false_alarm_count,
        faults=_count_cases(case_results),
    )
    limits = _compute_limits(minima, map_limit)
    model = _fit_model(recordings, map_model, seed).model_copy(update={"limits": limits, "check": check})
    advance()
    return model


def _assign_folds(
    recordings: Sequence[RecordingSamples], perturbed_frames: Sequence[IntArray], splits_by_recording: bool
) -> list[IntArray]:
    """Return the fold of each frame. `perturbed_frames` has the frame of each sample that has a retention.

    Adjacent recordings are in the same fold, as they most likely show the same location. If only one has samples, it
    is split into segments with equal numbers of them.
    """
    frame_ranges = [np.arange(len(recording.feature_vectors)) for recording in recordings]
    if splits_by_recording:
        has_samples = np.array([len(frames) > 0 for frames in perturbed_frames])
        folds = np.maximum(has_samples.cumsum() - 1, 0) * FOLD_COUNT // has_samples.sum()
        return list(map(np.full_like, frame_ranges, folds))
    sampled_frames = np.unique(np.concatenate(perturbed_frames))
    cuts = sampled_frames[len(sampled_frames) * np.arange(1, FOLD_COUNT) // FOLD_COUNT]
    return [
        np.searchsorted(cuts, frame_range, "right") if len(frames) else np.zeros_like(frame_range)
        for frame_range, frames in zip(frame_ranges, perturbed_frames, strict=True)
    ]


def _iter_held_out(
    recordings: Sequence[RecordingSamples],
    frame_folds: Sequence[IntArray],
    map_model: MapModel | None,
    seed: int,
    advance: AdvanceCallback,
) -> Iterator[_HeldOutRecording]:
    """Fit one model per fold, and yield it with each recording or segment of that fold."""
    units = [
        (folds[start], recording.select_segment(start, end))
        for recording, folds in zip(recordings, frame_folds, strict=True)
        for start, end in pairwise(np.flatnonzero(np.diff(folds, prepend=-1, append=-1)).tolist())
    ]
    for fold in range(FOLD_COUNT):
        if held_out := [unit for unit_fold, unit in units if unit_fold == fold]:
            model = _fit_model([unit for unit_fold, unit in units if unit_fold != fold], map_model, seed)
            predictor = HealthPredictor(model)
            yield from (_HeldOutRecording(unit, predictor) for unit in held_out)
        advance()


def _compute_limits(minima: FloatArray, map_limit: float | None) -> HealthLimits:
    """Return the limits for `minima`, which has a row from `find_minima` for each held-out recording."""
    relative, absolute, lowered = minima.T
    if map_limit is None:
        return HealthLimits(
            health=HEALTH_LIMIT_RULE.compute_limit(relative), lasting=ABSOLUTE_LIMIT_RULE.compute_limit(absolute)
        )
    # A limit above `default_max` needs high estimates on many recordings, so the trees then know these scenes.
    limit = MAP_AND_TREES_LIMIT_RULE.compute_limit(lowered)
    trees_may_lower = limit > MAP_AND_TREES_LIMIT_RULE.default_max
    if not trees_may_lower:
        limit = MAP_ABSOLUTE_LIMIT_RULE.compute_limit(absolute)
    return HealthLimits(
        health=limit,
        lasting=limit,
        change=MAP_RELATIVE_LIMIT_RULE.compute_limit(relative),
        trees_may_lower=trees_may_lower,
        health_map=map_limit,
    )


def _count_cases(case_results: Sequence[tuple[PerturbedFrames, bool]]) -> dict[str, FaultCheck]:
    """Count the cases by perturbation, from each case and whether it was detected."""
    checks = {}
    for name in sorted({case.perturbation_names[0][0] for case, _ in case_results}):
        results = [
            (case.retention, is_detected) for case, is_detected in case_results if case.perturbation_names[0][0] == name
        ]
        harmful = [is_detected for retention, is_detected in results if retention < HARMFUL_RETENTION]
        harmless = [is_detected for retention, is_detected in results if retention > HARMLESS_RETENTION]
        checks[name] = FaultCheck(
            harmful=len(harmful), harmful_flagged=sum(harmful), harmless=len(harmless), harmless_flagged=sum(harmless)
        )
    return checks


def _fit_model(recordings: Sequence[RecordingSamples], map_model: MapModel | None, seed: int) -> HealthModel:
    """Return a model without limits, which must come from held-out video."""
    delta_scales = _estimate_delta_scales(recordings)
    absolute_set, relative_set = build_training_sets(recordings, delta_scales, np.random.default_rng(seed))
    has_map = map_model is not None
    absolute_tree_count = MAP_TREE_COUNT if has_map else TREE_COUNT
    with ThreadPoolExecutor(2) as pool:
        absolute_trees = pool.submit(
            _fit_trees, absolute_set, list_absolute_features(has_map), absolute_tree_count, seed
        )
        relative_trees = pool.submit(_fit_trees, relative_set, RELATIVE_FEATURES, TREE_COUNT, seed)
    return HealthModel(
        lasting=absolute_trees.result(),
        change=relative_trees.result(),
        usual_moves=dict(zip(GLOBAL_FEATURES, delta_scales.tolist(), strict=True)),
        symptoms=_fit_symptom_classifier(recordings),
        limits=NO_LIMITS,
    ).model_copy(update={"health_map": map_model})


def _estimate_delta_scales(recordings: Sequence[RecordingSamples]) -> Float32Array:
    """Return the 90th percentile of each global feature's absolute change over REFERENCE_LAG_S of clean video."""
    deltas = []
    for recording in recordings:
        features = recording.feature_vectors[:, :GLOBAL_FEATURE_COUNT]
        earlier_indices = (np.arange(len(features)) - round(REFERENCE_LAG_S / recording.durations_s.mean())).clip(0)
        deltas.append(np.abs(features - features[earlier_indices]))
    return (MIN_DELTA_SCALE + np.quantile(np.concatenate(deltas), 0.9, axis=0)).astype(np.float32)


def _fit_trees(training_set: TrainingSet, feature_names: Sequence[str], tree_count: int, seed: int) -> TreeEnsemble:
    # Many small trees on few features each: larger ones overfit the scenes, and read low on new ones.
    regressor = HistGradientBoostingRegressor(
        max_iter=tree_count,
        learning_rate=0.06,
        max_leaf_nodes=10,
        min_samples_leaf=60,
        max_features=0.06,
        max_bins=BIN_COUNT,
        early_stopping=False,
        random_state=seed,
    )
    # OpenMP's threads spin-wait for each other, so on a loaded machine a fit of seconds would take an hour.
    with threadpool_limits(1, user_api="openmp"):
        regressor.fit(_quantise(training_set.features), training_set.retention, sample_weight=training_set.weights)
    return TreeEnsemble.from_regressor(regressor, feature_names)


def _quantise(rows: Float32Array) -> Float32Array:
    """Round each value to its column's nearest quantile. scikit-learn's weighted binning would take most of a fit."""
    columns = []
    for column in rows.T.copy():
        levels = np.unique(np.quantile(column, (np.arange(BIN_COUNT) + 0.5) / BIN_COUNT, method="nearest"))
        columns.append(levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, column)])
    return np.array(columns).T


def _fit_symptom_classifier(recordings: Sequence[RecordingSamples]) -> SymptomClassifier:
    """Fit on the varied scenes, and on the frames in which a single perturbation was harmful."""
    rows = []
    labels = []
    for recording in recordings:
        frames, scenes = recording.training_frames, recording.scene_vectors
        is_single = np.array([len(names) == 1 for names in frames.perturbation_names], bool)
        harmful = frames.select(is_single & (frames.retained_counts < HARMFUL_RETENTION * frames.confident_counts))
        rows += [harmful.feature_vectors[:, :GLOBAL_FEATURE_COUNT], scenes[:, :GLOBAL_FEATURE_COUNT]]
        labels += [*harmful.symptoms, *[NO_SYMPTOM] * len(scenes)]
    symptoms = sorted(label for label, count in Counter(labels).items() if count >= MIN_SYMPTOM_SAMPLE_COUNT)
    symptoms = symptoms or [NO_SYMPTOM]
    weights = np.zeros((len(symptoms), GLOBAL_FEATURE_COUNT + 1))
    if len(symptoms) > 1:
        mask = np.isin(labels, symptoms)
        priors = np.full(len(symptoms), 1 / len(symptoms))
        classifier = LinearDiscriminantAnalysis("lsqr", shrinkage=0.01, priors=priors)
        classifier.fit(np.concatenate(rows, dtype=np.float64)[mask], np.array(labels)[mask])
        # With two classes, `coef_` has one row.
        weights[-len(classifier.coef_) :] = np.column_stack((classifier.coef_, classifier.intercept_))
    return SymptomClassifier(
        features=GLOBAL_FEATURES, looks=tuple(symptoms), weights=weights.round(STORED_DECIMALS).tolist()
    )
