"""A user's Python function or object as a `Model`."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sysuq_ros.conformal.probabilities import validate_probabilities
from sysuq_ros.core.arrays import FloatArray, RgbImage
from sysuq_ros.core.detections import Detections
from sysuq_ros.core.errors import InputError, summarize_error
from sysuq_ros.core.external_boxes import BoxConverter, is_ultralytics_result, to_array, unwrap_batch
from sysuq_ros.core.provenance import Provenance
from sysuq_ros.core.stored_signature import StoredSignature
from sysuq_ros.inference.model import Task
from sysuq_ros.inference.model_adapters import ModelAdapter, create_adapter
from sysuq_ros.inference.preprocessing import validate_image
from sysuq_ros.inference.settings import DetectorSettings

LAYOUT_NAME = "python"
DEFAULT_BATCH_SIZE = 8
ONNX_SETTINGS = ("input_size", "preprocessing", "normalization", "channel_order", "antialias", "multi_label", "device")

# One for all models, since two functions may call one network, and a user's code need not be thread-safe.
_call_lock = threading.RLock()


class PythonModel:
    """Calls a Python model with copies of the images, one call at a time, and validates what it returns.

    Args:
        instance: The function or object.
        settings: Their `model` is the source of `instance`. The layout `classifier` makes it a classifier.
        task: The required task, or None for that of the layout.
    """

    layout_name = LAYOUT_NAME
    gpu_failure = ""
    training_extents: Sequence[Any] = ()
    training_signatures: Sequence[StoredSignature] = ()

    def __init__(self, instance: Any, settings: DetectorSettings, task: Task | None = None) -> None:
        self.name = str(settings.model)
        self.resolved_settings = settings
        self.task: Task = task or ("classifier" if settings.layout else "detector")
        self._reject_onnx_settings()
        if self.task == "classifier":
            self.resolved_settings = settings.model_copy(update={"layout": "classifier"})
        self._adapter = create_adapter(instance, settings)
        self.device = self._adapter.device
        self.runtime_version = self._adapter.runtime_version
        self.classes = settings.classes or self._adapter.classes
        self.batch_size = (settings.batch_size or DEFAULT_BATCH_SIZE) if self._adapter.predict_batch else 1
        if settings.batch_size not in (None, self.batch_size):
            raise InputError(f"the model {self.name} has no method predict_batch: add it, or remove `batch_size=`")
        self.sha256 = _compute_identity(instance, self._adapter)
        self._converter = BoxConverter(self.classes)

    @property
    def provenance(self) -> Provenance:
        min_score = self.resolved_settings.min_score if self.task == "detector" else None
        return Provenance(model_sha256=self.sha256, classes=self.classes or (), min_score=min_score)

    def __call__(self, image: RgbImage) -> Detections | FloatArray:
        return self.predict_batch([image])[0]

    def predict_batch(self, images: Sequence[RgbImage]) -> list[Detections | FloatArray]:
        outputs: list[Detections | FloatArray] = []
        for start in range(0, len(images), self.batch_size):
            batch = images[start : start + self.batch_size]
            for image in batch:
                validate_image(image)
            copies = [np.array(image, order="C") for image in batch]  # the model may write to them
            with _call_lock:  # also while converting, since a model may reuse its output arrays
                outputs += map(self._convert_output, self._predict(copies), batch)
        return outputs

    def _reject_onnx_settings(self) -> None:
        settings = self.resolved_settings
        names = [
            name for name in ONNX_SETTINGS if getattr(settings, name) != DetectorSettings.model_fields[name].default
        ]
        if settings.layout and (settings.layout.lower(), self.task) != ("classifier", "classifier"):
            names.append("layout")
        if names:
            raise InputError(f"the Python model {self.name} does its own inference: remove `{names[0]}=`")

    def _predict(self, images: list[RgbImage]) -> Sequence[Any]:
        if self._adapter.predict_batch is None:
            return [self._call_user_code(self._adapter.predict, images[0], "an RGB image")]
        results = self._call_user_code(self._adapter.predict_batch, images, "a list of RGB images")
        if not hasattr(results, "__len__") or len(results) != len(images):
            raise InputError(f"predict_batch of the model {self.name} must return one result for each of its images")
        return list(results)

    def _call_user_code(self, function: Callable[[Any], Any], argument: Any, description: str) -> Any:
        try:
            return function(argument)
        except Exception as error:
            raise InputError(
                f"the model {self.name} failed ({type(error).__name__}: {summarize_error(error)}): it must take "
                f"{description}, as uint8 NumPy arrays of height x width x 3"
            ) from error

    def _convert_output(self, result: Any, image: RgbImage) -> Detections | FloatArray:
        try:
            _check_ultralytics_channel_order(unwrap_batch(result), image)
            return self._convert_detections(result) if self.task == "detector" else self._convert_probabilities(result)
        except InputError as error:
            raise InputError(f"in the result of the model {self.name}, {error}") from None

    def _convert_detections(self, result: Any) -> Detections:
        settings = self.resolved_settings
        boxes = self._converter.convert_detections(result)
        # The threshold of `ModelOutputs.apply_min_score`, so that cached results equal computed ones.
        boxes = boxes[
            (boxes.score >= min(settings.min_score, float(np.float32(settings.min_score)))) & boxes.get_valid_mask()
        ]
        if (boxes.label < 0).any():
            raise InputError("a box has no class: give each a name or an index")
        boxes = boxes[np.argsort(-boxes.score, kind="stable")[: settings.max_detections]]
        return Detections(
            boxes.corners,
            boxes.score,
            boxes.label,
            boxes.class_scores,
            boxes.classes,
            self.sha256,
            vertex_offsets=boxes.vertex_offsets,
        )

    def _convert_probabilities(self, result: Any) -> FloatArray:
        result = unwrap_batch(result)
        values = to_array(result.probs.data if is_ultralytics_result(result) and result.probs else result).squeeze()
        if values.dtype.kind != "f" or values.ndim != 1 or len(values) != len(self.classes or values):
            raise InputError(f"the shape is {values.shape}: return one probability for each class")
        return np.asarray(validate_probabilities(values[None].astype(np.float64))[0])


def _compute_identity(instance: Any, adapter: ModelAdapter) -> str | None:
    """Return a digest that changes with the weights, or None. A function's weights cannot be found by inspection."""
    version = getattr(instance, "model_version", None)
    if version is None:
        return adapter.sha256
    owner = instance if hasattr(instance, "__qualname__") else type(instance)
    identity = (owner.__module__, owner.__qualname__, str(version), adapter.sha256)
    return hashlib.sha256(repr(identity).encode()).hexdigest()


def _check_ultralytics_channel_order(result: Any, image: RgbImage) -> None:
    """Raise InputError if Ultralytics' predictor got the RGB `image` as it is."""
    if (
        is_ultralytics_result(result)
        and result.speed.get("inference") is not None  # only the predictor sets it
        and np.array_equal(result.orig_img, image)
        and not np.array_equal(image[..., 0], image[..., 2])
    ):
        raise InputError("Ultralytics took the RGB image for BGR: pass it image[..., ::-1], or give its model itself")
