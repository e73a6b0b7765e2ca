"""Rescaling of integers by a 31-bit multiplier and a shift, as in TFLite and CMSIS-NN.

Each `scale_*` function takes integers `x` and a float64 `real_multiplier` that broadcasts against them, and
returns the rounded product. `x` may be a traced tensor.
"""

from typing import cast

import numpy as np

from qrun.errors import KernelError
from qrun.numerics.dispatch import elementwise_primitive
from qrun.numerics.tensor_like import Array, TensorLike


@elementwise_primitive
def round_half_away[Tensor: TensorLike](x: Tensor) -> Tensor:
    """Round `x` to the nearest integer, with ties away from zero."""
    # floor(x + 0.5) would round the largest value below 0.5 up.
    truncated = np.trunc(x)
    fraction = x - truncated
    return cast(
        Tensor, np.where(fraction >= 0.5, truncated + 1, np.where(fraction <= -0.5, truncated - 1, truncated))
    )


def split_multiplier(real_multiplier: Array) -> tuple[Array, Array]:
    """Return int64 `multiplier` and `shift` such that real_multiplier ≈ multiplier * 2**(shift - 31).

    A positive `shift` is a left shift.
    """
    if not np.all(np.abs(real_multiplier) < 2.0**29):
        raise KernelError(
            f"the scales give the multiplier {np.max(np.abs(real_multiplier)):g}, "
            "which has no fixed-point form.",
            "Use finite scales and a larger output scale, so that the multiplier is below 2**29.",
        )
    fraction, exponent = np.frexp(real_multiplier)
    multiplier = round_half_away(fraction * 2.0**31).astype(np.int64)
    carry = multiplier == 1 << 31
    multiplier = np.where(carry, 1 << 30, multiplier)
    shift = exponent.astype(np.int64) + carry
    return np.where(shift < -31, 0, multiplier), np.where(shift < -31, 0, shift)


def multiply_q31(a: TensorLike, b: TensorLike | int) -> TensorLike:
    """Return `a * b / 2**31` in int64, with ties rounded up."""
    return (a.astype(np.int64) * b + (1 << 30)) >> 31


def shift_right_rounding(x: TensorLike, shift: TensorLike | int, *, ties_up: bool = False) -> TensorLike:
    """Return `x / 2**shift` in the dtype of `x`, with ties away from zero unless `ties_up` is set."""
    # Adding half of the divisor first could overflow.
    mask = ~(-1 << shift)
    remainder = x & mask
    if not ties_up:
        remainder = remainder - (x < 0).astype(x.dtype)
    return (x >> shift) + (remainder > mask >> 1).astype(x.dtype)


@elementwise_primitive
def _multiply_and_shift(
    x: TensorLike, multiplier: TensorLike, right_shift: TensorLike, *, ties_up: bool
) -> TensorLike:
    high_product = multiply_q31(x, multiplier).astype(x.dtype)
    return shift_right_rounding(high_product, right_shift, ties_up=ties_up)


def apply_multiplier(x: TensorLike, multiplier: Array, shift: Array, *, ties_up: bool = False) -> TensorLike:
    """Return `x * multiplier * 2**(shift - 31)`, rounded after the product and again after the shift."""
    if np.any(shift > 0):  # The target runtimes shift left in a 32-bit register, which wraps.
        x = x.astype(np.int32) << np.maximum(shift, 0).astype(np.int32)
    right_shift = np.maximum(-shift, 0).astype(np.int32)
    return _multiply_and_shift(x, multiplier.astype(np.int32), right_shift, ties_up=ties_up)


def scale_rounding_twice(x: TensorLike, real_multiplier: Array) -> TensorLike:
    """Rescale as gemmlowp does: the product rounds ties up, and the shift rounds them away from zero."""
    return apply_multiplier(x, *split_multiplier(real_multiplier))


def scale_rounding_twice_up(x: TensorLike, real_multiplier: Array) -> TensorLike:
    """Rescale as ruy does: both the product and the right shift round ties up."""
    return apply_multiplier(x, *split_multiplier(real_multiplier), ties_up=True)


@elementwise_primitive
def _multiply_rounding_once(
    x: TensorLike, multiplier: TensorLike, total_shift: TensorLike, *, dtype: np.dtype
) -> TensorLike:
    product = x.astype(np.int64) * multiplier
    return ((product + (1 << (total_shift - 1))) >> total_shift).astype(dtype)


def scale_rounding_once(x: TensorLike, real_multiplier: Array) -> TensorLike:
    """Rescale with a single right shift of the 64-bit product, which rounds ties up."""
    multiplier, shift = split_multiplier(real_multiplier)
    dtype = np.dtype(np.int64) if np.any(shift > 0) else x.dtype
    return _multiply_rounding_once(x, multiplier.astype(np.int32), 31 - shift, dtype=dtype)


@elementwise_primitive
def _multiply_in_float64(x: TensorLike, multiplier_bits: TensorLike) -> TensorLike:
    return round_half_away(x.astype(np.float64) * multiplier_bits.view(np.float64)).astype(np.float32)


def scale_in_float64(x: TensorLike, real_multiplier: Array) -> TensorLike:
    """Rescale as TFLite's reference FullyConnected does, which multiplies by `real_multiplier` in float64.

    The result is float32, which is exact wherever a quantized output does not saturate.
    """
    split_multiplier(real_multiplier)  # Rejects the multipliers that the other functions reject.
    # A trace has no float64 tensors, so the multiplier is passed as its bits.
    return _multiply_in_float64(x, real_multiplier.view(np.int64))
