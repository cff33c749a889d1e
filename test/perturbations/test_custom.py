import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import models
from support.plugin import install_plugin
from support.scenes import read_results, write_squares_scene

from sysuq_ros import InputError, calibrate, evaluate, perturbation, perturbation_kind

FRAME_COUNT = 24


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return models.save_bright_cell_detector(tmp_path_factory.mktemp("model") / "cells.onnx")


@pytest.fixture(scope="module")
def study(tmp_path_factory, model_path):
    scene = write_squares_scene(tmp_path_factory.mktemp("scenes") / "scene", 0, FRAME_COUNT)
    return {"recordings": scene, "model": model_path, "designs": ["baseline"]}


@pytest.fixture(scope="module")
def calibration_scene(tmp_path_factory):
    return write_squares_scene(tmp_path_factory.mktemp("scenes") / "clean", 5, 200)


def make_darken_function(gain):
    def darken(image, amount, rng):
        return np.clip(image.astype(int) - round(gain * amount), 0, 255).astype(np.uint8)

    return darken


def sweep_miss_rates(study, function, sample_count):
    results = evaluate(**study, perturbation=function, robustness={"samples": sample_count})
    return results.robustness["baseline"]["miss_rate"].sample_mean


def test_custom_sweep_matches_equivalent_builtin(study):
    builtin = evaluate(**study, robustness={"range": (-100, 0), "samples": 6})
    expected = builtin.robustness["baseline"]["miss_rate"].sample_mean[::-1]
    assert sweep_miss_rates(study, make_darken_function(100), 6) == expected


def test_cache_key_follows_custom_code(study, inferences):
    def sweep(gain):
        inferences.clear()
        return sweep_miss_rates(study, make_darken_function(gain), 3), len(inferences) / FRAME_COUNT

    miss_rates, pass_count = sweep(100)
    assert pass_count == 3
    assert sweep(100) == (miss_rates, 0)
    assert sweep(10) == ([miss_rates[0]] * 3, 2)  # the unperturbed pass stays cached


def test_cache_key_follows_data_file(study, tmp_path):
    gain_path = tmp_path / "gain.txt"

    def darken(image, amount, rng):
        return make_darken_function(int(gain_path.read_text()))(image, amount, rng)

    final_miss_rates = []
    for gain in ("100", "10"):
        gain_path.write_text(gain)
        final_miss_rates.append(sweep_miss_rates(study, darken, 3)[-1])
    assert final_miss_rates == [1, pytest.approx(2 / FRAME_COUNT)]


def test_cache_key_follows_plugin_source(study, tmp_path):
    """In separate processes, as a user runs the command before and after editing the plugin."""

    def sweep(gain):
        python_path = os.pathsep.join([str(install_plugin(tmp_path / "site", gain)), *sys.path])
        arguments = ["evaluate", study["recordings"], "--model", study["model"], "--perturbation", "dim"]
        subprocess.run(
            [sys.executable, "-m", "sysuq_ros", *arguments, "--out", tmp_path / "out", "--overwrite"],
            env=os.environ | {"PYTHONPATH": python_path},
            check=True,
        )
        return read_results(tmp_path / "out")

    results = sweep(gain=1)
    assert results["settings"]["robustness"]["perturbation"] == "dim"
    assert results["sweep"]["units"] == ["grey levels lost"]
    assert results["robustness"]["baseline"]["miss_rate"]["sample_mean"][-1] == 1
    assert sweep(gain=0.01)["robustness"]["baseline"]["miss_rate"]["sample_mean"][-1] < 0.1


def test_calibrate_includes_custom_types(calibration_scene, model_path, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install_plugin(tmp_path / "site"))
    results = calibrate(
        calibration_scene, model=model_path, spoilt_frames=1000, perturbations=[make_darken_function(255)]
    )
    names = results.table("faults")["kind"]
    assert {"darken", "dim", "fog"} <= set(names)
    assert "no health map, since the model's graph starts with fewer than 2 stages" in "\n".join(results.summary())
    assert "dim" in results.calibration.health.symptoms.looks
    assert len(results.figure("faults").axes[0].patches) == 2 * len(names)


def test_calibrate_rejects_duplicate_name(calibration_scene, model_path):
    duplicate = perturbation_kind(name="fog")(make_darken_function(1))
    with pytest.raises(InputError, match=r"perturbations.* fog"):
        calibrate(calibration_scene, model=model_path, perturbations=[duplicate])


def test_calibrate_rejects_perturbations_without_images(calibration_scene, model_path):
    with pytest.raises(InputError, match=r"perturbations.*health"):
        calibrate(calibration_scene, model=model_path, use_images=False, perturbations=[make_darken_function(1)])


def drop_values(image, amount, rng):
    image[rng.random(image.shape) < amount] = 0
    return image


def test_custom_rng_depends_on_frame():
    image = np.full((4, 6, 3), 100, np.uint8)
    perturb = perturbation(drop_values, 0.5)
    assert np.array_equal(perturb(image, frame=3), perturbation(drop_values, 0.5)(image, frame=3))
    assert not np.array_equal(perturb(image, frame=3), perturb(image, frame=4))


def test_custom_function_cannot_modify_input():
    image = np.full((4, 6, 3), 100, np.uint8)
    assert not perturbation(drop_values, 0.5)(image).all()
    assert (image == 100).all()


@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (lambda image, amount, rng: image / 2, "<lambda>.*float64.*uint8"),
        (lambda image, amount, rng: image[1:], r"<lambda>.*\(239, 320, 3\).*\(240, 320, 3\)"),
        (lambda image: image, "<lambda>.*TypeError"),
        (3, r"\b3\b.*perturbation"),
    ],
)
def test_invalid_function_is_rejected_before_inference(study, function, pattern):
    with pytest.raises(InputError, match=pattern):
        evaluate(**study, perturbation=function)
    assert not any(Path(os.environ["SYSUQ_CACHE"]).iterdir())


@pytest.fixture
def unpicklable_function():
    lock = threading.Lock()

    def darken_with_lock(image, amount, rng):
        with lock:
            return make_darken_function(100)(image, amount, rng)

    return darken_with_lock


def test_unpicklable_function_runs_locally(study, unpicklable_function):
    assert sweep_miss_rates(study, unpicklable_function, 3)[-1] == 1


def test_unpicklable_function_is_rejected_for_cluster(study, unpicklable_function):
    evaluate(**study, sweep=False)  # caches the unperturbed pass, so that no job needs the scheduler before the sweep
    with pytest.raises(InputError, match=r"darken_with_lock.*worker"):
        evaluate(**study, perturbation=unpicklable_function, scheduler="tcp://127.0.0.1:1")
