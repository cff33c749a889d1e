"""`Perturbation`: a perturbation type with an amount and a seed, callable on images."""

from itertools import count

import numpy as np

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.core.errors import InputError
from sysuq_ros.perturbations.registry import PerturbationLike, resolve_perturbation_type


class Perturbation:
    """An image perturbation, such as noise or fog. Call it with an 8-bit RGB or grey image, which it does not modify.

    Args:
        kind: The name of a built-in perturbation or of an entry point, or a function (see `perturbation_kind`).
        amount: The strength, in the unit of `kind`.
        severity: A level from 1 to 5, instead of `amount`.
        seed: Determines the random draws, together with the frame.

    Example:
        >>> brighten = perturbation("brightness", amount=20)
        >>> brighten(np.full((1, 2), 100, np.uint8)).tolist()
        [[120, 120]]
    """

    def __init__(
        self, kind: PerturbationLike, amount: float | None = None, *, severity: int | None = None, seed: int = 0
    ) -> None:
        self.perturbation_type = resolve_perturbation_type(kind)
        self.kind = self.perturbation_type.name
        self.seed = seed
        if (amount is None) == (severity is None) or severity not in (None, 1, 2, 3, 4, 5) or seed < 0:
            raise InputError(
                f"{self.kind} has amount {amount}, severity {severity} and seed {seed}: "
                "give either an amount or a severity from 1 to 5, and a non-negative seed"
            )
        self._call_counter = count()
        self._parameters: dict[str, float] = {}
        if severity is not None:
            index = int(severity) - 1
            amount = self.perturbation_type.severities[index]
            self._parameters = {
                name: values[index] for name, values in self.perturbation_type.severity_parameters.items()
            }
        self.amount = float(amount or 0)
        low, high = self.perturbation_type.limits
        if not low <= self.amount <= high:
            unit = self.perturbation_type.unit
            raise InputError(f"{self.kind} takes {low:g} to {high:g} ({unit}), not {amount}: change the amount")

    @property
    def is_active(self) -> bool:
        return self.amount != self.perturbation_type.neutral

    def __call__(self, image: RgbImage, frame: int | None = None) -> RgbImage:
        """Return the perturbed image. Random draws depend only on the seed and `frame`, by default the call count."""
        if image.dtype != np.uint8 or image.size == 0 or image.ndim < 2 or image.shape[2:] not in ((), (3,)):
            raise InputError(f"image has dtype {image.dtype} and shape {image.shape}: pass uint8 RGB or grey")
        frame_key = next(self._call_counter) if frame is None else int(frame) % 2**64
        if not self.is_active:
            return image
        return self.perturbation_type.apply(image, self.amount, (self.seed, frame_key), **self._parameters)


perturbation = Perturbation  # the exported name
