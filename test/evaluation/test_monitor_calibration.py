"""`sysuq calibrate` and `sysuq monitor` on stored scores, recorded detections and models."""

import csv
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import bags, models
from support.browser import inspect_page
from support.classifiers import generate_images, simulate_classifier_outputs
from support.manual import REPOSITORY_ROOT
from support.scenes import read_results, write_mot_sequence, write_squares_scene, write_street_scene
from support.stored import find_missing_key_paths

from sysuq_ros import Detector, Monitor, calibrate
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.datasets.loading import LabelPolicy
from sysuq_ros.datasets.settings import DatasetSettings
from sysuq_ros.evaluation.monitor_replay import replay_monitor
from sysuq_ros.inference.settings import RUNWAY_MODEL
from sysuq_ros.messages.definitions import CLASSIFICATIONS
from sysuq_ros.recordings.reader import open_source
from sysuq_ros.reports.monitor_replay import write_readings_csv

CLASS_NAMES = ["cat", "=dog", "Owl"]
PROBABILITIES, LABELS = simulate_classifier_outputs(400, 3)
DRIFTING_STREAM = np.vstack(
    (simulate_classifier_outputs(100, 3, seed=1)[0], simulate_classifier_outputs(100, 3, seed=2, sharpness=0.1)[0])
)
SAMPLE_BAG = REPOSITORY_ROOT / "bags/gusts_clear"
TRAINING_OPTIONS = ("--network", "test_resnet", "--epochs", 8, "--size", 32)


def write_score_table(path, probabilities, labels=None, separator=",", column_order=(0, 1, 2)):
    """Write a CSV file. With ";" it is a spreadsheet's export, with a title and decimal commas."""
    lines = [[CLASS_NAMES[column] for column in column_order] + ["Label"] * (labels is not None)]
    lines += [
        [repr(row[column]) for column in column_order] + ([] if labels is None else [CLASS_NAMES[labels[index]]])
        for index, row in enumerate(probabilities.tolist())
    ]
    text = "\n".join(map(separator.join, lines))
    Path(path).write_text("Scores of flight 7\n\n" + text.replace(".", ",") if separator == ";" else text)
    return path


def make_classification_topic(probabilities):
    message_type = CLASSIFICATIONS[0]
    messages = []
    for stamp_ns, row in zip(bags.make_stamps_ns(len(probabilities)), probabilities.tolist(), strict=True):
        results = [{"class_id": name, "score": score} for name, score in zip(CLASS_NAMES, row, strict=True)]
        messages.append(bags.serialize_message("humble", message_type, stamp_ns, results=results))
    return message_type, messages


def read_readings(path="out.csv"):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def replay_file(path, monitor, **settings):
    dataset = Dataset.open(DatasetSettings(recordings=path, **settings), label_policy=LabelPolicy.OPTIONAL)
    return replay_monitor(dataset, monitor)


@pytest.mark.parametrize("file_format", ["table", "spreadsheet", "npz", "logits"])
def test_stored_scores_give_same_readings_as_arrays(tmp_path, file_format):
    if file_format in ("npz", "logits"):
        source = tmp_path / "a.npz"
        arrays = {"logits": np.log(PROBABILITIES)} if file_format == "logits" else {"probabilities": PROBABILITIES}
        np.savez(source, **arrays, labels=LABELS)
        stream = write_score_table(tmp_path / "b.csv", DRIFTING_STREAM)
    else:
        separator = ";" if file_format == "spreadsheet" else ","
        source = write_score_table(tmp_path / "a.csv", PROBABILITIES, LABELS, separator)
        stream = write_score_table(tmp_path / "b.csv", DRIFTING_STREAM, None, separator, (2, 0, 1))
    calibrate(source).save(tmp_path / "c.json")
    replay = replay_file(stream, Monitor.load(tmp_path / "c.json"))
    assert 100 <= replay.alarms[0].start_frame < 200

    write_readings_csv([replay], tmp_path / "out.csv")
    rows = read_readings(tmp_path / "out.csv")
    expected_readings = map(Monitor.calibrate(PROBABILITIES, LABELS).update, DRIFTING_STREAM)
    expected = [(str(reading.set_size), str(reading.out_of_calibration)) for reading in expected_readings]
    assert [(row["set_size"], row["out_of_calibration"]) for row in rows] == expected
    assert not any(row["labels"].startswith("=") for row in rows)


@pytest.fixture(scope="module")
def classification_bag(tmp_path_factory):
    topics = {
        "/classification": make_classification_topic(PROBABILITIES),
        "/ground_truth": make_classification_topic(np.eye(3)[LABELS]),
    }
    return bags.write_bag(tmp_path_factory.mktemp("classifications") / "bag", topics)


def test_calibrate_converts_budget_in_hours_to_frames(sysuq, classification_bag):
    assert "216,000 frames" in sysuq("calibrate", classification_bag, "-o", "c.json", "--false-alarm-every", "2h").out


def test_calibrate_rejects_budget_in_hours_without_frame_rate(sysuq):
    source = write_score_table("a.csv", PROBABILITIES, LABELS)
    sysuq("calibrate", source, "-o", "c.json", "--false-alarm-every", "2h", error="--frame-rate")


def test_monitor_writes_timeline_of_classification_bag(sysuq, classification_bag, tmp_path):
    sysuq("calibrate", classification_bag, "-o", "c.json", "--false-alarm-every", "2h")
    sysuq("monitor", classification_bag, "--calibration", "c.json", "-o", "out.csv")
    assert float(read_readings()[-1]["seconds"]) == pytest.approx(39.9)
    page = inspect_page(Path("out.html"), tmp_path / "browser")
    assert "No alarm in 400 frames" in page["text"]
    assert page["images"][0] > 900


@pytest.mark.parametrize(
    ("names", "options", "status"),
    [("ab", (), 0), ("ab", ("--fail-on-alarm",), 1), ("ba", ("--fail-on-alarm",), 1), ("a", ("--fail-on-alarm",), 0)],
)
def test_monitor_fails_on_alarm_only_on_request(sysuq, names, options, status):
    sysuq("calibrate", write_score_table("a.csv", PROBABILITIES, LABELS), "-o", "c.json")
    write_score_table("b.csv", DRIFTING_STREAM)
    sysuq("monitor", *(f"{name}.csv" for name in names), "--calibration", "c.json", *options, status=status)


def test_monitor_restarts_on_each_recording(sysuq):
    sysuq("calibrate", write_score_table("a.csv", PROBABILITIES, LABELS), "-o", "c.json")
    sources = write_score_table("b.csv", DRIFTING_STREAM), "a.csv"
    output = sysuq("monitor", *sources, "--calibration", "c.json", "--latch", "-o", "out.csv")
    assert "Alarms: 1 in 600 frames after warm-up, in 1 of 2 recordings." in output.out
    rows = read_readings()
    assert [(row["recording"], row["frame"]) for row in rows[199:201]] == [("b", "199"), ("a", "0")]
    assert [row["out_of_calibration"] for row in rows[199:]] == ["True"] + ["False"] * 400


def test_calibrate_rejects_unnormalized_scores(sysuq):
    sysuq("calibrate", write_score_table("a.csv", 3 * PROBABILITIES, LABELS), "-o", "c.json", error="--logits")


def test_calibrate_rejects_pickled_arrays(sysuq):
    np.savez("pickled.npz", scores=np.array([{}]), labels=[0])
    sysuq("calibrate", "pickled.npz", "-o", "c.json", error="pickled.npz")


def test_monitor_rejects_other_classes(sysuq):
    sysuq("calibrate", write_score_table("a.csv", PROBABILITIES, LABELS), "-o", "c.json")
    Path("other.csv").write_text("cat,dog,fox\n1,0,0\n")
    sysuq("monitor", "other.csv", "--calibration", "c.json", "-o", "out.csv", error="other classes")


def test_monitor_rejects_detections_for_classifier_calibration(sysuq):
    sysuq("calibrate", write_score_table("a.csv", PROBABILITIES, LABELS), "-o", "c.json")
    sysuq("monitor", write_street_scene("street"), "--calibration", "c.json", error="classifier")


@pytest.fixture(scope="module")
def detector_directory(tmp_path_factory):
    """A detector (cells.onnx), its calibration (c.json), and another scene (second)."""
    directory = tmp_path_factory.mktemp("detector")
    model = models.save_bright_cell_detector(directory / "cells.onnx")
    scene = write_squares_scene(directory / "first", 0, 200)
    calibrate(scene, model=model, channels="scores,image,set_size").save(directory / "c.json")
    write_squares_scene(directory / "second", 4, 120)
    return directory


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [((), "No alarm"), (("--perturb", "brightness=-90", "--onset", 50), "Alarm from frame")],
    ids=["clean", "darkened"],
)
def test_monitor_without_images_alarms_only_on_darkened_scene(sysuq, detector_directory, options, expected_text):
    files = ("--calibration", detector_directory / "c.json", "--model", detector_directory / "cells.onnx")
    assert expected_text in sysuq("monitor", detector_directory / "second", *files, "--no-images", *options).out


def test_monitor_rejects_other_model(sysuq, detector_directory):
    model = models.save_bright_cell_detector("other.onnx", "Pedestrian")
    options = ("--calibration", detector_directory / "c.json", "--model", model)
    sysuq("monitor", detector_directory / "second", *options, error="another model")


def test_calibrate_without_labels_omits_prediction_sets(sysuq):
    assert "no prediction sets" in sysuq("calibrate", write_score_table("a.csv", PROBABILITIES), "-o", "c.json").out
    stream = write_score_table("b.csv", DRIFTING_STREAM)
    assert "Alarm from frame 1" in sysuq("monitor", stream, "--calibration", "c.json", "-o", "out.csv").out
    last = read_readings()[-1]
    assert (last["labels"], last["set_size"], last["health"], last["out_of_calibration"]) == ("", "", "", "True")


def test_calibrate_uses_unlabelled_scores_only_for_drift(tmp_path):
    labelled = write_score_table(tmp_path / "a.csv", PROBABILITIES, LABELS)
    combined = calibrate([labelled, write_score_table(tmp_path / "b.csv", DRIFTING_STREAM)]).calibration
    assert list(combined.predicted) == np.vstack((PROBABILITIES, DRIFTING_STREAM)).argmax(axis=1).tolist()
    assert combined.sets == calibrate(labelled).calibration.sets


@pytest.mark.parametrize("channels", ["image", "image,set_size"])
def test_monitor_rejects_scores_for_image_only_calibration(sysuq, channels):
    Monitor.calibrate(PROBABILITIES, images=generate_images(len(PROBABILITIES)), channels=channels).save("c.json")
    sysuq("monitor", write_score_table("b.csv", DRIFTING_STREAM), "--calibration", "c.json", error="--channels")


def write_stamped_scores(path):
    np.savez(path, probabilities=PROBABILITIES, labels=LABELS, stamps=100 + np.arange(400) / 10)
    return path


@pytest.mark.parametrize("file_format", ["npz", "bag", "table"])
def test_calibrate_selects_time_range_of_stored_scores(sysuq, file_format):
    if file_format == "npz":
        source = [write_stamped_scores("a.npz")]
    elif file_format == "bag":
        source = [bags.write_bag(Path("bag"), {"/classification": make_classification_topic(PROBABILITIES)})]
    else:
        source = [write_score_table("a.csv", PROBABILITIES, LABELS), "--frame-rate", 10]
    sysuq("calibrate", *source, "--start", 9.95, "--end", 29.95, "-o", "c.json")
    assert json.loads(Path("c.json").read_text())["predicted"] == PROBABILITIES[100:300].argmax(axis=1).tolist()


def test_monitor_rejects_time_range_without_frame_rate(sysuq):
    source = write_score_table("a.csv", PROBABILITIES, LABELS)
    sysuq("calibrate", source, "-o", "c.json")
    sysuq("monitor", source, "--calibration", "c.json", "--start", 10, error="--frame-rate")


def test_monitor_rejects_empty_time_range(sysuq):
    sysuq("calibrate", write_stamped_scores("a.npz"), "-o", "c.json")
    sysuq("monitor", "a.npz", "--calibration", "c.json", "--start", 50, error="--start")


def test_calibrate_pools_recordings(sysuq):
    write_mot_sequence("empty", 50, np.empty((0, 9)), np.empty((0, 7)))
    assert "can only watch for drift" in sysuq("calibrate", write_street_scene("street"), "empty", "-o", "c.json").out
    assert len(json.loads(Path("c.json").read_text())["predicted"]) == 200


def test_calibrate_rejects_copy_of_recording(sysuq):
    sysuq("convert", write_street_scene("street"), "copy")
    sysuq("calibrate", "street", "copy", "-o", "c.json", error="street and copy")


@pytest.mark.parametrize(("second_start_s", "expected_error"), [(6, "first and second"), (9, None)])
def test_calibrate_rejects_only_overlapping_time_ranges(sysuq, second_start_s, expected_error):
    write_street_scene("street")
    Path("study.yaml").write_text(
        f"recordings: [{{path: street, name: first, end: 9}}, {{path: street, name: second, start: {second_start_s}}}]"
    )
    sysuq("calibrate", "study.yaml", "-o", "c.json", error=expected_error)


def test_calibrate_accepts_study_file_with_clip(sysuq):
    write_squares_scene("first", 0, 40)
    write_squares_scene("second", 1, 40)
    Path("study.yaml").write_text("recordings: [first, second]\nclip: second")
    model = models.save_bright_cell_detector("cells.onnx")
    sysuq("calibrate", "study.yaml", "--model", model, "--channels", "scores", "-o", "c.json")


def test_calibrate_ignores_track_ids(sysuq):
    scene = write_street_scene("street")
    sysuq("calibrate", scene, "-o", "with_ids.json")
    truth = np.loadtxt(scene / "gt/gt.txt", delimiter=",")
    truth[:, 1] = -1
    np.savetxt(scene / "gt/gt.txt", truth, fmt="%.10g", delimiter=",")
    sysuq("calibrate", scene, "-o", "without_ids.json")
    assert Path("with_ids.json").read_text() == Path("without_ids.json").read_text()


def test_calibrate_warns_about_labels_of_other_classes(sysuq):
    scene, model = write_squares_scene("scene", 0, 40), models.save_bright_cell_detector("m.onnx", "bird")
    assert "--class-map" in sysuq("calibrate", scene, "--model", model, "--channels", "scores", "-o", "c.json").err


def test_calibrate_rejects_class_map_to_unknown_label(sysuq):
    scene, model = write_squares_scene("scene", 0, 40), models.save_bright_cell_detector("m.onnx", "bird")
    sysuq("calibrate", scene, "--model", model, "--class-map", "bird=cat", "-o", "c.json", error="'cat'")


@pytest.fixture(scope="module")
def sample_detections():
    detector = Detector(RUNWAY_MODEL)
    return [detector(image.decode()) for _, image in open_source(SAMPLE_BAG).images.read()]


@pytest.fixture(scope="module")
def array_calibration_path(sample_detections, tmp_path_factory):
    path = tmp_path_factory.mktemp("array_calibration") / "c.json"
    class_scores = [detections.class_scores for detections in sample_detections]
    Monitor.calibrate_detector(class_scores, [detections.labels for detections in sample_detections]).save(path)
    return path


def test_replay_gives_same_sets_as_monitor_on_arrays(sample_detections, array_calibration_path, tmp_path):
    replay = replay_file(SAMPLE_BAG, Monitor.load(array_calibration_path), detector={"model": RUNWAY_MODEL})
    write_readings_csv([replay], tmp_path / "out.csv")
    expected_readings = map(Monitor.load(array_calibration_path).update, sample_detections)
    expected = ["; ".join(map(str, reading.labels)).replace("2", "background") for reading in expected_readings]
    assert [row["labels"] for row in read_readings(tmp_path / "out.csv")] == expected


def test_monitor_accepts_array_calibration_for_recorded_detections(sysuq, array_calibration_path):
    assert "No alarm" in sysuq("monitor", SAMPLE_BAG, "--calibration", array_calibration_path).out


@pytest.fixture(scope="module")
def class_directories(tmp_path_factory):
    """600 images in the classes a, b and c, each of which is brighter in one channel."""
    directory = tmp_path_factory.mktemp("classes")
    for index, image in enumerate(generate_images(600)):
        class_index = index % 2 if index % 3 else 2
        image[..., class_index] += 60
        (directory / "abc"[class_index]).mkdir(exist_ok=True)
        cv2.imwrite(str(directory / "abc"[class_index] / f"{index}.png"), image)
    return directory


def test_monitor_alarms_on_noise_for_trained_classifier(sysuq, class_directories):
    sysuq("train", "classifier", class_directories, *TRAINING_OPTIONS, "--scratch", "-o", "net.onnx")
    sysuq("calibrate", class_directories, "--model", "net.onnx", "-o", "c.json")
    options = ("--model", "net.onnx", "--calibration", "c.json", "--perturb", "gaussian_noise=0.08")
    assert "Alarm from frame" in sysuq("monitor", class_directories / "a", *options).out


def test_eurosat_study_runs_on_class_directories(sysuq, class_directories):
    sysuq("eurosat", class_directories, *TRAINING_OPTIONS, "--scratch", "test_resnet", "--out", "out")
    assert not find_missing_key_paths("results-1-eurosat.json", read_results())
    rows = read_results()["networks"]["test_resnet"]
    assert len(rows) == 16 * 3
    assert rows[0]["accuracy"] > 0.9
    assert all(row["delay_with_images"] <= 10 for row in rows[3:])
