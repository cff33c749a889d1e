"""The steps around a network: preprocessing and decoding. Calibrations and fitted files store these fields as keys."""

from typing import Literal

from sysuq_ros.core.settings import Settings

# `native` follows the model family's own implementation. `legacy` is that of release 0.2.0 and earlier.
PreprocessingMode = Literal["native", "legacy"]
InputResizeMode = Literal[
    "stretch",
    "letterbox",  # keep the aspect ratio, and pad evenly to `input_size`
    "minimal_letterbox",  # the same, but pad only to the next `size_multiple`
    "pad_bottom_right",
    "shortest_side",  # keep the aspect ratio, without padding. `input_size` limits the longer and the shorter side
    "center_crop",  # resize the shorter side, and then crop
    "center_square",  # crop the central square, and then stretch
]
ChannelValues = tuple[float, float, float]

# The option that controls each field. Any other field follows from the layout and the preprocessing mode.
OPTION_BY_FIELD = {
    "input_size": "input_size",
    "antialias": "antialias",
    "bgr": "channel_order",
    "full_scale": "normalization",
    "mean": "normalization",
    "std": "normalization",
    "nms_iou": "nms_iou",
    "multi_label": "multi_label",
}


class Preprocessing(Settings):
    """The conversion of an 8-bit RGB image to an input tensor: input = (pixel / 255 * full_scale - mean) / std."""

    input_size: tuple[int, int] | None = None  # width and height; None means the image's size
    resize_mode: InputResizeMode = "stretch"
    size_multiple: int = 1  # of the sides of an input whose size depends on the image
    crop_fraction: float = 1.0  # of the shorter side that `center_crop` keeps
    antialias: bool = False  # Pillow's bilinear filter, and not OpenCV's
    float_resize: bool = False  # without `antialias`: does not round the resized pixels to 8 bits
    truncates_size: bool = False  # rounds the resized sides down, and not to the nearest pixel
    uniform_box_scale: bool = False  # maps boxes back by the unrounded scale, and not by that of each axis
    bgr: bool = False
    full_scale: float = 1.0
    mean: ChannelValues = (0.0, 0.0, 0.0)
    std: ChannelValues = (1.0, 1.0, 1.0)


class ModelPipeline(Settings):
    """Everything besides the weights and the score threshold that determines a model's outputs for an image."""

    layout: str
    mode: PreprocessingMode
    matches_legacy: bool  # release 0.2.0 gave the network the same tensor, and selected the same boxes
    preprocessing: Preprocessing
    decoder: str  # layouts that are aliases of each other share it
    nms_iou: float | None = None  # None if the layout needs no NMS
    multi_label: bool = False  # an anchor or query gives a box for each class, and not only for its best

    def describe_difference(self, current: "ModelPipeline") -> str | None:
        """Return the first setting in which `current` differs, with the option that restores it, or None."""
        recorded_values, current_values = self.get_effective_values(), current.get_effective_values()
        name = next((name for name, value in recorded_values.items() if value != current_values[name]), None)
        if name is None:
            return None
        if self.layout != current.layout:
            return f"the layout {self.layout}, not {current.layout}: set `layout=` to {self.layout}"
        if self.mode != current.mode:
            return f"{self.mode} preprocessing, not {current.mode}: set `preprocessing=` to {self.mode}"
        option = OPTION_BY_FIELD.get(name, "input_size")
        return f"{name} {recorded_values[name]}, not {current_values[name]}: restore `{option}=`"

    def get_effective_values(self) -> dict[str, object]:
        """Return the fields that affect the outputs."""
        return self.preprocessing.model_dump() | self.model_dump(include={"decoder", "nms_iou", "multi_label"})
