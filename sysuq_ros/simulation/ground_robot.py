"""A ground robot's bag without images: simulated detections of people and a cart, their labels, and the CameraInfo."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.messages.camera_info import CameraInfo, encode_camera_info
from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.messages.definitions import CAMERA_INFO
from sysuq_ros.recordings.bag_writer import FRAME_ID, OutputTopic, encode_box_topic, write_bag
from sysuq_ros.recordings.source import BoxStream
from sysuq_ros.tracking.ground_camera import CameraPose, GroundCamera
from sysuq_ros.tracking.lens import Lens

FRAME_RATE_HZ = 10
FRAME_COUNT = 260
CAMERA_POSE = CameraPose(0.2, 0, 1.1, 0, 0.2, 0)
CAMERA = CameraInfo(
    FRAME_ID,
    640,
    480,
    "plumb_bob",
    distortion=(-0.25, 0.08, 0.001, -0.0005, 0),
    camera_matrix=(420, 0, 319.5, 0, 420, 239.5, 0, 0, 1),
    projection=(360, 0, 319.5, 0, 0, 360, 239.5, 0, 0, 0, 1, 0),
)
CLASSES = ("person", "cart")
MIN_VISIBLE_FRACTION = 0.4
EDGE_NOISE_RATIO = 0.015  # the standard deviation of a detection's edge, as a ratio to its side
MISS_PROBABILITY = 0.03


class Actor(NamedTuple):
    class_name: str
    width_m: float
    height_m: float
    waypoints: tuple[tuple[float, float, float], ...]  # the time in seconds, and x and y in the robot's base frame

    def get_positions(self, times_s: FloatArray) -> FloatArray:
        """Return x and y at each of `times_s`. They are NaN before the first waypoint and after the last."""
        waypoint_times_s, *coordinates = np.transpose(self.waypoints)
        return np.column_stack([np.interp(times_s, waypoint_times_s, values, np.nan, np.nan) for values in coordinates])


ACTORS = (
    Actor("person", 0.5, 1.75, ((0, 4.5, 4.5), (7, 4.5, -4.5))),  # crosses the aisle
    Actor("cart", 0.8, 0.6, ((6, 5.5, -5), (13, 5.5, 5))),
    Actor("person", 0.45, 1.6, ((11, 11, 0.4), (18, 2.1, 0.2), (20, 2.1, 0.2), (23, 3.5, -3.8))),  # stops at the robot
)


def write_ground_robot_bag(path: Path, seed: int = 0) -> None:
    """Write the topics /detections, /ground_truth and /camera_info. `seed` determines the detector's errors."""
    stamps_ns = (np.arange(FRAME_COUNT) + 1) * NS_PER_SECOND // FRAME_RATE_HZ
    camera = GroundCamera(Lens(CAMERA), CAMERA_POSE)
    truth = Boxes.concatenate([_project_actor(camera, index) for index in range(len(ACTORS))], [0] * len(ACTORS))
    truth = truth[np.argsort(truth.frame, kind="stable")]
    rng = np.random.default_rng(seed)
    sizes = np.tile(truth.corners[:, 2:] - truth.corners[:, :2], 2)
    corners = _clip_to_image(truth.corners + EDGE_NOISE_RATIO * sizes * rng.standard_normal(sizes.shape))
    detections = Boxes.from_columns(truth.frame, corners, rng.beta(12, 2, len(truth)), truth.label, classes=CLASSES)
    detections = detections[rng.random(len(truth)) >= MISS_PROBABILITY]
    camera_messages = ((stamp_ns, encode_camera_info(stamp_ns, CAMERA)) for stamp_ns in stamps_ns.tolist())
    topics = {
        "/camera_info": OutputTopic(CAMERA_INFO, camera_messages),
        "/detections": encode_box_topic(BoxStream(stamps_ns, detections, "")),
        "/ground_truth": encode_box_topic(BoxStream(stamps_ns, truth, "")),
    }
    write_bag(path, topics)


def _project_actor(camera: GroundCamera, actor_index: int) -> Boxes:
    """Return the visible boxes of an actor, which is an upright rectangle that faces the robot."""
    actor = ACTORS[actor_index]
    positions = actor.get_positions(np.arange(FRAME_COUNT) / FRAME_RATE_HZ)
    offsets = [(0, side * actor.width_m / 2, z) for side in (-1, 1) for z in (0, actor.height_m)]
    points = np.pad(positions, ((0, 0), (0, 1)))[:, None] + offsets
    pixels = camera.project_points(points.reshape(-1, 3)).reshape(FRAME_COUNT, -1, 2)
    full_corners = np.hstack((pixels.min(axis=1), pixels.max(axis=1)))
    corners = _clip_to_image(full_corners)
    area, full_area = ((values[:, 2:] - values[:, :2]).prod(axis=1) for values in (corners, full_corners))
    frames = np.flatnonzero(area >= MIN_VISIBLE_FRACTION * full_area)
    label = CLASSES.index(actor.class_name)
    return Boxes.from_columns(frames, corners[frames], label=label, id=actor_index + 1, classes=CLASSES)


def _clip_to_image(corners: FloatArray) -> FloatArray:
    return corners.clip(0, (CAMERA.width, CAMERA.height) * 2)
