import numpy as np

from sysuq_ros.core.cache import ArrayCache


def test_cache_never_returns_corrupt_arrays(tmp_path):
    cache = ArrayCache(folder=tmp_path)
    arrays = {"a": np.arange(3), "b": np.ones(2)}
    cache.put({"key": arrays})
    (path,) = tmp_path.iterdir()
    data = path.read_bytes()
    assert cache.get("key").keys() == arrays.keys()
    for index in range(len(data)):
        for bit in (1, 64):
            path.write_bytes(data[:index] + bytes([data[index] ^ bit]) + data[index + 1 :])
            if (loaded_arrays := cache.get("key")) is not None:
                np.testing.assert_equal(loaded_arrays, arrays)
