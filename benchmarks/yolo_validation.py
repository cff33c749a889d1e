"""Compare `evaluate` with Ultralytics' `val`, as processes on all cores, on one ONNX file and one YOLO data set.

The model is a YOLO11n with random weights, whose class biases are set to give about CANDIDATES_PER_IMAGE candidates.
The images are the first frames of two labelled sequences. Both sides draw their plots, and use `val`'s thresholds.
Usage: SYSUQ_DATA=... PYTHONPATH=test python -m benchmarks.yolo_validation [IMAGE_COUNT]
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, redirect_stdout
from io import StringIO
from itertools import chain, islice
from pathlib import Path

import cv2
import numpy as np
import torch
import yaml

from benchmarks.model_parity import fit_batch_norm
from benchmarks.video import capture_model_inputs, time_onnx_runtime
from sysuq_ros import read

INPUT_SIDE_PX = 640
MIN_SCORE = 0.001
CANDIDATES_PER_IMAGE = 100
CLASS_COUNT = 80
STUDY = {
    "recordings": ["data.yaml"],
    "detector": {
        "model": "yolo11n.onnx",
        "device": "cpu",
        "min_score": MIN_SCORE,
        "nms_iou": 0.7,
        "max_detections": 300,
    },
    "robustness": {"sweep": False},
}
EVALUATE_COMMAND = (sys.executable, "-m", "sysuq_ros", "evaluate", "study.yaml", "-o", "out", "--overwrite")
VALIDATE_CODE = "from ultralytics import YOLO; YOLO('yolo11n.onnx').val(data='data.yaml', device='cpu', project='val')"


def write_dataset(sequence_paths, image_count):
    """Write data.yaml with its images and labels, and return the first images."""
    for name in ("images", "labels"):
        Path(name).mkdir()
    first_images = []
    for index, frame in enumerate(islice(chain.from_iterable(map(read, sequence_paths)), image_count)):
        cv2.imwrite(f"images/{index:06}.jpg", frame.image[..., ::-1])
        corners = (frame.truth.boxes / np.tile(frame.image.shape[1::-1], 2)).clip(0, 1)
        rows = np.hstack((np.zeros((len(corners), 1)), corners @ np.kron([[0.5, -1], [0.5, 1]], np.eye(2))))
        np.savetxt(f"labels/{index:06}.txt", rows[(rows[:, 3:] > 0).all(axis=1)], "%g")
        first_images += [frame.image] * (index < 8)
    content = {"path": str(Path.cwd()), "train": "images", "val": "images", "names": [*map(str, range(CLASS_COUNT))]}
    Path("data.yaml").write_text(yaml.safe_dump(content))
    Path("study.yaml").write_text(yaml.safe_dump(STUDY))
    return first_images


def export_model(images):
    from ultralytics import YOLO

    torch.manual_seed(0)
    model = YOLO("yolo11n.yaml")
    network = fit_batch_norm(model.model, images, INPUT_SIDE_PX)
    batch = np.stack([cv2.resize(image, (INPUT_SIDE_PX, INPUT_SIDE_PX)) for image in images])
    with torch.no_grad():
        scores = network(torch.from_numpy(batch).permute(0, 3, 1, 2) / 255)[0][:, 4:]
        cutoff = scores.flatten().topk(CANDIDATES_PER_IMAGE * len(images)).values[-1]
        for class_branch in network.model[-1].cv3:
            class_branch[-1].bias += torch.tensor(MIN_SCORE).logit() - cutoff.logit()
    return Path(model.export(format="onnx", imgsz=INPUT_SIDE_PX, simplify=False, device="cpu"))


def time_process(command):
    with tempfile.TemporaryDirectory() as cache_directory:
        start = time.perf_counter()
        subprocess.run(command, env=os.environ | {"SYSUQ_CACHE": cache_directory}, capture_output=True, check=True)
        return time.perf_counter() - start


def main(image_count=500):
    sequence_paths = sorted(Path(os.environ["SYSUQ_DATA"]).absolute().glob("footage/labelled/*/"))
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=directory)
        images = write_dataset(sequence_paths, image_count)
        with redirect_stdout(StringIO()):
            model_path = export_model(images)
        time_process((*EVALUATE_COMMAND, "--end", "2"))  # compiles the kernels
        model_s = time_onnx_runtime(model_path, capture_model_inputs(model_path, images), image_count)
        durations_s = {
            "`sysuq evaluate`": time_process(EVALUATE_COMMAND),
            "Ultralytics' `val`": time_process((sys.executable, "-c", VALIDATE_CODE)),
        }
    print(f"| {image_count} images | s | Bare ONNX Runtime, s | Its share |\n|---|--:|--:|--:|")
    for name, duration_s in durations_s.items():
        print(f"| {name} | {duration_s:.1f} | {model_s:.1f} | {model_s / duration_s:.0%} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
