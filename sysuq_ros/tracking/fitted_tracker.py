"""A tracker that was fitted by `sysuq fit` or tuned by `sysuq tune`. Its fields are the keys of the stored file."""

from pathlib import Path

from pydantic import model_validator

from sysuq_ros import __version__
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.provenance import Provenance
from sysuq_ros.core.settings import Settings, validate_settings
from sysuq_ros.tracking.box_correction import BoxCorrection
from sysuq_ros.tracking.box_margins import BoxMargins
from sysuq_ros.tracking.existence_probability import ExistenceModel
from sysuq_ros.tracking.fitted_file import read_fitted_file, write_fitted_file
from sysuq_ros.tracking.score_calibration import ScoreMap
from sysuq_ros.tracking.settings import TrackerSettings
from sysuq_ros.tracking.tracker_types import get_tracker_type

TUNED = "tuned"  # the name of a tracker from `sysuq tune`, of any tracker type


class FittedTracker(Settings):
    version: str | None = None  # of the package that wrote the file
    design: str
    settings: TrackerSettings
    origin: Provenance
    numbers: tuple[float, ...] = ()  # the log ratios of a miss and of a hit, then the score model's parameters
    score_map: ScoreMap | None = None  # tuning sets this field and the next four
    existence: ExistenceModel | None = None
    box_correction: BoxCorrection | None = None
    margins: BoxMargins | None = None  # for the zones, which otherwise use a fixed margin
    alerts_alone: bool = False  # runs without a fallback tracker, to meet a limit on false alerts

    @model_validator(mode="after")
    def _validate_parameters(self) -> "FittedTracker":
        trainer = get_tracker_type(self.design).trainer
        if trainer:
            is_valid = len(self.numbers) == 2 + trainer.parameter_count and self.numbers[0] < 0
        else:
            is_valid = not self.numbers and self.score_map is not None
        if not is_valid:
            raise ValueError(
                f"the {len(self.numbers)} values of `numbers` do not define a {self.design} tracker: "
                "run `sysuq fit` again"
            )
        return self

    @property
    def name(self) -> str:
        """The tracker's name in an evaluation."""
        return TUNED if self.score_map else self.design

    @classmethod
    def load(cls, path: Path) -> "FittedTracker":
        return validate_settings(cls, read_fitted_file(path), path)

    def save(self, path: Path) -> None:
        write_fitted_file(path, self.model_dump(mode="json") | {"version": __version__})

    def check_compatibility(self, type_name: str, settings: TrackerSettings) -> None:
        """Raise InputError if `type_name`, or a value in `settings` that the fit depends on, differs from the fit's."""
        if type_name != self.design:
            raise InputError(f"the fitted file is for the {self.design} tracker, not {type_name}: choose {self.design}")
        for name in ("window", "min_score", *(("false_confirmation", "false_rejection") if self.score_map else ())):
            fitted_value, value = getattr(self.settings, name), getattr(settings, name)
            if fitted_value != value:
                raise InputError(
                    f"the {type_name} tracker was fitted with {name} {fitted_value}, not {value}: "
                    "keep that value, or fit it again"
                )
