"""Memory layouts of traced tensors, and the loop nests that traverse them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from qrun.compiler.ir.symbolic_shapes import SLOT_BYTES, IntLike, SymInt, get_size_hint, guard_equal_or_false
from qrun.numerics.tensor_like import Array

type AxisOrder = tuple[int, ...]
"""The axes of a tensor, from the outermost in memory to the innermost."""

ARENA_PADDING_BYTES = 256
"""How far a load may read past the end of a tensor in the arena: four 64-byte registers."""


@dataclass(eq=False)
class Buffer:
    """A block of memory. `storage_kind` determines where its address comes from.

    - "arena": an intermediate tensor, whose offset the memory planner assigns. Only these buffers may be read
      past their end, by up to `ARENA_PADDING_BYTES`.
    - "constant": the memory of `array`.
    - "external": an input or output. Each run stores its address in the slot of `address_symbol`.
    - "slot_table": the slots of the shape environment.
    """

    storage_kind: Literal["arena", "constant", "external", "slot_table"]
    byte_count: IntLike = 0
    array: Array | None = None
    address_symbol: SymInt | None = None


@dataclass(frozen=True, eq=False)
class Address:
    """The byte at `offset + iteration * iteration_stride` in `buffer`, for the enclosing scan's iteration."""

    buffer: Buffer
    offset: IntLike = 0
    iteration_stride: IntLike = 0


def make_slot_address(slot: int) -> Address:
    """Return the run-time address of `slot` of the shape environment."""
    return Address(Buffer("slot_table"), SLOT_BYTES * slot)


@dataclass(frozen=True, eq=False)
class Layout:
    """The address of a tensor's first element, its shape, and its strides in bytes."""

    address: Address
    shape: tuple[IntLike, ...]
    strides: tuple[IntLike, ...]

    @classmethod
    def make_dense(cls, buffer: Buffer, shape: Sequence[IntLike], itemsize: int, order: AxisOrder) -> Layout:
        """Return the layout that stores `shape` without gaps at the start of `buffer`, in `order`."""
        strides: list[IntLike] = [0] * len(shape)
        stride: IntLike = itemsize
        for axis in reversed(order):
            strides[axis] = stride
            stride = stride * shape[axis]
        return cls(Address(buffer), tuple(shape), tuple(strides))

    @property
    def order(self) -> AxisOrder:
        """The axes by decreasing stride. Broadcast axes, whose stride is 0, come first."""
        magnitudes = [abs(get_size_hint(stride)) or math.inf for stride in self.strides]
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -magnitudes[axis]))

    def transpose(self, axes: Sequence[int]) -> Layout:
        shape = tuple(self.shape[axis] for axis in axes)
        return Layout(self.address, shape, tuple(self.strides[axis] for axis in axes))

    def slice_axis(self, axis: int, start: IntLike, count: IntLike, step: int = 1) -> Layout:
        """Return the view of `count` indices along `axis`, which begin at `start` and are `step` apart."""
        return Layout(
            replace(self.address, offset=self.address.offset + start * self.strides[axis]),
            replace_item(self.shape, axis, count),
            replace_item(self.strides, axis, self.strides[axis] * step),
        )

    def index_by_iteration(self, first_index: int) -> Layout:
        """Return the view `[first_index + iteration]`, for the iteration of the enclosing scan."""
        start = self.slice_axis(0, first_index, 1).address
        return Layout(replace(start, iteration_stride=self.strides[0]), self.shape[1:], self.strides[1:])

    def broadcast_to(self, shape: Sequence[IntLike]) -> Layout:
        strides = [
            0 if guard_equal_or_false(size, 1) else stride
            for size, stride in zip(self.shape, self.strides, strict=True)
        ]
        return Layout(self.address, tuple(shape), (0,) * (len(shape) - len(strides)) + tuple(strides))

    def reshape(self, shape: Sequence[IntLike]) -> Layout | None:
        """Return the view with `shape`, or None if the reshape requires a copy."""
        strides: list[IntLike] = [0] * len(shape)
        for old_axes, new_axes in find_reshape_groups(self.shape, shape):
            if not all(
                guard_equal_or_false(self.strides[outer], self.shape[inner] * self.strides[inner])
                for outer, inner in itertools.pairwise(old_axes)
            ):
                return None
            stride = self.strides[old_axes[-1]]
            for axis in reversed(new_axes):
                strides[axis] = stride
                stride = stride * shape[axis]
        return Layout(self.address, tuple(shape), tuple(strides))

    def is_dense(self, itemsize: int, order: AxisOrder) -> bool:
        """Return whether the elements are stored without gaps, with the axes in `order`."""
        dense_strides = Layout.make_dense(self.address.buffer, self.shape, itemsize, order).strides
        return all(
            guard_equal_or_false(size, 1) or guard_equal_or_false(actual, expected)
            for size, actual, expected in zip(self.shape, self.strides, dense_strides, strict=True)
        )


def replace_item[T](values: Sequence[T], index: int, value: T) -> tuple[T, ...]:
    return (*values[:index], value, *values[index + 1 :])


def make_axis_order(rank: int, innermost_axis: int) -> AxisOrder:
    """Return C order for `rank` axes, with `innermost_axis` moved to the end."""
    return (*(axis for axis in range(rank) if axis != innermost_axis), innermost_axis)


def find_innermost_axis(order: AxisOrder, shape: Sequence[IntLike]) -> int | None:
    """Return the last axis in `order` whose size is not 1, or None if there is none."""
    return next((axis for axis in reversed(order) if get_size_hint(shape[axis]) != 1), None)


def find_reshape_groups(
    old_shape: Sequence[IntLike], new_shape: Sequence[IntLike]
) -> list[tuple[list[int], list[int]]]:
    """Return the smallest pairs (old axes, new axes) that hold the same elements. Size-1 axes are omitted."""
    old_pending, new_pending = (
        [axis for axis, size in enumerate(shape) if not guard_equal_or_false(size, 1)]
        for shape in (old_shape, new_shape)
    )
    groups = []
    while old_pending:
        old_axes = [old_pending.pop(0)]
        new_axes = [new_pending.pop(0)]
        while not guard_equal_or_false(
            old_count := math.prod(old_shape[axis] for axis in old_axes),
            new_count := math.prod(new_shape[axis] for axis in new_axes),
        ):
            if get_size_hint(old_count) < get_size_hint(new_count):
                old_axes.append(old_pending.pop(0))
            else:
                new_axes.append(new_pending.pop(0))
        groups.append((old_axes, new_axes))
    return groups


class Loop[Int = IntLike](NamedTuple):
    """One level of a loop nest: its trip count, and each operand's stride in bytes per iteration."""

    size: Int
    strides: tuple[Int, ...]


def make_unit_loop(operand_count: int) -> Loop:
    """Return a loop of one iteration."""
    return Loop(1, (0,) * operand_count)


def make_axis_loops(axes: Sequence[int], shape: Sequence[IntLike], layouts: Sequence[Layout]) -> list[Loop]:
    """Return one loop for each of `axes` of `shape`, with the strides of `layouts`."""
    return [Loop(shape[axis], tuple(layout.strides[axis] for layout in layouts)) for axis in axes]


def pad_loops(loops: Sequence[Loop], min_count: int, operand_count: int) -> list[Loop]:
    """Return `loops` inside as many loops of size 1 as make at least `min_count`."""
    return [*[make_unit_loop(operand_count)] * (min_count - len(loops)), *loops]


def coalesce_loops(loops: Sequence[Loop]) -> list[Loop]:
    """Return the fewest loops that visit the same addresses as `loops` in the same order."""
    coalesced: list[Loop] = []
    for loop in loops:
        if guard_equal_or_false(loop.size, 1):
            continue
        pairs = list(zip(coalesced[-1].strides, loop.strides, strict=True)) if coalesced else []
        # The hints are compared first, so that no guard is recorded unless the loops are merged.
        if (
            pairs
            and all(
                get_size_hint(outer) == get_size_hint(inner) * get_size_hint(loop.size)
                for outer, inner in pairs
            )
            and all(guard_equal_or_false(outer, inner * loop.size) for outer, inner in pairs)
        ):
            loop = Loop(coalesced.pop().size * loop.size, loop.strides)
        coalesced.append(loop)
    return coalesced
