"""Compare `Tracker.update` with trackforge's ByteTrack. Frames are converted to each one's format before timing."""

from functools import partial

import numpy as np
from trackforge import BYTETRACK

from benchmarks.peers.inputs import run_sysuq, simulate_crowd
from benchmarks.peers.timing import BenchmarkRunner, format_skipped_row
from sysuq_ros import Tracker
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.recordings.reader import open_source
from sysuq_ros.tracking.fitted_tracker import FittedTracker
from sysuq_ros.tracking.tracker_types import TRACKER_TYPES


def run_tracker(tracker_type, fitted, videos):
    """Track each of `videos`, and return the total number of confirmed tracks in their last frames."""
    track_count = 0
    for frames in videos:
        tracker = Tracker(tracker_type, fitted)
        for corners, scores, time_s in frames:
            tracks = tracker.update(corners, scores, time_s)
        track_count += tracks.confirmed.sum()
    return track_count


def run_bytetrack(videos):
    track_count = 0
    for frames in videos:
        tracker = BYTETRACK()
        for detections in frames:
            tracks = tracker.update(detections)
        track_count += len(tracks)
    return track_count


def assert_similar_track_counts(actual, reference):
    assert reference / 2 <= actual <= reference * 2, f"the last frames have {actual} tracks, and the peer's {reference}"


def to_trackforge_detections(boxes: Boxes):
    """Return one tuple per box: its left, top, width and height, its score, and a class id."""
    rectangles = np.hstack((boxes.corners[:, :2], boxes.corners[:, 2:] - boxes.corners[:, :2]))
    return [(box, score, 0) for box, score in zip(rectangles.tolist(), boxes.score.tolist(), strict=True)]


def iter_tracker_rows(runner: BenchmarkRunner, input_name, recordings: list[tuple[Boxes, np.ndarray]], fitted_by_type):
    videos = []
    peer_videos = []
    for boxes, times_s in recordings:
        frames = [boxes.select_frame(index) for index in range(len(times_s))]
        videos.append(
            [(frame.corners, frame.score, time_s) for frame, time_s in zip(frames, times_s.tolist(), strict=True)]
        )
        peer_videos.append(list(map(to_trackforge_detections, frames)))
    for tracker_type, fitted in fitted_by_type.items():
        yield runner.compare(
            f"`Tracker.update`, {tracker_type}, {input_name}",
            2,
            partial(run_tracker, tracker_type, fitted, videos),
            {"trackforge": partial(run_bytetrack, peer_videos)},
            assert_similar_track_counts,
            sum(map(len, videos)),
        )


def iter_rows(runner: BenchmarkRunner):
    fitted_by_type = {name: None for name, design in TRACKER_TYPES.items() if not design.trainer}
    if sequences := runner.list_mot17_sequences():
        for tracker_type in [name for name in TRACKER_TYPES if name not in fitted_by_type]:
            fitted_path = runner.temporary_directory / f"{tracker_type}.json"
            run_sysuq("fit", *sequences, "--tracker", tracker_type, "-o", fitted_path)
            fitted_by_type[tracker_type] = FittedTracker.load(fitted_path)
        streams = [open_source(sequence).detections for sequence in sequences]
        recordings = [(stream.boxes, stream.stamps_ns / 1e9) for stream in streams]
        yield from iter_tracker_rows(runner, "MOT17", recordings, fitted_by_type)
    else:
        yield format_skipped_row("`Tracker.update` on MOT17, and the designs that are fitted on it")
    for object_count, frame_count in ((10, 1000), (100, 200), (1000, 10 if runner.quick else 30)):
        recordings = [(simulate_crowd(object_count, frame_count), np.arange(frame_count) / 30)]
        yield from iter_tracker_rows(runner, f"{object_count:,} objects", recordings, fitted_by_type)
