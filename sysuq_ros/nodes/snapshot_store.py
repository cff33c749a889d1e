"""The file in which a live monitor node keeps its alarm state across restarts. It needs no ROS."""

import os
import threading
from pathlib import Path

MAX_SNAPSHOT_BYTES = 1 << 24
CLOSE_TIMEOUT_S = 2.0  # a hung file system must not block the shutdown
HASH_PREFIX_LENGTH = 16


def get_snapshot_path(node_name: str, calibration_sha256: str) -> Path:
    """Return the path under ROS_HOME for the fully qualified `node_name` and a calibration."""
    # Path.expanduser would raise for a user without a home directory.
    ros_home = Path(os.path.expanduser(os.environ.get("ROS_HOME") or "~/.ros")).absolute()  # noqa: PTH111
    return Path(ros_home, "sysuq", node_name.strip("/"), f"{calibration_sha256[:HASH_PREFIX_LENGTH]}.json")


class SnapshotStore:
    """Replaces the file at `path` atomically, in a thread of its own. Only the newest pending snapshot is written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.error_message: str | None = None  # why the last write failed
        self._condition = threading.Condition()
        self._pending_snapshot: str | None = None
        self._written_snapshot: str | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="snapshot store", daemon=True)
        self._thread.start()

    def load(self) -> bytes | None:
        """Return the stored snapshot: None if there is no file, and empty if it cannot be read."""
        try:
            with self.path.open("rb") as file:
                return file.read(MAX_SNAPSHOT_BYTES)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:
            return b""

    def save(self, snapshot: str) -> None:
        """Queue `snapshot`, and return at once."""
        with self._condition:
            self._pending_snapshot = snapshot
            self._condition.notify_all()

    def flush(self, timeout_s: float) -> bool:
        """Wait until no write is pending, and return whether that happened within `timeout_s`."""
        with self._condition:
            return self._condition.wait_for(lambda: self._pending_snapshot is None, timeout_s)

    def close(self) -> None:
        """Write the pending snapshot, and stop the thread."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        self._thread.join(CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        while (snapshot := self._wait_for_snapshot()) is not None:
            try:
                if snapshot != self._written_snapshot or not self.path.exists():
                    self._write_file(snapshot)
                self._written_snapshot = snapshot
                self.error_message = None
            except OSError as error:
                self._written_snapshot = None
                self.error_message = f"cannot write {self.path} ({error.strerror})"
            with self._condition:
                if self._pending_snapshot is snapshot:
                    self._pending_snapshot = None
                self._condition.notify_all()

    def _wait_for_snapshot(self) -> str | None:
        """Return the next snapshot to write, or None once the store is closed and none is pending."""
        with self._condition:
            self._condition.wait_for(lambda: self._pending_snapshot is not None or self._is_closed)
            return self._pending_snapshot

    def _write_file(self, snapshot: str) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        staging_path = self.path.with_suffix(".tmp")  # a fixed name, so that crashes leave at most one file behind
        with staging_path.open("w", encoding="utf-8") as file:
            file.write(snapshot)
            file.flush()
            os.fsync(file.fileno())  # otherwise a power failure can leave an empty file
        staging_path.replace(self.path)
