"""An ONNX image classifier, which maps an RGB image to class probabilities."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.errors import InputError, suggest_choice
from sysuq_ros.core.numerics import softmax
from sysuq_ros.inference.layouts import CLASSIFIER_LAYOUTS, ULTRALYTICS_CLASSIFIER_LAYOUT
from sysuq_ros.inference.model import Task
from sysuq_ros.inference.onnx_image_model import OnnxImageModel
from sysuq_ros.inference.onnx_model import OnnxModel
from sysuq_ros.inference.origins import adopt_preprocessing, check_origins, read_origins
from sysuq_ros.inference.preprocessing import ImageGeometry
from sysuq_ros.inference.settings import ModelArgument, merge_settings

PROBE_SHAPE = (224, 224, 3)
PROBE_GREY_LEVELS = (40, 200)  # logits do not sum to 1 on both of two such different images
PROBABILITY_SUM_TOLERANCE = 5e-3  # the rounding error in half precision


def find_classifier_layout(metadata: Mapping[str, str], requested_layout: str | None) -> str | None:
    """Return the layout name from `requested_layout` or `metadata` if it is a classifier's, and otherwise None."""
    default_layout = ULTRALYTICS_CLASSIFIER_LAYOUT if metadata.get("task") == "classify" else ""
    name = (requested_layout or metadata.get("layout") or default_layout).lower()
    return name if name.startswith("class") else None


class Classifier(OnnxImageModel[FloatArray]):
    """An ONNX classifier. Call it with an 8-bit RGB image to get the probability of each class.

    Args:
        settings: The path of the ONNX file, or `DetectorSettings`.
        threads: ONNX Runtime's thread count on the CPU; 0 uses every core.
        session: The `session` of another `Classifier` of the same file, to avoid loading it again.
        calibration: A file from `sysuq calibrate` for the monitor of these probabilities. The classifier takes the
            preprocessing that this file was made with.
        **options: Any field of `DetectorSettings`, such as `layout` or `classes`.

    Example:
        >>> classifier = Classifier("classifier.onnx")
        >>> probabilities = classifier(np.zeros((64, 64, 3), np.uint8))
        >>> float(probabilities.sum().round(6))
        1.0
    """

    task: Task = "classifier"

    def __init__(
        self,
        settings: ModelArgument,
        threads: int = 0,
        session: OnnxModel | None = None,
        *,
        calibration: str | PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        origins = read_origins((calibration,))
        settings = adopt_preprocessing(merge_settings(settings, options), origins)
        super().__init__(settings, threads, session)
        self.layout_name = find_classifier_layout(self.session.metadata, settings.layout) or settings.layout or ""
        if self.layout_name not in CLASSIFIER_LAYOUTS:
            hint = suggest_choice(self.layout_name, CLASSIFIER_LAYOUTS)
            raise InputError(f"{settings.model} needs a classifier's `layout=`: {hint}")
        self._create_runner(CLASSIFIER_LAYOUTS[self.layout_name], {"decoder": "class_scores"}, PROBE_SHAPE[1::-1])
        check_origins(self.provenance, origins)
        # A second softmax would flatten the probabilities of a model that already applies one.
        probe_images = (np.full(PROBE_SHAPE, level, np.uint8) for level in PROBE_GREY_LEVELS)
        probe_scores = (self._get_scores(self.runner.run(image)[0]) for image in probe_images)
        self._has_softmax = all(
            scores.min() >= 0 and abs(scores.sum() - 1) < PROBABILITY_SUM_TOLERANCE for scores in probe_scores
        )

    def _decode_outputs(self, outputs: list[NDArray[Any]], geometry: ImageGeometry) -> FloatArray:
        scores = self._get_scores(outputs)
        return scores if self._has_softmax else softmax(scores)

    def _get_scores(self, outputs: list[NDArray[Any]]) -> FloatArray:
        """Return the model's raw output: one logit or probability per class."""
        scores = np.asarray(outputs[0], np.float64)
        if scores.size != scores.shape[-1] or (self.classes and len(self.classes) != scores.size):
            raise InputError(
                f"{self.session.path} has the output shape {scores.shape}, not one score per class: "
                "check `layout=` and `classes=`"
            )
        return scores.ravel()
