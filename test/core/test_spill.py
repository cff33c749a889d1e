import tempfile

import numpy as np
import pytest

from sysuq_ros.core.spill import MIN_MAPPED_BYTES, SpillStore
from sysuq_ros.core.temporary_directories import remove_temporary_directories

LARGE_ARRAY = np.arange(MIN_MAPPED_BYTES // 4)


@pytest.fixture(autouse=True)
def temporary_root(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


def test_spill_store_keeps_small_arrays_in_memory(temporary_root):
    handle = SpillStore().put({"values": np.arange(3)})
    assert handle.load()["values"].tolist() == [0, 1, 2]
    assert not any(temporary_root.iterdir())


@pytest.mark.parametrize("expected", [LARGE_ARRAY[:3], LARGE_ARRAY], ids=["in memory", "mapped"])
def test_spilled_arrays_load_as_independent_writable_arrays(expected):
    handle = SpillStore().put({"values": expected})
    loaded_array = handle.load()["values"]
    assert type(loaded_array) is np.ndarray
    loaded_array[0] = -1
    np.testing.assert_array_equal(handle.load()["values"], np.arange(len(expected)))


def test_spill_directory_is_removed_with_last_handle(temporary_root):
    handle = SpillStore().put({"values": LARGE_ARRAY})
    assert any(temporary_root.glob("*/*.npy"))
    del handle
    assert not any(temporary_root.iterdir())


def test_spill_directory_is_removed_on_forced_exit(temporary_root, monkeypatch):
    monkeypatch.setattr("sysuq_ros.core.temporary_directories._directories", set())  # spare those of other tests
    store = SpillStore()
    store.put({"values": LARGE_ARRAY})
    assert any(temporary_root.iterdir())
    remove_temporary_directories()
    assert not any(temporary_root.iterdir())
