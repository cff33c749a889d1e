"""The `detector` and `recalibration` sections of results.json: recall, precision, AP and D-ECE."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

from sysuq_ros.core.spill import SpillStore
from sysuq_ros.evaluation.confusion import ConfusionMatrix
from sysuq_ros.evaluation.settings import SpecificationSettings
from sysuq_ros.inference.model import AnyModel
from sysuq_ros.metrics.average_precision import CocoMatches, DetectionRanking, PrecisionRecallCurves
from sysuq_ros.metrics.dece import ReliabilityBin
from sysuq_ros.metrics.detection import DetectionCounts, DetectionMatches, DetectorStatistics
from sysuq_ros.metrics.mot import TrackingScores
from sysuq_ros.metrics.score_map_fitting import ScoreHistogram, build_training_sets, fit_score_map, merge_into_folds
from sysuq_ros.recordings.recording import Recording
from sysuq_ros.tracking.score_calibration import ScoreMap

MIN_DECE_REDUCTION = 0.03  # recalibration with a smaller benefit is not reported


@dataclass(frozen=True)
class ModelFile:
    file: str
    sha256: str | None  # None for a Python model of unknown identity
    layout: str
    device: str

    @classmethod
    def from_model(cls, model: AnyModel) -> "ModelFile":
        return cls(model.name, model.sha256, model.layout_name, model.device)


@dataclass(frozen=True)
class ClassResult:
    boxes: int  # labelled boxes
    recall: float | None
    detections: int
    precision: float | None
    ap: float | None
    ap50: float | None
    precision_by_recall: list[float] | None  # at IoU 0.5, for each of RECALL_THRESHOLDS


@dataclass(frozen=True)
class RoundedBinDece:
    """D-ECE in the finer bins of Deglurkar et al. (2024), which are also used for tracks."""

    dece: float
    noise_floor: float


@dataclass(frozen=True)
class DetectorResult:
    model: ModelFile | None  # None for recorded detections
    unmatched_detections: dict[str, int]  # by class
    unmatched_labels: dict[str, int]
    detections: int
    recall: float
    ap: float | None
    ap50: float | None
    precision_by_recall: list[float] | None
    by_class: dict[str, ClassResult]
    reliability: list[ReliabilityBin]
    dece: float | None  # the fields from here to `lowest_score` are None if no detection was evaluated
    noise_floor: float | None = None
    paper_bins: RoundedBinDece | None = None
    precision: float | None = None
    mean_confidence: float | None = None
    lowest_score: float | None = None
    confusion: ConfusionMatrix | None = None  # None in the results of earlier releases


@dataclass(frozen=True)
class Recalibration:
    """The held-out results of a score map."""

    dece: float  # of the mapped scores
    naive: TrackingScores | None  # of the naive tracker on the mapped scores; None if it was not run


def compute_detector_statistics(
    recording: Recording, matches: DetectionMatches, settings: SpecificationSettings, spill_store: SpillStore | None
) -> DetectorStatistics:
    """Summarize `matches`, whose detections replace those of `recording`. AP is available only with a `spill_store`."""
    coco_matches = None
    if spill_store is not None:
        coco_matches = CocoMatches.from_boxes(
            matches.detections, recording.truth, recording.labelled_mask, recording.image_id_ranks
        ).spill(spill_store)
    return DetectorStatistics.from_matches(matches, settings.confidence_bin, settings.box_bin, coco_matches)


def build_detector_result(
    statistics: Sequence[DetectorStatistics],
    model_file: ModelFile | None,
    unmatched_detections: dict[str, int],
    unmatched_labels: dict[str, int],
    confusions: Iterable[ConfusionMatrix],
) -> DetectorResult:
    """Aggregate the `statistics` of all units (recordings or blocks)."""
    by_score = reduce(add, (unit.by_score for unit in statistics))
    total = DetectionCounts.sum(unit.overall for unit in statistics)
    curves = DetectionRanking(unit.coco_matches.load() for unit in statistics if unit.coco_matches).compute_curves()
    result = DetectorResult(
        model=model_file,
        unmatched_detections=unmatched_detections,
        unmatched_labels=unmatched_labels,
        detections=total.detection_count,
        recall=total.recalled_count / max(total.truth_count, 1),
        ap=curves.compute_ap(),
        ap50=curves.compute_ap50(),
        precision_by_recall=_get_precision_at_iou_50(curves, None),
        by_class={name: _build_class_result(name, statistics, curves) for name in statistics[0].by_class},
        reliability=by_score.compute_reliability(),
        dece=None,
        confusion=ConfusionMatrix.sum(confusions),
    )
    if total.detection_count == 0:
        return result
    score_dece = by_score.compute_dece()
    rounded_dece = reduce(add, (unit.by_rounded_bins for unit in statistics)).compute_dece()
    return replace(
        result,
        dece=score_dece.value,
        noise_floor=score_dece.noise_floor,
        paper_bins=RoundedBinDece(rounded_dece.value, rounded_dece.noise_floor),
        precision=total.true_positive_count / total.detection_count,
        mean_confidence=float(by_score.score_sums.sum()) / total.detection_count,
        lowest_score=min(unit.min_score for unit in statistics),
    )


def _build_class_result(
    class_name: str, statistics: Sequence[DetectorStatistics], curves: PrecisionRecallCurves
) -> ClassResult:
    total = DetectionCounts.sum(unit.by_class[class_name] for unit in statistics)
    return ClassResult(
        boxes=total.truth_count,
        recall=total.recalled_count / total.truth_count if total.truth_count else None,
        detections=total.detection_count,
        precision=total.true_positive_count / total.detection_count if total.detection_count else None,
        ap=curves.compute_ap(class_name),
        ap50=curves.compute_ap50(class_name),
        precision_by_recall=_get_precision_at_iou_50(curves, class_name),
    )


def _get_precision_at_iou_50(curves: PrecisionRecallCurves, class_name: str | None) -> list[float] | None:
    precision = curves.get_precision(class_name)
    return None if precision is None else precision[0].tolist()


def cross_validate_score_maps(
    halves: Sequence[tuple[ScoreHistogram, ScoreHistogram]], raw_dece: float | None
) -> tuple[float, list[ScoreMap]] | None:
    """Return the held-out D-ECE of the mapped scores, and the score map of each fold.

    `halves` holds the two halves of each recording; those of a single recording are the folds. With several recordings,
    the map `maps[i % len(maps)]` was fitted without recording i. Return None unless the maps lower `raw_dece` by
    MIN_DECE_REDUCTION.
    """
    if raw_dece is None or raw_dece < MIN_DECE_REDUCTION:
        return None
    folds = merge_into_folds([first + second for first, second in halves] if len(halves) > 1 else halves[0])
    score_maps = [fit_score_map([training_set]) for training_set in build_training_sets(folds)]
    dece = reduce(add, map(ScoreHistogram.bin_mapped_scores, folds, score_maps)).compute_dece().value
    return None if raw_dece - dece < MIN_DECE_REDUCTION else (dece, score_maps)
