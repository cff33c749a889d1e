import pytest

from sysuq_ros.ros.synchronizer import FrameSynchronizer, StampBuffer


@pytest.fixture
def synchronizer_and_buffer():
    """A frame is its stamp, and it waits up to 1 s for one part."""
    synchronizer = FrameSynchronizer(1.0, lambda stamp_ns: stamp_ns not in buffer)
    buffer = synchronizer.create_buffer()
    return synchronizer, buffer


def create_buffer(stamps_ns, **options):
    buffer = StampBuffer(**options)
    for stamp_ns in stamps_ns:
        buffer.add(stamp_ns, f"part {stamp_ns}")
    return buffer


def test_synchronizer_releases_frame_when_part_arrives(synchronizer_and_buffer):
    synchronizer, buffer = synchronizer_and_buffer
    synchronizer.add_frame(10, arrived_at=0.0)
    assert list(synchronizer.pop_ready_frames(0.5)) == []
    buffer.add(10, "image")
    assert list(synchronizer.pop_ready_frames(0.5)) == [10]
    assert list(synchronizer.pop_ready_frames(0.5)) == []


def test_synchronizer_keeps_order_until_timeout(synchronizer_and_buffer):
    synchronizer, buffer = synchronizer_and_buffer
    buffer.add(20, "image")
    for stamp_ns, arrived_at in ((10, 0.0), (20, 0.25), (30, 0.5)):
        synchronizer.add_frame(stamp_ns, arrived_at)
    assert list(synchronizer.pop_ready_frames(0.99)) == []
    assert list(synchronizer.pop_ready_frames(1.0)) == [10, 20]
    assert synchronizer.newest_frame == 30


def test_synchronizer_clear_discards_frames_and_parts(synchronizer_and_buffer):
    synchronizer, buffer = synchronizer_and_buffer
    synchronizer.add_frame(10, arrived_at=0.0)
    buffer.add(20, "image")
    synchronizer.clear()
    assert list(synchronizer.pop_ready_frames(5.0)) == []
    assert 20 not in buffer


def test_buffer_returns_latest_part_up_to_stamp():
    buffer = create_buffer([10, 20, 30])
    assert [buffer.get_latest(stamp_ns) for stamp_ns in (9, 20, 29)] == [None, "part 20", "part 20"]


def test_buffer_has_reached_stamps_up_to_newest():
    assert [create_buffer([10, 20]).has_reached(stamp_ns) for stamp_ns in (15, 20, 21)] == [True, True, False]
    assert not StampBuffer().has_reached(0)


@pytest.mark.parametrize("clears_on_rewind", [True, False])
def test_buffer_handles_clock_reset(clears_on_rewind):
    buffer = create_buffer([10, 20, 5], clears_on_rewind=clears_on_rewind)
    assert (5 in buffer, 20 in buffer) == (True, not clears_on_rewind)


def test_buffer_evicts_oldest_part():
    buffer = create_buffer([1, 2, 3], max_length=2)
    assert [buffer.pop(stamp_ns) for stamp_ns in (1, 2, 2)] == [None, "part 2", None]
