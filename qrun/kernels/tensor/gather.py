"""Operators that select elements by index or by condition, on NumPy only. Gather is in `concat_slice_pad`."""

import numpy as np

from qrun.errors import KernelError
from qrun.kernels.common.validation import normalize_axis
from qrun.kernels.registry import kernel
from qrun.kernels.tensor.concat_slice_pad import normalize_index
from qrun.limits import check_tensor_size
from qrun.numerics.tensor_like import Array


def normalize_indices(indices: Array, size: int, axis: int) -> Array:
    """Return `indices` as int64 in the range [0, size). `axis` identifies the dimension in error messages."""
    if indices.dtype.kind not in "iu":
        raise KernelError(f"the indices are {indices.dtype}.", "Cast them to int64.")
    low, high = (int(indices.min()), int(indices.max())) if indices.size else (0, 0)
    for extreme in (low, high) if indices.size else ():
        normalize_index(extreme, size, axis)
    indices = indices.astype(np.int64, copy=False)
    return np.where(indices < 0, indices + size, indices) if low < 0 else indices


def build_element_index(shape: tuple[int, ...], indices: Array, axis: int) -> tuple[Array, ...]:
    """Return the NumPy index into data of `shape` for GatherElements and ScatterElements.

    It holds the coordinates of each element of `indices`, with the one on `axis` replaced by the element's
    value.
    """
    axis = normalize_axis(axis, len(shape))
    if indices.ndim != len(shape) or any(
        count > size
        for other, (count, size) in enumerate(zip(indices.shape, shape, strict=True))
        if other != axis
    ):
        raise KernelError(
            f"the indices have shape {list(indices.shape)} and the data {list(shape)}.",
            f"Give the indices the data's rank, and no larger size on any axis but {axis}.",
        )
    coordinates = np.indices(indices.shape, sparse=True)
    return (*coordinates[:axis], normalize_indices(indices, shape[axis], axis), *coordinates[axis + 1 :])


def check_nd_index_shape(shape: tuple[int, ...], index_shape: tuple[int, ...], batch_dims: int = 0) -> None:
    """Raise KernelError unless GatherND or ScatterND can index data of `shape` with `index_shape`."""
    if (
        not 0 <= batch_dims < len(index_shape)
        or batch_dims + index_shape[-1] > len(shape)
        or index_shape[:batch_dims] != shape[:batch_dims]
    ):
        raise KernelError(
            f"indices of shape {list(index_shape)} do not fit data of shape {list(shape)} "
            f"with {batch_dims} batch axes.",
            "The batch sizes must be equal, and the indices' last size at most the number of other axes.",
        )


def build_nd_index(shape: tuple[int, ...], indices: Array, batch_dims: int = 0) -> tuple[Array, ...]:
    """Return the NumPy index into data of `shape` for GatherND and ScatterND.

    It holds the coordinates on the first `batch_dims` axes, then those stored along the last axis of
    `indices`.
    """
    check_nd_index_shape(shape, indices.shape, batch_dims)
    columns = enumerate(np.moveaxis(indices, -1, 0), batch_dims)
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return (*batches, *(normalize_indices(column, shape[axis], axis) for axis, column in columns))


@kernel("GatherElements", opsets=(11, None))
def gather_elements(data: Array, indices: Array, /, *, axis: int = 0) -> Array:
    return data[build_element_index(data.shape, indices, axis)]


@kernel("GatherND", opsets=(11, None))
def gather_nd(data: Array, indices: Array, /, *, batch_dims: int = 0) -> Array:
    index = build_nd_index(data.shape, indices, batch_dims)
    shape = (*indices.shape[:-1], *data.shape[len(index) :])
    check_tensor_size(shape, data.itemsize)
    return np.asarray(data[index], data.dtype) if index else np.broadcast_to(data, shape)


@kernel("Compress", opsets=(9, None))
def compress(x: Array, condition: Array, /, *, axis: int | None = None) -> Array:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    if condition.ndim != 1:
        raise KernelError(f"condition has shape {list(condition.shape)}.", "Give it rank 1.")
    return np.compress(condition[: x.shape[axis]], x, axis)


@kernel("NonZero", opsets=(9, None))
def non_zero(x: Array, /) -> Array:
    """Return the indices of the nonzero elements. For a scalar, the specification gives shape [0, count]."""
    return np.argwhere(x if x.dtype.kind == "b" else x.astype(bool)).T.astype(np.int64, order="C")


@kernel("ReverseSequence", opsets=(10, None))
def reverse_sequence(x: Array, sequence_lens: Array, /, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    if {batch_axis, time_axis} != {0, 1} or x.ndim < 2:
        raise KernelError(
            f"batch_axis is {batch_axis} and time_axis {time_axis}, for an input of rank {x.ndim}.",
            "Set one to 0 and the other to 1, and give the input both axes.",
        )
    x = x.swapaxes(0, time_axis)
    length, batch = x.shape[:2]
    if sequence_lens.shape != (batch,) or np.any((sequence_lens < 0) | (sequence_lens > length)):
        raise KernelError(
            f"sequence_lens is {sequence_lens.tolist()}.", f"Give {batch} lengths between 0 and {length}."
        )
    times = np.arange(length)[:, None]
    sources = np.where(times < sequence_lens, sequence_lens - 1 - times, times)
    return x[sources, np.arange(batch)].swapaxes(0, time_axis)
