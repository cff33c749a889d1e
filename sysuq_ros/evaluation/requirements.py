"""A requirement, such as `naive.miss_rate<0.3 where size>=32`, and its parser. `requirement_checks` evaluates it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile
from math import isfinite, nan
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer, PlainValidator

from sysuq_ros.core.errors import InputError, suggest_choice
from sysuq_ros.evaluation.box_filter import BoxFilter, SubsetKey
from sysuq_ros.evaluation.metric_registry import METRICS, MetricDefinition
from sysuq_ros.metrics.confidence_intervals import Bounds, Verdict

# A metric may be written as its path in results.json. The parser skips these leading keys.
RESULT_PATH_KEYS = ("detector", "by_class", "trackers", "incursions", "specification")
REQUIREMENT_PATTERN = re.compile(
    r"\s*(?P<name>[^<>]+?)\s*(?P<sign>[<>])(?P<equal>=?)\s*(?P<limit>[^\s%]+)\s*(?P<percent>%?)\s*"
    r"(?:\bwhere\b(?P<where>.*))?",
    re.IGNORECASE | re.DOTALL,
)


@dataclass(frozen=True)
class Requirement:
    metric: str
    subject: str | None  # a class name for a detector metric, and a tracker name for any other
    limit: float
    inclusive: bool = False
    source: Literal["yours", "the paper's"] = "yours"  # stored in results.json
    where: BoxFilter | None = None

    @property
    def definition(self) -> MetricDefinition:
        return METRICS[self.metric]

    @property
    def name(self) -> str:
        return self._metric_name + self._where_clause

    @property
    def subset_key(self) -> SubsetKey | None:
        return SubsetKey(self.where, self.definition.is_detector_metric) if self.where else None

    @property
    def _metric_name(self) -> str:
        return f"{self.subject}.{self.metric}" if self.subject else self.metric

    @property
    def _where_clause(self) -> str:
        return f" where {self.where}" if self.where else ""

    @property
    def sign(self) -> str:
        return (">" if self.definition.higher_is_better else "<") + "=" * self.inclusive

    def __str__(self) -> str:
        return f"{self._metric_name}{self.sign}{self.limit:g}{self._where_clause}"

    def is_met_by(self, value: float) -> bool:
        if value == self.limit:
            return self.inclusive
        return (value > self.limit) == self.definition.higher_is_better

    def compute_verdict(self, bounds: Bounds) -> Verdict:
        is_met = [self.is_met_by(bound) for bound in bounds]
        return "holds" if all(is_met) else "undecided" if any(is_met) else "fails"


def parse_requirement(text: Any) -> Requirement:
    """Parse and validate `text`. A Requirement is returned unchanged."""
    if isinstance(text, Requirement):
        return text
    match = REQUIREMENT_PATTERN.fullmatch(text) if isinstance(text, str) else None
    limit = nan
    with suppress(ValueError):
        limit = float(match["limit"]) if match else nan
    if not match or not isfinite(limit):
        raise InputError(f"cannot parse the requirement {text!r:.60}: write it as 'miss_rate<0.3', in quotes")
    tokens = [token.strip() for token in re.split(r"[.\[\]:]", match["name"]) if token.strip()]
    metrics = [token for token in tokens if token.lower() in METRICS]
    if not metrics:
        hint = suggest_choice(tokens[-1] if tokens else "", METRICS)
        raise InputError(f"the requirement '{match['name']}' names no metric: {hint}")
    tokens.remove(metrics[-1])
    subject = ".".join(dropwhile(lambda token: token.lower() in RESULT_PATH_KEYS, tokens))
    requirement = Requirement(
        metrics[-1].lower(),
        subject or None,
        limit / 100 if match["percent"] else limit,
        bool(match["equal"]),
        where=None if match["where"] is None else BoxFilter.from_text(match["where"]),
    )
    _validate_requirement(requirement, match["sign"])
    return requirement


def _validate_requirement(requirement: Requirement, parsed_sign: str) -> None:
    if parsed_sign != requirement.sign[0]:
        raise InputError(
            f"the requirement {str(requirement).replace(requirement.sign, parsed_sign, 1)} has the wrong sign, "
            f"so a worse system would meet it: write {requirement}"
        )
    if (where := requirement.where) and requirement.definition.needs_zone:
        zone_signs = [condition.sign for condition in where.get_conditions("zone")]
        if where.get_conditions("size", "distance") or zone_signs not in ([], ["="]):
            raise InputError(
                f"{requirement.metric} measures a zone's advisory, so its where takes only tags and one zone=NAME: "
                "limit the size with the zone's min_size"
            )
    minimum, maximum = requirement.definition.scale.value
    if not minimum <= requirement.limit <= maximum:
        raise InputError(
            f"the limit of {requirement} is out of range: "
            f"give {requirement.metric} a limit from {minimum:g} to {maximum:g}"
        )


# A settings field that is parsed from text and serialized as text.
RequirementSetting = Annotated[Requirement, PlainValidator(parse_requirement), PlainSerializer(str)]
