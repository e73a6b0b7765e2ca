"""Fused elementwise expressions: their operands' access patterns, and their evaluation on vectors.

The expression is the entire body of a pointwise launch, and the epilogue of a contraction.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from qrun.compiler.ir.layout import ARENA_PADDING_BYTES, Address, Layout, Loop
from qrun.compiler.ir.ops import Elementwise
from qrun.compiler.ir.symbolic_shapes import IntLike, guard_equal_or_false
from qrun.jit import vector_memory
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.vector import Vector

type AccessPattern = Literal[
    "contiguous", "broadcast", "every_other", "every_third", "every_fourth", "strided"
]
type Offset = Vector | int
"""A run-time or compile-time offset."""
type RowOffsetFunction = Callable[[OperandAccess], Offset]
"""Emits the byte offset of the current row of an operand."""

_ELEMENT_STEPS: dict[AccessPattern, int] = {
    "broadcast": 0,
    "contiguous": 1,
    "every_other": 2,
    "every_third": 3,
    "every_fourth": 4,
}
"""The column stride in elements, for the patterns in which it is a compile-time constant."""


class Instruction(NamedTuple):
    """An elementwise operation on the values at `operand_indices` of a `FusedExpression`."""

    operation: Elementwise
    operand_indices: tuple[int, ...]


@dataclass(frozen=True, repr=False)
class FusedExpression:
    """A straight-line program whose result is its last value.

    The values are indexed in this order: the inputs, a contraction's accumulator if there is one, and the
    result of each instruction.
    """

    instructions: tuple[Instruction, ...]

    def __repr__(self) -> str:
        """Return a description that is the same in every process, as part of the code cache key."""
        return ";".join(
            f"{getattr(x.function, '__module__', '')}.{x.function.__name__}{x.literals}{x.options}{indices}"
            for x, indices in self.instructions
        )


class OperandAccess[Int = Vector, Pointer = Vector](NamedTuple):
    """How a loop nest addresses one tensor. All strides are in bytes.

    `pattern` describes the access along the vectorized loop, whose iterations are called columns.
    `column_stride` is None if it is "contiguous" or "broadcast". `row_strides` has the stride in each loop
    around the vectorized one, or is empty if all are 0. `batch_strides` is for a GEMM's batch loops. With
    `allow_overread`, a partial vector is loaded in full, since the tensor is in the arena.
    """

    dtype: np.dtype
    pattern: AccessPattern
    address: Pointer
    column_stride: Int | None
    row_strides: tuple[Int, ...]
    batch_strides: tuple[Int, ...]
    allow_overread: bool = False


class Epilogue[Int = Vector, Pointer = Vector](NamedTuple):
    """A fused expression with its operands.

    The result is stored to any `output`, and accumulated into any `ValueRange` at `range_address`.
    """

    expression: FusedExpression
    inputs: tuple[OperandAccess[Int, Pointer], ...]
    output: OperandAccess[Int, Pointer] | None
    range_address: Pointer | None


def plan_access(
    layout: Layout,
    dtype: np.dtype,
    operand_index: int,
    column_loop: Loop,
    row_loops: Sequence[Loop],
    batch_loops: Sequence[Loop] = (),
) -> OperandAccess[IntLike, Address]:
    """Return the access to `layout`, whose stride in each loop is `loop.strides[operand_index]`."""
    column_stride = column_loop.strides[operand_index]
    pattern: AccessPattern = "strided"
    for candidate, step in _ELEMENT_STEPS.items():
        if guard_equal_or_false(column_stride, step * dtype.itemsize):
            pattern = candidate
            break
    row_strides = tuple(loop.strides[operand_index] for loop in row_loops)
    is_row_invariant = all(guard_equal_or_false(stride, 0) for stride in row_strides)
    return OperandAccess(
        dtype=dtype,
        pattern=pattern,
        address=layout.address,
        column_stride=None if pattern in ("broadcast", "contiguous") else column_stride,
        row_strides=() if is_row_invariant else row_strides,
        batch_strides=tuple(loop.strides[operand_index] for loop in batch_loops),
        # Wider elements have masked loads on AVX2, and one variant of their code serves every buffer.
        allow_overread=(
            pattern == "contiguous" and dtype.itemsize < 4 and layout.address.buffer.storage_kind == "arena"
        ),
    )


def emit_offset(indices: Sequence[Vector], strides: Sequence[Vector]) -> Offset:
    """Emit the sum of index times stride. Indices without a stride contribute 0."""
    return sum((index * stride for index, stride in zip(indices, strides, strict=False)), 0)


def bind_row_indices(indices: Sequence[Vector]) -> RowOffsetFunction:
    """Return a function that emits an operand's offset at `indices` of its row loops."""
    return lambda access: emit_offset(indices, access.row_strides)


def offset_to_batch(access: OperandAccess, batch_indices: Sequence[Vector]) -> OperandAccess:
    """Return `access` with its address advanced to the batch element at `batch_indices`."""
    return access._replace(address=access.address + emit_offset(batch_indices, access.batch_strides))


def _emit_element_offset(access: OperandAccess, row_offset: Offset, column: Offset) -> Offset:
    return row_offset + column * (
        access.dtype.itemsize if access.column_stride is None else access.column_stride
    )


def emit_vector_load(
    access: OperandAccess, lanes: int, row_offset: Offset, column: Offset, count: Vector | None
) -> Vector:
    """Emit a load of `lanes` elements from `column`. With a `count`, only that many lanes access memory."""
    fn = access.address.fn
    dtype = access.dtype
    offset = _emit_element_offset(access, row_offset, column)
    stride = access.column_stride
    step = _ELEMENT_STEPS.get(access.pattern, 0)
    if count is None and stride is not None:
        if step:
            return vector_memory.load_deinterleaved(access.address + offset, dtype, lanes, step)
        return vector_memory.load_strided(access.address + offset, dtype, lanes, stride)
    if count is not None and step > 1 and fn.can_mask(dtype) and lanes <= fn.isa.lanes:
        # Load all elements up to the last needed one, and discard those in between.
        span = (count.min(lanes) - 1) * step + 1
        wide = fn.load(access.address, dtype, step * lanes, offset=offset, count=span)
        return wide.shuffle_lanes(range(0, step * lanes, step))
    can_overread = access.allow_overread and lanes * dtype.itemsize <= ARENA_PADDING_BYTES
    if count is not None and can_overread and not fn.can_mask(dtype):
        return vector_memory.load_partial_by_overread(access.address + offset, dtype, lanes, count)
    return fn.load(access.address, dtype, lanes, offset=offset, count=count, step=stride)


def emit_vector_store(
    access: OperandAccess, value: Vector, row_offset: Offset, column: Offset, count: Vector | None
) -> None:
    """Emit a store of `value` at `column`. With a `count`, only that many lanes access memory."""
    if access.pattern == "broadcast":  # For a result, this means that there is only one column.
        value.fn.store(access.address, value.extract_lane(0), offset=row_offset)
        return
    offset = _emit_element_offset(access, row_offset, column)
    stride = access.column_stride
    if count is not None and stride is None:
        vector_memory.store_partial(access.address + offset, value, count)
    elif count is None and stride is not None:
        vector_memory.store_strided(access.address + offset, value, stride)
    else:
        value.fn.store(access.address, value, offset=offset, count=count, step=stride)


class EpilogueEmitter:
    """Emits an `Epilogue` on vectors of `lanes` columns. Call `emit_range_update` after the last loop.

    In each method, `column` is the first column, and `count` the number of valid lanes or None for all.
    Loaded inputs are keyed by their index in `epilogue.inputs`.
    """

    def __init__(self, fn: FunctionBuilder, epilogue: Epilogue, lanes: int) -> None:
        self._fn = fn
        self._lanes = lanes
        self._range_address = epilogue.range_address
        if epilogue.range_address is not None:
            self._minimum = fn.make_variable(fn.make_constant(0, np.float32, fn.isa.lanes))
            self._maximum = fn.make_variable(fn.make_constant(0, np.float32, fn.isa.lanes))

    def hoist_invariant_loads(
        self, epilogue: Epilogue, column: Offset, count: Vector | None
    ) -> dict[int, Vector]:
        """Load the inputs that are the same in every row, ahead of the loop over rows."""
        # LLVM scalarizes a vector of three registers that is live across basic blocks.
        can_hoist_vectors = self._lanes.bit_count() == 1

        def is_hoisted(access: OperandAccess) -> bool:
            return not access.row_strides and (can_hoist_vectors or access.pattern == "broadcast")

        return self.load_inputs(epilogue, is_hoisted, lambda access: 0, column, count)

    def load_inputs(
        self,
        epilogue: Epilogue,
        predicate: Callable[[OperandAccess], bool],
        get_row_offset: RowOffsetFunction,
        column: Offset = 0,
        count: Vector | None = None,
    ) -> dict[int, Vector]:
        """Load the inputs that satisfy `predicate`."""
        return {
            index: self._load_input(access, get_row_offset(access), column, count)
            for index, access in enumerate(epilogue.inputs)
            if predicate(access)
        }

    def _load_input(
        self, access: OperandAccess, row_offset: Offset, column: Offset, count: Vector | None
    ) -> Vector:
        if access.pattern == "broadcast":
            return self._fn.load(access.address, access.dtype, offset=row_offset)
        return emit_vector_load(access, self._lanes, row_offset, column, count)

    def emit_vector(
        self,
        epilogue: Epilogue,
        hoisted: dict[int, Vector],
        get_row_offset: RowOffsetFunction,
        column: Offset,
        count: Vector | None,
        accumulator: Vector | None = None,
    ) -> Vector:
        """Emit one vector of `epilogue` and return its result. Inputs in `hoisted` are not loaded again."""
        hoisted_ids = {id(epilogue.inputs[index]) for index in hoisted}
        inputs = hoisted | self.load_inputs(
            epilogue, lambda access: id(access) not in hoisted_ids, get_row_offset, column, count
        )
        values = [inputs[index] for index in range(len(inputs))]
        if accumulator is not None:
            values.append(accumulator)
        for operation, operand_indices in epilogue.expression.instructions:
            values.append(operation.apply_to([values[index] for index in operand_indices]))
        result = values[-1].splat(self._lanes)
        if epilogue.output is not None:
            emit_vector_store(epilogue.output, result, get_row_offset(epilogue.output), column, count)
        if self._range_address is not None:
            self._accumulate_range(result, count)
        return result

    def _accumulate_range(self, result: Vector, count: Vector | None) -> None:
        if count is not None:  # Invalid lanes become 0, which the range always includes.
            mask = self._fn.make_tail_mask(count, self._lanes)
            result = self._fn.select(mask, result.resize_lanes(mask.lanes), 0.0).resize_lanes(self._lanes)
        minimum = self._minimum.value
        maximum = self._maximum.value
        for register in result.split_lanes(self._fn.isa.lanes):
            minimum = minimum.min(register)
            maximum = maximum.max(register)
        self._minimum.value = minimum
        self._maximum.value = maximum

    def emit_range_update(self) -> None:
        """Merge this call's minimum and maximum into the shared `ValueRange`, if the epilogue has one."""
        if self._range_address is not None:
            # Each bound has a fixed sign, so the value further from zero has the larger bit pattern.
            self._fn.emit_atomic_rmw(
                "umax", self._range_address, self._minimum.value.reduce_lanes(Vector.min).view(np.uint32)
            )
            self._fn.emit_atomic_rmw(
                "umax", self._range_address + 4, self._maximum.value.reduce_lanes(Vector.max).view(np.uint32)
            )
