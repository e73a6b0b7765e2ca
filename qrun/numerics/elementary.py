"""Elementary functions as fixed sequences of IEEE operations.

The float32 coefficients are minimax fits of the relative error, listed from the highest degree down. Each
`*_PARTS` tuple holds float32 values whose sum approximates a constant. Each function takes float32 or
float64. float64 inputs use the C library, whose last bit may depend on the platform.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from qrun.numerics.dispatch import (
    ROUNDING_CONSTANT,
    clamp,
    clamp_min,
    elementwise_primitive,
    fma,
    scale_by_power_of_two,
    select_slow_path,
)
from qrun.numerics.tensor_like import Array, TensorLike

_EXP_COEFFICIENTS = (0.0013814619, 0.008368715, 0.04166839, 0.16666521, 0.49999994, 1.0, 1.0)
_LN2_PARTS = (0.6931472, -1.9046542e-09)
_ERF_NUMERATOR = (2.0500818e-06, 0.00028488415, 0.003765668, 0.05274888, 0.19040762, 1.1283791)
_ERF_DENOMINATOR = (3.8091734e-05, 0.0011625484, 0.014969318, 0.11410959, 0.5020771, 1.0)
_TANH_NUMERATOR = (1.3319018e-08, 2.0583439e-05, 0.0034940317, 0.13379715, 1.0)
_TANH_DENOMINATOR = (7.761996e-07, 0.00032830884, 0.025871063, 0.4671303, 1.0)
_LOGISTIC_NUMERATOR = (
    4.37031012579801e-11,
    1.15627324459942e-7,
    6.08574864600143e-5,
    8.51377133304701e-3,
    0.248287947061529,
)
_LOGISTIC_DENOMINATOR = (
    6.10247389755681e-13,
    5.76102136993427e-9,
    6.2910678501704e-6,
    1.70198817374094e-3,
    0.116817656904453,
    0.99315192102318,
)
_SINE_COEFFICIENTS = (2.6040236e-06, -0.00019808847, 0.008333056, -0.1666666)
_PI_PARTS = (3.1415927, -8.742278e-08, -3.430249e-15)
_INVERSE_PI_DIGITS = (0x517CC1B, 0x727220A, 0x94FE13A, 0xBE8FA9A, 0x6EE06DB, 0x14ACC9E, 0x21C820F)
"""1/π in base 2**28, so that each digit times a float32 is exact in float64."""
_MAX_FAST_REDUCTION_ARGUMENT = 8192.0
"""Above this magnitude, range reduction with `_PI_PARTS` in float32 is too inaccurate."""


def evaluate_in_float64(function: Callable[..., Array], *operands: Array) -> Array:
    """Evaluate `function` on NumPy arrays in float64, and round once to the first operand's dtype."""
    return np.asarray(function(*(np.asarray(x, np.float64) for x in operands))).astype(operands[0].dtype)


def _evaluate_polynomial(x: TensorLike, coefficients: Sequence[float]) -> TensorLike:
    """Evaluate the polynomial at `x` by Horner's method, with fused multiply-adds."""
    result = fma(x, coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        result = fma(result, x, coefficient)
    return result


def _evaluate_odd_rational(
    x: TensorLike, numerator: Sequence[float], denominator: Sequence[float]
) -> TensorLike:
    """Return `x * P(x**2) / Q(x**2)`, for the coefficients `numerator` of P and `denominator` of Q."""
    square = x * x
    return _evaluate_polynomial(square, numerator) * x / _evaluate_polynomial(square, denominator)


@elementwise_primitive
def exp(x: TensorLike) -> TensorLike:
    if x.dtype == np.float64:
        return np.exp(x)
    x = clamp(x, -104.0, 89.0)
    # Adding and subtracting `ROUNDING_CONSTANT` rounds to the nearest integer.
    exponent = fma(x, 1 / math.log(2), ROUNDING_CONSTANT) - ROUNDING_CONSTANT
    remainder = fma(exponent, -_LN2_PARTS[1], fma(exponent, -_LN2_PARTS[0], x))
    return scale_by_power_of_two(_evaluate_polynomial(remainder, _EXP_COEFFICIENTS), exponent)


@elementwise_primitive
def erf(x: TensorLike) -> TensorLike:
    if x.dtype == np.float64:
        return np.vectorize(math.erf, otypes=[np.float64])(x)
    return clamp(_evaluate_odd_rational(clamp(x, -4.0, 4.0), _ERF_NUMERATOR, _ERF_DENOMINATOR), -1.0, 1.0)


@elementwise_primitive
def tanh(x: TensorLike) -> TensorLike:
    if x.dtype == np.float64:
        return np.tanh(x)
    return clamp(_evaluate_odd_rational(clamp(x, -9.5, 9.5), _TANH_NUMERATOR, _TANH_DENOMINATOR), -1.0, 1.0)


@elementwise_primitive
def sigmoid(x: TensorLike) -> TensorLike:
    """Evaluate ONNX Runtime's rational approximation, on which the lookup tables of QLinearSigmoid depend."""
    if x.dtype == np.float64:
        return 1 / (1 + np.exp(-x))
    return clamp_min(
        _evaluate_odd_rational(clamp(x, -18.0, 18.0), _LOGISTIC_NUMERATOR, _LOGISTIC_DENOMINATOR) + 0.5, 0.0
    )


@elementwise_primitive
def sin(x: TensorLike) -> TensorLike:
    return np.sin(x) if x.dtype == np.float64 else _compute_shifted_sine(x, 0.0)


@elementwise_primitive
def cos(x: TensorLike) -> TensorLike:
    return np.cos(x) if x.dtype == np.float64 else _compute_shifted_sine(x, 0.5)


def _compute_shifted_sine(x: TensorLike, half_turns: float) -> TensorLike:
    """Return sin(x + half_turns * π) for float32 `x`."""
    rounded = fma(x, 1 / math.pi, half_turns) + ROUNDING_CONSTANT
    multiple = half_turns - (rounded - ROUNDING_CONSTANT)
    angle = x
    for part in _PI_PARTS:
        angle = fma(multiple, part, angle)
    # The last bit of `rounded` is the parity of the subtracted multiple of π. An odd one negates the sine.
    angle = (angle.view(np.int32) ^ (rounded.view(np.int32) << 31)).view(np.float32)
    angle = select_slow_path(
        angle,
        np.abs(x) > _MAX_FAST_REDUCTION_ARGUMENT,
        x,
        slow_path=lambda large_x: _reduce_large_angle(large_x, half_turns),
    )
    square = angle * angle
    return fma(_evaluate_polynomial(square, _SINE_COEFFICIENTS) * square, angle, angle)


def _reduce_large_angle(x: TensorLike, half_turns: float) -> TensorLike:
    """Return the angle in [-π/2, π/2] that has the same sine as `x + half_turns * π`, for any finite `x`."""
    x_float64 = x.astype(np.float64)
    terms = (x_float64 * math.ldexp(digit, -28 * index) for index, digit in enumerate(_INVERSE_PI_DIGITS, 1))
    terms_modulo_2 = (term - 2.0 * np.rint(term * 0.5) for term in terms)
    pi_multiple = next(terms_modulo_2) + half_turns
    for term in terms_modulo_2:
        pi_multiple = term + pi_multiple
    rounded = np.rint(pi_multiple)
    sign = 1.0 - 2.0 * np.abs(rounded - 2.0 * np.rint(rounded * 0.5))
    return ((pi_multiple - rounded) * sign * math.pi).astype(np.float32)


@elementwise_primitive
def log(x: TensorLike) -> TensorLike:
    if x.dtype == np.float64:
        return np.log(x)
    return _compute_logarithm(x.astype(np.float64), x.astype(np.float64) - 1.0)


@elementwise_primitive
def log1p(x: TensorLike) -> TensorLike:
    if x.dtype == np.float64:
        return np.log1p(x)
    return _compute_logarithm(x.astype(np.float64) + 1.0, x.astype(np.float64))


def _compute_logarithm(x: TensorLike, x_minus_one: TensorLike) -> TensorLike:
    """Return the float32 logarithm of float64 `x`. `x_minus_one` preserves the precision of `x` near 1.

    With x = m * 2**exponent and m in [√0.5, √2), log(m) is the series of 2 * atanh((m - 1) / (m + 1)).
    """
    exponent = (x.view(np.int64) - np.float64(math.sqrt(0.5)).view(np.int64)) >> 52
    mantissa = (x.view(np.int64) - (exponent << 52)).view(np.float64)
    mantissa_minus_one = np.where(exponent == 0, x_minus_one, mantissa - 1.0)
    ratio = mantissa_minus_one / (mantissa_minus_one + 2.0)
    square = ratio * ratio
    series: TensorLike | float = 2 / 15
    for degree in range(13, 0, -2):
        series = series * square + 2 / degree
    log_mantissa = series * ratio
    exponent_term = exponent.astype(np.int32).astype(np.float64) * math.log(2)
    result = np.where(exponent == 0, log_mantissa, exponent_term + log_mantissa)
    special_result = np.where(x == 0.0, -math.inf, np.where(x < 0.0, math.nan, x))
    return np.where((x > 0.0) & (x < math.inf), result, special_result).astype(np.float32)
