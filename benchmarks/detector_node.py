"""Compare the detector node on raw 720p images with bare ONNX Runtime, as rows for the table of `make bench`.

Usage, with ROS 2: python -m benchmarks.detector_node [--quick]
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import rclpy
from rclpy.executors import SingleThreadedExecutor
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from benchmarks.peers.detector import IMAGE_SIZE, make_network_workload, save_slow_detector
from benchmarks.peers.inputs import render_runway_image
from benchmarks.peers.timing import WRAPPER_TARGET_RATIO, BenchmarkRunner
from benchmarks.ros_processes import start_local_node, start_ros, stop_local_node
from sysuq_ros import Detector
from sysuq_ros.messages.detections import DetectionDecoder
from sysuq_ros.messages.images import LazyImage, encode_image
from sysuq_ros.ros.qos import create_qos_profile

RESPONSE_TIMEOUT_S = 5


def iter_rows(runner: BenchmarkRunner, model_path):
    image = render_runway_image(IMAGE_SIZE)
    expected = Detector(model_path)(image)
    requests = []
    responses = []
    probe = rclpy.create_node("benchmark")
    publisher = probe.create_publisher(Image, "image", create_qos_profile(False, depth=2))
    probe.create_subscription(Detection2DArray, "detections", lambda data: responses.append(data), 10, raw=True)
    node = start_local_node("detector")
    executor = SingleThreadedExecutor()
    executor.add_node(probe)
    executor.add_node(node)
    for _ in range(20):  # wait for discovery
        time.sleep(0.05)
        executor.spin_once(timeout_sec=0)
    node.process.bus.refresh()  # adopt the publisher's reliability
    on_image = next(entry.callback for entry in node.subscriptions if entry.topic_name == publisher.topic_name)

    def encode_request():
        requests[:] = [encode_image(time.time_ns(), "camera", LazyImage.from_pixels(image))]

    def request_detections(send):
        send(requests.pop())
        deadline = time.monotonic() + RESPONSE_TIMEOUT_S
        while not responses and time.monotonic() < deadline:
            executor.spin_once(timeout_sec=1)
        return responses.pop()

    def assert_expected_boxes(data, _):
        assert len(expected.boxes), "the image has no detections to compare"
        np.testing.assert_allclose(DetectionDecoder().decode([data])[1].corners, expected.boxes, atol=0.01)

    peers = {"ONNX Runtime": make_network_workload(model_path, image)}
    for title, send in (
        ("Detector node, from a raw 720p image's arrival to its detections' delivery", lambda data: on_image(data, {})),
        ("The same, with sending the image over DDS on that core", publisher.publish),
    ):
        yield runner.compare(
            title,
            WRAPPER_TARGET_RATIO,
            partial(request_detections, send),
            peers,
            assert_expected_boxes,
            min_round_count=300,
            prepare=encode_request,
        )
    stop_local_node(node)


def main(directory):
    model_path = save_slow_detector(directory)
    start_ros(model=model_path, threads=1, device="cpu")
    print(*iter_rows(BenchmarkRunner("--quick" in sys.argv, directory), model_path), sep="\n")
    rclpy.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
