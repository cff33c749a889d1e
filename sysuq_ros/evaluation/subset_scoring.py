"""The metric inputs of requirements with `where`.

All boxes are matched first, and the filter is applied to the result. A label outside it is not missed, and the box
that matches that label is not false. An unmatched box is false only if it lies inside the filter itself.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from sysuq_ros.core.arrays import BoolArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.spill import SpillStore
from sysuq_ros.evaluation.box_filter import BoxFilter, SubsetKey
from sysuq_ros.evaluation.metric_registry import MetricInputs
from sysuq_ros.evaluation.settings import ScoringSettings
from sysuq_ros.metrics.average_precision import CocoMatches
from sysuq_ros.metrics.detection import DetectionMatches, DetectorStatistics
from sysuq_ros.metrics.matching import IGNORED, TrackOverlaps, select_objects
from sysuq_ros.metrics.object_coverage import compute_object_coverage
from sysuq_ros.recordings.recording import Recording
from sysuq_ros.tracking.zones import FrameZone

if TYPE_CHECKING:
    from sysuq_ros.datasets.dataset import Dataset
    from sysuq_ros.evaluation.advisory_results import AdvisoryRun

Subsets = dict[SubsetKey, MetricInputs]
MaskFunction = Callable[[Boxes], BoolArray]


def validate_filters(settings: ScoringSettings, dataset: Dataset) -> None:
    """Raise InputError if a requirement's `where` needs a tag, a zone or a camera pose that the study lacks."""
    tags = {tag for entry in settings.recordings for tag in entry.tags}
    for requirement in settings.requirements:
        if requirement.where:
            requirement.where.validate(tags, dataset.zone_names, settings.camera_pose is not None)


class SubsetScorer:
    """Scores one recording, or some of its frames, under each filter whose tags select it."""

    def __init__(self, settings: ScoringSettings, recording: Recording) -> None:
        self._settings = settings
        self._recording = recording
        self._metrics_by_key: dict[SubsetKey, list[str]] = {}
        for requirement in settings.requirements:
            if (key := requirement.subset_key) and key.where.includes_recording(self._tags):
                self._metrics_by_key.setdefault(key, []).append(requirement.metric)

    def score_detector(self, matches: DetectionMatches, spill_store: SpillStore | None) -> Subsets:
        """Return the inputs of the detector's requirements. One on AP needs `spill_store`."""
        recording, specification = self._recording, self._settings.specification
        subsets = {}
        for key, metrics in self._metrics_by_key.items():
            if not key.is_detector:
                continue
            get_mask = self._create_mask_function(key.where)
            coco_matches = None
            if spill_store is not None and {"ap", "ap50"} & set(metrics):
                coco_matches = CocoMatches.from_boxes(
                    matches.detections, recording.truth, recording.labelled_mask, recording.image_id_ranks, get_mask
                ).spill(spill_store)
            statistics = DetectorStatistics.from_matches(
                _select_matches(matches, get_mask), specification.confidence_bin, specification.box_bin, coco_matches
            )
            subsets[key] = MetricInputs.from_detector(statistics)
        return subsets

    def score_tracks(self, tracks: Boxes) -> Subsets:
        """Return the inputs of the tracker's requirements, without the advisory's. `tracks` are the confirmed ones."""
        keys = [key for key in self._metrics_by_key if not key.is_detector]
        if not keys:
            return {}
        recording = self._recording
        overlaps = TrackOverlaps.from_boxes(tracks, recording.truth, recording.labelled_mask, self._settings.match_iou)
        coverage = compute_object_coverage(overlaps)
        subsets = {}
        for key in keys:
            get_mask = self._create_mask_function(key.where)
            selected = overlaps.select_subset(get_mask(select_objects(recording.truth)), get_mask(tracks))
            inputs = MetricInputs.from_overlaps(selected, recording, None, with_coverage=True)
            assert inputs.coverage
            # A track is false by its whole life, and counts if any of its boxes does.
            is_counted = np.isin(coverage.false_track_ids, tracks.id[selected.is_evaluated])
            subset_coverage = replace(
                inputs.coverage,
                false_track_ids=coverage.false_track_ids[is_counted],
                false_track_weights=coverage.false_track_weights[is_counted],
            )
            subsets[key] = replace(inputs, coverage=subset_coverage)
        return subsets

    @cached_property
    def _tags(self) -> tuple[str, ...]:
        return self._settings.recordings[self._settings.get_recording_names().index(self._recording.name)].tags

    @cached_property
    def _zones(self) -> dict[str, FrameZone]:
        zones = self._recording.get_frame_zones(self._settings.incursions.max_outline_age)
        return {name.lower(): zone for name, zone in zones.items()}

    def _create_mask_function(self, where: BoxFilter) -> MaskFunction:
        zones = self._zones if where.get_conditions("zone") else {}
        return partial(where.get_mask, zones=zones, camera=self._recording.zone_layout.camera)


def add_advisory(inputs: MetricInputs, run: AdvisoryRun | None) -> MetricInputs:
    """Return `inputs` with the score of `run`. A subset gets that of its zone, or else that of all zones."""
    if run is None:
        return inputs
    zone_runs = {name.lower(): zone_run for name, zone_run in run.zones.items()}
    subsets = {}
    for key, subset in inputs.subsets.items():
        zone_conditions = key.where.get_conditions("zone")
        subset_run = zone_runs.get(zone_conditions[0].value) if zone_conditions else run
        subsets[key] = replace(subset, advisory=subset_run.score if subset_run else None)
    return replace(inputs, advisory=run.score, subsets=subsets)


def _select_matches(matches: DetectionMatches, get_mask: MaskFunction) -> DetectionMatches:
    """Keep the selected labels, and ignore each detection that belongs to another label or lies outside the filter."""
    objects, detections, matched_ids = matches.objects, matches.detections, matches.matched_ids
    object_mask = get_mask(objects)
    is_matched = matched_ids >= 0
    object_ids = np.unique(objects.id)

    def get_keys(frames: IntArray, ids: IntArray) -> IntArray:
        return frames * len(object_ids) + np.searchsorted(object_ids, ids)  # an id is unique in its frame

    is_evaluated = get_mask(detections)
    is_evaluated[is_matched] = np.isin(
        get_keys(detections.frame[is_matched], matched_ids[is_matched]),
        get_keys(objects.frame[object_mask], objects.id[object_mask]),
    )
    return DetectionMatches(
        objects[object_mask], matches.is_recalled[object_mask], detections, np.where(is_evaluated, matched_ids, IGNORED)
    )
