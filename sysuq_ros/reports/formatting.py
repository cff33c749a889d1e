"""Formatting of numbers and names for HTML pages and the terminal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sysuq_ros.evaluation.settings import EvaluationSettings

MIN_INTEGER_METRIC = 10  # from this magnitude on, a metric is formatted without decimals
MAX_LISTED_NAME_COUNT = 5


def format_number(value: float | None, decimals: int = 3) -> str:
    return "n/a" if value is None else f"{round(value, decimals) + 0.0:.{decimals}f}"  # adding 0.0 turns -0.0 into 0.0


def format_percent(fraction: float | None) -> str:
    """Format `fraction` with one decimal, without rounding a value inside (0, 1) to 0% or 100%."""
    if fraction is None:
        return "n/a"
    if 0 < fraction < 0.0005:
        return "under 0.1%"
    if 0.9995 <= fraction < 1 - 1e-9:
        return "over 99.9%"
    return f"{100 * fraction:.1f}".removesuffix(".0") + "%"


def format_range(limits: tuple[float, float]) -> str:
    lower, upper = limits
    return f"{lower:g} to {upper:g}"


def format_metric(value: float | None) -> str:
    """Format a small `value`, such as a fraction, with three decimals, and a large one as an integer."""
    return format_number(value) if value is None or abs(value) < MIN_INTEGER_METRIC else f"{value:,.0f}"


def format_hourly_rate(rate: float | None) -> str:
    return "0" if rate == 0 else format_metric(rate)


def format_interval(bounds: tuple[float | None, float | None]) -> str:
    """Format a confidence interval, in which None is an unbounded side."""
    lower, upper = bounds
    if lower is None:
        return "unbounded" if upper is None else f"up to {format_metric(upper)}"
    if upper is None:
        return f"{format_metric(lower)} or more"
    return f"{format_metric(lower)} to {format_metric(upper)}"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_names(names: Sequence[str], max_count: int = MAX_LISTED_NAME_COUNT) -> str:
    """Join the first `max_count` of `names`, and count the others."""
    omitted_count = len(names) - max_count
    return ", ".join(names[:max_count]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def format_tracker_name(name: str, settings: EvaluationSettings) -> str:
    """Capitalise `name` if it is a built-in tracker. The name of a custom tracker stays as the user typed it."""
    return name.capitalize() if name in (*settings.designs, *settings.fitted) else name
