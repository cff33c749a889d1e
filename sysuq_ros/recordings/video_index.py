"""List the frames of a video file, with their timestamps and keyframes, and detect truncation.

The packets give that list without decoding, unless they may not correspond one to one to frames.
"""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.recordings.image_directory import DEFAULT_FRAME_RATE_HZ
from sysuq_ros.recordings.video_decoding import DisplayTransform, PacketReader, decode_packets, open_video_stream

MAX_MISSING_FRAMES = 3  # by which an intact file may be shorter than its declared duration
MAX_UNCODED_MPEG4_BYTES = 20  # of a packet that only says that the previous frame repeats
VP8_SHOW_FRAME_BIT = 0x10
UNSIZED_MATROSKA_SEGMENT = bytes.fromhex("18538067 01ffffffffffffff")
MATROSKA_HEADER_BYTES = 256
CACHED_INDEX_COUNT = 64


@dataclass(frozen=True)
class VideoIndex:
    """Each array has one element per frame, in presentation order."""

    stamps_ns: IntArray  # strictly ascending from 0
    pts: IntArray | None  # None if the decoded frames' timestamps are not unique and ascending
    keyframe_indices: IntArray  # the frames at which decoding can start; the first is 0
    transform: DisplayTransform
    repeated_count: int  # the frames whose timestamp equals the previous frame's
    corruptions: tuple[str, ...]


class _PacketTable(NamedTuple):
    """Each array has one element per packet, in decoding order."""

    pts: FloatArray  # NaN where it is missing
    keyframe_mask: BoolArray
    has_hidden_frames: bool
    has_discontinuity: bool
    truncation: str | None


def read_video_index(path: Path, verify_frames: bool) -> VideoIndex:
    """Return the index of the video at `path`. With `verify_frames`, it ends before the first corrupt frame."""
    stat = path.stat()
    return _build_index(path, verify_frames, (stat.st_dev, stat.st_ino, stat.st_size, stat.st_ctime_ns))


def describe_undecodable_frames(decoded_count: int, frame_count: int) -> str:
    return f"only {decoded_count} of {frame_count} frames can be decoded"


@lru_cache(CACHED_INDEX_COUNT)
def _build_index(path: Path, verify_frames: bool, _file_identity: tuple[int, ...]) -> VideoIndex:
    with open_video_stream(path) as stream:
        packets = _read_packet_table(stream, path)
    corruptions = [packets.truncation] if packets.truncation else []
    with open_video_stream(path) as stream:
        frames = decode_packets(stream, PacketReader(stream))
        if (first_frame := next(frames, None)) is None:
            raise InputError(f"{path} has no decodable frame: copy or export it again")
        transform = DisplayTransform.from_frame(first_frame, path)
        pts = None if verify_frames else _predict_frame_pts(stream, packets, first_frame)
        if pts is None:
            decoded_pts = [first_frame.pts]
            for frame in frames:
                if frame is None:
                    corruptions.append(describe_undecodable_frames(len(decoded_pts), len(packets.pts)))
                    break
                decoded_pts.append(frame.pts)
            pts = np.array(decoded_pts, np.float64)
        tick_ns = float(stream.time_base * NS_PER_SECOND)
        default_period_ns = NS_PER_SECOND / float(stream.guessed_rate or DEFAULT_FRAME_RATE_HZ)

    is_ascending = np.isfinite(pts).all() and (np.diff(pts) > 0).all()
    keyframe_mask = np.isin(pts, packets.pts[packets.keyframe_mask]) & is_ascending & (not packets.has_discontinuity)
    keyframe_mask[0] = True
    stamps_ns, repeated_count = _compute_stamps(pts, tick_ns, default_period_ns)
    unique_pts = pts.astype(np.int64) if is_ascending else None
    return VideoIndex(stamps_ns, unique_pts, np.flatnonzero(keyframe_mask), transform, repeated_count, (*corruptions,))


def _read_packet_table(stream: Any, path: Path) -> _PacketTable:
    reader = PacketReader(stream)
    codec_name = stream.codec_context.name
    rows = []
    has_hidden_frames = is_last_packet_partial = False
    for packet in reader:
        rows.append((packet.pts, packet.dts, packet.duration or 0, packet.is_keyframe, packet.is_discard))
        has_hidden_frames |= _is_hidden_frame(packet, codec_name)
        is_last_packet_partial = packet.is_corrupt
    pts, dts, durations, is_keyframe, is_discard = np.array(rows, np.float64).reshape(-1, 5).T
    truncation = _describe_truncation(stream, path, np.where(np.isnan(pts), dts, pts), durations)
    if is_last_packet_partial and stream.container.format.name != "mpegts":  # there, a counter's gap sets the flag
        truncation = truncation or "its last frame is incomplete"
    is_shown = is_discard == 0  # an MP4 edit list hides the others
    return _PacketTable(
        pts[is_shown], is_keyframe[is_shown] > 0, has_hidden_frames, reader.has_discontinuity, truncation
    )


def _is_hidden_frame(packet: Any, codec_name: str) -> bool:
    """Return whether `packet` may decode to no frame."""
    if codec_name == "vp8":
        return not memoryview(packet)[0] & VP8_SHOW_FRAME_BIT
    return codec_name == "mpeg4" and packet.size <= MAX_UNCODED_MPEG4_BYTES


def _predict_frame_pts(stream: Any, packets: _PacketTable, first_frame: Any) -> FloatArray | None:
    """Return the timestamps of the frames from `first_frame` on, or None if only decoding can tell them."""
    decoder = stream.codec_context
    first_pts = first_frame.pts
    may_have_field_packets = decoder.name == "h264" and first_frame.interlaced_frame
    if first_pts is None or packets.has_hidden_frames or may_have_field_packets:
        return None
    # AVI stores no presentation timestamps, and neither does an MP4 that was remuxed from a raw H.264 stream.
    is_in_decoding_order = stream.container.format.name == "avi" or (np.diff(packets.pts) >= 0).all()
    if decoder.has_b_frames and is_in_decoding_order:
        return None
    pts = np.sort(packets.pts)  # NaN sorts last, and fails the test below
    pts = pts[np.searchsorted(pts, first_pts) :]
    return pts if len(pts) and pts[0] == first_pts and (np.diff(pts) > 0).all() else None


def _compute_stamps(pts: FloatArray, tick_ns: float, default_period_ns: float) -> tuple[IntArray, int]:
    """Return strictly ascending stamps from 0, and the number of repeated `pts`. Those and NaN are interpolated."""
    timed_indices = np.flatnonzero(np.isfinite(pts))
    ticks, first_occurrences = np.unique(np.sort(pts[timed_indices]), return_index=True)
    indices = timed_indices[first_occurrences]
    if len(indices) < 2:
        stamps_ns = np.arange(len(pts)) * default_period_ns
    else:
        period = np.median(np.diff(ticks) / np.diff(indices))
        all_indices = np.arange(len(pts))
        outside_counts = all_indices - all_indices.clip(indices[0], indices[-1])
        all_ticks = np.interp(all_indices, indices, ticks - ticks[0]) + outside_counts * period
        stamps_ns = (all_ticks - all_ticks[0]) * tick_ns
    return np.rint(stamps_ns).astype(np.int64), len(timed_indices) - len(indices)


def _describe_truncation(stream: Any, path: Path, ticks: FloatArray, durations: FloatArray) -> str | None:
    """Compare the end of the packets, which start at `ticks`, with the end that the container declares."""
    timed_mask = np.isfinite(ticks)
    if not timed_mask.any():
        return None
    tick_s = float(stream.time_base)
    unique_ticks = np.unique(ticks[timed_mask])
    tolerance_s = (
        MAX_MISSING_FRAMES * tick_s * (float(np.median(np.diff(unique_ticks))) if len(unique_ticks) > 1 else 1)
    )
    end_s = float((ticks + durations)[timed_mask].max()) * tick_s
    start_s = (stream.start_time or 0) * tick_s
    container = stream.container
    if container.format.name == "avi":  # FFmpeg derives an AVI's duration from the data that is present
        declared_end_s = stream.frames * tick_s
    elif "matroska" in container.format.name:  # it declares the end of its longest stream
        declared_end_s = 0 if _is_streamed_matroska(path) else (container.duration or 0) / 1e6
        if end_s + tolerance_s < declared_end_s:
            end_s = _read_container_end(path)
    elif container.format.name == "mpegts":  # it declares nothing
        return None
    else:
        declared_end_s = start_s + (stream.duration or 0) * tick_s
    if end_s + tolerance_s >= declared_end_s:
        return None
    return f"it declares {declared_end_s - start_s:.1f} s but contains {end_s - start_s:.1f} s"


def _is_streamed_matroska(path: Path) -> bool:
    """Return whether the file was written to a pipe, in which case its duration is a guess from before it began."""
    with path.open("rb") as file:
        return UNSIZED_MATROSKA_SEGMENT in file.read(MATROSKA_HEADER_BYTES)


def _read_container_end(path: Path) -> float:
    """Return the time in seconds at which the last packet of any stream ends."""
    with open_video_stream(path) as stream:
        timed_packets = (packet for packet in stream.container.demux() if packet.pts is not None)
        return max(float((packet.pts + (packet.duration or 0)) * packet.time_base) for packet in timed_packets)
