"""Writes ROS 2 messages to an MCAP file that embeds the definition of each message type."""

from functools import cache
from typing import BinaryIO

from mcap.writer import CompressionType, Writer

from sysuq_ros import __version__
from sysuq_ros.messages.definitions import load_typestore


@cache
def get_message_definition(message_type: str) -> bytes:
    return load_typestore().generate_msgdef(message_type, ros_version=2)[0].encode()


class McapWriter:
    def __init__(self, file: BinaryIO, compress: bool) -> None:
        self._writer = Writer(file, compression=CompressionType.ZSTD if compress else CompressionType.NONE)
        self._channel_ids: dict[tuple[str, str], int] = {}
        self._writer.start(profile="ros2", library=f"sysuq_ros {__version__}")

    def write_message(self, topic: str, message_type: str, time_ns: int, data: bytes) -> None:
        if (topic, message_type) not in self._channel_ids:
            schema_id = self._writer.register_schema(message_type, "ros2msg", get_message_definition(message_type))
            self._channel_ids[topic, message_type] = self._writer.register_channel(topic, "cdr", schema_id)
        self._writer.add_message(self._channel_ids[topic, message_type], time_ns, data, time_ns)

    def finish(self, **metadata: str) -> None:
        """Write `metadata` and the summary section. The file stays open."""
        self._writer.add_metadata("sysuq_ros", metadata)
        self._writer.finish()  # type: ignore[no-untyped-call]
