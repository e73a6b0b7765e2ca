"""Lower the primitives of `qrun.numerics.selection`."""

import functools

import numpy as np

from qrun.compiler.codegen.scatter import plan_scatter
from qrun.compiler.codegen.top_k import plan_top_k
from qrun.compiler.codegen.weighted_rows import plan_weighted_rows
from qrun.compiler.ir import ops as op
from qrun.compiler.ir.traced_tensor import Trace, TracedTensor
from qrun.compiler.lowering.gemm import require_contiguous
from qrun.compiler.lowering.loop_nest import record_loop_nest
from qrun.numerics import selection
from qrun.numerics.shape_ops import make_index_range, make_size_scalar, take
from qrun.numerics.tensor_like import TensorLike

_INT64 = np.dtype(np.int64)
_MAX_ROW_LENGTH = 2**31
"""The heap of `plan_top_k` stores a 32-bit key and an index in one int64."""


def _lower_find_top_indices(trace: Trace, x: TensorLike, count: int, *, largest: bool) -> TracedTensor:
    if x.itemsize > 4 or x.dtype == np.uint32 or count == 0 or x.shape[-1] >= _MAX_ROW_LENGTH:
        raise op.UntraceableError(f"the top {count} of {x.shape[-1]} elements of dtype {x.dtype}")
    (indices,) = record_loop_nest(
        trace,
        functools.partial(plan_top_k, largest=largest),
        [require_contiguous(trace.as_tensor(x))],
        [op.ResultType((*x.shape[:-1], count), _INT64)],
    )
    return indices


def _lower_take_along_rows(trace: Trace, x: TensorLike, indices: TensorLike) -> TensorLike:
    row_length = x.shape[-1]
    row_indices = trace.as_tensor(make_index_range(x.size // row_length)).reshape(*x.shape[:-1], 1)
    row_starts = row_indices.astype(_INT64) * make_size_scalar(row_length, _INT64)
    return take(x.ravel(), indices + row_starts, 0)


def _lower_take_rows(trace: Trace, table: TensorLike, indices: TensorLike) -> TensorLike:
    return take(require_contiguous(trace.as_tensor(table)), indices, 0)


def _lower_sum_weighted_rows(
    trace: Trace, table: TensorLike, indices: TensorLike, weights: TensorLike
) -> TracedTensor:
    operands = [require_contiguous(trace.as_tensor(table)), indices, weights]
    result_type = op.ResultType((indices.shape[1], table.shape[1]), table.dtype, dense=True)
    return record_loop_nest(trace, plan_weighted_rows, operands, [result_type])[0]


def _lower_replace_rows(
    trace: Trace, table: TensorLike, indices: TensorLike, rows: TensorLike
) -> TracedTensor:
    operands = [
        require_contiguous(trace.as_tensor(table), dense=True),
        indices,
        require_contiguous(trace.as_tensor(rows)),
    ]
    result_type = op.ResultType(table.shape, table.dtype, dense=True)
    return record_loop_nest(trace, plan_scatter, operands, [result_type])[0]


LOWERINGS: dict[object, op.ArrayFunction] = {
    selection.find_top_indices: _lower_find_top_indices,
    selection.take_along_rows: _lower_take_along_rows,
    selection.take_rows: _lower_take_rows,
    selection.sum_weighted_rows: _lower_sum_weighted_rows,
    selection.replace_rows: _lower_replace_rows,
}
