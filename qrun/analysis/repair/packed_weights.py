"""Quantize the weights of MatMulNBits and GatherBlockQuantized again, to 8 bits."""

from dataclasses import dataclass, replace

import numpy as np

from qrun.analysis.repair.parameters import IntegerFormat
from qrun.graph.ir import Node
from qrun.graph.op_traits import get_input_names
from qrun.numerics.tensor_like import Array

_FORMAT = IntegerFormat(dtype=np.dtype(np.uint8), is_symmetric=True)
"""Both operators default to this format's zero point, 128."""


@dataclass(frozen=True)
class WidenedWeights:
    quantized: Array
    scales: Array


def can_widen_operator(operator: Node, rank: int) -> bool:
    """Return whether `operator`, whose weights have `rank` axes, has fewer than 8 bits and an 8-bit form."""
    attributes = operator.attributes
    if attributes.get("bits", 4) >= 8 or rank != 2:
        return False
    if operator.op_type == "GatherBlockQuantized":
        return attributes.get("gather_axis", 0) == 0 and attributes.get("quantize_axis", 1) in (1, -1)
    return operator.op_type == "MatMulNBits" and not any(get_input_names(operator, "group_index"))


def quantize_to_bytes(operator: Node, values: Array) -> WidenedWeights:
    """Quantize `values`, the float weights of `operator`, in its blocks and its layout."""
    is_gather = operator.op_type == "GatherBlockQuantized"
    rows = values if is_gather else values.T
    block_size = operator.attributes.get("block_size", 128)
    row_count, row_length = rows.shape
    blocks = np.zeros((row_count, -(-row_length // block_size), block_size), np.float32)
    blocks.reshape(row_count, -1)[:, :row_length] = rows
    magnitudes = np.abs(blocks).max(-1)
    scales, zero_points = _FORMAT.compute_parameters(-magnitudes, magnitudes, scale_dtype=values.dtype)
    quantized = _FORMAT.round_values(blocks, scales[..., None], zero_points[..., None])
    if is_gather:
        quantized = np.ascontiguousarray(quantized.reshape(row_count, -1)[:, :row_length])
    return WidenedWeights(quantized, scales)


def widen_operator(operator: Node, quantized_name: str, scales_name: str) -> Node:
    """Return `operator` with the 8-bit weights and scales of those names."""
    if operator.op_type == "GatherBlockQuantized":
        inputs: tuple[str, ...] = (quantized_name, operator.inputs[1], scales_name)
    else:
        (bias,) = get_input_names(operator, "float_bias")
        inputs = (operator.inputs[0], quantized_name, scales_name, *(("", "", bias) if bias else ()))
    return replace(operator, inputs=inputs, attributes={**operator.attributes, "bits": 8})
