"""Random COCO datasets with results, and their reference scores from pycocotools."""

import json
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import cv2
import numpy as np

CLASS_BY_ID = {7: "person", 2: "car", 11: "kite"}  # the labels contain no kite


def generate_coco_dataset(seed, image_count=40, max_box_count=8, size=(200, 120)):
    """Return labels and results with crowds, duplicate boxes, tied scores, and image ids not in file name order."""
    rng = np.random.default_rng(seed)
    image_ids = (3 * rng.permutation(image_count) + 1).tolist()
    images = [
        {"id": image_id, "file_name": f"p{index}.png", "width": size[0], "height": size[1]}
        for index, image_id in enumerate(image_ids)
    ]
    annotations, results = [], []

    def sample_box():
        return [*rng.integers(0, 100, 2).tolist(), *rng.integers(8, 60, 2).tolist()]

    def add_result(image_id, category_id, box):
        score = round(float(rng.random()), 1)
        results.append({"image_id": image_id, "category_id": int(category_id), "bbox": list(box), "score": score})

    for image_id in image_ids:
        for _ in range(rng.integers(max_box_count)):
            box, category_id, is_crowd = sample_box(), int(rng.choice([7, 2])), int(rng.random() < 0.15)
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": category_id,
                    "bbox": box,
                    "iscrowd": is_crowd,
                    "area": box[2] * box[3],
                }
            )
            for _ in range(rng.integers(3)):
                noisy_box = np.add(box, rng.integers(-2, 3, 4)) - is_crowd * np.array([0, 0, *box[2:]]) // 2
                add_result(image_id, category_id if rng.random() < 0.9 else 9 - category_id, noisy_box.tolist())
        for _ in range(rng.integers(max_box_count)):
            add_result(image_id, rng.choice(list(CLASS_BY_ID)), sample_box())
    categories = [{"id": category_id, "name": name} for category_id, name in CLASS_BY_ID.items()]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}, results


def write_coco_dataset(directory, labels, results):
    """Write random images to images/, `labels` to labels.json and `results` to detections.json."""
    image_directory = Path(directory, "images")
    image_directory.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for image in labels["images"]:  # duplicates would count as one group
        cells, size = rng.integers(0, 256, (8, 8), np.uint8), (image["width"], image["height"])
        cv2.imwrite(str(image_directory / image["file_name"]), cv2.resize(cells, size, interpolation=cv2.INTER_NEAREST))
    Path(directory, "labels.json").write_text(json.dumps(labels))
    Path(directory, "detections.json").write_text(json.dumps(results))


def compute_pycocotools_precision(labels_path, results_path):
    """Return each class's precision by IoU threshold and recall, for all sizes and 100 detections."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with redirect_stdout(StringIO()):
        truth = COCO(str(labels_path))
        evaluator = COCOeval(truth, truth.loadRes(str(results_path)), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
    precision = evaluator.eval["precision"][..., 0, -1]
    return {
        truth.cats[category_id]["name"]: precision[..., index]
        for index, category_id in enumerate(evaluator.params.catIds)
        if precision[0, 0, index] >= 0
    }
