"""The results of the EuroSAT study. Field names are the keys of results.json and the columns of table.csv."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CaseRow:
    """One network under one noise, at one error rate: Table I of Bhattacharjee and Jung (2024), and the alarm delay."""

    noise: str
    severity: int
    accuracy: float
    entropy: float  # the mean normalised entropy
    scaled_entropy: float  # the same after temperature scaling
    delay_with_images: int | None  # the median frame count until the alarm; None without an alarm
    delay_from_scores: int | None
    error_rate: float
    threshold: float
    set_size: float
    mapie_set_size: float
    coverage: float


@dataclass(frozen=True, repr=False)
class EurosatResults:
    networks: dict[str, list[CaseRow]]
