"""The integer stages of MatMulNBits, which has one accumulator for each block of K."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qrun.analysis.inspection.overflow_hazards import count_signed_bits
from qrun.kernels.quantized.block_quantized import MAX_INT8_BLOCK_SIZE, has_int8_activations
from qrun.limits import check_tensor_size
from qrun.numerics.block_quantization import quantize_blocks, unpack_bits
from qrun.numerics.matmul_conv import exact_matmul
from qrun.numerics.tensor_like import Array

_MAX_ACTIVATION = 127


def has_integer_blocks(operands: Mapping[str, Array], attributes: Mapping[str, Any]) -> bool:
    """Return whether this MatMulNBits quantizes its input to int8. Otherwise it accumulates in float."""
    return operands["w"].size > 0 and has_int8_activations(
        attributes["accuracy_level"],
        attributes["bits"],
        attributes["block_size"],
        zero_points=operands.get("w_zero_point"),
        has_group_index="group_index" in operands,
    )


def compute_block_stages(
    operands: Mapping[str, Array], attributes: Mapping[str, Any], *, has_accumulator: bool
) -> tuple[dict[str, Array], int, int]:
    """Return the quantized input, its scales and the accumulators, then their observed and worst-case widths.

    Without `has_accumulator`, the accumulators are measured and not stored.
    """
    weights = _unpack_weights(operands, attributes)
    column_count, block_count, block_size = weights.shape
    x = operands["float_x"]
    rows = np.pad(
        x.reshape(-1, x.shape[-1]).astype(np.float32), [(0, 0), (0, block_count * block_size - x.shape[-1])]
    )
    quantized, scales = map(np.asarray, quantize_blocks(rows.reshape(len(rows), block_count, block_size)))
    stages = {
        "x": quantized.reshape(*x.shape[:-1], block_count, block_size),
        "x_scale": scales.reshape(*x.shape[:-1], block_count),
    }
    shape = (block_count if has_accumulator else 1, len(rows), column_count)
    check_tensor_size(shape, 4)
    accumulators = np.empty(shape, np.int32)
    observed_width = 1
    for block in range(block_count):
        sums = exact_matmul(quantized[:, block].astype(np.float32), weights[:, block].T.astype(np.float32))
        accumulators[block % len(accumulators)] = sums
        width = count_signed_bits(int(sums.min(initial=0)), int(sums.max(initial=0)))
        observed_width = max(observed_width, width)
    if has_accumulator:
        stages["block_accumulator"] = np.moveaxis(accumulators, 0, -1).reshape(
            *x.shape[:-1], column_count, block_count
        )
    bound = _MAX_ACTIVATION * int(np.abs(weights).sum(-1, np.int32).max())
    return stages, observed_width, count_signed_bits(-bound, bound)


def _unpack_weights(operands: Mapping[str, Array], attributes: Mapping[str, Any]) -> Array:
    """Return the weights minus their zero points as int16 [N, block, block size], in the input's blocks."""
    bits = attributes["bits"]
    block_size = attributes["block_size"]
    weights = unpack_bits(operands["w"].reshape(attributes["N"], -1, block_size * bits // 8), bits)
    zero_points = np.array(2 ** (bits - 1), np.uint8)
    if "w_zero_point" in operands:
        packed = operands["w_zero_point"].reshape(len(weights), -1)
        zero_points = unpack_bits(packed, bits)[:, : weights.shape[1], None]
    centered = np.subtract(weights, zero_points, dtype=np.int16)
    return centered.reshape(
        len(weights), -1, block_size if bits == 2 else min(block_size, MAX_INT8_BLOCK_SIZE)
    )
