"""The commands that a report suggests, built from the user's own recordings and options."""

import glob
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sysuq_ros.core.errors import format_options_as_flags
from sysuq_ros.core.serialization import UserMessage
from sysuq_ros.evaluation.recording_summary import RecordingSummary
from sysuq_ros.evaluation.results import EvaluationResults
from sysuq_ros.evaluation.settings import EvaluationSettings
from sysuq_ros.recordings.source import ReaderSettings
from sysuq_ros.reports.summary import describe_recalibration
from sysuq_ros.tracking.fitted_tracker import TUNED

# The options of an evaluation that carry over to a suggested command, by their Python names.
MODEL_OPTIONS = (
    *("model", "layout", "classes", "input_size", "preprocessing", "normalization", "channel_order"),
    *("device", "min_score", "class_map", "allow_commands"),
)
IMAGE_OPTIONS = ("images", "frame_id", "frame_rate", "bit_depth", "replay", "salvage")
LABEL_OPTIONS = ("ground_truth", "labels", "frame_index", "label_format", "labels_size")
READER_OPTIONS = tuple(
    name for name in ReaderSettings.model_fields if name not in (*LABEL_OPTIONS, "tracks", "runway", "runway_polygon")
)
INFERENCE_OPTIONS = (*MODEL_OPTIONS, *READER_OPTIONS)
SCORING_OPTIONS = (*INFERENCE_OPTIONS, *LABEL_OPTIONS, "runway", "group_by", "trust_inputs")
EVALUATION_OPTIONS = (*SCORING_OPTIONS, "require", "fitted", "calibration", "tracks")

LABEL_BUDGET = 200  # frames
REPEATABLE_OPTIONS = ("require", "model", "detections")
MAX_LISTED_PATH_COUNT = 3  # more paths are abbreviated to a glob pattern, if one matches exactly those


@dataclass(frozen=True)
class NextStep:
    why: UserMessage  # a key of results.json
    command: str


@dataclass(frozen=True)
class CommandLine:
    """The arguments with which the user started an evaluation."""

    paths: Sequence[Path]
    options: Mapping[str, Any] = field(default_factory=dict)  # by their Python names
    before: str = ""  # a shell command that must run before any suggested one

    def format_command(
        self,
        subcommand: str,
        inherited_options: Sequence[str],
        paths: Sequence[Path] | None = None,
        output_path: str = "",
        **options: Any,
    ) -> str:
        """Return a shell command with the user's values of `inherited_options`, overridden by `options`.

        `paths` defaults to the user's paths. A value that only Python can express is omitted.
        """
        values = {name: self.options.get(name) for name in inherited_options} | options
        arguments = [argument for name, value in values.items() for argument in _iter_arguments(name, value)]
        path_words = [*_format_paths(paths or self.paths), *filter(None, [output_path])]
        command = " ".join(["sysuq", subcommand, *path_words, *map(shlex.quote, arguments)])
        return f"{self.before} && {command}" if self.before else command


def _iter_arguments(name: str, value: Any) -> Iterator[str]:
    """Yield the command-line arguments that set the Python option `name` to `value`."""
    if value is None or value is False or (name == "fitted" and isinstance(value, Mapping)):
        return
    flag = format_options_as_flags(f"`{name}=`")
    if value is True:
        yield flag
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from (flag, f"{key}={item or ''}")
    elif isinstance(value, list | tuple) and name in REPEATABLE_OPTIONS:
        for item in value:
            yield from (flag, str(item))
    elif isinstance(value, list | tuple):
        separator = "," if name == "classes" else "x"
        yield from (flag, separator.join(map(str, value)))
    else:
        yield from (flag, str(value))


def _format_paths(paths: Sequence[Path]) -> list[str]:
    """Return `paths` as quoted shell words. A path that is itself a glob pattern stays unquoted."""
    names = [f"./{path}" if str(path).startswith("-") else str(path) for path in paths]
    if len(names) > MAX_LISTED_PATH_COUNT:
        prefix = os.path.commonprefix(names)  # noqa: RUF071
        for suffix in (paths[0].suffix, "", "/"):
            matched_names = [name.rstrip("/") for name in glob.glob(f"{glob.escape(prefix)}*{suffix}")]
            if sorted(matched_names) == sorted(names):
                return ["*".join(shlex.quote(part) if part else "" for part in (prefix, suffix))]
    return [name if glob.has_magic(name) and not Path(name).exists() else shlex.quote(name) for name in names]


def iter_next_steps(results: EvaluationResults, command_line: CommandLine) -> Iterator[NextStep]:
    """Yield the steps that apply to `results`, in order of importance."""
    settings = results.settings
    has_model_object = getattr(settings.detector.model, "instance", None) is not None
    if has_model_object or any(entry.in_memory for entry in settings.recordings):
        return  # no command can name a Python object
    if results.has_tracking:
        steps = [
            _suggest_tuning(results, command_line),
            _suggest_more_labels(results, command_line),
            _suggest_stress_test(results, command_line),
            _suggest_monitor_calibration(results, command_line),
            _suggest_viewer(results, _find_lowest_recall_recording(results), command_line),
        ]
    elif results.labelled:
        steps = [
            _suggest_requirements(results.settings, command_line),
            _suggest_more_labels(results, command_line) if results.label_budget else None,
            _suggest_stress_test(results, command_line),
        ]
    else:
        recording = _get_recording(results, results.stretches[0].recording) if results.stretches else None
        recording = recording or results.recordings[0]
        steps = [
            _suggest_labelling(results, recording, command_line),
            _suggest_viewer(results, recording, command_line),
            _suggest_stress_test(results, command_line),
            _suggest_monitor_calibration(results, command_line),
        ]
    yield from filter(None, steps)
    yield _suggest_comparison(results.settings, command_line)


def _suggest_tuning(results: EvaluationResults, command_line: CommandLine) -> NextStep | None:
    has_unmet_requirement = any(result.tracker and result.verdict != "holds" for result in results.requirements)
    if TUNED in results.trackers or not (has_unmet_requirement or results.recalibration):
        return None
    # The requirements carry over, unless one of them names a tracker.
    names_tracker = any(
        requirement.subject and not requirement.definition.is_detector_metric
        for requirement in results.settings.requirements
    )
    inherited_options = SCORING_OPTIONS if names_tracker else (*SCORING_OPTIONS, "require")
    return NextStep(
        f"Find the tracker settings that do best within the limits. {describe_recalibration(results)}".strip(),
        command_line.format_command("tune", inherited_options, out="tuned.json"),
    )


def _suggest_more_labels(results: EvaluationResults, command_line: CommandLine) -> NextStep | None:
    if results.verdict != "undecided" or results.doubts:
        return None
    budget = results.label_budget
    if budget and budget.frames_to_decide:
        return NextStep(
            f"About {budget.frames_to_decide:,} labelled frames, not {budget.labelled_frames:,}, would decide it.",
            command_line.format_command(
                "frames", IMAGE_OPTIONS, output_path="to-label", budget=budget.frames_to_decide
            ),
        )
    placeholders = CommandLine([Path("NEW_RECORDINGS"), Path("to-label")])
    reason = "Even labels on all of these frames would not decide it: label" if budget else "To decide it, label"
    return NextStep(
        f"{reason} more recordings, from other flights or drives.",
        placeholders.format_command("frames", (), budget=LABEL_BUDGET),
    )


def _suggest_labelling(results: EvaluationResults, recording: RecordingSummary, command_line: CommandLine) -> NextStep:
    if not _is_video(results, recording):
        command = command_line.format_command("evaluate", INFERENCE_OPTIONS, labels="LABELS")
        return NextStep("For a verdict, label it and evaluate again.", command)
    budget = max(LABEL_BUDGET, 2 * len(results.recordings))
    return NextStep(
        "For a verdict, label frames of all recordings. Then evaluate with `labels=` and `frame_index=`.",
        command_line.format_command("frames", IMAGE_OPTIONS, output_path="to-label", budget=budget),
    )


def _suggest_requirements(settings: EvaluationSettings, command_line: CommandLine) -> NextStep | None:
    if settings.requirements:
        return None
    limits = ["recall>0.8", "precision>0.8"]
    command = command_line.format_command("evaluate", EVALUATION_OPTIONS, require=limits, out="sysuq-gate")
    return NextStep("Set your own requirements, such as these.", command)


def _suggest_stress_test(results: EvaluationResults, command_line: CommandLine) -> NextStep | None:
    if len(results.stress) > 1 or len(results.details.recordings_with_images) < len(results.recordings):
        return None
    model_option = {} if results.details.has_model else {"model": "MODEL.onnx"}
    command = command_line.format_command(
        "evaluate", EVALUATION_OPTIONS, None, **model_option, perturbation="all", out="sysuq-stress"
    )
    return NextStep("Find which camera or weather perturbation breaks it first.", command)


def _suggest_monitor_calibration(results: EvaluationResults, command_line: CommandLine) -> NextStep | None:
    has_image_dataset = any(recording.stills for recording in results.recordings)
    if results.settings.calibration or not results.details.has_model or has_image_dataset:
        return None
    return NextStep(
        "Calibrate the monitor, so that it raises an alarm when this detector degrades. Use clean recordings.",
        command_line.format_command("calibrate", INFERENCE_OPTIONS, out="monitor.json"),
    )


def _suggest_viewer(
    results: EvaluationResults, recording: RecordingSummary | None, command_line: CommandLine
) -> NextStep | None:
    if recording is None or not _is_video(results, recording):
        return None
    # The settings in a study file would not reach the suggested command.
    if len(command_line.paths) != len(results.recordings) or command_line.paths[0].suffix in (".yaml", ".yml"):
        return None
    inherited_options = (*INFERENCE_OPTIONS, *LABEL_OPTIONS, "fitted", "calibration")
    return NextStep(
        f"View {recording.name} with its boxes, in Foxglove or Lichtblick.",
        command_line.format_command("track", inherited_options, [Path(recording.path)], out="look.mcap"),
    )


def _suggest_comparison(settings: EvaluationSettings, command_line: CommandLine) -> NextStep:
    inherited_options = [name for name in SCORING_OPTIONS if name not in ("model", "detections")]
    old_and_new: dict[str, Any]
    if settings.detector.model:
        old_and_new = {"model": [command_line.options.get("model") or settings.detector.model, "NEW.onnx"]}
    else:
        old_and_new = {"detections": [settings.streams.detections or "OLD", "NEW"]}
    command = command_line.format_command("compare", inherited_options, None, **old_and_new)
    return NextStep("When the detector changes, check it for regressions.", command)


def _is_video(results: EvaluationResults, recording: RecordingSummary) -> bool:
    return recording.name in results.details.recordings_with_images and not recording.stills


def _get_recording(results: EvaluationResults, name: str) -> RecordingSummary | None:
    return next((recording for recording in results.recordings if recording.name == name), None)


def _find_lowest_recall_recording(results: EvaluationResults) -> RecordingSummary | None:
    slices = results.slices.all if results.slices else []
    recalls = {row.name: row.recall for row in slices if row.by == "recording" and row.recall is not None}
    return _get_recording(results, min(recalls, key=recalls.__getitem__)) if recalls else None
