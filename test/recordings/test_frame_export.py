"""A budget of frames from several recordings, and one export of their labels."""

import csv
from pathlib import Path

import cv2
import numpy as np
import pytest
from support.labels import list_truth, write_files
from support.videos import write_video

from sysuq_ros import InputError, read
from sysuq_ros.recordings.frame_export import select_budget_frames

FRAME_COUNTS = {"day.1": 10, "=night": 30}


@pytest.mark.parametrize("seed", range(20))
def test_select_budget_frames_spends_budget_evenly(seed):
    rng = np.random.default_rng(seed)
    frame_counts = rng.integers(1, 300, rng.integers(1, 30))
    budget = int(rng.integers(len(frame_counts), 1.2 * frame_counts.sum()) // rng.choice([1, 20])) + len(frame_counts)
    stamps_ns = {str(index): np.arange(count) * 10**8 for index, count in enumerate(frame_counts)}
    selections = list(select_budget_frames(stamps_ns, budget).values())
    assert sum(map(len, selections)) == min(budget, frame_counts.sum())
    for indices, frame_count in zip(selections, frame_counts, strict=True):
        gaps = np.diff(indices, append=indices[0] + frame_count)
        assert 0 <= indices[0] <= indices[-1] < frame_count
        assert 1 <= gaps.min() >= gaps.max() - 1


def test_select_budget_frames_follows_duration():
    stamps_ns = {"slow": np.arange(100) * 3 * 10**8, "fast": np.arange(100) * 10**8}
    assert list(map(len, select_budget_frames(stamps_ns, 20).values())) == [15, 5]


@pytest.fixture
def videos():
    """Two videos, in which the grey level of a frame is 5 times its index."""
    return [
        write_video(
            Path(f"{name}.mkv"), [np.full((20, 200, 3), 5 * index, np.uint8) for index in range(count)], codec="ffv1"
        )
        for name, count in FRAME_COUNTS.items()
    ]


def write_labels(format_name):
    """Label each exported image with a box whose left edge is its grey level, as a labelling tool would."""
    paths = sorted(Path("frames").glob("*.png"))
    lefts = [int(cv2.imread(str(path))[0, 0, 0]) for path in paths]
    if format_name == "mot":
        rows = [f"{number},1,{left},0,10,10,1,1,1\n" for number, left in enumerate(lefts, 1)]
        return write_files({"gt/gt.txt": "".join(rows), "gt/labels.txt": "car"}, "export")
    if format_name == "yolo":
        files = {
            f"{path.stem}.txt": f"0 {(left + 5) / 200} .25 .05 .5" for path, left in zip(paths, lefts, strict=True)
        }
        return write_files(files, "export")
    content = {
        "categories": [{"id": 1, "name": "car"}],
        "images": [{"id": index, "file_name": path.name} for index, path in enumerate(paths)],
        "annotations": [
            {"image_id": index, "category_id": 1, "bbox": [left, 0, 10, 10]} for index, left in enumerate(lefts)
        ],
    }
    return write_files({"l.json": content}, "export")


@pytest.mark.parametrize("format_name", ["coco", "mot", "yolo"])
def test_one_export_serves_all_recordings(sysuq, videos, format_name):
    sysuq("frames", *videos, "frames", "--budget", 8)
    assert len(list(csv.DictReader(Path("frames/index.csv").read_text().splitlines()))) == 8
    labels = write_labels(format_name)
    for video, expected_count in zip(videos, (2, 6), strict=True):
        frames = list_truth(read(video, labels=labels, frame_index="frames/index.csv"))
        lefts = {
            index: [corners[0] for _, corners, _ in boxes] for index, boxes in enumerate(frames) if boxes is not None
        }
        assert len(lefts) == expected_count
        assert lefts == {index: [5 * index] for index in lefts}


def test_shared_export_requires_its_index_and_its_recordings(sysuq, videos):
    sysuq("frames", *videos, "frames", "--every", 5)
    labels = write_labels("coco")
    with pytest.raises(InputError, match="`frame_index=`"):
        read(videos[0], labels=labels)
    with pytest.raises(InputError, match=r"called 'day\.2'.*day\.1"):
        read(videos[0].rename("day.2.mkv"), labels=labels, frame_index="frames/index.csv")
    with pytest.raises(InputError, match="several recordings"):
        read("frames")


@pytest.mark.parametrize("options", [("--budget", 1), ("--budget", 4, "--every", 2)])
def test_frames_rejects_invalid_budget(sysuq, videos, options):
    sysuq("frames", *videos, "frames", *options, error="--budget")
    assert not Path("frames").exists()


def test_frame_index_rejects_two_names_for_one_recording(sysuq, videos):
    sysuq("frames", *videos, "frames", "--every", 5)
    index_path = Path("frames/index.csv")
    index_path.write_text(index_path.read_text().replace("day.1", "Day.1", 1))
    with pytest.raises(InputError, match=r"'Day\.1' and 'day\.1'"):
        read(videos[0], labels=write_labels("coco"), frame_index=index_path)
