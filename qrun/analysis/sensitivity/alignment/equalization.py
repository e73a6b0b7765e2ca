"""Estimate the per-channel gains that equalization or smoothing applied to a weight before quantization.

A channel with a small gain quantizes to almost only zeros, so a least-squares fit gives it a gain near 0, and
its quantization error vanishes from the ranking. But gains cancel along the path from one layer to the next,
and a channel that is small in one factor is large in another, so the other factors determine it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qrun.analysis.sensitivity.error_metrics import compute_energy
from qrun.numerics.tensor_like import Array

_ITERATION_COUNT = 30
_MAX_RESIDUAL_FRACTION = 0.5
"""Gains that leave more of the difference than this only fit the rounding noise."""
_MIN_GAIN = 1e-9
_MIN_VARIANCE = 1e-10
_MAX_VARIANCE = 1e12
_MAX_RELIABLE_VARIANCE = 0.01
"""Above this relative variance, rounding to zero biases a gain, so its variance understates the error."""
_MAX_SQUARED_DEVIATION = 9
"""Gains cancel if the median channel's product is within three standard deviations of a constant."""


@dataclass(eq=False)
class ChannelGains:
    """An estimated gain for each channel, and its variance relative to its square."""

    values: Array
    variances: Array


@dataclass(eq=False)
class GainFit:
    """The gains of `original` for each index of axis 0, and for each group and index of axis 1."""

    original: Array
    group_count: int
    axis_gains: tuple[ChannelGains, ChannelGains]

    def compute_values(self) -> Array:
        rows, columns = (gains.values.reshape(self.group_count, -1) for gains in self.axis_gains)
        gains = (rows[:, :, None] * columns[:, None, :]).reshape(self.original.shape[:2])
        return (self.original * gains.reshape(gains.shape + (1,) * (self.original.ndim - 2))).astype(
            self.original.dtype
        )


def fit_channel_gains(original: Array, dequantized: Array, group_count: int) -> GainFit | None:
    """Return the gains per index of axes 0 and 1 with which `original` best approximates `dequantized`.

    Axis 0 consists of `group_count` groups, each with its own gains along axis 1. Return None if such gains
    do not explain the difference between the two tensors.
    """
    if original.ndim < 2 or not original.size or len(original) % group_count:
        return None
    shape = (group_count, len(original) // group_count, original.shape[1], -1)
    source, target = original.reshape(shape), dequantized.reshape(shape)
    products, energies = (np.multiply(source, x, dtype=np.float64).sum(-1) for x in (target, source))

    def solve_gains(other_gains: Array, axis: int) -> Array:
        numerator = np.sum(products * other_gains, axis, keepdims=True)
        denominator = np.sum(energies * other_gains**2, axis, keepdims=True)
        return np.divide(numerator, denominator, out=np.ones_like(numerator), where=denominator > 0)

    row_gains = column_gains = np.ones(())
    for _ in range(_ITERATION_COUNT):  # Alternating least squares. The columns get each group's common gain.
        column_gains = solve_gains(row_gains, 1)
        row_gains = solve_gains(column_gains, 2)
    fitted = source * (row_gains * column_gains)[..., None]
    residuals = np.square(target - fitted)
    if not residuals.sum() < _MAX_RESIDUAL_FRACTION * compute_energy(dequantized - original):
        return None

    def describe_gains(gains: Array, axis: int) -> ChannelGains:
        energy = np.square(fitted).sum((axis, 3))
        variances = np.divide(
            residuals.mean((axis, 3)), energy, out=np.full_like(energy, np.inf), where=energy > 0
        )
        return ChannelGains(gains.ravel(), variances.ravel())

    return GainFit(original, group_count, (describe_gains(row_gains, 2), describe_gains(column_gains, 1)))


def cancel_gains(factors: Sequence[ChannelGains]) -> bool:
    """Correct `factors` so that their product is the same for all channels, if it is so within their errors.

    Each factor takes a part of the correction in proportion to its variance. Return whether they cancel.
    """
    if len({factor.values.size for factor in factors}) > 1:
        return False
    logarithms = np.log([np.maximum(np.abs(factor.values), _MIN_GAIN) for factor in factors])
    variances = np.clip([factor.variances for factor in factors], _MIN_VARIANCE, _MAX_VARIANCE)
    is_reliable = (variances <= _MAX_RELIABLE_VARIANCE).all(0)
    if not is_reliable.any():
        return False
    total_variances = variances.sum(0)
    deviations = logarithms.sum(0)
    deviations -= np.average(deviations[is_reliable], weights=1 / total_variances[is_reliable])
    if not np.median((deviations**2 / total_variances)[is_reliable]) <= _MAX_SQUARED_DEVIATION:
        return False
    for factor, logarithm, variance in zip(factors, logarithms, variances, strict=True):
        factor.values = np.exp(logarithm - deviations * variance / total_variances)
        factor.variances = variance * (1 - variance / total_variances)
    return True
