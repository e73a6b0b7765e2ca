"""The loop nest that finds the indices of the K greatest keys of each row.

The row's result holds a min-heap of the best entries so far, and is sorted in place at the end. An entry is
an int64 with the key above the inverted index, so entries are distinct and a lower index wins a tie. A vector
comparison with the root skips the elements that cannot enter the heap.
"""

import math
from typing import NamedTuple, cast

import numpy as np
from llvmlite import ir

from qrun.compiler.codegen.fused_expression import OperandAccess, emit_offset, plan_access
from qrun.compiler.codegen.launch import Launch
from qrun.compiler.codegen.loop_nest import LoopNestSpec
from qrun.compiler.codegen.loops import emit_item_loop
from qrun.compiler.ir.layout import Address, coalesce_loops, make_axis_loops, make_unit_loop
from qrun.compiler.ir.symbolic_shapes import IntLike
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.vector import INDEX, Vector
from qrun.numerics.selection import compute_float_keys
from qrun.numerics.tensor_like import TensorLike

_LANES = 16
_ENTRY_BYTES = 8
_INDEX_MASK = 2**32 - 1
_CYCLES_PER_RESULT = 200
"""Several elements enter the heap for each one that stays, and their branches are mispredicted."""


class TopKArguments[Int = Vector, Pointer = Vector](NamedTuple):
    """A work item is one contiguous row of `column_count` elements, which has `result_count` results."""

    largest: bool
    item_shape: tuple[Int, ...]
    column_count: Int
    result_count: Int
    x: OperandAccess[Int, Pointer]
    indices: OperandAccess[Int, Pointer]


def plan_top_k(spec: LoopNestSpec, *, largest: bool) -> Launch:
    """Return the launch for `find_top_indices`."""
    (x,) = spec.operands
    (indices,) = spec.results
    unit_loop = make_unit_loop(2)
    row_loops = coalesce_loops(make_axis_loops(range(len(x.shape) - 1), x.shape, [x, indices])) or [unit_loop]
    arguments: TopKArguments[IntLike, Address] = TopKArguments(
        largest=largest,
        item_shape=tuple(loop.size for loop in row_loops),
        column_count=x.shape[-1],
        result_count=indices.shape[-1],
        x=plan_access(x, spec.dtypes[0], 0, unit_loop, row_loops),
        indices=plan_access(indices, INDEX, 1, unit_loop, row_loops),
    )
    item_count = math.prod(arguments.item_shape)
    cycles = item_count * (x.shape[-1] + _CYCLES_PER_RESULT * indices.shape[-1])
    return Launch(emit=emit_top_k, item_count=item_count, cycles=cycles, arguments=arguments)


def emit_top_k(fn: FunctionBuilder, arguments: TopKArguments, begin: Vector, end: Vector) -> None:
    largest, item_shape, column_count, result_count, x, indices = arguments
    with emit_item_loop(fn, item_shape, begin, end) as position:
        row = x.address + emit_offset(position, x.row_strides)
        heap = indices.address + emit_offset(position, indices.row_strides)

        def load_keys(column: Vector, lanes: int) -> Vector:
            values = fn.load(row, x.dtype, lanes, offset=column * x.dtype.itemsize)
            if x.dtype.kind == "f":
                values = cast(Vector, compute_float_keys(cast(TensorLike, values)))
            keys = values.astype(np.int32)
            return keys if largest else ~keys

        with fn.for_range(0, result_count) as index:
            fn.store(heap, fn.make_constant(np.iinfo(np.int64).min), offset=index * _ENTRY_BYTES)
        with fn.for_range(0, column_count, _LANES) as first_column:
            remaining = column_count - first_column
            candidates = fn.make_variable((1 << remaining.min(_LANES)) - 1)
            with fn.if_then((first_column >= result_count) & (remaining >= _LANES), likely=True):
                root_key = (fn.load(heap) >> 32).astype(np.int32)
                candidates.value = _convert_to_bits(load_keys(first_column, _LANES) > root_key)
            with fn.while_loop(lambda: candidates.value != 0):
                bits = candidates.value
                candidates.value = bits & (bits - 1)
                column = first_column + fn.call_function("llvm.cttz.i64", INDEX, 0, bits, ir.IntType(1)(1))
                entry = load_keys(column, 0).astype(INDEX) << 32 | (_INDEX_MASK - column)
                with fn.if_then(entry > fn.load(heap)):
                    _emit_replace_root(heap, result_count, entry)
        with fn.for_range(0, result_count) as sorted_count:
            size = result_count - 1 - sorted_count
            root = fn.load(heap)
            _emit_replace_root(heap, size, fn.load(heap, offset=size * _ENTRY_BYTES))
            fn.store(heap, ~root & _INDEX_MASK, offset=size * _ENTRY_BYTES)


def _convert_to_bits(mask: Vector) -> Vector:
    """Return the int64 whose bit i is lane i of `mask`."""
    builder = mask.fn.builder
    bits = builder.bitcast(mask.value, ir.IntType(mask.lanes))
    return Vector(mask.fn, builder.zext(bits, ir.IntType(64)), INDEX)


def _emit_replace_root(heap: Vector, size: Vector, entry: Vector) -> None:
    """Replace the root of the min-heap of `size` entries with `entry`, and sift that down."""
    fn = heap.fn
    parent = fn.make_variable(0)
    first_child = fn.make_variable(1)
    with fn.while_loop(lambda: first_child.value < size):
        children = (first_child.value, (first_child.value + 1).min(size - 1))
        left, right = (fn.load(heap, offset=child * _ENTRY_BYTES) for child in children)
        smaller = left.min(right)
        first_child.value = size
        with fn.if_then(smaller < entry):
            fn.store(heap, smaller, offset=parent.value * _ENTRY_BYTES)
            parent.value = children[0] + (right < left).astype(INDEX)
            first_child.value = 2 * parent.value + 1
    fn.store(heap, entry, offset=parent.value * _ENTRY_BYTES)
