"""Simulated drives that can be cut, copied, resized and re-encoded, and written as MOTChallenge sequences."""

from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from support.scenes import write_mot_sequence
from support.videos import write_video

IMAGE_SIZE = (128, 96)


@dataclass(frozen=True)
class Drive:
    """The rows are those of MOTChallenge files."""

    frame_count: int
    truth: np.ndarray
    detections: np.ndarray
    images: list | None = None

    def cut(self, start, end):
        """Return the frames from `start` up to `end`, with their objects renumbered."""

        def cut_rows(rows):
            rows = rows[(rows[:, 0] > start) & (rows[:, 0] <= end)].copy()
            rows[:, 0] -= start
            return rows

        truth = cut_rows(self.truth)
        truth[:, 1] = np.unique(truth[:, 1], return_inverse=True)[1] + 1
        return Drive(end - start, truth, cut_rows(self.detections), self.images and self.images[start:end])

    def resize(self, factor):
        def scale_rows(rows):
            return np.hstack((rows[:, :2], rows[:, 2:6] * factor, rows[:, 6:]))

        images = self.images and [
            cv2.resize(image, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA) for image in self.images
        ]
        return Drive(self.frame_count, scale_rows(self.truth), scale_rows(self.detections), images)

    def relabel(self, rng):
        """Return the same images with unrelated boxes, so that only the images can link them."""
        return replace(simulate_drive(rng, self.frame_count), images=self.images)

    def write(self, directory, crf=23):
        write_mot_sequence(directory, self.frame_count, self.truth, self.detections)
        if self.images:
            write_video(Path(directory, "video.mp4"), self.images, crf=str(crf), preset="ultrafast", threads="1")
        return Path(directory)


def simulate_drive(rng, frame_count=60, recall=0.8, object_count=5):
    """Return objects that move steadily through every frame, each detected with a probability around `recall`."""
    frames = np.arange(1, frame_count + 1)
    truth = []
    for object_id in range(1, object_count + 1):
        top_left = rng.uniform(200, 1500, 2) + np.outer(frames, rng.normal(0, 2, 2))
        size = np.tile(rng.uniform(30, 90, 2), (frame_count, 1))
        truth.append(
            np.column_stack((frames, np.full(frame_count, object_id), top_left, size, np.ones((frame_count, 3))))
        )
    truth = np.concatenate(truth).round(2)
    detections = truth[rng.random(len(truth)) < recall, :7].copy()
    detections[:, 1], detections[:, 6] = -1, 0.9
    detections[:, 2:6] += rng.normal(0, 0.5, (len(detections), 4)).round(2)
    return Drive(frame_count, truth, detections)


def render_texture(rng, width, height):
    coarse = rng.integers(0, 256, (height // 12 + 2, width // 12 + 2, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def render_pan(rng, frame_count):
    """Return the images of a camera that pans over a random texture, by one pixel in each frame."""
    width, height = IMAGE_SIZE
    texture = render_texture(rng, width + frame_count, height)
    return [np.ascontiguousarray(texture[:, offset : offset + width]) for offset in range(frame_count)]


def render_fixed_camera(rng, background, frame_count, object_count=2):
    """Return noisy images of `background`, over which squares move in the middle half of the frames."""
    starts, velocities = rng.uniform(20, 70, (object_count, 2)), rng.normal(0, 0.6, (object_count, 2))
    images = []
    for index in range(frame_count):
        image = background.copy()
        if frame_count / 4 <= index < 3 * frame_count / 4:
            for left, top in (starts + velocities * index).astype(int).tolist():
                cv2.rectangle(image, (left, top), (left + 12, top + 12), (250, 250, 250), cv2.FILLED)
        images.append((image + rng.normal(0, 2, image.shape)).clip(0, 255).astype(np.uint8))
    return images


def write_stills(directory, images, suffix=".png"):
    """Write a YOLO dataset of `images` by name, each with one label, and return its data.yaml."""
    for name in ("images", "labels"):
        Path(directory, name).mkdir(parents=True)
    for name, image in images.items():
        cv2.imwrite(str(Path(directory, "images", name + suffix)), image)
        Path(directory, "labels", f"{name}.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    Path(directory, "data.yaml").write_text("val: images\nnames: [car]\n")
    return Path(directory, "data.yaml")
