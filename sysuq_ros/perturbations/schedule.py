"""Schedules, which say which images the engine derives from each frame of a recording.

A schedule's `repr` is part of the cache key, so its fields must determine its images.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.perturbations.perturbation import Perturbation
from sysuq_ros.perturbations.perturbation_type import PerturbationType


class PerturbationStep(NamedTuple):
    perturbation_type: PerturbationType
    amount: float
    seed: int = 0


PerturbationChain = tuple[PerturbationStep, ...]  # applied in order
UNPERTURBED: PerturbationChain = ()


def apply_chain(image: RgbImage, chain: PerturbationChain, stamp_ns: int) -> RgbImage:
    """Apply each step of `chain` to `image`, with `stamp_ns` as the frame key of the random draws."""
    for perturbation_type, amount, seed in chain:
        image = Perturbation(perturbation_type, amount, seed=seed)(image, stamp_ns)
    return image


def restore_chain_boxes(boxes: Boxes, chain: PerturbationChain, image_size: tuple[int, int]) -> Boxes:
    """Return `boxes` in the image before `chain`, where its labels are. A box centred outside of it is dropped."""
    for perturbation_type, amount, _ in reversed(chain):
        if perturbation_type.restore_corners and amount != perturbation_type.neutral:
            corners = perturbation_type.restore_corners(boxes.corners, amount, image_size)
            centres = (corners[:, :2] + corners[:, 2:]) / 2
            is_inside = ((centres >= 0) & (centres <= image_size)).all(axis=1)
            boxes = replace(boxes, corners=corners.clip(0, image_size * 2))[is_inside]
    return boxes


@dataclass(frozen=True)
class AllFrames:
    """Every frame once, perturbed by `chain` from the frame index `onset`."""

    chain: PerturbationChain = UNPERTURBED
    onset: int = 0

    def count_images(self, frame_index: int) -> int:
        return 1

    def iter_images(self, image: RgbImage, frame_index: int, stamp_ns: int) -> Iterator[RgbImage]:
        yield apply_chain(image, self.chain, stamp_ns) if frame_index >= self.onset else image

    def restore_boxes(self, boxes: Boxes, frame_index: int, image_index: int, image_size: tuple[int, int]) -> Boxes:
        """Return the `boxes` of one image from `iter_images` in the pixels of its unperturbed frame."""
        return restore_chain_boxes(boxes, self.chain, image_size) if frame_index >= self.onset else boxes


@dataclass(frozen=True)
class SelectedFrames:
    """The frames at `frame_indices`, each perturbed by the corresponding entry of `chains`."""

    frame_indices: tuple[int, ...]  # sorted, with one entry per image, so an index may repeat
    chains: tuple[PerturbationChain, ...]

    def find_rows(self, frame_index: int) -> range:
        """Return the positions of `frame_index` in `frame_indices`."""
        return range(bisect_left(self.frame_indices, frame_index), bisect_right(self.frame_indices, frame_index))

    def count_images(self, frame_index: int) -> int:
        return len(self.find_rows(frame_index))

    def iter_images(self, image: RgbImage, frame_index: int, stamp_ns: int) -> Iterator[RgbImage]:
        return (apply_chain(image, self.chains[row], stamp_ns) for row in self.find_rows(frame_index))

    def restore_boxes(self, boxes: Boxes, frame_index: int, image_index: int, image_size: tuple[int, int]) -> Boxes:
        return restore_chain_boxes(boxes, self.chains[self.find_rows(frame_index)[image_index]], image_size)


PerturbationSchedule = AllFrames | SelectedFrames
