"""One block of memory for all intermediate tensors, in which buffers with disjoint live ranges overlap."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from qrun.compiler.ir.layout import ARENA_PADDING_BYTES
from qrun.memory.alignment import allocate_aligned
from qrun.numerics.tensor_like import Array

_ALIGNMENT_BYTES = 64
"""A cache line, and the widest vector register."""
_MAX_SHARING_BUFFERS = 128
"""If more buffers are live at once, the longest-lived get memory of their own. Planning thus stays linear."""


def allocate_arena_memory(byte_count: int) -> Array:
    """Return `byte_count` bytes plus one eighth, so that slowly growing inputs rarely need a reallocation."""
    return allocate_aligned(byte_count + byte_count // 8, _ALIGNMENT_BYTES)


class Arena:
    """The scratch memory of one run at a time. It grows on demand and never shrinks."""

    def __init__(self) -> None:
        self._memory: Array | None = None
        self._address = 0

    def reserve_bytes(self, byte_count: int) -> int:
        """Return the address of at least `byte_count` bytes. Their previous content may be lost."""
        if self._memory is None or self._memory.size < byte_count:
            self._memory = None  # The old block is freed first, which lowers peak memory.
            self._memory = allocate_arena_memory(byte_count)
            self._address = self._memory.ctypes.data
        return self._address


class LiveRange(NamedTuple):
    """The first and the last step that use a buffer."""

    first_step: int
    last_step: int


def find_live_ranges[Key: Hashable](buffers_by_step: Sequence[Sequence[Key]]) -> dict[Key, LiveRange]:
    """Return each buffer's live range, in the order of first use."""
    first_steps: dict[Key, int] = {}
    last_steps: dict[Key, int] = {}
    for step, buffers in enumerate(buffers_by_step):
        for buffer in buffers:
            first_steps.setdefault(buffer, step)
            last_steps[buffer] = step
    return {buffer: LiveRange(step, last_steps[buffer]) for buffer, step in first_steps.items()}


def plan_memory(live_ranges: Sequence[LiveRange], byte_counts: Sequence[int]) -> tuple[list[int], int]:
    """Return the byte offset of each buffer and the arena's size. `live_ranges` is sorted by first step.

    The largest buffers are assigned first. Each takes the smallest gap that holds it between the buffers
    that are live at the same time, so the arena is rarely larger than the live maximum.
    """
    sizes = [byte_count + -byte_count % _ALIGNMENT_BYTES for byte_count in byte_counts]
    conflicts, unshared = _find_conflicts(live_ranges)
    extents: dict[int, tuple[int, int]] = {}
    for index in sorted(conflicts, key=sizes.__getitem__, reverse=True):
        occupied = sorted([extents[other] for other in conflicts[index] if other in extents])
        offset = _find_best_fit(occupied, sizes[index])
        extents[index] = offset, offset + sizes[index]
    arena_bytes = max((stop for _, stop in extents.values()), default=0)
    for index in unshared:
        extents[index] = arena_bytes, arena_bytes + sizes[index]
        arena_bytes += sizes[index]
    return [extents[index][0] for index in range(len(sizes))], arena_bytes + ARENA_PADDING_BYTES


def _find_conflicts(live_ranges: Sequence[LiveRange]) -> tuple[dict[int, list[int]], list[int]]:
    """Return the buffers that are live together with each sharing buffer, and the unshared buffers."""
    conflicts: dict[int, list[int]] = {}
    unshared = []
    live: list[int] = []
    for index, (first_step, _) in enumerate(live_ranges):
        live = [other for other in live if live_ranges[other].last_step >= first_step]
        conflicts[index] = live.copy()
        for other in live:
            conflicts[other].append(index)
        live.append(index)
        if len(live) > _MAX_SHARING_BUFFERS:
            longest_lived = max(live, key=lambda other: live_ranges[other].last_step)
            live.remove(longest_lived)
            del conflicts[longest_lived]
            unshared.append(longest_lived)
    return conflicts, unshared


def _find_best_fit(occupied: Sequence[tuple[int, int]], size: int) -> int:
    """Return the start of the smallest gap of `size` bytes or more in the sorted `occupied`, or their end."""
    best_gap = None
    end = 0
    for start, stop in occupied:
        if start - end >= size and (best_gap is None or start - end < best_gap[0]):
            best_gap = start - end, end
        if stop > end:
            end = stop
    return end if best_gap is None else best_gap[1]
