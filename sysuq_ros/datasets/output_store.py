"""Runs a dataset's model through the inference engine, and spills the outputs of each recording and schedule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from sysuq_ros.core.progress import ProgressCallback
from sysuq_ros.core.spill import SpilledArrays
from sysuq_ros.datasets.loading import RecordingLoader
from sysuq_ros.inference.engine import CostEstimate, InferenceEngine, InferenceRequest
from sysuq_ros.inference.image_sequence import ImageSequence
from sysuq_ros.inference.outputs import FeatureLevel, ModelOutputs
from sysuq_ros.perturbations.schedule import PerturbationSchedule
from sysuq_ros.recordings.recording import RecordingMetadata

Schedules = Mapping[int, Sequence[PerturbationSchedule]]  # by recording index
OutputKey = tuple[int, PerturbationSchedule]


class _SpilledOutputs(NamedTuple):
    arrays: SpilledArrays
    feature_level: FeatureLevel
    classes: tuple[str, ...]


class OutputStore:
    def __init__(self, loader: RecordingLoader, metadata: Sequence[RecordingMetadata]) -> None:
        self._loader = loader
        self._metadata = metadata
        self._outputs: dict[OutputKey, _SpilledOutputs] = {}
        self._image_sequences: dict[int, ImageSequence] = {}

    def __contains__(self, key: OutputKey) -> bool:
        return key in self._outputs

    def load_outputs(self, index: int, schedule: PerturbationSchedule) -> ModelOutputs:
        return ModelOutputs.from_arrays(self._outputs[index, schedule].arrays.load())

    def get_classes(self, index: int, schedule: PerturbationSchedule) -> tuple[str, ...]:
        return self._outputs[index, schedule].classes

    def get_image_sequence(self, index: int) -> ImageSequence:
        """Return the inference engine's reference to the images of a recording that has some."""
        if index not in self._image_sequences:  # creating it hashes the files
            settings, metadata = self._loader.settings, self._metadata[index]
            entry = settings.recordings[index]
            assert metadata.images
            self._image_sequences[index] = ImageSequence.from_images(
                entry.path, settings.get_reader_settings(entry), metadata.stamps_ns, metadata.images
            )
        return self._image_sequences[index]

    def run_schedules(
        self, schedules: Schedules, feature_level: FeatureLevel, progress: ProgressCallback, description: str
    ) -> None:
        """Run the schedules that have not run at `feature_level` yet."""
        pending: dict[int, list[PerturbationSchedule]] = {}
        for index, recording_schedules in schedules.items():
            for schedule in recording_schedules:
                previous = self._outputs.get((index, schedule))
                if previous is None or previous.feature_level < feature_level:
                    pending.setdefault(index, []).append(schedule)
        if not pending:
            return
        indices = list(pending)
        results = self._engine.iter_results(self._build_requests(pending), feature_level, progress, description)
        for request_index, schedule, outputs in results:
            self._spill_outputs((indices[request_index], schedule), outputs, feature_level)

    @staticmethod
    def run_jointly(jobs: Sequence[tuple[OutputStore, Schedules]], progress: ProgressCallback) -> None:
        """Run each store's model under its schedules, and decode each image once for all of them."""
        requests = [(store._engine, store._build_requests(schedules)) for store, schedules in jobs]
        results = InferenceEngine.iter_joint_results(requests, FeatureLevel.OUTPUTS, progress, "Detecting")
        indices = [list(schedules) for _, schedules in jobs]
        for job_index, (request_index, schedule, outputs) in results:
            store, _ = jobs[job_index]
            store._spill_outputs((indices[job_index][request_index], schedule), outputs, FeatureLevel.OUTPUTS)

    def estimate_cost(self, schedules: Schedules, feature_level: FeatureLevel) -> CostEstimate:
        return self._engine.estimate_cost(self._build_requests(schedules), feature_level)

    @cached_property
    def _engine(self) -> InferenceEngine:
        settings = self._loader.settings
        return InferenceEngine(self._loader.model, settings.cache, settings.scheduler)

    def _build_requests(self, schedules: Schedules) -> list[InferenceRequest]:
        return [InferenceRequest(self.get_image_sequence(index), schedules[index]) for index in schedules]

    def _spill_outputs(self, key: OutputKey, outputs: ModelOutputs, feature_level: FeatureLevel) -> None:
        arrays = self._loader.store.put(outputs.to_arrays())
        self._outputs[key] = _SpilledOutputs(arrays, feature_level, outputs.boxes.classes)
