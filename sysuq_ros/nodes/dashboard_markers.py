"""The dashboard's banner, clock and charts as markers for rviz's 3D view.

The live markers expire, and hide a warning that does not. So when the dashboard dies, rviz itself shows the warning.
The layout is in pixels of the top-down view of config/dashboard.rviz, from the top centre of the panel.
"""

import textwrap
from collections.abc import Sequence

from geometry_msgs.msg import Point, Vector3
from std_msgs.msg import ColorRGBA
from visualization_msgs.msg import Marker, MarkerArray

from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.reports import dashboard
from sysuq_ros.reports.overlay import BLACK, RED, YELLOW, Colour

FIXED_FRAME = "dashboard"
# The scale and the centre of the view in config/dashboard.rviz.
PIXELS_PER_METRE = 170
CENTRE_X_M = 2.0
CENTRE_Y_M = 1.6

PANEL_WIDTH_PX = 190
PANEL_HEIGHT_PX = 470
BACKDROP_SIZE_PX = 4000  # it hides the view's yellow background at any window size
BANNER_HEIGHT_PX = 96
CHARTS_TOP_PX = 134
CHART_WIDTH_PX = 180
CHART_TITLE_HEIGHT_PX = 38
CHART_GAP_PX = 8
DETAIL_LINE_LENGTH = 24  # characters
MAX_DETAIL_LINE_COUNT = 4
SPACE_WIDTH_RATIO = 0.3  # to the text height

# Heights above the ground plane. A higher marker hides a lower one.
WARNING_PANEL_Z_M = -0.4
WARNING_TEXT_Z_M = -0.3
BACKDROP_Z_M = -0.2
PANEL_Z_M = -0.15
BANNER_Z_M = -0.1
PLATE_THICKNESS_M = 0.01


class _MarkerGroup:
    """Creates markers with one namespace and lifetime, and consecutive ids. A `lifetime_s` of 0 never expires."""

    def __init__(self, namespace: str, lifetime_s: float) -> None:
        self.markers: list[Marker] = []
        self._namespace = namespace
        self._lifetime_ns = round(lifetime_s * NS_PER_SECOND)

    def add_text(self, text: str, colour: Colour, height_px: float, centre_y_px: float, z_m: float = 0.0) -> None:
        marker = self._add_marker(Marker.TEXT_VIEW_FACING, colour)
        marker.text = text
        marker.pose.position = _convert_to_point(0, centre_y_px, z_m)
        marker.scale.z = height_px / PIXELS_PER_METRE
        marker.scale.x = SPACE_WIDTH_RATIO * marker.scale.z

    def add_plate(self, colour: Colour, width_px: float, height_px: float, centre_y_px: float, z_m: float) -> None:
        marker = self._add_marker(Marker.CUBE, colour)
        marker.pose.position = _convert_to_point(0, centre_y_px, z_m)
        marker.scale = Vector3(x=width_px / PIXELS_PER_METRE, y=height_px / PIXELS_PER_METRE, z=PLATE_THICKNESS_M)

    def add_line(self, points_px: Sequence[tuple[float, float]], colour: Colour, width_px: float) -> None:
        """Add a polyline. With under two points, delete the previous marker with its id instead."""
        marker = self._add_marker(Marker.LINE_STRIP, colour)
        marker.scale.x = width_px / PIXELS_PER_METRE
        if len(points_px) < 2:
            marker.action = Marker.DELETE
        else:
            marker.points = [_convert_to_point(x, y) for x, y in points_px]

    def _add_marker(self, marker_type: int, colour: Colour) -> Marker:
        red, green, blue = (level / 255 for level in colour)
        marker = Marker(ns=self._namespace, id=len(self.markers), type=marker_type)
        marker.lifetime.sec, marker.lifetime.nanosec = divmod(self._lifetime_ns, NS_PER_SECOND)
        marker.header.frame_id = FIXED_FRAME
        marker.color = ColorRGBA(r=red, g=green, b=blue, a=1.0)
        marker.pose.orientation.w = 1.0
        self.markers.append(marker)
        return marker


def build_markers(
    banner: dashboard.Banner, charts: Sequence[dashboard.Chart], history_length: int, clock_text: str, lifetime_s: float
) -> MarkerArray:
    """Return markers that expire after `lifetime_s`, the banner's title first, and the warning beneath them."""
    centre_y = PANEL_HEIGHT_PX / 2
    panel = _MarkerGroup("dashboard", lifetime_s)
    panel.add_text(banner.title, banner.text_colour, 14, 16)
    detail = textwrap.fill(banner.detail, DETAIL_LINE_LENGTH, max_lines=MAX_DETAIL_LINE_COUNT, placeholder="...")
    panel.add_text(detail or "-", banner.text_colour, 13, 60)  # rviz warns about an empty text
    panel.add_text(clock_text, dashboard.TEXT_COLOUR, 20, (BANNER_HEIGHT_PX + CHARTS_TOP_PX) / 2)
    panel.add_plate(banner.colour, PANEL_WIDTH_PX, BANNER_HEIGHT_PX, BANNER_HEIGHT_PX / 2, BANNER_Z_M)
    panel.add_plate(dashboard.BACKGROUND_COLOUR, PANEL_WIDTH_PX, PANEL_HEIGHT_PX, centre_y, PANEL_Z_M)
    row_height = (PANEL_HEIGHT_PX - CHARTS_TOP_PX) / len(charts)
    for index, chart in enumerate(charts):
        top = CHARTS_TOP_PX + index * row_height
        _add_chart(panel, chart, top, top + row_height - CHART_GAP_PX, history_length)

    backdrop = _MarkerGroup("backdrop", lifetime_s)
    backdrop.add_plate(dashboard.BACKGROUND_COLOUR, BACKDROP_SIZE_PX, BACKDROP_SIZE_PX, centre_y, BACKDROP_Z_M)

    warning = _MarkerGroup("stale_warning", 0)
    warning.add_plate(YELLOW, PANEL_WIDTH_PX, PANEL_HEIGHT_PX, centre_y, WARNING_PANEL_Z_M)
    warning.add_text("STALE", BLACK, 50, centre_y - 120, WARNING_TEXT_Z_M)
    warning.add_text("DO NOT\nTRUST\nTHE IMAGE", BLACK, 28, centre_y - 20, WARNING_TEXT_Z_M)
    warning.add_text(f"last update\n{clock_text}", BLACK, 20, centre_y + 90, WARNING_TEXT_Z_M)
    return MarkerArray(markers=[*panel.markers, *backdrop.markers, *warning.markers])


def _add_chart(group: _MarkerGroup, chart: dashboard.Chart, top: float, bottom: float, history_length: int) -> None:
    group.add_text(chart.title.replace(", ", "\n"), dashboard.TEXT_COLOUR, 14, top + CHART_TITLE_HEIGHT_PX / 2)
    top += CHART_TITLE_HEIGHT_PX
    left, right = -CHART_WIDTH_PX / 2, CHART_WIDTH_PX / 2
    height = bottom - top
    border = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
    group.add_line(border, dashboard.BORDER_COLOUR, 1.5)
    limit_line = [] if chart.limit is None else [(x, bottom - height * chart.limit) for x in (left, right)]
    group.add_line(limit_line, RED, 1.5)
    trace = chart.compute_trace(left, bottom, CHART_WIDTH_PX, height, history_length)
    group.add_line(trace.tolist(), chart.trace_colour, 2)
    # The latest value spans the chart, so that it is visible even if a narrow view clips the end of the trace.
    group.add_line([(x, y) for _, y in trace[-1:].tolist() for x in (left, right)], chart.trace_colour, 1)


def _convert_to_point(x_px: float, y_px: float, z_m: float = 0.0) -> Point:
    return Point(
        x=CENTRE_X_M + x_px / PIXELS_PER_METRE, y=CENTRE_Y_M + (PANEL_HEIGHT_PX / 2 - y_px) / PIXELS_PER_METRE, z=z_m
    )
