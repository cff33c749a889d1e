"""`sysuq spec`, and the arguments that `sysuq check` shares with it."""

import json
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from sysuq_ros.cli import options
from sysuq_ros.cli.console import exit_with_verdict, print_warnings, show_progress
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import stage_output

SourcesArgument = Annotated[
    list[Path], Argument(help="Tables with the columns cost, l, z and group; or recordings, or a study file.")
]


class ContractCommand(options.StrictCommand):
    flag_groups = (
        *options.DETECTION_FLAG_GROUPS,
        options.declare_label_flags,
        options.declare_group_flag,
        options.declare_trust_flag,
        options.declare_scheduler_flag,
    )


def evaluate_sources(
    context: Context,
    sources: SourcesArgument,
    threshold: Annotated[float, Option(help="c: a row fails if its cost exceeds it.")],
    alpha: Annotated[float, Option(help="The fraction of rows that may fail.")],
    output_path: Annotated[Path | None, Option("--out", "-o", help="Write the contract to this file.")] = None,
    bin_width: Annotated[
        list[float] | None, Option(help="The bin width of l (0.1 by default). Repeat it for each column of l.")
    ] = None,
    level: Annotated[
        list[str] | None,
        Option(help="For tables, a column of l. For recordings: dece, mean_confidence or mean_set_size."),
    ] = None,
    p_z: Annotated[
        list[str] | None, Option(metavar="Z=PROBABILITY", help="P(z), instead of the table's frequencies. Repeatable.")
    ] = None,
    confidence: Annotated[
        float | None, Option(help="The confidence level of each one-sided bound (0.95 by default).")
    ] = None,
    tracker: Annotated[str | None, Option(help="The tracker to run on recordings (naive by default).")] = None,
    as_json: options.JsonFlag = False,
    overwrite: options.OverwriteFlag = False,
    model: options.ModelFlag = None,
    detections: options.DetectionsFlag = None,
) -> None:
    """Test the specification P(cost > c) < alpha, and write its contract.

    The exit status is 0 for a pass, 1 for a failure, and 3 for not enough data.
    """
    from sysuq_ros.analysis.contract import Contract
    from sysuq_ros.analysis.failure_probability import (
        DEFAULT_BIN_WIDTH,
        DEFAULT_CONFIDENCE,
        broadcast_bin_widths,
        evaluate_specification,
        normalize_scenario_probabilities,
    )
    from sysuq_ros.cli.contract_text import format_specification
    from sysuq_ros.datasets.grouping.rows import load_cost_tables

    probabilities = normalize_scenario_probabilities(_parse_scenario_probabilities(p_z)) if p_z else None
    with (
        stage_output(output_path, overwrite=overwrite) if output_path else nullcontext() as staging_path,
        show_progress() as progress,
    ):
        if contains_tables(sources):
            reject_recording_options(context, model=model, detections=detections, tracker=tracker)
            group_by = options.get_dataset_options(context).get("group_by")
            observations, columns, warnings = load_cost_tables(sources, level or (), True, group_by)
            bin_widths = broadcast_bin_widths(bin_width or DEFAULT_BIN_WIDTH, observations)
            confidence = DEFAULT_CONFIDENCE if confidence is None else confidence
            result = evaluate_specification(observations, threshold, alpha, bin_widths, probabilities, confidence)
            unit_name = "rows" if observations.group is None else "groups"
            if staging_path:
                Contract.from_observations(
                    observations, threshold, alpha, result.confidence, columns, bin_widths, probabilities
                ).save(staging_path)
        else:
            from sysuq_ros.evaluation.contracts import specify_tracker
            from sysuq_ros.evaluation.settings import TrackingRunSettings

            if probabilities or len(bin_width or ()) > 1:
                raise InputError(
                    "a tracker has one column of l, and defines its scenarios: remove --p-z, and give one --bin-width"
                )
            limits = {
                "threshold": threshold,
                "alpha": alpha,
                "confidence": confidence,
                "bin_width": bin_width[0] if bin_width else None,
            }
            specification = {key: value for key, value in limits.items() if value is not None}
            settings = options.build_command_settings(
                TrackingRunSettings, sources, context, model=model, detections=detections, specification=specification
            )
            result, contract, warnings = specify_tracker(
                settings, tracker or "naive", ",".join(level or ["dece"]), settings.specification, progress
            )
            unit_name = "recordings"
            if staging_path:
                contract.save(staging_path)
        print_warnings(warnings)
    print(json.dumps(asdict(result), indent=1) if as_json else format_specification(result, unit_name))
    exit_with_verdict(result.verdict)


def contains_tables(paths: list[Path]) -> bool:
    """Return True if `paths` are tables and False if they are recordings. Raise InputError for a mixture."""
    from sysuq_ros.recordings.csv_tables import TABLE_SUFFIXES

    table_paths = [path for path in paths if path.suffix.lower() in TABLE_SUFFIXES]
    if 0 < len(table_paths) < len(paths):
        raise InputError(f"{table_paths[0]} is a table, and other sources are recordings: give only one type")
    return bool(table_paths)


def reject_recording_options(context: Context, **command_options: object) -> None:
    """Raise InputError if a flag for recordings, or one of `command_options`, was given together with tables."""
    all_options = {**options.get_dataset_options(context), **command_options, "group_by": None}
    if name := min((name for name, value in all_options.items() if value is not None), default=None):
        raise InputError(f"`{name}=` is for recordings, and the sources are tables: remove it")


def _parse_scenario_probabilities(items: list[str]) -> dict[str, float]:
    probabilities = {}
    for scenario, text in options.parse_pairs(items, "--p-z Z=PROBABILITY").items():
        try:
            probabilities[scenario] = float(text)
        except ValueError:
            raise InputError(f"--p-z {scenario}={text} is not a number: write --p-z near=0.2 --p-z far=0.8") from None
    return probabilities
