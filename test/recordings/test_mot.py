"""MOTChallenge sequences and MOT text."""

from pathlib import Path

import numpy as np
import pytest
from support.scenes import write_mot_sequence

from sysuq_ros import InputError, evaluate
from sysuq_ros.recordings.labels.mot_text import read_mot_rows
from sysuq_ros.recordings.reader import open_source
from sysuq_ros.recordings.source import ReaderSettings

MOT_TEXT = "1,1,10.5,20,30,40,1,1,1\n2,1,11.5,20,30,40,1,1,1\n"


def parse_mot_text(text):
    Path("gt.txt").write_bytes(text.encode())
    return read_mot_rows(Path("gt.txt")).tolist()


def test_sequence_video_takes_stamps_from_seqinfo(data_directory):
    images = open_source(data_directory / "tracking/MOT15/PETS09-S2L1").images
    assert sum(1 for _ in images.read()) == 795
    assert images.get_stamps_ns()[6] == 10**9  # 7 Hz, although the video's header declares 10 Hz


@pytest.mark.parametrize(
    ("last_columns", "false_positive_count"),
    [
        pytest.param([0, -1, -1, -1], 0, id="mot15_ignored"),
        pytest.param([0, 1, 1], 0, id="ignored_pedestrian"),
        pytest.param([0, 8, 1], 0, id="distractor"),
        pytest.param([0, 3, 1], 1, id="other_class"),
    ],
)
def test_sequence_class_determines_whether_detection_is_ignored(last_columns, false_positive_count):
    pedestrian_columns = [1, 1] if len(last_columns) == 3 else last_columns[1:]
    truth = [[1, 1, 0, 0, 20, 20, 1, *pedestrian_columns], [1, 2, 90, 0, 20, 20, *last_columns]]
    scene = write_mot_sequence("scene", 1, truth, [[1, -1, 0, 0, 20, 20, 1], [1, -1, 90, 0, 20, 20, 1]])
    results = evaluate(scene, designs=["naive"])
    assert results.trackers["naive"].false_positive_rate == false_positive_count
    assert results.detector.detections == 1 + false_positive_count


@pytest.mark.parametrize(
    ("setting", "path"), [("det/new.txt", "scene/det/new.txt"), ("results/{recording}.txt", "results/scene.txt")]
)
def test_sequence_resolves_detections_path(setting, path):
    scene = write_mot_sequence("scene", 1, [[1, 1, 0, 0, 9, 9, 1, 1, 1]], [[1, -1, 0, 0, 9, 9, 1]])
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("1,-1,0,0,9,9,0.25\n")
    assert open_source(scene, ReaderSettings(detections=setting)).detections.boxes.score.tolist() == [0.25]


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("\ufeff" + MOT_TEXT.replace("\n", "\r\n\r\n"), id="bom_crlf"),
        pytest.param(MOT_TEXT.replace(",", ";").replace(".", ","), id="decimal_comma"),
        pytest.param(MOT_TEXT.replace(",", "\t"), id="tabs"),
        pytest.param(MOT_TEXT.replace(",", "  "), id="spaces"),
        pytest.param("Labels of flight 7\n" + MOT_TEXT.replace(",", " "), id="title"),
        pytest.param(MOT_TEXT.replace("\n", ",,\n") + ",,,,\n", id="empty_cells"),
        pytest.param(
            "Labels of flight 7\n\nFrame,ID,Left,Top,Width,Height,Flag,Class,Visibility\n" + MOT_TEXT, id="header"
        ),
    ],
)
def test_mot_text_accepts_dialect(text):
    assert parse_mot_text(text) == np.loadtxt(MOT_TEXT.splitlines(), delimiter=",").tolist()


def test_mot_text_skips_comments():
    assert len(parse_mot_text("# frame,id,x,y,w,h\n1,1,0,0,9,9\n# 2,1,0,0,9,9\n")) == 1


def test_mot_text_accepts_quoted_numbers():
    assert parse_mot_text('"1","1","0","0","9","9",""\n') == [[1, 1, 0, 0, 9, 9, 1]]


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        pytest.param(MOT_TEXT + "3,1,x,20,30,40,1,1,1", "line 3: 'x'", id="non_numeric"),
        pytest.param(MOT_TEXT + "3,1,12", "line 3", id="short_row"),
        pytest.param("frame,id,x1,y1,x2,y2\n1,1,0,0,9,9", "frame, id, x1, y1, x2, y2", id="corner_columns"),
        pytest.param('1,1,"1,063.5",0,9,9\n', r"line 1: '1,063\.5'", id="thousands_separator"),
        pytest.param("1,1,0,0,9,9\n#N/A,1,0,0,9,9\n", "line 2: '#N/A'.*comment", id="spreadsheet_error"),
    ],
)
def test_mot_text_rejects_malformed_content(text, expected_error):
    with pytest.raises(InputError, match=expected_error):
        parse_mot_text(text)
