"""Run an ONNX file through the preprocessing and decoding of its model family's own package.

A prediction is a matrix with rows of left, top, right, bottom, score and label.
"""

import os
import tempfile
from types import SimpleNamespace

import numpy as np
import onnxruntime

ULTRALYTICS_METADATA = {
    "author": "Ultralytics",
    "end2end": "False",
    "stride": "32",
    "batch": "1",
    "names": "{0: 'a', 1: 'b', 2: 'c', 3: 'd'}",
}

_config_directory = tempfile.TemporaryDirectory()
# The packages read these at import. They switch off telemetry, update checks and installations.
os.environ |= {
    "YOLO_OFFLINE": "1",
    "YOLO_AUTOINSTALL": "0",
    "YOLO_VERBOSE": "0",
    "YOLO_CONFIG_DIR": _config_directory.name,
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def run_session(path, tensor):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: np.asarray(tensor)})


def run_ultralytics(path, image, model_class="YOLO", task="detect", **options):
    """Return the `Results` for an RGB `image`."""
    import ultralytics

    model = getattr(ultralytics, model_class)(str(path), **({"task": task} if model_class == "YOLO" else {}))
    return model.predict(np.ascontiguousarray(image[..., ::-1]), device="cpu", **options)[0]


def predict_with_ultralytics(path, image, min_score, model_class="YOLO"):
    return run_ultralytics(path, image, model_class, conf=min_score).boxes.data.numpy()


def predict_with_transformers(path, image, min_score, processor):
    import torch

    logits, boxes = map(torch.from_numpy, run_session(path, processor(image, return_tensors="pt")["pixel_values"]))
    outputs = SimpleNamespace(logits=logits, pred_boxes=boxes)
    (result,) = processor.post_process_object_detection(outputs, min_score, [image.shape[:2]])
    return np.column_stack([result[key] for key in ("boxes", "scores", "labels")])


def predict_with_rfdetr(path, image, min_score, input_side):
    """Decode as RF-DETR advises for a fine-tuned model, without its untrained last slot."""
    from PIL import Image
    from rfdetr.export._runtime.decode import decode_detections
    from rfdetr.export._runtime.preprocess import preprocess_to_nchw

    (boxes,), (logits,) = run_session(path, preprocess_to_nchw(Image.fromarray(image), input_side, input_side))
    result = decode_detections(boxes, logits, image.shape[1::-1], min_score, background_class_id=-1)
    return np.column_stack((result.xyxy, result.confidence, result.class_id))


def clip_prediction(prediction, image):
    """Return the rows by descending score, clipped to `image`, and without those that are then empty."""
    rows = np.array(prediction, np.float64)[np.argsort(-prediction[:, 4], kind="stable")]
    rows[:, :4] = rows[:, :4].clip(0, image.shape[1::-1] * 2)
    return rows[(rows[:, 2:4] > rows[:, :2]).all(axis=1)]


def measure_differences(expected, detections):
    """Return the pixel and the score difference from each `expected` row to the nearest detection of its class."""
    distances = np.abs(expected[:, None, :4] - detections.boxes).max(axis=2)
    distances[expected[:, 5:] != detections.labels] = np.inf
    score_differences = np.abs(expected[:, 4:5] - detections.scores)
    nearest = np.arange(len(expected)), (distances + score_differences).argmin(axis=1)
    return distances[nearest], score_differences[nearest]
