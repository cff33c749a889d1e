"""Wrap a user's function as a perturbation type, with a digest by which the cache detects changes to its code."""

import hashlib
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import cloudpickle
import numpy as np

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.core.errors import InputError, summarize_error
from sysuq_ros.core.files import hash_files
from sysuq_ros.core.pickling import get_package_name, pickle_with_package
from sysuq_ros.perturbations.perturbation_type import TRIAL_LEVEL_COUNT, PerturbationType, Seed

CustomFunction = Callable[[RgbImage, float, np.random.Generator], RgbImage]

PROBE_SHAPE = (240, 320, 3)
MIN_TRIAL_FRACTION = 0.02  # of the distance from the neutral amount to a limit


def perturbation_kind(
    *,
    name: str | None = None,
    unit: str = "amount",
    limits: tuple[float, float] = (0.0, 1.0),
    neutral: float = 0.0,
    sweep: tuple[float, float] | None = None,
    looks: str | None = None,
) -> Callable[[CustomFunction], PerturbationType]:
    """Decorate a custom perturbation: a function that maps an image, an amount and a random generator to an image.

    An undecorated function gets the defaults below. The function must be thread-safe.

    Args:
        name: The name in reports. By default, the function's name.
        unit: The unit of the amount, for axis labels.
        limits: The minimum and maximum amount. Calibration samples the full range.
        neutral: The amount that leaves the image unchanged, at which the function is not called.
        sweep: The default range of a sweep. By default, `limits`.
        looks: Completes the monitor's cause, "the image looks ...".

    Example:
        >>> @perturbation_kind(unit="rows lost", limits=(0, 200), looks="cut off")
        ... def drop_rows(image, amount, rng):
        ...     image[: round(amount)] = 0
        ...     return image
        >>> perturbation(drop_rows, amount=1)(np.full((2, 2), 9, np.uint8)).tolist()
        [[0, 0], [9, 9]]
    """
    low, high = limits
    if not (np.isfinite(limits).all() and low <= neutral <= high and low < high):
        raise InputError(f"limits {limits} must be finite, increasing and contain neutral {neutral}: correct them")
    extremes = [limit for limit in (high, low) if limit != neutral]

    def decorate(function: CustomFunction) -> PerturbationType:
        if not inspect.isfunction(function):
            raise InputError(f"{function!r:.60} is not a perturbation: pass a name or a function(image, amount, rng)")
        type_name = (name or function.__name__).lower()
        return PerturbationType(
            type_name,
            _FunctionAdapter(type_name, function),
            unit=unit or "amount",
            limits=limits,
            neutral=neutral,
            sweep_range=sweep or limits,
            severities=np.linspace(neutral, extremes[0], 6)[1:].tolist(),
            trial_amounts=[amount for extreme in extremes for amount in _make_trial_amounts(neutral, extreme)],
            symptoms=(looks or f"degraded by {type_name}",),
        )

    return decorate


def resolve_custom_type(value: PerturbationType | CustomFunction) -> PerturbationType:
    """Return `value` as a type with a code digest.

    The digest is computed on use and not on decoration, because a notebook may redefine what the function calls.
    """
    custom_type = value if isinstance(value, PerturbationType) else perturbation_kind()(value)
    if custom_type.code_digest or not isinstance(custom_type.apply, _FunctionAdapter):
        return custom_type
    digest = hashlib.sha256(custom_type.apply.serialize_code())
    # The output for a probe image also reveals a change in another package or in a data file.
    probe_image = np.random.default_rng(0).integers(256, size=PROBE_SHAPE, dtype=np.uint8)
    for amount in custom_type.severities:
        digest.update(custom_type.apply(probe_image, amount, (0, 0)).tobytes())
    return replace(custom_type, code_digest=digest.hexdigest())


def _make_trial_amounts(neutral: float, extreme: float) -> list[float]:
    fractions = np.geomspace(MIN_TRIAL_FRACTION, 1, TRIAL_LEVEL_COUNT)
    return (neutral + fractions * (extreme - neutral)).tolist()


class _FunctionAdapter:
    """Gives a custom function the signature of a built-in one, validates its result, and pickles it by value."""

    def __init__(self, name: str, function: CustomFunction | bytes) -> None:
        self._name = name
        self._function = function

    def __call__(self, image: RgbImage, amount: float, seed: Seed) -> RgbImage:
        try:
            if isinstance(self._function, bytes):  # unpickled lazily, so that a scheduler needs none of its imports
                self._function = cloudpickle.loads(self._function)
            assert callable(self._function)
            result = self._function(image.copy(), amount, np.random.default_rng(seed))
        except Exception as error:
            raise InputError(
                f"the perturbation {self._name} failed at amount {amount:g} "
                f"({type(error).__name__}: {summarize_error(error)}): "
                "it must take an image, an amount and a random generator"
            ) from error
        if not isinstance(result, np.ndarray) or (result.dtype, result.shape) != (image.dtype, image.shape):
            actual = f"{result.dtype} {result.shape}" if isinstance(result, np.ndarray) else type(result).__name__
            raise InputError(
                f"the perturbation {self._name} returned {actual}: return a uint8 array of the shape {image.shape}"
            )
        return np.ascontiguousarray(result)

    def __reduce__(self) -> tuple[type, tuple[str, bytes]]:
        if (pickled_function := self._serialize_function()) is None:
            raise InputError(
                f"the perturbation {self._name} uses an object that cannot be sent to a worker: "
                "create it inside the function"
            )
        return _FunctionAdapter, (self._name, pickled_function)

    def serialize_code(self) -> bytes:
        """Return the pickled function and the digest of its package's loaded files.

        An unpicklable function gives random bytes, so that it never hits the cache.
        """
        package = get_package_name(self._function)
        modules = [module for name, module in sorted(sys.modules.items()) if name.split(".")[0] == package]
        files = [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
        source_digest = "" if package == "__main__" else hash_files(filter(Path.is_file, files))
        return (self._serialize_function() or os.urandom(16)) + source_digest.encode()

    def _serialize_function(self) -> bytes | None:
        return self._function if isinstance(self._function, bytes) else pickle_with_package(self._function)
