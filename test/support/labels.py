"""Write small label files, and read them back as plain values."""

import json
import zipfile
from pathlib import Path

import cv2
import numpy as np

from sysuq_ros import read

CORNERS = [10, 20, 50, 30]
CAR = ("car", CORNERS, -1)
YOLO_CAR = "0 .15 .25 .2 .1"


def write_images(filenames=("a.jpg", "b.jpg", "c.jpg"), directory="images"):
    """Write grey images of 200 x 100 pixels."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    for filename in filenames:
        cv2.imwrite(f"{directory}/{filename}", np.full((100, 200, 3), 90, np.uint8))


def write_files(contents, directory="."):
    """Write each text or JSON value of `contents` to its path under `directory`."""
    for name, content in contents.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    return Path(directory)


def write_zip(members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile("labels.zip", "w", compression) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return Path("labels.zip")


def list_truth(frames):
    """Return each frame's (class, corners, id) list, or None if it is unlabelled."""
    return [
        truth
        and [
            (truth.classes[label], box.round(3).tolist(), track_id)
            for label, box, track_id in zip(truth.labels, truth.boxes, truth.ids, strict=True)
        ]
        for truth in (frame.truth for frame in frames)
    ]


def read_boxes(path, content=None, recording="images", **options):
    """Write `content` to `path`, if given, and return `list_truth` of `recording` with those labels."""
    if content is not None:
        write_files({path: content})
    return list_truth(read(recording, labels=path, frame_rate=10, **options))


def make_coco(*overrides, name="a.jpg", width=200, height=100):
    """Return COCO labels for one image, with one annotation of CAR for each dict in `overrides`."""
    annotation = {"image_id": 4, "category_id": 1, "bbox": [10, 20, 40, 10]}
    return {
        "images": [{"id": 4, "file_name": name, "width": width, "height": height}],
        "categories": [{"id": 1, "name": "car"}],
        "annotations": [annotation | fields for fields in overrides],
    }
