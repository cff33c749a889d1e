"""Labels on other frames, at another scale or with other class numbers are rejected, and a poor detector is not."""

from pathlib import Path

import numpy as np
import pytest
from support import bags
from support.labels import write_files
from support.scenes import write_mot_sequence
from support.videos import write_video

from sysuq_ros import InputError, evaluate
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.datasets.settings import DatasetSettings
from sysuq_ros.messages.definitions import DETECTIONS
from sysuq_ros.metrics.detection import DetectionMatches

FRAME_COUNT = 120
CLASSES = ("car", "bus", "person")
FRAME, ID, LEFT, TOP, WIDTH, HEIGHT, SCORE, CLASS = range(8)


@pytest.fixture(autouse=True)
def working_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def simulate_truth(rng, object_count=6, speed_px=6.0, margin=0):
    """Return MOT rows of objects that drift at random, at about `speed_px` per frame.

    They extend `margin` frames beyond either end of the recording.
    """
    rows = []
    for index in range(object_count):
        velocities = rng.normal(0, speed_px, 2) + rng.normal(0, speed_px / 10, (FRAME_COUNT + 2 * margin, 2)).cumsum(
            axis=0
        )
        positions = rng.uniform(300, 1500, 2) + velocities.cumsum(axis=0)
        size = rng.uniform(30, 90, 2)
        rows += [
            [frame, index + 1, *position, *size, 1, index % 3 + 1, 1]
            for frame, position in enumerate(positions, 1 - margin)
        ]
    return np.array(rows)


def simulate_detections(rng, truth, recall=0.75, noise_px=1.5, clutter_count=100):
    rows = truth[rng.random(len(truth)) < recall].copy()
    rows[:, LEFT:SCORE] += rng.normal(0, noise_px, (len(rows), 4))
    clutter = truth[rng.integers(len(truth), size=clutter_count)]
    clutter[:, LEFT:WIDTH] = rng.uniform(0, 1800, (clutter_count, 2))
    rows = np.vstack((rows, clutter))
    rows[:, WIDTH:SCORE] = rows[:, WIDTH:SCORE].clip(5)
    rows[:, SCORE] = rng.uniform(0.4, 1, len(rows))
    return rows


def resample_frames(rows, stride=1, offset=0):
    """Return `rows` as if frame index `offset + k * stride` had been given the index k."""
    indices = (rows[:, FRAME] - 1 - offset) / stride
    rows = np.column_stack((indices + 1, rows[:, ID:]))
    return rows[(indices % 1 == 0) & (indices >= 0) & (indices < FRAME_COUNT)]


def rescale(rows, scale, shift=(0, 0)):
    rows = rows.copy()
    rows[:, LEFT:SCORE] = rows[:, LEFT:SCORE] * np.tile(np.broadcast_to(scale, 2), 2) + (*shift, 0, 0)
    return rows


def write_scene(truth, detections, name="scene"):
    directory = write_mot_sequence(name, FRAME_COUNT, truth, detections)
    return write_files({"gt/labels.txt": "\n".join(CLASSES)}, directory)


def check_and_score(*paths, **settings):
    """Return the input warnings, and the recall and precision of the first recording."""
    dataset = Dataset.open(DatasetSettings(recordings=paths, **settings))
    warnings = dataset.run_sanity_checks()
    recording = dataset.load_recording(0)
    counts = DetectionMatches.from_boxes(
        recording.detections, recording.truth, recording.labelled_mask, 0.5
    ).count_overall()
    return warnings, counts.recalled_count / counts.truth_count, counts.true_positive_count / counts.detection_count


def corrupt_labels(rng, long_truth):
    truth = resample_frames(long_truth)
    match rng.integers(5):
        case 0:
            return resample_frames(long_truth, offset=rng.choice([-1, 1]) * rng.choice([1, 1, 2, 5, 17, 40]))
        case 1:
            return resample_frames(truth, stride=rng.integers(2, 13), offset=rng.integers(0, 3))
        case 2:
            return rescale(truth, rng.choice([1 / 3, 0.5, 0.9, 1.02, 1.25, 2], rng.integers(1, 3)))
        case 3:
            return truth[truth[:, FRAME] % rng.integers(2, 13) == 1]
    return rescale(resample_frames(truth, stride=rng.integers(1, 4), offset=rng.integers(1, 9)), rng.choice([0.5, 1.5]))


@pytest.mark.parametrize("seed", range(50))
def test_corrupted_labels_give_right_result_or_error(seed):
    rng = np.random.default_rng(seed)
    long_truth = simulate_truth(rng, rng.choice([1, 3, 6, 20]), rng.choice([0.3, 2, 6]), margin=40)
    truth = resample_frames(long_truth)
    detections = simulate_detections(rng, truth, rng.uniform(0.4, 1), rng.uniform(0, 3))
    warnings, *expected = check_and_score(write_scene(truth, detections, "clean"))
    assert warnings == []
    try:
        warnings, *actual = check_and_score(write_scene(corrupt_labels(rng, long_truth), detections))
    except InputError:
        return
    assert actual == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    ("corrupt", "expected_error"),
    [
        (lambda truth: resample_frames(truth, offset=1), r"frame offset of \+1 "),
        (lambda truth: resample_frames(truth, offset=-30), "frame offset of -30 "),
        (lambda truth: resample_frames(truth, stride=6), r"stride of 6 \(.*`frame_index=`"),
        (lambda truth: resample_frames(truth, stride=6, offset=20), r"stride of 6 and an offset of \+20 "),
        (lambda truth: truth[truth[:, FRAME] % 5 == 1], "single frames, at a stride of 5"),
        (lambda truth: rescale(truth, 0.5), r"scaled by 0\.50 x 0\.50 \(.*`labels_size=`"),
        (lambda truth: rescale(truth, (1.5, 2)), r"scaled by 1\.50 x 2\.00 \("),
        (lambda truth: rescale(truth, 0.5, (0, 140)), r"scaled by 0\.50 x 0\.50 and shifted by \(0, 1[34]\d\)"),
    ],
)
def test_misaligned_labels_are_named(corrupt, expected_error):
    rng = np.random.default_rng(0)
    truth = simulate_truth(rng)
    scene = write_scene(corrupt(truth), simulate_detections(rng, truth))
    with pytest.raises(InputError, match=f"^scene: .*{expected_error}.*`trust_inputs=`"):
        check_and_score(scene)
    assert len(check_and_score(scene, trust_inputs=True)[0]) >= 1


@pytest.mark.parametrize(("stride", "offset", "label_count"), [(7, 0, 18), (7, 1, 17), (2, 2, 59)])
def test_strided_labels_of_static_objects_are_rejected(stride, offset, label_count):
    truth = simulate_truth(np.random.default_rng(0), speed_px=0)
    with pytest.raises(InputError, match=f"frame {label_count} of 120.*stride of {stride} .*`frame_index=`"):
        check_and_score(write_scene(resample_frames(truth, stride, offset), truth))


def test_detections_of_every_third_frame_are_rejected():
    rng = np.random.default_rng(0)
    truth = simulate_truth(rng)
    with pytest.raises(InputError, match=r"stride of 0\.33"):
        check_and_score(write_scene(truth, resample_frames(simulate_detections(rng, truth), stride=3)))


def test_tracks_numbered_from_zero_are_rejected():
    truth = simulate_truth(np.random.default_rng(0))
    np.savetxt("tracks.txt", resample_frames(truth, offset=1), delimiter=",")
    with pytest.raises(InputError, match="the tracks of own clearly better at a frame offset of -1 "):
        check_and_score(write_scene(truth, truth), streams={"tracks": {"own": "tracks.txt"}})


def test_detections_stamped_whole_frames_late_require_latency():
    stamps_ns = bags.make_stamps_ns(22)
    boxes = [[((50 + index**2, 40, 20, 20), {"car": 1.0}, "1")] for index in range(20)]
    topics = {
        topic: (DETECTIONS, list(map(bags.serialize_detections, stamps_ns[delay:], boxes)))
        for topic, delay in (("/ground_truth", 0), ("/detections", 2))
    }
    bag = bags.write_bag(Path("bag"), topics)
    with pytest.raises(InputError, match=r"offset of \+2 .*add 0\.200 to `latency=`"):
        check_and_score(bag)
    assert check_and_score(bag, streams={"latency": 0.2}) == ([], 1, 1)


@pytest.mark.parametrize("before_labels", [None, 0])
def test_labels_of_exported_frames_require_frame_index(sysuq, before_labels):
    rng = np.random.default_rng(0)
    truth = simulate_truth(rng)
    np.savetxt("det.txt", simulate_detections(rng, truth, recall=1)[:, :CLASS], delimiter=",")
    video = write_video(Path("a.mkv"), [np.zeros((16, 16, 3), np.uint8)] * FRAME_COUNT, codec="ffv1")
    sysuq("frames", video, "frames", "--every", 6)
    content = {
        "categories": [{"id": 1, "name": "car"}],
        "images": [{"id": int(path.stem), "file_name": path.name} for path in Path("frames").glob("*.png")],
        "annotations": [
            {"image_id": int(row[FRAME]), "category_id": 1, "bbox": row[LEFT:SCORE].tolist()}
            for row in resample_frames(truth, stride=6)
        ],
    }
    write_files({"l.json": content})
    streams = {"labels": "l.json", "detections": "det.txt", "before_labels": before_labels}
    with pytest.raises(InputError, match="`frame_index=`"):
        check_and_score(video, streams=streams)
    assert check_and_score(video, streams=streams | {"frame_index": "frames/index.csv"})[:2] == ([], 1)


def renumber_classes(rows, class_ids):
    rows = rows.copy()
    rows[:, CLASS] = np.take(class_ids, rows[:, CLASS].astype(int) - 1)
    return rows


@pytest.mark.parametrize(("class_ids", "expected_pair"), [((2, 3, 1), "bus=car"), ((1, 3, 2), "person=bus")])
def test_renumbered_classes_are_named(class_ids, expected_pair):
    rng = np.random.default_rng(0)
    truth = simulate_truth(rng)
    with pytest.raises(InputError, match=f"{expected_pair}.*`class_map=`"):
        check_and_score(write_scene(truth, renumber_classes(simulate_detections(rng, truth), class_ids)))


def make_poor_detections(fault, rng, truth):
    detections = simulate_detections(rng, truth)
    match fault:
        case "merged_classes":
            return renumber_classes(detections, (1, 1, 1))
        case "random_classes":
            detections[:, CLASS] = rng.integers(1, 4, len(detections))
        case "biased":
            detections[:, LEFT] += 12
        case "loose":
            detections[:, LEFT:SCORE] += (-12, -12, 24, 24)
        case "blind_at_first":
            return detections[detections[:, FRAME] > FRAME_COUNT / 2]
        case "noisy":
            return simulate_detections(rng, truth, recall=0.2, noise_px=10, clutter_count=2000)
    return detections


@pytest.mark.parametrize("speed_px", [0, 3])
@pytest.mark.parametrize("fault", ["merged_classes", "random_classes", "biased", "loose", "blind_at_first", "noisy"])
def test_poor_detector_gets_no_warning(fault, speed_px):
    rng = np.random.default_rng(1)
    truth = simulate_truth(rng, speed_px=speed_px)
    assert check_and_score(write_scene(truth, make_poor_detections(fault, rng, truth)))[0] == []


def test_detector_that_misses_only_object_gets_no_warning():
    rng = np.random.default_rng(0)
    truth = simulate_truth(rng, object_count=1, speed_px=0)
    detections = truth.copy()
    detections[:, LEFT:WIDTH] += rng.normal(0, 150, (FRAME_COUNT, 2))
    warnings, recall, _ = check_and_score(write_scene(truth, detections))
    assert warnings == []
    assert recall < 0.05


def test_detector_that_confuses_classes_fails_with_confusion_matrix():
    scenes = []
    for seed in range(4):
        truth = simulate_truth(np.random.default_rng(seed), object_count=3)
        detections = renumber_classes(truth[truth[:, FRAME] > 20], (1, 1, 3))
        scenes.append(write_scene(truth, np.vstack((detections, [1, 1, 0, 0, 9, 9, 1, 3, 1])), f"scene{seed}"))
    results = evaluate(scenes, require="recall>0.9", designs=["naive"])
    assert (results.verdict, results.doubts) == ("fails", [])
    confusion = results.detector.confusion
    assert confusion.counts == {"bus": {"car": 400}, "car": {"car": 400}, "person": {"person": 400}}
    assert (confusion.misses, confusion.false_positives) == (dict.fromkeys(CLASSES, 80), {"person": 4})
    results.save("out")
    assert "<b>bus</b> boxes as <b>car</b>" in Path("out/report.html").read_text()


def test_labels_ignored_for_their_size_get_no_warning():
    truth = simulate_truth(np.random.default_rng(0))
    small = rescale(simulate_truth(np.random.default_rng(1)), (1, 0.2))
    small[:, SCORE] = 0
    assert check_and_score(write_scene(truth, truth), write_scene(small, truth[:1], "distant"))[0] == []


def test_real_labels_are_accepted_only_on_their_own_frames(data_directory):
    sequence = data_directory / "tracking/MOT17/MOT17-05-FRCNN"
    assert check_and_score(sequence)[0] == []
    rows = np.loadtxt(sequence / "gt/gt.txt", delimiter=",")
    np.savetxt("gt.txt", resample_frames(rows[rows[:, CLASS] == 1], stride=6), delimiter=",")
    with pytest.raises(InputError, match="stride of 6 "):
        check_and_score(sequence, streams={"labels": "gt.txt"})
