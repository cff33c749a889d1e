"""A contract: the stored table P(C > c | l, z) of a system, against which a new upstream module is checked."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field
from scipy.special import ndtr

from sysuq_ros import __version__
from sysuq_ros.analysis.failure_probability import (
    Cell,
    Observations,
    ProbabilityBounds,
    compute_total_bounds,
    compute_total_estimate,
    evaluate_specification,
)
from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.serialization import JsonObject, read_versioned_json, write_versioned_json
from sysuq_ros.core.settings import Settings, validate_settings
from sysuq_ros.metrics.confidence_intervals import Verdict, combine_verdicts

FILE_TYPE = "contract"

# The scenarios z of a tracker's contract. Only TRACKED is observable onboard.
TRACKED = "tracked"
NEVER_CONFIRMED = "never confirmed"
NEVER_DETECTED = "never detected"  # such an object has no level l


class ContractTerm(Settings):
    z: str
    level: tuple[float, ...]
    count: int = Field(ge=1)
    failures: int = Field(ge=0)
    bounds: tuple[float, float]  # simultaneous over all terms, at half of the contract's significance level


@dataclass(frozen=True)
class ContractCheck:
    verdict: Verdict  # "holds" only if every applicable test holds
    probability: float | None  # predicted by the contract's table, in which an unknown bin counts as 1
    predicted: ProbabilityBounds
    unknown_share: float  # the fraction of the rows in bins that the contract lacks
    measured: ProbabilityBounds | None  # from the costs, if there are any
    assumption: str  # that the table still applies: "untested", "not contradicted" or "broken"
    assumption_p_value: float | None


class Contract(Settings):
    version: str = __version__  # of the package that created it
    threshold: float
    alpha: float = Field(gt=0, lt=1)
    confidence: float = Field(gt=0.5, lt=1)
    columns: tuple[str, ...]  # the names of the components of l
    widths: tuple[float, ...]  # their bin widths
    p_z: dict[str, float] | None
    design_effect: float = Field(ge=1)  # the number of rows equivalent to one independent row
    terms: tuple[ContractTerm, ...]
    system: dict[str, Any] | None = None  # a serialized TrackSystem, which derives l and costs from recordings

    @classmethod
    def from_observations(
        cls,
        observations: Observations,
        threshold: float,
        alpha: float,
        confidence: float,
        columns: tuple[str, ...],
        widths: tuple[float, ...],
        p_z: dict[str, float] | None,
        system: dict[str, Any] | None = None,
    ) -> "Contract":
        failures = observations.get_failures(threshold)
        rows_by_cell = dict(observations.iter_cells(widths))
        significance_level = (1 - confidence) / 2 / max(len(rows_by_cell), 1)
        terms = [
            ContractTerm(
                z=z,
                level=level,
                count=len(rows),
                failures=int(failures[rows].sum()),
                bounds=observations.estimate_rate(failures, rows).compute_bounds(significance_level),
            )
            for (z, level), rows in rows_by_cell.items()
        ]
        return cls(
            threshold=threshold,
            alpha=alpha,
            confidence=confidence,
            columns=columns,
            widths=widths,
            p_z=p_z,
            design_effect=_compute_design_effect(observations, failures, widths),
            terms=tuple(terms),
            system=system,
        )

    @classmethod
    def load(cls, path: Path) -> "Contract":
        return validate_settings(cls, read_versioned_json(path, FILE_TYPE, FORMAT_UPGRADES), path)

    def save(self, path: Path) -> None:
        write_versioned_json(path, FILE_TYPE, self.model_dump(mode="json"), upgrades=FORMAT_UPGRADES)

    def get_terms_by_cell(self) -> dict[Cell, ContractTerm]:
        return {(term.z, term.level): term for term in self.terms}

    def check(self, observations: Observations) -> ContractCheck:
        """Predict the failure probability of `observations` from the table. With costs, also measure it."""
        terms = self.get_terms_by_cell()
        significance_level = 1 - self.confidence
        row_count = len(observations)
        lower_bounds = np.zeros(row_count)
        estimates = np.ones(row_count)
        upper_bounds = np.ones(row_count)
        unknown_count = row_count
        for cell, rows in observations.iter_cells(self.widths):
            if term := terms.get(cell):
                lower_bounds[rows], upper_bounds[rows] = term.bounds
                estimates[rows] = term.failures / term.count
                unknown_count -= len(rows)
        lower, _ = compute_total_bounds(observations.stratify(lower_bounds, self.p_z), significance_level / 2)
        _, upper = compute_total_bounds(observations.stratify(upper_bounds, self.p_z), significance_level / 2)
        unit_count = observations.estimate_rate(upper_bounds).unit_count
        predicted = ProbabilityBounds.from_bounds(unit_count, (lower, upper), self.alpha)
        probability = compute_total_estimate(observations.stratify(estimates, self.p_z))

        measured = None
        p_value = None
        assumption = "untested"
        verdicts = {predicted.verdict}
        if observations.cost is not None:
            measured = evaluate_specification(
                observations, self.threshold, self.alpha, self.widths, self.p_z, self.confidence
            ).get_bounds()
            p_value = self._compute_p_value(observations)
            assumption = "broken" if p_value < significance_level else "not contradicted"
            verdicts |= {measured.verdict, "undecided" if p_value < significance_level else "holds"}
        return ContractCheck(
            verdict=combine_verdicts(verdicts),
            probability=probability if row_count else None,
            predicted=predicted,
            unknown_share=unknown_count / max(row_count, 1),
            measured=measured,
            assumption=assumption,
            assumption_p_value=p_value,
        )

    def _compute_p_value(self, observations: Observations) -> float:
        """Test for more failures than the table predicts: in any one bin (Fisher), or overall (Mantel-Haenszel)."""
        from scipy.stats import hypergeom

        tables = np.array(list(self._iter_contingency_tables(observations))).reshape(-1, 4)
        new_failures, new_counts, old_failures, old_counts = tables.T
        failures = new_failures + old_failures
        totals = new_counts + old_counts
        variances = failures * (totals - failures) * new_counts * old_counts / (totals**2 * np.maximum(totals - 1, 1))
        overall_p_value = 1.0
        if variance := variances.sum():
            excess_failures = (new_failures - failures * new_counts / totals).sum()
            overall_p_value = ndtr(-(excess_failures - 0.5) / np.sqrt(variance))

        new_failures, new_counts, old_failures, old_counts = tables.round().T
        bin_p_values = hypergeom.sf(new_failures - 1, new_counts + old_counts, new_failures + old_failures, new_counts)
        bin_p_value = np.nan_to_num(bin_p_values, nan=1).min(initial=1) * max(len(tables), 1)
        return float(min(2 * overall_p_value, 2 * bin_p_value, 1))

    def _iter_contingency_tables(self, observations: Observations) -> Iterator[tuple[float, float, float, float]]:
        """Yield the effective (new failures, new rows, old failures, old rows) of each bin that both have."""
        terms = self.get_terms_by_cell()
        failures = observations.get_failures(self.threshold)
        design_effect = _compute_design_effect(observations, failures, self.widths)
        for cell, rows in observations.iter_cells(self.widths):
            if term := terms.get(cell):
                yield (
                    failures[rows].sum() / design_effect,
                    len(rows) / design_effect,
                    term.failures / self.design_effect,
                    term.count / self.design_effect,
                )


def _compute_design_effect(observations: Observations, failures: FloatArray, bin_widths: tuple[float, ...]) -> float:
    """Return Kish's design effect: the variance of the groups' summed residuals, over that of independent rows."""
    if observations.group is None or len(observations) == 0:
        return 1.0
    residuals = failures.copy()
    group_count = int(observations.group.max()) + 1
    for _, rows in observations.iter_cells(bin_widths):
        residuals[rows] -= failures[rows].mean()
    group_variance = (np.bincount(observations.group, residuals) ** 2).sum() * group_count / max(group_count - 1, 1)
    return max(float(group_variance / max((residuals**2).sum(), 1e-12)), 1.0)


def _upgrade_format_1(content: JsonObject) -> JsonObject:
    """Assign a tracker's terms to TRACKED: format 1 had one row per track, and none for an untracked object."""
    terms = [term | {"z": TRACKED} for term in content["terms"]] if content.get("system") else content["terms"]
    return content | {"version": "0.1.0", "terms": terms}


FORMAT_UPGRADES = (_upgrade_format_1,)
