"""The loop nest of an elementwise expression whose strided inputs are transposed in register tiles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from qrun.compiler.codegen.fused_expression import (
    Epilogue,
    EpilogueEmitter,
    Offset,
    OperandAccess,
    bind_row_indices,
    emit_offset,
)
from qrun.compiler.codegen.launch import Launch, LaunchSpec
from qrun.compiler.codegen.loops import Vectorization, emit_full_and_tail, emit_item_loop, may_have_tail
from qrun.compiler.ir.layout import Address, Loop
from qrun.compiler.ir.symbolic_shapes import IntLike, ceil_divide, get_size_hint, guard_equal_or_false
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.isa import Isa
from qrun.jit.vector import Vector, transpose_vectors

_MIN_TRANSPOSED_SIZE = 4
"""With fewer rows or columns, most of a tile is padding and strided loads are faster."""
_TRANSPOSE_CYCLES_PER_VECTOR = 4
"""The estimated cost of the shuffles: one for each halving of 16 lanes."""
_TILES_PER_STEP = 4
"""Adjacent tiles are transposed together, so that each row of the result is written in whole cache lines."""


class TransposeArguments[Int = Vector, Pointer = Vector](NamedTuple):
    """A work item is one row of square tiles, whose side is the ISA's lane count.

    The inputs that are strided along the columns are contiguous along the last row loop, of `row_count` rows.
    """

    vectorization: Vectorization
    item_shape: tuple[Int, ...]
    row_count: Int
    column_count: Int
    epilogue: Epilogue[Int, Pointer]


def plan_transpose(isa: Isa, spec: LaunchSpec, row_loops: Sequence[Loop], column_loop: Loop) -> Launch | None:
    """Return a transposing launch for `spec`, or None if it does not apply.

    It applies if the inputs that are strided along `column_loop` are all contiguous along one of `row_loops`.
    """
    itemsizes = [dtype.itemsize for dtype in spec.dtypes]
    strided_indices = [
        index
        for index, stride in enumerate(column_loop.strides)
        if get_size_hint(stride) not in (0, itemsizes[index])
    ]
    if (
        not strided_indices
        or not spec.stores_result
        or len(itemsizes) - 1 in strided_indices  # The result itself is strided.
        or get_size_hint(column_loop.size) < _MIN_TRANSPOSED_SIZE
    ):
        return None
    for row_loop in row_loops:
        if get_size_hint(row_loop.size) >= _MIN_TRANSPOSED_SIZE and all(
            guard_equal_or_false(row_loop.strides[index], itemsizes[index]) for index in strided_indices
        ):
            outer_loops = [loop for loop in row_loops if loop is not row_loop]
            is_wide = get_size_hint(column_loop.size) >= _TILES_PER_STEP * isa.lanes
            lanes = isa.lanes * (_TILES_PER_STEP if is_wide else 1)
            arguments: TransposeArguments[IntLike, Address] = TransposeArguments(
                vectorization=Vectorization(lanes, may_have_tail(column_loop.size, lanes)),
                item_shape=(*(loop.size for loop in outer_loops), ceil_divide(row_loop.size, isa.lanes)),
                row_count=row_loop.size,
                column_count=column_loop.size,
                epilogue=spec.plan_epilogue(column_loop, [*outer_loops, row_loop]),
            )
            return Launch(
                emit=emit_transpose,
                item_count=math.prod(arguments.item_shape),
                cycles=math.prod(spec.shape)
                * (spec.cycles_per_vector + _TRANSPOSE_CYCLES_PER_VECTOR)
                // isa.lanes,
                arguments=arguments,
            )
    return None


def emit_transpose(fn: FunctionBuilder, arguments: TransposeArguments, begin: Vector, end: Vector) -> None:
    vectorization, item_shape, row_count, column_count, epilogue = arguments
    side = fn.isa.lanes
    lanes = vectorization.lanes
    emitter = EpilogueEmitter(fn, epilogue, lanes)
    transposed = {index: x for index, x in enumerate(epilogue.inputs) if x.column_stride is not None}
    buffers = {index: fn.allocate_stack(side * lanes * x.dtype.itemsize) for index, x in transposed.items()}
    with (
        emit_item_loop(fn, item_shape, begin, end) as (*outer_indices, tile_row),
        fn.for_range(0, column_count, lanes) as column,
    ):
        first_row = tile_row * side
        # The last tile overlaps the one above it, which avoids partial loads.
        first_loaded_row = first_row.min(row_count - side).max(0)
        with fn.for_range(column, column_count.min(column + lanes), side) as tile_column:
            for index, access in transposed.items():
                itemsize = access.dtype.itemsize
                row_offset = emit_offset([*outer_indices, first_loaded_row], access.row_strides)
                tile = _load_tile(access, row_offset, tile_column, row_count, column_count)
                for tile_index, vector in enumerate(transpose_vectors(tile)):
                    offset = (tile_column - column + tile_index * lanes) * itemsize
                    fn.store(buffers[index], vector, offset=offset)
        for count in emit_full_and_tail(fn, column_count - column, lanes, vectorization.has_tail):
            with fn.for_range(first_row, row_count.min(first_row + side)) as row:
                buffer_start = (row - first_loaded_row) * lanes
                loaded = {
                    index: fn.load(buffers[index], x.dtype, lanes, offset=buffer_start * x.dtype.itemsize)
                    for index, x in transposed.items()
                }
                emitter.emit_vector(epilogue, loaded, bind_row_indices([*outer_indices, row]), column, count)
    emitter.emit_range_update()


def _load_tile(
    access: OperandAccess, row_offset: Offset, first_column: Vector, row_count: Vector, column_count: Vector
) -> list[Vector]:
    """Return one vector per column of the tile at `row_offset` and `first_column`, as unsigned integers."""
    fn = access.address.fn
    side = fn.isa.lanes
    dtype = f"u{access.dtype.itemsize}"
    assert access.column_stride is not None
    address = access.address + row_offset + first_column * access.column_stride
    remaining_columns = column_count - first_column
    columns = [fn.make_variable(fn.make_constant(0, dtype, side)) for _ in range(side)]
    for is_full in fn.if_else((row_count >= side) & (remaining_columns >= side)):
        if is_full:
            for index, variable in enumerate(columns):
                variable.value = fn.load(address, dtype, side, offset=index * access.column_stride)
            continue
        vector_bytes = side * access.dtype.itemsize
        scratch = fn.allocate_stack(side * vector_bytes)
        for count in emit_full_and_tail(fn, row_count, side, has_tail=True):
            with fn.for_range(0, remaining_columns.min(side)) as column:
                vector = fn.load(address, dtype, side, offset=column * access.column_stride, count=count)
                fn.store(scratch, vector, offset=column * vector_bytes)
        for index, variable in enumerate(columns):
            variable.value = fn.load(scratch, dtype, side, offset=index * vector_bytes)
    return [variable.value for variable in columns]
