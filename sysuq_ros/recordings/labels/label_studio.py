"""Read Label Studio's native JSON for images. Its coordinates are percentages of the image size."""

from collections import defaultdict
from typing import Any

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import TextFile
from sysuq_ros.messages.images import IMAGE_SUFFIXES
from sysuq_ros.recordings.labels.document import DocumentBuilder, ImageEntry, LabelDocument, compute_ellipse_bounds
from sysuq_ros.recordings.labels.files import LabelFiles

# A control tag of one of these types draws a region and gives its class. The type `labels` only gives a class.
SHAPE_CLASS_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels")
GEOMETRY_KEYS = ("x", "y", "width", "height", "rotation", "radiusX", "radiusY", "points")


def read_label_studio(files: LabelFiles) -> LabelDocument:
    """Read a list of tasks. The image of a cancelled or unannotated task counts as unlabelled."""
    builder = DocumentBuilder(files.document)
    for task in files.json:
        if (annotation := _select_annotation(task, files.document)) is None:
            continue
        results = [result for result in annotation["result"] if "value" in result]  # relations have no value
        if any("sequence" in result["value"] for result in results):
            raise InputError(
                f"{files.document} has Label Studio video labels, whose frame numbers differ from the video's: "
                "label the images from `sysuq frames`, and export those"
            )
        sizes = [
            (int(result["original_width"]), int(result["original_height"]))
            for result in results
            if "original_width" in result
        ]
        frame_index = builder.add_image(ImageEntry(_get_image_name(task["data"]), sizes[0] if sizes else None))
        for region in _group_by_region(results):
            if class_name := _get_class_name(region, f"{files.document}: task {task.get('id')}"):
                _add_shape(builder, frame_index, class_name, region[0]["value"], np.array(sizes[0]) / 100)
            else:
                builder.skip_shape(region[0]["type"])
    return builder.build()


def _select_annotation(task: Any, file: TextFile) -> Any:
    """Return the task's ground truth annotation, or else its only completed one, or None."""
    completed = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
    candidates = [annotation for annotation in completed if annotation.get("ground_truth")] or completed
    if len(candidates) > 1:
        raise InputError(
            f"{file}: task {task.get('id')} has {len(candidates)} annotations: keep one, or star one as ground truth"
        )
    return candidates[0] if candidates else None


def _get_image_name(task_data: dict[str, Any]) -> str:
    """Return the value of `image`, or else the first value with an image suffix: each project chooses its key."""
    values = map(_strip_url_signature, task_data.values())
    image_names = [value for value in values if value.lower().endswith(IMAGE_SUFFIXES)]
    return _strip_url_signature(task_data.get("image") or image_names[0])


def _strip_url_signature(value: object) -> str:
    return str(value).partition("?X-")[0]


def _group_by_region(results: list[Any]) -> list[list[Any]]:
    """Return the results of each region. A region has one for each control tag, all with its id and its geometry."""
    regions = defaultdict[object, list[Any]](list)
    for index, result in enumerate(results):
        geometry = [result["value"].get(key) or 0 for key in GEOMETRY_KEYS]
        regions[result.get("id") or index, repr(geometry)].append(result)
    return list(regions.values())


def _get_class_name(region: list[Any], location: str) -> str | None:
    """Return the class from the control tag that drew `region`, or else from its only `labels` tag."""
    for keys in (SHAPE_CLASS_KEYS, ("labels",)):
        names = {str(values[0]).strip() for result in region for key in keys if (values := result["value"].get(key))}
        if len(names) > 1:
            raise InputError(
                f"{location} gives the region {region[0].get('id')} the classes {' and '.join(sorted(names))}: "
                "draw with a tag such as RectangleLabels, and use Choices for attributes"
            )
        if names:
            return names.pop()
    return None


def _add_shape(
    builder: DocumentBuilder, frame_index: int, class_name: str, shape: Any, pixels_per_percent: FloatArray
) -> None:
    if "points" in shape:
        builder.add_polygon(frame_index, class_name, np.array(shape["points"], np.float64) * pixels_per_percent)
        return
    if "x" not in shape:
        builder.skip_shape("brush")
        return
    x, y = np.array([shape["x"], shape["y"]], np.float64) * pixels_per_percent
    rotation_deg = float(shape.get("rotation") or 0)
    if "radiusX" in shape:
        radius_x, radius_y = np.array([shape["radiusX"], shape["radiusY"]], np.float64) * pixels_per_percent
        builder.add_box(frame_index, class_name, compute_ellipse_bounds(x, y, radius_x, radius_y, rotation_deg))
    elif "height" in shape:  # a rectangle rotates clockwise about its top left corner, which moves its centre
        width, height = np.array([shape["width"], shape["height"]], np.float64) * pixels_per_percent
        shift = complex(width, height) / 2 * (np.exp(1j * np.radians(rotation_deg)) - 1)
        left, top = x + shift.real, y + shift.imag
        builder.add_box(frame_index, class_name, (left, top, left + width, top + height), rotation_deg=rotation_deg)
    else:
        builder.skip_shape("points")
