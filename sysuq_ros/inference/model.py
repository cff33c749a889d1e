"""The interface between a model and the rest of the package, and the functions that load one.

Importing this module does not load ONNX Runtime, which is slow to import and not needed for recorded detections.
"""

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeVar, cast

from sysuq_ros.core.arrays import FloatArray, RgbImage
from sysuq_ros.core.box_scaling import ImageSize
from sysuq_ros.core.detections import Detections
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.provenance import Provenance
from sysuq_ros.core.stored_signature import StoredSignature
from sysuq_ros.inference.model_source import PythonModelSource
from sysuq_ros.inference.origins import NO_ORIGINS, Origins, adopt_preprocessing, check_origins, find_image_size
from sysuq_ros.inference.parallel import THREADS_PER_WORKER
from sysuq_ros.inference.settings import DetectorSettings, merge_settings

Task = Literal["detector", "classifier"]
Output_co = TypeVar("Output_co", covariant=True)


class Model(Protocol[Output_co]):
    """A detector or classifier. No member is specific to ONNX."""

    def __call__(self, image: RgbImage) -> Output_co:
        """Return the detections or class probabilities for an 8-bit RGB image. It must be thread-safe."""

    def predict_batch(self, images: Sequence[RgbImage]) -> Sequence[Output_co]:
        """Return the result of a call for each of `images`, which may have any number and sizes. It is thread-safe."""

    @property
    def batch_size(self) -> int:
        """The number of images that `predict_batch` processes at once. It is 1 if batches gain nothing."""

    @property
    def task(self) -> Task: ...

    @property
    def name(self) -> str:
        """The name that reports show, such as the file name."""

    @property
    def sha256(self) -> str | None:
        """A digest that changes with the weights. It keys the cache and ties fitted files to the model.

        It is None for a Python model of unknown identity, whose outputs are then not cached.
        """

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The class names, or None if classes are identified by index."""

    @property
    def layout_name(self) -> str:
        """The name of the input and output convention."""

    @property
    def device(self) -> str:
        """The device that runs the model. It is never `auto`."""

    @property
    def gpu_failure(self) -> str:
        """The reason why `auto` fell back to the CPU, or an empty string."""

    @property
    def provenance(self) -> Provenance:
        """The model's part of the provenance of a calibration or fit."""

    @property
    def training_extents(self) -> Sequence[Any]:
        """The fingerprint, start time and end time of each recording that the model is known to be trained on."""

    @property
    def training_signatures(self) -> Sequence[StoredSignature]:
        """What recognises those recordings by their images, boxes and stamps."""

    @property
    def runtime_version(self) -> str:
        """The version of the library that runs the model, for the cache key."""

    @property
    def resolved_settings(self) -> DetectorSettings:
        """Settings from which `load_model` loads the same model, on the same device, in another process."""


DetectionModel = Model[Detections]
ClassificationModel = Model[FloatArray]
AnyModel = Model[Detections | FloatArray]


def load_model(
    settings: DetectorSettings,
    origins: Origins = NO_ORIGINS,
    threads: int = THREADS_PER_WORKER,
    task: Task | None = None,
    image_size: ImageSize | None = None,
) -> AnyModel:
    """Load a classifier or a detector, from an ONNX file or from Python.

    Args:
        settings: The model and its settings.
        origins: Of the stored files that will be applied to its outputs. The model takes their preprocessing, and
            InputError is raised if one was made with other weights, preprocessing or decoding.
        threads: ONNX Runtime's thread count on the CPU. The default suits `map_in_parallel`.
        task: The required task. By default, the layout selects it.
        image_size: The size at which a GPU warms up. By default, that of `origins`.
    """
    from sysuq_ros.inference.classifier import Classifier, find_classifier_layout
    from sysuq_ros.inference.detector import Detector
    from sysuq_ros.inference.onnx_model import OnnxModel

    model: AnyModel
    instance = settings.model.load() if isinstance(settings.model, PythonModelSource) else None
    if type(instance) in (Detector, Classifier):  # its file identifies it. A subclass may change its outputs
        session = cast(Detector, instance).session
        overrides = settings.get_given_values() | {"model": session.path}
        settings = merge_settings(cast(Detector, instance).settings, overrides)
        if settings.device not in ("auto", session.device):
            raise InputError(f"the model {session.path} is already loaded on {session.device}: remove `device=`")
    elif isinstance(settings.model, PythonModelSource):
        from sysuq_ros.inference.python_model import PythonModel

        model = PythonModel(instance, settings, task)
        check_origins(model.provenance, origins)
        return model
    else:
        session = OnnxModel.from_settings(settings, threads)

    settings = adopt_preprocessing(settings, origins)
    if task == "classifier" or (task is None and find_classifier_layout(session.metadata, settings.layout)):
        model = Classifier(settings, session=session)
    else:
        model = Detector(settings, session=session, image_size=image_size or find_image_size(origins))
    check_origins(model.provenance, origins)
    return model


def load_detector(settings: DetectorSettings, origins: Origins = NO_ORIGINS) -> DetectionModel:
    """Load a model as `load_model` does, and raise InputError unless it is a detector."""
    return cast(DetectionModel, load_model(settings, origins, task="detector"))


def load_classifier(settings: DetectorSettings, origins: Origins = NO_ORIGINS) -> ClassificationModel:
    """Load a model as `load_model` does, and raise InputError unless it is a classifier."""
    return cast(ClassificationModel, load_model(settings, origins, task="classifier"))
