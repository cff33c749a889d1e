"""Align the streams of a `Source` to one sequence of frames, validate their boxes, and return a `Recording`."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray, IntArray
from sysuq_ros.core.boxes import MAX_BOXES_PER_FRAME, NO_ID, PIXEL_DECIMALS, RESERVED_CLASSES, Boxes, has_track_ids
from sysuq_ros.core.chunks import get_chunk_size
from sysuq_ros.core.errors import InputError
from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.recordings.recording import Recording
from sysuq_ros.recordings.source import BoxStream, Source
from sysuq_ros.recordings.timestamps import match_stamps

MAX_SKIP_NS = NS_PER_SECOND  # after a longer gap, the nodes report their input as stale
PERIOD_QUANTILE = 0.05  # of the gaps between detection messages, that is taken as the detector's period
MAX_SKIP_PERIODS = 1.6  # a detector that alternates between two and three frames stays within it
MAX_HOLD_PERIODS = 0.85  # within a longer gap; under 1, so that jitter never holds a message for a whole period
EXACT_STAMP_TOLERANCE_NS = NS_PER_SECOND // 1000
# Detection stamps count as delayed if both of these fractions of the labelled frames hold.
MAX_EXACT_FRACTION = 0.02
MIN_DELAYED_FRACTION = 0.2


class AlignedBoxes(NamedTuple):
    """The boxes of one stream, indexed by frame."""

    boxes: Boxes
    message_mask: BoolArray  # the frames for which the stream has a message
    warnings: list[str]

    @classmethod
    def create_empty(cls, frame_count: int) -> "AlignedBoxes":
        return cls(Boxes.from_columns([], []), np.zeros(frame_count, bool), [])


class _Timeline(NamedTuple):
    stamps_ns: IntArray
    skipped_mask: BoolArray
    warnings: list[str]

    @classmethod
    def without_skips(cls, stamps_ns: IntArray) -> "_Timeline":
        return cls(stamps_ns, np.zeros(len(stamps_ns), bool), [])


def synchronize_source(source: Source, use_image_stamps: bool, for_scoring: bool = True) -> Recording:
    """Return `source` as a recording.

    Args:
        source: The streams to align.
        use_image_stamps: Make one frame per image, as a detector needs. Otherwise there is one per detection message.
        for_scoring: Give each labelled box an id that is unique in its frame. Otherwise the ids are unchanged.
    """
    path = source.path
    if use_image_stamps and source.images:
        timeline = _Timeline.without_skips(source.images.get_stamps_ns())
        stamps_ns = timeline.stamps_ns
        detections = AlignedBoxes.create_empty(len(stamps_ns))
        non_finite_mask = np.zeros(len(stamps_ns), bool)
    elif source.detections and len(source.detections.stamps_ns):
        timeline = _build_detection_timeline(source.detections, source.truth, path)
        stamps_ns = timeline.stamps_ns
        detections = align_detections(source.detections, stamps_ns, path)
        non_finite_mask = _find_non_finite_frames(source.detections, stamps_ns)
    elif source.images:
        raise InputError(f"{path} has no detections: give a detector with `model=`")
    else:
        raise InputError(f"{path} has no detections: record a Detection2DArray topic, or add det/det.txt")

    truth = _align_truth(source.truth, stamps_ns, path) if source.truth else AlignedBoxes.create_empty(len(stamps_ns))
    is_trackable = has_track_ids(truth.boxes) and not source.is_image_dataset
    if source.truth and for_scoring:
        if is_trackable:
            truth = _assign_unique_ids(truth, path, source.truth.origin)
        else:
            truth = _assign_sequential_ids(truth, source.is_image_dataset)
    tracks = {name: align_tracks(stream, stamps_ns, path) for name, stream in source.tracks.items()}
    box_warnings = [warning for aligned in (detections, truth, *tracks.values()) for warning in aligned.warnings]
    return Recording(
        name=source.name,
        path=path,
        files=source.files,
        boxes_digest=_hash_boxes(truth.boxes) or _hash_boxes(detections.boxes),
        images=source.images,
        declared_image_size=source.declared_image_size,
        outlines=source.outlines,
        stamps_ns=stamps_ns,
        times_s=(stamps_ns - stamps_ns[0]) / NS_PER_SECOND,
        source_indices=np.arange(len(stamps_ns)),
        labelled_mask=truth.message_mask,
        non_finite_mask=non_finite_mask,
        skipped_mask=timeline.skipped_mask,
        image_id_ranks=_align_image_id_ranks(source.truth, stamps_ns),
        is_image_dataset=source.is_image_dataset,
        is_trackable=is_trackable,
        has_label_file=bool(source.truth and source.truth.is_from_file),
        states_empty_frames=bool(source.truth and source.truth.states_empty_frames),
        missing_image_times_s=_find_missing_images(source.truth, stamps_ns) if use_image_stamps else (),
        stream_origins=source.get_stream_origins(),
        input_warnings=(*source.collect_warnings(), *timeline.warnings, *box_warnings),
        detections=detections.boxes,
        truth=truth.boxes,
        tracks={name: aligned.boxes for name, aligned in tracks.items()},
    )


def align_detections(stream: BoxStream, stamps_ns: IntArray, path: Path) -> AlignedBoxes:
    """Align `stream` to the frames at `stamps_ns`. Raise InputError if a score is outside [0, 1]."""
    aligned = _align_boxes(stream, stamps_ns, path)
    scores = aligned.boxes.score
    if len(scores) and not 0 <= scores.min() <= scores.max() <= 1:
        raise InputError(
            f"{path}: detection scores range from {scores.min():.3g} to {scores.max():.3g}, "
            "so they are not probabilities: map them to [0, 1], or run a detector with `model=`"
        )
    return aligned


def align_tracks(stream: BoxStream, stamps_ns: IntArray, path: Path) -> AlignedBoxes:
    """Align `stream` to the frames at `stamps_ns`, with scores of 1 and ids that are unique in each frame."""
    return _assign_unique_ids(_align_boxes(_reset_scores(stream), stamps_ns, path), path, stream.origin)


def _build_detection_timeline(detections: BoxStream, truth: BoxStream | None, path: Path) -> _Timeline:
    """Return one frame per detection message, plus the labelled frames that have no message.

    A labelled frame has no message either because a slow detector skipped it, or because nothing was detected.
    """
    if truth is None or len(truth.stamps_ns) == 0:
        return _Timeline.without_skips(detections.stamps_ns)
    message_indices = match_stamps(truth.stamps_ns, detections.stamps_ns)
    _check_stamp_delay(detections, truth, message_indices, path)
    unmatched_ns = truth.stamps_ns[message_indices < 0]
    if len(unmatched_ns) == len(truth.stamps_ns):  # `_align_boxes` raises the error for this
        unmatched_ns = unmatched_ns[:0]
    skipped_ns = unmatched_ns[_find_skipped_frames(unmatched_ns, detections.stamps_ns)]
    warnings = []
    description = f"of {len(truth.stamps_ns)} labelled frames have no message on {detections.origin}"
    if len(skipped_ns):
        warnings.append(
            f"{len(skipped_ns)} {description}, because the detector skipped them: they are scored with its previous "
            "detections, and with the trackers' previous tracks"
        )
    if empty_count := len(unmatched_ns) - len(skipped_ns):
        warnings.append(f"{empty_count} {description}, and count as frames without detections")
    stamps_ns = np.union1d(detections.stamps_ns, unmatched_ns)
    return _Timeline(stamps_ns, np.isin(stamps_ns, skipped_ns), warnings)


def _find_missing_images(truth: BoxStream | None, image_stamps_ns: IntArray) -> tuple[float, ...]:
    """Return the times of the labelled frames without an image, except where the camera is merely slower."""
    if truth is None:
        return ()
    unmatched_ns = truth.stamps_ns[match_stamps(truth.stamps_ns, image_stamps_ns) < 0]
    missing_ns = unmatched_ns[~_find_skipped_frames(unmatched_ns, image_stamps_ns)]
    return tuple(((missing_ns - image_stamps_ns[0]) / NS_PER_SECOND).tolist())


def _find_skipped_frames(unmatched_ns: IntArray, message_stamps_ns: IntArray) -> BoolArray:
    """Return the mask of `unmatched_ns` at which the previous message of a slow stream still stands.

    It stands through a gap of about the stream's period, and for one period of a longer gap. The period is a low
    quantile of the gaps, which withheld messages do not lengthen.
    """
    if len(message_stamps_ns) < 2:
        return np.zeros(len(unmatched_ns), bool)
    period_ns = np.quantile(np.diff(message_stamps_ns), PERIOD_QUANTILE, method="lower")
    edges_ns = np.concatenate(([-np.inf], message_stamps_ns - message_stamps_ns[0], [np.inf]))
    times_ns = unmatched_ns - message_stamps_ns[0]
    next_indices = np.searchsorted(edges_ns, times_ns)
    gaps_ns, ages_ns = np.diff(edges_ns)[next_indices - 1], times_ns - edges_ns[next_indices - 1]
    is_held = (gaps_ns <= MAX_SKIP_PERIODS * period_ns) | (ages_ns < MAX_HOLD_PERIODS * period_ns)
    return np.asarray(is_held & (ages_ns <= MAX_SKIP_NS))


def _check_stamp_delay(detections: BoxStream, truth: BoxStream, message_indices: IntArray, path: Path) -> None:
    """Reject detections stamped with their publication time, which closely follow the labels but rarely equal one."""
    message_stamps_ns = detections.stamps_ns
    is_matched = message_indices >= 0
    errors_ns = np.abs(message_stamps_ns[message_indices[is_matched]] - truth.stamps_ns[is_matched])
    exact_count = (errors_ns <= EXACT_STAMP_TOLERANCE_NS).sum()
    next_indices = np.searchsorted(message_stamps_ns, truth.stamps_ns)
    delays_ns = message_stamps_ns[next_indices.clip(max=len(message_stamps_ns) - 1)] - truth.stamps_ns
    is_delayed = ~is_matched & (next_indices < len(message_stamps_ns)) & ~np.isin(next_indices, message_indices)
    is_delayed &= (delays_ns < MAX_SKIP_NS) & (np.diff(next_indices, append=-1) != 0)
    if exact_count <= MAX_EXACT_FRACTION * len(is_matched) and is_delayed.mean() > MIN_DELAYED_FRACTION:
        delay_s = float(np.median(delays_ns[is_delayed | is_matched])) / NS_PER_SECOND
        raise InputError(
            f"{path}: header.stamp on {detections.origin} is about {delay_s:.3f} s later than the image's, plus any "
            "number of frame periods: stamp each message with its image's time, or give the delay as `latency=`"
        )


def _align_boxes(stream: BoxStream, stamps_ns: IntArray, path: Path) -> AlignedBoxes:
    """Re-index the boxes by frame, round their corners, and drop unmatched messages and invalid boxes."""
    warnings = []
    origin = stream.origin
    frame_indices = match_stamps(stream.stamps_ns, stamps_ns)
    if unmatched_count := int((frame_indices < 0).sum()):
        if unmatched_count == len(frame_indices):
            raise InputError(
                f"{path}: no header.stamp on {origin} matches a frame: stamp each message with its image's time"
            )
        warnings.append(
            f"{unmatched_count} of {len(frame_indices)} messages on {origin} match no frame and were dropped"
        )
    boxes = stream.boxes.remap_frames(frame_indices)
    with np.errstate(all="ignore"):
        corners = boxes.corners.round(PIXEL_DECIMALS)
        corners += 0.0  # converts -0.0 to 0.0
    boxes = replace(boxes, corners=corners)
    valid_mask = boxes.get_valid_mask()
    if len(boxes) and not valid_mask.any():
        raise InputError(f"{path}: no box on {origin} has a size and a score: set the fields bbox and results")
    if not valid_mask.all():
        warnings.append(f"{(~valid_mask).sum()} boxes on {origin} are empty or not finite and were dropped")
    if len(boxes) and (max_count := np.bincount(boxes.frame).max()) > MAX_BOXES_PER_FRAME:
        raise InputError(
            f"{path}: a frame on {origin} has {max_count} boxes, over the limit of {MAX_BOXES_PER_FRAME}: apply NMS"
        )
    return AlignedBoxes(boxes[valid_mask], np.isin(np.arange(len(stamps_ns)), frame_indices), warnings)


def _align_truth(stream: BoxStream, stamps_ns: IntArray, path: Path) -> AlignedBoxes:
    aligned = _align_boxes(_reset_scores(stream), stamps_ns, path)
    classes = tuple(name.lower() if name.lower() in RESERVED_CLASSES else name for name in aligned.boxes.classes)
    return aligned._replace(boxes=replace(aligned.boxes, classes=classes))


def _align_image_id_ranks(truth: BoxStream | None, stamps_ns: IntArray) -> IntArray | None:
    if truth is None or truth.image_id_ranks is None:
        return None
    return truth.image_id_ranks[match_stamps(stamps_ns, truth.stamps_ns)]  # arbitrary for an unlabelled frame


def _reset_scores(stream: BoxStream) -> BoxStream:
    """Return `stream` with every score set to 1."""
    if (stream.boxes.score == 1).all():
        return stream
    return replace(stream, boxes=replace(stream.boxes, score=np.ones(len(stream.boxes))))


def _find_non_finite_frames(detections: BoxStream, stamps_ns: IntArray) -> BoolArray:
    message_indices = detections.boxes.frame[~detections.boxes.get_finite_mask()]
    return np.isin(np.arange(len(stamps_ns)), match_stamps(detections.stamps_ns, stamps_ns)[message_indices])


def _assign_sequential_ids(aligned: AlignedBoxes, is_image_dataset: bool) -> AlignedBoxes:
    """Assign ids to labels without track ids.

    In an image dataset, every box is a distinct object. In a video, ids restart in each frame, so that the object
    count is its lower bound: the largest number of boxes in one frame.
    """
    boxes = aligned.boxes
    frame_offsets = 0 if is_image_dataset else np.searchsorted(boxes.frame, boxes.frame)
    return aligned._replace(boxes=replace(boxes, id=np.arange(len(boxes)) - frame_offsets))


def _assign_unique_ids(aligned: AlignedBoxes, path: Path, origin: str) -> AlignedBoxes:
    """Give every box an id that is unique in its frame, keeping the given track ids where possible."""
    boxes = aligned.boxes
    warnings = list(aligned.warnings)
    is_object = ~boxes.get_reserved_mask()
    has_id = is_object & (boxes.id != NO_ID)
    if is_object.any() and not has_id.any():
        raise InputError(f"{path}: the boxes on {origin} have no ids: give each object one (in CVAT, label tracks)")
    if missing_count := int((is_object & ~has_id).sum()):
        warnings.append(f"{missing_count} boxes on {origin} have no id, and each counts as a separate object")
    ids = boxes.id if has_id.all() else np.where(has_id, boxes.id, boxes.id.max(initial=0) + 1 + np.arange(len(boxes)))
    if _find_duplicate_id(boxes.frame, ids) is not None:  # some tools number ids per class
        ids = np.unique(np.column_stack((boxes.label, ids)), axis=0, return_inverse=True)[1].ravel()
    if (row := _find_duplicate_id(boxes.frame, ids)) is not None:
        raise InputError(
            f"{path}: id {boxes.id[row]} occurs twice in frame {boxes.frame[row] + 1} of {origin}: remove one box"
        )
    return AlignedBoxes(replace(boxes, id=ids), aligned.message_mask, warnings)


def _find_duplicate_id(frame_indices: IntArray, ids: IntArray) -> int | None:
    """Return the index of a row that repeats an id within its frame, if there is one."""
    order = np.lexsort((ids, frame_indices))
    duplicate_rows = order[1:][(np.diff(frame_indices[order]) == 0) & (np.diff(ids[order]) == 0)]
    return int(duplicate_rows[0]) if len(duplicate_rows) else None


def _hash_boxes(boxes: Boxes) -> str | None:
    """Return a digest of the corners that does not depend on the order of the boxes."""
    if len(boxes) == 0:
        return None
    digest = hashlib.sha256()
    for rows in np.array_split(np.lexsort(boxes.corners.T), len(boxes) // get_chunk_size() + 1):
        digest.update(boxes.corners[rows].tobytes())
    return digest.hexdigest()[:32]
