"""Which metrics decide a comparison, and the classes that have too few objects to be judged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sysuq_ros.core.errors import InputError, suggest_choice
from sysuq_ros.evaluation.metric_registry import METRICS

IOU = "iou"  # the mean IoU of the labelled boxes that both sides find
TRACKED = "tracked"  # in place of a class name: the confirmed tracks
DEFAULT_GATE_METRICS = ("recall", "precision", IOU)
CLASS_METRICS = (*DEFAULT_GATE_METRICS, "ap", "ap50")
# The margin is a fraction, so it means nothing for the metrics that have a unit.
GATE_METRICS = (IOU, *(name for name in METRICS if not name.endswith(("_per_hour", "_gap"))))
# Even if none of fewer objects is lost, a loss of a tenth of the class is not ruled out at 95% confidence.
MIN_JUDGED_OBJECT_COUNT = 30


@dataclass(frozen=True)
class Gate:
    metrics: tuple[str, ...]  # judged overall. The default ones also for each class and for the confirmed tracks.
    subject_metrics: tuple[tuple[str, str], ...] = ()  # (class name or TRACKED, metric); judged at any object count

    @classmethod
    def from_names(cls, names: Sequence[str], class_names: Sequence[str], has_tracking: bool, has_zone: bool) -> Gate:
        """Parse `names`, each a metric, CLASS.METRIC or a class. Without a metric among them, the defaults apply."""
        class_by_name = {name.lower(): name for name in class_names}
        metrics = []
        subject_metrics = []
        named_classes = []
        for name in (name.strip().lower() for name in names):
            subject, _, metric = name.rpartition(".")
            if name in GATE_METRICS:
                _validate_metric(name, has_tracking, has_zone)
                metrics.append(name)
            elif name in class_by_name:
                named_classes.append(class_by_name[name])
            elif subject in class_by_name and metric in CLASS_METRICS:
                subject_metrics.append((class_by_name[subject], metric))
            elif subject == TRACKED and metric in ("recall", "precision") and has_tracking:
                subject_metrics.append((TRACKED, metric))
            else:
                class_choices = (f"{class_name}.{metric}" for class_name in class_by_name if metric in CLASS_METRICS)
                hint = suggest_choice(name, class_choices if subject and metric in CLASS_METRICS else GATE_METRICS)
                raise InputError(f"`gate=` {name!r} is not a metric, a labelled class or CLASS.METRIC: {hint}")
        if not metrics and not subject_metrics:
            metrics = list(DEFAULT_GATE_METRICS)
        class_metrics = [metric for metric in metrics if metric in CLASS_METRICS] or DEFAULT_GATE_METRICS
        subject_metrics += [(class_name, metric) for class_name in named_classes for metric in class_metrics]
        return cls(tuple(dict.fromkeys(metrics)), tuple(dict.fromkeys(subject_metrics)))

    @property
    def names(self) -> list[str]:
        return [*self.metrics, *(f"{subject}.{metric}" for subject, metric in self.subject_metrics)]

    @property
    def penalizes_misses(self) -> bool:
        """Whether a metric over all classes gets worse when objects are lost."""
        return any(metric != IOU and METRICS[metric].penalizes_misses for metric in self.metrics)


def _validate_metric(name: str, has_tracking: bool, has_zone: bool) -> None:
    if name == IOU or METRICS[name].is_detector_metric:
        return
    if not has_tracking:
        raise InputError(f"`gate=` {name} needs video whose labels have track ids: choose a metric of the detector")
    if METRICS[name].needs_zone and not has_zone:
        raise InputError(f"`gate=` {name} needs a zone: add `zones` to a study, or choose another metric")
