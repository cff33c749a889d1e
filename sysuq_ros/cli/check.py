"""`sysuq check`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Context

from sysuq_ros.cli import options
from sysuq_ros.cli.console import exit_with_verdict, print_warnings, show_progress
from sysuq_ros.cli.spec import SourcesArgument, contains_tables, reject_recording_options
from sysuq_ros.core.errors import InputError


def check_contract(
    context: Context,
    contract_path: Annotated[Path, Argument(metavar="CONTRACT", help="A file from `sysuq spec -o`.")],
    sources: SourcesArgument,
    as_json: options.JsonFlag = False,
    model: options.ModelFlag = None,
    detections: options.DetectionsFlag = None,
) -> None:
    """Check a new detector against a contract.

    The exit status is 0 for a pass, 1 for a failure, and 3 for not enough data.
    """
    from sysuq_ros.analysis.contract import Contract
    from sysuq_ros.cli.contract_text import format_table_check, format_tracker_check
    from sysuq_ros.datasets.grouping.rows import load_cost_tables

    contract = Contract.load(contract_path)
    if contains_tables(sources):
        if contract.system:
            raise InputError(f"{contract_path} is for a tracker: give recordings instead of tables")
        reject_recording_options(context, model=model, detections=detections)
        group_by = options.get_dataset_options(context).get("group_by")
        observations, _, warnings = load_cost_tables(sources, contract.columns, False, group_by)
        print_warnings(warnings)
        table_check = contract.check(observations)
        print(json.dumps(asdict(table_check), indent=1) if as_json else format_table_check(table_check, contract))
        exit_with_verdict(table_check.verdict)
    from sysuq_ros.evaluation.contracts import check_tracker
    from sysuq_ros.evaluation.settings import TrackingRunSettings

    settings = options.build_command_settings(TrackingRunSettings, sources, context, model=model, detections=detections)
    with show_progress() as progress:
        tracker_check, warnings = check_tracker(settings, contract, progress)
    print_warnings(warnings)
    print(json.dumps(asdict(tracker_check), indent=1) if as_json else format_tracker_check(tracker_check, contract))
    exit_with_verdict(tracker_check.verdict)
