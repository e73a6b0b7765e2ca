"""The loop nests of a reduction over a fused elementwise expression.

An inner reduction vectorizes a reduced loop, and combines the lanes at the end. An outer reduction vectorizes
a kept loop, so each lane has its own result. Both add floats in the order that `reduce_sum` specifies: into
`SUM_LANES` interleaved partial sums, which are then added pairwise.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from qrun.compiler.codegen.fused_expression import (
    Epilogue,
    EpilogueEmitter,
    Offset,
    OperandAccess,
    bind_row_indices,
    emit_offset,
    emit_vector_store,
    plan_access,
)
from qrun.compiler.codegen.launch import Launch, LaunchSpec
from qrun.compiler.codegen.loops import (
    Vectorization,
    emit_full_and_tail,
    emit_item_loop,
    emit_vector_loop,
    may_have_tail,
)
from qrun.compiler.codegen.pointwise import select_lane_count
from qrun.compiler.ir.layout import (
    Address,
    AxisOrder,
    Layout,
    Loop,
    coalesce_loops,
    find_innermost_axis,
    make_axis_loops,
    make_unit_loop,
)
from qrun.compiler.ir.ops import Reduce, ReductionKind
from qrun.compiler.ir.symbolic_shapes import IntLike, ceil_divide, get_size_hint, guard_equal_or_false
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.isa import Isa
from qrun.jit.vector import Vector
from qrun.numerics.reductions import SUM_LANES, get_dtype_limits

_MIN_INNER_LENGTH = 8
"""A shorter reduced loop wastes most lanes."""
_MIN_INNER_WINDOW_LENGTH = 16
"""The same limit for a sliding window, whose kept loop has the same strides and so vectorizes as well."""
_CYCLES_PER_ITEM = 8
"""The estimated cost of combining and storing one work item's result."""
_PREFETCH_ROWS = 16
_MIN_PREFETCHED_BYTES = 1 << 19
"""An outer reduction of a tensor beyond the L2 cache reads a few lines per row, which needs prefetches."""
_COMBINERS: dict[ReductionKind, Callable[[Vector, Vector], Vector]] = {
    "sum": Vector.__add__,
    "max": Vector.max,
    "min": Vector.min,
}


class ReductionArguments[Int = Vector, Pointer = Vector](NamedTuple):
    """A work item is one result of an inner reduction, or one vector of results of an outer reduction.

    The vectorized loop has `column_count` iterations. `reduced_shape` has the other reduced loops. The
    epilogue's row loops are the other kept loops, followed by those.
    """

    kind: ReductionKind
    vectorization: Vectorization
    item_shape: tuple[Int, ...]
    reduced_shape: tuple[Int, ...]
    column_count: Int
    epilogue: Epilogue[Int, Pointer]
    result: OperandAccess[Int, Pointer]
    prefetches: bool


def plan_reduction(
    isa: Isa, spec: LaunchSpec, order: AxisOrder, reduce: Reduce, result: Layout, dtype: np.dtype
) -> Launch:
    """Return the launch that reduces the `dtype` values of `spec` into `result`, looping in `order`."""
    layouts = [*spec.layouts, result.broadcast_to(spec.shape)]
    is_ordered = _is_order_sensitive(reduce.kind, dtype)
    kept_axes = [axis for axis in order if axis not in reduce.axes]
    reduced_axes = reduce.axes if is_ordered else [axis for axis in order if axis in reduce.axes]
    kept_loops = coalesce_loops(make_axis_loops(kept_axes, spec.shape, layouts))
    reduced_loops = coalesce_loops(make_axis_loops(reduced_axes, spec.shape, layouts))
    reduces_innermost_axis = find_innermost_axis(order, spec.shape) in reduce.axes
    is_inner = _should_vectorize_reduced_loop(kept_loops, reduced_loops, reduces_innermost_axis, is_ordered)
    kept_loops = kept_loops or [make_unit_loop(len(layouts))]
    column_loop = (reduced_loops if is_inner else kept_loops).pop()
    if is_inner and is_ordered:
        lanes = SUM_LANES
    else:
        lanes = select_lane_count(isa, spec, column_loop, prefer_wide=not is_inner)
    item_shape = tuple(loop.size for loop in kept_loops)
    if not is_inner:
        item_shape += (ceil_divide(column_loop.size, lanes),)
    arguments: ReductionArguments[IntLike, Address] = ReductionArguments(
        kind=reduce.kind,
        vectorization=Vectorization(lanes, may_have_tail(column_loop.size, lanes)),
        item_shape=item_shape,
        reduced_shape=tuple(loop.size for loop in reduced_loops),
        column_count=column_loop.size,
        epilogue=spec.plan_epilogue(column_loop, [*kept_loops, *reduced_loops]),
        result=plan_access(result, dtype, len(spec.layouts), column_loop, kept_loops),
        prefetches=(
            not is_inner
            and bool(reduced_loops)
            and get_size_hint(reduced_loops[-1].size) > _PREFETCH_ROWS
            and get_size_hint(math.prod(spec.shape)) * spec.dtypes[0].itemsize >= _MIN_PREFETCHED_BYTES
        ),
    )
    item_count = math.prod(item_shape)
    return Launch(
        emit=emit_inner_reduction if is_inner else emit_outer_reduction,
        item_count=item_count,
        cycles=math.prod(spec.shape) * spec.cycles_per_vector // isa.lanes + _CYCLES_PER_ITEM * item_count,
        arguments=arguments,
    )


def _is_order_sensitive(kind: ReductionKind, dtype: np.dtype) -> bool:
    return kind == "sum" and dtype.kind == "f"


def _should_vectorize_reduced_loop(
    kept_loops: Sequence[Loop], reduced_loops: Sequence[Loop], reduces_innermost_axis: bool, is_ordered: bool
) -> bool:
    """Return whether to use an inner reduction: the last reduced loop is contiguous and long enough."""
    if not reduced_loops:
        return False
    loop = reduced_loops[-1]
    if kept_loops and not (reduces_innermost_axis and get_size_hint(loop.size) >= _MIN_INNER_LENGTH):
        return False
    # A partial vector in the middle of an ordered sum would shift later elements into the wrong lanes.
    if is_ordered and len(reduced_loops) > 1 and not guard_equal_or_false(loop.size % SUM_LANES, 0):
        return False
    if kept_loops and get_size_hint(loop.size) < _MIN_INNER_WINDOW_LENGTH:
        operand_strides = zip(kept_loops[-1].strides[:-1], loop.strides[:-1], strict=True)
        return any(get_size_hint(kept) != get_size_hint(reduced) for kept, reduced in operand_strides)
    return True


def _make_identity(fn: FunctionBuilder, kind: ReductionKind, dtype: np.dtype, lanes: int) -> Vector:
    return fn.make_constant(0 if kind == "sum" else get_dtype_limits(dtype)[kind == "min"], dtype, lanes)


def _normalize_zero(kind: ReductionKind, result: Vector) -> Vector:
    """Turn -0.0 into +0.0 in a float minimum or maximum, where the sign would depend on the order."""
    return result + 0.0 if kind != "sum" and result.dtype.kind == "f" else result


def _enter_loops(fn: FunctionBuilder, loop_nest: ExitStack, sizes: Sequence[Vector]) -> list[Vector]:
    """Open a nested loop for each of `sizes`, which `loop_nest` closes, and return their indices."""
    return [loop_nest.enter_context(fn.for_range(0, size)) for size in sizes]


def emit_inner_reduction(
    fn: FunctionBuilder, arguments: ReductionArguments, begin: Vector, end: Vector
) -> None:
    kind, vectorization, item_shape, reduced_shape, column_count, epilogue, result, _ = arguments
    emitter = EpilogueEmitter(fn, epilogue, vectorization.lanes)
    combine = _COMBINERS[kind]
    identity = _make_identity(fn, kind, result.dtype, vectorization.lanes)
    with emit_item_loop(fn, item_shape, begin, end) as kept_indices:
        accumulator = fn.make_variable(identity)
        with ExitStack() as loop_nest:
            get_row_offset = bind_row_indices([*kept_indices, *_enter_loops(fn, loop_nest, reduced_shape)])
            hoisted = emitter.load_inputs(epilogue, lambda x: x.pattern == "broadcast", get_row_offset)
            for column, count in emit_vector_loop(fn, 0, column_count, vectorization):
                value = emitter.emit_vector(epilogue, hoisted, get_row_offset, column, count)
                if count is not None:
                    value = fn.select(fn.make_tail_mask(count, vectorization.lanes), value, identity)
                accumulator.value = combine(accumulator.value, value)
        scalar = _normalize_zero(kind, accumulator.value.reduce_lanes(combine))
        fn.store(result.address, scalar, offset=emit_offset(kept_indices, result.row_strides))
    emitter.emit_range_update()


def _prefetch_later_row(access: OperandAccess, row_offset: Offset, column: Vector, lanes: int) -> None:
    if access.pattern == "contiguous" and access.row_strides:
        itemsize = access.dtype.itemsize
        address = access.address + row_offset + column * itemsize + _PREFETCH_ROWS * access.row_strides[-1]
        for offset in range(0, lanes * itemsize, 64):
            column.fn.emit_prefetch(address, offset, level=1)


def emit_outer_reduction(
    fn: FunctionBuilder, arguments: ReductionArguments, begin: Vector, end: Vector
) -> None:
    kind, vectorization, item_shape, reduced_shape, column_count, epilogue, result, prefetches = arguments
    lanes = vectorization.lanes
    dtype = result.dtype
    vector_bytes = lanes * dtype.itemsize
    emitter = EpilogueEmitter(fn, epilogue, lanes)
    identity = _make_identity(fn, kind, dtype, lanes)
    # Each of an ordered sum's partial sums is a full vector here, so they are kept on the stack.
    partial_sums = fn.allocate_stack(SUM_LANES * vector_bytes) if _is_order_sensitive(kind, dtype) else None
    with emit_item_loop(fn, item_shape, begin, end) as (*kept_indices, vector_index):
        column = vector_index * lanes
        for count in emit_full_and_tail(fn, column_count - column, lanes, vectorization.has_tail):
            accumulator = fn.make_variable(identity)
            sum_offset = fn.make_variable(0)
            if partial_sums is not None:
                with fn.for_range(0, SUM_LANES * vector_bytes, vector_bytes) as offset:
                    fn.store(partial_sums, identity, offset=offset)
            hoisted = emitter.hoist_invariant_loads(epilogue, column, count)
            with ExitStack() as loop_nest:
                get_row_offset = bind_row_indices(
                    [*kept_indices, *_enter_loops(fn, loop_nest, reduced_shape)]
                )
                for access in epilogue.inputs if prefetches else ():
                    _prefetch_later_row(access, get_row_offset(access), column, lanes)
                value = emitter.emit_vector(epilogue, hoisted, get_row_offset, column, count)
                if partial_sums is None:
                    accumulator.value = _COMBINERS[kind](accumulator.value, value)
                else:
                    partial_sum = fn.load(partial_sums, dtype, lanes, offset=sum_offset.value) + value
                    fn.store(partial_sums, partial_sum, offset=sum_offset.value)
                    sum_offset.value = (sum_offset.value + vector_bytes) & (SUM_LANES * vector_bytes - 1)
            if partial_sums is not None:
                sums = [
                    fn.load(partial_sums, dtype, lanes, offset=i * vector_bytes) for i in range(SUM_LANES)
                ]
                while half := len(sums) // 2:
                    sums = [a + b for a, b in zip(sums[:half], sums[half:], strict=True)]
                accumulator.value = sums[0]
            results = _normalize_zero(kind, accumulator.value)
            emit_vector_store(result, results, emit_offset(kept_indices, result.row_strides), column, count)
    emitter.emit_range_update()
