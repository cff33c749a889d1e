import numpy as np
import pytest
from scipy.special import expit
from support.scenes import write_mot_sequence

from sysuq_ros import evaluate


def make_rows(frames, track_id, x, *columns):
    return [[frame, track_id, x, 0, 40, 40, *columns] for frame in frames]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    frames = range(1, 31)
    truth = make_rows(frames, 1, 0, 1, 1, 1) + make_rows(frames, 2, 600, 0, 7, 1) + make_rows(frames, 3, 900, 1, 1, 1)
    detections = (
        make_rows([1, 2, 4, 5], -1, 0, 0.9)  # object 1, lost after frame 5
        + make_rows([1, 2, 3], -1, 300, 0.9)  # false positives
        + make_rows(frames, -1, 600, 0.9)  # a static person, which is ignored
        + make_rows([1], -1, 900, 0.3)  # object 3, with a score too low for confirmation
    )
    return evaluate(write_mot_sequence(tmp_path_factory.mktemp("scene"), 30, truth, detections), designs=["naive"])


def test_track_on_ignored_box_is_excluded(results):
    assert len(results.tracks["naive"]) == 3


def test_lost_track_has_expected_existence(results):
    track = results.tracks["naive"][0]
    hit_ratio, miss_ratio = np.log(9), np.log(0.1)
    initial_ratios = np.cumsum([hit_ratio, hit_ratio, miss_ratio, hit_ratio])
    capped_ratios = np.log(99) + 0.5 + miss_ratio * np.arange(5)  # from its fifth frame on
    assert track.predicted == pytest.approx(expit([*initial_ratios, *capped_ratios]).mean())
    assert (track.true, track.end_s, track.dece) == pytest.approx((4 / 9, 0.8, 0.1))


def test_false_track_cost_equals_predicted_existence(results):
    track = results.tracks["naive"][1]
    assert (track.true, track.cost, track.dece) == pytest.approx((0, track.predicted, 0.9))


def test_single_detection_track_has_bernoulli_noise_floor(results):
    track = results.tracks["naive"][2]
    assert (track.true, track.noise_floor) == pytest.approx((1 / 2, 2 * 0.3 * 0.7))


@pytest.mark.parametrize(
    ("error_type", "expected"),
    [("false_confirmations", (1, 1)), ("false_rejections", (1, 2)), ("premature_endings", (1, 1))],
)
def test_decision_errors_are_counted(results, error_type, expected):
    error_rate = getattr(results.trackers["naive"], error_type)
    assert (error_rate.count, error_rate.of) == expected
