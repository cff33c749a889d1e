"""`sysuq track`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from sysuq_ros.cli import options
from sysuq_ros.cli.console import print_warnings, show_progress
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import stage_output


class TrackCommand(options.StrictCommand):
    flag_groups = (*options.DETECTION_FLAG_GROUPS, options.declare_label_flags)


def write_tracks(
    context: Context,
    recording: options.RecordingArgument,
    output_path: Annotated[
        Path, Option("--out", "-o", help="MOT text for *.txt, a file for viewers for *.mcap, and otherwise a bag.")
    ],
    tracker: Annotated[
        str | None, Option(help="baseline, naive, regression or histogram. By default, that of --fitted, or naive.")
    ] = None,
    fitted: Annotated[Path | None, Option(help="A file from `sysuq tune` or `sysuq fit`.")] = None,
    calibration: Annotated[
        Path | None, Option(help="A monitor calibration, to add the monitor's readings to the MCAP file.")
    ] = None,
    overwrite: options.OverwriteFlag = False,
    model: options.ModelFlag = None,
    detections: options.DetectionsFlag = None,
) -> None:
    """Run one tracker over a recording."""
    from sysuq_ros.evaluation.recording_tracking import create_tracker, track_recording
    from sysuq_ros.evaluation.settings import TrackExportSettings
    from sysuq_ros.reports.track_export import write_mot_tracks, write_track_bag, write_viewer_file

    settings = options.build_command_settings(
        TrackExportSettings, [recording], context, model=model, detections=detections, calibration=calibration
    )
    tracker_settings = settings.tracker if "tracker" in settings.model_fields_set else None
    selected_tracker = create_tracker(tracker, fitted, settings.fitted, tracker_settings)
    suffix = output_path.suffix.lower()
    is_mcap = suffix == ".mcap"
    is_bag = suffix not in (".txt", ".mcap")
    if calibration and not is_mcap:
        raise InputError(f"--calibration needs an MCAP file, and --out is {output_path}: end --out in .mcap")
    # An existing bag or MCAP file could be one of the user's recordings, so it is never replaced.
    with (
        stage_output(output_path, overwrite=overwrite and not is_bag, is_directory=is_bag) as staging_path,
        show_progress() as progress,
    ):
        calibration_path = settings.calibration if is_mcap else None
        tracked = track_recording(
            settings, selected_tracker, progress, with_ground_truth=is_mcap, calibration_path=calibration_path
        )
        warnings = list(tracked.warnings)
        if is_mcap:
            warnings += write_viewer_file(tracked, staging_path, progress)
        elif is_bag:
            write_track_bag(tracked, staging_path)
        else:
            write_mot_tracks(tracked, staging_path)
    print_warnings(warnings)
    print(f"Wrote {tracked.confirmed_track_count} confirmed tracks over {tracked.frame_count} frames to {output_path}")
