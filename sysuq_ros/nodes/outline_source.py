"""A zone's outline for each frame: fixed or from a topic, and in pixels or on the ground."""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

from geometry_msgs.msg import PolygonStamped

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.messages.cdr import NS_PER_SECOND, is_same_frame_id
from sysuq_ros.messages.polygons import decode_polygon
from sysuq_ros.nodes.camera_source import CameraSource
from sysuq_ros.ros.base_node import BaseNode
from sysuq_ros.ros.ports import StampedMessage
from sysuq_ros.ros.synchronizer import StampBuffer
from sysuq_ros.tracking.ground_camera import GroundCamera
from sysuq_ros.tracking.outlines import MAX_OUTLINE_LEAD_NS, is_polygon

OUT_OF_VIEW_CAUSE = "the zone is outside the camera's view: check its polygon and camera_pose"


class FrameOutline(NamedTuple):
    polygon: FloatArray | None
    missing_cause: str | None = None  # why `polygon` is None
    ground_polygon: FloatArray | None = None  # of a zone in metres
    max_y: float = inf  # see `clamp_bottoms`


class OutlineTopic:
    """The recent outlines on one topic, which several zones can share.

    Args:
        node: The tracker node.
        topic: The topic's name, before remapping.
        max_age_s: The age, relative to a frame, at which an outline is stale.
        on_update: Called after each outline.
    """

    def __init__(self, node: BaseNode, topic: str, max_age_s: float, on_update: Callable[[], None]) -> None:
        self._max_age_ns = max_age_s * NS_PER_SECOND
        self._on_update = on_update
        self._outlines = StampBuffer[StampedMessage]()
        self._has_outline = False
        self.port = node.subscribe(topic, {PolygonStamped: _decode_outline}, self._handle_outline, is_required=False)

    @property
    def has_received(self) -> bool:
        """Whether any message has arrived, even an invalid one."""
        return self._has_outline or self.port.rejected_count > 0

    def clear(self) -> None:
        self._outlines.clear()

    def get_outline(self, stamp_ns: int, expected_frame_id: str, hint: str) -> FrameOutline:
        """Return the outline for the frame at `stamp_ns`. `hint` ends the cause if its frame id is another."""
        port = self.port
        if port.is_rejecting:
            return FrameOutline(None, port.error_message)
        outline = self._outlines.get_latest(stamp_ns + MAX_OUTLINE_LEAD_NS)
        if outline is None or stamp_ns - outline.stamp_ns > self._max_age_ns:
            return FrameOutline(None, f"no fresh outline on {port.topic}")
        if not is_same_frame_id(outline.frame_id, expected_frame_id):
            return FrameOutline(
                None, f"the outline is in the frame '{outline.frame_id}', not '{expected_frame_id}': {hint}"
            )
        if outline.value is None:
            return FrameOutline(None, f"the outline on {port.topic} has no area")
        return FrameOutline(outline.value)

    def is_pending(self, stamp_ns: int) -> bool:
        """Return whether a newer outline for the frame at `stamp_ns` can still arrive."""
        return not self._outlines.has_reached(stamp_ns)

    def _handle_outline(self, message: StampedMessage) -> None:
        self._outlines.add(message.stamp_ns, message)
        self._has_outline = True
        self._on_update()


class OutlineSource:
    """Looks up one zone's outline in pixels.

    Args:
        origin: The zone's fixed polygon, or its topic.
        camera_source: For a zone in metres; None for one in pixels.
    """

    def __init__(self, origin: FloatArray | OutlineTopic, camera_source: CameraSource | None) -> None:
        self.topic = origin if isinstance(origin, OutlineTopic) else None
        self.camera: GroundCamera | None = None  # of the last projection
        self._fixed_outline = FrameOutline(None if isinstance(origin, OutlineTopic) else origin)
        self._camera_source = camera_source
        self._projection = FrameOutline(None)
        self._projected_bytes = b""

    def get_outline(self, stamp_ns: int, frame_id: str) -> FrameOutline:
        """Return the outline for the detections at `stamp_ns` in `frame_id`."""
        outline, camera_source = self._fixed_outline, self._camera_source
        if camera_source is None:
            if self.topic:
                return self.topic.get_outline(stamp_ns, frame_id, "project it into the image, or set units to metres")
            return outline
        if self.topic:
            outline = self.topic.get_outline(stamp_ns, camera_source.settings.base_frame, "publish it in base_frame")
        if outline.polygon is None:
            return outline
        camera = camera_source.camera
        if (cause := camera_source.get_missing_cause(frame_id)) or camera is None:
            return FrameOutline(None, cause, outline.polygon)
        return self._project(outline.polygon, camera)

    def is_pending(self, stamp_ns: int) -> bool:
        """Return whether a message that the frame at `stamp_ns` needs can still arrive."""
        if self._camera_source and self._camera_source.is_pending:
            return True
        return self.topic is not None and self.topic.is_pending(stamp_ns)

    def _project(self, polygon: FloatArray, camera: GroundCamera) -> FrameOutline:
        if (polygon_bytes := polygon.tobytes()) != self._projected_bytes or camera is not self.camera:
            self._projected_bytes, self.camera = polygon_bytes, camera
            if is_polygon(pixels := camera.project_polygon(polygon)):
                self._projection = FrameOutline(pixels, None, polygon, camera.last_row)
            else:
                self._projection = FrameOutline(None, OUT_OF_VIEW_CAUSE, polygon)
        return self._projection


def _decode_outline(data: bytes) -> FloatArray | None:
    points = decode_polygon(data)[1]
    return points if is_polygon(points) else None
