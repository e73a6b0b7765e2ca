"""Cumulative sums and products along an axis, accumulated in index order."""

import numpy as np

from qrun.kernels.common.dtype_promotion import widen_narrow_float
from qrun.kernels.common.validation import as_scalar, normalize_axis
from qrun.kernels.registry import kernel
from qrun.numerics.elementary import evaluate_in_float64
from qrun.numerics.tensor_like import Array


def _accumulate_along_axis(
    operation: np.ufunc, x: Array, axis_tensor: Array, exclusive: int, reverse: int
) -> Array:
    axis = normalize_axis(int(as_scalar(axis_tensor, "axis")), x.ndim)
    order = slice(None, None, -1 if reverse else 1)
    terms = np.moveaxis(widen_narrow_float(x), axis, 0)[order]
    accumulated = operation.accumulate(terms, 0, terms.dtype)
    if exclusive:
        accumulated = np.concatenate([np.full_like(accumulated[:1], operation.identity), accumulated[:-1]])
    return np.moveaxis(accumulated[order], 0, axis).astype(x.dtype, copy=False)


@kernel("CumSum", opsets=(11, None))
def cum_sum(x: Array, axis: Array, /, *, exclusive: int = 0, reverse: int = 0) -> Array:
    return _accumulate_along_axis(np.add, x, axis, exclusive, reverse)


@kernel("CumProd", opsets=(26, None))
def cum_prod(x: Array, axis: Array, /, *, exclusive: int = 0, reverse: int = 0) -> Array:
    return _accumulate_along_axis(np.multiply, x, axis, exclusive, reverse)


@kernel("LogCumSumExp", opsets=(29, None))
def log_cum_sum_exp(x: Array, /, *, axis: int = 0) -> Array:
    return evaluate_in_float64(
        lambda x_float64: np.logaddexp.accumulate(x_float64, normalize_axis(axis, x.ndim)), x
    )
