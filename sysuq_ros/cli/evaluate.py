"""`sysuq evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from sysuq_ros.cli import options
from sysuq_ros.cli.console import exit_with_verdict, print_report, print_warnings, show_progress
from sysuq_ros.core.files import stage_output
from sysuq_ros.core.option_help import OPTION_HELP


class EvaluateCommand(options.StrictCommand):
    flag_groups = options.SCORING_FLAG_GROUPS


def evaluate_recordings(
    context: Context,
    recordings: options.RecordingsArgument,
    output_directory: Annotated[
        Path, Option("--out", "-o", help="The output directory for the report and tables.")
    ] = Path("sysuq-results"),
    overwrite: options.OverwriteFlag = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Validate the inputs, and estimate time and disk use.")] = False,
    model: options.ModelFlag = None,
    detections: options.DetectionsFlag = None,
    require: options.RequireFlag = None,
    fitted: Annotated[
        Path | None, Option(metavar="FILE", help="A tracker from `sysuq tune` or `sysuq fit`, to score too.")
    ] = None,
    tracks: Annotated[
        list[str] | None, Option(metavar="NAME=SOURCE", help=f"{OPTION_HELP['tracks']} Repeatable.")
    ] = None,
    alpha: Annotated[float | None, Option(metavar="FRACTION", help=OPTION_HELP["alpha"])] = None,
    perturbation: Annotated[
        list[str] | None,
        Option(
            metavar="TYPE",
            help="The perturbation to sweep, such as fog (brightness by default). For several, or all, only the "
            "breaking points are searched.",
        ),
    ] = None,
    calibration: Annotated[Path | None, Option(metavar="FILE", help=OPTION_HELP["calibration"])] = None,
    clip: Annotated[str | None, Option(metavar="NAME", help=OPTION_HELP["clip"])] = None,
    no_sweep: Annotated[bool, Option("--no-sweep", help="Skip the sweep.")] = False,
) -> None:
    """Test a detector and its tracker against your requirements.

    The report shows where they fail, and what to do next. Labels are optional. With requirements, the exit status is 0
    for a pass, 1 for a failure, and 3 for not enough data.
    """
    from sysuq_ros.api.evaluate import estimate_study, run_study
    from sysuq_ros.api.study_file import load_study
    from sysuq_ros.core.jit_processes import request_background_compilation

    request_background_compilation("scoring")
    all_options = {
        "model": model,
        "detections": detections,
        "require": require or None,
        "fitted": fitted,
        "tracks": options.parse_pairs(tracks, "--tracks NAME=SOURCE") if tracks else None,
        "alpha": alpha,
        "perturbation": perturbation or None,
        "calibration": calibration,
        "clip": clip,
        "sweep": False if no_sweep else None,
        **options.get_dataset_options(context),
    }
    allow_commands = options.is_command_allowed(context)
    if dry_run:
        with show_progress() as progress:
            estimate, warnings = estimate_study(load_study(recordings, allow_commands), all_options, progress)
        print(estimate)
        print_warnings(warnings)
        return
    with (
        stage_output(output_directory, overwrite=overwrite, is_directory=True) as staging_path,
        show_progress() as progress,
    ):
        report = run_study(load_study(recordings, allow_commands), all_options, progress)
        report.write(staging_path)
    report.remove_stale_files(output_directory)
    print_report(report, output_directory)
    exit_with_verdict(report.get_exit_verdict())
