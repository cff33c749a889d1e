"""Build small ONNX models for tests."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def save_model(path, nodes, inputs, outputs, constants, metadata):
    """Save a graph of `nodes`, with the output names `outputs` and the initializers `constants`, and return `path`."""
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    output_specs = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(nodes, "test", inputs, output_specs, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def make_image_input(shape):
    return helper.make_tensor_value_info("image", TensorProto.FLOAT, shape)


def save_constant_model(path, outputs, shape=(1, 3, 64, 64), has_size_input=False, **metadata):
    """Save a model that returns `outputs`, a mapping of names to values, for every image."""
    inputs = [make_image_input(shape)]
    if has_size_input:
        inputs.append(helper.make_tensor_value_info("orig_target_sizes", TensorProto.INT64, [1, 2]))
    nodes = [helper.make_node("Identity", [f"{name}_value"], [name]) for name in outputs]
    constants = {f"{name}_value": np.asarray(value, np.float32) for name, value in outputs.items()}
    return save_model(path, nodes, inputs, outputs, constants, metadata)


def save_bright_cell_detector(path, class_name="pedestrian"):
    """Save a detector for 128 x 64 images that scores each 16 px cell by sigmoid((mean grey level - 125) / 10)."""
    cells = np.array([(x + 8, y + 8, 16, 16) for y in range(0, 64, 16) for x in range(0, 128, 16)], np.float32)
    constants = {
        "weights": np.full((1, 3, 16, 16), 25.5 / 768, np.float32),
        "bias": np.array([-12.5], np.float32),
        "flat": np.array([1, 1, -1]),
        "boxes": cells.T[None].copy(),
    }
    nodes = [
        helper.make_node("Conv", ["image", "weights", "bias"], ["logits"], strides=[16, 16]),
        helper.make_node("Reshape", ["logits", "flat"], ["row"]),
        helper.make_node("Sigmoid", ["row"], ["scores"]),
        helper.make_node("Concat", ["boxes", "scores"], ["output"], axis=1),
    ]
    metadata = {"layout": "yolov8", "classes": json.dumps([class_name])}
    return save_model(path, nodes, [make_image_input([1, 3, 64, 128])], ["output"], constants, metadata)


def save_image_dependent_model(path, output_style, shape, **metadata):
    """Save a random linear model of every 32nd pixel, so that any change in preprocessing changes its outputs.

    `output_style` is `yolov8`, `detr` (with a background class), `sigmoid`, `rfdetr` or `classifier`.
    """
    rng = np.random.default_rng(0)
    constants = {
        "box_weights": rng.normal(0, 0.7, (4, 3, 1, 1)),
        "class_weights": rng.normal(0, 1.5, (4, 3, 1, 1)),
        "class_bias": [0, 0, 0, 1] if output_style == "detr" else [-1, -1, -1, -4],
        "box_scale": [[320], [320], [60], [60]],
    }
    constants = {name: np.float32(value) for name, value in constants.items()} | {"flat": [0, 4, -1]}
    make_node = helper.make_node
    nodes = [
        make_node("Conv", ["image", "box_weights"], ["box_map"], strides=[32, 32]),
        make_node("Conv", ["image", "class_weights", "class_bias"], ["class_map"], strides=[32, 32]),
        make_node("Reshape", ["box_map", "flat"], ["box_logits"]),
        make_node("Reshape", ["class_map", "flat"], ["class_logits"]),
        make_node("Sigmoid", ["box_logits"], ["unit_boxes"]),
        make_node("Mul", ["unit_boxes", "box_scale"], ["pixel_boxes"]),
        make_node("Sigmoid", ["class_logits"], ["scores"]),
        make_node("Concat", ["pixel_boxes", "scores"], ["columns"], axis=1),
        make_node("Transpose", ["unit_boxes"], ["boxes"], perm=[0, 2, 1]),
        make_node("Transpose", ["class_logits"], ["logits"], perm=[0, 2, 1]),
        make_node("ReduceMean", ["class_logits"], ["mean_logits"], axes=[2], keepdims=0),
        make_node("Softmax", ["mean_logits"], ["probabilities"]),
    ]
    outputs = {"yolov8": ["columns"], "rfdetr": ["boxes", "logits"], "classifier": ["probabilities"]}
    inputs = [make_image_input(shape)]
    return save_model(path, nodes, inputs, outputs.get(output_style, ["logits", "boxes"]), constants, metadata)


def find_bright_cells(image):
    """Return the boxes, scores and class names that `save_bright_cell_detector` gives, by NumPy."""
    scores = 1 / (1 + np.exp((125 - image.reshape(4, 16, 8, 16, 3).mean(axis=(1, 3, 4)).ravel()) / 10))
    boxes = np.array([(x, y, x + 16, y + 16) for y in range(0, 64, 16) for x in range(0, 128, 16)])
    return boxes, scores, ["pedestrian"] * len(scores)
