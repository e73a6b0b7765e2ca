"""Operators that create constants, read a shape, or reshape, transpose and broadcast a tensor."""

import math
from collections.abc import Sequence

import numpy as np

from qrun.errors import KernelError
from qrun.kernels.common.arguments import normalize_axes, to_int_list, to_size_list
from qrun.kernels.common.validation import as_scalar, normalize_axis, validate_choice
from qrun.kernels.registry import kernel
from qrun.limits import check_tensor_size
from qrun.numerics import shape_ops
from qrun.numerics.shape_ops import broadcast_shapes, broadcast_to, make_size_scalar, make_size_vector
from qrun.numerics.tensor_like import Array, TensorLike

_CONSTANT_DTYPES = {
    "value": None,
    "sparse_value": None,
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_string": object,
    "value_strings": object,
}


@kernel("Constant")
def constant(**attributes: object) -> Array:
    if len(attributes) != 1 or not attributes.keys() <= _CONSTANT_DTYPES.keys():
        raise KernelError(
            f"it has the attributes {list(attributes)}.", f"Give it one of {', '.join(_CONSTANT_DTYPES)}."
        )
    ((name, value),) = attributes.items()
    return np.asarray(value, _CONSTANT_DTYPES[name])


@kernel("ConstantOfShape", opsets=(9, None), traceable=True)
def constant_of_shape(shape: TensorLike, /, *, value: Array | None = None) -> TensorLike:
    fill = np.zeros((), np.float32) if value is None else as_scalar(value, "value")
    return _broadcast_within_limit(fill, to_size_list(shape, "the shape"))


@kernel("Shape", traceable=True)
def shape_(x: TensorLike, /, *, start: int = 0, end: int | None = None) -> TensorLike:
    return make_size_vector(*x.shape[start:end])


@kernel("Size", traceable=True)
def size_(x: TensorLike, /) -> TensorLike:
    return make_size_scalar(x.size, np.int64)


@kernel("Reshape", opsets=(5, None), traceable=True)
def reshape(x: TensorLike, shape: TensorLike, /, *, allowzero: int = 0) -> TensorLike:
    requested = to_int_list(shape, "shape")
    target = list(requested)
    if not allowzero:
        target[: x.ndim] = [old if new == 0 else new for old, new in zip(x.shape, requested, strict=False)]
    inferred_axes = [axis for axis, size in enumerate(target) if size < 0]
    known_size = math.prod(size for axis, size in enumerate(target) if axis not in inferred_axes)
    if len(inferred_axes) == 1 and target[inferred_axes[0]] == -1 and known_size != 0:
        target[inferred_axes.pop()] = x.size // known_size
    if inferred_axes or math.prod(target) != x.size or (not allowzero and 0 in requested[x.ndim :]):
        raise KernelError(
            f"a tensor of shape {list(x.shape)} cannot take the shape {requested}.",
            "Keep the number of elements, with at most one -1. If the model was exported for one input size, "
            "use that size.",
        )
    return shape_ops.reshape(x, target)


@kernel("Flatten", traceable=True)
def flatten(x: TensorLike, /, *, axis: int = 1) -> TensorLike:
    if axis != x.ndim:
        axis = normalize_axis(axis, x.ndim)
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@kernel("Squeeze", traceable=True)
def squeeze(
    x: TensorLike, axes_input: TensorLike | None = None, /, *, axes: Sequence[int] | None = None
) -> TensorLike:
    dropped = normalize_axes(axes if axes_input is None else axes_input, x.ndim)
    if any(x.shape[axis] != 1 for axis in dropped):
        raise KernelError(
            f"axes is {dropped}, but the input has shape {list(x.shape)}.", "Squeeze only axes of size 1."
        )
    if not dropped:
        return x.reshape([size for size in x.shape if size != 1])
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@kernel("Unsqueeze", opsets=(13, None), traceable=True)
def unsqueeze(x: TensorLike, axes: TensorLike | Sequence[int], /) -> TensorLike:
    added = to_int_list(axes, "axes")
    shape = list(x.shape)
    for axis in sorted(normalize_axes(added, x.ndim + len(added))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@kernel("Unsqueeze", opsets=(1, 12), traceable=True)
def unsqueeze_by_attribute(x: TensorLike, /, *, axes: Sequence[int]) -> TensorLike:
    return unsqueeze(x, axes)


@kernel("Transpose", traceable=True)
def transpose(x: TensorLike, /, *, perm: Sequence[int] | None = None) -> TensorLike:
    if perm is None:
        return x.T
    if sorted(perm) != list(range(x.ndim)):
        raise KernelError(
            f"perm is {list(perm)}, but the input has rank {x.ndim}.", "List each axis once, counting from 0."
        )
    return x.transpose(perm)


@kernel("Expand", opsets=(8, None), traceable=True)
def expand(x: TensorLike, shape: TensorLike, /) -> TensorLike:
    return _broadcast_within_limit(x, broadcast_shapes(x.shape, to_size_list(shape, "shape")))


@kernel("Tile", opsets=(6, None), traceable=True)
def tile(x: TensorLike, repeats: TensorLike, /) -> TensorLike:
    counts = to_size_list(repeats, "repeats")
    if len(counts) != x.ndim:
        raise KernelError(
            f"repeats is {counts}, but the input has rank {x.ndim}.", "Give one count for each axis."
        )
    interleaved = x.reshape([part for size in x.shape for part in (1, size)])
    copies = _broadcast_within_limit(
        interleaved, [part for pair in zip(counts, x.shape, strict=True) for part in pair]
    )
    return copies.reshape([count * size for count, size in zip(counts, x.shape, strict=True)])


def _broadcast_within_limit(x: TensorLike, shape: Sequence[int]) -> TensorLike:
    check_tensor_size(shape, x.dtype.itemsize)
    return broadcast_to(x, shape)


@kernel("DepthToSpace", traceable=True)
def depth_to_space(x: TensorLike, /, *, blocksize: int, mode: str = "DCR") -> TensorLike:
    batch, channels, height, width = _validate_block_input(x, blocksize, mode)
    output_channels = _count_blocks(channels, blocksize**2, "channels")
    if mode == "DCR":
        blocks = x.reshape((batch, blocksize, blocksize, output_channels, height, width)).transpose(
            (0, 3, 4, 1, 5, 2)
        )
    else:
        blocks = x.reshape((batch, output_channels, blocksize, blocksize, height, width)).transpose(
            (0, 1, 4, 2, 5, 3)
        )
    return blocks.reshape((batch, output_channels, height * blocksize, width * blocksize))


@kernel("SpaceToDepth", traceable=True)
def space_to_depth(x: TensorLike, /, *, blocksize: int, mode: str = "DCR") -> TensorLike:
    batch, channels, height, width = _validate_block_input(x, blocksize, mode)
    rows, columns = _count_blocks(height, blocksize, "rows"), _count_blocks(width, blocksize, "columns")
    blocks = x.reshape((batch, channels, rows, blocksize, columns, blocksize))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape((batch, channels * blocksize**2, rows, columns))


def _validate_block_input(x: TensorLike, blocksize: int, mode: str) -> tuple[int, ...]:
    """Validate the arguments of DepthToSpace or SpaceToDepth, and return the shape of `x`."""
    validate_choice(mode, "mode", ("DCR", "CRD"))
    if blocksize < 1:
        raise KernelError(f"blocksize is {blocksize}.", "Set it to 1 or more.")
    if x.ndim != 4:
        raise KernelError(f"the input has shape {list(x.shape)}.", "Give [batch, channel, height, width].")
    return x.shape


def _count_blocks(size: int, block_size: int, name: str) -> int:
    if size % block_size != 0:
        raise KernelError(
            f"the input has {size} {name}.", f"Give it a multiple of {block_size}, or fix blocksize."
        )
    return size // block_size
