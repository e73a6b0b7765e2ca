"""The loop nest that gathers slices of a tensor by index, and flags an index that is out of range."""

import math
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
from qrun.compiler.codegen.loops import Vectorization, emit_item_loop, emit_vector_loop
from qrun.compiler.ir.layout import (
    Address,
    AxisOrder,
    Layout,
    coalesce_loops,
    make_axis_loops,
    make_unit_loop,
)
from qrun.compiler.ir.symbolic_shapes import IntLike, guard_equal_or_false
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.isa import Isa
from qrun.jit.vector import Vector


class GatherArguments[Int = Vector, Pointer = Vector](NamedTuple):
    """A work item copies `column_count` elements for one index, or one element if `vectorization` is None.

    `axis_size` and `axis_stride` describe the indexed axis of `data`. An index outside it sets the int64 at
    `index_error_flag` and is replaced by 0. The program then runs to its end, and its results are discarded.
    """

    vectorization: Vectorization | None
    item_shape: tuple[Int, ...]
    column_count: Int
    data: OperandAccess[Int, Pointer]
    indices: OperandAccess[Int, Pointer]
    result: OperandAccess[Int, Pointer]
    axis_size: Int
    axis_stride: Int
    index_error_flag: Pointer


def plan_gather(
    isa: Isa,
    *,
    data: Layout,
    indices: Layout,
    result: Layout,
    axis: int,
    order: AxisOrder,
    data_dtype: np.dtype,
    index_dtype: np.dtype,
    index_error_flag: Address,
) -> Launch:
    """Return the launch for `result = np.take(data, indices, axis)`, with its loops nested in `order`."""
    data_strides = (*data.strides[:axis], *[0] * len(indices.shape), *data.strides[axis + 1 :])
    index_strides = (*[0] * axis, *indices.strides, *[0] * (len(data.shape) - axis - 1))
    layouts = [
        Layout(data.address, result.shape, data_strides),
        Layout(indices.address, result.shape, index_strides),
        result,
    ]
    row_loops = coalesce_loops(make_axis_loops(order, result.shape, layouts))
    unit_loop = make_unit_loop(len(layouts))
    # If the index varies along the innermost loop, the elements are copied one at a time.
    is_vectorized = bool(row_loops) and guard_equal_or_false(row_loops[-1].strides[1], 0)
    column_loop = row_loops.pop() if is_vectorized else unit_loop
    row_loops = row_loops or [unit_loop]
    lanes = 4 * isa.lanes // min(4, data_dtype.itemsize)
    arguments: GatherArguments[IntLike, Address] = GatherArguments(
        vectorization=Vectorization(lanes, has_tail=True) if is_vectorized else None,
        item_shape=tuple(loop.size for loop in row_loops),
        column_count=column_loop.size,
        data=plan_access(data, data_dtype, 0, column_loop, row_loops),
        indices=plan_access(indices, index_dtype, 1, column_loop, row_loops),
        result=plan_access(result, data_dtype, 2, column_loop, row_loops),
        axis_size=data.shape[axis],
        axis_stride=data.strides[axis],
        index_error_flag=index_error_flag,
    )
    item_count = math.prod(arguments.item_shape)
    cycles = item_count * (2 + column_loop.size // isa.lanes)
    return Launch(emit=emit_gather, item_count=item_count, cycles=cycles, arguments=arguments)


def emit_gather(fn: FunctionBuilder, arguments: GatherArguments, begin: Vector, end: Vector) -> None:
    vectorization, item_shape, column_count, data, indices, result, axis_size, axis_stride, error_flag = (
        arguments
    )
    with emit_item_loop(fn, item_shape, begin, end) as position:
        index = fn.load(indices.address, indices.dtype, offset=emit_offset(position, indices.row_strides))
        index = index.astype(np.int64)
        index = fn.select(index < 0, index + axis_size, index)
        is_out_of_range = index.view(np.uint64) >= axis_size.view(np.uint64)
        with fn.if_then(is_out_of_range, likely=False):
            fn.store(error_flag, fn.make_constant(1))
        data_offset = (
            emit_offset(position, data.row_strides) + fn.select(is_out_of_range, 0, index) * axis_stride
        )
        result_offset = emit_offset(position, result.row_strides)
        if vectorization is None or data.pattern == "broadcast":
            value = fn.load(data.address, data.dtype, offset=data_offset)
        if vectorization is None:
            fn.store(result.address, value, offset=result_offset)
            return
        for column, count in emit_vector_loop(fn, 0, column_count, vectorization):
            if data.pattern != "broadcast":
                value = emit_vector_load(data, vectorization.lanes, data_offset, column, count)
            emit_vector_store(result, value.splat(vectorization.lanes), result_offset, column, count)
