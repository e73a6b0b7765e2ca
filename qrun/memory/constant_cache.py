"""A cache of transformed constants, such as packed weights. An entry lives as long as its source constant."""

import contextlib
import mmap
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from qrun.numerics.tensor_like import Array

MIN_REGISTERED_ELEMENTS = 17
"""Transforming a smaller constant again costs less than registering it."""
_MAX_VALUE_KEY_ELEMENTS = 8192
"""An operand that is not a registered constant is keyed by its bytes, which is cheap only up to this size."""
_FAULT_SPAN_BYTES = 2 << 20
"""A page fault can map the neighboring pages of a file too, within an aligned span of this size."""
_UNCACHEABLE = object()

_TRANSFORMS_BY_CONSTANT: dict[int, dict[Hashable, tuple[Any, list[weakref.ref[object]]]]] = {}
"""Maps the `id` of a constant's base array to its entries: a result, and weak references to the operands."""


class TransformCall(NamedTuple):
    """A call of `get_cached_transform` on constants."""

    function: Callable[..., object]
    arrays: tuple[object, ...]
    options: Mapping[str, Hashable]
    result: object


_recorded_calls: ContextVar[list[TransformCall] | None] = ContextVar("recorded_calls", default=None)


@contextlib.contextmanager
def record_transforms() -> Iterator[list[TransformCall]]:
    """Yield a list that receives each transform of constants that the block requests."""
    calls: list[TransformCall] = []
    token = _recorded_calls.set(calls)
    try:
        yield calls
    finally:
        _recorded_calls.reset(token)


def make_read_only(value: object) -> None:
    """Mark the arrays in `value` as read-only, so that `Session.run` copies them before returning them."""
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    elif isinstance(value, list | tuple):
        for item in value:
            make_read_only(item)


def register_constant(constant: Array) -> None:
    """Declare that `constant`, and therefore every view of it, never changes."""
    base = get_base_array(constant)
    if id(base) not in _TRANSFORMS_BY_CONSTANT:
        _TRANSFORMS_BY_CONSTANT[id(base)] = {}
        weakref.finalize(base, _TRANSFORMS_BY_CONSTANT.pop, id(base), None)


def get_cached_transform[Result](
    function: Callable[..., Result], *arrays: object, **options: Hashable
) -> Result:
    """Return `function(*arrays, **options)`. The result must not be a view of the first array.

    The result is cached if the first array is a registered constant, and each other one is a registered
    constant, a small array or None.
    """
    entries = _TRANSFORMS_BY_CONSTANT.get(id(get_base_array(arrays[0])))
    operand_keys = tuple(map(_make_operand_key, arrays))
    if entries is None or _UNCACHEABLE in operand_keys:
        result = function(*arrays, **options)
        # Packing pads a tiny constant, such as the weights of a 16-element filter, to a matrix.
        if isinstance(arrays[0], np.ndarray) and arrays[0].size < MIN_REGISTERED_ELEMENTS:
            _record_call(TransformCall(function, arrays, options, result))
        return result
    key = (function, operand_keys, tuple(options.items()))
    entry = entries.get(key)
    # The key holds addresses, which a new constant can reuse after an operand has been freed.
    if entry is None or any(reference() is None for reference in entry[1]):
        result = function(*arrays, **options)
        make_read_only(result)
        if isinstance(result, np.ndarray):
            register_constant(result)
        constants = [base for base in map(get_base_array, arrays) if id(base) in _TRANSFORMS_BY_CONSTANT]
        entry = entries[key] = result, [weakref.ref(base) for base in constants]
        for array in arrays:
            release_mapped_pages(array)
    _record_call(TransformCall(function, arrays, options, entry[0]))
    return entry[0]


def _record_call(call: TransformCall) -> None:
    if (calls := _recorded_calls.get()) is not None:
        calls.append(call)


def release_mapped_pages(array: object) -> None:
    """Unmap the pages of `array` if it is part of a read-only file mapping. An access maps them again."""
    mapping = getattr(getattr(get_base_array(array), "base", None), "obj", None)
    if isinstance(array, np.ndarray) and isinstance(mapping, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        memory = np.frombuffer(mapping, np.uint8)
        start, stop = (address - memory.ctypes.data for address in byte_bounds(array))
        start -= start % _FAULT_SPAN_BYTES
        stop += -stop % _FAULT_SPAN_BYTES
        if array.size and not memory.flags.writeable:
            with contextlib.suppress(OSError):  # The process has locked its memory.
                mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)


def get_base_array(value: Any) -> Any:
    """Return the array at the end of the chain of views behind `value`. A non-array is returned unchanged."""
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray):
        value = value.base
    return value


def _make_operand_key(operand: object) -> Hashable:
    """Return a cache key by address for a constant or by content for a small array, else `_UNCACHEABLE`."""
    if operand is None:
        return None
    if not isinstance(operand, np.ndarray | np.generic):
        return _UNCACHEABLE
    if id(get_base_array(operand)) in _TRANSFORMS_BY_CONSTANT:
        return operand.__array_interface__["data"][0], operand.shape, operand.strides, operand.dtype
    if operand.size > _MAX_VALUE_KEY_ELEMENTS:
        return _UNCACHEABLE
    return operand.tobytes(), operand.shape, operand.dtype
