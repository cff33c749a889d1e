"""The settings of the driving study, which are the keys of its study file."""

from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from sysuq_ros.analysis.sublevel_search import SearchSettings
from sysuq_ros.core.settings import Settings, to_lower_case
from sysuq_ros.inference.settings import Device

# The search of Deglurkar et al. (2024).
DEFAULT_SEARCH = SearchSettings(initial=15, acquisition="mile", prior_mean="zero", grid=(500, 419))


def _apply_search_defaults(search: SearchSettings) -> SearchSettings:
    return DEFAULT_SEARCH.model_copy(update=search.model_dump(exclude_unset=True))


class DrivingSettings(Settings):
    system: Annotated[Literal["driving"], BeforeValidator(to_lower_case)]
    scenes: Path | None = None
    split: str = "val"
    generated: int = Field(40, ge=1, le=10_000, description="The number of scenes to generate if `scenes` is unset.")
    model: Path | None = None
    device: Device = "auto"
    any_ego: bool = True
    avoidance: float = Field(2.0, ge=0, le=10, description="The alpha of the collision weight exp(alpha sigma).")
    iterations: int = Field(5, ge=0, le=200)
    threshold: float = 0.02
    alpha: float = Field(0.1, gt=0, lt=1)
    good_error: float = Field(1.5, gt=0)
    close_range: float = Field(5.0, gt=0)
    holistic_limit: float = 0.05
    safety_limit: float = 0.02
    acceleration_error: tuple[float, float] = (-5.0, 5.0)
    turn_rate_error: tuple[float, float] = (-np.pi, np.pi)
    search: Annotated[SearchSettings, AfterValidator(_apply_search_defaults)] = DEFAULT_SEARCH
