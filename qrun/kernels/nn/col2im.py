"""Col2Im and MaxUnpool, which scatter the elements of sliding windows into an image."""

import math
from collections.abc import Sequence

import numpy as np

from qrun.errors import KernelError
from qrun.kernels.common.arguments import to_size_list
from qrun.kernels.common.dtype_promotion import convert_dtype, widen_narrow_float
from qrun.kernels.common.window_attributes import resolve_per_axis_attribute, resolve_window
from qrun.kernels.registry import kernel
from qrun.limits import check_tensor_size
from qrun.numerics.tensor_like import Array


@kernel("Col2Im", opsets=(18, None))
def col2im(
    x: Array,
    image_shape: Array,
    block_shape: Array,
    /,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    """Sum the blocks into an image. Overlapping elements are added in row-major order of block offset."""
    image_sizes = to_size_list(image_shape, "image_shape")
    window = resolve_window(
        (1, 1, *image_sizes), to_size_list(block_shape, "block_shape"), strides, dilations, pads, "NOTSET"
    )
    block_counts = window.get_output_sizes(image_sizes)
    block_size = math.prod(window.kernel_shape)
    if x.ndim != 3 or x.shape[1] % block_size or x.shape[2] != math.prod(block_counts):
        raise KernelError(
            f"the input has shape {list(x.shape)}.",
            f"Give it shape [batch, channels * {block_size}, {math.prod(block_counts)}].",
        )
    columns = widen_narrow_float(x).reshape(
        len(x), x.shape[1] // block_size, *window.kernel_shape, *block_counts
    )
    shape = (
        *columns.shape[:2],
        *(size + sum(pair) for size, pair in zip(image_sizes, window.pads, strict=True)),
    )
    check_tensor_size(shape, columns.itemsize)
    padded_image = np.zeros(shape, columns.dtype)
    for block_offset in np.ndindex(*window.kernel_shape):
        slices = (
            slice(offset * dilation, offset * dilation + count * stride, stride)
            for offset, dilation, count, stride in zip(
                block_offset, window.dilations, block_counts, window.strides, strict=True
            )
        )
        padded_image[:, :, *slices] += columns[(slice(None), slice(None), *block_offset)]
    crop_slices = (
        slice(before, before + size) for size, (before, _) in zip(image_sizes, window.pads, strict=True)
    )
    return convert_dtype(padded_image[:, :, *crop_slices], x.dtype)


@kernel("MaxUnpool", opsets=(9, None))
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    /,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    rank = x.ndim - 2
    pads = resolve_per_axis_attribute(pads, "pads", 2 * rank, 0)
    strides = resolve_per_axis_attribute(strides, "strides", rank, 1)
    shape = list(x.shape[:2])
    for axis, extent in enumerate(resolve_per_axis_attribute(kernel_shape, "kernel_shape", rank, 1)):
        shape.append(
            max(0, (x.shape[2 + axis] - 1) * strides[axis] + extent - pads[axis] - pads[rank + axis])
        )
    shape = shape if output_shape is None else to_size_list(output_shape, "output_shape")
    check_tensor_size(shape, x.itemsize)
    y = np.zeros(shape, x.dtype)
    if indices.shape != x.shape or y.ndim != x.ndim or np.any((indices < 0) | (indices >= y.size)):
        raise KernelError(
            f"the indices do not map X of shape {list(x.shape)} into an output of shape {shape}.",
            "Give the indices of the MaxPool that produced X, with its attributes or its input's shape.",
        )
    y.put(indices, x)
    return y
