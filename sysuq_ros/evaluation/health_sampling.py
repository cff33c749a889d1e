"""Training data for the health model: perturb clean frames, and record which detections each frame retains."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from sysuq_ros.core.arrays import IntArray, RgbImage
from sysuq_ros.core.errors import InputError
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.evaluation.health_plan import (
    ARBITRARY_SCENE_FRACTION,
    VALIDATION_FRACTION,
    SamplePlanner,
    SampleRows,
    allocate_evenly,
    assign_case_types,
)
from sysuq_ros.evaluation.monitor_replay import is_complete_video
from sysuq_ros.inference.outputs import FeatureLevel, ImageSummaryTable, ModelOutputs
from sysuq_ros.monitor.clock import FrameClock
from sysuq_ros.monitor.health_features import CONFIDENT_SCORE
from sysuq_ros.monitor.health_model import NO_SYMPTOM
from sysuq_ros.monitor.health_samples import (
    BoxRetention,
    CellSamples,
    PerturbedFrames,
    RecordingSamples,
    build_feature_vectors,
    match_retained_boxes,
)
from sysuq_ros.monitor.health_stream import MAX_UPDATE_DURATION_S
from sysuq_ros.monitor.image_features import CellValues, Float32Array
from sysuq_ros.monitor.map_network import CellEncoder
from sysuq_ros.perturbations.perturbation_type import PerturbationType
from sysuq_ros.perturbations.schedule import PerturbationChain, SelectedFrames, apply_chain

MAX_SAMPLES_PER_FRAME = 30  # more perturbations of one frame add no information
CASE_FRAME_COUNT = 10  # a validation case is a run of frames under one perturbation
MAP_CASE_FRAME_COUNT = 5  # with a map, of the frames that get one, which is also about a second
MIN_SAMPLED_FRAME_COUNT = 4  # one for each fold
PILOT_IMAGE_COUNT = 160
MAX_PILOT_RECORDING_COUNT = 20


@dataclass(frozen=True)
class _SamplingPlan:
    """The images of one recording. Their rows count only the frames at `health_frames`."""

    health_frames: IntArray  # on which health is updated
    training: SampleRows
    validation: SampleRows

    def get_schedule(self, rows: SampleRows) -> SelectedFrames:
        return SelectedFrames(tuple(self.health_frames[rows.frame_indices].tolist()), rows.chains)


def find_confident_frames(outputs: ModelOutputs) -> IntArray:
    """Return the indices of the frames that have a confident detection."""
    return np.unique(outputs.boxes.frame[outputs.boxes.score >= CONFIDENT_SCORE])


def get_clean_feature_level(dataset: Dataset, encoder: CellEncoder | None) -> FeatureLevel:
    return FeatureLevel.from_network(encoder, is_complete_video(dataset)) if encoder else FeatureLevel.APPEARANCE


def iter_pilot_images(
    dataset: Dataset, perturbation_types: Sequence[PerturbationType], seed: int
) -> Iterator[RgbImage]:
    """Yield a few images like those of the training, from before the model has run, to fit the encoder."""
    rng = np.random.default_rng(seed)
    indices = np.unique(np.linspace(0, len(dataset) - 1, MAX_PILOT_RECORDING_COUNT).round().astype(int))
    for metadata in (dataset.metadata[index] for index in indices):
        frame_count = len(metadata.stamps_ns)
        frame_indices = sorted({frame_count // 4, frame_count * 3 // 4})
        for frame_index, image in metadata.read_images(frame_indices):
            if image is not None:
                planner = SamplePlanner(np.ones(1, bool), image.shape[1], perturbation_types, rng)
                rows = planner.plan_training(0, ceil(PILOT_IMAGE_COUNT / len(indices) / len(frame_indices)))
                yield from (apply_chain(image, chain, frame_index) for chain in rows.chains)


def sample_health_data(
    dataset: Dataset,
    perturbation_types: Sequence[PerturbationType],
    sample_count: int,
    seed: int,
    encoder: CellEncoder | None,
) -> list[RecordingSamples]:
    """Run the model on about `sample_count` varied or perturbed frames at most, and return each recording's samples.

    They include the cells if there is an `encoder`.
    """
    feature_level = get_clean_feature_level(dataset, encoder)
    dataset.infer(feature_level=feature_level)
    indices = range(len(dataset))
    capacities = [MAX_SAMPLES_PER_FRAME * len(find_confident_frames(dataset.load_outputs(index))) for index in indices]
    sample_counts = allocate_evenly(sample_count, capacities)
    arbitrary_count = int(ARBITRARY_SCENE_FRACTION * sum(sample_counts) / len(dataset))
    case_length = MAP_CASE_FRAME_COUNT if encoder else CASE_FRAME_COUNT
    health_frames, planners = zip(
        *(_create_planner(dataset, index, perturbation_types, seed) for index in indices), strict=True
    )
    has_onsets = [len(planner.find_case_onsets(case_length)) > 0 for planner in planners]
    case_types = assign_case_types(perturbation_types, np.multiply(sample_counts, has_onsets).tolist(), case_length)
    object_fraction = 1 - VALIDATION_FRACTION - ARBITRARY_SCENE_FRACTION
    plans = [
        _SamplingPlan(
            frames,
            planner.plan_training(int(object_fraction * count), arbitrary_count),
            planner.plan_validation(types, case_length),
        )
        for frames, planner, count, types in zip(health_frames, planners, sample_counts, case_types, strict=True)
    ]

    schedules = {
        index: (plan.get_schedule(plan.training), plan.get_schedule(plan.validation))
        for index, plan in enumerate(plans)
    }
    dataset.infer_schedules(schedules, replace(feature_level, only_map_frames=False), "Perturbing frames")
    samples = [_load_samples(dataset, index, plan) for index, plan in enumerate(plans)]
    if sum(len(np.unique(part.select_perturbed_frames().frame_indices)) for part in samples) < MIN_SAMPLED_FRAME_COUNT:
        raise InputError(
            f"fewer than {MIN_SAMPLED_FRAME_COUNT} of the sampled frames have a confident detection, too few to learn "
            "health: add recordings with objects, or raise `spoilt_frames=`"
        )
    return samples


def _create_planner(
    dataset: Dataset, index: int, perturbation_types: Sequence[PerturbationType], seed: int
) -> tuple[IntArray, SamplePlanner]:
    """Return the frames of the recording at `index` on which health is updated, and a planner over them."""
    clean = dataset.load_outputs(index)
    summaries = _get_summaries(clean)
    health_frames = np.flatnonzero(summaries.has_appearance)
    confident_mask = np.isin(health_frames, find_confident_frames(clean))
    rng = np.random.default_rng((seed, index))
    return health_frames, SamplePlanner(confident_mask, int(summaries.resolution.max()), perturbation_types, rng)


def _load_samples(dataset: Dataset, index: int, plan: _SamplingPlan) -> RecordingSamples:
    clean = dataset.load_outputs(index)
    training = dataset.load_scheduled_outputs(index, plan.get_schedule(plan.training))
    validation = dataset.load_scheduled_outputs(index, plan.get_schedule(plan.validation))
    clean_vectors, training_vectors, validation_vectors = map(_compute_feature_vectors, (clean, training, validation))
    training_boxes = match_retained_boxes(training.boxes, training.boxes, plan.training.groups)
    validation_sources = plan.validation.frame_indices
    validation_boxes = match_retained_boxes(clean.boxes, validation.boxes, plan.health_frames[validation_sources])
    training_chains = [chain[1:] for chain in plan.training.chains]  # without the variation of the scene

    cells = None
    if (summaries := _get_summaries(training)).cells.size:
        box_sizes = np.repeat(summaries.resolution, np.diff(training_boxes.offsets), axis=0)
        clean_cells, training_cells, validation_cells = (
            _get_cells(outputs, summaries.cell_shape[0]) for outputs in (clean, training, validation)
        )
        cells = CellSamples(
            clean_cells,
            training_cells,
            validation_cells,
            np.array([any(step.perturbation_type.restore_corners for step in chain) for chain in training_chains]),
            training_boxes.offsets,
            training_boxes.corners / np.tile(box_sizes, 2),
            training_boxes.is_retained,
        )

    clock = FrameClock(dataset.get_recording_provenance(index))
    end_times_s = np.cumsum(list(map(clock.advance, dataset.get_frame_times(index))))
    scores = clean.split_top_scores()
    return RecordingSamples(
        feature_vectors=clean_vectors,
        scores=[scores[frame].copy() for frame in plan.health_frames],  # a view would keep a spill file open
        durations_s=np.diff(end_times_s[plan.health_frames], prepend=0).clip(max=MAX_UPDATE_DURATION_S),
        frame_counts=np.diff(plan.health_frames, prepend=-1),
        training_frames=_build_frames(
            plan.training, training_chains, training_vectors, training_vectors[plan.training.groups], training_boxes
        ),
        validation_frames=_build_frames(
            plan.validation,
            plan.validation.chains,
            validation_vectors,
            clean_vectors[validation_sources],
            validation_boxes,
        ),
        cells=cells,
    )


def _build_frames(
    rows: SampleRows,
    chains: Sequence[PerturbationChain],
    feature_vectors: Float32Array,
    source_vectors: Float32Array,
    boxes: BoxRetention,
) -> PerturbedFrames:
    return PerturbedFrames(
        rows.frame_indices,
        rows.groups,
        feature_vectors,
        source_vectors,
        *boxes.count_boxes(),
        tuple(tuple(step.perturbation_type.name for step in chain) for chain in chains),
        tuple(chain[0].perturbation_type.get_symptom(chain[0].amount) if chain else NO_SYMPTOM for chain in chains),
    )


def _get_summaries(outputs: ModelOutputs) -> ImageSummaryTable:
    assert outputs.image_summaries
    return outputs.image_summaries


def _get_cells(outputs: ModelOutputs, cell_shape: IntArray) -> CellValues:
    return _get_summaries(outputs).cells.reshape(-1, *cell_shape)


def _compute_feature_vectors(outputs: ModelOutputs) -> Float32Array:
    """Return a row for each image that has an appearance."""
    summaries, scores = _get_summaries(outputs), outputs.split_top_scores()
    return build_feature_vectors(
        summaries.appearance, [scores[row] for row in np.flatnonzero(summaries.has_appearance)]
    )
