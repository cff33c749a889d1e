"""vision_msgs/Detection3DArray, for tracks on the ground."""

from collections.abc import Sequence
from math import pi
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.messages.cdr import CdrWriter

VELOCITY_CLASS_ID = "velocity"
NO_ROTATION = (0.0, 0.0, 0.0, 1.0)
UNKNOWN_YAW_VARIANCE = pi**2 / 3  # of a uniform angle


class GroundTrack(NamedTuple):
    """A track in the vehicle's base frame, in metres and seconds."""

    id: int
    class_name: str
    existence: float
    position: FloatArray  # x and y of the ground contact
    velocity: FloatArray  # relative to the vehicle
    covariance: FloatArray  # 4 x 4, of the position and the velocity
    size: FloatArray  # width and height


def encode_ground_tracks(stamp_ns: int, frame_id: str, tracks: Sequence[GroundTrack]) -> bytes:
    """The message has no field for a velocity, so a second hypothesis with the score 0 holds it as its position."""
    writer = CdrWriter().write_header(stamp_ns, frame_id).write_number("I", len(tracks))
    for track in tracks:
        writer.write_header(stamp_ns, frame_id).write_number("I", 2)
        _write_hypothesis(writer, track.class_name, track.existence, track.position, track.covariance[:2, :2])
        _write_hypothesis(writer, VELOCITY_CLASS_ID, 0.0, track.velocity, track.covariance[2:, 2:])
        width, height = track.size.tolist()
        writer.write_numbers("d", (*track.position.tolist(), height / 2, *NO_ROTATION, width, width, height))
        writer.write_string(str(track.id))
    return writer.to_bytes()


def _write_hypothesis(
    writer: CdrWriter, class_id: str, score: float, vector: FloatArray, covariance: FloatArray
) -> None:
    pose_covariance = np.zeros((6, 6))
    pose_covariance[:2, :2] = covariance
    pose_covariance[5, 5] = UNKNOWN_YAW_VARIANCE
    writer.write_string(class_id)
    writer.write_numbers("d", (score, *vector.tolist(), 0.0, *NO_ROTATION, *pose_covariance.ravel().tolist()))
