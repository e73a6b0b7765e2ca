"""Reductions whose result depends on neither the vector width nor the thread count.

`axes` must be sorted and non-negative. The reduced axes remain in the result, with size 1.
"""

import math

import numpy as np

from qrun.numerics.dispatch import primitive
from qrun.numerics.shape_ops import make_size_scalar
from qrun.numerics.tensor_like import TensorLike

SUM_LANES = 16
"""The number of partial sums in `reduce_sum`. It fixes the summation order, and so the output bits."""


@primitive
def reduce_sum(x: TensorLike, axes: tuple[int, ...]) -> TensorLike:
    """Return the sum in the dtype of `x`: float32, float64, or an integer dtype, which wraps on overflow.

    In row-major order over `axes`, element i is added to lane i % 16, and each lane starts at +0. The upper
    half of the lanes is then added to the lower half until one lane remains.
    """
    x = np.asarray(x)
    if x.dtype.kind != "f":
        return np.asarray(np.sum(x, axes, x.dtype, keepdims=True))
    output_shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    row_count = math.prod(output_shape)
    term_count = math.prod(x.shape[axis] for axis in axes)
    rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(row_count, term_count)
    terms_per_lane = -(-term_count // SUM_LANES)
    if term_count % SUM_LANES:
        rows = np.concatenate([rows, np.zeros((row_count, -term_count % SUM_LANES), x.dtype)], axis=1)
    terms = np.ascontiguousarray(rows).reshape(row_count, terms_per_lane, SUM_LANES)
    # NumPy adds in index order along every axis but the contiguous one, where it adds pairwise.
    lanes = np.add.reduce(terms, axis=1, initial=0)
    while lanes.shape[1] > 1:
        half = lanes.shape[1] // 2
        lanes = lanes[:, :half] + lanes[:, half:]
    return lanes.reshape(output_shape)


def reduce_mean(x: TensorLike, axes: tuple[int, ...]) -> TensorLike:
    """Return the `reduce_sum` of float `x`, divided by the number of reduced elements."""
    return reduce_sum(x, axes) / make_size_scalar(math.prod(x.shape[axis] for axis in axes), x.dtype)


def get_dtype_limits(dtype: np.dtype) -> tuple[float, float]:
    """Return the minimum and maximum values of `dtype`, which are infinite for a float dtype."""
    if dtype.kind == "b":
        return False, True
    return (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


@primitive
def reduce_max(x: TensorLike, axes: tuple[int, ...]) -> TensorLike:
    """Return the maximum, ignoring NaN. A zero result is +0, and empty axes give the dtype's minimum."""
    return _reduce_extremum(np.fmax, x, axes, get_dtype_limits(x.dtype)[0])


@primitive
def reduce_min(x: TensorLike, axes: tuple[int, ...]) -> TensorLike:
    """Return the minimum, ignoring NaN. A zero result is +0, and empty axes give the dtype's maximum."""
    return _reduce_extremum(np.fmin, x, axes, get_dtype_limits(x.dtype)[1])


def _reduce_extremum(ufunc: np.ufunc, x: TensorLike, axes: tuple[int, ...], initial: float) -> TensorLike:
    result = ufunc.reduce(x, axes, keepdims=True, initial=initial)
    return np.asarray(result + 0.0 if x.dtype.kind == "f" else result)  # Adding +0 turns -0 into +0.


@primitive
def reduce_range(x: TensorLike) -> tuple[TensorLike, TensorLike]:
    """Return the scalars `min(0, min(x))` and `max(0, max(x))` for float32 `x`, ignoring NaN."""
    axes = tuple(range(x.ndim))
    low = _reduce_extremum(np.fmin, x, axes, 0.0)
    high = _reduce_extremum(np.fmax, x, axes, 0.0)
    return low.reshape(()), high.reshape(())
