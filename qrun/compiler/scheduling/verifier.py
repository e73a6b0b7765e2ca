"""Check a schedule's use of memory before it runs, so that a planning bug raises instead of corrupting data.

Sizes are taken at their trace-time values. The checks add no guards.
"""

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from qrun.compiler.ir.layout import Buffer, Layout
from qrun.compiler.ir.symbolic_shapes import IntLike, get_size_hint

# A set of byte offsets is hashed as the sum of _HASH_BASE**offset modulo a prime. The hash of a strided block
# has a closed form and hashes add, so coverage is checked in time independent of the tensor sizes.
_HASH_MODULUS = 2**61 - 1
_HASH_BASE = 37  # A primitive root of the modulus.


class ScheduleError(RuntimeError):
    """The compiler produced an invalid schedule. This is a bug in qrun, not in the model."""


class Write(NamedTuple):
    """The elements of `layout`, of `itemsize` bytes each, stored in each of `iteration_count` iterations."""

    layout: Layout
    itemsize: int
    iteration_count: IntLike = 1


def verify_writes(writes: Sequence[Write], outputs: Collection[Layout]) -> None:
    """Raise `ScheduleError` unless each output has its own buffer and every byte is written exactly once."""
    output_buffers = {layout.address.buffer for layout in outputs}
    if len(output_buffers) != len(outputs):
        raise ScheduleError("two outputs share a buffer")
    for layout in outputs:
        if layout.address.buffer.storage_kind != "external" or get_size_hint(layout.address.offset):
            raise ScheduleError(f"the output of shape {layout.shape} does not start an output buffer")
    hashes: dict[Buffer, int] = dict.fromkeys(output_buffers, 0)
    for write in writes:
        buffer = write.layout.address.buffer
        if buffer.storage_kind != "arena" and buffer not in output_buffers:
            raise ScheduleError(
                f"a tensor of shape {write.layout.shape} is written to an input or a constant"
            )
        hashes[buffer] = hashes.get(buffer, 0) + _hash_write(write)
    for buffer, actual in hashes.items():
        if actual % _HASH_MODULUS != _hash_progression(get_size_hint(buffer.byte_count), 1):
            raise ScheduleError(
                f"the writes to a buffer of {buffer.byte_count} bytes do not cover it exactly once"
            )
    for layout in outputs:
        _verify_fills_buffer(layout)


def _verify_fills_buffer(layout: Layout) -> None:
    """Raise `ScheduleError` unless the elements of `layout` cover its buffer exactly once."""
    element_count = math.prod(map(get_size_hint, layout.shape))
    byte_count = get_size_hint(layout.address.buffer.byte_count)
    if _hash_write(Write(layout, byte_count // element_count)) != _hash_progression(byte_count, 1):
        raise ScheduleError(f"the output of shape {layout.shape} is not dense in its {byte_count} bytes")


def _hash_write(write: Write) -> int:
    """Return the hash of the byte offsets that `write` stores to."""
    address = write.layout.address
    result = pow(_HASH_BASE, get_size_hint(address.offset), _HASH_MODULUS)
    result *= _hash_progression(write.itemsize, 1)
    loops = list(zip(write.layout.shape, write.layout.strides, strict=True))
    loops.append((write.iteration_count, address.iteration_stride))
    for count, stride in loops:
        if get_size_hint(stride):  # A loop of stride 0 stores to the same bytes again.
            result = result * _hash_progression(get_size_hint(count), get_size_hint(stride)) % _HASH_MODULUS
    return result % _HASH_MODULUS


@functools.lru_cache(1024)
def _hash_progression(count: int, stride: int) -> int:
    """Return the hash of the offsets 0, stride, ..., (count - 1) * stride: a geometric series."""
    ratio = pow(_HASH_BASE, stride, _HASH_MODULUS)
    return (pow(ratio, count, _HASH_MODULUS) - 1) * pow(ratio - 1, -1, _HASH_MODULUS) % _HASH_MODULUS


def verify_memory_plan(
    buffers_by_step: Sequence[Sequence[Buffer]], offsets: Mapping[Buffer, IntLike], arena_bytes: IntLike
) -> None:
    """Raise `ScheduleError` unless all buffers lie in the arena and no two live buffers overlap."""
    remaining_uses: dict[Buffer, int] = defaultdict(int)
    for buffers in buffers_by_step:
        for buffer in buffers:
            remaining_uses[buffer] += 1
    live: dict[Buffer, tuple[int, int]] = {}
    arena_stop = get_size_hint(arena_bytes)
    intervals = [(-1, 0), (arena_stop, arena_stop + 1)]  # The sentinels are the arena's bounds.
    for step, buffers in enumerate(buffers_by_step):
        for buffer in buffers:
            if buffer in live:
                continue
            start = get_size_hint(offsets[buffer])
            stop = start + get_size_hint(buffer.byte_count)
            index = bisect.bisect(intervals, (start, stop), 1, len(intervals) - 1)
            if intervals[index - 1][1] > start or intervals[index][0] < stop:
                raise ScheduleError(
                    f"at step {step}, bytes {start} to {stop} overlap a live buffer or exceed the arena"
                )
            intervals.insert(index, (start, stop))
            live[buffer] = (start, stop)
        for buffer in buffers:
            remaining_uses[buffer] -= 1
            if not remaining_uses[buffer]:
                del intervals[bisect.bisect_left(intervals, live.pop(buffer))]
