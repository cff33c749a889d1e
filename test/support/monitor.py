"""Frames of a simulated landing under each fault, as the shipped detector and the monitor see them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from sysuq_ros import Detector, Monitor, perturbation
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.monitor.calibration import Calibration
from sysuq_ros.monitor.image_features import TILE_COUNT
from sysuq_ros.simulation.landings import LANDINGS
from sysuq_ros.simulation.world import World, render_jpeg

CLIP_FRAMES = range(96, 112)  # of the landing; the detector finds several objects in each
BUFFER_COUNT = 5
IMAGE_FAULTS: dict[str, Callable] = {
    "clean": lambda image: image,
    "lens cap": lambda image: np.random.default_rng(image.sum()).integers(2, 7, image.shape, np.uint8),
    "defocus": perturbation("defocus", 6),
    "inverted": lambda image: 255 - image,
}
# Only a comparison with earlier clean frames detects these.
RELATIVE_FAULTS = ("inverted", "no detections")
ABSOLUTE_FAULTS = ("lens cap", "defocus", "frozen", "cycling", "other model")


@cache
def load_calibration() -> Calibration:
    return Calibration.load(RUNWAY_CALIBRATION)


@cache
def render_clip() -> list:
    world = World(LANDINGS["noon_truck_crossing"])
    return [render_jpeg(world, index).decode() for index in CLIP_FRAMES]


@cache
def process_clip(image_fault: str) -> list:
    """Return the detections and the image summary of each frame, forwards and then backwards."""
    detector, monitor = Detector(str(RUNWAY_MODEL), threads=1), Monitor(load_calibration())
    frames = [(detector(image), monitor.summarise(image)) for image in map(IMAGE_FAULTS[image_fault], render_clip())]
    return frames + frames[-2:0:-1]


class Camera:
    """Feeds an endless clip to a monitor of the shipped calibration."""

    def __init__(self, rate_hz: float = 6, latch: bool = False) -> None:
        self.monitor = Monitor(load_calibration(), latch)
        self.rate_hz = rate_hz
        self.stamp_s = 1_800_000_000.0
        self.frame_index = 0

    def send_frame(self, condition: str = "clean"):
        """Return the reading of the next frame under `condition`."""
        self.frame_index += 1
        self.stamp_s += 1 / self.rate_hz
        clip = process_clip(condition if condition in IMAGE_FAULTS else "clean")
        if repeated_count := {"frozen": 1, "cycling": BUFFER_COUNT}.get(condition):
            return self.monitor.update(*clip[self.frame_index % repeated_count], self.stamp_s)
        detections, summary = clip[self.frame_index % len(clip)]
        summary = summary._replace(fingerprint=np.full(TILE_COUNT, self.frame_index, np.int32))  # as by sensor noise
        if condition == "other model":
            detections = replace(detections, model_sha256="0" * 64)
        outputs = [] if condition == "no detections" else detections
        return self.monitor.update(outputs, None if condition == "no image" else summary, self.stamp_s)

    def send_frames(self, count: int, condition: str = "clean") -> list:
        return [self.send_frame(condition) for _ in range(count)]
