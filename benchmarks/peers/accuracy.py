"""Compare tracking accuracy on MOT17 with trackforge's trackers. All use their defaults, and TrackEval scores them."""

import os
import sys
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import trackforge

from benchmarks.peers.tracking import to_trackforge_detections
from sysuq_ros import dece
from sysuq_ros.core.progress import ignore_progress
from sysuq_ros.datasets.dataset import load_tracking_dataset
from sysuq_ros.evaluation.cross_validation import cross_validate_trackers
from sysuq_ros.evaluation.settings import EvaluationSettings
from sysuq_ros.metrics.matching import IGNORED, match_detections
from sysuq_ros.metrics.track_costs import evaluate_tracks
from sysuq_ros.recordings.recording import Recording
from sysuq_ros.tracking.track_log import TrackLog

sys.path.append(str(Path(__file__).parents[2] / "test"))
from support.references import compute_trackeval_scores

PEER_TRACKERS = ("BYTETRACK", "TRACKTRACK", "OCSORT", "SORT")


def run_peer_tracker(name, recording: Recording):
    """Return rows of frame index, track id, left, top, width and height."""
    tracker = getattr(trackforge, name)()
    rows = [
        (frame_index, track[0], *track[1])
        for frame_index in range(len(recording.stamps_ns))
        for track in tracker.update(to_trackforge_detections(recording.detections.select_frame(frame_index)))
    ]
    return np.array(rows)


def to_track_rows(log: TrackLog):
    """Return the confirmed tracks in the format of `run_peer_tracker`."""
    boxes = log.get_confirmed_boxes()
    return np.column_stack((boxes.frame, boxes.id, boxes.corners[:, :2], boxes.corners[:, 2:] - boxes.corners[:, :2]))


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, rows, "%.10g", ",")


def copy_second_half(sequence, output_directory):
    """Copy the frames that YOLOX was not trained on, renumbered from 1, and return the copy's path."""
    truth, detections = (np.loadtxt(sequence / name, delimiter=",") for name in ("gt/gt.txt", "det/det_yolox.txt"))
    frame_count = int(truth[:, 0].max())
    training_frame_count = frame_count // 2 + 1
    copy = output_directory / "halves" / sequence.name
    for name, rows in (("gt/gt.txt", truth), ("det/det.txt", detections)):
        rows[:, 0] -= training_frame_count
        write_rows(copy / name, rows[rows[:, 0] > 0])
    info = (sequence / "seqinfo.ini").read_text()
    info = info.replace(f"seqLength={frame_count}", f"seqLength={frame_count - training_frame_count}")
    (copy / "seqinfo.ini").write_text(info)
    return copy


def format_calibration_cells(recordings: list[Recording], logs: list[TrackLog]):
    """Format the Brier score and ECE of the existence probability and of the raw score.

    They cover the detections that were assigned to tracks, for two events: the detection is a true positive, and its
    track is real.
    """
    parts = []
    for recording, log in zip(recordings, logs, strict=True):
        matched_ids = match_detections(recording.detections, recording.truth, recording.labelled_mask, 0.5)
        tracks = evaluate_tracks(log, matched_ids, recording.truth, recording.labelled_mask)
        row_mask = (np.append(matched_ids, IGNORED)[log.detection_index] != IGNORED) & np.isin(log.boxes.id, tracks.id)
        indices = log.detection_index[row_mask]
        is_real = np.isin(log.boxes.id[row_mask], tracks.id[tracks.is_real])
        parts.append(
            (log.boxes.score[row_mask], recording.detections.score[indices], matched_ids[indices] >= 0, is_real)
        )
    existence, scores, *events = np.hstack(parts)
    return [
        f"{metric(existence, outcomes):.3f} / {metric(scores, outcomes):.3f}"
        for outcomes in events
        for metric in (lambda p, y: np.mean((p - y) ** 2), lambda p, y: dece(p, y).value)
    ]


def compare_trackers(title, sequences, output_directory):
    settings = EvaluationSettings(recordings=sequences)
    dataset = load_tracking_dataset(settings, ignore_progress)
    recordings = list(dataset.iter_recordings())
    tracks = {}
    calibration_cells = {}
    for name, tracker in cross_validate_trackers(dataset, settings).trackers.items():
        logs = [
            schedule.run(recording.detections, recording)
            for schedule, recording in zip(tracker.schedules, recordings, strict=True)
        ]
        tracks[name] = list(map(to_track_rows, logs))
        if name != "baseline":
            calibration_cells[name] = format_calibration_cells(recordings, logs)
    tracks |= {name: [run_peer_tracker(name, recording) for recording in recordings] for name in PEER_TRACKERS}
    for name, tables in tracks.items():
        tracks_directory = output_directory / title / name
        for sequence, rows in zip(sequences, tables, strict=True):
            mot_rows = np.column_stack((rows[:, 0] + 1, rows[:, 1:], np.tile([1, -1, -1, -1], (len(rows), 1))))
            write_rows(tracks_directory / f"{sequence.name}.txt", mot_rows)
        with redirect_stdout(StringIO()):
            scores = compute_trackeval_scores(sequences, tracks_directory)
        cells = [f"{scores[key]:.3f}" for key in ("hota", "idf1", "mota")] + calibration_cells.get(name, [""] * 4)
        print("|", " | ".join([title, name, *cells]), "|", flush=True)


def main():
    if "SYSUQ_DATA" not in os.environ:
        print("Tracking accuracy is skipped: SYSUQ_DATA is not set.")
        return
    sequences = sorted((Path(os.environ["SYSUQ_DATA"]).absolute() / "tracking/MOT17").iterdir())
    print("\nBrier score and ECE are of existence / of the raw score.\n")
    print("| Detections | Tracker | HOTA | IDF1 | MOTA | Brier, true box | ECE | Brier, real track | ECE |")
    print("|---" * 9 + "|")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        compare_trackers("FRCNN", sequences, directory)
        compare_trackers("YOLOX", [copy_second_half(sequence, directory) for sequence in sequences], directory)
