"""Select boxes and frames as examples, and decode their pixels, so that a report needs no recording."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Literal

import cv2
import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, RgbImage
from sysuq_ros.core.boxes import NO_CLASS, Boxes
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.matching import compute_iou
from sysuq_ros.inference.parallel import map_in_parallel
from sysuq_ros.recordings.recording import RecordingMetadata
from sysuq_ros.tracking.advisory import ZoneAdvisory

CROP_SIZE_PX = 240
CROP_CONTEXT_RATIO = 2.0  # side of the cropped region over the longer side of its box
MIN_CROPPED_REGION_PX = 48
BACKGROUND_COLOUR = (40, 40, 40)  # outside the image, or without one
MIN_EXAMPLE_INTERVAL_S = 2.0  # between two examples from one video

BoxRole = Literal["truth", "detection", "old", "new"]
BoxLayers = Sequence[tuple[BoxRole, FloatArray]]  # corners by role, in drawing order


@dataclass(frozen=True)
class ExampleCandidate:
    """A box that may become an example. Its image is decoded only if it is selected."""

    weight: float  # the highest weights are selected
    metadata: RecordingMetadata
    frame_index: int
    corners: FloatArray  # of the box that the crop is centred on
    boxes: BoxLayers
    description: str

    @classmethod
    def from_box(
        cls, weight: float, metadata: RecordingMetadata, box: Boxes, boxes: BoxLayers, description: str
    ) -> "ExampleCandidate":
        """Create a candidate centred on the single row of `box`, with `boxes` to draw around it."""
        class_name = box.classes[box.label[0]] if box.label[0] != NO_CLASS else "object"
        boxes = [(role, corners.copy()) for role, corners in boxes]  # a view would keep the recording's boxes alive
        return cls(weight, metadata, int(box.frame[0]), box.corners[0].copy(), boxes, f"{class_name}, {description}")


@dataclass(frozen=True)
class ErrorExample:
    """A square crop around one box. The corners in `boxes` are in the crop's pixels."""

    caption: str
    image: RgbImage
    boxes: BoxLayers


@dataclass(frozen=True)
class AnnotatedFrame:
    """A frame with the boxes to draw on it, all in the pixels of `image`."""

    caption: str
    seconds: float
    image: RgbImage
    detections: Boxes
    tracks: Boxes = field(default_factory=lambda: Boxes.from_columns([], []))
    confirmed: BoolArray = field(default_factory=lambda: np.zeros(0, bool))  # for each track
    zones: Sequence[ZoneAdvisory] = ()

    @classmethod
    def from_detections(
        cls, metadata: RecordingMetadata, frame_index: int, image: RgbImage, detections: Boxes
    ) -> "AnnotatedFrame":
        """Annotate one frame with its rows of `detections`, which cover the whole recording."""
        frame_detections = detections[np.flatnonzero(detections.frame == frame_index)]  # a copy, not a view
        return cls(metadata.describe_frame(frame_index), float(metadata.times_s[frame_index]), image, frame_detections)

    def resize(self, width_px: int) -> "AnnotatedFrame":
        """Return the frame and its annotations scaled to `width_px`."""
        image_height, image_width = self.image.shape[:2]
        scale = width_px / image_width
        size = (width_px, max(round(image_height * scale), 1))
        image = cv2.resize(self.image, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
        return replace(
            self,
            image=np.asarray(image, np.uint8),
            detections=replace(self.detections, corners=self.detections.corners * scale),
            tracks=replace(self.tracks, corners=self.tracks.corners * scale),
            zones=[
                zone if zone.outline is None else zone._replace(outline=zone.outline * scale) for zone in self.zones
            ],
        )


def find_overlapping_box(boxes: Boxes, subject: Boxes) -> FloatArray:
    """Return the corners of the box with the highest IoU with `subject` in its frame, or no rows if none overlaps.

    Only one is returned, since in a crowd all overlapping boxes would hide the subject.
    """
    corners = boxes.select_frame(int(subject.frame[0])).corners
    ious = np.array([compute_iou(corners, row, subject.corners, 0, 0.0) for row in range(len(corners))])
    return corners[[ious.argmax()] if ious.any() else []]


def iter_distinct_boxes(boxes: Boxes, metadata: RecordingMetadata) -> Iterator[tuple[float, Boxes]]:
    """Yield (score, box) by descending score, with at most one box for each image or short interval of a video."""
    scores = boxes.score.copy()
    times_s = metadata.times_s[boxes.frame]
    min_interval_s = 0 if metadata.is_image_dataset else MIN_EXAMPLE_INTERVAL_S
    while len(scores) and scores[best_row := scores.argmax()] > -np.inf:
        yield float(scores[best_row]), boxes[np.array([best_row])]
        scores[np.abs(times_s - times_s[best_row]) <= min_interval_s] = -np.inf


def select_top_candidates(candidates: Iterable[ExampleCandidate], count: int) -> list[ExampleCandidate]:
    return sorted(candidates, key=lambda candidate: -candidate.weight)[:count]


def iter_frame_images(requests: Sequence[tuple[RecordingMetadata, int]]) -> Iterator[tuple[int, RgbImage]]:
    """Yield (request index, image) for each (recording, frame index), in any order, reading each recording once.

    Frames without a readable image are omitted, since no metric depends on an example.
    """
    for metadata in {metadata.name: metadata for metadata, _ in requests}.values():
        request_indices: dict[int, list[int]] = {}
        for request_index, (requested_metadata, frame_index) in enumerate(requests):
            if requested_metadata.name == metadata.name:
                request_indices.setdefault(frame_index, []).append(request_index)
        try:
            for frame_index, image in metadata.read_images(sorted(request_indices)):
                if image is not None:
                    yield from ((request_index, image) for request_index in request_indices[frame_index])
        except InputError:
            continue


def extract_examples(candidates: Sequence[ExampleCandidate]) -> list[ErrorExample]:
    """Crop each candidate from its image. Without an image, its boxes lie on a plain background."""
    indices_by_segment: dict[tuple[str, int], list[int]] = {}
    for index, candidate in enumerate(candidates):
        segment = (candidate.metadata.name, candidate.metadata.find_image_segment(candidate.frame_index))
        indices_by_segment.setdefault(segment, []).append(index)

    def crop_segment(indices: list[int]) -> list[tuple[int, ErrorExample]]:
        images = iter_frame_images([(candidates[index].metadata, candidates[index].frame_index) for index in indices])
        return [(indices[row], _crop_example(candidates[indices[row]], image)) for row, image in images]

    examples = dict(chain.from_iterable(map_in_parallel(crop_segment, indices_by_segment.values())))
    background = np.full((1, 1, 3), BACKGROUND_COLOUR, np.uint8)
    return [examples.get(index) or _crop_example(candidate, background) for index, candidate in enumerate(candidates)]


def _crop_example(candidate: ExampleCandidate, image: RgbImage) -> ErrorExample:
    top_left, bottom_right = candidate.corners[:2], candidate.corners[2:]
    scale = CROP_SIZE_PX / max(CROP_CONTEXT_RATIO * (bottom_right - top_left).max(), MIN_CROPPED_REGION_PX)
    offset = CROP_SIZE_PX / 2 - scale * ((top_left + bottom_right) / 2)
    # Box coordinates lie on pixel edges, and OpenCV's on pixel centres.
    transform = np.column_stack((scale * np.eye(2), offset + (scale - 1) / 2))
    crop = cv2.warpAffine(image, transform, (CROP_SIZE_PX, CROP_SIZE_PX), borderValue=BACKGROUND_COLOUR)
    return ErrorExample(
        caption=f"{candidate.metadata.describe_frame(candidate.frame_index)}: {candidate.description}",
        image=np.asarray(crop, np.uint8),
        boxes=[(role, scale * corners + np.tile(offset, 2)) for role, corners in candidate.boxes],
    )
