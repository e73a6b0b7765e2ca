"""Compute scales and zero points, in the conventions that the input model follows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qrun.analysis.sensitivity.qdq.quantization_grid import QuantizedTensor
from qrun.dtype_limits import get_float_limits, get_integer_limits
from qrun.numerics.tensor_like import Array
from qrun.passes import quantizers as descriptions

_MIN_SCALE = 2.0**-40
"""The scale of an all-zero channel. The product of two such scales is still a normal float32."""
_REDUCED_RANGE_LIMIT = 64


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """Restrictions that every quantizer of a model observes, presumably because its target requires them."""

    symmetric_activations: bool
    """Whether every zero point is the middle of its dtype or, for values of one sign, the minimum."""
    power_of_two_scales: bool
    reduced_weight_range: bool
    """Whether 8-bit weights use only 7 bits, which keeps x86 kernels without VNNI from saturating."""


def get_midpoint(dtype: np.dtype) -> int:
    """Return the zero point of symmetric quantization to `dtype`."""
    limits = get_integer_limits(dtype)
    return int(limits.min + limits.max + 1) // 2


def infer_conventions(
    activations: Sequence[descriptions.QuantizedTensor], weights: Sequence[QuantizedTensor]
) -> Conventions:
    scales = [*(x.scale for x in activations), *(tensor.params.scale for tensor in weights)]
    magnitudes = [
        np.abs(tensor.quantized.astype(np.int16) - get_midpoint(tensor.quantized.dtype)).max()
        for tensor in weights
        if tensor.params.bits == 8
    ]
    return Conventions(
        symmetric_activations=all(
            int(x.zero_point.item()) in (get_midpoint(x.dtype), x.minimum) for x in activations
        ),
        power_of_two_scales=all(np.all(np.frexp(scale)[0] == 0.5) for scale in scales),
        reduced_weight_range=bool(magnitudes and max(magnitudes) <= _REDUCED_RANGE_LIMIT),
    )


@dataclass(frozen=True, kw_only=True)
class IntegerFormat:
    """The integers that a tensor is stored as, and the restrictions on its scale and zero point."""

    dtype: np.dtype
    is_symmetric: bool
    is_power_of_two: bool = False
    is_reduced: bool = False

    @property
    def limits(self) -> tuple[int, int]:
        midpoint = get_midpoint(self.dtype)
        if self.is_reduced:
            return midpoint - _REDUCED_RANGE_LIMIT, midpoint + _REDUCED_RANGE_LIMIT
        limits = get_integer_limits(self.dtype)
        return int(limits.min), int(limits.max)

    def widen(self) -> IntegerFormat:
        """Return the format with the same signedness and 8 bits or, if this one has 8, with 16."""
        limits = get_integer_limits(self.dtype)
        return replace(self, dtype=np.dtype(f"{'i' if limits.min else 'u'}{1 if limits.bits < 8 else 2}"))

    def compute_parameters(
        self,
        low: Array,
        high: Array,
        min_scale: Array | float = 0.0,
        scale_dtype: np.dtype | type = np.float32,
    ) -> tuple[Array, Array]:
        """Return the scales and zero points that represent each range from `low` to `high`, and zero."""
        low = np.minimum(low, 0, dtype=np.float64)
        high = np.maximum(high, 0, dtype=np.float64)
        lowest, highest = self.limits
        midpoint = get_midpoint(self.dtype)
        if self.is_symmetric:
            scale = np.maximum(-low, high) / (highest - midpoint)
        else:
            scale = (high - low) / (highest - lowest)
        smallest = max(_MIN_SCALE, float(get_float_limits(scale_dtype).smallest_subnormal))
        scale = np.maximum(scale, np.maximum(min_scale, smallest))
        if self.is_power_of_two:
            mantissa, exponent = np.frexp(scale)
            scale = np.ldexp(1.0, exponent - (mantissa == 0.5))
        scale = np.asarray(scale).astype(scale_dtype)
        if self.is_symmetric:
            zero_point = np.full(scale.shape, midpoint)
        else:
            zero_point = np.clip(np.rint(lowest - low / scale.astype(np.float64)), lowest, highest)
        return scale, np.asarray(zero_point).astype(np.int32).astype(self.dtype)

    def round_values(self, values: Array, scale: Array, zero_point: Array) -> Array:
        """Return `values` quantized with `scale` and `zero_point`, which broadcast against them."""
        levels = np.rint(values.astype(np.float32, copy=False) / scale.astype(np.float32))
        levels = np.clip(levels + zero_point.astype(np.float32), *self.limits)
        return np.asarray(levels).astype(np.int32).astype(self.dtype, order="C")


def compute_group_ranges(values: Array, group_indices: Array, group_count: int) -> tuple[Array, Array]:
    """Return the minimum and maximum of each group of `values`, extended to include zero."""
    indices = group_indices.reshape((1,) * (values.ndim - group_indices.ndim) + group_indices.shape)
    shared_axes = tuple(axis for axis, size in enumerate(indices.shape) if size == 1)
    low, high = np.zeros((2, group_count), np.float32)
    for function, result in ((np.minimum, low), (np.maximum, high)):
        partial = function.reduce(values.astype(np.float32, copy=False), shared_axes)
        function.at(result, indices.ravel(), np.ravel(partial))
    return low, high
