"""The `requirements` section of results.json: which requirements apply, their verdicts, and the operating range."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.errors import InputError, suggest_choice
from sysuq_ros.evaluation.metric_registry import MaximumEstimate, MetricContext, MetricInputs
from sysuq_ros.evaluation.requirements import Requirement
from sysuq_ros.evaluation.settings import CostThresholds, RobustnessSettings, SpecificationSettings
from sysuq_ros.metrics.confidence_intervals import Bounds, MetricEstimate, Verdict, combine_verdicts, to_finite_or_none
from sysuq_ros.perturbations.schedule import UNPERTURBED, PerturbationChain

AmountRange = tuple[float, float]  # of a perturbation, with both ends included


def resolve_requirements(
    requirements: Sequence[Requirement],
    thresholds: CostThresholds,
    *,
    has_tracking: bool,
    has_zone: bool,
    class_names: Sequence[str],
    tracker_names: Sequence[str],
) -> list[Requirement]:
    """Return `requirements` with canonical class and tracker names, or if there are none, the limits of `thresholds`.

    A requirement that the inputs cannot measure raises InputError, so call this before inference.
    """
    defaults = {
        name: Requirement(
            name, None, limit, source="the paper's" if limit == getattr(CostThresholds(), name) else "yours"
        )
        for name, limit in thresholds
    }
    miss_requirement = defaults["miss_rate"]
    if not has_tracking:
        miss_requirement = replace(miss_requirement, metric="recall", limit=round(1 - miss_requirement.limit, 9))
    if not requirements:
        return list(defaults.values()) if has_tracking else [miss_requirement]
    resolved = []
    for requirement in requirements:
        definition = requirement.definition
        if definition.needs_zone and not has_zone:
            raise InputError(
                f"the requirement {requirement} needs a zone: add `zones` to a study, or require false_tracks_per_hour"
            )
        if requirement.metric == "dece" and requirement.subject:
            raise InputError(
                f"dece is measured over all classes: write the requirement without '{requirement.subject}'"
            )
        resolved.append(_resolve_subject(requirement, class_names if definition.is_detector_metric else tracker_names))
    return _add_miss_requirements(list(dict.fromkeys(resolved)), miss_requirement)


def _resolve_subject(requirement: Requirement, names: Sequence[str]) -> Requirement:
    if requirement.subject is None:
        return requirement
    canonical_names = {name.lower(): name for name in names}
    if requirement.subject.lower() not in canonical_names:
        expected = (
            "class with labelled objects" if requirement.definition.is_detector_metric else "tracker of this study"
        )
        hint = suggest_choice(requirement.subject, canonical_names) if names else f"write only {requirement.metric}"
        raise InputError(f"in the requirement {requirement}, '{requirement.subject}' is not a {expected}: {hint}")
    return replace(requirement, subject=canonical_names[requirement.subject.lower()])


def _add_miss_requirements(requirements: Sequence[Requirement], default: Requirement) -> list[Requirement]:
    """Append `default` for each subject that has no effective limit on misses.

    Otherwise a system without output would pass, because it meets every limit on false positives.
    """
    miss_requirements = [
        requirement
        for requirement in requirements
        if requirement.definition.penalizes_misses and not requirement.is_met_by(requirement.definition.no_output_value)
    ]
    subjects = _list_tracker_subjects(requirements)
    covered_subjects = _list_tracker_subjects(miss_requirements)
    uncovered_subjects = [subject for subject in subjects if subject not in covered_subjects]
    if not subjects and not miss_requirements:
        uncovered_subjects = [None]
    return [*requirements, *(replace(default, subject=subject) for subject in uncovered_subjects)]


def _list_tracker_subjects(requirements: Sequence[Requirement]) -> list[str | None]:
    subjects = (requirement.subject for requirement in requirements if not requirement.definition.is_detector_metric)
    return list(dict.fromkeys(subjects))


@dataclass(frozen=True)
class RequirementResult:
    name: str
    title: str
    tracker: str | None  # None for a detector metric
    sign: str
    limit: float
    source: str  # of the limit
    measured: float | None  # None if the metric is undefined on these recordings
    bound: float | None  # on the worse side; None if it is infinite
    interval: tuple[float | None, float | None]
    verdict: Verdict
    recordings_to_decide: int | None  # the estimated total, if the verdict is undecided and more would decide it
    met: bool | None  # by the point estimate
    meaning: str
    where: str | None = None  # the conditions that select the boxes; `name` ends with them too

    @property
    def label(self) -> str:
        return _format_label(self.title, self.sign, self.limit, self.where)


@dataclass(frozen=True)
class SweptRequirement:
    """One requirement's point estimate at each sample of the sweep."""

    label: str
    measured: list[float | None]  # None where the metric is undefined, or the tracker's command failed
    met: list[bool]
    met_unperturbed: bool


def _format_label(title: str, sign: str, limit: float, where: object) -> str:
    return f"{title} {sign} {limit:g}" + (f" where {where}" if where else "")


def _get_title(requirement: Requirement) -> str:
    definition = requirement.definition
    has_class = definition.is_detector_metric and requirement.subject
    return f"{definition.title} of {requirement.subject}" if has_class else definition.title


@dataclass(frozen=True)
class RequirementChecker:
    """Checks the requirements on one tracker and its detector."""

    requirements: Sequence[Requirement]
    tracker: str
    threshold: float  # the specification's cost threshold c
    significance_level: float
    # The number of trackers from which this one may be selected on the same data, for the Bonferroni correction.
    comparison_count: int = 1

    def estimate_metric(
        self, requirement: Requirement, recordings: Sequence[MetricInputs]
    ) -> MetricEstimate | MaximumEstimate:
        class_name = requirement.subject if requirement.definition.is_detector_metric else None
        if key := requirement.subset_key:
            recordings = [replace(item.subsets[key], unit=item.unit) for item in recordings if key in item.subsets]
            if not recordings:
                return MetricEstimate.from_ratio([], [], requirement.definition.scale)
        return requirement.definition.estimate(recordings, MetricContext(self.threshold, class_name))

    def check_requirement(self, requirement: Requirement, recordings: Sequence[MetricInputs]) -> RequirementResult:
        return self.check_estimate(requirement, self.estimate_metric(requirement, recordings), len(recordings))

    def check_estimate(
        self, requirement: Requirement, estimate: MetricEstimate | MaximumEstimate, recording_count: int
    ) -> RequirementResult:
        definition = requirement.definition
        lower, upper = self._compute_bounds(requirement, estimate)
        verdict = self._compute_estimate_verdict(requirement, estimate)
        is_met = None if estimate.value is None else requirement.is_met_by(estimate.value)
        required_count = None
        if verdict == "undecided" and is_met is not None:
            required_count = estimate.estimate_required_units(
                lambda bounds: requirement.compute_verdict(bounds) != "undecided",
                self.significance_level / self.comparison_count if is_met else self.significance_level,
            )
        return RequirementResult(
            name=requirement.name,
            title=_get_title(requirement),
            tracker=None if definition.is_detector_metric else self.tracker,
            sign=requirement.sign,
            limit=requirement.limit,
            source=requirement.source,
            measured=estimate.value,
            bound=to_finite_or_none(lower if definition.higher_is_better else upper),
            interval=(to_finite_or_none(lower), to_finite_or_none(upper)),
            verdict=verdict,
            # Recordings with zero weight in the metric are assumed to keep their proportion.
            recordings_to_decide=required_count and ceil(required_count * recording_count / estimate.unit_count),
            met=is_met,
            meaning=definition.description,
            where=str(requirement.where) if requirement.where else None,
        )

    def compute_verdict(self, recordings: Sequence[MetricInputs]) -> Verdict:
        """Return the worst verdict of the requirements."""
        return combine_verdicts(
            self._compute_estimate_verdict(requirement, self.estimate_metric(requirement, recordings))
            for requirement in self.requirements
        )

    def is_met_by_estimates(self, recordings: Sequence[MetricInputs]) -> bool:
        """Return whether the point estimates meet every requirement."""
        return all(
            (value := self.estimate_metric(requirement, recordings).value) is not None and requirement.is_met_by(value)
            for requirement in self.requirements
        )

    def measure_sweep(
        self, unperturbed: Sequence[MetricInputs], samples: Sequence[Sequence[MetricInputs] | None]
    ) -> list[SweptRequirement]:
        """Return each requirement's point estimates on `samples`, of which one is None if the tracker failed there."""
        results = []
        for requirement in self.requirements:
            values = [
                self.estimate_metric(requirement, inputs).value if inputs else None
                for inputs in (unperturbed, *samples)
            ]
            label = _format_label(_get_title(requirement), requirement.sign, requirement.limit, requirement.where)
            is_met = [value is not None and requirement.is_met_by(value) for value in values]
            results.append(SweptRequirement(label, values[1:], is_met[1:], is_met[0]))
        return results

    def _compute_estimate_verdict(
        self, requirement: Requirement, estimate: MetricEstimate | MaximumEstimate
    ) -> Verdict:
        if estimate.value is None or (estimate.unit_count < 2 and isinstance(estimate, MetricEstimate)):
            return "undecided"
        return requirement.compute_verdict(self._compute_bounds(requirement, estimate))

    def _compute_bounds(self, requirement: Requirement, estimate: MetricEstimate | MaximumEstimate) -> Bounds:
        """Return the bounds. If the tracker may be selected among others, the one that decides a pass is corrected."""
        lower, upper = estimate.compute_bounds(self.significance_level)
        if self.comparison_count == 1 or requirement.definition.is_detector_metric or requirement.subject:
            return lower, upper
        corrected_lower, corrected_upper = estimate.compute_bounds(self.significance_level / self.comparison_count)
        return (corrected_lower, upper) if requirement.definition.higher_is_better else (lower, corrected_upper)


class RequirementSuite:
    """Assigns the requirements of an evaluation to its trackers.

    A requirement that names no tracker applies to each of `custom_trackers` (the user's and tuned ones), or if there
    are none, to the recommended tracker.
    """

    def __init__(
        self,
        requirements: Sequence[Requirement],
        settings: SpecificationSettings,
        builtin_trackers: Sequence[str],
        custom_trackers: Sequence[str],
    ) -> None:
        self._requirements = requirements
        self._settings = settings
        self._builtin_count = len(builtin_trackers)
        self._custom_trackers = custom_trackers

    def create_checker(self, tracker: str) -> RequirementChecker:
        requirements = [
            requirement
            for requirement in self._requirements
            if requirement.definition.is_detector_metric or requirement.subject in (None, tracker)
        ]
        comparison_count = 1 if tracker in self._custom_trackers else self._builtin_count
        settings = self._settings
        return RequirementChecker(requirements, tracker, settings.threshold, 1 - settings.confidence, comparison_count)

    def check_requirements(
        self, inputs_by_tracker: Mapping[str, Sequence[MetricInputs]], recommended_tracker: str
    ) -> list[RequirementResult]:
        """Check each requirement on the unperturbed inputs of the trackers that it applies to."""
        results = []
        default_trackers = self._custom_trackers or [recommended_tracker]
        for requirement in self._requirements:
            if requirement.definition.is_detector_metric:
                trackers = default_trackers[:1]
            else:
                trackers = [requirement.subject] if requirement.subject else default_trackers
            for tracker in trackers:
                if tracker not in inputs_by_tracker:
                    raise InputError(
                        f"the requirement {requirement} needs the tracker {tracker}, which could not be fitted: "
                        "add labelled recordings"
                    )
                results.append(self.create_checker(tracker).check_requirement(requirement, inputs_by_tracker[tracker]))
        return results


def find_tolerated_samples(
    is_tolerated: Callable[[PerturbationChain], bool], settings: RobustnessSettings
) -> list[bool]:
    """Mark the sweep's samples that are connected to the unperturbed image by samples that satisfy `is_tolerated`."""
    chains = settings.build_perturbation_chains()
    axes = settings.get_axes()
    origin = tuple(_find_identity_index(axis.build_amounts(), axis.perturbation.neutral) for axis in axes)
    if None in origin or not is_tolerated(UNPERTURBED):
        return [False] * len(chains)
    from scipy.ndimage import label

    shape = [len(axis.build_amounts()) for axis in axes]
    components, _ = label(np.reshape([is_tolerated(chain) for chain in chains], shape))
    return ((components == components[origin]) & (components[origin] > 0)).ravel().tolist()


def _find_identity_index(amounts: FloatArray, identity_amount: float | None) -> int | None:
    """Return the index of the amount that leaves the image unchanged, or None if `amounts` excludes it."""
    if identity_amount is None:  # the highest photon count or quality is the least severe
        return len(amounts) - 1
    return amounts.tolist().index(identity_amount) if identity_amount in amounts else None


def get_tolerated_range(tolerated: Sequence[bool], settings: RobustnessSettings) -> AmountRange | None:
    """Return the first and the last tolerated amount, or None if there is none or the sweep has two axes."""
    if settings.second or not any(tolerated):
        return None
    amounts = settings.build_amounts()[list(tolerated)]
    return float(amounts[0]), float(amounts[-1])
