"""The runway demo: evaluate simulated landings like any other bags, then inject faults under the monitor."""

import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from sysuq_ros.core.cache import ArrayCache
from sysuq_ros.core.progress import ProgressCallback
from sysuq_ros.core.temporary_directories import create_temporary_directory
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.datasets.loading import LabelPolicy
from sysuq_ros.datasets.settings import DatasetSettings, RecordingEntry
from sysuq_ros.evaluation.evaluator import run_evaluation
from sysuq_ros.evaluation.monitor_replay import MonitorReplay, replay_monitor
from sysuq_ros.evaluation.results import EvaluationResults
from sysuq_ros.evaluation.settings import EvaluationSettings, RobustnessSettings
from sysuq_ros.inference.parallel import WORKER_COUNT
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL, RUNWAY_TUNED, DetectorSettings
from sysuq_ros.monitor.monitor import Monitor
from sysuq_ros.perturbations.registry import BUILTIN_PERTURBATIONS
from sysuq_ros.perturbations.schedule import AllFrames, PerturbationStep
from sysuq_ros.reports.evaluation import EvaluationReport
from sysuq_ros.reports.monitor_replay import write_replay_page
from sysuq_ros.reports.next_steps import CommandLine
from sysuq_ros.simulation.landings import LANDINGS, Landing, generate_demo_landings
from sysuq_ros.simulation.recording import write_landing
from sysuq_ros.tracking.fitted_tracker import TUNED

DETECTOR_SETTINGS = DetectorSettings(model=RUNWAY_MODEL, device="cpu")  # a GPU would round differently
DISABLED_CACHE = ArrayCache(max_gb=0)
REQUIREMENTS = ("miss_rate<0.45", "false_positive_rate<0.11", "motp<0.39")  # the limits of Deglurkar et al. (2024)
SWEEP_SAMPLE_COUNT = 9  # steps of 25 grey levels
CLIP_LANDING_INDEX = 2  # a vehicle crosses the runway
FAULT_LANDING = LANDINGS["noon_truck_crossing"]
FAULT_AMOUNTS = {"gaussian_noise": 0.08, "fog": 5.0, "defocus": 3.0}  # each about halves the detector's recall
FAULT_ONSET_FRAME = 48  # at 8 s


def run_demo(output_directory: Path, progress: ProgressCallback) -> tuple[EvaluationReport, dict[Path, MonitorReplay]]:
    """Write the report and a monitor page for each fault to `output_directory`, which must not exist.

    Return the report, and the monitor's replay of each fault by the file name of its page.
    """
    with create_temporary_directory() as temporary_directory:
        bag_directory = Path(temporary_directory)
        landings = generate_demo_landings()
        *recordings, fault_recording = _simulate_landings([*landings, FAULT_LANDING], bag_directory, progress)
        settings = EvaluationSettings(
            title=f"Runway incursion study on {len(landings)} simulated landings",
            recordings=tuple(recordings),
            requirements=REQUIREMENTS,
            robustness=RobustnessSettings(samples=SWEEP_SAMPLE_COUNT),
            detector=DETECTOR_SETTINGS,
            fitted={TUNED: RUNWAY_TUNED},
            clip=landings[CLIP_LANDING_INDEX].name,
            calibration=RUNWAY_CALIBRATION,
            cache=DISABLED_CACHE,
        )
        results = _strip_bag_directory(run_evaluation(settings, progress))
        replays = dict(_replay_faults(fault_recording, progress))
    report = EvaluationReport.from_results(results, _build_command_line())
    report.write(output_directory)
    shutil.copyfile(RUNWAY_CALIBRATION, output_directory / "calibration.json")
    for page_path, replay in replays.items():
        write_replay_page([replay], output_directory / page_path)
    return report, replays


def _simulate_landings(
    landings: Sequence[Landing], bag_directory: Path, progress: ProgressCallback
) -> Iterator[RecordingEntry]:
    advance = progress("Simulating", len(landings))
    with ThreadPoolExecutor(WORKER_COUNT) as pool:
        for bag_path in pool.map(partial(write_landing, output_directory=bag_directory), landings):
            advance()
            yield RecordingEntry(path=bag_path)


def _strip_bag_directory(results: EvaluationResults) -> EvaluationResults:
    """Replace each bag's temporary path with its name, which is also the name that `sysuq simulate` gives it."""
    entries = tuple(RecordingEntry(path=Path(entry.path.name)) for entry in results.settings.recordings)
    return replace(
        results,
        recordings=[replace(recording, path=recording.name) for recording in results.recordings],
        settings=results.settings.model_copy(update={"recordings": entries}),
    )


def _build_command_line() -> CommandLine:
    """Return the equivalent `sysuq evaluate` arguments. The demo deletes its bags, so the command simulates them."""
    asset_paths = {"model": RUNWAY_MODEL, "fitted": RUNWAY_TUNED, "calibration": RUNWAY_CALIBRATION}
    options = {name: min(str(path), os.path.relpath(path), key=len) for name, path in asset_paths.items()}
    return CommandLine(
        [Path("landings/*")],
        options | {"require": REQUIREMENTS},
        before="(test -d landings || sysuq simulate landings --demo)",
    )


def _replay_faults(recording: RecordingEntry, progress: ProgressCallback) -> Iterator[tuple[Path, MonitorReplay]]:
    """Yield a page name and a replay for each fault. The bundled calibration was fitted on other landings."""
    settings = DatasetSettings(recordings=(recording,), detector=DETECTOR_SETTINGS, cache=DISABLED_CACHE)
    dataset = Dataset.open(settings, progress, LabelPolicy.OPTIONAL)
    for index, (fault, amount) in enumerate(FAULT_AMOUNTS.items()):
        schedule = AllFrames((PerturbationStep(BUILTIN_PERTURBATIONS[fault], amount),), FAULT_ONSET_FRAME)
        replay = replay_monitor(dataset, Monitor.load(RUNWAY_CALIBRATION), schedule, progress, with_details=True)
        name = f"{FAULT_LANDING.name} (simulated), with {fault}={amount:g} from frame {FAULT_ONSET_FRAME}"
        yield Path(f"monitor-{fault}.html" if index else "monitor.html"), replace(replay, name=name)
