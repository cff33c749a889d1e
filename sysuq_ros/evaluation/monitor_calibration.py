"""Calibrate a monitor on clean data: drift always, prediction sets with labels, and health with a detector."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from sysuq_ros.conformal.probabilities import validate_probabilities
from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.boxes import NO_CLASS
from sysuq_ros.core.errors import InputError, suggest_choice
from sysuq_ros.core.progress import ProgressCallback, ignore_progress
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.evaluation.health_sampling import (
    find_confident_frames,
    get_clean_feature_level,
    iter_pilot_images,
    sample_health_data,
)
from sysuq_ros.evaluation.monitor_replay import infer_monitor_outputs, iter_frame_outputs
from sysuq_ros.inference.outputs import FeatureLevel, ModelOutputs
from sysuq_ros.metrics.matching import IGNORED, match_detections
from sysuq_ros.monitor.calibration import Calibration
from sysuq_ros.monitor.calibration_fitting import (
    FALSE_POSITIVE_LABEL,
    UNLABELLED,
    CalibrationContext,
    calibrate_classifier,
    calibrate_detector,
)
from sysuq_ros.monitor.health_features import CONFIDENT_SCORE
from sysuq_ros.monitor.map_network import CellEncoder
from sysuq_ros.monitor.map_training import fit_encoder
from sysuq_ros.monitor.monitor import fit_to_clean_stream
from sysuq_ros.monitor.settings import MAP_SAMPLE_COUNT, MonitorSettings
from sysuq_ros.perturbations.perturbation_type import PerturbationType
from sysuq_ros.perturbations.registry import PerturbationLike, list_perturbation_types
from sysuq_ros.perturbations.schedule import AllFrames

MIN_CONFIDENT_FRAME_COUNT = 30  # to train the health model
DUPLICATE_RUN_LENGTH = 10  # consecutive distinct frames that two recordings share only if they hold the same video
MAX_SUGGESTED_CLASS_COUNT = 20


@dataclass(frozen=True, repr=False)
class CalibrationResults:
    calibration: Calibration
    warnings: list[str]
    no_health_reason: str | None  # None if the calibration has a health model
    no_map_reason: str | None = None  # why a health model has no map


def calibrate_monitor(
    dataset: Dataset,
    settings: MonitorSettings,
    progress: ProgressCallback = ignore_progress,
    *,
    use_images: bool = True,
    custom_perturbations: Iterable[PerturbationLike] = (),
    clean_stream: Dataset | None = None,
) -> CalibrationResults:
    """Calibrate on `dataset`, which was opened with LabelPolicy.OPTIONAL.

    `custom_perturbations` join the registered ones in training the health model. `clean_stream` is one other clean
    recording: the drift limit is raised until it gives no alarm.
    """
    if len({dataset.get_task(index) for index in range(len(dataset))}) > 1:
        raise InputError("some sources hold a classifier's outputs and some a detector's: calibrate on one type")
    no_health_reason = _get_no_health_reason(dataset, settings, use_images)
    custom_perturbations = list(custom_perturbations)
    if no_health_reason and custom_perturbations:
        raise InputError(f"`perturbations=` are for health, and there is none, since {no_health_reason}")
    perturbation_types = [] if no_health_reason else list_perturbation_types(custom_perturbations)

    image_level = FeatureLevel.IMAGE_SUMMARIES
    encoder = no_map_reason = None
    if not no_health_reason:
        encoder, no_map_reason = _create_encoder(dataset, perturbation_types, settings.seed)
        image_level = get_clean_feature_level(dataset, encoder)
    if encoder and "spoilt_frames" not in settings.model_fields_set:
        settings = settings.model_copy(update={"spoilt_frames": MAP_SAMPLE_COUNT})
    dataset.infer(feature_level=image_level if use_images else FeatureLevel.OUTPUTS)
    outputs = [_copy_outputs(dataset.load_outputs(index)) for index in range(len(dataset))]
    _reject_duplicates(dataset, outputs)

    provenance = dataset.get_recording_provenance(0).model_copy(update={"frame_rate": dataset.get_frame_rate()})
    context = CalibrationContext.from_images(
        settings, provenance, chain.from_iterable(part.iter_image_summaries() for part in outputs)
    )
    warnings = [f"{metadata.name}: {text}" for metadata in dataset.metadata for text in metadata.collect_warnings()]
    if dataset.get_task(0) == "classifier":
        results = CalibrationResults(_calibrate_classifier(dataset, outputs, context), warnings, no_health_reason)
    else:
        no_health_reason = no_health_reason or _check_confident_frame_count(outputs)
        calibration, label_warnings = _calibrate_detector(
            dataset, outputs, context, [] if no_health_reason else perturbation_types, encoder, progress
        )
        results = CalibrationResults(calibration, [*warnings, *label_warnings], no_health_reason, no_map_reason)
    if clean_stream is None:
        return results
    return replace(results, calibration=_fit_limit_to_stream(results.calibration, clean_stream))


def _get_no_health_reason(dataset: Dataset, settings: MonitorSettings, use_images: bool) -> str | None:
    if dataset.get_task(0) == "classifier":
        return "it is defined for detectors"
    if dataset.model is None:
        return "training it needs images and the detector to run on them: set `model=`"
    if not use_images:
        return "it needs the images"
    return None if "health" in settings.channels else "it is not among the channels"


def _create_encoder(
    dataset: Dataset, perturbation_types: Sequence[PerturbationType], seed: int
) -> tuple[CellEncoder | None, str | None]:
    """Return the encoder for the health map, or else the reason why the model allows none."""
    from sysuq_ros.inference.backbone_extraction import UnsupportedGraphError, extract_backbone  # loads ONNX

    assert dataset.model
    images = iter_pilot_images(dataset, perturbation_types, seed)
    if (first_image := next(images, None)) is None:
        return None, "the sampled frames have no image"
    try:
        backbone = extract_backbone(dataset.model, (first_image.shape[1], first_image.shape[0]))
    except UnsupportedGraphError as error:
        return None, str(error)
    return fit_encoder(backbone, chain([first_image], images)), None


def _copy_outputs(outputs: ModelOutputs) -> ModelOutputs:
    """Return a copy without the cells. The fit needs all recordings at once, and a copy holds no spill file open."""
    if summaries := outputs.image_summaries:
        summaries = replace(summaries, cell_shape=np.zeros_like(summaries.cell_shape), cells=summaries.cells[:0])
    return deepcopy(replace(outputs, image_summaries=summaries)).with_class_scores()


def _check_confident_frame_count(outputs: Sequence[ModelOutputs]) -> str | None:
    """Return the reason if too few frames have a confident detection to train the health model."""
    frame_count = sum(len(find_confident_frames(part)) for part in outputs)
    if frame_count >= MIN_CONFIDENT_FRAME_COUNT:
        return None
    return (
        f"only {frame_count} frames have a detection with a score of at least {CONFIDENT_SCORE}, "
        f"and it needs {MIN_CONFIDENT_FRAME_COUNT}: add recordings with objects"
    )


def _fit_limit_to_stream(calibration: Calibration, clean_stream: Dataset) -> Calibration:
    outputs = infer_monitor_outputs(clean_stream, 0, calibration, AllFrames(), FeatureLevel.OUTPUTS)
    classes = clean_stream.get_recording_provenance(0).classes
    return fit_to_clean_stream(calibration, list(iter_frame_outputs(outputs, classes, calibration)))


def _calibrate_classifier(
    dataset: Dataset, outputs: Sequence[ModelOutputs], context: CalibrationContext
) -> Calibration:
    tables = [part.probabilities for part in outputs if part.probabilities is not None]
    class_lists = {dataset.get_recording_provenance(index).classes for index in range(len(dataset))}
    if len(class_lists) > 1 or len({table.shape[1] for table in tables}) > 1:
        raise InputError("the sources have different classes: give them the same columns in the same order")
    probabilities = validate_probabilities(np.concatenate(tables))
    labels = None
    if dataset.has_labels:
        class_count = probabilities.shape[1]
        labels = np.concatenate([_encode_class_labels(dataset, index, class_count) for index in range(len(dataset))])
    return calibrate_classifier(probabilities, labels, context, is_video=dataset.is_time_series(0))


def _encode_class_labels(dataset: Dataset, index: int, class_count: int) -> IntArray:
    """Return the class index of each row of a classifier's recording, or UNLABELLED."""
    metadata = dataset.metadata[index]
    labels = [label.lower() for label in dataset.get_class_labels(index) or [""] * len(metadata.stamps_ns)]
    distinct_labels = set(labels) - {""}
    class_names = [name.lower() for name in dataset.get_recording_provenance(index).classes]
    index_by_label = {name: class_index for class_index, name in enumerate(class_names)}
    if distinct_labels.isdisjoint(index_by_label):  # labels are all names or all indices, so that "1" is unambiguous
        index_by_label = {text: k for k in range(class_count) for text in (str(k), f"{k}.0", f"{k},0")}
    if unknown_labels := distinct_labels - index_by_label.keys():
        label = min(unknown_labels)
        choices = class_names[:MAX_SUGGESTED_CLASS_COUNT] or [f"0 to {class_count - 1}"]
        raise InputError(f"{metadata.name}: the label '{label}' is not a class: {suggest_choice(label, choices)}")
    return np.array([index_by_label.get(label, UNLABELLED) for label in labels])


def _calibrate_detector(
    dataset: Dataset,
    outputs: Sequence[ModelOutputs],
    context: CalibrationContext,
    perturbation_types: Sequence[PerturbationType],
    encoder: CellEncoder | None,
    progress: ProgressCallback,
) -> tuple[Calibration, list[str]]:
    """Return the calibration and its warnings. It has a health model if `perturbation_types` is not empty."""
    classes = dataset.detector_classes
    min_scores = (dataset.get_recording_provenance(index).min_score for index in range(len(dataset)))
    min_score = min((score for score in min_scores if score is not None), default=None)
    provenance = context.provenance.model_copy(update={"classes": classes, "min_score": min_score})
    context = replace(context, provenance=provenance)
    has_class_scores = any(part.boxes.class_scores is not None for part in outputs)
    labels = None
    warnings = []
    if dataset.has_labels:
        try:
            labels = _label_detections(dataset, outputs, has_class_scores)
        except InputError as error:
            settings = dataset.settings
            if settings.class_map or any(settings.get_reader_settings(entry).labels for entry in settings.recordings):
                raise
            warnings.append(f"the labels were not used, since {error}")  # they are optional, and were not requested
    score_classes = classes if has_class_scores and labels else None
    scores = [frame_scores for part in outputs for frame_scores in _split_scores(part, score_classes)]
    if not perturbation_types:
        return calibrate_detector(scores, labels, context), warnings
    from sysuq_ros.monitor.health_training import (
        FIT_COUNT,
        train_health_model,  # scikit-learn takes a second to load
    )

    # Calibrate without health first, so that invalid input fails before minutes of inference.
    monitor_settings = context.settings
    scores_only = monitor_settings.model_copy(update={"channels": ("scores",)})
    calibrate_detector(scores, labels, replace(context, settings=scores_only))
    seed = monitor_settings.seed
    samples = sample_health_data(dataset, perturbation_types, monitor_settings.spoilt_frames, seed, encoder)
    advance = progress("Learning health", FIT_COUNT)
    health = train_health_model(samples, encoder, seed, monitor_settings.clear_after, advance)
    return calibrate_detector(scores, labels, context, health), warnings


def _label_detections(dataset: Dataset, outputs: Sequence[ModelOutputs], by_class: bool) -> list[IntArray]:
    """Return the labels of each frame's detections, over all recordings.

    A true positive has its index in `dataset.detector_classes` (0 unless `by_class`). The others are
    FALSE_POSITIVE_LABEL or UNLABELLED.
    """
    classes = dataset.detector_classes
    class_mapping = dataset.build_class_mapping(classes)
    frame_labels: list[IntArray] = []
    for index, part in enumerate(outputs):
        detections = part.boxes
        scored = class_mapping.map_boxes(replace(detections, id=np.arange(len(detections))))
        truth = dataset.load_raw_truth(index)
        truth = class_mapping.map_truth(replace(truth, id=np.arange(len(truth))))  # its own ids may be missing
        matched_ids = np.full(len(detections), IGNORED)
        labelled_mask = dataset.metadata[index].labelled_mask
        matched_ids[scored.id] = match_detections(scored, truth, labelled_mask, dataset.settings.match_iou)
        class_indices = np.array([*map(classes.index, detections.classes), NO_CLASS])[detections.label]
        true_labels = class_indices if by_class else 0
        labels = np.select([matched_ids >= 0, matched_ids == IGNORED], [true_labels, UNLABELLED], FALSE_POSITIVE_LABEL)
        frame_labels += np.split(labels, detections.get_frame_offsets(part.image_count)[1:-1])
    return frame_labels


def _split_scores(outputs: ModelOutputs, classes: Sequence[str] | None) -> list[FloatArray]:
    """Return each frame's scores for `classes`, or its top scores if `classes` is None."""
    if classes is None:
        return outputs.split_top_scores()
    boxes = outputs.boxes
    return np.split(boxes.get_class_scores(classes), boxes.get_frame_offsets(outputs.image_count)[1:-1])


def _reject_duplicates(dataset: Dataset, outputs: Sequence[ModelOutputs]) -> None:
    """Raise InputError if two recordings share frames, which would count twice and leak into the held-out folds."""
    if len(dataset) == 1:
        return
    name_by_run_hash: dict[int, str] = {}
    for index, part in enumerate(outputs):
        name = dataset.metadata[index].name
        frame_hashes = list(_iter_frame_hashes(part, dataset.uses_model(index)))
        for start in range(len(frame_hashes) - DUPLICATE_RUN_LENGTH + 1):
            run = tuple(frame_hashes[start : start + DUPLICATE_RUN_LENGTH])
            if len(set(run)) == len(run) and (first_name := name_by_run_hash.setdefault(hash(run), name)) != name:
                raise InputError(f"{first_name} and {name} hold the same frames: pass each scene once")


def _iter_frame_hashes(outputs: ModelOutputs, uses_model: bool) -> Iterator[int]:
    if uses_model and outputs.image_summaries:
        return (hash(row.tobytes()) for row in outputs.image_summaries.fingerprint)
    rows = outputs.split_top_scores() if outputs.probabilities is None else outputs.probabilities
    return (hash(row.astype(np.float32).tobytes()) for row in rows)
