"""tracker_node: detections to tracks, the zones' advisories and the risk."""

from collections.abc import Iterator, Mapping
from math import inf
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field
from std_msgs.msg import Float32

from sysuq_ros.analysis.contract import Contract
from sysuq_ros.analysis.tracker_contract import TrackSystem, create_risk_estimate
from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.box_scaling import BoxScalingSettings
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.settings import NameList, Settings, to_lower_case
from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.nodes.advisory_publisher import AdvisoryPublisher
from sysuq_ros.nodes.camera_source import CameraSource
from sysuq_ros.nodes.detection_filter import DetectionFilter
from sysuq_ros.nodes.ground_publisher import GroundPublisher
from sysuq_ros.nodes.live_zone import TrackedFrame
from sysuq_ros.nodes.monitor_client import MonitorClient
from sysuq_ros.nodes.provenance_check import ProvenanceCheck
from sysuq_ros.nodes.zone_set import ZoneListSettings
from sysuq_ros.ros.base_node import BaseNode
from sysuq_ros.ros.detection_ports import DetectionsInput, create_box_output
from sysuq_ros.ros.diagnostics import OK, STALE, WARN, Status
from sysuq_ros.ros.heartbeat import HeartbeatPublisher
from sysuq_ros.ros.lifecycle import ManagedNode
from sysuq_ros.ros.model_info import ModelInfo, get_local_model_info, subscribe_model_info
from sysuq_ros.ros.parameters import ParameterGroup
from sysuq_ros.ros.ports import StampedMessage
from sysuq_ros.tracking.advisory import NON_FINITE_CAUSE, AdvisorySettings
from sysuq_ros.tracking.fitted_tracker import FittedTracker
from sysuq_ros.tracking.ground_camera import CameraSettings
from sysuq_ros.tracking.ground_tracks import GroundTrackSettings
from sysuq_ros.tracking.settings import TrackerSettings
from sysuq_ros.tracking.tracker import Tracker, create_fallback_tracker, needs_fallback_tracker
from sysuq_ros.tracking.zones import ZoneSettings


def _parse_monitor_mode(value: Any) -> Any:
    """Accept False, which is how YAML reads an unquoted `off`."""
    return "off" if value is False else to_lower_case(value)


class TrackerNodeSettings(Settings):
    design: str = Field("", description="baseline, naive, regression or histogram. By default the file's, or naive.")
    fitted: Path | None = Field(
        None, description="A file from `sysuq tune` or `fit`. Its settings replace the defaults."
    )
    class_map: NameList = Field(
        (), description="FROM=TO entries. If any is given, only those classes are tracked. FROM= ignores a class."
    )
    contract: Path | None = Field(None, description="From `sysuq spec`, with a label-free l. It sets the tracker.")
    advisory: bool = Field(True, description="Whether to publish `advisory`, `incursion` and the zones' flags.")
    monitor: Annotated[Literal["auto", "required", "off"], BeforeValidator(_parse_monitor_mode)] = Field(
        "auto", description="The monitor counts once it has published (auto), always (required) or never (off)."
    )


class TrackerNode(BaseNode):
    settings_models = (
        TrackerNodeSettings,
        ZoneListSettings,
        CameraSettings,
        GroundTrackSettings,
        TrackerSettings,
        AdvisorySettings,
        BoxScalingSettings,
    )
    parameter_group = ParameterGroup("zones", ZoneSettings)
    live_parameters = ("zones", "runway_polygon")

    def __init__(self, host: ManagedNode) -> None:
        super().__init__(host)
        settings = self.read_settings(TrackerNodeSettings)
        self._contract = Contract.load(settings.contract) if settings.contract else None
        self._risk_estimator = create_risk_estimate(self._contract) if self._contract else None
        self._tracker = _create_tracker(settings, self.read_settings(TrackerSettings), self._contract)
        self._fallback_tracker = None
        if settings.advisory and needs_fallback_tracker(self._tracker):
            self._fallback_tracker = create_fallback_tracker()
        self._first_stamp_ns: int | None = None
        self._tracked_at = -inf  # steady seconds
        self._confirmed_count = 0
        self._contract_risk = 1.0

        self._confirmed_output = create_box_output(self, "tracks")
        self._tentative_output = create_box_output(self, "probationary_tracks")
        self._detections = DetectionsInput(self, self._handle_detections)
        port = self._detections.port
        fitted = self._tracker.fitted
        self._provenance = ProvenanceCheck(self, fitted.origin, "the fitted tracker", port) if fitted else None
        self._filter = DetectionFilter(settings.class_map, self._tracker, port)
        self._subscribe_model_classes()
        self._monitor = None
        if settings.monitor != "off":
            self._monitor = MonitorClient(self, settings.monitor == "required", self._handle_monitor_update)
        camera_source = CameraSource(self) if self.read_settings(CameraSettings).camera_pose else None
        self._camera_source = camera_source
        self._image_size = self.read_settings(BoxScalingSettings).image_size
        self._advisory = None
        if settings.advisory:
            self._advisory = AdvisoryPublisher(self, port, self._monitor, self._tracker.box_margins, camera_source)
        self.update_parameters({})
        self._ground = GroundPublisher(self, camera_source, self._advisory) if camera_source else None
        self._risk_heartbeat = None
        if self._risk_estimator:
            self._risk_heartbeat = HeartbeatPublisher(self, "risk", self._get_risk, Float32, fail_safe=1.0)

    def on_activate(self) -> None:
        self._tracked_at = -inf

    def update_parameters(self, values: Mapping[str, Any]) -> None:
        if self._advisory:
            self._advisory.configure_zones(values, self._filter.tracked_classes)

    def get_statuses(self) -> Iterator[Status]:
        yield from super().get_statuses()
        yield from self._detections.get_statuses()
        yield self._filter.get_status()
        if self._provenance:
            yield self._provenance.get_status()
        if self._contract:
            risk = self._get_risk()
            alpha = self._contract.alpha
            level = STALE if not self.is_fresh(self._tracked_at) else WARN if risk >= alpha else OK
            yield Status("risk", level, f"estimated failure rate: {risk:.3f}, against alpha {alpha:g}")
        if self._ground:
            yield self._ground.get_status()
        if self._advisory:
            status, *zone_statuses = self._advisory.get_statuses()
            values = {"design": self._tracker.design.name, "confirmed tracks": self._confirmed_count}
            yield status._replace(values={**status.values, **values})
            yield from zone_statuses

    def _subscribe_model_classes(self) -> None:
        """Check `class_map` against the model's classes. With the model in this process, raise InputError at once."""

        def check_classes(model_info: ModelInfo) -> None:
            self._filter.check_model_classes(model_info.provenance.classes)

        if model_info := get_local_model_info(self, self._detections.port):
            check_classes(model_info)
            if self._filter.error_message:
                raise InputError(f"tracker: {self._filter.error_message}")
        subscribe_model_info(self, self._detections.port, check_classes)

    def _handle_detections(self, message: StampedMessage, has_non_finite_box: bool) -> None:
        if self._provenance:
            self._provenance.check_detections(message.value)
        detections, suspect_detections = self._filter.filter_detections(message.value)
        if self._first_stamp_ns is None:
            self._first_stamp_ns = message.stamp_ns
        time_s = (message.stamp_ns - self._first_stamp_ns) / NS_PER_SECOND
        tracks = self._tracker.update(
            detections.corners, detections.score, time_s, detections.label, detections.classes
        )
        confirmed, tentative = tracks.split(detections.classes)
        self._tracked_at = self._detections.port.arrived_at
        self._confirmed_count = len(confirmed)
        self._confirmed_output.publish(message._replace(value=confirmed))
        self._tentative_output.publish(message._replace(value=tentative))

        if self._risk_estimator and self._risk_heartbeat:
            self._contract_risk = self._risk_estimator.update(tracks, detections.score)
            self._risk_heartbeat.publish_if_changed()
        if self._advisory:
            track_corners, track_labels = self._add_fallback_tracks(confirmed, detections, time_s)
            frame = TrackedFrame(
                stamp_ns=message.stamp_ns,
                frame_id=message.frame_id,
                arrived_at=self._tracked_at,
                track_corners=track_corners,
                track_labels=track_labels,
                detections=detections,
                unknown_cause=NON_FINITE_CAUSE if has_non_finite_box else self._get_configuration_error(),
                suspect_detections=suspect_detections,
                tracked_classes=self._filter.tracked_classes,
                image_size=self._get_image_size(),
            )
            self._advisory.add_frame(frame)
        if self._ground:
            self._ground.add_frame(message, tracks, detections, time_s, self._tracked_at)

    def _add_fallback_tracks(self, confirmed: Boxes, detections: Boxes, time_s: float) -> tuple[FloatArray, IntArray]:
        """Update the fallback tracker, if any. Return the corners and labels of `confirmed` and of its tracks."""
        if self._fallback_tracker is None:
            return confirmed.corners, confirmed.label
        tracks = self._fallback_tracker.update(detections.corners, detections.score, time_s, detections.label)
        mask = tracks.confirmed
        return np.concatenate((confirmed.corners, tracks.boxes[mask])), np.concatenate(
            (confirmed.label, tracks.labels[mask])
        )

    def _get_image_size(self) -> tuple[int, int] | None:
        """Return the size from the parameter `image_size`, the camera model or the monitor, if any has it."""
        camera = self._camera_source.camera if self._camera_source else None
        camera_size = camera.lens.image_size if camera else None
        return self._image_size or camera_size or (self._monitor.image_size if self._monitor else None)

    def _handle_monitor_update(self) -> None:
        if self._advisory:
            self._advisory.update()
        if self._risk_heartbeat:
            self._risk_heartbeat.publish_if_changed()

    def _get_configuration_error(self) -> str | None:
        """Return why the settings do not apply to the model behind `detections`."""
        return (self._provenance and self._provenance.mismatch_cause) or self._filter.error_message

    def _get_risk(self) -> float:
        """The contract's estimate holds only for the objects that the detector still finds. The rest are failures."""
        if not self.is_fresh(self._tracked_at) or self._get_configuration_error():
            return 1.0
        health = self._monitor.get_health() if self._monitor else 1.0
        return 1 - health * (1 - self._contract_risk)


def _create_tracker(
    node_settings: TrackerNodeSettings, tracker_settings: TrackerSettings, contract: Contract | None
) -> Tracker:
    if contract:
        # A parameter file may list the defaults, so only other values conflict with the contract.
        conflicts = list(tracker_settings.model_dump(exclude_defaults=True))
        conflicts += ["design"] * (node_settings.design not in ("", "naive")) + ["fitted"] * bool(node_settings.fitted)
        if conflicts:
            raise InputError(f"tracker: the contract sets the design and its settings: remove {', '.join(conflicts)}")
        return TrackSystem.from_contract(contract).create_tracker()
    fitted = FittedTracker.load(node_settings.fitted) if node_settings.fitted else None
    if fitted:
        tracker_settings = fitted.settings.model_copy(update=tracker_settings.model_dump(exclude_unset=True))
    return Tracker(node_settings.design or None, fitted, tracker_settings)
