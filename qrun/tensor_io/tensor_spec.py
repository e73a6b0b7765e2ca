"""Describe tensor file entries and the tensors that a model expects, and fit untyped or flat data to them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qrun.dtype_limits import get_integer_limits
from qrun.errors import InputError
from qrun.graph.shapes import Shape, format_shape
from qrun.numerics.tensor_like import Array
from qrun.tensor_io.stored_array import StoredArray

type DecodedValue = Array | list[DecodedValue] | dict[int | str, DecodedValue] | None
"""A tensor, a sequence, a map or an empty optional. Sequences and maps may be nested."""


class QuantParams(NamedTuple):
    """The scale and zero point of a quantized input. Both broadcast against the input."""

    scale: Array
    zero_point: Array


@dataclass(frozen=True)
class TensorSpec:
    """The expected properties of a value. They supply the dtype and shape if a file does not store them."""

    name: str = ""
    dtype: np.dtype | None = None
    shape: Shape | None = None
    kind: str = "tensor"
    quant_params: QuantParams | None = None


@dataclass(frozen=True)
class TensorFileEntry:
    """One value in a file, decoded on demand by `decode(spec)`.

    `position` is the index in a numbered name such as `arr_1` or `input_1.pb`. If the model has no tensor
    called `name`, the entry is an error with `is_name_required`, and is treated as unnamed without it.
    `open_rows()` returns the value for reading row by row, or None if it must be decoded whole.
    """

    path: Path
    decode: Callable[[TensorSpec], DecodedValue]
    name: str | None = None
    position: int | None = None
    is_name_required: bool = True
    open_rows: Callable[[], StoredArray | None] = lambda: None


def get_static_size(declared_shape: Shape) -> int:
    """Return the element count of `declared_shape` when every dynamic dimension is 1."""
    return math.prod(size for size in declared_shape if isinstance(size, int))


def format_required_count(count: int, declared_shape: Shape) -> str:
    """Format `count`, as "a multiple of `count`" if `declared_shape` has a dynamic dimension."""
    return (
        f"{count:,}" if all(isinstance(size, int) for size in declared_shape) else f"a multiple of {count:,}"
    )


def infer_shape(element_count: int, declared_shape: Shape) -> tuple[int, ...] | None:
    """Return the instance of `declared_shape` that has `element_count` elements, or None if there is none.

    The last dynamic dimension is inferred. If axis 0 is also dynamic, it is a batch of size 1. Raises
    InputError if the dynamic dimensions are ambiguous.
    """
    dynamic_axes = [axis for axis, size in enumerate(declared_shape) if not isinstance(size, int)]
    static_size = get_static_size(declared_shape)
    dynamic_size = element_count // static_size if dynamic_axes and static_size else 1
    if dynamic_size * static_size != element_count:
        return None
    if dynamic_size != 1 and len([axis for axis in dynamic_axes if axis]) > 1:
        raise InputError(
            f"its {element_count:,} values have no shape, "
            f"and {format_shape(declared_shape)} has several dynamic dimensions.",
            "Set them with --dim NAME=N, or use a format that stores the shape, such as .npy.",
        )
    return tuple(
        size if isinstance(size, int) else dynamic_size if axis == dynamic_axes[-1] else 1
        for axis, size in enumerate(declared_shape)
    )


def reshape_to_spec(values: Array, spec: TensorSpec) -> Array:
    """Reshape flat `values` to `spec.shape`. Raises InputError if the element count does not match."""
    if spec.shape is None:
        return values
    shape = infer_shape(values.size, spec.shape)
    if shape is None:
        raise InputError(
            f"it holds {values.size:,} values, but the shape {format_shape(spec.shape)} takes "
            f"{format_required_count(get_static_size(spec.shape), spec.shape)}.",
            "Check that the file is complete and is meant for this tensor.",
        )
    return values.reshape(shape)


def cast_if_representable(values: Array, dtype: np.dtype | None) -> Array:
    """Cast `values` to `dtype`, or return them unchanged if the cast would do more than round floats."""
    if dtype is None or dtype.kind == "O" or values.dtype.kind not in "biuf":
        return values
    if dtype.kind == "b" or "int" in dtype.name:
        low, high = (
            (0, 1) if dtype.kind == "b" else (get_integer_limits(dtype).min, get_integer_limits(dtype).max)
        )
        if values.size and not (low <= values.min().item() and values.max().item() <= high):
            return values
        if values.dtype.kind == "f" and (values != np.rint(values)).any():
            return values
        return values.astype(dtype)
    with np.errstate(over="ignore"):
        result = values.astype(dtype)
    return result if np.array_equal(np.isfinite(result), np.isfinite(values)) else values
