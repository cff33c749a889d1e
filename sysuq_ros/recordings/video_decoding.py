"""Demux and decode a video file as FFmpeg's command line does: the same stream, timestamps and orientation."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.core.box_scaling import ImageSize
from sysuq_ros.core.errors import InputError, summarize_error
from sysuq_ros.messages.video import configure_decoder, convert_to_rgb

# FFmpeg detects the format by content, so a playlist with a video suffix would make it open other files and URLs.
DEMUXER_OPTIONS = {"format_whitelist": "avi,mov,matroska,mpegts", "protocol_whitelist": "file"}
MAX_TRANSPORT_STREAM_GAP_S = 10  # FFmpeg's dts_delta_threshold
MAX_SKEW_DEGREES = 1  # FFmpeg ignores a smaller deviation from a quarter turn


class DisplayTransform(NamedTuple):
    """The size and orientation of the first frame, which apply to every frame."""

    size: ImageSize  # before the transposition
    is_transposed: bool = False
    flipped_axes: tuple[int, ...] = ()  # after the transposition

    @classmethod
    def from_frame(cls, frame: Any, path: Path) -> "DisplayTransform":
        size = (frame.width, frame.height)
        if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
            return cls(size)
        # The matrix maps the pixel (x, y) to (a x + c y, b x + d y).
        (a, b), (c, d) = np.frombuffer(side_data, np.int32).reshape(3, 3)[:2, :2].tolist()
        angle_degrees = math.degrees(math.atan2(-b, a))
        if abs(math.remainder(angle_degrees, 90)) > MAX_SKEW_DEGREES:
            raise InputError(
                f"{path} declares a rotation of {angle_degrees:.0f} degrees, and only quarter turns are supported: "
                "encode it again with ffmpeg, which applies the rotation"
            )
        is_transposed = abs(b) > abs(a)
        scales = (b, c) if is_transposed else (d, a)
        return cls(size, is_transposed, tuple(axis for axis, scale in enumerate(scales) if scale < 0))

    def convert_frame(self, frame: Any) -> RgbImage:
        image = convert_to_rgb(frame, self.size)
        return np.ascontiguousarray(np.flip(image.swapaxes(0, 1) if self.is_transposed else image, self.flipped_axes))


@contextmanager
def open_video_stream(path: Path) -> Iterator[Any]:
    """Yield the PyAV stream that FFmpeg would select. An FFmpeg error in the context becomes InputError."""
    import av

    # Cameras write metadata in any encoding. PyAV 19 accepts all of them, and no longer has this argument.
    metadata_options: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with av.open(str(path.absolute()), "r", options=DEMUXER_OPTIONS, **metadata_options) as container:
            if not (streams := [stream for stream in container.streams.video if stream.codec_context]):
                raise InputError(f"{path} has no decodable video stream: convert it to H.264")
            stream = max(streams, key=_rank_stream)
            configure_decoder(stream.codec_context)
            yield stream
    except av.FFmpegError as error:
        cause = error.strerror or summarize_error(error)
        raise InputError(
            f"{path} is not a complete MP4, MKV, MOV, AVI or MPEG-TS video ({cause}): copy or export it again"
        ) from None


def _rank_stream(stream: Any) -> tuple[bool, bool, int]:
    """Rank cover art last, and otherwise prefer the default stream and then the largest."""
    from av.stream import Disposition

    is_cover_art = Disposition.attached_pic in stream.disposition
    pixel_count = stream.codec_context.width * stream.codec_context.height
    return not is_cover_art, Disposition.default in stream.disposition, pixel_count


class PacketReader:
    """Iterates over the non-empty packets of a stream.

    Concatenated MPEG-TS files restart their clock, so the timestamps after such a discontinuity are shifted.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.has_discontinuity = False

    def __iter__(self) -> Iterator[Any]:
        packets = (packet for packet in self._stream.container.demux(self._stream) if packet.size)
        return self._close_discontinuities(packets) if self._stream.container.format.name == "mpegts" else packets

    def _close_discontinuities(self, packets: Iterable[Any]) -> Iterator[Any]:
        max_gap = MAX_TRANSPORT_STREAM_GAP_S / self._stream.time_base
        offset = 0
        previous_dts = None
        next_pts = -math.inf
        for packet in packets:
            if packet.dts is not None and packet.pts is not None:
                if previous_dts is not None and not 0 <= packet.dts - previous_dts <= max_gap:
                    offset = next_pts - packet.pts
                    self.has_discontinuity = True
                previous_dts = packet.dts
                packet.dts += offset
                packet.pts += offset
                next_pts = max(next_pts, packet.pts + (packet.duration or 1))
            yield packet


def decode_packets(stream: Any, packets: Iterable[Any]) -> Iterator[Any]:
    """Yield the frames of `packets` in presentation order, and then None if the data is corrupt.

    Packets that precede the first keyframe in either order lack their references, so their errors are no corruption.
    """
    import av

    decoder = stream.codec_context
    keyframe = None
    try:
        for packet in packets:
            if keyframe is None and packet.is_keyframe:
                keyframe = packet
            try:
                frames = decoder.decode(packet)
            except av.FFmpegError:
                if keyframe is not None and (packet is keyframe or not _is_leading(packet, keyframe)):
                    raise
                continue
            for frame in frames:
                if frame.is_corrupt and keyframe is not None and not _is_leading(frame, keyframe):
                    yield None
                    return
                yield frame
        for frame in decoder.decode(None):
            yield None if frame.is_corrupt else frame
    except av.FFmpegError:
        yield None


def _is_leading(packet_or_frame: Any, keyframe: Any) -> bool:
    return keyframe.pts is not None and (packet_or_frame.pts is None or packet_or_frame.pts < keyframe.pts)
