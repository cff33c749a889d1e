"""The health map's parts, and the shipped calibration's map on a simulated landing that it has not seen."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import uniform_filter
from support.monitor import load_calibration, render_clip
from threadpoolctl import ThreadpoolController

from sysuq_ros import InputError, Monitor, perturbation
from sysuq_ros.inference.outputs import FeatureLevel, ImageSummaryTable
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION
from sysuq_ros.monitor.backbone import Backbone
from sysuq_ros.monitor.clock import select_map_frames
from sysuq_ros.monitor.health_stream import describe_degraded_region
from sysuq_ros.monitor.map_network import OUTPUT_COUNT, HeadWeights, build_head_inputs, list_head_shapes, run_head
from sysuq_ros.monitor.map_training import Batch, compute_gradients
from sysuq_ros.monitor.reading import decode_health_map, encode_health_map, restore_health_map


def replay(images, rate_hz=6, start_s=0.0):
    monitor = Monitor(load_calibration())
    return [monitor.update([], image, start_s + index / rate_hz) for index, image in enumerate(images)]


def test_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    head = HeadWeights(*(rng.normal(size=shape) for shape in list_head_shapes(3, 5, 4)))
    batch = Batch(rng.normal(size=(2, 6, 8)), rng.normal(size=(2, 3)), 4, *rng.random((2, 2, 6, OUTPUT_COUNT)))

    def compute_loss():
        logits = run_head(head, *batch[:3]).logits
        return (batch.weights * (np.logaddexp(0, logits) - batch.targets * logits)).sum() / 12

    for matrix, gradient in zip(head, compute_gradients(head, batch), strict=True):
        step = 1e-7 * rng.normal(size=matrix.shape)
        loss = compute_loss()
        matrix += step
        assert compute_loss() - loss == pytest.approx((gradient * step).sum(), rel=1e-3)


def test_neighbourhood_mean_matches_scipy():
    values = np.random.default_rng(0).random((2, 7, 9, 3), np.float32)
    sums, counts = (uniform_filter(array, (1, 5, 5, 1), mode="constant") for array in (values, np.ones_like(values)))
    np.testing.assert_allclose(build_head_inputs(values)[0][..., 3:6], (sums / counts).reshape(2, -1, 3), rtol=1e-5)


@pytest.mark.parametrize(
    ("rate_hz", "stride"), [(1, 1), (6, 1), (10, 2), (12.5, 2), (20, 4), (25, 7), (30, 8), (60, 16)]
)
@pytest.mark.parametrize("start_s", [0, 1_800_000_000.123])
def test_map_frames_depend_only_on_stamp_differences(rate_hz, stride, start_s):
    assert select_map_frames(start_s + np.arange(100) / rate_hz) == [index % stride == 0 for index in range(100)]


def test_stamp_that_does_not_advance_gets_map():
    assert select_map_frames([5, 5.03, 5.03, 5.01, 5.04]) == [True, False, True, True, False]


@given(st.integers(1, 30), st.integers(1, 30))
def test_health_map_survives_encoding(row_count, column_count):
    levels = np.random.default_rng(row_count).integers(256, size=(row_count, column_count), dtype=np.uint8)
    assert np.array_equal(decode_health_map(encode_health_map(restore_health_map(levels))), levels / np.float32(255))


@pytest.mark.parametrize("text", ["", "0x3:", "1x3:AA==", "1x3:AAA", "1x3:AA!A"])
def test_malformed_health_map_is_rejected(text):
    with pytest.raises(InputError, match="health_map"):
        decode_health_map(text)


@pytest.mark.parametrize(
    ("region", "expected"),
    [
        (np.s_[:5, :10], "at the top left"),
        (np.s_[10:], "at the bottom"),
        (np.s_[:, 20:], "at the right"),
        (np.s_[5:13, 10:20], "in the centre"),
        (np.s_[::3, ::2], "in scattered patches"),
        (np.s_[:], None),
        (np.s_[:0], None),
    ],
)
def test_degraded_region_is_named(region, expected):
    health_map = np.full((18, 30), 0.95, np.float32)
    health_map[region] = 0.1
    assert describe_degraded_region(health_map) == expected


def test_clean_landing_has_no_blind_region():
    reading = replay(render_clip())[-1]
    assert reading.image_size == (480, 288)
    assert (reading.health_map < load_calibration().health.limits.health_map).mean() < 0.01


@pytest.mark.parametrize("seed", range(3))
def test_map_finds_dirt(seed):
    add_dirt = perturbation("dirt", 0.15, seed=seed)
    health_map = replay(map(add_dirt, render_clip()[:4]))[-1].health_map
    white, black = (add_dirt(np.full((288, 480), level, np.uint8)) for level in (255, 0))
    transparency = (white - black).reshape(18, 16, 30, 16).mean(axis=(1, 3)) / 255
    is_blind = health_map < load_calibration().health.limits.health_map
    assert is_blind[transparency < 0.1].mean() > 0.5  # these splashes are only two or three cells wide
    assert is_blind[transparency == 1].mean() < 0.25  # scattered dirt also lowers the cells between the splashes


def test_patch_over_runway_is_blind_only_there():
    images = np.array(render_clip()[:4])
    images[:, 128:192, 192:304] = (70, 52, 35)
    is_blind = replay(images)[-1].health_map < load_calibration().health.limits.health_map
    assert is_blind[8:12, 12:19].mean() > 0.8
    is_blind[7:13, 11:20] = False
    assert is_blind.mean() < 0.02


def test_cause_names_covered_side():
    images = np.array(render_clip())
    images[:, :, :300] = 0
    assert replay(images)[-1].cause.endswith(" at the left")


def test_frozen_camera_has_blind_map():
    assert not replay([render_clip()[0]] * 12)[-1].health_map.any()


def test_frame_without_image_has_no_map():
    monitor = Monitor(load_calibration())
    monitor.update([], render_clip()[0], 0.0)
    assert monitor.update([], None, 0.01).health_map is None


def test_backbone_runs_on_every_eighth_frame_at_30_hz(monkeypatch):
    monitor, calls, compute = Monitor(load_calibration()), [], Backbone.compute_activations
    monkeypatch.setattr(Backbone, "compute_activations", lambda *arguments: calls.append(1) or compute(*arguments))
    readings = [monitor.update([], image, index / 30) for index, image in enumerate(render_clip()[:15])]
    assert len(calls) == 2
    assert all(reading.health_map is not None for reading in readings)


def test_map_runs_blas_on_one_thread(monkeypatch):
    monitor, thread_counts, compute = Monitor(load_calibration()), [], Backbone.compute_activations
    blas = ThreadpoolController().select(user_api="blas")

    def compute_activations(*arguments):
        thread_counts.extend(library["num_threads"] for library in blas.info())
        return compute(*arguments)

    monkeypatch.setattr(Backbone, "compute_activations", compute_activations)
    with blas.limit(limits=2):
        monitor.summarise(render_clip()[0])
        assert (set(thread_counts), blas.info()[0]["num_threads"]) == ({1}, 2)


def test_confident_detection_raises_health_without_trees():
    summary = Monitor(load_calibration()).summarise(perturbation("defocus", 2)(render_clip()[0]))
    health = load_calibration().health
    limits = health.limits.model_copy(update={"trees_may_lower": False})
    calibration = load_calibration().model_copy(update={"health": health.model_copy(update={"limits": limits})})
    healths = [Monitor(calibration).update([[score, 0]], summary).health for score in (0.3, 0.45, 0.6)]
    assert healths[0] < healths[1] < healths[2]


def test_engine_summaries_give_same_readings_as_images():
    images = [*render_clip(), *map(perturbation("dirt", 0.5), render_clip())]
    stamps_ns = np.arange(len(images)) * 10**8
    summarise = FeatureLevel.from_calibration(load_calibration(), only_map_frames=True).create_summariser(stamps_ns)
    table = ImageSummaryTable.from_summaries([summarise(image, index) for index, image in enumerate(images)])
    assert table.has_appearance.sum() == len(images) / 2
    for actual, expected in zip(replay(table, 10), replay(images, 10, start_s=1.8e9), strict=True):
        assert actual == expected
        assert np.array_equal(actual.health_map, expected.health_map)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda health: health["health_map"]["backbone"].update(graph="AAAA"),
        lambda health: health["health_map"]["backbone"].update(input_size=[64, 64]),
        lambda health: health["health_map"]["backbone"]["has_mean_square"].pop(),
        lambda health: health["health_map"]["heads"][0].pop(),
        lambda health: health["health_map"]["heads"][0][0].update(values="AAAA"),
        lambda health: health["limits"].update(health_map=None),
        lambda health: health["limits"].update(lasting=0),
    ],
)
def test_damaged_map_is_rejected(tmp_path, corrupt):
    content = json.loads(RUNWAY_CALIBRATION.read_text())
    corrupt(content["health"])
    (tmp_path / "c.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match="sysuq calibrate"):
        Monitor.load(tmp_path / "c.json")
