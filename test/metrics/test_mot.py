import numpy as np
import pytest
from support.references import compute_trackeval_scores
from support.scenes import write_mot_sequence

from sysuq_ros import evaluate

METRIC_NAMES = ("miss_rate", "false_positive_rate", "motp", "mota", "idf1", "hota")


def get_scores(results, tracker):
    return {name: getattr(results.trackers[tracker], name) for name in METRIC_NAMES}


def simulate_crowd(rng, frame_count):
    """Return MOT rows of ground truth and of tracks, with ignored classes, id switches and empty frames."""
    truth, tracks = [], []
    boxes = np.hstack((rng.uniform(0, 60, (14, 2)), rng.uniform(30, 50, (14, 2))))
    for frame in range(1, frame_count + 1):
        has_truth, has_tracks = rng.random(2) >= 0.15
        for index, class_id in enumerate([1] * 8 + [2, 3, 7, 8, 9, 12]):
            if has_truth and rng.random() < 0.8:
                truth.append([frame, index + 1, *boxes[index], int(class_id == 1), class_id, 1])
            if has_tracks and rng.random() < 0.8:
                track_id = index + 1 + 20 * (frame // 15)
                tracks.append([frame, track_id, *boxes[index] + rng.normal(0, 4, 4), 1, -1, -1, -1])
    return truth, tracks


@pytest.mark.parametrize(("tracker", "detection_file"), [("naive", "det/det.txt"), ("baseline", "det/det_yolox.txt")])
def test_scores_equal_trackeval_on_mot17(sysuq, mot17, tracker, detection_file):
    for sequence in mot17:
        output_path = f"exported/{sequence.name}.txt"
        sysuq("track", sequence, "--tracker", tracker, "--detections", detection_file, "-o", output_path)
    results = evaluate(mot17, detections=detection_file, tracks={"exported": "exported"}, designs=[tracker])
    expected = pytest.approx(compute_trackeval_scores(mot17, "exported"), abs=1e-6)
    assert get_scores(results, tracker) == expected
    assert get_scores(results, "exported") == expected


@pytest.mark.parametrize("seed", range(4))
def test_scores_equal_trackeval_on_simulated_crowd(tmp_path, seed):
    truth, tracks = simulate_crowd(np.random.default_rng(seed), 40)
    sequence_path = write_mot_sequence(tmp_path / "data/crowd", 40, truth, tracks)
    tracks_path = tmp_path / "custom/crowd.txt"
    tracks_path.parent.mkdir()
    np.savetxt(tracks_path, tracks, fmt="%.10g", delimiter=",")
    results = evaluate(sequence_path, tracks={"custom": str(tracks_path)}, designs=["baseline"])
    expected = compute_trackeval_scores([sequence_path], tracks_path.parent)
    assert get_scores(results, "custom") == pytest.approx(expected, abs=1e-6)


def test_ground_truth_as_tracks_scores_perfectly(mot17):
    results = evaluate(mot17[0], tracks={"truth": f"{mot17[0]}/gt/gt.txt"}, designs=["baseline"])
    assert list(get_scores(results, "truth").values()) == pytest.approx([0, 0, 0, 1, 1, 1])


def test_recording_without_detections_gets_worst_scores(tmp_path):
    results = evaluate(write_mot_sequence(tmp_path, 3, [[1, 1, 0, 0, 9, 9, 1, 1, 1]], []))
    assert (results.trackers["naive"].motp, results.trackers["naive"].miss_rate) == (1, 1)
    assert results.detector.dece is None
    assert results.specification["naive"].verdict == "undecided"
