"""`calibrate`: calibrate the runtime monitor on clean data."""

from collections.abc import Iterable, Sequence

from typing_extensions import Unpack

from sysuq_ros.api.options import (
    DatasetOptions,
    ModelArgument,
    PathArgument,
    RecordingArgument,
    RecordingsArgument,
    validate_option_names,
)
from sysuq_ros.api.settings import build_settings
from sysuq_ros.api.study_file import load_study
from sysuq_ros.core.progress import ProgressCallback, ignore_progress
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.datasets.loading import LabelPolicy
from sysuq_ros.datasets.settings import DatasetSettings
from sysuq_ros.evaluation.monitor_calibration import calibrate_monitor
from sysuq_ros.evaluation.settings import CalibrationSettings
from sysuq_ros.perturbations.registry import PerturbationLike
from sysuq_ros.reports.monitor_calibration import CalibrationReport

# These select the labels and frames of the calibration recordings, so the clean stream does not inherit them.
SELECTION_OPTIONS = ("ground_truth", "labels", "frame_index", "start", "end", "before_labels")


def calibrate(
    recordings: RecordingsArgument,
    *,
    model: ModelArgument | None = None,
    detections: PathArgument | None = None,
    false_alarm_every: float | str = 100_000,
    clean_stream: RecordingArgument | None = None,
    perturbations: Iterable[PerturbationLike] = (),
    logits: bool = False,
    use_images: bool = True,
    error_rate: float | None = None,
    method: str | None = None,
    temperature_scaling: bool | None = None,
    channels: str | Sequence[str] | None = None,
    set_size_window: int | None = None,
    set_size_limit: float | None = None,
    spoilt_frames: int | None = None,
    clear_after: int | None = None,
    frozen_after: int | None = None,
    seed: int | None = None,
    allow_commands: bool = False,
    progress: ProgressCallback = ignore_progress,
    **options: Unpack[DatasetOptions],
) -> CalibrationReport:
    """Calibrate the monitor on clean data, as `sysuq calibrate` does. With a detector, also train the health model.

    Args:
        recordings: Bags, videos, image directories or score tables; or a study file. Labels are optional.
        model: A detector or classifier to run on the images: an ONNX file, or a Python model.
        detections: Without a model: the detection topic, or a MOT or COCO results file.
        false_alarm_every: The clean frames per false drift alarm, or hours as in "2h".
        clean_stream: Other clean outputs in time order, on which the drift limit is tested.
        perturbations: Custom perturbations that train the health model, besides the built-in and installed ones.
        logits: Whether stored scores are logits. Negative scores always are.
        use_images: Whether to monitor the images as well as the scores.
        error_rate: The rate at which a prediction set may exclude the true class (0.1).
        method: The conformal method: aps (the default), lac or raps.
        temperature_scaling: Whether to fit a temperature on a quarter of the samples first.
        channels: The channels that may raise the alarm, of health, scores, image and set_size (all).
        set_size_window: The number of frames in the mean prediction set size (100).
        set_size_limit: The limit on that mean. By default, it is derived from `false_alarm_every`.
        spoilt_frames: The maximum number of perturbed frames that train the health model (6,000 with a health map,
            and 28,000 without).
        clear_after: The number of consecutive clean frames that clear the alarm (50).
        frozen_after: The duration after which an unchanging image is frozen, in frames at 30 Hz (30).
        seed: The seed of the randomized prediction sets and of the perturbed frames (0).
        allow_commands: Whether the Python model that a study file names may be imported.
        progress: As for `evaluate`.
        **options: The [reader options](#reader-options) and the [dataset options](#dataset-options).

    Returns:
        The report, with `monitor`, `summary`, `table`, `figure` and `save`. A notebook displays its summary.

    Example:
        >>> calibrated = calibrate(["bags/noon_truck_crossing", "bags/haze_jet_stopped"])
        >>> calibrated.save("calibration.json")
        >>> frame = next(read("bags/gusts_clear"))
        >>> calibrated.monitor().update(frame.detections, frame.image, frame.stamp).is_alarm
        False
    """
    validate_option_names(calibrate, options, DatasetOptions)
    dataset_options = {"model": model, "detections": detections, **options}
    monitor_values = {
        "error_rate": error_rate,
        "method": method,
        "temperature_scaling": temperature_scaling,
        "channels": channels,
        "set_size_window": set_size_window,
        "set_size_limit": set_size_limit,
        "spoilt_frames": spoilt_frames,
        "clear_after": clear_after,
        "frozen_after": frozen_after,
        "seed": seed,
    }
    calibration_options = {
        "monitor": {key: value for key, value in monitor_values.items() if value is not None},
        "false_alarm_every": false_alarm_every,
        "logits": logits,
        "use_images": use_images,
    }
    settings = build_settings(
        CalibrationSettings, load_study(recordings, allow_commands), dataset_options | calibration_options
    )
    dataset = Dataset.open(settings, progress, LabelPolicy.OPTIONAL, logits=settings.logits)
    clean_dataset = None
    if clean_stream:
        stream_options = dataset_options | dict.fromkeys(SELECTION_OPTIONS)
        stream_settings = build_settings(DatasetSettings, load_study(clean_stream, allow_commands), stream_options)
        stream_settings.get_single_recording()
        clean_dataset = Dataset.open(stream_settings, progress, LabelPolicy.OPTIONAL, logits=settings.logits)
    results = calibrate_monitor(
        dataset,
        settings.resolve_monitor_settings(dataset.get_frame_rate()),
        progress,
        use_images=settings.use_images,
        custom_perturbations=perturbations,
        clean_stream=clean_dataset,
    )
    return CalibrationReport.from_results(results)
