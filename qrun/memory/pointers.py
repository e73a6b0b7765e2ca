"""Scalars that hold the address of an array, so that machine code can take a table as an operand."""

import numpy as np

from qrun.numerics.tensor_like import Array


class Pointer(np.ndarray):
    """The memory of an address. It keeps `target` alive, and lets the plan cache relocate the address."""

    target: Array


def make_pointer(target: Array) -> Array:
    """Return an int64 scalar array that holds the address of the contiguous `target` and keeps it alive."""
    pointer = Pointer((), np.int64)
    pointer.target = target
    pointer[...] = target.ctypes.data
    return np.asarray(pointer)
