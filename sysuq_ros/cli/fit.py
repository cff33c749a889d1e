"""`sysuq fit`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from sysuq_ros.cli import options
from sysuq_ros.cli.console import print_warnings, show_progress
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import stage_output


class FitCommand(options.StrictCommand):
    flag_groups = (*options.DETECTION_FLAG_GROUPS, options.declare_label_flags, options.declare_trust_flag)


def write_fitted_tracker(
    context: Context,
    recordings: options.RecordingsArgument,
    tracker: Annotated[str, Option(help="The tracker to fit: regression or histogram.")],
    output_path: Annotated[Path, Option("--out", "-o", help="The JSON file to write.")],
    overwrite: options.OverwriteFlag = False,
    model: options.ModelFlag = None,
    detections: options.DetectionsFlag = None,
) -> None:
    """Fit the Regression or Histogram tracker on labelled recordings."""
    from sysuq_ros.datasets.dataset import load_tracking_dataset
    from sysuq_ros.evaluation.cross_validation import fit_tracker
    from sysuq_ros.evaluation.settings import TrackingRunSettings
    from sysuq_ros.tracking.tracker_types import get_tracker_type

    tracker_type = get_tracker_type(tracker)
    settings = options.build_command_settings(
        TrackingRunSettings, recordings, context, model=model, detections=detections
    )
    if tracker_type.trainer is None:
        raise InputError(f"--tracker {tracker_type.name} has nothing to fit: choose regression or histogram")
    with stage_output(output_path, overwrite=overwrite) as staging_path, show_progress() as progress:
        dataset = load_tracking_dataset(settings, progress)
        fit_tracker(tracker_type.name, dataset, settings).save(staging_path)
    print_warnings(dataset.collect_warnings())
    print(f"Wrote {output_path}")
