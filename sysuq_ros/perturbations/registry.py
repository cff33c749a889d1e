"""The built-in perturbation types, and the lookup of a type by name, entry point or function."""

from collections.abc import Iterable
from dataclasses import replace
from importlib.metadata import entry_points
from typing import Annotated

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from sysuq_ros.core.errors import InputError, suggest_choice, summarize_error
from sysuq_ros.perturbations import lens, noise, optics, rotation, sensor
from sysuq_ros.perturbations.custom import CustomFunction, resolve_custom_type
from sysuq_ros.perturbations.perturbation_type import TRIAL_LEVEL_COUNT, PerturbationType

ENTRY_POINT_GROUP = "sysuq_ros.perturbations"
PerturbationLike = str | PerturbationType | CustomFunction

# Calibration files store these symptoms, and results.json stores the units below.
DARK = "too dark"
BRIGHT = "overexposed or dazzled"
NOISY = "noisy"
HAZY = "foggy or washed out"
BLURRED = "blurred"
CORRUPTED = "garbled"
COVERED = "partly covered"
ROTATED = "rotated"


def _make_geometric_range(weakest: float, strongest: float) -> tuple[float, ...]:
    """Return geometrically spaced amounts, because the tolerance of detectors varies by an order of magnitude."""
    return tuple(np.geomspace(weakest, strongest, TRIAL_LEVEL_COUNT).round(4).tolist())


_BUILTIN_TYPES = (
    PerturbationType(
        "brightness",
        optics.apply_brightness,
        unit="grey levels added",
        limits=(-255, 255),
        neutral=0,
        sweep_range=(-100, 100),
        severities=(26, 51, 76, 102, 128),
        trial_amounts=_make_geometric_range(-25, -255) + _make_geometric_range(25, 255),
        symptoms=(DARK, BRIGHT),
    ),
    PerturbationType(
        "gaussian_noise",
        noise.apply_gaussian_noise,
        unit="noise deviation, of full scale",
        limits=(0, 1),
        neutral=0,
        sweep_range=(0, 0.2),
        severities=(0.08, 0.12, 0.18, 0.26, 0.38),
        trial_amounts=_make_geometric_range(0.008, 0.5),
        symptoms=(NOISY,),
    ),
    PerturbationType(
        "shot_noise",
        noise.apply_shot_noise,
        unit="photons at full scale",
        limits=(1, 1e5),
        neutral=None,
        sweep_range=(25, 1025),
        severities=(60, 25, 12, 5, 3),
        trial_amounts=_make_geometric_range(3000, 2),
        symptoms=(NOISY,),
    ),
    PerturbationType(
        "impulse_noise",
        noise.apply_impulse_noise,
        unit="fraction of values hit",
        limits=(0, 1),
        neutral=0,
        sweep_range=(0, 0.1),
        severities=(0.03, 0.06, 0.09, 0.17, 0.27),
        trial_amounts=_make_geometric_range(0.0005, 0.4),
        symptoms=(NOISY,),
    ),
    PerturbationType(
        "contrast",
        optics.apply_contrast,
        unit="contrast factor",
        limits=(0, 4),
        neutral=1,
        sweep_range=(0, 1),
        severities=(0.4, 0.3, 0.2, 0.1, 0.05),
        trial_amounts=_make_geometric_range(0.8, 0.01) + _make_geometric_range(1.3, 4)[::3],
        symptoms=(HAZY, BRIGHT),
    ),
    PerturbationType(
        "fog",
        optics.apply_fog,
        unit="fog strength",
        limits=(0, 10),
        neutral=0,
        sweep_range=(0, 3),
        severities=(1.5, 2, 2.5, 2.5, 3),
        trial_amounts=_make_geometric_range(0.2, 10),
        symptoms=(HAZY,),
        severity_parameters={"decay": (2, 2, 1.7, 1.5, 1.4)},
    ),
    PerturbationType(
        "defocus",
        optics.apply_defocus,
        unit="blur radius, px",
        limits=(0, 50),
        neutral=0,
        sweep_range=(0, 10),
        severities=(3, 4, 6, 8, 10),
        trial_amounts=_make_geometric_range(0.7, 20),
        symptoms=(BLURRED,),
        is_in_pixels=True,
    ),
    PerturbationType(
        "motion_blur",
        optics.apply_motion_blur,
        unit="streak deviation, px",
        limits=(0, 50),
        neutral=0,
        sweep_range=(0, 15),
        severities=(3, 5, 8, 12, 15),
        trial_amounts=_make_geometric_range(1, 30),
        symptoms=(BLURRED,),
        is_in_pixels=True,
        severity_parameters={"length": (10, 15, 15, 15, 20)},
    ),
    PerturbationType(
        "jpeg",
        optics.apply_jpeg,
        unit="JPEG quality",
        limits=(1, 100),
        neutral=None,
        sweep_range=(5, 95),
        severities=(25, 18, 15, 10, 7),
        trial_amounts=_make_geometric_range(60, 1),
        symptoms=(CORRUPTED,),
    ),
    PerturbationType(
        "exposure",
        sensor.apply_exposure,
        unit="stops of light",
        limits=(-12, 12),
        neutral=0,
        sweep_range=(-6, 6),
        severities=(-2, -3.5, -5, -6.5, -8),
        trial_amounts=_make_geometric_range(-1, -12) + _make_geometric_range(0.7, 8),
        symptoms=(DARK, BRIGHT),
    ),
    PerturbationType(
        "night",
        lens.apply_night,
        unit="stops of daylight lost",
        limits=(0, 12),
        neutral=0,
        sweep_range=(0, 8),
        severities=(2, 3.5, 5, 6.5, 8),
        trial_amounts=_make_geometric_range(2, 12),
        symptoms=(DARK,),
    ),
    PerturbationType(
        "low_resolution",
        sensor.apply_low_resolution,
        unit="pixels merged along a side",
        limits=(1, 64),
        neutral=1,
        sweep_range=(1, 11),
        severities=(2, 3, 5, 8, 12),
        trial_amounts=_make_geometric_range(1.3, 24),
        symptoms=(BLURRED,),
        is_in_pixels=True,
    ),
    PerturbationType(
        "tearing",
        sensor.apply_tearing,
        unit="deviation of the rows' slip, px",
        limits=(0, 200),
        neutral=0,
        sweep_range=(0, 20),
        severities=(2, 4, 8, 14, 24),
        trial_amounts=_make_geometric_range(1, 40),
        symptoms=(CORRUPTED,),
        is_in_pixels=True,
    ),
    PerturbationType(
        "glare",
        lens.apply_glare,
        unit="glare radius, of the image's width",
        limits=(0, 3),
        neutral=0,
        sweep_range=(0, 1),
        severities=(0.1, 0.2, 0.35, 0.5, 0.8),
        trial_amounts=_make_geometric_range(0.06, 1.6),
        symptoms=(BRIGHT,),
    ),
    PerturbationType(
        "dirt",
        lens.apply_dirt,
        unit="fraction of the lens under dirt",
        limits=(0, 1),
        neutral=0,
        sweep_range=(0, 0.8),
        severities=(0.1, 0.2, 0.35, 0.5, 0.7),
        trial_amounts=_make_geometric_range(0.04, 0.95),
        symptoms=(COVERED,),
    ),
    PerturbationType(
        "water",
        lens.apply_water,
        unit="fraction of the lens under water",
        limits=(0, 1),
        neutral=0,
        sweep_range=(0, 0.8),
        severities=(0.1, 0.2, 0.35, 0.5, 0.7),
        trial_amounts=_make_geometric_range(0.04, 1),
        symptoms=(COVERED,),
    ),
    PerturbationType(
        "cover",
        lens.apply_cover,
        unit="fraction of the image covered",
        limits=(0, 1),
        neutral=0,
        sweep_range=(0, 1),
        severities=(0.15, 0.3, 0.5, 0.7, 0.9),
        trial_amounts=_make_geometric_range(0.1, 1),
        symptoms=(COVERED,),
    ),
    PerturbationType(
        "rotation",
        rotation.apply_rotation,
        unit="degrees of roll",
        limits=(-180, 180),
        neutral=0,
        sweep_range=(0, 90),
        severities=(5, 15, 30, 90, 180),
        trial_amounts=_make_geometric_range(2, 180),
        symptoms=(ROTATED,),
        restore_corners=rotation.restore_corners,
    ),
)
BUILTIN_PERTURBATIONS = {perturbation_type.name: perturbation_type for perturbation_type in _BUILTIN_TYPES}


def resolve_perturbation_type(value: PerturbationLike) -> PerturbationType:
    """Return the type for a built-in name, an entry point name, a custom function or a type."""
    if not isinstance(value, str):
        return resolve_custom_type(value)
    name = value.lower()
    if name in BUILTIN_PERTURBATIONS:
        return BUILTIN_PERTURBATIONS[name]
    if name not in (plugin_names := _list_plugin_names()):
        hint = suggest_choice(name, [*BUILTIN_PERTURBATIONS, *plugin_names])
        raise InputError(f"unknown perturbation '{value}': {hint}")
    return _load_plugin(name)


def list_perturbation_types(additional: Iterable[PerturbationLike] = ()) -> list[PerturbationType]:
    """Return the built-in types, those of the installed entry points, and `additional`, without duplicates."""
    types_by_name = dict(BUILTIN_PERTURBATIONS)
    for candidate in (*map(_load_plugin, _list_plugin_names()), *map(resolve_perturbation_type, additional)):
        if types_by_name.setdefault(candidate.name, candidate).code_digest != candidate.code_digest:
            raise InputError(f"two perturbations are named {candidate.name}: rename the custom one")
    return list(types_by_name.values())


def _list_plugin_names() -> list[str]:
    return sorted({entry.name.lower() for entry in entry_points(group=ENTRY_POINT_GROUP)})


def _load_plugin(name: str) -> PerturbationType:
    entry, *duplicates = (entry for entry in entry_points(group=ENTRY_POINT_GROUP) if entry.name.lower() == name)
    if duplicates:
        raise InputError(
            f"{entry.value} and {duplicates[0].value} are both installed as {name}: rename one entry point"
        )
    try:
        plugin = entry.load()
    except Exception as error:  # third-party code can raise anything
        raise InputError(
            f"the perturbation {name} cannot be loaded from {entry.value} ({summarize_error(error)}): "
            "repair or uninstall its package"
        ) from error
    return replace(resolve_custom_type(plugin), name=name)


# A settings field that accepts any PerturbationLike and is serialized as the name.
PerturbationSetting = Annotated[
    PerturbationType, PlainValidator(resolve_perturbation_type), PlainSerializer(lambda value: value.name)
]
