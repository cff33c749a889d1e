"""Compare the tracker node with one that uses message objects, and run the pipeline and recorder at 720p and 30 Hz.

Usage, with ROS 2: python -m benchmarks.nodes [DURATION_S]
"""

import sys
import tempfile
import time
import timeit
from pathlib import Path

import cv2
import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.serialization import deserialize_message, serialize_message
from sensor_msgs.msg import Image
from std_srvs.srv import Trigger
from vision_msgs.msg import Detection2D, Detection2DArray, ObjectHypothesisWithPose

from benchmarks.ros_processes import read_memory_mb, run_node, start_local_node, start_ros, stop_local_node
from sysuq_ros import Tracker
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.messages.cdr import CdrReader
from sysuq_ros.messages.detections import encode_detections
from sysuq_ros.messages.images import LazyImage, encode_image
from sysuq_ros.monitor.calibration import Calibration
from sysuq_ros.ros.qos import create_qos_profile
from sysuq_ros.simulation.landings import LANDINGS
from sysuq_ros.simulation.world import World

FRAME_RATE_HZ = 30
IMAGE_SIZE = (1280, 720)


def track_with_message_objects(tracker: Tracker, publishers, data):
    """Do the tracker node's work with rclpy's message classes, as a conventional node would."""
    message = deserialize_message(data, Detection2DArray)
    boxes = [detection.bbox for detection in message.detections]
    centre_boxes = [(box.center.position.x, box.center.position.y, box.size_x, box.size_y) for box in boxes]
    corners = [(x - width / 2, y - height / 2, x + width / 2, y + height / 2) for x, y, width, height in centre_boxes]
    scores = [detection.results[0].hypothesis.score for detection in message.detections]
    tracks = tracker.update(corners, scores, message.header.stamp.sec + message.header.stamp.nanosec / 1e9)
    outputs = [Detection2DArray(header=message.header) for _ in publishers]
    rows = zip(tracks.boxes.tolist(), tracks.ids.tolist(), tracks.existence.tolist(), tracks.confirmed, strict=True)
    for (left, top, right, bottom), track_id, existence, is_confirmed in rows:
        track = Detection2D(header=message.header, id=str(track_id))
        track.bbox.center.position.x, track.bbox.center.position.y = (left + right) / 2, (top + bottom) / 2
        track.bbox.size_x, track.bbox.size_y = right - left, bottom - top
        result = ObjectHypothesisWithPose()
        result.hypothesis.class_id, result.hypothesis.score = "vehicle", existence
        track.results.append(result)
        outputs[0 if is_confirmed else 1].detections.append(track)
    for publisher, output in zip(publishers, outputs, strict=True):
        publisher.publish(serialize_message(output))


def time_tracker_node(probe):
    """Time from the serialized input to both published topics. The executor's wake-up, common to both, is excluded."""
    corners = np.arange(30)[:, None] * 40.0 + (0, 0, 30, 30)
    boxes = Boxes.from_columns([0] * 30, corners, 0.9, 0, classes=["vehicle"])
    messages = [encode_detections(10**9 + index * 10**9 // FRAME_RATE_HZ, "camera", boxes) for index in range(2100)]
    topics = ("tracks", "probationary_tracks")
    node = start_local_node("tracker")
    tracker = Tracker()
    subscriptions = [probe.create_subscription(Detection2DArray, topic, len, 1, raw=True) for topic in topics]
    publishers = [probe.create_publisher(Detection2DArray, topic, 10) for topic in topics]
    on_detections = next(entry.callback for entry in node.subscriptions if entry.topic_name == "/detections")
    time.sleep(1)  # wait for discovery
    node_messages = iter(messages)
    reference_messages = iter(messages)
    workloads = (
        lambda: on_detections(next(node_messages), {}),
        lambda: track_with_message_objects(tracker, publishers, next(reference_messages)),
    )
    node_us, reference_us = (min(timeit.repeat(workload, number=300, repeat=7)) / 300e-6 for workload in workloads)
    assert node.component.inputs["detections"].handled_count == len(messages)
    print(
        f"30 detections: {node_us:.0f} us, and {reference_us:.0f} us with message objects: "
        f"{reference_us / node_us:.1f} times faster"
    )
    stop_local_node(node)
    for subscription in subscriptions:
        probe.destroy_subscription(subscription)


def spin_until(probe, deadline):
    while (remaining_s := deadline - time.monotonic()) > 0:
        rclpy.spin_once(probe, timeout_sec=remaining_s)


def save_calibration(path):
    """Save the shipped calibration for IMAGE_SIZE. Its cost is representative, but its alarms are meaningless here."""
    calibration = Calibration.load(RUNWAY_CALIBRATION)
    provenance = calibration.origin.model_copy(update={"resolution": IMAGE_SIZE})
    calibration.model_copy(update={"origin": provenance}).save(path)
    return path


def measure_pipeline(probe, duration_s, directory):
    world = World(LANDINGS["noon_clear"])
    images = [cv2.resize(world.render_image(index), IMAGE_SIZE) for index in range(60)]
    parameters = {
        "stages": "injector,detector,tracker,monitor",
        "model": RUNWAY_MODEL,
        "calibration": save_calibration(directory / "calibration.json"),
        "amount": 0.02,
        "threads": 1,
        "runway_polygon": "500,300,780,300,900,700,380,700",
    }
    frame_count = duration_s * FRAME_RATE_HZ
    latencies_ns = {}
    memory_mb = []
    statuses = {}

    def on_advisory(data):
        stamp_ns, frame_id = CdrReader(data).read_header()
        if frame_id:
            latencies_ns.setdefault(stamp_ns, time.time_ns() - stamp_ns)

    def on_diagnostics(message):
        statuses.update({status.name: status for status in message.status})

    publisher = probe.create_publisher(Image, "image_raw", create_qos_profile(False, depth=2))
    probe.create_subscription(DiagnosticArray, "advisory", on_advisory, 50, raw=True)
    probe.create_subscription(DiagnosticArray, "/diagnostics", on_diagnostics, 20)
    save_client = probe.create_client(Trigger, "recorder/save")
    with run_node("pipeline", parameters) as pipeline, run_node("recorder_node", {"folder": directory}) as recorder:
        while not {"tracker: advisory", "recorder: files"} <= statuses.keys() and pipeline.poll() is None:
            spin_until(probe, time.monotonic() + 0.2)
        spin_until(probe, time.monotonic() + 2)
        start = time.monotonic()
        for frame_index in range(frame_count):
            image = images[abs(frame_index % 118 - 59)]  # forwards and backwards
            publisher.publish(encode_image(time.time_ns(), "camera", LazyImage.from_pixels(image)))
            spin_until(probe, start + (frame_index + 1) / FRAME_RATE_HZ)
            if frame_index % (frame_count // 5) == frame_count // 10:
                memory_mb.append((read_memory_mb(pipeline, "VmRSS"), read_memory_mb(recorder, "VmRSS")))
                save_client.call_async(Trigger.Request())
        spin_until(probe, time.monotonic() + 2)
    median_ms, p99_ms = np.percentile(list(latencies_ns.values()), (50, 99)) / 1e6
    first_ms = latencies_ns[min(latencies_ns)] / 1e6
    print(f"{len(latencies_ns)} of {frame_count} frames; latency median {median_ms:.1f} ms, 99% {p99_ms:.1f} ms")
    print(f"first frame {first_ms:.1f} ms; MB of the pipeline and the recorder: {memory_mb}")
    for name in ("injector: image_raw", "detector: image", "recorder: image", "recorder: files"):
        print(name, {pair.key: pair.value for pair in statuses[name].values})
    print(f"{sum(file.stat().st_size for file in directory.glob('*.mcap')) / 1e6:,.0f} MB written")


def main(duration_s=600):
    start_ros(check_age=False)  # a parameter of the tracker node in this process
    probe = rclpy.create_node("benchmark")
    time_tracker_node(probe)
    with tempfile.TemporaryDirectory() as directory:
        measure_pipeline(probe, duration_s, Path(directory))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
