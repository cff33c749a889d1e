import pickle

import numpy as np
import pytest
from support.manual import REPOSITORY_ROOT
from support.models import find_bright_cells, save_bright_cell_detector
from support.scenes import write_squares_scene

from sysuq_ros import InputError, Recording, calibrate, compare, evaluate, read

BAG = REPOSITORY_ROOT / "bags/gusts_clear"
BOX = [[16, 16, 32, 32]]
QUICK = {"designs": ["naive"], "sweep": False}


def copy_to_memory(path, name="flight"):
    frames = list(read(path))
    columns = {key: [getattr(frame, key) for frame in frames] for key in ("stamp", "detections", "truth", "image")}
    return Recording.from_arrays(name, *columns.values())


def test_recording_in_memory_gives_results_of_its_bag(tmp_path):
    recording = copy_to_memory(BAG, BAG.name)
    expected, results = (evaluate(source, **QUICK) for source in (BAG, recording))
    assert (results.detector, results.trackers) == (expected.detector, expected.trackers)
    results.save(tmp_path / "out")
    assert BAG.name in (tmp_path / "out/report.html").read_text()
    assert calibrate(recording).calibration.statistics == calibrate(BAG).calibration.statistics


def test_none_is_unlabelled_and_empty_is_labelled():
    detections = [(BOX, [0.9], ["car"])] * 4
    truth = [(BOX, ["car"], [7]), None, [], {"boxes": BOX, "labels": [0], "ids": [7]}]
    recording = Recording.from_arrays("flight", np.arange(4) / 10, detections, truth, classes=["car"])
    assert [frame.truth and frame.truth.ids.tolist() for frame in read(recording)] == [[7], None, [], [7]]
    results = evaluate(recording, **QUICK)
    assert (results.detector.recall, results.detector.precision) == (1, pytest.approx(2 / 3))


def test_cache_follows_pixels_of_images_in_memory(tmp_path, inferences):
    model = save_bright_cell_detector(tmp_path / "model.onnx")
    images = np.zeros((4, 64, 128, 3), np.uint8)
    images[:, 16:32, 16:32] = 200
    recording = Recording.from_arrays("flight", np.arange(4), truth=[(BOX, ["pedestrian"])] * 4, images=images)
    recalls = [evaluate(recording, model=model, **QUICK).detector.recall for _ in range(2)]
    assert len(inferences) == 4
    images[0] = 0
    assert [*recalls, evaluate(recording, model=model, **QUICK).detector.recall] == [1, 1, 0.75]


def test_compare_takes_paths_and_recordings_in_memory_and_groups_copies(tmp_path):
    scenes = [write_squares_scene(tmp_path / f"scene{seed}", seed, 12) for seed in range(2)]
    recordings = iter([*scenes, pickle.loads(pickle.dumps(copy_to_memory(scenes[0])))])
    comparison = compare(recordings, model=[find_bright_cells, save_bright_cell_detector(tmp_path / "model.onnx")])
    assert sorted(group.recordings for group in comparison.groups) == [["scene0", "flight"], ["scene1"]]


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"stamps": [0, 0]}, "frame 1 is not later"),
        ({"stamps": [1.7e18, 1.8e18]}, "give seconds"),
        ({"stamps": [0, np.nan]}, "nan"),
        ({"stamps": []}, "one number for each frame"),
        ({"detections": [None]}, "1 frames for 2 stamps"),
        ({"detections": [[], (BOX, [90], ["car"])]}, r"`detections=`, frame 1.*\[0, 1\]"),
        ({"truth": [(BOX, [1.0], ["car"])] * 2}, "track ids"),
        ({"images": iter([])}, "`images=`"),
    ],
)
def test_from_arrays_rejects_invalid_input(arguments, pattern):
    with pytest.raises(InputError, match=f"flight.*{pattern}"):
        Recording.from_arrays("flight", **{"stamps": [0, 1], **arguments})


@pytest.mark.parametrize(
    ("images", "options", "pattern"),
    [
        (None, {"labels": "gt.txt"}, "`labels=`"),
        (None, {"model": find_bright_cells}, "no images"),
        (np.zeros((2, 3, 64, 128), np.uint8), {"model": find_bright_cells}, r"image 0.*\(3, 64, 128\)"),
    ],
)
def test_evaluate_rejects_what_recording_in_memory_lacks(images, options, pattern):
    recording = Recording.from_arrays("flight", [0, 1], [[], []], [(BOX, ["pedestrian"])] * 2, images)
    with pytest.raises(InputError, match=pattern):
        evaluate(recording, **options)
