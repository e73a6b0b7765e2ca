"""Record a convolution as a depthwise loop, an implicit GEMM or a Winograd convolution."""

import math
from collections.abc import Sequence

import numpy as np

from qrun.compiler.ir.contractions import Depthwise, Winograd
from qrun.compiler.ir.microkernels import LANE_BYTES, GemmMicrokernel, get_microkernels
from qrun.compiler.ir.symbolic_shapes import IntLike, ceil_divide, get_size_hint
from qrun.compiler.ir.traced_tensor import TracedTensor
from qrun.compiler.lowering.gemm import (
    FLOAT32,
    INT32,
    build_gemm,
    get_accumulator_dtype,
    has_k_tail,
    require_contiguous,
)
from qrun.compiler.lowering.zero_points import (
    convert_activations,
)
from qrun.compiler.packing.filters import interleave_filter_channels, make_block_diagonal
from qrun.compiler.packing.weights import pack_depthwise
from qrun.compiler.packing.winograd import WINOGRAD_OUTPUT_TILE_SIZE, WINOGRAD_POSITION_COUNT, pack_winograd
from qrun.jit.isa import Isa
from qrun.memory.constant_cache import get_cached_transform
from qrun.numerics.shape_ops import move_axis
from qrun.numerics.tensor_like import Array, TensorLike, TypedOperand
from qrun.numerics.windows import Window, extract_windows, pad_constant

_MIN_SKIPPED_PADDING = 0.25
"""If this fraction of the taps is padding, as in a dilated convolution, the microkernel skips them."""
_MIN_WINOGRAD_CHANNELS = 32
"""With fewer input or output channels, the transforms cost more than Winograd saves."""
_MIN_WINOGRAD_SPEEDUP = 1.4
"""The reduction in multiply instructions that offsets the input and output transforms."""
_MAX_WINOGRAD_CHANNEL_PAIRS = 256 * 256
_MAX_CACHED_CHANNEL_PAIRS = 128 * 128
"""Limits on input channels times output channels: for Winograd, and for its weights to stay in cache."""
_MIN_CACHED_WEIGHT_REUSE = 12
_MIN_STREAMED_WEIGHT_REUSE = 32
"""The tiles that must share each Winograd weight. Weights outside the cache load at memory bandwidth."""


def can_use_depthwise(w: TensorLike, group: int) -> bool:
    """Return whether `w` is a constant with one 1-D or 2-D filter for each of `group` channels."""
    return isinstance(w, np.ndarray) and group > 1 and w.shape[:2] == (group, 1) and w.ndim <= 4


def _compute_output_shape(x: TensorLike, w: TensorLike, window: Window) -> tuple[int, ...]:
    return (x.shape[0], w.shape[0], *window.get_output_sizes(x.shape[2:]))


def _pad_spatial_axes(x: TracedTensor, window: Window, fill: TypedOperand) -> TracedTensor:
    return x.trace.as_tensor(pad_constant(x, ((0, 0), (0, 0), *window.pads), fill))


def _expand_to_2d(values: Sequence[int]) -> tuple[int, int]:
    """Return a 1-D or 2-D window attribute as (height, width)."""
    height, width = (1, *values)[-2:]
    return height, width


def build_depthwise(
    x: TracedTensor,
    fill: TypedOperand,
    w: TensorLike,
    w_zero_point: TensorLike | None,
    window: Window,
    weight_dtype: np.dtype,
) -> TracedTensor:
    """Return a `Depthwise` of `x` padded with `fill`. `w_zero_point` broadcasts against `w`."""
    trace = x.trace
    channel_count = w.shape[0]
    depthwise = Depthwise(
        vector_axis=1,
        kernel_shape=_expand_to_2d(window.kernel_shape),
        strides=_expand_to_2d(window.strides),
        dilations=_expand_to_2d(window.dilations),
    )
    packed = get_cached_transform(
        pack_depthwise,
        w.reshape(channel_count, *depthwise.kernel_shape),
        None if w_zero_point is None else w_zero_point.reshape(-1, 1, 1),
        dtype=weight_dtype,
        lanes=trace.isa.lanes,
    )
    padded = _pad_spatial_axes(x, window, fill)
    padded = require_contiguous(padded, 1, allow_overread=channel_count % trace.isa.lanes != 0)
    shape = _compute_output_shape(x, w, window)
    operands = (padded, trace.as_tensor(packed))
    return TracedTensor(trace, depthwise, operands, shape, get_accumulator_dtype(weight_dtype))


def build_implicit_gemm(
    x: TracedTensor,
    fill: TensorLike,
    w: TensorLike,
    w_zero_point: TensorLike | None,
    window: Window,
    group: int,
    microkernel: GemmMicrokernel,
) -> TracedTensor:
    """Return the `Gemm` over the patches of `x` padded with `fill`, which is its zero point.

    `w_zero_point` broadcasts against `w`.
    """
    trace = x.trace
    spatial_rank = len(window.kernel_shape)
    shape = _compute_output_shape(x, w, window)
    padded = _pad_spatial_axes(x, window, fill)
    weight_dtype = microkernel.weight_dtype
    # An image has too few channels to fill a K step, so it stays planar and K steps run along its width.
    is_planar = (
        weight_dtype != FLOAT32
        and window.dilations[-1] == 1
        and window.kernel_shape[-1] > 1
        and x.shape[1] < LANE_BYTES
    )
    if is_planar and group == 1 and _saves_k_steps_interleaved(w, weight_dtype):
        padded, w, window = _interleave_channels(padded, w, window)
    group_channels = w.shape[1]
    if weight_dtype != FLOAT32 or x.shape[1] > 4:  # A float image is read in any layout, which saves a copy.
        inner_k = window.kernel_shape[-1] if is_planar else group_channels
        allow_overread = has_k_tail(inner_k, microkernel)
        padded = require_contiguous(padded, -1 if is_planar else 1, allow_overread=allow_overread)
    unpadded_window = Window(window.kernel_shape, window.strides, window.dilations, ((0, 0),) * spatial_rank)
    patches = extract_windows(padded, unpadded_window, fill)
    patches = patches.reshape(shape[0], group, group_channels, *patches.shape[2:])
    patches = move_axis(patches, 2, 2 + spatial_rank if is_planar else -1)

    def to_gemm_axes(weights: TensorLike) -> TensorLike:
        """Return [filters, channels, *kernel_shape] as [1, group, *ones, *K, N], with K as in `patches`."""
        grouped = weights.reshape(
            1,
            -1 if weights.shape[0] == 1 else group,
            *[1] * spatial_rank,
            max(1, weights.shape[0] // group),
            *weights.shape[1:],
        )
        columns_last = move_axis(grouped, 2 + spatial_rank, -1)
        return columns_last if is_planar else move_axis(columns_last, 2 + spatial_rank, -2)

    w_zero_point = None if w_zero_point is None else to_gemm_axes(w_zero_point)
    return build_gemm(
        trace.as_tensor(patches),
        fill,
        to_gemm_axes(w),
        w_zero_point,
        shape=shape,
        vector_axis=1,
        microkernel=microkernel,
        skips_zeros=microkernel.is_bounded and _estimate_padding_fraction(x, window) > _MIN_SKIPPED_PADDING,
    )


def _saves_k_steps_interleaved(w: TensorLike, weight_dtype: np.dtype) -> bool:
    """Return whether a row of the constant filters `w` takes fewer K steps with its channels interleaved."""
    kr = LANE_BYTES // weight_dtype.itemsize
    channel_count = w.shape[1]
    width = w.shape[-1]
    return isinstance(w, np.ndarray) and (
        ceil_divide(channel_count * width, kr) < channel_count * ceil_divide(width, kr)
    )


def _interleave_channels(
    padded: TracedTensor, w: TensorLike, window: Window
) -> tuple[TracedTensor, Array, Window]:
    """Return the operands of the same convolution with one channel, in which the channels alternate."""
    channel_count = w.shape[1]
    pixels = require_contiguous(padded, 1, dense=True, allow_overread=True)
    rows = move_axis(pixels, 1, -1).reshape(
        padded.shape[0], 1, *padded.shape[2:-1], padded.shape[-1] * channel_count
    )
    filters = get_cached_transform(interleave_filter_channels, w)
    strides = (*window.strides[:-1], window.strides[-1] * channel_count)
    return (
        padded.trace.as_tensor(rows),
        filters,
        Window(filters.shape[2:], strides, window.dilations, window.pads),
    )


def _estimate_padding_fraction(x: TracedTensor, window: Window) -> float:
    """Return about which fraction of the taps of `window` falls into the padding of `x`."""
    axes = zip(map(get_size_hint, x.shape[2:]), window.kernel_shape, window.pads, strict=True)
    # A border tap misses the input at as many positions as it is from the center.
    return 1 - math.prod(
        max(1 / tap_count, 1 - sum(map(get_size_hint, pads)) / tap_count / max(1, size))
        for size, tap_count, pads in axes
    )


def merge_groups(isa: Isa, w: TensorLike, w_zero_point: TensorLike, group: int) -> tuple[TensorLike, int]:
    """Return integer filters and a group count with the same result, whose groups fill a register.

    `w_zero_point` broadcasts against `w`.
    """
    if not isinstance(w, np.ndarray) or can_use_depthwise(w, group):
        return w, group
    max_factor = isa.lanes * group // max(1, len(w))
    factor = max((count for count in range(2, max_factor + 1) if group % count == 0), default=1)
    if factor == 1:
        return w, group
    return get_cached_transform(
        make_block_diagonal, w, w_zero_point, group=group, factor=factor
    ), group // factor


def build_winograd(
    x: TracedTensor, x_zero_point: TensorLike, w: TensorLike, w_zero_point: TensorLike, window: Window
) -> TracedTensor | None:
    """Return a `Winograd` of `x` as uint8, or None if it would be slower than a GEMM or could overflow."""
    trace = x.trace
    shape = _compute_output_shape(x, w, window)
    if not isinstance(w, np.ndarray) or not should_use_winograd(trace.isa, shape, w, window):
        return None
    tile_shape = get_microkernels(trace.isa).int16.select_tile_shape(trace.isa, w.shape[0])
    packed = get_cached_transform(
        pack_winograd, w, w_zero_point, nr=tile_shape.panel_registers * trace.isa.lanes
    )
    if packed is None:
        return None
    x, x_zero_point = convert_activations(x, x_zero_point, np.uint8)
    padded = require_contiguous(_pad_spatial_axes(x, window, x_zero_point), 1, allow_overread=True)
    winograd = Winograd(vector_axis=1, tile_shape=tile_shape, thread_count=trace.thread_count)
    return TracedTensor(trace, winograd, (padded, trace.as_tensor(packed)), shape, INT32)


def should_use_winograd(isa: Isa, output_shape: Sequence[IntLike], w: Array, window: Window) -> bool:
    """Return whether Winograd applies to this convolution and is estimated to be faster than a GEMM.

    It multiplies int16 values, at half the rate of 8-bit ones, and its weights take eight times the memory.
    """
    if (window.kernel_shape, window.strides, window.dilations) != ((3, 3), (1, 1), (1, 1)):
        return False
    batch_size, _, height, width = map(get_size_hint, output_shape)
    tile_size = WINOGRAD_OUTPUT_TILE_SIZE
    if min(w.shape[:2]) < _MIN_WINOGRAD_CHANNELS or min(height, width) < tile_size:
        return False
    tile_count = ceil_divide(height, tile_size) * ceil_divide(width, tile_size)
    has_int8 = get_microkernels(isa).int8 is not None
    speedup = height * width * 9 / (tile_count * WINOGRAD_POSITION_COUNT * (2 if has_int8 else 1))
    channel_pairs = w.shape[0] * w.shape[1]
    # Without 8-bit dot products the GEMM is slower too, so a quarter of the reuse is enough.
    weight_reuse = tile_count * batch_size * (1 if has_int8 else 4)
    is_cached = channel_pairs <= _MAX_CACHED_CHANNEL_PAIRS
    return (
        channel_pairs <= _MAX_WINOGRAD_CHANNEL_PAIRS
        and weight_reuse >= (_MIN_CACHED_WEIGHT_REUSE if is_cached else _MIN_STREAMED_WEIGHT_REUSE)
        and speedup > _MIN_WINOGRAD_SPEEDUP
        # These comparisons record guards: the generated code needs at least one full tile.
        and output_shape[2] >= tile_size
        and output_shape[3] >= tile_size
    )
