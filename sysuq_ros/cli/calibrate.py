"""`sysuq calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from sysuq_ros.cli import options
from sysuq_ros.cli.console import print_warnings, show_progress
from sysuq_ros.core.files import stage_output
from sysuq_ros.core.option_help import OPTION_HELP

SOURCE_HELP = "A bag, a video, an image directory, or a table or .npz file of scores (FILE.npz:KEY)."


class CalibrateCommand(options.StrictCommand):
    flag_groups = (*options.DETECTION_FLAG_GROUPS, options.declare_label_flags, options.declare_scheduler_flag)


def write_calibration(
    context: Context,
    sources: Annotated[list[Path], Argument(help=SOURCE_HELP)],
    output_path: Annotated[Path, Option("--out", "-o", help="The JSON file to write.")],
    error_rate: Annotated[float, Option(help=OPTION_HELP["error_rate"])] = 0.1,
    method: Annotated[str, Option(help=OPTION_HELP["method"])] = "aps",
    temperature_scaling: Annotated[
        bool, Option("--temperature-scaling", help=OPTION_HELP["temperature_scaling"])
    ] = False,
    false_alarm_every: Annotated[
        str, Option(metavar="FRAMES|HOURSh", help="The clean frames or hours per false alarm, such as 100000 or 2h.")
    ] = "100000",
    clean_stream: Annotated[
        Path | None, Option(help="Other clean outputs in time order, to test the drift limit. They need no labels.")
    ] = None,
    channels: Annotated[str, Option(help=OPTION_HELP["channels"])] = "health,scores,image,set_size",
    spoilt_frames: Annotated[int | None, Option(help=OPTION_HELP["spoilt_frames"])] = None,
    set_size_limit: Annotated[float | None, Option(help=OPTION_HELP["set_size_limit"])] = None,
    logits: options.LogitsFlag = False,
    no_images: options.NoImagesFlag = False,
    overwrite: options.OverwriteFlag = False,
    model: options.ModelFlag = None,
    detections: options.DetectionsFlag = None,
) -> None:
    """Calibrate the monitor on clean data.

    With a detector as --model, also train the health model.
    """
    from sysuq_ros.api.calibrate import calibrate

    with stage_output(output_path, overwrite=overwrite) as staging_path, show_progress(log_long_tasks=True) as progress:
        report = calibrate(
            sources,
            model=model,
            detections=detections,
            false_alarm_every=false_alarm_every,
            clean_stream=clean_stream,
            logits=logits,
            use_images=not no_images,
            error_rate=error_rate,
            method=method,
            temperature_scaling=temperature_scaling,
            channels=channels,
            set_size_limit=set_size_limit,
            spoilt_frames=spoilt_frames,
            progress=progress,
            allow_commands=options.is_command_allowed(context),
            **options.get_dataset_options(context),
        )
        report.write(staging_path)
    print_warnings(report.collect_warnings())
    calibration = report.calibration
    print(f"Wrote {output_path}, for a {calibration.task} {'with' if calibration.has_images else 'without'} images.")
    report.print_summary()
