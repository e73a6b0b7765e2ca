"""ONNX element types as NumPy types."""

import functools
import re

import numpy as np

from qrun.errors import ModelError

_DTYPES_BY_ELEMENT_TYPE: dict[int, np.dtype] = {
    code: np.dtype(scalar_type)
    for code, scalar_type in enumerate(
        (np.float32, np.uint8, np.int8, np.uint16, np.int16, np.int32, np.int64, object, np.bool_)
        + (np.float16, np.float64, np.uint32, np.uint64, np.complex64, np.complex128),
        start=1,
    )
}
"""The first members of `TensorProto.DataType`. Most models need no other, and so need not import onnx."""


@functools.cache
def get_numpy_dtype(code: int) -> np.dtype:
    """Return the dtype of the ONNX element type number `code`. Strings have dtype `object`."""
    if code in _DTYPES_BY_ELEMENT_TYPE:
        return _DTYPES_BY_ELEMENT_TYPE[code]
    from onnx import helper

    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"{code} is not an ONNX element type.", "Export the model again.") from None


@functools.cache
def get_element_type(dtype: np.dtype) -> int:
    """Return the ONNX element type number of `dtype`."""
    for code, candidate in _DTYPES_BY_ELEMENT_TYPE.items():
        if candidate == dtype:
            return code
    from onnx import helper

    return helper.np_dtype_to_tensor_dtype(dtype)


def is_float(dtype: np.dtype) -> bool:
    """Return whether `dtype` is a real floating-point type, including those of ml_dtypes."""
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.type.__name__)


def is_integer(dtype: np.dtype) -> bool:
    """Return whether `dtype` is an integer type, including the 2- and 4-bit ones."""
    return dtype.kind in "iu" or (dtype.kind == "V" and "int" in dtype.type.__name__)


@functools.cache
def get_bit_width(dtype: np.dtype) -> int:
    """Return the bits per element in a file. In memory, a sub-byte element occupies a byte."""
    sub_byte_match = re.match(r"(?:u?int|float)([246])(?!\d)", dtype.name)
    return int(sub_byte_match[1]) if sub_byte_match else 8 * dtype.itemsize
