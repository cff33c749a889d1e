"""`sysuq convert`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context

from sysuq_ros.cli import options
from sysuq_ros.cli.console import print_warnings
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import stage_output


class ConvertCommand(options.StrictCommand):
    flag_groups = (
        options.declare_image_flags,
        options.declare_recorded_detection_flags,
        options.declare_label_flags,
        options.declare_runway_flag,
    )


def convert_recording(
    context: Context,
    recording: options.RecordingArgument,
    bag: Annotated[Path, Argument(help="The directory of the new bag.")],
    detections: options.DetectionsFlag = None,
) -> None:
    """Write a recording's images, detections and labels as a bag."""
    from sysuq_ros.datasets.settings import DatasetSettings
    from sysuq_ros.recordings.attachments import name_class_ids
    from sysuq_ros.recordings.bag_writer import encode_source_topics, write_bag
    from sysuq_ros.recordings.reader import open_source

    with stage_output(bag, is_directory=True) as staging_path:
        settings = options.build_command_settings(DatasetSettings, [recording], context, detections=detections)
        entry = settings.get_single_recording()
        source = name_class_ids(open_source(entry.path, settings.get_reader_settings(entry)))
        if not (topics := encode_source_topics(source)):
            print_warnings(source.collect_warnings())
            raise InputError(f"{recording} has no images, detections or ground truth to convert: see `sysuq info`")
        write_bag(staging_path, topics)
    print_warnings(source.collect_warnings())
    print(f"Wrote {bag} with {', '.join(topics)}")
