"""The Reduce family, ArgMax and ArgMin."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from qrun.errors import KernelError
from qrun.graph.dtypes import is_float
from qrun.kernels.common.arguments import to_int_list
from qrun.kernels.common.dtype_promotion import convert_dtype, to_float, widen_narrow_float
from qrun.kernels.common.validation import normalize_axis
from qrun.kernels.registry import kernel
from qrun.numerics.elementary import evaluate_in_float64, exp
from qrun.numerics.reductions import reduce_max, reduce_mean, reduce_min, reduce_sum
from qrun.numerics.tensor_like import Array, TensorLike

type Axes = tuple[int, ...]
type Reduction = Callable[[TensorLike, Axes], TensorLike]
"""A function that reduces over sorted, non-negative axes and keeps each of them with size 1."""


def _propagate_nan(reduction: Reduction) -> Reduction:
    """Return a variant of `reduction` whose result is NaN wherever a reduced element is NaN."""

    def reduce_with_nan(x: TensorLike, axes: Axes) -> TensorLike:
        if not is_float(x.dtype):
            return reduction(x, axes)
        return np.where(reduce_max((x != x).astype(np.float32), axes) > 0, np.nan, reduction(x, axes))

    return reduce_with_nan


def lp_norm(x: TensorLike, axes: Axes, p: float) -> TensorLike:
    """Return the `p`-norm of `x` over `axes`. Unless `p` is 1, `x` must be float32 or float64."""
    if p <= 0:
        raise KernelError(f"p is {p}.", "Set it to 1 or more.")
    if p == 1:
        return reduce_sum(np.abs(x), axes)
    if p == 2:
        return np.sqrt(reduce_sum(x * x, axes))
    return evaluate_in_float64(
        lambda x_float64: np.asarray(reduce_sum(np.abs(x_float64) ** p, axes)) ** (1 / p), np.asarray(x)
    )


def _reduce_product(x: TensorLike, axes: Axes) -> Array:
    """Return the product over `axes` in row-major order, which `np.prod` does not guarantee."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if not x.size:
        return np.ones(shape, x.dtype)
    rows = np.moveaxis(np.asarray(x), axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
    return np.cumprod(rows, 1, x.dtype)[:, -1].reshape(shape)


def _reduce_log_sum_exp(x: TensorLike, axes: Axes) -> TensorLike:
    x = to_float(x)
    maximum = np.asarray(reduce_max(x, axes))
    shift = np.where(np.isfinite(maximum), maximum, 0)
    return evaluate_in_float64(np.log, np.asarray(reduce_sum(exp(x - shift), axes))) + shift


def _make_reduce_kernel(reduction: Reduction) -> Callable[..., TensorLike]:
    """Return the kernel of a Reduce operator, which takes its axes as an input or as an attribute."""

    def run_reduction(
        x: TensorLike,
        axes_input: TensorLike | None = None,
        /,
        *,
        axes: Sequence[int] | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> TensorLike:
        requested = to_int_list(axes if axes_input is None else axes_input, "axes")
        if not requested and not noop_with_empty_axes:
            requested = list(range(x.ndim))
        reduced_axes = tuple(sorted({normalize_axis(int(axis), x.ndim, "axes") for axis in requested}))
        # With no axes, each element is reduced separately, so that ReduceSumSquare still squares it.
        y = (
            reduction(widen_narrow_float(x), reduced_axes)
            if reduced_axes
            else reduction(widen_narrow_float(x)[..., None], (x.ndim,))
        )
        if not (reduced_axes and keepdims):
            y = y.reshape([size for axis, size in enumerate(x.shape) if axis not in reduced_axes])
        return convert_dtype(y, x.dtype)

    return run_reduction


_TRACEABLE_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": reduce_sum,
    "ReduceSumSquare": lambda x, axes: reduce_sum(x * x, axes),
    "ReduceMean": lambda x, axes: reduce_mean(to_float(x), axes),
    "ReduceMax": _propagate_nan(reduce_max),
    "ReduceMin": _propagate_nan(reduce_min),
    "ReduceL1": lambda x, axes: lp_norm(x, axes, 1),
    "ReduceL2": lambda x, axes: lp_norm(to_float(x), axes, 2),
}
_NUMPY_ONLY_REDUCTIONS: dict[str, Reduction] = {
    "ReduceProd": _reduce_product,
    "ReduceLogSum": lambda x, axes: evaluate_in_float64(np.log, np.asarray(reduce_sum(to_float(x), axes))),
    "ReduceLogSumExp": _reduce_log_sum_exp,
}
for _op_type, _reduction in (_TRACEABLE_REDUCTIONS | _NUMPY_ONLY_REDUCTIONS).items():
    kernel(_op_type, traceable=_op_type in _TRACEABLE_REDUCTIONS)(_make_reduce_kernel(_reduction))


def _make_arg_kernel(arg_reduction: Callable[..., Array]) -> Callable[..., Array]:
    """Return the kernel of ArgMax or ArgMin, where `arg_reduction` is `np.argmax` or `np.argmin`."""

    def find_index(x: Array, /, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        axis = normalize_axis(axis, x.ndim)
        if not x.shape[axis]:
            raise KernelError(f"axis {axis} is empty, so no index exists.", "Give it at least one value.")
        indices = arg_reduction(
            widen_narrow_float(np.flip(x, axis) if select_last_index else x), axis, keepdims=bool(keepdims)
        )
        return np.asarray(x.shape[axis] - 1 - indices if select_last_index else indices, np.int64)

    return find_index


kernel("ArgMax")(_make_arg_kernel(np.argmax))
kernel("ArgMin")(_make_arg_kernel(np.argmin))
