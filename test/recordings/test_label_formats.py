"""The fields of each label format, compared with precomputed boxes."""

import json
import zipfile
from pathlib import Path

import PIL.Image
import pytest
from support.labels import CAR, CORNERS, make_coco, read_boxes, write_images, write_zip

from sysuq_ros import InputError, evaluate, read
from sysuq_ros.recordings.labels import files as label_files
from sysuq_ros.recordings.reader import open_source
from sysuq_ros.recordings.source import ReaderSettings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CVAT_IMAGES = """<?xml version="1.0" encoding="utf-8"?>
<annotations><version>1.1</version>
<image id="0" name="task/b.jpg" width="200" height="100">
  <box label="car" xtl="10" ytl="20" xbr="50" ybr="30" occluded="1"/>
  <box label="car" xtl="10" ytl="20" xbr="50" ybr="30" rotation="270.00"/>
  <box label="car" xtl="10" ytl="20" xbr="50" ybr="30"><attribute name="ignored">true</attribute></box>
  <polygon label="car" points="10,25;30,20;50,30"/>
  <mask label="car" rle="0, 400" left="10" top="20" width="40" height="10"/>
  <ellipse label="car" cx="30" cy="25" rx="5" ry="20" rotation="90"/>
  <points label="car" points="1,2"/>
</image>
<image id="1" name="c.jpg" width="200" height="100"/>
</annotations>"""
CVAT_VIDEO = """<annotations><meta><task><size>2</size><start_frame>0</start_frame><stop_frame>2</stop_frame>
<frame_filter>step=2</frame_filter></task><original_size><width>400</width><height>200</height></original_size></meta>
<track id="5" label="car"><box frame="0" outside="0" xtl="20" ytl="40" xbr="100" ybr="60"/>
<box frame="2" outside="0" xtl="20" ytl="40" xbr="100" ybr="60"/></track>
<track id="6" label="car"><box frame="2" outside="1" xtl="0" ytl="0" xbr="9" ybr="9"/></track></annotations>"""
CVAT_VIDEO_BOXES = [[("car", CORNERS, 5)], None, [("car", CORNERS, 5)]]


@pytest.fixture(autouse=True)
def image_directory(temporary_working_directory):
    """The directory images/, with three images of 200 x 100 pixels."""
    write_images()


@pytest.mark.parametrize(
    "name",
    ["A.JPG", "x\\a.png", "images/1/3fa9c2d1-a.jpg", "a_jpg.rf.0123456789abcdef.jpg", "/data/local-files/?d=x%2Fa.jpg"],
)
def test_frame_catalog_resolves_names_from_labelling_tools(name):
    assert read_boxes("l.json", make_coco({}, name=name)) == [[CAR], None, None]


CROWD_MASK = {"iscrowd": 1, "segmentation": {"counts": [1], "size": [100, 200]}}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        pytest.param({"attributes": {"rotation": 90, "track_id": 3}}, ("car", [25, 5, 35, 45], 3), id="rotated_track"),
        pytest.param(CROWD_MASK, ("ignore_region:car", CORNERS, -1), id="crowd"),
        pytest.param(CROWD_MASK | {"attributes": {"occluded": False}}, CAR, id="cvat_mask"),
        pytest.param({"ignore": 1}, ("ignore", CORNERS, -1), id="ignore"),
    ],
)
def test_coco_applies_annotation_fields(fields, expected):
    assert read_boxes("l.json", make_coco({}, fields))[0] == [CAR, expected]


def test_coco_rescales_from_declared_image_size():
    assert read_boxes("l.json", make_coco({}, width=100, height=100))[0] == [("car", [20, 20, 100, 30], -1)]


def test_coco_rejects_transposed_image_size():
    with pytest.raises(InputError, match=r"a\.jpg.*100 x 200"):
        read_boxes("l.json", make_coco({}, width=100, height=200))


def test_cvat_reads_image_shapes():
    with pytest.warns(UserWarning, match=r"\b1 labels.*\(points\)"):
        boxes = read_boxes("l.xml", CVAT_IMAGES)
    assert boxes == [None, [CAR, ("car", [25, 5, 35, 45], -1), ("ignore", CORNERS, -1), CAR, CAR, CAR], []]


def test_cvat_reads_video_tracks():
    assert read_boxes("l.xml", CVAT_VIDEO) == CVAT_VIDEO_BOXES


def test_cvat_rejects_entity_declarations():
    with pytest.raises(InputError, match="DOCTYPE"):
        read_boxes("l.xml", '<!DOCTYPE a [<!ENTITY b "ha"><!ENTITY c "&b;&b;&b;">]><annotations>&c;</annotations>')


def test_cvat_rejects_stop_frame_beyond_recording():
    with pytest.raises(InputError, match=r"frame 4\b.*0 to 2"):
        read_boxes("l.xml", CVAT_VIDEO.replace("<stop_frame>2", f"<stop_frame>{10**15}"))


def make_label_studio_task(filename, *annotations):
    return {"id": 1, "data": {"photo": f"/data/upload/7/0a1b2c3d-{filename}"}, "annotations": annotations}


def make_label_studio_results():
    def make_result(region_id, result_type, **value):
        return {"id": region_id, "type": result_type, "original_width": 200, "original_height": 100, "value": value}

    box = {"x": 5, "y": 20, "width": 20, "height": 10}
    return [
        make_result("a", "rectanglelabels", **box, rectanglelabels=["car"]),
        make_result("b", "rectanglelabels", **box, rotation=90, rectanglelabels=["car"]),
        make_result("c", "polygonlabels", points=[[5, 20], [25, 20], [9, 30]], polygonlabels=["car"]),
        make_result("d", "rectangle", **box),
        make_result("d", "labels", **box, labels=["car"]),
    ]


def test_label_studio_reads_completed_tasks():
    tasks = [
        make_label_studio_task("a.jpg", {"result": make_label_studio_results()}),
        make_label_studio_task("b.jpg", {"result": [], "was_cancelled": True}),
        make_label_studio_task("c.jpg", {"result": []}),
    ]
    assert read_boxes("l.json", tasks) == [[CAR, ("car", [0, 20, 10, 60], -1), CAR, CAR], None, []]


def test_label_studio_rejects_several_annotations_per_task():
    task = make_label_studio_task("a.jpg", {"result": make_label_studio_results()}, {"result": []})
    with pytest.raises(InputError, match=r"task 1\b.*\b2 annotations"):
        read_boxes("l.json", [task])


@pytest.fixture
def yolo_export():
    """The directory export/, in which a.jpg has a duplicate box and a polygon, and b.jpg has an empty file."""
    Path("export/labels").mkdir(parents=True)
    Path("export/classes.txt").write_text("bus\ncar\n")
    Path("export/labels/a.txt").write_text("1 0.15 0.25 0.2 0.1\n" * 2 + "1 0.05 0.2 0.25 0.2 0.1 0.3\n")
    Path("export/labels/b.txt").write_text("")


@pytest.mark.usefixtures("yolo_export")
@pytest.mark.parametrize("path", ["export", "export/labels"])
def test_yolo_scales_shapes_to_exif_oriented_image(path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # orientation: rotated by 90 degrees
    PIL.Image.new("RGB", (100, 200)).save("images/a.jpg", exif=exif)
    assert next(read("images")).image.shape == (100, 200, 3)
    assert read_boxes(path) == [[CAR, CAR], [], []]


@pytest.mark.usefixtures("yolo_export")
@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("1 30 25 40 10", "0 to 1"),
        ("2 .5 .5 .1 .1", "class 2"),
        ("1 .5 .5 .1 .1 .9", "6 values"),
        ("car .5 .5 .1 .1", "numeric"),
        ("1 .5", "2 values"),
        ("1 .5\n1 .5 .5 .1 .1", "2 values"),
    ],
)
def test_yolo_rejects_malformed_line(text, expected_error):
    Path("export/labels/b.txt").write_text(text)
    with pytest.raises(InputError, match=rf"b\.txt, line 1\b.*{expected_error}"):
        read_boxes("export")


def format_kitti_row(frame_index, track_id, object_type, truncation=0, occlusion=0):
    return f"{frame_index} {track_id} {object_type} {truncation} {occlusion} -1.5 10 20 50 30 1.5 1.6 3.9 1 2 3 0.1\n"


def test_kitti_follows_official_ignore_rules():
    rows = [
        format_kitti_row(0, 4, "Car"),
        format_kitti_row(0, 5, "Van"),
        format_kitti_row(1, 4, "Car", truncation=1),
        format_kitti_row(1, 6, "Car", occlusion=3),
        format_kitti_row(1, -1, "DontCare", -1, -1),
    ]
    assert read_boxes("0000.txt", "".join(rows)) == [
        [("car", CORNERS, 4), ("distractor", CORNERS, 5)],
        [("ignore", CORNERS, 4), ("ignore", CORNERS, 6), ("ignore_region", CORNERS, -1)],
        [],
    ]


def read_ten_column_classes(*last_columns):
    text = "".join(
        f"1,{track_id},{40 * track_id},20,40,10,{columns}\n" for track_id, columns in enumerate(last_columns)
    )
    return [class_name for class_name, _, _ in read_boxes("gt.txt", text)[0]]


def test_format_detection_recognizes_visdrone_video():
    classes = read_ten_column_classes("1,4,0,2", "1,1,1,0", "0,0,0,0", "0,4,0,0", "1,11,0,0")
    assert classes == ["car", "pedestrian", "ignore_region", "ignore", "ignore"]


def test_format_detection_recognizes_mot_classes():
    assert read_ten_column_classes("1,4,-1,-1", "1,0,-1,-1") == ["4", "0"]


def test_format_detection_recognizes_mot_world_positions():
    Path("gt.txt").write_text("1,1,10,20,40,10,1,4.5,2.25,0\n1,2,10,20,40,10,1,3,1,0\n")
    assert next(read("images", labels="gt.txt")).truth.labels.tolist() == [-1, -1]


def test_format_detection_rejects_ambiguous_eighth_column():
    with pytest.raises(InputError, match=r"gt\.txt.*`label_format=`"):
        read_ten_column_classes("1,40,7,0", "1,3,9,0")


@pytest.mark.parametrize(
    ("filename", "content", "format_title"),
    [
        ("a.xml", "<dataset><images/></dataset>", "unknown format"),
        ("a.json", {"shapes": [], "imagePath": "a.jpg"}, "LabelMe"),
        ("a.json", [{"image": "a.jpg", "annotations": []}], "CreateML"),
        ("a.json", [{"name": "a.jpg", "labels": []}], "BDD100K"),
        ("a.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,2,1,car,1,2,3,4\n", "TensorFlow"),
        ("a.txt", format_kitti_row(0, 0, "Car")[4:], "KITTI object"),
    ],
)
def test_format_detection_names_unsupported_format(filename, content, format_title):
    with pytest.raises(InputError, match=f"{format_title}.*COCO JSON"):
        read_boxes(filename, content)


def test_visdrone_reads_one_file_per_image():
    Path("annotations").mkdir()
    Path("annotations/a.txt").write_text("10,20,40,10,1,4,0,0,\n")
    Path("annotations/c.txt").write_text("10,20,40,10,0,0,0,0\n")
    assert read_boxes("annotations") == [[CAR], None, [("ignore_region", CORNERS, -1)]]


def test_ignore_region_excludes_boxes_inside_it():
    frames = (1, 2, 3)
    truth_rows = [f"{frame},1,10,20,40,10,1,4,0,0\n{frame},9,100,0,100,100,0,0,0,0\n" for frame in frames]
    Path("gt.txt").write_text("".join(truth_rows))
    boxes = ("10,20,40,10", "120,20,10,10", "93,60,10,10")  # the last is mostly outside the region
    Path("det.txt").write_text("".join(f"{frame},-1,{box},1\n" for frame in frames for box in boxes))
    results = evaluate("images", frame_rate=10, labels="gt.txt", detections="det.txt", designs=["naive"])
    assert (results.detector.recall, results.detector.precision) == (1, 0.5)
    assert results.trackers["naive"].false_positive_rate == 1


YOLO_MEMBERS = {
    "obj.names": "car",
    "train.txt": "a.jpg",
    "obj_train_data/a.txt": "0 .15 .25 .2 .1",
    "obj_train_data/b.txt": "",
}


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        pytest.param({"../../annotations.xml": CVAT_VIDEO, "images/a.jpg": "x"}, CVAT_VIDEO_BOXES, id="cvat"),
        pytest.param({"annotations/instances_default.json": json.dumps(make_coco({}))}, [[CAR], None, None], id="coco"),
        pytest.param(
            {"gt/gt.txt": "1,7,10,20,40,10,1,2,1\n", "gt/labels.txt": "bus\ncar\n"},
            [[("car", CORNERS, 7)], [], []],
            id="mot",
        ),
        pytest.param({"gt/gt.txt": "", "gt/labels.txt": "bus\ncar\n"}, [[], [], []], id="empty_mot"),
        pytest.param(YOLO_MEMBERS, [[CAR], [], None], id="yolo"),
    ],
)
def test_zip_is_read_without_extraction(tmp_path, members, expected):
    assert read_boxes(write_zip(members)) == expected
    assert {path.name for path in tmp_path.iterdir()} == {"images", "labels.zip"}


def test_zip_with_several_label_files_is_rejected():
    members = {f"{split}/_annotations.coco.json": json.dumps(make_coco({})) for split in ("train", "valid")}
    with pytest.raises(InputError, match=r"train/_annotations.*valid/_annotations"):
        read_boxes(write_zip(members))


def test_zip_with_unbounded_compression_is_rejected():
    with pytest.raises(InputError, match=r"labels\.zip.*Deflate"):
        read_boxes(write_zip({"a.xml": CVAT_VIDEO}, zipfile.ZIP_BZIP2))


@pytest.mark.parametrize(
    ("declared_size", "expected_error"),
    [(label_files.MAX_TOTAL_BYTES + 1, "1 GB"), (100, r"labels\.zip/a\.xml.*CRC")],
)
def test_zip_output_is_limited_by_declared_size(declared_size, expected_error):
    path = write_zip({"a.xml": CVAT_VIDEO + " " * 100_000})
    data = bytearray(path.read_bytes())
    size_offset = data.rindex(b"PK\1\2") + 24
    data[size_offset : size_offset + 4] = declared_size.to_bytes(4, "little")
    path.write_bytes(data)
    with pytest.raises(InputError, match=expected_error):
        read_boxes(path)


def test_zip_with_too_many_members_is_rejected(monkeypatch):
    monkeypatch.setattr(label_files, "MAX_ARCHIVE_MEMBER_COUNT", 2)
    with pytest.raises(InputError, match="2 files"):
        read_boxes(write_zip(dict.fromkeys(["a.txt", "b.txt", "c.txt"], "")))


@pytest.fixture
def half_size_labels():
    """YOLO labels in yolo/, and COCO labels and results that declare half the image size."""
    Path("yolo").mkdir()
    Path("yolo/a.txt").write_text("0 .15 .25 .2 .1")
    Path("l.json").write_text(json.dumps(make_coco({}, width=100, height=50)))
    results = [{"image_id": 4, "category_id": 1, "bbox": [10, 20, 40, 10], "score": 1}]
    Path("results.json").write_text(json.dumps(results))


@pytest.mark.usefixtures("half_size_labels")
@pytest.mark.parametrize(
    ("path", "options", "rejected_option"),
    [
        ("l.json", {"labels_size": "100x50"}, "labels_size"),
        ("yolo", {"labels_size": "1x1"}, "labels_size"),
        ("l.json", {"detections": "results.json", "detections_size": "100x50"}, "detections_size"),
    ],
)
def test_size_option_is_rejected_for_rescaled_boxes(path, options, rejected_option):
    with pytest.raises(InputError, match=f"remove `{rejected_option}=`"):
        read_boxes(path, **options)


@pytest.mark.usefixtures("half_size_labels")
def test_coco_results_are_rescaled_with_labels():
    frame = next(read("images", labels="l.json", detections="results.json"))
    assert frame.detections.boxes.tolist() == frame.truth.boxes.tolist() == [[20, 40, 100, 60]]


def test_runway_polygon_is_rescaled_with_labels():
    content = make_coco({}, {"category_id": 2, "segmentation": [[0, 0, 50, 0, 50, 25]]}, width=0, height=0)
    content["categories"].append({"id": 2, "name": "runway"})
    Path("l.json").write_text(json.dumps(content))
    source = open_source(Path("images"), ReaderSettings(labels="l.json", labels_size="100x50"))
    assert source.truth.boxes.corners.tolist() == [[20, 40, 100, 60]]
    assert source.outlines.polygons[0].tolist() == [[0, 0], [100, 0], [100, 50]]
    assert source.get_stream_origins()["runway"] == "l.json (COCO JSON)"
