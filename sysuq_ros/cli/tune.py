"""`sysuq tune`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from sysuq_ros.cli import options
from sysuq_ros.cli.console import exit_with_verdict, print_warnings, show_progress
from sysuq_ros.core.files import check_output_path


class TuneCommand(options.StrictCommand):
    flag_groups = options.SCORING_FLAG_GROUPS


def tune_tracker(
    context: Context,
    recordings: options.RecordingsArgument,
    output_path: Annotated[
        Path, Option("--out", "-o", help="The JSON file to write. The report gets the same name, with .html.")
    ],
    false_confirmation: Annotated[
        float | None,
        Option(
            metavar="FRACTION",
            help="The limit on the false confirmation rate: the fraction of clutter tracks that are confirmed.",
        ),
    ] = None,
    trials: Annotated[int, Option(help="The number of tracker settings that each search evaluates.")] = 900,
    tracker: Annotated[list[str] | None, Option(metavar="NAME", help="Search only this tracker. Repeatable.")] = None,
    overwrite: options.OverwriteFlag = False,
    model: options.ModelFlag = None,
    detections: options.DetectionsFlag = None,
    require: options.RequireFlag = None,
) -> None:
    """Find the best tracker settings that meet your requirements.

    The scores are first mapped to probabilities. With requirements, the exit status is 0 for a pass on held-out
    recordings, 1 for a failure, and 3 for not enough data.
    """
    from sysuq_ros.api.tune import tune
    from sysuq_ros.reports.tuning import get_page_path

    page_path = get_page_path(output_path)
    for path in (output_path, page_path):
        check_output_path(path, overwrite=overwrite)
    with show_progress() as progress:
        report = tune(
            recordings,
            model=model,
            detections=detections,
            require=require or None,
            false_confirmation=false_confirmation,
            trials=trials,
            designs=tracker or None,
            progress=progress,
            allow_commands=options.is_command_allowed(context),
            **options.get_dataset_options(context),
        )
    report.save(output_path, overwrite)
    report.print_summary()
    print_warnings(report.collect_warnings())
    print(f"Wrote {output_path} and {page_path}")
    exit_with_verdict(report.get_exit_verdict())
