"""The com.microsoft pooling, mean and softmax operators on 8-bit quantized tensors."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Unpack, cast

import numpy as np

from qrun.graph.ir import MICROSOFT, Node
from qrun.kernels.common.quantization import resolve_output_quant_params, resolve_per_tensor_input
from qrun.kernels.common.validation import normalize_axis
from qrun.kernels.common.window_attributes import resolve_window
from qrun.kernels.nn.pooling import MaxPoolAttributes, get_spatial_axes, max_pool
from qrun.kernels.registry import kernel
from qrun.numerics.dispatch import clamp_max, clamp_min, elementwise_primitive
from qrun.numerics.elementary import evaluate_in_float64
from qrun.numerics.matmul_conv import matmul
from qrun.numerics.quantization import dequantize, quantize_ratio, requantize
from qrun.numerics.reductions import reduce_max, reduce_sum
from qrun.numerics.shape_ops import make_index_range, make_size_scalar, move_axis, take
from qrun.numerics.tensor_like import TensorLike
from qrun.numerics.windows import Window, extract_windows

_SOFTMAX_LOG_MARGIN = 5
"""ONNX Runtime keeps the sum of a row's exponentials a factor of exp(5) below the float32 maximum."""


def _compute_quantized_mean(
    x: tuple[TensorLike, TensorLike, TensorLike],
    y_parameters: tuple[TensorLike, TensorLike],
    axes: tuple[int, ...],
) -> TensorLike:
    """Return the quantized mean over `axes`: an exact integer sum that is rounded once.

    `x` holds the quantized values, scale and zero point, and `y_parameters` the output's scale and zero
    point.
    """
    quantized, x_scale, x_zero_point = x
    y_scale, y_zero_point = y_parameters
    element_count = math.prod(quantized.shape[axis] for axis in axes)
    accumulator_dtype = np.int32 if element_count * 255 < 2**31 else np.int64
    accumulator = reduce_sum(
        quantized.astype(accumulator_dtype) - x_zero_point.astype(accumulator_dtype), axes
    )
    return requantize(
        accumulator, x_scale / (y_scale * make_size_scalar(element_count, np.float32)), y_zero_point
    )


@kernel("QLinearGlobalAveragePool", domain=MICROSOFT, traceable=True)
def qlinear_global_average_pool(
    x: TensorLike,
    x_scale: TensorLike,
    x_zero_point: TensorLike | None,
    y_scale: TensorLike,
    y_zero_point: TensorLike | None = None,
    /,
    *,
    channels_last: int = 0,
) -> TensorLike:
    axes = tuple(axis - bool(channels_last) for axis in get_spatial_axes(x))
    y_parameters = resolve_output_quant_params(y_scale, y_zero_point, x.dtype)
    return _compute_quantized_mean(
        resolve_per_tensor_input(x, x_scale, x_zero_point, "X"), y_parameters, axes
    )


@kernel("QLinearReduceMean", domain=MICROSOFT, traceable=True)
def qlinear_reduce_mean(
    x: TensorLike,
    x_scale: TensorLike,
    x_zero_point: TensorLike | None,
    y_scale: TensorLike,
    y_zero_point: TensorLike | None = None,
    /,
    *,
    axes: Sequence[int],
    keepdims: int = 1,
) -> TensorLike:
    y_parameters = resolve_output_quant_params(y_scale, y_zero_point, x.dtype)
    operand = resolve_per_tensor_input(x, x_scale, x_zero_point, "data")
    return reduce_axes(x, axes, keepdims, functools.partial(_compute_quantized_mean, operand, y_parameters))


def reduce_axes(
    x: TensorLike, axes: Sequence[int], keepdims: int, reduce: Callable[[tuple[int, ...]], TensorLike]
) -> TensorLike:
    """Call `reduce` with the normalized `axes` of `x`, by default all. `keepdims` keeps them."""
    reduced_axes = tuple(sorted({normalize_axis(axis, x.ndim, "axes") for axis in axes or range(x.ndim)}))
    mean = reduce(reduced_axes)
    return (
        mean
        if keepdims
        else mean.reshape([size for axis, size in enumerate(x.shape) if axis not in reduced_axes])
    )


def count_unpadded_elements(window: Window, sizes: Sequence[int]) -> TensorLike:
    """Return the number of elements of each window that are not padding, as float32."""
    counts = []
    for axis, (size, output_size) in enumerate(zip(sizes, window.get_output_sizes(sizes), strict=True)):
        starts = make_index_range(output_size) * window.strides[axis] - window.pads[axis][0]
        overlap = clamp_max(starts + window.kernel_shape[axis], make_size_scalar(size, np.int32)) - clamp_min(
            starts, 0
        )
        counts.append(overlap.astype(np.float32)[(slice(None), *[None] * (len(sizes) - 1 - axis))])
    return functools.reduce(operator.mul, counts)


@kernel("QLinearAveragePool", domain=MICROSOFT, traceable=True)
def qlinear_average_pool(
    x: TensorLike,
    x_scale: TensorLike,
    x_zero_point: TensorLike | None,
    y_scale: TensorLike,
    y_zero_point: TensorLike | None = None,
    /,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    channels_last: int = 0,
) -> TensorLike:
    axes = get_spatial_axes(x)
    x = move_axis(x, -1, 1) if channels_last else x
    x, x_scale, x_zero_point = resolve_per_tensor_input(x, x_scale, x_zero_point, "X")
    y_scale, y_zero_point = resolve_output_quant_params(y_scale, y_zero_point, x.dtype)
    window = resolve_window(x.shape, kernel_shape, strides, None, pads, auto_pad, ceil_mode)
    is_padded = any(before or after for before, after in window.pads)
    if not is_padded and tuple(x.shape[2:]) == window.kernel_shape:
        y = _compute_quantized_mean((x, x_scale, x_zero_point), (y_scale, y_zero_point), axes)
    else:
        # ONNX Runtime adds dequantized values in row-major order, which determines how ties round.
        patches = extract_windows(x, window, x_zero_point)
        taps = (
            dequantize(patches[(..., *tap)], x_scale, x_zero_point)
            for tap in np.ndindex(*window.kernel_shape)
        )
        element_count: TensorLike | float = float(math.prod(window.kernel_shape))
        if is_padded and not count_include_pad:
            element_count = count_unpadded_elements(window, x.shape[2:])
        mean = functools.reduce(operator.add, taps) / element_count
        y = quantize_ratio(mean / y_scale + y_zero_point.astype(np.float32), np.zeros((), y_zero_point.dtype))
    return move_axis(y, 1, -1) if channels_last else y


@kernel("NhwcMaxPool", domain=MICROSOFT, traceable=True)
def nhwc_max_pool(x: TensorLike, /, *, node: Node, **attributes: Unpack[MaxPoolAttributes]) -> TensorLike:
    y = max_pool(move_axis(x, -1, 1), node=node, **attributes)
    return move_axis(cast(TensorLike, y), 1, -1)  # This operator has no Indices output.


@kernel("QLinearSoftmax", domain=MICROSOFT, traceable=True)
def qlinear_softmax(
    x: TensorLike,
    x_scale: TensorLike,
    x_zero_point: TensorLike | None,
    y_scale: TensorLike,
    y_zero_point: TensorLike | None = None,
    /,
    *,
    opset: int,
    axis: int = -1,
) -> TensorLike:
    x, x_scale, _ = resolve_per_tensor_input(x, x_scale, x_zero_point, "X")
    y_scale, y_zero_point = resolve_output_quant_params(y_scale, y_zero_point, x.dtype)
    return map_softmax_rows(
        x,
        opset,
        axis,
        y_zero_point.dtype,
        lambda rows: _compute_softmax(rows, x_scale, y_scale, y_zero_point),
    )


def map_softmax_rows(
    x: TensorLike, opset: int, axis: int, dtype: np.dtype, softmax: Callable[[TensorLike], TensorLike]
) -> TensorLike:
    """Apply `softmax`, which normalizes the last axis to `dtype`, along `axis` as `opset` defines it."""
    axis = normalize_axis(axis, x.ndim)
    if not x.size:
        return x.astype(dtype)
    if opset >= 13:
        return move_axis(softmax(move_axis(x, axis, -1)), -1, axis)
    return softmax(x.reshape(*x.shape[:axis], -1)).reshape(x.shape)


def _compute_softmax(
    rows: TensorLike, x_scale: TensorLike, y_scale: TensorLike, y_zero_point: TensorLike
) -> TensorLike:
    row_length = int(rows.shape[-1])
    # ONNX Runtime scales its table of exponentials up as far as the float32 sum of one row allows.
    headroom = evaluate_in_float64(np.log, np.asarray(np.finfo(np.float32).max / np.float32(row_length)))
    scale = np.asarray(x_scale, np.float64)
    shift = max(0.0, float(headroom) - _SOFTMAX_LOG_MARGIN) / scale
    table = np.exp((shift - np.arange(256)) * scale).astype(np.float32)
    exponentials = take(table, reduce_max(rows, (rows.ndim - 1,)).astype(np.int32) - rows.astype(np.int32), 0)
    # Unlike reduce_sum, matmul adds in index order.
    row_sums = matmul(exponentials.reshape(-1, row_length), np.ones((row_length, 1), np.float32))
    level_count = np.floor(1 / y_scale)
    return quantize_ratio(
        _round_probability(exponentials, level_count, row_sums.reshape(*rows.shape[:-1], 1)), y_zero_point
    )


@elementwise_primitive
def _round_probability(exponential: TensorLike, level_count: TensorLike, row_sum: TensorLike) -> TensorLike:
    """Return `exponential * level_count / row_sum`, computed in float64 and rounded to an integer."""
    return np.rint(exponential.astype(np.float64) * level_count / row_sum).astype(np.float32)
