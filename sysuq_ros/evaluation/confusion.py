"""The `detector.confusion` section of results.json: which classes a detector takes for which."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sysuq_ros.core.arrays import IntArray
from sysuq_ros.core.boxes import NO_CLASS, Boxes
from sysuq_ros.datasets.class_alignment import match_any_class
from sysuq_ros.metrics.detection import DetectionMatches
from sysuq_ros.metrics.matching import FALSE_POSITIVE

UNNAMED_CLASS = "(no class)"


@dataclass(frozen=True)
class ConfusionMatrix:
    """Box counts, without zeros. Each labelled box and each evaluated detection is counted once."""

    counts: dict[str, dict[str, int]]  # by labelled class, then by detected class
    misses: dict[str, int]  # labelled boxes that no detection of any class matches
    false_positives: dict[str, int]  # detections that match no labelled box of any class

    @classmethod
    def from_matches(cls, matches: DetectionMatches, frame_count: int, min_iou: float) -> "ConfusionMatrix":
        """Count `matches` on the diagonal, and match the remaining boxes whatever their classes."""
        missed = matches.objects[~matches.is_recalled]
        unmatched = matches.detections[matches.matched_ids == FALSE_POSITIVE]
        detection_rows, object_rows = match_any_class(unmatched, missed, frame_count, min_iou)

        recalled_counts = _count_by_class(matches.objects, matches.objects.label[matches.is_recalled])
        counts = {name: {name: count} for name, count in recalled_counts.items()}
        pairs = zip(missed.label[object_rows].tolist(), unmatched.label[detection_rows].tolist(), strict=True)
        for (object_label, detection_label), count in Counter(pairs).items():
            counts.setdefault(missed.classes[object_label], {})[unmatched.classes[detection_label]] = count
        misses = _count_by_class(missed, np.delete(missed.label, object_rows))
        return cls(counts, misses, _count_by_class(unmatched, np.delete(unmatched.label, detection_rows)))

    @classmethod
    def sum(cls, matrices: Iterable["ConfusionMatrix"]) -> "ConfusionMatrix":
        counts: dict[str, Counter[str]] = {}
        misses, false_positives = Counter[str](), Counter[str]()
        for matrix in matrices:
            for name, row in matrix.counts.items():
                counts.setdefault(name, Counter()).update(row)
            misses.update(matrix.misses)
            false_positives.update(matrix.false_positives)
        return cls(
            {name: _sort_by_name(counts[name]) for name in sorted(counts)},
            *map(_sort_by_name, (misses, false_positives)),
        )

    def list_classes(self, max_count: int) -> list[str]:
        """Return in name order the `max_count` classes that have the most confusions, and then the most boxes."""
        confusion_counts, box_counts = Counter[str](), Counter(self.misses) + Counter(self.false_positives)
        for labelled, row in self.counts.items():
            for detected, count in row.items():
                box_counts.update({labelled: count, detected: count})
                if detected != labelled:
                    confusion_counts.update({labelled: count, detected: count})
        return sorted(sorted(box_counts, key=lambda name: (-confusion_counts[name], -box_counts[name]))[:max_count])

    def list_confusions(self) -> list[tuple[str, str, float]]:
        """Return each class that is mostly taken for another, with that class and the fraction of its boxes."""
        confusions = []
        for labelled, row in self.counts.items():
            if row[detected := max(row, key=row.__getitem__)] > row.get(labelled, 0):
                confusions.append(
                    (labelled, detected, row[detected] / (sum(row.values()) + self.misses.get(labelled, 0)))
                )
        return sorted(confusions, key=lambda confusion: -confusion[2])


def _count_by_class(boxes: Boxes, labels: IntArray) -> dict[str, int]:
    counts = np.bincount(labels - NO_CLASS).tolist()
    return {name: count for name, count in zip((UNNAMED_CLASS, *boxes.classes), counts, strict=False) if count}


def _sort_by_name(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.items()))
