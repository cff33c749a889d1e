"""The tracker node's outputs in metres: `tracks_3d`, and the zones and tracks as markers for rviz."""

from collections.abc import Sequence
from math import inf

import numpy as np
from geometry_msgs.msg import Point, Vector3
from std_msgs.msg import ColorRGBA
from vision_msgs.msg import Detection3DArray
from visualization_msgs.msg import Marker, MarkerArray

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.messages.detections_3d import GroundTrack, encode_ground_tracks
from sysuq_ros.nodes.advisory_publisher import AdvisoryPublisher
from sysuq_ros.nodes.camera_source import CameraSource
from sysuq_ros.ros.base_node import BaseNode
from sysuq_ros.ros.diagnostics import OK, STALE, Status
from sysuq_ros.ros.ports import OutputPort, StampedMessage
from sysuq_ros.tracking.advisory import AdvisoryState
from sysuq_ros.tracking.ground_tracks import GroundTracker, GroundTrackSettings
from sysuq_ros.tracking.tracker import Tracks

Colour = tuple[float, float, float]

MARKER_PERIOD_S = 0.1
MARKER_LIFETIME_S = 1  # so that the markers disappear when the node dies
STATE_COLOURS = {
    AdvisoryState.CLEAR: (0.1, 0.75, 0.4),
    AdvisoryState.OCCUPIED: (1.0, 0.25, 0.2),
    AdvisoryState.UNKNOWN: (0.6, 0.6, 0.6),
}
TRACK_COLOUR = (0.15, 0.55, 1.0)
TEXT_COLOUR = (1.0, 1.0, 1.0)
LINE_WIDTH_M = 0.05
TEXT_HEIGHT_M = 0.3
ELLIPSE_STD_COUNT = 2
_ANGLES = np.linspace(0, 2 * np.pi, 25)
UNIT_CIRCLE = np.column_stack((np.cos(_ANGLES), np.sin(_ANGLES)))


class GroundPublisher:
    """Publishes `tracks_3d` for each frame that has a camera model, and `ground_markers` periodically."""

    def __init__(self, node: BaseNode, camera_source: CameraSource, advisory: AdvisoryPublisher | None) -> None:
        self._node = node
        self._camera_source = camera_source
        self._advisory = advisory
        self._base_frame = camera_source.settings.base_frame
        self._tracker = GroundTracker(node.read_settings(GroundTrackSettings))
        self._tracks: list[GroundTrack] = []
        self._tracked_at = -inf  # steady seconds
        self._frame_id = ""  # of the last detections
        self._output = OutputPort(node, "tracks_3d", Detection3DArray, lambda message: encode_ground_tracks(*message))
        self._marker_output = OutputPort(node, "ground_markers", MarkerArray, lambda markers: markers, is_periodic=True)
        node.add_timer(MARKER_PERIOD_S, self._publish_markers)
        node.add_reset_callback(self._reset)

    def add_frame(
        self, message: StampedMessage, tracks: Tracks, detections: Boxes, time_s: float, arrived_at: float
    ) -> None:
        """Publish nothing without a camera model, since an empty array would mean that nothing is there."""
        self._frame_id = message.frame_id
        camera = self._camera_source.camera
        if camera is None or self._camera_source.get_missing_cause(message.frame_id):
            self._reset()
            return
        self._tracks = self._tracker.update(camera, tracks, detections, time_s)
        self._tracked_at = arrived_at
        self._output.publish(StampedMessage(message.stamp_ns, self._base_frame, self._tracks))

    def get_status(self) -> Status:
        if cause := self._camera_source.get_missing_cause(self._frame_id):
            return Status("ground", STALE, cause)
        return Status(
            "ground", OK, f"locating tracks in {self._base_frame}", {"tracks with a position": len(self._tracks)}
        )

    def _reset(self) -> None:
        self._tracker.reset()
        self._tracks = []

    def _publish_markers(self) -> None:
        if not self._marker_output.has_subscribers:
            return
        markers = _MarkerList(self._base_frame)
        if self._advisory:
            zones = self._advisory.zone_set.zones
            for name, advisory, outline in self._advisory.get_current_message().value.zones:
                polygon, camera = zones[name].ground_polygon, self._camera_source.camera
                if polygon is None and outline is not None and camera:
                    polygon = camera.locate_pixels(outline)
                if polygon is not None and np.isfinite(polygon).all():
                    markers.add_zone(name, advisory.state, polygon)
        for track in self._tracks if self._node.is_fresh(self._tracked_at) else ():
            markers.add_track(track)
        self._marker_output.publish(MarkerArray(markers=markers.markers))


class _MarkerList:
    """Markers that replace all earlier ones. Their stamp is 0, for which rviz uses the latest transform."""

    def __init__(self, frame_id: str) -> None:
        self._frame_id = frame_id
        self.markers = [Marker(action=Marker.DELETEALL)]
        self.markers[0].header.frame_id = frame_id

    def add_zone(self, name: str, state: AdvisoryState, polygon: FloatArray) -> None:
        colour = STATE_COLOURS[state]
        self._add_line("zones", [*polygon, polygon[0]], colour)
        x, y = polygon[polygon[:, 0].argmax(), 0] - TEXT_HEIGHT_M, polygon[:, 1].mean()
        self._add_text("zones", f"{name}: {state.value}", (x, y, TEXT_HEIGHT_M), colour)

    def add_track(self, track: GroundTrack) -> None:
        """Add a cylinder, its label, its path over the next second, and its covariance ellipse."""
        (x, y), (width, height) = track.position.tolist(), track.size.tolist()
        cylinder = self._add_marker("tracks", Marker.CYLINDER, TRACK_COLOUR)
        cylinder.pose.position = Point(x=x, y=y, z=height / 2)
        cylinder.scale = Vector3(x=width, y=width, z=height)
        label = f"{track.class_name} #{track.id}, {np.hypot(x, y):.1f} m".strip()
        self._add_text("tracks", label, (x, y, height + TEXT_HEIGHT_M), TEXT_COLOUR)
        self._add_line("velocities", [track.position, track.position + track.velocity], TEXT_COLOUR)
        variances, axes = np.linalg.eigh(track.covariance[:2, :2])
        ellipse = track.position + (ELLIPSE_STD_COUNT * np.sqrt(variances.clip(0)) * UNIT_CIRCLE) @ axes.T
        self._add_line("covariances", list(ellipse), TRACK_COLOUR)

    def _add_line(self, namespace: str, points: Sequence[FloatArray], colour: Colour) -> None:
        marker = self._add_marker(namespace, Marker.LINE_STRIP, colour)
        marker.scale.x = LINE_WIDTH_M
        marker.points = [Point(x=float(x), y=float(y), z=0.0) for x, y in points]

    def _add_text(self, namespace: str, text: str, position: tuple[float, float, float], colour: Colour) -> None:
        marker = self._add_marker(namespace, Marker.TEXT_VIEW_FACING, colour)
        marker.text = text
        marker.pose.position = Point(x=float(position[0]), y=float(position[1]), z=float(position[2]))
        marker.scale.z = TEXT_HEIGHT_M
        marker.scale.x = TEXT_HEIGHT_M / 3  # the width of a space

    def _add_marker(self, namespace: str, marker_type: int, colour: Colour) -> Marker:
        marker = Marker(ns=namespace, id=len(self.markers), type=marker_type)
        marker.header.frame_id = self._frame_id
        marker.lifetime.sec = MARKER_LIFETIME_S
        marker.color = ColorRGBA(r=colour[0], g=colour[1], b=colour[2], a=1.0)
        marker.pose.orientation.w = 1.0
        self.markers.append(marker)
        return marker
