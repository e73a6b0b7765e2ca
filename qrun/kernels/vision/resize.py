"""Resize and Upsample, computed one axis at a time."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qrun.graph.dtypes import is_float
from qrun.kernels.common.interpolation import (
    compute_cubic_weight,
    compute_linear_taps,
    compute_linear_weight,
    convert_saturating,
    sum_in_order,
    to_indices,
)
from qrun.kernels.common.validation import validate_choice
from qrun.kernels.registry import kernel
from qrun.kernels.vision.resize_coordinates import (
    CROP_TRANSFORM,
    HALF_PIXEL_TRANSFORMS,
    TRANSFORMS,
    AxisResize,
    plan_axis_resizes,
)
from qrun.limits import check_tensor_size
from qrun.numerics.dispatch import clamp, to_compute_dtype
from qrun.numerics.reductions import reduce_sum
from qrun.numerics.shape_ops import broadcast_to, narrow_axis, reshape
from qrun.numerics.tensor_like import Array, TensorLike

_MAX_SEQUENTIAL_TAPS = 64
"""More taps are gathered at once and summed by `reduce_sum`, which avoids a long Python loop."""
_POLYPHASE_FACTORS = (2, 4, 8, 16, 32)
"""Powers of two, for which source coordinates are exact and the weights are therefore periodic."""
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.floor(x) + (x - np.floor(x) > 0.5),
    "round_prefer_ceil": lambda x: np.floor(x) + (x - np.floor(x) >= 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Filter:
    """The interpolation attributes of a Resize node.

    `nearest_mode` is None before opset 11, where upsampling rounds down and downsampling rounds up.
    """

    mode: str
    transform: str = "asymmetric"
    nearest_mode: str | None = None
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0

    def find_nearest_indices(self, axis_resize: AxisResize) -> Array:
        rounding = _ROUNDINGS[self.nearest_mode or ("ceil" if axis_resize.scale < 1 else "floor")]
        return np.clip(
            to_indices(rounding(axis_resize.compute_coordinates(self.transform))),
            0,
            int(axis_resize.input_size) - 1,
        )

    def is_repetition(self, axis_resize: AxisResize) -> bool:
        """Return whether nearest-neighbor resizing repeats each element `integer_factor` times."""
        if not axis_resize.integer_factor or self.transform in (CROP_TRANSFORM, "align_corners"):
            return False
        probe = AxisResize(axis=0, input_size=3, output_size=3 * axis_resize.integer_factor)
        return bool(
            np.all(
                self.find_nearest_indices(probe) == np.arange(probe.output_size) // axis_resize.integer_factor
            )
        )

    def compute_taps(self, axis_resize: AxisResize) -> tuple[Array, Array]:
        """Return the input indices and their weights, each of shape [tap, output_size]."""
        coordinates = axis_resize.compute_coordinates(self.transform)
        last_index = int(axis_resize.input_size) - 1
        filter_scale = min(axis_resize.scale, np.float32(1)) if self.antialias else np.float32(1)
        if self.mode == "linear" and filter_scale == 1:
            index, weight = map(
                np.stack,
                zip(*compute_linear_taps(np.asarray(clamp(coordinates, 0, last_index))), strict=True),
            )
            return np.clip(index, 0, last_index), np.where(coordinates >= last_index, 0.5, weight)
        radius = math.ceil((1 if self.mode == "linear" else 2) / filter_scale)
        floor = np.floor(coordinates)
        offsets = np.arange(1 - radius, radius + 1)[:, None]
        index = to_indices(floor) + offsets
        distance = (offsets.astype(np.float32) - (coordinates - floor)) * filter_scale
        weight = (
            compute_linear_weight(distance)
            if self.mode == "linear"
            else compute_cubic_weight(distance, self.cubic_coeff_a)
        )
        if self.exclude_outside:
            weight = np.where((index < 0) | (index > last_index), 0, weight)
        if self.exclude_outside or self.antialias:
            weight_sum = np.asarray(reduce_sum(weight, (0,)))
            weight = weight / np.where(weight_sum == 0, 1, weight_sum)
        return np.clip(index, 0, last_index), weight

    def interpolate_axis(self, x: TensorLike, axis_resize: AxisResize) -> TensorLike:
        axis = axis_resize.axis
        indices, weights = self.compute_taps(axis_resize)
        terms = (
            np.take(x, index, axis) * _broadcast_along_axis(weight, axis, x)
            for index, weight in zip(indices, weights, strict=True)
        )
        if len(indices) <= _MAX_SEQUENTIAL_TAPS:
            return sum_in_order(terms)
        weighted = np.take(x, indices, axis) * _broadcast_along_axis(weights, axis, x)
        return np.asarray(reduce_sum(weighted, (axis,))).squeeze(axis)

    def resize_axis(self, x: TensorLike, axis_resize: AxisResize) -> TensorLike:
        """Resize one axis of `x`. Where possible, integer factors use traceable broadcasts and slices."""
        axis = axis_resize.axis
        factor = axis_resize.integer_factor
        if self.mode == "nearest":
            if not self.is_repetition(axis_resize):
                return np.take(x, self.find_nearest_indices(axis_resize), axis)
            phases = broadcast_to(
                _insert_phase_axis(x, axis), (*x.shape[: axis + 1], factor, *x.shape[axis + 1 :])
            )
        elif (
            self.mode == "linear" and factor in _POLYPHASE_FACTORS and self.transform in HALF_PIXEL_TRANSFORMS
        ):
            phases = _upsample_linear_polyphase(x, axis, factor)
        else:
            return self.interpolate_axis(x, axis_resize)
        return reshape(phases, (*x.shape[:axis], axis_resize.output_size, *x.shape[axis + 1 :]))


def _broadcast_along_axis(values: Array, axis: int, x: TensorLike) -> Array:
    """Append unit axes to `values` so that its last axis broadcasts along `axis` of `x`."""
    return values.reshape(*values.shape, *[1] * (x.ndim - axis - 1))


def _insert_phase_axis(x: TensorLike, axis: int) -> TensorLike:
    """Insert a unit axis after `axis`, for the outputs that each input element produces."""
    return x[(*[slice(None)] * (axis + 1), None)]


def _upsample_linear_polyphase(x: TensorLike, axis: int, factor: int) -> TensorLike:
    """Upsample `axis` linearly by `factor`, a power of two, with half-pixel coordinates.

    The coordinates are exact, so every input element uses the same weights. Its `factor` outputs lie along a
    new axis after `axis`.
    """
    length = x.shape[axis]
    padded = _insert_phase_axis(
        np.concatenate([narrow_axis(x, axis, 0, 1), x, narrow_axis(x, axis, length - 1, 1)], axis), axis
    )
    previous, current, following = (narrow_axis(padded, axis, start, length) for start in range(3))
    distance = _broadcast_along_axis((np.arange(factor // 2, dtype=x.dtype) + 0.5) / factor, axis, x)
    previous_weight = 0.5 - distance
    current_weight = 1 - distance
    return np.concatenate(
        [
            previous * previous_weight + current * (1 - previous_weight),
            current * current_weight + following * distance,
        ],
        axis + 1,
    )


def _blend_corners(x: TensorLike, axis_resizes: Sequence[AxisResize], method: _Filter) -> TensorLike:
    """Interpolate all axes at once, in ONNX Runtime's order of operations.

    An integer output is truncated toward zero, so the last bit of the sum can change it.
    """

    def weight_corner(corner: Sequence[tuple[Array, Array]]) -> TensorLike:
        values = x
        weights = []
        for axis_resize, (index, weight) in zip(axis_resizes, corner, strict=True):
            values = np.take(values, index, axis_resize.axis)
            weights.append(_broadcast_along_axis(weight, axis_resize.axis, x))
        return functools.reduce(operator.mul, weights[::-1]) * to_compute_dtype(values)

    return sum_in_order(
        map(
            weight_corner,
            itertools.product(
                *(zip(*method.compute_taps(axis_resize), strict=True) for axis_resize in axis_resizes)
            ),
        )
    )


def _resize_axes(
    x: TensorLike, axis_resizes: Sequence[AxisResize], method: _Filter, extrapolation_value: float = 0.0
) -> TensorLike:
    validate_choice(method.mode, "mode", ("nearest", "linear", "cubic"))
    shape = list(x.shape)
    for axis_resize in axis_resizes:
        shape[axis_resize.axis] = axis_resize.output_size
    check_tensor_size(shape, max(4, x.dtype.itemsize))
    if math.prod(shape) == 0:
        return np.zeros(shape, x.dtype)
    axis_resizes = [
        axis_resize
        for axis_resize in axis_resizes
        if axis_resize.integer_factor != 1 or axis_resize.roi != (0, 1)
    ]
    if not axis_resizes:
        return x
    # Downsample first, so that no intermediate tensor exceeds the larger of the input and the output.
    ordered = sorted(
        axis_resizes[::-1], key=lambda axis_resize: bool(axis_resize.output_size > axis_resize.input_size)
    )
    if method.mode == "nearest":
        y = functools.reduce(method.resize_axis, ordered, x)
    elif is_float(x.dtype):
        y = functools.reduce(method.resize_axis, ordered, to_compute_dtype(x)).astype(x.dtype)
    elif method.mode == "linear" and not method.antialias:
        y = convert_saturating(_blend_corners(x, axis_resizes, method), x.dtype)
    else:
        y = convert_saturating(
            np.rint(functools.reduce(method.resize_axis, ordered, to_compute_dtype(x))), x.dtype
        )
    if method.transform == CROP_TRANSFORM:
        for axis_resize in axis_resizes:
            coordinates = _broadcast_along_axis(
                axis_resize.compute_coordinates(CROP_TRANSFORM), axis_resize.axis, y
            )
            y = np.where(
                (coordinates < 0) | (coordinates > int(axis_resize.input_size) - 1),
                convert_saturating(np.array(extrapolation_value), x.dtype),
                y,
            )
    return y


@kernel("Resize", opsets=(11, None), traceable=True)
def resize(
    x: TensorLike,
    roi: TensorLike | None = None,
    scales: TensorLike | None = None,
    sizes: TensorLike | None = None,
    /,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> TensorLike:
    transform = validate_choice(coordinate_transformation_mode, "coordinate_transformation_mode", TRANSFORMS)
    nearest_mode = validate_choice(nearest_mode, "nearest_mode", _ROUNDINGS)
    roi = roi if transform == CROP_TRANSFORM else None
    axis_resizes = plan_axis_resizes(x.shape, roi, scales, sizes, axes, keep_aspect_ratio_policy)
    method = _Filter(
        mode=mode,
        transform=transform,
        nearest_mode=nearest_mode,
        cubic_coeff_a=cubic_coeff_a,
        exclude_outside=exclude_outside,
        antialias=antialias,
    )
    return _resize_axes(x, axis_resizes, method, extrapolation_value)


@kernel("Resize", opsets=(10, 10), traceable=True)
@kernel("Upsample", opsets=(9, None), traceable=True)
def upsample(x: TensorLike, scales: TensorLike, /, *, mode: str = "nearest") -> TensorLike:
    return _resize_axes(
        x,
        plan_axis_resizes(x.shape, roi=None, scales=scales, sizes=None, axes=None, policy="stretch"),
        _Filter(mode),
    )


@kernel("Upsample", opsets=(7, 8), traceable=True)
def upsample_by_attribute(x: TensorLike, /, *, scales: Sequence[float], mode: str = "nearest") -> TensorLike:
    return upsample(x, np.array(scales, np.float32), mode=mode)
