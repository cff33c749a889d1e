"""`sysuq monitor`."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

from sysuq_ros.cli import options
from sysuq_ros.cli.calibrate import SOURCE_HELP
from sysuq_ros.cli.console import print_warnings, show_progress
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import stage_output

if TYPE_CHECKING:
    from sysuq_ros.perturbations.schedule import PerturbationChain


class MonitorCommand(options.StrictCommand):
    flag_groups = options.DETECTION_FLAG_GROUPS


def monitor_recording(
    context: Context,
    sources: Annotated[list[Path], Argument(help=SOURCE_HELP)],
    calibration_path: Annotated[Path, Option("--calibration", help="A file from `sysuq calibrate`.")],
    output_path: Annotated[
        Path | None,
        Option("--out", "-o", help="A CSV file for the readings. The timeline page gets the same name, with .html."),
    ] = None,
    latch: Annotated[bool, Option("--latch", help="Keep the alarm active once it is raised.")] = False,
    fail_on_alarm: Annotated[
        bool, Option("--fail-on-alarm", help="Exit with status 1 if any recording raises an alarm.")
    ] = False,
    perturb: Annotated[str | None, Option(metavar="TYPE=AMOUNT", help="Perturb the images, such as fog=1.5.")] = None,
    onset: Annotated[int, Option(min=0, metavar="FRAME", help="The first frame that --perturb applies to.")] = 0,
    any_model: Annotated[bool, Option("--any-model", help="Accept another model, such as a corrupted copy.")] = False,
    logits: options.LogitsFlag = False,
    no_images: options.NoImagesFlag = False,
    overwrite: options.OverwriteFlag = False,
    model: options.ModelFlag = None,
    detections: options.DetectionsFlag = None,
) -> None:
    """Run the monitor over scores, recordings or images. It restarts on each."""
    from sysuq_ros.datasets.dataset import Dataset
    from sysuq_ros.datasets.loading import LabelPolicy
    from sysuq_ros.evaluation.monitor_replay import MonitorReplay, replay_monitor
    from sysuq_ros.evaluation.settings import ReplaySettings
    from sysuq_ros.monitor.calibration import Calibration
    from sysuq_ros.monitor.monitor import Monitor
    from sysuq_ros.perturbations.schedule import AllFrames
    from sysuq_ros.reports.monitor_replay import (
        MAX_ILLUSTRATED_RECORDING_COUNT,
        collect_replay_warnings,
        format_replays_summary,
        write_readings_csv,
        write_replay_page,
    )

    settings = options.build_command_settings(
        ReplaySettings,
        sources,
        context,
        model=model,
        detections=detections,
        calibration=calibration_path,
        latch=latch,
        perturb=perturb,
        onset=onset,
        any_model=any_model,
        logits=logits,
        use_images=not no_images,
    )
    calibration = Calibration.load(settings.calibration)
    if settings.any_model:
        origin = calibration.origin.model_copy(update={"model_sha256": None})
        calibration = calibration.model_copy(update={"origin": origin})
    if output_path and output_path.suffix.lower() == ".html":
        raise InputError(f"--out is {output_path}, but it names the CSV file, not the page: end it in .csv")
    output_paths = [output_path, output_path.with_suffix(".html")] if output_path else []
    with ExitStack() as stack, show_progress() as progress:
        staging_paths = [stack.enter_context(stage_output(path, overwrite=overwrite)) for path in output_paths]
        schedule = AllFrames(_parse_perturbation(settings.perturb), settings.onset)
        origins = {"the calibration": calibration.origin}
        dataset = Dataset.open(settings, progress, LabelPolicy.OPTIONAL, logits=settings.logits, origins=origins)
        monitor = Monitor(calibration, settings.latch)
        replays: list[MonitorReplay] = []
        alarmed_count = 0
        for index in range(len(dataset)):
            with_details = bool(output_path) and alarmed_count < MAX_ILLUSTRATED_RECORDING_COUNT
            replay = replay_monitor(
                dataset,
                monitor,
                schedule,
                progress,
                use_images=settings.use_images,
                with_details=with_details,
                index=index,
            )
            replays.append(replay)
            alarmed_count += bool(replay.alarms)
        if staging_paths:
            write_readings_csv(replays, staging_paths[0])
            write_replay_page(replays, staging_paths[1])
    print_warnings(collect_replay_warnings(replays))
    print(*format_replays_summary(replays), sep="\n")
    if output_paths:
        print(f"Wrote {output_paths[0]} and {output_paths[1]}")
    else:
        print("For each reading and the timeline page, add -o FILE.csv")
    if fail_on_alarm and alarmed_count:
        raise Exit(1)


def _parse_perturbation(text: str | None) -> "PerturbationChain":
    from sysuq_ros.perturbations.perturbation import Perturbation
    from sysuq_ros.perturbations.schedule import PerturbationStep

    if text is None:
        return ()
    if not (match := re.fullmatch(r"([\w.-]+)=([-+]?(\d+\.?\d*|\.\d+))", text)):
        raise InputError(f"invalid value '{text}': write --perturb TYPE=AMOUNT, such as gaussian_noise=0.08")
    perturbation = Perturbation(match[1], float(match[2]))
    return (PerturbationStep(perturbation.perturbation_type, perturbation.amount),)
