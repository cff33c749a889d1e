"""The results of an evaluation, as plain data. Field names are the keys of results.json."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, InstanceOf

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.core.serialization import UserMessage
from sysuq_ros.datasets.grouping.groups import RecordingGroup
from sysuq_ros.evaluation.advisory_results import AdvisoryResult, AdvisorySweep, MonitorResult
from sysuq_ros.evaluation.detector_results import DetectorResult, Recalibration
from sysuq_ros.evaluation.examples import AnnotatedFrame, ErrorExample
from sysuq_ros.evaluation.label_budget import LabelBudget
from sysuq_ros.evaluation.recommendation import Recommendation
from sysuq_ros.evaluation.recording_matches import RecordingMatches
from sysuq_ros.evaluation.recording_summary import RecordingSummary
from sysuq_ros.evaluation.requirement_checks import AmountRange, RequirementResult
from sysuq_ros.evaluation.robustness import Robustness, Sweep
from sysuq_ros.evaluation.run_metadata import RunMetadata
from sysuq_ros.evaluation.settings import EvaluationSettings
from sysuq_ros.evaluation.slices import Slices
from sysuq_ros.evaluation.specification_results import SpecificationResult
from sysuq_ros.evaluation.stress_search import StressResults
from sysuq_ros.evaluation.timeline import QualityTimeline, Segment
from sysuq_ros.evaluation.tracker_results import TrackerResult, TrackRows
from sysuq_ros.metrics.confidence_intervals import Verdict
from sysuq_ros.tracking.fitted_tracker import TUNED

_COMMON_KEYS = ("version", "verdict", "requirements", "stress", "recordings", "settings")
_DETECTOR_KEYS = ("doubts", "groups", "label_budget", "detector", "slices", "recalibration", "sweep")
# With labels, these are written even if nothing was tracked, so that one program reads both kinds of results.
_TRACKING_KEYS = (
    "unfitted",
    "trackers",
    "specification",
    "robustness",
    "incursions",
    "zones",
    "advisory_sweep",
    "monitor",
    "recommendation",
    "tracks",
)
_UNTRACKED_KEYS = ("untracked", "units", "unit", "detector_sweep", "operating_range")
_UNLABELLED_KEYS = ("labelled", "stretches")


@dataclass(frozen=True)
class SweepSample:
    """The detector's metrics at one point of the sweep."""

    point: list[float]
    recall: float | None
    precision: float | None
    ap: float | None
    ap50: float | None
    dece: float | None
    tolerated: bool


@dataclass(frozen=True, kw_only=True)
class EvaluationDetails:
    """What a report shows beyond results.json: matched boxes, timelines and decoded example images."""

    provenance: RunMetadata
    input_files: list[Path]
    has_model: bool
    recordings_with_images: frozenset[str]
    stress_images: dict[str, RgbImage] = field(default_factory=dict)  # by perturbation; "" is the unperturbed image

    # With labels
    matches: list[RecordingMatches] = field(default_factory=list)
    false_negatives: list[ErrorExample] = field(default_factory=list)
    false_positives: list[ErrorExample] = field(default_factory=list)

    # With tracking and images
    example_frame: AnnotatedFrame | None = None
    clip: list[AnnotatedFrame] = field(default_factory=list)

    # Without labels
    timelines: dict[str, QualityTimeline] = field(default_factory=dict)
    segment_locations: list[str] = field(default_factory=list)  # for each of `stretches`
    segment_frames: list[AnnotatedFrame] = field(default_factory=list)  # likewise; empty if any lacks an image


@dataclass(frozen=True, kw_only=True, repr=False)
class EvaluationResults:
    """The sections that the inputs do not allow are None or empty."""

    version: str
    labelled: bool
    recordings: list[RecordingSummary]
    settings: EvaluationSettings
    details: Annotated[InstanceOf[EvaluationDetails], Field(exclude=True)]
    stress: StressResults = field(default_factory=dict)  # by perturbation, the most harmful first

    # With labels
    verdict: Verdict | None = None  # the worst of the requirements' verdicts
    requirements: list[RequirementResult] = field(default_factory=list)
    doubts: list[UserMessage] = field(default_factory=list)  # warnings that the inputs may have been misread
    groups: list[RecordingGroup] = field(default_factory=list)  # the independent units behind every interval
    label_budget: LabelBudget | None = None  # for an undecided verdict on sparse labels
    detector: DetectorResult | None = None
    slices: Slices | None = None
    recalibration: Recalibration | None = None  # also None if a score map would hardly reduce D-ECE
    sweep: Sweep | None = None

    # With labels and tracking, by tracker
    unfitted: dict[str, UserMessage] = field(default_factory=dict)  # the reason why a tracker could not be fitted
    trackers: dict[str, TrackerResult] = field(default_factory=dict)
    specification: dict[str, SpecificationResult] = field(default_factory=dict)  # with an existence probability only
    robustness: dict[str, Robustness] = field(default_factory=dict)
    tracks: Annotated[dict[str, InstanceOf[TrackRows]], Field(exclude=True)] = field(default_factory=dict)  # streamed
    incursions: dict[str, AdvisoryResult] = field(default_factory=dict)  # of all zones together; empty without any
    zones: dict[str, dict[str, AdvisoryResult]] = field(default_factory=dict)  # by zone, and then by tracker
    advisory_sweep: dict[str, AdvisorySweep] = field(default_factory=dict)  # if it ran at every sample of the sweep
    monitor: MonitorResult | None = None
    recommendation: Recommendation | None = None

    # With labels, but without tracking
    untracked: UserMessage | None = None  # the reason why nothing was tracked
    units: int | None = None  # the number of independent units behind each confidence interval
    unit: Literal["recordings", "groups of pictures"] | None = None
    detector_sweep: list[SweepSample] = field(default_factory=list)
    operating_range: AmountRange | None = None

    # Without labels
    stretches: list[Segment] = field(default_factory=list)  # the segments to inspect first

    @property
    def has_tracking(self) -> bool:
        return self.recommendation is not None

    @property
    def verdict_tracker(self) -> str:
        """The first tracker that the verdict is about, or else the default one. It requires `has_tracking`."""
        return next((result.tracker for result in self.requirements if result.tracker), self._default_tracker)

    @property
    def displayed_tracker(self) -> str:
        """The tracker that the report draws: `verdict_tracker` if it is built in. It requires `has_tracking`."""
        return self.verdict_tracker if self.trackers[self.verdict_tracker].built_in else self._default_tracker

    @property
    def _default_tracker(self) -> str:
        assert self.recommendation
        return TUNED if TUNED in self.settings.fitted else self.recommendation.design

    def get_json_keys(self) -> list[str]:
        """Return the fields that results.json holds for this kind of input."""
        if not self.labelled:
            return [*_COMMON_KEYS, *_UNLABELLED_KEYS]
        return [*_COMMON_KEYS, *_DETECTOR_KEYS, *(() if self.has_tracking else _UNTRACKED_KEYS), *_TRACKING_KEYS]
