"""Read a MOTChallenge sequence: seqinfo.ini, gt/gt.txt, det/det.txt, and its frames as images or one video."""

import configparser
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from sysuq_ros.core.arrays import IntArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import read_text
from sysuq_ros.recordings.attachments import attach_labels
from sysuq_ros.recordings.image_directory import generate_stamps_ns, list_frame_files, open_image_files
from sysuq_ros.recordings.labels import mot_text
from sysuq_ros.recordings.labels.files import LabelFiles
from sysuq_ros.recordings.labels.formats import read_labels
from sysuq_ros.recordings.labels.join import FrameCatalog, join_labels
from sysuq_ros.recordings.source import ImageStream, ReaderSettings, Source, StampedImages
from sysuq_ros.recordings.video import is_video, open_video

SEQUENCE_INFO_FILE = "seqinfo.ini"
TRUTH_FILE = "gt/gt.txt"
DETECTIONS_FILE = "det/det.txt"
MAX_FRAME_COUNT = 10_000_000


def is_mot_sequence(directory: Path) -> bool:
    return any((directory / name).exists() for name in (SEQUENCE_INFO_FILE, TRUTH_FILE, DETECTIONS_FILE))


def open_mot_source(
    name: str, directory: Path, settings: ReaderSettings, detections_path: Path | None, require_images: bool
) -> Source:
    """Return the streams of the sequence. A relative `detections_path` is resolved against `directory` first."""
    info_path = directory / SEQUENCE_INFO_FILE
    stamps_ns, _, image_size = read_sequence_info(info_path)

    detections = None
    input_files = []
    resolved_path = directory / (detections_path or DETECTIONS_FILE)
    if detections_path and detections_path.exists() and not resolved_path.exists():
        resolved_path = detections_path
    if not require_images and (detections_path or resolved_path.exists()):
        detections = mot_text.read_detections(resolved_path, stamps_ns)
        input_files.append(resolved_path)
    images = open_mot_images(directory, require_images, settings)
    if require_images and images:
        input_files += images.files

    source = Source(
        name, directory, [info_path], images, detections, declared_image_size=None if images else image_size
    )
    truth_path = directory / TRUTH_FILE
    if truth_path.exists() and not settings.labels:
        label_files = replace(LabelFiles.from_path(truth_path), benchmark=name)
        document, title = read_labels(label_files, settings.label_format)
        has_image_files = images is not None and len(images.files) == len(stamps_ns) > 1
        names = [file.name for file in images.files] if images and has_image_files else []
        catalog = FrameCatalog(stamps_ns, names, lambda _: None)
        labels = join_labels(document, catalog)
        source = attach_labels(source, labels, catalog, f"{truth_path} ({title})", label_files.list_paths())
    return replace(source, files=[*source.files, *input_files])


def open_mot_images(directory: Path, required: bool, settings: ReaderSettings | None = None) -> ImageStream | None:
    """Return the sequence's image files, or else its only video. With `required`, validate them now."""
    settings = settings or ReaderSettings()
    stamps_ns, image_directory_name, _ = read_sequence_info(directory / SEQUENCE_INFO_FILE)
    if files := list_frame_files(directory / image_directory_name):
        if required:
            _check_image_count(files, len(stamps_ns))
        read_images = partial(_read_image_frames, files, stamps_ns, settings.bit_depth)
        return ImageStream(lambda: stamps_ns, read_images, files, str(files[0].parent))
    videos = list(filter(is_video, directory.iterdir()))
    if len(videos) > 1 and required:
        raise InputError(f"{directory} contains {len(videos)} videos: keep only the labelled one")
    if len(videos) != 1:
        return None
    return _restamp_video(open_video(videos[0], settings.salvage), stamps_ns)


def read_sequence_info(path: Path) -> tuple[IntArray, str, tuple[int, int] | None]:
    """Return the stamps in nanoseconds, the image directory's name and the image size from seqinfo.ini at `path`."""
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(read_text(path).replace("[sequence]", "[Sequence]") if path.exists() else "")
        frame_rate_hz = parser.getfloat("Sequence", "frameRate")
        frame_count = parser.getint("Sequence", "seqLength")
    except (configparser.Error, ValueError):
        frame_rate_hz = frame_count = 0
    if not (1e-3 < frame_rate_hz < 1e6 and 0 < frame_count <= MAX_FRAME_COUNT):
        raise InputError(
            f"{path} has no valid timing: write [Sequence], frameRate=30 and seqLength=600 with your values"
        )
    width, height = (parser.get("Sequence", key, fallback="") for key in ("imWidth", "imHeight"))
    image_size = (int(width), int(height)) if all(text.isdecimal() and int(text) for text in (width, height)) else None
    # Stamps come from frame numbers, because the frame rate in a video's header can be wrong.
    return generate_stamps_ns(frame_count, frame_rate_hz), parser.get("Sequence", "imDir", fallback="img1"), image_size


def _check_image_count(files: list[Path], frame_count: int) -> None:
    if len(files) != frame_count:
        raise InputError(
            f"{files[0].parent} contains {len(files)} images, but seqLength is {frame_count}: make them agree"
        )


def _read_image_frames(files: list[Path], stamps_ns: IntArray, bit_depth: int) -> StampedImages:
    _check_image_count(files, len(stamps_ns))
    yield from open_image_files(files, stamps_ns, bit_depth=bit_depth).read()


def _restamp_video(video: ImageStream, stamps_ns: IntArray) -> ImageStream:
    """Return `video` with `stamps_ns` instead of its own stamps. It is not opened until an image is read."""
    seek, get_keyframe_stamps_ns = video.seek, video.get_keyframe_stamps_ns
    assert seek and get_keyframe_stamps_ns

    def get_video_stamps_ns() -> IntArray:
        if len(video_stamps_ns := video.get_stamps_ns()) != len(stamps_ns):
            raise InputError(
                f"{video.origin} has {len(video_stamps_ns)} frames, but seqLength is {len(stamps_ns)}: make them agree"
            )
        return video_stamps_ns

    return replace(
        video,
        get_stamps_ns=lambda: stamps_ns,
        read=lambda: zip(stamps_ns.tolist(), seek(get_video_stamps_ns()), strict=True),
        seek=lambda selected_ns: seek(get_video_stamps_ns()[np.searchsorted(stamps_ns, selected_ns)]),
        get_keyframe_stamps_ns=lambda: stamps_ns[np.searchsorted(get_video_stamps_ns(), get_keyframe_stamps_ns())],
    )
