"""Interpolation at fractional coordinates. Along each axis, a sample is a weighted sum of a few taps."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

import numpy as np

from qrun.kernels.common.dtype_promotion import convert_dtype
from qrun.numerics.dispatch import clamp, to_compute_dtype
from qrun.numerics.selection import sum_weighted_rows, take_rows
from qrun.numerics.shape_ops import broadcast_to, make_size_scalar, move_axis, reshape
from qrun.numerics.tensor_like import Array, TensorLike

type Tap = tuple[TensorLike, TensorLike]
"""The index of the element that each sampling point reads along one axis, and its weight."""

INT64 = np.dtype(np.int64)
_MAX_COORDINATE = 2.0**40
"""Exceeds any dimension, and leaves room for index arithmetic in int64."""


def to_indices(coordinates: TensorLike) -> Array:
    """Convert integer-valued floats to int64 indices. Huge values and NaN become an out-of-bounds index."""
    bounded = np.where(np.abs(coordinates) < _MAX_COORDINATE, coordinates, -_MAX_COORDINATE)
    return bounded.astype(INT64)


def compute_linear_weight(distance: Array) -> Array:
    return np.where(np.abs(distance) < 1, 1 - np.abs(distance), 0)


def compute_cubic_weight(distance: TensorLike, a: float) -> Array:
    """Return Keys's cubic convolution kernel with coefficient `a`, evaluated at `distance`."""
    d = np.abs(distance)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def compute_linear_taps(coordinates: TensorLike) -> list[Tap]:
    """Return the two taps of linear interpolation at `coordinates`. Indices may be out of bounds."""
    floor = np.floor(coordinates)
    index = to_indices(floor)
    fraction = coordinates - floor
    return [(index, 1 - fraction), (index + 1, fraction)]


def sum_in_order[Tensor: TensorLike](terms: Iterable[Tensor]) -> Tensor:
    """Return the sum of `terms`, added from left to right."""
    return functools.reduce(operator.add, terms)


@overload
def convert_saturating(y: Array, dtype: np.dtype) -> Array: ...
@overload
def convert_saturating(y: TensorLike, dtype: np.dtype) -> TensorLike: ...
def convert_saturating(y: TensorLike, dtype: np.dtype) -> TensorLike:
    """Convert the floats `y` to `dtype`. Conversion to an integer truncates toward zero and saturates."""
    if dtype.kind in "iu" and dtype.itemsize < 4:
        y = clamp(y, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return convert_dtype(y, dtype)


class Sampler:
    """Reads a [batch, channel, ...] tensor at arbitrary points. Out-of-bounds elements read as zero.

    With `weighted`, values are converted to the compute dtype so that they can be interpolated.
    """

    def __init__(self, x: TensorLike, weighted: bool = True) -> None:
        self._spatial_sizes = [make_size_scalar(size, INT64) for size in x.shape[2:]]
        pixels = move_axis(to_compute_dtype(x) if weighted else x, 1, -1)
        zero = np.full((), "" if x.dtype.kind == "O" else 0, pixels.dtype)
        # One row per pixel, and a last row of zeros for out-of-bounds indices.
        rows = reshape(pixels, (math.prod(pixels.shape[:-1]), x.shape[1]))
        self._rows = np.concatenate([rows, broadcast_to(zero, (1, x.shape[1]))])
        if isinstance(self._rows, np.ndarray):
            self._rows = np.ascontiguousarray(self._rows)

    def _find_rows(self, batch_index: TensorLike | int, spatial_indices: Sequence[TensorLike]) -> TensorLike:
        row = batch_index
        inside: TensorLike | bool = True
        for axis_index, size in zip(spatial_indices, self._spatial_sizes, strict=True):
            row = row * size + axis_index
            inside = inside & (axis_index >= 0) & (axis_index < size)
        return np.where(inside, row, make_size_scalar(self._rows.shape[0] - 1, INT64))

    def _iter_corners(self, batch_index: TensorLike | int, taps: Sequence[Sequence[Tap]]) -> Iterator[Tap]:
        """Yield the rows and weights for each combination of one tap per axis, in row-major order."""
        for corner in itertools.product(*taps):
            weight = functools.reduce(operator.mul, (weight for _, weight in corner))
            yield (
                self._find_rows(batch_index, [index for index, _ in corner]),
                weight.astype(self._rows.dtype),
            )

    def gather_points(
        self, batch_index: TensorLike | int, spatial_indices: Sequence[TensorLike]
    ) -> TensorLike:
        """Return the values as [*points, channel], where `points` is the broadcast shape of all indices."""
        return take_rows(self._rows, self._find_rows(batch_index, spatial_indices))

    def iter_weighted_corners(
        self, batch_index: Array | int, taps: Sequence[Sequence[Tap]]
    ) -> Iterator[Array]:
        """Yield the weighted values for each combination of one tap per axis, in row-major order."""
        for rows, weight in self._iter_corners(batch_index, taps):
            yield np.take(self._rows, rows, 0) * np.asarray(weight)[..., None]

    def interpolate_points(self, batch_index: TensorLike, taps: Sequence[Sequence[Tap]]) -> TensorLike:
        """Return the sum of `iter_weighted_corners`, for `taps` that all have the shape of the points."""
        indices, weights = map(np.stack, zip(*self._iter_corners(batch_index, taps), strict=True))
        flat_shape = (indices.shape[0], math.prod(indices.shape[1:]))
        values = sum_weighted_rows(self._rows, reshape(indices, flat_shape), reshape(weights, flat_shape))
        return reshape(values, (*indices.shape[1:], self._rows.shape[1]))
