"""Compare COCO average precision with faster-coco-eval, hotcoco and ultrafast-pycocotools."""

import json
import sys
from functools import partial
from pathlib import Path

import faster_coco_eval
import hotcoco
import numpy as np
import ultrafast_pycocotools

from benchmarks.peers.timing import BenchmarkRunner
from sysuq_ros.core.class_mapping import build_class_mapping
from sysuq_ros.metrics.average_precision import CocoMatches, DetectionRanking
from sysuq_ros.recordings.labels.coco import read_coco, read_coco_results
from sysuq_ros.recordings.labels.files import LabelFiles
from sysuq_ros.recordings.labels.join import FrameCatalog, join_labels

sys.path.append(str(Path(__file__).parents[2] / "test"))
from support.coco import generate_coco_dataset

IMAGE_COUNT = 5000  # the size of COCO's validation set
PEER_EVALUATORS = {
    faster_coco_eval: faster_coco_eval.COCOeval_faster,
    hotcoco: hotcoco.COCOeval,
    ultrafast_pycocotools: ultrafast_pycocotools.COCOeval,
}


def load_boxes(labels_path, results_path):
    """Return the arguments of `compute_ap`."""
    catalog = FrameCatalog(np.arange(IMAGE_COUNT), [f"p{index}.png" for index in range(IMAGE_COUNT)], lambda _: None)
    labels = join_labels(read_coco(LabelFiles.from_path(labels_path)), catalog)
    detections = read_coco_results(results_path, labels, catalog)
    mapping = build_class_mapping(labels.boxes.classes, False, detections.classes, {})
    frame_by_image_id = labels.frame_by_image_id
    image_id_ranks = np.argsort([frame_by_image_id[image_id] for image_id in sorted(frame_by_image_id)])
    return mapping.map_detections(detections), mapping.map_truth(labels.boxes), image_id_ranks


def compute_ap(detections, truth, image_id_ranks):
    matches = CocoMatches.from_boxes(detections, truth, np.ones(IMAGE_COUNT, bool), image_id_ranks)
    return DetectionRanking([matches]).compute_curves().compute_ap()


def compute_peer_ap(evaluator_class, truth, detections):
    """Evaluate only all sizes with 100 detections, which is all that `compute_ap` does."""
    evaluator = evaluator_class(truth, detections, "bbox")
    params = evaluator.params
    params.areaRng, params.areaRngLbl, params.maxDets = [[0, 1e10]], ["all"], [100]
    evaluator.params = params
    evaluator.evaluate()
    evaluator.accumulate()
    precision = np.asarray(evaluator.eval["precision"])
    return precision[precision >= 0].mean()


def iter_rows(runner: BenchmarkRunner):
    labels_path = runner.temporary_directory / "labels.json"
    results_path = runner.temporary_directory / "results.json"
    labels, results = generate_coco_dataset(0, IMAGE_COUNT, max_box_count=30)
    labels_path.write_text(json.dumps(labels))
    results_path.write_text(json.dumps(results))
    peers = {}
    for library, evaluator_class in PEER_EVALUATORS.items():
        truth = library.COCO(str(labels_path))
        peers[library.__name__] = partial(compute_peer_ap, evaluator_class, truth, truth.loadRes(str(results_path)))
    workload = partial(compute_ap, *load_boxes(labels_path, results_path))
    title = f"COCO's AP of {IMAGE_COUNT:,} images, once loaded"
    yield runner.compare(title, 2, workload, peers, np.testing.assert_allclose)
