"""The inference engine: outputs for each recording and perturbation, from the cache, local cores or a Dask cluster."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from sysuq_ros.core.cache import ArrayCache
from sysuq_ros.core.progress import AdvanceCallback, ProgressCallback
from sysuq_ros.inference.cache import OutputCache
from sysuq_ros.inference.dask_backend import run_jobs_on_cluster
from sysuq_ros.inference.image_sequence import ImageSequence
from sysuq_ros.inference.jobs import InferenceJob, run_job, run_jobs
from sysuq_ros.inference.model import AnyModel
from sysuq_ros.inference.outputs import FeatureLevel, ModelOutputs
from sysuq_ros.inference.parallel import WORKER_COUNT
from sysuq_ros.perturbations.schedule import PerturbationSchedule

WARM_UP_FRAME_COUNT = 2
TIMED_BATCH_COUNT = 2 * WORKER_COUNT


class InferenceRequest(NamedTuple):
    images: ImageSequence
    schedules: Sequence[PerturbationSchedule]


class InferenceResult(NamedTuple):
    request_index: int
    schedule: PerturbationSchedule
    outputs: ModelOutputs


class _PendingJob(NamedTuple):
    request_index: int
    job: InferenceJob
    unsummarized_outputs: dict[PerturbationSchedule, ModelOutputs]  # cached, unlike their image summaries


class CostEstimate(NamedTuple):
    """The cost of the inferences that are not cached."""

    inference_count: int
    duration_s: float  # on this machine
    cache_bytes: float


class InferenceEngine:
    """Runs a model on recordings, and computes only what is not cached.

    Args:
        model: None computes only image summaries.
        cache: Stores each job's results as it finishes, so that an interrupted study resumes.
        scheduler: The address of a Dask scheduler. None runs the jobs in this process.
    """

    def __init__(self, model: AnyModel | None, cache: ArrayCache, scheduler: str | None = None) -> None:
        self._model = model
        self._cache = OutputCache(cache, model)
        self._scheduler = scheduler

    def iter_results(
        self,
        requests: Sequence[InferenceRequest],
        feature_level: FeatureLevel,
        progress: ProgressCallback,
        description: str,
    ) -> Iterator[InferenceResult]:
        """Yield the result of each request and schedule, in order of completion, without retaining it."""
        return (
            result for _, result in self.iter_joint_results([(self, requests)], feature_level, progress, description)
        )

    @staticmethod
    def iter_joint_results(
        engine_requests: Sequence[tuple["InferenceEngine", Sequence[InferenceRequest]]],
        feature_level: FeatureLevel,
        progress: ProgressCallback,
        description: str,
    ) -> Iterator[tuple[int, InferenceResult]]:
        """Yield the `iter_results` of several engines, each with its engine's index. They share the decoded frames."""
        pending_jobs: list[tuple[int, _PendingJob]] = []
        for engine_index, (engine, requests) in enumerate(engine_requests):
            for item in engine._look_up_requests(requests, feature_level):
                if isinstance(item, InferenceResult):
                    yield engine_index, item
                else:
                    pending_jobs.append((engine_index, item))
        advance = progress(description, sum(pending.job.count_images() for _, pending in pending_jobs))
        engine_jobs = [(engine_requests[engine_index][0], pending.job) for engine_index, pending in pending_jobs]
        for job_index, results in InferenceEngine._run_jobs(engine_jobs, advance):
            engine_index, (request_index, job, unsummarized_outputs) = pending_jobs[job_index]
            engine_requests[engine_index][0]._cache.put(job, results)
            for schedule, computed in zip(job.schedules, results, strict=True):
                outputs = replace(
                    unsummarized_outputs.pop(schedule, computed), image_summaries=computed.image_summaries
                )
                yield engine_index, InferenceResult(request_index, schedule, outputs)

    def run(
        self,
        requests: Sequence[InferenceRequest],
        feature_level: FeatureLevel,
        progress: ProgressCallback,
        description: str,
    ) -> list[list[ModelOutputs]]:
        """Return all outputs, indexed by request and schedule, with the dense class scores that a monitor needs."""
        outputs = {
            (result.request_index, result.schedule): result.outputs.with_class_scores()
            for result in self.iter_results(requests, feature_level, progress, description)
        }
        return [[outputs[index, schedule] for schedule in request.schedules] for index, request in enumerate(requests)]

    def estimate_cost(self, requests: Sequence[InferenceRequest], feature_level: FeatureLevel) -> CostEstimate:
        """Extrapolate the cost of `requests` from the first frames of the first one that is not cached."""
        jobs = [
            replace(job, schedules=tuple(schedule for schedule in job.schedules if not self._cache.get(job, schedule)))
            for job in self._make_jobs(requests, feature_level)
        ]
        inference_count = sum(job.count_images() for job in jobs)
        if not inference_count:
            return CostEstimate(0, 0.0, 0.0)
        job = next(job for job in jobs if job.schedules)
        # Loading and compilation happen once, so they are not timed.
        warm_up_job = replace(job, images=job.images.limit_frames(WARM_UP_FRAME_COUNT), schedules=job.schedules[:1])
        run_job(warm_up_job, self._model)

        timed_frame_count = TIMED_BATCH_COUNT * (self._model.batch_size if self._model else 1)
        timed_job = replace(job, images=job.images.limit_frames(timed_frame_count))
        times_s = [time.perf_counter()]
        results = run_job(timed_job, self._model, lambda: times_s.append(time.perf_counter()))
        byte_count = sum(array.nbytes for outputs in results for array in outputs.to_arrays().values())
        timed_fraction = timed_job.count_images() / inference_count
        return CostEstimate(inference_count, (times_s[-1] - times_s[0]) / timed_fraction, byte_count / timed_fraction)

    def _make_jobs(self, requests: Sequence[InferenceRequest], feature_level: FeatureLevel) -> list[InferenceJob]:
        runs_model = self._model is not None
        return [InferenceJob(images, tuple(schedules), feature_level, runs_model) for images, schedules in requests]

    def _look_up_requests(
        self, requests: Sequence[InferenceRequest], feature_level: FeatureLevel
    ) -> Iterator[InferenceResult | _PendingJob]:
        """Yield the results that are cached, and the jobs that compute the others."""
        for request_index, job in enumerate(self._make_jobs(requests, feature_level)):
            uncached_schedules = []
            unsummarized_outputs = {}
            for schedule in job.schedules:
                outputs = self._cache.get(job, schedule)
                if outputs is None:
                    uncached_schedules.append(schedule)
                elif feature_level >= FeatureLevel.IMAGE_SUMMARIES and outputs.image_summaries is None:
                    unsummarized_outputs[schedule] = outputs
                else:
                    yield InferenceResult(request_index, schedule, outputs)
            if uncached_schedules:
                yield _PendingJob(request_index, replace(job, schedules=tuple(uncached_schedules)), {})
            if unsummarized_outputs:
                summary_job = replace(job, schedules=tuple(unsummarized_outputs), runs_model=False)
                yield _PendingJob(request_index, summary_job, unsummarized_outputs)

    @staticmethod
    def _run_jobs(
        engine_jobs: Sequence[tuple["InferenceEngine", InferenceJob]], advance: AdvanceCallback
    ) -> Iterator[tuple[int, list[ModelOutputs]]]:
        """Yield the index and the results of each job as it finishes."""
        local_indices = [index for index, (engine, _) in enumerate(engine_jobs) if not engine._scheduler]
        local_jobs = [(job, engine._model) for engine, job in engine_jobs if not engine._scheduler]
        for local_index, results in run_jobs(local_jobs, advance):
            yield local_indices[local_index], results
        for engine in dict.fromkeys(engine for engine, _ in engine_jobs):
            if not engine._scheduler:
                continue
            jobs = {index: job for index, (owner, job) in enumerate(engine_jobs) if owner is engine}
            job_indices = list(jobs)
            for cluster_index, results in run_jobs_on_cluster(engine._scheduler, list(jobs.values()), engine._model):
                yield job_indices[cluster_index], results
                for _ in range(jobs[job_indices[cluster_index]].count_images()):
                    advance()
