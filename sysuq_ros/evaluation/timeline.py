"""Without labels: detections, flicker and image quality over time, and the segments to inspect first."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.boxes import NO_CLASS
from sysuq_ros.datasets.summaries import MIN_CONFIDENT_SCORE
from sysuq_ros.evaluation.advisory_results import MonitorFlags
from sysuq_ros.inference.outputs import ImageSummaryTable
from sysuq_ros.metrics.matching import find_overlapping_pairs
from sysuq_ros.monitor.image_features import IMAGE_STATISTICS, STATISTIC_NOISE_FLOOR
from sysuq_ros.recordings.recording import Recording

MAX_BIN_COUNT = 240
MIN_BIN_DURATION_S = 1.0
MIN_FRAMES_PER_BIN = 3  # in a video
SAME_OBJECT_IOU = 0.3  # between neighbouring frames
MIN_FLICKER_BOX_COUNT = 5  # confident boxes in a bin, for its flicker rate to be defined
MAX_SEGMENT_COUNT = 12
MAX_SEGMENTS_PER_RECORDING = 3  # exceeded only if there are too few recordings to reach MAX_SEGMENT_COUNT


@dataclass(frozen=True)
class QualityTimeline:
    """Means over equal bins of one recording. NaN marks a value that a bin cannot measure."""

    first_frames: IntArray
    start_s: FloatArray
    end_s: FloatArray
    detections: FloatArray  # per frame
    flicker: FloatArray  # the fraction of confident boxes that last for one frame, or vanish for one
    brightness: FloatArray  # in grey levels, as are the next three
    contrast: FloatArray
    detail: FloatArray
    noise: FloatArray
    flagged: FloatArray  # the fraction of frames with an active alarm

    @classmethod
    def from_recording(
        cls, recording: Recording, image_summaries: ImageSummaryTable | None, monitor_flags: MonitorFlags | None
    ) -> "QualityTimeline":
        frame_count = len(recording.stamps_ns)
        times_s = recording.times_s
        max_video_bins = min((times_s[-1] - times_s[0]) // MIN_BIN_DURATION_S, frame_count // MIN_FRAMES_PER_BIN)
        bin_count = int(np.clip(frame_count if recording.is_image_dataset else max_video_bins, 1, MAX_BIN_COUNT))
        bin_indices = np.arange(frame_count) * bin_count // frame_count
        first_frames = np.searchsorted(bin_indices, np.arange(bin_count))

        def compute_ratio(
            numerators: FloatArray | IntArray | BoolArray, denominators: IntArray | BoolArray, min_denominator: int = 1
        ) -> FloatArray:
            totals = np.bincount(bin_indices, denominators, bin_count)
            ratios = np.bincount(bin_indices, numerators, bin_count) / totals.clip(1)
            return np.where(totals >= min_denominator, ratios, np.nan)

        has_image = np.zeros(frame_count, bool)
        levels = np.zeros((frame_count, len(IMAGE_STATISTICS)))
        if image_summaries is not None:
            has_image = image_summaries.resolution[:, 0] > 0
            levels = np.exp(image_summaries.statistics) - STATISTIC_NOISE_FLOOR
        image_means = {
            statistic.name: compute_ratio(levels[:, column] * has_image, has_image)
            for column, statistic in enumerate(IMAGE_STATISTICS)
        }
        flicker = np.full(bin_count, np.nan)
        if not recording.is_image_dataset:
            flicker = compute_ratio(*_count_flickering_boxes(recording), MIN_FLICKER_BOX_COUNT)
        has_alarm = monitor_flags.alarm_mask if monitor_flags else np.zeros(frame_count, bool)
        detection_counts = np.diff(recording.detections.get_frame_offsets(frame_count))
        return cls(
            first_frames=first_frames,
            start_s=times_s[first_frames],
            end_s=np.append(times_s[first_frames[1:]], times_s[-1]),
            detections=compute_ratio(detection_counts, ~recording.skipped_mask),
            flicker=flicker,
            brightness=image_means["brightness"],
            contrast=image_means["contrast"],
            detail=image_means["fine detail"],
            noise=image_means["colour noise"],
            flagged=compute_ratio(has_alarm, np.full(frame_count, bool(monitor_flags))),
        )


@dataclass(frozen=True)
class Segment:
    recording: str
    start_s: float
    end_s: float
    frame: int  # index of the worst frame, among the frames that were used
    reason: str
    concern: float  # from 0 to 1


class _Indicator(NamedTuple):
    """A signal whose concern grows linearly from 0 at `harmless_value` to 1 at `worst_value`."""

    reason_template: str  # with one field for the value
    values: FloatArray
    harmless_value: float
    worst_value: float


def find_suspect_segments(timelines: Mapping[str, QualityTimeline]) -> list[Segment]:
    """Return the segments of highest concern, of which no two in one recording overlap."""
    median_detail = _compute_median(np.concatenate([timeline.detail for timeline in timelines.values()]))
    median_noise = _compute_median(np.concatenate([timeline.noise for timeline in timelines.values()]))
    max_count = max(MAX_SEGMENTS_PER_RECORDING, ceil(MAX_SEGMENT_COUNT / len(timelines)))
    selected = []
    for name, timeline in timelines.items():
        indicators = _iter_indicators(timeline, median_detail, median_noise)
        candidates = [segment for indicator in indicators for segment in _iter_segments(name, timeline, indicator)]
        disjoint: list[Segment] = []
        for segment in sorted(candidates, key=lambda segment: -segment.concern):
            if not any(segment.start_s <= other.end_s and other.start_s <= segment.end_s for other in disjoint):
                disjoint.append(segment)
        selected += disjoint[:max_count]
    return sorted(selected, key=lambda segment: -segment.concern)[:MAX_SEGMENT_COUNT]


def _iter_indicators(timeline: QualityTimeline, median_detail: float, median_noise: float) -> Iterator[_Indicator]:
    if np.nanmax(timeline.detections, initial=0) == 0:
        yield _Indicator("there are no detections", timeline.detections, 1, 0)
    if (median_count := _compute_median(timeline.detections)) >= 1:
        template = f"there are {{:.1f}} detections per frame, against a median of {median_count:.1f}"
        yield _Indicator(template, timeline.detections, median_count / 3, 0)
    yield _Indicator("the monitor's alarm is active in {:.0%} of the frames", timeline.flagged, 0, 1)
    yield _Indicator("{:.0%} of the confident detections flicker", timeline.flicker, 0.05, 0.7)
    yield _Indicator("the image is dark, at a mean of {:.0f} of 255", timeline.brightness, 45, 10)
    yield _Indicator("the image is overexposed, at a mean of {:.0f} of 255", timeline.brightness, 215, 250)
    yield _Indicator("the image has low contrast, at a standard deviation of {:.0f}", timeline.contrast, 15, 2)
    if median_detail > STATISTIC_NOISE_FLOOR:
        yield _Indicator("the image has {:.0%} of the median detail", timeline.detail / median_detail, 0.4, 0)
    yield _Indicator(
        "the image has {:.1f} times the median noise",
        timeline.noise / max(median_noise, STATISTIC_NOISE_FLOOR),
        2.5,
        15,
    )


def _iter_segments(recording_name: str, timeline: QualityTimeline, indicator: _Indicator) -> Iterator[Segment]:
    """Yield each run of consecutive bins in which `indicator` has a concern above 0."""
    reason_template, values, harmless_value, worst_value = indicator
    concern = ((values - harmless_value) / (worst_value - harmless_value)).clip(0, 1)
    for start, stop in np.flatnonzero(np.diff(concern > 0, prepend=False, append=False)).reshape(-1, 2).tolist():
        yield Segment(
            recording=recording_name,
            start_s=float(timeline.start_s[start]),
            end_s=float(timeline.end_s[stop - 1]),
            frame=int(timeline.first_frames[start + concern[start:stop].argmax()]),
            reason=reason_template.format(values[start:stop].mean()),
            concern=float(concern[start:stop].mean()),
        )


def _count_flickering_boxes(recording: Recording) -> tuple[IntArray, IntArray]:
    """Return each frame's count of flickering and of all confident boxes. Skipped frames are not neighbours."""
    processed_frames = np.flatnonzero(~recording.skipped_mask)
    boxes = recording.select_frames(~recording.skipped_mask).detections
    boxes = replace(boxes, label=np.full(len(boxes), NO_CLASS))
    has_neighbours = (boxes.frame > 0) & (boxes.frame < len(processed_frames) - 1)
    confident = boxes[(boxes.score >= MIN_CONFIDENT_SCORE) & has_neighbours]

    def has_overlap(frame_offset: int) -> BoolArray:
        shifted = replace(confident, frame=confident.frame + frame_offset)
        overlaps = find_overlapping_pairs(shifted, boxes, len(processed_frames) + 1)
        return np.bincount(overlaps.first[overlaps.iou >= SAME_OBJECT_IOU], minlength=len(confident)) > 0

    is_flickering = ~has_overlap(1) & (has_overlap(2) | ~has_overlap(-1))
    frame_indices = processed_frames[confident.frame]
    frame_count = len(recording.stamps_ns)
    return np.bincount(frame_indices[is_flickering], minlength=frame_count), np.bincount(
        frame_indices, minlength=frame_count
    )


def _compute_median(values: FloatArray) -> float:
    finite_values = values[~np.isnan(values)]
    return float(np.median(finite_values)) if len(finite_values) else np.nan
