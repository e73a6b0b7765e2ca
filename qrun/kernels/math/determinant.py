"""Det, by Gaussian elimination with partial pivoting in float64."""

import math

import numpy as np

from qrun.errors import KernelError
from qrun.kernels.registry import kernel
from qrun.numerics.tensor_like import Array


@kernel("Det", opsets=(11, None))
def det(x: Array, /) -> Array:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise KernelError(f"the input has shape {list(x.shape)}.", "Give it two last axes of equal size.")
    submatrices = x.astype(np.float64).reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    batch_indices = np.arange(len(submatrices))
    # The product of the pivots is held as fraction * 2**exponent, so that no partial product overflows.
    fraction = np.ones(len(submatrices))
    exponent = np.zeros(len(submatrices), np.int32)
    for _ in range(x.shape[-1]):
        pivot_index = np.abs(submatrices[:, :, 0]).argmax(1)
        pivot_row = submatrices[batch_indices, pivot_index]
        submatrices[batch_indices, pivot_index] = submatrices[:, 0]
        pivot = pivot_row[:, 0]
        fraction, shift = np.frexp(fraction * np.where(pivot_index == 0, pivot, -pivot))
        exponent += shift
        factors = submatrices[:, 1:, :1] / np.where(pivot == 0, 1, pivot)[:, None, None]
        submatrices = submatrices[:, 1:, 1:] - factors * pivot_row[:, None, 1:]
    return np.ldexp(fraction, exponent).reshape(x.shape[:-2]).astype(x.dtype)
