"""The loop nest that copies a dense matrix and replaces some of its rows."""

from typing import NamedTuple

import numpy as np

from qrun.compiler.codegen.launch import Launch
from qrun.compiler.codegen.loop_nest import LoopNestSpec
from qrun.compiler.ir.layout import Address
from qrun.compiler.ir.symbolic_shapes import IntLike
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.vector import Vector

_BYTES_PER_CYCLE = 16
_CYCLES_PER_UPDATE = 16


class ScatterArguments[Int = Vector, Pointer = Vector](NamedTuple):
    """A work item is one row of the result.

    Each call reads all indices and applies those within its rows, so the updates of a row keep their order.
    """

    row_bytes: Int
    update_count: Int
    table: Pointer
    indices: Pointer
    index_stride: Int
    updates: Pointer
    update_stride: Int
    result: Pointer
    index_error_flag: Pointer


def plan_scatter(spec: LoopNestSpec) -> Launch:
    """Return the launch for `replace_rows`, whose operands are the table, the indices and the new rows."""
    table, indices, updates = spec.operands
    row_count, column_count = table.shape
    row_bytes = column_count * spec.dtypes[0].itemsize
    update_count = indices.shape[0]
    arguments: ScatterArguments[IntLike, Address] = ScatterArguments(
        row_bytes=row_bytes,
        update_count=update_count,
        table=table.address,
        indices=indices.address,
        index_stride=indices.strides[0],
        updates=updates.address,
        update_stride=updates.strides[0],
        result=spec.results[0].address,
        index_error_flag=spec.index_error_flag,
    )
    cycles = (row_count + update_count) * row_bytes // _BYTES_PER_CYCLE + update_count * _CYCLES_PER_UPDATE
    return Launch(emit=emit_scatter, item_count=row_count, cycles=cycles, arguments=arguments)


def emit_scatter(fn: FunctionBuilder, arguments: ScatterArguments, begin: Vector, end: Vector) -> None:
    row_bytes = arguments.row_bytes

    def copy_rows(first_row: Vector, source: Vector, row_count: Vector | int) -> None:
        target = arguments.result + first_row * row_bytes
        fn.call_function("memcpy", np.int64, 0, target, source, row_count * row_bytes)

    copy_rows(begin, arguments.table + begin * row_bytes, end - begin)
    with fn.for_range(0, arguments.update_count) as update:
        row = fn.load(arguments.indices, offset=update * arguments.index_stride)
        with fn.if_then(row < 0, likely=False):
            fn.store(arguments.index_error_flag, fn.make_constant(1))
        with fn.if_then((row >= begin) & (row < end)):
            copy_rows(row, arguments.updates + update * arguments.update_stride, 1)
