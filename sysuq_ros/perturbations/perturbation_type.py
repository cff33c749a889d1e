"""The definition of a perturbation type: its function, and the meaning and range of its amount."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.arrays import FloatArray

# The seed of the perturbation and the key of the frame. Creating a generator takes longer than some perturbations.
Seed = tuple[int, int]
Pixels = NDArray[Any]

TRIAL_LEVEL_COUNT = 16
REFERENCE_WIDTH_PX = 640
UNSPECIFIC_SYMPTOM = "degraded"


@dataclass(frozen=True, eq=False, repr=False)
class PerturbationType:
    name: str
    apply: Callable[..., Any]  # takes the image, the amount and a Seed
    unit: str
    limits: tuple[float, float]
    neutral: float | None  # the amount that leaves the image unchanged
    sweep_range: tuple[float, float]  # the default for a sweep
    severities: Sequence[float]  # the amounts of severities 1 to 5; ImageNet-C's for 224 px, where it has the type
    trial_amounts: Sequence[float]  # the amounts that calibration and the stress search sample
    symptoms: tuple[str, ...]  # completes "the image looks ..."; two values are for amounts below and above `neutral`
    is_in_pixels: bool = False  # if so, `trial_amounts` are for REFERENCE_WIDTH_PX and scale with the image width
    severity_parameters: Mapping[str, Sequence[float]] = field(default_factory=dict)  # more keywords of `apply`
    code_digest: str = ""  # only for a custom type; the cache hashes the built-in code itself
    # Only for a type that moves objects: maps box corners back to the original image, given the amount and its size.
    restore_corners: Callable[[FloatArray, float, tuple[int, int]], FloatArray] | None = None

    def __repr__(self) -> str:
        """Return the identity that cache keys contain."""
        return f"PerturbationType({self.name!r}, {self.code_digest!r})"

    def __eq__(self, other: object) -> bool:
        """Compare by name and code, so that resolving a custom function twice gives equal types."""
        return isinstance(other, PerturbationType) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def scale_trial_amounts(self, width: int) -> list[float]:
        """Return `trial_amounts` for an image that is `width` pixels wide, clipped to `limits`."""
        scale = width / REFERENCE_WIDTH_PX if self.is_in_pixels else 1
        return np.clip(scale * np.array(self.trial_amounts), *self.limits).tolist()

    def get_symptom(self, amount: float) -> str:
        return self.symptoms[-1] if self.neutral is not None and amount > self.neutral else self.symptoms[0]
