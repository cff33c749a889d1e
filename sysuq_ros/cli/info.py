"""`sysuq info`."""

import json
from typing import Annotated

from typer import Option

from sysuq_ros.cli import options
from sysuq_ros.cli.console import format_table, print_warnings
from sysuq_ros.core.option_help import OPTION_HELP


def list_topics(
    recording: options.RecordingArgument,
    as_json: options.JsonFlag = False,
    salvage: Annotated[bool, Option("--salvage", help=OPTION_HELP["salvage"])] = False,
) -> None:
    """List a recording's topics and their readable messages."""
    from rich.table import Column

    from sysuq_ros.recordings.reader import describe_recording

    topics, warnings = describe_recording(recording, salvage)
    print_warnings(warnings)
    if as_json:
        summaries = {name: {"type": topic.message_type, "count": topic.message_count} for name, topic in topics.items()}
        print(json.dumps({"topics": summaries}, indent=1))
        return
    columns = [Column("Topic"), Column("Messages", justify="right"), Column("Type")]
    print(
        format_table(columns, [(name, str(topic.message_count), topic.message_type) for name, topic in topics.items()])
    )
