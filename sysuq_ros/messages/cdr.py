"""Field-by-field serialization in CDR, and deserialization from CDR or the ROS 1 format."""

import struct
from collections.abc import Sequence
from typing import Any

from sysuq_ros.core.errors import InputError

BIG_ENDIAN_CDR = b"\x00\x00"
LITTLE_ENDIAN_CDR = b"\x00\x01"
ENCAPSULATION_BYTES = 4  # the representation identifier above, then two bytes of options
NS_PER_SECOND = 1_000_000_000


def is_same_frame_id(first: str, second: str) -> bool:
    """Compare two frame ids. An empty one matches any other, and ROS 1's leading slash is ignored."""
    return not first or not second or first.lstrip("/") == second.lstrip("/")


class CdrReader:
    def __init__(self, data: bytes, ros1: bool = False) -> None:
        if not ros1 and data[:2] not in (BIG_ENDIAN_CDR, LITTLE_ENDIAN_CDR):
            raise InputError("the message is not plain CDR: record it with a standard ROS 2 middleware")
        self.ros1 = ros1
        self._byte_order = "<" if ros1 or data[1] else ">"
        self._data = memoryview(data)[0 if ros1 else ENCAPSULATION_BYTES :]
        self._offset = 0

    def read_bytes(self, size: int) -> memoryview:
        if self._offset + size > len(self._data):
            raise InputError("the message is truncated mid-field: check that the topic has the type it declares")
        self._offset += size
        return self._data[self._offset - size : self._offset]

    def read_number(self, format_code: str) -> Any:
        """Read one value of the `struct` type `format_code`."""
        size = struct.calcsize(format_code)
        self._offset += 0 if self.ros1 else -self._offset % size
        return struct.unpack(self._byte_order + format_code, self.read_bytes(size))[0]

    def read_byte_array(self) -> memoryview:
        return self.read_bytes(self.read_number("I"))

    def read_string(self) -> str:
        return bytes(self.read_byte_array()).rstrip(b"\0").decode(errors="replace")

    def read_stamp(self) -> int:
        """Read a time, and return it in nanoseconds."""
        return int(self.read_number("I" if self.ros1 else "i") * NS_PER_SECOND + self.read_number("I"))

    def read_header(self) -> tuple[int, str]:
        """Read a std_msgs/Header, and return its stamp in nanoseconds and its frame id."""
        if self.ros1:
            self.read_number("I")  # the sequence number
        return self.read_stamp(), self.read_string()


class CdrWriter:
    """Writes little-endian CDR. Each write returns the writer, for chaining."""

    def __init__(self) -> None:
        self._parts: list[bytes | memoryview] = [LITTLE_ENDIAN_CDR + b"\x00\x00"]
        self._offset = 0

    def write_number(self, format_code: str, value: float) -> "CdrWriter":
        return self.write_numbers(format_code, (value,))

    def write_numbers(self, format_code: str, values: Sequence[float]) -> "CdrWriter":
        padding = -self._offset % struct.calcsize(format_code)
        return self._append(struct.pack(f"<{padding}x{len(values)}{format_code}", *values))

    def write_byte_array(self, data: bytes | memoryview) -> "CdrWriter":
        return self.write_number("I", len(data))._append(data)

    def write_string(self, value: str) -> "CdrWriter":
        return self.write_byte_array(value.encode() + b"\0")

    def write_stamp(self, stamp_ns: int) -> "CdrWriter":
        return self.write_number("i", stamp_ns // NS_PER_SECOND).write_number("I", stamp_ns % NS_PER_SECOND)

    def write_header(self, stamp_ns: int, frame_id: str) -> "CdrWriter":
        return self.write_stamp(stamp_ns).write_string(frame_id)

    def to_bytes(self) -> bytes:
        return b"".join(self._parts)

    def _append(self, data: bytes | memoryview) -> "CdrWriter":
        self._parts.append(data)
        self._offset += len(data)
        return self
