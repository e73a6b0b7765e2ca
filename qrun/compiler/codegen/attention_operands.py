"""Loads of one head's keys or values: by rows, transposed, and while copying a cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from qrun.compiler.codegen.attention_rows import evaluate_expression, list_used_inputs
from qrun.compiler.codegen.fused_expression import FusedExpression, Offset, OperandAccess, emit_offset
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.vector import Vector, concatenate_vectors

LINE_BYTES = 64
TRANSPOSED_FEATURES = 4
"""The features that one transposition yields. Every ISA shuffles four floats within 128 bits cheaply."""


@dataclass(frozen=True, kw_only=True)
class MatrixFormat:
    """Rows of `feature_count` contiguous elements of `dtype`.

    `row_stride` is their distance in bytes, if the code is specialized for it. `conversion` makes an element
    float32, unless it is int16. Its inputs are the launch's side inputs, then the element.
    """

    dtype: np.dtype
    feature_count: int
    row_stride: int | None
    conversion: FusedExpression

    @property
    def row_bytes(self) -> int:
        return self.feature_count * self.dtype.itemsize


class HeadTensor[Int = Vector, Pointer = Vector](NamedTuple):
    """The address of the first head, and the stride in bytes of each loop over heads."""

    address: Pointer
    strides: tuple[Int, ...]


class MatrixOperand[Int = Vector, Pointer = Vector](NamedTuple):
    """The keys or the values. The launch copies the first `past_length` rows from any `past` to `tensor`."""

    format: MatrixFormat
    row_stride: Int
    tensor: HeadTensor[Int, Pointer]
    past: HeadTensor[Int, Pointer] | None
    past_length: Int


def load_padded(address: Vector, dtype: np.dtype, count: int, lanes: int, offset: Offset = 0) -> Vector:
    """Load `count` elements, and repeat the last of them up to `lanes` lanes."""
    vector = address.fn.load(address, dtype, count, offset=offset)
    return vector if count == lanes else vector.shuffle_lanes([min(i, count - 1) for i in range(lanes)])


def emit_chunk_loop(fn: FunctionBuilder, size: int, chunk_size: int) -> Iterator[tuple[Offset, int]]:
    """Yield (start, length) inside a loop over the full chunks of `size`, and then for any remainder."""
    full_size = size - size % chunk_size
    if full_size:
        with fn.for_range(0, full_size, chunk_size) as start:
            yield start, chunk_size
    if full_size < size:
        yield full_size, size - full_size


class MatrixReader:
    """Emits converted loads from the matrix of `operand` for the head at `head_indices`."""

    def __init__(
        self, operand: MatrixOperand, head_indices: Sequence[Vector], side_inputs: Sequence[OperandAccess]
    ) -> None:
        self.format = operand.format
        self.row_stride: Offset = (
            operand.row_stride if self.format.row_stride is None else self.format.row_stride
        )
        self.address = operand.tensor.address + emit_offset(head_indices, operand.tensor.strides)
        self._fn = self.address.fn
        self._past_length = operand.past_length
        past = operand.past
        self._past_address = None if past is None else past.address + emit_offset(head_indices, past.strides)
        self._element_index = len(side_inputs)
        self._parameters = {
            index: self._fn.load(access.address, access.dtype)
            for index, access in list_used_inputs(self.format.conversion, side_inputs).items()
        }

    def _convert_elements(self, elements: Vector) -> Vector:
        known = self._parameters | {self._element_index: elements}
        values = evaluate_expression(self.format.conversion, self._element_index + 1, known)
        return values[max(values)]

    def load_features(self, row_address: Vector, first_feature: Offset, count: int) -> Vector:
        """Return one register with `count` features of the row at `row_address`, and padding."""
        dtype = self.format.dtype
        offset = first_feature * dtype.itemsize
        return self._convert_elements(load_padded(row_address, dtype, count, self._fn.isa.lanes, offset))

    def load_transposed(
        self, get_row_address: Callable[[int], Vector], first_feature: Offset, count: int
    ) -> list[Vector]:
        """Return a register for each of `count` features, whose lane i is from row `get_row_address(i)`."""
        lanes = self._fn.isa.lanes
        dtype = self.format.dtype
        side = TRANSPOSED_FEATURES
        offset = first_feature * dtype.itemsize
        # Each 128 bits of these registers hold one row of a 4 x 4 tile, so no shuffle crosses 128 bits.
        a, b, c, d = (
            self._convert_elements(
                concatenate_vectors(
                    [
                        load_padded(get_row_address(i), dtype, count, side, offset)
                        for i in range(row, lanes, side)
                    ]
                )
            )
            for row in range(side)
        )

        def shuffle_tiles(left: Vector, right: Vector, pattern: Sequence[int]) -> Vector:
            indices = [tile + i % side + i // side * lanes for tile in range(0, lanes, side) for i in pattern]
            return left.shuffle_lanes(indices, right)

        features = []
        for pattern in ((0, 4, 1, 5), (2, 6, 3, 7)):
            upper = shuffle_tiles(a, b, pattern)
            lower = shuffle_tiles(c, d, pattern)
            features += [shuffle_tiles(upper, lower, halves) for halves in ((0, 1, 4, 5), (2, 3, 6, 7))]
        return features[:count]

    def emit_block_address(self, start: Vector, stop: Vector) -> Vector:
        """Return the address from which to read the rows [start, stop), and copy those that are in the past.

        Call it once for each block of rows. The stores bypass the cache where the block can be read from the
        past, which saves the memory traffic of loading the lines that they overwrite.
        """
        fn = self._fn
        offset = start * self.row_stride
        if self._past_address is None:
            return self.address + offset
        source = self._past_address + offset
        target = self.address + offset
        byte_count = (stop.min(self._past_length) - start) * self.format.row_bytes
        is_in_past = stop <= self._past_length
        for is_streaming in fn.if_else(is_in_past & ((target | byte_count) & (LINE_BYTES - 1) == 0)):
            if is_streaming:
                with fn.for_range(0, byte_count, LINE_BYTES) as line:
                    _store_nontemporal(
                        target + line, fn.load(source, np.uint32, LINE_BYTES // 4, offset=line)
                    )
            else:
                _copy_bytes(target, source, byte_count.max(0))
        return fn.select(is_in_past, source, target)

    def emit_copy_fence(self) -> None:
        """Order the stores of `emit_block_address` before the release of this work to other threads."""
        if self._past_address is not None:
            self._fn.builder.fence("seq_cst")


def _store_nontemporal(address: Vector, value: Vector) -> None:
    """Store `value` at `address`, a multiple of `LINE_BYTES`, without loading that line into the cache."""
    builder = address.fn.builder
    store = builder.store(value.value, builder.inttoptr(address.value, ir.PointerType()), align=LINE_BYTES)
    store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))


def _copy_bytes(target: Vector, source: Vector, byte_count: Vector) -> None:
    fn = target.fn
    vector_bytes = byte_count & -LINE_BYTES
    for start, stop, width in ((0, vector_bytes, LINE_BYTES), (vector_bytes, byte_count, 1)):
        with fn.for_range(start, stop, width, may_be_empty=True) as offset:
            fn.store(target, fn.load(source, np.uint8, width, offset=offset), offset=offset)
