"""The tolerance within which a dumped tensor matches its expected value."""

from dataclasses import dataclass

import numpy as np

from qrun.analysis.metrics import compute_integer_errors
from qrun.graph.dtypes import is_float, is_integer
from qrun.numerics.tensor_like import Array

_DEFAULT_ATOL_FRACTION = 1e-5
"""The default `atol`, as a fraction of the largest magnitude in the expected tensor."""
_MASK_MAGNITUDE = 1e30
"""Magnitudes from this value up represent infinity, and do not count toward `atol`."""
_MAX_MASKED_VALUE = -9000
"""Additive masks are -10000 or lower. If they counted toward `atol`, it would exceed the unmasked values."""
_MIN_SAMPLED_SIZE = 1 << 14
_SAMPLE_STRIDE = 61
"""A prime, so that the sample covers every channel and position of a tensor with the usual sizes."""


@dataclass(frozen=True)
class DumpTolerance:
    """Integers may differ by `max_lsb`, and floats by `atol + rtol * |expected|`.

    If `atol` is None, it is a fraction of the tensor's largest magnitude, because a sum that cancels keeps
    the absolute error of its terms.
    """

    max_lsb: int = 0
    rtol: float = 1e-3
    atol: float | None = None

    def compute_mismatch_mask(self, device: Array, expected: Array) -> Array:
        """Return a boolean mask of the elements of `device` that are outside the tolerance."""
        if not (is_float(expected.dtype) or is_float(device.dtype) or self.max_lsb):
            return np.asarray(device != expected)
        if is_integer(expected.dtype) and device.dtype == expected.dtype:
            return compute_integer_errors(device, expected) > self.max_lsb
        if not is_float(expected.dtype):
            # `max_lsb` does not apply to booleans, whose values all lie within 1 of each other.
            max_lsb = 0 if expected.dtype == np.bool_ else self.max_lsb
            return ~(np.abs(device.astype(np.float64) - expected.astype(np.float64)) <= max_lsb)
        # Floats of at most 8 bits are quantized values, so a large element must not hide a 1 LSB error.
        atol = self.atol or 0.0 if expected.itemsize == 1 else self.atol
        expected = expected.astype(np.float64)
        if atol is None:
            magnitudes = np.abs(expected)
            is_unmasked = (magnitudes < _MASK_MAGNITUDE) & (expected > _MAX_MASKED_VALUE)
            atol = _DEFAULT_ATOL_FRACTION * magnitudes.max(initial=0, where=is_unmasked)
        return ~np.isclose(device.astype(np.float64), expected, self.rtol, atol, equal_nan=True)

    def is_match(self, device: Array, expected: Array) -> bool:
        """Return whether the shapes are equal and every element is within the tolerance."""
        if device.shape != expected.shape:
            return False
        # Most candidates of a search are wrong, which a sample shows. The default atol needs every element.
        if expected.size > _MIN_SAMPLED_SIZE and (self.atol is not None or not is_float(expected.dtype)):
            samples = device.flat[::_SAMPLE_STRIDE], expected.flat[::_SAMPLE_STRIDE]
            if self.compute_mismatch_mask(*samples).any():
                return False
        return np.array_equal(device, expected) or not self.compute_mismatch_mask(device, expected).any()
