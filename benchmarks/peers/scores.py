"""Compare CLEAR, IDF1 and HOTA from MOT text files with TrackEval, roboflow's trackers and motrics."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import motrics
import numpy as np
from trackers.eval import evaluate_mot_sequences

from benchmarks.peers.timing import BenchmarkRunner, format_skipped_row
from sysuq_ros import Tracker
from sysuq_ros.metrics.mot import MotCounts, count_mot_events
from sysuq_ros.recordings.labels.files import LabelFiles
from sysuq_ros.recordings.labels.mot_text import read_mot, read_tracks, write_tracks
from sysuq_ros.recordings.mot import read_sequence_info
from sysuq_ros.recordings.reader import open_source

sys.path.append(str(Path(__file__).parents[2] / "test"))
from support.references import compute_trackeval_scores

TITLE = "CLEAR, IDF1 and HOTA of MOT17"


def read_sequences(sequences, tracks_directory):
    """Yield the arguments of `count_mot_events` for each sequence."""
    for sequence in sequences:
        stamps_ns, *_ = read_sequence_info(sequence / "seqinfo.ini")
        label_files = replace(LabelFiles.from_path(sequence / "gt/gt.txt"), benchmark=sequence.name)
        tracks = read_tracks(tracks_directory / f"{sequence.name}.txt", stamps_ns).boxes
        yield tracks, read_mot(label_files).boxes, np.ones(len(stamps_ns), bool)


def compute_scores(inputs):
    return vars(MotCounts.sum([count_mot_events(*arguments) for arguments in inputs]).compute_scores())


def read_motrics_sequences(sequences, tracks_directory):
    for sequence in sequences:
        truth = motrics.load_motchallenge_gt(sequence / "gt/gt.txt")
        yield truth, motrics.load_motchallenge(tracks_directory / f"{sequence.name}.txt")


def compute_motrics_scores(inputs):
    """Remove the distractors as TrackEval does, and pool the sequences' counts, which motrics does not."""
    results = []
    for truth, tracks in inputs:
        truth_ids, truth_boxes, track_ids, track_boxes = motrics.preprocess_motchallenge(truth, tracks)
        results.append(motrics.evaluate(motrics.Frames(truth_ids, truth_boxes), motrics.Frames(track_ids, track_boxes)))
    truth_count = sum(result.clear.num_gt for result in results)
    box_count = truth_count + sum(result.hota.num_pred for result in results)
    match_counts = np.array([result.hota.hota_tp_alphas for result in results])
    association_sums = (match_counts * [result.hota.assa_alphas for result in results]).sum(axis=0)
    return {
        "mota": sum(result.clear.mota * result.clear.num_gt for result in results) / truth_count,
        "idf1": 2 * sum(result.identity.idtp for result in results) / box_count,
        "hota": np.sqrt(association_sums / (box_count - match_counts.sum(axis=0))).mean(),
    }


def compute_roboflow_scores(sequences, tracks_directory):
    metrics = ["CLEAR", "Identity", "HOTA"]
    result = evaluate_mot_sequences(sequences[0].parent, tracks_directory, tracks_directory / "seqmap", metrics)
    total = result.aggregate
    return {"mota": total.CLEAR.MOTA, "idf1": total.Identity.IDF1, "hota": total.HOTA.HOTA}


def assert_same_scores(actual, reference):
    """motrics' MOTA differs from TrackEval's by 2e-5 on MOT17. The tests compare ours with TrackEval's to 1e-6."""
    np.testing.assert_allclose([actual[key] for key in reference], list(reference.values()), atol=1e-4)


def iter_rows(runner: BenchmarkRunner):
    if not (sequences := runner.list_mot17_sequences()):
        yield format_skipped_row(TITLE)
        return
    tracks_directory = runner.temporary_directory / "tracks"
    tracks_directory.mkdir()
    (tracks_directory / "seqmap").write_text("\n".join(["name", *(sequence.name for sequence in sequences)]))
    for sequence in sequences:
        detections = open_source(sequence).detections
        assert detections
        tracks = Tracker().replay(detections.boxes, detections.stamps_ns / 1e9).get_confirmed_boxes()
        write_tracks(tracks_directory / f"{sequence.name}.txt", tracks, np.arange(len(detections.stamps_ns)))
    peers = {
        "TrackEval": partial(compute_trackeval_scores, sequences, tracks_directory),
        "trackers": partial(compute_roboflow_scores, sequences, tracks_directory),
        "motrics": lambda: compute_motrics_scores(read_motrics_sequences(sequences, tracks_directory)),
    }
    read_inputs = partial(read_sequences, sequences, tracks_directory)
    yield runner.compare(f"{TITLE} from files", 2, lambda: compute_scores(read_inputs()), peers, assert_same_scores)
    workload = partial(compute_scores, list(read_inputs()))
    peers = {"motrics": partial(compute_motrics_scores, list(read_motrics_sequences(sequences, tracks_directory)))}
    yield runner.compare(f"{TITLE}, once loaded", 2, workload, peers, assert_same_scores)
