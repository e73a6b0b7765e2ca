"""The loop nest that interpolates between the rows of a matrix, without storing the gathered rows."""

from typing import NamedTuple

import numpy as np

from qrun.compiler.codegen.fused_expression import (
    OperandAccess,
    emit_offset,
    emit_vector_load,
    emit_vector_store,
    plan_access,
)
from qrun.compiler.codegen.launch import Launch
from qrun.compiler.codegen.loop_nest import LoopNestSpec
from qrun.compiler.codegen.loops import Vectorization, emit_vector_loop, may_have_tail
from qrun.compiler.ir.layout import Address, Loop
from qrun.compiler.ir.symbolic_shapes import IntLike, get_size_hint
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.vector import Vector

_FLOAT32 = np.dtype(np.float32)


class WeightedRowsArguments[Int = Vector, Pointer = Vector](NamedTuple):
    """A work item is one row of the result. `indices` and `weights` have strides per tap and per item."""

    vectorization: Vectorization
    column_count: Int
    tap_count: Int
    table: OperandAccess[Int, Pointer]
    indices: Pointer
    index_strides: tuple[Int, ...]
    weights: Pointer
    weight_strides: tuple[Int, ...]
    result: OperandAccess[Int, Pointer]


def plan_weighted_rows(spec: LoopNestSpec) -> Launch:
    """Return the launch for `sum_weighted_rows` of a table with contiguous rows, indices and weights."""
    table, indices, weights = spec.operands
    (result,) = spec.results
    tap_count, point_count = indices.shape
    column_count = table.shape[1]
    lanes = spec.isa.lanes * (4 if get_size_hint(column_count) >= 4 * spec.isa.lanes else 1)
    row_loops = [Loop(point_count, (table.strides[0], result.strides[0]))]
    column_loop = Loop(column_count, (_FLOAT32.itemsize,) * 2)
    arguments: WeightedRowsArguments[IntLike, Address] = WeightedRowsArguments(
        vectorization=Vectorization(lanes, may_have_tail(column_count, lanes)),
        column_count=column_count,
        tap_count=tap_count,
        table=plan_access(table, _FLOAT32, 0, column_loop, row_loops),
        indices=indices.address,
        index_strides=indices.strides,
        weights=weights.address,
        weight_strides=weights.strides,
        result=plan_access(result, _FLOAT32, 1, column_loop, row_loops),
    )
    cycles = point_count * tap_count * (2 + column_count // spec.isa.lanes)
    return Launch(emit=emit_weighted_rows, item_count=point_count, cycles=cycles, arguments=arguments)


def emit_weighted_rows(
    fn: FunctionBuilder, arguments: WeightedRowsArguments, begin: Vector, end: Vector
) -> None:
    table = arguments.table
    result = arguments.result
    lanes = arguments.vectorization.lanes
    with fn.for_range(begin, end) as point:
        for column, count in emit_vector_loop(fn, 0, arguments.column_count, arguments.vectorization):
            total = fn.make_variable(fn.make_constant(-0.0, _FLOAT32, lanes))  # Adding -0 changes no value.
            with fn.for_range(0, arguments.tap_count) as tap:
                index = fn.load(arguments.indices, offset=emit_offset([tap, point], arguments.index_strides))
                weight_offset = emit_offset([tap, point], arguments.weight_strides)
                row = emit_vector_load(table, lanes, emit_offset([index], table.row_strides), column, count)
                total.value += row * fn.load(arguments.weights, _FLOAT32, offset=weight_offset)
            emit_vector_store(result, total.value, emit_offset([point], result.row_strides), column, count)
