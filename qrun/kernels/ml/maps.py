"""ZipMap and CastMap, which convert between tensors and maps."""

from collections.abc import Mapping, Sequence

import numpy as np

from qrun.errors import KernelError
from qrun.kernels.common.dtype_promotion import convert_dtype
from qrun.kernels.common.number_parsing import parse_numbers
from qrun.kernels.common.validation import validate_choice
from qrun.kernels.registry import kernel
from qrun.limits import check_tensor_size
from qrun.numerics.tensor_like import Array

# The output dtype and the value of a missing key, which is that of ONNX Runtime.
_CAST_TARGETS: dict[str, tuple[np.dtype, object]] = {
    "TO_FLOAT": (np.dtype(np.float32), 0),
    "TO_INT64": (np.dtype(np.int64), 0),
    "TO_STRING": (np.dtype(object), "0.f"),
}


@kernel("ZipMap", domain="ai.onnx.ml")
def zip_map(
    x: Array, /, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[int | str, np.float32]]:
    """Return one map from class label to score for each row of `x`."""
    if bool(classlabels_int64s) == bool(classlabels_strings):
        raise KernelError(
            "both or neither of classlabels_int64s and classlabels_strings are set.", "Set exactly one."
        )
    labels: Sequence[int | str] = classlabels_int64s or classlabels_strings
    if x.dtype != np.float32:
        raise KernelError(f"x is {x.dtype}.", "Cast x to float32.")
    if x.ndim not in (1, 2) or x.shape[-1] != len(labels):
        raise KernelError(
            f"x has shape {list(x.shape)}, but there are {len(labels)} class labels.",
            f"Give x the shape [{len(labels)}] or [N, {len(labels)}].",
        )
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x)]


@kernel("CastMap", domain="ai.onnx.ml")
def cast_map(
    x: Mapping[int, object], /, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Array:
    """Return the values of `x` as one row: in key order if DENSE, or at the index of their key if SPARSE."""
    dtype, fill_value = _CAST_TARGETS[validate_choice(cast_to, "cast_to", _CAST_TARGETS)]
    validate_choice(map_form, "map_form", ("DENSE", "SPARSE"))
    if not isinstance(x, Mapping) or not all(isinstance(key, int | np.integer) for key in x):
        raise KernelError("x is not a map with integer keys.", "Pass a dict from int to float or to str.")
    keys = sorted(x)
    if map_form == "DENSE":
        return _cast_values([x[key] for key in keys], dtype).reshape(1, len(keys))
    if max_map < 1:
        raise KernelError(f"max_map is {max_map}.", "Set it to the length of the output.")
    if keys and keys[0] < 0:
        raise KernelError(f"x has the key {keys[0]}, but map_form is SPARSE.", "Use keys of 0 or more.")
    check_tensor_size((max_map,), dtype.itemsize)
    keys = [key for key in keys if key < max_map]
    y = np.full((1, max_map), fill_value, dtype)
    y[0, keys] = _cast_values([x[key] for key in keys], dtype)
    return y


def _cast_values(values: Sequence[object], dtype: np.dtype) -> Array:
    """Convert strings or float32 `values` to a vector of `dtype`."""
    items = [np.asarray(value).item() for value in values]
    if all(isinstance(item, str) for item in items):
        strings = np.array(items, object)
        return strings if dtype.hasobject else parse_numbers(strings, dtype).astype(dtype)
    numbers = np.array(items, np.float32)
    if dtype.hasobject:  # ONNX Runtime writes six decimals here, unlike in Cast.
        return np.char.mod("%f", numbers).astype(object)
    return np.asarray(convert_dtype(numbers, dtype))
