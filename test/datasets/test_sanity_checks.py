"""Output of real detectors, cameras and clocks is read correctly, or rejected with the option that corrects it."""

from pathlib import Path

import numpy as np
import pytest
from support import bags, models
from support.scenes import read_results, write_mot_sequence

from sysuq_ros import InputError, evaluate, read
from sysuq_ros.messages.definitions import DETECTIONS, IMAGE, YOLO_DETECTIONS

STAMPS_NS = bags.make_stamps_ns(20)
CAR_BOX = (40, 24, 16, 16)
NORMALIZED_CAR_BOX = np.divide(CAR_BOX, (128, 64, 128, 64))
DISTANT_BOX = (300, 300, 9, 9)


@pytest.fixture(autouse=True)
def working_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def car_model(working_directory):
    return models.save_bright_cell_detector("model.onnx", "car")


def make_box_topic(box=CAR_BOX, class_name="car", score=0.9, stamps_ns=STAMPS_NS, **options):
    boxes = [(box, {class_name: score}, "1")]
    return DETECTIONS, [bags.serialize_detections(stamp_ns, boxes, **options) for stamp_ns in stamps_ns]


def make_image_topic(encoding="rgb8", dtype=np.uint8, gain=1, channel_count=3):
    pixels = np.full((64, 128, channel_count), 40, dtype)
    pixels[16:32, 32:48] = 200
    return IMAGE, [bags.serialize_image(stamp_ns, pixels * dtype(gain), encoding) for stamp_ns in STAMPS_NS]


def write_labelled_bag(topics):
    return bags.write_bag(Path("bag"), {"/ground_truth": make_box_topic()} | topics)


def evaluate_bag(**options):
    return evaluate("bag", sweep=False, designs=["naive"], **options)


def assert_rejected(pattern, **options):
    with pytest.raises(InputError, match=pattern) as error_info:
        evaluate_bag(**options)
    assert len(str(error_info.value).splitlines()) == 1


def assert_perfect_detector(results):
    assert (results.detector.ap, results.detector.precision, results.doubts) == (1, 1, [])


@pytest.mark.parametrize(
    ("fit", "box"),
    [
        ("letterbox", (100, 140, 40, 40)),
        ("corner", (100, 60, 40, 40)),
        ("stretch", (100, 120, 40, 80)),
        ("crop", (40, 120, 80, 80)),
    ],
)
def test_boxes_in_network_pixels_require_detections_size(fit, box):
    write_labelled_bag({"/image": make_image_topic(), "/detections": make_box_topic(box)})
    assert_rejected("`detections_size=`")
    assert_rejected("`detections_fit=`", detections_size="320x320")
    results = evaluate_bag(detections_size="320x320", detections_fit=fit)
    assert_perfect_detector(results)
    (recording,) = results.recordings
    assert tuple(recording.image_size) == (128, 64)
    assert recording.used == {
        "images": "/image",
        "detections": "/detections, from 320 x 320 pixels",
        "ground truth": "/ground_truth",
    }


def test_evaluate_command_names_flag_for_mismatched_boxes(sysuq):
    bag = write_labelled_bag({"/detections": make_box_topic(DISTANT_BOX)})
    sysuq("evaluate", bag, "-o", "out", error="--detections-size")


def test_trust_inputs_turns_mismatch_into_warning(sysuq):
    bag = write_labelled_bag({"/detections": make_box_topic(DISTANT_BOX)})
    output = " ".join(sysuq("evaluate", bag, "-o", "out", "--trust-inputs").out.split())
    assert output.index("Warning: bag: its confident boxes match almost no label") < output.index("Requirement")
    assert read_results()["detector"]["recall"] == 0


def test_normalized_boxes_require_their_sizes():
    topic = make_box_topic(NORMALIZED_CAR_BOX)
    write_labelled_bag({"/detections": topic, "/ground_truth": topic})
    assert_rejected("`detections_size=` 1x1")
    assert_rejected("`image_size=`", detections_size="1x1")
    assert_rejected("`labels_size=` 1x1", detections_size="1x1", image_size="128x64")
    results = evaluate_bag(detections_size="1x1", image_size="128x64", labels_size="1x1")
    assert results.trackers["naive"].miss_rate < 0.2


def test_normalized_boxes_are_detected_despite_non_finite_box(sysuq):
    _, messages = make_box_topic(NORMALIZED_CAR_BOX)
    messages[0] = bags.serialize_detections(STAMPS_NS[0], [((np.nan, 0, 1, 1), {"car": 1}, "1")])
    bag = bags.write_bag(Path("bag"), {"/detections": (DETECTIONS, messages)})
    sysuq("track", bag, "--tracker", "naive", "-o", "tracks.txt", error="--detections-size 1x1")


@pytest.mark.parametrize("class_id", ["2", "\x02"])
def test_classes_option_names_class_indices(class_id):
    write_labelled_bag({"/detections": make_box_topic(class_name=class_id)})
    assert_perfect_detector(evaluate_bag(classes=["person", "bicycle", "car"]))


def test_yolo_ros_reader_skips_masks_and_keypoints():
    def make_detection(centre_x, point_count):
        return {
            "class_id": 2,
            "class_name": "car",
            "score": 0.9,
            "id": "7" * point_count,
            "bbox": {"center": {"position": {"x": centre_x, "y": 24}}, "size": {"x": 16, "y": 16}},
            "bbox3d": {"frame_id": "base"[:point_count]},
            "mask": {"data": [{"x": 1}] * point_count},
            "keypoints": {"data": [{"id": 1}] * point_count},
            "keypoints3d": {"data": [{"id": 1}] * point_count},
        }

    message_type = YOLO_DETECTIONS[0]
    messages = []
    for index, stamp_ns in enumerate(STAMPS_NS):
        detections = [make_detection(90, index % 4), make_detection(40, 0)]
        messages.append(
            bags.serialize_message("humble", message_type, stamp_ns, little_endian=index % 2, detections=detections)
        )
    write_labelled_bag({"/yolo/detections": (message_type, messages), "/yolo/tracking": (message_type, messages[:1])})
    detector = evaluate_bag().detector
    assert (detector.recall, detector.precision) == (1, 0.5)
    expected_boxes = [[82.0, 16.0, 98.0, 32.0], [32.0, 16.0, 48.0, 32.0]]
    assert [frame.detections.boxes.tolist() for frame in read("bag")] == [expected_boxes] * len(STAMPS_NS)


def test_converted_noetic_bag_keeps_integer_class_ids(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(bags.LAYOUTS, "converted", bags.LAYOUTS["noetic"])
        topic = make_box_topic(class_name=3, layout="converted")
    write_labelled_bag({"/detections": topic})
    assert_perfect_detector(evaluate_bag(class_map={"3": "car"}))


def test_camera_selection_skips_depth_topic(car_model):
    depth_topic = make_image_topic("16UC1", np.uint16, 256, channel_count=1)
    write_labelled_bag({"/camera/depth/image": depth_topic, "/depth_camera/colour": make_image_topic("8UC3")})
    results = evaluate_bag(model=car_model)
    assert_perfect_detector(results)
    assert results.recordings[0].used["images"] == "/depth_camera/colour"


def test_depth_only_bag_requires_images_option(car_model):
    write_labelled_bag({"/image": make_image_topic("16UC1", np.uint16, 256, channel_count=1)})
    assert_rejected("`images=`", model=car_model)


def test_twelve_bit_images_warn_until_bit_depth_is_set(car_model):
    write_labelled_bag({"/image": make_image_topic("mono16", np.uint16, 16, channel_count=1)})
    (warning,) = evaluate_bag(model=car_model).doubts
    assert "`bit_depth=`" in warning
    assert_perfect_detector(evaluate_bag(model=car_model, bit_depth=12))


def test_two_cameras_on_one_topic_require_frame_id():
    right_stamps_ns = [stamp_ns + 31_000_000 for stamp_ns in STAMPS_NS]
    _, right_messages = make_box_topic(DISTANT_BOX, stamps_ns=right_stamps_ns, frame_id="right")
    messages = [message for pair in zip(make_box_topic()[1], right_messages, strict=True) for message in pair]
    write_labelled_bag({"/detections": (DETECTIONS, messages)})
    assert_rejected("camera, right.*`frame_id=`")
    assert_perfect_detector(evaluate_bag(frame_id="camera"))


def test_late_stamps_require_latency():
    delays_ns = np.random.default_rng(0).integers(18, 45, len(STAMPS_NS)) * 1_000_000
    write_labelled_bag({"/detections": make_box_topic(stamps_ns=(STAMPS_NS + delays_ns).tolist())})
    assert_rejected("`latency=`")
    assert_perfect_detector(evaluate_bag(latency=0.03))


def test_outlier_stamp_drops_only_its_message():
    stamps_ns = [stamp_ns + 40_000_000 * (index == 9) for index, stamp_ns in enumerate(STAMPS_NS)]
    write_labelled_bag({"/detections": make_box_topic(stamps_ns=stamps_ns)})
    results = evaluate_bag()
    assert results.detector.detections == 19
    assert results.recordings[0].notes[0].startswith("1 of 20 labelled frames")


def evaluate_slow_detector(frame_indices, sends_empty_messages):
    """Evaluate a detector that publishes only for `frame_indices` of 150 labelled frames at 30 Hz."""
    stamps_ns = [STAMPS_NS[0] + index * 10**9 // 30 for index in range(150)]
    _, messages = make_box_topic(stamps_ns=[stamps_ns[index] for index in frame_indices], score=1.0)
    if sends_empty_messages:
        messages.insert(0, bags.serialize_detections(stamps_ns[0] - 10**8, []))
    write_labelled_bag({"/ground_truth": make_box_topic(stamps_ns=stamps_ns), "/detections": (DETECTIONS, messages)})
    return evaluate("bag", designs=["baseline"])


@pytest.mark.parametrize("sends_empty_messages", [False, True])
def test_slow_detector_is_scored_on_its_own_frames(sends_empty_messages):
    results = evaluate_slow_detector(range(0, 150, 3), sends_empty_messages)
    assert results.detector.recall == 1
    assert results.trackers["baseline"].miss_rate == 6 / 150  # the third message confirms the track


@pytest.mark.parametrize("sends_empty_messages", [False, True])
def test_stalled_detector_misses_objects_during_stall(sends_empty_messages):
    results = evaluate_slow_detector([*range(0, 61, 3), *range(120, 150, 3)], sends_empty_messages)
    assert results.detector.recall == (63 + 30) / 150  # each of 31 messages stands for three frames
    assert results.trackers["baseline"].miss_rate > 0.35


def write_sequences(make_truth_rows, frame_count=40):
    """Write twelve distinct MOT sequences. `make_truth_rows` takes a frame number, from 1."""
    frame_numbers = range(1, frame_count + 1)
    detections = [[frame_number, -1, 10, 10, 20, 20, 1] for frame_number in frame_numbers]
    rows = [row for frame_number in frame_numbers for row in make_truth_rows(frame_number)]
    return [
        write_mot_sequence(
            f"scene{index}", frame_count, [[*row[:2], row[2] + index / 10, *row[3:]] for row in rows], detections
        )
        for index in range(12)
    ]


@pytest.mark.parametrize(
    ("make_truth_rows", "expected_warning"),
    [
        (
            lambda frame: [[frame, index, 10 + 50 * index, 10, 20, 20, index == 0, 1, 1] for index in range(3)],
            "80 of its 120 labels",
        ),
        (lambda frame: [[frame, 1, 10, 10, 20, 20, 1, 1, 1]] * (frame <= 25), "last 15 frames"),
    ],
    ids=["mostly_ignored", "unfinished"],
)
def test_suspect_labels_pass_only_with_trust_inputs(make_truth_rows, expected_warning):
    sequences = write_sequences(make_truth_rows)
    results = evaluate(sequences, require=["recall>0.5"], designs=["naive"])
    assert results.verdict == "undecided"
    assert expected_warning in results.doubts[0]
    assert evaluate(sequences, require=["recall>0.5"], designs=["naive"], trust_inputs=True).verdict == "holds"


def test_evaluate_command_reports_suspect_labels_as_undecided(sysuq):
    sequences = write_sequences(lambda frame: [[frame, 1, 10, 10, 20, 20, 1, 1, 1]] * (frame <= 25))
    sysuq("evaluate", *sequences, "--require", "recall>0.5", "-o", "out", status=3)
    assert "may have been misread" in Path("out/report.html").read_text()


def test_one_confused_class_is_a_result():
    boxes = [(CAR_BOX, {"car": 1}, "1"), ((90, 24, 9, 9), {"bus": 1}, "2")]
    truth_topic = DETECTIONS, [bags.serialize_detections(stamp_ns, boxes) for stamp_ns in STAMPS_NS]
    write_labelled_bag({"/ground_truth": truth_topic, "/detections": make_box_topic(class_name="bus")})
    results = evaluate_bag()
    assert (results.doubts, results.detector.confusion.counts) == ([], {"car": {"bus": len(STAMPS_NS)}})


@pytest.mark.parametrize(
    ("command", "output_path"),
    [
        ("track scene --tracker naive", "scene/det/det.txt"),
        ("track scene --tracker naive", "scene/gt/gt.txt"),
        ("track scene --tracker naive", "link.txt"),
        ("calibrate bag --model model.onnx", "bag/bag.db3"),
        ("calibrate bag --model model.onnx", "bag/metadata.yaml"),
        ("calibrate bag --model model.onnx --channels scores", "model.onnx"),
        ("spec runs.csv --threshold 1 --alpha 0.1", "runs.csv"),
    ],
)
def test_command_never_overwrites_input(sysuq, car_model, command, output_path):
    write_mot_sequence("scene", 3, [[1, 1, 0, 0, 9, 9, 1, 1, 1]], [[1, -1, 0, 0, 9, 9, 1]])
    write_labelled_bag({"/image": make_image_topic()})
    Path("link.txt").symlink_to("scene/det/det.txt")
    Path("runs.csv").write_text("cost,l\n1,2\n")
    expected_contents = {file: file.read_bytes() for file in Path().rglob("*.*")}
    sysuq(*command.split(), "-o", output_path, "--overwrite", error=output_path)
    assert {file: file.read_bytes() for file in Path().rglob("*.*")} == expected_contents
