"""Allocation with a stricter alignment than NumPy guarantees."""

import numpy as np

from qrun.numerics.tensor_like import Array


def allocate_aligned(byte_count: int, alignment: int) -> Array:
    """Return an uninitialized uint8 array whose address is a multiple of `alignment`."""
    memory = np.empty(byte_count + alignment, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:byte_count]
