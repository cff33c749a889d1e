"""Read YOLO text: one file per image, with a class and a normalized box (centre and size) or polygon per line."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from sysuq_ros.core.boxes import NO_ID
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import TextFile, read_text
from sysuq_ros.core.settings import read_yaml
from sysuq_ros.messages.detections import MAX_CLASSES
from sysuq_ros.recordings.csv_tables import read_table
from sysuq_ros.recordings.labels.class_numbering import list_class_numberings
from sysuq_ros.recordings.labels.document import (
    DocumentBuilder,
    ImageEntry,
    LabelDocument,
    NamedImages,
    NumberedFrames,
    get_stem,
)
from sysuq_ros.recordings.labels.files import LabelFiles

COORDINATE_TOLERANCE = 0.01  # by which Ultralytics allows a coordinate to exceed [0, 1]
ORIENTED_BOX_TOLERANCE = 0.5  # CVAT does not clip the vertices of a rotated box to the image
BOX_VALUE_COUNT = 4
QUADRILATERAL_VALUE_COUNT = 8


@dataclass(frozen=True)
class YoloSchema:
    """What data.yaml or a class list states about the rows."""

    class_names: Sequence[str] | None = None
    keypoint_value_count: int = 0  # after each box

    @classmethod
    def from_config(cls, content: object, origin: object) -> "YoloSchema":
        config = normalize_keys(content)
        shape = config.get("kpt_shape") or [0]
        if not isinstance(shape, list) or not all(isinstance(length, int) and length >= 0 for length in shape):
            raise InputError(
                f"{origin}: write `kpt_shape` as the number of keypoints and their dimension, as in [17, 3]"
            )
        return cls(_parse_class_names(config.get("names"), origin), prod(shape))


def normalize_keys(content: object) -> dict[str, Any]:
    return {str(key).lower(): value for key, value in content.items()} if isinstance(content, dict) else {}


def _parse_class_names(names: Any, origin: object) -> list[str] | None:
    if names is None:
        return None
    if isinstance(names, dict) and names and all(str(key).isdecimal() and int(key) < MAX_CLASSES for key in names):
        name_by_index = {int(key): name for key, name in names.items()}
        names = [name_by_index.get(index, index) for index in range(max(name_by_index) + 1)]
    if not isinstance(names, list):
        raise InputError(f"{origin}: write `names` as a list, or as entries such as `0: person`")
    if None in names:
        raise InputError(f"{origin}: class {names.index(None)} in `names` has no name: give it one")
    return [str(name).strip() for name in names]


def read_yolo(files: LabelFiles) -> LabelDocument:
    """Read an export. Its lists or its own images state which frames were labelled; without either, all were."""
    schema = YoloSchema.from_config(read_yaml(files.config), files.config) if files.config else YoloSchema()
    if schema.class_names is None:
        schema = replace(schema, class_names=files.read_class_names())
    stems = [name.stem for name in files.documents]
    listed_names = [*_iter_listed_images(files)]
    if set(map(get_stem, files.image_names)) >= set(stems):
        listed_names += files.image_names
    known_stems = {stem.lower() for stem in stems}
    background_names = {stem: name for name in listed_names if (stem := get_stem(name).lower()) not in known_stems}
    entries = [
        *(ImageEntry(f"{stem}.jpg") for stem in stems),
        *(ImageEntry(name, is_optional=True) for name in background_names.values()),
    ]
    images = NamedImages(entries, is_exhaustive=bool(listed_names) or files.has_label_studio_notes)
    return _read_label_files(files.path, dict(enumerate(files.documents.values())), schema, images)


def read_yolo_dataset_labels(
    origin: object, file_by_frame: Mapping[int, TextFile], schema: YoloSchema, image_count: int
) -> LabelDocument:
    """Read the files of a dataset, by ascending image index. As in Ultralytics, a missing file means no objects."""
    document = _read_label_files(origin, file_by_frame, schema, NumberedFrames(0, states_empty_frames=True))
    missing_count = image_count - len(file_by_frame)
    warnings = (f"{missing_count} images have no label file, and count as having no objects",) if missing_count else ()
    return replace(document, warnings=warnings)


def _iter_listed_images(files: LabelFiles) -> Iterator[str]:
    """Yield the paths in the export's image lists: all of them, or those of the subset that `files.path` holds."""
    for image_list in files.image_lists:
        for line in filter(None, map(str.strip, read_text(image_list).splitlines())):
            if files.subset is None or files.subset in PurePosixPath(line.replace("\\", "/")).parent.parts:
                yield line


def _read_label_files(
    origin: object, file_by_frame: Mapping[int, TextFile], schema: YoloSchema, frames: NamedImages | NumberedFrames
) -> LabelDocument:
    class_names = schema.class_names
    builder = DocumentBuilder(origin, class_names or ())
    quadrilaterals = []
    max_class_index = 0
    for frame_index, file in file_by_frame.items():
        for class_index, values, track_id in _iter_rows(file, schema):
            if len(values) == BOX_VALUE_COUNT:
                x, y, width, height = values
                corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
            else:
                corners = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
            if len(values) == QUADRILATERAL_VALUE_COUNT:
                quadrilaterals.append(values)
            max_class_index = max(max_class_index, class_index)
            builder.add_box(
                frame_index, class_names[class_index] if class_names else str(class_index), corners, track_id
            )
    document = builder.build()
    has_oriented_boxes = len(quadrilaterals) == len(document.boxes) > 0
    return replace(
        document,
        frames=frames,
        class_numberings=list_class_numberings(class_names or list(map(str, range(max_class_index + 1)))),
        is_normalized=True,
        quadrilaterals=np.reshape(quadrilaterals, (-1, 4, 2)) if has_oriented_boxes else None,
    )


def _iter_rows(file: TextFile, schema: YoloSchema) -> Iterator[tuple[int, list[float], int]]:
    """Yield each row's class index, coordinates and track id. As in Ultralytics, duplicate rows count once."""
    table = read_table(file)
    text = table.text
    rows = [
        row for row in text.iter_rows() if row.line_number > table.header_line_number or text.is_number(row.cells[0])
    ]
    for line_number, cells in {tuple(row.cells): row for row in rows}.values():
        location = f"{file}, line {line_number}"
        try:
            class_index, *values = (float(text.normalize_numbers(cell)) for cell in cells)
        except ValueError:
            raise InputError(
                f"{location} is not numeric: write a class index and four normalized coordinates"
            ) from None
        if schema.keypoint_value_count:
            has_track_id = len(values) == BOX_VALUE_COUNT + schema.keypoint_value_count + 1
        else:
            has_track_id = len(values) > BOX_VALUE_COUNT and len(values) % 2 == 1
        track_id = int(values.pop()) if has_track_id and cells[-1].isdecimal() and values[-1] < 2**52 else NO_ID
        values = values[:BOX_VALUE_COUNT] if schema.keypoint_value_count else values
        _check_row(class_index, values, schema.class_names, location)
        yield int(class_index), values, track_id


def _check_row(class_index: float, values: Sequence[float], class_names: Sequence[str] | None, location: str) -> None:
    if len(values) < BOX_VALUE_COUNT or len(values) % 2:
        raise InputError(
            f"{location} has {len(values) + 1} values: write a class, a box or a polygon, and optionally a track id"
        )
    if not class_index.is_integer() or not 0 <= class_index < (len(class_names) if class_names else MAX_CLASSES):
        raise InputError(f"{location}: class {class_index:g} has no name: check the list of class names")
    tolerance = ORIENTED_BOX_TOLERANCE if len(values) == QUADRILATERAL_VALUE_COUNT else COORDINATE_TOLERANCE
    if not all(-tolerance <= value <= 1 + tolerance for value in values):
        raise InputError(
            f"{location} has values outside 0 to 1: divide them by the image width and height, "
            "or for keypoints, keep the export's data.yaml"
        )
