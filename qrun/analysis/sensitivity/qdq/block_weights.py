"""Read the weights that MatMulNBits, MatMulBnb4 and GatherBlockQuantized keep packed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qrun.analysis.sensitivity.error_metrics import iterate_row_chunks
from qrun.analysis.sensitivity.qdq.quantization_grid import QuantizedTensor, QuantParams, flatten_to_float32
from qrun.dtype_limits import get_integer_limits
from qrun.kernels.common.quantization import broadcast_quant_param
from qrun.kernels.quantized.block_quantized import dequantize_bnb4
from qrun.numerics.block_quantization import unpack_bits
from qrun.numerics.tensor_like import Array

type _PackedInputs = tuple[Array, Array, Array | None, Array | None]
"""The packed values, scale, zero point and group index of a node, with None for an omitted one."""


@dataclass
class PackedWeight:
    """The tensor names of a packed weight. Its unpacked form is large, so it is `retained` only at first."""

    name: str
    scale: str
    compute_unpacked: Callable[[], QuantizedTensor]
    retained: QuantizedTensor | None

    def unpack(self) -> QuantizedTensor:
        return self.retained or self.compute_unpacked()


def _dequantize_groups(
    quantized: Array, params: QuantParams, storage: str, dtype: np.dtype
) -> QuantizedTensor:
    values = quantized.astype(np.float32, order="C").reshape(params.blocked_shape or quantized.shape)
    values -= params.zero_point[params.group_indices]
    values *= params.scale[params.group_indices]
    return QuantizedTensor(
        values.reshape(quantized.shape).astype(dtype, copy=False), quantized, params, storage
    )


def _unpack_zero_points(stored: Array | None, shape: tuple[int, ...], bits: int, default: int) -> Array:
    """Return one float32 zero point per scale. `shape` is the scales' shape. A uint8 `stored` is packed."""
    if stored is None:
        return np.full(shape, default, np.float32).ravel()
    if stored.dtype == np.uint8:
        stored = unpack_bits(stored.reshape(*shape[:-1], -1), bits)[..., : shape[-1]]
    return flatten_to_float32(stored)


def _unpack_transposed(packed: Array, bits: int) -> Array:
    """Return `unpack_bits(packed, bits).T` in C order. Transposing the packed bytes moves less data."""
    columns = np.empty(packed.shape[::-1], np.uint8)
    for rows in iterate_row_chunks(packed.shape):
        columns[:, rows] = packed[rows].T
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    fields = columns[:, None] >> shifts[:, None]
    fields &= 2**bits - 1
    return fields.reshape(-1, len(packed))


def _unpack_nbits(inputs: _PackedInputs, attributes: Mapping[str, Any]) -> QuantizedTensor:
    packed, scales, zero_points, g_idx = inputs
    k = attributes["K"]
    n = attributes["N"]
    bits = attributes.get("bits", 4)
    blocks_per_column = scales.size // n
    quantized = _unpack_transposed(packed.reshape(n, -1), bits)[:k]
    block_size = attributes["block_size"]
    blocked_shape = None
    if g_idx is None and k == blocks_per_column * block_size:
        blocked_shape = blocks_per_column, block_size, n
        block_indices = np.arange(blocks_per_column)[:, None]
    else:
        block_indices = np.arange(k) // block_size if g_idx is None else g_idx[:k]
    group_indices = (
        block_indices.astype(np.int32)[..., None] + np.arange(n, dtype=np.int32) * blocks_per_column
    )
    flat_zero_points = _unpack_zero_points(zero_points, (n, blocks_per_column), bits, 2 ** (bits - 1))
    params = QuantParams(
        scale=flatten_to_float32(scales),
        zero_point=flat_zero_points,
        group_indices=group_indices,
        lowest=0,
        highest=2**bits - 1,
        bits=bits,
        blocked_shape=blocked_shape,
    )
    return _dequantize_groups(quantized, params, f"uint{bits}", scales.dtype)


def _unpack_bnb4(inputs: _PackedInputs, attributes: Mapping[str, Any]) -> QuantizedTensor:
    packed, absmax, _, _ = inputs
    element_count = attributes["K"] * attributes["N"]
    block_size = attributes["block_size"]
    quant_type = attributes["quant_type"]
    values = dequantize_bnb4(
        packed.ravel(), absmax.ravel(), count=element_count, block_size=block_size, quant_type=quant_type
    )
    quantized = unpack_bits(packed.reshape(-1, 1), 4)[:, ::-1].ravel()[:element_count]
    matrices = [
        x.reshape(attributes["N"], -1) for x in (values, quantized, np.arange(element_count) // block_size)
    ]
    values, quantized, group_indices = (x.T if attributes.get("transB", 1) else x for x in matrices)
    params = QuantParams(
        scale=flatten_to_float32(absmax),
        zero_point=np.zeros(absmax.size, np.float32),
        group_indices=group_indices,
        lowest=-1,
        highest=1,
        bits=4,
    )
    return QuantizedTensor(
        values.astype(absmax.dtype, order="C"), quantized, params, ("fp4", "nf4")[quant_type]
    )


def _unpack_gather_table(inputs: _PackedInputs, attributes: Mapping[str, Any]) -> QuantizedTensor:
    quantized, scales, zero_points, _ = inputs
    if quantized.dtype == np.uint8:
        bits = attributes.get("bits", 4)
        quantized = unpack_bits(quantized, bits)
        lowest = 0
        default_zero_point = 2 ** (bits - 1)
    else:
        limits = get_integer_limits(quantized.dtype)
        bits = limits.bits
        lowest = limits.min
        default_zero_point = 0
    indices = np.arange(scales.size, dtype=np.int32).reshape(scales.shape)
    axis = attributes.get("quantize_axis", 1)
    block_size = attributes.get("block_size", 128)
    blocked_shape = None
    if (
        scales.ndim == 2
        and quantized.shape == (len(scales), scales.shape[1] * block_size)
        and axis in (1, -1)
    ):
        blocked_shape = len(scales), scales.shape[1], block_size
        group_indices = indices[..., None]
    else:
        group_indices = np.asarray(
            broadcast_quant_param(indices, "scales", quantized.shape, axis, block_size)
        )
    flat_zero_points = _unpack_zero_points(zero_points, scales.shape, bits, default_zero_point)
    params = QuantParams(
        scale=flatten_to_float32(scales),
        zero_point=flat_zero_points,
        group_indices=group_indices,
        lowest=lowest,
        highest=lowest + 2**bits - 1,
        bits=bits,
        blocked_shape=blocked_shape,
    )
    return _dequantize_groups(quantized, params, f"{'int' if lowest else 'uint'}{bits}", scales.dtype)


UNPACK_FUNCTIONS: dict[str, Callable[[_PackedInputs, Mapping[str, Any]], QuantizedTensor]] = {
    "MatMulNBits": _unpack_nbits,
    "MatMulBnb4": _unpack_bnb4,
    "GatherBlockQuantized": _unpack_gather_table,
}
