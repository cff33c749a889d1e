"""The advice on how many frames to label, against simulated recordings."""

import numpy as np
import pytest
from support.labels import write_files
from support.scenes import write_mot_sequence

from sysuq_ros import evaluate
from sysuq_ros.evaluation.label_budget import compute_required_fraction, compute_sampling_fraction
from sysuq_ros.metrics.detection import DetectionCounts, estimate_recall

FRAME_COUNT = 60


def test_compute_sampling_fraction_matches_beta_binomial_variance():
    rng = np.random.default_rng(0)
    recalls = rng.beta(2, 2, 5000)  # with a variance of 0.05; that of one frame about its recall is 0.2
    counts = [np.column_stack((rng.random(4) < recall, np.ones(4))) for recall in recalls]
    assert compute_sampling_fraction(counts, range(len(counts)), 0) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("sampling_fraction", "variance_ratio", "expected"),
    [(1, 4, 4e-6), (0.5, 4 / 3, 2e-6), (0.5, 2, 1), (0.5, 3, np.inf)],
)
def test_compute_required_fraction_matches_closed_form(sampling_fraction, variance_ratio, expected):
    assert compute_required_fraction(sampling_fraction, variance_ratio, 1e-6) == pytest.approx(expected, rel=1e-4)


def evaluate_sparse_labels(directory, recalls, stride):
    """Require a recall of 0.55 on recordings of six objects, of which every `stride`-th frame is labelled."""
    rng = np.random.default_rng(0)
    paths = []
    for index, recall in enumerate(recalls):
        positions = rng.uniform(0, 3000, (FRAME_COUNT, 6, 2))
        boxes = [(frame, [*position, 20, 20]) for frame in range(FRAME_COUNT) for position in positions[frame]]
        is_detected = rng.random(FRAME_COUNT) < recall
        detections = [[frame + 1, -1, *box, 0.9] for frame, box in boxes if is_detected[frame]]
        path = write_mot_sequence(directory / f"scene{index}", FRAME_COUNT, None, detections)
        labels = {
            "categories": [{"id": 1, "name": "car"}],
            "images": [{"id": frame, "file_name": f"{frame + 1:06d}.jpg"} for frame in range(0, FRAME_COUNT, stride)],
            "annotations": [
                {"image_id": frame, "category_id": 1, "bbox": box} for frame, box in boxes if frame % stride == 0
            ],
        }
        paths.append(write_files({"l.json": labels}, path))
    return evaluate(paths, labels=directory / "{recording}/l.json", require="recall>0.55")


def test_advised_budget_decides_verdict(tmp_path):
    results = evaluate_sparse_labels(tmp_path / "sparse", [0.7] * 12, 20)
    assert (results.verdict, results.label_budget.labelled_frames) == ("undecided", 36)
    budget = results.label_budget.frames_to_decide
    assert any(f"to-label --budget {budget}" in step.command for step in results.overview.next_steps)
    assert evaluate_sparse_labels(tmp_path / "dense", [0.7] * 12, 12 * FRAME_COUNT // (2 * budget)).verdict == "holds"


def test_differing_recordings_need_more_recordings(tmp_path):
    results = evaluate_sparse_labels(tmp_path, [1, 1, 0.05] * 4, 15)
    assert (results.verdict, results.label_budget.frames_to_decide) == ("undecided", None)
    assert any("more recordings" in step.why for step in results.overview.next_steps)


@pytest.mark.parametrize("recording_count", [5, 12, 40])
def test_recall_bounds_hold_with_two_frames_of_each_recording(recording_count):
    rng = np.random.default_rng(0)
    recalled_counts = rng.binomial(2, rng.beta(4, 1, (500, recording_count)))  # the pooled recall is 0.8
    bounds = np.array(
        [
            estimate_recall([DetectionCounts(2, count, object_count=1) for count in study]).compute_bounds(0.05)
            for study in recalled_counts
        ]
    )
    assert max((bounds[:, 0] > 0.8).mean(), (bounds[:, 1] < 0.8).mean()) <= 0.05
