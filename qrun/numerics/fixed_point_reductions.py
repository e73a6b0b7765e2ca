"""The integer mean, pooling and Softmax of TFLite's reference kernels and of CMSIS-NN.

A fixed-point format Qi.f has i integer bits and f fraction bits. These functions hold its values in int64.
"""

from typing import NamedTuple

import numpy as np

from qrun.numerics.dispatch import clamp_max, elementwise_primitive
from qrun.numerics.fixed_point import multiply_q31, round_half_away, shift_right_rounding, split_multiplier
from qrun.numerics.reductions import reduce_max, reduce_sum
from qrun.numerics.shape_ops import take
from qrun.numerics.tensor_like import Array, TensorLike

_INT32_MAX = 2**31 - 1
_DIFFERENCE_FRACTION_BITS = 26
"""Softmax scales the differences from a row's maximum to Q5.26."""
_SUM_INTEGER_BITS = 12
"""Softmax adds the exponentials in Q12.19."""
_OUTPUT_BITS = 8
_OUTPUT_SCALE_TOLERANCE = 1e-3
"""TFLite accepts an output scale of Softmax this close to 1/256, relatively."""

# In Q0.31: exp(-1/8), 1/3, and exp(-1/4), exp(-1/2), ..., exp(-16).
_EXP_OF_MINUS_ONE_EIGHTH = 1895147668
_ONE_THIRD = 715827883
_EXP_OF_POWERS_OF_TWO = (1672461947, 1302514674, 790015084, 290630308, 39332535, 720401, 242)
# In Q2.29: 48/17 and -32/17, the linear estimate of a reciprocal between 1/2 and 1.
_RECIPROCAL_INTERCEPT = 1515870810
_RECIPROCAL_SLOPE = -1010580540
_NEWTON_STEP_COUNT = 3


def compute_mean_multiplier(x_scale: TensorLike, y_scale: TensorLike, count: int) -> tuple[Array, Array]:
    """Return the multiplier and the shift with which TFLite's Mean scales a sum of `count` values.

    It divides the integer multiplier of `x_scale / y_scale` by `count`, and truncates the quotient.
    """
    ratio = np.asarray(x_scale, np.float64) / np.asarray(y_scale, np.float64)
    multiplier, shift = (part.item() for part in split_multiplier(np.asarray(ratio)))
    count = max(count, 1)
    extra_bits = min(count.bit_length() - 1, 32, 31 + shift)
    return np.asarray((multiplier << extra_bits) // count), np.asarray(shift - extra_bits)


@elementwise_primitive
def divide_rounding_away(total: TensorLike, count: TensorLike) -> TensorLike:
    """Return `total / count` as float32, rounded to an integer with ties away from zero."""
    return round_half_away(total.astype(np.float64) / count.astype(np.float64)).astype(np.float32)


class SoftmaxParameters(NamedTuple):
    """The scaling of an input's difference from its row's maximum, and the lowest difference that counts."""

    multiplier: int
    shift: int
    min_difference: int


def is_softmax_supported(x_scale: Array, y_scale: Array, y_zero_point: Array) -> bool:
    """Return whether the targets accept these parameters of one element each. Their output range is fixed."""
    return (
        2.0**-_DIFFERENCE_FRACTION_BITS < x_scale.item() < np.inf
        and abs(y_scale.item() * 2**_OUTPUT_BITS - 1) <= _OUTPUT_SCALE_TOLERANCE
        and y_zero_point.item() == np.iinfo(y_zero_point.dtype).min
    )


def compute_softmax_parameters(x_scale: TensorLike) -> SoftmaxParameters:
    unit = 2**_DIFFERENCE_FRACTION_BITS
    clamped_scale = np.asarray(x_scale, np.float64).clip(1 / unit, _INT32_MAX / unit)
    multiplier, shift = (part.item() for part in split_multiplier(np.asarray(clamped_scale)))
    shift += _DIFFERENCE_FRACTION_BITS
    return SoftmaxParameters(multiplier, shift, -(31 * unit >> shift))


def compute_softmax(rows: TensorLike, x_scale: TensorLike) -> TensorLike:
    """Return the softmax over the last axis of the 8-bit `rows`, as integers in units of 1/256."""
    axes = (rows.ndim - 1,)
    distances = reduce_max(rows, axes).astype(np.int32) - rows.astype(np.int32)
    exponentials = take(_compute_exponential_table(compute_softmax_parameters(x_scale)), distances, 0)
    row_sums = clamp_max(reduce_sum(_convert_to_sum_format(exponentials), axes), _INT32_MAX)
    bit_lengths = _count_bits(row_sums)
    return _normalize_exponential(exponentials, _compute_reciprocal(row_sums, bit_lengths), bit_lengths)


def _compute_exponential_table(parameters: SoftmaxParameters) -> Array:
    """Return `exp(-distance * x_scale)` in Q0.31 for each distance from 0 to 255, as int32."""
    differences = -np.arange(min(256, 1 - parameters.min_difference), dtype=np.int64)
    x = np.asarray(multiply_q31(differences << parameters.shift, parameters.multiplier))
    # x is a multiple of -1/4 plus a remainder in [-1/4, 0), whose exponential is a Taylor series at -1/8.
    quarter = 1 << (_DIFFERENCE_FRACTION_BITS - 2)
    remainder = x % quarter - quarter
    quarter_counts = (remainder - x) // quarter
    offset = (remainder + quarter // 2) << (31 - _DIFFERENCE_FRACTION_BITS)
    square = multiply_q31(offset, offset)
    higher_terms = shift_right_rounding(multiply_q31(square, square), 2) + multiply_q31(square, offset)
    series = offset + shift_right_rounding(multiply_q31(higher_terms, _ONE_THIRD) + square, 1)
    result = multiply_q31(series, _EXP_OF_MINUS_ONE_EIGHTH) + _EXP_OF_MINUS_ONE_EIGHTH
    for bit, factor in enumerate(_EXP_OF_POWERS_OF_TWO):
        result = np.where(quarter_counts >> bit & 1, multiply_q31(result, factor), result)
    return np.pad(np.where(x == 0, _INT32_MAX, result), (0, 256 - len(x))).astype(np.int32)


@elementwise_primitive
def _convert_to_sum_format(exponential: TensorLike) -> TensorLike:
    return shift_right_rounding(exponential, _SUM_INTEGER_BITS).astype(np.int64)


@elementwise_primitive
def _count_bits(x: TensorLike) -> TensorLike:
    """Return the bit length of positive `x`, from the exponent field of its float64 value."""
    return (x.astype(np.float64).view(np.int64) >> 52) - 1022


@elementwise_primitive
def _compute_reciprocal(row_sum: TensorLike, bit_length: TensorLike) -> TensorLike:
    """Return the reciprocal in Q0.31 of `row_sum` normalized to [1, 2), by Newton's method."""
    half_denominator = row_sum << (31 - bit_length)
    estimate = multiply_q31(half_denominator, _RECIPROCAL_SLOPE) + _RECIPROCAL_INTERCEPT
    for _ in range(_NEWTON_STEP_COUNT):
        residual = (1 << 29) - multiply_q31(half_denominator, estimate)
        estimate = estimate + (multiply_q31(estimate, residual) << 2)
    return clamp_max(estimate << 1, _INT32_MAX)


@elementwise_primitive
def _normalize_exponential(
    exponential: TensorLike, reciprocal: TensorLike, bit_length: TensorLike
) -> TensorLike:
    shift = bit_length + (_SUM_INTEGER_BITS - _OUTPUT_BITS - 1)
    return shift_right_rounding(multiply_q31(exponential, reciprocal), shift).astype(np.int32)
