"""Read the scaling and the channel swap that an export has moved into the start of its ONNX graph."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.arrays import FloatArray

# These operators keep the range and the channel order of their first input.
RANGE_PRESERVING_OPERATORS = frozenset(
    (
        *("Identity", "Cast", "CastLike", "Transpose", "Reshape", "Squeeze", "Unsqueeze"),
        *("Resize", "Pad", "QuantizeLinear", "DequantizeLinear"),
    )
)
# The width of the interval that a network's first layer takes: 1 for 0-1, about 4.4 for ImageNet, 255 for grey levels.
MIN_VALUE_SPAN = 1 / 32
MAX_VALUE_SPAN = 300.0


@dataclass(frozen=True)
class EmbeddedPreprocessing:
    """The network's first layer gets `input * gain + shift`. Both have one value, or one for each channel."""

    gain: FloatArray = field(default_factory=lambda: np.ones(1))
    shift: FloatArray = field(default_factory=lambda: np.zeros(1))
    swaps_channels: bool = False

    @property
    def scales_values(self) -> bool:
        return bool((self.gain != 1).any() or self.shift.any())

    def accepts_range(self, full_scale: float) -> bool:
        """Return whether inputs from 0 to `full_scale` reach the first layer in a range that networks train on."""
        span = np.abs(self.gain) * full_scale
        centre = self.gain * full_scale / 2 + self.shift
        return bool(((span >= MIN_VALUE_SPAN) & (span <= MAX_VALUE_SPAN) & (np.abs(centre) <= span)).all())


def read_embedded_preprocessing(path: Path, input_name: str) -> EmbeddedPreprocessing:
    """Compose the operators that follow `input_name`, up to the first branch or other operator."""
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    embedded = EmbeddedPreprocessing()
    try:
        graph = _GraphIndex(onnx.load(path, "protobuf", load_external_data=False).graph, path.parent)
    except DecodeError:  # ONNX Runtime's own file format
        return embedded
    tensor_name = input_name
    while (node := graph.find_only_consumer(tensor_name)) is not None:
        operands = [graph.read_constant(name) for name in node.input]
        if (composed := _compose_operator(embedded, node.op_type, operands, node.input[0] == tensor_name)) is None:
            break
        embedded = composed
        tensor_name = node.output[0]
    return embedded


def _compose_operator(
    embedded: EmbeddedPreprocessing, operator: str, operands: list[NDArray[Any] | None], is_first_operand: bool
) -> EmbeddedPreprocessing | None:
    """Return `embedded` followed by `operator`, or None if that is no preprocessing. `operands` has the constants."""
    if operator in RANGE_PRESERVING_OPERATORS:
        return embedded if is_first_operand else None
    constants = [None if operand is None else operand.ravel().tolist() for operand in operands]
    if (operator, constants[1:]) == ("Gather", [[2, 1, 0]]) or (operator, constants[4:]) == ("Slice", [[-1]]):
        return EmbeddedPreprocessing(embedded.gain[::-1], embedded.shift[::-1], not embedded.swaps_channels)
    if len(constants) != 2 or len(constant := constants[is_first_operand] or ()) not in (1, 3):
        return None
    values = np.array(constant, np.float64)
    if operator == "Add" or (operator == "Sub" and is_first_operand):
        return replace(embedded, shift=embedded.shift + (values if operator == "Add" else -values))
    if operator == "Mul" or (operator == "Div" and is_first_operand and values.all()):
        factors = values if operator == "Mul" else 1 / values
        return replace(embedded, gain=embedded.gain * factors, shift=embedded.shift * factors)
    return None


class _GraphIndex:
    def __init__(self, graph: Any, directory: Path) -> None:
        self._directory = directory
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}
        self._producers = {node.output[0]: node for node in graph.node if node.output}
        self._consumers = defaultdict(list)
        for node in graph.node:
            if node.op_type != "Shape":  # it does not read the values
                for name in node.input:
                    self._consumers[name].append(node)

    def find_only_consumer(self, tensor_name: str) -> Any:
        consumers = self._consumers[tensor_name]
        return consumers[0] if len(consumers) == 1 else None

    def read_constant(self, name: str) -> NDArray[Any] | None:
        """Return the value of the tensor `name` if it is constant and has at most one element for each channel."""
        from onnx import helper, numpy_helper

        if (value := self._initializers.get(name)) is None:
            if (node := self._producers.get(name)) is None:
                return None
            if node.op_type == "DequantizeLinear":
                levels, scale, zero_point = map(self.read_constant, [*node.input, ""][:3])
                if levels is None or scale is None:
                    return None
                return np.asarray((levels.astype(np.float64) - (0 if zero_point is None else zero_point)) * scale)
            if node.op_type in ("Identity", "Cast", "CastLike", "Reshape", "Unsqueeze"):
                return self.read_constant(node.input[0])
            if node.op_type != "Constant":
                return None
            value = helper.get_attribute_value(node.attribute[0])
            if isinstance(value, float | int | list):
                return np.array(value)
        return numpy_helper.to_array(value, str(self._directory)) if np.prod(value.dims) <= 3 else None
