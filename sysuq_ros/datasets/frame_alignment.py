"""Test whether labels fit a stream of boxes clearly better on other frames: at another offset or stride.

Every hypothesis is a line, `frame = stride * labelled_frame + offset`, in the frame indices of the source.
"""

from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.boxes import NO_CLASS, Boxes
from sysuq_ros.datasets.label_fit import MIN_FRAME_COUNT, GainThreshold, LabelFit, select_evenly, select_largest
from sysuq_ros.metrics.matching import find_overlapping_pairs

MAX_PROBE_FRAME_COUNT = 24  # labelled frames that are compared with every frame
MAX_PROBE_BOX_COUNT = 4  # of each
# In a larger recording, the search covers its start.
MAX_SEARCH_BOX_COUNT = 100_000
MAX_SEARCH_FRAME_COUNT = 50_000
SEARCH_CHUNK_BOX_COUNT = 250  # bounds the memory: in a static scene, each box overlaps every probe
MAX_LISTED_STRIDE = 300  # larger and fractional strides come only from pairs of probes
# A line through two probes can fit by chance, so it must fit this much better than the best listed hypothesis.
FITTED_LINE_MARGIN = 1.1
SHUFFLE_THRESHOLD = GainThreshold(0.05, 2.5, 0)
MIN_ISOLATED_FRACTION = 0.9
MIN_PERSISTENT_FRACTION = 0.5


class FrameMapping(NamedTuple):
    stride: float
    offset: float

    def map_indices(self, source_indices: IntArray) -> IntArray:
        return np.rint(self.stride * source_indices + self.offset).astype(np.int64)


class FrameMisalignment(NamedTuple):
    mapping: FrameMapping
    current_iou: float  # the mean over labelled objects of their best IoU
    best_iou: float


class FrameLookup:
    """Finds the frames on which the stream has output by their index in the source."""

    def __init__(self, source_indices: IntArray, available_mask: BoolArray) -> None:
        self.source_indices = source_indices
        self._frames = np.full(source_indices[-1] + 2, -1)
        self._frames[source_indices[available_mask]] = np.flatnonzero(available_mask)

    def find_frames(self, source_indices: IntArray) -> IntArray:
        """Return the frame at each of `source_indices`, or -1 where there is none."""
        return self._frames[source_indices.clip(-1, len(self._frames) - 1)]


def find_frame_misalignment(fit: LabelFit, lookup: FrameLookup) -> FrameMisalignment | None:
    """Return the mapping under which the labels of `fit` fit clearly better, if there is one."""
    source_indices = lookup.source_indices[fit.frames]
    for mapping in _list_best_mappings(fit, lookup):
        frames = lookup.find_frames(mapping.map_indices(source_indices))
        if (is_available := frames >= 0).sum() < MIN_FRAME_COUNT:
            continue
        ious = fit.compute_ious(fit.select_boxes(frames))
        object_mask = is_available[fit.objects.frame]
        if ious[object_mask].mean() <= fit.ious.mean() or not fit.is_clearly_better(ious, fit.ious, object_mask):
            continue
        # Static objects fit any frame in which they are detected. A true mapping also beats its own frames, shuffled.
        frames[is_available] = np.random.default_rng(0).permutation(frames[is_available])
        if fit.is_clearly_better(ious, fit.compute_ious(fit.select_boxes(frames)), object_mask, [SHUFFLE_THRESHOLD]):
            return FrameMisalignment(mapping, float(fit.ious[object_mask].mean()), float(ious[object_mask].mean()))
    return None


def find_label_spacing(fit: LabelFit, lookup: FrameLookup, empty_mask: BoolArray) -> int | None:
    """Return the median spacing of the frames with objects, if those objects persist in frames that count as empty.

    `empty_mask` selects the labelled frames without a box.
    """
    source_indices = lookup.source_indices[fit.frames]
    previous_frames, next_frames = (lookup.find_frames(source_indices + step) for step in (-1, 1))
    is_empty = np.append(empty_mask, True)
    if (is_empty[previous_frames] & is_empty[next_frames]).mean() < MIN_ISOLATED_FRACTION:
        return None
    next_frames = np.where(is_empty[next_frames], next_frames, -1)
    persistent_count = (fit.compute_ious(fit.select_boxes(next_frames)) > 0).sum()
    if persistent_count < max(MIN_FRAME_COUNT, MIN_PERSISTENT_FRACTION * (fit.ious > 0).sum()):
        return None
    return int(np.median(np.diff(lookup.source_indices[fit.object_frames])))


def _list_best_mappings(fit: LabelFit, lookup: FrameLookup) -> list[FrameMapping]:
    """Return the mappings that gain the most on a few probe frames, and then the two nearest offsets."""
    last_frame = min(len(lookup.source_indices), MAX_SEARCH_FRAME_COUNT) - 1
    if len(fit.boxes) > MAX_SEARCH_BOX_COUNT:
        last_frame = min(last_frame, fit.boxes.frame[MAX_SEARCH_BOX_COUNT])
    probes = np.flatnonzero(fit.frames <= last_frame)
    # Under a large stride, only the first probes map into the searched frames.
    probes = np.union1d(probes[:MIN_FRAME_COUNT], select_evenly(probes, MAX_PROBE_FRAME_COUNT))
    nearest_mappings = [FrameMapping(1, 1), FrameMapping(1, -1)]
    if len(probes) < MIN_FRAME_COUNT:
        return nearest_mappings
    similarities = _compute_similarities(fit, probes, last_frame + 1)
    gains = similarities - similarities[np.arange(len(probes)), fit.frames[probes], None]
    gains = np.pad(gains, ((0, 0), (0, 1)))  # a frame that does not exist gains nothing
    probe_indices = lookup.source_indices[fit.frames[probes]]
    peak_indices = lookup.source_indices[similarities.argmax(axis=1)].astype(np.float64)

    def find_best(strides: FloatArray, offsets: FloatArray) -> tuple[float, FrameMapping]:
        totals = np.zeros(len(strides))
        for probe_gains, probe_index in zip(gains, probe_indices.tolist(), strict=True):
            frames = lookup.find_frames(np.rint(strides * probe_index + offsets).astype(np.int64))
            totals += probe_gains[frames.clip(max=last_frame + 1)]
        best = totals.argmax()
        return totals[best], FrameMapping(float(strides[best]), float(offsets[best]))

    offsets = np.arange(-probe_indices[-1], lookup.source_indices[last_frame] - probe_indices[0] + 1, dtype=np.float64)
    offsets = offsets[np.argsort(np.abs(offsets), kind="stable")]
    strides = np.arange(2.0, MAX_LISTED_STRIDE + 1)
    gain, mapping = find_best(
        np.concatenate((np.ones(len(offsets)), strides, strides, 1 / strides)),
        np.concatenate((offsets, 0 * strides, strides - 1, 0 * strides)),  # every Nth frame, from the first or the Nth
    )
    first, second = np.triu_indices(len(probes), 1)
    slopes = (peak_indices[second] - peak_indices[first]) / (probe_indices[second] - probe_indices[first])
    slopes, first = slopes[slopes > 0], first[slopes > 0]
    mappings = [mapping, *nearest_mappings]
    for strides in (np.rint(slopes).clip(1), slopes) if len(slopes) else ():
        line_gain, line = find_best(strides, peak_indices[first] - strides * probe_indices[first])
        if line_gain > FITTED_LINE_MARGIN * gain:
            gain = line_gain
            mappings.insert(0, line)
    return list(dict.fromkeys(mappings))


def _compute_similarities(fit: LabelFit, probes: IntArray, frame_count: int) -> FloatArray:
    """Return for each of `probes` and each frame the sum over the probe's largest objects of their best IoU."""
    probe_by_sample = np.full(len(fit.frames), -1)
    probe_by_sample[probes] = np.arange(len(probes))
    objects = select_largest(fit.objects.remap_frames(probe_by_sample), MAX_PROBE_BOX_COUNT)
    boxes = fit.boxes[: np.searchsorted(fit.boxes.frame, frame_count)]
    best_ious = np.zeros((len(objects), frame_count), np.float32)
    merged_objects = _merge_frames(objects)
    for start in range(0, len(boxes), SEARCH_CHUNK_BOX_COUNT):
        chunk = boxes[start : start + SEARCH_CHUNK_BOX_COUNT]
        pairs = find_overlapping_pairs(_merge_frames(chunk), merged_objects, 1)
        np.maximum.at(best_ious, (pairs.second, chunk.frame[pairs.first]), pairs.iou.astype(np.float32))
    return np.add.reduceat(best_ious, objects.get_frame_offsets(len(probes))[:-1])


def _merge_frames(boxes: Boxes) -> Boxes:
    return Boxes.from_columns(np.zeros(len(boxes)), boxes.corners, label=NO_CLASS)
