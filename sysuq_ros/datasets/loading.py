"""The load stage of `Dataset`: read one recording, validate it, and spill its arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import compress
from pathlib import Path
from typing import Literal

import numpy as np

from sysuq_ros.conformal.probabilities import validate_probabilities
from sysuq_ros.core.arrays import BoolArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.numerics import softmax
from sysuq_ros.core.provenance import Provenance
from sysuq_ros.core.spill import SpilledArrays, SpillStore
from sysuq_ros.datasets.settings import DatasetSettings, RecordingEntry
from sysuq_ros.datasets.summaries import LabelSummary, SpilledBoxes
from sysuq_ros.inference.model import AnyModel
from sysuq_ros.inference.outputs import ModelOutputs
from sysuq_ros.inference.settings import DetectorSettings
from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.messages.definitions import BOX_TYPES
from sysuq_ros.recordings.attachments import name_class_ids
from sysuq_ros.recordings.bag_reader import find_image_stream, read_classifications
from sysuq_ros.recordings.bag_storage import Bag
from sysuq_ros.recordings.in_memory import open_memory_source
from sysuq_ros.recordings.reader import ContainerType, detect_container_type, open_images, open_source
from sysuq_ros.recordings.recording import Recording, RecordingMetadata
from sysuq_ros.recordings.score_tables import ScoreTable, is_score_file, read_scores
from sysuq_ros.recordings.source import ImageStream, ReaderSettings, Source
from sysuq_ros.recordings.synchronization import synchronize_source
from sysuq_ros.recordings.zone_streams import read_zone_layout

Task = Literal["classifier", "detector"]


class LabelPolicy(Enum):
    """Which recordings must have labels. Only OPTIONAL accepts classifiers and stored scores."""

    REQUIRED = "required"
    ALL_OR_NONE = "all_or_none"
    IGNORED = "ignored"
    OPTIONAL = "optional"  # for the monitor: labels are not validated for scoring, and keep their ids


@dataclass(frozen=True)
class DatasetItem:
    """What stays in memory of one recording: its metadata, its summaries and the handles of its arrays."""

    metadata: RecordingMetadata
    task: Task
    provenance: Provenance  # of its outputs
    stored_outputs: SpilledArrays | None  # recorded detections or stored scores; None if the model is to run
    truth: SpilledBoxes
    label_summary: LabelSummary
    tracks: dict[str, SpilledBoxes]
    class_labels: list[str] | None = None  # a classifier's label for each frame


@dataclass(frozen=True)
class RecordingLoader:
    settings: DatasetSettings
    model: AnyModel | None
    store: SpillStore
    logits: bool = False  # stored scores are logits
    require_images: bool = False  # use the images' frames even without a model

    def load(self, entry: RecordingEntry, name: str, label_policy: LabelPolicy) -> DatasetItem:
        if label_policy is LabelPolicy.OPTIONAL and (item := self._load_classifier_recording(entry, name)):
            if len(item.metadata.stamps_ns) == 0:
                raise InputError(f"{name} has no frames: check the path {entry.path}")
            return item
        return self.load_source(self.read_source(entry, name), entry, label_policy)

    def read_source(self, entry: RecordingEntry, name: str) -> Source:
        arguments = (self.settings.get_reader_settings(entry), self._uses_image_stamps, name)
        if entry.in_memory:
            return open_memory_source(entry.in_memory, *arguments)
        source = open_source(entry.path, *arguments)
        has_names_for_ids = any(map(str.isdecimal, self.settings.class_map)) or self._get_recorded_classes()
        return source if has_names_for_ids else name_class_ids(source)

    def _get_recorded_classes(self) -> Sequence[str]:
        """Return the names of the class indices in recorded boxes. With a model, `classes` names its outputs."""
        return () if self.model else self.settings.detector.classes or ()

    def load_source(self, source: Source, entry: RecordingEntry, label_policy: LabelPolicy) -> DatasetItem:
        """Synchronize the streams of a detector's recording, and spill its boxes."""
        recording = self._synchronize(source, self.settings.get_reader_settings(entry), label_policy)
        zone_layout = read_zone_layout(source, self.settings, self.settings.get_reader_settings(entry))
        del source  # the unsynchronized boxes would raise the peak memory of the steps below
        metadata = replace(recording.without_boxes(), zone_layout=zone_layout)
        if self.model:
            provenance = self.model.provenance
            stored_outputs = None
        else:
            detections = _apply_detector_settings(recording.detections, self.settings.detector)
            min_score = detections.score.min() if len(detections) else None
            provenance = Provenance(classes=detections.classes, min_score=min_score)
            stored_outputs = self.store.put(ModelOutputs(len(metadata.stamps_ns), detections).to_arrays())
        classes = self._get_recorded_classes()
        tracks = {name: _name_class_indices(boxes, classes) for name, boxes in recording.tracks.items()}
        return DatasetItem(
            metadata,
            "detector",
            provenance,
            stored_outputs,
            SpilledBoxes.from_boxes(recording.truth, self.store),
            LabelSummary.from_truth(recording.truth),
            {name: SpilledBoxes.from_boxes(boxes, self.store) for name, boxes in tracks.items()},
        )

    @property
    def _uses_image_stamps(self) -> bool:
        return self.model is not None or self.require_images

    def _synchronize(self, source: Source, reader_settings: ReaderSettings, label_policy: LabelPolicy) -> Recording:
        if label_policy is LabelPolicy.IGNORED:
            source = replace(source, truth=None)
        has_truth = bool(source.truth and len(source.truth.stamps_ns))
        if label_policy is LabelPolicy.REQUIRED and not has_truth:
            raise InputError(
                f"{source.path} has no ground truth: record a Detection2DArray topic called ground_truth, name another "
                "with `ground_truth=`, or label the images from `sysuq frames` and pass the file as `labels=`"
            )
        for_scoring = label_policy is not LabelPolicy.OPTIONAL
        recording = synchronize_source(source, self._uses_image_stamps, for_scoring).select_time_range(reader_settings)
        if for_scoring and has_truth and not recording.labelled_mask.any():
            raise InputError(f"{source.path} has no labelled frame between `start=` and `end=`: widen the range")
        return recording

    def _load_classifier_recording(self, entry: RecordingEntry, name: str) -> DatasetItem | None:
        """Load stored class scores, or images for a classifier. Return None for a detector's recording."""
        path = entry.path
        reader_settings = self.settings.get_reader_settings(entry)
        if entry.in_memory:
            if not (self.model and self.model.task == "classifier"):
                return None
            images = self.read_source(entry, name).images
            assert images
            return self._load_images(path, name, images, reader_settings, self.model.provenance, False)
        if is_score_file(path):
            label_column = reader_settings.labels.name if reader_settings.labels else None
            scores = read_scores(path, label_column, self.settings.detector.classes)
            return self._load_scores(path, name, scores, reader_settings)

        container_type = detect_container_type(path)
        has_class_directories = container_type is ContainerType.CLASS_DIRECTORIES
        if self.model:
            if self.model.task != "classifier":
                return None
            images = open_images(path, reader_settings)
            return self._load_images(path, name, images, reader_settings, self.model.provenance, has_class_directories)
        if has_class_directories:
            raise InputError(f"{path} has a directory of images for each class: pass an ONNX classifier as `model=`")
        if container_type is not ContainerType.BAG:
            return None
        bag = Bag(path, reader_settings.salvage)
        if reader_settings.detections and f"/{reader_settings.detections.strip('/')}" in bag.list_topics(BOX_TYPES):
            return None
        classifications = read_classifications(bag, reader_settings)
        if not classifications:
            return None
        item = self._load_scores(path, name, classifications, reader_settings)
        images, camera_warnings = find_image_stream(bag, reader_settings, required=False)
        input_warnings = (*item.metadata.input_warnings, *camera_warnings)
        return replace(item, metadata=replace(item.metadata, images=images, input_warnings=input_warnings))

    def _load_images(
        self,
        path: Path,
        name: str,
        images: ImageStream,
        reader_settings: ReaderSettings,
        provenance: Provenance,
        has_labels: bool,
    ) -> DatasetItem:
        """Load a classifier's images. With `has_labels`, the label of each is the name of its directory."""
        stamps_ns = images.get_stamps_ns()
        mask = _get_time_range_mask(path, stamps_ns, images.has_timestamps, reader_settings)
        metadata = _create_classifier_metadata(path, name, stamps_ns, images.has_timestamps, mask, images, ())
        labels = [file.parent.name for file in compress(images.files, mask)] if has_labels else None
        return self._create_classifier_item(metadata, provenance, None, labels)

    def _load_scores(self, path: Path, name: str, scores: ScoreTable, reader_settings: ReaderSettings) -> DatasetItem:
        # Probabilities are never negative, so negative scores can only be logits.
        is_logits = self.logits or (bool((scores.values < 0).any()) if scores.is_logits is None else scores.is_logits)
        try:
            probabilities = validate_probabilities(softmax(scores.values) if is_logits else scores.values)
        except InputError as error:
            raise InputError(f"{path}, {error}, or add `logits=`") from None
        row_count = len(probabilities)
        if scores.labels and len(scores.labels) != row_count:
            raise InputError(f"{path} has {len(scores.labels)} labels for {row_count} rows: provide one for each row")
        has_timestamps = scores.stamps_ns is not None
        stamps_ns = np.arange(row_count) if scores.stamps_ns is None else scores.stamps_ns
        mask = _get_time_range_mask(path, stamps_ns, has_timestamps, reader_settings)
        warnings = (*scores.warnings, *(["its scores were read as logits"] if is_logits else []))
        outputs = ModelOutputs(int(mask.sum()), probabilities=probabilities if mask.all() else probabilities[mask])
        return self._create_classifier_item(
            _create_classifier_metadata(path, name, stamps_ns, has_timestamps, mask, None, warnings),
            self.model.provenance if self.model else Provenance(classes=scores.classes),
            self.store.put(outputs.to_arrays()),
            scores.labels and list(compress(scores.labels, mask)),
        )

    def _create_classifier_item(
        self,
        metadata: RecordingMetadata,
        provenance: Provenance,
        stored_outputs: SpilledArrays | None,
        class_labels: list[str] | None,
    ) -> DatasetItem:
        no_boxes = Boxes.from_columns([], [])
        truth = SpilledBoxes.from_boxes(no_boxes, self.store)
        label_summary = LabelSummary.from_truth(no_boxes)
        return DatasetItem(metadata, "classifier", provenance, stored_outputs, truth, label_summary, {}, class_labels)


def validate_items(items: Sequence[DatasetItem], label_policy: LabelPolicy) -> None:
    """Raise InputError unless the recordings can be scored together under `label_policy`."""
    if label_policy in (LabelPolicy.IGNORED, LabelPolicy.OPTIONAL):
        return
    unlabelled_names = [item.metadata.name for item in items if not item.metadata.labelled_mask.any()]
    if label_policy is LabelPolicy.ALL_OR_NONE and 0 < len(unlabelled_names) < len(items):
        raise InputError(f"{unlabelled_names[0]} has no ground truth, and others have: label it, or remove it")
    if not unlabelled_names and not any(item.label_summary.object_count for item in items):
        raise InputError("the ground truth holds no objects, so nothing can be scored: add a recording with objects")
    tracker_names = {name for item in items for name in item.tracks}
    for item in items:
        name = item.metadata.name
        if missing_names := tracker_names - item.tracks.keys():
            raise InputError(f"{name} has no tracks called {min(missing_names)}: set `tracks=` for every recording")


def _apply_detector_settings(detections: Boxes, settings: DetectorSettings) -> Boxes:
    """Drop recorded detections under `min_score`, and replace class indices by the names in `classes`."""
    keep_mask = detections.score >= settings.min_score
    return _name_class_indices(detections if keep_mask.all() else detections[keep_mask], settings.classes or ())


def _name_class_indices(boxes: Boxes, classes: Sequence[str]) -> Boxes:
    name_by_index = {str(index): name for index, name in enumerate(classes)}
    return replace(boxes, classes=tuple(name_by_index.get(name, name) for name in boxes.classes))


def _get_time_range_mask(
    path: Path, stamps_ns: IntArray, has_timestamps: bool, reader_settings: ReaderSettings
) -> BoolArray:
    """Return the mask of the rows between `start` and `end`."""
    row_count = len(stamps_ns)
    if row_count == 0 or (not reader_settings.start and reader_settings.end is None):
        return np.ones(row_count, bool)
    if has_timestamps:
        return reader_settings.get_time_range_mask((stamps_ns - stamps_ns.min()) / NS_PER_SECOND, path)
    if reader_settings.frame_rate:
        return reader_settings.get_time_range_mask(np.arange(row_count) / reader_settings.frame_rate, path)
    raise InputError(f"{path} has no timestamps, which `start=` and `end=` need: set `frame_rate=`")


def _create_classifier_metadata(
    path: Path,
    name: str,
    stamps_ns: IntArray,
    has_timestamps: bool,
    mask: BoolArray,
    images: ImageStream | None,
    warnings: tuple[str, ...],
) -> RecordingMetadata:
    """Describe the rows in `mask`. Rows without timestamps are independent samples, as in an image dataset."""
    selected_stamps_ns = stamps_ns[mask]
    no_frames = np.zeros(len(selected_stamps_ns), bool)
    return RecordingMetadata(
        name=name,
        path=path,
        files=[] if images and images.hash_pixels else [path],
        boxes_digest=None,
        images=images,
        outlines=None,
        stamps_ns=selected_stamps_ns,
        times_s=(selected_stamps_ns - stamps_ns[:1]) / NS_PER_SECOND,
        source_indices=np.flatnonzero(mask),
        labelled_mask=no_frames,
        non_finite_mask=no_frames,
        skipped_mask=no_frames,
        image_id_ranks=None,
        is_image_dataset=not has_timestamps,
        is_trackable=False,
        has_label_file=False,
        states_empty_frames=False,
        missing_image_times_s=(),
        stream_origins={},
        input_warnings=warnings,
    )
