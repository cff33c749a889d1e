"""`sysuq frames`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from sysuq_ros.cli import options
from sysuq_ros.cli.console import print_warnings, show_progress
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import stage_output


class FramesCommand(options.StrictCommand):
    flag_groups = (options.declare_image_flags,)


def export_images(
    context: Context,
    recordings: options.RecordingsArgument,
    directory: Annotated[Path, Argument(help="The new directory for the images and index.csv.")],
    every: Annotated[int, Option(min=1, metavar="N", help="Export every Nth image.")] = 1,
    budget: Annotated[
        int | None, Option(min=1, metavar="COUNT", help="Export this many images, evenly spaced over all recordings.")
    ] = None,
) -> None:
    """Export images to label, with their frame index."""
    import numpy as np

    from sysuq_ros.datasets.settings import DatasetSettings
    from sysuq_ros.recordings.frame_export import export_frames, select_budget_frames
    from sysuq_ros.recordings.image_directory import FRAME_INDEX_FILENAME
    from sysuq_ros.recordings.reader import open_source

    if budget and every > 1:
        raise InputError("--every and --budget both select the images: give one of them")
    with stage_output(directory, is_directory=True) as staging_path, show_progress() as progress:
        settings = options.build_command_settings(DatasetSettings, recordings, context)
        sources = {}
        for entry, name in zip(settings.recordings, settings.get_recording_names(), strict=True):
            # The labels of a study do not exist yet.
            reader_settings = settings.get_reader_settings(entry).model_copy(update={"labels": None})
            sources[name] = open_source(entry.path, reader_settings, require_images=True)
        images = {name: source.images for name, source in sources.items() if source.images}
        stamps_ns = {name: stream.get_stamps_ns() for name, stream in images.items()}
        if budget:
            indices = select_budget_frames(stamps_ns, budget)
        else:
            indices = {name: np.arange(0, len(stamps), every) for name, stamps in stamps_ns.items()}
        image_count = sum(map(len, indices.values()))
        export_frames(images, indices, staging_path, progress("Exporting", image_count))
    for name, source in sources.items():
        print_warnings([f"{name}: " * (len(sources) > 1) + warning for warning in source.collect_warnings()])
    print(
        f"Wrote {image_count} images to {directory}. Once labelled, evaluate with --labels FILE "
        f"--frame-index {directory / FRAME_INDEX_FILENAME}"
    )
