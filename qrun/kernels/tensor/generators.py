"""Operators whose output depends on each element's index: Range, EyeLike, Trilu and OneHot."""

import math

import numpy as np

from qrun.errors import KernelError
from qrun.graph.dtypes import get_numpy_dtype, is_float
from qrun.kernels.common.dtype_promotion import convert_dtype
from qrun.kernels.common.interpolation import INT64
from qrun.kernels.common.masks import make_band_mask
from qrun.kernels.common.validation import as_scalar, normalize_axis, require_same_type
from qrun.kernels.registry import kernel
from qrun.limits import check_tensor_size
from qrun.numerics.shape_ops import make_index_range
from qrun.numerics.tensor_like import Array, TensorLike


@kernel("Range", opsets=(11, None), traceable=True)
def range_(start: TensorLike, limit: TensorLike, delta: TensorLike, /, *, stash_type: int = 1) -> TensorLike:
    require_same_type(start=start, limit=limit, delta=delta)
    dtype = start.dtype
    start, limit, delta = as_scalar(start, "start"), as_scalar(limit, "limit"), as_scalar(delta, "delta")
    if delta.item() == 0:
        raise KernelError("delta is 0.", "Give the range a step other than 0.")
    if is_float(dtype):
        if dtype.itemsize == 2:
            start, limit, delta = (x.astype(get_numpy_dtype(stash_type)) for x in (start, limit, delta))
        steps = (limit - start).item() / delta.item()
        if not math.isfinite(steps):
            raise KernelError(f"the range from {start} to {limit} has no end.", "Give it finite bounds.")
        count = max(0, math.ceil(steps))
    else:
        count = max(0, -((start.item() - limit.item()) // delta.item()))
    check_tensor_size((count,), max(4, dtype.itemsize))
    indices = make_index_range(count) if count < 2**31 else np.arange(count)
    return (indices.astype(start.dtype) * delta + start).astype(dtype)


@kernel("EyeLike", opsets=(9, None))
def eye_like(x: Array, /, *, dtype: int = 0, k: int = 0) -> Array:
    if x.ndim != 2:
        raise KernelError(f"the input has shape {list(x.shape)}.", "Give it rank 2.")
    return np.eye(x.shape[0], x.shape[1], k, bool).astype(get_numpy_dtype(dtype) if dtype else x.dtype)


@kernel("Trilu", opsets=(14, None), traceable=True)
def trilu(x: TensorLike, k: TensorLike | None = None, /, *, upper: int = 1) -> TensorLike:
    if x.ndim < 2:
        raise KernelError(f"the input has shape {list(x.shape)}.", "Give it rank 2 or more.")
    rows, columns = x.shape[-2:]
    diagonal = 0 if k is None else max(-rows, min(as_scalar(k, "k").item(), columns))
    mask = (
        make_band_mask(rows, columns, diagonal, left=0)
        if upper
        else make_band_mask(rows, columns, diagonal, right=0)
    )
    return np.where(mask, x, np.array("", object) if x.dtype.kind == "O" else np.zeros((), x.dtype))


@kernel("OneHot", opsets=(9, None))
def one_hot(indices: Array, depth: Array, values: Array, /, *, axis: int = -1) -> Array:
    axis = normalize_axis(axis, indices.ndim + 1)
    class_count = int(convert_dtype(as_scalar(depth, "depth"), INT64))
    if class_count < 1 or values.size != 2:
        raise KernelError(
            f"depth is {class_count}, and values has {values.size} elements.",
            "Give a positive depth, and values as [off, on].",
        )
    check_tensor_size((*indices.shape, class_count), values.itemsize)
    class_indices = np.expand_dims(convert_dtype(indices, INT64), axis)
    labels = np.arange(class_count).reshape(-1, *[1] * (indices.ndim - axis))
    off, on = values.reshape(2, 1)
    return np.where(
        np.where(class_indices < 0, class_indices + class_count, class_indices) == labels, on, off
    )
