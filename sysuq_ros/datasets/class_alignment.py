"""Test whether another numbering of the classes fits clearly better.

A wrong numbering renames classes one to one, for nearly every box. A poor detector merges classes, or scatters them.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from sysuq_ros.core.arrays import IntArray
from sysuq_ros.core.boxes import NO_CLASS, Boxes
from sysuq_ros.metrics.matching import match_detections

MIN_MATCH_IOU = 0.5
MIN_CLASS_MATCH_COUNT = 3
MIN_RENAMED_MATCH_COUNT = 10
MIN_RENAMED_CLASS_COUNT = 2  # one class that is always taken for another is a detector's fault
MIN_PURITY = 0.75  # the fraction of a class's matches that have one name, in both directions


def match_any_class(boxes: Boxes, objects: Boxes, frame_count: int, min_iou: float) -> tuple[IntArray, IntArray]:
    """Match `boxes` to `objects` by descending score, whatever their classes, and return the rows of the pairs."""
    object_rows = match_detections(
        replace(boxes, label=np.full(len(boxes), NO_CLASS)),
        replace(objects, id=np.arange(len(objects))),
        np.ones(frame_count, bool),
        min_iou,
    )
    return np.flatnonzero(object_rows >= 0), object_rows[object_rows >= 0]


@dataclass
class ClassPairCounts:
    """The number of boxes on a labelled object, by the box's own class and by the label's."""

    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    box_classes: set[str] = field(default_factory=set)  # in lower case, with those that match no object

    def add_matches(self, boxes: Boxes, objects: Boxes, frame_count: int) -> None:
        self.box_classes.update(map(str.lower, boxes.classes))
        box_rows, object_rows = match_any_class(boxes, objects, frame_count, MIN_MATCH_IOU)
        pairs = np.column_stack((boxes.label[box_rows], objects.label[object_rows]))
        for (box_label, object_label), count in Counter(map(tuple, pairs.tolist())).items():
            if NO_CLASS not in (box_label, object_label):
                self.counts[boxes.classes[box_label].lower(), objects.classes[object_label]] += count

    def find_renumbering(self, class_by_name: Mapping[str, str]) -> dict[str, str]:
        """Return the label class of each box class that consistently has another than in `class_by_name`.

        A label class that none of `box_classes` maps to is one that the detector lacks, unless its name is a number.
        """
        box_totals, label_totals = defaultdict[str, int](int), defaultdict[str, int](int)
        for (box_class, label_class), count in self.counts.items():
            box_totals[box_class] += count
            label_totals[label_class] += count
        known_classes = {class_by_name.get(name) for name in self.box_classes}
        renamed_counts = {
            (box_class, label_class): count
            for (box_class, label_class), count in self.counts.most_common()
            if class_by_name.get(box_class) != label_class
            and (label_class in known_classes or label_class.isdecimal())
            and count >= max(MIN_CLASS_MATCH_COUNT, MIN_PURITY * max(box_totals[box_class], label_totals[label_class]))
        }
        if len(renamed_counts) < MIN_RENAMED_CLASS_COUNT or sum(renamed_counts.values()) < MIN_RENAMED_MATCH_COUNT:
            return {}
        return dict(renamed_counts.keys())
