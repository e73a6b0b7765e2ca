"""Operators that write updates into a copy of a tensor, in the order of the updates."""

import math

import numpy as np

from qrun.errors import KernelError
from qrun.graph.dtypes import is_float
from qrun.kernels.common.dtype_promotion import widen_narrow_float
from qrun.kernels.common.validation import normalize_axis, require_same_type, validate_choice
from qrun.kernels.registry import kernel
from qrun.kernels.tensor.gather import build_element_index, build_nd_index, check_nd_index_shape
from qrun.numerics.selection import replace_rows
from qrun.numerics.shape_ops import make_size_scalar, reshape
from qrun.numerics.tensor_like import Array, TensorLike

_REDUCTION_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def _flatten_index(index: tuple[Array, ...], index_shape: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    """Return the C-order positions of `index`, of `index_shape`, in the leading axes of `shape`."""
    rows = np.zeros(index_shape, np.int64)
    for coordinate, size in zip(index, shape, strict=False):
        rows = rows * size + coordinate
    return rows


def _flatten_traced_index(indices: TensorLike, shape: tuple[int, ...]) -> TensorLike:
    """Return `_flatten_index` of the int64 coordinates along the last axis, or -1 if one is out of range."""
    rows: TensorLike = np.zeros((), np.int64)
    for axis in range(indices.shape[-1]):
        size = make_size_scalar(shape[axis], np.int64)
        coordinate = indices[..., axis]
        is_valid = (rows >= 0) & (coordinate >= -size) & (coordinate < size)
        rows = np.where(is_valid, rows * size + np.where(coordinate < 0, coordinate + size, coordinate), -1)
    return rows


def _scatter_updates(
    data: TensorLike, rows: TensorLike, indexed_rank: int, updates: TensorLike, reduction: str
) -> TensorLike:
    """Return a copy of `data` with `updates` applied at `rows`, which index its first `indexed_rank` axes."""
    validate_choice(reduction, "reduction", ("none", *_REDUCTION_UFUNCS, "mean"))
    require_same_type(data=data, updates=updates)
    slice_shape = data.shape[indexed_rank:]
    if updates.shape != (*rows.shape, *slice_shape):
        raise KernelError(
            f"updates has shape {list(updates.shape)}.",
            f"For these indices, give it {[*rows.shape, *slice_shape]}.",
        )
    rows = rows.ravel()
    table = reshape(data, (math.prod(data.shape[:indexed_rank]), math.prod(slice_shape)))
    updates = reshape(updates, (rows.size, table.shape[1]))
    if reduction != "none":
        # return_index selects the stable sort. QEMU 7.2 emulates NumPy's AVX2 argsort incorrectly.
        rows, _, update_rows = np.unique(np.asarray(rows), return_index=True, return_inverse=True)
        updates = _reduce_updates(np.asarray(table)[rows], update_rows, np.asarray(updates), reduction)
    return reshape(replace_rows(table, rows, updates), data.shape)


def _reduce_updates(accumulators: Array, update_rows: Array, updates: Array, reduction: str) -> Array:
    """Combine `updates[i]` into `accumulators[update_rows[i]]` by `reduction`, and return the result."""
    if reduction == "mean":
        return _average_updates(accumulators, update_rows, updates)
    accumulators, updates = widen_narrow_float(accumulators), widen_narrow_float(updates)
    _REDUCTION_UFUNCS[reduction].at(accumulators, update_rows, updates)
    # CPUs differ on the maximum and minimum of -0 and +0. Adding +0 turns either result into +0.
    return (
        accumulators + 0.0 if is_float(accumulators.dtype) and reduction in ("max", "min") else accumulators
    )


def _average_updates(originals: Array, update_rows: Array, updates: Array) -> Array:
    """Return the mean of each row of `originals` and its updates, without intermediate overflow."""
    counts = np.bincount(update_rows, minlength=len(originals))[:, None] + 1
    if is_float(originals.dtype):
        originals, updates = originals.astype(np.float64), updates.astype(np.float64)
        scaled_sums = originals / counts
        np.add.at(scaled_sums, update_rows, updates / counts[update_rows])
        np.add.at(originals, update_rows, updates)
        return np.where(np.isfinite(originals), originals / counts, scaled_sums)
    if originals.dtype.kind not in "iu":
        raise KernelError(f"{originals.dtype} has no mean.", "Use integers or floats, or another reduction.")
    wide_dtype = np.uint64 if originals.dtype.kind == "u" else np.int64
    counts = counts.astype(wide_dtype)
    quotients, remainders = np.divmod(originals.astype(wide_dtype), counts)
    for accumulators, parts in zip(
        (quotients, remainders), np.divmod(updates.astype(wide_dtype), counts[update_rows]), strict=True
    ):
        np.add.at(accumulators, update_rows, parts)
    return quotients + remainders // counts


@kernel("Scatter", opsets=(9, None))
@kernel("ScatterElements", opsets=(11, None))
def scatter_elements(
    data: Array, indices: Array, updates: Array, /, *, axis: int = 0, reduction: str = "none"
) -> TensorLike:
    rows = _flatten_index(build_element_index(data.shape, indices, axis), indices.shape, data.shape)
    return _scatter_updates(data, rows, data.ndim, updates, reduction)


@kernel("ScatterND", opsets=(11, None), traceable=True)
def scatter_nd(
    data: TensorLike, indices: TensorLike, updates: TensorLike, /, *, reduction: str = "none"
) -> TensorLike:
    check_nd_index_shape(data.shape, indices.shape)
    if isinstance(indices, np.ndarray) or indices.dtype != np.int64 or not indices.shape[-1]:
        index = build_nd_index(data.shape, np.asarray(indices))
        rows: TensorLike = _flatten_index(index, indices.shape[:-1], data.shape)
    else:
        rows = _flatten_traced_index(indices, data.shape)
    return _scatter_updates(data, rows, int(indices.shape[-1]), updates, reduction)


@kernel("TensorScatter", opsets=(24, None))
def tensor_scatter(
    cache: Array,
    update: Array,
    write_indices: Array | None = None,
    /,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Array:
    require_same_type(past_cache=cache, update=update)
    axis = normalize_axis(axis, cache.ndim)
    batch = cache.shape[0]
    cache_length = cache.shape[axis]
    update_length = update.shape[axis] if update.ndim == cache.ndim else 0
    starts = np.zeros(batch, np.int64) if write_indices is None else write_indices
    if (
        axis == 0
        or update_length > cache_length
        or update.shape != (*cache.shape[:axis], update_length, *cache.shape[axis + 1 :])
        or starts.shape != (batch,)
    ):
        raise KernelError(
            f"update has shape {list(update.shape)}, write_indices {list(starts.shape)} and the cache "
            f"{list(cache.shape)}, with axis {axis}.",
            "The update may differ from the cache only by being shorter on that axis, which may not be 0. "
            "Give one index for each batch entry.",
        )
    targets = starts[:, None] + np.arange(update_length)
    if validate_choice(mode, "mode", ("linear", "circular")) == "circular":
        targets = targets % cache_length
    elif np.any((targets < 0) | (targets >= cache_length)):
        raise KernelError(
            f"writing {update_length} positions at {starts.tolist()} exceeds cache length {cache_length}.",
            "Use a larger cache, or set mode to circular.",
        )
    present = cache.copy()
    np.moveaxis(present, axis, 1)[np.arange(batch)[:, None], targets] = np.moveaxis(update, axis, 1)
    return present
