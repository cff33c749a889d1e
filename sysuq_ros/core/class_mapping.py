"""The mapping from a detector's class names to the ground-truth classes."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from sysuq_ros.core.boxes import RESERVED_CLASSES, Boxes, is_ignore_region, is_reserved_class
from sysuq_ros.core.errors import InputError, suggest_choice
from sysuq_ros.core.nms import find_merged_duplicates

DEFAULT_NMS_IOU = 0.5  # equals the default of a detector's `nms_iou`
MAX_LISTED_NAMES = 8


@dataclass(frozen=True)
class ClassMapping:
    classes: tuple[str, ...]  # the scored classes, then the reserved ones
    class_by_name: dict[str, str]  # from each scored name, in lower case, to its class

    def map_boxes(self, boxes: Boxes) -> Boxes:
        """Relabel `boxes` by `classes`, and drop those whose class is not scored."""
        return self._remap_classes(boxes, self.class_by_name)

    def map_detections(self, boxes: Boxes, max_iou: float = DEFAULT_NMS_IOU) -> Boxes:
        """Apply `map_boxes`, then non-maximum suppression between source classes that were merged into one."""
        mapped_boxes = self.map_boxes(boxes)
        targets = [self.class_by_name[name.lower()] for name in boxes.classes if name.lower() in self.class_by_name]
        if len(set(targets)) == len(targets) or len(mapped_boxes) == 0:
            return mapped_boxes
        is_unscored = boxes.get_class_mask([name for name in boxes.classes if name.lower() not in self.class_by_name])
        return mapped_boxes[~find_merged_duplicates(mapped_boxes, boxes.label[~is_unscored], max_iou)]

    def map_truth(self, boxes: Boxes) -> Boxes:
        """Relabel ground-truth `boxes` by `classes`, ignoring letter case."""
        return self._remap_classes(boxes, {name.lower(): name for name in self.classes})

    def count_unmapped_detections(self, detection_counts: Counter[str]) -> dict[str, int]:
        """Return the `detection_counts` of the classes that are not scored, in descending order."""
        return {name: count for name, count in detection_counts.most_common() if name.lower() not in self.class_by_name}

    def count_unmapped_labels(self, label_counts: Counter[str], detector_classes: Sequence[str]) -> dict[str, int]:
        """Return the `label_counts` of the classes that no detector class maps to. These boxes count as missed."""
        targets = {self.class_by_name.get(name.lower(), "").lower() for name in detector_classes}
        counts = label_counts.most_common() if detector_classes else []
        return {name: count for name, count in counts if name.lower() not in targets and not is_reserved_class(name)}

    def _remap_classes(self, boxes: Boxes, targets: Mapping[str, str]) -> Boxes:
        name_map = {name: targets[name.lower()] for name in boxes.classes if name.lower() in targets}
        return boxes.remap_classes(name_map, self.classes)


def build_class_mapping(
    truth_classes: Iterable[str],
    has_unnamed_labels: bool,
    detector_classes: Sequence[str],
    class_map: Mapping[str, str | None],
) -> ClassMapping:
    """Map `detector_classes` to `truth_classes`: by `class_map`, or else by name, ignoring letter case.

    `has_unnamed_labels` states that a ground-truth box has no class, and so matches any.
    """
    truth_classes = list(truth_classes)
    label_classes = {name.lower(): name for name in truth_classes if not is_reserved_class(name)}
    region_classes = {name.lower(): name for name in truth_classes if is_ignore_region(name)}
    accepts_any_class = has_unnamed_labels or not label_classes

    for name, target in class_map.items():
        # Mapping a name to itself scores a class that does not occur in these recordings.
        if target and target.lower() not in (*label_classes, name.lower()) and not accepts_any_class:
            hint = suggest_choice(target, label_classes)
            raise InputError(f"the class map's target '{target}' is not a class of the labels: {hint}")

    overrides = {name.lower(): target for name, target in class_map.items()}
    targets = [target for target in overrides.values() if target]
    if accepts_any_class and not targets:
        targets = list(detector_classes)
    classes = {target.lower(): target for target in targets if not is_reserved_class(target.lower())} | label_classes
    class_by_name = {name: classes[name] for name in classes if name not in overrides}
    class_by_name |= {
        name: classes[target.lower()] for name, target in overrides.items() if target and target.lower() in classes
    }
    if detector_classes and not any(name.lower() in class_by_name for name in detector_classes):
        raise InputError(
            f"no detector class ({_format_names(detector_classes)}) matches a labelled class "
            f"({_format_names(list(classes.values()))}): map the detector's names to the labels' with `class_map=`"
        )
    return ClassMapping((*sorted(classes.values()), *RESERVED_CLASSES, *sorted(region_classes.values())), class_by_name)


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(names[:MAX_LISTED_NAMES]) + (", ..." if len(names) > MAX_LISTED_NAMES else "")
