"""A monitor's calibration: the statistics of clean input, and the health model. The field names are JSON keys."""

from pathlib import Path
from typing import Literal

from pydantic import Field, model_validator

from sysuq_ros import __version__
from sysuq_ros.conformal.probabilities import MAX_CLASSES
from sysuq_ros.conformal.sets import PredictionSets
from sysuq_ros.core.provenance import Provenance
from sysuq_ros.core.serialization import JsonObject, read_versioned_json, write_versioned_json
from sysuq_ros.core.settings import Settings, validate_settings
from sysuq_ros.monitor.health_model import HealthModel
from sysuq_ros.monitor.image_features import IMAGE_STATISTICS
from sysuq_ros.monitor.settings import MonitorSettings

KIND = "monitor calibration"


class StatisticSamples(Settings):
    """One statistic's values on clean input."""

    spacing: float = Field(ge=1, description="Samples per independent sample.")
    samples: tuple[float | None, ...]


class Calibration(Settings):
    version: str = __version__  # of the release that wrote it
    task: Literal["classifier", "detector"]
    settings: MonitorSettings
    origin: Provenance
    classes: int = Field(ge=2, le=MAX_CLASSES + 1, description="The class count. A detector's last is background.")
    sets: PredictionSets | None = None  # requires labels
    health: HealthModel | None = None  # requires images and a detector
    temperature: float = Field(1.0, gt=0)
    watched: tuple[int, ...] = ()  # the classes that have a statistic
    floor: float = Field(1e-300, gt=0)  # of probabilities, before their logarithm
    block: int | None = Field(None, ge=1)  # the correlation length in frames; None if calibration saw no stream
    limit: float = Field(gt=0)  # of the evidence: the budget, or more if a clean stream required it
    clean_frames: int = 0  # the length of that stream
    max_silence: int | None = None  # consecutive frames without detections
    predicted: tuple[int, ...] = Field(min_length=1)  # by sample, as are the next two
    set_sizes: tuple[float, ...] = ()
    statistics: dict[str, StatisticSamples]

    @model_validator(mode="after")
    def _validate_consistency(self) -> "Calibration":
        sample_count = len(self.predicted)
        if not (
            all(len(statistic.samples) == sample_count for statistic in self.statistics.values())
            and (self.sets is None or (len(self.set_sizes), self.sets.classes) == (sample_count, self.classes))
            and all(0 <= label < self.classes for label in (*self.watched, *self.predicted))
            and (self.health is None or (self.task == "detector" and self.has_images))
        ):
            raise ValueError("its sample counts, classes or task are inconsistent: run `sysuq calibrate` again")
        return self

    @classmethod
    def load(cls, path: Path) -> "Calibration":
        return validate_settings(cls, read_versioned_json(path, KIND, UPGRADES), path)

    def save(self, path: Path) -> None:
        write_versioned_json(path, KIND, self.model_dump(mode="json"), indent=None, upgrades=UPGRADES)

    @property
    def has_images(self) -> bool:
        return any(statistic.name in self.statistics for statistic in IMAGE_STATISTICS)

    def get_class_names(self) -> list[str]:
        """Return the name of each label that a prediction set can hold."""
        is_detector = self.task == "detector"
        class_count = self.classes - is_detector
        names = list(self.origin.classes)
        if len(names) != class_count:
            names = ["object"] if class_count == 1 else list(map(str, range(class_count)))
        return [*names, "background"] if is_detector else names


def _upgrade_format_1(content: JsonObject) -> JsonObject:
    """Key the statistics by name. Format 1 stored them as the columns of one table, in this order."""
    names = ["detection count", "detection confidence", "mean set size"]
    if content["task"] == "classifier":
        names = ["confidence", *(f"score of class {label}" for label in content["watched"])]
    if content.pop("has_images"):
        names += ["colour noise", "fine detail", "brightness", "contrast"]
    columns = zip(names, content.pop("spacing"), zip(*content.pop("samples"), strict=True), strict=True)
    statistics = {name: {"spacing": spacing, "samples": samples} for name, spacing, samples in columns}
    return content | {"version": "0.1.0", "classes": content["sets"]["classes"], "statistics": statistics}


def _upgrade_format_2(content: JsonObject) -> JsonObject:
    """Format 3 added the health map and the preprocessing. Their absence means what format 2 meant."""
    return content


UPGRADES = (_upgrade_format_1, _upgrade_format_2)
