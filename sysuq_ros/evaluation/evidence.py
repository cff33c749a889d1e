"""A pass needs independent, complete evidence. Every gate gets its units, its checks and its verdict from here.

- Independent: an interval counts groups, which copying, cutting or re-encoding a recording does not multiply.
- Complete: every labelled frame is scored, with the output that the vehicle had then (`Dataset.load_recording`).
  Missing labels or images, misread inputs and the model's own training data block a pass.

A table of costs has no frames to check. `datasets/grouping/rows.py` groups its rows, and drops their copies.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import inf
from typing import Literal

import numpy as np

from sysuq_ros.core.arrays import BoolArray, IntArray
from sysuq_ros.core.provenance import Provenance
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.datasets.grouping.content import DatasetContent
from sysuq_ros.datasets.grouping.groups import Block, Grouping, RecordingGroup, find_groups
from sysuq_ros.datasets.grouping.training import find_training_recordings
from sysuq_ros.metrics.confidence_intervals import Verdict, combine_verdicts
from sysuq_ros.metrics.units import Unit, get_group_indices

UnitName = Literal["recordings", "groups of pictures"]

# Confident detections are persistent if at least half of the frames in a window have one.
PERSISTENCE_WINDOW_FRAME_COUNT = 20
MAX_MISSING_IMAGE_FRACTION = 0.02  # of all labelled frames; a recorder drops a few


class Evidence:
    """The groups of a dataset, and the reasons why it cannot support a pass."""

    def __init__(self, content: DatasetContent, grouping: Grouping, sanity_warnings: list[str]) -> None:
        dataset = self._dataset = content.dataset
        self._grouping = grouping
        self._suspect_input_warnings = [
            *sanity_warnings,
            *_iter_missing_label_warnings(dataset),
            *_iter_missing_image_warnings(dataset),
        ]
        self._training_warnings: list[str] = []
        if model := dataset.model:
            names = find_training_recordings(content, model.training_extents, model.training_signatures)
            self.exclude_from_pass(names, "the detector was trained on these frames")

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Evidence:
        """Check `dataset`, whose infer stage has run, and find its groups. Raise InputError if it was misread."""
        sanity_warnings = dataset.run_sanity_checks()
        content = DatasetContent(dataset)
        return cls(content, find_groups(content), sanity_warnings)

    def for_dataset(self, dataset: Dataset) -> Evidence:
        """Check another detector's outputs on the same recordings. A mismatch with the labels is then its own fault."""
        return Evidence(DatasetContent(dataset), self._grouping, dataset.run_sanity_checks(raise_on_mismatch=False))

    @property
    def input_warnings(self) -> list[str]:
        """The findings that block a pass. `trust_inputs` overrides all but those on training data."""
        return [*self._suspect_input_warnings, *self._training_warnings]

    @property
    def allows_pass(self) -> bool:
        is_trusted = self._dataset.settings.trust_inputs or not self._suspect_input_warnings
        return is_trusted and not self._training_warnings

    @property
    def groups(self) -> list[RecordingGroup]:
        return self._grouping.groups

    @property
    def unit_name(self) -> UnitName:
        has_stills = any(metadata.is_image_dataset for metadata in self._dataset.metadata)
        return "groups of pictures" if has_stills else "recordings"

    def get_blocks(self, index: int) -> list[Block]:
        """Return the parts of one recording that belong to different units. A video is one block."""
        return self._grouping.blocks[index]

    def get_unit(self, index: int) -> Unit:
        """Return the unit of a video."""
        (block,) = self.get_blocks(index)
        return block.unit

    def get_fold_indices(self) -> IntArray:
        """Return each recording's fold for cross-validation, numbered from 0: its group.

        A lone group gives no interval, and so no pass. Its recordings are then held out one at a time.
        """
        group_indices = get_group_indices([blocks[0].unit for blocks in self._grouping.blocks])
        return group_indices if group_indices.any() else np.arange(len(group_indices))

    def find_training_recordings(self, origin: Provenance) -> list[str]:
        """Return the names of the recordings that overlap those on which `origin`'s file was fitted."""
        return find_training_recordings(DatasetContent(self._dataset), origin.recordings.values(), origin.signatures)

    def exclude_from_pass(self, recording_names: Iterable[str], cause: str) -> None:
        """Block a pass because something under test was fitted on `recording_names`."""
        self._training_warnings += [
            f"{name}: {cause}, so its scores here are optimistic: remove the recording" for name in recording_names
        ]

    def collect_warnings(self) -> list[str]:
        """Return `input_warnings`, followed by the dataset's other warnings."""
        return list(dict.fromkeys([*self.input_warnings, *self._dataset.collect_warnings()]))

    def compute_verdict(self, verdicts: Iterable[Verdict]) -> Verdict:
        """Return the worst of `verdicts`, and "undecided" in place of a pass that the evidence does not allow."""
        verdict = combine_verdicts(verdicts)
        return "undecided" if verdict == "holds" and not self.allows_pass else verdict


def _iter_missing_label_warnings(dataset: Dataset) -> Iterator[str]:
    """Warn about each recording that looks unlabelled. A format without empty rows cannot state a negative."""
    for index, metadata in enumerate(dataset.metadata):
        if metadata.labelled_mask.any() and not metadata.states_empty_frames and not dataset.get_object_count(index):
            frame_mask = dataset.get_confident_frame_mask(index)[~metadata.skipped_mask]
            if _has_persistent_detections(frame_mask):
                yield (
                    f"{metadata.name}: it has no ground-truth box, but confident detections in {frame_mask.sum():,} "
                    "frames, so its labels may be missing: label it, or if it is empty, set `trust_inputs=`"
                )


def _iter_missing_image_warnings(dataset: Dataset) -> Iterator[str]:
    """Warn if the model could not run on many labelled frames, which would otherwise be excused."""
    counts = {}
    for entry, metadata in zip(dataset.settings.recordings, dataset.metadata, strict=True):
        settings = dataset.settings.get_reader_settings(entry)
        start_s, end_s = settings.start or -inf, settings.end or inf
        counts[metadata.name] = sum(start_s <= time_s < end_s for time_s in metadata.missing_image_times_s)
    missing_count = sum(counts.values())
    labelled_count = missing_count + sum(int(metadata.labelled_mask.sum()) for metadata in dataset.metadata)
    if missing_count > MAX_MISSING_IMAGE_FRACTION * labelled_count:
        name = max(counts, key=counts.__getitem__)
        yield (
            f"{missing_count:,} of {labelled_count:,} labelled frames have no image ({counts[name]:,} in {name}), "
            "so they were not scored: record them again, or set `trust_inputs=`"
        )


def _has_persistent_detections(frame_mask: BoolArray) -> bool:
    window_size = min(PERSISTENCE_WINDOW_FRAME_COUNT, len(frame_mask))
    return bool(2 * np.convolve(frame_mask, np.ones(window_size), "valid").max() >= window_size)
