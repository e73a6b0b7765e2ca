"""Get the address of an array's first element, which every run needs for each input and output.

`ndarray.ctypes.data` creates a Python object on each call, which is slow next to a small model. On CPython,
NumPy's C struct has the address directly after the object header. That layout is not a public Python API, so
it is verified at import, and `ndarray.ctypes.data` is the fallback.
"""

import ctypes
import sys
from collections.abc import Callable

import numpy as np

from qrun.numerics.tensor_like import Array

_DATA_FIELD_OFFSET = object.__basicsize__
_get_pointer_at = ctypes.c_size_t.from_address


def _read_data_field(array: Array) -> int:
    return _get_pointer_at(id(array) + _DATA_FIELD_OFFSET).value


def _get_ctypes_address(array: Array) -> int:
    return array.ctypes.data


def select_address_getter() -> Callable[[Array], int]:
    """Return the fastest function that agrees with `ndarray.ctypes.data` on arrays and their views."""
    # Only CPython's id() is an address, and the read must stay inside the array object.
    field_stop = _DATA_FIELD_OFFSET + ctypes.sizeof(ctypes.c_size_t)
    if sys.implementation.name != "cpython" or field_stop > np.ndarray.__basicsize__:
        return _get_ctypes_address
    base = np.zeros((3, 4), np.float32)
    probes = (base, base[1:, 2:], base[::-1].T, base[2, 3:], np.frombuffer(bytes(8), np.uint8, offset=3))
    is_valid = all(_read_data_field(probe) == probe.ctypes.data for probe in probes)
    return _read_data_field if is_valid else _get_ctypes_address


get_data_address = select_address_getter()
