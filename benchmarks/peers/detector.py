"""A detector whose network takes just over 10 ms, the case in which this package's relative overhead is largest."""

import time
import timeit

import cv2
import numpy as np
import onnx
import onnxruntime
from onnx.helper import make_node
from onnx.numpy_helper import from_array

from sysuq_ros.inference.settings import RUNWAY_MODEL

IMAGE_SIZE = (1280, 720)
MIN_INFERENCE_TIME_S = 0.010
CHANNEL_COUNT = 64  # of the added layers


def make_network_workload(model_path, image):
    """Return a function that runs only the network, in ONNX Runtime, on the preprocessed `image`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model_path, options, ["CPUExecutionProvider"])
    (image_input,) = session.get_inputs()
    inputs = {image_input.name: cv2.dnn.blobFromImage(image, 1 / 255, image_input.shape[:1:-1])}
    return lambda: session.run(None, inputs)


def build_slow_model(layer_count):
    """Return the shipped detector with a parallel branch of convolutions that adds a negligible value to its output."""
    model = onnx.load(RUNWAY_MODEL)
    rng = np.random.default_rng(0)
    graph = model.graph
    output_name = graph.output[0].name
    previous_name = graph.input[0].name
    next(node for node in graph.node if node.output[0] == output_name).output[0] = "original_output"
    for index in range(layer_count):
        name = f"branch{index}"
        input_channel_count, stride = (CHANNEL_COUNT, 1) if index else (3, 8)
        weights = rng.normal(0, (9 * input_channel_count) ** -0.5, (CHANNEL_COUNT, input_channel_count, 3, 3))
        graph.initializer.append(from_array(weights.astype(np.float32), f"{name}_weights"))
        inputs = [previous_name, f"{name}_weights"]
        graph.node.append(make_node("Conv", inputs, [name], pads=[1] * 4, strides=[stride] * 2))
        previous_name = name
    graph.initializer.append(from_array(np.array(1e-20, np.float32), "epsilon"))
    graph.node.append(make_node("ReduceMean", [previous_name], ["branch_mean"], keepdims=0))
    graph.node.append(make_node("Mul", ["branch_mean", "epsilon"], ["branch_output"]))
    graph.node.append(make_node("Add", ["original_output", "branch_output"], [output_name]))
    return model


def save_slow_detector(directory):
    """Add layers until the network takes MIN_INFERENCE_TIME_S on this machine, and return the model's path."""
    path = directory / "slow.onnx"
    image = np.zeros((*IMAGE_SIZE[::-1], 3), np.uint8)
    for layer_count in range(2, 200):
        onnx.save(build_slow_model(layer_count), path)
        times_s = timeit.repeat(make_network_workload(path, image), timer=time.process_time, number=1, repeat=7)
        if min(times_s) >= MIN_INFERENCE_TIME_S:
            break
    return path
