"""The terminal output of `sysuq spec` and `sysuq check`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.table import Column

from sysuq_ros.analysis.contract import Contract, ContractCheck
from sysuq_ros.analysis.failure_probability import FailureBin, ProbabilityBounds, Specification
from sysuq_ros.cli.console import format_table
from sysuq_ros.reports.formatting import format_number, format_percent
from sysuq_ros.reports.verdicts import VERDICT_LABELS

if TYPE_CHECKING:
    from sysuq_ros.evaluation.contracts import TrackerCheck
    from sysuq_ros.metrics.confidence_intervals import Verdict

BLOCKED_PASS_TEXT = "The bound meets alpha, but the inputs failed a check, so it cannot pass: see the notes above."


def format_specification(result: Specification, unit_name: str) -> str:
    """Return the table P(C > c | l, z), the bounds and the verdict. `unit_name` names the independent units."""
    lines = [
        _format_bins(result.bins),
        "Each row gives the failure probability in one bin of l, with a one-sided confidence bound on either side; any "
        "other bin is unknown. 'Max P(l|z)' is the most probability that the bin can take, as measured.\n",
        f"P(cost > {result.threshold:g}) is {format_number(result.probability)}, and at "
        f"{format_percent(result.confidence)} confidence at most {result.upper_bound:.3f}, "
        f"from {result.units:,} independent {unit_name}.",
    ]
    if unit_name != "rows":
        lines.append(f"If the rows were independent, the bound would be {result.rows.upper_bound:.3f}.")
    if result.largest_shift is not None:
        assured = "none" if result.assured_shift is None else f"{result.assured_shift:.3f}"
        lines.append(
            f"P(l|z) may shift by {result.largest_shift:.3f} in total variation as measured, "
            f"and by {assured} within the bound."
        )
    if result.verdict == "undecided":
        lines.append(_describe_required_data(result, unit_name))
    return "\n".join([*lines, _format_verdict(result.verdict, result.alpha)])


def format_table_check(check: ContractCheck, contract: Contract) -> str:
    lines = [
        f"By the contract's table, P(cost > {contract.threshold:g}) is {format_number(check.probability)}, "
        f"with a confidence interval of {_format_bounds(check.predicted)}."
    ]
    if check.unknown_share:
        lines.append(
            f"{format_percent(check.unknown_share)} of the rows are in bins that the table lacks, and count as failing."
        )
    if check.measured:
        lines.append(f"By the measured costs, the interval is {_format_bounds(check.measured)}.")
        lines.append(
            f"The assumption that the table still applies is {check.assumption} (p = {check.assumption_p_value:.2g})."
        )
    else:
        lines.append("There are no costs, so the assumption that the table still applies is untested. It can be false.")
    return "\n".join([*lines, _format_verdict(check.verdict, contract.alpha)])


def format_tracker_check(check: "TrackerCheck", contract: Contract) -> str:
    estimate = f"P(cost > {contract.threshold:g}) is {format_number(check.probability)}"
    if measured := check.measured:
        lines = [
            f"Over the objects and the false tracks, {estimate}. The confidence interval of that pooled value is "
            f"{_format_bounds(measured)}, from {measured.units:,} independent recordings."
        ]
        if check.more_units:
            lines.append(f"About {check.more_units:,} more recordings would decide it.")
        if check.verdict == "undecided" and measured.upper_bound < contract.alpha:
            lines.append(BLOCKED_PASS_TEXT)
    else:
        lines = [
            f"By the contract's table, {estimate}.",
            "Without labels, missed objects cannot be measured, so it cannot pass: label these recordings.",
        ]
    return "\n".join([*lines, _format_verdict(check.verdict, contract.alpha)])


def _describe_required_data(result: Specification, unit_name: str) -> str:
    if not result.lower_bound < result.alpha <= result.upper_bound:
        return BLOCKED_PASS_TEXT
    if result.more_units:
        return f"About {result.more_units:,} more {unit_name} would decide it."
    if result.units < 2:
        return f"A verdict needs at least two {unit_name}."
    return f"More {unit_name} from the same distribution would not decide it."


def _format_bounds(bounds: ProbabilityBounds) -> str:
    return f"{bounds.lower_bound:.3f} to {bounds.upper_bound:.3f}"


def _format_verdict(verdict: "Verdict", alpha: float) -> str:
    return f"Verdict for alpha = {alpha:g}: {VERDICT_LABELS[verdict]}"


def _format_bins(bins: Sequence[FailureBin]) -> str:
    """Return one row per bin, without the columns that are empty."""
    columns = {
        "z": [row.z for row in bins],
        "l": [", ".join(f"{component:g}" for component in row.level) for row in bins],
        "Rows": [str(row.count) for row in bins],
        "Failures": [str(row.failures) for row in bins],
        "P(C > c)": [format_number(row.probability) for row in bins],
        "Interval": [f"{row.lower_bound:.3f} to {row.upper_bound:.3f}" for row in bins],
        "P(l|z)": [format_number(row.share) for row in bins],
        "Max P(l|z)": [format_number(row.largest_share) for row in bins],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    return format_table([Column(heading, justify="right") for heading in columns], zip(*columns.values(), strict=True))
