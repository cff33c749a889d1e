import errno
import os
import shutil
import subprocess
import sys
import threading
import time

import pytest
from mcap.reader import make_reader

from sysuq_ros.core.errors import InputError
from sysuq_ros.messages.definitions import IMAGE
from sysuq_ros.nodes.event_recorder import EventFileWriter, EventRecorder, OutputDirectory, RecordedMessage

BEFORE_S = 10
AFTER_S = 5
WRITE_TIMEOUT_S = 30


class RecorderDriver:
    """Gives an EventRecorder one message per second of a fake clock. Each message's time is that second."""

    def __init__(self, path, max_memory_bytes=10**8, max_disk_bytes=10**9, delete_oldest=False, message_bytes=100):
        self._now_s = 0
        self._path = path
        self._message_bytes = message_bytes
        directory = OutputDirectory(path, max_disk_bytes, delete_oldest)
        self.recorder = EventRecorder(directory, BEFORE_S, AFTER_S, max_memory_bytes, lambda: self._now_s)

    def advance_to(self, time_s):
        while self._now_s < time_s:
            self._now_s += 1
            self.recorder.add_message(RecordedMessage("/image", IMAGE, bytes(self._message_bytes), self._now_s))

    def trigger_at(self, time_s):
        self.advance_to(time_s)
        self.recorder.trigger("alarm", "a test")

    def record_event(self, time_s):
        self.trigger_at(time_s)
        self.advance_to(time_s + AFTER_S + 1)
        deadline = time.monotonic() + WRITE_TIMEOUT_S
        while self.recorder.is_recording:
            assert time.monotonic() < deadline, "the writer thread did not finish the file"
            time.sleep(0.01)

    def close_and_read_times(self):
        """Return the message times of each file."""
        self.recorder.close()
        times_by_file = []
        for path in sorted(self._path.glob("2*.mcap")):
            with path.open("rb") as file:
                times_by_file.append([message.log_time for *_, message in make_reader(file).iter_messages()])
        return times_by_file


def test_module_imports_without_rclpy():
    code = "import sys; sys.modules['rclpy'] = None; import sysuq_ros.nodes.event_recorder"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_file_spans_first_to_last_trigger_with_margins(tmp_path):
    driver = RecorderDriver(tmp_path)
    driver.trigger_at(100)
    driver.record_event(103)
    driver.record_event(200)
    assert driver.close_and_read_times() == [list(range(90, 109)), list(range(190, 206))]


def test_close_finishes_current_file(tmp_path):
    driver = RecorderDriver(tmp_path)
    driver.trigger_at(3)
    assert driver.close_and_read_times() == [[1, 2, 3]]


def test_hung_disk_drops_messages_without_blocking_or_exceeding_memory(tmp_path, monkeypatch):
    disk_recovered = threading.Event()
    write_message = EventFileWriter.write_message
    monkeypatch.setattr(
        EventFileWriter, "write_message", lambda *arguments: disk_recovered.wait() and write_message(*arguments)
    )
    driver = RecorderDriver(tmp_path, max_memory_bytes=50_000, message_bytes=10_000)
    driver.advance_to(20)
    assert driver.recorder.buffered_duration_s == 2
    driver.trigger_at(20)
    driver.advance_to(1000)
    assert driver.recorder.buffered_bytes <= 50_000
    assert driver.recorder.lost_message_count > 970
    disk_recovered.set()
    driver.recorder.close()


@pytest.mark.parametrize("delete_oldest", [False, True])
def test_quota_deletes_only_recordings_and_only_with_delete_oldest(tmp_path, delete_oldest):
    unrelated_path = tmp_path / "1_unrelated.mcap"
    unrelated_path.write_bytes(bytes(10**6))
    driver = RecorderDriver(tmp_path, max_disk_bytes=4 * 10**6, delete_oldest=delete_oldest, message_bytes=10**5)
    for time_s in range(100, 600, 100):
        driver.record_event(time_s)
    times_by_file = driver.close_and_read_times()
    assert 3 * 10**6 < sum(path.stat().st_size for path in tmp_path.glob("2*")) <= 4 * 10**6
    assert unrelated_path.exists()
    assert (100 in times_by_file[0], 505 in times_by_file[-1]) == (not delete_oldest, delete_oldest)
    assert ("max_disk_mb=4" in driver.recorder.error_message) != delete_oldest


def test_full_disk_is_reported_and_next_trigger_retries(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    driver = RecorderDriver(tmp_path)
    usage = shutil.disk_usage(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10**6))
        driver.record_event(100)
        assert "the disk is full" in driver.recorder.error_message
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        driver.record_event(200)
        assert "No space left" in driver.recorder.error_message
    driver.record_event(300)
    assert driver.recorder.error_message == ""
    assert driver.close_and_read_times() == [list(range(290, 306))]


def test_output_directory_rejects_path_of_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=f"folder={tmp_path / 'file'}"):
        OutputDirectory(tmp_path / "file", 10**6, delete_oldest=False)
