"""Store labelled frames on disk, and sample batches of augmented crops from them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.arrays import FloatArray, IntArray, RgbImage
from sysuq_ros.core.boxes import IGNORED_CLASSES, NO_CLASS, NON_TARGET_CLASS, is_reserved_class
from sysuq_ros.core.progress import AdvanceCallback
from sysuq_ros.inference.preprocessing import PADDING_GREY_LEVEL
from sysuq_ros.messages.images import LazyImage
from sysuq_ros.recordings.recording import Recording

DEFAULT_CLASS_NAME = "object"  # for labels without a class
IGNORE_LABEL = -1
MAX_STRIDE = 32  # of the network; every input side is a multiple of it
MIN_CROP_SIDE_PX = 128
OBJECT_CROP_PROBABILITY = 0.6  # the other crops are positioned uniformly
MIN_VISIBLE_FRACTION = 0.6  # a box with less of its area inside the crop is ignored


class _LabelledFrame(NamedTuple):
    image_path: Path
    corners: FloatArray
    labels: IntArray


class CropSampler:
    """The labelled frames of `recordings`, as files in `temporary_directory`.

    `input_size` is the model's (width, height): the shape of the first image, with no side over `longest_side`.
    """

    def __init__(
        self, recordings: Sequence[Recording], longest_side: int, temporary_directory: Path, advance: AdvanceCallback
    ) -> None:
        self.classes = _collect_class_names(recordings)
        label_by_name = {name.lower(): label for label, name in enumerate(self.classes)}
        label_by_name |= dict.fromkeys(IGNORED_CLASSES, IGNORE_LABEL)
        self._frames: list[_LabelledFrame] = []
        self.input_size = (0, 0)
        box_sides = []
        for recording in recordings:
            truth = recording.truth[~recording.truth.get_class_mask([NON_TARGET_CLASS])]
            class_names = (*truth.classes, DEFAULT_CLASS_NAME)  # NO_CLASS indexes the last one
            label_lookup = np.array([label_by_name.get(name.lower(), IGNORE_LABEL) for name in class_names])
            for frame_index, image in recording.iter_lazy_images():
                if recording.labelled_mask[frame_index]:
                    if not self._frames:
                        height, width = image.decode().shape[:2]
                        scale = min(longest_side / max(width, height), 1)
                        self.input_size = (_round_up_to_stride(width * scale), _round_up_to_stride(height * scale))
                    image_path = temporary_directory / str(len(self._frames))
                    image_path.write_bytes(image.to_file_bytes()[1])
                    boxes = truth.select_frame(frame_index)
                    self._frames.append(_LabelledFrame(image_path, boxes.corners, label_lookup[boxes.label]))
                    box_sides += (scale * (boxes.corners[:, 2:] - boxes.corners[:, :2]).max(axis=1)).tolist()
                advance()
        crop_side = max(_round_up_to_stride(1.5 * float(np.quantile(box_sides, 0.95))), MIN_CROP_SIDE_PX)
        self._crop_size = np.minimum(crop_side, self.input_size)

    def sample_batch(
        self, rng: np.random.Generator, frame_count: int, crops_per_frame: int
    ) -> tuple[NDArray[np.uint8], FloatArray, IntArray]:
        """Return the images, corners and labels of random crops. The boxes are padded to one length."""
        crops = []
        for index in rng.integers(len(self._frames), size=frame_count):
            image_path, corners, labels = self._frames[index]
            image = LazyImage.from_file_bytes(image_path.read_bytes(), "a training image").decode()
            crops += [self._sample_crop(rng, image, corners, labels) for _ in range(crops_per_frame)]
        max_box_count = max(1, *(len(labels) for _, _, labels in crops))
        batch_corners = np.zeros((len(crops), max_box_count, 4))
        batch_labels = np.full((len(crops), max_box_count), IGNORE_LABEL)
        for row, (_, corners, labels) in enumerate(crops):
            batch_corners[row, : len(labels)] = corners
            batch_labels[row, : len(labels)] = labels
        return np.stack([image for image, _, _ in crops]), batch_corners, batch_labels

    def _sample_crop(
        self, rng: np.random.Generator, image: RgbImage, corners: FloatArray, labels: IntArray
    ) -> tuple[RgbImage, FloatArray, IntArray]:
        """Return a crop with a random scale, horizontal flip and color gain, and its corners and labels."""
        image_size = np.array(image.shape[1::-1])
        zoom = (self.input_size / image_size).min() * np.exp(rng.uniform(-0.15, 0.15))
        scale = zoom * np.array([rng.choice((-1, 1)), 1])
        anchor = rng.uniform(0, image_size)
        if len(corners) and rng.random() < OBJECT_CROP_PROBABILITY:
            anchor = corners[rng.integers(len(corners))].reshape(2, 2).mean(axis=0)
        shift = self._crop_size * rng.uniform(0.15, 0.85, 2) - scale * anchor
        # OpenCV's integer coordinates are pixel centers.
        transform = np.column_stack((np.diag(scale), shift + (scale - 1) / 2))
        crop = cv2.warpAffine(image, transform, self._crop_size.tolist(), borderValue=(PADDING_GREY_LEVEL,) * 3)
        crop = cv2.transform(crop, np.diag(rng.uniform(0.85, 1.15) * rng.uniform(0.95, 1.05, 3)))

        full_boxes = np.sort(corners.reshape(-1, 2, 2) * scale + shift, axis=1)
        clipped_boxes = full_boxes.clip(0, self._crop_size)
        clipped_areas = np.diff(clipped_boxes, axis=1).prod(axis=(1, 2))
        visible_fractions = clipped_areas / np.diff(full_boxes, axis=1).prod(axis=(1, 2))
        crop_labels = np.where(visible_fractions >= MIN_VISIBLE_FRACTION, labels, IGNORE_LABEL)
        is_visible = visible_fractions > 0
        return np.asarray(crop, np.uint8), clipped_boxes.reshape(-1, 4)[is_visible], crop_labels[is_visible]


def _collect_class_names(recordings: Sequence[Recording]) -> list[str]:
    """Return the labelled classes that are not reserved, sorted and deduplicated without regard to case."""
    names = {
        name.lower(): name
        for recording in recordings
        for name in recording.truth.count_by_class()
        if not is_reserved_class(name)
    }
    if any((recording.truth.label == NO_CLASS).any() for recording in recordings):
        names[DEFAULT_CLASS_NAME] = DEFAULT_CLASS_NAME
    return [names[key] for key in sorted(names)]


def _round_up_to_stride(side_px: float) -> int:
    return MAX_STRIDE * int(np.ceil(round(side_px) / MAX_STRIDE))
