"""Run models on recordings under several perturbation schedules, locally or on a Dask worker."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from sysuq_ros.core.arrays import FloatArray, RgbImage
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.detections import Detections
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.progress import AdvanceCallback
from sysuq_ros.inference.image_sequence import ImageSequence, IndexedImages
from sysuq_ros.inference.model import AnyModel
from sysuq_ros.inference.outputs import FeatureLevel, ImageSummaryTable, ModelOutputs
from sysuq_ros.inference.parallel import TaskStream, run_task_streams
from sysuq_ros.messages.images import LazyImage
from sysuq_ros.monitor.image_features import ImageSummary
from sysuq_ros.perturbations.schedule import AllFrames, PerturbationSchedule

Item = TypeVar("Item")

# Results are packed into columns after this many images, because per-image objects take more memory than their boxes.
IMAGES_PER_CHUNK = 128
MAX_CONCURRENT_GPU_RUNS = 4  # each holds the network's activations in GPU memory


@dataclass(frozen=True)
class InferenceJob:
    """The unit of work. Pickled, it holds no pixels, and neither does its result, so it is cheap to send."""

    images: ImageSequence
    schedules: tuple[PerturbationSchedule, ...]
    feature_level: FeatureLevel
    runs_model: bool  # if not, the job computes only image summaries

    def count_images(self) -> int:
        frame_indices = range(len(self.images.stamps))
        return sum(schedule.count_images(index) for schedule in self.schedules for index in frame_indices)


class _ImageResult(NamedTuple):
    output: Boxes | FloatArray | None = None
    summary: ImageSummary | None = None


class _ScheduledImage(NamedTuple):
    frame_index: int
    image_index: int  # among the images that the schedule makes from that frame
    pixels: RgbImage


_Frame = tuple[int, RgbImage | None]  # a frame's index and its pixels
_BatchResults = list[list[_ImageResult]]  # for each _ScheduleRunner of a recording


def run_job(job: InferenceJob, model: AnyModel | None, advance: AdvanceCallback = lambda: None) -> list[ModelOutputs]:
    """Return the outputs for each of `job.schedules`, and call `advance` once per image."""
    ((_, outputs),) = run_jobs([(job, model)], advance)
    return outputs


def run_jobs(
    jobs: Sequence[tuple[InferenceJob, AnyModel | None]], advance: AdvanceCallback
) -> Iterator[tuple[int, list[ModelOutputs]]]:
    """Run each job with its model, and yield its index and its outputs as it finishes.

    Recordings and segments of video decode in parallel, and jobs on the same images share each decoded frame.
    """
    gpu_slots = threading.Semaphore(MAX_CONCURRENT_GPU_RUNS)
    runners_by_images: dict[tuple[object, ...], list[_ScheduleRunner]] = {}
    for job_index, (job, model) in enumerate(jobs):
        runners_by_images.setdefault(job.images.get_identity(), []).extend(
            _ScheduleRunner(job_index, job, schedule, model, gpu_slots) for schedule in job.schedules
        )
    yield from ((job_index, []) for job_index, (job, _) in enumerate(jobs) if not job.schedules)
    recordings = [_RecordingRun(runners) for runners in runners_by_images.values() if runners]
    segments = [(recording, segment) for recording in recordings for segment in recording.segments]
    with closing(run_task_streams([segment.tasks for _, segment in segments])) as completed_batches:
        for segment_index, results in completed_batches:
            recording, segment = segments[segment_index]
            if results is None:
                yield from recording.finish_segment(segment)
                continue
            segment.add_results(results)
            for _ in range(sum(map(len, results))):
                advance()


class _ScheduleRunner:
    """Runs one model under one schedule. Its methods are thread-safe."""

    def __init__(
        self,
        job_index: int,
        job: InferenceJob,
        schedule: PerturbationSchedule,
        model: AnyModel | None,
        gpu_slots: threading.Semaphore,
    ) -> None:
        self.job_index = job_index
        self.job = job
        self.schedule = schedule
        self._model = model if job.runs_model else None
        self._summarise = job.feature_level.create_summariser(job.images.stamps)
        self.batch_size = self._model.batch_size if self._model else 1
        is_on_gpu = self._model is not None and self._model.device != "cpu"
        self._device_slot: AbstractContextManager[object] = gpu_slots if is_on_gpu else nullcontext()

    def process_frames(self, frames: Sequence[_Frame]) -> list[_ImageResult]:
        """Return the result of each image that the schedule makes from `frames`."""
        batches = _split_into_batches(self._iter_images(frames), self.batch_size)
        results = (result for batch in batches for result in self._process_batch(batch))
        return [
            _ImageResult() if pixels is None else next(results)
            for frame_index, pixels in frames
            for _ in range(self.schedule.count_images(frame_index))
        ]

    def _iter_images(self, frames: Sequence[_Frame]) -> Iterator[_ScheduledImage]:
        for frame_index, pixels in frames:
            if pixels is not None:
                images = self.schedule.iter_images(pixels, frame_index, int(self.job.images.stamps[frame_index]))
                yield from (_ScheduledImage(frame_index, index, image) for index, image in enumerate(images))

    def _process_batch(self, batch: Sequence[_ScheduledImage]) -> list[_ImageResult]:
        summaries = [self._summarise(image.pixels, image.frame_index) for image in batch]
        if (model := self._model) is None:
            return [_ImageResult(None, summary) for summary in summaries]
        images = [image.pixels for image in batch]
        with self._device_slot:
            outputs = model.predict_batch(images) if self.batch_size > 1 else [model(images[0])]
        return [
            _ImageResult(self._convert_output(output, image, model), summary)
            for output, image, summary in zip(outputs, batch, summaries, strict=True)
        ]

    def _convert_output(
        self, output: Detections | FloatArray, image: _ScheduledImage, model: AnyModel
    ) -> Boxes | FloatArray:
        if isinstance(output, np.ndarray):
            return output
        if not isinstance(self.schedule, AllFrames):  # only the monitor reads class scores, of complete sequences
            output = replace(output, class_scores=None)
        height, width = image.pixels.shape[:2]
        boxes = output.as_boxes(model.classes)
        return self.schedule.restore_boxes(boxes, image.frame_index, image.image_index, (width, height))


class _Segment:
    """Consecutive frames that one decoder reads, with their results for each runner."""

    def __init__(self, runners: Sequence[_ScheduleRunner], read_images: Callable[[], IndexedImages]) -> None:
        self.tasks = self._iter_tasks(read_images)
        self.chunks: list[list[ModelOutputs]] = [[] for _ in runners]
        self._runners = runners
        self._unpacked_results: _BatchResults = [[] for _ in runners]

    def add_results(self, results: _BatchResults) -> None:
        for unpacked, runner_results in zip(self._unpacked_results, results, strict=True):
            unpacked += runner_results
        self.pack_results(IMAGES_PER_CHUNK)

    def pack_results(self, min_image_count: int) -> None:
        for runner, chunks, unpacked in zip(self._runners, self.chunks, self._unpacked_results, strict=True):
            if len(unpacked) >= min_image_count:
                chunks.append(_pack_results(unpacked, runner.job.feature_level))
                unpacked.clear()

    def _iter_tasks(self, read_images: Callable[[], IndexedImages]) -> TaskStream[_BatchResults]:
        """Batches are formed here, in frame order, so that they do not depend on the workers' number or timing."""
        frames_per_task = math.lcm(*(runner.batch_size for runner in self._runners))
        for frames in _split_into_batches(read_images(), frames_per_task):
            yield partial(self._process_frames, frames)

    def _process_frames(self, encoded_frames: Sequence[tuple[int, LazyImage | None]]) -> _BatchResults:
        frames = [(index, self._decode_image(index, image) if image else None) for index, image in encoded_frames]
        return [runner.process_frames(frames) for runner in self._runners]

    def _decode_image(self, frame_index: int, image: LazyImage) -> RgbImage:
        try:
            return image.decode()
        except InputError as error:
            images = self._runners[0].job.images
            raise InputError(f"{images.path}, at {images.stamps[frame_index] / 1e9:.3f} s: {error}") from None


class _RecordingRun:
    """The segments of one recording, for all jobs on its images."""

    def __init__(self, runners: Sequence[_ScheduleRunner]) -> None:
        images = runners[0].job.images
        frame_indices = [
            index
            for index in range(len(images.stamps))
            if any(runner.schedule.count_images(index) for runner in runners)
        ]
        self.segments = [_Segment(runners, read_images) for read_images in images.split_into_segments(frame_indices)]
        self._runners = runners
        self._unfinished_count = len(self.segments)

    def finish_segment(self, segment: _Segment) -> Iterator[tuple[int, list[ModelOutputs]]]:
        """Yield the index and the outputs of each job if `segment` is the last to finish, and retain none of them."""
        segment.pack_results(1)
        self._unfinished_count -= 1
        if self._unfinished_count:
            return
        outputs_by_job: dict[int, list[ModelOutputs]] = {}
        for runner in self._runners:
            parts = [chunk for finished_segment in self.segments for chunk in finished_segment.chunks.pop(0)]
            outputs = ModelOutputs.concatenate(parts or [_pack_results([], runner.job.feature_level)])
            outputs_by_job.setdefault(runner.job_index, []).append(outputs)
        yield from outputs_by_job.items()


def _split_into_batches(items: Iterator[Item], batch_size: int) -> Iterator[list[Item]]:
    while batch := list(islice(items, batch_size)):
        yield batch


def _pack_results(results: Sequence[_ImageResult], feature_level: FeatureLevel) -> ModelOutputs:
    summaries = None
    if feature_level >= FeatureLevel.IMAGE_SUMMARIES:
        summaries = ImageSummaryTable.from_summaries([result.summary for result in results])
    if boxes := [result.output for result in results if isinstance(result.output, Boxes)]:
        return ModelOutputs.from_boxes(len(results), Boxes.concatenate(boxes, [1] * len(boxes)), summaries)
    rows = [result.output for result in results if isinstance(result.output, np.ndarray)]
    return ModelOutputs(len(results), probabilities=np.array(rows) if rows else None, image_summaries=summaries)
