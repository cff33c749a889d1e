"""The settings of a model, and the paths of the shipped runway model."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, InstanceOf, PlainSerializer, field_validator, model_validator

from sysuq_ros.core.box_scaling import ImageSize, ImageSizeSetting
from sysuq_ros.core.boxes import MAX_BOXES_PER_FRAME
from sysuq_ros.core.model_pipeline import PreprocessingMode
from sysuq_ros.core.option_help import OPTION_HELP
from sysuq_ros.core.settings import NameList, Settings, to_lower_case, validate_settings
from sysuq_ros.inference.model_source import PythonModelSource, parse_model

RUNWAY_MODEL = Path(__file__).parents[1] / "models" / "runway.onnx"
RUNWAY_CALIBRATION = RUNWAY_MODEL.with_name("runway_calibration.json")
RUNWAY_TUNED = RUNWAY_MODEL.with_name("runway_tuned.json")
GPU_HINT = "install its driver and pip install 'onnxruntime-gpu[cuda,cudnn]', or choose cpu"
TENSORRT_HINT = (
    "install TensorRT 10 for ONNX Runtime's CUDA version, with libnvinfer.so.10 on the library path, or choose cuda"
)
MAX_INPUT_SIDE_PX = 16_384
MAX_BATCH_SIZE = 1024
Normalization = Annotated[Literal["0-1", "0-255", "imagenet", "inception"], BeforeValidator(to_lower_case)]
ChannelOrder = Annotated[Literal["rgb", "bgr"], BeforeValidator(to_lower_case)]
ModelSetting = Annotated[
    Path | InstanceOf[PythonModelSource] | None,
    BeforeValidator(parse_model),
    PlainSerializer(str, str, when_used="json-unless-none"),
]
Device = Annotated[Literal["auto", "cpu", "cuda", "tensorrt"], BeforeValidator(to_lower_case)]


class DetectorSettings(Settings):
    """The settings of a `Detector` or `Classifier`. Each parameter is a field, described in `model_fields`.

    Example:
        >>> Detector(DetectorSettings(model="detector.onnx", min_score=0.5)).settings.min_score
        0.5
    """

    model: ModelSetting = Field(None, description=OPTION_HELP["model"])
    layout: str | None = Field(None, description=OPTION_HELP["layout"])
    classes: NameList | None = Field(None, description=OPTION_HELP["classes"])
    input_size: ImageSizeSetting | None = Field(None, description=OPTION_HELP["input_size"])
    device: Device = Field("auto", description=OPTION_HELP["device"])
    min_score: float = Field(0.2, ge=0, le=1, description=OPTION_HELP["min_score"])
    nms_iou: float = Field(0.5, gt=0, le=1, description=OPTION_HELP["nms_iou"])
    max_detections: int = Field(1000, ge=1, le=MAX_BOXES_PER_FRAME, description=OPTION_HELP["max_detections"])
    preprocessing: Annotated[PreprocessingMode, BeforeValidator(to_lower_case)] | None = Field(
        None, description=OPTION_HELP["preprocessing"]
    )
    normalization: Normalization | None = Field(None, description=OPTION_HELP["normalization"])
    channel_order: ChannelOrder | None = Field(None, description=OPTION_HELP["channel_order"])
    antialias: bool | None = Field(None, description=OPTION_HELP["antialias"])
    multi_label: bool | None = Field(None, description=OPTION_HELP["multi_label"])
    batch_size: int | None = Field(None, ge=1, le=MAX_BATCH_SIZE, description=OPTION_HELP["batch_size"])

    @model_validator(mode="before")
    @classmethod
    def _inherit_model_settings(cls, data: Any) -> Any:
        """Take the settings of a `Detector` or `Classifier` that is the model, unless `data` overrides them."""
        inherited = getattr(data.get("model"), "settings", None) if isinstance(data, Mapping) else None
        return {**inherited.get_given_values(), **data} if isinstance(inherited, DetectorSettings) else data

    @field_validator("input_size")
    @classmethod
    def _limit_input_size(cls, size: ImageSize | None) -> ImageSize | None:
        if size and max(size) > MAX_INPUT_SIDE_PX:
            raise ValueError(f"{size[0]} x {size[1]} has a side over {MAX_INPUT_SIDE_PX} pixels: reduce it")
        return size

    def get_given_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set}


ModelArgument = DetectorSettings | str | PathLike[str]


def merge_settings(model: ModelArgument, overrides: Mapping[str, Any]) -> DetectorSettings:
    """Return validated settings for `model`, which is a path or settings, with `overrides` applied."""
    values = model.get_given_values() if isinstance(model, DetectorSettings) else {"model": model}
    return validate_settings(DetectorSettings, {**values, **overrides}, "")
