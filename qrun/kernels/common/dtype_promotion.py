"""Promotion to the dtype that a kernel computes in, and conversion back to its output dtype."""

from collections.abc import Callable
from typing import overload

import numpy as np

from qrun.dtype_limits import get_integer_limits
from qrun.errors import KernelError
from qrun.graph.dtypes import is_float, is_integer
from qrun.numerics.dispatch import to_compute_dtype, truncate_to_integer
from qrun.numerics.tensor_like import Array, TensorLike


@overload
def widen_narrow_float(x: Array) -> Array: ...
@overload
def widen_narrow_float(x: TensorLike) -> TensorLike: ...
def widen_narrow_float(x: TensorLike) -> TensorLike:
    """Return `x` as float32 if it is a float narrower than 32 bits, and otherwise unchanged."""
    return to_compute_dtype(x) if is_float(x.dtype) else x


@overload
def to_float(x: Array) -> Array: ...
@overload
def to_float(x: TensorLike) -> TensorLike: ...
def to_float(x: TensorLike) -> TensorLike:
    """Return `x` as floating point: narrow floats become float32, and integers become float64."""
    if is_float(x.dtype):
        return to_compute_dtype(x)
    if not is_integer(x.dtype):
        raise KernelError(f"an input is {x.dtype}, which is not a numeric type.", "Cast it to float32.")
    return x.astype(np.float64)


@overload
def convert_dtype(x: Array, dtype: np.dtype) -> Array: ...
@overload
def convert_dtype(x: TensorLike, dtype: np.dtype) -> TensorLike: ...
def convert_dtype(x: TensorLike, dtype: np.dtype) -> TensorLike:
    """Return `x.astype(dtype)` with the same result on every CPU.

    A float saturates when converted to a 32-bit or 64-bit integer. For 8 or 16 bits, it saturates to int32
    and then wraps. Outside the range of a 2-bit or 4-bit integer it becomes 0, as in `onnx.reference` and
    ONNX's node tests.
    """
    if x.dtype != dtype and is_float(x.dtype) and is_integer(dtype):
        x = truncate_to_integer(
            to_compute_dtype(x), dtype=dtype if dtype.itemsize >= 4 else np.dtype(np.int32)
        )
        if dtype.kind == "V":
            limits = get_integer_limits(dtype)
            x = np.where((x < limits.min) | (x > limits.max), 0, x)
    return x if x.dtype == dtype else x.astype(dtype)


def apply_in_float(function: Callable[[TensorLike], TensorLike], x: TensorLike) -> TensorLike:
    """Evaluate `function(x)` in floating point, and round the result once to `x.dtype`."""
    return convert_dtype(function(to_float(x)), x.dtype)
