"""The onboard dashboard as one image: a status banner, the camera image, strip charts and a clock.

The nodes import this module, so it must not import the offline packages.
"""

from collections.abc import Sequence
from datetime import datetime, timezone
from typing import NamedTuple

import cv2
import numpy as np

from sysuq_ros.core.arrays import FloatArray, RgbImage
from sysuq_ros.monitor.reading import Reading, ReadingLimits
from sysuq_ros.reports.overlay import (
    FONT,
    FONT_SCALE,
    GREEN,
    GREY,
    RED,
    WHITE,
    YELLOW,
    Colour,
    draw_label,
    draw_zone_states,
)
from sysuq_ros.tracking.advisory import ZoneAdvisory

BACKGROUND_COLOUR = (24, 27, 32)
TEXT_COLOUR = (215, 220, 228)
TRACE_COLOUR = (90, 175, 255)
BORDER_COLOUR = (70, 76, 86)
WARM_UP_COLOUR = (35, 95, 190)
BANNER_HEIGHT_PX = 72
CHART_HEIGHT_PX = 132
CLOCK_HEIGHT_PX = 36
MARGIN_PX = 14
MAX_VIEW_ASPECT_RATIO = 2  # height to width; a taller camera image is scaled down
MAX_TEXT_LENGTH = 200  # characters; more never fit a line legibly
EVIDENCE_DECADE_COUNT = 6  # the range of the evidence chart, below its limit
FULL_SCALE = 0.87  # the fraction of a chart's height at which its largest value is drawn

ICON_POLYLINES = {
    "tick": [[(16, 38), (30, 52), (56, 20)]],
    "cross": [[(16, 16), (56, 56)], [(56, 16), (16, 56)]],
    "hourglass": [[(20, 14), (52, 14), (20, 58), (52, 58), (20, 14)]],
    "stripes": [
        [(x, BANNER_HEIGHT_PX), (x + BANNER_HEIGHT_PX, 0)] for x in range(-BANNER_HEIGHT_PX, BANNER_HEIGHT_PX, 24)
    ],
}


class Banner(NamedTuple):
    title: str
    detail: str
    colour: Colour
    icon: str  # a key of ICON_POLYLINES, drawn at both ends so that colour is never the only cue
    has_live_readings: bool = False  # whether the charts end at the present

    @property
    def text_colour(self) -> Colour:
        return BACKGROUND_COLOUR if self.colour == YELLOW else WHITE


NOMINAL_BANNER = Banner("IN CALIBRATION", "no sign of harm or drift", GREEN, "tick", has_live_readings=True)
ALARM_BANNER = Banner("OUT OF CALIBRATION", "", RED, "stripes", has_live_readings=True)
WARM_UP_BANNER = Banner("WARMING UP", "not checked yet: the monitor needs more frames", WARM_UP_COLOUR, "hourglass")
NO_INPUT_BANNER = Banner("FAULT: DO NOT TRUST", "the monitor has no usable input; see /diagnostics", YELLOW, "cross")
NO_HEARTBEAT_BANNER = Banner("FAULT: MONITOR SILENT", "no heartbeat on out_of_calibration", YELLOW, "cross")
STOPPED_BANNER = Banner("DASHBOARD STOPPED", "the node is inactive or has shut down", YELLOW, "cross")


class Chart(NamedTuple):
    """A strip chart. `values` and `limit` are fractions of its height."""

    title: str
    values: FloatArray
    limit: float | None
    trace_colour: Colour

    def compute_trace(self, left: float, bottom: float, width: float, height: float, history_length: int) -> FloatArray:
        """Return the x and y of each value in a rectangle. The latest is at its right edge, and y points down."""
        x = left + width * np.arange(history_length - len(self.values), history_length) / (history_length - 1)
        return np.column_stack((x, bottom - height * self.values))


def build_charts(history: Sequence[Reading], limits: ReadingLimits, is_live: bool) -> list[Chart]:
    """Return a chart for each signal that the calibration has. Unless `is_live`, it is grey and its value unknown."""

    def format_latest(values: Sequence[float]) -> str:
        return _format_value(values[-1]) if values and is_live else "unknown"

    def create_chart(title: str, values: Sequence[float] | FloatArray, limit: float | None, maximum: float) -> Chart:
        heights = FULL_SCALE * np.clip(np.array(values, np.float64) / maximum, 0, 1)
        limit_height = None if limit is None else FULL_SCALE * min(max(limit / maximum, 0), 1)
        return Chart(title, heights, limit_height, TRACE_COLOUR if is_live else GREY)

    charts = []
    if limits.health is not None:
        health_values = [reading.health for reading in history if reading.health is not None]
        title = f"Health {format_latest(health_values)}, limit {_format_value(limits.health)}"
        charts.append(create_chart(title, health_values, limits.health, 1))
    log_evidence = np.log10(np.clip([reading.evidence for reading in history], 10.0**-EVIDENCE_DECADE_COUNT, 1))
    charts.append(create_chart("Drift evidence, log scale", 1 + log_evidence / EVIDENCE_DECADE_COUNT, 1, 1))
    if set_sizes := [reading.mean_set_size for reading in history if reading.mean_set_size is not None]:
        limit = limits.set_size if np.isfinite(limits.set_size) else None
        title = f"Mean set size {format_latest(set_sizes)}" + (f", limit {_format_value(limit)}" if limit else "")
        charts.append(create_chart(title, set_sizes, limit, max([1.0, *set_sizes, limit or 0])))
    return charts


def format_clock(unix_time_s: float) -> str:
    """Return the time of day to a tenth of a second, so that consecutive images differ visibly."""
    return datetime.fromtimestamp(unix_time_s, timezone.utc).strftime("%H:%M:%S.%f")[:-5] + " UTC"


def compute_view_width(camera_image: RgbImage, width: int) -> int:
    """Return the width at which to draw `camera_image` in a dashboard of `width` pixels."""
    image_height, image_width = camera_image.shape[:2]
    return min(max(int(MAX_VIEW_ASPECT_RATIO * width * image_width / image_height), 1), width)


def pad_to_width(view: RgbImage, width: int) -> RgbImage:
    """Return `view` centred in an image of `width` pixels."""
    view = view[: MAX_VIEW_ASPECT_RATIO * width]  # only a view of one column can still be taller
    padding = width - view.shape[1]
    return np.pad(view, ((0, 0), (padding // 2, padding - padding // 2), (0, 0))) if padding else view


def draw_camera_placeholder(width: int) -> RgbImage:
    image = _create_canvas(width * 3 // 5, width, BACKGROUND_COLOUR)
    draw_label(image, "NO CAMERA IMAGE", (width // 2 - 110, len(image) // 2), BACKGROUND_COLOUR, YELLOW, 0.9)
    return image


def draw_dashboard(
    view: RgbImage,
    banner: Banner,
    zones: Sequence[ZoneAdvisory],
    charts: Sequence[Chart],
    history_length: int,
    clock_text: str,
) -> RgbImage:
    """Return the camera's `view` under `banner`, and above the clock and `charts` of `history_length` readings."""
    width = view.shape[1]
    chart_row = _create_canvas(CHART_HEIGHT_PX, width, BACKGROUND_COLOUR)
    column_width = width // len(charts)
    for index, chart in enumerate(charts):
        _draw_chart(chart_row, chart, index * column_width + MARGIN_PX, column_width - 2 * MARGIN_PX, history_length)
    canvas = np.vstack((_draw_banner(banner, width), view, _draw_clock(clock_text, width), chart_row))
    fitted_zones = [
        ZoneAdvisory(name, advisory._replace(cause=_truncate_text(advisory.cause, FONT_SCALE, width - 2 * MARGIN_PX)))
        for name, advisory, _ in zones
    ]
    draw_zone_states(canvas[BANNER_HEIGHT_PX : BANNER_HEIGHT_PX + len(view)], fitted_zones)
    return canvas


def _format_value(value: float) -> str:
    return f"{value:.2f}" if abs(value) < 1000 else f"{value:.1e}"


def _create_canvas(height: int, width: int, colour: Colour) -> RgbImage:
    canvas = np.empty((height, width, 3), np.uint8)
    cv2.rectangle(canvas, (0, 0), (width, height), colour, cv2.FILLED)  # np.full broadcasts a colour slowly
    return canvas


def _measure_text_width(text: str, font_scale: float, thickness: int = 1) -> int:
    return int(cv2.getTextSize(text, FONT, font_scale, thickness)[0][0])


def _truncate_text(text: str, font_scale: float, max_width: int) -> str:
    """Return `text`, or its longest prefix that fits in `max_width` pixels with an ellipsis."""
    fitted_text = text
    length = min(len(text), MAX_TEXT_LENGTH)
    while length and (len(fitted_text) > MAX_TEXT_LENGTH or _measure_text_width(fitted_text, font_scale) > max_width):
        length -= 1
        fitted_text = f"{text[:length]}..."
    return fitted_text


def _draw_banner(banner: Banner, width: int) -> RgbImage:
    icon = _create_canvas(BANNER_HEIGHT_PX, BANNER_HEIGHT_PX, banner.colour)
    polylines = [np.array(points, np.int32) for points in ICON_POLYLINES[banner.icon]]
    cv2.polylines(icon, polylines, False, banner.text_colour, 7, cv2.LINE_AA)
    canvas = _create_canvas(BANNER_HEIGHT_PX, width, banner.colour)
    canvas[:, :BANNER_HEIGHT_PX] = canvas[:, -BANNER_HEIGHT_PX:] = icon
    detail_scale = min(width / 1300, 0.55)
    detail = _truncate_text(banner.detail, detail_scale, width - 2 * BANNER_HEIGHT_PX)
    for text, font_scale, thickness, baseline_y in (
        (banner.title, min(width / 800, 1.1), 2, 38),
        (detail, detail_scale, 1, 61),
    ):
        origin = ((width - _measure_text_width(text, font_scale, thickness)) // 2, baseline_y)
        cv2.putText(canvas, text, origin, FONT, font_scale, banner.text_colour, thickness, cv2.LINE_AA)
    return canvas


def _draw_clock(clock_text: str, width: int) -> RgbImage:
    canvas = _create_canvas(CLOCK_HEIGHT_PX, width, BACKGROUND_COLOUR)
    baseline_y = CLOCK_HEIGHT_PX - 7
    cv2.putText(canvas, clock_text, (MARGIN_PX, baseline_y), FONT, 0.8, WHITE, 2, cv2.LINE_AA)
    hint = "stale if this clock stops"
    origin = (width - MARGIN_PX - _measure_text_width(hint, 0.5), baseline_y)
    draw_label(canvas, hint, origin, BACKGROUND_COLOUR, TEXT_COLOUR, 0.5)
    return canvas


def _draw_chart(canvas: RgbImage, chart: Chart, left: int, width: int, history_length: int) -> None:
    bottom = CHART_HEIGHT_PX - 10
    height = CHART_HEIGHT_PX - 40
    draw_label(canvas, chart.title, (left, 20), BACKGROUND_COLOUR, TEXT_COLOUR, min(width / 570, 0.48))
    # rviz scales the image down without filtering, which can drop a line of one pixel.
    cv2.rectangle(canvas, (left, bottom - height), (left + width, bottom), BORDER_COLOUR, 2)
    if chart.limit is not None:
        limit_y = round(bottom - height * chart.limit)
        for dash_x in range(left, left + width - 5, 12):
            cv2.line(canvas, (dash_x, limit_y), (dash_x + 5, limit_y), RED, 2)
    points = chart.compute_trace(left, bottom, width, height, history_length).round().astype(np.int32)
    cv2.polylines(canvas, [points], False, chart.trace_colour, 2, cv2.LINE_AA)
