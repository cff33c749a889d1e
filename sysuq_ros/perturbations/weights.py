"""Faults in the weights of an ONNX model: drift, and the bit flips that radiation causes."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from sysuq_ros.core.errors import InputError, summarize_error

MIN_TENSOR_SIZE = 8  # smaller tensors are graph parameters, such as the scales of a Resize node
FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)


def corrupt_weights(
    model_path: Path, output_path: Path, *, noise: float = 0.0, bit_flips: int = 0, seed: int = 0
) -> None:
    """Write a copy of the model with Gaussian noise and bit flips in its floating-point weights.

    `noise` is relative to each tensor's standard deviation. The `bit_flips` bits are sampled uniformly from all bits.
    """
    try:
        model = onnx.load(model_path)
    except Exception as error:  # protobuf's exceptions have no common base class
        raise InputError(
            f"{model_path} cannot be loaded ({summarize_error(error)}): check the path, or export it again"
        ) from None
    tensors = [
        tensor
        for tensor in model.graph.initializer
        if tensor.data_type in FLOAT_TYPES and np.prod(tensor.dims) >= MIN_TENSOR_SIZE
    ]
    weights = [numpy_helper.to_array(tensor).copy() for tensor in tensors]
    bit_offsets = np.cumsum([0, *(8 * values.nbytes for values in weights)])
    bit_count = bit_offsets[-1]
    if not weights or not 0 <= bit_flips <= bit_count or not 0 <= noise < np.inf:
        raise InputError(
            f"{model_path} has {bit_count} bits of floating-point weights: the bit flips ({bit_flips}) must be from 0 "
            f"to that count, and the noise ({noise}) finite and non-negative"
        )
    rng = np.random.default_rng(seed)
    flipped_bits = rng.choice(bit_count, bit_flips, replace=False)
    for tensor, values, start, end in zip(tensors, weights, bit_offsets, bit_offsets[1:], strict=False):
        if noise:
            values += (noise * values.std(dtype=np.float64) * rng.standard_normal(values.shape)).astype(values.dtype)
        byte_indices, bit_indices = np.divmod(flipped_bits[(flipped_bits >= start) & (flipped_bits < end)] - start, 8)
        np.bitwise_xor.at(values.reshape(-1).view(np.uint8), byte_indices, (1 << bit_indices).astype(np.uint8))
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    output_path.write_bytes(model.SerializeToString())
