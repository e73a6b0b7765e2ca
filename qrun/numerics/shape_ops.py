"""Operations whose arguments are sizes, which are symbolic integers while the native backend traces.

A primitive dispatches on its positional arguments, so each size is passed to it as a separate argument.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np
import numpy.typing as npt

from qrun.errors import KernelError
from qrun.numerics.dispatch import primitive
from qrun.numerics.tensor_like import Array, TensorLike


@primitive
def make_size_scalar(size: int, dtype: npt.DTypeLike) -> TensorLike:
    """Return `size` as a tensor of rank 0."""
    return np.asarray(size).astype(dtype)


@primitive
def make_size_vector(*sizes: int) -> TensorLike:
    """Return `sizes` as an int64 vector whose `tolist` method recovers them, even if they are symbolic."""
    return np.array(sizes, np.int64)


@primitive
def make_index_range(count: int) -> TensorLike:
    """Return the int32 vector 0, 1, ..., count - 1."""
    return np.arange(count, dtype=np.int32)


@primitive
def defer_constant(value: TensorLike, companion: TensorLike) -> TensorLike:
    """Return `value`, traced if `companion` is, so that large results computed from it are not constants."""
    return value


@primitive
def has_known_values(x: TensorLike) -> bool:
    """Return whether `x.item()` and `x.tolist()` work. They do not if compiled code computes `x`."""
    return True


def reshape(x: TensorLike, shape: Sequence[int]) -> TensorLike:
    """Return `x.reshape(shape)`. Symbolic sizes stay symbolic even if `x` is a NumPy array."""
    return reshape_primitive(x, *shape)


def broadcast_to(x: TensorLike, shape: Sequence[int]) -> TensorLike:
    """Return `np.broadcast_to(x, shape)`. Symbolic sizes stay symbolic even if `x` is a NumPy array."""
    return broadcast_to_primitive(x, *shape)


def move_axis(x: TensorLike, source: int | Sequence[int], destination: int | Sequence[int]) -> TensorLike:
    """Return `np.moveaxis(x, source, destination)`, whose type stub accepts only arrays."""
    return np.moveaxis(cast(Array, x), source, destination)


def narrow_axis(x: TensorLike, axis: int, start: int, count: int, step: int = 1) -> TensorLike:
    """Return `count` elements along `axis`, at the indices `start + i * step`, which must be in bounds.

    `step` may be negative. Symbolic sizes stay symbolic even if `x` is a NumPy array.
    """
    return narrow_primitive(x, axis, start, count, step)


@primitive
def reshape_primitive(x: TensorLike, *shape: int) -> TensorLike:
    return x.reshape(shape)


@primitive
def broadcast_to_primitive(x: TensorLike, *shape: int) -> TensorLike:
    return np.broadcast_to(x, shape)


@primitive
def narrow_primitive(x: TensorLike, axis: int, start: int, count: int, step: int) -> TensorLike:
    leading_axes = (slice(None),) * (axis % x.ndim)
    return x[(*leading_axes, slice(start, None, step))][(*leading_axes, slice(count))]


@primitive
def take(x: TensorLike, indices: TensorLike, axis: int) -> TensorLike:
    """Return `np.take(x, indices, axis)`. The operation is traced if either `x` or `indices` is."""
    x = np.asarray(x)
    indices = np.asarray(indices)
    if x.flags.c_contiguous:  # `np.take` would first copy all of a non-contiguous `x`.
        return np.take(x, indices, axis)
    leading_axes: list[slice | Array] = [slice(None)] * axis
    return x[(*leading_axes, indices)]


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """Return the shape that `shapes` broadcast to by NumPy's rules. The sizes may be symbolic."""
    longest_shape = max(shapes, key=len)
    result = list(longest_shape)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size is result[axis] or size == 1:
                continue
            if result[axis] == 1:
                result[axis] = size
            elif result[axis] != size:
                raise KernelError(
                    f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast.",
                    "Counted from the last axis, their sizes must be equal or 1.",
                )
    return tuple(result)


INDEXING_PRIMITIVES = frozenset((reshape_primitive, broadcast_to_primitive, narrow_primitive, take))
"""The primitives that only select and arrange the elements of their first operand."""
