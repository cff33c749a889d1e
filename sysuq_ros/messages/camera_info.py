"""sensor_msgs/CameraInfo."""

from collections.abc import Sequence
from typing import NamedTuple

from sysuq_ros.messages.cdr import CdrReader, CdrWriter

IDENTITY = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)


class CameraInfo(NamedTuple):
    """The message without its stamp. Matrices are in row-major order."""

    frame_id: str
    width: int
    height: int
    distortion_model: str
    distortion: Sequence[float]  # D
    camera_matrix: Sequence[float]  # K, 3 x 3
    rectification: Sequence[float] = IDENTITY  # R, 3 x 3
    projection: Sequence[float] = (0.0,) * 12  # P, 3 x 4
    binning: Sequence[int] = (0, 0)  # x and y; 0 means 1
    roi: Sequence[int] = (0, 0, 0, 0)  # x offset, y offset, height and width; all 0 for the full image


def decode_camera_info(message: bytes, ros1: bool = False) -> CameraInfo:
    reader = CdrReader(message, ros1)

    def read_numbers(format_code: str, count: int) -> tuple[int, ...]:
        return tuple(reader.read_number(format_code) for _ in range(count))

    _, frame_id = reader.read_header()
    height, width = read_numbers("I", 2)
    model = reader.read_string()
    distortion = read_numbers("d", reader.read_number("I"))
    matrix, rectification, projection = (read_numbers("d", count) for count in (9, 9, 12))
    binning, roi = read_numbers("I", 2), read_numbers("I", 4)
    return CameraInfo(frame_id, width, height, model, distortion, matrix, rectification, projection, binning, roi)


def encode_camera_info(stamp_ns: int, info: CameraInfo) -> bytes:
    writer = CdrWriter().write_header(stamp_ns, info.frame_id).write_numbers("I", (info.height, info.width))
    writer.write_string(info.distortion_model).write_number("I", len(info.distortion))
    writer.write_numbers("d", (*info.distortion, *info.camera_matrix, *info.rectification, *info.projection))
    return writer.write_numbers("I", (*info.binning, *info.roi)).write_number("?", False).to_bytes()
