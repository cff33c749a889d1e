"""The headline of a report: its verdict on the requirements, and the reason for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from sysuq_ros.reports.formatting import format_percent

if TYPE_CHECKING:
    from sysuq_ros.evaluation.requirement_checks import RequirementResult
    from sysuq_ros.metrics.confidence_intervals import Verdict

VERDICT_LABELS: dict[Verdict, str] = {"holds": "Pass", "fails": "Fail", "undecided": "Not enough data"}


class Headline(NamedTuple):
    verdict: Verdict | None  # None if no requirement was checked
    label: str
    text: str

    def __str__(self) -> str:
        return f"{self.label}. {self.text}"


UNLABELLED_HEADLINE = Headline(
    None, "No verdict", "Without ground truth, nothing here shows that the detector passes, or how much it misses."
)


def build_headline(
    verdict: Verdict,
    subject: str,
    requirements: Sequence[RequirementResult],
    group_count: int,
    is_image_dataset: bool = False,
) -> Headline:
    """Explain the `verdict` on `subject`, a singular noun phrase such as "the detector with the tracker Naive"."""
    failed = [requirement for requirement in requirements if requirement.verdict == "fails"]
    undecided = [requirement for requirement in requirements if requirement.verdict == "undecided"]
    noun = "requirement" if any(item.source == "yours" for item in requirements) else "default requirement"
    if verdict == "holds":
        text = f"{subject} meets every {noun}."
    elif failed:
        text = f"{subject} violates {_list_violations(failed, requirements, noun)}."
    elif not undecided:
        text = f"The inputs failed a check, so {subject} cannot pass. Each warning names its fix."
    else:
        if violated := [requirement for requirement in undecided if requirement.met is False]:
            text = f"As measured, {subject} violates {_list_violations(violated, requirements, noun)}."
        elif unmeasured := [requirement.label for requirement in undecided if requirement.met is None]:
            text = f"For {subject}, there is nothing to measure for {'; '.join(dict.fromkeys(unmeasured))}."
        else:
            text = f"As measured, {subject} meets every {noun}, but that is not statistically significant."
        text += f" {_describe_required_data(undecided, group_count, is_image_dataset)}"
    return Headline(verdict, VERDICT_LABELS[verdict], text[0].upper() + text[1:])


def format_requirement(requirement: RequirementResult, requirements: Sequence[RequirementResult]) -> str:
    """Return the label of `requirement`, with its tracker if `requirements` apply to several."""
    has_several_trackers = len({item.tracker for item in requirements} - {None}) > 1
    return requirement.label + (f" ({requirement.tracker})" if has_several_trackers and requirement.tracker else "")


def describe_intervals(confidence: float, is_image_dataset: bool = False) -> str:
    """Return the sentences that explain the confidence interval of a requirement."""
    return (
        f"Each interval is for the value pooled over many {'images' if is_image_dataset else 'recordings'} like these; "
        f"a single one can be worse. Each end has {format_percent(confidence)} confidence, and a pass needs the whole "
        "interval within the limit."
    )


def describe_limit_source(requirements: Sequence[RequirementResult]) -> str:
    """Return a sentence that says whether the limits are the user's or the defaults."""
    defaults = [requirement for requirement in requirements if requirement.source != "yours"]
    if not defaults:
        return "These limits are yours."
    if len(defaults) < len(requirements):
        labels = "; ".join(dict.fromkeys(requirement.label for requirement in defaults))
        text = f"These limits are yours, except the default {labels}."
        is_miss_limit = all(requirement.name.endswith(("miss_rate", "recall")) for requirement in defaults)
        return f"{text} Without it, a system without any output would pass." if is_miss_limit else text
    return (
        "These are default limits, from Deglurkar et al. (2024), and set no exit status: give your own with `require=`."
    )


def _list_violations(
    violated: Sequence[RequirementResult], requirements: Sequence[RequirementResult], noun: str
) -> str:
    labels = (format_requirement(requirement, requirements) for requirement in violated)
    count = f"its {noun}" if len(requirements) == 1 else f"{len(violated)} of {len(requirements)} {noun}s"
    return f"{count}: {'; '.join(labels)}"


def _describe_required_data(undecided: Sequence[RequirementResult], group_count: int, is_image_dataset: bool) -> str:
    if group_count == 1:
        return "A confidence interval needs at least two independent recordings, and these inputs count as one."
    required_counts = [requirement.recordings_to_decide or 0 for requirement in undecided]
    if not all(required_counts):
        return f"These {'images' if is_image_dataset else 'recordings'} do not decide it."
    if is_image_dataset:
        return f"About {max(required_counts) / group_count:.1f} times as many images would decide it."
    return f"About {max(required_counts):,} recordings like these would decide it."
