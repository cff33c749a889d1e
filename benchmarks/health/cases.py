"""Test cases for the health monitor: a short run of a video under one fault, played in three ways.

To save inference, the detector runs on five frames a second, and the monitor gets each of them twice, at 10 Hz. The
monitor computes health from only one frame of such a pair anyway.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from benchmarks.health.held_out_faults import HELD_OUT_FAULTS
from sysuq_ros import Detector, Monitor
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.monitor.health_samples import BoxRetention, match_retained_boxes
from sysuq_ros.monitor.image_features import TILE_COUNT, ImageSummary
from sysuq_ros.perturbations.registry import BUILTIN_PERTURBATIONS
from sysuq_ros.perturbations.schedule import PerturbationStep, apply_chain, restore_chain_boxes

STEP_S = 0.2  # between the frames of a case
LEAD_IN_STEP_COUNT = 10
FAULT_STEP_COUNT = 6
WARM_UP_STEP_COUNT = 5
CREEP_LEVEL_COUNT = 12
CREEP_DURATION_S = 60
MIN_CONFIDENT_BOX_COUNT = 5  # in the fault's frames
LOCAL_FAULTS = ("dirt", "water", "cover", "glare", "smear")


class Frame(NamedTuple):
    boxes: Boxes
    summary: ImageSummary


class Fault(NamedTuple):
    name: str
    strength: float  # from 0 to 1, of the range that calibration samples
    variant: int  # selects the pattern, and the direction of a type that has two


class FrameProcessor:
    def __init__(self, detector: Detector, monitor: Monitor) -> None:
        self._detector = detector
        self._monitor = monitor

    def process(self, image, fault: Fault | None = None, frame_index=0) -> Frame:
        chain = ()
        if fault and fault.name in HELD_OUT_FAULTS:
            image = HELD_OUT_FAULTS[fault.name](image, fault.strength, np.random.default_rng(fault.variant))
        elif fault:
            perturbation_type = BUILTIN_PERTURBATIONS[fault.name]
            amounts = perturbation_type.scale_trial_amounts(image.shape[1])
            amounts = amounts[16:] if fault.variant % 2 and len(amounts) > 16 else amounts[:16]
            amount = float(np.interp(fault.strength, np.linspace(0, 1, len(amounts)), amounts))
            chain = (PerturbationStep(perturbation_type, amount, fault.variant),)
            image = apply_chain(image, chain, frame_index)
        boxes = restore_chain_boxes(self._detector(image).as_boxes(self._detector.classes), chain, image.shape[1::-1])
        return Frame(boxes, self._monitor.summarise(image))


@dataclass(frozen=True)
class FaultCase:
    fault: Fault
    lead_in: list[Frame]
    frames: list[Frame]
    boxes: BoxRetention
    process_step: Callable[[Fault, int], Frame]

    @property
    def retention(self):
        return self.boxes.is_retained.mean()

    def play_suddenly(self, monitor: Monitor):
        """Return the readings of the fault's 1.2 s, after 2 s of clean video."""
        return play_frames(monitor, self.lead_in + self.frames)[2 * LEAD_IN_STEP_COUNT :]

    def play_from_start(self, monitor: Monitor):
        """Return the readings of the 1.2 s after the warm-up, which has the fault too."""
        frames = self.frames[WARM_UP_STEP_COUNT:0:-1] + self.frames
        return play_frames(monitor, frames)[2 * WARM_UP_STEP_COUNT :]

    def play_creeping(self, monitor: Monitor):
        """Return the readings of the 1.2 s after a minute in which the fault has grown from its weakest level."""
        frames = []
        for level in range(CREEP_LEVEL_COUNT):
            fault = self.fault._replace(strength=self.fault.strength * level / CREEP_LEVEL_COUNT)
            pair = [self.process_step(fault, step) for step in (0, 1)]
            frames += islice(cycle(pair), round(CREEP_DURATION_S / STEP_S / CREEP_LEVEL_COUNT))
        return play_frames(monitor, frames + self.frames)[2 * len(frames) :]


def play_frames(monitor: Monitor, frames):
    monitor.restart()
    readings = []
    for index in range(2 * len(frames)):
        boxes, summary = frames[index // 2]
        summary = summary._replace(fingerprint=np.full(TILE_COUNT, index, np.int32))  # the camera is not frozen
        readings.append(monitor.update(boxes, summary, index * STEP_S / 2))
    return readings


def iter_cases(processor: FrameProcessor, images, clean_frames, faults, rng) -> Iterator[FaultCase]:
    """Yield a case for each of `faults`, at a random onset with enough boxes. `images` are about STEP_S apart."""
    clean_boxes = Boxes.concatenate([frame.boxes for frame in clean_frames], [1] * len(clean_frames))
    box_counts = np.diff(match_retained_boxes(clean_boxes, clean_boxes, np.arange(len(images))).offsets)
    onsets = [
        onset
        for onset in range(LEAD_IN_STEP_COUNT, len(images) - FAULT_STEP_COUNT + 1)
        if box_counts[onset : onset + FAULT_STEP_COUNT].sum() >= MIN_CONFIDENT_BOX_COUNT
    ]

    def process_step(onset, fault, step):
        return processor.process(images[onset + step], fault, step)

    for fault in faults if onsets else ():
        onset = int(rng.choice(onsets))
        frames = [process_step(onset, fault, step) for step in range(FAULT_STEP_COUNT)]
        fault_boxes = Boxes.concatenate([frame.boxes for frame in frames], [1] * FAULT_STEP_COUNT)
        boxes = match_retained_boxes(clean_boxes, fault_boxes, onset + np.arange(FAULT_STEP_COUNT))
        lead_in = clean_frames[onset - LEAD_IN_STEP_COUNT : onset]
        yield FaultCase(fault, lead_in, frames, boxes, partial(process_step, onset))


def iter_faults(rng) -> Iterator[Fault]:
    """Yield faults without end: each round has every built-in and held-out type, and the local ones once more."""
    while True:
        for name in rng.permutation([*BUILTIN_PERTURBATIONS, *HELD_OUT_FAULTS, *LOCAL_FAULTS]).tolist():
            yield Fault(name, rng.uniform(0.1, 1), int(rng.integers(2**31)))
