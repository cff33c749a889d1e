"""`Dataset`: recordings and a model's outputs on them, with one recording in memory at a time.

`Dataset.open` is the load stage: it reads and validates each recording and spills its arrays. `Dataset.infer` is the
infer stage: it runs the model and spills the outputs. Only the methods named `load_*` and `iter_*` return boxes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from sysuq_ros.core.arrays import BoolArray
from sysuq_ros.core.boxes import NO_ID, Boxes, is_reserved_class
from sysuq_ros.core.chunks import release_memory
from sysuq_ros.core.class_mapping import ClassMapping, build_class_mapping
from sysuq_ros.core.errors import InputError, suggest_choice
from sysuq_ros.core.progress import ProgressCallback, ignore_progress
from sysuq_ros.core.provenance import Provenance
from sysuq_ros.core.spill import SpillStore
from sysuq_ros.datasets.loading import DatasetItem, LabelPolicy, RecordingLoader, Task, validate_items
from sysuq_ros.datasets.output_store import OutputStore, Schedules
from sysuq_ros.datasets.sanity_checks import SanityChecker
from sysuq_ros.datasets.settings import DatasetSettings
from sysuq_ros.datasets.summaries import DetectionSummary
from sysuq_ros.inference.engine import CostEstimate
from sysuq_ros.inference.image_sequence import ImageSequence
from sysuq_ros.inference.model import AnyModel, load_model
from sysuq_ros.inference.origins import NO_ORIGINS, Origins
from sysuq_ros.inference.outputs import FeatureLevel, ImageSummaryTable, ModelOutputs
from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.perturbations.schedule import (
    UNPERTURBED,
    AllFrames,
    PerturbationChain,
    PerturbationSchedule,
    SelectedFrames,
)
from sysuq_ros.recordings.recording import Recording, RecordingMetadata
from sysuq_ros.tracking.score_calibration import MAPPED_TOPIC
from sysuq_ros.tracking.track_log import drop_skipped_frames, fill_skipped_frames
from sysuq_ros.tracking.zone_names import RUNWAY


class Dataset:
    def __init__(self, loader: RecordingLoader, items: Sequence[DatasetItem], progress: ProgressCallback) -> None:
        self.settings = loader.settings
        self.model = loader.model
        self.metadata: list[RecordingMetadata] = [item.metadata for item in items]
        self.perturbation_chains: list[PerturbationChain] = [UNPERTURBED]
        self._items = items
        self.progress = progress
        self._feature_level = FeatureLevel.OUTPUTS
        self._outputs = OutputStore(loader, self.metadata)
        self._input_warnings: list[str] = []

    def __len__(self) -> int:
        return len(self._items)

    # Load stage

    @classmethod
    def open(
        cls,
        settings: DatasetSettings,
        progress: ProgressCallback = ignore_progress,
        label_policy: LabelPolicy = LabelPolicy.REQUIRED,
        *,
        logits: bool = False,
        require_images: bool = False,
        origins: Origins = NO_ORIGINS,
    ) -> Dataset:
        """Read and validate the model and the recordings, so that invalid input fails before any inference.

        `logits` declares stored scores to be logits. `require_images` uses the images' frames even without a model.
        `origins` are those of the stored files that the caller applies to the model's outputs; see `load_model`.
        """
        model = _load_model(settings, label_policy, origins)
        loader = RecordingLoader(settings, model, SpillStore(), logits, require_images)
        advance = progress("Reading", len(settings.recordings))
        items = []
        for entry, name in zip(settings.recordings, settings.get_recording_names(), strict=True):
            items.append(loader.load(entry, name, label_policy))
            advance()
        dataset = cls(loader, items, progress)
        dataset._validate(label_policy)
        return dataset

    @classmethod
    def open_with_and_without_labels(
        cls, settings: DatasetSettings, progress: ProgressCallback, origins: Origins = NO_ORIGINS
    ) -> tuple[Dataset, Dataset]:
        """Read a single recording once, and return it under LabelPolicy.OPTIONAL and under LabelPolicy.IGNORED.

        Their frames can differ: labels add the frames that have no detection message, and `before_labels` drops some.
        """
        entry = settings.get_single_recording()
        loader = RecordingLoader(settings, _load_model(settings, LabelPolicy.IGNORED, origins), SpillStore())
        advance = progress("Reading", 1)
        source = loader.read_source(entry, settings.get_recording_names()[0])
        unlabelled = cls(loader, [loader.load_source(source, entry, LabelPolicy.IGNORED)], progress)
        unlabelled._validate(LabelPolicy.IGNORED)
        labelled = cls(loader, [loader.load_source(source, entry, LabelPolicy.OPTIONAL)], progress)
        advance()
        return labelled, unlabelled

    def _validate(self, label_policy: LabelPolicy) -> None:
        validate_items(self._items, label_policy)
        if self.model is None or label_policy is LabelPolicy.OPTIONAL:
            return
        if self.model.classes:
            self._validate_class_map(self.model.classes)
            self.build_class_mapping(self.model.classes)
        for metadata in self.metadata:
            try:
                metadata.read_image(0)
            except InputError as error:
                raise InputError(f"{metadata.path}: {error}") from None

    def _validate_class_map(self, model_classes: Sequence[str]) -> None:
        if any(self.settings.get_reader_settings(entry).tracks for entry in self.settings.recordings):
            return  # the map may name the classes of a recorded tracker
        names = [name.lower() for name in model_classes]
        for name in self.settings.class_map:
            if name.lower() not in names:
                raise InputError(f"'{name}' in `class_map=` is not a class of the model: {suggest_choice(name, names)}")

    @property
    def has_labels(self) -> bool:
        return any(item.metadata.labelled_mask.any() or any(item.class_labels or ()) for item in self._items)

    @property
    def zone_names(self) -> list[str]:
        runway_names = [RUNWAY] if any(metadata.outlines for metadata in self.metadata) else []
        return list(dict.fromkeys([*runway_names, *self.settings.zones]))

    @property
    def has_zone(self) -> bool:
        return bool(self.zone_names)

    def get_untrackable_reason(self) -> str | None:
        """Return why a recording cannot be tracked and scored, with the fix, or None if all can."""
        for metadata in self.metadata:
            if metadata.is_image_dataset:
                return f"{metadata.name} is an image dataset: frames to track need `frame_rate=`, and ids in the labels"
            if not metadata.is_trackable:
                return f"the labels of {metadata.name} have no ids: give each object one (in CVAT, label tracks)"
        return None

    def get_recorded_tracker_names(self) -> list[str]:
        return list(self._items[0].tracks)

    def get_object_classes(self) -> list[str]:
        """Return the sorted labelled classes that have an object, without the reserved classes."""
        names = {name for item in self._items for name in item.truth.class_counts}
        return sorted(name for name in names if not is_reserved_class(name))

    def get_object_count(self, index: int) -> int:
        return self._items[index].label_summary.object_count

    def get_class_labels(self, index: int) -> list[str] | None:
        """Return a classifier's label for each frame ("" where it has none), or None."""
        return self._items[index].class_labels

    def get_input_files(self) -> list[Path]:
        return [file for metadata in self.metadata for file in metadata.files]

    def get_task(self, index: int) -> Task:
        return self._items[index].task

    def get_recording_provenance(self, index: int) -> Provenance:
        """Return what is known about the model that gives the outputs of one recording."""
        return self._items[index].provenance

    def uses_model(self, index: int) -> bool:
        """Return whether the recording's outputs come from the model, and are not stored."""
        return self._items[index].stored_outputs is None

    def is_time_series(self, index: int) -> bool:
        """Return False for a classifier's recording without timestamps, whose rows are independent samples."""
        return self.get_task(index) == "detector" or not self.metadata[index].is_image_dataset

    def get_frame_times(self, index: int) -> Sequence[float | None]:
        """Return each frame's seconds since the first selected frame, or None for each independent sample."""
        stamps_ns = self.metadata[index].stamps_ns
        if not self.is_time_series(index):
            return [None] * len(stamps_ns)
        return ((stamps_ns - stamps_ns[:1]) / NS_PER_SECOND).tolist()

    def get_frame_rate(self) -> float | None:
        """Return the median frame rate in Hz of the recordings with real timestamps, or None."""
        stamps_ns = [
            metadata.stamps_ns
            for index, metadata in enumerate(self.metadata)
            if self.is_time_series(index) and (metadata.images is None or metadata.images.has_timestamps)
        ]
        periods_ns = np.concatenate([[], *map(np.diff, stamps_ns)])
        return NS_PER_SECOND / float(np.median(periods_ns[periods_ns > 0])) if (periods_ns > 0).any() else None

    def get_image_sequence(self, index: int) -> ImageSequence:
        """Return the inference engine's reference to the images of a recording that has some."""
        return self._outputs.get_image_sequence(index)

    def build_class_mapping(self, detector_classes: Sequence[str]) -> ClassMapping:
        """Map `detector_classes` to the classes of the labels, or raise InputError if none maps."""
        return build_class_mapping(
            [name for item in self._items for name in item.truth.classes],
            any(item.label_summary.has_unnamed_boxes for item in self._items),
            detector_classes,
            self.settings.class_map,
        )

    def load_raw_truth(self, index: int) -> Boxes:
        return self._items[index].truth.load()

    def load_raw_recording(self, index: int) -> Recording:
        """Return a recording as it was read: without class mapping, and without the model's detections."""
        item = self._items[index]
        detections = Boxes.from_columns([], []) if self.uses_model(index) else self.load_outputs(index).boxes
        tracks = {name: boxes.load() for name, boxes in item.tracks.items()}
        return item.metadata.with_boxes(detections, item.truth.load(), tracks)

    # Infer stage

    def infer(
        self, perturbation_chains: Sequence[PerturbationChain] = (), feature_level: FeatureLevel | None = None
    ) -> None:
        """Run the model on the unperturbed images and under each chain, skipping what an earlier call has done.

        `feature_level` defaults to that of the previous call. Without a model, the chains are ignored, and only the
        image features are computed.
        """
        if feature_level is not None:
            self._feature_level = feature_level
        description = "Reading images"
        if self.model:
            description = "Detecting" if self.model.task == "detector" else "Classifying"
        self.infer_schedules(self._schedule_all_frames(()), self._feature_level, description)
        if self.model:
            self.perturbation_chains = list(dict.fromkeys((*self.perturbation_chains, *perturbation_chains)))
            self.infer_schedules(self._schedule_all_frames(perturbation_chains), self._feature_level, "Sweeping")

    def infer_schedules(self, schedules: Schedules, feature_level: FeatureLevel, description: str) -> None:
        """Run the schedules that have not run at `feature_level` yet, and spill their outputs."""
        if self.model or feature_level is not FeatureLevel.OUTPUTS:
            self._outputs.run_schedules(schedules, feature_level, self.progress, description)

    def infer_jointly(self, other: Dataset) -> None:
        """Run the models of both datasets on the unperturbed images, and decode each image once for the two."""
        if not (self.model and other.model) or (self.model.sha256 and self.model.sha256 == other.model.sha256):
            return  # with equal weights, the second `infer` may find the first one's outputs in the cache
        jobs = [(dataset._outputs, dataset._schedule_all_frames(())) for dataset in (self, other)]
        OutputStore.run_jointly(jobs, self.progress)

    def estimate_inference(
        self, perturbation_chains: Sequence[PerturbationChain] = (), feature_level: FeatureLevel = FeatureLevel.OUTPUTS
    ) -> CostEstimate:
        """Estimate the cost of `infer` with the same arguments."""
        return self._outputs.estimate_cost(self._schedule_all_frames(perturbation_chains), feature_level)

    def _schedule_all_frames(self, perturbation_chains: Sequence[PerturbationChain]) -> Schedules:
        schedules = [AllFrames(chain) for chain in dict.fromkeys((UNPERTURBED, *perturbation_chains))]
        return {index: schedules for index, metadata in enumerate(self.metadata) if metadata.images}

    # Outputs. With a model, everything from here on needs `infer`.

    def load_scheduled_outputs(self, index: int, schedule: PerturbationSchedule) -> ModelOutputs:
        """Return the model's outputs under `schedule`, or the stored outputs, in their original classes."""
        stored_outputs = self._items[index].stored_outputs
        if stored_outputs is None:
            return self._outputs.load_outputs(index, schedule)
        return replace(ModelOutputs.from_arrays(stored_outputs.load()), image_summaries=self.load_image_features(index))

    def load_outputs(self, index: int, perturbations: PerturbationChain = UNPERTURBED) -> ModelOutputs:
        """Return the outputs with `perturbations` on every frame, in their original classes."""
        return self.load_scheduled_outputs(index, AllFrames(perturbations))

    def load_image_features(self, index: int) -> ImageSummaryTable | None:
        """Return the features of the unperturbed images, or None if `infer` has computed none."""
        has_run = (index, AllFrames()) in self._outputs
        return self._outputs.load_outputs(index, AllFrames()).image_summaries if has_run else None

    def load_detections(self, index: int, perturbations: PerturbationChain = UNPERTURBED) -> Boxes:
        """Return the detections with `perturbations` on every frame, in the classes of the labels.

        A frame that a slow detector skipped repeats the previous detections, which a subscriber would still hold.
        """
        detections = self._map_detections(self.load_outputs(index, perturbations).boxes)
        skipped_mask = self.metadata[index].skipped_mask
        if not skipped_mask.any():
            return detections
        return fill_skipped_frames(drop_skipped_frames(detections, skipped_mask), skipped_mask)

    def load_recording(self, index: int) -> Recording:
        """Return a recording whose unperturbed detections, ground truth and tracks share one list of classes."""
        item = self._items[index]
        release_memory(item.label_summary.object_count)  # that the previous recording has freed
        tracks = {name: self._class_mapping.map_boxes(boxes.load()) for name, boxes in item.tracks.items()}
        truth = self._class_mapping.map_truth(item.truth.load())
        detections = self.load_detections(index)
        # Broadcast the constant columns, so that they take no memory.
        truth = replace(truth, score=np.broadcast_to(1.0, len(truth)))
        detections = replace(detections, id=np.broadcast_to(np.int64(NO_ID), len(detections)))
        return item.metadata.with_boxes(detections, truth, tracks)

    def iter_recordings(self) -> Iterator[Recording]:
        return map(self.load_recording, range(len(self)))

    def iter_perturbed_detections(
        self, perturbation_chains: Sequence[PerturbationChain], frame_masks: Sequence[BoolArray] | None
    ) -> Iterator[tuple[int, Iterator[Boxes]]]:
        """Run the model under each chain, and yield each recording's index with its detections for each chain.

        `frame_masks` restricts each recording to some frames, which are renumbered from 0. A recording with an empty
        mask is skipped.
        """
        if frame_masks is None:
            self.infer_schedules(self._schedule_all_frames(perturbation_chains), self._feature_level, "Stressing")
            return (
                (index, map(partial(self.load_detections, index), perturbation_chains)) for index in range(len(self))
            )

        frames = {index: tuple(np.flatnonzero(mask).tolist()) for index, mask in enumerate(frame_masks) if mask.any()}

        def create_schedule(index: int, chain: PerturbationChain) -> SelectedFrames:
            return SelectedFrames(frames[index], (chain,) * len(frames[index]))

        def load_selected_detections(index: int, chain: PerturbationChain) -> Boxes:
            if chain == UNPERTURBED:
                return drop_skipped_frames(self.load_detections(index), ~frame_masks[index])
            return self._map_detections(self.load_scheduled_outputs(index, create_schedule(index, chain)).boxes)

        chains = [chain for chain in dict.fromkeys(perturbation_chains) if chain != UNPERTURBED]
        schedules = {index: [create_schedule(index, chain) for chain in chains] for index in frames}
        self.infer_schedules(schedules, FeatureLevel.OUTPUTS, "Stressing")
        return ((index, map(partial(load_selected_detections, index), perturbation_chains)) for index in frames)

    @cached_property
    def detector_classes(self) -> tuple[str, ...]:
        """The classes of all outputs, before class mapping."""
        class_lists = (
            self._outputs.get_classes(index, AllFrames()) if self.uses_model(index) else item.provenance.classes
            for index, item in enumerate(self._items)
        )
        return tuple(dict.fromkeys(name for classes in class_lists for name in classes))

    @cached_property
    def _class_mapping(self) -> ClassMapping:
        return self.build_class_mapping(self.detector_classes)

    def _map_detections(self, boxes: Boxes) -> Boxes:
        return self._class_mapping.map_detections(boxes, self.settings.detector.nms_iou)

    # Summaries and checks

    @cached_property
    def _detection_summaries(self) -> list[DetectionSummary]:
        """The one pass over the detections. It follows `infer`, because class mapping needs every recording."""

        def summarize_detections(index: int) -> DetectionSummary:
            boxes = self.load_outputs(index).boxes
            return DetectionSummary.from_detections(boxes, self._map_detections(boxes), self.metadata[index])

        return list(map(summarize_detections, range(len(self))))

    def get_detection_count(self, index: int) -> int:
        return self._detection_summaries[index].count

    def get_confident_detection_count(self, index: int) -> int:
        return self._detection_summaries[index].confident_count

    def get_confident_frame_mask(self, index: int) -> BoolArray:
        return self._detection_summaries[index].confident_frame_mask

    def get_label_class_by_name(self) -> dict[str, str]:
        """Return the class of the labels for each of the detector's class names, in lower case."""
        return self._class_mapping.class_by_name

    def count_unmatched_detections(self) -> dict[str, int]:
        """Count the detections and recorded track boxes of each class that is not scored."""
        counts = [summary.raw_class_counts for summary in self._detection_summaries]
        counts += [boxes.class_counts for item in self._items for boxes in item.tracks.values()]
        return self._class_mapping.count_unmapped_detections(sum(counts, Counter()))

    def count_unmatched_labels(self) -> dict[str, int]:
        """Count the labels of each class that no class of the detector maps to."""
        counts: Counter[str] = sum((item.truth.class_counts for item in self._items), Counter())
        return self._class_mapping.count_unmapped_labels(counts, self.detector_classes)

    @cached_property
    def provenance(self) -> Provenance:
        """What a tracker or a contract that is fitted on this dataset was made from."""
        periods_s = np.concatenate([np.diff(metadata.times_s) for metadata in self.metadata])
        provenance = Provenance(
            classes=self.detector_classes,
            frame_rate=1 / float(np.median(periods_s)) if len(periods_s) else None,
            recordings={metadata.name: metadata.get_extent() for metadata in self.metadata},
        )
        if self.model is None:
            min_scores = [summary.min_score for summary in self._detection_summaries if summary.min_score is not None]
            return provenance.model_copy(update={"min_score": min(min_scores, default=None)})
        image = self.metadata[0].read_image(0)
        model_provenance = self.model.provenance
        model_fields = {
            name: getattr(model_provenance, name) for name in ("model_sha256", "precision", "pipeline", "min_score")
        }
        resolution = None if image is None else (image.shape[1], image.shape[0])
        return provenance.model_copy(update=model_fields | {"resolution": resolution})

    def run_sanity_checks(self, raise_on_mismatch: bool = True) -> list[str]:
        """Return warnings about inputs that look misread. `collect_warnings` includes them from then on.

        With `raise_on_mismatch`, raise InputError if another reading of the inputs fits clearly better.
        """
        self._validate_track_classes()
        label_summaries = [item.label_summary for item in self._items]
        checker = SanityChecker(self._class_mapping, label_summaries, self.model is not None)
        for index, (item, detection_summary) in enumerate(zip(self._items, self._detection_summaries, strict=True)):
            if item.metadata.evaluated_mask.any():
                tracks = {name: boxes.load() for name, boxes in item.tracks.items()}
                recording = item.metadata.with_boxes(self.load_outputs(index).boxes, item.truth.load(), tracks)
                checker.check_recording(recording, item.label_summary, detection_summary.confident_frame_mask)
        self._input_warnings = checker.collect_warnings(raise_on_mismatch and not self.settings.trust_inputs)
        return self._input_warnings

    def _validate_track_classes(self) -> None:
        """Raise InputError if a recorded tracker has only class ids, none of which maps to a class of the labels."""
        for tracker_name in self.get_recorded_tracker_names():
            names = {
                name
                for item in self._items
                if tracker_name in item.tracks
                for name in item.tracks[tracker_name].classes
            }
            if names and all(name.isdecimal() and name not in self._class_mapping.class_by_name for name in names):
                raise InputError(
                    f"the tracks of {tracker_name} have class ids such as {min(names)}, which the labels lack: "
                    "map them to the labels' classes with `class_map=`"
                )

    def validate_raw_scores(self) -> None:
        """Raise InputError if the recorded detections have already passed through a score map."""
        for metadata in self.metadata:
            if not self.model and metadata.stream_origins.get("detections", "").endswith(f"/{MAPPED_TOPIC}"):
                raise InputError(
                    f"{metadata.name}: the scores on {MAPPED_TOPIC} are mapped: set `detections=` to the raw topic"
                )

    def validate_provenance(self, provenance: Provenance, description: str) -> list[str]:
        """Raise InputError if `provenance` is of another detector, and return a warning for each other difference."""
        self.validate_raw_scores()
        provenance.check_model(description, self.provenance.model_sha256, self.provenance.classes)
        provenance.check_pipeline(description, self.provenance)
        return [f"{description} was {difference}" for difference in provenance.describe_differences(self.provenance)]

    def collect_recording_warnings(self, index: int) -> list[str]:
        return self.metadata[index].collect_warnings()

    def collect_warnings(self) -> list[str]:
        """Return the warnings of the sanity checks, of each recording and of the class mapping."""
        warnings = list(self._input_warnings)
        for index, metadata in enumerate(self.metadata):
            warnings += [f"{metadata.name}: {warning}" for warning in self.collect_recording_warnings(index)]
        if unmatched := self.count_unmatched_detections():
            warnings.append(f"detections of these classes were excluded: {', '.join(unmatched)}")
        return warnings


def prepare_for_tracking(dataset: Dataset, feature_level: FeatureLevel = FeatureLevel.OUTPUTS) -> None:
    """Raise InputError unless `dataset` can be tracked, and then run its infer stage and sanity checks."""
    if reason := dataset.get_untrackable_reason():
        raise InputError(f"this command needs tracking, and {reason}")
    dataset.infer(feature_level=feature_level)
    dataset.run_sanity_checks()


def load_tracking_dataset(
    settings: DatasetSettings,
    progress: ProgressCallback = ignore_progress,
    label_policy: LabelPolicy = LabelPolicy.REQUIRED,
    origins: Origins = NO_ORIGINS,
) -> Dataset:
    """Open a dataset and prepare it for tracking."""
    dataset = Dataset.open(settings, progress, label_policy, origins=origins)
    prepare_for_tracking(dataset)
    return dataset


def _load_model(settings: DatasetSettings, label_policy: LabelPolicy, origins: Origins) -> AnyModel | None:
    if not settings.detector.model:
        return None
    return load_model(settings.detector, origins, task=None if label_policy is LabelPolicy.OPTIONAL else "detector")
