"""Operators that sample an image at computed coordinates: GridSample, AffineGrid and DeformConv.

A tap is an (index, weight) pair along one spatial axis. Interpolation sums over all combinations of taps.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qrun.errors import KernelError
from qrun.kernels.common.interpolation import (
    Sampler,
    Tap,
    compute_cubic_weight,
    compute_linear_taps,
    convert_saturating,
    sum_in_order,
    to_indices,
)
from qrun.kernels.common.validation import require_same_type, validate_choice
from qrun.kernels.nn.convolution import broadcast_per_filter, resolve_conv_window
from qrun.kernels.registry import kernel
from qrun.limits import check_tensor_size
from qrun.numerics.dispatch import clamp, elementwise_primitive, to_compute_dtype
from qrun.numerics.matmul_conv import matmul
from qrun.numerics.shape_ops import make_index_range, make_size_scalar, move_axis, reshape
from qrun.numerics.tensor_like import Array, TensorLike

_CUBIC_COEFFICIENT = -0.75
"""GridSample has no attribute for it. This is the value in onnx.reference and the default of Resize."""


def _compute_cubic_taps(coordinates: TensorLike) -> list[Tap]:
    floor = np.floor(coordinates)
    return [
        (to_indices(floor) + offset, compute_cubic_weight(offset - (coordinates - floor), _CUBIC_COEFFICIENT))
        for offset in range(-1, 3)
    ]


_TAP_FUNCTIONS: dict[str, Callable[[TensorLike], list[Tap]]] = {
    "nearest": lambda coordinates: [(to_indices(np.rint(coordinates)), coordinates)],
    "linear": compute_linear_taps,
    "bilinear": compute_linear_taps,
    "cubic": _compute_cubic_taps,
    "bicubic": _compute_cubic_taps,
}


@elementwise_primitive
def _reflect_index(index: TensorLike, size: TensorLike, *, repeats_edge: bool) -> TensorLike:
    """Map `index` into [0, size) by reflection about the first and last elements, or about their edges."""
    edge = int(repeats_edge)
    period = 2 * (size - 1 + edge)
    _, phase = divmod(np.where(index < 0, -edge - index, index), period)
    return np.where(phase < size, phase, period - phase - edge)


def _apply_padding_mode(index: TensorLike, size: int, padding_mode: str, align_corners: int) -> TensorLike:
    """Map out-of-bounds entries of `index` into [0, size) by `padding_mode`. Mode "zeros" leaves them."""
    if padding_mode == "zeros":
        return index
    if padding_mode == "border" or size == 1:
        return clamp(index, 0, make_size_scalar(size - 1, np.int64))
    return _reflect_index(index, make_size_scalar(size, np.int64), repeats_edge=not align_corners)


def _denormalize_coordinates(
    normalized: TensorLike, size: int, padding_mode: str, align_corners: int
) -> TensorLike:
    """Map coordinates in [-1, 1] to pixel units, on an axis of `size` pixels."""
    dtype = normalized.dtype
    if align_corners:
        coordinates = (normalized + 1) / 2 * make_size_scalar(size - 1, dtype)
    else:
        coordinates = ((normalized + 1) * make_size_scalar(size, dtype) - 1) / 2
    if padding_mode == "reflection":
        return coordinates
    # Beyond these bounds, every tap reads the same padding.
    return clamp(coordinates, -3, make_size_scalar(size + 2, dtype))


@kernel("GridSample", opsets=(16, None), traceable=True)
def grid_sample(
    x: TensorLike,
    grid: TensorLike,
    /,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> TensorLike:
    compute_taps = _TAP_FUNCTIONS[validate_choice(mode, "mode", _TAP_FUNCTIONS)]
    validate_choice(padding_mode, "padding_mode", ("zeros", "border", "reflection"))
    rank = x.ndim - 2
    if rank < 1 or grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        raise KernelError(
            f"X has shape {list(x.shape)} and grid {list(grid.shape)}.",
            "Give grid the rank and batch of X, and a last axis with one coordinate for each spatial axis.",
        )
    check_tensor_size((*grid.shape[:-1], x.shape[1]), 4)
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        normalized = to_compute_dtype(grid[..., rank - 1 - axis])
        coordinates = _denormalize_coordinates(normalized, size, padding_mode, align_corners)
        taps.append(
            [
                (_apply_padding_mode(index, size, padding_mode, align_corners), weight)
                for index, weight in compute_taps(coordinates)
            ]
        )
    image_index = reshape(make_index_range(x.shape[0]), (x.shape[0], *[1] * rank)).astype(np.int64)
    if mode == "nearest":
        y = Sampler(x, weighted=False).gather_points(image_index, [tap[0][0] for tap in taps])
    else:
        y = convert_saturating(Sampler(x).interpolate_points(image_index, taps), x.dtype)
    return move_axis(y, -1, 1)


@kernel("AffineGrid", opsets=(20, None))
def affine_grid(theta: Array, size: Array, /, *, align_corners: int = 0) -> Array:
    sizes = size.tolist()[2:]
    rank = len(sizes)
    if rank not in (2, 3) or theta.shape[1:] != (rank, rank + 1) or min(sizes) < 1:
        raise KernelError(
            f"theta has shape {list(theta.shape)}, and size is {size.tolist()}.",
            "Give theta shape [N, 2, 3] with size [N, C, H, W], or [N, 3, 4] with [N, C, D, H, W].",
        )
    check_tensor_size((len(theta), *sizes, rank), 8)
    columns = np.moveaxis(theta.astype(np.float64), 2, 0).reshape(rank + 1, len(theta), *[1] * rank, rank)
    normalized_axes = [
        2 * index / max(1, count - 1) - 1 if align_corners else (2 * index + 1) / count - 1
        for index, count in zip(np.indices(sizes, sparse=True), sizes, strict=True)
    ]
    terms = (
        column * normalized[..., None]
        for column, normalized in zip(columns[:-1], normalized_axes[::-1], strict=True)
    )
    return (sum_in_order(terms) + columns[-1]).astype(theta.dtype)


@kernel("DeformConv", opsets=(19, None))
def deform_conv(
    x: Array,
    w: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    /,
    *,
    offset_group: int = 1,
    **attributes: Any,
) -> Array:
    require_same_type(X=x, W=w, offset=offset, B=bias, mask=mask)
    window, group = resolve_conv_window(x, w, **attributes)
    batch, channels = x.shape[:2]
    output_sizes = window.get_output_sizes(x.shape[2:])
    rank = x.ndim - 2
    tap_count = math.prod(window.kernel_shape)
    if offset_group < 1 or channels % offset_group:
        raise KernelError(
            f"offset_group is {offset_group}.", f"Set it to a divisor of the {channels} channels."
        )
    for name, tensor, values_per_tap in (("offset", offset, rank), ("mask", mask, 1)):
        if tensor is not None and tensor.shape != (
            expected_shape := (batch, offset_group * tap_count * values_per_tap, *output_sizes)
        ):
            raise KernelError(f"{name} has shape {list(tensor.shape)}.", f"Give it {list(expected_shape)}.")
    check_tensor_size((batch, channels, tap_count, *output_sizes), 4)

    # Each offset group of each image is sampled as a separate image. Points are [image, *kernel, *output].
    image_count = batch * offset_group
    point_shape = (*window.kernel_shape, *output_sizes)
    shifts = np.moveaxis(
        np.asarray(to_compute_dtype(offset)).reshape(image_count, *window.kernel_shape, rank, *output_sizes),
        1 + rank,
        0,
    )
    image_index, *point_indices = np.indices((image_count, *point_shape), sparse=True)
    taps = [
        compute_linear_taps(
            (output_index * stride - pad_before + kernel_index * dilation).astype(shift.dtype) + shift
        )
        for shift, kernel_index, output_index, stride, dilation, (pad_before, _) in zip(
            shifts,
            point_indices[:rank],
            point_indices[rank:],
            window.strides,
            window.dilations,
            window.pads,
            strict=True,
        )
    ]
    images = x.reshape(image_count, channels // offset_group, *x.shape[2:])
    values = Sampler(images).interpolate_points(image_index, taps)
    if mask is not None:
        values = values * np.asarray(to_compute_dtype(mask)).reshape(image_count, *point_shape, 1)
    reduction_size = tap_count * channels // group
    patches = move_axis(values, -1, 1).reshape(batch, group, reduction_size, math.prod(output_sizes))
    y = matmul(to_compute_dtype(w).reshape(group, -1, reduction_size), patches).reshape(
        batch, len(w), *output_sizes
    )
    if bias is not None:
        y = y + broadcast_per_filter(to_compute_dtype(bias), "B", len(w), w.ndim)
    return np.asarray(y).astype(x.dtype)
