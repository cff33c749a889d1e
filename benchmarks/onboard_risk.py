"""Compare the onboard risk estimate with the true failure rate, on held-out simulated landings.

Usage: python benchmarks/onboard_risk.py
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from sysuq_ros.analysis.tracker_contract import TrackSystem, build_risk_table
from sysuq_ros.core.progress import ignore_progress
from sysuq_ros.datasets.dataset import Dataset, load_tracking_dataset
from sysuq_ros.evaluation.contracts import compute_confirmed_levels, compute_object_observations, specify_tracker
from sysuq_ros.evaluation.cross_validation import TrackerSchedule
from sysuq_ros.evaluation.settings import EvaluationSettings, SpecificationSettings
from sysuq_ros.inference.settings import RUNWAY_MODEL
from sysuq_ros.perturbations.registry import BUILTIN_PERTURBATIONS
from sysuq_ros.perturbations.schedule import UNPERTURBED, PerturbationStep
from sysuq_ros.simulation.landings import generate_training_landing
from sysuq_ros.simulation.recording import write_landing

COST_THRESHOLD = 0.4
CHAINS_BY_BRIGHTNESS = {
    offset: (PerturbationStep(BUILTIN_PERTURBATIONS["brightness"], float(offset)),) if offset else UNPERTURBED
    for offset in (0, -100, -50, 50, 100)
}


def iter_risks(contract, dataset: Dataset, chain):
    """Yield the estimated risk and the true failure rate of each landing that has objects."""
    system = TrackSystem.from_contract(contract)
    table = build_risk_table(contract)
    schedule = TrackerSchedule([system.create_tracker()], [0])
    for index, recording in enumerate(dataset.iter_recordings()):
        perturbed = replace(recording, detections=dataset.load_detections(index, chain))
        costs = compute_object_observations(system, perturbed, schedule).cost
        if len(costs):
            levels = compute_confirmed_levels(system, perturbed, schedule)
            yield table.compute_risk(table.get_failure_rates(levels)), (costs > COST_THRESHOLD).mean()


def main(directory):
    bags = [write_landing(generate_training_landing(index), directory) for index in range(600, 636)]
    training_settings, test_settings = (
        EvaluationSettings(recordings=split, detector={"model": RUNWAY_MODEL}) for split in (bags[:20], bags[20:])
    )
    test_dataset = load_tracking_dataset(test_settings, ignore_progress)
    test_dataset.infer(list(CHAINS_BY_BRIGHTNESS.values()))
    for level, bin_width in (("mean_confidence", 0.1), ("mean_set_size", 0.25)):
        specification = SpecificationSettings(threshold=COST_THRESHOLD, bin_width=bin_width)
        contract = specify_tracker(training_settings, "naive", level, specification, ignore_progress).contract
        for offset, chain in CHAINS_BY_BRIGHTNESS.items():
            risks = list(iter_risks(contract, test_dataset, chain))
            estimate, actual = np.mean(risks, axis=0)
            correlation = np.corrcoef(np.transpose(risks))[0, 1]
            print(f"{level} {offset:+}: estimate {estimate:.3f}, actual {actual:.3f}, r by landing {correlation:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
