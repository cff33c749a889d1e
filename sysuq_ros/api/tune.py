"""`tune`: calibrate a detector's scores, and search the tracker settings."""

from collections.abc import Sequence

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
from sysuq_ros.api.study_file import load_study
from sysuq_ros.core.progress import ProgressCallback, ignore_progress
from sysuq_ros.evaluation.settings import IncursionSettings, RobustnessSettings, SpecificationSettings, TuningSettings
from sysuq_ros.evaluation.tuning import run_tuning
from sysuq_ros.reports.tuning import TuningReport
from sysuq_ros.tracking.settings import TrackerSettings


def tune(
    recordings: RecordingsArgument,
    *,
    model: ModelArgument | None = None,
    detections: PathArgument | None = None,
    require: str | Sequence[str] | None = None,
    false_confirmation: float | None = None,
    trials: int = 900,
    requirements: str | Sequence[str] | None = None,
    designs: Sequence[str] | None = None,
    tracker: TrackerSettings | SectionValues | None = None,
    specification: SpecificationSettings | SectionValues | None = None,
    robustness: RobustnessSettings | SectionValues | None = None,
    incursions: IncursionSettings | SectionValues | None = None,
    allow_commands: bool = False,
    progress: ProgressCallback = ignore_progress,
    **options: Unpack[DatasetOptions],
) -> TuningReport:
    """Map a detector's scores to probabilities, and select a tracker for them, as `sysuq tune` does.

    Args:
        recordings: Labelled bags, videos or directories; or a study file.
        model: A detector to run on the images: an ONNX file, or a [Python model](python.md#your-own-model).
        detections: Without a model: the detection topic, or a MOT or COCO results file.
        require: Limits such as `"miss_rate<0.3"`, in addition to the study file's.
        false_confirmation: The fraction of false tracks that may be confirmed. It is one more requirement.
        trials: The number of tracker settings that each search evaluates.
        requirements: Limits that replace the study file's.
        designs: The built-in trackers to search.
        tracker: Tracker settings that the search keeps fixed.
        specification: Keys of the study file's `specification` section.
        robustness: Keys of its `robustness` section, whose `thresholds` are the default requirements.
        incursions: Keys of its `incursions` section.
        allow_commands: Whether the Python model that a study file names may be imported.
        progress: As for `evaluate`.
        **options: The [reader options](#reader-options) and the [dataset options](#dataset-options).

    Returns:
        The report, with `tracker()` and `save`. Its `verdict`, `before` and `after` come from held-out recordings.

    Example:
        >>> tuning = tune(["bags/gusts_clear", "bags/noon_truck_crossing", "bags/haze_jet_stopped"], trials=40)
        >>> tuning.after.dece < tuning.before.dece
        True
        >>> tuning.save("tuned.json")
        >>> tracker = Tracker(fitted="tuned.json")
    """
    validate_option_names(tune, options, DatasetOptions)
    all_options = {
        "model": model,
        "detections": detections,
        "require": require,
        "false_confirmation": false_confirmation,
        "trials": trials,
        "requirements": requirements,
        "designs": designs,
        "tracker": tracker,
        "specification": specification,
        "robustness": robustness,
        "incursions": incursions,
        **options,
    }
    settings = build_settings(TuningSettings, load_study(recordings, allow_commands), all_options)
    return TuningReport.from_results(run_tuning(settings, progress))
