"""Test whether labels fit a stream of boxes clearly better at another resolution: stretched, padded or cropped."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.boxes import convert_to_centres
from sysuq_ros.datasets.label_fit import LabelFit, select_evenly, select_largest

MAX_PROBE_FRAME_COUNT = 24
MAX_PROBE_BOX_COUNT = 4  # of the labels and of the stream, in each probe frame
MAX_CANDIDATE_COUNT = 64
MAX_SIZE_RATIO = 1.5  # between a label and its scaled box, for the pair to propose that scale
MIN_INLIER_IOU = 0.4
MIN_STATIC_IOU = 0.85


class ScaleMisalignment(NamedTuple):
    """`label = scale * box + shift`, along x and y."""

    scale: FloatArray
    shift: FloatArray
    current_iou: float
    best_iou: float


def find_scale_misalignment(fit: LabelFit) -> ScaleMisalignment | None:
    """Return the scaling under which the labels of `fit` fit clearly better, if there is one."""
    boxes = fit.select_boxes(fit.frames)
    objects, candidates = (select_largest(side, MAX_PROBE_BOX_COUNT) for side in (fit.objects, boxes))
    probes = select_evenly(np.intersect1d(objects.frame, candidates.frame), MAX_PROBE_FRAME_COUNT)
    objects, candidates = (side[np.isin(side.frame, probes)] for side in (objects, candidates))
    object_rows, box_rows = np.nonzero(objects.frame[:, None] == candidates.frame)
    labels, sources = convert_to_centres(objects.corners[object_rows]), convert_to_centres(candidates.corners[box_rows])
    with np.errstate(all="ignore"):
        transform = _fit_transform(labels, sources)
    if transform is None:
        return None
    scale, shift = transform[:2], transform[2:]

    def compute_best_ious(scale: FloatArray, shift: FloatArray) -> FloatArray:
        return fit.compute_ious(replace(boxes, corners=boxes.corners * np.tile(scale, 2) + np.tile(shift, 2)))

    best_ious = compute_best_ious(scale, shift)
    matched = convert_to_centres(fit.objects.corners[best_ious >= MIN_INLIER_IOU])
    if len(matched) == 0:
        return None
    # Some stretch moves any one static box onto any other. It is evidence only if it makes their sizes agree too.
    is_static = (np.ptp(matched[:, :2], axis=0) < np.median(matched[:, 2:], axis=0)).all()
    if is_static and np.median(best_ious) < MIN_STATIC_IOU:
        return None
    baselines = [fit.ious]
    # A displacement by less than a box is an error of localization, if a constant one explains it as well.
    displacement = np.median(matched[:, :2] - (matched[:, :2] - shift) / scale, axis=0)
    if (np.abs(displacement) < np.median(matched[:, 2:], axis=0)).all():
        baselines.append(compute_best_ious(np.ones(2), displacement))
    if not all(fit.is_clearly_better(best_ious, ious, np.ones(len(ious), bool)) for ious in baselines):
        return None
    return ScaleMisalignment(scale, shift, float(fit.ious.mean()), float(best_ious.mean()))


def _fit_transform(labels: FloatArray, sources: FloatArray) -> FloatArray | None:
    """Return the scale and shift that the most pairs of centre-size boxes agree on, as one array of four values.

    Each pair proposes a stretch, and a uniform scale with padding along either axis.
    """
    ratios = labels[:, :2] / sources[:, :2]
    proposals = [np.hstack((ratios, np.zeros_like(ratios)))]
    for scales in (ratios[:, [0, 0]], ratios[:, [1, 1]]):
        proposals.append(np.hstack((scales, labels[:, :2] - scales * sources[:, :2])))
    best_transform, best_score = None, 0.0
    for transforms, margin in zip(proposals, (1.0, 0.9, 0.9), strict=True):  # a stretch wins a near tie
        size_errors = np.abs(np.log(labels[:, 2:] / (sources[:, 2:] * transforms[:, :2])))
        is_plausible = (size_errors < np.log(MAX_SIZE_RATIO)).all(axis=1)
        if not is_plausible.any():
            continue
        rows = select_evenly(np.flatnonzero(is_plausible), MAX_CANDIDATE_COUNT)
        ious = _compute_ious(labels, sources, transforms[rows])
        ious *= (ious >= MIN_INLIER_IOU) & is_plausible
        best = ious.sum(axis=1).argmax()
        if (score := margin * ious[best].sum()) > best_score:
            best_transform, best_score = np.median(transforms[ious[best] > 0], axis=0), score
    return best_transform


def _compute_ious(labels: FloatArray, sources: FloatArray, transforms: FloatArray) -> FloatArray:
    """Return the IoU of each pair of centre-size boxes under each of `transforms`."""
    scales, shifts = transforms[:, None, :2], transforms[:, None, 2:]
    sizes = sources[:, 2:] * scales
    distances = np.abs(sources[:, :2] * scales + shifts - labels[:, :2])
    overlaps = (
        np.minimum((sizes + labels[:, 2:]) / 2 - distances, np.minimum(sizes, labels[:, 2:])).clip(0).prod(axis=2)
    )
    return np.nan_to_num(overlaps / (sizes.prod(axis=2) + labels[:, 2:].prod(axis=1) - overlaps))
