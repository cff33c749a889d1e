"""Detect the format of label files, and call its reader.

A new format needs a reader, an entry in LABEL_FORMATS and a rule in `_detect_format`.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.errors import InputError, suggest_choice
from sysuq_ros.core.files import TextFile, read_json, read_text
from sysuq_ros.recordings.csv_tables import Table, read_table
from sysuq_ros.recordings.labels import kitti, mot_text, visdrone
from sysuq_ros.recordings.labels.coco import MALFORMED_CONTENT_ERRORS, read_coco
from sysuq_ros.recordings.labels.cvat import read_cvat
from sysuq_ros.recordings.labels.document import LabelDocument
from sysuq_ros.recordings.labels.files import LabelFiles
from sysuq_ros.recordings.labels.label_studio import read_label_studio
from sysuq_ros.recordings.labels.voc import read_voc
from sysuq_ros.recordings.labels.yolo import read_yolo


class LabelFormat(NamedTuple):
    title: str
    read: Callable[[LabelFiles], LabelDocument]


# The keys are the values of the `label_format` setting.
LABEL_FORMATS = {
    "mot": LabelFormat("MOT text", mot_text.read_mot),
    "cvat_mot": LabelFormat("MOT text", partial(mot_text.read_mot, uses_numeric_names=True)),
    "coco": LabelFormat("COCO JSON", read_coco),
    "cvat": LabelFormat("CVAT XML", read_cvat),
    "label_studio": LabelFormat("Label Studio JSON", read_label_studio),
    "voc": LabelFormat("Pascal VOC XML", read_voc),
    "yolo": LabelFormat("YOLO text", read_yolo),
    "kitti": LabelFormat("KITTI tracking text", kitti.read_kitti),
    "visdrone": LabelFormat("VisDrone video text", visdrone.read_visdrone_video),
    "visdrone_pictures": LabelFormat("VisDrone text", visdrone.read_visdrone_images),
}
# Titles by a characteristic key of the top-level object, or of the first list item.
UNSUPPORTED_JSON_FORMATS = {
    "shapes": "LabelMe JSON",
    "items": "Datumaro JSON",
    "labels": "BDD100K or Scalabel JSON",
    "annotator": "Label Studio's JSON-MIN",
    "objects": "Supervisely or Cityscapes JSON",
    "annotations": "CreateML JSON",
}
KITTI_OBJECT_COLUMN_COUNT = 15


def read_labels(files: LabelFiles, format_name: str | None) -> tuple[LabelDocument, str]:
    """Return the labels and the title of their format, which is detected unless `format_name` is given."""
    name = format_name.lower() if format_name else _detect_format(files)
    if name not in LABEL_FORMATS:
        raise InputError(f"unknown label format '{name}': {suggest_choice(name, LABEL_FORMATS)}")
    title, read = LABEL_FORMATS[name]
    if name == "mot" and not format_name and files.class_list:  # CVAT writes that list, and so do users
        read = partial(mot_text.read_mot, uses_numeric_names=None)
    try:
        return read(files), title
    except InputError:
        raise
    except MALFORMED_CONTENT_ERRORS as error:
        raise InputError(f"{files.path} is not {title} ({type(error).__name__}: {error}): export it again") from None


def _detect_format(files: LabelFiles) -> str:
    # A Pascal VOC export has text files too.
    name, file = min(files.documents.items(), key=lambda item: item[0].suffix.lower() != ".xml")
    match name.suffix.lower():
        case ".json":
            return _detect_json_format(files.json if len(files.documents) == 1 else read_json(file), file)
        case ".xml":
            return _detect_xml_format(file)
        case ".yaml" | ".yml":
            raise InputError(f"{file} describes an entire dataset: give it as the recording, without `labels=`")
    return _detect_text_format(files)


def _detect_json_format(content: Any, file: TextFile) -> str:
    first_item = content[0] if isinstance(content, list) and content else content
    keys = first_item.keys() if isinstance(first_item, dict) else set()
    if "images" in keys:
        return "coco"
    if keys >= {"data", "annotations"}:
        return "label_studio"
    if "score" in keys:
        raise InputError(f"{file} contains COCO results, not labels: give it as `detections=`")
    titles = (title for key, title in UNSUPPORTED_JSON_FORMATS.items() if key in keys)
    raise _create_unsupported_error(file, next(titles, "JSON in an unknown format"))


def _detect_xml_format(file: TextFile) -> str:
    match = re.search(r"<(\w+)", read_text(file))
    root_tag = match[1] if match else None
    if root_tag == "annotations":
        return "cvat"
    if root_tag == "annotation":
        return "voc"
    raise _create_unsupported_error(file, "XML in an unknown format")


def _detect_text_format(files: LabelFiles) -> str:
    """Detect the format from the number of files and the first data row."""
    tables = (read_table(file) for file in files.documents.values())
    table = next((table for table in tables if table.read_first_row()), None)
    first_row = table.read_first_row() if table else None
    has_several_files = len(files.documents) > 1
    if table is None or first_row is None:
        return "yolo" if has_several_files else "mot"
    cells = first_row.cells
    if {"xmin", "x_min"} & set(table.header):
        raise _create_unsupported_error(table.path, "TensorFlow or RetinaNet CSV")
    if len(cells) >= kitti.COLUMN_COUNT and not table.text.is_number(cells[kitti.TYPE_COLUMN]):
        return "kitti"
    if len(cells) >= KITTI_OBJECT_COLUMN_COUNT and not table.text.is_number(cells[0]):
        raise _create_unsupported_error(table.path, "KITTI object detection text")
    # A YOLO row has a class index and then fractions. The second column of the other formats is an integer.
    has_fractions = any(
        0 < abs(float(table.text.normalize_numbers(cell))) < 1 for cell in cells[1:2] if table.text.is_number(cell)
    )
    if has_several_files or (files.path.is_dir() and len(cells) == 5) or (has_fractions and table.path != files.path):
        has_only_integers = all(cell.lstrip("-").isdecimal() for cell in cells)
        return "visdrone_pictures" if len(cells) in visdrone.COLUMN_COUNTS and has_only_integers else "yolo"
    if len(cells) == 9:
        _reject_empty_tenth_column(table, first_row.line_number, files)
    return _detect_ten_column_format(table.parse_all_columns(), files) if len(cells) == 10 else "mot"


def _reject_empty_tenth_column(table: Table, line_number: int, files: LabelFiles) -> None:
    """Raise InputError if the rows could be either MOT text with a trailing delimiter, or VisDrone's."""
    if files.class_list or not table.text.lines[line_number - 1].rstrip(' "').endswith(table.text.delimiter):
        return
    rows = table.parse_all_columns()
    if visdrone.matches_visdrone_columns(rows[:, 2:]) and (rows[:, mot_text.CLASS_COLUMN] != 1).any():
        raise InputError(
            f"{table.path} has an empty tenth column, so it could be VisDrone's format or MOT text: "
            "give `label_format=` visdrone or mot"
        )


def _detect_ten_column_format(rows: FloatArray, files: LabelFiles) -> str:
    """Distinguish MOT15, whose last three columns are a world position, from formats with a class in the eighth."""
    values = rows[:, mot_text.CLASS_COLUMN]
    if files.class_list or mot_text.has_class_column(rows) or (values % 1).any() or (values <= 0).all():
        return "mot"
    if visdrone.matches_visdrone_columns(rows[:, 2:]):
        return "visdrone"
    if len(np.unique(values)) == 1:
        return "mot"
    raise InputError(
        f"{files.document}: the eighth column could contain classes or positions: for classes, put their names in a "
        "labels.txt next to it; for positions, give `label_format=` mot"
    )


def _create_unsupported_error(file: TextFile, title: str) -> InputError:
    return InputError(
        f"{file} is {title}, which is not supported: export COCO JSON, or convert to it with CVAT or Datumaro"
    )
