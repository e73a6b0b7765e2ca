"""Emitters that replace primitives of `qrun.numerics` with faster instructions that give the same bits."""

import inspect
from collections.abc import Callable
from typing import cast

import numpy as np

from qrun.jit import intrinsics
from qrun.jit.vector import Vector
from qrun.numerics.dispatch import (
    ROUNDING_CONSTANT,
    elementwise_primitive,
    fma,
    scale_by_power_of_two,
    select_slow_path,
)
from qrun.numerics.quantization import round_and_saturate, toggle_signedness
from qrun.numerics.tensor_like import TensorLike


@elementwise_primitive
def round_and_saturate_specialized(
    x: TensorLike, zero_point: TensorLike, *, dtype: np.dtype, is_bounded: bool, has_zero_point: bool
) -> TensorLike:
    """Return `round_and_saturate(x, zero_point, dtype=dtype)`, with facts that let its emitter omit work.

    `is_bounded` means that `x` is within ±2**30. Without `has_zero_point`, `zero_point` is known to be 0.
    """
    return round_and_saturate(x, zero_point, dtype=dtype)


def _emit_toggle_signedness(x: Vector) -> Vector:
    """Emit the toggle, and preserve any shortcut that converts `x` to float32."""
    result = (x.view(np.uint8) ^ 128).view(np.int8 if x.dtype == np.uint8 else np.uint8)
    if (emit_as_float := x.emit_as_float) is not None:
        result.emit_as_float = lambda offset: emit_as_float(offset + (-128 if x.dtype == np.uint8 else 128))
    return result


def _emit_round_and_saturate(
    x: Vector,
    zero_point: Vector | float,
    *,
    dtype: np.dtype,
    is_bounded: bool = False,
    has_zero_point: bool = True,
) -> Vector:
    """Emit a conversion to uint8 with x86's saturating pack instructions, or else the portable definition."""
    if dtype in (np.uint16, np.int16):
        return _emit_round_to_16_bits(x, zero_point, dtype)
    if not (dtype == np.uint8 and x.lanes and x.fn.isa.has_feature("avx2")):
        return inspect.unwrap(round_and_saturate)(x, zero_point, dtype=dtype)
    typed_zero_point = x.fn.unify_operands([zero_point], [dtype])[0]
    quantized = intrinsics.round_to_uint8(x, typed_zero_point if has_zero_point else None, small=is_bounded)

    def emit_as_float(offset: int) -> Vector:
        """Emit `quantized + offset` as float32 without packing to bytes, for a fused residual addition."""
        lower_bound = 0.0 - typed_zero_point.astype(np.float32)
        clamped = (lower_bound + 255.0).splat(x.lanes).min(lower_bound.splat(x.lanes).max(x))
        return clamped + ROUNDING_CONSTANT - (lower_bound + (ROUNDING_CONSTANT - offset))

    quantized.emit_as_float = emit_as_float
    return quantized


def _emit_round_to_16_bits(x: Vector, zero_point: Vector | float, dtype: np.dtype) -> Vector:
    """Emit the conversion so that a fused DequantizeLinear reuses the rounded floats."""
    fn = x.fn
    limits = np.iinfo(dtype)
    x, float_zero_point, low, high = fn.unify_operands(
        [x, zero_point, limits.min, limits.max], [np.float32] * 4
    )
    rounded = cast(Vector, np.rint(x)) + float_zero_point
    saturated = high.min(low.max(rounded))  # `max` skips NaN, which therefore becomes the minimum.
    quantized = saturated.astype(np.int32).astype(dtype)
    quantized.emit_as_float = lambda offset: saturated + float(offset) if offset else saturated
    return quantized


def _emit_scale_by_power_of_two(x: Vector, exponent: Vector) -> Vector:
    if x.fn.isa.has_feature("avx512f") and x.lanes and exponent.lanes:
        return intrinsics.scale_by_exponent(x, exponent)
    return inspect.unwrap(scale_by_power_of_two)(x, exponent)


def _emit_slow_path(
    value: Vector, where: Vector, x: Vector, *, slow_path: Callable[[Vector], Vector]
) -> Vector:
    """Emit `np.where(where, slow_path(x), value)`, and skip `slow_path` if no lane needs it."""
    fn = value.fn
    result = fn.make_variable(value)
    with fn.if_then(fn.reduce_any(where), likely=False):
        result.value = fn.select(where, slow_path(x), value)
    return result.value


PRIMITIVE_OVERRIDES: dict[Callable[..., object], Callable[..., Vector]] = {
    fma: intrinsics.fused_multiply_add,
    toggle_signedness: _emit_toggle_signedness,
    select_slow_path: _emit_slow_path,
    round_and_saturate_specialized: _emit_round_and_saturate,
    round_and_saturate: _emit_round_and_saturate,
    scale_by_power_of_two: _emit_scale_by_power_of_two,
}
