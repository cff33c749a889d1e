"""The shipped detector and calibration, on simulated landings that neither has seen."""

import zlib
from functools import cache

import numpy as np
import pytest
from support.stored import STORED_DIRECTORY

from sysuq_ros import Detector, Monitor, perturbation
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.monitor.calibration import Calibration
from sysuq_ros.monitor.health_samples import count_retained_boxes
from sysuq_ros.perturbations.registry import BUILTIN_PERTURBATIONS
from sysuq_ros.perturbations.schedule import PerturbationStep, restore_chain_boxes
from sysuq_ros.perturbations.weights import corrupt_weights
from sysuq_ros.simulation.landings import DEFAULT_LIVE_LANDINGS, FRAME_COUNT, FRAME_RATE_HZ, LANDINGS
from sysuq_ros.simulation.world import World, render_jpeg

DETECTOR, CALIBRATION = Detector(str(RUNWAY_MODEL), threads=1), Calibration.load(RUNWAY_CALIBRATION)
ONSET = 20


def cache_by_image(function):
    """Run `function` once per distinct image, since the tests share most of their frames."""
    results = {}

    def call_with_cache(image):
        digest = zlib.crc32(image), zlib.adler32(image)
        if digest not in results:
            results[digest] = function(image)
        return results[digest]

    return call_with_cache


detect, summarise = cache_by_image(DETECTOR), cache_by_image(Monitor(CALIBRATION).summarise)


@cache
def render_landing(name="noon_truck_crossing"):
    world = World(LANDINGS[name])
    return [render_jpeg(world, frame).decode() for frame in range(FRAME_COUNT)]


def apply_fault(images, fault, onset=ONSET, end=FRAME_COUNT):
    return [fault(image, frame) if onset <= frame < end else image for frame, image in enumerate(images)]


def replay(images, get_outputs=detect, monitor=None):
    monitor = monitor or Monitor(CALIBRATION)
    frames = enumerate(images)
    return [monitor.update(get_outputs(image), summarise(image), frame / FRAME_RATE_HZ) for frame, image in frames]


def get_alarm_mask(readings):
    return np.array([reading.is_alarm for reading in readings])


def compute_mean_health(readings):
    return np.mean([reading.health for reading in readings if not reading.warming_up])


def compute_retention(clean, images, chain=()):
    """`chain` made `images`. Their boxes are mapped back through it, which only a rotation needs."""
    boxes = (
        Boxes.concatenate([detect(image).as_boxes(None) for image in video], [1] * len(video))
        for video in (clean, images)
    )
    clean_boxes, restored_boxes = next(boxes), restore_chain_boxes(next(boxes), chain, clean[0].shape[1::-1])
    confident_counts, retained_counts = count_retained_boxes(clean_boxes, restored_boxes, np.arange(len(images)))
    return retained_counts.sum() / confident_counts.sum()


def create_occlusion(part):
    def fault(image, frame):
        image = image.copy()
        image[part] = 0
        return image

    return fault


def test_clean_landings_raise_no_alarm():
    names = DEFAULT_LIVE_LANDINGS
    images = [image for name in (*names, names[0]) for image in render_landing(name)]
    readings = replay(images)
    assert not get_alarm_mask(readings).any()
    assert compute_mean_health(readings) > 0.95


@pytest.mark.parametrize("name", BUILTIN_PERTURBATIONS)
def test_health_follows_retention(name):
    clean, errors = render_landing("morning_jet_crossing")[50:84], []
    for amount in BUILTIN_PERTURBATIONS[name].scale_trial_amounts(480)[:16:5]:
        images = apply_fault(clean, perturbation(name, amount))
        chain = (PerturbationStep(BUILTIN_PERTURBATIONS[name], amount),)
        readings, retention = replay(images), compute_retention(clean[ONSET:], images[ONSET:], chain)
        errors.append(abs(np.mean([reading.health for reading in readings[ONSET + 7 :]]) - retention))
        assert not get_alarm_mask(readings)[:ONSET].any()
        if retention < 0.25:
            assert get_alarm_mask(readings)[ONSET + FRAME_RATE_HZ :].all()
    assert np.mean(errors) < 0.2


@pytest.mark.parametrize(
    "fault", [create_occlusion(np.s_[144:]), create_occlusion(np.s_[:, :240]), perturbation("fog", 3)]
)
@pytest.mark.parametrize("onset", [0, ONSET])
def test_occlusion_or_fog_raises_alarm(fault, onset):
    assert get_alarm_mask(replay(apply_fault(render_landing()[: onset + 40], fault, onset)))[onset:].mean() > 0.5


def test_low_health_alarm_reports_cause_and_onset():
    readings = replay(apply_fault(render_landing(), perturbation("defocus", 6), end=50))
    first = readings[get_alarm_mask(readings).argmax()]
    assert (first.cause, first.signal) == ("low health: the image looks blurred", "health")
    assert first.onset == pytest.approx(ONSET, abs=1)


def test_low_health_alarm_ends_after_recovery():
    readings = replay(apply_fault(render_landing(), perturbation("defocus", 6), end=50))
    assert get_alarm_mask(readings)[get_alarm_mask(readings).argmax() : 100].all()
    assert not readings[-1].out_of_calibration
    assert readings[-1].health > 0.9


def test_gradual_fault_never_becomes_reference():
    def defocus_gradually(image, frame):
        return perturbation("defocus", min(frame / 10, 6))(image)

    alarm_mask = get_alarm_mask(replay(apply_fault(render_landing()[:70], defocus_gradually, 0)))
    assert 10 < alarm_mask.argmax() < 60
    assert alarm_mask[alarm_mask.argmax() :].all()


def test_untrained_fault_alarms_while_it_lasts():
    def invert_colours(image, frame):
        return 255 - image

    images = apply_fault(render_landing()[:80], invert_colours)  # for longer than MAX_DROP_DURATION_S
    assert compute_retention(render_landing()[ONSET:80], images[ONSET:]) < 0.5
    assert get_alarm_mask(replay(images))[ONSET + FRAME_RATE_HZ :].all()


def test_health_separates_empty_scene_from_black_image():
    images = render_landing("noon_clear") * 8
    readings = replay(
        apply_fault(images, create_occlusion(np.s_[:]), len(images) - 8, len(images)), get_outputs=lambda image: []
    )
    assert not get_alarm_mask(readings)[:-8].any()
    assert compute_mean_health(readings[:-8]) > 0.8
    assert readings[-1].out_of_calibration
    assert readings[-1].health < 0.1


def test_detector_failure_on_clean_image_raises_alarm():
    frames = iter(range(FRAME_COUNT))
    readings = replay(render_landing(), get_outputs=lambda image: detect(image) if next(frames) < 60 else [])
    assert get_alarm_mask(readings)[60 + FRAME_RATE_HZ :].all()
    assert readings[-1].cause == "low health: the detector has lost what it was finding"


def test_model_mismatch_has_zero_health(tmp_path):
    corrupt_weights(RUNWAY_MODEL, tmp_path / "drifted.onnx", noise=0.5)
    other = replay(render_landing()[:1], get_outputs=Detector(tmp_path / "drifted.onnx"))[0]
    assert (other.health, other.cause) == (0, "the calibration was made for another model")


def test_other_preprocessing_has_zero_health():
    other = replay(render_landing()[:1], get_outputs=Detector(RUNWAY_MODEL, channel_order="bgr"))[0]
    assert (other.health, other.is_alarm) == (0, True)
    assert "`channel_order=`" in other.cause


@pytest.mark.parametrize("onset", [0, ONSET])
def test_inverted_camera_raises_alarm(onset):
    images = apply_fault(render_landing()[60:95], perturbation("rotation", 180), onset)
    assert replay(images)[-1].cause.startswith("low health")


def test_stored_calibration_gives_health_of_its_release():
    """The expected values are those of release 0.2.0."""
    monitor = Monitor.load(STORED_DIRECTORY / "e27a38a/calibration-health.json")
    images = apply_fault(render_landing()[60:76], perturbation("defocus", 2), onset=11)
    readings = [monitor.update([[0.9, 0]] * (index < 11), image, index / 10) for index, image in enumerate(images)]
    expected = [0.9602, 0.8384, 0.7147, 0.6037, 0.4835, 0.3635]
    assert [reading.health for reading in readings[10:]] == pytest.approx(expected, abs=1e-3)
    assert readings[-1].health_map is None


def test_frozen_camera_has_zero_health():
    frozen = replay([render_landing()[60]] * 12)[-1]
    assert (frozen.health, frozen.cause) == (0, "frozen camera")


def test_no_detection_rule_applies_without_images():
    monitor = Monitor(CALIBRATION)
    last = [monitor.update([]) for _ in range(CALIBRATION.max_silence + 1)][-1]
    assert (last.health, last.cause) == (None, "no detections")


def test_low_health_alarm_lasts_without_images():
    monitor = Monitor(CALIBRATION)
    replay(apply_fault(render_landing()[:30], perturbation("defocus", 6)), monitor=monitor)
    assert [monitor.update(detect(image)) for image in render_landing()][-1].cause.startswith("low health")


def test_score_arrays_give_same_health():
    images = apply_fault(render_landing()[:40], perturbation("gaussian_noise", 0.06))
    by_array = replay(images, get_outputs=lambda image: detect(image).class_scores)
    assert [reading.health for reading in by_array] == pytest.approx([reading.health for reading in replay(images)])


def test_cause_changes_to_remaining_fault():
    frozen = [render_landing()[0]] * 12
    readings = replay(frozen + apply_fault(render_landing()[:70], perturbation("defocus", 6), onset=0)[1:])
    renamed_index = len(frozen) + CALIBRATION.settings.clear_after
    assert get_alarm_mask(readings)[len(frozen) - 1 :].all()
    assert readings[renamed_index - 1].cause == "frozen camera"
    assert {reading.signal for reading in readings[renamed_index:]} == {"health"}
