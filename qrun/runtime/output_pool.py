"""A pool of output buffers, each of which is reused after the caller has released its result.

The system's allocator returns large blocks to the OS, and faulting in new pages can cost more than computing
their content.
"""

import contextlib
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from qrun.graph.ir import Value
from qrun.memory.alignment import allocate_aligned
from qrun.numerics.tensor_like import Array

_MIN_POOLED_BYTES = 16 << 10
"""The system's allocator is as fast for smaller blocks."""
_MIN_CAPACITY_BYTES = 64 << 20
"""The free memory that a pool may retain, however small the outputs of a run are."""
_ALIGNMENT_BYTES = 64
"""The size of the widest vector register."""

_in_use: dict[int, weakref.ref[Array]] = {}
"""The base array of each pooled result that is still referenced, keyed by its `id`."""


class OutputPool:
    """Free blocks by size class. They total at most 64 MiB, or the largest `allocate_all` request if larger.

    Blocks are released from any thread and from the garbage collector, so the pool takes no lock: each
    container operation is atomic, and `_evict_excess_blocks` recomputes the byte count.
    """

    def __init__(self) -> None:
        self._free_blocks: dict[int, deque[memoryview]] = {}  # The most recently requested size is last.
        self._free_bytes = 0
        self._capacity_bytes = _MIN_CAPACITY_BYTES

    def allocate_all(self, shapes: Iterable[Sequence[int]], dtypes: Iterable[np.dtype]) -> list[Array]:
        """Return one uninitialized array for each shape and dtype."""
        arrays = list(map(self.allocate_array, shapes, dtypes, strict=True))
        requested_bytes = sum([array.nbytes for array in arrays])
        if 2 * requested_bytes > self._capacity_bytes:
            block_bytes = sum(_round_to_size_class(array.nbytes) for array in arrays)
            self._capacity_bytes = max(self._capacity_bytes, block_bytes)
        return arrays

    def select_allocator(
        self, shape: Sequence[int], dtype: np.dtype
    ) -> Callable[[Sequence[int], np.dtype], Array]:
        """Return the fastest function that equals `allocate_array` for these arguments."""
        return np.empty if math.prod(shape) * dtype.itemsize < _MIN_POOLED_BYTES else self.allocate_array

    def allocate_array(self, shape: Sequence[int], dtype: np.dtype) -> Array:
        """Return an uninitialized array, whose memory returns to the pool when the array is freed."""
        element_count = math.prod(shape)
        if element_count * dtype.itemsize < _MIN_POOLED_BYTES:
            return np.empty(shape, dtype)
        size = _round_to_size_class(element_count * dtype.itemsize)
        blocks = self._free_blocks[size] = self._free_blocks.pop(size, deque())
        try:
            block = blocks.pop()
            self._free_bytes -= size
        except IndexError:
            block = allocate_aligned(size, _ALIGNMENT_BYTES).data
        # NumPy makes every view of the result refer to `base`, so `base` is freed with the last view.
        base = np.frombuffer(block, dtype, element_count)
        key = id(base)
        pool_reference = weakref.ref(self)

        def release_block(_: object) -> None:
            _in_use.pop(key, None)
            if (pool := pool_reference()) is not None:
                pool._add_free_block(block)

        _in_use[key] = weakref.ref(base, release_block)
        return base.reshape(shape)

    def _add_free_block(self, block: memoryview) -> None:
        self._free_blocks.setdefault(block.nbytes, deque()).append(block)
        self._free_bytes += block.nbytes
        if self._free_bytes > self._capacity_bytes:
            self._evict_excess_blocks()

    def _evict_excess_blocks(self) -> None:
        """Free the blocks beyond the capacity, starting with the least recently requested size."""
        retained_bytes = 0
        for size, blocks in reversed(self._free_blocks.copy().items()):
            retained_count = (self._capacity_bytes - retained_bytes) // size
            with contextlib.suppress(IndexError):  # Another thread took the last block.
                while len(blocks) > retained_count:
                    blocks.popleft()
            retained_bytes += size * min(len(blocks), retained_count)
        self._free_bytes = retained_bytes


def _round_to_size_class(byte_count: int) -> int:
    """Round up to one of four sizes per power of two, so that slowly growing outputs reuse their blocks."""
    granularity = 1 << max(byte_count.bit_length() - 3, 0)
    return byte_count + -byte_count % granularity


def get_base_ids(values: Iterable[object]) -> set[int]:
    """Return the `id` of each object that owns the memory of one of `values`, or of a sequence element."""
    base_ids = set()
    for value in values:
        if isinstance(value, list):
            base_ids |= get_base_ids(value)
        else:
            base_ids.add(id(_get_base(value)))
    return base_ids


def copy_if_aliased(value: Value, shared_ids: set[int]) -> Value:
    """Return `value` in C order, in memory that nothing else refers to, and add its base to `shared_ids`.

    Every array that outlives a run, such as a folded constant, is read-only and is therefore copied.
    """
    if isinstance(value, list):
        return [item.copy() for item in value]
    if not isinstance(value, np.ndarray):
        return value
    base = value if value.base is None else value.base
    flags = value.flags
    covers_base = value is base or (id(base) in _in_use and base.nbytes == value.nbytes)
    if not (covers_base and flags.writeable and flags.c_contiguous) or id(base) in shared_ids:
        return value.copy()
    shared_ids.add(id(base))
    return value


def _get_base(value: object) -> object:
    """Return the object that owns the memory of `value`."""
    base = getattr(value, "base", None)
    return value if base is None else base
