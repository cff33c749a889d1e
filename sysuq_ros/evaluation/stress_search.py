"""The stress test: for each perturbation, find the mildest amount that breaks the system.

The search assumes that harm grows with the amount. A coarse search bisects the severity levels on an eighth of the
frames. Full passes then start from its estimate, and two usually suffice. All perturbations take each step together,
so that the images are read once for all of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf, isfinite
from typing import Literal

import numpy as np

from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.evaluation.scoring import Scorer
from sysuq_ros.evaluation.settings import EvaluationSettings, RobustnessSettings, SweepAxis
from sysuq_ros.evaluation.stress_probe import PerturbationEffect, StressProbe, StressTarget
from sysuq_ros.perturbations.perturbation_type import REFERENCE_WIDTH_PX, PerturbationType
from sysuq_ros.perturbations.schedule import PerturbationChain, PerturbationStep


@dataclass(frozen=True)
class BreakingPoint:
    """The result for one perturbation. If a requirement is violated on unperturbed images, `halves_at` is searched."""

    unit: str
    criterion: Literal["requirements", "halving"]
    breaks_at: float | None  # None if no amount in the perturbation's range breaks the system
    halves_at: float | None  # the amount that halves the detections; None if the criterion is the requirements
    holds_at: float | None  # the most severe amount before the breaking point that had a full pass
    other_way: float | None  # the approximate breaking point in the opposite direction, if there is one
    severity: float | None  # of `amount`, where 1 is mild and 5 is severe
    broken: list[str]  # the violated requirements
    kept: float | None  # the retention rate; this and the next two are measured at `amount`
    hazard_share: float | None
    flagged: float | None  # the fraction of recordings with an alarm
    flagged_before: float | None  # the same at `holds_at`
    flagged_clean: float | None  # the same on unperturbed images

    @property
    def amount(self) -> float | None:
        """The amount that the search found."""
        return self.halves_at if self.criterion == "halving" else self.breaks_at

    @property
    def warning(self) -> str | None:
        """Whether the monitor raises its alarm in time. An alarm that is always active warns of nothing."""
        if self.flagged is None:
            return None
        if self.flagged_clean:
            return "its alarm is also active on unperturbed images"
        if self.flagged_before == 1:
            return "before it"
        if self.flagged == 1:
            return "at it"
        return f"only in {self.flagged:.0%} of the recordings" if self.flagged else "no"


StressResults = dict[str, BreakingPoint]


@dataclass(frozen=True)
class SeverityLevels:
    """The amounts of one perturbation in one direction, from mild to its limit. They include those of its sweep."""

    perturbation_type: PerturbationType
    amounts: list[float]
    grid_step: float  # of the sweep
    seed: int

    def build_chain(self, level_index: int) -> PerturbationChain:
        return (PerturbationStep(self.perturbation_type, self.amounts[level_index], self.seed),)

    def get_amount(self, level_index: int) -> float | None:
        """Return the amount, or None for an index outside the levels."""
        return self.amounts[level_index] if 0 <= level_index < len(self.amounts) else None


@dataclass
class Bracket:
    """The level indices between which the breaking point lies."""

    last_holding: int  # -1 if no level is known to hold
    first_breaking: int  # the number of levels if none is known to break the system

    @property
    def width(self) -> int:
        return self.first_breaking - self.last_holding

    def narrow(self, level_index: int, is_breaking: bool) -> None:
        if not self.last_holding < level_index < self.first_breaking:
            return
        if is_breaking:
            self.first_breaking = level_index
        else:
            self.last_holding = level_index


@dataclass
class LevelSearch:
    """The state of the search over one list of severity levels."""

    levels: SeverityLevels
    estimated: Bracket  # from the coarse search
    measured: Bracket  # from full passes
    effects: dict[int, PerturbationEffect] = field(default_factory=dict)  # of the full passes, by level index

    @classmethod
    def from_levels(cls, levels: SeverityLevels) -> "LevelSearch":
        return cls(levels, Bracket(-1, len(levels.amounts)), Bracket(-1, len(levels.amounts)))

    @property
    def is_converged(self) -> bool:
        """Whether the breaking point is known to one level or, after two full passes, to one step of the sweep."""
        if self.measured.width == 1:
            return True
        breaking_amount = self.levels.get_amount(self.measured.first_breaking)
        if len(self.effects) < 2 or breaking_amount is None:
            return False
        holding_amount = self.levels.amounts[max(self.measured.last_holding, 0)]
        return self.measured.width == 2 or abs(breaking_amount - holding_amount) <= self.levels.grid_step * (1 + 1e-9)

    @property
    def breaking_amount(self) -> float | None:
        """The measured breaking point once the search has converged, and until then the estimated one."""
        return self.levels.get_amount((self.measured if self.is_converged else self.estimated).first_breaking)

    @property
    def severity(self) -> float:
        amount = self.breaking_amount
        return inf if amount is None else compute_severity(self.levels.perturbation_type, amount)

    def select_next_level(self) -> int:
        """Return the estimated level, and then levels at growing strides from it, up to the bracket's middle."""
        last_holding, first_breaking = self.measured.last_holding, self.measured.first_breaking
        estimate = min(self.estimated.first_breaking, len(self.levels.amounts) - 1)
        if last_holding < estimate < first_breaking:
            return estimate
        max_stride = self.measured.width // 2
        if estimate >= first_breaking:
            return first_breaking - min(1 + estimate - first_breaking, max_stride)
        return last_holding + min(1 + last_holding - estimate, max_stride)


def run_stress_test(
    perturbation_types: Sequence[PerturbationType],
    targets: Sequence[StressTarget],
    settings: EvaluationSettings,
    dataset: Dataset,
    scorer: Scorer,
) -> StressResults:
    """Return each perturbation's breaking point, the most harmful first.

    The result is empty without a model, or if the model makes no detection that it could lose.
    """
    if not perturbation_types or dataset.model is None:
        return {}
    probe = StressProbe(targets, settings, dataset, scorer)
    if probe.uses_halving and probe.unperturbed_effect.retention_rate is None:
        return {}
    image_width_px, _ = dataset.provenance.resolution or (REFERENCE_WIDTH_PX, 0)
    levels = [build_severity_levels(item, image_width_px, settings.robustness) for item in perturbation_types]
    ranked = sorted(find_breaking_points(levels, probe), key=lambda searches: searches[0].severity)
    return {searches[0].levels.perturbation_type.name: _summarize_searches(searches, probe) for searches in ranked}


def get_identity_amount(perturbation_type: PerturbationType) -> float:
    """Return the neutral amount or, without one, the upper limit: more photons or higher quality is milder."""
    return perturbation_type.limits[1] if perturbation_type.neutral is None else perturbation_type.neutral


def build_severity_levels(
    perturbation_type: PerturbationType, image_width_px: int, settings: RobustnessSettings
) -> list[SeverityLevels]:
    """Return the levels for each direction from the identity amount: two for brightness, one for most others."""
    identity = get_identity_amount(perturbation_type)
    is_swept = settings.sweep and settings.perturbation.name == perturbation_type.name
    sweep_amounts = (settings if is_swept else SweepAxis(perturbation=perturbation_type)).build_amounts()
    trial_amounts = np.array(
        [float(f"{amount:.2g}") for amount in perturbation_type.scale_trial_amounts(image_width_px)]
    )
    trial_amounts = trial_amounts.clip(*perturbation_type.limits)
    directions = []
    for limit in (limit for limit in perturbation_type.limits if limit != identity):
        sign = np.sign(limit - identity)
        swept, trials = (
            np.unique(amounts[sign * (amounts - identity) > 0]) for amounts in (sweep_amounts, trial_amounts)
        )
        swept_distances = np.abs(swept - identity)
        lower = trials[np.abs(trials - identity) < swept_distances.min(initial=np.inf)][::2]
        higher = trials[np.abs(trials - identity) > swept_distances.max()] if len(swept) else trials[:0]
        amounts = {*lower.tolist(), *swept.tolist(), *higher.tolist(), float(limit)}
        by_distance = sorted(amounts, key=lambda amount: abs(amount - identity))
        grid_step = float(np.diff(sweep_amounts).max())
        directions.append(SeverityLevels(perturbation_type, by_distance, grid_step, settings.seed))
    return directions


def compute_severity(perturbation_type: PerturbationType, amount: float) -> float:
    """Return `amount` on the perturbation's severity scale of 1 to 5, extrapolated beyond either end."""

    def compute_distance(value: float) -> float:
        if perturbation_type.neutral is None:
            return abs(1 / value - 1 / get_identity_amount(perturbation_type))
        return abs(value - perturbation_type.neutral)

    scale = [0.0, *map(compute_distance, perturbation_type.severities)]
    distance = compute_distance(amount)
    return float(np.interp(distance, scale, range(len(scale))) * max(distance / scale[-1], 1))


def find_breaking_points(levels: Sequence[Sequence[SeverityLevels]], probe: StressProbe) -> list[list[LevelSearch]]:
    """Search each perturbation's directions, and return them with the mildest breaking point first.

    That one has converged. The opposite direction may have only an estimate.
    """
    by_perturbation = [list(map(LevelSearch.from_levels, directions)) for directions in levels]
    searches = [search for directions in by_perturbation for search in directions]
    already_inferred = [
        (search, level_index)
        for search in searches
        for level_index in range(len(search.levels.amounts))
        if probe.is_inferred(search.levels.build_chain(level_index))
    ]
    _run_full_pass(already_inferred, probe)
    for search in searches:
        search.estimated = Bracket(search.measured.last_holding, search.measured.first_breaking)
    while pending := [search for search in searches if search.estimated.width > 1 and not search.is_converged]:
        steps = [(search, (search.estimated.last_holding + search.estimated.first_breaking) // 2) for search in pending]
        effects = probe.estimate_effects([search.levels.build_chain(level_index) for search, level_index in steps])
        for (search, level_index), effect in zip(steps, effects, strict=True):
            search.estimated.narrow(level_index, probe.is_breaking(effect))
    while pending := list(filter(None, map(_select_pending_search, by_perturbation))):
        _run_full_pass([(search, search.select_next_level()) for search in pending], probe)
    return [
        sorted(directions, key=lambda search: (search.severity, not search.is_converged))
        for directions in by_perturbation
    ]


def _select_pending_search(directions: Sequence[LevelSearch]) -> LevelSearch | None:
    """Return the direction that needs a full pass. Reporting no breaking point takes one in every direction."""
    min_severity = min(search.severity for search in directions)
    candidates = [search for search in directions if search.severity == min_severity]
    if min_severity < inf and any(search.is_converged for search in candidates):
        return None
    return next((search for search in candidates if not search.is_converged), None)


def _run_full_pass(steps: Sequence[tuple[LevelSearch, int]], probe: StressProbe) -> None:
    if not steps:
        return
    effects = probe.measure_effects([search.levels.build_chain(level_index) for search, level_index in steps])
    for (search, level_index), effect in zip(steps, effects, strict=True):
        search.effects[level_index] = effect
        search.measured.narrow(level_index, probe.is_breaking(effect))


def _summarize_searches(directions: Sequence[LevelSearch], probe: StressProbe) -> BreakingPoint:
    search, *opposite = directions
    perturbation_type = search.levels.perturbation_type
    amount = search.levels.get_amount(search.measured.first_breaking)
    breaking_effect = search.effects.get(search.measured.first_breaking)
    holding_effect = search.effects.get(search.measured.last_holding)
    return BreakingPoint(
        unit=perturbation_type.unit,
        criterion="halving" if probe.uses_halving else "requirements",
        breaks_at=get_identity_amount(perturbation_type) if probe.unperturbed_violations else amount,
        halves_at=amount if probe.uses_halving else None,
        holds_at=search.levels.get_amount(search.measured.last_holding),
        other_way=opposite[0].breaking_amount if opposite else None,
        severity=search.severity if isfinite(search.severity) else None,
        broken=probe.unperturbed_violations or (probe.find_violations(breaking_effect) if breaking_effect else []),
        kept=breaking_effect.retention_rate if breaking_effect else None,
        hazard_share=breaking_effect.hazard_rate if breaking_effect else None,
        flagged=breaking_effect.alarm_rate if breaking_effect else None,
        flagged_before=holding_effect.alarm_rate if holding_effect else None,
        flagged_clean=probe.unperturbed_effect.alarm_rate,
    )
