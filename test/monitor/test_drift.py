import tracemalloc

import numpy as np
import pytest
from scipy.integrate import quad
from support.classifiers import generate_images, simulate_classifier_outputs

from sysuq_ros import InputError, Monitor, perturbation, softmax
from sysuq_ros.monitor.drift import KAPPAS, build_reference_rows, compute_e_value, compute_surprisal

ROWS, LABELS = simulate_classifier_outputs(3000)
CLEAN_ROWS = simulate_classifier_outputs(20_000, seed=1)[0]
SHIFTED_ROWS = simulate_classifier_outputs(300, seed=2, sharpness=0.5)[0]


def get_alarm_mask(monitor, rows, images=None, is_video=False):
    frames = enumerate(zip(rows, [None] * len(rows) if images is None else images, strict=True))
    return np.array([monitor.update(*frame, index / 30 if is_video else None).is_alarm for index, frame in frames])


def count_alarms(alarm_mask):
    return int((np.diff(alarm_mask.astype(int), prepend=0) > 0).sum())


def replay_shift(monitor):
    return [monitor.update(row) for row in (*CLEAN_ROWS[:500], *SHIFTED_ROWS, *CLEAN_ROWS[500:700])]


@pytest.mark.parametrize("latch", [False, True])
def test_drift_alarm_reports_cause_and_onset(latch):
    readings = replay_shift(Monitor.calibrate(ROWS, LABELS, latch=latch))
    first = next(reading for reading in readings if reading.out_of_calibration)
    assert 500 < first.frame < 530
    assert all(reading.out_of_calibration for reading in readings[first.frame : 830])
    assert first.onset == pytest.approx(500, abs=10)
    assert first.cause.startswith(("confidence fell", "score of class"))


@pytest.mark.parametrize("latch", [False, True])
def test_drift_alarm_needs_reset_only_if_latched(latch):
    monitor = Monitor.calibrate(ROWS, LABELS, latch=latch)
    assert replay_shift(monitor)[-1].out_of_calibration == latch
    monitor.reset()
    assert not monitor.update(CLEAN_ROWS[0]).out_of_calibration


@pytest.mark.parametrize("scene_length", [1, 20, 300])
def test_false_alarms_stay_within_budget(scene_length):
    monitor = Monitor.calibrate(ROWS, LABELS, false_alarm_every=1000)
    indices = np.arange(100_000) // scene_length % len(CLEAN_ROWS)
    alarm_mask = get_alarm_mask(monitor, CLEAN_ROWS[indices], is_video=scene_length > 1)
    assert count_alarms(alarm_mask) <= 100
    assert alarm_mask.mean() <= 100 * (scene_length + 50) / 100_000 / 3  # an alarm lasts its scene and 50 frames


@pytest.mark.parametrize("kappa", KAPPAS)
def test_e_value_has_mean_one_on_uniform_p_values(kappa):
    mean, _ = quad(lambda surprisal: compute_e_value(surprisal, kappa) * np.exp(-surprisal), 0, 300)
    assert mean == pytest.approx(1)


@pytest.mark.parametrize("distribution", ["normal", "exponential", "poisson"])
@pytest.mark.parametrize("is_rising", [False, True])
def test_p_values_are_valid_including_tails(distribution, is_rising):
    rng, p_values = np.random.default_rng(0), []
    for _ in range(100):
        samples, test_values = getattr(rng, distribution)(size=(2, 200)).astype(float)
        row = build_reference_rows(samples[:, None], [np.arange(200)], np.ones(1), first_tail_column=0)[0]
        p_values += [np.exp(-compute_surprisal(row, value, is_rising)) for value in test_values]
    for level in (0.002, 0.01, 0.1, 0.5):
        assert np.mean(np.array(p_values) <= level) <= level


def test_unlabelled_calibration_has_no_sets():
    reading = Monitor.calibrate(ROWS).update(CLEAN_ROWS[0])
    assert (reading.labels, reading.set_size, reading.health) == ([], None, None)


def test_unlabelled_calibration_detects_drift():
    monitor = Monitor.calibrate(ROWS)
    assert not get_alarm_mask(monitor, CLEAN_ROWS[:2000]).any()
    assert get_alarm_mask(monitor, SHIFTED_ROWS)[-1]


def test_calibrate_rejects_channels_without_inputs():
    with pytest.raises(InputError, match="set_size channel needs labels"):
        Monitor.calibrate(ROWS, channels=["set_size", "health"])


@pytest.mark.parametrize(("channel", "cause"), [("scores", "no detections"), ("image", None)])
def test_no_detection_rule_belongs_to_scores_channel(channel, cause):
    scores = np.random.default_rng(0).uniform(0.3, 1, (300, 3))
    monitor = Monitor.calibrate_detector(scores, images=generate_images(300), channels=[channel])
    assert [monitor.update([], image) for image in generate_images(100, 1)][-1].cause == cause


def test_clean_stream_prevents_alarms_on_correlated_frames():
    long_scenes, stream = np.repeat(CLEAN_ROWS[:150], 100, axis=0), np.repeat(CLEAN_ROWS[500:1000], 20, axis=0)
    assert count_alarms(get_alarm_mask(Monitor.calibrate(ROWS, LABELS), long_scenes)) > 10
    monitor = Monitor.calibrate(ROWS, LABELS, clean_stream=stream)
    assert 15 <= monitor.calibration.block <= 25
    assert count_alarms(get_alarm_mask(monitor, long_scenes)) == 0


def test_calibrate_rejects_shifted_clean_stream():
    with pytest.raises(InputError, match="clean stream raises the flag"):
        Monitor.calibrate(ROWS, LABELS, clean_stream=SHIFTED_ROWS)


def test_static_scene_alarms_only_on_change():
    monitor = Monitor.calibrate(ROWS, LABELS, images=generate_images(3000))
    image = next(generate_images(1, seed=1))
    sensor_noise, strong_noise = perturbation("gaussian_noise", 0.002), perturbation("gaussian_noise", severity=1)
    clean_images = (sensor_noise(image) for _ in range(10_000))
    assert not get_alarm_mask(monitor, [CLEAN_ROWS[0]] * 10_000, clean_images, is_video=True).any()
    assert get_alarm_mask(monitor, [CLEAN_ROWS[0]] * 60, (strong_noise(image) for _ in range(60)), is_video=True)[-1]


def test_identical_images_alarm_as_frozen_camera():
    monitor = Monitor.calibrate(ROWS, LABELS, images=generate_images(3000))
    image = next(generate_images(1, seed=1))
    assert get_alarm_mask(monitor, CLEAN_ROWS[:40], [image] * 40, is_video=True).argmax() == 29
    assert monitor.update(CLEAN_ROWS[0], image, 0.0).cause == "frozen camera"


def test_outlier_rule_alarms_while_scores_are_stuck():
    monitor = Monitor.calibrate(ROWS, LABELS, channels=["scores"])
    assert 600 < get_alarm_mask(monitor, [np.full(5, 0.2)] * 700, is_video=True).argmax() < 700
    assert not get_alarm_mask(monitor, CLEAN_ROWS[:60], is_video=True)[-1]


def test_set_size_rule_alarms_alone():
    monitor = Monitor.calibrate(ROWS, LABELS, channels=["set_size"])
    assert not get_alarm_mask(monitor, CLEAN_ROWS).any()
    assert [monitor.update(row) for row in SHIFTED_ROWS][-1].cause == "mean set size over its limit"


@pytest.mark.parametrize("has_class_scores", [False, True])
def test_detection_count_shift_raises_alarm(has_class_scores):
    rng = np.random.default_rng(0)

    def generate_scores(count):
        scores = rng.uniform(0.3, 1, count)
        return scores[:, None] * [1, 0.1] if has_class_scores else scores

    frames = [generate_scores(rng.poisson(6)) for _ in range(1500)]
    monitor = Monitor.calibrate_detector(frames, [np.where(rng.random(len(frame)) < 0.7, 0, -1) for frame in frames])
    assert not get_alarm_mask(monitor, [generate_scores(rng.poisson(6)) for _ in range(3000)]).any()
    assert get_alarm_mask(monitor, [[]] * 40)[-1]
    assert not get_alarm_mask(monitor, [generate_scores(rng.poisson(6)) for _ in range(200)])[-1]
    assert get_alarm_mask(monitor, [generate_scores(80) for _ in range(60)])[-1]


@pytest.mark.parametrize("scores", [[np.nan] * 5, [0.5, 0.5], [2.0, -1, 0, 0, 0], [0.5] * 5, [np.inf, 0, 0, 0, 0]])
def test_invalid_scores_leave_state_unchanged(scores):
    monitor, reference = (Monitor.calibrate(ROWS, LABELS) for _ in range(2))
    for row in SHIFTED_ROWS[:30]:
        with pytest.raises(InputError):
            monitor.update(scores)
        assert monitor.update(row) == reference.update(row)


def test_monitor_memory_is_bounded():
    monitor = Monitor.calibrate(ROWS, LABELS)
    tracemalloc.start()
    get_alarm_mask(monitor, CLEAN_ROWS)
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < 20_000


@pytest.mark.parametrize("network", ["resnet50", "inception_v3", "mobilenet_v2"])
def test_drift_detects_noise_in_overconfident_networks(data_directory, network):
    logits = np.load(data_directory / f"logits/{network}.npz")
    monitor, detected_count = Monitor.calibrate(softmax(logits["calib"]), logits["calib_y"]), 0
    assert not get_alarm_mask(monitor, softmax(logits["clean"])).any()
    for case in (f"{noise}{severity}" for noise in ("gaussian", "shot", "impulse") for severity in range(1, 6)):
        monitor.reset()
        detected_count += get_alarm_mask(monitor, softmax(logits[case][:100])).any()
    assert detected_count >= 14
