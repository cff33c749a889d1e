"""Buffers the most recent messages, and on a trigger writes them and the following ones to an MCAP file.

A writer thread does the file I/O, so adding a message never waits for the disk. This module does not need ROS.
"""

import errno
import os
import re
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import BinaryIO, NamedTuple

from sysuq_ros.core.errors import InputError, summarize_error
from sysuq_ros.messages.mcap_writer import McapWriter

MEGABYTE = 1_000_000
RESERVED_DISK_BYTES = 100 * MEGABYTE  # stay free, for other programs' logs
MESSAGE_OVERHEAD_BYTES = 400  # an upper bound on a message's record and index entries
FILE_OVERHEAD_BYTES = 50_000  # for the schemas and the summary section
SPACE_CHECK_INTERVAL_BYTES = 8 * MEGABYTE  # other programs also fill the disk
PRE_TRIGGER_MEMORY_FRACTION = 0.8  # the remainder buffers the messages that arrive while a file is opened
MAX_EVENT_DURATION_S = 60.0  # after an event's first trigger, from which another trigger starts a new file
POLL_PERIOD_S = 0.1
INCOMPLETE_SUFFIX = ".active"
RECORDING_NAME_PATTERN = re.compile(r"\d{8}T\d{6}\.\d{6}Z_\w+\.mcap(\.active)?")


class RecordedMessage(NamedTuple):
    topic: str
    message_type: str
    data: bytes
    received_ns: int  # on the node's ROS clock

    @property
    def size_bytes(self) -> int:
        return len(self.data) + MESSAGE_OVERHEAD_BYTES


class _BufferEntry(NamedTuple):
    added_at: float  # steady seconds
    message: RecordedMessage


@dataclass
class _Event:
    label: str
    cause: str
    triggered_at: float  # steady seconds
    ends_at: float


class OutputDirectory:
    """The directory of the recordings, and its quota. Other files neither count toward the quota nor get deleted."""

    def __init__(self, path: Path, max_bytes: int, delete_oldest: bool) -> None:
        self.path = path.expanduser().absolute()
        self._max_bytes = max_bytes
        self._delete_oldest = delete_oldest
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if error.errno != errno.ENOSPC:  # a full disk is not an invalid setting, and must not end the launch
                raise InputError(
                    f"recorder: cannot create folder={self.path} ({error.strerror}): set a writable directory"
                ) from None

    def create_file_path(self, label: str) -> Path:
        """Return a path for a new recording. File names sort by time."""
        self.path.mkdir(parents=True, exist_ok=True)
        timestamp = datetime.now(timezone.utc).strftime("%Y%m%dT%H%M%S.%fZ")
        return self.path / f"{timestamp}_{label}.mcap"

    def check_space(self, size_bytes: int) -> None:
        """Raise OSError if `reserve_space(size_bytes)` would fail. Delete nothing."""
        file_sizes = self._get_file_sizes()
        self._get_free_bytes(size_bytes, sum(size for path, size in file_sizes.items() if not self._is_deletable(path)))

    def reserve_space(self, size_bytes: int) -> int:
        """Delete old files if allowed, and return the free bytes. Raise OSError if they are under `size_bytes`."""
        file_sizes = self._get_file_sizes()
        used_bytes = sum(file_sizes.values())
        for path, size in file_sizes.items():
            if used_bytes + size_bytes > self._max_bytes and self._is_deletable(path):
                path.unlink(missing_ok=True)
                used_bytes -= size
        return self._get_free_bytes(size_bytes, used_bytes)

    def _is_deletable(self, path: Path) -> bool:
        return self._delete_oldest and path.suffix != INCOMPLETE_SUFFIX

    def _get_free_bytes(self, required_bytes: int, used_bytes: int) -> int:
        if used_bytes + required_bytes > self._max_bytes:
            raise OSError(
                errno.EDQUOT,
                f"the recordings have reached max_disk_mb={self._max_bytes / MEGABYTE:g}: "
                "move some elsewhere, or set delete_oldest",
            )
        free_disk_bytes = shutil.disk_usage(self.path).free - RESERVED_DISK_BYTES
        if free_disk_bytes < required_bytes:
            raise OSError(errno.ENOSPC, "the disk is full: free some space on it")
        return min(self._max_bytes - used_bytes, free_disk_bytes)

    def _get_file_sizes(self) -> dict[Path, int]:
        """Return the size in bytes of each recording, oldest first."""
        file_sizes = {}
        for path in sorted(self.path.iterdir()):
            if RECORDING_NAME_PATTERN.fullmatch(path.name):
                with suppress(FileNotFoundError):  # renamed or moved since the listing
                    file_sizes[path] = path.stat().st_size
        return file_sizes


class EventFileWriter:
    """Writes one MCAP file within the quota of its directory."""

    def __init__(self, file: BinaryIO, directory: OutputDirectory) -> None:
        self._file = file
        self._directory = directory
        self._mcap_writer = McapWriter(file, compress=False)  # compression would take CPU time from the pipeline
        self._required_bytes = FILE_OVERHEAD_BYTES  # the size of the file if it were finished now
        self._reserved_bytes = 0

    def write_message(self, message: RecordedMessage) -> None:
        """Write `message`, or raise OSError if there is no space for it."""
        self._required_bytes += message.size_bytes
        if self._required_bytes > self._reserved_bytes:
            self._file.flush()
            written_bytes = self._file.tell()
            free_bytes = self._directory.reserve_space(self._required_bytes - written_bytes)
            self._reserved_bytes = min(written_bytes + free_bytes, self._required_bytes + SPACE_CHECK_INTERVAL_BYTES)
        self._mcap_writer.write_message(message.topic, message.message_type, message.received_ns, message.data)

    def finish(self, cause: str) -> None:
        self._mcap_writer.finish(cause=cause)
        self._file.flush()
        os.fsync(self._file.fileno())  # a power loss may follow the event


@contextmanager
def open_event_file(path: Path, directory: OutputDirectory, cause: str) -> Iterator[EventFileWriter]:
    """Yield a writer, and finish its file even after an error. If that fails too, the file keeps INCOMPLETE_SUFFIX."""
    staging_path = path.with_name(path.name + INCOMPLETE_SUFFIX)
    with staging_path.open("xb") as file:
        writer = EventFileWriter(file, directory)
        try:
            yield writer
        finally:
            writer.finish(cause)
            staging_path.rename(path)


class EventRecorder:
    """Records from `before_s` before an event's first trigger to `after_s` after its last one."""

    def __init__(
        self,
        directory: OutputDirectory,
        before_s: float,
        after_s: float,
        max_memory_bytes: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.directory = directory
        self.buffered_bytes = 0
        self.lost_message_count = 0  # discarded because the disk was too slow
        self.file_count = 0
        self.last_path: Path | None = None
        self.error_message = ""  # why the last file is truncated or missing
        self._before_s = before_s
        self._after_s = after_s
        self._max_memory_bytes = max_memory_bytes
        self._clock = clock
        self._buffer = deque[_BufferEntry]()
        self._events = deque[_Event]()
        self._condition = threading.Condition()
        self._is_closed = False
        self._writer_thread = threading.Thread(target=self._write_events, name="recorder writer", daemon=True)
        self._writer_thread.start()

    @property
    def is_recording(self) -> bool:
        return bool(self._events)

    @property
    def buffered_duration_s(self) -> float:
        with self._condition:
            return self._buffer[-1].added_at - self._buffer[0].added_at if self._buffer else 0.0

    def add_message(self, message: RecordedMessage) -> None:
        with self._condition:
            self._buffer.append(_BufferEntry(self._clock(), message))
            self.buffered_bytes += message.size_bytes
            if self._events:
                while self.buffered_bytes > self._max_memory_bytes:
                    self._pop_oldest_message()
                    self.lost_message_count += 1
                self._condition.notify()
                return
            max_bytes = PRE_TRIGGER_MEMORY_FRACTION * self._max_memory_bytes
            while self.buffered_bytes > max_bytes or self.buffered_duration_s > self._before_s:
                self._pop_oldest_message()

    def trigger(self, label: str, cause: str) -> None:
        """Start an event, with `label` in its file's name and `cause` in the metadata, or extend the current one."""
        with self._condition:
            now = self._clock()
            event = self._events[-1] if self._events else None
            if event and now <= event.ends_at and now - event.triggered_at < MAX_EVENT_DURATION_S:
                event.ends_at = now + self._after_s
            else:
                self._events.append(_Event(label, cause, now, now + self._after_s))
            self._condition.notify()

    def close(self) -> None:
        """Finish the current file with the messages so far, and stop the writer thread."""
        with self._condition:
            self._is_closed = True
            self._condition.notify()
        self._writer_thread.join()

    def _pop_oldest_message(self) -> RecordedMessage:
        message = self._buffer.popleft().message
        self.buffered_bytes -= message.size_bytes
        return message

    def _write_events(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._events or self._is_closed)
                if not self._events:
                    return
                event = self._events[0]
            try:
                self._write_event(event)
                self.error_message = ""
            except Exception as error:  # the next trigger tries again
                self.error_message = getattr(error, "strerror", None) or summarize_error(error)
            with self._condition:
                self._events.popleft()

    def _write_event(self, event: _Event) -> None:
        path = self.directory.create_file_path(event.label)
        with self._condition:
            max_message_bytes = max((entry.message.size_bytes for entry in self._buffer), default=0)
        self.directory.reserve_space(FILE_OVERHEAD_BYTES + max_message_bytes)  # so that no empty file is created
        with open_event_file(path, self.directory, event.cause) as writer:
            while message := self._wait_for_message(event):
                writer.write_message(message)
        self.file_count += 1
        self.last_path = path

    def _wait_for_message(self, event: _Event) -> RecordedMessage | None:
        """Remove and return the next message of `event`, or return None at its end."""
        with self._condition:
            while not self._buffer and not self._is_closed and self._clock() <= event.ends_at:
                self._condition.wait(POLL_PERIOD_S)
            return self._pop_oldest_message() if self._buffer and self._buffer[0].added_at <= event.ends_at else None
