"""What `Detector` and `Classifier` share: an ONNX session, and the preprocessing that its file and settings select."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.core.box_scaling import ImageSize
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.model_pipeline import ModelPipeline, Preprocessing
from sysuq_ros.core.provenance import Provenance
from sysuq_ros.inference.embedded_preprocessing import read_embedded_preprocessing
from sysuq_ros.inference.layouts import InputConvention
from sysuq_ros.inference.onnx_file import (
    get_class_names,
    get_input_size,
    get_stride,
    get_training_extents,
    get_training_signatures,
)
from sysuq_ros.inference.onnx_model import ImageInput, ImageRunner, OnnxModel
from sysuq_ros.inference.preprocessing import NORMALIZATIONS, ImageGeometry
from sysuq_ros.inference.settings import DetectorSettings

Output = TypeVar("Output")

DEFAULT_WARM_UP_SIZE = (640, 480)


class OnnxImageModel(ABC, Generic[Output]):
    """The members of the `Model` protocol that do not depend on the task. A subclass calls `_create_runner`."""

    layout_name: str
    batch_size: int
    pipeline: ModelPipeline

    def __init__(self, settings: DetectorSettings, threads: int, session: OnnxModel | None) -> None:
        self.settings = settings
        self.session = session or OnnxModel.from_settings(settings, threads)
        self.name = self.session.path.name
        self.sha256 = self.session.sha256
        self.runtime_version = self.session.runtime_version
        self.classes = settings.classes or get_class_names(self.session.metadata)
        self.training_extents = get_training_extents(self.session.metadata)
        self.training_signatures = get_training_signatures(self.session.metadata)

    @property
    def device(self) -> str:
        return self.session.device

    @property
    def gpu_failure(self) -> str:
        return self.session.gpu_failure

    @property
    def provenance(self) -> Provenance:
        return Provenance(
            model_sha256=self.sha256,
            precision=self.session.precision,
            pipeline=self.pipeline,
            classes=self.classes or (),
        )

    @property
    def resolved_settings(self) -> DetectorSettings:
        return self.settings.model_copy(update={"model": self.session.path.resolve(), "device": self.device})

    def __call__(self, image: RgbImage) -> Output:
        return self._decode_outputs(*self.runner.run(image))

    def predict_batch(self, images: Sequence[RgbImage]) -> list[Output]:
        """Return the result of each of `images`, with up to `batch_size` of them in one run of the network."""
        if self.batch_size == 1:
            return [self(image) for image in images]
        return [self._decode_outputs(*result) for result in self.runner.run_batches(images, self.batch_size)]

    @abstractmethod
    def _decode_outputs(self, outputs: list[NDArray[Any]], geometry: ImageGeometry) -> Output:
        """Return the result for the `outputs` of one image."""

    def _create_runner(
        self,
        convention: InputConvention,
        decoding: Mapping[str, Any],
        image_size: ImageSize | None,
        has_batch_axis: bool = True,
    ) -> None:
        """Resolve the preprocessing, and warm up on an image of `image_size`. `decoding` has fields of `pipeline`."""
        settings = self.settings
        image_input = ImageInput(self.session, convention.allows_size_input)
        legacy = self._apply_input_format(convention.get_legacy_preprocessing(), None, image_input)
        preprocessing = legacy
        if settings.preprocessing != "legacy":
            preprocessing = self._apply_graph(convention, image_input)
            preprocessing = self._apply_input_format(preprocessing, convention.dynamic_resize_mode, image_input)
        preprocessing = _apply_overrides(preprocessing, settings)
        self.pipeline = ModelPipeline(
            layout=self.layout_name,
            mode=settings.preprocessing or "native",
            matches_legacy=preprocessing == legacy and not decoding.get("multi_label"),
            preprocessing=preprocessing,
            **decoding,
        )
        self.batch_size = image_input.get_batch_size(settings.batch_size) if has_batch_axis else 1
        self.runner = ImageRunner(self.session, preprocessing)
        width, height = image_size or DEFAULT_WARM_UP_SIZE
        self.runner.warm_up(np.zeros((height, width, 3), np.uint8), self.batch_size)

    def _apply_input_format(
        self, preprocessing: Preprocessing, dynamic_resize_mode: str | None, image_input: ImageInput
    ) -> Preprocessing:
        """Return `preprocessing` with the size and the dtype that the graph takes."""
        fixed_size, requested_size = image_input.fixed_size, self.settings.input_size
        if fixed_size and requested_size not in (None, fixed_size):
            raise InputError(
                f"{self.session.path} takes only {fixed_size[0]} x {fixed_size[1]} images: remove `input_size=`"
            )
        values: dict[str, Any] = {"input_size": fixed_size or requested_size}
        if values["input_size"] is None:
            metadata_size = get_input_size(self.session.metadata)
            values["input_size"] = metadata_size or preprocessing.input_size
            if dynamic_resize_mode and not (metadata_size and dynamic_resize_mode == "shortest_side"):
                values["resize_mode"] = dynamic_resize_mode
            if dynamic_resize_mode == "minimal_letterbox":
                values["size_multiple"] = max(get_stride(self.session.metadata), preprocessing.size_multiple)
        if image_input.is_uint8:  # such a model normalizes its input itself
            if self.settings.normalization not in (None, "0-255"):
                raise InputError(f"{self.session.path} takes uint8 grey levels: remove `normalization=`")
            values |= NORMALIZATIONS["0-255"] | {"float_resize": False}
        return preprocessing.model_copy(update=values)

    def _apply_graph(self, convention: InputConvention, image_input: ImageInput) -> Preprocessing:
        """Return the convention's preprocessing without the steps that the graph does itself."""
        preprocessing = convention.preprocessing
        if self.layout_name == "fcos_dense":  # only this package writes it, and parsing a graph slows the start
            return preprocessing
        embedded = read_embedded_preprocessing(self.session.path, image_input.spec.name)
        if embedded.swaps_channels and not convention.describes_graph:
            preprocessing = preprocessing.model_copy(update={"bgr": not preprocessing.bgr})
        if not embedded.scales_values or image_input.is_uint8 or self.settings.normalization:
            return preprocessing
        candidates = [
            preprocessing.model_copy(update=NORMALIZATIONS[name])
            for name in ("0-1", "0-255")
            if embedded.accepts_range(NORMALIZATIONS[name]["full_scale"])
        ]
        if preprocessing in candidates:
            return preprocessing
        if len(candidates) != 1:
            raise InputError(
                f"{self.session.path} multiplies its input by {embedded.gain[0]:.4g} and adds {embedded.shift[0]:.4g}, "
                f"so its input range is ambiguous: set `normalization=` to one of {', '.join(NORMALIZATIONS)}"
            )
        return candidates[0]


def _apply_overrides(preprocessing: Preprocessing, settings: DetectorSettings) -> Preprocessing:
    values = dict(NORMALIZATIONS[settings.normalization]) if settings.normalization else {}
    if settings.channel_order:
        values["bgr"] = settings.channel_order == "bgr"
    if settings.antialias is not None:
        values["antialias"] = settings.antialias
    return preprocessing.model_copy(update=values)
