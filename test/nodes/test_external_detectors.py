"""External detectors in front of the tracker, over real DDS."""

import time

import numpy as np
from geometry_msgs.msg import PolygonStamped
from std_msgs.msg import Bool
from std_srvs.srv import Trigger
from support import bags
from vision_msgs.msg import Detection2DArray
from yolo_msgs.msg import Detection, DetectionArray

from sysuq_ros import read
from sysuq_ros.messages.polygons import encode_polygon
from sysuq_ros.ros.diagnostics import ERROR, OK

FULL_IMAGE_OUTLINE = np.array([[0, 0], [640, 0], [640, 360], [0, 360]], float)


def test_yolo_ros_boxes_are_tracked_in_image_pixels_and_recorded(graph, sysuq, tmp_path):
    sizes = {"detections_size": "640x640", "detections_fit": "letterbox", "image_size": "1280x720"}
    graph.start("pipeline", stages="tracker,recorder", advisory=False, folder=tmp_path / "events", after=0.2, **sizes)
    publisher, tracks = graph.create_publisher("detections", DetectionArray), graph.collect("tracks", Detection2DArray)
    car = Detection(class_id=2, class_name="car", score=0.9)
    car.bbox.center.position.x, car.bbox.center.position.y, car.bbox.size.x, car.bbox.size.y = 150.0, 290.0, 40.0, 60.0

    def send_car():
        message = DetectionArray(detections=[car])
        message.header.stamp.sec, message.header.stamp.nanosec = divmod(time.time_ns(), 10**9)
        publisher.publish(message)

    graph.wait_until(lambda: tracks and tracks[-1].detections, send_car)
    (track,) = tracks[-1].detections
    centre = track.bbox.center.position
    assert (round(centre.x), round(centre.y), track.results[0].hypothesis.class_id) == (300, 300, "car")

    graph.wait_for_status("recorder: detections", OK, action=send_car)
    graph.call_service("recorder/save", Trigger)
    graph.wait_until(lambda: list(tmp_path.glob("events/*.mcap")), send_car)
    assert next(read(*tmp_path.glob("events/*.mcap"))).detections.boxes.tolist() == [[130, 260, 170, 320]]


def test_normalized_boxes_never_read_clear(graph):
    graph.start("tracker_node")
    detector = graph.create_publisher("detections", Detection2DArray)
    runway = graph.create_publisher("runway", PolygonStamped)
    flags = graph.collect("incursion", Bool)

    def create_sender(*boxes):
        def send_frame():
            runway.publish(encode_polygon(time.time_ns(), "camera", FULL_IMAGE_OUTLINE))
            detector.publish(bags.serialize_detections(time.time_ns(), [(box, {"car": 0.9}, "") for box in boxes]))

        return send_frame

    graph.wait_until(lambda: flags and not flags[-1].data, create_sender())
    send_normalized_box = create_sender((0.5, 0.5, 0.1, 0.1))
    graph.wait_for_status("tracker: detections", ERROR, "fractions", send_normalized_box)
    graph.wait_until(lambda: flags[-1].data, send_normalized_box)
