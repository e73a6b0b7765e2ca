"""Tables of the byte offsets of a block of GEMM rows, whose indices span several strided loops."""

from collections.abc import Sequence

from qrun.compiler.codegen.fused_expression import Offset, OperandAccess, emit_offset
from qrun.compiler.codegen.loops import emit_segment_loop, emit_unravel_index
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.vector import Vector

MAX_BLOCK_ROWS = 240
_TABLE_LANES = 8
"""The row offsets that are computed at a time. It is at least the largest MR, to cover a partial tile."""
_OFFSET_BYTES = 8


class RowOffsets:
    """Emits each of the `accesses`' offsets for the `row_count` rows from `first_row` of `row_shape`.

    Rows past the end repeat the last row, so a partial tile stays in bounds.
    """

    def __init__(
        self,
        fn: FunctionBuilder,
        accesses: Sequence[OperandAccess],
        row_shape: Sequence[Vector],
        first_row: Vector,
        row_count: Vector,
    ) -> None:
        self._fn = fn
        all_strides = [x.row_strides for x in accesses if x.row_strides]
        self._tables = {
            id(strides): fn.allocate_stack(_OFFSET_BYTES * (MAX_BLOCK_ROWS + _TABLE_LANES))
            for strides in all_strides
        }
        with (
            emit_segment_loop(fn, row_shape, first_row, first_row + row_count) as (
                segment_row,
                indices,
                length,
            ),
            fn.for_range(0, length, _TABLE_LANES) as index,
        ):
            for strides in all_strides:
                lane_offsets = fn.make_constant(range(_TABLE_LANES)) * strides[-1]
                offsets = lane_offsets + (emit_offset(indices, strides) + index * strides[-1])
                row = segment_row - first_row + index
                fn.store(self._tables[id(strides)], offsets, offset=row * _OFFSET_BYTES)
        last_indices = emit_unravel_index(first_row + row_count - 1, row_shape)
        for strides in all_strides:
            last_offset = emit_offset(last_indices, strides)
            assert isinstance(last_offset, Vector)
            fn.store(
                self._tables[id(strides)], last_offset.splat(_TABLE_LANES), offset=row_count * _OFFSET_BYTES
            )

    def load_offset(self, access: OperandAccess, row: Vector | int) -> Offset:
        """Load the offset of `row`, relative to `first_row`, in `access` or in any batch element of it."""
        if not access.row_strides:
            return 0
        return self._fn.load(self._tables[id(access.row_strides)], offset=row * _OFFSET_BYTES)

    def load_address(self, access: OperandAccess, row: Vector | int) -> Vector:
        return access.address + self.load_offset(access, row)
