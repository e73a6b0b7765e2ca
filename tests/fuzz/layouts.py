"""Memory layouts in which a caller may pass a feed."""

import numpy as np

LAYOUTS = ["c"] * 9 + ["fortran", "channels_last", "strided", "reversed", "read_only", "unaligned", "swapped"]


def apply_layout(array, layout):
    """Return a new array with the values of `array` in the memory layout named by `layout`."""
    array = array.copy()
    if layout == "read_only":
        array.flags.writeable = False
    elif layout == "swapped":
        array = array.astype(array.dtype.newbyteorder())
    elif layout == "unaligned":
        array = np.frombuffer(bytearray(b"\0" + array.tobytes()), array.dtype, offset=1).reshape(array.shape)
    elif layout == "fortran":
        array = array.copy("F")
    elif layout == "channels_last" and array.ndim > 2:
        array = np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)
    elif layout == "strided" and array.ndim:
        array = np.repeat(array, 2, -1)[..., ::2]
    elif layout == "reversed" and array.ndim:
        array = array[::-1].copy()[::-1]
    return array
