import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sysuq_ros import Tracker


@given(
    sizes_per_frame=st.floats(0, 5),
    size_px=st.sampled_from([4, 16, 60]),
    frame_rate=st.sampled_from([5, 10, 30, 60]),
    heading=st.floats(0, 2 * np.pi),
)
def test_tracker_keeps_one_id_at_any_speed(sizes_per_frame, size_px, frame_rate, heading):
    rng = np.random.default_rng(0)
    displacement = sizes_per_frame * size_px * np.array([np.cos(heading), np.sin(heading)] * 2)
    tracker = Tracker()
    matched_ids = []
    for frame in range(20):
        box = np.array([0, 0, size_px, size_px]) + frame * displacement + rng.normal(0, 0.02 * size_px, 4)
        tracks = tracker.update([box], [0.9], frame / frame_rate)
        matched_ids.append(tracks.ids[tracks.confirmed & (tracks.detections == 0)].tolist())
    assert len(matched_ids[6]) == 1
    assert matched_ids[6:] == [matched_ids[6]] * 14


def test_tracker_rarely_confirms_uniform_clutter():
    rng = np.random.default_rng(0)
    tracker = Tracker()
    confirmed_ids = set()
    for frame in range(500):
        top_left = rng.uniform(0, 1000, (10, 2))
        tracks = tracker.update(np.hstack((top_left, top_left + 16)), [0.9] * 10, frame / 10)
        confirmed_ids |= set(tracks.ids[tracks.confirmed].tolist())
    assert len(confirmed_ids) < 5000 * 0.001
