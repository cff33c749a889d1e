"""Drawing of detections, tracks and the zones' advisories on a camera image.

Detections are red, tentative tracks yellow and confirmed tracks blue. The nodes import this module, so it must not
import the offline packages.
"""

from collections.abc import Sequence
from typing import cast

import cv2
import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, RgbImage
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.tracking.advisory import AdvisoryState, ZoneAdvisory

Colour = tuple[int, int, int]
Point = tuple[int, int]

RED = (255, 60, 50)
YELLOW = (255, 215, 0)
BLUE = (40, 140, 255)
GREEN = (20, 150, 90)
GREY = (90, 90, 90)
WHITE = (255, 255, 255)
BLACK = (0, 0, 0)
STATE_COLOURS = {AdvisoryState.CLEAR: GREEN, AdvisoryState.OCCUPIED: RED, AdvisoryState.UNKNOWN: GREY}

FONT = cv2.FONT_HERSHEY_SIMPLEX
FONT_SCALE = 0.42
DETECTION_MARGIN_PX = 2
TRACK_MARGIN_PX = 5  # larger, so that a track does not cover its detection
SCORE_WIDTH_PX = 28
SCORE_HEIGHT_PX = 12
MAX_ZONE_LABEL_COUNT = 4
MAX_COORDINATE_PX = 1e5  # OpenCV takes 32-bit coordinates


def draw_overlay(image: RgbImage, detections: Boxes, tracks: Boxes, confirmed: BoolArray, width: int) -> RgbImage:
    """Return a copy of `image`, resized to `width` pixels, with the detections, their scores and the tracks."""
    scale = width / image.shape[1]
    size = (width, max(round(image.shape[0] * scale), 1))
    canvas = cast(RgbImage, cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC))
    for corners, track_id, is_confirmed in zip(tracks.corners, tracks.id, confirmed, strict=True):
        if is_confirmed:
            left, _, _, bottom = draw_box(canvas, corners * scale, TRACK_MARGIN_PX, BLUE, 2)
            _draw_shadowed_text(canvas, f"#{track_id}", (left, bottom + 13))
        else:
            draw_box(canvas, corners * scale, TRACK_MARGIN_PX, YELLOW, 1)
    score_positions: list[Point] = []
    for row in np.argsort(-detections.score):
        left, top, _, _ = draw_box(canvas, detections.corners[row] * scale, DETECTION_MARGIN_PX, RED, 1)
        # Where scores would overlap, only the highest is drawn.
        if all(abs(left - x) > SCORE_WIDTH_PX or abs(top - y) > SCORE_HEIGHT_PX for x, y in score_positions):
            score_positions.append((left, top))
            _draw_shadowed_text(canvas, f"{detections.score[row]:.2f}", (left - 2, max(top - 7, SCORE_HEIGHT_PX)))
    return canvas


def draw_zone_outlines(canvas: RgbImage, zones: Sequence[ZoneAdvisory], scale: float = 1.0) -> None:
    """Draw each zone's outline, multiplied by `scale`, in the colour of its state. Of several, each gets its name."""
    for name, advisory, outline in zones:
        if outline is None:
            continue
        vertices = np.clip(outline * scale, -MAX_COORDINATE_PX, MAX_COORDINATE_PX).round().astype(np.int32)
        colour = STATE_COLOURS[advisory.state]
        cv2.polylines(canvas, [vertices], True, colour, 1, cv2.LINE_AA)
        if len(zones) > 1:
            x, y = vertices[(vertices @ (1, 8)).argmin()].tolist()  # the top left vertex
            draw_label(canvas, name, (max(x, 0) + 3, max(y - 5, SCORE_HEIGHT_PX)), colour, WHITE)


def draw_zone_states(canvas: RgbImage, zones: Sequence[ZoneAdvisory]) -> None:
    """List the zones' states in the top left corner, each with its cause unless it is clear."""
    if len(zones) > MAX_ZONE_LABEL_COUNT:
        zones = sorted(zones, key=lambda zone: zone.advisory.state is AdvisoryState.CLEAR)[:MAX_ZONE_LABEL_COUNT]
    y = 30
    for name, (state, cause), _ in zones:
        draw_label(canvas, f"{name.upper()} {state.name}", (14, y), STATE_COLOURS[state], WHITE, 0.7)
        if state is not AdvisoryState.CLEAR:
            y += 22
            draw_label(canvas, cause, (14, y), STATE_COLOURS[state], WHITE)
        y += 28


def draw_label(
    canvas: RgbImage,
    text: str,
    origin: Point,
    background_colour: Colour,
    text_colour: Colour,
    font_scale: float = FONT_SCALE,
) -> None:
    """Draw `text` on a filled rectangle, with the left end of its baseline at `origin`."""
    (width, height), _ = cv2.getTextSize(text, FONT, font_scale, 1)
    x, y = origin
    cv2.rectangle(canvas, (x - 2, y - height - 1), (x + width + 2, y + 3), background_colour, cv2.FILLED)
    cv2.putText(canvas, text, origin, FONT, font_scale, text_colour, 1, cv2.LINE_AA)


def draw_box(canvas: RgbImage, corners: FloatArray, margin_px: int, colour: Colour, thickness_px: int) -> list[int]:
    """Draw a rectangle `margin_px` outside `corners`, and return its left, top, right and bottom."""
    padded_corners = corners + np.array([-1, -1, 1, 1]) * margin_px
    box: list[int] = np.clip(padded_corners, -MAX_COORDINATE_PX, MAX_COORDINATE_PX).round().astype(int).tolist()
    cv2.rectangle(canvas, box[:2], box[2:], colour, thickness_px)
    return box


def _draw_shadowed_text(canvas: RgbImage, text: str, origin: Point) -> None:
    x, y = origin
    for offset, colour in ((1, BLACK), (0, WHITE)):
        cv2.putText(canvas, text, (x + offset, y + offset), FONT, FONT_SCALE, colour, 1, cv2.LINE_AA)
