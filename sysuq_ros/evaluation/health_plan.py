"""Choose the frames and the perturbations from which health is learnt. Nothing here runs a model.

A *scene* is a random variation of a clean frame. Each training sample is a scene, or a perturbed copy of one. A
validation *case* is a run of unvaried frames under one perturbation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np
from numpy.random import Generator

from sysuq_ros.core.arrays import BoolArray, IntArray
from sysuq_ros.perturbations.perturbation_type import PerturbationType
from sysuq_ros.perturbations.primitives import PRIMITIVES, SCENE_VARIATION
from sysuq_ros.perturbations.schedule import PerturbationChain, PerturbationStep

# Of all samples. The remainder are scenes with a confident detection, and their perturbed copies.
VALIDATION_FRACTION = 0.12
ARBITRARY_SCENE_FRACTION = 0.18  # scenes from any frame of any recording, with or without objects, and one copy of each
COPIES_PER_SCENE = 4
PRIMITIVE_PROBABILITY = 0.45
SECOND_PERTURBATION_PROBABILITY = 0.2


@dataclass(frozen=True)
class SampleRows:
    """A row for each image, sorted by frame."""

    frame_indices: IntArray
    chains: tuple[PerturbationChain, ...]
    groups: IntArray  # for a training sample, the row of its scene; for a validation sample, its case


class SamplePlanner:
    """Draws the samples of one recording. `confident_mask` tells which of its frames have a confident detection."""

    def __init__(
        self, confident_mask: BoolArray, width_px: int, perturbation_types: Sequence[PerturbationType], rng: Generator
    ) -> None:
        self._confident_mask = confident_mask
        self._width_px = width_px
        self._perturbation_types = perturbation_types
        self._rng = rng

    def plan_training(self, object_sample_count: int, arbitrary_sample_count: int) -> SampleRows:
        rng = self._rng
        confident_frames = np.flatnonzero(self._confident_mask)
        scene_count = object_sample_count // (1 + COPIES_PER_SCENE) if len(confident_frames) else 0
        arbitrary_frames = rng.integers(len(self._confident_mask), size=max(arbitrary_sample_count // 2, 1))
        scenes = [(frame, COPIES_PER_SCENE) for frame in rng.choice(confident_frames, scene_count).tolist()]
        scenes += [(frame, 1) for frame in arbitrary_frames.tolist()]
        frame_indices: list[int] = []
        scene_rows: list[int] = []
        chains: list[PerturbationChain] = []
        for frame_index, copy_count in sorted(scenes):
            variation = self._draw_step(SCENE_VARIATION)
            frame_indices += [frame_index] * (1 + copy_count)
            scene_rows += [len(chains)] * (1 + copy_count)
            chains += [(variation,), *((variation, *self._draw_chain()) for _ in range(copy_count))]
        return SampleRows(np.array(frame_indices, np.int64), tuple(chains), np.array(scene_rows, np.int64))

    def find_case_onsets(self, case_length: int) -> IntArray:
        """A case needs clean frames before it, and a confident detection in most of its own `case_length` frames."""
        confident_frames = np.flatnonzero(self._confident_mask)
        window_ends = np.searchsorted(confident_frames, confident_frames + case_length)
        onsets = confident_frames[window_ends - np.arange(len(confident_frames)) > case_length / 2]
        return onsets[(onsets >= case_length) & (onsets + case_length <= len(self._confident_mask))]

    def plan_validation(self, case_types: Sequence[PerturbationType], case_length: int) -> SampleRows:
        """Return one case of `case_length` frames for each of `case_types`."""
        case_chains = [(self._draw_step(perturbation_type),) for perturbation_type in case_types]
        onsets = self._rng.choice(self.find_case_onsets(case_length), (len(case_types), 1))
        frame_indices = (onsets + np.arange(case_length)).ravel()
        order = np.argsort(frame_indices, kind="stable")
        cases = order // case_length
        return SampleRows(frame_indices[order], tuple(case_chains[case] for case in cases), cases)

    def _draw_chain(self) -> PerturbationChain:
        steps = []
        for _ in range(1 + (self._rng.random() < SECOND_PERTURBATION_PROBABILITY)):
            types = PRIMITIVES if self._rng.random() < PRIMITIVE_PROBABILITY else self._perturbation_types
            steps.append(self._draw_step(types[int(self._rng.integers(len(types)))]))
        return tuple(steps)

    def _draw_step(self, perturbation_type: PerturbationType) -> PerturbationStep:
        amounts = perturbation_type.scale_trial_amounts(self._width_px)
        amount = amounts[self._rng.integers(len(amounts))]
        return PerturbationStep(perturbation_type, amount, int(self._rng.integers(2**31)))


def assign_case_types(
    perturbation_types: Sequence[PerturbationType], sample_counts: Sequence[int], case_length: int
) -> list[list[PerturbationType]]:
    """Return the type of each validation case, by recording. Together, the recordings have every type at least once.

    `sample_counts` has each recording's total of samples, or 0 if it has no onset for a case.
    """
    total = sum(sample_counts)
    case_count = max(round(VALIDATION_FRACTION * total / case_length), len(perturbation_types))
    offsets = case_count * np.cumsum([0, *sample_counts]) // max(total, 1)
    types = cycle(perturbation_types)
    return [list(islice(types, count)) for count in np.diff(offsets).tolist()]


def allocate_evenly(total: int, capacities: Sequence[int]) -> list[int]:
    """Split `total` equally, because scenes add more information than frames. Any excess goes to the others."""
    counts = [0] * len(capacities)
    for allocated_count, index in enumerate(np.argsort(capacities).tolist()):
        counts[index] = min(capacities[index], (total - sum(counts)) // (len(capacities) - allocated_count))
    return counts
