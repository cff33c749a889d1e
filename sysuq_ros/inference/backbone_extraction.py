"""Cut the first stages out of a detector's ONNX graph, for the health map.

No architecture is named. A *stage* is a run of convolutions with one output size, and its last one is tapped.
"""

from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from math import ceil, prod, sqrt
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.box_scaling import ImageSize
from sysuq_ros.core.errors import summarize_error
from sysuq_ros.inference.detector import Detector
from sysuq_ros.inference.model import AnyModel
from sysuq_ros.inference.onnx_model import ImageRunner
from sysuq_ros.inference.preprocessing import ImageGeometry
from sysuq_ros.monitor.backbone import INPUT_NAME, Backbone, create_session

WEIGHT_INDEX_BY_CONVOLUTION = {"Conv": 1, "FusedConv": 1, "ConvInteger": 1, "QLinearConv": 3}
MIN_STAGE_COUNT = 2
MAX_STAGE_COUNT = 4
MAX_STRIDE_PX = 16
MAX_CELL_COUNT = 600
MIN_GRID_SIDE = 3
# The monitor runs the backbone on one CPU thread, even if the detector has a GPU. A larger one loses its fourth stage,
# and then gets a smaller input.
MAX_MULTIPLICATION_COUNT = 10**9
SIZE_MULTIPLE_PX = 32  # of a reduced input


class UnsupportedGraphError(Exception):
    """The message completes "there is no health map, since"."""


class _Stage(NamedTuple):
    output_name: str  # of its last convolution
    size: ImageSize
    multiplication_count: int  # of this stage and all earlier ones


def extract_backbone(model: AnyModel, image_size: ImageSize) -> Backbone:
    """Return the backbone of `model` for images of `image_size`, or raise UnsupportedGraphError."""
    if not isinstance(model, Detector):
        raise UnsupportedGraphError("the model is not an ONNX file, so its activations are out of reach")
    try:
        graph = _Graph(onnx.load(model.session.path), *_measure_preprocessing(model.runner, image_size))
        input_size, content_size = graph.geometry.input_size, np.array(graph.geometry.resized_size)
        stages = _find_stages(graph, graph.list_convolutions(), input_size)
        if stages[-1].multiplication_count > MAX_MULTIPLICATION_COUNT:
            stages = stages[: MAX_STAGE_COUNT - 1]
        if stages[-1].multiplication_count > MAX_MULTIPLICATION_COUNT:
            max_pixel_count = prod(input_size) * MAX_MULTIPLICATION_COUNT / stages[-1].multiplication_count
            content_size = content_size * min(sqrt(max_pixel_count / prod(content_size)), 1)
            width, height = (SIZE_MULTIPLE_PX * ceil(side / SIZE_MULTIPLE_PX) for side in content_size)
            input_size = width, height
            stages = _find_stages(graph, graph.list_convolutions(stages[-1].output_name), input_size)
        backbone = _build_backbone(graph, stages, input_size, content_size, model.pipeline.preprocessing.antialias)
        backbone.compute_activations(np.zeros((*image_size[::-1], 3), np.uint8))
    except UnsupportedGraphError:
        raise
    except Exception as error:  # the exceptions of protobuf and ONNX Runtime have no common base class
        raise UnsupportedGraphError(f"the model's first stages do not run alone ({summarize_error(error)})") from None
    return backbone


class _Graph:
    """A detector's graph whose only input is INPUT_NAME. Any other input has become a constant."""

    def __init__(
        self,
        model: onnx.ModelProto,
        inputs: Mapping[str, NDArray[Any]],
        image_input_name: str,
        geometry: ImageGeometry,
        colour_matrix: FloatArray,
    ) -> None:
        self.geometry = geometry
        self.colour_matrix = colour_matrix
        self._model = model
        input_types = {spec.name: spec.type.tensor_type.elem_type for spec in model.graph.input}
        constants = {"sysuq/index": np.array(0, np.int64)}
        for name in inputs.keys() - {image_input_name}:
            constants[name] = inputs[name].astype(helper.tensor_dtype_to_np_dtype(input_types[name]))
        self._weights = [*model.graph.initializer, *map(numpy_helper.from_array, constants.values(), constants)]

        self._nodes = []
        name = INPUT_NAME
        if _is_channels_last(inputs[image_input_name], geometry):
            self._nodes.append(helper.make_node("Transpose", [name], [name := "sysuq/last"], perm=(0, 2, 3, 1)))
        if inputs[image_input_name].ndim == 3:
            self._nodes.append(helper.make_node("Gather", [name, "sysuq/index"], [name := "sysuq/single"]))
        self._nodes.append(helper.make_node("Cast", [name], [image_input_name], to=input_types[image_input_name]))
        self._nodes += model.graph.node

    def list_convolutions(self, last_output_name: str | None = None) -> list[onnx.NodeProto]:
        """Return the convolutions in the order of execution, up to the one with `last_output_name`."""
        convolutions = [node for node in self._nodes if node.op_type in WEIGHT_INDEX_BY_CONVOLUTION]
        if last_output_name is None:
            return convolutions
        return convolutions[: [node.output[0] for node in convolutions].index(last_output_name) + 1]

    def serialize(self, extra_nodes: Sequence[onnx.NodeProto], output_names: list[str], input_size: ImageSize) -> bytes:
        """Return a model from INPUT_NAME to `output_names`, with only the nodes and weights that they need.

        onnx.utils.Extractor is no substitute, because it needs inferred shapes, which most exports do not allow.
        """
        required_names = set(output_names)
        nodes = []
        for node in reversed([*self._nodes, *extra_nodes]):
            if required_names.intersection(node.output):
                nodes.append(node)
                required_names.update(filter(None, _iter_input_names(node)))
        input_shape = (1, len(self.colour_matrix), *input_size[::-1])
        graph = helper.make_graph(
            nodes[::-1],
            "backbone",
            [helper.make_tensor_value_info(INPUT_NAME, TensorProto.FLOAT, input_shape)],
            list(map(helper.make_empty_tensor_value_info, output_names)),
            [tensor for tensor in self._weights if tensor.name in required_names],
        )
        source = self._model
        ir_version = max(source.ir_version, 4)  # before it, every weight had to be an input
        model = helper.make_model(
            graph, ir_version=ir_version, opset_imports=source.opset_import, functions=source.functions
        )
        return bytes(model.SerializeToString())


def _measure_preprocessing(
    runner: ImageRunner, image_size: ImageSize
) -> tuple[Mapping[str, NDArray[Any]], str, ImageGeometry, FloatArray]:
    """Return the arguments of _Graph after the model. The normalisation is affine, so four colours determine it."""
    colours = np.vstack((np.zeros(3), 255 * np.eye(3))).astype(np.uint8)
    results = [runner.make_inputs(np.full((*image_size[::-1], 3), colour)) for colour in colours]
    (inputs, geometry), name = results[0], runner.image_input_name
    x, y = np.add(geometry.offset, np.floor_divide(geometry.resized_size, 2))
    pixel_index = (..., y, x, slice(None)) if _is_channels_last(inputs[name], geometry) else (..., slice(None), y, x)
    black, *primaries = (np.atleast_2d(tensors[name][pixel_index])[0].astype(np.float64) for tensors, _ in results)
    return inputs, name, geometry, np.column_stack([*((primary - black) / 255 for primary in primaries), black])


def _is_channels_last(tensor: NDArray[Any], geometry: ImageGeometry) -> bool:
    return tensor.shape[-3:-1] == geometry.input_size[::-1]


def _find_stages(graph: _Graph, convolutions: Sequence[onnx.NodeProto], input_size: ImageSize) -> list[_Stage]:
    """Return the first stages of `convolutions`, up to MAX_STRIDE_PX, from the shapes in one run."""
    tensor_names = [
        name
        for node in convolutions
        for name in (node.output[0], node.input[WEIGHT_INDEX_BY_CONVOLUTION[node.op_type]])
    ]
    shape_nodes = [
        helper.make_node("Shape", [name], [f"sysuq/shape{index}"]) for index, name in enumerate(tensor_names)
    ]
    shapes = []
    if shape_nodes:
        session = create_session(graph.serialize(shape_nodes, [node.output[0] for node in shape_nodes], input_size))
        image = np.zeros((1, len(graph.colour_matrix), *input_size[::-1]), np.float32)
        shapes = [shape.tolist() for shape in session.run(None, {INPUT_NAME: image})]

    stages: list[_Stage] = []
    multiplication_count = 0
    for node, output_shape, weight_shape in zip(convolutions, shapes[::2], shapes[1::2], strict=True):
        if len(output_shape) != 4 or min(output_shape[2:]) == 1:  # as in a squeeze-and-excitation block
            continue
        size = output_shape[3], output_shape[2]
        if size[0] * (MAX_STRIDE_PX + 1) < input_size[0] or (stages and size[0] > stages[-1].size[0]):
            break
        multiplication_count += prod(weight_shape) * prod(size)
        if stages and size == stages[-1].size:
            stages.pop()
        elif len(stages) == MAX_STAGE_COUNT:
            break
        stages.append(_Stage(node.output[0], size, multiplication_count))
    if len(stages) < MIN_STAGE_COUNT:
        raise UnsupportedGraphError(
            f"the model's graph starts with fewer than {MIN_STAGE_COUNT} stages of convolutions, as a vision "
            "transformer's does"
        )
    return stages


def _build_backbone(
    graph: _Graph, stages: Sequence[_Stage], input_size: ImageSize, image_size: NDArray[Any], antialias: bool
) -> Backbone:
    """Pool each of `stages` to one grid. The image, of about `image_size`, is stretched to a whole number of cells."""
    sizes = np.array([stage.size for stage in stages])
    kernels = np.rint(sizes[:, 0] / sizes[-1, 0]).astype(int)
    cell_size = np.divide(input_size, sizes[0]) * kernels[0]
    merged_side = ceil(sqrt(prod(image_size / cell_size) / MAX_CELL_COUNT))
    kernels, cell_size = merged_side * kernels, merged_side * cell_size
    grid_size = np.minimum(np.rint(image_size / cell_size).astype(int), (sizes // kernels[:, None]).min(axis=0))
    if grid_size.min() < MIN_GRID_SIDE:
        raise UnsupportedGraphError(f"the model's input of {input_size[0]} x {input_size[1]} is too small to divide")

    nodes, output_names = [], []
    for index, (stage, kernel) in enumerate(zip(stages, kernels.tolist(), strict=True)):
        values, squares = f"sysuq/values{index}", f"sysuq/squares{index}"
        nodes.append(helper.make_node("Cast", [stage.output_name], [values], to=TensorProto.FLOAT))
        if kernel == 1:
            output_names.append(values)
            continue
        nodes.append(helper.make_node("Mul", [values, values], [squares]))
        for name in (values, squares):
            output_names.append(f"{name}/mean")
            window = [kernel, kernel]
            nodes.append(
                helper.make_node("AveragePool", [name], output_names[-1:], kernel_shape=window, strides=window)
            )
    return Backbone(
        graph=b64encode(graph.serialize(nodes, output_names, input_size)).decode(),
        colour_matrix=graph.colour_matrix.tolist(),
        has_mean_square=(kernels > 1).tolist(),
        input_size=input_size,
        resized_size=np.rint(grid_size * cell_size).astype(int).tolist(),
        grid_size=grid_size.tolist(),
        antialias=antialias,
    )


def _iter_input_names(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the inputs of `node`, and those of its subgraphs, which may read any earlier tensor."""
    yield from node.input
    for attribute in node.attribute:
        for child in attribute.g.node:
            yield from _iter_input_names(child)
