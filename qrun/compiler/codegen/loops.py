"""Loop structures that the native functions share.

The generators here yield once for each copy of a loop body, so the caller's `for` emits every copy.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from qrun.compiler.ir.layout import Loop
from qrun.compiler.ir.symbolic_shapes import IntLike, SymInt
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.vector import Vector


@dataclass(frozen=True)
class Vectorization:
    """A vectorized loop of `lanes` columns per iteration. With `has_tail`, the last vector may be partial."""

    lanes: int
    has_tail: bool


def may_have_tail(size: IntLike, lanes: int) -> bool:
    """Return whether `size` is symbolic or is not a multiple of `lanes`."""
    return isinstance(size, SymInt) or size % lanes != 0


def emit_ceil_divide(dividend: Vector, divisor: Vector | int) -> Vector:
    """Emit the quotient of two sizes, rounded up."""
    return divmod(dividend + divisor - 1, divisor)[0]


def emit_unravel_index(flat_index: Vector, sizes: Sequence[Vector]) -> list[Vector]:
    """Emit the index in each loop of `sizes` that corresponds to `flat_index`, in C order."""
    inner_indices = []
    for size in sizes[:0:-1]:
        flat_index, remainder = divmod(flat_index, size)
        inner_indices.append(remainder)
    return [flat_index, *inner_indices[::-1]][: len(sizes)]


@contextmanager
def emit_segment_loop(
    fn: FunctionBuilder, sizes: Sequence[Vector], begin: Vector, end: Vector
) -> Iterator[tuple[Vector, list[Vector], Vector]]:
    """Emit a loop over the flat range [begin, end) of the nest `sizes`, in segments of its innermost loop.

    Yield a segment's first flat index, the loop indices of that item, and the segment's length.
    """
    next_item = fn.make_variable(begin)
    with fn.while_loop(lambda: next_item.value < end, at_least_once=True):
        first_item = next_item.value
        indices = emit_unravel_index(first_item, sizes)
        length = (sizes[-1] - indices[-1]).min(end - first_item)
        yield first_item, indices, length
        next_item.value = first_item + length


@contextmanager
def emit_item_loop(
    fn: FunctionBuilder, sizes: Sequence[Vector], begin: Vector, end: Vector
) -> Iterator[list[Vector]]:
    """Emit a loop over the flat range [begin, end) of the nest `sizes`, and yield the loop indices."""
    with (
        emit_segment_loop(fn, sizes, begin, end) as (_, indices, length),
        fn.for_range(indices[-1], indices[-1] + length) as innermost_index,
    ):
        yield [*indices[:-1], innermost_index]


@contextmanager
def emit_strided_loops(fn: FunctionBuilder, loops: Sequence[Loop[Vector]]) -> Iterator[Vector]:
    """Emit the nest of `loops`, which have one operand, and yield that operand's offset."""
    offset = fn.make_constant(0)
    with ExitStack() as loop_nest:
        for size, (stride,) in loops:
            next_offset = fn.make_variable(offset)
            loop_nest.enter_context(fn.for_range(0, size))
            offset = next_offset.value
            next_offset.value = offset + stride
        yield offset


def emit_vector_loop(
    fn: FunctionBuilder, start: Vector | int, stop: Vector, vectorization: Vectorization
) -> Iterator[tuple[Vector, Vector | None]]:
    """Yield (column, None) inside a loop over the full vectors, then (column, lane count) for any tail."""
    lanes = vectorization.lanes
    has_tail = vectorization.has_tail
    tail_start = stop - (stop & lanes - 1) if has_tail else stop
    with fn.for_range(start, tail_start, lanes, may_be_empty=has_tail) as column:
        yield column, None
    if has_tail:
        with fn.if_then(tail_start < stop):
            yield tail_start, stop - tail_start


def emit_full_and_tail(
    fn: FunctionBuilder, remaining: Vector, lanes: int, has_tail: bool
) -> Iterator[Vector | None]:
    """Yield the valid lane count for each version of the code for one vector: None if full, else `remaining`.

    An ISA with cheap masks needs only the masked version. Others branch between the two.
    """
    if not has_tail:
        yield None
    elif fn.isa.has_mask_registers:
        fn.make_tail_mask(remaining, lanes)  # The mask is computed once, ahead of the loops that use it.
        yield remaining
    else:
        yield from (None if is_full else remaining for is_full in fn.if_else(remaining >= lanes))
