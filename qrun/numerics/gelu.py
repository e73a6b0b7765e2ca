"""Gelu, computed from the tail probability of the normal distribution."""

import math

import numpy as np

from qrun.numerics.dispatch import clamp_max, clamp_min, elementwise_primitive, fma
from qrun.numerics.tensor_like import TensorLike

_TAIL_COEFFICIENTS = (
    2.2458484e-07,
    -2.179484e-06,
    1.3757021e-05,
    3.27159e-05,
    5.4445314e-05,
    0.0032692533,
    0.021142818,
    0.049867243,
    1.0,
)
"""A minimax fit of erfc(t / √2) ** (-1/16). It is increasing, and its 16th power overflows before t = 20."""


@elementwise_primitive
def erf_gelu(x: TensorLike) -> TensorLike:
    """Return `x * (1 + erf(x / √2)) / 2`, avoiding that formula's cancellation for negative `x`."""
    if x.dtype == np.float64:
        return x * 0.5 * np.vectorize(math.erfc, otypes=[np.float64])(x * -math.sqrt(0.5))
    magnitude = clamp_max(np.abs(x), 20.0)
    inverse_tail = fma(magnitude, _TAIL_COEFFICIENTS[0], _TAIL_COEFFICIENTS[1])
    for coefficient in _TAIL_COEFFICIENTS[2:]:
        inverse_tail = fma(magnitude, inverse_tail, coefficient)
    for _ in range(4):
        inverse_tail = inverse_tail * inverse_tail
    return clamp_min(x, 0.0) - magnitude * 0.5 / inverse_tail
