"""TopK and Unique."""

import math

import numpy as np

from qrun.errors import KernelError
from qrun.graph.dtypes import is_float
from qrun.kernels.common.arguments import to_int_list
from qrun.kernels.common.dtype_promotion import widen_narrow_float
from qrun.kernels.common.validation import as_scalar, normalize_axis
from qrun.kernels.registry import kernel
from qrun.numerics.selection import compute_float_keys, find_top_indices, take_along_rows
from qrun.numerics.shape_ops import move_axis
from qrun.numerics.tensor_like import Array, TensorLike


def _compute_sort_keys(x: Array) -> Array:
    """Return keys that sort like `x`. Floats become integers, with both zeros equal and NaN greatest."""
    return np.asarray(compute_float_keys(widen_narrow_float(x))) if is_float(x.dtype) else x


@kernel("TopK", opsets=(10, None), traceable=True)
def top_k(
    x: TensorLike, k: TensorLike, /, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[TensorLike, TensorLike]:
    """Return the top `k` values and their indices, always sorted. Among ties, the lower index comes first."""
    axis = normalize_axis(axis, x.ndim)
    (count,) = to_int_list(as_scalar(k, "K"), "K")
    if not 0 <= count <= x.shape[axis]:
        raise KernelError(
            f"K is {count}, but axis {axis} has size {x.shape[axis]}.",
            f"Set K between 0 and {x.shape[axis]}.",
        )
    rows = move_axis(x, axis, -1)
    indices = find_top_indices(widen_narrow_float(rows), count, largest=bool(largest))
    return move_axis(take_along_rows(rows, indices), -1, axis), move_axis(indices, -1, axis)


@kernel("TopK", opsets=(1, 9), traceable=True)
def top_k_by_attribute(x: TensorLike, /, *, k: int, axis: int = -1) -> tuple[TensorLike, TensorLike]:
    return top_k(x, np.array(k), axis=axis)


@kernel("Unique", opsets=(11, None))
def unique(x: Array, /, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    keys = np.moveaxis(_compute_sort_keys(x.astype(str) if x.dtype.kind == "O" else x), axis, 0)
    keys = keys.reshape(len(keys), math.prod(keys.shape[1:]))
    _, first_indices, inverse, counts = np.unique(
        keys, True, True, True, axis=None if keys.shape[1] == 1 else 0
    )
    inverse = inverse.reshape(-1)
    if not sorted:
        order = first_indices.argsort(kind="stable")
        first_indices, inverse, counts = (
            first_indices[order],
            order.argsort(kind="stable")[inverse],
            counts[order],
        )
    return np.take(x, first_indices, axis), *(
        part.astype(np.int64) for part in (first_indices, inverse, counts)
    )
