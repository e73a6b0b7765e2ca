"""Reads and writes of a preallocated key-value cache, whose second to last axis is the position."""

import numpy as np

from qrun.numerics.dispatch import primitive
from qrun.numerics.tensor_like import TensorLike


@primitive
def read_cache(buffer: TensorLike, length: int) -> TensorLike:
    """Return a view of the first `length` positions of `buffer`."""
    return buffer[..., :length, :]


@primitive
def write_cache(buffer: TensorLike, present: TensorLike, length: int, token: TensorLike) -> TensorLike:
    """Store the positions of `present` from `length` on at the same positions of `buffer`.

    Return `token`. A program performs the store only if it uses that result.
    """
    np.asarray(buffer)[..., length : present.shape[-2], :] = present[..., length:, :]
    return token
