"""The conditions under which a calibration or a fit was made, and checks that they still hold."""

from collections.abc import Iterable

from sysuq_ros.core.errors import InputError
from sysuq_ros.core.model_pipeline import ModelPipeline, PreprocessingMode
from sysuq_ros.core.settings import Settings
from sysuq_ros.core.stored_signature import StoredSignature

MAX_FRAME_RATE_RATIO = 1.5  # in either direction
MIN_SCORE_TOLERANCE = 0.05


class Provenance(Settings):
    """None means unknown, such as the model that produced recorded detections."""

    model_sha256: str | None = None
    precision: str | None = None
    pipeline: ModelPipeline | None = None  # of an ONNX model; release 0.2.0 and earlier did not record it
    classes: tuple[str, ...] = ()  # as the model names them
    min_score: float | None = None  # the score threshold, or the lowest recorded score
    resolution: tuple[int, int] | None = None  # image width and height
    frame_rate: float | None = None
    recordings: dict[str, tuple[str, float, float]] = {}  # by name: ground-truth fingerprint, start and end in seconds
    signatures: tuple[StoredSignature, ...] = ()  # of the recordings that a tracker was fitted on

    @property
    def preprocessing_mode(self) -> PreprocessingMode | None:
        """None unless an ONNX model ran. Only such a model has a `precision`."""
        if self.pipeline:
            return self.pipeline.mode
        return "legacy" if self.precision else None

    def check_pipeline(self, artifact_name: str, current: "Provenance") -> None:
        """Raise InputError if the preprocessing or decoding is known on both sides, and differs in `current`."""
        if current.pipeline is None:
            return
        difference = None
        if self.pipeline:
            difference = self.pipeline.describe_difference(current.pipeline)
        elif self.preprocessing_mode == "legacy" and not current.pipeline.matches_legacy:
            difference = "the preprocessing of release 0.2.0: set `preprocessing=` to legacy, without overriding it"
        if difference:
            raise InputError(f"{artifact_name} was made with {difference}, or regenerate it")

    def check_model(self, artifact_name: str, model_sha256: str | None, classes: Iterable[str]) -> None:
        """Raise InputError if `model_sha256` differs from the recorded hash, or `classes` has an unknown class."""
        hint = "regenerate it with this model"
        if model_sha256 and self.model_sha256 not in (None, model_sha256):
            raise InputError(f"{artifact_name} was made for another model: {hint}")
        known_classes = {name.lower() for name in self.classes}
        unknown_classes = sorted(name for name in set(classes) if name.lower() not in known_classes)
        if known_classes and unknown_classes:
            raise InputError(f"{artifact_name} was made without the classes {', '.join(unknown_classes[:8])}: {hint}")

    def describe_differences(self, current: "Provenance") -> list[str]:
        """Return a phrase for each condition that is known on both sides and differs in `current`."""
        differences = [
            f"made at {name} {recorded_value}, now {current_value}"
            for name in ("precision", "resolution")
            if (recorded_value := getattr(self, name))
            and (current_value := getattr(current, name))
            and recorded_value != current_value
        ]
        if (
            self.frame_rate
            and current.frame_rate
            and not 1 / MAX_FRAME_RATE_RATIO < current.frame_rate / self.frame_rate < MAX_FRAME_RATE_RATIO
        ):
            differences.append(f"made at {self.frame_rate:.3g} frames per second, now {current.frame_rate:.3g}")
        if (
            self.min_score is not None
            and current.min_score is not None
            and abs(current.min_score - self.min_score) > MIN_SCORE_TOLERANCE
        ):
            differences.append(f"made with min_score {self.min_score:.2f}, now {current.min_score:.2f}")
        return differences
