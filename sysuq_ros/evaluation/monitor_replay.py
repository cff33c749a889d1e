"""Replay a recording or stored scores through a monitor, and collect its readings and alarms."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sysuq_ros.core.arrays import FloatArray, RgbImage
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.progress import ProgressCallback, ignore_progress
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.inference.outputs import FeatureLevel, ModelOutputs
from sysuq_ros.monitor.calibration import Calibration
from sysuq_ros.monitor.image_features import ImageSummary
from sysuq_ros.monitor.monitor import Monitor
from sysuq_ros.monitor.output_adapters import get_class_order
from sysuq_ros.monitor.reading import Reading
from sysuq_ros.monitor.rules import HEALTH_SIGNAL
from sysuq_ros.perturbations.schedule import AllFrames

MAX_TRACED_SIGNAL_COUNT = 4
MAX_ILLUSTRATED_ALARM_COUNT = 6
PRE_ONSET_FRAME_COUNT = 5  # between an alarm's first example and its onset, which is only an estimate
UNPERTURBED_FRAMES = AllFrames()

MonitorInput = tuple[FloatArray | Boxes, ImageSummary | None, float | None]  # the arguments of Monitor.update


@dataclass(frozen=True)
class Alarm:
    start_frame: int
    end_frame: int | None  # the first frame after it; None if it lasts to the end
    start_time_s: float | None
    cause: str
    signal: str
    onset_frame: int


@dataclass(frozen=True)
class SignalTrace:
    values: FloatArray  # for each frame
    limits: tuple[float, ...]


@dataclass(frozen=True)
class AlarmFrame:
    """A frame as the model received it, with the model's detections."""

    frame_index: int
    image: RgbImage
    detections: Boxes


@dataclass(frozen=True)
class AlarmExample:
    alarm: Alarm
    before_onset: AlarmFrame | None
    at_start: AlarmFrame | None


@dataclass(frozen=True)
class MonitorReplay:
    name: str
    calibration: Calibration
    readings: list[Reading]
    frame_times_s: Sequence[float | None]  # None for independent samples
    alarms: list[Alarm]
    warnings: list[str]
    # Only `with_details`:
    traces: dict[str, SignalTrace] = field(default_factory=dict)  # of the signals that raised an alarm, but health
    examples: list[AlarmExample] = field(default_factory=list)

    def get_health(self) -> FloatArray:
        """Return each frame's health, or NaN where it has none and during the warm-up."""
        return np.array([None if reading.warming_up else reading.health for reading in self.readings], np.float64)

    @property
    def map_limit(self) -> float | None:
        return self.calibration.health.limits.health_map if self.calibration.health else None

    def get_blind_fractions(self) -> FloatArray:
        """Return the fraction of each frame's map that is blind, or NaN where it has none."""
        limit = self.map_limit or 0.0
        health_maps = (reading.health_map for reading in self.readings)
        return np.array([np.nan if health_map is None else (health_map < limit).mean() for health_map in health_maps])


def replay_monitor(
    dataset: Dataset,
    monitor: Monitor,
    schedule: AllFrames = UNPERTURBED_FRAMES,
    progress: ProgressCallback = ignore_progress,
    *,
    use_images: bool = True,
    with_details: bool = False,
    index: int = 0,
) -> MonitorReplay:
    """Restart `monitor`, and run it over the recording at `index` of `dataset`, perturbed by `schedule`.

    `with_details` adds the traces and example frames that the page shows, at the cost of a second run.
    """
    metadata = dataset.metadata[index]
    calibration = monitor.calibration
    feature_level = get_feature_level(dataset, calibration) if use_images else FeatureLevel.OUTPUTS
    outputs = infer_monitor_outputs(dataset, index, calibration, schedule, feature_level)
    if monitor.watches_only_images and not any(outputs.iter_image_summaries()):
        raise InputError(
            f"the calibration watches only images, and {metadata.name} has none: "
            "provide the images, or calibrate with scores among `channels=`"
        )

    frame_times_s = dataset.get_frame_times(index)
    monitor.restart()
    monitor.has_warm_up = not metadata.is_image_dataset

    def iter_monitor_inputs() -> Iterator[MonitorInput]:
        frame_outputs = iter_frame_outputs(outputs, dataset.get_recording_provenance(index).classes, calibration)
        return zip(frame_outputs, outputs.iter_image_summaries(), frame_times_s, strict=True)

    advance = progress("Monitoring", outputs.image_count)
    readings: list[Reading] = []
    for monitor_input in iter_monitor_inputs():
        try:
            readings.append(monitor.update(*monitor_input))
        except InputError as error:
            raise InputError(f"{metadata.name}, frame {len(readings)}: {error}") from None
        advance()

    alarms = _find_alarms(readings, frame_times_s)
    warnings = _collect_warnings(dataset, index, outputs, calibration)
    replay = MonitorReplay(metadata.name, calibration, readings, frame_times_s, alarms, warnings)
    if not with_details:
        return replay
    return replace(
        replay,
        traces=_trace_alarm_signals(monitor, readings, iter_monitor_inputs()),
        examples=_extract_alarm_examples(dataset, index, schedule, outputs, alarms[:MAX_ILLUSTRATED_ALARM_COUNT]),
    )


def get_feature_level(dataset: Dataset, calibration: Calibration | None) -> FeatureLevel:
    """Return what a monitor with `calibration` needs from the images of `dataset`."""
    return FeatureLevel.from_calibration(calibration, only_map_frames=is_complete_video(dataset))


def is_complete_video(dataset: Dataset) -> bool:
    """Return whether the recordings are videos whose frames are their images, so that stamps select the map frames."""
    return dataset.model is not None and not any(metadata.is_image_dataset for metadata in dataset.metadata)


def infer_monitor_outputs(
    dataset: Dataset, index: int, calibration: Calibration, schedule: AllFrames, feature_level: FeatureLevel
) -> ModelOutputs:
    """Return the outputs of the recording at `index`, or raise InputError if `calibration` does not apply."""
    task, provenance = dataset.get_task(index), dataset.get_recording_provenance(index)
    if task != calibration.task:
        raise InputError(
            f"the calibration was made for a {calibration.task}, but {dataset.metadata[index].name} has the outputs of "
            f"a {task}: check both"
        )
    classes = provenance.classes if task == "detector" else ()
    calibration.origin.check_model("the calibration", provenance.model_sha256, classes)
    if not schedule.chain:
        dataset.infer(feature_level=feature_level)
        return dataset.load_outputs(index).with_class_scores()
    if not dataset.uses_model(index):
        raise InputError("a perturbation needs images and a model to run on them: pass a recording and `model=`")
    dataset.infer_schedules({index: [schedule]}, feature_level, "Running the model")
    return dataset.load_scheduled_outputs(index, schedule).with_class_scores()


def iter_frame_outputs(
    outputs: ModelOutputs, classes: Sequence[str], calibration: Calibration
) -> Iterator[FloatArray | Boxes]:
    """Yield each frame's outputs. A classifier's columns are reordered from `classes` to the calibration's order."""
    if outputs.probabilities is None:
        return outputs.iter_frames()
    return iter(np.ascontiguousarray(outputs.probabilities[:, get_class_order(calibration, classes)]))


def _find_alarms(readings: Sequence[Reading], frame_times_s: Sequence[float | None]) -> list[Alarm]:
    is_active = np.array([reading.is_alarm for reading in readings])
    alarms = []
    for start, end in np.flatnonzero(np.diff(is_active, prepend=False, append=False)).reshape(-1, 2).tolist():
        reading = readings[start]
        assert reading.cause and reading.signal and reading.onset is not None
        end_frame = end if end < len(readings) else None
        alarms.append(Alarm(start, end_frame, frame_times_s[start], reading.cause, reading.signal, reading.onset))
    return alarms


def _collect_warnings(dataset: Dataset, index: int, outputs: ModelOutputs, calibration: Calibration) -> list[str]:
    provenance = dataset.get_recording_provenance(index).model_copy(update={"frame_rate": dataset.get_frame_rate()})
    differences = calibration.origin.describe_differences(provenance)
    warnings = [*dataset.metadata[index].collect_warnings(), *(f"the calibration was {text}" for text in differences)]
    if calibration.has_images and (missing_count := sum(image is None for image in outputs.iter_image_summaries())):
        warnings.append(
            f"{missing_count} of {outputs.image_count} frames have no image, so only their scores were monitored"
        )
    if calibration.task == "detector" and calibration.health is None:
        warnings.append(
            "the calibration has no health model, so an alarm shows drift and not harm: calibrate with `model=`"
        )
    return warnings


def _trace_alarm_signals(
    monitor: Monitor, readings: Sequence[Reading], monitor_inputs: Iterator[MonitorInput]
) -> dict[str, SignalTrace]:
    """Record the signals that raised an alarm. This takes a second run, as only the first shows which they are."""
    alarm_signals = dict.fromkeys(reading.signal for reading in readings)
    signals = [signal for signal in alarm_signals if signal and signal != HEALTH_SIGNAL][:MAX_TRACED_SIGNAL_COUNT]
    if not signals:
        return {}
    monitor.restart()
    values = {signal: np.empty(len(readings)) for signal in signals}
    for monitor_input in monitor_inputs:
        frame_index = monitor.update(*monitor_input).frame
        levels = monitor.levels()
        for signal in signals:
            values[signal][frame_index] = levels[signal].value
    return {signal: SignalTrace(values[signal], levels[signal].limits) for signal in signals}


def _extract_alarm_examples(
    dataset: Dataset, index: int, schedule: AllFrames, outputs: ModelOutputs, alarms: Sequence[Alarm]
) -> list[AlarmExample]:
    """Decode a frame before the onset of each alarm, and the frame that raised it."""
    if outputs.image_summaries is None or not alarms:
        return []
    earlier_indices = [max(alarm.onset_frame - PRE_ONSET_FRAME_COUNT, 0) for alarm in alarms]
    frame_indices = {*earlier_indices, *(alarm.start_frame for alarm in alarms)}
    metadata = dataset.metadata[index]
    frames = {}
    for frame_index, original in metadata.read_images(sorted(frame_indices)):
        if original is not None:
            (image,) = schedule.iter_images(original, frame_index, int(metadata.stamps_ns[frame_index]))
            frames[frame_index] = AlarmFrame(frame_index, image, outputs.boxes.select_frame(frame_index))
    return [
        AlarmExample(alarm, frames.get(earlier_index) if alarm.onset_frame else None, frames.get(alarm.start_frame))
        for alarm, earlier_index in zip(alarms, earlier_indices, strict=True)
    ]
