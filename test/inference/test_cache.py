"""Which changes invalidate cached inference results, and how a study resumes from them."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import models
from support.scenes import read_results, write_squares_scene

from sysuq_ros import evaluate
from sysuq_ros.core.cache import ArrayCache
from sysuq_ros.inference.cache import hash_source_directories

FRAME_COUNT = 24
SCENE_COUNT = 2
SWEEP_SAMPLE_COUNT = 11
RESULT_KEYS = ("detector", "trackers", "specification", "robustness", "tracks")
STUDY = "recordings: scene*\ndetector: {model: cells.onnx}\ndesigns: [naive]\ncache: {folder: cache}\n"
# Runs the command line, and kills it as soon as the first recording is in the cache.
KILL_AFTER_FIRST_JOB = """
import os, signal
from sysuq_ros.cli.main import main
from sysuq_ros.inference.cache import OutputCache

put = OutputCache.put
OutputCache.put = lambda *arguments: (put(*arguments), os.kill(os.getpid(), signal.SIGKILL))
main()
"""


@pytest.fixture(scope="module")
def cached_study(tmp_path_factory):
    """The directory of a study that has run once, with its cache and its results."""
    directory = tmp_path_factory.mktemp("study")
    for seed in range(SCENE_COUNT):
        write_squares_scene(directory / f"scene{seed}", seed, FRAME_COUNT)
    models.save_bright_cell_detector(directory / "cells.onnx")
    (directory / "study.yaml").write_text(STUDY)
    evaluate(directory / "study.yaml").save(directory / "first")
    return directory


@pytest.fixture
def rerun(cached_study, tmp_path, monkeypatch, inferences):
    """Change to a copy of the study. The function evaluates it, and returns the model's passes over a scene."""
    shutil.copytree(cached_study, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(extra_settings="", output_directory=None):
        Path("study.yaml").write_text(STUDY + extra_settings)
        results = evaluate("study.yaml")
        if output_directory:
            results.save(output_directory)
        return len(inferences) / FRAME_COUNT

    return run


def test_empty_cache_infers_every_image_once(rerun):
    shutil.rmtree("cache")
    assert rerun() == SCENE_COUNT * SWEEP_SAMPLE_COUNT


def test_unchanged_study_is_reproduced_from_cache(rerun):
    assert rerun(output_directory="second") == 0
    first, second = read_results("first"), read_results("second")
    assert all(second[key] == first[key] for key in RESULT_KEYS)


def test_cache_ignores_settings_after_inference(rerun):
    assert rerun("tracker: {window: 3}\nspecification: {alpha: 0.3}\nrobustness: {thresholds: {motp: 0.2}}") == 0


def test_extended_sweep_infers_only_new_sample(rerun):
    assert rerun("robustness: {range: [-100, 120], samples: 12}") == SCENE_COUNT


def test_changed_image_invalidates_only_its_recording(rerun):
    shutil.copy("scene0/img1/000004.png", "scene0/img1/000003.png")
    assert rerun() == SWEEP_SAMPLE_COUNT


def test_changed_model_invalidates_all_entries(rerun):
    models.save_bright_cell_detector("cells.onnx", "Pedestrian")
    assert rerun() == SCENE_COUNT * SWEEP_SAMPLE_COUNT


def test_corrupt_entry_is_recomputed(rerun):
    next(Path("cache").glob("*.npz")).write_bytes(b"corrupt")
    assert rerun() == 1


def test_killed_study_resumes_from_cache(rerun):
    shutil.rmtree("cache")
    command = [sys.executable, "-c", KILL_AFTER_FIRST_JOB, "evaluate", "study.yaml", "--out", "killed"]
    assert subprocess.run(command, timeout=300).returncode == -signal.SIGKILL
    assert not Path("killed").exists()

    assert rerun(output_directory="killed") == SCENE_COUNT * SWEEP_SAMPLE_COUNT - 1
    first, resumed = read_results("first"), read_results("killed")
    assert all(resumed[key] == first[key] for key in RESULT_KEYS)


def test_source_digest_changes_with_nested_file(tmp_path):
    source_file = tmp_path / "subpackage/module.py"
    source_file.parent.mkdir()
    source_file.write_text("a = 1")
    original_digest = hash_source_directories([tmp_path])
    source_file.write_text("a = 2")
    assert hash_source_directories([tmp_path]) != original_digest


@pytest.mark.parametrize("name", ["missing", "emptied"])
def test_source_digest_rejects_directory_without_sources(tmp_path, name):
    (tmp_path / "emptied/__pycache__").mkdir(parents=True)  # what remains after git moves a package
    with pytest.raises(FileNotFoundError, match=name):
        hash_source_directories([Path(__file__).parent, tmp_path / name])


def test_cache_evicts_least_recently_used_entry(tmp_path):
    cache = ArrayCache(folder=tmp_path, max_gb=2.5e-4)
    arrays = {"values": bytearray(100_000)}
    for modified_s, key in enumerate("ab", 1):
        cache.put({key: arrays})
        (entry,) = tmp_path.glob(f"{key}.*")
        os.utime(entry, (modified_s, modified_s))  # independent of the file system's timestamp resolution
    cache.get("a")
    cache.put({"c": arrays})
    assert [cache.get(key) is not None for key in "abc"] == [True, False, True]


def test_cache_eviction_ignores_foreign_file(tmp_path):
    foreign_file = tmp_path / "user.npz"
    foreign_file.write_bytes(bytes(10**6))
    ArrayCache(folder=tmp_path, max_gb=2.5e-4).put({"a": {"values": bytearray(100_000)}})
    assert foreign_file.exists()
