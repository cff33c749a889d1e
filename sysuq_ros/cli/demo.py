"""`sysuq demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from sysuq_ros.cli import options
from sysuq_ros.cli.console import print_report, show_progress
from sysuq_ros.core.files import stage_output


def run_demo_study(
    output_directory: Annotated[
        Path, Option("--out", "-o", help="The output directory for the report and tables.")
    ] = Path("sysuq-demo"),
    overwrite: options.OverwriteFlag = False,
) -> None:
    """Run a complete evaluation on simulated landings."""
    from sysuq_ros.experiments.demo import run_demo
    from sysuq_ros.reports.monitor_replay import format_replay_summary

    with (
        stage_output(output_directory, overwrite=overwrite, is_directory=True) as staging_path,
        show_progress() as progress,
    ):
        report, replay_by_page = run_demo(staging_path, progress)
    print_report(report, output_directory)
    for page_path, replay in replay_by_page.items():
        print(f"\nThe monitor on {replay.name}:", *format_replay_summary(replay), sep="\n")
        print(f"Timeline: {output_directory / page_path}")
