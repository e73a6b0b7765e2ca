"""The passes over one row of attention scores that turn it into probabilities, in place.

The passes are those of the traced graph, such as scale and mask with a maximum, exponential with a sum, and
normalization. Sums keep the order of `reduce_sum`, so every bit equals that of separate launches.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qrun.compiler.codegen.fused_expression import (
    FusedExpression,
    OperandAccess,
    emit_offset,
    emit_vector_load,
)
from qrun.compiler.codegen.loops import Vectorization, emit_vector_loop
from qrun.compiler.ir.ops import ReductionKind
from qrun.jit.isa import Isa
from qrun.jit.vector import Vector
from qrun.numerics.reductions import SUM_LANES

FLOAT_BYTES = 4
_INTERLEAVED_REGISTERS = 4
"""An exponential is one long dependency chain, so a pass computes several registers at a time."""
_REDUCTIONS: dict[ReductionKind, tuple[float, Callable[[Vector, Vector], Vector]]] = {
    "sum": (0.0, Vector.__add__),
    "max": (-math.inf, Vector.max),
    "min": (math.inf, Vector.min),
}
"""The identity and the operation of each float reduction."""


@dataclass(frozen=True)
class RowPass:
    """Replaces each element of a row by `expression`, and applies any `reduction` to the new row.

    The inputs of `expression` are the launch's side inputs, the element, and each earlier pass's reduction.
    The elements have the 32-bit `input_dtype`. The last pass may make them narrower.
    """

    input_dtype: np.dtype
    expression: FusedExpression
    reduction: ReductionKind | None


def get_pass_lanes(isa: Isa) -> int:
    """Return the columns per iteration of a pass, which are a power of two."""
    return max(SUM_LANES, _INTERLEAVED_REGISTERS * isa.lanes)


def evaluate_expression(
    expression: FusedExpression, input_count: int, known: Mapping[int, Vector]
) -> dict[int, Vector]:
    """Emit each instruction whose operands follow from the `known` values, and return all values by index."""
    values = dict(known)
    for index, (operation, operand_indices) in enumerate(expression.instructions, input_count):
        if index not in values and all(operand in values for operand in operand_indices):
            values[index] = operation.apply_to([values[operand] for operand in operand_indices])
    return values


def list_used_inputs(
    expression: FusedExpression, side_inputs: Sequence[OperandAccess]
) -> dict[int, OperandAccess]:
    """Return the `side_inputs` that `expression` reads, by index."""
    used = {index for instruction in expression.instructions for index in instruction.operand_indices}
    return {index: access for index, access in enumerate(side_inputs) if index in used}


def emit_row_pass(
    row_pass: RowPass,
    row_address: Vector,
    start: Vector,
    stop: Vector,
    side_inputs: Sequence[OperandAccess],
    row_indices: Sequence[Vector],
    reductions: Sequence[Vector],
) -> Vector | None:
    """Emit `row_pass` for the columns [start, stop), and return its reduction.

    `start` is a multiple of `get_pass_lanes`, and the row at `row_address` is padded to one. `row_indices`
    locate the row in `side_inputs`, and `reductions` are the results of the earlier passes.
    """
    fn = row_address.fn
    lanes = get_pass_lanes(fn.isa)
    expression = row_pass.expression
    element_index = len(side_inputs)
    input_count = element_index + 1 + len(reductions)
    result_index = (
        input_count + len(expression.instructions) - 1 if expression.instructions else element_index
    )
    accesses = list_used_inputs(expression, side_inputs)
    offsets = {index: emit_offset(row_indices, access.row_strides) for index, access in accesses.items()}
    scalars = dict(enumerate(reductions, element_index + 1))
    for index, access in accesses.items():
        if access.pattern == "broadcast":
            scalars[index] = fn.load(access.address, access.dtype, offset=offsets[index])
    scalars = evaluate_expression(expression, input_count, scalars)
    identity, combine = _REDUCTIONS[row_pass.reduction or "sum"]
    accumulator = fn.make_variable(fn.make_constant(identity, np.float32, SUM_LANES))
    for column, count in emit_vector_loop(fn, start, stop, Vectorization(lanes, has_tail=True)):
        values = {
            index: emit_vector_load(access, lanes, offsets[index], column, count)
            for index, access in accesses.items()
            if index not in scalars
        }
        values[element_index] = fn.load(row_address, row_pass.input_dtype, lanes, offset=column * FLOAT_BYTES)
        result = evaluate_expression(expression, input_count, scalars | values)[result_index].splat(lanes)
        if count is not None:
            result = fn.select(fn.make_tail_mask(count, lanes), result, np.array(identity, result.dtype))
        fn.store(row_address, result, offset=column * result.dtype.itemsize)
        if row_pass.reduction is not None:
            accumulator.value = functools.reduce(combine, result.split_lanes(SUM_LANES), accumulator.value)
    # Adding +0 turns an extremum of -0 into +0, as `reduce_max` does.
    return None if row_pass.reduction is None else accumulator.value.reduce_lanes(combine) + 0.0


def emit_nonzero_stop(row_address: Vector, minimum: Vector, stop: Vector) -> Vector:
    """Return a column in [minimum, stop] from which the row is zero up to `stop`, after its last pass."""
    fn = row_address.fn
    end = fn.make_variable((stop + (SUM_LANES - 1)) & -SUM_LANES)

    def emit_is_zero() -> Vector:
        offset = (end.value - SUM_LANES).max(0) * FLOAT_BYTES
        has_nonzero = fn.reduce_any(fn.load(row_address, np.float32, SUM_LANES, offset=offset) != 0.0)
        return (end.value > minimum) & ~has_nonzero

    with fn.while_loop(emit_is_zero):
        end.value = end.value - SUM_LANES
    return end.value.max(minimum).min(stop)
