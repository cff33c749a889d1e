"""Read and write MOT text: frame (from 1), id, left, top, width, height, then a score or flag, class, visibility."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.boxes import NO_CLASS, NO_ID, NON_TARGET_CLASS, Boxes
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import TextFile
from sysuq_ros.messages.detections import MAX_CLASSES
from sysuq_ros.recordings.csv_tables import Table, read_table
from sysuq_ros.recordings.labels.document import ClassNumbering, LabelDocument, NumberedFrames, convert_ltwh_to_corners
from sysuq_ros.recordings.labels.files import LabelFiles
from sysuq_ros.recordings.source import BoxStream, create_file_stream

FRAME_COLUMN = 0
ID_COLUMN = 1
SCORE_COLUMN = 6  # in detections
FLAG_COLUMN = 6  # in ground truth; 0 excludes the box from evaluation
CLASS_COLUMN = 7
VISIBILITY_COLUMN = 8
COLUMN_COUNTS_WITH_CLASS = (8, 9)
MOT17_DISTRACTOR_IDS = (2, 7, 8, 12)  # person on vehicle, static person, distractor, reflection
MOT20_DISTRACTOR_IDS = (*MOT17_DISTRACTOR_IDS, 6)
TRACK_LINE_FORMAT = "%d,%d,%.6f,%.6f,%.6f,%.6f,%.6f,-1,-1,-1\n"
WRITE_CHUNK_ROW_COUNT = 10_000


def read_mot_rows(path: TextFile) -> FloatArray:
    """Return the validated rows of a MOT file. A missing seventh column is filled with 1."""
    table = read_table(path)
    _check_header(table)
    rows = table.parse_all_columns()
    if len(rows) == 0:
        return np.empty((0, 7))
    if not 6 <= rows.shape[1] <= 10:
        raise InputError(
            f"{path} has {rows.shape[1]} columns, but MOT text has 6 to 10: frame,id,left,top,width,height,..."
        )
    frames_and_ids = rows[:, :2].T.copy()  # NumPy is slow along an axis of length 2
    if not (np.abs(frames_and_ids) < 2**52).all() or (np.trunc(frames_and_ids) != frames_and_ids).any():
        raise InputError(f"{path}: the first two columns, frame and id, must be integers: check the column order")
    return rows if rows.shape[1] > SCORE_COLUMN else np.column_stack((rows, np.ones(len(rows))))


def has_class_column(rows: FloatArray) -> bool:
    """Return whether the eighth column has classes. Of ten, the last three are a position unless two are all -1."""
    if rows.shape[1] != 10:
        return rows.shape[1] in COLUMN_COUNTS_WITH_CLASS
    values = rows[:, CLASS_COLUMN]
    return bool(
        (rows[:, CLASS_COLUMN + 1 :] == -1).all() and (values >= 0).all() and not (values % 1).any() and np.ptp(values)
    )


def read_detections(path: Path, stamps_ns: IntArray) -> BoxStream:
    """Read detections. Their classes, if the file has any, are named by their ids."""
    rows = read_mot_rows(path)
    rows[:, ID_COLUMN] = NO_ID
    return _create_stream(rows, rows[:, SCORE_COLUMN], stamps_ns, path, _has_class_ids(rows))


def read_tracks(path: Path, stamps_ns: IntArray, with_classes: bool = False) -> BoxStream:
    """Read tracks. As in TrackEval, the seventh column is not used, except in a file with the ground truth layout."""
    rows = read_mot_rows(path)
    warnings = []
    if _has_truth_layout(rows):
        is_evaluated = rows[:, FLAG_COLUMN] == 1
        warnings.append(
            f"{(~is_evaluated).sum()} rows of {path} have the flag 0 in the seventh column and were dropped"
        )
        rows = rows[is_evaluated]
    return replace(_create_stream(rows, 1.0, stamps_ns, path, with_classes and _has_class_ids(rows)), warnings=warnings)


def read_mot(files: LabelFiles, uses_numeric_names: bool | None = False) -> LabelDocument:
    """Read ground truth, with class names from a labels.txt next to the file, as CVAT writes it.

    Without that file, MOTChallenge's class ids apply to the gt/gt.txt of a sequence. `uses_numeric_names` is that of
    `NumberedFrames`.
    """
    rows = read_mot_rows(files.document)
    names = files.read_class_names()
    has_classes = has_class_column(rows) or bool(
        names and rows.shape[1] > CLASS_COLUMN and (rows[:, CLASS_COLUMN] > 0).all()
    )
    is_evaluated = rows[:, FLAG_COLUMN] != 0
    class_ids = rows[:, CLASS_COLUMN].astype(np.int64) if has_classes else np.ones(len(rows), np.int64)
    classes: tuple[str, ...]
    numbering: ClassNumbering = {}
    if names is not None:
        lacks_classes = len(rows) > 0 and not has_classes and len(names) > 1
        if lacks_classes or not ((class_ids >= 1) & (class_ids <= len(names))).all():
            raise InputError(
                f"{files.document} does not use the class ids 1 to {len(names)} of {files.class_list}: "
                "export both again"
            )
        class_indices = np.where(is_evaluated, class_ids - 1, len(names))
        classes = (*names, "ignore")
        numbering = dict(enumerate(names, 1))
    elif files.benchmark is not None and (class_ids[is_evaluated] == 1).all():
        distractor_ids = MOT20_DISTRACTOR_IDS if files.benchmark.startswith("MOT20") else MOT17_DISTRACTOR_IDS
        class_indices = np.select([is_evaluated, class_ids == 1, np.isin(class_ids, distractor_ids)], [0, 1, 2], 3)
        classes = ("pedestrian", "ignore", "distractor", NON_TARGET_CLASS)
    elif len(unique_ids := np.unique(class_ids)) == 1:
        class_indices = np.where(is_evaluated, NO_CLASS, 0)
        classes = ("ignore",)
    else:
        class_indices = np.where(is_evaluated, np.searchsorted(unique_ids, class_ids), len(unique_ids))
        classes = (*map(str, unique_ids), "ignore")
    return LabelDocument(
        files.document,
        NumberedFrames(first_number=1, uses_numeric_names=uses_numeric_names),
        _convert_to_boxes(rows, 1.0, class_indices, classes),
        class_numberings=(numbering,) if numbering else (),
    )


def write_tracks(path: Path, tracks: Boxes, source_indices: IntArray) -> None:
    """Write `tracks` as MOT text. `source_indices` maps their frames to zero-based frames of the source."""
    corners = tracks.corners
    sizes = corners[:, 2:] - corners[:, :2]
    rows = np.column_stack((source_indices[tracks.frame] + 1, tracks.id, corners[:, :2], sizes, tracks.score))
    with path.open("w") as file:  # formatting by chunk is three times as fast as numpy.savetxt
        for chunk in np.array_split(rows, len(rows) // WRITE_CHUNK_ROW_COUNT + 1):
            file.write(TRACK_LINE_FORMAT * len(chunk) % tuple(chunk.ravel().tolist()))


def _check_header(table: Table) -> None:
    header = table.header
    if header and "frame" not in header[0] and table.read_first_row() is None:
        raise InputError(f"{table.path} has no numeric rows: give MOT text, as frame,id,left,top,width,height,...")
    if len(header) > 5 and not ("frame" in header[0] and "w" in header[4]):
        raise InputError(
            f"{table.path} has the columns {', '.join(header[:6])}: order them frame,id,left,top,width,height"
        )


def _convert_to_boxes(
    rows: FloatArray, scores: FloatArray | float, class_indices: IntArray | int, classes: tuple[str, ...]
) -> Boxes:
    corners = convert_ltwh_to_corners(rows[:, 2:6])
    track_ids = np.maximum(rows[:, ID_COLUMN], NO_ID)
    return Boxes.from_columns(rows[:, FRAME_COLUMN] - 1, corners, scores, class_indices, track_ids, classes)


def _has_truth_layout(rows: FloatArray) -> bool:
    """Return whether the last three of nine columns are a flag with both values, a class from 1 and a visibility."""
    return bool(
        rows.shape[1] == VISIBILITY_COLUMN + 1
        and set(np.unique(rows[:, FLAG_COLUMN])) == {0, 1}
        and (rows[:, CLASS_COLUMN] >= 1).all()
        and ((rows[:, VISIBILITY_COLUMN] >= 0) & (rows[:, VISIBILITY_COLUMN] <= 1)).all()
    )


def _has_class_ids(rows: FloatArray) -> bool:
    """Return whether the eighth column of detections or tracks has class ids, and not -1 or a world position."""
    if rows.shape[1] <= CLASS_COLUMN or len(rows) == 0:
        return False
    values = rows[:, CLASS_COLUMN]
    return bool((values >= 0).any() and (values >= NO_CLASS).all() and not (rows[:, CLASS_COLUMN:10:2] % 1).any())


def _create_stream(
    rows: FloatArray, scores: FloatArray | float, stamps_ns: IntArray, path: Path, has_class_ids: bool
) -> BoxStream:
    if len(rows) and (first_frame := rows[:, FRAME_COLUMN].min()) < 1:
        raise InputError(f"{path} has frame {first_frame:.0f}, but MOT frames count from 1: renumber them")
    if not has_class_ids:
        return create_file_stream(_convert_to_boxes(rows, scores, NO_CLASS, ()), stamps_ns, path)
    values = rows[:, CLASS_COLUMN]
    if len(class_ids := np.unique(values[values >= 0])) > MAX_CLASSES:
        raise InputError(f"{path} has over {MAX_CLASSES:,} classes in its eighth column: write -1 for no class")
    class_indices = np.where(values >= 0, np.searchsorted(class_ids, values), NO_CLASS)
    boxes = _convert_to_boxes(rows, scores, class_indices, tuple(f"{class_id:.0f}" for class_id in class_ids))
    return replace(create_file_stream(boxes, stamps_ns, path), has_class_ids=True)
