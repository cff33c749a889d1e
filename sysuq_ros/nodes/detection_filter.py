"""Applies the tracker's `class_map`, checks its names, and counts the confident detections that a setting drops."""

import time
from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.class_mapping import build_class_mapping
from sysuq_ros.core.errors import InputError, suggest_choice
from sysuq_ros.ros.diagnostics import ERROR, OK, RECENT_WINDOW_S, WARN, Status
from sysuq_ros.ros.ports import InputPort
from sysuq_ros.tracking.tracker import Tracker

CONFIDENT_SCORE = 0.5
MIN_TYPO_SIMILARITY = 0.8  # difflib's ratio: 0.86 for "vehicel" and "vehicle", 0.67 for "car" and "cat"
MAX_LISTED_NAME_COUNT = 8
UNMAPPED_BOXES_KEY = "boxes outside class_map"


class SuspectDetections(NamedTuple):
    """Detections that `class_map` dropped, perhaps because of a wrong name. A zone is not clear under them."""

    corners: FloatArray
    cause: str


class DetectionFilter:
    """A name of `class_map` is verified once it is among the model's classes, or has occurred in a message.

    Args:
        class_map: FROM=TO entries. An empty TO drops that class deliberately. Without entries, all classes are tracked.
        tracker: The tracker that gets the filtered detections, for its `min_score`.
        port: The detections' input, which counts every box outside `class_map`.
    """

    def __init__(self, class_map: tuple[str, ...], tracker: Tracker, port: InputPort) -> None:
        self.error_message: str | None = None  # a name of `class_map` that the model is known not to have
        self._targets = _parse_class_map(class_map)
        self._mapping = build_class_mapping((), False, (), self._targets) if class_map else None
        if self._mapping and not self._mapping.class_by_name:
            raise InputError(f"tracker: class_map '{','.join(class_map)}' keeps no class: add an entry FROM=TO")
        # Every class that a track can have; empty while that is unknown.
        self.tracked_classes = tuple(self._mapping.class_by_name.values()) if self._mapping else ()
        self._tracker = tracker
        self._port = port
        self._unverified_names = [name for name, target in self._targets.items() if target]
        self._message_classes: tuple[str, ...] = ()
        self._dropped_classes: list[str] = []  # those of `_message_classes` that `class_map` drops
        self._unlisted_classes: list[str] = []  # of these, the ones that no entry names
        self._confident_counts = Counter[str]()  # by the status's key
        self._dropped_at: dict[str, float] = {}  # steady seconds, by the warning

    def check_model_classes(self, model_classes: tuple[str, ...]) -> None:
        """Set `error_message` if `class_map` names a class outside `model_classes`, which are empty if unknown."""
        self.error_message = None
        if not self._mapping:
            self.tracked_classes = model_classes
        if not model_classes:
            return
        self._verify_names(model_classes)
        known_names = [name.lower() for name in model_classes]
        if unknown_names := [name for name in self._targets if name not in known_names]:
            hint = suggest_choice(unknown_names[0], known_names)
            self.error_message = f"class_map names '{unknown_names[0]}', which is not a class of the model: {hint}"

    def filter_detections(self, detections: Boxes) -> tuple[Boxes, SuspectDetections | None]:
        """Return the `detections` to track, and those that were perhaps dropped by mistake."""
        suspects = None
        if self._mapping:
            if detections.classes != self._message_classes:
                self._update_classes(detections.classes)
            if self._dropped_classes:
                self._count_unmapped(detections)
                suspects = self._find_suspects(detections)
            mapped_detections = self._mapping.map_detections(detections)
            self._port.discarded_counts[UNMAPPED_BOXES_KEY] += len(detections) - len(mapped_detections)
            detections = mapped_detections
        if self._tracker.settings.min_score > CONFIDENT_SCORE:
            self._count_below_min_score(detections)
        return detections, suspects

    def get_status(self) -> Status:
        values = dict(self._confident_counts)
        if self.error_message:
            return Status("filters", ERROR, self.error_message, values)
        now = time.monotonic()
        warnings = [text for text, dropped_at in self._dropped_at.items() if now - dropped_at <= RECENT_WINDOW_S]
        if self._unverified_names and self._unlisted_classes and (warnings or self._find_typo()):
            return Status("filters", ERROR, self._describe_unverified_names(), values)
        if warnings:
            return Status("filters", WARN, "; ".join(warnings[:MAX_LISTED_NAME_COUNT]), values)
        return Status("filters", OK, "no setting drops confident detections unintentionally", values)

    def _update_classes(self, classes: tuple[str, ...]) -> None:
        assert self._mapping
        self._message_classes = classes
        self._verify_names(classes)
        self._dropped_classes = [name for name in classes if name.lower() not in self._mapping.class_by_name]
        self._unlisted_classes = [name for name in self._dropped_classes if name.lower() not in self._targets]

    def _verify_names(self, classes: Iterable[str]) -> None:
        known_names = {name.lower() for name in classes}
        self._unverified_names = [name for name in self._unverified_names if name not in known_names]

    def _count_unmapped(self, detections: Boxes) -> None:
        is_counted = detections.get_class_mask(self._dropped_classes) & (detections.score >= CONFIDENT_SCORE)
        for label, count in Counter(detections.label[is_counted].tolist()).items():
            name = detections.classes[label]
            self._confident_counts[f"confident '{name}' outside class_map"] += count
            if name in self._unlisted_classes:
                warning = f"class_map drops confident '{name}': add {name}={name} to track it, or {name}= to ignore it"
                self._dropped_at[warning] = time.monotonic()

    def _find_suspects(self, detections: Boxes) -> SuspectDetections | None:
        if not self._unverified_names:
            return None
        is_trackable = detections.score >= min(self._tracker.settings.min_score, CONFIDENT_SCORE)
        suspect_mask = detections.get_class_mask(self._unlisted_classes) & is_trackable
        if not suspect_mask.any():
            return None
        cause = f"class_map drops an object in the zone, and '{self._unverified_names[0]}' has matched no class"
        return SuspectDetections(detections.corners[suspect_mask], cause)

    def _count_below_min_score(self, detections: Boxes) -> None:
        min_score = self._tracker.settings.min_score
        score_map = self._tracker.score_map
        scores = score_map.apply(detections).score if score_map else detections.score
        if count := int(np.count_nonzero((scores >= CONFIDENT_SCORE) & (scores < min_score))):
            self._confident_counts["confident boxes under min_score"] += count
            warning = f"min_score {min_score:g} drops confident detections: lower it to {CONFIDENT_SCORE:g} or less"
            self._dropped_at[warning] = time.monotonic()

    def _find_typo(self) -> tuple[str, str] | None:
        """Return an unverified name, and a dropped class with nearly the same spelling."""
        candidates = [name.lower() for name in self._unlisted_classes]
        for name in self._unverified_names:
            if matches := get_close_matches(name, candidates, n=1, cutoff=MIN_TYPO_SIMILARITY):
                return name, matches[0]
        return None

    def _describe_unverified_names(self) -> str:
        if typo := self._find_typo():
            return f"class_map names '{typo[0]}', which has matched no class: did you mean '{typo[1]}'?"
        return (
            f"class_map names '{self._unverified_names[0]}', which has matched no class, and drops "
            f"{', '.join(self._unlisted_classes[:MAX_LISTED_NAME_COUNT])}: correct the name, or add NAME= to ignore "
            "each of these"
        )


def _parse_class_map(entries: tuple[str, ...]) -> dict[str, str]:
    """Return the target of each source name, which is in lower case."""
    targets = {}
    for entry in entries:
        name, separator, target = (part.strip() for part in entry.partition("="))
        if not (name and separator):
            raise InputError(f"tracker: the class_map entry '{entry}' is malformed: write it as FROM=TO")
        targets[name.lower()] = target
    return targets
