"""Run ONNX models. This is the only module that imports ONNX Runtime."""

import ctypes
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.core.box_scaling import ImageSize
from sysuq_ros.core.errors import InputError, summarize_error
from sysuq_ros.core.files import get_cache_directory
from sysuq_ros.core.model_pipeline import Preprocessing
from sysuq_ros.inference.onnx_file import hash_model, make_load_error
from sysuq_ros.inference.preprocessing import ImageGeometry, compute_geometry, make_tensor
from sysuq_ros.inference.settings import GPU_HINT, TENSORRT_HINT, DetectorSettings

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider", "tensorrt": "TensorrtExecutionProvider"}
# By default CUDA multiplies in TF32, which keeps 10 of 23 mantissa bits. Fitted files rely on the CPU's scores.
CUDA_OPTIONS = {"use_tf32": "0"}
LOG_SEVERITY_FATAL = 4

DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}
DTYPES |= {f"tensor({name})": name for name in ("float16", "int64", "int32", "uint8", "bool")}
IMAGE_DTYPES = ("float16", "float32", "float64", "uint8")
CHANNEL_COUNTS = (1, 3)
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)

Shape = list[int | str | None]  # a dynamic dimension is a name or None
ImageOutputs = tuple[list[NDArray[Any]], ImageGeometry]  # the outputs are a batch of one


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


class OnnxModel:
    """An ONNX file that is loaded on one device, and that maps named input tensors to output tensors.

    Args:
        path: The ONNX file.
        device: A key of PROVIDERS, or `auto` for CUDA if it works and otherwise the CPU. Only `auto` falls back.
        threads: ONNX Runtime's thread count on the CPU; 0 uses every core.
    """

    runtime_version: str = onnxruntime.__version__

    def __init__(self, path: Path, device: str = "auto", threads: int = 0) -> None:
        if not path.is_file():
            raise InputError(f"the model {path} does not exist: check the path")
        self.path = path
        self.sha256 = hash_model(path)
        self.device = device if device != "auto" else "cuda" if has_nvidia_driver() else "cpu"
        self.gpu_failure = ""  # the reason for a fallback to the CPU
        self._requested_device = device
        self._threads = threads
        onnxruntime.set_default_logger_severity(LOG_SEVERITY_FATAL)
        try:
            self._session = self._create_cpu_session() if self.device == "cpu" else self._create_gpu_session()
        except InputError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            self._fall_back_to_cpu(error)

        self.inputs = self._session.get_inputs()
        self.input_names: list[str] = [spec.name for spec in self.inputs]
        self.output_names: list[str] = [spec.name for spec in self._session.get_outputs()]
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    @classmethod
    def from_settings(cls, settings: DetectorSettings, threads: int) -> "OnnxModel":
        if settings.model is None:
            raise InputError("no model was given: name an ONNX file with `model=`")
        if not isinstance(settings.model, Path):
            raise InputError(f"{settings.model} is a Python model, and not an ONNX file: call it directly")
        return cls(settings.model, settings.device, threads)

    @property
    def precision(self) -> str | None:
        """The dtype of the main input. TensorRT may compute float32 in TF32, which ONNX Runtime cannot disable."""
        dtype = DTYPES.get(max(self.inputs, key=lambda spec: len(spec.shape)).type)
        return "tf32" if (self.device, dtype) == ("tensorrt", "float32") else dtype

    def warm_up(self, inputs: Mapping[str, NDArray[Any]]) -> None:
        """Run a GPU session once: cuDNN loads on the first run, and TensorRT builds its engine for these shapes."""
        if self.device != "cpu":
            try:
                self._run_session(inputs)
            except Exception as error:
                self._fall_back_to_cpu(error)

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """Cast each of `inputs` to the dtype that the model declares, and return the model's outputs."""
        try:
            return self._run_session(inputs)
        except Exception as error:
            hint = "check `layout=` and `input_size=`" + ("" if self.device == "cpu" else ", or try the device cpu")
            raise InputError(f"{self.path} failed to run ({summarize_error(error)}): {hint}") from None

    def _run_session(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        tensors = {spec.name: inputs[spec.name].astype(DTYPES[spec.type], copy=False) for spec in self.inputs}
        return list(self._session.run(None, tensors))

    def _fall_back_to_cpu(self, error: Exception) -> None:
        """Continue on the CPU if the device was `auto`, and otherwise raise InputError."""
        session = self._create_cpu_session()  # first, so that a corrupt file is not reported as a GPU failure
        reason = summarize_error(error)
        if self._requested_device != "auto":
            hint = TENSORRT_HINT if self.device == "tensorrt" else GPU_HINT
            raise InputError(f"device {self.device} did not load ({reason}): {hint}") from None
        self._session = session
        self.device = "cpu"
        self.gpu_failure = reason

    def _create_session(self, providers: list[Any]) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.log_severity_level = LOG_SEVERITY_FATAL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = onnxruntime.InferenceSession(str(self.path), options, providers, enable_fallback=False)
        session.disable_fallback()  # before 1.23, the argument is ignored
        return session

    def _create_cpu_session(self) -> onnxruntime.InferenceSession:
        try:
            return self._create_session([PROVIDERS["cpu"]])
        except Exception as error:
            raise make_load_error(self.path, error) from None

    def _create_gpu_session(self) -> onnxruntime.InferenceSession:
        """Create a session on `self.device`. Raise the cause if its provider does not load."""
        provider = PROVIDERS[self.device]
        providers: list[Any] = [(PROVIDERS["cuda"], CUDA_OPTIONS)]
        if self.device == "tensorrt":
            engine_directory = get_cache_directory() / "tensorrt" / self.sha256
            engine_directory.mkdir(parents=True, exist_ok=True)
            options = {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(engine_directory)}
            providers.insert(0, (provider, options))

        # ONNX Runtime prints each library that fails to load, and warns of a provider that its build lacks.
        with redirect_stdout(io.StringIO()) as load_log, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if hasattr(onnxruntime, "preload_dlls"):  # added in 1.21
                onnxruntime.preload_dlls()
            session = self._create_session(providers)
        if session.get_providers()[0] != provider:  # either case silently gives a CPU session
            raise RuntimeError(load_log.getvalue() or f"{provider} or one of its libraries is missing")
        return session


class ImageInput:
    """The image input of an `OnnxModel`, and the inputs that accompany it.

    The model may also take masks of the valid pixels and, if `allows_size_input`, the input size.
    """

    def __init__(self, model: OnnxModel, allows_size_input: bool = True) -> None:
        self._model = model
        self.spec, *other_inputs = sorted(
            model.inputs, key=lambda spec: ("mask" in spec.name.lower(), -len(spec.shape))
        )
        self._mask_inputs = [spec for spec in other_inputs if "mask" in spec.name.lower()]
        self._size_inputs = [spec for spec in other_inputs if spec not in self._mask_inputs]
        shape = self.spec.shape
        self._channels_last = len(shape) in (3, 4) and shape[-1] in CHANNEL_COUNTS and shape[-3] not in CHANNEL_COUNTS
        self._validate_inputs(allows_size_input)

        self._is_greyscale = shape[-1 if self._channels_last else -3] == 1
        self._has_batch_axis = len(shape) == 4
        self.is_uint8 = DTYPES[self.spec.type] == "uint8"
        batch_size = shape[0] if self._has_batch_axis else 1
        self._fixed_batch_size = batch_size if isinstance(batch_size, int) else None
        height, width = shape[-3:-1] if self._channels_last else shape[-2:]
        self.fixed_size = (width, height) if isinstance(width, int) and isinstance(height, int) else None

    def get_batch_size(self, requested_size: int | None) -> int:
        """Return the graph's fixed batch size, or else `requested_size`, or else 1."""
        if self._fixed_batch_size and requested_size not in (None, self._fixed_batch_size):
            raise InputError(f"{self._model.path} takes only batches of {self._fixed_batch_size}: remove `batch_size=`")
        return self._fixed_batch_size or requested_size or 1

    def make_inputs(self, tensors: list[NDArray[np.float32]], bgr: bool) -> tuple[dict[str, NDArray[Any]], int]:
        """Return all inputs for `tensors`, which have one shape, and the batch size. Copies fill a fixed batch."""
        batch_size = self._fixed_batch_size or len(tensors)
        tensors = tensors + tensors[-1:] * (batch_size - len(tensors))
        batch: NDArray[Any] = tensors[0] if batch_size == 1 else np.concatenate(tensors)
        height, width = batch.shape[2:]
        if self._is_greyscale:
            batch = np.tensordot(LUMA_WEIGHTS[::-1] if bgr else LUMA_WEIGHTS, batch, (0, 1))[:, None]
            batch = batch.round() if self.is_uint8 else batch
        if self._channels_last:
            batch = np.ascontiguousarray(batch.transpose(0, 2, 3, 1))
        inputs = {self.spec.name: batch if self._has_batch_axis else batch[0]}
        for spec in self._size_inputs:
            inputs[spec.name] = np.array([(width, height)] * batch_size)
        for spec in self._mask_inputs:
            inputs[spec.name] = np.ones(_get_mask_shape(spec.shape, batch_size, (width, height)), np.int64)
        return inputs, batch_size

    def _validate_inputs(self, allows_size_input: bool) -> None:
        path = self._model.path
        shape = self.spec.shape
        if len(shape) not in (3, 4) or not (
            self._channels_last or shape[-3] in CHANNEL_COUNTS or not isinstance(shape[-3], int)
        ):
            raise InputError(f"{path} has the input shape {shape}: export it for one image with 1 or 3 channels")
        if DTYPES.get(self.spec.type) not in IMAGE_DTYPES:
            raise InputError(f"{path} has the input type {self.spec.type}: export it with a float or uint8 input")
        if len(self._size_inputs) > allows_size_input or any(spec.type not in DTYPES for spec in self._model.inputs):
            names = ", ".join(self._model.input_names)
            raise InputError(f"{path} has the inputs {names}, and its layout cannot fill them all: check `layout=`")


def _get_mask_shape(declared_shape: Shape, batch_size: int, input_size: ImageSize) -> list[int]:
    """Return `declared_shape` with its dynamic dimensions taken from the image tensor."""
    width, height = input_size
    defaults = (batch_size, *([1] if len(declared_shape) == 4 else []), height, width)
    reversed_pairs = zip(declared_shape[::-1], defaults[::-1], strict=False)
    return [size if isinstance(size, int) else default for size, default in reversed_pairs][::-1]


class ImageRunner:
    """Runs an `OnnxModel` on images, whatever the shapes and dtypes of its inputs."""

    def __init__(self, model: OnnxModel, preprocessing: Preprocessing) -> None:
        self._model = model
        self._input = ImageInput(model)
        self._preprocessing = preprocessing
        self.image_input_name: str = self._input.spec.name

    def run(self, image: RgbImage) -> ImageOutputs:
        """Return the model's outputs as a batch of one, and the position of `image` in the model's input."""
        geometry = compute_geometry(self._preprocessing, image)
        return self._run_batch([(image, geometry)])[0]

    def run_batches(self, images: Sequence[RgbImage], batch_size: int) -> Iterator[ImageOutputs]:
        """Yield the result of `run` for each of `images`. Consecutive images of one input size share a batch."""
        items = [(image, compute_geometry(self._preprocessing, image)) for image in images]
        for _, group in groupby(items, key=lambda item: item[1].input_size):
            group_items = list(group)
            for start in range(0, len(group_items), batch_size):
                yield from self._run_batch(group_items[start : start + batch_size])

    def make_inputs(self, image: RgbImage) -> tuple[dict[str, NDArray[Any]], ImageGeometry]:
        """Return the tensors that `run` passes to the model, by input name, and the position of `image` in them."""
        geometry = compute_geometry(self._preprocessing, image)
        return self._make_batch_inputs([(image, geometry)])[0], geometry

    def warm_up(self, image: RgbImage, batch_size: int = 1) -> None:
        """Warm a GPU up with the inputs of `batch_size` copies of `image`."""
        if self._model.device != "cpu":
            inputs, _ = self._make_batch_inputs([(image, compute_geometry(self._preprocessing, image))] * batch_size)
            self._model.warm_up(inputs)

    def _make_batch_inputs(
        self, items: Sequence[tuple[RgbImage, ImageGeometry]]
    ) -> tuple[dict[str, NDArray[Any]], int]:
        tensors = [make_tensor(self._preprocessing, *item) for item in items]
        return self._input.make_inputs(tensors, self._preprocessing.bgr)

    def _run_batch(self, items: Sequence[tuple[RgbImage, ImageGeometry]]) -> list[ImageOutputs]:
        inputs, batch_size = self._make_batch_inputs(items)
        outputs = self._model.run(inputs)
        if batch_size == 1:
            return [(outputs, items[0][1])]
        if len(items) == 1:  # the batch has copies of the image, so outputs without a batch axis also divide evenly
            return [([output[: len(output) // batch_size] for output in outputs], items[0][1])]
        if any(output.shape[:1] != (batch_size,) for output in outputs):
            raise InputError(
                f"the outputs of {self._model.path}, {[list(output.shape) for output in outputs]}, have no axis for "
                f"the batch of {batch_size}: export it for one image"
            )
        return [([output[[index]] for output in outputs], geometry) for index, (_, geometry) in enumerate(items)]
