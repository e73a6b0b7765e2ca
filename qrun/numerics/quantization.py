"""The rounding rules of quantization, dequantization and requantization."""

import functools

import numpy as np

from qrun.dtype_limits import get_integer_limits
from qrun.numerics.dispatch import clamp, elementwise_primitive, fma, primitive
from qrun.numerics.reductions import reduce_range
from qrun.numerics.tensor_like import TensorLike, TypedOperand

UINT8 = np.dtype(np.uint8)

type QuantizedTensor = tuple[TensorLike, TensorLike, TensorLike]
"""Quantized values, their scale and their zero point."""


@functools.cache
def _get_saturation_limits(dtype: np.dtype) -> tuple[np.float32, np.float32]:
    return np.float32(get_integer_limits(dtype).min), np.float32(get_integer_limits(dtype).max)


@elementwise_primitive
def round_and_saturate(x: TensorLike, zero_point: TypedOperand, *, dtype: np.dtype) -> TensorLike:
    """Return `rint(x) + zero_point`, saturated to an integer `dtype` of up to 16 bits.

    NaN becomes the minimum of `dtype`.
    """
    low, high = _get_saturation_limits(dtype)
    # Round before adding zero_point: ties go to even, so an odd zero_point would shift every tie by 1.
    rounded = np.rint(x) + zero_point.astype(np.float32)
    if isinstance(rounded, np.ndarray) and not np.isnan(rounded).any():
        saturated = rounded.clip(low, high, out=rounded)
    else:
        saturated = np.fmin(np.fmax(rounded, low), high)
    return (saturated if dtype == UINT8 else saturated.astype(np.int32)).astype(dtype)


@primitive
def toggle_signedness(quantized: TypedOperand) -> TensorLike:
    """Return int8 `quantized` plus 128 as uint8, or uint8 `quantized` minus 128 as int8."""
    array = np.asarray(quantized)
    return np.asarray(array.view(np.uint8) ^ 128).view(np.int8 if array.dtype == np.uint8 else np.uint8)


def convert_to_int8(quantized: TensorLike) -> TensorLike:
    """Return 8-bit `quantized` values or zero points as int8, which subtracts 128 from uint8."""
    return quantized if quantized.dtype == np.int8 else toggle_signedness(quantized)


def quantize_ratio(x: TensorLike, zero_point: TypedOperand) -> TensorLike:
    """Apply `round_and_saturate` to float32 `x`, which is already divided by the scale.

    The result has the dtype of `zero_point`.
    """
    if zero_point.dtype == np.int8:
        # The native backend stores uint8, the activation dtype of its GEMM microkernels. A consumer that
        # needs uint8 toggles the signedness again, and the two toggles cancel in the trace.
        return toggle_signedness(round_and_saturate(x, toggle_signedness(zero_point), dtype=UINT8))
    return round_and_saturate(x, zero_point, dtype=zero_point.dtype)


def quantize(x: TensorLike, scale: TensorLike, zero_point: TensorLike) -> TensorLike:
    """Quantize float32 `x` to the dtype of `zero_point`."""
    # Multiplying by the reciprocal of `scale` would round some ties differently.
    return quantize_ratio(x / scale, zero_point)


@elementwise_primitive
def dequantize(quantized: TensorLike, scale: TensorLike, zero_point: TensorLike) -> TensorLike:
    """Return `(quantized - zero_point) * scale` in float32, for integer `quantized` and float32 `scale`."""
    difference_dtype = np.float32 if quantized.dtype in (np.uint8, np.int8, np.uint16, np.int16) else np.int32
    difference = quantized.astype(difference_dtype) - zero_point.astype(difference_dtype)
    return (difference if difference_dtype is np.float32 else difference.astype(np.float32)) * scale


def requantize(accumulator: TensorLike, multiplier: TensorLike, zero_point: TensorLike) -> TensorLike:
    """Scale int32 `accumulator` by `multiplier`, and quantize it to the dtype of `zero_point`."""
    # The product is float32, as in ONNX Runtime. A float64 product sometimes gives a result 1 LSB away.
    return quantize_ratio(accumulator.astype(np.float32) * multiplier, zero_point)


def quantize_dynamically(x: TensorLike) -> QuantizedTensor:
    """Quantize float32 `x` to uint8, with a scale and zero point that cover its range and zero."""
    low, high = reduce_range(x)
    scale = _compute_dynamic_scale(low, high)
    zero_point = _compute_dynamic_zero_point(low, scale)
    return quantize(x, scale, zero_point), scale, zero_point


@elementwise_primitive
def _compute_dynamic_scale(low: TensorLike, high: TensorLike) -> TensorLike:
    return np.where(high == low, 1.0, (high - low) / 255.0)


@elementwise_primitive
def _compute_dynamic_zero_point(low: TensorLike, scale: TensorLike) -> TensorLike:
    return round_and_saturate(clamp(0.0 - low / scale, 0.0, 255.0), np.uint8(0), dtype=UINT8)


def add_quantized(
    a: QuantizedTensor, b: QuantizedTensor, y_scale: TensorLike, y_zero_point: TensorLike
) -> TensorLike:
    """Return the quantized sum of `a` and `b`, in the operation order of ONNX Runtime's x86 QLinearAdd."""
    a_quantized, a_scale, a_zero_point = a
    b_quantized, b_scale, b_zero_point = b
    a_ratio = a_scale / y_scale
    b_ratio = b_scale / y_scale
    offset = y_zero_point.astype(np.float32) - fma(
        a_ratio, a_zero_point.astype(np.float32), b_ratio * b_zero_point.astype(np.float32)
    )
    weighted_sum = _compute_weighted_sum(a_quantized, a_ratio, b_quantized, b_ratio, offset)
    return quantize_ratio(weighted_sum, np.zeros((), y_zero_point.dtype))


@elementwise_primitive
def _compute_weighted_sum(
    a: TensorLike, a_ratio: TensorLike, b: TensorLike, b_ratio: TensorLike, offset: TensorLike
) -> TensorLike:
    return fma(a.astype(np.float32), a_ratio, fma(b.astype(np.float32), b_ratio, offset))


def multiply_quantized(
    a: QuantizedTensor, b: QuantizedTensor, y_scale: TensorLike, y_zero_point: TensorLike
) -> TensorLike:
    """Return the quantized product of `a` and `b`. The zero point is added before rounding, not after."""
    a_quantized, a_scale, a_zero_point = a
    b_quantized, b_scale, b_zero_point = b
    a_difference = a_quantized.astype(np.float32) - a_zero_point.astype(np.float32)
    b_difference = b_quantized.astype(np.float32) - b_zero_point.astype(np.float32)
    scaled_product = a_difference * b_difference * (a_scale * b_scale / y_scale)
    return quantize_ratio(scaled_product + y_zero_point.astype(np.float32), np.zeros((), y_zero_point.dtype))
