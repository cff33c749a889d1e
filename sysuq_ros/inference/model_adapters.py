"""Call each kind of Python model on RGB arrays: a user's own, a torchvision detector and an Ultralytics model."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.core.errors import InputError
from sysuq_ros.inference.model_source import is_model_object
from sysuq_ros.inference.settings import DetectorSettings

TORCH_PACKAGES = ("torch", "torchvision")
# Attributes of torchvision's modules that the first call sets, or that only training reads.
TRANSIENT_ATTRIBUTES = ("scales", "map_levels", "cell_anchors", "_has_warned")


@dataclass(frozen=True)
class ModelAdapter:
    predict: Callable[[RgbImage], Any]
    predict_batch: Callable[[list[RgbImage]], Sequence[Any]] | None = None  # if set, it replaces `predict`
    classes: tuple[str, ...] | None = None
    sha256: str | None = None  # of everything that determines the outputs, if that is known
    device: str = "its own device"
    runtime_version: str = ""


class _UnknownStateError(Exception):
    """A module holds code or data that cannot be hashed."""


def create_adapter(instance: Any, settings: DetectorSettings) -> ModelAdapter:
    if not is_model_object(instance):
        raise InputError(f"{settings.model} is {instance!r:.60}: name a function or an object that takes an image")
    if _is_defined_in(instance, "torchvision.models.detection."):
        return _adapt_torchvision_detector(instance, settings)
    if _is_defined_in(instance, "ultralytics.engine.model"):
        return _adapt_ultralytics_model(instance, settings)
    classes = getattr(instance, "classes", None)
    return ModelAdapter(
        instance if callable(instance) else getattr(instance, "predict", None),  # type: ignore[arg-type]
        getattr(instance, "predict_batch", None),
        tuple(map(str, classes)) if isinstance(classes, list | tuple) and classes else None,
    )


def _is_defined_in(instance: Any, module_prefix: str) -> bool:
    return any(base.__module__.startswith(module_prefix) for base in type(instance).__mro__)


def _adapt_ultralytics_model(model: Any, settings: DetectorSettings) -> ModelAdapter:
    options = {
        "conf": settings.min_score,
        "iou": settings.nms_iou,
        "max_det": settings.max_detections,
        "verbose": False,
    }
    return ModelAdapter(lambda image: model.predict(np.ascontiguousarray(image[..., ::-1]), **options))


def _adapt_torchvision_detector(network: Any, settings: DetectorSettings) -> ModelAdapter:
    """Batches are not used: torchvision pads a batch to one size, so an image's result would depend on the others."""
    torch = import_module("torch")
    if network.training:
        raise InputError(f"the model {settings.model} is in training mode: call its eval() first")
    parameter = next(network.parameters())

    def predict(image: RgbImage) -> Any:
        with torch.inference_mode():
            return network([(torch.from_numpy(image).to(parameter.device).permute(2, 0, 1) / 255).to(parameter.dtype)])

    digest = hashlib.sha256()
    try:
        for part in _iter_state(network):
            digest.update(part)
    except _UnknownStateError:
        return ModelAdapter(predict, device=parameter.device.type)
    runtime_version = " ".join((parameter.device.type, *(import_module(name).__version__ for name in TORCH_PACKAGES)))
    return ModelAdapter(predict, None, None, digest.hexdigest(), parameter.device.type, runtime_version)


def _iter_state(value: Any) -> Iterator[bytes]:
    """Yield the weights, the structure and the settings of a module that consists only of torch's own classes."""
    torch = import_module("torch")
    if value is None or isinstance(value, bool | int | float | str):
        yield f"{value!r},".encode()
    elif isinstance(value, torch.Tensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        yield value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if key not in TRANSIENT_ATTRIBUTES and not (isinstance(item, Mapping) and not item):
                yield f"{key}=".encode()
                yield from _iter_state(item)
    elif isinstance(value, list | tuple | set):
        yield f"[{len(value)}".encode()
        for item in sorted(value) if isinstance(value, set) else value:
            yield from _iter_state(item)
    elif isinstance(value, type) and value.__module__.split(".")[0] in TORCH_PACKAGES:
        yield value.__qualname__.encode()
    elif type(value).__module__.split(".")[0] in TORCH_PACKAGES and hasattr(value, "__dict__"):
        yield type(value).__qualname__.encode()
        yield from _iter_state(vars(value))
    else:  # a user's class, or a hook
        raise _UnknownStateError
