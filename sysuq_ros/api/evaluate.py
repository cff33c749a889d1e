"""`evaluate`, for detectors, the driving system and external systems. Each study type's code is imported on use."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from sysuq_ros.api.options import (
    DatasetOptions,
    ModelArgument,
    PathArgument,
    RecordingsArgument,
    SectionValues,
    validate_option_names,
)
from sysuq_ros.api.settings import build_settings
from sysuq_ros.api.study_file import Study, load_study
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.progress import ProgressCallback, ignore_progress
from sysuq_ros.core.settings import validate_settings
from sysuq_ros.evaluation.external_command import require_command_permission
from sysuq_ros.evaluation.settings import (
    EvaluationSettings,
    IncursionSettings,
    RobustnessSettings,
    SpecificationSettings,
)
from sysuq_ros.perturbations.registry import PerturbationLike
from sysuq_ros.tracking.settings import TrackerSettings

if TYPE_CHECKING:
    from pathlib import Path

    from sysuq_ros.evaluation.external_system import ExternalSystemSettings
    from sysuq_ros.experiments.driving.settings import DrivingSettings
    from sysuq_ros.reports.evaluation import EvaluationReport
    from sysuq_ros.reports.report import Report

DRIVING_OPTIONS = ("model", "device", "alpha")


def evaluate(
    recordings: RecordingsArgument,
    *,
    model: ModelArgument | None = None,
    detections: PathArgument | None = None,
    require: str | Sequence[str] | None = None,
    fitted: PathArgument | Mapping[str, PathArgument] | None = None,
    tracks: Mapping[str, PathArgument] | None = None,
    alpha: float | None = None,
    perturbation: PerturbationLike | Sequence[PerturbationLike] | None = None,
    sweep: bool | None = None,
    calibration: PathArgument | None = None,
    clip: str | None = None,
    title: str | None = None,
    requirements: str | Sequence[str] | None = None,
    designs: Sequence[str] | None = None,
    tracker: TrackerSettings | SectionValues | None = None,
    specification: SpecificationSettings | SectionValues | None = None,
    robustness: RobustnessSettings | SectionValues | None = None,
    stress: str | Sequence[PerturbationLike] | None = None,
    incursions: IncursionSettings | SectionValues | None = None,
    tracker_commands: Mapping[str, Sequence[str]] | None = None,
    command_timeout: float | None = None,
    command_folder: PathArgument | None = None,
    allow_commands: bool = False,
    progress: ProgressCallback = ignore_progress,
    **options: Unpack[DatasetOptions],
) -> EvaluationReport | Any:  # Any: the report of a driving or systems study, which only the file's content selects
    """Score a detector and its trackers or, without labels, check its consistency, as `sysuq evaluate` does.

    An argument that is None keeps the study file's value, or else the default.

    Args:
        recordings: Bags, videos, directories or a YOLO data.yaml; or a study file, which may also describe the driving
            system or external systems.
        model: A detector to run on the images: an ONNX file, or a [Python model](python.md#your-own-model).
        detections: Without a model: the detection topic, or a MOT or COCO results file.
        require: Limits such as `"miss_rate<0.3"`, in addition to the study file's.
        fitted: A file from `tune` or `sysuq fit` to score too, or several by tracker name.
        tracks: External trackers to score, by name: a topic, a MOT file or a directory of MOT files.
        alpha: The fraction of objects and confirmed tracks that may fail.
        perturbation: The perturbation to sweep, as a name or a function. A list or `"all"` searches only their
            breaking points.
        sweep: Whether to run the sweep.
        calibration: A monitor calibration, to test whether the monitor warns before the detector fails.
        clip: The name of a recording whose first frames the report plays.
        title: The title of the report.
        requirements: Limits that replace the study file's.
        designs: The built-in trackers to score.
        tracker: Keys of the study file's `tracker` section, as in `{"window": 3}`.
        specification: Keys of its `specification` section.
        robustness: Keys of its `robustness` section.
        stress: The perturbations whose breaking points are searched, or `"all"`.
        incursions: Keys of its `incursions` section.
        tracker_commands: The argument list of each external tracker to run, by name.
        command_timeout: The timeout of each tracker command, in seconds.
        command_folder: The working directory of the tracker commands.
        allow_commands: Whether the study file's commands may run, and its Python model may be imported.
        progress: Called with each task's name and step count. It returns the function to call after each step.
        **options: The [reader options](#reader-options) and the [dataset options](#dataset-options).

    Returns:
        The report, with a field for each section of results.json, and `table`, `figure` and `save`.
        A notebook displays its page. For image datasets and labels without ids, the tracking sections are empty.

    Example:
        >>> results = evaluate(["bags/gusts_clear", "bags/noon_truck_crossing"], designs=["baseline", "naive"])
        >>> 0 < results.trackers["naive"].hota < 1
        True
        >>> results.table("trackers")["tracker"]
        ['baseline', 'naive']
        >>> figure = results.figure("reliability")
        >>> results.save("results")
    """
    validate_option_names(evaluate, options, DatasetOptions)
    all_options = {
        "model": model,
        "detections": detections,
        "require": require,
        "fitted": fitted,
        "tracks": tracks,
        "alpha": alpha,
        "perturbation": perturbation,
        "sweep": sweep,
        "calibration": calibration,
        "clip": clip,
        "title": title,
        "requirements": requirements,
        "designs": designs,
        "tracker": tracker,
        "specification": specification,
        "robustness": robustness,
        "stress": stress,
        "incursions": incursions,
        "tracker_commands": tracker_commands,
        "command_timeout": command_timeout,
        "command_folder": command_folder,
        **options,
    }
    return run_study(load_study(recordings, allow_commands), all_options, progress)


def run_study(study: Study, options: Mapping[str, Any], progress: ProgressCallback) -> Report:
    """Run a study of any type and return its report. `options` has the keywords of `evaluate`."""
    options = {name: value for name, value in options.items() if value is not None}
    if driving_settings := _build_driving_settings(study, options):
        from sysuq_ros.experiments.driving.study import run_driving_study

        return run_driving_study(driving_settings, progress)
    if system_settings := _build_external_system_settings(study, options):
        from sysuq_ros.evaluation.external_system import evaluate_external_systems
        from sysuq_ros.reports.external_system import ExternalSystemReport

        require_command_permission(system_settings.systems, study.allows_commands)
        results = evaluate_external_systems(system_settings, study.paths[0].parent, progress)
        return ExternalSystemReport.from_results(results)
    from sysuq_ros.evaluation.evaluator import run_evaluation
    from sysuq_ros.reports.evaluation import EvaluationReport
    from sysuq_ros.reports.next_steps import CommandLine

    settings = build_settings(EvaluationSettings, study, options)
    require_command_permission(settings.tracker_commands, study.allows_commands)
    command_line = CommandLine(study.paths, options | {"allow_commands": study.allows_commands})
    return EvaluationReport.from_results(run_evaluation(settings, progress), command_line)


def estimate_study(study: Study, options: Mapping[str, Any], progress: ProgressCallback) -> tuple[str, list[str]]:
    """Validate the inputs, and return a description of what `run_study` would cost, and any warnings."""
    options = {name: value for name, value in options.items() if value is not None}
    if driving_settings := _build_driving_settings(study, options):
        from sysuq_ros.experiments.driving.experiment import DrivingExperiment

        samples = DrivingExperiment(driving_settings).summarize_samples(latency_ms=0)
        return samples.format_summary(), samples.collect_warnings()
    if system_settings := _build_external_system_settings(study, options):
        run_count = system_settings.evaluations + 1
        return f"It would run each command {run_count} times, for up to {system_settings.timeout:g} s each.", []
    from sysuq_ros.evaluation.evaluator import estimate_evaluation

    return estimate_evaluation(build_settings(EvaluationSettings, study, options), progress), []


def _build_driving_settings(study: Study, options: Mapping[str, Any]) -> DrivingSettings | None:
    """Return the settings of a driving study, or None for another type. A scene directory may follow the file."""
    if not (study.file and study.file.has_key("system")):
        return None
    from sysuq_ros.experiments.driving.settings import DrivingSettings

    values = validate_settings(DrivingSettings, study.file.content, study.file.path).model_dump(exclude_unset=True)
    _reject_unsupported_arguments("a driving study", study.paths[2:], options, DRIVING_OPTIONS)
    values |= {key: study.file.resolve_path(values[key]) for key in ("scenes", "model") if values.get(key)}
    if len(study.paths) > 1:
        values["scenes"] = study.paths[1]
    return validate_settings(DrivingSettings, {**values, **options}, "")


def _build_external_system_settings(study: Study, options: Mapping[str, Any]) -> ExternalSystemSettings | None:
    """Return the settings of a study of external systems, or None for another type."""
    if not (study.file and study.file.has_key("systems")):
        return None
    from sysuq_ros.evaluation.external_system import ExternalSystemSettings

    _reject_unsupported_arguments("a study of external systems", study.paths[1:], options, ())
    settings = validate_settings(ExternalSystemSettings, study.file.content, study.file.path)
    if settings.cache.folder is None:
        return settings
    cache = settings.cache.model_copy(update={"folder": study.file.resolve_path(settings.cache.folder)})
    return settings.model_copy(update={"cache": cache})


def _reject_unsupported_arguments(
    study_type: str, extra_paths: Sequence[Path], options: Mapping[str, Any], supported_options: Collection[str]
) -> None:
    if extra_paths:
        raise InputError(f"{study_type} does not take the path {extra_paths[0]}: remove it")
    if name := min(options.keys() - supported_options, default=None):
        # The command line has no flag for `sweep`, only one for its negation.
        argument = "disabling the sweep" if name == "sweep" and not options[name] else f"`{name}=`"
        raise InputError(f"{study_type} does not support {argument}: remove that option")
