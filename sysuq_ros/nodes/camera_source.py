"""The tracker node's camera model: `camera_pose`, and the intrinsics from CameraInfo or from a calibration file."""

from sensor_msgs.msg import CameraInfo as CameraInfoMessage

from sysuq_ros.core.box_scaling import BoxScalingSettings
from sysuq_ros.messages.camera_info import CameraInfo, decode_camera_info
from sysuq_ros.messages.cdr import is_same_frame_id
from sysuq_ros.ros.base_node import BaseNode
from sysuq_ros.ros.ports import InputPort, StampedMessage
from sysuq_ros.tracking.ground_camera import CameraSettings, GroundCamera
from sysuq_ros.tracking.lens import read_camera_file


class CameraSource:
    """A CameraInfo holds until the next one, whatever its stamp. The node's `camera_pose` must be set."""

    def __init__(self, node: BaseNode) -> None:
        self.settings = settings = node.read_settings(CameraSettings)
        self.camera: GroundCamera | None = None
        self._image_size = node.read_settings(BoxScalingSettings).image_size
        self._info: CameraInfo | None = None
        self._port: InputPort | None = None
        if settings.camera_file:
            self._set_info(read_camera_file(settings.camera_file))
        else:
            self._port = node.subscribe(
                settings.camera_info or "camera_info",
                {CameraInfoMessage: decode_camera_info},
                self._handle_info,
                is_required=False,
                validate=False,
            )

    @property
    def is_pending(self) -> bool:
        """Whether no CameraInfo has arrived yet."""
        return self._port is not None and not (self._port.handled_count or self._port.rejected_count)

    def get_missing_cause(self, frame_id: str) -> str | None:
        """Return why `camera` does not apply to the detections in `frame_id`."""
        port = self._port
        if port is None:
            return None
        if self._info is None or port.is_rejecting:
            return port.error_message or f"no CameraInfo on {port.topic}: publish it, or set camera_info to a file"
        if not is_same_frame_id(self._info.frame_id, frame_id):
            return (
                f"{port.topic} is in the frame '{self._info.frame_id}' and the detections in '{frame_id}': "
                "use the CameraInfo of that camera"
            )
        return None

    def _handle_info(self, message: StampedMessage) -> None:
        if message.value != self._info:
            self._set_info(message.value)

    def _set_info(self, info: CameraInfo) -> None:
        self._info = self.camera = None  # an invalid `info` also ends the previous one
        self.camera = self.settings.create_camera(info, self._image_size)
        self._info = info
