"""Drawing and encoding of the images that a page embeds: error examples, annotated frames and the clip."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.messages.images import encode_image_file
from sysuq_ros.reports.overlay import (
    BLUE,
    RED,
    WHITE,
    Colour,
    draw_box,
    draw_overlay,
    draw_zone_outlines,
    draw_zone_states,
)
from sysuq_ros.reports.report import encode_data_url

if TYPE_CHECKING:
    from sysuq_ros.evaluation.examples import AnnotatedFrame, BoxRole, ErrorExample

ROLE_COLOURS: dict[BoxRole, Colour] = {"truth": WHITE, "detection": RED, "old": BLUE, "new": RED}
MARGIN_STEP_PX = 3  # between successive roles, so that identical boxes stay visible
LAST_FRAME_DURATION_S = 1.0  # the pause before a clip repeats


class Thumbnail(NamedTuple):
    url: str
    caption: str


def render_examples(examples: Iterable[ErrorExample]) -> list[Thumbnail]:
    """Return each of `examples` as a JPEG with its boxes, coloured by role."""
    return [Thumbnail(encode_jpeg_url(_draw_example(example)), example.caption) for example in examples]


def render_frame(frame: AnnotatedFrame) -> Thumbnail:
    """Return `frame` as a JPEG with its detections, tracks and advisory."""
    return Thumbnail(encode_jpeg_url(_draw_frame(frame)), frame.caption)


def render_clip(frames: Sequence[AnnotatedFrame]) -> bytes:
    """Return `frames` with their annotations as a looping WebP file, which plays at the speed of the recording."""
    from PIL.Image import fromarray

    times_s = np.array([frame.seconds for frame in frames])
    durations_ms = 1000 * np.diff(times_s, append=times_s[-1] + LAST_FRAME_DURATION_S)
    first_image, *other_images = (fromarray(_draw_frame(frame)) for frame in frames)
    buffer = io.BytesIO()
    first_image.save(
        buffer,
        "WEBP",
        save_all=True,
        append_images=other_images,
        duration=durations_ms.round().astype(int).tolist(),
        quality=60,
        method=1,
        kmax=1,
    )
    return buffer.getvalue()


def encode_jpeg_url(image: RgbImage) -> str:
    return encode_data_url(encode_image_file(image, ".jpg"), "jpeg")


def _draw_example(example: ErrorExample) -> RgbImage:
    canvas = example.image.copy()
    for index, (role, boxes) in enumerate(example.boxes):
        for corners in boxes:
            draw_box(canvas, corners, MARGIN_STEP_PX * index, ROLE_COLOURS[role], 2)
    return canvas


def _draw_frame(frame: AnnotatedFrame) -> RgbImage:
    canvas = draw_overlay(frame.image, frame.detections, frame.tracks, frame.confirmed, frame.image.shape[1])
    draw_zone_outlines(canvas, frame.zones)
    draw_zone_states(canvas, frame.zones)
    return canvas
