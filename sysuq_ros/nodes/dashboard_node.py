"""dashboard_node: one image, raw and compressed, and markers for rviz's standard displays.

In a pipeline, the detector's thread runs this node's handlers under its lock. So the handlers only store references,
the timer only copies them, and a separate thread decodes, draws and publishes.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from pydantic import Field
from sensor_msgs.msg import CompressedImage, Image
from vision_msgs.msg import Detection2DArray
from visualization_msgs.msg import MarkerArray

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.core.box_scaling import BoxScalingSettings
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.settings import Settings
from sysuq_ros.messages.detections import DetectionDecoder, encode_detections
from sysuq_ros.messages.images import LazyImage, encode_compressed_image, encode_image, encode_image_file
from sysuq_ros.monitor.reading import Reading, ReadingLimits
from sysuq_ros.nodes.dashboard_markers import FIXED_FRAME, build_markers
from sysuq_ros.reports import dashboard
from sysuq_ros.reports.monitor_map import draw_health_map
from sysuq_ros.reports.overlay import draw_overlay, draw_zone_outlines
from sysuq_ros.ros.base_node import BaseNode
from sysuq_ros.ros.conversions import AdvisoryMessage, decode_advisory, decode_reading
from sysuq_ros.ros.detection_ports import DETECTION_MESSAGE_TYPES, EXAMPLE_BOXES, BoxScaler, create_detection_decoder
from sysuq_ros.ros.diagnostics import ERROR, OK, Status
from sysuq_ros.ros.heartbeat import HEARTBEAT_TIMEOUT_S, HeartbeatSubscriber
from sysuq_ros.ros.images import IMAGE_QUEUE_DEPTH, subscribe_image
from sysuq_ros.ros.lifecycle import ManagedNode, describe_error
from sysuq_ros.ros.ports import Decoder, StampedMessage
from sysuq_ros.ros.qos import create_qos_profile
from sysuq_ros.ros.synchronizer import StampBuffer
from sysuq_ros.ros.topics import TopicPublisher
from sysuq_ros.tracking.advisory import Advisory, AdvisoryState, ZoneAdvisory

BOX_TOPICS = ("detections", "tracks", "probationary_tracks")
RECENT_FRAME_COUNT = 16
STALE_MARGIN_S = 1.0  # markers expire this long after their replacement was due
NO_BOXES = Boxes.from_columns([], [])

LazyBoxes = Boxes | Callable[[], Boxes]  # decoded in this process already, or a function that decodes them


class DashboardSettings(Settings):
    width: int = Field(960, ge=480, le=3840, description="The width of the image, in pixels.")
    rate: float = Field(10.0, gt=0, le=60, description="Images per second.")
    history: int = Field(300, ge=10, le=100_000, description="The number of frames in the strip charts.")
    jpeg_quality: int = Field(70, ge=1, le=100, description="The JPEG quality of dashboard/image/compressed.")


class _CameraFrame(NamedTuple):
    image: StampedMessage
    boxes_by_topic: Mapping[str, LazyBoxes | None]
    zones: Sequence[ZoneAdvisory]  # for their outlines
    reading: Reading | None  # for its health map


class _Snapshot(NamedTuple):
    """Everything that one drawing shows. The drawing thread reads nothing else that a handler modifies."""

    banner: dashboard.Banner
    history: list[Reading]
    limits: ReadingLimits
    zones: Sequence[ZoneAdvisory] = ()
    frame: _CameraFrame | None = None


class DashboardNode(BaseNode):
    settings_models = (DashboardSettings, BoxScalingSettings)

    def __init__(self, host: ManagedNode) -> None:
        super().__init__(host)
        self._settings = self.read_settings(DashboardSettings)
        self._images = deque[tuple[float, StampedMessage]](maxlen=RECENT_FRAME_COUNT)  # with the steady arrival time
        self._box_buffers = {topic: StampBuffer[LazyBoxes](False, RECENT_FRAME_COUNT) for topic in BOX_TOPICS}
        self._outlines = StampBuffer[Sequence[ZoneAdvisory]](False, 2 * RECENT_FRAME_COUNT)
        self._readings = StampBuffer[Reading](max_length=RECENT_FRAME_COUNT)
        self._advisory: AdvisoryMessage | None = None
        self._reading: Reading | None = None
        self._history = deque[Reading](maxlen=self._settings.history)
        self._limits = ReadingLimits()
        self._create_inputs()

        self._image_publisher = self._create_publisher(Image, "dashboard/image", lambda message: encode_image(*message))
        self._jpeg_publisher = self._create_publisher(CompressedImage, "dashboard/image/compressed", self._encode_jpeg)
        self._marker_publisher = self._create_publisher(MarkerArray, "dashboard/markers", lambda markers: markers)
        self._image_count = 0
        self._drawing_error = ""
        self._drawing: Future[None] | None = None
        self._drawing_section = host.process.watchdog.create_section(
            f"{self.name}'s drawing", "hang_timeout", self.common_settings.hang_timeout
        )
        self._drawing_executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="dashboard drawing")
        self.add_timer(1 / self._settings.rate, self._start_drawing)

    @property
    def is_drawing(self) -> bool:
        return self._drawing is not None and not self._drawing.done()

    def on_activate(self) -> None:
        self._images.clear()
        self._outlines.clear()
        self._readings.clear()
        self._history.clear()
        for buffer in self._box_buffers.values():
            buffer.clear()
        self._advisory = self._reading = None

    def on_deactivate(self) -> None:
        """Replace the last image, which a viewer would keep showing."""
        snapshot = _Snapshot(dashboard.STOPPED_BANNER, [], self._limits)
        self._drawing = self._drawing_executor.submit(self._publish_snapshot, snapshot)

    def close(self) -> None:
        self._drawing_executor.shutdown()

    def get_statuses(self) -> Iterator[Status]:
        yield from super().get_statuses()
        banner = self._get_banner()
        values = {
            "detail": banner.detail,
            **{zone.name: zone.advisory.state.value for zone in self._get_zones()},
            "images drawn": self._image_count,
        }
        if error_message := self._drawing_error:
            yield Status("display", ERROR, f"drawing failed, so the last image is stale: {error_message}", values)
        else:
            yield Status("display", OK, f"showing: {banner.title}", values)

    def _create_inputs(self) -> None:
        subscribe_image(self, "image", lambda message: self._images.append((time.monotonic(), message)))
        scale_boxes = BoxScaler(self)
        detection_decoders = {
            message_type: _defer_decoding(partial(_decode_detections, message_type, scale_boxes))
            for message_type in DETECTION_MESSAGE_TYPES
        }
        _decode_tracks(encode_detections(0, "", EXAMPLE_BOXES))  # compile now
        for topic in BOX_TOPICS:
            decoders = (
                detection_decoders if topic == "detections" else {Detection2DArray: _defer_decoding(_decode_tracks)}
            )
            self.subscribe(topic, decoders, partial(self._handle_boxes, topic), is_required=False)
        # The advisory is a heartbeat, so its stamps repeat.
        self.subscribe(
            "advisory", {DiagnosticArray: decode_advisory}, self._handle_advisory, is_required=False, validate=False
        )
        self.subscribe("reading", {DiagnosticArray: decode_reading}, self._handle_reading, is_required=False)
        self._flag = HeartbeatSubscriber(self, "out_of_calibration")

    def _create_publisher(self, message_type: type, topic: str, encode: Callable[[Any], Any]) -> TopicPublisher:
        """Return a publisher that, unlike an OutputPort, can send the last image after the node's deactivation."""
        profile = create_qos_profile(lossless=False, depth=IMAGE_QUEUE_DEPTH)
        publisher = self.host.create_topic_publisher(message_type, topic, encode, profile)
        self.host.resources.callback(publisher.close)
        return publisher

    def _handle_boxes(self, topic: str, message: StampedMessage) -> None:
        self._box_buffers[topic].add(message.stamp_ns, message.value)

    def _handle_advisory(self, message: StampedMessage) -> None:
        self._advisory = message.value
        self._outlines.add(message.stamp_ns, message.value.zones)

    def _handle_reading(self, message: StampedMessage) -> None:
        reading, self._limits = message.value
        self._reading = reading
        self._readings.add(message.stamp_ns, reading)
        if not reading.warming_up:  # its health and evidence are fail-safe constants, and would look like an alarm
            self._history.append(reading)

    def _get_banner(self) -> dashboard.Banner:
        flag = self._flag.value
        if flag is None:
            return dashboard.NO_HEARTBEAT_BANNER
        if not flag:
            return dashboard.NOMINAL_BANNER
        reading = self._reading if self.is_fresh(self.inputs["reading"].handled_at) else None
        if reading and reading.is_alarm:
            return dashboard.ALARM_BANNER._replace(detail=reading.cause or "")
        return dashboard.WARM_UP_BANNER if reading and reading.warming_up else dashboard.NO_INPUT_BANNER

    def _get_zones(self) -> Sequence[ZoneAdvisory]:
        """Return the tracker's latest advisories, regardless of the displayed frame. At first there are none."""
        if self._advisory is None:
            return ()
        port = self.inputs["advisory"]
        zones = self._advisory.zones or [ZoneAdvisory("advisory", self._advisory.advisory)]
        if time.monotonic() - port.handled_at > HEARTBEAT_TIMEOUT_S:
            advisory = Advisory(AdvisoryState.UNKNOWN, f"the tracker is silent on {port.topic}")
            return [ZoneAdvisory(zone.name, advisory) for zone in zones]
        return zones

    def _select_frame(self) -> _CameraFrame | None:
        """Return the newest frame that has tracks, else detections, else neither. Skip frames older than `timeout`."""
        images = [image for arrived_at, image in reversed(self._images) if self.is_fresh(arrived_at)]
        if not images:
            return None
        buffers = (self._box_buffers["probationary_tracks"], self._box_buffers["detections"])
        image = next((image for buffer in buffers for image in images if image.stamp_ns in buffer), images[0])
        boxes_by_topic = {topic: buffer.get(image.stamp_ns) for topic, buffer in self._box_buffers.items()}
        return _CameraFrame(
            image, boxes_by_topic, self._outlines.get(image.stamp_ns) or (), self._readings.get_latest(image.stamp_ns)
        )

    def _has_image_subscribers(self) -> bool:
        return self._image_publisher.has_subscribers or self._jpeg_publisher.has_subscribers

    def _start_drawing(self) -> None:
        """Pass a snapshot to the drawing thread, unless it is busy or nothing subscribes."""
        if self.is_drawing or not (self._marker_publisher.has_subscribers or self._has_image_subscribers()):
            return
        snapshot = _Snapshot(
            self._get_banner(), list(self._history), self._limits, self._get_zones(), self._select_frame()
        )
        self._drawing = self._drawing_executor.submit(self._publish_snapshot, snapshot)

    # The methods below run in the drawing thread.

    def _publish_snapshot(self, snapshot: _Snapshot) -> None:
        settings = self._settings
        try:
            with self._drawing_section:
                charts = dashboard.build_charts(snapshot.history, snapshot.limits, snapshot.banner.has_live_readings)
                clock_text = dashboard.format_clock(time.time())
                if self._has_image_subscribers():
                    self._publish_image(snapshot, charts, clock_text)
                # Last, so that the markers also expire when the image cannot be drawn.
                if self._marker_publisher.has_subscribers:
                    lifetime_s = 1 / settings.rate + STALE_MARGIN_S
                    markers = build_markers(snapshot.banner, charts, settings.history, clock_text, lifetime_s)
                    self._marker_publisher.publish(markers)
            self._drawing_error = ""
        except Exception as error:  # the future would hide it
            self._drawing_error = describe_error(error)

    def _publish_image(self, snapshot: _Snapshot, charts: list[dashboard.Chart], clock_text: str) -> None:
        message = self._draw_camera_view(snapshot)
        pixels = dashboard.draw_dashboard(
            message.value, snapshot.banner, snapshot.zones, charts, self._settings.history, clock_text
        )
        message = message._replace(value=LazyImage.from_pixels(pixels))
        self._image_publisher.publish(message)  # each publisher encodes only if it has a subscriber
        self._jpeg_publisher.publish(message)
        self._image_count += 1

    def _draw_camera_view(self, snapshot: _Snapshot) -> StampedMessage:
        """Return the pixels of the annotated frame with the frame's header, or those of a placeholder."""
        if snapshot.frame:
            try:
                return snapshot.frame.image._replace(value=self._annotate_frame(snapshot.frame, snapshot))
            except Exception as error:  # a node outlives any message
                self._reject_message("image", error)
        return StampedMessage(0, FIXED_FRAME, dashboard.draw_camera_placeholder(self._settings.width))

    def _annotate_frame(self, frame: _CameraFrame, snapshot: _Snapshot) -> RgbImage:
        image = frame.image.value.decode()
        health_map, limit = frame.reading.health_map if frame.reading else None, snapshot.limits.health_map
        if health_map is not None and limit is not None and snapshot.banner.has_live_readings:
            image = draw_health_map(image, health_map, limit)
        detections, confirmed, tentative = (self._get_boxes(topic, frame.boxes_by_topic[topic]) for topic in BOX_TOPICS)
        tracks = Boxes.concatenate([confirmed, tentative], [0, 0])
        view_width = dashboard.compute_view_width(image, self._settings.width)
        view = draw_overlay(image, detections, tracks, np.arange(len(tracks)) < len(confirmed), view_width)
        outlines = {zone.name: zone.outline for zone in frame.zones}
        zones = [zone._replace(outline=outlines.get(zone.name)) for zone in snapshot.zones]
        draw_zone_outlines(view, zones, view_width / image.shape[1])
        return dashboard.pad_to_width(view, self._settings.width)

    def _get_boxes(self, topic: str, lazy_boxes: LazyBoxes | None) -> Boxes:
        """Return the valid boxes without their classes, or none if the message on `topic` is malformed."""
        if lazy_boxes is None:
            return NO_BOXES
        try:
            boxes = lazy_boxes() if callable(lazy_boxes) else lazy_boxes
        except Exception as error:
            self._reject_message(topic, error)
            return NO_BOXES
        return Boxes.from_columns(boxes.frame, boxes.corners, boxes.score, id=boxes.id)[boxes.get_valid_mask()]

    def _reject_message(self, topic: str, error: Exception) -> None:
        with self.lock:
            self.inputs[topic].reject(error)

    def _encode_jpeg(self, message: StampedMessage) -> bytes:
        jpeg_bytes = encode_image_file(message.value.decode(), ".jpg", self._settings.jpeg_quality)
        image = LazyImage.from_file_bytes(jpeg_bytes, "the dashboard")
        return encode_compressed_image(message.stamp_ns, message.frame_id, image)


def _defer_decoding(decode: Callable[[bytes], Boxes]) -> Decoder:
    """Return a decoder whose value is a function that calls `decode`, since most frames are never drawn."""
    return lambda data: partial(decode, data)


def _decode_detections(message_type: type, scale_boxes: BoxScaler, data: bytes) -> Boxes:
    return scale_boxes(create_detection_decoder(message_type).decode([data])[1])


def _decode_tracks(data: bytes) -> Boxes:
    return DetectionDecoder().decode([data])[1]
