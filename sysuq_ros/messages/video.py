"""Video topics: Foxglove's CompressedVideo, ffmpeg_image_transport's FFMPEGPacket, or CompressedImage."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.core.box_scaling import ImageSize
from sysuq_ros.core.errors import InputError
from sysuq_ros.messages.cdr import CdrReader
from sysuq_ros.messages.definitions import COMPRESSED_IMAGE
from sysuq_ros.messages.images import MAX_PIXELS, LazyImage, decode_raw_pixels

Packet = tuple[int, str, memoryview]  # the stamp in nanoseconds, the message's format name, and the encoded bytes
DECODER_PATTERNS = {"h264": "264|avc", "hevc": "265|hevc", "vp9": "vp9"}
SINGLE_CHANNEL_ENCODING = re.compile(r"mono8|8UC1|bayer_[rgb]{4}8")
UNSPECIFIED_CHROMA_LOCATION = 0
_thread_state = threading.local()


def convert_to_rgb(frame: Any, size: ImageSize | None = None) -> RgbImage:
    """Convert a PyAV frame with FFmpeg's default filter, and scale it to `size`.

    Each thread reuses one converter, whose set-up takes five times as long as a conversion.
    """
    if not hasattr(_thread_state, "converter"):
        from av.video.reformatter import VideoReformatter

        _thread_state.converter = VideoReformatter()
    with suppress(AttributeError):  # PyAV 17, the last for Python 3.10, lacks it
        frame.chroma_location = UNSPECIFIED_CHROMA_LOCATION  # FFmpeg's command line ignores the tag
    width, height = size or (frame.width, frame.height)
    converted = _thread_state.converter.reformat(frame, width, height, "rgb24", interpolation="BICUBIC", threads=1)
    return converted.to_ndarray()


def _select_converter(format_name: str) -> Callable[[Any], RgbImage]:
    """Return the conversion for FFMPEGPacket's `codec;pixel format;cv_bridge encoding;original encoding`."""
    fields = format_name.split(";")
    if len(fields) == 4 and SINGLE_CHANNEL_ENCODING.fullmatch(fields[2]):
        return partial(_convert_luma_plane, encoding=fields[2])
    return convert_to_rgb


def _convert_luma_plane(frame: Any, encoding: str) -> RgbImage:
    """ffmpeg_image_transport stores a mono or Bayer image unscaled in the luma plane, and zeros in the others."""
    if frame.format.components[0].bits != 8 or frame.format.is_rgb:  # such a format was converted as usual
        return convert_to_rgb(frame)
    plane = frame.planes[0]
    return decode_raw_pixels(memoryview(plane), frame.height, frame.width, encoding, False, plane.line_size)


def configure_decoder(decoder: Any) -> None:
    decoder.options = {"max_pixels": str(MAX_PIXELS)}
    decoder.thread_count = 1  # with more threads, FFmpeg reports corrupt frames as intact


def _read_foxglove_packet(reader: CdrReader) -> Packet:
    stamp_ns = reader.read_stamp()
    reader.read_string()  # frame_id
    data = reader.read_byte_array()
    return stamp_ns, reader.read_string(), data


def _read_ffmpeg_packet(reader: CdrReader) -> Packet:
    stamp_ns, _ = reader.read_header()
    reader.read_number("i")  # width
    reader.read_number("i")  # height
    format_name = reader.read_string()
    for format_code in "QBB":  # pts, flags, is_bigendian
        reader.read_number(format_code)
    return stamp_ns, format_name, reader.read_byte_array()


def _read_compressed_image_packet(reader: CdrReader) -> Packet:
    return reader.read_header()[0], reader.read_string(), reader.read_byte_array()


PACKET_READERS: dict[str, Callable[[CdrReader], Packet]] = {
    "foxglove_msgs/msg/CompressedVideo": _read_foxglove_packet,
    "ffmpeg_image_transport_msgs/msg/FFMPEGPacket": _read_ffmpeg_packet,
    COMPRESSED_IMAGE: _read_compressed_image_packet,
}


def identify_codec(format_name: str) -> str | None:
    """Return the name of FFmpeg's decoder for a message's `format_name`, or None if it is no supported video codec."""
    matches = (name for name, pattern in DECODER_PATTERNS.items() if re.search(pattern, format_name, re.IGNORECASE))
    return next(matches, None)


def decode_video(packets: Iterable[Packet], report_lost: Callable[[int], None]) -> Iterator[tuple[int, LazyImage]]:
    """Yield each frame's stamp and image in presentation order.

    At the end, `report_lost` receives the number of undecodable packets, such as those before the first key frame.
    """
    import av

    decoder: Any = None
    stamps_ns = list[int]()
    frame_count = 0
    convert_frame: Callable[[Any], RgbImage] = convert_to_rgb

    def decode_packet(packet: Any) -> Iterator[tuple[int, LazyImage]]:
        nonlocal frame_count
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError:
            return
        for frame in frames:
            if not frame.is_corrupt and frame.pts is not None:
                frame_count += 1
                yield stamps_ns[frame.pts], LazyImage(partial(convert_frame, frame))

    for stamp_ns, format_name, data in packets:
        if decoder is None:
            if not (codec := identify_codec(format_name)):
                raise InputError(f"video of format '{format_name}' is not supported: record H.264, H.265 or VP9")
            decoder = av.CodecContext.create(codec, "r")
            configure_decoder(decoder)
            convert_frame = _select_converter(format_name)
        stamps_ns.append(stamp_ns)
        if len(data):  # an empty packet would end the stream
            packet = av.Packet(bytes(data))
            packet.pts = len(stamps_ns) - 1
            yield from decode_packet(packet)
    if decoder:
        yield from decode_packet(None)
    report_lost(len(stamps_ns) - frame_count)
