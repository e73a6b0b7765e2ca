"""List the nonzero uint8 activations of each row, for the sparse AVX2 tile.

A packed row is a header with its int64 group count, followed by three arrays. For each group of
`GROUP_SIZE` nonzero activations, they have:

- four uint16 sums, one for each pair of activations;
- each activation's index in K as uint16, times `INDEX_SCALE`;
- each pair of activations twice, so that a 32-bit broadcast fills a register with it.

A row has at least one group, and zeros fill its last one.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qrun.compiler.codegen.fused_expression import OperandAccess
from qrun.compiler.codegen.loops import emit_ceil_divide, emit_strided_loops
from qrun.compiler.codegen.row_offsets import RowOffsets
from qrun.compiler.ir.layout import Address, Buffer, Loop, pad_loops
from qrun.compiler.ir.microkernels import PACKING_LOAD_BYTES
from qrun.compiler.ir.symbolic_shapes import IntLike
from qrun.compiler.packing.weights import CACHE_LINE_BYTES
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.intrinsics import dot_pairs_saturating, pack_mask_bits, shuffle_bytes
from qrun.jit.vector import Vector
from qrun.numerics.tensor_like import Array

GROUP_SIZE = 8
INDEX_SCALE = 8
"""An address can multiply an index by 8 more, which gives the offset of its 64 weights."""
_HEADER_BYTES = CACHE_LINE_BYTES
_TABLE_ENTRY = np.dtype([("indices", np.uint16, GROUP_SIZE), ("positions", np.uint8, 8), ("count", np.int64)])
"""For a mask of 8 activations, the set bits' positions times `INDEX_SCALE`, their positions, and count."""
_POSITIONS_OFFSET = 16
_COUNT_OFFSET = 24


class SparsePacking[Int = Vector, Pointer = Vector](NamedTuple):
    """How to pack `rows`, which span the loops of `row_shape`. All strides are in bytes.

    A row consists of segments of `segment_bytes`, one for each iteration of `segment_loops`. The arrays of a
    packed row have room for `capacity` activations.
    """

    row_shape: tuple[Int, ...]
    rows: OperandAccess[Int, Pointer]
    segment_loops: tuple[Loop[Int], ...]
    segment_bytes: Int
    capacity: Int
    table: Pointer


class PackedRow(NamedTuple):
    """The addresses of a packed row's group count and of its arrays."""

    group_count: Vector
    sums: Vector
    indices: Vector
    pairs: Vector


def compute_row_stride[Int: (IntLike, Vector)](capacity: Int) -> Int:
    return capacity * 5 + _HEADER_BYTES


def locate_packed_row(records: Vector, row: Vector, capacity: Vector) -> PackedRow:
    header = records + row * compute_row_stride(capacity)
    sums = header + _HEADER_BYTES
    return PackedRow(group_count=header, sums=sums, indices=sums + capacity, pairs=sums + 3 * capacity)


@functools.cache
def _build_compression_table() -> Array:
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    table = np.zeros(256, _TABLE_ENTRY)
    table["positions"] = np.argsort(bits == 0, axis=1, kind="stable")
    table["indices"] = table["positions"] * INDEX_SCALE
    table["count"] = bits.sum(1)
    return table.view(np.uint8)


def plan_sparse_packing(
    rows: OperandAccess[IntLike, Address], row_shape: tuple[IntLike, ...], k_loops: Sequence[Loop]
) -> SparsePacking[IntLike, Address]:
    """Return the packing of `rows`, which `k_loops` traverse byte by byte in whole registers."""
    *segment_loops, inner_loop = k_loops
    return SparsePacking(
        row_shape=row_shape,
        rows=rows._replace(batch_strides=()),
        segment_loops=tuple(pad_loops(segment_loops, 1, 1)),
        segment_bytes=inner_loop.size,
        capacity=math.prod(loop.size for loop in k_loops) + 2 * CACHE_LINE_BYTES,
        table=Address(Buffer("constant", array=_build_compression_table())),
    )


def emit_sparse_rows(
    fn: FunctionBuilder,
    packing: SparsePacking,
    source: Vector,
    first_row: Vector,
    row_count: Vector,
    records: Vector,
) -> None:
    """Emit the packing of `row_count` rows from `first_row` of the matrix at `source` to `records`."""
    access = packing.rows._replace(address=source)
    offsets = RowOffsets(fn, [access], packing.row_shape, first_row, row_count)
    with fn.for_range(0, row_count) as row:
        target = locate_packed_row(records, row, packing.capacity)
        count = _emit_compression(fn, packing, offsets.load_address(access, row), target)
        fn.store(target.sums, fn.make_constant(0, np.uint8, GROUP_SIZE), offset=count)
        fn.store(target.indices, fn.make_constant(0, np.uint16, GROUP_SIZE), offset=2 * count)
        fn.store(target.group_count, emit_ceil_divide(count, GROUP_SIZE).max(1))
        with fn.for_range(0, count, PACKING_LOAD_BYTES) as index:
            values = fn.load(target.sums, np.uint8, PACKING_LOAD_BYTES, offset=index)
            pairs = values.view(np.uint16)
            repeated = pairs.shuffle_lanes([lane // 2 for lane in range(2 * pairs.lanes)])
            fn.store(target.pairs, repeated, offset=2 * index)
            ones = fn.make_constant(1, np.uint8, values.lanes)
            fn.store(target.sums, dot_pairs_saturating(values, ones), offset=index)


def _emit_compression(
    fn: FunctionBuilder, packing: SparsePacking, source: Vector, target: PackedRow
) -> Vector:
    """Emit the stores of the indices of a row's nonzero activations, and return their count.

    Their values go to the array of sums. Each store has 8 elements, and the next one overwrites the excess.
    """
    count = fn.make_variable(0)
    first_index = fn.make_variable(fn.make_constant(0, np.uint16, GROUP_SIZE))
    with (
        emit_strided_loops(fn, packing.segment_loops) as segment_offset,
        fn.for_range(0, packing.segment_bytes, PACKING_LOAD_BYTES) as offset,
    ):
        address = source + segment_offset + offset
        mask = pack_mask_bits(fn.load(address, np.uint8, PACKING_LOAD_BYTES) != 0)
        for start in range(0, PACKING_LOAD_BYTES, GROUP_SIZE):
            entry = packing.table + (mask >> start & 0xFF) * _TABLE_ENTRY.itemsize
            values = fn.load(address, np.uint8, GROUP_SIZE, offset=start)
            positions = fn.load(entry, np.uint8, 2 * GROUP_SIZE, offset=_POSITIONS_OFFSET)
            nonzero = shuffle_bytes(values.resize_lanes(positions.lanes), positions)
            fn.store(target.sums, nonzero.resize_lanes(GROUP_SIZE), offset=count.value)
            indices = fn.load(entry, np.uint16, GROUP_SIZE) + first_index.value
            fn.store(target.indices, indices, offset=2 * count.value)
            first_index.value += GROUP_SIZE * INDEX_SCALE
            count.value += fn.load(entry, offset=_COUNT_OFFSET)
    return count.value
