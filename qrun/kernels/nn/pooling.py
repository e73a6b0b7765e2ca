"""Maximum, average and Lp pooling, over windows or over all spatial axes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict

import numpy as np

from qrun.errors import KernelError
from qrun.graph.ir import Node
from qrun.kernels.common.dtype_promotion import apply_in_float, convert_dtype, to_float, widen_narrow_float
from qrun.kernels.common.window_attributes import resolve_window
from qrun.kernels.math.reduce import Reduction, lp_norm
from qrun.kernels.registry import kernel
from qrun.limits import check_tensor_size
from qrun.numerics.reductions import get_dtype_limits, reduce_max, reduce_mean, reduce_sum
from qrun.numerics.shape_ops import broadcast_to
from qrun.numerics.tensor_like import Array, TensorLike
from qrun.numerics.windows import Window, extract_windows

_MAX_SINGLE_PASS_WINDOW_SIZE = 64
"""Larger windows are reduced one axis at a time, at a cost of the sum, not the product, of their sizes."""


class MaxPoolAttributes(TypedDict, total=False):
    """The attributes of MaxPool, for operators that forward them to `max_pool`."""

    auto_pad: str
    ceil_mode: int
    dilations: Sequence[int]
    kernel_shape: Sequence[int]
    pads: Sequence[int]
    storage_order: int
    strides: Sequence[int]


def _reduce_windows(reduction: Reduction, x: TensorLike, window: Window, fill: float) -> TensorLike:
    """Apply `reduction` to each window of `x`, which is padded with `fill`."""
    passes = [window]
    if math.prod(window.kernel_shape) > _MAX_SINGLE_PASS_WINDOW_SIZE:
        passes = [_restrict_window_to_axis(window, axis) for axis in range(len(window.kernel_shape))]
    for pass_window in passes:
        patches = extract_windows(x, pass_window, np.asarray(fill, x.dtype))
        check_tensor_size(patches.shape, x.dtype.itemsize)
        x = reduction(patches, tuple(range(x.ndim, patches.ndim))).reshape(patches.shape[: x.ndim])
    return x


def _restrict_window_to_axis(window: Window, axis: int) -> Window:
    """Return a window that equals `window` on spatial axis `axis` and is the identity on the others."""

    def keep_axis[T](values: tuple[T, ...], neutral: T) -> tuple[T, ...]:
        return tuple(value if index == axis else neutral for index, value in enumerate(values))

    return Window(
        kernel_shape=keep_axis(window.kernel_shape, 1),
        strides=keep_axis(window.strides, 1),
        dilations=keep_axis(window.dilations, 1),
        pads=keep_axis(window.pads, (0, 0)),
    )


@kernel("MaxPool", traceable=True)
def max_pool(
    x: TensorLike,
    /,
    *,
    node: Node,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
) -> TensorLike | tuple[TensorLike, Array]:
    window = resolve_window(x.shape, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    promoted = widen_narrow_float(x)
    y = _reduce_windows(reduce_max, promoted, window, get_dtype_limits(promoted.dtype)[0])
    if any(node.outputs[1:]):
        return convert_dtype(y, x.dtype), _find_max_indices(
            np.asarray(y), np.asarray(promoted), window, storage_order
        )
    return convert_dtype(y, x.dtype)


def _find_max_indices(y: Array, x: Array, window: Window, storage_order: int) -> Array:
    """Return the flat index into `x` of each window's first maximum, or -1 if no element equals `y`."""
    image_shape = x.shape[2:]
    spatial_indices = np.arange(math.prod(image_shape)).reshape(
        image_shape, order="F" if storage_order else "C"
    )
    patch_shape = (*y.shape[2:], math.prod(window.kernel_shape))
    patch_indices = np.asarray(extract_windows(spatial_indices[None, None], window, np.int64(-1))).reshape(
        1, 1, *patch_shape
    )
    is_maximum = (
        np.asarray(extract_windows(x, window, np.zeros((), x.dtype))).reshape(*y.shape[:2], *patch_shape)
        == y[..., None]
    ) & (patch_indices >= 0)
    max_indices = np.take_along_axis(patch_indices, is_maximum.argmax(-1, keepdims=True), -1)[..., 0]
    plane_indices = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(image_shape))
    return np.where(is_maximum.any(-1), max_indices + plane_indices * spatial_indices.size, -1)


@kernel("AveragePool", traceable=True)
def average_pool(
    x: TensorLike,
    /,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> TensorLike:
    window = resolve_window(x.shape, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    counted_pads = ((0, 0),) * len(window.pads)
    if count_include_pad and ceil_mode and auto_pad in ("", "NOTSET"):
        # Only the explicit `pads` count, not the padding that ceil_mode adds.
        counted_pads = tuple(zip(pads, pads[len(counted_pads) :], strict=False)) if pads else counted_pads
    elif count_include_pad:
        counted_pads = window.pads
    promoted = to_float(x)
    return convert_dtype(
        _reduce_windows(reduce_sum, promoted, window, 0)
        / _count_window_elements(promoted, window, counted_pads),
        x.dtype,
    )


def _count_window_elements(
    x: TensorLike, window: Window, counted_pads: Sequence[tuple[int, int]]
) -> TensorLike | int:
    """Return the number of elements of each window that lie in `x` or in `counted_pads`."""
    uncounted_pads = tuple(
        (before - counted_before, after - counted_after)
        for (before, after), (counted_before, counted_after) in zip(window.pads, counted_pads, strict=True)
    )
    if all(pair == (0, 0) for pair in uncounted_pads):
        return math.prod(window.kernel_shape)
    shape = (
        1,
        1,
        *(size + before + after for size, (before, after) in zip(x.shape[2:], counted_pads, strict=True)),
    )
    return _reduce_windows(
        reduce_sum, broadcast_to(np.ones((), x.dtype), shape), replace(window, pads=uncounted_pads), 0
    )


@kernel("LpPool", traceable=True)
def lp_pool(
    x: TensorLike,
    /,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    p: float = 2,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> TensorLike:
    window = resolve_window(x.shape, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return apply_in_float(
        lambda x: _reduce_windows(lambda patches, axes: lp_norm(patches, axes, p), x, window, 0), x
    )


def get_spatial_axes(x: TensorLike) -> tuple[int, ...]:
    if x.ndim < 3:
        raise KernelError(f"X has shape {list(x.shape)}.", "Give it batch, channel and spatial axes.")
    return tuple(range(2, x.ndim))


@kernel("GlobalAveragePool", traceable=True)
def global_average_pool(x: TensorLike, /) -> TensorLike:
    return apply_in_float(lambda x: reduce_mean(x, get_spatial_axes(x)), x)


@kernel("GlobalMaxPool", traceable=True)
def global_max_pool(x: TensorLike, /) -> TensorLike:
    return convert_dtype(reduce_max(widen_narrow_float(x), get_spatial_axes(x)), x.dtype)


@kernel("GlobalLpPool", traceable=True)
def global_lp_pool(x: TensorLike, /, *, p: float = 2) -> TensorLike:
    return apply_in_float(lambda x: lp_norm(x, get_spatial_axes(x), p), x)
