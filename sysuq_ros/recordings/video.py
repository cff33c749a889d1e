"""Read a video file as an image stream. Its frames are those of `ffmpeg -fps_mode passthrough`, at their timestamps."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import cached_property, partial
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from sysuq_ros.core.arrays import IntArray
from sysuq_ros.messages.images import LazyImage
from sysuq_ros.recordings.source import CorruptionLog, ImageStream, StampedImages
from sysuq_ros.recordings.video_decoding import PacketReader, decode_packets, open_video_stream
from sysuq_ros.recordings.video_index import VideoIndex, describe_undecodable_frames, read_video_index

VIDEO_SUFFIXES = (".avi", ".mp4", ".m4v", ".mkv", ".mov", ".webm", ".ts", ".mts", ".m2ts")
SEEK_MARGIN_S = 1  # some demuxers seek by decoding time, which differs slightly from presentation time


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir()


def open_video(path: Path, salvage: bool) -> ImageStream:
    """Return the video's images. Corruption raises InputError, or with `salvage` ends the stream with a warning."""
    reader = _VideoReader(path, salvage)
    return ImageStream(
        reader.get_stamps_ns,
        reader.read,
        [path],
        str(path),
        collect_warnings=reader.collect_warnings,
        seek=reader.seek_images,
        get_keyframe_stamps_ns=reader.get_keyframe_stamps_ns,
    )


class _VideoReader:
    def __init__(self, path: Path, salvage: bool) -> None:
        self._path = path
        self._salvage = salvage
        self._corruption = CorruptionLog(path, salvage)
        self._timestamp_warnings: list[str] = []

    def get_stamps_ns(self) -> IntArray:
        return self._index.stamps_ns

    def get_keyframe_stamps_ns(self) -> IntArray:
        return self._index.stamps_ns[self._keyframe_indices]

    def read(self) -> StampedImages:
        for stamp_ns, frame in zip(self.get_stamps_ns().tolist(), self._decode_from(0), strict=True):
            yield stamp_ns, self._wrap_frame(frame)

    def seek_images(self, stamps_ns: IntArray) -> Iterator[LazyImage]:
        """Yield the image at each of the ascending `stamps_ns`, seeking to a keyframe wherever that saves decoding."""
        frame_count = len(self._index.stamps_ns)
        frames: Iterator[Any] | None = None
        next_index = 0
        with ExitStack() as decoders:
            for frame_index in np.searchsorted(self._index.stamps_ns, stamps_ns).tolist():
                keyframe_index = self._find_keyframe(frame_index)
                if frames is None or keyframe_index > next_index:
                    decoders.close()
                    frames = decoders.enter_context(closing(self._decode_from(keyframe_index)))
                    next_index = keyframe_index
                while next_index <= frame_index:
                    frame = next(frames)
                    next_index += 1
                yield self._wrap_frame(frame)
            if frames and next_index == frame_count:
                next(frames, None)  # checks that no frame follows

    def collect_warnings(self) -> list[str]:
        return self._corruption.collect_warnings() + self._timestamp_warnings

    @cached_property
    def _index(self) -> VideoIndex:
        index = read_video_index(self._path, verify_frames=self._salvage)
        for cause in index.corruptions:
            self._corruption.report(cause)
        if index.repeated_count:
            self._timestamp_warnings = [
                f"{index.repeated_count} frames of {self._path.name} repeat the previous frame's timestamp, "
                "and were spaced evenly between their neighbours"
            ]
        return index

    @cached_property
    def _keyframe_indices(self) -> IntArray:
        """The frames at which decoding can start. With intra refresh, a container's keyframes are no such frames."""
        indices = self._index.keyframe_indices
        if len(indices) > 1:
            with closing(self._seek_keyframe(int(indices[1]))) as frames:
                return indices if next(frames, None) else indices[:1]
        return indices

    def _find_keyframe(self, frame_index: int) -> int:
        """Return the index of the last keyframe at or before `frame_index`."""
        is_in_first_group = np.searchsorted(self._index.keyframe_indices, frame_index, "right") == 1
        if is_in_first_group:  # the usual case needs no trial seek
            return 0
        return int(self._keyframe_indices[np.searchsorted(self._keyframe_indices, frame_index, "right") - 1])

    def _wrap_frame(self, frame: Any) -> LazyImage:
        return LazyImage(partial(self._index.transform.convert_frame, frame))

    def _decode_from(self, keyframe_index: int) -> Generator[Any, None, None]:
        """Yield every frame from `keyframe_index` on. Raise InputError at one that is not the index's next frame."""
        if keyframe_index:
            with closing(self._seek_keyframe(keyframe_index)) as frames:
                if keyframe := next(frames, None):
                    yield keyframe
                    yield from self._join_frames(frames, keyframe_index + 1)
                    return
        with open_video_stream(self._path) as stream:
            frames_from_start = self._join_frames(decode_packets(stream, PacketReader(stream)), 0)
            yield from (frame for index, frame in enumerate(frames_from_start) if index >= keyframe_index)

    def _seek_keyframe(self, keyframe_index: int) -> Generator[Any, None, None]:
        """Yield the decoder's frames from `keyframe_index` on, or none if it cannot start there."""
        from av.video.frame import PictureType

        assert self._index.pts is not None
        pts = int(self._index.pts[keyframe_index])
        with open_video_stream(self._path) as stream:
            target_pts = pts - int(SEEK_MARGIN_S / stream.time_base)
            if target_pts > self._index.pts[0]:
                stream.container.seek(target_pts, stream=stream)
            packets = dropwhile(lambda packet: packet.pts != pts, PacketReader(stream))
            frames = dropwhile(lambda frame: frame and _is_earlier(frame, pts), decode_packets(stream, packets))
            keyframe = next(frames, None)
            if keyframe and keyframe.pts == pts and keyframe.pict_type == PictureType.I:
                yield keyframe
                yield from frames

    def _join_frames(self, frames: Iterable[Any], first_index: int) -> Iterator[Any]:
        """Yield `frames`, each checked against the index's timestamp."""
        expected_pts = self._index.pts
        frame_count = len(self._index.stamps_ns)
        frame_index = first_index
        for frame in takewhile(bool, frames):
            if frame_index == frame_count:
                self._corruption.report(f"it has more than the {frame_count} frames that its container lists")
                return
            if expected_pts is not None and frame.pts != expected_pts[frame_index]:
                break
            yield frame
            frame_index += 1
        if frame_index < frame_count:
            self._corruption.report(describe_undecodable_frames(frame_index, frame_count))


def _is_earlier(frame: Any, pts: int) -> bool:
    return frame.pts is not None and frame.pts < pts
