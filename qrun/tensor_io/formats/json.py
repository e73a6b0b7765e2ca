"""Read and write JSON tensors: nested lists, objects that map names to them, and Polygraphy's files."""

import base64
import functools
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qrun.errors import InputError
from qrun.numerics.tensor_like import Array
from qrun.tensor_io.formats.binary import decode_npy
from qrun.tensor_io.tensor_spec import (
    DecodedValue,
    TensorFileEntry,
    TensorSpec,
    cast_if_representable,
    reshape_to_spec,
)

_NON_FINITE_LITERALS = ("NaN", "Infinity", "-Infinity")
_FORMAT_REMEDY = 'Write a list of numbers, nested or flat, or an object such as {"x": [1, 2]}.'


def load_json(path: Path) -> Any:
    """Parse `path` as JSON. Raises InputError for invalid syntax or a duplicate key."""
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=_build_object)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"it is not valid JSON: {error}.",
            "Correct the syntax at that position, and save the file as UTF-8.",
        ) from None


def _build_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members = dict(pairs)
    if len(members) < len(pairs):
        key, count = Counter(key for key, _ in pairs).most_common(1)[0]
        raise InputError(f"an object has the key {key!r} {count} times.", "Give each key once.")
    return members


def read_json(path: Path) -> list[list[TensorFileEntry]]:
    """Return one list of entries for each sample in the JSON file `path`."""
    document = load_json(path)
    if isinstance(document, dict) and document.get("polygraphy_class") == "RunResults":
        try:  # Of several runners, the first is the reference.
            samples = [dict(iteration["outputs"]) for iteration in document["lst"][0][1]]
        except LookupError, TypeError, ValueError:
            raise InputError("its Polygraphy results are incomplete.", "Save them again.") from None
    elif isinstance(document, list) and document and all(isinstance(item, dict) for item in document):
        samples = document
    elif isinstance(document, dict) and "polygraphy_class" not in document:
        samples = [document]
    else:
        return [[TensorFileEntry(path, functools.partial(_decode_value, document))]]
    return [
        [
            TensorFileEntry(path, functools.partial(_decode_value, value), name)
            for name, value in sample.items()
        ]
        for sample in samples
    ]


def _decode_value(value: object, spec: TensorSpec) -> DecodedValue:
    """Convert the parsed JSON `value` to a value of `spec.kind`."""
    if spec.kind == "optional" and value is None:
        return None
    if spec.kind == "sequence" and isinstance(value, list):
        return [_decode_value(item, TensorSpec(dtype=spec.dtype)) for item in value]
    try:
        if isinstance(value, dict):
            return decode_npy(base64.b64decode(value.get("values", value)["array"]), spec)
        items = np.array(value, object)
        if spec.dtype is not None and spec.dtype.kind == "O":
            return items.astype(str).astype(object)
        numbers = [float(item) if item in _NON_FINITE_LITERALS else item for item in items.ravel().tolist()]
    except ValueError, TypeError, KeyError, AttributeError:
        raise InputError("it holds something other than a tensor.", _FORMAT_REMEDY) from None
    for item in numbers:
        if isinstance(item, list):
            raise InputError("its lists differ in length.", "Give every row the same number of values.")
        if not isinstance(item, int | float):
            raise InputError(f"it holds {json.dumps(item)[:40]} where a number is expected.", _FORMAT_REMEDY)
    values = make_number_array(numbers).reshape(items.shape)
    if not values.size and spec.shape and 0 in spec.shape:  # Nested lists end at the first empty axis.
        values = reshape_to_spec(values, spec)
    has_complex_pairs = values.shape[-1:] == (2,) and (
        spec.shape is None or values.ndim == len(spec.shape) + 1
    )
    if spec.dtype is not None and spec.dtype.kind == "c" and has_complex_pairs:
        values = values.astype(np.float64).view(np.complex128)[..., 0]
        return values.astype(spec.dtype)
    return cast_if_representable(values, spec.dtype)


def make_number_array(numbers: Sequence[int | float]) -> Array:
    """Return `numbers` as int64 or uint64 if they are integers in range, else as float64."""
    if all(isinstance(number, int) for number in numbers):
        for dtype in (np.int64, np.uint64):
            if (
                np.iinfo(dtype).min <= min(numbers, default=0)
                and max(numbers, default=0) <= np.iinfo(dtype).max
            ):
                return np.array(numbers, dtype)
    try:
        return np.array(numbers, np.float64)
    except OverflowError:
        raise InputError("it holds a number too large for any type.", "Check its values.") from None


def to_json_lists(values: Array) -> object:
    """Return `values` as nested lists that are valid in strict JSON and that `read_json` accepts.

    Non-finite floats become strings, and complex numbers become [real, imaginary] pairs.
    """
    if values.dtype.kind == "c":
        return to_json_lists(np.stack([values.real, values.imag], -1))
    if "float" not in values.dtype.name:
        return values.tolist()
    float64_values = np.asarray(values, np.float64)  # A map's values are scalars, not arrays.
    if np.isfinite(float64_values).all():
        return float64_values.tolist()
    items = float64_values.astype(object)
    for literal, mask in zip(
        _NON_FINITE_LITERALS,
        (np.isnan(float64_values), float64_values == np.inf, float64_values == -np.inf),
        strict=True,
    ):
        items[mask] = literal
    return items.tolist()
