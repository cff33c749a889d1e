"""Read VisDrone text: a box, a flag, a category, truncation and occlusion. For video, frame and id come first."""

from dataclasses import replace

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray
from sysuq_ros.core.boxes import IGNORE_REGION_CLASS, NO_ID, Boxes
from sysuq_ros.core.errors import InputError
from sysuq_ros.recordings.csv_tables import read_table
from sysuq_ros.recordings.labels.document import (
    ImageEntry,
    LabelDocument,
    NamedImages,
    NumberedFrames,
    convert_ltwh_to_corners,
)
from sysuq_ros.recordings.labels.files import LabelFiles
from sysuq_ros.recordings.labels.mot_text import read_mot_rows

CLASSES = (  # indexed by category; VisDrone calls the last one "others"
    IGNORE_REGION_CLASS,
    *("pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor"),
    "ignore",
)
CLASS_NUMBERINGS = (dict(enumerate((*CLASSES[1:-1], "others"), 1)),)
COLUMN_COUNTS = (7, 8)  # some files leave the occlusion empty
FLAG_COLUMN = 4
CATEGORY_COLUMN = 5
MAX_REGIONS_PER_FRAME = 1000


def matches_visdrone_columns(rows: FloatArray) -> bool:
    """Return whether `rows`, without frame and id, have VisDrone's columns and value ranges."""
    return bool(
        rows.shape[1] in COLUMN_COUNTS
        and np.isin(rows[:, FLAG_COLUMN], (0, 1)).all()
        and np.isin(rows[:, CATEGORY_COLUMN], range(len(CLASSES))).all()
        and np.isin(rows[:, CATEGORY_COLUMN + 1 :], (0, 1, 2)).all()
    )


def read_visdrone_video(files: LabelFiles) -> LabelDocument:
    rows = read_mot_rows(files.document)
    boxes = _convert_to_boxes(rows[:, 0] - 1, rows[:, 2:], np.maximum(rows[:, 1], NO_ID), files.document)
    return LabelDocument(files.document, NumberedFrames(first_number=1), boxes, class_numberings=CLASS_NUMBERINGS)


def read_visdrone_images(files: LabelFiles) -> LabelDocument:
    """Read one file per image. An image without a file counts as unlabelled."""
    parts = []
    for file in files.documents.values():
        table = read_table(file)
        rows = table.parse_all_columns() if table.read_first_row() else np.empty((0, max(COLUMN_COUNTS)))
        parts.append(_convert_to_boxes(np.zeros(len(rows)), rows, NO_ID, file))
    images = NamedImages([ImageEntry(f"{name.stem}.jpg") for name in files.documents])
    boxes = Boxes.concatenate(parts, [1] * len(parts))
    return LabelDocument(files.path, images, boxes, class_numberings=CLASS_NUMBERINGS)


def _convert_to_boxes(
    frame_indices: FloatArray, rows: FloatArray, track_ids: FloatArray | int, origin: object
) -> Boxes:
    if not matches_visdrone_columns(rows):
        raise InputError(
            f"{origin} does not have VisDrone's flag, category, truncation and occlusion: check its columns"
        )
    categories = rows[:, CATEGORY_COLUMN]
    class_indices = np.where((rows[:, FLAG_COLUMN] == 0) & (categories > 0), CLASSES.index("ignore"), categories)
    corners = convert_ltwh_to_corners(rows[:, :4])
    boxes = Boxes.from_columns(frame_indices, corners, 1.0, class_indices, track_ids, CLASSES)
    return replace(boxes, label=np.where(_find_covered_objects(boxes, origin), CLASSES.index("ignore"), boxes.label))


def _find_covered_objects(boxes: Boxes, origin: object) -> BoolArray:
    """Return the mask of objects that lie half in the union of their frame's regions. VisDrone does not score them."""
    is_region = boxes.get_ignore_region_mask()
    is_covered = np.zeros(len(boxes), bool)
    frame_indices = np.unique(boxes.frame[is_region])
    for start, stop in np.searchsorted(boxes.frame, np.column_stack((frame_indices, frame_indices + 1))).tolist():
        corners = boxes.corners[start:stop]
        regions = corners[is_region[start:stop]]
        if len(regions) > MAX_REGIONS_PER_FRAME:
            raise InputError(
                f"{origin} has over {MAX_REGIONS_PER_FRAME:,} ignored regions in a frame: check its columns"
            )
        # The edges of the regions cut the image into cells, each of which is wholly inside or outside the union.
        x_edges, y_edges = np.unique(regions[:, ::2]), np.unique(regions[:, 1::2])
        is_cell_inside = _measure_cells(regions[:, ::2], x_edges).T @ _measure_cells(regions[:, 1::2], y_edges) > 0
        widths, heights = _measure_cells(corners[:, ::2], x_edges), _measure_cells(corners[:, 1::2], y_edges)
        areas = (corners[:, 2:] - corners[:, :2]).prod(axis=1)
        is_covered[start:stop] = (widths @ is_cell_inside * heights).sum(axis=1) >= areas / 2
    return is_covered & ~is_region


def _measure_cells(intervals: FloatArray, edges: FloatArray) -> FloatArray:
    """Return the length of each of `intervals` between each two consecutive `edges`."""
    return np.diff(edges.clip(intervals[:, :1], intervals[:, 1:]), axis=1)
