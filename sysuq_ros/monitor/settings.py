"""The monitor's settings, which are stored in its calibration."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from sysuq_ros.conformal.sets import Method
from sysuq_ros.core.option_help import OPTION_HELP
from sysuq_ros.core.settings import Settings, split_commas, to_lower_case

Channel = Annotated[Literal["health", "scores", "image", "set_size"], BeforeValidator(to_lower_case)]

MAP_SAMPLE_COUNT = 6000  # the default of `spoilt_frames` with a health map, which learns from every cell of a frame


class MonitorSettings(Settings):
    error_rate: float = Field(0.1, gt=0, lt=1, description=OPTION_HELP["error_rate"])
    method: Method = Field("aps", description=OPTION_HELP["method"])
    temperature_scaling: bool = Field(False, description=OPTION_HELP["temperature_scaling"])
    false_alarm_every: float = Field(100_000, ge=100, le=1e12, description="Clean frames for each false alarm.")
    channels: Annotated[tuple[Channel, ...], BeforeValidator(split_commas)] = Field(
        ("health", "scores", "image", "set_size"), min_length=1, description=OPTION_HELP["channels"]
    )
    set_size_window: int = Field(100, ge=1, le=100_000, description="Frames in the mean set size.")
    set_size_limit: float | None = Field(None, gt=0, description=OPTION_HELP["set_size_limit"])
    spoilt_frames: int = Field(28_000, ge=1000, le=1_000_000, description=OPTION_HELP["spoilt_frames"])
    clear_after: int = Field(50, ge=1, description="Consecutive frames without a fault that end an alarm.")
    frozen_after: int = Field(30, ge=2, description="Frames at 30 Hz, or as long, of a frozen image.")
    seed: int = Field(0, ge=0, description="Seeds the randomised prediction sets and the perturbed frames.")
