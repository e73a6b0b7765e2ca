"""Summarize how the mismatched elements of a tensor are distributed."""

from dataclasses import dataclass

import numpy as np

from qrun.analysis.metrics import Mismatch
from qrun.numerics.tensor_like import Array

_MAX_HEAT_MAP_SHAPE = (14, 56)
"""The rows and columns that fit in a terminal report."""
_MAX_EXAMPLES = 3


@dataclass(frozen=True)
class ErrorMap:
    """Statistics of the errors (device minus expected, in LSB for integers) of one tensor.

    `differing` of its `count` elements mismatch. `by_channel` counts them at each index of `channel_axis`.
    `by_position` is a downsampled heat map of the mismatch fraction over the other axes, with the last axis
    as columns. `region` holds the first and last index with a mismatch on each axis.
    """

    shape: tuple[int, ...]
    count: int
    differing: int
    max_error: float
    mean_error: float
    channel_axis: int | None
    by_channel: list[int]
    by_position: list[list[float]]
    region: list[tuple[int, int]]
    examples: list[Mismatch]


def build_error_map(device: Array, expected: Array, mismatch_mask: Array, channels_first: bool) -> ErrorMap:
    """Summarize the elements that `mismatch_mask` selects, of which there must be at least one.

    The channel axis is 1 if `channels_first` is set, and otherwise the last axis.
    """
    errors = device[mismatch_mask].astype(np.float64) - expected[mismatch_mask].astype(np.float64)
    axis = (
        None
        if not mismatch_mask.ndim
        else 1
        if channels_first and mismatch_mask.ndim > 1
        else mismatch_mask.ndim - 1
    )
    counts_by_axis = [
        np.moveaxis(mismatch_mask, index, 0).reshape(size, -1).sum(1)
        for index, size in enumerate(mismatch_mask.shape)
    ]
    example_indices = np.flatnonzero(mismatch_mask)[:_MAX_EXAMPLES]
    return ErrorMap(
        shape=mismatch_mask.shape,
        count=mismatch_mask.size,
        differing=errors.size,
        max_error=float(np.abs(errors).max()),
        mean_error=float(errors.mean()),
        channel_axis=axis,
        by_channel=[] if axis is None else counts_by_axis[axis].tolist(),
        by_position=[] if axis is None else _build_heat_map(mismatch_mask.mean(axis)),
        region=[(int(indices[0]), int(indices[-1])) for indices in map(np.flatnonzero, counts_by_axis)],
        examples=[
            Mismatch(
                tuple(map(int, np.unravel_index(index, mismatch_mask.shape))),
                device.flat[index],
                expected.flat[index],
            )
            for index in example_indices
        ],
    )


def _build_heat_map(fractions: Array) -> list[list[float]]:
    """Average `fractions` over its leading axes, and downsample the last two to the heat map's size."""
    fractions = np.atleast_2d(fractions)
    fractions = fractions.reshape(-1, *fractions.shape[-2:]).mean(0)
    for axis, max_size in enumerate(_MAX_HEAT_MAP_SHAPE):
        parts = np.array_split(fractions, min(max_size, fractions.shape[axis]), axis)
        fractions = np.stack([part.mean(axis) for part in parts], axis)
    return fractions.tolist()
