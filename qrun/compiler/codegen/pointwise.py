"""The loop nest of a fused elementwise expression."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qrun.compiler.codegen.fused_expression import (
    Epilogue,
    EpilogueEmitter,
    Offset,
    OperandAccess,
    emit_offset,
)
from qrun.compiler.codegen.interleave import plan_interleave
from qrun.compiler.codegen.launch import Launch, LaunchSpec
from qrun.compiler.codegen.loops import Vectorization, emit_item_loop, emit_vector_loop, may_have_tail
from qrun.compiler.codegen.transpose import plan_transpose
from qrun.compiler.ir.layout import Address, AxisOrder, Loop, coalesce_loops, make_axis_loops, make_unit_loop
from qrun.compiler.ir.symbolic_shapes import IntLike, SymInt, ceil_divide, get_size_hint, guard_equal_or_false
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.isa import Isa
from qrun.jit.vector import Vector

_CHUNK_COLUMNS = 1024
_MAX_UNCHUNKED_COLUMNS = 4 * _CHUNK_COLUMNS
"""A longer row, or the only row, is split into chunks so that threads can share it."""
_MIN_COLUMNS = 4
_MIN_INTERCHANGED_ROWS = 16
"""A shorter innermost loop wastes most lanes, so it is interchanged with an outer loop of this length."""
_MAX_INTERCHANGED_INNER_SIZE = 64
"""With more elements inside that loop, each of its iterations would access other cache lines."""


class PointwiseArguments[Int = Vector, Pointer = Vector](NamedTuple):
    """A work item is one row or, if `is_chunked`, one chunk of a row. `item_shape` is their loop nest."""

    vectorization: Vectorization
    is_chunked: bool
    item_shape: tuple[Int, ...]
    column_count: Int
    epilogue: Epilogue[Int, Pointer]


def select_lane_count(isa: Isa, spec: LaunchSpec, column_loop: Loop, *, prefer_wide: bool = False) -> int:
    """Return the columns per iteration of `column_loop`, which fill one, two or four 32-bit registers.

    8-bit operands get four, since it takes four registers of float32 to fill one register of bytes. So do
    long expressions.
    """
    accesses = [
        (get_size_hint(stride), dtype.itemsize)
        for stride, dtype in zip(column_loop.strides, spec.dtypes, strict=False)  # A reduction adds a stride.
    ]
    if any(stride not in (0, itemsize) for stride, itemsize in accesses):
        return isa.lanes
    has_byte_operand = (1, 1) in accesses
    lanes = isa.lanes * (4 if prefer_wide or has_byte_operand or spec.is_long else 2 if spec.is_cheap else 1)
    while lanes > isa.lanes and not isinstance(column_loop.size, SymInt) and column_loop.size <= lanes // 2:
        lanes //= 2
    return lanes


def _find_wide_copy_dtype(spec: LaunchSpec, innermost_loop: Loop) -> np.dtype | None:
    """Return the dtype that holds all of `innermost_loop`, if `spec` copies 2 or 4 contiguous bytes in it."""
    is_copy = spec.stores_result and not spec.expression.instructions and spec.range_address is None
    itemsize = spec.dtypes[-1].itemsize
    byte_count = innermost_loop.size * itemsize
    if not is_copy or isinstance(byte_count, SymInt) or byte_count not in (2, 4):
        return None
    is_contiguous = all(guard_equal_or_false(stride, itemsize) for stride in innermost_loop.strides)
    return np.dtype(f"u{byte_count}") if is_contiguous else None


def _find_interchanged_loop(row_loops: Sequence[Loop], column_loop: Loop) -> int | None:
    """Return the index in `row_loops` of the loop to vectorize instead of `column_loop`, if that is short."""
    inner_size = get_size_hint(column_loop.size)
    if inner_size >= _MIN_COLUMNS:
        return None
    for index in reversed(range(len(row_loops))):
        if (size := get_size_hint(row_loops[index].size)) >= _MIN_INTERCHANGED_ROWS:
            return index if inner_size <= _MAX_INTERCHANGED_INNER_SIZE else None
        inner_size *= size
    return None


def plan_pointwise(isa: Isa, spec: LaunchSpec, order: AxisOrder) -> Launch:
    """Return the launch that evaluates `spec` with its loops nested in `order`."""
    loops = coalesce_loops(make_axis_loops(order, spec.shape, spec.layouts))
    if len(loops) > 1 and (wide_dtype := _find_wide_copy_dtype(spec, loops[-1])) is not None:
        spec = replace(spec, dtypes=[wide_dtype] * len(spec.dtypes))
        loops.pop()
    *row_loops, column_loop = loops or [make_unit_loop(len(spec.layouts))]
    for plan_special_case in (plan_interleave, plan_transpose):
        if (launch := plan_special_case(isa, spec, row_loops, column_loop)) is not None:
            return launch
    if (index := _find_interchanged_loop(row_loops, column_loop)) is not None:
        row_loops.append(column_loop)
        column_loop = row_loops.pop(index)
    lanes = select_lane_count(isa, spec, column_loop)
    is_chunked = not row_loops or get_size_hint(column_loop.size) > _MAX_UNCHUNKED_COLUMNS
    item_shape = tuple(loop.size for loop in row_loops)
    if is_chunked:
        item_shape += (ceil_divide(column_loop.size, _CHUNK_COLUMNS),)
    arguments: PointwiseArguments[IntLike, Address] = PointwiseArguments(
        vectorization=Vectorization(lanes, may_have_tail(column_loop.size, lanes)),
        is_chunked=is_chunked,
        item_shape=item_shape,
        column_count=column_loop.size,
        epilogue=spec.plan_epilogue(column_loop, row_loops),
    )
    return Launch(
        emit=emit_pointwise,
        item_count=math.prod(item_shape),
        cycles=math.prod(spec.shape) * spec.cycles_per_vector // isa.lanes,
        arguments=arguments,
    )


def emit_pointwise(fn: FunctionBuilder, arguments: PointwiseArguments, begin: Vector, end: Vector) -> None:
    epilogue = arguments.epilogue
    emitter = EpilogueEmitter(fn, epilogue, arguments.vectorization.lanes)
    scalars = emitter.load_inputs(
        epilogue, lambda x: x.pattern == "broadcast" and not x.row_strides, lambda x: 0
    )
    with emit_item_loop(fn, arguments.item_shape, begin, end) as indices:
        accesses = [x for x in (*epilogue.inputs, epilogue.output) if x is not None]
        row_offsets = {id(x): emit_offset(indices, x.row_strides) for x in accesses}

        def get_row_offset(access: OperandAccess) -> Offset:
            return row_offsets[id(access)]

        hoisted = scalars | emitter.load_inputs(
            epilogue, lambda x: x.pattern == "broadcast" and bool(x.row_strides), get_row_offset
        )
        start: Offset = 0
        stop = arguments.column_count
        if arguments.is_chunked:
            start = indices[-1] * _CHUNK_COLUMNS
            stop = stop.min(start + _CHUNK_COLUMNS)
        for column, count in emit_vector_loop(fn, start, stop, arguments.vectorization):
            emitter.emit_vector(epilogue, hoisted, get_row_offset, column, count)
    emitter.emit_range_update()
