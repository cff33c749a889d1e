"""The `recommendation` section of results.json: the best built-in tracker, and whether its lead is significant."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import isfinite

from sysuq_ros.evaluation.metric_registry import MetricContext, MetricInputs, estimate_metric
from sysuq_ros.metrics.confidence_intervals import MetricEstimate, Verdict, to_finite_or_none

MIN_INACTIVE_MISS_RATE = 0.9  # a tracker with this miss rate or more reports almost nothing
REQUIREMENTS_REASON = "is the only one that meets every requirement as measured"
ADVISORY_REASON = "has the best trade-off between occupied time alerted and clear time under alert"
HOTA_REASON = "has the highest HOTA"


@dataclass(frozen=True)
class TrackerCandidate:
    metric_inputs: Sequence[MetricInputs]
    meets_requirements: bool  # by the point estimates
    verdict: Verdict


@dataclass(frozen=True)
class Recommendation:
    design: str  # the first tracker of `ranking`
    ranking: list[str]
    reason: str | None  # for ranking above the second; None if it is the only tracker, is tied, or is in `silent`
    criteria: list[str]
    clear_winner: bool
    merit: str  # the name of the objective that ranks the trackers
    merits: dict[str, float]  # its value for each tracker
    lead: tuple[float | None, float | None] | None  # the paired interval of the first objective minus the second
    silent: list[str]  # trackers with a miss rate of MIN_INACTIVE_MISS_RATE or more, which rank last


def recommend_tracker(
    candidates: Mapping[str, TrackerCandidate], context: MetricContext, confidence: float
) -> Recommendation:
    """Rank `candidates` by whether they report objects, whether they meet the requirements, and by the objective.

    The objective is the advisory's if every candidate has one, and otherwise HOTA.
    """
    inputs = {name: candidate.metric_inputs for name, candidate in candidates.items()}
    objectives = {
        name: objective for name in candidates if (objective := _estimate_advisory_objective(inputs[name], context))
    }
    uses_advisory = len(objectives) == len(candidates)
    if not uses_advisory:
        objectives = {name: estimate_metric("hota", inputs[name], context) for name in candidates}
    objective_values = {name: objective.value or 0.0 for name, objective in objectives.items()}
    miss_rates = {name: estimate_metric("miss_rate", inputs[name], context).value or 0.0 for name in candidates}
    inactive_trackers = [name for name, rate in miss_rates.items() if rate >= MIN_INACTIVE_MISS_RATE]

    def get_sort_key(name: str) -> tuple[bool, bool, float]:
        if name in inactive_trackers:
            return False, False, -miss_rates[name]
        return True, candidates[name].meets_requirements, objective_values[name]

    best, *others = sorted(candidates, key=get_sort_key, reverse=True)
    objective_reason = ADVISORY_REASON if uses_advisory else HOTA_REASON
    result = Recommendation(
        design=best,
        ranking=[best, *others],
        reason=None,
        criteria=["reports objects at all", "meets every requirement as measured", objective_reason],
        clear_winner=False,
        merit="the fraction of occupied time alerted minus that of clear time under alert" if uses_advisory else "HOTA",
        merits=objective_values,
        lead=None,
        silent=inactive_trackers,
    )
    if not others or best in inactive_trackers:
        return result
    second = others[0]
    lower, upper = (objectives[best] - objectives[second]).compute_bounds((1 - confidence) / 2)
    max_lead = 2.0 if uses_advisory else 1.0  # the advisory's objective is from -1 to 1, and HOTA from 0 to 1
    lower, upper = (min(max(bound, -max_lead), max_lead) if isfinite(bound) else bound for bound in (lower, upper))
    result = replace(result, lead=(to_finite_or_none(lower), to_finite_or_none(upper)), clear_winner=lower > 0)
    if second in inactive_trackers:
        return replace(result, reason="is the only one that reports objects", clear_winner=True)
    if candidates[best].meets_requirements and not candidates[second].meets_requirements:
        is_decided = (candidates[best].verdict, candidates[second].verdict) == ("holds", "fails")
        return replace(result, reason=REQUIREMENTS_REASON, clear_winner=lower > 0 or is_decided)
    if get_sort_key(best) == get_sort_key(second):
        return result
    if any(objective_values[name] > objective_values[best] for name in others):
        return replace(result, reason=f"{objective_reason}, among those not ruled out")
    return replace(result, reason=objective_reason)


def _estimate_advisory_objective(recordings: Sequence[MetricInputs], context: MetricContext) -> MetricEstimate | None:
    """Estimate alerted_share - false_alert_share, or return None without both occupied and clear time.

    It is 0 both for an advisory that never alerts and for one that always does.
    """
    if not all(recording.advisory for recording in recordings):
        return None
    alerted = estimate_metric("alerted_share", recordings, context)
    objective = alerted - estimate_metric("false_alert_share", recordings, context)
    return None if objective.value is None else objective
