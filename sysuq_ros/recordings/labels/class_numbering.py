"""Name the class ids in a file of detections or tracks, by the numberings that the labels allow."""

from collections.abc import Collection, Sequence
from typing import Any

from sysuq_ros.recordings.labels.document import ClassNumbering

# COCO's 80 classes have the ids 1 to 90, without these.
UNUSED_COCO_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
COCO_IDS = tuple(class_id for class_id in range(1, 91) if class_id not in UNUSED_COCO_IDS)
COCO_CLASS_BY_INDEX = {0: "person", 11: "stop sign", 79: "toothbrush"}  # enough to recognize its class list


def list_class_numberings(class_names: Sequence[str]) -> tuple[ClassNumbering, ...]:
    """Return the numberings of an ordered class list: from 0, from 1 and, for COCO's classes, by COCO's ids."""
    numberings = [dict(enumerate(class_names, first_id)) for first_id in (0, 1)]
    if len(class_names) == len(COCO_IDS) and all(
        class_names[index].lower().replace("_", " ") == name for index, name in COCO_CLASS_BY_INDEX.items()
    ):
        numberings.append(dict(zip(COCO_IDS, class_names, strict=True)))
    return tuple(numberings)


def select_class_numbering(class_ids: Collection[Any], numberings: Sequence[ClassNumbering]) -> ClassNumbering | None:
    """Return a numbering that has all `class_ids`, or None if none has, or if two such name them differently."""
    candidates = [numbering for numbering in numberings if all(class_id in numbering for class_id in class_ids)]
    namings = {tuple(numbering[class_id] for class_id in class_ids) for numbering in candidates}
    return candidates[0] if len(namings) == 1 else None
