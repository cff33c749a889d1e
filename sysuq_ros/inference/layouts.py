"""The preprocessing and decoding of each model family, as the family's own code does them.

A new detector layout is one entry in LAYOUTS, with a decoder from postprocessing.py.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sysuq_ros.core.arrays import IntArray
from sysuq_ros.core.model_pipeline import InputResizeMode, Preprocessing
from sysuq_ros.core.nms import suppress_non_maxima
from sysuq_ros.inference import postprocessing
from sysuq_ros.inference.preprocessing import NORMALIZATIONS

DEFAULT_DETECTOR_SIZE = (640, 640)
DEFAULT_CLASSIFIER_SIZE = (224, 224)
ULTRALYTICS_CLASSIFIER_LAYOUT = "classifier_ultralytics"


@dataclass(frozen=True)
class InputConvention:
    """The input of a model family."""

    preprocessing: Preprocessing  # its `input_size` applies if neither the graph, its metadata nor a setting has one
    dynamic_resize_mode: InputResizeMode | None = None  # replaces `resize_mode` if the graph takes any size
    legacy_resize_mode: InputResizeMode | None = None  # replaces it in legacy mode
    describes_graph: bool = False  # and not the network: the graph normalizes its input as part of the convention
    allows_size_input: bool = False  # the model may take the size to which it scales its boxes

    def get_legacy_preprocessing(self) -> Preprocessing:
        """Return the preprocessing of release 0.2.0, which had no default size and resized all images with OpenCV."""
        values = self.preprocessing.model_dump(include={"size_multiple", "bgr", "full_scale", "mean", "std"})
        return Preprocessing(resize_mode=self.legacy_resize_mode or self.preprocessing.resize_mode, **values)


@dataclass(frozen=True)
class Layout:
    """The input and output convention of a detector family."""

    input: InputConvention
    decoder: str  # a key of DECODERS. Stored files record it
    needs_nms: bool = False
    nms_margin_px: float = 0.0  # NMS grows boxes by this, because two tiny boxes on one object barely overlap
    multi_label: bool = False
    top_k: int | None = None  # see DecoderContext
    output_keywords: tuple[str, ...] = ()  # substrings of the output names, in the order that the decoder expects
    default_output_order: tuple[int, ...] = (0, 1, 2)  # used if the output names lack those substrings
    has_batch_axis: bool = True  # in its outputs

    def find_output_order(self, output_names: Sequence[str]) -> Sequence[int]:
        """Return the indices of the model's outputs, in the order that the decoder expects."""
        order = [
            next((index for index, name in enumerate(output_names) if keyword in name.lower()), -1)
            for keyword in self.output_keywords
        ]
        return order if order and -1 not in order else self.default_output_order[: len(order) or 1]

    def select_candidates(self, candidates: postprocessing.Candidates, nms_iou: float, max_count: int) -> IntArray:
        """Return the indices of up to `max_count` candidates by descending score, after NMS if the layout needs it."""
        order = np.argsort(-candidates.scores, kind="stable")
        if not self.needs_nms:
            return order[:max_count]
        corners = np.ascontiguousarray(candidates.corners)
        labels = candidates.labels.astype(np.int64)
        groups = order  # distinct values, so any box can suppress any other
        return suppress_non_maxima(corners, labels, groups, order, nms_iou, self.nms_margin_px, max_count)


DECODERS: dict[str, postprocessing.Decoder] = {
    "yolov5": postprocessing.decode_yolov5,
    "yolov8": postprocessing.decode_yolov8,
    "yolo_end2end": postprocessing.decode_yolo_end_to_end,
    "labelled_rows": postprocessing.decode_labelled_rows,
    "yolox": postprocessing.decode_yolox,
    "detr": postprocessing.decode_detr,
    "detr_sigmoid": postprocessing.decode_detr_sigmoid,
    "rfdetr": postprocessing.decode_rfdetr,
    "labelled_boxes": postprocessing.decode_labelled_boxes,
    "rtdetr_ultralytics": postprocessing.decode_rtdetr_ultralytics,
    "rtdetr_end2end": postprocessing.decode_rtdetr_end_to_end,
}

_IMAGENET = NORMALIZATIONS["imagenet"]
# ultralytics/yolov5: `letterbox` in utils/augmentations.py, which pads an ONNX model's input to its full size.
_LETTERBOX = Preprocessing(input_size=DEFAULT_DETECTOR_SIZE, resize_mode="letterbox", size_multiple=32)
# ultralytics: `BasePredictor.pre_transform` and `scale_boxes`.
_ULTRALYTICS = InputConvention(_LETTERBOX, dynamic_resize_mode="minimal_letterbox")
# Megvii-BaseDetection/YOLOX: `preproc` in yolox/data/data_augment.py.
_YOLOX = InputConvention(
    Preprocessing(
        input_size=DEFAULT_DETECTOR_SIZE,
        resize_mode="pad_bottom_right",
        size_multiple=32,
        truncates_size=True,
        uniform_box_scale=True,
        bgr=True,
        full_scale=255,
    )
)
# transformers: `DetrImageProcessor`, whose defaults Deformable and Conditional DETR share.
_DETR = InputConvention(
    Preprocessing(input_size=(1333, 800), antialias=True, **_IMAGENET), dynamic_resize_mode="shortest_side"
)
# roboflow/rf-detr: `preprocess_to_nchw` in rfdetr/export/_runtime/preprocess.py.
_RFDETR = InputConvention(Preprocessing(float_resize=True, **_IMAGENET))
# lyuwenyu/RT-DETR and Peterande/D-FINE: the validation transforms. transformers: `RTDetrImageProcessor`.
_RTDETR_STRETCH = Preprocessing(input_size=DEFAULT_DETECTOR_SIZE, antialias=True)
# ultralytics: `RTDETRPredictor.pre_transform`.
_ULTRALYTICS_RTDETR = InputConvention(Preprocessing(input_size=DEFAULT_DETECTOR_SIZE))
# torchvision's detectors resize and normalize in their graphs, and `sysuq train classifier` normalizes there.
_UNIT_RANGE = InputConvention(Preprocessing(), describes_graph=True)
_FCOS_DENSE = InputConvention(Preprocessing(resize_mode="pad_bottom_right", size_multiple=32), describes_graph=True)

_DETR_OUTPUTS = ("logit", "box")
_LABELLED_OUTPUTS = ("box", "score", "label")
_YOLOV8 = Layout(_ULTRALYTICS, "yolov8", needs_nms=True)
_RTDETR = Layout(
    InputConvention(_RTDETR_STRETCH, allows_size_input=True),
    "labelled_boxes",
    output_keywords=_LABELLED_OUTPUTS,
    default_output_order=(1, 2, 0),
)

LAYOUTS = {
    "yolov5": Layout(InputConvention(_LETTERBOX), "yolov5", needs_nms=True),
    "yolov8": _YOLOV8,
    "yolo11": _YOLOV8,
    "yolo_end2end": Layout(_ULTRALYTICS, "yolo_end2end"),
    "yolo_deepstream": Layout(InputConvention(_LETTERBOX), "labelled_rows", needs_nms=True),
    "yolox": Layout(_YOLOX, "yolox", needs_nms=True),
    "detr": Layout(_DETR, "detr", output_keywords=_DETR_OUTPUTS),
    "detr_sigmoid": Layout(_DETR, "detr_sigmoid", multi_label=True, top_k=100, output_keywords=_DETR_OUTPUTS),
    "rfdetr": Layout(_RFDETR, "rfdetr", multi_label=True, output_keywords=_DETR_OUTPUTS, default_output_order=(1, 0)),
    "rtdetr": _RTDETR,
    "dfine": _RTDETR,
    "rtdetr_hf": Layout(
        InputConvention(_RTDETR_STRETCH), "detr_sigmoid", multi_label=True, output_keywords=_DETR_OUTPUTS
    ),
    "rtdetr_ultralytics": Layout(_ULTRALYTICS_RTDETR, "rtdetr_ultralytics"),
    "rtdetr_end2end": Layout(_ULTRALYTICS_RTDETR, "rtdetr_end2end"),
    "fcos_dense": Layout(_FCOS_DENSE, "yolov8", needs_nms=True, nms_margin_px=4.0),
    "fcos": Layout(_UNIT_RANGE, "labelled_boxes", output_keywords=_LABELLED_OUTPUTS, has_batch_axis=False),
}

_CENTER_CROP = Preprocessing(input_size=DEFAULT_CLASSIFIER_SIZE, resize_mode="center_crop", antialias=True)
CLASSIFIER_LAYOUTS = {
    "classifier": _UNIT_RANGE,
    "classifier_imagenet": InputConvention(
        Preprocessing(input_size=DEFAULT_CLASSIFIER_SIZE, antialias=True, **_IMAGENET)
    ),
    # torchvision: the defaults of the preset `ImageClassification`, which crops 224 of 256 pixels.
    "classifier_torchvision": InputConvention(
        _CENTER_CROP.model_copy(update={"crop_fraction": 0.875, **_IMAGENET}), legacy_resize_mode="stretch"
    ),
    # ultralytics: `classify_transforms` in ultralytics/data/augment.py.
    ULTRALYTICS_CLASSIFIER_LAYOUT: InputConvention(_CENTER_CROP, legacy_resize_mode="center_square"),
}
