"""Pickle objects for the on-disk cache without the weights that they refer to.

An array inside a known source, such as a model's constant, is stored as a reference to that source. Any other
array is stored by value if it is a parameter vector, such as a bias, or one repeated value. Otherwise
the object is not cacheable. Strides are preserved, because compiled programs contain them.
"""

import bisect
import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from qrun.memory.constant_cache import get_base_array
from qrun.memory.pointers import Pointer, make_pointer
from qrun.numerics.tensor_like import Array

_MAX_SCALAR_ELEMENTS = 16
"""Arrays up to this size are scales, zero points, shapes and the like, and are always stored by value."""
_VECTOR_BUDGET_DIVISOR = 8
"""The vectors that one object stores by value total at most this fraction of the model's weights."""


class NotCacheableError(pickle.PicklingError):
    """An object cannot be stored without weights or addresses."""


class Call:
    """Pickles as the result of `function(*arguments)`."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._reduction


class Reference:
    """Pickles as the object that the `resolve_reference` of `load_object` returns for `key`."""

    def __init__(self, *key: object) -> None:
        self.key = key


class ReferencePickler(pickle.Pickler):
    """Pickles one object. `sources` pairs arrays with the `Reference` or `Call` that yields each again."""

    def __init__(self, sources: Iterable[tuple[Array, Reference | Call]], weight_bytes: int) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self.view_count = 0
        """The number of arrays that were stored as references."""
        self._vector_budget = weight_bytes // _VECTOR_BUDGET_DIVISOR
        extents = [
            (*byte_bounds(array), array, origin)
            for array, origin in sources
            if array.size and not array.dtype.hasobject and get_base_array(array).flags.forc
        ]
        self._sources: list[tuple[int, int, Array, Reference | Call]] = []
        """The sources by address, without those that lie inside another."""
        for extent in sorted(extents, key=lambda extent: (extent[0], -extent[1])):
            if not self._sources or extent[1] > self._sources[-1][1]:
                self._sources.append(extent)

    def dump_object(self, value: object) -> bytes | None:
        """Return the pickle of `value`, or None if it is not cacheable."""
        try:
            self.dump(value)
        except pickle.PicklingError, TypeError, RecursionError:
            import logging  # A process that only reads the cache starts sooner without it.

            logging.getLogger(__name__).debug("an object is not cacheable", exc_info=True)
            return None
        return self._file.getvalue()

    def persistent_id(self, value: object) -> object:
        return value.key if type(value) is Reference else None

    def reducer_override(self, value: object) -> Any:
        return self.reduce_array(value).__reduce__() if isinstance(value, np.ndarray) else NotImplemented

    def reduce_array(self, array: Array) -> Call:
        """Return the call that recreates `array`."""
        geometry = array.shape, array.strides, array.dtype
        low, high = byte_bounds(array)
        address = array.ctypes.data
        index = bisect.bisect(self._sources, low, key=lambda extent: extent[0]) - 1
        if array.size and index >= 0 and high <= self._sources[index][1]:
            self.view_count += 1
            *_, source, origin = self._sources[index]
            return Call(_make_view, origin, address - source.ctypes.data, *geometry)
        if isinstance(base := get_base_array(array), Pointer):
            return Call(_make_view, Call(make_pointer, base.target), 0, *geometry)
        return self.reduce_by_value(array)

    def reduce_by_value(self, array: Array) -> Call:
        """Return the call that recreates `array` from its elements, if the cache may hold them."""
        if not array.size:
            return Call(np.empty, array.shape, array.dtype)
        elements = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
        low, high = byte_bounds(elements)
        if elements.size > _MAX_SCALAR_ELEMENTS:
            self._vector_budget -= high - low
            if self._vector_budget < 0 or not (elements.size in elements.shape or _is_uniform(elements)):
                raise NotCacheableError(f"an array of shape {array.shape} is not a parameter vector")
        if array.dtype.hasobject:
            return Call(np.array, array.tolist(), object)
        offset = elements.ctypes.data - low
        # Only the elements are copied: the bytes between them may be weights.
        content = bytearray(high - low)
        np.ndarray(elements.shape, array.dtype, content, offset, elements.strides)[...] = elements
        return Call(np.ndarray, array.shape, array.dtype, bytes(content), offset, array.strides)


def _is_uniform(array: Array) -> bool:
    """Return whether all elements of `array` are equal, as in a block of zeros."""
    return bool((array == array.flat[0]).all())


def _make_view(
    source: Array, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype
) -> Array:
    """Return the view that starts `offset` bytes after the first element of `source`."""
    if offset == 0 and (source.shape, source.strides, source.dtype) == (shape, strides, dtype):
        return source
    base = get_base_array(source)
    if base is not source:
        offset += source.ctypes.data - base.ctypes.data
    view = np.ndarray(shape, dtype, base, offset, strides)
    view.flags.writeable = False
    return view


def load_object(content: bytes, resolve_reference: Callable[..., object]) -> object:
    """Unpickle `content`, with `resolve_reference(*key)` in place of each `Reference`."""
    unpickler = pickle.Unpickler(io.BytesIO(content))
    unpickler.persistent_load = lambda key: resolve_reference(*key)  # type: ignore[method-assign]
    return unpickler.load()
