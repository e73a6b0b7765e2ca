"""The com.microsoft operators on weights that are packed in 2, 4 or 8 bits and scaled in blocks."""

import math
from typing import cast

import numpy as np

from qrun.errors import KernelError
from qrun.graph.dtypes import is_float, is_integer
from qrun.graph.ir import MICROSOFT
from qrun.kernels.common.quantization import to_float32
from qrun.kernels.common.validation import normalize_axis, require_same_type
from qrun.kernels.registry import kernel
from qrun.kernels.tensor.concat_slice_pad import take_with_bounds_check
from qrun.limits import check_tensor_size
from qrun.memory.constant_cache import get_cached_transform
from qrun.numerics.block_quantization import block_matmul, quantize_blocks, unpack_bits
from qrun.numerics.matmul_conv import matmul
from qrun.numerics.shape_ops import broadcast_to
from qrun.numerics.tensor_like import Array, TensorLike
from qrun.numerics.windows import pad_constant

_FP4 = (0.0, 0.005208333333, 0.66666667, 1.0, 0.33333333, 0.5, 0.16666667, 0.25)
_NF4_NEGATIVE = (-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036)
_NF4_POSITIVE = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0)
_BNB4_VALUES = ((*_FP4, *(-value for value in _FP4)), (*_NF4_NEGATIVE, 0.0, *_NF4_POSITIVE))
"""The value of each 4-bit index, for quant_type 0 (FP4) and 1 (NF4)."""
_INT8_ACCURACY_LEVEL = 4
MAX_INT8_BLOCK_SIZE = 256
"""The largest block size that ONNX Runtime's int8 kernels support."""


def _count_blocks(size: int, block_size: int) -> int:
    if block_size < 1:
        raise KernelError(
            f"block_size is {block_size}.", "Set it to the size that the weights were quantized with."
        )
    return -(-size // block_size)


def _check_bits(bits: int) -> None:
    if bits not in (2, 4, 8):
        raise KernelError(f"bits is {bits}.", "Quantize the weights to 2, 4 or 8 bits.")


def _reshape_input(x: TensorLike, name: str, *shape: int) -> TensorLike:
    """Reshape input `name` to `shape`, since exporters store it either flat or in its full shape."""
    if x.size != math.prod(shape):
        raise KernelError(
            f"{name} has shape {list(x.shape)}, but the attributes require {list(shape)}.",
            "Correct K, N, bits and block_size, or quantize the weights again.",
        )
    return x.reshape(shape)


def _flatten_to_matrix(a: TensorLike, b: TensorLike, k: int, n: int) -> TensorLike:
    """Validate the operands of a product with [k, n] weights, and return `a` as a float32 [M, k] matrix."""
    if not is_float(a.dtype) or b.dtype != np.uint8:
        raise KernelError(
            f"A is {a.dtype} and B is {b.dtype}.", "Give A a float type, and pack B into uint8."
        )
    if a.ndim == 0 or a.shape[-1] != k or min(k, n) < 1:
        raise KernelError(
            f"A has shape {list(a.shape)}, but the weights have {k} rows and {n} columns.",
            "Make the last dimension of A equal the row count, and K and N positive.",
        )
    check_tensor_size((*a.shape[:-1], n), 4)
    return to_float32(a).reshape(a.size // k, k)


def _restore_shape_and_dtype(y: TensorLike, a: TensorLike) -> TensorLike:
    """Return the [M, N] product `y` with the leading axes and the dtype of `a`."""
    y = y.reshape(*a.shape[:-1], y.shape[-1])
    return y if y.dtype == a.dtype else y.astype(a.dtype)


def _unpack_zero_points(packed: Array, *, bits: int, block_count: int) -> Array:
    return unpack_bits(packed, bits)[:, :block_count].copy()


def _repeat_columns(matrix: Array, *, count: int) -> Array:
    return np.asarray(matrix).repeat(count, 1)


def _dequantize_nbits(
    packed: Array, scales: Array, zero_points: Array | None, g_idx: Array | None, *, bits: int, k: int
) -> Array:
    """Return the weights of MatMulNBits as a float32 [K, N] matrix."""
    quantized = unpack_bits(packed, bits).reshape(len(packed), -1)[:, :k].T.astype(np.float32, order="C")
    block_indices = np.arange(k) // (packed.shape[2] * 8 // bits) if g_idx is None else g_idx[:k]
    if len(block_indices) < k or block_indices.min() < 0 or block_indices.max() >= scales.shape[1]:
        raise KernelError(
            "g_idx does not assign a valid block to each row of the weights.",
            f"Give g_idx {k} values from 0 to {scales.shape[1] - 1}.",
        )
    scale = scales.T[block_indices]
    zero_point = 2 ** (bits - 1) if zero_points is None else zero_points.astype(np.float32).T[block_indices]
    # With g_idx or float zero points, ONNX Runtime rounds both products before subtracting them.
    if g_idx is not None or (zero_points is not None and zero_points.dtype != np.uint8):
        return quantized * scale - zero_point * scale
    return (quantized - zero_point) * scale


def has_int8_activations(
    accuracy_level: int, bits: int, block_size: int, *, zero_points: TensorLike | None, has_group_index: bool
) -> bool:
    """Return whether MatMulNBits quantizes its input, as ONNX Runtime does where it has an integer kernel."""
    return (
        accuracy_level == _INT8_ACCURACY_LEVEL
        and (zero_points is None or zero_points.dtype == np.uint8)
        and not has_group_index
        and not (bits == 2 and block_size in (16, 256))
    )


@kernel("MatMulNBits", domain=MICROSOFT, traceable=True)
def matmul_nbits(
    a: TensorLike,
    b: TensorLike,
    scales: TensorLike,
    zero_points: TensorLike | None = None,
    g_idx: TensorLike | None = None,
    bias: TensorLike | None = None,
    /,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> TensorLike:
    _check_bits(bits)
    if block_size < 16 or block_size.bit_count() != 1:
        raise KernelError(f"block_size is {block_size}.", "Use a power of two, 16 or more.")
    if weight_prepacked:
        raise KernelError("the weights are prepacked for a GPU.", "Export them with weight_prepacked=0.")
    rows = _flatten_to_matrix(a, b, K, N)
    block_count = _count_blocks(K, block_size)
    packed_shape = (N, block_count, block_size * bits // 8)
    if (
        b.size == 0
        and b.ndim == 3
        and all(size in (0, n) for size, n in zip(b.shape, packed_shape, strict=True))
    ):
        # An empty B stands for an omitted projection, whose result is the bias alone.
        bias_row = np.zeros(N, np.float32) if bias is None else to_float32(_reshape_input(bias, "bias", N))
        return _restore_shape_and_dtype(broadcast_to(bias_row, (rows.shape[0], N)), a)
    b = _reshape_input(b, "B", *packed_shape)
    scales = _reshape_input(scales, "scales", N, block_count)
    if scales.dtype != np.float32:
        scales = get_cached_transform(to_float32, scales)
    has_integer_zero_points = zero_points is None or zero_points.dtype == np.uint8
    if zero_points is not None:
        zero_points = _reshape_input(
            zero_points,
            "zero_points",
            N,
            -(-block_count * bits // 8) if has_integer_zero_points else block_count,
        )
        if has_integer_zero_points:
            zero_points = get_cached_transform(
                _unpack_zero_points, zero_points, bits=bits, block_count=block_count
            )
    if has_int8_activations(
        accuracy_level, bits, block_size, zero_points=zero_points, has_group_index=g_idx is not None
    ):
        if block_size > MAX_INT8_BLOCK_SIZE and bits != 2:
            # ONNX Runtime splits these blocks, and quantizes the activations of each part separately.
            part_count = block_size // MAX_INT8_BLOCK_SIZE
            scales = get_cached_transform(_repeat_columns, scales, count=part_count)
            if zero_points is not None:
                zero_points = get_cached_transform(_repeat_columns, zero_points, count=part_count)
            b = b.reshape(N, block_count * part_count, -1)
            block_count *= part_count
            block_size = MAX_INT8_BLOCK_SIZE
        if block_count * block_size > K:
            rows = pad_constant(rows, ((0, 0), (0, block_count * block_size - K)), np.float32(0))
        quantized, row_scales = quantize_blocks(rows.reshape(rows.shape[0], block_count, block_size))
        y = block_matmul(
            quantized,
            row_scales,
            cast(Array, b),
            cast(Array, scales),
            cast("Array | None", zero_points),
            bits,
        )
    else:
        y = matmul(
            rows, get_cached_transform(_dequantize_nbits, b, scales, zero_points, g_idx, bits=bits, k=K)
        )
    return _restore_shape_and_dtype(y if bias is None else y + to_float32(_reshape_input(bias, "bias", N)), a)


def dequantize_bnb4(packed: Array, absmax: Array, *, count: int, block_size: int, quant_type: int) -> Array:
    """Return the first `count` weights of MatMulBnb4 as flat float32. The high nibble of a byte is first."""
    indices = np.stack([packed >> 4, packed & 15], axis=-1).reshape(-1)[:count]
    scale = np.repeat(absmax.astype(np.float32), min(block_size, count))[:count]
    return np.array(_BNB4_VALUES[quant_type], np.float32)[indices] * scale


@kernel("MatMulBnb4", domain=MICROSOFT, traceable=True)
def matmul_bnb4(
    a: TensorLike,
    b: TensorLike,
    absmax: TensorLike,
    /,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> TensorLike:
    if quant_type not in (0, 1):
        raise KernelError(f"quant_type is {quant_type}.", "Set it to 0 for FP4 or 1 for NF4.")
    rows = _flatten_to_matrix(a, b, *((K, N) if transB else (N, K)))
    b = _reshape_input(b, "B", (N * K + 1) // 2)
    absmax = _reshape_input(absmax, "absmax", _count_blocks(N * K, block_size))
    flat_weights = get_cached_transform(
        dequantize_bnb4, b, absmax, count=N * K, block_size=block_size, quant_type=quant_type
    )
    weights = flat_weights.reshape(N, K)
    return _restore_shape_and_dtype(matmul(rows, weights.T if transB else weights), a)


@kernel("GatherBlockQuantized", domain=MICROSOFT, traceable=True)
def gather_block_quantized(
    data: TensorLike,
    indices: TensorLike,
    scales: TensorLike,
    zero_points: TensorLike | None = None,
    /,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> TensorLike:
    gather_axis = normalize_axis(gather_axis, data.ndim, "gather_axis")
    quantize_axis = normalize_axis(quantize_axis, data.ndim, "quantize_axis")
    require_same_type(data=data, zero_points=zero_points)
    if not is_integer(indices.dtype) or data.dtype.itemsize != 1:
        raise KernelError(
            f"data is {data.dtype} and indices are {indices.dtype}.",
            "Store data in 8 bits or fewer, and indices as integers.",
        )
    is_data_packed = data.dtype == np.uint8
    shape = list(data.shape)
    if is_data_packed:
        _check_bits(bits)
        if gather_axis == data.ndim - 1:
            raise KernelError("gather_axis is the axis that uint8 data is packed on.", "Gather on axis 0.")
        shape[-1] *= 8 // bits
    quantize_size = shape[quantize_axis]
    gather_size = shape[gather_axis]
    if is_float(data.dtype):  # These types allow one block per axis, and scales that broadcast.
        block_size = block_size or max(quantize_size, 1)
        if scales.ndim == data.ndim:
            shape = [
                1 if scale_size == 1 else data_size
                for scale_size, data_size in zip(scales.shape, shape, strict=True)
            ]
    shape[quantize_axis] = _count_blocks(quantize_size, block_size)
    zero_point_shape = [*shape[:-1], -(-shape[-1] * bits // 8)] if is_data_packed else shape
    for name, parameter, expected_shape in (
        ("scales", scales, shape),
        ("zero_points", zero_points, zero_point_shape),
    ):
        if parameter is not None and list(parameter.shape) != expected_shape:
            raise KernelError(
                f"{name} has shape {list(parameter.shape)}, but data in blocks of {block_size} "
                f"needs {expected_shape}.",
                "Correct block_size, bits or quantize_axis.",
            )
    check_tensor_size(
        (indices.size, data.size // max(gather_size, 1)), 4 * (8 // bits if is_data_packed else 1)
    )
    flat_indices = indices.reshape(-1)

    def gather_unpacked(x: TensorLike, gather_indices: TensorLike, is_packed: bool) -> TensorLike:
        gathered = take_with_bounds_check(x, gather_indices, gather_axis)
        return to_float32(unpack_bits(cast(Array, gathered), bits) if is_packed else gathered)

    def expand_parameter(x: TensorLike, is_packed: bool) -> TensorLike:
        """Gather the per-block parameter `x`, and repeat it for each element of its block."""
        if gather_axis == quantize_axis:  # Gathering `data` has validated the indices.
            return gather_unpacked(
                x, flat_indices.astype(np.int64) % max(gather_size, 1) // block_size, is_packed
            )
        is_broadcast = x.shape[gather_axis] != gather_size
        per_block = to_float32(x) if is_broadcast else gather_unpacked(x, flat_indices, is_packed)
        return np.take(per_block, np.arange(quantize_size) // block_size, quantize_axis)

    values = gather_unpacked(data, flat_indices, is_data_packed)
    if zero_points is not None:
        values = values - expand_parameter(zero_points, is_data_packed)[..., : values.shape[-1]]
    elif is_data_packed:
        values = values - 2 ** (bits - 1)
    y = values * expand_parameter(scales, False)
    if y.dtype != scales.dtype:
        y = y.astype(scales.dtype)
    return y.reshape(*y.shape[:gather_axis], *indices.shape, *y.shape[gather_axis + 1 :])
