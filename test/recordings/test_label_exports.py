"""What each labelling tool means by its export: the labelled frames, their numbers, the shapes and the class ids."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from support.labels import (
    CAR,
    CORNERS,
    YOLO_CAR,
    list_truth,
    make_coco,
    read_boxes,
    write_files,
    write_images,
    write_zip,
)
from support.videos import write_video

from sysuq_ros import InputError, evaluate, read
from sysuq_ros.core.boxes import rotate_boxes
from sysuq_ros.recordings.labels.class_numbering import COCO_IDS
from sysuq_ros.recordings.reader import open_source
from sysuq_ros.recordings.source import ReaderSettings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def image_directory(temporary_working_directory):
    write_images()


def open_truth(labels):
    return open_source(Path("images"), ReaderSettings(labels=labels)).truth


# CVAT


def format_cvat_image(shapes):
    return f'<annotations><image id="0" name="a.jpg" width="200" height="100">{shapes}</image></annotations>'


def format_cvat_video(*tracks, step=1):
    """Return a task of the frames 0 to 7. Each track maps frames to whether it is outside there."""
    task = f"<start_frame>0</start_frame><stop_frame>7</stop_frame><frame_filter>step={step}</frame_filter>"
    elements = [
        f'<track id="{track_id}" label="car">'
        + "".join(
            f'<box frame="{frame}" outside="{is_outside}" xtl="10" ytl="20" xbr="50" ybr="30"/>'
            for frame, is_outside in track.items()
        )
        + "</track>"
        for track_id, track in enumerate(tracks)
    ]
    return f"<annotations><meta><task>{task}</task></meta>{''.join(elements)}</annotations>"


@pytest.mark.parametrize(
    ("tracks", "step", "expected_counts"),
    [
        pytest.param([{0: 0, 1: 0, 4: 0, 5: 1}], 1, [1, 1, None, None, 1, 0, 0, 0], id="gap"),
        pytest.param([{0: 0, 1: 1, 4: 0, 5: 1}], 1, [1, 0, 0, 0, 1, 0, 0, 0], id="outside"),
        pytest.param([{3: 0, 4: 0, 5: 0}], 1, [0, 0, 0, 1, 1, 1, None, None], id="end_of_task"),
        pytest.param([{0: 0, 2: 0, 6: 0}], 2, [1, None, 1, None, None, None, 1, None], id="step"),
        pytest.param([{0: 0, 3: 1}, {1: 0, 2: 1}], 1, [1, 1, None, 0, 0, 0, 0, 0], id="frame_with_box"),
    ],
)
def test_cvat_deleted_frames_are_unlabelled(tracks, step, expected_counts):
    write_images([f"{letter}.jpg" for letter in "defgh"])
    frames = read_boxes("l.xml", format_cvat_video(*tracks, step=step))
    assert [None if boxes is None else len(boxes) for boxes in frames] == expected_counts


@pytest.mark.parametrize(
    ("second_shape", "expected"),
    [
        pytest.param('<polygon label="car" group_id="1" points="40,25;50,30;45,30"/>', [CAR], id="polygons"),
        pytest.param('<box label="car" group_id="1" xtl="10" ytl="20" xbr="50" ybr="30"/>', [CAR], id="box_wins"),
        pytest.param(
            '<box label="bus" group_id="1" xtl="10" ytl="20" xbr="50" ybr="30"/>',
            [("car", [10, 20, 20, 25], -1), ("bus", CORNERS, -1)],
            id="other_label",
        ),
    ],
)
def test_cvat_group_is_one_object(second_shape, expected):
    first_shape = '<polygon label="car" group_id="1" points="10,20;20,20;20,25"/>'
    assert read_boxes("l.xml", format_cvat_image(first_shape + second_shape))[0] == expected


def test_cvat_mask_bounds_match_opencv():
    rng = np.random.default_rng(0)
    masks = [mask for mask in rng.random((60, 6, 9)) < rng.uniform(0.02, 0.3, (60, 1, 1)) if mask.any()]
    shapes = ""
    for mask in masks:
        edges = np.flatnonzero(np.diff(mask.ravel(), prepend=False))
        runs = ", ".join(map(str, np.diff([0, *edges, mask.size])))
        shapes += f'<mask label="car" rle="{runs}" left="20" top="10" width="9" height="6"/>'
    rectangles = [cv2.boundingRect(mask.astype(np.uint8)) for mask in masks]
    expected = [[20 + x, 10 + y, 20 + x + width, 10 + y + height] for x, y, width, height in rectangles]
    assert [corners for _, corners, _ in read_boxes("l.xml", format_cvat_image(shapes))[0]] == expected


# Rotated boxes


def format_voc(*objects, database="Unknown", filename="a.jpg"):
    size = "<size><width>200</width><height>100</height></size>"
    elements = "".join(f"<object><name>car</name>{content}</object>" for content in objects)
    source = f"<source><database>{database}</database></source>"
    return f"<annotation><filename>{filename}</filename>{source}{size}{elements}</annotation>"


def make_label_studio_task(*results):
    size = {"original_width": 200, "original_height": 100}
    return [{"id": 1, "data": {"image": "a.jpg"}, "annotations": [{"result": [size | item for item in results]}]}]


VERTICES = cv2.boxPoints(((100, 50), (60, 20), 30))[[1, 2, 3, 0]].astype(float)  # clockwise from the top left
VOC_BOX = "<bndbox><xmin>10</xmin><ymin>20</ymin><xmax>50</xmax><ymax>30</ymax></bndbox>"
ROTATED_BOX_FILES = {
    "cvat": {"l.xml": format_cvat_image('<box label="car" xtl="70" ytl="40" xbr="130" ybr="60" rotation="30"/>')},
    "coco": {"l.json": make_coco({"bbox": [70, 40, 60, 20], "attributes": {"rotation": 30}})},
    "label_studio": {
        "l.json": make_label_studio_task(
            {
                "type": "rectanglelabels",
                "value": {"x": VERTICES[0, 0] / 2, "y": VERTICES[0, 1], "width": 30, "height": 20, "rotation": 30}
                | {"rectanglelabels": ["car"]},
            }
        )
    },
    "voc": {
        "a.xml": format_voc("<robndbox><cx>100</cx><cy>50</cy><w>60</w><h>20</h><angle>0.523599</angle></robndbox>")
    },
    "yolo": {"a.txt": "0 " + " ".join(map(str, (VERTICES / (200, 100)).ravel()))},
}


@pytest.mark.parametrize("format_name", ROTATED_BOX_FILES)
def test_rotated_box_keeps_its_rotation(format_name):
    boxes = open_truth(write_files(ROTATED_BOX_FILES[format_name], "export")).boxes
    np.testing.assert_allclose(boxes.corners, [[*VERTICES.min(axis=0), *VERTICES.max(axis=0)]], atol=1e-3)
    _, expected_offsets = rotate_boxes(np.array([[100.0, 50, 60, 20]]), np.radians([30]))
    np.testing.assert_allclose(boxes.vertex_offsets, expected_offsets, atol=1e-4)


def test_yolo_trapezoid_becomes_its_bounding_box():
    boxes = open_truth(write_files({"a.txt": "0 .1 .2 .2 .2 .25 .3 .05 .3"}, "export")).boxes
    assert (boxes.corners.tolist(), boxes.vertex_offsets) == ([CORNERS], None)


# Label Studio, Pascal VOC, COCO and VisDrone


def make_region_result(result_type, **value):
    return {"id": "r1", "type": result_type, "value": {"x": 5, "y": 20, "width": 20, "height": 10} | value}


@pytest.mark.filterwarnings("error::UserWarning")
def test_label_studio_region_with_attributes_is_one_object():
    task = make_label_studio_task(
        make_region_result("labels", labels=["parked"]),
        make_region_result("rectanglelabels", rectanglelabels=["car"]),
        make_region_result("choices", choices=["red"]),
    )
    assert read_boxes("l.json", task)[0] == [CAR]


def test_label_studio_rejects_region_with_two_classes():
    results = [make_region_result("labels", labels=[name]) for name in ("car", "parked")]
    with pytest.raises(InputError, match=r"region r1.*car and parked"):
        read_boxes("l.json", make_label_studio_task(make_region_result("rectangle"), *results))


@pytest.mark.parametrize("is_archive", [False, True])
def test_voc_export_labels_images_that_have_a_file(is_archive):
    part = "<part><name>wheel</name><bndbox><xmin>1</xmin><ymin>2</ymin><xmax>3</xmax><ymax>4</ymax></bndbox></part>"
    track = "<attributes><attribute><name>track_id</name><value>3</value></attribute></attributes>"
    members = {
        "labelmap.txt": "# label:color_rgb:parts:actions\ncar:1,2,3::\n",
        "ImageSets/Main/default.txt": "a\nc\n",
        "Annotations/a.xml": format_voc(
            part + VOC_BOX + track, "<difficult>1</difficult>" + VOC_BOX, filename="old.jpg"
        ),
        "Annotations/c.xml": format_voc(),
    }
    path = write_zip(members) if is_archive else write_files(members, "export")
    assert read_boxes(path) == [[("car", CORNERS, 3), ("ignore", CORNERS, -1)], None, []]


def test_voc_challenge_counts_pixels_from_one():
    content = format_voc(VOC_BOX, database="The VOC2007 Database", filename="b.jpg")
    assert read_boxes("l.xml", content) == [None, [("car", [9, 19, 50, 30], -1)], None]


def test_voc_rejects_object_without_box():
    with pytest.raises(InputError, match=r"a\.xml.*xmin"):
        read_boxes("a.xml", format_voc("<polygon/>"))


@pytest.mark.parametrize("segmentation", [None, [], [[]]])
def test_coco_runway_without_polygon_is_an_object(segmentation):
    content = make_coco({"segmentation": segmentation}) | {"categories": [{"id": 1, "name": "runway"}]}
    assert read_boxes("l.json", content)[0] == [("runway", CORNERS, -1)]


def test_class_without_name_is_rejected():
    with pytest.raises(InputError, match="category 1 has no name"):
        read_boxes("l.json", make_coco({}) | {"categories": [{"id": 1, "name": None}]})
    with pytest.raises(InputError, match="class 0 in `names` has no name"):
        read_boxes(write_files({"data.yaml": "names:\n  0:\n", "a.txt": YOLO_CAR}, "export"))


def test_coco_polygons_give_missing_box():
    fields = {"bbox": [], "segmentation": [[10, 20, 20, 20, 20, 25], [40, 25, 50, 30, 45, 30]]}
    assert read_boxes("l.json", make_coco(fields))[0] == [CAR]


def test_visdrone_without_occlusion_requires_label_format():
    text = "1,1,10,20,40,10,1,4,0,\n1,2,100,20,40,10,1,11,0,\n"
    with pytest.raises(InputError, match="`label_format=` visdrone or mot"):
        read_boxes("l.txt", text)
    assert [name for name, _, _ in read_boxes("l.txt", label_format="visdrone")[0]] == ["car", "ignore"]


def test_visdrone_ignores_objects_half_in_union_of_regions():
    rng = np.random.default_rng(0)
    regions, objects = (
        np.hstack((rng.integers(0, 60, (count, 2)), rng.integers(5, 40, (count, 2)))) for count in (6, 60)
    )
    union = np.zeros((100, 100))
    for left, top, width, height in regions:
        union[top : top + height, left : left + width] = 1
    expected = [
        "ignore" if union[y : y + height, x : x + width].mean() >= 0.5 else "car" for x, y, width, height in objects
    ]
    rows = [[*box, 0, 0, 0, 0] for box in regions] + [[*box, 1, 4, 0, 0] for box in objects]
    write_files({"a.txt": "\n".join(",".join(map(str, row)) for row in rows), "b.txt": ""}, "export")
    assert [name for name, _, _ in read_boxes("export")[0][len(regions) :]] == expected
    assert 10 < expected.count("ignore") < 50


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        ({"l.json": make_coco({})}, True),
        ({"a.txt": YOLO_CAR}, True),
        ({"gt.txt": ""}, False),
        ({"l.xml": format_cvat_video().replace(">7<", ">2<")}, False),
    ],
)
def test_only_listed_images_are_stated_to_be_empty(contents, expected):
    assert open_truth(write_files(contents, "export")).states_empty_frames == expected


# YOLO exports

DARKNET_EXPORT = {
    "obj.names": "car\n",
    "Validation.txt": "data/obj_Validation_data/frame_000000.png\ndata/obj_Validation_data/frame_000002.png\n",
    "obj_Validation_data/frame_000000.txt": YOLO_CAR,
    "obj_Validation_data/frame_000002.txt": "",
}
ULTRALYTICS_EXPORT = {  # it has no file for a frame without objects
    "data.yaml": "Validation: Validation.txt\nnames:\n  0: car\npath: .\n",
    "Validation.txt": "data/images/Validation/frame_000000.png\ndata/images/Validation/frame_000002.png\n",
    "labels/Validation/frame_000000.txt": YOLO_CAR,
}


@pytest.mark.parametrize(
    ("members", "subdirectory"),
    [
        (DARKNET_EXPORT, None),
        (DARKNET_EXPORT, ""),
        (DARKNET_EXPORT, "obj_Validation_data"),
        (ULTRALYTICS_EXPORT, None),
        (ULTRALYTICS_EXPORT, ""),
        (ULTRALYTICS_EXPORT, "labels"),
        (ULTRALYTICS_EXPORT, "labels/Validation"),
    ],
)
def test_yolo_export_labels_only_listed_frames(members, subdirectory):
    video = write_video(Path("a.mkv"), [np.zeros((100, 200, 3), np.uint8)] * 4, codec="ffv1")
    path = write_zip(members) if subdirectory is None else write_files(members, "export") / subdirectory
    assert list_truth(read(video, labels=path)) == [[CAR], None, [], None]


@pytest.mark.parametrize(
    "members",
    [
        pytest.param({"images/a.jpg": "", "images/b.jpg": ""}, id="own_images"),
        pytest.param({"notes.json": "{}", "labels/b.txt": ""}, id="label_studio"),
        pytest.param({"train.txt": "a.jpg\nb.jpg\nother.jpg", ".ipynb_checkpoints/a.txt": "x"}, id="list"),
    ],
)
def test_yolo_export_leaves_other_images_unlabelled(members):
    write_files({"classes.txt": "car", "labels/a.txt": YOLO_CAR} | members, "export")
    assert read_boxes("export") == [[CAR], [], None]


def test_yolo_reads_roboflow_darknet_class_list():
    assert read_boxes(write_files({"_darknet.labels": "car", "a.txt": YOLO_CAR}, "export"))[0] == [CAR]


@pytest.mark.parametrize(
    ("config", "row", "track_id"),
    [
        ("", YOLO_CAR + " 7", 7),
        ("", "0 .05 .2 .25 .2 .1 .3 7", 7),
        ("kpt_shape: [2, 2]", YOLO_CAR + " .1 .2 .2 .3", -1),
        ("kpt_shape: [1, 3]", YOLO_CAR + " .1 .2 2", -1),
        ("kpt_shape: [1, 3]", YOLO_CAR + " .1 .2 2 7", 7),
    ],
)
def test_yolo_row_may_have_keypoints_and_track_id(config, row, track_id):
    write_files({"data.yaml": f"names: [car]\n{config}", "valid/labels/a.txt": row}, "export")
    assert read_boxes("export/valid/labels")[0] == [("car", CORNERS, track_id)]


# YOLO datasets


@pytest.mark.parametrize(
    ("config", "line"),
    [
        ("val: list.txt", "./images/a.jpg"),
        ("val: list.txt", "data/images/a.jpg"),
        ("val: list.txt", "set/images/a.jpg"),
        ("validation: images", ""),
        ("path: set/images\nval: .", ""),
    ],
)
def test_yolo_dataset_resolves_paths(config, line):
    write_images(["a.jpg"], "set/images")
    write_files({"data.yaml": f"names: [car]\n{config}", "list.txt": line, "labels/a.txt": YOLO_CAR}, "set")
    assert list_truth(read("set/data.yaml")) == [[CAR]]


def test_yolo_dataset_rejects_missing_listed_image():
    write_files({"data.yaml": "names: [car]\nval: list.txt", "list.txt": "images/a.jpg\nimages/z.jpg"})
    with pytest.raises(InputError, match=r"list\.txt, line 2: images/z\.jpg"):
        read("data.yaml")


def test_yolo_dataset_finds_the_images_that_ultralytics_finds():
    write_images(["a.jpg"], "set/images/val")
    write_images(["a.jpg"], "set/images/val/.ipynb_checkpoints")
    write_images(["b.jpg"], "elsewhere")
    Path("set/images/val/linked").symlink_to(Path("elsewhere").absolute())
    Path("set/images/val/cycle").symlink_to(".")
    Path("set/split").symlink_to("images/val")
    labels = {"labels/val/a.txt": YOLO_CAR, "labels/val/linked/b.txt": YOLO_CAR}
    write_files({"data.yaml": "names: [car]\nval: split", "images/val/c.avif": ""} | labels, "set")
    with pytest.warns(UserWarning, match=r"1 images such as c\.avif"):
        assert list_truth(read("set/data.yaml")) == [[CAR], [CAR]]


# Frame numbers and class ids


def find_labelled_image(frame_number, first_name, **options):
    """Return the index of the image, of four with consecutive numeric names, that gets a box of `frame_number`."""
    write_images([f"{first_name + index:06d}.jpg" for index in range(4)], "numbered")
    write_files({"gt.txt": f"{frame_number},1,10,20,40,10,1,1,1\n", "labels.txt": "car"}, "gt")
    return [bool(boxes) for boxes in read_boxes("gt/gt.txt", recording="numbered", **options)].index(True)


@pytest.mark.parametrize(
    ("frame_number", "first_name", "label_format", "expected_index"),
    [(2, 1, None, 1), (0, 0, None, 0), (102, 100, None, 2), (2, 100, None, 1), (2, 0, "mot", 1), (2, 0, "cvat_mot", 2)],
)
def test_mot_frame_number_is_position_or_file_name(frame_number, first_name, label_format, expected_index):
    assert find_labelled_image(frame_number, first_name, label_format=label_format) == expected_index


def test_mot_frame_number_with_two_readings_requires_label_format():
    with pytest.raises(InputError, match=r"000001\.jpg by position.*000002\.jpg by name.*`label_format=`"):
        find_labelled_image(2, 0)


def read_result_classes(labels, *results):
    """Return the class names of each image's detections, for COCO results with the fields in `results`."""
    write_files({"results.json": [{"bbox": [10, 20, 40, 10], "score": 1} | result for result in results]})
    frames = read("images", labels=labels, detections="results.json", frame_rate=10)
    return [[frame.detections.classes[label] for label in frame.detections.labels] for frame in frames]


@pytest.mark.parametrize(
    ("categories", "expected"),
    [
        pytest.param([(1, "car", ""), (2, "bus", "")], "car", id="from_one"),
        pytest.param([(0, "car", ""), (1, "bus", "")], "car", id="from_zero"),
        pytest.param([(0, "vehicles", "none"), (1, "car", "vehicles")], "car", id="roboflow"),
    ],
)
def test_ultralytics_results_join_by_file_name_and_count_from_one(categories, expected):
    categories = [dict(zip(("id", "name", "supercategory"), category, strict=True)) for category in categories]
    write_files({"l.json": make_coco({}) | {"categories": categories}})
    assert read_result_classes("l.json", {"image_id": 4, "file_name": "b.jpg", "category_id": 1}) == [
        [],
        [expected],
        [],
    ]


@pytest.mark.parametrize(
    ("category_ids", "expected"),
    [
        ([13, 90], ["stop sign", "toothbrush"]),
        ([12, 80], ["stop sign", "toothbrush"]),
        ([0, 11], ["person", "stop sign"]),
        ([1, 13], ["1", "13"]),  # several numberings fit
    ],
)
def test_results_may_use_coco_ids_for_its_80_classes(category_ids, expected):
    names = {index: f"class{index}" for index in range(len(COCO_IDS))} | {
        0: "person",
        11: "stop sign",
        79: "toothbrush",
    }
    write_files({"classes.txt": "\n".join(names.values()), "a.txt": YOLO_CAR}, "export")
    results = ({"image_id": "a", "category_id": category_id} for category_id in category_ids)
    assert read_result_classes("export", *results)[0] == expected


def evaluate_class_column(detection_ids, track_ids=(1, 2), **options):
    """Evaluate a car and a bus, whose detections and tracks have the given class ids."""

    def format_rows(class_ids, last_columns):
        rows = enumerate(class_ids, 1)
        return "".join(f"1,{index},{60 * index},20,40,10,1,{class_id},{last_columns}\n" for index, class_id in rows)

    files = {"gt/gt.txt": format_rows((1, 2), "1"), "gt/labels.txt": "car\nbus\n"}
    write_files(files | {"det.txt": format_rows(detection_ids, "-1,-1"), "tracks.txt": format_rows(track_ids, "-1")})
    results = evaluate(
        "images",
        frame_rate=10,
        labels="gt/gt.txt",
        detections="det.txt",
        tracks={"own": "tracks.txt"},
        designs=["naive"],
        **options,
    )
    return results.detector.recall, 1 - results.trackers["own"].miss_rate


@pytest.mark.parametrize(
    ("class_ids", "options", "expected_recall"),
    [
        ((1, 2), {}, 1),
        ((2, 1), {}, 0),
        ((1, 1), {}, 0.5),
        ((-1, -1), {}, 1),
        ((0, 1), {"classes": ["car", "bus"]}, 1),
        ((2, 1), {"class_map": {"2": "car", "1": "bus"}}, 1),
    ],
)
def test_mot_class_column_is_scored(class_ids, options, expected_recall):
    assert evaluate_class_column(class_ids, class_ids, **options) == (expected_recall, expected_recall)


@pytest.mark.parametrize(("detection_ids", "track_ids"), [((0, 1), (1, 2)), ((1, 2), (0, 1))])
def test_mot_class_ids_outside_labels_require_class_map(detection_ids, track_ids):
    with pytest.raises(InputError, match="`class_map=`"):
        evaluate_class_column(detection_ids, track_ids)


@pytest.mark.parametrize(("last_columns", "expected_count"), [("0,-1", 2), ("-1,-1,-1", 2), ("1,0.5", 1)])
def test_track_file_drops_zero_flags_only_in_ground_truth_layout(last_columns, expected_count):
    write_files({"tracks.txt": "".join(f"{1 + flag},1,10,20,40,10,{flag},{last_columns}\n" for flag in (0, 1))})
    stream = open_source(Path("images"), ReaderSettings(tracks={"own": "tracks.txt"})).tracks["own"]
    assert (len(stream.boxes), len(stream.warnings)) == (expected_count, 2 - expected_count)
