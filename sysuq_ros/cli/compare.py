"""`sysuq compare`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from sysuq_ros.cli import options
from sysuq_ros.cli.console import exit_with_verdict, print_report, show_progress
from sysuq_ros.core.files import stage_output


class CompareCommand(options.StrictCommand):
    flag_groups = (*options.SCORING_FLAG_GROUPS, options.declare_min_scores_flag)


def compare_detectors(
    context: Context,
    recordings: options.RecordingsArgument,
    model: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Give it twice: the old model, then the new one.")
    ] = None,
    detections: Annotated[
        list[str] | None,
        Option(metavar="TOPIC|FILE", help="Instead of --model, give it twice for recorded detections."),
    ] = None,
    output_directory: Annotated[
        Path, Option("--out", "-o", help="The output directory for the report and tables.")
    ] = Path("sysuq-comparison"),
    margin: Annotated[float, Option(help="The loss in a gated metric at which the comparison fails.")] = 0.01,
    gate: Annotated[
        list[str] | None,
        Option(
            metavar="METRIC",
            help="A metric that decides, such as ap or person.recall, or a class to gate however small it is. "
            "Repeatable. By default recall, precision and iou.",
        ),
    ] = None,
    tracker: Annotated[str, Option(help="The tracker that runs on both detectors.")] = "naive",
    overwrite: options.OverwriteFlag = False,
) -> None:
    """Test whether a new detector is worse than the old one.

    The exit status is 0 for a pass, 1 for a failure, and 3 for not enough data.
    """
    from sysuq_ros.api.compare import compare

    with (
        stage_output(output_directory, overwrite=overwrite, is_directory=True) as staging_path,
        show_progress() as progress,
    ):
        report = compare(
            recordings,
            model=model or (),
            detections=detections or (),
            margin=margin,
            gate=gate or (),
            design=tracker,
            progress=progress,
            allow_commands=options.is_command_allowed(context),
            **options.get_dataset_options(context),
        )
        report.write(staging_path)
    print_report(report, output_directory)
    exit_with_verdict(report.get_exit_verdict())
