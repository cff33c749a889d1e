"""The types of the arguments that the Python functions share. `core/option_help.py` describes each option."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Protocol, TypeAlias, TypedDict

from sysuq_ros.core.cache import ArrayCache
from sysuq_ros.core.errors import InputError, suggest_choice
from sysuq_ros.inference.settings import DetectorSettings
from sysuq_ros.recordings.in_memory import InMemoryRecording
from sysuq_ros.recordings.source import ReaderSettings


class BatchPredictor(Protocol):
    def predict_batch(self, images: list[Any], /) -> Sequence[Any]: ...


PathArgument: TypeAlias = str | PathLike[str]
RecordingArgument: TypeAlias = PathArgument | InMemoryRecording
RecordingsArgument: TypeAlias = RecordingArgument | Iterable[RecordingArgument]
ModelArgument: TypeAlias = PathArgument | Callable[[Any], Any] | BatchPredictor
SizeArgument: TypeAlias = str | Sequence[int]  # "640x480" or (640, 480)
SectionValues: TypeAlias = Mapping[str, Any]  # some keys of a section of a study file


class ReaderOptions(TypedDict, total=False):
    """How a recording is read. None means that the option is not given."""

    images: str | None
    frame_rate: float | None
    frame_id: str | None
    bit_depth: int | None
    split: str | None
    replay: int | None
    salvage: bool | None
    start: float | None
    end: float | None
    before_labels: float | None
    detections_size: SizeArgument | None
    detections_fit: str | None
    image_size: SizeArgument | None
    latency: float | None
    ground_truth: str | None
    labels: PathArgument | None
    frame_index: PathArgument | None
    label_format: str | None
    labels_size: SizeArgument | None
    runway: str | None
    runway_polygon: Sequence[Sequence[float]] | None


class SharedOptions(ReaderOptions, total=False):
    """The dataset options that are the same for both sides of a comparison."""

    layout: str | None
    classes: str | Sequence[str] | None
    input_size: SizeArgument | None
    preprocessing: str | None
    normalization: str | None
    channel_order: str | None
    antialias: bool | None
    multi_label: bool | None
    batch_size: int | None
    device: str | None
    nms_iou: float | None
    max_detections: int | None
    class_map: Mapping[str, str | None] | None
    match_iou: float | None
    group_by: str | None
    trust_inputs: bool | None
    scheduler: str | None
    cache: ArrayCache | SectionValues | None
    zones: Mapping[str, SectionValues] | None
    camera_pose: Sequence[float] | None
    base_frame: str | None
    camera_info: PathArgument | None
    rectified: bool | None
    streams: ReaderSettings | SectionValues | None
    detector: DetectorSettings | SectionValues | None


class DatasetOptions(SharedOptions, total=False):
    """How recordings are read, and how the model runs on them."""

    min_score: float | None


class ComparisonOptions(SharedOptions, total=False):
    min_score: float | Sequence[float] | None  # for both sides, or the old side's and the new side's


def validate_option_names(function: Callable[..., object], options: Mapping[str, object], group: type) -> None:
    """Raise InputError if the `**options` of `function` have a key that the TypedDict `group` does not declare."""
    for name in options:
        if name not in group.__annotations__:
            parameters = inspect.signature(function).parameters.values()
            keywords = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
            hint = suggest_choice(name, [*keywords, *group.__annotations__])
            raise InputError(f"{function.__name__} has no option '{name}': {hint}")
