"""Exact sums of products of 8- and 16-bit integers, beyond 32 bits where necessary.

The integer primitives accumulate in int32, and wrap. Here K is cut into chunks whose sums provably fit int32,
and the chunks are added in int64. A layer that needs only one chunk keeps its int32 accumulator.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qrun.memory.constant_cache import get_cached_transform
from qrun.numerics.matmul_conv import integer_convolve, integer_matmul, split_bytes
from qrun.numerics.shape_ops import narrow_axis
from qrun.numerics.tensor_like import Array, TensorLike
from qrun.numerics.weight_sums import MAX_BYTE_DIFFERENCE
from qrun.numerics.windows import Window

_INT32_MAX = 2**31 - 1
_MAX_16BIT_CHUNKS = 8
"""With more chunks than this, multiplying the high and the low bytes separately is faster."""
_CHUNK_ALIGNMENT = 16
"""Chunks of a multiple of this many channels fill the microkernels' K steps."""


@dataclass(frozen=True)
class _Contraction:
    """`multiply(x, x_zero_point, w, w_zero_point)` sums over `k_axis` of `w` and `tap_count` taps."""

    multiply: Callable[[TensorLike, TensorLike, TensorLike, TensorLike], TensorLike]
    slice_input: Callable[[TensorLike, int, int], TensorLike]
    k_axis: int
    tap_count: int


def matmul_exactly(
    a: TensorLike, a_zero_point: TensorLike, b: TensorLike, b_zero_point: TensorLike, *, headroom: int
) -> TensorLike:
    """Return `integer_matmul` without wrapping: as int32 if it has room for ±`headroom`, else int64."""
    contraction = _Contraction(
        integer_matmul, lambda x, start, count: narrow_axis(x, -1, start, count), -2, 1
    )
    return _accumulate_products(contraction, a, a_zero_point, b, b_zero_point, headroom)


def convolve_exactly(
    x: TensorLike,
    x_zero_point: TensorLike,
    w: TensorLike,
    w_zero_point: TensorLike,
    window: Window,
    group: int,
    *,
    headroom: int,
) -> TensorLike:
    """Return `integer_convolve` without wrapping: as int32 if it has room for ±`headroom`, else int64."""

    def convolve(
        x: TensorLike, x_zero_point: TensorLike, w: TensorLike, w_zero_point: TensorLike
    ) -> TensorLike:
        return integer_convolve(x, x_zero_point, w, w_zero_point, window, group)

    def slice_channels(x: TensorLike, start: int, count: int) -> TensorLike:
        grouped = x.reshape(x.shape[0], group, x.shape[1] // group, *x.shape[2:])
        return narrow_axis(grouped, 2, start, count).reshape(x.shape[0], group * count, *x.shape[2:])

    contraction = _Contraction(convolve, slice_channels, 1, math.prod(window.kernel_shape))
    return _accumulate_products(contraction, x, x_zero_point, w, w_zero_point, headroom)


def _accumulate_products(
    contraction: _Contraction,
    x: TensorLike,
    x_zero_point: TensorLike,
    w: TensorLike,
    w_zero_point: TensorLike,
    headroom: int,
) -> TensorLike:
    if w.itemsize == 2:
        parts = zip(split_bytes(w), split_bytes(w_zero_point), strict=True)
        return _join_bytes(*(_accumulate_products(contraction, x, x_zero_point, *part, 0) for part in parts))
    k = w.shape[contraction.k_axis]
    max_difference = 2 ** (8 * x.itemsize) - 1
    if _select_chunk_size(contraction, w, w_zero_point, (_INT32_MAX - headroom) // max_difference) >= k:
        return contraction.multiply(x, x_zero_point, w, w_zero_point)
    chunk_size = _select_chunk_size(contraction, w, w_zero_point, _INT32_MAX // max_difference)
    if x.itemsize == 2 and chunk_size * _MAX_16BIT_CHUNKS < k:
        parts = zip(split_bytes(x), split_bytes(x_zero_point), strict=True)
        return _join_bytes(*(_accumulate_products(contraction, *part, w, w_zero_point, 0) for part in parts))
    total: TensorLike = np.zeros((), np.int64)
    start = 0
    while start < k or not start:  # Unlike `range`, a comparison keeps a symbolic K symbolic.
        count = min(chunk_size, k - start)
        x_chunk = contraction.slice_input(x, start, count)
        w_chunk = narrow_axis(w, contraction.k_axis, start, count)
        chunk_sum = contraction.multiply(x_chunk, x_zero_point, w_chunk, w_zero_point).astype(np.int64)
        total = total + chunk_sum if start else chunk_sum
        start += max(chunk_size, 1)
    return total


def _join_bytes(high_sum: TensorLike, low_sum: TensorLike) -> TensorLike:
    shifted = high_sum.astype(np.int64) << 8
    return shifted + low_sum.astype(np.int64)


def _select_chunk_size(contraction: _Contraction, w: TensorLike, w_zero_point: TensorLike, limit: int) -> int:
    """Return a number of indices along K whose positive weights, and negative ones, sum to at most `limit`.

    An input differs from its zero point by at most `high` upward and `low` downward, where `high + low` is
    the range of its dtype. So that range times the larger of the two sums bounds the accumulator.
    """
    worst_case_size = max(limit, 0) // (MAX_BYTE_DIFFERENCE * contraction.tap_count)
    if worst_case_size >= w.shape[contraction.k_axis] or not isinstance(w, np.ndarray) or not w.size:
        return worst_case_size
    max_sums = get_cached_transform(_measure_chunks, w, np.asarray(w_zero_point), k_axis=contraction.k_axis)
    return max([worst_case_size, *(size for size, max_sum in max_sums.items() if max_sum <= limit)])


def _measure_chunks(w: Array, w_zero_point: Array, *, k_axis: int) -> dict[int, int]:
    """Map the size of each division of K into a few equal chunks to the largest one-sided sum of a chunk."""
    is_convolution = k_axis == 1
    zero_point = w_zero_point.reshape(-1, *[1] * (w.ndim - 1)) if is_convolution else w_zero_point
    centered = np.subtract(w, zero_point, dtype=np.int16)
    k = w.shape[k_axis]
    # The axes are (output channel, K, tap).
    rows = centered.reshape(len(w), k, -1) if is_convolution else centered.swapaxes(-1, -2)[..., None]
    one_sided_sums = [np.maximum(sign * rows, 0).sum(-1, np.int32) for sign in (1, -1)]
    max_sums = {}
    for chunk_count in range(1, _MAX_16BIT_CHUNKS + 1):
        size = -(-k // chunk_count)
        size += -size % _CHUNK_ALIGNMENT if size > _CHUNK_ALIGNMENT else 0
        starts = np.arange(0, k, size)
        max_sums[size] = max(
            int(np.add.reduceat(sums, starts, -1, np.int64).max()) for sums in one_sided_sums
        )
    return max_sums
