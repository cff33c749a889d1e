"""The on-disk cache of inference results.

Model outputs and image summaries are separate entries, so that each command can reuse what another one computed.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

import cv2
import numpy as np

from sysuq_ros.core.cache import ArrayCache, compute_cache_key
from sysuq_ros.core.files import hash_files
from sysuq_ros.inference.image_sequence import ImageSequence
from sysuq_ros.inference.jobs import InferenceJob
from sysuq_ros.inference.model import AnyModel
from sysuq_ros.inference.outputs import FeatureLevel, ImageSummaryTable, ModelOutputs
from sysuq_ros.perturbations.schedule import PerturbationSchedule

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The code that the cached values depend on.
SOURCE_DIRECTORIES = ("core", "inference", "messages", "perturbations", "recordings")
SOURCE_FILES = ("monitor/image_features.py", "monitor/clock.py", "monitor/backbone.py", "monitor/map_network.py")
# The settings that affect a model's outputs besides its pipeline.
KEY_SETTINGS = {"layout", "classes", "device", "nms_iou", "max_detections"}


class OutputCache:
    """Reads and writes the results of `model` in `store`. The outputs of a model without a digest are never stored."""

    def __init__(self, store: ArrayCache, model: AnyModel | None) -> None:
        self._store = store
        self._model_identity = None
        self._min_score = 0.0
        if model and model.sha256:
            settings = model.resolved_settings
            # `min_score` is not in the key: no box suppresses a higher-scoring one, so raising it only drops boxes.
            key_settings = settings.model_dump(include=KEY_SETTINGS)
            pipeline = model.provenance.pipeline
            # Equal preprocessing and decoding share their results, whichever options selected them.
            pipeline_values = pipeline and pipeline.get_effective_values()
            self._model_identity = (model.sha256, model.runtime_version, key_settings, pipeline_values)
            self._min_score = settings.min_score

    def get(self, job: InferenceJob, schedule: PerturbationSchedule) -> ModelOutputs | None:
        """Return the cached outputs, or None if the model must run. `image_summaries` is None if it is not cached."""
        images_key = _make_images_key(job.images, schedule)
        if job.runs_model:
            arrays = self._model_identity and self._store.get(compute_cache_key(images_key, self._model_identity))
            if not arrays or arrays["min_score"] > self._min_score:
                return None
            outputs = ModelOutputs.from_arrays(arrays).apply_min_score(self._min_score)
        else:
            outputs = ModelOutputs(sum(map(schedule.count_images, range(len(job.images.stamps)))))
        return replace(outputs, image_summaries=self._get_summaries(images_key, job.feature_level))

    def put(self, job: InferenceJob, results: Sequence[ModelOutputs]) -> None:
        """Store `results`, which has the outputs for each of `job.schedules`."""
        entries = {}
        for schedule, outputs in zip(job.schedules, results, strict=True):
            images_key = _make_images_key(job.images, schedule)
            if outputs.image_summaries:
                entries[compute_cache_key(images_key, job.feature_level.cache_key)] = vars(outputs.image_summaries)
            if job.runs_model and self._model_identity:
                arrays = replace(outputs, image_summaries=None).to_arrays()
                entries[compute_cache_key(images_key, self._model_identity)] = arrays | {
                    "min_score": np.array(self._min_score)
                }
        self._store.put(entries)

    def _get_summaries(self, images_key: str, feature_level: FeatureLevel) -> ImageSummaryTable | None:
        arrays = self._store.get(compute_cache_key(images_key, feature_level.cache_key))
        return ImageSummaryTable(**arrays) if arrays else None


def hash_source_directories(directories: Sequence[Path]) -> str:
    """Return the digest of the Python files under `directories`.

    A directory without any is an error: after a package is moved, skipping it would keep stale results valid.
    """
    source_files = []
    for directory in directories:
        if not (files := sorted(directory.rglob("*.py"))):
            raise FileNotFoundError(f"{directory} has no Python files: update SOURCE_DIRECTORIES in {__name__}")
        source_files += files
    return hash_files(source_files)


def _make_images_key(images: ImageSequence, schedule: PerturbationSchedule) -> str:
    reader_settings = images.reader_settings.model_dump()
    return compute_cache_key(
        images.images_sha256, reader_settings, images.stamps.tolist(), repr(schedule), _get_code_version()
    )


@cache
def _get_code_version() -> str:
    source_digest = hash_source_directories([PACKAGE_DIRECTORY / name for name in SOURCE_DIRECTORIES])
    file_digest = hash_files([PACKAGE_DIRECTORY / name for name in SOURCE_FILES])
    library_versions = (cv2.__version__, *map(version, ("numpy", "av", "pillow")))
    return compute_cache_key(source_digest, file_digest, *library_versions)
