"""Matrix multiplication and convolution: exact for integers, and in a fixed summation order for floats."""

import math
from collections.abc import Callable

import numpy as np

from qrun.numerics.dispatch import fma, primitive
from qrun.numerics.tensor_like import Array, TensorLike
from qrun.numerics.windows import Window, extract_windows

_MAX_EXACT_K = 2**24 // 255**2
"""This many products of two integers within ±255 sum exactly in float32, in any order."""
_BLOCK_ELEMENTS = 1 << 15
"""`matmul` accumulates about this many results at a time, so that its temporaries stay in cache."""
_MAX_IM2COL_ELEMENTS = 1 << 22
"""The approximate limit on one im2col matrix, which bounds the memory that a convolution needs."""
_MAX_WIDENED_ELEMENTS = 1 << 22
"""`integer_matmul` converts about this many weights to float32 at a time."""
_MIN_BLOCK_COLUMNS = 64  # Narrower blocks would read each cache line of the weights several times.
# The multiply-adds in about 30 ms of one NumPy call, with BLAS and without it.
_MAX_BLAS_MACS = 1 << 30
_MAX_SCALAR_MACS = 1 << 23


@primitive
def matmul(a: TensorLike, b: TensorLike) -> TensorLike:
    """Multiply `a` [..., M, K] by `b` [..., K, N], both float32 or both float64. The batch axes broadcast.

    Each accumulator starts at +0 and adds its K terms in index order. float32 uses one fused multiply-add
    per term. float64 rounds each product before adding it.
    """
    batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    result = np.zeros((*batch_shape, a.shape[-2], b.shape[-1]), a.dtype)
    b = np.ascontiguousarray(b)
    block_rows = max(1, _BLOCK_ELEMENTS // max(1, math.prod(batch_shape) * b.shape[-1]))
    for start in range(0, a.shape[-2], block_rows):
        rows = slice(start, start + block_rows)
        accumulator: TensorLike = result[..., rows, :]
        for k in range(a.shape[-1]):
            a_column = a[..., rows, k, None]
            b_row = b[..., k, None, :]
            if a.dtype == np.float32:
                accumulator = fma(a_column, b_row, accumulator)
            else:
                accumulator = a_column * b_row + accumulator
        result[..., rows, :] = accumulator
    return result


def multiply_in_row_blocks(
    multiply: Callable[[Array, Array], Array], a: Array, b: Array, max_macs: int
) -> Array:
    """Return the matrix product `multiply(a, b)` from calls of about `max_macs` multiply-adds each.

    Python handles Ctrl-C only between NumPy calls.
    """
    batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    block_rows = max(1, max_macs // max(1, math.prod((*batch_shape, *b.shape[-2:]))))
    first_block = multiply(a[..., :block_rows, :], b)
    if block_rows >= a.shape[-2]:
        return first_block
    result = np.empty((*batch_shape, a.shape[-2], b.shape[-1]), first_block.dtype)
    result[..., :block_rows, :] = first_block
    for start in range(block_rows, a.shape[-2], block_rows):
        rows = slice(start, start + block_rows)
        result[..., rows, :] = multiply(a[..., rows, :], b)
    return result


def wrapping_matmul(a: Array, b: Array) -> Array:
    """Return the product of integer matrices in their dtype, wrapping on overflow."""
    return multiply_in_row_blocks(np.matmul, a, b, _MAX_SCALAR_MACS)


def exact_matmul(a: Array, b: Array) -> Array:
    """Return the int32 product, wrapping on overflow, of float32 matrices that hold integers within ±255."""
    call_count = max(1, a.shape[-1] // _MAX_EXACT_K)
    return multiply_in_row_blocks(_multiply_in_k_blocks, a, b, call_count * _MAX_BLAS_MACS)


def _multiply_in_k_blocks(a: Array, b: Array) -> Array:
    """Multiply with BLAS in blocks of K that are exact in float32, and add the partial products in int32."""
    accumulator = (a[..., :_MAX_EXACT_K] @ b[..., :_MAX_EXACT_K, :]).astype(np.int32)
    for start in range(_MAX_EXACT_K, a.shape[-1], _MAX_EXACT_K):
        k_block = slice(start, start + _MAX_EXACT_K)
        accumulator += (a[..., k_block] @ b[..., k_block, :]).astype(np.int32)
    return accumulator


def _subtract_zero_point(quantized: TensorLike, zero_point: TensorLike) -> Array:
    """Return `quantized - zero_point` in float32. Neither operand may be a traced tensor."""
    difference = np.array(quantized, np.float32)
    if np.asarray(zero_point).any():
        difference -= np.asarray(zero_point, np.float32)
    return difference


def split_bytes(x: TensorLike) -> tuple[TensorLike, TensorLike]:
    """Return 8-bit `high` and `low` such that the 16-bit `x` equals `256 * high + low`."""
    high = (x >> 8).astype(np.int8 if x.dtype == np.int16 else np.uint8)
    low = x.astype(np.uint8)
    return np.asarray(high) if isinstance(high, np.generic) else high, low


@primitive
def integer_matmul(
    a: TensorLike, a_zero_point: TensorLike, b: TensorLike, b_zero_point: TensorLike
) -> TensorLike:
    """Return the int32 product of 8- or 16-bit `a` and 8-bit `b`, each with its zero point subtracted.

    A zero point has its operand's dtype. It is a scalar, or [..., M, 1] for `a` and [..., 1, N] for `b`.
    """
    if a.itemsize == 2:
        parts = zip(split_bytes(a), split_bytes(a_zero_point), strict=True)
        high_sum, low_sum = (integer_matmul(*part, b, b_zero_point) for part in parts)
        return (high_sum << 8) + low_sum
    centered_a = _subtract_zero_point(a, a_zero_point)
    if b.size <= _MAX_WIDENED_ELEMENTS:
        return exact_matmul(centered_a, _subtract_zero_point(b, b_zero_point))
    column_count = b.shape[-1]
    block_columns = max(_MIN_BLOCK_COLUMNS, _MAX_WIDENED_ELEMENTS * column_count // b.size)
    zero_points = np.broadcast_to(b_zero_point, (*b.shape[:-2], 1, column_count))
    batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    result = np.empty((*batch_shape, a.shape[-2], column_count), np.int32)
    for start in range(0, column_count, block_columns):
        block = (..., slice(start, start + block_columns))
        result[block] = exact_matmul(centered_a, _subtract_zero_point(b[block], zero_points[block]))
    return result


@primitive
def convolve(x: TensorLike, w: TensorLike, window: Window, group: int) -> TensorLike:
    """Convolve float `x` with `w`, as a `matmul` whose K axis is (*kernel_shape, channel)."""
    patches = np.asarray(extract_windows(x, window, np.zeros((), x.dtype)))
    return convolve_by_im2col(matmul, patches, np.asarray(w), group)


@primitive
def integer_convolve(
    x: TensorLike,
    x_zero_point: TensorLike,
    w: TensorLike,
    w_zero_point: TensorLike,
    window: Window,
    group: int,
) -> TensorLike:
    """Return the int32 convolution of 8- or 16-bit `x` and 8-bit `w`, each with its zero point subtracted.

    `w_zero_point` is a scalar or has one element per output channel.
    """
    if x.itemsize == 2:
        return convolve_by_bytes(x, x_zero_point, w, w_zero_point, window, group)
    patches = np.asarray(extract_windows(_subtract_zero_point(x, x_zero_point), window, np.float32(0)))
    weights = _subtract_zero_point(w, w_zero_point.reshape(-1, *[1] * (w.ndim - 1)))
    is_depthwise = w.shape[:2] == (group, 1)
    if not is_depthwise or math.prod(window.kernel_shape) > _MAX_EXACT_K:
        return convolve_by_im2col(exact_matmul, patches, weights, group)
    # With channels last and each tap's weights repeated along an output row, NumPy's inner loop spans a row.
    row_weights = np.empty((*window.kernel_shape, patches.shape[x.ndim - 1], group), np.float32)
    row_weights[...] = np.moveaxis(weights[:, 0], 0, -1)[..., None, :]
    patches = np.moveaxis(patches, 1, x.ndim - 1)
    tap_products = (patches[(..., *tap)] * row_weights[tap] for tap in np.ndindex(*window.kernel_shape))
    accumulator = next(tap_products)
    for product in tap_products:
        accumulator += product
    return np.moveaxis(accumulator.astype(np.int32), -1, 1)


def convolve_by_bytes(
    x: TensorLike,
    x_zero_point: TensorLike,
    w: TensorLike,
    w_zero_point: TensorLike,
    window: Window,
    group: int,
) -> TensorLike:
    """Return `integer_convolve` of 16-bit `x`, from the convolutions of its high and its low bytes."""
    parts = zip(split_bytes(x), split_bytes(x_zero_point), strict=True)
    high_sum, low_sum = (integer_convolve(*part, w, w_zero_point, window, group) for part in parts)
    return (high_sum << 8) + low_sum


def convolve_by_im2col(
    multiply: Callable[[Array, Array], TensorLike], patches: Array, w: Array, group: int
) -> Array:
    """Convolve `patches`, a result of `extract_windows`, with `w` by im2col and the matmul `multiply`.

    The K axis is ordered as (*kernel_shape, channel).
    """
    output_channels, channels_per_group = w.shape[:2]
    batch_size = patches.shape[0]
    output_sizes = patches.shape[2 : w.ndim]
    k_size = math.prod(w.shape[1:])
    weights = np.moveaxis(w, 1, -1).reshape(group, output_channels // group, k_size).swapaxes(1, 2)
    grouped_patches = np.moveaxis(
        patches.reshape(batch_size, group, channels_per_group, *patches.shape[2:]), (1, 2), (0, -1)
    )
    result_shape = (batch_size, *output_sizes, output_channels)
    position_count = batch_size * math.prod(output_sizes)
    if group == 1 and position_count * k_size <= _MAX_IM2COL_ELEMENTS:
        im2col = grouped_patches.reshape(1, position_count, k_size)
        return np.moveaxis(np.asarray(multiply(im2col, weights)).reshape(result_shape), -1, 1)
    result = np.empty(result_shape, multiply(weights[:, :0, :0], weights[:, :0, :0]).dtype)
    block_rows = max(1, _MAX_IM2COL_ELEMENTS // max(1, group * k_size * math.prod(output_sizes[1:])))
    block_images = max(1, block_rows // max(1, output_sizes[0]))
    for first_image in range(0, batch_size, block_images):
        for first_row in range(0, output_sizes[0], block_rows):
            block = (slice(first_image, first_image + block_images), slice(first_row, first_row + block_rows))
            block_shape = result[block].shape
            im2col = grouped_patches[(slice(None), *block)].reshape(
                group, math.prod(block_shape[:-1]), k_size
            )
            result[block] = multiply(im2col, weights).swapaxes(0, 1).reshape(block_shape)
    return np.moveaxis(result, -1, 1)
