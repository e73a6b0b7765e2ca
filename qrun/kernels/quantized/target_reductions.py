"""Kernels that emulate the mean, average pooling and Softmax of TFLite and CMSIS-NN.

As on the targets, the pools and Softmax ignore the output's scale. The pass that selects these kernels
checks that the scale fits.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from qrun.kernels.common.quantization import resolve_output_quant_params, resolve_per_tensor_input
from qrun.kernels.common.window_attributes import resolve_window
from qrun.kernels.nn.pooling import get_spatial_axes
from qrun.kernels.quantized.qlinear_reductions import count_unpadded_elements, map_softmax_rows, reduce_axes
from qrun.kernels.quantized.target_emulation import TARGET_DOMAIN
from qrun.kernels.registry import kernel
from qrun.numerics.fixed_point import apply_multiplier
from qrun.numerics.fixed_point_reductions import (
    compute_mean_multiplier,
    compute_softmax,
    divide_rounding_away,
)
from qrun.numerics.quantization import QuantizedTensor, convert_to_int8
from qrun.numerics.reductions import reduce_sum
from qrun.numerics.shape_ops import make_size_scalar, move_axis
from qrun.numerics.target_arithmetic import TARGETS, add_zero_point_and_saturate, subtract_zero_point
from qrun.numerics.tensor_like import TensorLike
from qrun.numerics.windows import extract_windows

type _OutputParameters = tuple[TensorLike, TensorLike]


def _resolve_operands(
    x: TensorLike,
    x_scale: TensorLike,
    x_zero_point: TensorLike | None,
    y_scale: TensorLike,
    y_zero_point: TensorLike | None = None,
) -> tuple[QuantizedTensor, _OutputParameters]:
    return (
        resolve_per_tensor_input(x, x_scale, x_zero_point, "X"),
        resolve_output_quant_params(y_scale, y_zero_point, x.dtype),
    )


def _compute_mean(x: QuantizedTensor, y_parameters: _OutputParameters, axes: tuple[int, ...]) -> TensorLike:
    quantized, x_scale, x_zero_point = x
    y_scale, y_zero_point = y_parameters
    count = int(math.prod(quantized.shape[axis] for axis in axes))
    total = reduce_sum(subtract_zero_point(quantized, x_zero_point), axes)
    mean = apply_multiplier(total, *compute_mean_multiplier(x_scale, y_scale, count))
    return add_zero_point_and_saturate(mean, y_zero_point)


def _divide_int8_sum(total: TensorLike, count: TensorLike, dtype: np.dtype) -> TensorLike:
    """Return the average of int8 values as `dtype`. uint8 holds them with an offset of 128."""
    offset = np.array(128 if dtype == np.uint8 else 0, dtype)
    return add_zero_point_and_saturate(divide_rounding_away(total, count), offset)


@kernel("QLinearReduceMean", domain=TARGET_DOMAIN, traceable=True)
def reduce_mean(*inputs: TensorLike, target: str, axes: Sequence[int], keepdims: int = 1) -> TensorLike:
    x, y_parameters = _resolve_operands(*inputs)
    return reduce_axes(x[0], axes, keepdims, functools.partial(_compute_mean, x, y_parameters))


@kernel("QLinearGlobalAveragePool", domain=TARGET_DOMAIN, traceable=True)
def global_average_pool(*inputs: TensorLike, target: str, channels_last: int = 0) -> TensorLike:
    x, y_parameters = _resolve_operands(*inputs)
    quantized = x[0]
    axes = tuple(axis - bool(channels_last) for axis in get_spatial_axes(quantized))
    if TARGETS[target].has_mean:
        return _compute_mean(x, y_parameters, axes)
    count = make_size_scalar(math.prod(quantized.shape[axis] for axis in axes), np.int32)
    total = reduce_sum(convert_to_int8(quantized).astype(np.int32), axes)
    return _divide_int8_sum(total, count, y_parameters[1].dtype)


@kernel("QLinearAveragePool", domain=TARGET_DOMAIN, traceable=True)
def average_pool(
    *inputs: TensorLike,
    target: str,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    channels_last: int = 0,
) -> TensorLike:
    """Average the stored int8 values. With `count_include_pad`, they are first padded with the zero point."""
    (x, _, x_zero_point), (_, y_zero_point) = _resolve_operands(*inputs)
    get_spatial_axes(x)  # Rejects an input without spatial axes.
    x = convert_to_int8(move_axis(x, -1, 1) if channels_last else x)
    window = resolve_window(x.shape, kernel_shape, strides, None, pads, auto_pad, ceil_mode)
    fill = convert_to_int8(x_zero_point) if count_include_pad else np.int8(0)
    patches = extract_windows(x, window, fill)
    total = reduce_sum(patches.astype(np.int32), tuple(range(x.ndim, patches.ndim)))
    count: TensorLike = np.array(math.prod(window.kernel_shape), np.float32)
    if not count_include_pad and any(before or after for before, after in window.pads):
        count = count_unpadded_elements(window, x.shape[2:])
    y = _divide_int8_sum(total.reshape(patches.shape[: x.ndim]), count, y_zero_point.dtype)
    return move_axis(y, 1, -1) if channels_last else y


@kernel("QLinearSoftmax", domain=TARGET_DOMAIN, traceable=True)
def softmax(*inputs: TensorLike, target: str, opset: int, axis: int = -1) -> TensorLike:
    (x, x_scale, _), (_, y_zero_point) = _resolve_operands(*inputs)

    def normalize_rows(rows: TensorLike) -> TensorLike:
        return add_zero_point_and_saturate(compute_softmax(rows, x_scale), y_zero_point)

    return map_softmax_rows(x, opset, axis, y_zero_point.dtype, normalize_rows)
