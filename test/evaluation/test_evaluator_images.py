"""The evaluator without tracking: on image datasets, and on video whose labels have no ids."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import models
from support.browser import inspect_page
from support.coco import compute_pycocotools_precision, generate_coco_dataset, write_coco_dataset
from support.scenes import read_results, write_street_scene

from sysuq_ros import Detector, InputError, evaluate

COCO_ARGUMENTS = ("images", "--labels", "labels.json", "--detections", "detections.json")
FOG_DATASET = "stills/fog"
YOLOX_MODEL = "models/yolox_nano_416x256.onnx"


def assert_matches_pycocotools(detector, labels_path, detections_path):
    expected = compute_pycocotools_precision(labels_path, detections_path)
    for name, result in detector.by_class.items():
        assert (result.ap is None) == (name not in expected)
        if name in expected:
            assert result.ap == pytest.approx(expected[name].mean(), abs=1e-9)
            assert result.precision_by_recall == pytest.approx(expected[name][0], abs=1e-9)
    overall = np.mean(list(expected.values()), axis=0)
    assert (detector.ap, detector.ap50) == pytest.approx((overall.mean(), overall[0].mean()), abs=1e-9)


def write_yolo_dataset(image_count=90):
    """Write one bright cell in each image. In every third image it is too dim to detect."""
    for name in ("images", "labels"):
        Path(f"set/valid/{name}").mkdir(parents=True)
    for index in range(image_count):
        # Each image has its own dark background, because duplicates would count as one.
        cells = np.random.default_rng(index).integers(20, 51, (4, 8, 1), np.uint8)
        image = cells.repeat(16, axis=0).repeat(16, axis=1).repeat(3, axis=2)
        x, y = 16 * (index % 8), 16 * (index % 4)
        image[y : y + 16, x : x + 16] = 60 if index % 3 == 2 else 180
        cv2.imwrite(f"set/valid/images/{index:03d}.png", image)
        Path(f"set/valid/labels/{index:03d}.txt").write_text(f"1 {(x + 8) / 128} {(y + 8) / 64} 0.125 0.25\n")
    Path("set/data.yaml").write_text("path: /elsewhere\nval: ../valid/images\nnc: 2\nnames: [car, pedestrian]\n")
    return "set/data.yaml"


@pytest.mark.parametrize(("seed", "image_count", "max_box_count"), [*((seed, 40, 8) for seed in range(6)), (6, 3, 400)])
def test_average_precision_matches_pycocotools(tmp_path, seed, image_count, max_box_count):
    write_coco_dataset(tmp_path, *generate_coco_dataset(seed, image_count, max_box_count))
    labels_path, detections_path = tmp_path / "labels.json", tmp_path / "detections.json"
    results = evaluate(tmp_path / "images", labels=labels_path, detections=detections_path)
    assert_matches_pycocotools(results.detector, labels_path, detections_path)


def test_average_precision_matches_pycocotools_on_real_yolo_dataset(data_directory, tmp_path):
    directory, model = data_directory / FOG_DATASET, data_directory / YOLOX_MODEL
    names = ["unused", "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck"]
    detector = Detector(model, min_score=0.01)
    images, annotations, coco_results = [], [], []
    for image_id, path in enumerate(sorted((directory / "images/val").iterdir())):
        image = np.ascontiguousarray(cv2.imread(str(path))[..., ::-1])
        images.append({"id": image_id})
        for label, *box in np.unique(np.loadtxt(directory / f"labels/val/{path.stem}.txt", ndmin=2), axis=0):
            x, y, width, height = np.multiply(box, image.shape[1::-1] * 2)
            bbox = [x - width / 2, y - height / 2, width, height]
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": int(label)}
            annotations.append(ids | {"bbox": bbox, "area": 1, "iscrowd": 0})
        detections = detector(image)
        for box, score, label in zip(detections.boxes, detections.scores, detections.labels, strict=True):
            if (name := detections.classes[label]) in names:
                bbox = [*box[:2], *(box[2:] - box[:2])]
                coco_results.append(
                    {"image_id": image_id, "category_id": names.index(name), "bbox": bbox, "score": score}
                )
    categories = [{"id": category_id, "name": name} for category_id, name in enumerate(names)]
    labels = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    (tmp_path / "detections.json").write_text(json.dumps(coco_results))

    results = evaluate(directory / "data.yaml", model=model, min_score=0.01, sweep=False)
    assert_matches_pycocotools(results.detector, tmp_path / "labels.json", tmp_path / "detections.json")
    assert results.detector.ap50 > 0.1


def test_evaluate_rejects_tracking_requirement_on_image_dataset(data_directory):
    with pytest.raises(InputError, match=r"miss_rate<0\.3 requires tracking"):
        evaluate(
            data_directory / FOG_DATASET / "data.yaml", model=data_directory / YOLOX_MODEL, require="miss_rate<0.3"
        )


def test_track_rejects_unrelated_images(sysuq, data_directory):
    Path("resized").mkdir()  # all of one size, as Roboflow exports them
    for path in (data_directory / FOG_DATASET / "images/val").iterdir():
        cv2.imwrite(f"resized/{path.name}", cv2.resize(cv2.imread(str(path)), (128, 128)))
    for dataset in (data_directory / FOG_DATASET / "data.yaml", data_directory / FOG_DATASET / "images/val", "resized"):
        sysuq("track", dataset, "--model", data_directory / YOLOX_MODEL, "-o", "tracks.txt", error="--frame-rate")


def test_track_accepts_video_frames_without_index(sysuq, data_directory):
    sysuq("frames", data_directory / "footage/clean/kitti_avenue.mp4", "frames", "--every", 3)
    Path("frames/index.csv").unlink()
    assert "30 Hz" in sysuq("track", "frames", "--model", data_directory / YOLOX_MODEL, "-o", "tracks.txt").err


def test_yolo_dataset_gets_detector_report(sysuq, tmp_path):
    options = (
        "--model",
        models.save_bright_cell_detector("m.onnx"),
        "--require",
        "recall>0.5",
        "--require",
        "ap50>0.4",
    )
    stdout = sysuq("evaluate", write_yolo_dataset(), *options, "--out", "out").out
    results = read_results()
    assert (results["detector"]["recall"], results["detector"]["precision"]) == pytest.approx((2 / 3, 1))
    assert results["detector"]["ap"] == pytest.approx(67 / 101)
    assert results["trackers"] == {}
    assert results["operating_range"] == [-60, 100]
    assert "threshold of 0.20" in " ".join(stdout.split())
    assert "128 x 64 pixels" in Path("out/report.html").read_text()
    page = inspect_page(Path("out/report.html"), tmp_path / "browser")
    assert len(page["images"]) == 3 + 12  # three plots, and crops of 12 of the 30 false negatives


@pytest.mark.parametrize("options", [("--require", "recall>0.9"), ("--require", "precision>0.5", "--min-score", 1)])
def test_yolo_dataset_fails_unmet_requirement(sysuq, options):
    sysuq("evaluate", write_yolo_dataset(), "--model", models.save_bright_cell_detector("m.onnx"), *options, status=1)


def test_compare_fails_lost_class_on_image_dataset(sysuq):
    labels, detections = generate_coco_dataset(0, image_count=600)
    write_coco_dataset(".", labels, detections)
    Path("no_cars.json").write_text(json.dumps([row for row in detections if row["category_id"] != 2]))
    sysuq("compare", *COCO_ARGUMENTS, "--detections", "detections.json", "-o", "same")
    sysuq("compare", *COCO_ARGUMENTS, "--detections", "no_cars.json", "-o", "out", status=1)
    differences = {difference["name"]: difference for difference in read_results()["differences"]}
    assert (differences["car.recall"]["verdict"], differences["car.recall"]["new"]) == ("fails", 0)
    assert differences["person.recall"]["change"] == 0
    assert differences["ap50"]["interval"][1] < 0
    assert not [name for name in differences if name.startswith("tracked") or name == "hota"]
    assert ".png: car, " in Path("out/report.html").read_text()


def remove_track_ids(scene):
    rows = np.loadtxt(scene / "gt/gt.txt", delimiter=",")
    rows[:, 1] = -1
    np.savetxt(scene / "gt/gt.txt", rows, fmt="%.10g", delimiter=",")
    return scene


def test_video_without_ids_keeps_detector_metrics(sysuq):
    scene = write_street_scene("scene")
    sysuq("evaluate", scene, "--out", "tracked")
    sysuq("evaluate", remove_track_ids(scene), "--out", "out")
    assert read_results()["detector"] == read_results("tracked")["detector"]
    assert read_results().keys() >= read_results("tracked").keys()
    assert " ids" in read_results()["untracked"]


def test_fit_rejects_video_without_ids(sysuq):
    sysuq("fit", remove_track_ids(write_street_scene("scene")), "--tracker", "histogram", "-o", "f.json", error=" ids")


def write_coco_results(category_ids):
    rows = [{"image_id": 1, "category_id": value, "bbox": [16, 16, 16, 16], "score": 0.9} for value in category_ids]
    Path("detections.json").write_text(json.dumps(rows))
    return "detections.json"


@pytest.mark.parametrize(("category_ids", "options"), [([0, 1], ()), ([2], ()), ([1], ("--class-map", "1=pedestrian"))])
def test_coco_results_join_yolo_classes(sysuq, category_ids, options):
    sysuq("evaluate", write_yolo_dataset(6), "--detections", write_coco_results(category_ids), "-o", "out", *options)
    assert read_results()["detector"]["recall"] == 1 / 6


def test_coco_results_with_ambiguous_numbering_require_class_map(sysuq):
    sysuq("evaluate", write_yolo_dataset(6), "--detections", write_coco_results([1]), error="--class-map")


def test_output_never_replaces_input_file(sysuq):
    write_coco_dataset(".", *generate_coco_dataset(0))
    Path("out").mkdir()
    content = Path("detections.json").rename("out/results.json").read_bytes()
    sysuq("evaluate", *COCO_ARGUMENTS[:-1], "out/results.json", "-o", "out", "--overwrite", error="is an input")
    with pytest.raises(InputError, match="is an input"):
        evaluate("images", labels="labels.json", detections="out/results.json").save("out", overwrite=True)
    assert Path("out/results.json").read_bytes() == content
