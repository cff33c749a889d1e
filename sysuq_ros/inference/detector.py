"""An ONNX detector in any known layout, which maps an RGB image to boxes in image pixels."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.box_scaling import ImageSize
from sysuq_ros.core.detections import Detections
from sysuq_ros.core.errors import InputError, suggest_choice
from sysuq_ros.core.provenance import Provenance
from sysuq_ros.inference.layouts import DECODERS, LAYOUTS, Layout
from sysuq_ros.inference.model import Task
from sysuq_ros.inference.onnx_file import RfdetrMetadata, get_detector_layout, read_rfdetr_metadata
from sysuq_ros.inference.onnx_image_model import OnnxImageModel
from sysuq_ros.inference.onnx_model import OnnxModel
from sysuq_ros.inference.origins import adopt_preprocessing, check_origins, read_origins
from sysuq_ros.inference.postprocessing import Candidates, DecoderContext, LayoutMismatchError
from sysuq_ros.inference.preprocessing import ImageGeometry
from sysuq_ros.inference.settings import ModelArgument, merge_settings
from sysuq_ros.tracking.fitted_file import read_score_map
from sysuq_ros.tracking.score_calibration import MappedScores, map_scores


class Detector(OnnxImageModel[Detections]):
    """An ONNX detector. Call it with an 8-bit RGB image; calls are thread-safe.

    Args:
        settings: The path of the ONNX file, or `DetectorSettings`.
        threads: ONNX Runtime's thread count on the CPU; 0 uses every core.
        session: The `session` of another `Detector` of the same file, to avoid loading it again.
        fitted: A file from `sysuq tune`. `scores` are then probabilities, and `raw_scores` are the model's.
        calibration: A file from `sysuq calibrate` for the monitor of these detections. The detector takes the
            preprocessing that this file and `fitted` were made with.
        image_size: The width and height of the images, if known. A GPU warms up at that size.
        **options: Any field of `DetectorSettings`, such as `layout` or `classes`.

    Example:
        >>> detector = Detector("detector.onnx", min_score=0.5)
        >>> detections = detector(next(read("bags/noon_truck_crossing")).image)
        >>> detections.boxes.shape == (len(detections.scores), 4)
        True
        >>> detections.classes
        ('aircraft', 'vehicle')
    """

    task: Task = "detector"

    def __init__(
        self,
        settings: ModelArgument,
        threads: int = 0,
        session: OnnxModel | None = None,
        fitted: str | PathLike[str] | None = None,
        *,
        calibration: str | PathLike[str] | None = None,
        image_size: ImageSize | None = None,
        **options: Any,
    ) -> None:
        origins = read_origins((fitted, calibration))
        settings = adopt_preprocessing(merge_settings(settings, options), origins)
        super().__init__(settings, threads, session)
        self.layout_name = (settings.layout or get_detector_layout(self.session.metadata) or "").lower()
        if not self.layout_name:
            raise InputError(
                f"the metadata of {settings.model} names no layout: set `layout=` to one of {', '.join(LAYOUTS)}"
            )
        if self.layout_name not in LAYOUTS:
            raise InputError(f"unknown layout '{self.layout_name}': {suggest_choice(self.layout_name, LAYOUTS)}")
        layout = LAYOUTS[self.layout_name]
        is_native = settings.preprocessing != "legacy"
        if is_native and self.layout_name == "rfdetr" and (rfdetr := read_rfdetr_metadata(self.session.metadata)):
            layout = _apply_rfdetr_metadata(layout, rfdetr)
            self.classes = self.classes or rfdetr.get_class_names()
        self._layout = layout
        self._output_order = layout.find_output_order(self.session.output_names)
        decoding = {
            "decoder": layout.decoder,
            "nms_iou": settings.nms_iou if layout.needs_nms else None,
            "multi_label": layout.multi_label and is_native if settings.multi_label is None else settings.multi_label,
        }
        self._create_runner(layout.input, decoding, image_size, layout.has_batch_axis)
        check_origins(self.provenance, origins)

        self.score_map = None
        if fitted:
            self.score_map, fit_provenance = read_score_map(Path(fitted))
            self._score_curves = self.score_map.to_table(self.classes or fit_provenance.classes)

    @property
    def provenance(self) -> Provenance:
        return super().provenance.model_copy(update={"min_score": self.settings.min_score})

    def _decode_outputs(self, outputs: list[NDArray[Any]], geometry: ImageGeometry) -> Detections:
        candidates = self._decode_candidates(outputs, geometry.input_size)
        indices = self._layout.select_candidates(candidates, self.settings.nms_iou, self.settings.max_detections)
        boxes = geometry.to_image_pixels(candidates.corners[indices])
        visible_mask = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        indices = indices[visible_mask]
        detections = Detections(
            boxes[visible_mask],
            candidates.scores[indices].astype(np.float64).clip(0, 1),
            candidates.labels[indices].astype(np.int64),
            None if candidates.class_scores is None else candidates.class_scores[indices],
            self.classes,
            self.sha256,
            pipeline=self.pipeline,
        )
        if self.score_map is None:
            return detections
        scores = map_scores(detections.scores, detections.boxes, detections.labels, self._score_curves)
        return replace(detections, scores=scores.view(MappedScores), unmapped_scores=detections.scores)

    def _decode_candidates(self, outputs: list[NDArray[Any]], input_size: ImageSize) -> Candidates:
        """Decode `outputs`, and raise InputError if they contradict the layout or the class names."""
        path = self.settings.model
        multi_label = self.pipeline.multi_label
        name_count = len(self.classes) if self.classes else None
        context = DecoderContext(input_size, self.settings.min_score, multi_label, self._layout.top_k, name_count)
        try:
            ordered_outputs = [outputs[index] for index in self._output_order]
            candidates = DECODERS[self._layout.decoder](ordered_outputs, context)
        except (ValueError, IndexError) as error:
            hint = error if isinstance(error, LayoutMismatchError) else "check `layout=`"
            raise InputError(
                f"the outputs of {path}, {[list(output.shape) for output in outputs]}, do not have the "
                f"shapes or values of the layout {self.layout_name}: {hint}"
            ) from None
        if not np.isfinite(candidates.corners).all():  # dropping such boxes would look like an empty scene
            raise InputError(f"{path} returned a box that is not finite: check its weights and precision")
        if multi_label and candidates.class_scores is None:
            raise InputError(f"with the layout {self.layout_name}, {path} selects its classes: remove `multi_label=`")

        if self.classes:
            if candidates.class_scores is None:  # labels give only a lower bound on the class count
                class_count = max(int(candidates.labels.max(initial=-1)) + 1, len(self.classes))
            else:
                class_count = candidates.class_scores.shape[1]
            if class_count != len(self.classes):
                raise InputError(
                    f"with the layout {self.layout_name}, {path} has {class_count} classes, but "
                    f"{len(self.classes)} names: check `layout=` and the class names"
                )
        return candidates


def _apply_rfdetr_metadata(layout: Layout, rfdetr: RfdetrMetadata) -> Layout:
    values: dict[str, Any] = {"antialias": rfdetr.resize_antialias}
    if len(rfdetr.means) == len(rfdetr.stds) in (1, 3):
        values |= {"mean": (rfdetr.means * 3)[:3], "std": (rfdetr.stds * 3)[:3]}
    convention = replace(layout.input, preprocessing=layout.input.preprocessing.model_copy(update=values))
    return replace(layout, input=convention, top_k=rfdetr.num_select)
