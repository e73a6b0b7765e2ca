"""A table of launches that the dispatcher runs without returning to Python, and its binding to shapes."""

import itertools
import operator
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qrun.graph.ir import Node
from qrun.jit.call_table import DESCRIPTOR_BYTES, ROW_BYTES, CallRange
from qrun.jit.llvm_backend import NativeFunction
from qrun.jit.thread_pool import ThreadPool
from qrun.numerics.tensor_like import Array
from qrun.runtime.native.arena import LiveRange, plan_memory
from qrun.runtime.native.array_address import get_data_address
from qrun.runtime.step import StepTiming

_CYCLES_BETWEEN_SIGNALS = 1 << 26
"""Per thread: about 20 ms, which leaves room for cycle estimates that are several times too low."""
_MAX_THREAD_CREDIT = 4
"""The interval grows with the thread count only this far, since a run has one thread if the pool is busy."""
_GROWTH_DIVISOR = 4
"""A buffer that outgrows the memory plan gets a quarter more, so that decoding rarely plans again."""


class NativeIndexError(Exception):
    """Machine code met an index that is out of range. Running the NumPy kernels identifies the node."""


def convert_to_int64(values: list[int]) -> Array:
    """Return `values` modulo 2**64. Only intermediates, as of a Slice by INT64_MAX, exceed that range."""
    try:
        return np.array(values, np.int64)
    except OverflowError:
        return np.array([value % 2**64 for value in values], np.uint64).view(np.int64)


class LaunchGroup(NamedTuple):
    """The launches [start, stop): the body of one scan loop, or straight-line code with one iteration."""

    start: int
    stop: int
    iteration_count_slot: int


class ProgramImage(NamedTuple):
    """A compiled program without addresses. The first five fields have one element per launch.

    `arguments` holds five int64 values for each argument of each launch: a descriptor as `jit/call_table.py`
    defines it, and the index of a relocation, which is added to the descriptor's constant. The relocations
    are 0, the offset of each arena buffer, and the address of each of `constants`, an array or a subroutine.
    """

    functions: Sequence[NativeFunction]
    argument_counts: Sequence[int]
    cycle_slots: Sequence[int]
    item_count_slots: Sequence[int]
    origins: Sequence[tuple[Node, ...]]
    groups: Sequence[LaunchGroup]
    arguments: bytes
    constants: Sequence[Array | NativeFunction]
    live_ranges: Sequence[LiveRange]
    buffer_size_slots: Sequence[int]
    arena_address_slot: int
    slot_table_address_slot: int
    index_error_slot: int
    thread_count: int


class CallTable(NamedTuple):
    """The dispatcher's `rows` and `descriptors` for one memory plan.

    The plan is valid for all shapes in which no buffer size exceeds its element of `capacities`.
    """

    rows: Array
    descriptors: Array
    capacities: list[int]
    buffer_offsets: list[int]
    arena_bytes: int


class ShapeBinding(NamedTuple):
    """The slot values, call table, dispatcher calls and cycle estimate for one set of input shapes."""

    slots: Array
    table: CallTable
    call_ranges: list[CallRange]
    cycles: int


class Program:
    """Runs `image` with a memory plan that fits the largest shapes so far."""

    def __init__(self, image: ProgramImage) -> None:
        self.image = image
        self._size_slots = list(dict.fromkeys(image.buffer_size_slots))
        self._table: CallTable | None = None
        # The layers of a model share their cycle estimates, which keeps a binding cheap.
        self._cycle_slot_counts = [Counter(image.cycle_slots[start:stop]) for start, stop, _ in image.groups]

    def get_call_table(self, slots: Sequence[int]) -> CallTable:
        """Return a table whose memory plan holds the buffer sizes in `slots`, and plan again if necessary."""
        sizes = [slots[slot] for slot in self._size_slots]
        table = self._table
        if table is None:
            table = self._table = self._link_table(sizes)
        elif any(map(operator.gt, sizes, table.capacities, strict=True)):
            capacities = [
                size + size // _GROWTH_DIVISOR if size > capacity else capacity
                for size, capacity in zip(sizes, table.capacities, strict=True)
            ]
            table = self._table = self._link_table(capacities)
        return table

    def discard_call_table(self) -> None:
        """Forget the capacities so far, so that the next binding plans for its own sizes."""
        self._table = None

    def _link_table(self, capacities: list[int]) -> CallTable:
        """Plan the memory for `capacities`, and apply the relocations."""
        image = self.image
        capacity_by_slot = dict(zip(self._size_slots, capacities, strict=True))
        offsets, arena_bytes = plan_memory(
            image.live_ranges, [capacity_by_slot[slot] for slot in image.buffer_size_slots]
        )
        addresses = [
            x.address if isinstance(x, NativeFunction) else get_data_address(x) for x in image.constants
        ]
        relocations = convert_to_int64([0, *offsets, *addresses])
        arguments = np.frombuffer(image.arguments, np.int64).reshape(-1, 5)
        descriptors = arguments[:, :4].copy()
        descriptors[:, 0] += relocations[arguments[:, 4]]
        counts = np.array(image.argument_counts, np.int64)
        rows = np.empty((len(counts), 3), np.int64)
        rows[:, 0] = [function.address for function in image.functions]
        rows[:, 1] = get_data_address(descriptors) + DESCRIPTOR_BYTES * (counts.cumsum() - counts)
        rows[:, 2] = counts
        return CallTable(rows, descriptors, capacities, offsets, arena_bytes)

    def bind_shapes(self, slots: list[int]) -> ShapeBinding:
        """Return the binding for `slots`, which is one evaluation of the shape environment."""
        table = self.get_call_table(slots)
        call_ranges: list[CallRange] = []
        cycles = 0
        for group, slot_counts in zip(self.image.groups, self._cycle_slot_counts, strict=True):
            iteration_cycles = sum([slots[slot] * count for slot, count in slot_counts.items()])
            cycles += iteration_cycles * slots[group.iteration_count_slot]
            call_ranges += self._split_for_signals(table, slots, group, iteration_cycles)
        return ShapeBinding(convert_to_int64(slots), table, call_ranges, cycles)

    def _split_for_signals(
        self, table: CallTable, slots: list[int], group: LaunchGroup, iteration_cycles: int
    ) -> Iterator[CallRange]:
        """Split the iterations of `group`, of `iteration_cycles` each, into calls short enough for Ctrl-C."""
        first_launch, stop_launch, iteration_count_slot = group
        iteration_count = slots[iteration_count_slot]
        thread_count = self.image.thread_count
        budget = _CYCLES_BETWEEN_SIGNALS * min(thread_count, _MAX_THREAD_CREDIT)
        rows = range(get_data_address(table.rows) + first_launch * ROW_BYTES, 2**63, ROW_BYTES)
        if (iterations_per_call := budget // max(iteration_cycles, 1)) > 0:
            for start in range(0, iteration_count, iterations_per_call):
                yield CallRange(
                    rows[0],
                    rows[stop_launch - first_launch],
                    start,
                    min(start + iterations_per_call, iteration_count),
                )
            return
        cycles = [slots[slot] for slot in self.image.cycle_slots[first_launch:stop_launch]]
        for iteration in range(iteration_count):
            start = pending_cycles = 0
            for index, launch_cycles in enumerate(cycles):
                if index > start and pending_cycles + launch_cycles > budget:
                    yield CallRange(rows[start], rows[index], iteration, iteration + 1)
                    start = index
                    pending_cycles = 0
                pending_cycles += launch_cycles
                if launch_cycles > budget:
                    item_count = slots[self.image.item_count_slots[first_launch + index]]
                    slice_count = min(launch_cycles // budget + 1, max(item_count // thread_count, 1))
                    for slice_index in range(slice_count):
                        yield CallRange(
                            rows[index], rows[index + 1], iteration, iteration + 1, slice_index, slice_count
                        )
                    start = index + 1
                    pending_cycles = 0
            if start < len(cycles):
                yield CallRange(rows[start], rows[len(cycles)], iteration, iteration + 1)

    def run_launches(
        self,
        thread_pool: ThreadPool,
        binding: ShapeBinding,
        slots: Array,
        arena_address: int,
        timings: list[StepTiming] | None,
    ) -> None:
        """Run the program. `slots` is a copy of `binding.slots` with the input and output addresses set."""
        slot_table_address = get_data_address(slots)
        image = self.image
        slots[image.arena_address_slot] = arena_address
        slots[image.slot_table_address_slot] = slot_table_address
        call_ranges = binding.call_ranges if timings is None else self._time_call_ranges(binding, timings)
        thread_pool.run(call_ranges, slot_table_address, binding.cycles)
        if slots[image.index_error_slot]:
            raise NativeIndexError

    def _time_call_ranges(self, binding: ShapeBinding, timings: list[StepTiming]) -> Iterator[CallRange]:
        """Yield the calls of each launch or scan loop, and append the time that they take to `timings`."""
        measurements = []
        slots = binding.slots.tolist()
        for group in self.image.groups:
            iteration_count = slots[group.iteration_count_slot]
            boundaries = (
                range(group.start, group.stop + 1) if iteration_count == 1 else (group.start, group.stop)
            )
            for start, stop in itertools.pairwise(boundaries):
                cycles = sum([slots[slot] for slot in self.image.cycle_slots[start:stop]])
                part = LaunchGroup(start, stop, group.iteration_count_slot)
                call_ranges = list(self._split_for_signals(binding.table, slots, part, cycles))
                start_ns = time.perf_counter_ns()
                yield from call_ranges
                measurements.append((start, stop, start_ns, time.perf_counter_ns() - start_ns))
        for start, stop, start_ns, elapsed_ns in measurements:
            nodes = tuple(dict.fromkeys(itertools.chain(*self.image.origins[start:stop])))
            timings.append(StepTiming(nodes, "native", start_ns, elapsed_ns))
