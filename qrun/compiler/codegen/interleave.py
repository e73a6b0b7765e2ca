"""The loop nest of an elementwise expression whose innermost loop has only 2 to 4 iterations.

The loop around it is vectorized. Each iteration of the short loop yields one vector, and shuffles interleave
these into contiguous stores. Examples are a channel shuffle and nearest-neighbor upsampling.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qrun.compiler.codegen.fused_expression import Epilogue, EpilogueEmitter, bind_row_indices, emit_offset
from qrun.compiler.codegen.launch import Launch, LaunchSpec
from qrun.compiler.codegen.loops import emit_item_loop
from qrun.compiler.ir.layout import Address, Loop
from qrun.compiler.ir.symbolic_shapes import IntLike, SymInt, ceil_divide, get_size_hint, guard_equal_or_false
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.isa import Isa
from qrun.jit.vector import Vector, concatenate_vectors

_MAX_FACTOR = 4
_CHUNK_COLUMNS = 1024


@dataclass(frozen=True)
class InterleaveTile:
    """`factor` vectors of `lanes` columns each."""

    factor: int
    lanes: int


class InterleaveArguments[Int = Vector, Pointer = Vector](NamedTuple):
    """A work item is one chunk of a row of `column_count` columns, which is at least `tile.lanes`.

    The epilogue's row loops are the short loop, followed by the loops of `item_shape` except the last.
    """

    tile: InterleaveTile
    item_shape: tuple[Int, ...]
    column_count: Int
    epilogue: Epilogue[Int, Pointer]


def plan_interleave(isa: Isa, spec: LaunchSpec, row_loops: Sequence[Loop], short_loop: Loop) -> Launch | None:
    """Return an interleaving launch for `spec`, or None if it does not apply.

    It applies if the result is dense in `short_loop` and the last of `row_loops`, which fills a vector.
    """
    factor = short_loop.size
    if not (row_loops and spec.stores_result) or isinstance(factor, SymInt) or factor > _MAX_FACTOR:
        return None
    *outer_loops, column_loop = row_loops
    itemsize = spec.dtypes[-1].itemsize
    is_dense = guard_equal_or_false(short_loop.strides[-1], itemsize) and guard_equal_or_false(
        column_loop.strides[-1], factor * itemsize
    )
    lanes = 4 * isa.lanes // min(4, itemsize)
    while lanes > isa.lanes and get_size_hint(column_loop.size) < lanes:
        lanes //= 2
    if not is_dense or column_loop.size < lanes:  # The comparison records a guard if the size is symbolic.
        return None
    arguments: InterleaveArguments[IntLike, Address] = InterleaveArguments(
        tile=InterleaveTile(factor, lanes),
        item_shape=(*(loop.size for loop in outer_loops), ceil_divide(column_loop.size, _CHUNK_COLUMNS)),
        column_count=column_loop.size,
        epilogue=spec.plan_epilogue(column_loop, [short_loop, *outer_loops]),
    )
    return Launch(
        emit=emit_interleave,
        item_count=math.prod(arguments.item_shape),
        cycles=math.prod(spec.shape) * (spec.cycles_per_vector + 1) // isa.lanes,
        arguments=arguments,
    )


def emit_interleave(fn: FunctionBuilder, arguments: InterleaveArguments, begin: Vector, end: Vector) -> None:
    tile, item_shape, column_count, epilogue = arguments
    output = epilogue.output
    assert output is not None
    epilogue = epilogue._replace(output=None)
    emitter = EpilogueEmitter(fn, epilogue, tile.lanes)
    order = [phase * tile.lanes + lane for lane in range(tile.lanes) for phase in range(tile.factor)]
    with emit_item_loop(fn, item_shape, begin, end) as (*row_indices, chunk):
        phases = [[fn.make_constant(phase), *row_indices] for phase in range(tile.factor)]
        row_address = output.address + emit_offset(phases[0], output.row_strides)
        start = chunk * _CHUNK_COLUMNS
        with fn.for_range(start, column_count.min(start + _CHUNK_COLUMNS), tile.lanes) as next_column:
            # The last vector of a row overlaps the one before it, and stores some of its values again.
            column = next_column.min(column_count - tile.lanes)
            vectors = [emitter.emit_vector(epilogue, {}, bind_row_indices(x), column, None) for x in phases]
            offset = column * (tile.factor * output.dtype.itemsize)
            fn.store(row_address, concatenate_vectors(vectors).shuffle_lanes(order), offset=offset)
    emitter.emit_range_update()
