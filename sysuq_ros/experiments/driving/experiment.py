"""Load the scenes and the predictor of a driving study, and run the variants of the stack on them."""

import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.stats import spearmanr

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.files import hash_files
from sysuq_ros.experiments.driving.cost import compute_planner_weights
from sysuq_ros.experiments.driving.dynamics import HORIZON_STEPS
from sysuq_ros.experiments.driving.histories import extract_histories
from sysuq_ros.experiments.driving.log_reader import read_scenes
from sysuq_ros.experiments.driving.predictor import DEFAULT_MODEL_PATH, UNCERTAINTY_MEASURES, Prediction, Predictor
from sysuq_ros.experiments.driving.results import DisplacementErrors, PredictorResult, SamplesSummary
from sysuq_ros.experiments.driving.samples import extract_samples
from sysuq_ros.experiments.driving.scenes import Scene
from sysuq_ros.experiments.driving.settings import DrivingSettings
from sysuq_ros.experiments.driving.stack import COST_TITLES, Objectives, Plans, run_oracle_stack, run_stack
from sysuq_ros.experiments.driving.traffic_simulation import generate_scene

UNCERTAINTY_AWARE_PLANNERS = ("avoid", "lane")
MIN_SCORED_ROWS = 3  # for a rank correlation

SampleCosts = dict[str, FloatArray]  # by cost name, with a value for each sample


class StackVariant(NamedTuple):
    planner: str
    uncertainty_measure: str


BASELINE_VARIANT = StackVariant("baseline", UNCERTAINTY_MEASURES[0])
STACK_VARIANTS = {"baseline": BASELINE_VARIANT} | {
    f"{measure}, {planner}": StackVariant(planner, measure)
    for measure in UNCERTAINTY_MEASURES
    for planner in UNCERTAINTY_AWARE_PLANNERS
}


class DrivingExperiment:
    """The samples of a study, with their unperturbed prediction and their oracle plans."""

    def __init__(self, settings: DrivingSettings) -> None:
        self.settings = settings
        self.predictor = Predictor(settings.model or DEFAULT_MODEL_PATH, settings.device)
        if settings.scenes:
            self.scenes, self._scene_files = read_scenes(settings.scenes, settings.split)
        else:
            self.scenes = list(map(generate_scene, range(settings.generated)))
            self._scene_files = []
        self.samples, self._excluded_counts = extract_samples(self.scenes, settings.any_ego)
        self.oracle_plans = run_oracle_stack(self.samples.inputs, settings.iterations)
        self.prediction = self.predictor(self.samples.histories)
        mean_errors_m = self.prediction.compute_errors(self.samples.histories.future_positions).mean(axis=1)
        self.accurate_mask = mean_errors_m < settings.good_error
        self.close_mask = self.samples.target_distances_m < settings.close_range

    def run_planner(self, planner: str, sigma: FloatArray, prediction: Prediction) -> Plans:
        """Run the stack on `prediction`, with the cost weights that `planner` derives from `sigma`."""
        weights = compute_planner_weights(planner, sigma, self.settings.avoidance)
        objectives = Objectives(weights, prediction.mode_paths, prediction.mode_probabilities)
        return run_stack(self.samples.inputs, objectives, self.settings.iterations)

    def compute_relative_costs(self, plans: Plans) -> SampleCosts:
        """Return the costs of `plans` minus those of the oracle plans."""
        return dict(zip(COST_TITLES, (plans.costs - self.oracle_plans.costs).T, strict=True))

    def evaluate_variants(self, prediction: Prediction) -> dict[str, SampleCosts]:
        """Return the relative costs of each of STACK_VARIANTS on `prediction`."""
        return {
            name: self.compute_relative_costs(self._run_variant(variant, prediction))
            for name, variant in STACK_VARIANTS.items()
        }

    def measure_latency_ms(self) -> float:
        """Return the mean time of predictor, planner and controller for one sample."""
        start_s = time.perf_counter()
        self._run_variant(BASELINE_VARIANT, self.predictor(self.samples.histories))
        return 1000 * (time.perf_counter() - start_s) / len(self.samples)

    def summarize_samples(self, latency_ms: float) -> SamplesSummary:
        return SamplesSummary(
            scenes=len(self.scenes),
            scenes_used=len(np.unique(self.samples.scene_indices)),
            count=len(self.samples),
            left_out=self._excluded_counts,
            no_candidate=int((~self.oracle_plans.is_feasible).sum()),
            trained_on=len({scene.name for scene in self.scenes} & set(self.predictor.training_scene_names)),
            sha256=hash_files(self._scene_files) if self._scene_files else None,
            milliseconds_each=latency_ms,
        )

    def _run_variant(self, variant: StackVariant, prediction: Prediction) -> Plans:
        return self.run_planner(variant.planner, prediction.sigma[variant.uncertainty_measure], prediction)


def evaluate_predictor(predictor: Predictor, scenes: list[Scene]) -> PredictorResult:
    """Score the most likely mode and a constant-velocity baseline on the scored rows of `scenes`."""
    histories = extract_histories(scenes, scored_only=True)
    result = PredictorResult(predictor.model.path.name, predictor.model.sha256, len(histories))
    if result.rows < MIN_SCORED_ROWS:
        return result
    prediction = predictor(histories)
    errors = prediction.compute_errors(histories.future_positions)
    previous, current = histories.past_poses[:, -2:, None, :2].swapaxes(0, 1)
    baseline_paths = current + (current - previous) * np.arange(1, HORIZON_STEPS + 1)[:, None]
    baseline_errors = np.linalg.norm(baseline_paths - histories.future_positions, axis=2)
    return replace(
        result,
        ade=float(errors.mean()),
        fde=float(errors[:, -1].mean()),
        constant_velocity=DisplacementErrors(float(baseline_errors.mean()), float(baseline_errors[:, -1].mean())),
        correlation={
            measure: float(np.nan_to_num(spearmanr(sigma, errors.mean(axis=1)).statistic))
            for measure, sigma in prediction.sigma.items()
        },
    )
