"""Join a `LabelDocument` to a recording: resolve its frame identifiers, and scale its shapes to image pixels."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.box_scaling import ImageSize
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.errors import InputError
from sysuq_ros.recordings.labels.document import (
    ClassNumbering,
    LabelDocument,
    NamedImages,
    NumberedFrames,
    apply_rotations,
    get_filename,
    get_stem,
)

# The prefix that Label Studio adds to a file name, and the suffix that Roboflow adds.
TOOL_AFFIX_PATTERN = re.compile(r"^[0-9a-f]{8}(-|__)|(_(jpe?g|png|bmp|tiff?|webp))?\.rf\.[0-9a-z]+$")
CVAT_FRAME_NAME_PATTERN = re.compile(r"frame_(\d{6})")  # zero-based
AMBIGUOUS_FRAME = -2
NO_FRAME = -1
RECTANGLE_TOLERANCE = 0.02  # as a fraction of the diagonal


@dataclass(frozen=True)
class FrameCatalog:
    """The frames that a label file can refer to, by index or by image name."""

    stamps_ns: IntArray
    names: Sequence[str]
    get_image_size: Callable[[int], ImageSize | None]  # by frame index; None if the recording has no images
    is_video: bool = False  # the names are one-based frame numbers
    recording_mask: BoolArray | None = None  # the frames of this recording, in an index of several recordings

    @property
    def frame_count(self) -> int:
        return len(self.stamps_ns)

    def get_recording_mask(self) -> BoolArray:
        return np.ones(self.frame_count, bool) if self.recording_mask is None else self.recording_mask

    def find_frame(self, image_name: str, origin: object, is_optional: bool = False) -> int:
        """Return the index of the frame that the file `origin` calls `image_name`, or with `is_optional`, NO_FRAME."""
        index_by_name = self._index_by_name
        index = next((index_by_name[key] for key in self._iter_keys(image_name) if key in index_by_name), None)
        if index is None:
            if is_optional:
                return NO_FRAME
            hint = "give the index.csv of its images as `frame_index=`, or " if self.is_video else ""
            raise InputError(
                f"{origin} refers to '{image_name}', which is not among the images: "
                f"{hint}check that the file belongs to this recording"
            )
        if index == AMBIGUOUS_FRAME:
            raise InputError(f"{origin} refers to '{image_name}', and several images have that name: rename them")
        return index

    def find_frame_by_number(self, number: int, origin: object) -> int:
        """Return the index of the frame whose name is `number`, with any zero padding."""
        return self.find_frame(self.name_by_number.get(number, str(number)), origin)

    @cached_property
    def name_by_number(self) -> dict[int, str]:
        return {int(name): name for name in self._index_by_name if name.isdecimal()}

    def _iter_keys(self, image_name: str) -> Iterator[str]:
        """Yield the file name, its stem, and the stem without what a labelling tool has added."""
        filename = get_filename(image_name).lower()
        yield filename
        yield get_stem(filename)
        original_stem = TOOL_AFFIX_PATTERN.sub("", get_stem(unquote(image_name).rpartition("?d=")[2]).lower())
        match = CVAT_FRAME_NAME_PATTERN.fullmatch(original_stem) if self.is_video else None
        yield f"{int(match[1]) + 1:06d}" if match else original_stem

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        """Frame indices by lower-case name, with and without the suffix."""
        indices: dict[str, int] = {}
        for index, name in enumerate(self.names):
            for key in {name.lower(), get_stem(name).lower()}:
                indices[key] = AMBIGUOUS_FRAME if key in indices else index
        return indices


@dataclass(frozen=True)
class Labels:
    """The labels of one recording, in image pixels. All frame indices refer to its `FrameCatalog`."""

    frame_indices: IntArray  # the labelled frames, ascending
    boxes: Boxes
    runway_polygons: dict[int, FloatArray]  # by frame index
    warnings: tuple[str, ...]
    states_empty_frames: bool
    class_numberings: tuple[ClassNumbering, ...]
    frame_by_image_id: dict[Any, int] | None  # for COCO labels
    scales: FloatArray  # per frame: image pixels per file unit, along x and y
    is_rescaled: bool  # the file has normalized coordinates, or declares another image size


def join_labels(document: LabelDocument, catalog: FrameCatalog) -> Labels:
    """Return the labels of `document` on the frames of `catalog`. Raise InputError unless each has exactly one."""
    frames = document.frames
    warnings = list(document.warnings)
    declared_sizes: dict[int, ImageSize | None]
    if isinstance(frames, NamedImages):
        frame_map, labelled_mask = _join_names(frames, catalog, document.origin)
        declared_sizes = dict(zip(frame_map.tolist(), (entry.declared_size for entry in frames.entries), strict=True))
        if not frames.is_exhaustive:
            if missing_count := int((~labelled_mask & catalog.get_recording_mask()).sum()):
                warnings.append(f"{missing_count} images have no label file, and count as having no objects")
            labelled_mask[:] = True
    else:
        if document.boxes and frames.uses_numeric_names is not False:
            document = _convert_numeric_names(document, frames, catalog)
        frame_map = np.arange(catalog.frame_count)
        labelled_mask = _join_numbers(document, frames, catalog)
        declared_sizes = dict.fromkeys(
            np.flatnonzero(labelled_mask).tolist() if frames.declared_size else (), frames.declared_size
        )
        if frames.deleted_ranges and (deleted_mask := _get_deleted_mask(document, frames, labelled_mask)).any():
            warnings.append(f"{deleted_mask.sum()} frames were deleted from the task, and count as unlabelled")
            labelled_mask &= ~deleted_mask
    frame_by_image_id = None
    if document.image_ids is not None:
        frame_by_image_id = dict(zip(document.image_ids, frame_map.tolist(), strict=True))

    labelled_mask &= catalog.get_recording_mask()
    frame_map = np.where(np.append(labelled_mask, False)[frame_map], frame_map, NO_FRAME)
    if document.is_normalized:
        declared_sizes = dict.fromkeys(frame_map[np.unique(document.boxes.frame)].tolist(), (1, 1))
    scales = _compute_scales(declared_sizes, labelled_mask, catalog, document)
    rescaled_count = int((scales != 1).any(axis=1).sum())
    if rescaled_count and not document.is_normalized:
        warnings.append(
            f"{document.origin} declares a different size for {rescaled_count} images, so their labels were rescaled"
        )
    boxes = _scale_boxes(document, scales[frame_map[document.boxes.frame]]) if rescaled_count else document.boxes
    polygons = {int(frame_map[key]): polygon for key, polygon in document.runway_polygons.items()}
    return Labels(
        frame_indices=np.flatnonzero(labelled_mask),
        boxes=boxes if np.array_equal(frame_map, np.arange(len(frame_map))) else boxes.remap_frames(frame_map),
        runway_polygons={index: polygon * scales[index] for index, polygon in polygons.items() if index != NO_FRAME},
        warnings=tuple(warnings),
        states_empty_frames=isinstance(frames, NamedImages) or frames.states_empty_frames,
        class_numberings=document.class_numberings,
        frame_by_image_id=frame_by_image_id,
        scales=scales,
        is_rescaled=document.is_normalized or rescaled_count > 0,
    )


def _join_names(images: NamedImages, catalog: FrameCatalog, origin: object) -> tuple[IntArray, BoolArray]:
    """Return the frame index of each entry, and the mask of the frames that have an entry."""
    frame_map = np.array(
        [catalog.find_frame(entry.name, origin, entry.is_optional) for entry in images.entries], np.int64
    )
    entry_counts = np.bincount(frame_map[frame_map != NO_FRAME], minlength=catalog.frame_count)
    if (entry_counts > 1).any():
        raise InputError(
            f"{origin} lists the image {catalog.names[int(entry_counts.argmax())]} twice: remove one entry, "
            "or give the labels of one split"
        )
    return frame_map, entry_counts > 0


def _convert_numeric_names(document: LabelDocument, frames: NumberedFrames, catalog: FrameCatalog) -> LabelDocument:
    """Return `document` with image positions for frames, if its frame numbers are the images' numeric names."""
    if catalog.is_video or not catalog.name_by_number:
        return document
    indices, inverse = np.unique(document.boxes.frame, return_inverse=True)
    numbers = (indices + frames.first_number).tolist()
    if frames.uses_numeric_names is None and not catalog.name_by_number.keys() >= set(numbers):
        return document
    named_indices = np.array([catalog.find_frame_by_number(number, document.origin) for number in numbers])
    are_positions_valid = indices[0] >= 0 and indices[-1] < catalog.frame_count
    if frames.uses_numeric_names is None and are_positions_valid and (named_indices != indices).any():
        row = int((named_indices != indices).argmax())
        raise InputError(
            f"{document.origin}: frame number {numbers[row]} is the image {catalog.names[indices[row]]} by position, "
            f"but {catalog.names[named_indices[row]]} by name, as CVAT numbers it: give `label_format=` mot or cvat_mot"
        )
    return replace(document, boxes=replace(document.boxes, frame=inverse).remap_frames(named_indices))


def _join_numbers(document: LabelDocument, frames: NumberedFrames, catalog: FrameCatalog) -> BoolArray:
    """Return the mask of the labelled frames. Raise InputError if a frame is outside the recording."""
    frame_count, first_number = catalog.frame_count, frames.first_number
    labelled = range(frame_count) if frames.labelled_indices is None else frames.labelled_indices
    shape_indices = np.append(document.boxes.frame, np.array([*document.runway_polygons], np.int64))
    outside_indices = [
        *shape_indices[(shape_indices < 0) | (shape_indices >= frame_count)][-1:],
        *(index for index in labelled[:1] if index < 0),
        *labelled[len(range(labelled.start, frame_count, labelled.step)) :][:1],
    ]
    if outside_indices:
        raise InputError(
            f"{document.origin} refers to frame {outside_indices[0] + first_number}, but the recording has frames "
            f"{first_number} to {frame_count - 1 + first_number}: check that the file belongs to this recording, "
            f"and counts from {first_number}"
        )
    labelled_mask = np.zeros(frame_count, bool)
    labelled_mask[labelled.start : labelled.stop : labelled.step] = True
    if len(unlisted_indices := shape_indices[~labelled_mask[shape_indices]]):
        raise InputError(
            f"{document.origin} has a box in frame {unlisted_indices[0] + first_number}, which it does not list: "
            "export it again"
        )
    return labelled_mask


def _get_deleted_mask(document: LabelDocument, frames: NumberedFrames, labelled_mask: BoolArray) -> BoolArray:
    deleted_mask = np.zeros_like(labelled_mask)
    for indices in frames.deleted_ranges:
        deleted_mask[indices.start : indices.stop] = True
    deleted_mask[document.boxes.frame] = False
    deleted_mask[list(document.runway_polygons)] = False
    return deleted_mask & labelled_mask


def _compute_scales(
    declared_sizes: dict[int, ImageSize | None],
    labelled_mask: BoolArray,
    catalog: FrameCatalog,
    document: LabelDocument,
) -> FloatArray:
    """Return the scale of each frame: the size of its image, divided by its size in `declared_sizes`."""
    scales = np.ones((catalog.frame_count, 2))
    for index, declared_size in declared_sizes.items():
        if index == NO_FRAME or not labelled_mask[index] or not declared_size or min(declared_size) <= 0:
            continue
        image_size = catalog.get_image_size(index)
        if image_size is None and document.is_normalized:
            raise InputError(
                f"{document.origin} has normalized coordinates, and the recording has no images: give `image_size=`"
            )
        if image_size is None or image_size == declared_size:
            continue
        if image_size == declared_size[::-1]:
            raise InputError(
                f"{document.origin} declares {catalog.names[index]} as {declared_size[0]} x {declared_size[1]}, "
                "which is rotated by 90 degrees: rotate the images as the labelling tool displayed them"
            )
        scales[index] = image_size[0] / declared_size[0], image_size[1] / declared_size[1]
    return scales


def _scale_boxes(document: LabelDocument, scales: FloatArray) -> Boxes:
    """Multiply each box by its row of `scales`. A quadrilateral that is then a rectangle keeps its rotation."""
    boxes = replace(document.boxes, corners=document.boxes.corners * np.tile(scales, 2))
    if document.quadrilaterals is None:
        return boxes
    first, second, third, fourth = ((document.quadrilaterals * scales[:, None]) @ np.array([1, 1j])).T
    diagonals = np.abs(third - first)
    errors = np.maximum(np.abs(first + third - second - fourth), np.abs(diagonals - np.abs(fourth - second)))
    angles_rad = np.where(errors <= RECTANGLE_TOLERANCE * diagonals, np.angle(second - first), 0)
    centres = (first + third) / 2
    half_sizes = (np.abs(second - first) + 1j * np.abs(third - second)) / 2
    rectangles = np.column_stack((centres - half_sizes, centres + half_sizes)).view(np.float64)
    corners, vertex_offsets = apply_rotations(np.where(angles_rad[:, None] == 0, boxes.corners, rectangles), angles_rad)
    return replace(boxes, corners=corners, vertex_offsets=vertex_offsets)
