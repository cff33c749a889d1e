"""Add labels, COCO results, track files and a fixed runway to a `Source`, and scale its boxes to its images."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from functools import cache
from pathlib import Path

import numpy as np

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.box_scaling import ImageSize, has_normalized_coordinates, scale_to_image
from sysuq_ros.core.boxes import NO_CLASS, is_reserved_class
from sysuq_ros.core.errors import InputError
from sysuq_ros.messages.images import read_image_size
from sysuq_ros.recordings.image_directory import FRAME_INDEX_FILENAME, read_frame_index
from sysuq_ros.recordings.labels import mot_text
from sysuq_ros.recordings.labels.class_numbering import select_class_numbering
from sysuq_ros.recordings.labels.coco import read_coco_results
from sysuq_ros.recordings.labels.files import LabelFiles
from sysuq_ros.recordings.labels.formats import read_labels
from sysuq_ros.recordings.labels.join import FrameCatalog, Labels, join_labels
from sysuq_ros.recordings.labels.yolo import read_yolo_dataset_labels
from sysuq_ros.recordings.source import BoxStream, ReaderSettings, Source
from sysuq_ros.recordings.timestamps import match_stamps
from sysuq_ros.recordings.yolo import YoloDataset
from sysuq_ros.tracking.outlines import Outlines, is_polygon


class FrameNaming(Enum):
    """How a file can refer to the frames of a recording without a frame index."""

    NONE = "none"  # a bag's frames have only stamps
    FILENAMES = "filenames"
    NUMBERS = "numbers"


def attach_labels_and_results(
    source: Source,
    naming: FrameNaming,
    settings: ReaderSettings,
    dataset: YoloDataset | None,
    results_path: Path | None,
) -> Source:
    """Add the labels of `settings.labels` or else of `dataset`, then the COCO results at `results_path`."""
    labels: Labels | None = None
    if dataset:
        source = replace(source, input_warnings=(*source.input_warnings, *dataset.warnings))
    if settings.labels:
        labels_path = expand_path(settings.labels, source.name)
        label_files = LabelFiles.from_path(labels_path)
        index_path = _find_frame_index(labels_path, settings.frame_index, source.name)
        catalog = (
            _read_index_catalog(source, naming, index_path)
            if index_path
            else _build_catalog(source, naming, labels_path)
        )
        document, format_title = read_labels(label_files, settings.label_format)
        labels = join_labels(document, catalog)
        if catalog.is_video and settings.before_labels is not None:
            _reject_leading_labels(labels, catalog, labels_path)
        input_files = [*([index_path] if index_path else []), *label_files.list_paths()]
        source = attach_labels(source, labels, catalog, f"{labels_path} ({format_title})", input_files)
    elif dataset:
        catalog = _build_catalog(source, naming, source.path)
        if files := dataset.find_label_files():  # a dataset without any label file is unlabelled
            document = read_yolo_dataset_labels(source.path, files, dataset.schema, catalog.frame_count)
            labels = join_labels(document, catalog)
            origin = f"{next(iter(files.values())).parent} (YOLO text)"
            source = attach_labels(source, labels, catalog, origin, [source.path, *files.values()])
    elif results_path:
        catalog = _build_catalog(source, naming, results_path)
    else:
        return source
    return attach_coco_results(source, results_path, labels, catalog) if results_path else source


def expand_path(template: str | Path, recording_name: str) -> Path:
    return Path(str(template).replace("{recording}", recording_name))


def _find_frame_index(labels_path: Path, frame_index: Path | None, recording_name: str) -> Path | None:
    """Return the `frame_index` setting, or else the index.csv next to the labels, if there is one."""
    if frame_index:
        return expand_path(frame_index, recording_name)
    sibling = labels_path.absolute().with_name(FRAME_INDEX_FILENAME)
    return sibling if sibling.exists() else None


def _reject_leading_labels(labels: Labels, catalog: FrameCatalog, labels_path: Path) -> None:
    """Raise InputError if `labels` may be of every Nth frame. `before_labels` drops the frames that would show it."""
    count = len(labels.frame_indices)
    if 1 < count <= (catalog.frame_count + 1) // 2 and labels.frame_indices[-1] == count - 1:
        raise InputError(
            f"{labels_path} labels the first {count} of {catalog.frame_count} frames, or else images from "
            "`sysuq frames`: give their index.csv as `frame_index=`, or remove `before_labels=`"
        )


def _build_catalog(source: Source, naming: FrameNaming, referring_path: Path) -> FrameCatalog:
    """Return the frames of `source`, for the file at `referring_path`."""
    if naming is FrameNaming.NONE:
        raise InputError(
            f"{referring_path} has frame numbers and {source.path} has stamps, so their alignment is ambiguous: "
            f"label the images from `sysuq frames`, and give its {FRAME_INDEX_FILENAME} with `frame_index=`"
        )
    stamps_ns = _get_frame_stamps(source)
    if naming is FrameNaming.FILENAMES and source.images:
        files = source.images.files
        get_image_size = cache(lambda frame_index: read_image_size(files[frame_index]))
        return FrameCatalog(stamps_ns, [file.name for file in files], get_image_size)
    names = [f"{frame_number:06d}" for frame_number in range(1, len(stamps_ns) + 1)]
    return FrameCatalog(stamps_ns, names, lambda _: source.image_size, is_video=True)


def _read_index_catalog(source: Source, naming: FrameNaming, index_path: Path) -> FrameCatalog:
    """Return the frames of a frame index. Raise InputError if none was exported from `source`."""
    index = read_frame_index(index_path)
    recording_mask = index.get_recording_mask(source.name)
    stamps_ns = index.stamps_ns[recording_mask]
    source_indices = match_stamps(stamps_ns, _get_frame_stamps(source))
    unmatched_count = int((source_indices < 0).sum())
    # Detections may skip frames, but every exported image must be among the source's images.
    if unmatched_count > (0 if source.images else len(stamps_ns) - 1):
        raise InputError(
            f"{unmatched_count} frames of {index_path} are not in {source.path}: "
            "give the index exported from this recording"
        )
    source_index_by_frame = dict(zip(np.flatnonzero(recording_mask).tolist(), source_indices.tolist(), strict=True))

    def get_image_size(frame_index: int) -> ImageSize | None:
        if naming is FrameNaming.FILENAMES and source.images:
            return read_image_size(source.images.files[source_index_by_frame[frame_index]])
        return source.image_size

    return FrameCatalog(index.stamps_ns, index.filenames, get_image_size, recording_mask=recording_mask)


def _get_frame_stamps(source: Source) -> IntArray:
    if source.images:
        return source.images.get_stamps_ns()
    return source.detections.stamps_ns if source.detections else np.empty(0, np.int64)


def attach_labels(
    source: Source, labels: Labels, catalog: FrameCatalog, origin: str, input_files: Sequence[Path]
) -> Source:
    """Return `source` with `labels` as its ground truth, and with their runway polygons as its outlines."""
    message_indices = np.searchsorted(labels.frame_indices, np.arange(catalog.frame_count))
    stamps_ns = catalog.stamps_ns[labels.frame_indices]
    if labels.runway_polygons:
        polygons = [labels.runway_polygons.get(index, np.empty((0, 2))) for index in labels.frame_indices.tolist()]
        source = replace(source, outlines=Outlines(stamps_ns, polygons), runway_origin=origin)
    ranks = None
    frame_by_id = labels.frame_by_image_id
    if frame_by_id is not None and all(isinstance(image_id, int) for image_id in frame_by_id):
        frame_indices = np.array([frame_by_id[image_id] for image_id in sorted(frame_by_id)], np.int64)
        ranks = np.argsort(frame_indices[catalog.get_recording_mask()[frame_indices]])
    truth = BoxStream(
        stamps_ns,
        labels.boxes if len(stamps_ns) == catalog.frame_count else labels.boxes.remap_frames(message_indices),
        origin,
        ranks,
        is_from_file=True,
        is_rescaled=labels.is_rescaled,
        states_empty_frames=labels.states_empty_frames,
        class_numberings=labels.class_numberings,
    )
    input_warnings = (*source.input_warnings, *labels.warnings)
    return replace(source, files=[*source.files, *input_files], truth=truth, input_warnings=input_warnings)


def attach_coco_results(source: Source, path: Path, labels: Labels | None, catalog: FrameCatalog) -> Source:
    """Return `source` with the results at `path` as its detections. An image that they omit has no detections."""
    recording_mask = catalog.get_recording_mask()
    boxes = read_coco_results(path, labels, catalog).remap_frames(
        np.where(recording_mask, recording_mask.cumsum() - 1, -1)
    )
    is_rescaled = bool(labels and labels.frame_by_image_id and labels.is_rescaled)
    stream = BoxStream(catalog.stamps_ns[recording_mask], boxes, f"{path} (COCO results)", is_rescaled=is_rescaled)
    return replace(source, detections=stream, files=[*source.files, path])


def attach_track_file(source: Source, tracker_name: str, path: Path) -> Source:
    """Return `source` with the MOT file at `path` as the tracks of `tracker_name`."""
    stamp_arrays = [source.images.get_stamps_ns()] if source.images else []
    stamp_arrays += [source.detections.stamps_ns] if source.detections else []
    if len(set(map(len, stamp_arrays))) > 1:
        image_count, message_count = map(len, stamp_arrays)
        raise InputError(
            f"{path} has frame numbers, and {source.path} has {image_count} images but {message_count} "
            "detection messages, so their alignment is ambiguous: record the tracks as a topic"
        )
    stream = mot_text.read_tracks(path, stamp_arrays[-1] if stamp_arrays else np.empty(0, np.int64), with_classes=True)
    return replace(source, tracks=source.tracks | {tracker_name: stream}, files=[*source.files, path])


def name_class_ids(source: Source) -> Source:
    """Name the class ids of the MOT files of detections and tracks in `source`, where its labels define them.

    A single id, against labels of at most one class, carries no information: its boxes match any class.
    """
    truth = source.truth
    object_classes = [name for name in truth.boxes.classes if not is_reserved_class(name)] if truth else []
    has_one_class = len(object_classes) <= 1

    def resolve_ids(stream: BoxStream) -> BoxStream:
        boxes = stream.boxes
        if not stream.has_class_ids:
            return stream
        if has_one_class and len(boxes.classes) == 1:
            return replace(stream, boxes=replace(boxes, label=np.full(len(boxes), NO_CLASS), classes=()))
        class_ids = list(map(int, boxes.classes))
        if not (numbering := select_class_numbering(class_ids, truth.class_numberings if truth else ())):
            return stream
        name_map = {name: numbering[class_id] for name, class_id in zip(boxes.classes, class_ids, strict=True)}
        return replace(stream, boxes=boxes.remap_classes(name_map, list(dict.fromkeys(numbering.values()))))

    tracks = {name: resolve_ids(stream) for name, stream in source.tracks.items()}
    return replace(source, detections=source.detections and resolve_ids(source.detections), tracks=tracks)


def attach_runway_polygon(source: Source, polygon: FloatArray) -> Source:
    """Return `source` with `polygon` as the runway outline of every frame."""
    if not is_polygon(polygon):
        raise InputError("runway_polygon has no area: give at least three vertices, as [[x, y], ...] in pixels")
    return replace(source, outlines=Outlines(None, [polygon]), runway_origin="runway_polygon")


def scale_boxes_to_images(source: Source, settings: ReaderSettings) -> Source:
    """Scale detections and recorded tracks from `detections_size`, and labels from `labels_size`, to image pixels."""

    def scale_detections(stream: BoxStream) -> BoxStream:
        return _scale_stream(source, stream, settings.detections_size, settings.detections_fit, "`detections_size=`")

    scaled = replace(
        source,
        detections=source.detections and scale_detections(source.detections),
        tracks={name: scale_detections(stream) for name, stream in source.tracks.items()},
        truth=source.truth and _scale_stream(source, source.truth, settings.labels_size, "stretch", "`labels_size=`"),
    )
    is_runway_from_labels = source.truth and source.runway_origin == source.truth.origin
    if is_runway_from_labels and source.outlines and settings.labels_size and source.image_size:
        scale = np.divide(source.image_size, settings.labels_size)
        polygons = [polygon * scale for polygon in source.outlines.polygons]
        return replace(scaled, outlines=replace(source.outlines, polygons=polygons))
    return scaled


def _scale_stream(source: Source, stream: BoxStream, size: ImageSize | None, fit: str | None, option: str) -> BoxStream:
    """Scale `stream` from `size`, the value of `option`. Without a size, reject normalized coordinates."""
    if size is None:
        if has_normalized_coordinates(stream.boxes):
            raise InputError(
                f"{source.path}: the boxes on {stream.origin} have normalized coordinates: give {option} 1x1"
            )
        return stream
    if stream.is_rescaled:
        raise InputError(
            f"{source.path}: the boxes of {stream.origin} are already scaled to the image size: remove {option}"
        )
    if source.is_image_dataset and source.images:
        file_sizes = np.array(list(map(read_image_size, source.images.files)))
        image_sizes = file_sizes[match_stamps(stream.stamps_ns, source.images.get_stamps_ns())[stream.boxes.frame]]
    elif source.image_size:
        image_sizes = np.array(source.image_size)
    else:
        raise InputError(f"{source.path} has no images, and {option} needs their size: give `image_size=`")
    origin = f"{stream.origin}, from {size[0]} x {size[1]} pixels"
    return replace(stream, boxes=scale_to_image(stream.boxes, size, fit, image_sizes), origin=origin)
