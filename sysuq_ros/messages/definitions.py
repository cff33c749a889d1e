"""Message type names, and the definitions of the types that a ROS install may lack."""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rosbags.typesys.store import Typestore

IMAGE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE = "sensor_msgs/msg/CompressedImage"
CLASSIFICATIONS = ("vision_msgs/msg/Classification", "vision_msgs/msg/Classification2D")
POLYGON = "geometry_msgs/msg/PolygonStamped"
CAMERA_INFO = "sensor_msgs/msg/CameraInfo"
DETECTIONS = "vision_msgs/msg/Detection2DArray"
YOLO_DETECTIONS = ("yolo_msgs/msg/DetectionArray", "yolov8_msgs/msg/DetectionArray")  # renamed in 2024
ANNOTATIONS = "foxglove_msgs/msg/ImageAnnotations"
BOX_TYPES = (DETECTIONS, *YOLO_DETECTIONS)

VISION_MSGS = {  # version 4, as in Humble and later
    "Point2D": ("float64 x", "float64 y"),
    "Pose2D": ("vision_msgs/Point2D position", "float64 theta"),
    "BoundingBox2D": ("vision_msgs/Pose2D center", "float64 size_x", "float64 size_y"),
    "ObjectHypothesis": ("string class_id", "float64 score"),
    "ObjectHypothesisWithPose": ("vision_msgs/ObjectHypothesis hypothesis", "geometry_msgs/PoseWithCovariance pose"),
    "Detection2D": (
        "std_msgs/Header header",
        "vision_msgs/ObjectHypothesisWithPose[] results",
        "vision_msgs/BoundingBox2D bbox",
        "string id",
    ),
    "Classification": ("std_msgs/Header header", "vision_msgs/ObjectHypothesis[] results"),
    "Detection2DArray": ("std_msgs/Header header", "vision_msgs/Detection2D[] detections"),
    "BoundingBox3D": ("geometry_msgs/Pose center", "geometry_msgs/Vector3 size"),
    "Detection3D": (
        "std_msgs/Header header",
        "vision_msgs/ObjectHypothesisWithPose[] results",
        "vision_msgs/BoundingBox3D bbox",
        "string id",
    ),
    "Detection3DArray": ("std_msgs/Header header", "vision_msgs/Detection3D[] detections"),
}


YOLO_MSGS = {
    "Point2D": ("float64 x", "float64 y"),
    "Vector2": ("float64 x", "float64 y"),
    "Pose2D": ("yolo_msgs/Point2D position", "float64 theta"),
    "BoundingBox2D": ("yolo_msgs/Pose2D center", "yolo_msgs/Vector2 size"),
    "BoundingBox3D": ("geometry_msgs/Pose center", "geometry_msgs/Vector3 size", "string frame_id"),
    "Mask": ("int32 height", "int32 width", "yolo_msgs/Point2D[] data"),
    "KeyPoint2D": ("int32 id", "yolo_msgs/Point2D point", "float64 score"),
    "KeyPoint2DArray": ("yolo_msgs/KeyPoint2D[] data",),
    "KeyPoint3D": ("int32 id", "geometry_msgs/Point point", "float64 score"),
    "KeyPoint3DArray": ("yolo_msgs/KeyPoint3D[] data", "string frame_id"),
    "Detection": (
        "int32 class_id",
        "string class_name",
        "float64 score",
        "string id",
        "yolo_msgs/BoundingBox2D bbox",
        "yolo_msgs/BoundingBox3D bbox3d",
        "yolo_msgs/Mask mask",
        "yolo_msgs/KeyPoint2DArray keypoints",
        "yolo_msgs/KeyPoint3DArray keypoints3d",
    ),
    "DetectionArray": ("std_msgs/Header header", "yolo_msgs/Detection[] detections"),
}

_STAMP = "builtin_interfaces/Time timestamp"
_METADATA = "foxglove_msgs/KeyValuePair[] metadata"
FOXGLOVE_MSGS = {
    "Point2": ("float64 x", "float64 y"),
    "Color": ("float64 r", "float64 g", "float64 b", "float64 a"),
    "KeyValuePair": ("string key", "string value"),
    "CircleAnnotation": (
        _STAMP,
        "foxglove_msgs/Point2 position",
        "float64 diameter",
        "float64 thickness",
        "foxglove_msgs/Color fill_color",
        "foxglove_msgs/Color outline_color",
        _METADATA,
    ),
    "PointsAnnotation": (
        _STAMP,
        "uint8 type",
        "foxglove_msgs/Point2[] points",
        "foxglove_msgs/Color outline_color",
        "foxglove_msgs/Color[] outline_colors",
        "foxglove_msgs/Color fill_color",
        "float64 thickness",
        _METADATA,
    ),
    "TextAnnotation": (
        _STAMP,
        "foxglove_msgs/Point2 position",
        "string text",
        "float64 font_size",
        "foxglove_msgs/Color text_color",
        "foxglove_msgs/Color background_color",
        _METADATA,
    ),
    "ImageAnnotations": (
        _STAMP,
        "foxglove_msgs/CircleAnnotation[] circles",
        "foxglove_msgs/PointsAnnotation[] points",
        "foxglove_msgs/TextAnnotation[] texts",
        _METADATA,
    ),
}
PACKAGES = {"vision_msgs": VISION_MSGS, "yolo_msgs": YOLO_MSGS, "foxglove_msgs": FOXGLOVE_MSGS}


@cache
def load_typestore() -> "Typestore":
    """Return the rosbags typestore for Humble, extended with PACKAGES."""
    from rosbags.typesys import Stores, get_types_from_msg, get_typestore

    store = get_typestore(Stores.ROS2_HUMBLE)
    for package, messages in PACKAGES.items():
        for name, fields in messages.items():
            store.register(get_types_from_msg("\n".join(fields), f"{package}/msg/{name}"))
    return store
