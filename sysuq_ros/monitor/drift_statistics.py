"""The statistics that are tested for drift. Each is identified by its name, in the code and in a calibration file."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

SET_SIZE_BUDGET_FRACTION = 0.05  # of the false-alarm budget; the statistics divide the rest


@dataclass(frozen=True)
class Statistic:
    name: str
    channel: Literal["scores", "image"]
    falling_weight: float  # the fraction of its channel's false-alarm budget for a decrease
    rising_weight: float
    display_name: str = ""  # where it differs from `name`

    @property
    def title(self) -> str:
        return self.display_name or self.name


def allocate_budget(statistics: Sequence[Statistic], channels: Collection[str]) -> list[Statistic]:
    """Return `statistics` with weights that are fractions of the total budget, and 0 outside `channels`."""
    used_channels = {statistic.channel for statistic in statistics if statistic.channel in channels}
    fractions = dict.fromkeys(used_channels, (1 - SET_SIZE_BUDGET_FRACTION) / max(len(used_channels), 1))
    return [
        replace(
            statistic,
            falling_weight=statistic.falling_weight * fractions.get(statistic.channel, 0.0),
            rising_weight=statistic.rising_weight * fractions.get(statistic.channel, 0.0),
        )
        for statistic in statistics
    ]
