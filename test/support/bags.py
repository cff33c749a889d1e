"""Messages and bags serialized by rosbags, independently of sysuq_ros, in each layout of vision_msgs."""

from functools import cache

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from sysuq_ros.messages.definitions import DETECTIONS, IMAGE, VISION_MSGS, YOLO_MSGS

SECOND_NS = 10**9
POSE_FIELD = "geometry_msgs/PoseWithCovariance pose"
POSE2D_BOX_FIELDS = {"BoundingBox2D": ("geometry_msgs/Pose2D center", "float64 size_x", "float64 size_y")}
FIELDS_WITH_IMAGE = (*VISION_MSGS["Detection2D"][:3], "sensor_msgs/Image source_img")
# The definitions that differ from Humble's, by distribution.
LAYOUTS = {
    "humble": {},
    "galactic": POSE2D_BOX_FIELDS,
    "foxy": {
        **POSE2D_BOX_FIELDS,
        "ObjectHypothesisWithPose": ("string id", "float64 score", POSE_FIELD),
        "Detection2D": (*FIELDS_WITH_IMAGE, "bool is_tracking", "string tracking_id"),
    },
    "noetic": {
        **POSE2D_BOX_FIELDS,
        "ObjectHypothesisWithPose": ("int64 id", "float64 score", POSE_FIELD),
        "Detection2D": FIELDS_WITH_IMAGE,
    },
}


@cache
def get_layout_typestore(layout):
    typestore = get_typestore(Stores.ROS1_NOETIC if layout == "noetic" else Stores.ROS2_HUMBLE)
    for name, fields in (VISION_MSGS | LAYOUTS[layout]).items():
        typestore.register(get_types_from_msg("\n".join(fields), f"vision_msgs/msg/{name}"))
    for name, fields in YOLO_MSGS.items():
        typestore.register(get_types_from_msg("\n".join(fields), f"yolo_msgs/msg/{name}"))
    return typestore


def build_message(layout, message_type, /, **fields):
    """Return a rosbags message. Omitted fields are zero or empty, and a dict specifies a nested message."""
    typestore = get_layout_typestore(layout)
    values = {}
    for name, (node_type, definition) in typestore.fielddefs[message_type][1]:
        if node_type == Nodetype.NAME:
            values[name] = build_message(layout, definition, **fields.get(name, {}))
        elif node_type == Nodetype.BASE:
            values[name] = fields.get(name, "" if definition[0] == "string" else 0)
        else:
            (element_node_type, element_type), length = definition
            if element_node_type == Nodetype.NAME:
                values[name] = [build_message(layout, element_type, **item) for item in fields.get(name, [])]
            else:
                values[name] = np.asarray(fields.get(name, np.zeros(length)), element_type[0])
    return typestore.types[message_type](**values)


def serialize_message(layout, message_type, stamp_ns, frame_id="camera", little_endian=True, **fields):
    header = {"stamp": {"sec": stamp_ns // SECOND_NS, "nanosec": stamp_ns % SECOND_NS}, "frame_id": frame_id}
    message = build_message(layout, message_type, header=header, **fields)
    if layout == "noetic":
        return bytes(get_layout_typestore(layout).serialize_ros1(message, message_type))
    return bytes(get_layout_typestore(layout).serialize_cdr(message, message_type, little_endian=little_endian))


def serialize_detections(stamp_ns, boxes, layout="humble", **options):
    """Serialize a Detection2DArray. Each of `boxes` is ((centre x, centre y, width, height), {class: score}, id)."""
    detections = [
        {
            "header": {"frame_id": track_id},
            "bbox": {"center": {"x": x, "y": y, "position": {"x": x, "y": y}}, "size_x": width, "size_y": height},
            "results": [
                {"id": name, "score": score, "hypothesis": {"class_id": name, "score": score}}
                for name, score in scores.items()
            ],
            "source_img": {"encoding": "mono8", "data": [1, 2, 3]},
            "id": track_id,
            "tracking_id": track_id,
        }
        for (x, y, width, height), scores, track_id in boxes
    ]
    return serialize_message(layout, DETECTIONS, stamp_ns, detections=detections, **options)


def serialize_image(stamp_ns, pixels, encoding="rgb8", layout="humble", padding=0, **options):
    """Serialize an Image with `padding` extra bytes per row. `options` override its fields."""
    rows = np.pad(np.ascontiguousarray(pixels).view(np.uint8).reshape(len(pixels), -1), ((0, 0), (0, padding)))
    fields = {"height": len(rows), "width": pixels.shape[1], "step": rows.shape[1], "data": rows.ravel()}
    return serialize_message(layout, IMAGE, stamp_ns, encoding=encoding, **(fields | options))


def write_bag(path, topics, layout="humble", mcap=False):
    """Write `topics`, which maps each name to (type, messages). The log times are unrelated to the header stamps."""
    plugin = rosbag2.StoragePlugin.MCAP if mcap else rosbag2.StoragePlugin.SQLITE3
    with rosbag1.Writer(path) if layout == "noetic" else rosbag2.Writer(path, version=9, storage_plugin=plugin) as bag:
        for name, (message_type, messages) in topics.items():
            connection = bag.add_connection(name, message_type, typestore=get_layout_typestore(layout))
            for index, data in enumerate(messages):
                bag.write(connection, 777 * SECOND_NS + index, data)
    return path


def make_static_object_topic(stamps_ns, name="car", score=0.99, track_id="", x=50, layout="humble"):
    """Return a topic for `write_bag` with one stationary object of the class `name`."""
    boxes = [((x, 50, 20, 20), {name: score}, track_id)]
    return DETECTIONS, [serialize_detections(stamp_ns, boxes, layout) for stamp_ns in stamps_ns]


def make_stamps_ns(count, start_ns=1_700_000_000 * SECOND_NS):
    """Return `count` stamps at 10 Hz."""
    return [start_ns + index * SECOND_NS // 10 for index in range(count)]
