"""Validation of the caller's feeds against the model's declared inputs, with safe dtype conversions."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from qrun.dtype_limits import get_integer_limits
from qrun.errors import InputError, QrunError
from qrun.graph.dtypes import is_float, is_integer
from qrun.graph.ir import Graph, Value, ValueInfo
from qrun.graph.shapes import Shape, format_shape, matches_shape
from qrun.numerics.tensor_like import Array
from qrun.passes.graph_cache import cache_per_graph

_UNMATCHED_DTYPE = np.dtype("V1")  # Used instead of None, which compares equal to float64.


class _InputSignature:
    """A declared input, preprocessed so that accepting a matching array takes only a few comparisons."""

    def __init__(self, info: ValueInfo) -> None:
        self.info = info
        is_numeric_tensor = info.kind == "tensor" and info.dtype is not None and not info.dtype.hasobject
        self.dtype = info.dtype if is_numeric_tensor else _UNMATCHED_DTYPE
        self.rank = None if info.shape is None else len(info.shape)
        axes = [axis for axis, size in enumerate(info.shape or ()) if isinstance(size, int)]
        self.get_static_sizes = operator.itemgetter(*axes) if axes else len
        self.expected_sizes = self.get_static_sizes(info.shape or ())


@cache_per_graph
def _build_signatures(graph: Graph) -> dict[str, _InputSignature]:
    return {info.name: _InputSignature(info) for info in graph.inputs}


def validate_feeds(graph: Graph, feeds: Mapping[str, object]) -> dict[str, Value]:
    """Return `feeds` converted to the declared dtypes, with None for each omitted optional input.

    Raises InputError for an unknown or missing input, a shape mismatch or an unsafe conversion.
    """
    declared = _build_signatures(graph)
    if type(feeds) is not dict and not isinstance(feeds, Mapping):
        example = ", ".join(f"{info.name!r}: ..." for info in graph.required_inputs[:3])
        raise InputError(f"feeds has type {type(feeds).__name__}.", f"Pass a dict: {{{example}}}.")
    validated: dict[str, Value] = {}
    for name, value in feeds.items():
        signature = declared.get(name)
        if signature is None:
            raise InputError(f"the model has no input {name!r}.", f"Its inputs are {list(declared)}.")
        if (
            type(value) is np.ndarray
            and value.dtype == signature.dtype
            and (
                signature.rank is None
                or (
                    value.ndim == signature.rank
                    and signature.get_static_sizes(value.shape) == signature.expected_sizes
                )
            )
            and value.flags.aligned
        ):
            validated[name] = value
        else:
            validated[name] = _convert_value(signature.info, value)
    if len(validated) < len(declared):
        for info in graph.required_inputs:
            if info.name not in validated and info.kind != "optional":
                raise InputError(
                    f"input {info.name!r} is missing.", "Provide a value for every required input."
                )
            validated.setdefault(info.name, None)
    return validated


def explain_dimension_conflict(graph: Graph, feeds: Mapping[str, object], error: QrunError) -> QrunError:
    """Return `error` from a failed run, prefixed with any two inputs that disagree on a named dimension.

    Such a conflict is not an error by itself. Exporters reuse one name for dimensions that can differ, such
    as the lengths of an attention mask and of the token IDs.
    """
    first_uses: dict[str, tuple[str, int]] = {}
    for info in graph.inputs:
        actual_shape = getattr(feeds.get(info.name), "shape", ())
        for dimension, size in zip(info.shape or (), actual_shape, strict=False):
            if isinstance(dimension, str) and dimension.isidentifier():
                first_name, first_size = first_uses.setdefault(dimension, (info.name, size))
                if first_size != size:
                    return InputError(
                        f"the dimension {dimension!r} is {first_size} in input {first_name!r} "
                        f"but {size} in input {info.name!r}, and the run fails: {error.cause}",
                        f"Use the same size for that dimension in both inputs. {error.remedy}",
                    )
    return error


def _convert_value(info: ValueInfo, value: Any) -> Value:
    """Convert a feed of any kind to its declared type. A map, or a map in a sequence, passes unchecked."""
    if info.kind == "map" or (info.kind == "optional" and value is None):
        return value
    if info.kind == "sequence" or (info.kind == "optional" and _is_sequence(value)):
        if not isinstance(value, list | tuple):
            raise InputError(
                f"input {info.name!r} is a sequence, but got {type(value).__name__}.",
                "Pass a list of arrays.",
            )
        items: list[Any] = [item if isinstance(item, dict) else _convert_dtype(info, item) for item in value]
        return items
    return _validate_shape(info, _convert_dtype(info, value))


def _is_sequence(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value)


def _convert_dtype(info: ValueInfo, value: object) -> Array:
    """Return `value` as an aligned array of the declared dtype, in native byte order."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"input {info.name!r} is not a tensor: {error}", "Pass a NumPy array.") from None
    if array.dtype.kind in "OSUT":
        return _convert_to_strings(info, array)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    source = array.dtype
    target = source if info.dtype is None else info.dtype
    mismatch = (
        f"input {info.name!r} is {source}, but the model expects {'text' if target.hasobject else target}"
    )
    if not (is_float(source) or is_integer(source) or source.kind in "bc"):
        raise InputError(
            f"input {info.name!r} is {source}, which is not an ONNX data type.", "Pass numbers or text."
        )
    if source == target:
        return array if array.flags.aligned else array.copy()
    if not array.size:
        return np.empty(array.shape, target)
    if target.hasobject or (source.kind == "c" and target.kind != "c"):
        raise InputError(f"{mismatch}.", "Pass data of that type.")
    if is_float(target) or target.kind == "c":
        return _convert_to_float(array, target, mismatch)
    if is_float(source):
        if is_integer(target) and target.itemsize <= 2:
            raise InputError(
                f"{mismatch}.",
                "The input is quantized: pass quantized values, round(x / scale) + zero_point. "
                "`qrun inspect` shows the scale and the zero point.",
            )
        raise InputError(f"{mismatch}.", f"If the values are integers, save them as {target}.")
    low, high = (
        (0, 1) if target.kind == "b" else (get_integer_limits(target).min, get_integer_limits(target).max)
    )
    if source.kind == "V":  # NumPy has no casts between the sub-byte integer dtypes.
        array = array.astype(np.int8)
    if int(array.min()) < low or int(array.max()) > high:
        raise InputError(
            f"{mismatch}, and values from {array.min()} to {array.max()} are out of range.",
            f"Pass values from {low} to {high}.",
        )
    return array.astype(target)


def _convert_to_float(array: Array, target: np.dtype, mismatch: str) -> Array:
    """Convert `array` to the float or complex dtype `target`, or raise InputError with the text `mismatch`.

    Floats may be rounded to a `target` of at least 16 bits, but finite values must stay finite. Every other
    conversion must be exact.
    """
    allows_rounding = (is_float(array.dtype) or array.dtype.kind == "c") and target.itemsize > 1
    if array.dtype.kind == "V":
        array = array.astype(np.float32)
    with np.errstate(all="ignore"):
        result = array.astype(target)
        if allows_rounding:
            is_unrepresentable = np.isfinite(array) & ~np.isfinite(result)
        else:
            is_unrepresentable = (result.real.astype(np.float64).astype(array.dtype) != array) & ~np.isnan(
                array
            )
    if is_unrepresentable.any():
        raise InputError(
            f"{mismatch}, which cannot represent the value {array[is_unrepresentable].flat[0]}.",
            f"Scale or round the data, and save it as {target}.",
        )
    return result


def _convert_to_strings(info: ValueInfo, array: Array) -> Array:
    items = array.ravel().tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        raise InputError(
            f"input {info.name!r} holds Python objects.", "Pass a NumPy array of numbers or text."
        )
    if info.dtype is not None and not info.dtype.hasobject:
        raise InputError(f"input {info.name!r} is text, but the model expects {info.dtype}.", "Pass numbers.")
    texts = [item if isinstance(item, str) else item.decode(errors="backslashreplace") for item in items]
    return np.array(texts, object).reshape(array.shape)


def _validate_shape(info: ValueInfo, array: Array) -> Array:
    """Return `array` if it has the declared shape. A single element is reshaped between [] and [1]."""
    if info.shape is None or matches_shape(array.shape, info.shape):
        return array
    if array.size == 1 and info.shape in ((), (1,)) and array.ndim <= 1:
        return array.reshape((1,) * len(info.shape))
    raise InputError(
        f"input {info.name!r} has shape {list(array.shape)}, "
        f"but the model expects {format_shape(info.shape)}.",
        _suggest_shape_fix(array.shape, info.shape),
    )


def _suggest_shape_fix(actual: tuple[int, ...], declared: Shape) -> str:
    """Return the suggested fix for an input whose `actual` shape does not match the `declared` shape."""
    add_batch_axis = "[None]" if len(actual) == len(declared) - 1 else ""
    shape = (1, *actual) if add_batch_axis else actual
    if add_batch_axis and matches_shape(shape, declared):
        return "Add the batch axis: x[None]."
    if len(shape) == len(declared) >= 3:
        axes = list(range(len(shape)))
        for permutation, direction in (
            ((0, axes[-1], *axes[1:-1]), "last to first"),
            ((0, *axes[2:], 1), "first to last"),
        ):
            if matches_shape(tuple(shape[axis] for axis in permutation), declared):
                return f"Move the channels from {direction}: x{add_batch_axis}.transpose{permutation}."
    if actual[:1] == (1,) and matches_shape(actual[1:], declared):
        return "Remove the extra first axis: x[0]."
    if len(actual) != len(declared):
        return f"Pass a tensor of rank {len(declared)}, not {len(actual)}."
    axis = next(axis for axis, size in enumerate(declared) if isinstance(size, int) and size != actual[axis])
    return f"Make axis {axis} of size {declared[axis]}, or export the model with a dynamic dimension there."
