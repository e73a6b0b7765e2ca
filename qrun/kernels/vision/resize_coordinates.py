"""Output sizes and source coordinates of Resize. Coordinates are float32, as in ONNX Runtime."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qrun.errors import KernelError
from qrun.kernels.common.arguments import normalize_axes
from qrun.kernels.common.validation import validate_choice
from qrun.numerics.tensor_like import Array, TensorLike

HALF_PIXEL_TRANSFORMS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
CROP_TRANSFORM = "tf_crop_and_resize"
TRANSFORMS = (*HALF_PIXEL_TRANSFORMS, "asymmetric", "align_corners", "tf_half_pixel_for_nn", CROP_TRANSFORM)


@dataclass(frozen=True)
class AxisResize:
    """The resizing of one axis. Without `explicit_scale`, the scale is `output_size / input_size`."""

    axis: int
    input_size: int
    output_size: int
    explicit_scale: float | None = None
    roi: tuple[float, float] = (0.0, 1.0)

    @property
    def scale(self) -> np.float32:
        if self.explicit_scale is None:
            return np.float32(self.output_size) / np.float32(self.input_size)
        return np.float32(self.explicit_scale)

    @property
    def integer_factor(self) -> int:
        """The scale if it is an integer, and otherwise 0. Symbolic sizes stay symbolic."""
        if self.explicit_scale is not None:
            return int(self.explicit_scale) if self.explicit_scale.is_integer() else 0
        return (
            int(self.output_size // self.input_size)
            if self.input_size > 0 and self.output_size % self.input_size == 0
            else 0
        )

    def compute_coordinates(self, transform: str) -> Array:
        """Return the input coordinate of each output index under the mode `transform`."""
        index = np.arange(self.output_size).astype(np.float32)
        last_index = self.input_size - 1
        scale = self.scale
        if transform == CROP_TRANSFORM:
            start, end = map(np.float32, self.roi)
            if self.output_size == 1:
                return index + 0.5 * (start + end) * last_index
            return start * last_index + index * (end - start) * last_index / (self.output_size - 1)
        if self.output_size == 1 and transform in ("align_corners", "pytorch_half_pixel"):
            return index
        if transform == "align_corners":
            return index * last_index / (self.output_size - 1)
        if transform == "asymmetric":
            return index / scale
        if transform == "half_pixel_symmetric":
            offset = self.input_size / 2 * (1 - self.output_size / (scale * self.input_size))
            return (offset + (index.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32)
        centers = (index + 0.5) / scale
        return centers if transform == "tf_half_pixel_for_nn" else centers - 0.5


def _read_optional_vector(tensor: TensorLike | None, name: str, count: int) -> list[Any]:
    """Return the `count` values of the input `name`, or an empty list if it is omitted or empty."""
    if tensor is None or tensor.size == 0:
        return []
    if tensor.shape != (count,):
        raise KernelError(f"{name} has shape {list(tensor.shape)}.", f"Give it {count} values.")
    return tensor.tolist()


def _compute_output_size(axis: int, input_size: int, scale: float) -> int:
    if not 0 < scale < math.inf:
        raise KernelError(f"the scale of axis {axis} is {scale}.", "Give finite scales above 0.")
    if scale.is_integer():
        return input_size * int(scale)
    return int(np.float32(input_size) * np.float32(scale))  # In float64, 10 * 0.7f would fall short of 7.


def plan_axis_resizes(
    shape: Sequence[int],
    roi: TensorLike | None,
    scales: TensorLike | None,
    sizes: TensorLike | None,
    axes: Sequence[int] | None,
    policy: str,
) -> list[AxisResize]:
    """Return the resizing of each of `axes`, in ascending order. `policy` is keep_aspect_ratio_policy."""
    resized_axes = normalize_axes(axes or range(len(shape)), len(shape))
    count = len(resized_axes)
    input_sizes = [shape[axis] for axis in resized_axes]
    axis_scales = _read_optional_vector(scales, "scales", count)
    output_sizes = _read_optional_vector(sizes, "sizes", count)
    if bool(axis_scales) == bool(output_sizes):
        raise KernelError("it has both scales and sizes, or neither.", "Give exactly one of them.")
    if axis_scales:
        output_sizes = list(map(_compute_output_size, resized_axes, input_sizes, axis_scales, strict=True))
    elif any(
        size < 0 or (length == 0 and size > 0) for size, length in zip(output_sizes, input_sizes, strict=True)
    ):
        raise KernelError(
            f"sizes is {output_sizes} for an input of shape {list(shape)}.",
            "Give sizes of 0 or more, and keep empty axes empty.",
        )
    elif (
        validate_choice(policy, "keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"))
        == "stretch"
    ):
        axis_scales = [None] * count
    else:
        candidates = [int(size) / int(length) for size, length in zip(output_sizes, input_sizes, strict=True)]
        scale = min(candidates) if policy == "not_larger" else max(candidates)
        axis_scales = [scale] * count
        output_sizes = [int(scale * int(length) + 0.5) for length in input_sizes]
    roi_bounds = _read_optional_vector(roi, "roi", 2 * count) or [0.0] * count + [1.0] * count
    axis_rois = zip(roi_bounds[:count], roi_bounds[count:], strict=True)
    axis_resizes = map(
        AxisResize, resized_axes, input_sizes, output_sizes, axis_scales, axis_rois, strict=True
    )
    return sorted(axis_resizes, key=lambda stretch: stretch.axis)
