"""Measure the start-up time, CPU time per output and peak memory of each node, as a process with input over DDS.

Usage, with ROS 2: python -m benchmarks.each_node
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from sensor_msgs.msg import Image
from vision_msgs.msg import Classification, Detection2DArray

from benchmarks.peers.inputs import render_runway_image, simulate_crowd
from benchmarks.ros_processes import read_memory_mb, run_node, start_ros
from sysuq_ros import Monitor, softmax
from sysuq_ros.inference.settings import RUNWAY_MODEL
from sysuq_ros.messages.classifications import encode_classification
from sysuq_ros.messages.detections import encode_detections
from sysuq_ros.messages.images import LazyImage, encode_image
from sysuq_ros.ros.qos import create_qos_profile

MEASUREMENT_DURATION_S = 3
START_TIMEOUT_S = 120
IMAGE_SIZES = ((640, 480), (1920, 1080))
rng = np.random.default_rng(0)


class InputTopic(NamedTuple):
    name: str
    message_type: type
    encode: Callable[[int], bytes]  # takes the stamp in nanoseconds


def make_image_input(image_size, topic="image"):
    image = LazyImage.from_pixels(render_runway_image(image_size))
    return InputTopic(topic, Image, lambda stamp_ns: encode_image(stamp_ns, "camera", image))


def make_detections_input(object_count):
    boxes = simulate_crowd(object_count, 1)
    return InputTopic("detections", Detection2DArray, lambda stamp_ns: encode_detections(stamp_ns, "camera", boxes))


def save_trivial_classifier(path):
    """Save a model that only averages each channel, so that the node's overhead dominates. Return the parameters."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> means (float[1, 3, 224, 224] image) => (float[1, 3] logits) '
        "{ logits = ReduceMean <axes = [2, 3], keepdims = 0> (image) }"
    )
    onnx.save(model, path)
    return {"model": path, "layout": "classifier"}


def prepare_monitor(class_count, calibration_path):
    """Save a calibration, and return the monitor node's parameters and input."""
    probabilities = softmax(4 * rng.normal(size=(2000, class_count)))
    Monitor.calibrate(probabilities, probabilities.argmax(axis=1)).save(calibration_path, overwrite=True)
    scores = dict(zip(map(str, range(class_count)), probabilities[0].tolist(), strict=True))
    topic = InputTopic(
        "classification", Classification, lambda stamp_ns: encode_classification(stamp_ns, "camera", scores)
    )
    return {"calibration": calibration_path}, topic


def iter_cases(directory):
    """Yield the node name, a description of the input, the parameters, the input, and the output topic and type."""
    for size in IMAGE_SIZES:
        description = "{} x {}".format(*size)
        camera = make_image_input(size)
        noise_parameters = {"kind": "gaussian_noise", "amount": 0.08}
        classifier_parameters = save_trivial_classifier(directory / "classifier.onnx")
        yield "injector", description, noise_parameters, make_image_input(size, "image_raw"), "image", Image
        yield "detector", description, {"model": RUNWAY_MODEL, "threads": 1}, camera, "detections", Detection2DArray
        yield "classifier", description, classifier_parameters, camera, "classification", Classification
        yield "dashboard", description, {}, camera, "dashboard/image", Image
    for count in (10, 1000):
        yield "tracker", f"{count:,} objects", {}, make_detections_input(count), "tracks", Detection2DArray
        parameters, classifications = prepare_monitor(count, directory / "calibration.json")
        yield "monitor", f"{count:,} classes", parameters, classifications, "reading", DiagnosticArray
    yield "simulator", "", {}, make_image_input(IMAGE_SIZES[0], "unused"), "image_raw", Image


def read_cpu_time_s(process):
    return sum(int(file.read_text().split()[0]) for file in Path(f"/proc/{process.pid}/task").glob("*/schedstat")) / 1e9


def measure_node(name, parameters, input_topic: InputTopic, output_topic, output_type):
    probe = rclpy.create_node("benchmark")
    outputs = []
    publisher = probe.create_publisher(input_topic.message_type, input_topic.name, create_qos_profile(False, depth=2))
    probe.create_subscription(output_type, output_topic, lambda _: outputs.append(1), 2, raw=True)
    probe.create_timer(0.1, lambda: publisher.publish(input_topic.encode(time.time_ns())))
    start_time = time.monotonic()
    with run_node(f"{name}_node", parameters) as process:
        while not outputs:
            assert process.poll() is None and time.monotonic() < start_time + START_TIMEOUT_S, f"{name} has no output"
            rclpy.spin_once(probe)
        ready_time = time.monotonic()
        startup_cpu_s = read_cpu_time_s(process)
        while time.monotonic() < ready_time + MEASUREMENT_DURATION_S:
            rclpy.spin_once(probe)
        cpu_per_output_s = (read_cpu_time_s(process) - startup_cpu_s) / (len(outputs) - 1)
        peak_mb = read_memory_mb(process, "VmHWM")
    probe.destroy_node()
    return f"{ready_time - start_time:.1f} | {1000 * cpu_per_output_s:.1f} | {peak_mb}"


def main():
    start_ros()
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            f"| {name} | {description} | {measure_node(name, *arguments)} |"
            for name, description, *arguments in iter_cases(Path(directory))
        ]
    print("| Node | Input | First output, s | CPU for each, ms | Peak MB |\n|---|---|--:|--:|--:|")
    print(*sorted(rows, key=lambda row: row.split()[1]), sep="\n")


if __name__ == "__main__":
    main()
