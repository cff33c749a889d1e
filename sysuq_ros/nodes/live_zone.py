"""One zone of the tracker node: the inputs of its state machine, and its latest advisory."""

from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.nodes.detection_filter import SuspectDetections
from sysuq_ros.nodes.outline_source import FrameOutline, OutlineSource
from sysuq_ros.tracking.advisory import Advisory, AdvisoryState, AdvisoryStateMachine, MemberMasks, ZoneAdvisory
from sysuq_ros.tracking.ground_camera import GroundCamera
from sysuq_ros.tracking.outlines import clamp_bottoms
from sysuq_ros.tracking.zones import ZoneSettings, describe_unknown_class, overlaps_image

NEW_ZONE_CAUSE = "the zone is new or has changed"


class TrackedFrame(NamedTuple):
    stamp_ns: int
    frame_id: str
    arrived_at: float  # steady seconds
    track_corners: FloatArray  # of the tracks that may raise the alert
    track_labels: IntArray
    detections: Boxes
    unknown_cause: str | None  # why these detections cannot show that a zone is clear
    suspect_detections: SuspectDetections | None
    tracked_classes: tuple[str, ...]  # every class that a track can have; empty if that is unknown
    image_size: tuple[int, int] | None  # None if it is unknown


class LiveZone:
    """A zone with fixed `settings`. A change of them replaces it, so that the new one starts without evidence."""

    def __init__(
        self, name: str, settings: ZoneSettings, source: OutlineSource, state_machine: AdvisoryStateMachine
    ) -> None:
        self.name = name
        self.settings = settings
        self.source = source
        self.state_machine = state_machine
        self.result = ZoneAdvisory(name, Advisory(AdvisoryState.UNKNOWN, NEW_ZONE_CAUSE))  # of the last frame
        self.ground_polygon: FloatArray | None = settings.vertices if settings.is_metric and settings.polygon else None
        self._has_filter = settings.has_filter
        self._port = source.topic.port if source.topic else None
        self._rejected_count = self._port.rejected_count if self._port else 0  # at the last frame
        self._camera: GroundCamera | None = None  # at the last frame
        self._seen_classes: set[str] = set()
        overlaps_image(np.zeros((3, 2)), None)  # compile before the first frame

    def can_be_clear(self, frame: TrackedFrame) -> bool:
        """Return whether `frame` may read clear, depending on the monitor's reading."""
        outline = self._get_outline(frame)
        if outline.polygon is None or self._get_input_cause(frame, outline):
            return False
        corners = clamp_bottoms(frame.track_corners, outline.max_y)
        return not self.state_machine.is_obstructed(outline.polygon, corners, self._get_track_mask(frame))

    def process_frame(self, frame: TrackedFrame, monitor_cause: str | None, degraded_cells: FloatArray) -> ZoneAdvisory:
        outline = self._get_outline(frame)
        if self.get_rejection_cause() or self.source.camera is not self._camera:
            self.state_machine.restart_warm_up()
            self._rejected_count = self._port.rejected_count if self._port else 0
            self._camera = self.source.camera
        corners, detections, members = frame.track_corners, frame.detections, None
        if (track_mask := self._get_track_mask(frame)) is not None:
            members = MemberMasks(track_mask, self.settings.get_member_mask(detections))
        if outline.max_y < inf:
            corners = clamp_bottoms(corners, outline.max_y)
            detections = replace(detections, corners=clamp_bottoms(detections.corners, outline.max_y))
        unknown_cause = self._get_input_cause(frame, outline) or monitor_cause
        advisory = self.state_machine.update(
            frame.stamp_ns, outline.polygon, corners, detections, unknown_cause, members, degraded_cells
        )
        self.ground_polygon = outline.ground_polygon
        self.result = ZoneAdvisory(self.name, advisory, outline.polygon)
        return self.result

    def get_rejection_cause(self) -> str | None:
        """Return why an outline was rejected since the last frame, if one was."""
        port = self._port
        return port.error_message if port and port.rejected_count > self._rejected_count else None

    def _get_outline(self, frame: TrackedFrame) -> FrameOutline:
        """Return the outline for `frame`. One outside the image counts as missing, since no object could occupy it."""
        outline = self.source.get_outline(frame.stamp_ns, frame.frame_id)
        if outline.polygon is None or overlaps_image(outline.polygon, frame.image_size):
            return outline
        image = "the {}x{} image".format(*frame.image_size) if frame.image_size else "the image"
        origin = f"the outline on {self._port.topic}" if self._port else f"{self.name}.polygon"
        return FrameOutline(None, f"the zone is outside {image}: give {origin} in that image's pixels")

    def _get_track_mask(self, frame: TrackedFrame) -> BoolArray | None:
        if not self._has_filter:
            return None
        zeros = np.zeros_like(frame.track_labels)
        tracks = Boxes(
            zeros, frame.track_corners, np.ones(len(zeros)), frame.track_labels, zeros, frame.detections.classes
        )
        return self.settings.get_member_mask(tracks)

    def _get_input_cause(self, frame: TrackedFrame, outline: FrameOutline) -> str | None:
        """Return why `frame` cannot read clear, whatever its reading is."""
        if outline.polygon is None:
            return outline.missing_cause
        if frame.unknown_cause:
            return frame.unknown_cause
        suspects = frame.suspect_detections
        if suspects and self._is_obstructed(outline, suspects.corners):
            return suspects.cause
        return self._get_class_cause(frame, outline) if self._has_filter else None

    def _get_class_cause(self, frame: TrackedFrame, outline: FrameOutline) -> str | None:
        """A wrong name in `classes` would hide objects, so none is ignored until every name is verified."""
        if frame.tracked_classes:
            class_name = self.settings.find_unknown_class(frame.tracked_classes)
            return class_name and describe_unknown_class(self.name, class_name, frame.tracked_classes)
        self._seen_classes.update(frame.detections.classes)
        class_name = self.settings.find_unknown_class(self._seen_classes)
        if class_name and self._is_obstructed(outline, frame.track_corners):
            return (
                f"an object is in the way, and '{class_name}' of {self.name}.classes has matched no class yet: "
                "correct it, or list the detector's classes in class_map"
            )
        return None

    def _is_obstructed(self, outline: FrameOutline, corners: FloatArray) -> bool:
        assert outline.polygon is not None
        return self.state_machine.is_obstructed(outline.polygon, clamp_bottoms(corners, outline.max_y))
