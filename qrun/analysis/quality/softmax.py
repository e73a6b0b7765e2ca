"""Softmax terms in float64, with the same bits on every machine.

The last bit of NumPy's `exp` and `log` depends on the CPU and the C library, and the functions of
`qrun.numerics` have float32 precision, which is too little for a KL divergence of 1e-6. These functions use
only correctly rounded operations, and have a relative error below 1e-11.
"""

import functools
from dataclasses import dataclass

import numpy as np

from qrun.numerics.tensor_like import Array

_TABLE_STEPS_PER_UNIT = 256
_EXP_OF_MINUS_ONE_STEP = 0.9961013694701175  # exp(-1 / 256)
_MIN_EXPONENT = -80  # exp(-80) is 2e-35, which no sum that contains exp(0) can represent.
_LN2 = 0.6931471805599453


@dataclass(frozen=True)
class SoftmaxTerms:
    """The softmax of each row is `weights / total`, and its logarithm is `shifted - log_total`."""

    shifted: Array
    weights: Array
    total: Array
    log_total: Array


def compute_softmax_terms(logits: Array) -> SoftmaxTerms:
    """Return the terms of the softmax over the last axis. A row with NaN or +inf has a NaN `total`."""
    shifted = logits.astype(np.float64, order="C")
    with np.errstate(invalid="ignore"):
        shifted -= shifted.max(axis=-1, keepdims=True)
        weights = _compute_exp(shifted)
        total = weights.sum(axis=-1)
        return SoftmaxTerms(shifted, weights, total, _compute_log(total))


@functools.cache
def _build_exp_table() -> Array:
    """Return exp(-index / 256) for each index. The last entry, for `_MIN_EXPONENT` and below, is 0."""
    factors = np.full(-_MIN_EXPONENT * _TABLE_STEPS_PER_UNIT + 1, _EXP_OF_MINUS_ONE_STEP)
    factors[0] = 1.0
    factors[-1] = 0.0
    return np.cumprod(factors)


def _compute_exp(x: Array) -> Array:
    """Return exp(x) for non-positive float64 `x`: a table entry times a cubic in the remainder."""
    remainder = np.maximum(x, _MIN_EXPONENT)
    remainder *= -_TABLE_STEPS_PER_UNIT
    steps = np.rint(remainder)
    remainder -= steps
    result = remainder * (-1 / (6 * _TABLE_STEPS_PER_UNIT**3))
    for coefficient in (1 / (2 * _TABLE_STEPS_PER_UNIT**2), -1 / _TABLE_STEPS_PER_UNIT):
        result += coefficient
        result *= remainder
    result += 1.0
    result *= _build_exp_table().take(steps.astype(np.intp), mode="clip")  # NaN gives an arbitrary index.
    return result


def _compute_log(x: Array) -> Array:
    """Return log(x) for positive float64 `x`, from the series of 2 * atanh((m - 1) / (m + 1))."""
    half_mantissa, exponent = np.frexp(x)
    ratio = (half_mantissa - 0.5) / (half_mantissa + 0.5)
    square = ratio * ratio
    # For a large vocabulary `x` has one element, and scalar arithmetic is much faster than array calls.
    square = square.flat[0] if square.size == 1 else square
    series = 0.0 * square
    for degree in range(31, 0, -2):
        series = series * square + 2 / degree
    return series * ratio + (exponent - 1) * _LN2
