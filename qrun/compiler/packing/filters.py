"""Rearrange constant filters for an equivalent convolution that fills the registers better."""

import numpy as np

from qrun.numerics.tensor_like import Array


def interleave_filter_channels(w: Array) -> Array:
    """Return `w` with one channel, whose last axis alternates between the original channels."""
    return np.moveaxis(w, 1, -1).copy().reshape(len(w), 1, *w.shape[2:-1], -1)


def make_block_diagonal(w: Array, zero_point: Array, *, group: int, factor: int) -> Array:
    """Return `w` with `factor` groups merged into one, and `zero_point` for the added channels."""
    filter_count, channel_count, *kernel_shape = w.shape
    merged = np.empty((filter_count, factor, channel_count, *kernel_shape), w.dtype)
    merged[...] = zero_point[:, None]
    filters = np.arange(filter_count)
    merged[filters, filters // (filter_count // group) % factor] = w
    return merged.reshape(filter_count, factor * channel_count, *kernel_shape)
