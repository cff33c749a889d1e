"""Read COCO JSON labels, including the dialects of CVAT, Label Studio and Roboflow, and COCO results files."""

from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from sysuq_ros.core.boxes import IGNORE_REGION_CLASS, NO_ID, Boxes, is_reserved_class
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import read_json
from sysuq_ros.messages.images import IMAGE_SUFFIXES
from sysuq_ros.recordings.labels.class_numbering import list_class_numberings, select_class_numbering
from sysuq_ros.recordings.labels.document import (
    IGNORE_ATTRIBUTES,
    ClassNumbering,
    Corners,
    DocumentBuilder,
    ImageEntry,
    LabelDocument,
    compute_point_bounds,
    convert_ltwh_to_corners,
    is_runway,
    is_true,
)
from sysuq_ros.recordings.labels.files import LabelFiles
from sysuq_ros.recordings.labels.join import FrameCatalog, Labels

MALFORMED_CONTENT_ERRORS = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError)


def read_coco(files: LabelFiles) -> LabelDocument:
    """Read COCO labels. Only the images that the file lists count as labelled."""
    content = files.json
    class_by_id = {category["id"]: str(category["name"]).strip() for category in content["categories"]}
    if unnamed_ids := [category["id"] for category in content["categories"] if category["name"] in (None, "")]:
        raise InputError(f"{files.document}: category {unnamed_ids[0]} has no name: give it one")
    builder = DocumentBuilder(files.document, [name for name in class_by_id.values() if not is_runway(name)])
    frame_by_id = {}
    for image in content["images"]:
        declared_size = (int(image.get("width") or 0), int(image.get("height") or 0))
        frame_by_id[image["id"]] = builder.add_image(ImageEntry(image["file_name"].strip(), declared_size))
    if len(frame_by_id) < len(content["images"]):
        raise InputError(f"{files.document} has two images with the same id: export it again")

    mask_count = 0
    for annotation in content["annotations"]:
        frame_index = frame_by_id[annotation["image_id"]]
        class_name = class_by_id[annotation["category_id"]]
        segmentation = annotation.get("segmentation")
        if is_runway(class_name) and isinstance(segmentation, list) and any(segmentation):
            for polygon in segmentation:
                builder.add_polygon(frame_index, class_name, polygon)
            continue
        fields = {key: value for key, value in annotation.items() if value is not None}
        fields = (annotation.get("attributes") or {}) | fields
        # CVAT sets iscrowd on every mask, and is the only tool that adds `occluded` to every annotation.
        is_cvat_mask = isinstance(segmentation, dict) and "occluded" in fields
        mask_count += is_cvat_mask
        if is_true(annotation.get("iscrowd")) and not is_cvat_mask:
            class_name = f"{IGNORE_REGION_CLASS}:{class_name}"
        elif any(is_true(fields.get(key)) for key in IGNORE_ATTRIBUTES):
            class_name = "ignore"
        track_id = NO_ID if fields.get("track_id") is None else int(fields["track_id"])
        rotation_deg = 0.0 if is_cvat_mask else float(fields.get("rotation") or 0)  # a mask's pixels are rotated
        builder.add_box(frame_index, class_name, _get_corners(annotation), track_id, rotation_deg)
    warnings = [f"{mask_count} masks from CVAT count as objects, although CVAT sets iscrowd"] if mask_count else []
    numberings: list[ClassNumbering] = [class_by_id]
    # Roboflow's category 0 is the supercategory of the classes, which count from 1.
    if 0 in class_by_id and all(
        category.get("supercategory") != class_by_id[0] for category in content["categories"][1:]
    ):
        numberings.append(dict(enumerate((class_by_id[class_id] for class_id in sorted(class_by_id)), 1)))
    return replace(builder.build(warnings=warnings), class_numberings=tuple(numberings), image_ids=list(frame_by_id))


def _get_corners(annotation: Any) -> Corners:
    """Return the annotation's box or, if it has none, the bounds of its polygons."""
    if not annotation.get("bbox") and isinstance(annotation.get("segmentation"), list) and annotation["segmentation"]:
        return compute_point_bounds(list(chain.from_iterable(annotation["segmentation"])))
    left, top, width, height = map(float, annotation["bbox"])
    return left, top, left + width, top + height


def read_coco_results(path: Path, labels: Labels | None, catalog: FrameCatalog) -> Boxes:
    """Read detections. An image is identified by file_name, or else by image_id: an id of COCO `labels`, or a name."""
    results = read_json(path)
    if not isinstance(results, list):
        raise InputError(f"{path} is not a COCO results file: give a list of image_id, category_id, bbox and score")
    frame_by_image_id = labels.frame_by_image_id if labels else None
    try:
        has_filenames = bool(results) and all("file_name" in result for result in results)  # as Ultralytics writes it
        keys = [result["file_name" if has_filenames else "image_id"] for result in results]
        frame_by_key = {
            key: catalog.find_frame(key, path) if has_filenames else _find_frame(key, frame_by_image_id, catalog, path)
            for key in dict.fromkeys(keys)
        }
        class_by_id = _get_class_names({result["category_id"] for result in results}, labels, has_filenames, path)
        class_index_by_id = {category_id: index for index, category_id in enumerate(class_by_id)}
        frame_indices = np.array([frame_by_key[key] for key in keys], np.int64)
        bboxes = np.array([result["bbox"] for result in results], np.float64).reshape(len(results), 4)
        corners = convert_ltwh_to_corners(bboxes)
        if labels and frame_by_image_id and not has_filenames:  # results use the image size that the labels declare
            corners *= np.tile(labels.scales[frame_indices], 2)
        scores = [float(result["score"]) for result in results]
        class_indices = [class_index_by_id[result["category_id"]] for result in results]
        return Boxes.from_columns(frame_indices, corners, scores, class_indices, NO_ID, [*class_by_id.values()])
    except InputError:
        raise
    except MALFORMED_CONTENT_ERRORS as error:
        raise InputError(
            f"{path} is not a COCO results file ({type(error).__name__}: {error}): "
            "give each detection image_id, category_id, bbox and score"
        ) from None


def _find_frame(image_id: Any, frame_by_image_id: dict[Any, int] | None, catalog: FrameCatalog, path: Path) -> int:
    if frame_by_image_id and image_id in frame_by_image_id:
        return frame_by_image_id[image_id]
    if isinstance(image_id, str):
        has_suffix = Path(image_id).suffix.lower() in IMAGE_SUFFIXES
        return catalog.find_frame(image_id if has_suffix else f"{image_id}.jpg", path)
    if frame_by_image_id:
        raise InputError(f"{path} has the image id {image_id}, which is not in the labels: use the labels' ids")
    return catalog.find_frame_by_number(int(image_id), path)  # Ultralytics writes a numeric name as a number


def _get_class_names(
    category_ids: set[Any], labels: Labels | None, counts_from_one: bool, path: Path
) -> ClassNumbering:
    """Return the class name of each category id. Unless exactly one numbering fits, the ids are the names."""
    numberings = labels.class_numberings if labels else ()
    if labels and not numberings:
        classes = [name for name in labels.boxes.classes if not is_reserved_class(name)]
        numberings = list_class_numberings(classes) if len(classes) == 1 else ()
    is_coco = bool(labels and labels.frame_by_image_id is not None)
    if counts_from_one and 0 not in category_ids:
        numberings = tuple(numbering for numbering in numberings if 0 not in numbering) or numberings
    elif is_coco:
        numberings = numberings[:1]
    if numbering := select_class_numbering(category_ids, numberings):
        return numbering
    if is_coco and (unknown_ids := category_ids - numberings[0].keys()):
        raise InputError(f"{path} has the category {min(unknown_ids)}, which is not in the labels: use the labels' ids")
    return {category_id: str(category_id) for category_id in sorted(category_ids)}
