"""Compute the accumulator width that a layer needs, for one input or for any."""

from collections.abc import Collection

import numpy as np

from qrun.analysis.inspection.overflow_hazards import compute_worst_case_bits, count_signed_bits
from qrun.graph.ir import Node
from qrun.kernels.quantized.integer_layer import IntegerLayer
from qrun.kernels.quantized.target_emulation import create_integer_layer
from qrun.numerics.tensor_like import Array


def compute_observed_width(layer: IntegerLayer) -> int:
    """Return the width in bits of the accumulators of this invocation, before any wrapping."""
    accumulator = np.add(layer.products, layer.bias, dtype=np.int64)
    return count_signed_bits(int(accumulator.min(initial=0)), int(accumulator.max(initial=0)))


def compute_layer_width(node: Node, layer: IntegerLayer, constant_operands: Collection[str]) -> int:
    """Return the accumulator width in bits for any value of the operands not in `constant_operands`."""
    constants = {operand_name: layer.operands[operand_name] for operand_name in constant_operands}
    w = layer.operands["w"]
    extremes = [w]
    if "w" not in constant_operands:
        limits = np.iinfo(w.dtype)
        extremes = [np.full_like(w, limit) for limit in (limits.min, limits.max)]
        if "w_zero_point" not in constant_operands and "w_zero_point" in layer.operands:
            extremes = [np.full(w.shape, sign * (limits.max - limits.min), np.int32) for sign in (1, -1)]
    if layer.is_transposed:
        return max(_measure_width(node, layer, {**constants, "w": w}) for w in extremes)
    return max(compute_worst_case_bits(node, {**constants, "w": w}, layer.x.dtype) for w in extremes)


def _measure_width(node: Node, layer: IntegerLayer, constants: dict[str, Array]) -> int:
    """Return the width from runs on an input of ones, which sum the weights that reach each output."""
    zero = np.zeros((), np.uint8)

    def sum_weights(magnitudes: Array) -> Array:
        operands: dict[str, Array] = {
            "x": np.ones(layer.operands["x"].shape, np.uint8),
            "w": magnitudes.astype(np.uint16),
        }
        operands |= {"x_zero_point": zero, "w_zero_point": zero.astype(np.uint16)}
        return create_integer_layer(node, operands).products.astype(np.int64)

    w = constants["w"].astype(np.int32)
    zero_point = constants.get("w_zero_point", zero).astype(np.int32)
    centered = w - layer.broadcast_to_weights(zero_point)
    positive_sums, negative_sums = (sum_weights(np.maximum(sign * centered, 0)) for sign in (1, -1))
    limits = np.iinfo(layer.x.dtype)
    has_constant_zero_point = "x_zero_point" in constants
    above = limits.max - (layer.x_zero_point.item() if has_constant_zero_point else limits.min)
    below = (layer.x_zero_point.item() if has_constant_zero_point else limits.max) - limits.min
    minimum = layer.bias - below * positive_sums - above * negative_sums
    maximum = layer.bias + above * positive_sums + below * negative_sums
    return count_signed_bits(int(minimum.min(initial=0)), int(maximum.max(initial=0)))
