"""Collect the images and boxes that a report shows, while the dataset is still open."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import cv2
import numpy as np

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.evaluation.advisory_results import AdvisoryScorer
from sysuq_ros.evaluation.error_analysis import extract_worst_errors
from sysuq_ros.evaluation.examples import AnnotatedFrame, iter_frame_images
from sysuq_ros.evaluation.results import EvaluationDetails, EvaluationResults
from sysuq_ros.evaluation.scoring import RecordingResult, Scorer
from sysuq_ros.evaluation.settings import IncursionSettings
from sysuq_ros.evaluation.stress_search import StressResults
from sysuq_ros.evaluation.timeline import Segment
from sysuq_ros.evaluation.trackers import BuiltInTracker, TrackerInput
from sysuq_ros.perturbations.perturbation_type import PerturbationType
from sysuq_ros.perturbations.schedule import UNPERTURBED, PerturbationStep, apply_chain
from sysuq_ros.recordings.recording import RecordingMetadata

EXAMPLE_FRAME_WIDTH_PX = 1080
CLIP_WIDTH_PX = 960
CLIP_FRAME_COUNT = 150
SEGMENT_FRAME_WIDTH_PX = 480
STRESS_IMAGE_WIDTH_PX = 320


def collect_details(
    results: EvaluationResults,
    dataset: Dataset,
    scorer: Scorer,
    recording_results: Sequence[RecordingResult],
    stress_perturbations: Sequence[PerturbationType],
) -> EvaluationDetails:
    """Return `results.details` with the examples and timelines that these results allow."""
    settings = results.settings
    analyses = [result.error_analysis for result in recording_results if result.error_analysis]
    false_negatives, false_positives = extract_worst_errors(analyses)
    index_by_name = {metadata.name: index for index, metadata in enumerate(dataset.metadata)}
    details = replace(
        results.details,
        matches=list(scorer.match_cache.by_recording.values()),
        false_negatives=false_negatives,
        false_positives=false_positives,
        stress_images=_render_stress_images(results.stress, stress_perturbations, settings.robustness.seed, dataset),
        timelines={
            metadata.name: result.timeline
            for metadata, result in zip(dataset.metadata, recording_results, strict=True)
            if result.timeline
        },
        segment_locations=[
            _describe_segment(segment, dataset.metadata[index_by_name[segment.recording]])
            for segment in results.stretches
        ],
        segment_frames=_annotate_segments(results.stretches, dataset, index_by_name),
    )
    if not results.has_tracking:
        return details
    tracker = next(tracker for tracker in scorer.trackers if tracker.name == results.displayed_tracker)
    assert isinstance(tracker, BuiltInTracker)
    annotator = _TrackAnnotator(dataset, scorer, tracker, settings.incursions)
    return replace(
        details,
        example_frame=annotator.annotate_example_frame(recording_results),
        clip=annotator.annotate_clip(index_by_name[settings.clip]) if settings.clip else [],
    )


@dataclass(frozen=True)
class _TrackAnnotator:
    """Runs `tracker` again on one recording, which costs less than keeping every recording's track log."""

    dataset: Dataset
    scorer: Scorer
    tracker: BuiltInTracker
    settings: IncursionSettings

    def annotate_example_frame(self, recording_results: Sequence[RecordingResult]) -> AnnotatedFrame | None:
        """Return the frame with the highest priority of all recordings, or None without its image."""
        runs = [result.tracker_runs[self.tracker.name][UNPERTURBED] for result in recording_results]
        candidates = {
            index: run.existence.example_frame
            for index, run in enumerate(runs)
            if run and run.existence and self.dataset.metadata[index].images
        }
        if not candidates:
            return None
        index = max(candidates, key=candidates.__getitem__)
        frame_index = candidates[index].frame
        images = [(frame_index, image) for _, image in iter_frame_images([(self.dataset.metadata[index], frame_index)])]
        return self._annotate(index, images, EXAMPLE_FRAME_WIDTH_PX)[0] if images else None

    def annotate_clip(self, recording_index: int) -> list[AnnotatedFrame]:
        lazy_images = islice(self.dataset.metadata[recording_index].iter_lazy_images(), CLIP_FRAME_COUNT)
        images = ((frame_index, lazy_image.decode()) for frame_index, lazy_image in lazy_images)
        return self._annotate(recording_index, images, CLIP_WIDTH_PX)

    def _annotate(
        self, recording_index: int, images: Iterable[tuple[int, RgbImage]], width_px: int
    ) -> list[AnnotatedFrame]:
        recording = self.dataset.load_recording(recording_index)
        detections = recording.detections
        log = self.tracker.tracker.schedules[recording_index].run(detections, recording)
        advisory_scorer = AdvisoryScorer(recording, self.settings)
        advisories = []
        if recording.outlines or recording.zone_layout.settings:
            tracker_input = TrackerInput(recording_index, recording, UNPERTURBED, detections)
            output = self.tracker.track(tracker_input)
            monitor_flags = self.scorer.replay_monitor(tracker_input)
            advisories = advisory_scorer.compute_zone_advisories(
                output.get_alerting_tracks(tracker_input), detections, monitor_flags, output.box_margins
            )
        frames = []
        for frame_index, image in images:
            rows = log.boxes.frame == frame_index
            frame = replace(
                AnnotatedFrame.from_detections(recording, frame_index, image, detections),
                tracks=log.get_published_boxes()[rows],
                confirmed=log.confirmed[rows],
                zones=advisories[frame_index] if advisories else (),
            )
            frames.append(frame.resize(width_px))
        return frames


def _describe_segment(segment: Segment, metadata: RecordingMetadata) -> str:
    if metadata.is_image_dataset:
        return metadata.describe_frame(segment.frame)
    return f"{metadata.name}, {segment.start_s:.0f} to {segment.end_s:.0f} s"


def _annotate_segments(
    segments: Sequence[Segment], dataset: Dataset, index_by_name: Mapping[str, int]
) -> list[AnnotatedFrame]:
    """Return each segment's worst frame with its detections, or no frames if any lacks an image."""
    recording_indices = [index_by_name[segment.recording] for segment in segments]
    requests = [
        (dataset.metadata[index], segment.frame) for index, segment in zip(recording_indices, segments, strict=True)
    ]
    frames = {}
    for request_index, image in iter_frame_images(requests):
        detections = dataset.load_detections(recording_indices[request_index])
        frame = AnnotatedFrame.from_detections(*requests[request_index], image, detections)
        frames[request_index] = frame.resize(SEGMENT_FRAME_WIDTH_PX)
    return [frames[index] for index in sorted(frames)] if len(frames) == len(requests) else []


def _render_stress_images(
    stress: StressResults, perturbation_types: Sequence[PerturbationType], seed: int, dataset: Dataset
) -> dict[str, RgbImage]:
    """Return one frame under each perturbation at its breaking point, or at its limit if it has none."""
    if not stress:
        return {}
    metadata = dataset.metadata[0]
    frame_index = int(np.bincount(dataset.load_detections(0).frame, minlength=1).argmax())
    image = metadata.read_image(frame_index)
    assert image is not None
    size = (STRESS_IMAGE_WIDTH_PX, max(round(STRESS_IMAGE_WIDTH_PX * image.shape[0] / image.shape[1]), 1))

    def shrink(full_image: RgbImage) -> RgbImage:
        return np.asarray(cv2.resize(full_image, size, interpolation=cv2.INTER_NEAREST))  # averaging would hide noise

    images = {"": shrink(image)}
    for perturbation_type in perturbation_types:
        breaking_point = stress[perturbation_type.name]
        amount = breaking_point.holds_at if breaking_point.amount is None else breaking_point.amount
        assert amount is not None
        chain = (PerturbationStep(perturbation_type, amount, seed),)
        images[perturbation_type.name] = shrink(apply_chain(image, chain, int(metadata.stamps_ns[frame_index])))
    return images
