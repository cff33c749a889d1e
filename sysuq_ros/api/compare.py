"""`compare`: a regression test between two detectors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from typing_extensions import Unpack

from sysuq_ros.api.options import (
    ComparisonOptions,
    ModelArgument,
    PathArgument,
    RecordingsArgument,
    SectionValues,
    validate_option_names,
)
from sysuq_ros.api.settings import build_settings
from sysuq_ros.api.study_file import Study, load_study
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.progress import ProgressCallback, ignore_progress
from sysuq_ros.core.settings import split_commas, validate_settings
from sysuq_ros.evaluation.comparison import run_comparison
from sysuq_ros.evaluation.settings import (
    ComparisonSettings,
    EvaluationSettings,
    IncursionSettings,
    SpecificationSettings,
    to_sequence,
)
from sysuq_ros.reports.comparison import ComparisonReport
from sysuq_ros.tracking.settings import TrackerSettings
from sysuq_ros.tracking.tracker_types import get_tracker_type


def compare(
    recordings: RecordingsArgument,
    *,
    model: Sequence[ModelArgument] = (),
    detections: Sequence[PathArgument] = (),
    margin: float = 0.01,
    gate: str | Sequence[str] = (),
    design: str = "naive",
    tracker: TrackerSettings | SectionValues | None = None,
    specification: SpecificationSettings | SectionValues | None = None,
    incursions: IncursionSettings | SectionValues | None = None,
    allow_commands: bool = False,
    progress: ProgressCallback = ignore_progress,
    **options: Unpack[ComparisonOptions],
) -> ComparisonReport:
    """Test whether a new detector is worse than an old one on the same frames, as `sysuq compare` does.

    Args:
        recordings: Bags, videos or directories, all labelled or all unlabelled; or a study file.
        model: The old and the new detector: ONNX files, or Python models.
        detections: Instead of models, the old and the new recorded detections: topics, MOT files or COCO results files.
        margin: The loss in a gated metric at which the comparison fails.
        gate: The metrics that decide, such as `"ap"` or `"person.recall"`, or classes to gate however small they
            are. By default `recall`, `precision` and `iou`.
        design: The tracker that runs on both detectors.
        tracker: Keys of the study file's `tracker` section.
        specification: Keys of its `specification` section, of which `confidence` applies.
        incursions: Keys of its `incursions` section.
        allow_commands: Whether the Python model that a study file names may be imported.
        progress: As for `evaluate`.
        **options: The [reader options](#reader-options) and the [dataset options](#dataset-options), for both sides.
            `min_score` may also be a pair: the old side's, and the new side's.

    Returns:
        The report, with `verdict` (holds, fails or undecided), `differences`, `metrics`, `table`, `figure` and `save`.

    Example:
        >>> comparison = compare("bags/gusts_clear", model=["detector.onnx", "detector.onnx"])
        >>> comparison.verdict
        'holds'
        >>> comparison.save("comparison")
    """
    validate_option_names(compare, options, ComparisonOptions)
    source_option, sources = ("model", model) if model else ("detections", detections)
    if isinstance(sources, str) or not isinstance(sources, Sequence) or len(sources) != 2 or (model and detections):
        raise InputError("give `model=` twice or `detections=` twice: first the old detector, and then the new one")
    study = load_study(recordings, allow_commands)
    shared_options = {"tracker": tracker, "specification": specification, "incursions": incursions, **options}
    old, new = (
        _build_side_settings(study, shared_options | {source_option: source, "min_score": min_score}, design)
        for source, min_score in zip(sources, _split_min_scores(options.get("min_score")), strict=True)
    )
    settings = validate_settings(ComparisonSettings, {"old": old, "new": new, "margin": margin}, "")
    gate_names = [name for item in to_sequence(gate) for name in split_commas(str(item))]
    results = run_comparison(settings.old, settings.new, settings.margin, gate_names, progress)
    return ComparisonReport.from_results(results)


def _split_min_scores(min_score: float | Sequence[float] | None) -> list[float | None]:
    """Return the old and the new side's value."""
    values: list[float | None] = np.ravel(np.array(min_score, object)).tolist()
    if len(values) not in (1, 2):
        raise InputError(f"`min_score=` has {len(values)} values: give one for both detectors, or one for each")
    return values if len(values) == 2 else values * 2


def _build_side_settings(study: Study, options: Mapping[str, Any], design: str) -> EvaluationSettings:
    """Return one side's settings, without any model or topic of the study file that would override its source."""
    settings = build_settings(EvaluationSettings, study, options)
    update: dict[str, Any] = {"designs": (get_tracker_type(design).name,), "fitted": {}}
    if "detections" in options:
        source = {"detections": settings.streams.detections}
        update["recordings"] = tuple(entry.model_copy(update=source) for entry in settings.recordings)
        update["detector"] = settings.detector.model_copy(update={"model": None})
    return settings.model_copy(update=update)
