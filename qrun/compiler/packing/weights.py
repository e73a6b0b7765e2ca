"""Pack weights into the order in which the GEMM and depthwise microkernels load them."""

import math
import threading
from collections.abc import Mapping

import numpy as np
import numpy.typing as npt

from qrun.compiler.ir.microkernels import LANE_BYTES
from qrun.compiler.ir.symbolic_shapes import ceil_divide
from qrun.compiler.packing.native_loop import run_in_parts
from qrun.memory.alignment import allocate_aligned
from qrun.numerics.quantization import toggle_signedness
from qrun.numerics.reductions import reduce_sum
from qrun.numerics.shape_ops import make_size_scalar
from qrun.numerics.tensor_like import Array, TensorLike
from qrun.numerics.windows import pad_constant

CACHE_LINE_BYTES = 64
MAX_CACHED_WEIGHT_BYTES = 400_000
"""Larger weights are assumed not to stay in the L2 cache, and are streamed from memory for each row block."""
STREAM_COUNT = 4
"""A core reads this many distant sequential streams from memory faster than a single one."""
_PAGE_BYTES = 4096
_HUGE_PAGE_BYTES = 2 << 20
_SLAB_BYTES = 16 << 20
"""Weights from one page up to a quarter of this size share a slab, so that they can use huge pages."""
_MAX_COPY_BYTES = 8 << 20
"""Python handles Ctrl-C only between NumPy calls, so each copy is limited to this size."""
_slab = threading.local()


def allocate_weights(shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
    """Return an uninitialized, aligned array for weights.

    Large arrays are allocated consecutively on huge pages, which is necessary for full read bandwidth.
    """
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if byte_count < _PAGE_BYTES:
        return allocate_aligned(byte_count, CACHE_LINE_BYTES).view(dtype).reshape(shape)
    if byte_count > _SLAB_BYTES // 4:
        return allocate_aligned(byte_count, _HUGE_PAGE_BYTES).view(dtype).reshape(shape)
    if len(getattr(_slab, "free_memory", ())) < byte_count:
        _slab.free_memory = allocate_aligned(_SLAB_BYTES, _HUGE_PAGE_BYTES)
    memory = _slab.free_memory[:byte_count]
    _slab.free_memory = _slab.free_memory[byte_count + -byte_count % CACHE_LINE_BYTES :]
    return memory.view(dtype).reshape(shape)


def pad_to_multiples(x: TensorLike, multiples: Mapping[int, int]) -> TensorLike:
    """Return `x` zero-padded to a multiple of `multiples[axis]` along each `axis`. Axes are negative."""
    widths = [(0, -size % multiples.get(axis - x.ndim, 1)) for axis, size in enumerate(x.shape)]
    return pad_constant(x, widths, np.zeros((), x.dtype))


def is_constant_zero(zero_point: TensorLike) -> bool:
    return isinstance(zero_point, np.ndarray | np.generic) and not zero_point.any()


def _convert_weights(w: TensorLike, zero_point: TensorLike | None, dtype: np.dtype) -> TensorLike:
    """Return `w` as the microkernel's `dtype`.

    For int16, `zero_point` is subtracted here. For int8, the caller must correct for it in the epilogue.
    """
    if dtype == np.int16 and zero_point is not None:
        widened = w.astype(np.int16)
        return widened if is_constant_zero(zero_point) else widened - zero_point.astype(np.int16)
    return toggle_signedness(w) if w.dtype == np.uint8 else w


def pack_panels(
    w: TensorLike,
    zero_point: TensorLike | None,
    *,
    dtype: np.dtype,
    nr: int,
    k_rank: int,
    overlaps_last_panel: bool,
    thread_count: int,
) -> TensorLike:
    """Return `w` [..., *K, N], where K has `k_rank` axes, packed as `dtype` [..., panels, K steps, nr * kr].

    A K step holds `kr` elements (4 bytes) of the last K axis for each of a panel's `nr` columns. With
    `overlaps_last_panel`, the last panel holds the last `nr` columns instead of padding.
    """
    kr = LANE_BYTES // dtype.itemsize
    batch_rank = w.ndim - 1 - k_rank
    w = _convert_weights(w, zero_point, dtype)
    if overlaps_last_panel:
        w = np.concatenate([w[..., : w.shape[-1] // nr * nr], w[..., -nr:]], axis=-1)
    w = pad_to_multiples(w, {-2: kr, -1: nr})
    panel_count = ceil_divide(w.shape[-1], nr)
    k_step_count = math.prod(w.shape[batch_rank:-1]) // kr
    tiled = w.reshape(*w.shape[:-2], w.shape[-2] // kr, kr, panel_count, nr)
    kr_axis, panel_axis, nr_axis = range(tiled.ndim - 3, tiled.ndim)
    source = tiled.transpose(*range(batch_rank), panel_axis, *range(batch_rank, kr_axis), nr_axis, kr_axis)
    outer_shape = (*w.shape[:batch_rank], panel_count)
    if not isinstance(source, np.ndarray):
        return source.reshape(*outer_shape, k_step_count, nr * kr)
    packed = allocate_weights((*outer_shape, k_step_count, nr * kr), dtype)
    target = packed.reshape(source.shape)
    panels_per_copy = max(1, _MAX_COPY_BYTES * panel_count // max(1, target.nbytes))

    def copy_panels(begin: int, end: int) -> None:
        for start in range(begin, end, panels_per_copy):
            panels = (*[slice(None)] * batch_rank, slice(start, min(start + panels_per_copy, end)))
            if source.strides[-1] == dtype.itemsize:  # NumPy copies slowly along a short axis.
                target[panels].view(np.int32)[..., 0] = source[panels].view(np.int32)[..., 0]
            else:
                for index in range(kr):
                    target[panels][..., index] = source[panels][..., index]

    run_in_parts(copy_panels, panel_count, target.nbytes, thread_count)
    return packed


def compute_column_sums(w: TensorLike, zero_point: TensorLike, *, k_axes: tuple[int, ...]) -> TensorLike:
    """Return the int32 sums of `w - zero_point` over `k_axes`, which keep size 1."""
    sums: TensorLike
    if isinstance(w, np.ndarray):
        sums = np.sum(w, k_axes, np.int32, keepdims=True)
    else:
        sums = reduce_sum(w.astype(np.int32), k_axes)
    return sums - zero_point.astype(np.int32) * make_size_scalar(
        math.prod(w.shape[axis] for axis in k_axes), np.int32
    )


def pack_depthwise(w: Array, zero_point: Array | None, *, dtype: np.dtype, lanes: int) -> Array:
    """Return `w` [channel, height, width] packed as `dtype` [channel / lanes, height / kr, width, lanes, kr].

    `kr` is the number of filter rows whose values fill one 4-byte lane.
    """
    kr = LANE_BYTES // dtype.itemsize
    padded = pad_to_multiples(_convert_weights(w, zero_point, dtype), {-3: lanes, -2: kr})
    source = padded.reshape(-1, lanes, padded.shape[1] // kr, kr, padded.shape[2]).transpose(0, 2, 4, 1, 3)
    packed = allocate_weights(source.shape, source.dtype)
    packed[...] = source
    return packed
