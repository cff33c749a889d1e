"""Recall and precision by slice, and the search for weak slices."""

from pathlib import Path

import numpy as np
import pandas
import pytest
from support.degradation import generate_traffic, write_topics
from support.tuning import STAMPS_NS, write_recordings

from sysuq_ros import Recording, evaluate, read
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.evaluation.slices import aggregate_slices, compute_slice_sums
from sysuq_ros.metrics.detection import DetectionMatches
from sysuq_ros.recordings.reader import open_source
from sysuq_ros.recordings.synchronization import synchronize_source
from sysuq_ros.reports.evaluation_tables import write_csv_files

BAGS = sorted(path for path in (Path(__file__).parents[2] / "bags").iterdir() if path.is_dir())
OBJECT_COUNT = 80
# For some slices, an independent definition on the rows of boxes.csv.
ROW_FILTERS = {
    ("class", "vehicle"): lambda rows: rows["class"] == "vehicle",
    ("tag", "day"): lambda rows: rows.recording != BAGS[2].name,
    ("size", "8 to 16 px"): lambda rows: ((rows.right - rows.left) * (rows.bottom - rows.top)).between(64, 256),
    ("place", "middle left"): lambda rows: (rows.left + rows.right < 320) & (rows.top + rows.bottom).between(192, 384),
}


@pytest.fixture(scope="module")
def tagged_results(tmp_path_factory):
    study_path = tmp_path_factory.mktemp("study") / "study.yaml"
    study_path.write_text(
        f"recordings:\n- {{path: {BAGS[0]}, tags: [Wind, day]}}\n- {{path: {BAGS[1]}, tags: day}}\n- {BAGS[2]}"
    )
    return evaluate(study_path, designs=["baseline"])


@pytest.fixture(scope="module")
def slices(tagged_results):
    return {(row.by, row.name): row for row in tagged_results.slices.all}


@pytest.fixture(scope="module")
def box_table(tagged_results, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("tables")
    write_csv_files(tagged_results, output_directory)
    return pandas.read_csv(output_directory / "boxes.csv")


def test_box_table_has_row_for_each_detection(box_table):
    expected = sum(len(frame.detections.scores) for bag in BAGS for frame in read(bag))
    assert (box_table.kind == "detection").sum() == expected


@pytest.mark.parametrize("key", ROW_FILTERS, ids="=".join)
def test_slice_recall_matches_box_table(slices, box_table, key):
    labels = box_table[box_table.kind == "label"]
    expected = (labels[ROW_FILTERS[key](labels)].outcome == "found").mean()
    assert slices[key].recall == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("key", ROW_FILTERS, ids="=".join)
def test_slice_false_positives_match_box_table(slices, box_table, key):
    detections = box_table[box_table.kind == "detection"]
    expected = (detections[ROW_FILTERS[key](detections)].outcome == "false").sum()
    assert slices[key].false_positives == pytest.approx(expected, abs=3)


def test_recording_slices_cover_all_labels(slices, box_table):
    assert sum(row.boxes for row in slices.values() if row.by == "recording") == (box_table.kind == "label").sum()


@pytest.mark.parametrize(("image_size", "expected_count"), [((200, 100), 4), (None, 2)])
def test_truncation_slice_has_boxes_at_known_edges(image_size, expected_count):
    edge_boxes = [[-5, 40, 15, 60], [40, 1, 60, 20], [180, 40, 199, 60], [40, 80, 60, 110]]
    inner_boxes = [[90, 40, 110, 60], [140, 3, 160, 20]]
    truth = (edge_boxes + inner_boxes, ["car"] * 6)
    detections = (inner_boxes, [0.9] * 2, ["car"] * 2)
    recording = Recording.from_arrays("flight", [0.0, 0.1], detections=[detections] * 2, truth=[truth] * 2)
    rows = {row.name: row for row in evaluate(recording, image_size=image_size).slices.all if row.by == "truncation"}
    assert (rows["truncated"].boxes, rows["truncated"].recall) == (2 * expected_count, 0)
    assert rows["not truncated"].boxes == 2 * (6 - expected_count)


def test_segment_without_detections_is_weakest_slice(tmp_path):
    truth, detections = generate_traffic(np.random.default_rng(0))
    topics = {"ground_truth": truth, "detections": detections[(detections.frame < 67) | (detections.frame > 132)]}
    bag = write_topics(tmp_path / "bag", 10**8 * np.arange(1, 201), topics)
    weakest = evaluate(bag, designs=["baseline"]).slices.weakest[0]
    assert (weakest.by, weakest.name, weakest.beyond_chance) == ("time", "bag, 7 to 13 s", True)


@pytest.fixture(scope="module")
def metadata(tmp_path_factory):
    (path,) = write_recordings(tmp_path_factory.mktemp("recording"), np.random.default_rng(0), 1)
    return synchronize_source(open_source(path), use_image_stamps=False)


def simulate_weakest_slice(metadata, seed, small_object_factor):
    """Return the weakest slice of simulated objects, each with a random detection rate.

    The rate is independent of the slices, except that `small_object_factor` scales it for objects under 5 px.
    """
    rng = np.random.default_rng(seed)
    frame_counts = rng.geometric(1 / 30, OBJECT_COUNT).clip(1, len(STAMPS_NS))
    object_ids = np.repeat(np.arange(OBJECT_COUNT), frame_counts)
    top_left = rng.uniform(0, 900, (OBJECT_COUNT, 2))
    sizes_px = np.exp(rng.uniform(1, 5, (OBJECT_COUNT, 1)))
    frame_indices = np.concatenate(list(map(np.arange, frame_counts)))
    corners = np.hstack((top_left, top_left + sizes_px))[object_ids]
    truth = Boxes.from_columns(frame_indices, corners, 1, object_ids % 3, object_ids, "abc")
    detection_rates = rng.beta(1.6, 0.4, OBJECT_COUNT) * np.where(sizes_px[:, 0] < 5, small_object_factor, 1)
    detections = truth[rng.random(len(truth)) < detection_rates[truth.id]]
    matches = DetectionMatches.from_boxes(detections, truth, metadata.labelled_mask, 0.5)
    return aggregate_slices([compute_slice_sums(matches, metadata, ())], 0.05).weakest[0]


def test_weak_slice_false_alarm_rate_is_at_most_significance_level(metadata):
    assert np.mean([simulate_weakest_slice(metadata, seed, 1).beyond_chance for seed in range(200)]) <= 0.05


def test_true_weakness_ranks_first(metadata):
    assert np.mean([simulate_weakest_slice(metadata, seed, 0.2).name == "under 5 px" for seed in range(40)]) >= 0.9
