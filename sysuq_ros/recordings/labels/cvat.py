"""Read the XML formats "CVAT for images" and "CVAT for video"."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from sysuq_ros.core.box_scaling import ImageSize
from sysuq_ros.core.boxes import NO_ID
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import TextFile
from sysuq_ros.recordings.labels.class_numbering import list_class_numberings
from sysuq_ros.recordings.labels.document import (
    IGNORE_ATTRIBUTES,
    Corners,
    DocumentBuilder,
    ImageEntry,
    LabelDocument,
    NumberedFrames,
    apply_rotations,
    compute_ellipse_bounds,
    compute_point_bounds,
    is_runway,
    is_true,
)
from sysuq_ros.recordings.labels.files import LabelFiles, parse_xml

BOX_LABEL_TYPES = ("any", "rectangle", "polygon", "mask", "ellipse")
SHAPE_TAGS = ("box", "polygon", "mask", "ellipse")


class _Shape(NamedTuple):
    element: Element
    frame_index: int
    label: str
    track_id: int
    group_id: int  # 0 if it is in no group


def read_cvat(files: LabelFiles) -> LabelDocument:
    root = parse_xml(files.document)
    names = [
        label.findtext("name", "").strip()
        for label in root.iterfind("meta//labels/label")
        if label.findtext("type", "any") in BOX_LABEL_TYPES
    ]
    builder = DocumentBuilder(files.document, [name for name in names if not is_runway(name)])
    if root.find("image") is None:
        document = _read_video_tracks(root, builder, files.document)
    else:
        _add_shapes(builder, _iter_image_shapes(root, builder))
        document = builder.build()
    return replace(document, class_numberings=list_class_numberings(list(dict.fromkeys(names))) if names else ())


def _iter_image_shapes(root: Element, builder: DocumentBuilder) -> Iterator[_Shape]:
    for image in root.iterfind("image"):
        declared_size = (int(image.get("width") or 0), int(image.get("height") or 0))
        frame_index = builder.add_image(ImageEntry(image.attrib["name"].strip(), declared_size))
        for shape in image:
            track_id = int(_get_attributes(shape).get("track_id") or NO_ID)
            yield _Shape(shape, frame_index, shape.attrib["label"].strip(), track_id, int(shape.get("group_id") or 0))


def _read_video_tracks(root: Element, builder: DocumentBuilder, file: TextFile) -> LabelDocument:
    """Read a video export. It lists the interpolated frames too, numbered from the start of the video."""
    tasks = [*root.iterfind("meta//task"), *root.iterfind("meta/job")]
    if len(tasks) != 1:
        raise InputError(f"{file} contains {len(tasks)} tasks: export only this recording's task")
    (task,) = tasks
    start_frame = int(task.findtext("start_frame") or 0)
    stop_frame = int(task.findtext("stop_frame") or start_frame + int(task.findtext("size", "")) - 1)
    step_match = re.search(r"step\s*=\s*(\d+)", task.findtext("frame_filter") or "")
    task_frames = range(start_frame, stop_frame + 1, int(step_match[1]) if step_match else 1)
    tracks = root.findall("track")
    shapes = (
        _Shape(
            shape,
            int(shape.attrib["frame"]),
            track.attrib["label"].strip(),
            int(track.attrib["id"]),
            int(track.get("group_id") or 0),
        )
        for track in tracks
        for shape in track
        if not is_true(shape.get("outside"))
    )
    _add_shapes(builder, shapes)
    deleted_ranges = {gap for track in tracks for gap in _iter_track_gaps(track, task_frames)}
    document = builder.build(NumberedFrames(0, task_frames, list(deleted_ranges), _get_original_size(root)))
    boxes = document.boxes
    # CVAT exports untracked shapes as one-frame tracks, whose ids carry no information.
    if task_frames[1:] and len(np.unique(boxes.id)) == len(boxes):
        return replace(document, boxes=replace(boxes, id=np.full(len(boxes), NO_ID)))
    return document


def _iter_track_gaps(track: Element, task_frames: range) -> Iterator[range]:
    """Yield the frames that `track` omits while it is not outside.

    CVAT writes a shape for every frame up to an outside one or the end of the task, except for deleted frames.
    """
    states = sorted((int(shape.attrib["frame"]), is_true(shape.get("outside"))) for shape in track)
    if len(states) < 2 or track[0].tag not in SHAPE_TAGS:
        return
    for (frame_index, is_outside), (next_index, _) in pairwise([*states, (task_frames.stop, True)]):
        if not is_outside and next_index - frame_index > task_frames.step:
            yield range(frame_index + 1, next_index)


def _get_original_size(root: Element) -> ImageSize | None:
    size = root.find("meta//original_size")
    return None if size is None else (int(size.findtext("width") or 0), int(size.findtext("height") or 0))


def _get_attributes(shape: Element) -> dict[str, str | None]:
    return {attribute.attrib["name"].lower(): attribute.text for attribute in shape.iterfind("attribute")}


def _add_shapes(builder: DocumentBuilder, shapes: Iterable[_Shape]) -> None:
    """Add `shapes`. Those with the same frame, label and group are one object, as in CVAT's COCO export."""
    groups = defaultdict[tuple[int, str, int], list[_Shape]](list)
    for shape in shapes:
        if shape.element.tag not in SHAPE_TAGS:
            builder.skip_shape(shape.element.tag)
        elif shape.element.tag == "polygon" and is_runway(_get_class_name(shape)):
            builder.add_polygon(shape.frame_index, shape.label, _parse_points(shape.element))
        elif shape.group_id:
            groups[shape.frame_index, shape.label, shape.group_id].append(shape)
        else:
            _add_object(builder, [shape])
    for parts in groups.values():
        _add_object(builder, parts)


def _add_object(builder: DocumentBuilder, parts: list[_Shape]) -> None:
    """Add the box around the rectangles among `parts` or, if there is none, around all of them."""
    elements = [part.element for part in parts]
    geometries = list(map(_get_geometry, [element for element in elements if element.tag == "box"] or elements))
    corners, rotation_deg = geometries[0]
    if len(geometries) > 1:
        all_corners, rotations_deg = map(np.array, zip(*geometries, strict=True))
        envelopes, _ = apply_rotations(all_corners, np.radians(rotations_deg))
        corners, rotation_deg = compute_point_bounds(envelopes), 0.0
    builder.add_box(parts[0].frame_index, _get_class_name(parts[0]), corners, parts[0].track_id, rotation_deg)


def _get_class_name(shape: _Shape) -> str:
    attributes = _get_attributes(shape.element)
    return "ignore" if any(is_true(attributes.get(key)) for key in IGNORE_ATTRIBUTES) else shape.label


def _parse_points(shape: Element) -> list[float]:
    return list(map(float, re.split("[,;]", shape.attrib["points"])))


def _get_geometry(shape: Element) -> tuple[Corners, float]:
    """Return the box of `shape`, and its rotation in degrees."""

    def parse_floats(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    rotation_deg = float(shape.get("rotation") or 0)
    match shape.tag:
        case "box":
            left, top, right, bottom = parse_floats("xtl", "ytl", "xbr", "ybr")
            return (left, top, right, bottom), rotation_deg
        case "mask":
            left, top, width = parse_floats("left", "top", "width")
            return _compute_mask_bounds(shape.attrib["rle"], left, top, int(width)), 0.0
        case "ellipse":
            x, y, radius_x, radius_y = parse_floats("cx", "cy", "rx", "ry")
            return compute_ellipse_bounds(x, y, radius_x, radius_y, rotation_deg), 0.0
    return compute_point_bounds(_parse_points(shape)), 0.0


def _compute_mask_bounds(run_lengths: str, left: float, top: float, width: int) -> Corners:
    """Return the bounds of a mask's foreground. The runs follow the rows of its bitmap, and start with background."""
    edges = np.cumsum([int(length) for length in run_lengths.split(",")])
    starts, stops = edges[:-1:2], edges[1::2]
    starts, stops = starts[stops > starts], stops[stops > starts]
    if len(starts) == 0 or width <= 0:
        return left, top, left, top
    (first_rows, first_columns), (last_rows, last_columns) = np.divmod(starts, width), np.divmod(stops - 1, width)
    spans_rows = (last_rows > first_rows).any()
    min_column, max_column = (0, width - 1) if spans_rows else (first_columns.min(), last_columns.max())
    return left + min_column, top + first_rows[0], left + max_column + 1, top + last_rows[-1] + 1
