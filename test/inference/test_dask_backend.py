"""Inference on a Dask cluster whose scheduler and workers are child processes on the loopback interface."""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time
from typing import NamedTuple

import numpy as np
import pytest
from distributed import Client
from distributed.system import MEMORY_LIMIT
from distributed.worker_memory import parse_memory_limit
from support import models
from support.manual import REPOSITORY_ROOT
from support.plugin import install_plugin
from support.scenes import read_results, write_squares_scene

from sysuq_ros import DetectorSettings, InputError, Recording, evaluate, read
from sysuq_ros.core.cache import ArrayCache
from sysuq_ros.core.progress import ignore_progress
from sysuq_ros.inference import dask_backend
from sysuq_ros.inference.engine import InferenceEngine, InferenceRequest
from sysuq_ros.inference.image_sequence import ImageSequence
from sysuq_ros.inference.model import load_detector
from sysuq_ros.inference.outputs import FeatureLevel
from sysuq_ros.inference.settings import RUNWAY_MODEL
from sysuq_ros.perturbations.registry import resolve_perturbation_type
from sysuq_ros.perturbations.schedule import AllFrames, PerturbationStep
from sysuq_ros.recordings.reader import open_images
from sysuq_ros.recordings.source import ReaderSettings

TIMEOUT_S = 180
LOOPBACK_OPTIONS = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
RESULT_KEYS = ("detector", "trackers", "specification", "robustness", "tracks")


class Scheduler(NamedTuple):
    process: subprocess.Popen
    address: str


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def start_module():
    """A function that starts `python -m`. The processes are killed after the test."""
    processes = []

    def start(*arguments, stderr=subprocess.DEVNULL):
        processes.append(subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stderr=stderr, text=True))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def scheduler(start_module, tmp_path_factory):
    """A scheduler without workers. It binds port 0 and reports its address, so no other process can take the port."""
    address_file = tmp_path_factory.mktemp("dask") / "scheduler.json"
    options = ("--port", 0, "--scheduler-file", address_file, *LOOPBACK_OPTIONS)
    process = start_module("distributed.cli.dask_scheduler", *options)
    wait_until(lambda: address_file.exists() and address_file.read_text().rstrip().endswith("\n}"))
    return Scheduler(process, json.loads(address_file.read_text())["address"])


@pytest.fixture
def start_workers(start_module, scheduler):
    def start(worker_count):
        options = (scheduler.address, "--no-nanny", "--nthreads", 1, *LOOPBACK_OPTIONS)
        workers = [start_module("distributed.cli.dask_worker", *options) for _ in range(worker_count)]
        with Client(scheduler.address, timeout=TIMEOUT_S, set_as_default=False) as client:
            client.wait_for_workers(worker_count, timeout=TIMEOUT_S)
        return workers

    return start


@pytest.fixture
def evaluate_arguments(tmp_path):
    model_path = models.save_bright_cell_detector(tmp_path / "cells.onnx")
    return "evaluate", write_squares_scene(tmp_path / "scene"), "--model", model_path


def test_cluster_matches_local_run_after_worker_dies(scheduler, start_workers, tmp_path):
    workers = start_workers(2)
    client_pid = os.getpid()
    marker_path = str(tmp_path / "killed")

    def kill_first_worker(image, amount, rng):
        if os.getpid() != client_pid:
            try:
                os.close(os.open(marker_path, os.O_CREAT | os.O_EXCL))  # atomic, so it succeeds once
            except FileExistsError:
                return image
            os.kill(os.getpid(), signal.SIGKILL)
        return image

    chain = tuple(
        PerturbationStep(resolve_perturbation_type(value), 0.05) for value in ("gaussian_noise", kill_first_worker)
    )
    requests = []
    for metadata_path in sorted(REPOSITORY_ROOT.glob("bags/*/metadata.yaml")):
        images = open_images(metadata_path.parent, ReaderSettings())
        sequence = ImageSequence.from_images(metadata_path.parent, ReaderSettings(), images.get_stamps_ns()[:8], images)
        requests.append(InferenceRequest(sequence, [AllFrames(), AllFrames(chain)]))
    model = load_detector(DetectorSettings(model=RUNWAY_MODEL))

    def run_engine(address):
        engine = InferenceEngine(model, ArrayCache(max_gb=0), address)
        results = engine.run(requests, FeatureLevel.IMAGE_SUMMARIES, ignore_progress, "")
        return [outputs.to_arrays() for request_outputs in results for outputs in request_outputs]

    actual = run_engine(scheduler.address)
    expected = run_engine(None)
    assert [worker.poll() for worker in workers].count(-signal.SIGKILL) == 1
    assert any(len(arrays["score"]) for arrays in expected)
    np.testing.assert_equal(actual, expected)


def test_plugin_runs_on_worker_without_its_package(
    sysuq, evaluate_arguments, scheduler, start_workers, inferences, tmp_path, monkeypatch
):
    start_workers(1)
    monkeypatch.syspath_prepend(install_plugin(tmp_path / "site"))
    arguments = (*evaluate_arguments, "--perturbation", "dim")
    sysuq(*arguments, "--scheduler", scheduler.address, "--out", "cluster")
    assert not inferences
    monkeypatch.setenv("SYSUQ_CACHE", str(tmp_path / "empty_cache"))
    sysuq(*arguments, "--out", "local")
    actual, expected = read_results("cluster"), read_results("local")
    assert all(actual[key] == expected[key] for key in RESULT_KEYS)
    assert expected["robustness"]["baseline"]["miss_rate"]["sample_mean"][-1] == 1


def test_cluster_without_workers_gives_one_line_error(sysuq, evaluate_arguments, scheduler, monkeypatch):
    monkeypatch.setattr(dask_backend, "WORKER_TIMEOUT_S", 0.1)
    sysuq(*evaluate_arguments, "--scheduler", scheduler.address, error=f"dask worker {scheduler.address}")


def test_lost_scheduler_gives_one_line_error(evaluate_arguments, scheduler, start_module, tmp_path):
    options = ("--no-sweep", "--scheduler", scheduler.address, "--out", tmp_path / "out")
    study = start_module("sysuq_ros", *evaluate_arguments, *options, stderr=subprocess.PIPE)
    with Client(scheduler.address, timeout=TIMEOUT_S, set_as_default=False) as client:
        wait_until(lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
    scheduler.process.kill()
    (line,) = study.communicate(timeout=TIMEOUT_S)[1].splitlines()
    assert re.search(f"{scheduler.address}.*lost", line)
    assert study.returncode == 2


def test_documented_worker_memory_limit_is_fraction_of_machine():
    page = (REPOSITORY_ROOT / "docs/reference/scaling.md").read_text()
    (option_value,) = re.findall(r"^dask worker .*--memory-limit (\S+)", page, re.MULTILINE)
    limit_bytes = parse_memory_limit(option_value, nthreads=1, total_cores=16, logger=logging.getLogger())
    assert limit_bytes == pytest.approx(0.8 * MEMORY_LIMIT)


def test_cluster_runs_python_model_on_recording_in_memory(scheduler, start_workers, tmp_path):
    start_workers(1)
    frames = list(read(write_squares_scene(tmp_path / "scene", frames=6)))
    stamps, truth, images = ([getattr(frame, key) for frame in frames] for key in ("stamp", "truth", "image"))
    recording = Recording.from_arrays("flight", stamps, truth=truth, images=images)
    options = {"scheduler": scheduler.address, "sweep": False, "designs": ["naive"]}
    weights = {"client_pid": os.getpid()}

    def predict(image):
        assert os.getpid() != weights["client_pid"]
        boxes = [[x, y, x + 16, y + 16] for y, x in 16 * np.argwhere(image[::16, ::16, 0] > weights["threshold"])]
        return boxes, [0.9] * len(boxes), ["pedestrian"] * len(boxes)

    for threshold, expected_recall in ((100, 1), (200, 0)):  # the worker must not keep the first model
        weights["threshold"] = threshold
        assert evaluate(recording, model=predict, **options).detector.recall == expected_recall
    weights["lock"] = threading.Lock()
    with pytest.raises(InputError, match=r"cannot be pickled.*package\.module:name"):
        evaluate(recording, model=predict, **options)
