import os
import threading
from contextlib import closing

import pytest

from sysuq_ros.nodes.snapshot_store import SnapshotStore, get_snapshot_path

TIMEOUT_S = 90


@pytest.fixture
def store(tmp_path):
    with closing(SnapshotStore(tmp_path / "monitor" / "state.json")) as store:
        yield store


def test_snapshot_path_depends_on_node_and_calibration(state_directory):
    assert get_snapshot_path("/front/monitor", "ab" * 32) == state_directory / f"sysuq/front/monitor/{'ab' * 8}.json"


def test_snapshot_path_defaults_to_ros_directory(monkeypatch, tmp_path):
    monkeypatch.delenv("ROS_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert get_snapshot_path("/monitor", "ab") == tmp_path / ".ros/sysuq/monitor/ab.json"


def test_store_distinguishes_missing_from_unreadable_file(store):
    assert store.load() is None
    store.path.mkdir(parents=True)
    assert store.load() == b""


def test_store_keeps_previous_file_and_returns_while_disk_is_slow(store, monkeypatch):
    store.save("first")
    assert store.flush(TIMEOUT_S)
    is_writing, may_finish = threading.Event(), threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: (is_writing.set(), may_finish.wait(TIMEOUT_S)))
    store.save("second")
    assert is_writing.wait(TIMEOUT_S)
    store.save("third")
    assert store.load() == b"first"
    may_finish.set()
    assert store.flush(TIMEOUT_S)
    assert store.load() == b"third"


def test_store_reports_write_error_until_write_succeeds(store):
    store.path.parent.touch()
    store.save("snapshot")
    assert store.flush(TIMEOUT_S)
    assert f"cannot write {store.path}" in store.error_message
    store.path.parent.unlink()
    store.save("snapshot")
    assert store.flush(TIMEOUT_S)
    assert (store.error_message, store.load()) == (None, b"snapshot")
