import threading
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sysuq_ros.inference import parallel
from sysuq_ros.inference.parallel import run_task_streams

TIMEOUT_S = 60


def make_stream(values):
    """Return a stream whose tasks return `values`, and raise the exceptions among them."""

    def get_value(value):
        if isinstance(value, Exception):
            raise value
        return value

    return (partial(get_value, value) for value in values)


@given(st.lists(st.lists(st.integers(), max_size=20), max_size=6), st.integers(1, 8))
def test_task_streams_yield_each_stream_in_order(value_lists, worker_count):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(parallel, "WORKER_COUNT", worker_count)
        results = list(run_task_streams(list(map(make_stream, value_lists))))
    for stream_index, values in enumerate(value_lists):
        assert [result for index, result in results if index == stream_index] == [*values, None]


def test_task_streams_advance_concurrently(monkeypatch):
    monkeypatch.setattr(parallel, "WORKER_COUNT", 3)
    barrier = threading.Barrier(3)

    def wait_for_other_streams():
        yield partial(int, barrier.wait(TIMEOUT_S))

    results = run_task_streams([wait_for_other_streams() for _ in range(3)])
    assert sorted(result for _, result in results if result is not None) == [0, 1, 2]


def test_task_streams_raise_first_error_after_earlier_streams(monkeypatch):
    monkeypatch.setattr(parallel, "WORKER_COUNT", 3)
    has_later_stream_failed = threading.Event()

    def wait_then_yield(values):
        assert has_later_stream_failed.wait(TIMEOUT_S)
        yield from make_stream(values)

    def fail_at_once():
        has_later_stream_failed.set()
        raise ValueError("later")
        yield

    results = []
    with pytest.raises(ValueError, match="earlier"):
        results.extend(
            run_task_streams([wait_then_yield([1]), wait_then_yield([ValueError("earlier")]), fail_at_once()])
        )
    assert results == [(0, 1), (0, None)]


def test_task_streams_stop_with_their_consumer():
    values = iter(range(10**6))
    results = run_task_streams([make_stream(values)])
    next(results)
    results.close()
    assert next(values) < 1000


def test_task_streams_bound_read_ahead_behind_slow_task(monkeypatch):
    monkeypatch.setattr(parallel, "WORKER_COUNT", 2)
    has_read_too_far = threading.Event()

    def iter_tasks():
        yield partial(has_read_too_far.wait, 0.2)
        yield from make_stream(range(parallel.MAX_PENDING_ITEMS))
        yield has_read_too_far.set

    results = run_task_streams([iter_tasks()])
    assert next(results) == (0, False)
    results.close()
