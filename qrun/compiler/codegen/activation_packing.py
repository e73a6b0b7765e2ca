"""Pack uint8 activations for the bounded AVX2 tile, together with the norms that bound its sums.

A packed tile has one record for each chunk of K, and a last one that ends the tile. A record has:

- the chunk's 16 values in each of the 6 rows, minus any zero point, modulo 256;
- for centered values, 128 times each row's sum over all earlier chunks: once for each of the two int16 lanes,
  and once as int32. Lane 0 has the first two values of each K step, and lane 1 the other two;
- an int32 above the Euclidean norm of the chunk in every row and lane. It is raised for large centered
  pairs, and exceeds the int16 range wherever int16 accumulation must stop whatever the weights;
- an int32 `ChunkKind`.
"""

import enum
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qrun.compiler.codegen.fused_expression import OperandAccess
from qrun.compiler.codegen.loops import emit_ceil_divide, emit_strided_loops
from qrun.compiler.codegen.row_offsets import RowOffsets
from qrun.compiler.ir.contractions import Gemm
from qrun.compiler.ir.layout import Address, Buffer, Loop
from qrun.compiler.ir.microkernels import BOUNDED_SHAPE, CHUNK_BYTES, PACKING_LOAD_BYTES
from qrun.compiler.ir.symbolic_shapes import IntLike, ceil_divide, get_size_hint
from qrun.compiler.packing.byte_panels import compute_norm_bound
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.intrinsics import dot_int16, dot_pairs_saturating, interleave_halves
from qrun.jit.vector import Vector

RECORD_ROWS = BOUNDED_SHAPE.mr_values[0]
REGISTER_BYTES = PACKING_LOAD_BYTES
"""Each 128-bit half of a register holds one chunk, so two records are written at a time."""
_VALUE_BYTES = RECORD_ROWS * CHUNK_BYTES
INT16_PREFIX_OFFSET = _VALUE_BYTES
INT32_PREFIX_OFFSET = INT16_PREFIX_OFFSET + REGISTER_BYTES
_REJECTED_NORM = 2**15
MAX_CENTERED_PAIR_SUM = 128
MAX_UNSIGNED_PAIR_SUM = 256
"""Two activations whose sum is within this magnitude cannot saturate with any two weights."""
_SATURATING_PAIR_SUM = 256
"""This sum of two centered activations, times the 128 that is added to the weights, leaves int16."""


class ChunkKind(enum.Enum):
    END = 0
    SAFE_PAIRS = 1
    UNSAFE_PAIRS = 2
    ZEROS = 3


class RecordFormat(NamedTuple):
    byte_count: int
    norm_offset: int
    kind_offset: int


def get_record_format(is_centered: bool) -> RecordFormat:
    byte_count = INT32_PREFIX_OFFSET + REGISTER_BYTES if is_centered else _VALUE_BYTES + CHUNK_BYTES
    return RecordFormat(byte_count, norm_offset=byte_count - 8, kind_offset=byte_count - 4)


class ActivationPacking[Int = Vector, Pointer = Vector](NamedTuple):
    """How to pack `rows`, which span the loops of `row_shape`. All strides are in bytes.

    A row consists of segments of `segment_bytes`, one for each iteration of `segment_loops`. If there is a
    `staging` buffer, they are first joined there, in rows of `staging_stride` and separately for each thread.
    """

    row_shape: tuple[Int, ...]
    rows: OperandAccess[Int, Pointer]
    segment_loops: tuple[Loop[Int], ...]
    segment_bytes: Int
    chunk_count: Int
    tile_stride: Int
    staging: Pointer | None
    staging_stride: Int
    zero_point: Pointer | None
    marks_zeros: bool


def plan_activation_packing(
    gemm: Gemm,
    rows: OperandAccess[IntLike, Address],
    row_shape: tuple[IntLike, ...],
    k_loops: Sequence[Loop],
    zero_point: Address | None,
) -> ActivationPacking[IntLike, Address]:
    """Return the packing of `rows`, which the constant `k_loops` traverse byte by byte."""
    *segment_loops, inner_loop = k_loops
    k_size = get_size_hint(math.prod(loop.size for loop in k_loops))
    register_count = ceil_divide(k_size, REGISTER_BYTES)
    staging_stride = (register_count + 1) * REGISTER_BYTES
    staging = Address(Buffer("arena", gemm.thread_count * RECORD_ROWS * staging_stride))
    return ActivationPacking(
        row_shape=row_shape,
        rows=rows._replace(batch_strides=()),
        segment_loops=tuple(segment_loops),
        segment_bytes=inner_loop.size,
        chunk_count=ceil_divide(k_size, CHUNK_BYTES),
        tile_stride=(2 * register_count + 1) * get_record_format(zero_point is not None).byte_count,
        staging=staging if segment_loops or k_size % CHUNK_BYTES else None,
        staging_stride=staging_stride,
        zero_point=zero_point,
        marks_zeros=gemm.skips_zeros,
    )


def emit_packed_rows(
    fn: FunctionBuilder,
    packing: ActivationPacking,
    source: Vector,
    first_row: Vector,
    row_count: Vector,
    records: Vector,
) -> None:
    """Emit the packing of `row_count` rows from `first_row` of the matrix at `source` to `records`."""
    access = packing.rows._replace(address=source)
    offsets = RowOffsets(fn, [access], packing.row_shape, first_row, row_count)
    with fn.for_range(0, emit_ceil_divide(row_count, RECORD_ROWS)) as tile:
        sources = [offsets.load_address(access, tile * RECORD_ROWS + row) for row in range(RECORD_ROWS)]
        _emit_packed_tile(fn, packing, sources, records + tile * packing.tile_stride)


def _emit_packed_tile(
    fn: FunctionBuilder,
    packing: ActivationPacking,
    sources: Sequence[Vector],
    records: Vector,
) -> None:
    """Emit the packing of the tile whose rows start at `sources` to `records`."""
    zero_point = None if packing.zero_point is None else fn.load(packing.zero_point, np.uint8)
    if packing.staging is None:
        row_addresses = list(sources)
    else:
        staging = packing.staging + fn.thread_index * RECORD_ROWS * packing.staging_stride
        row_addresses = [staging + row * packing.staging_stride for row in range(RECORD_ROWS)]
        padding = fn.make_constant(0, np.uint8) if zero_point is None else zero_point
        _emit_staging(packing, sources, row_addresses, padding)
    record_bytes, norm_offset, _ = get_record_format(zero_point is not None)
    record = fn.make_variable(records)
    int16_prefix = fn.make_variable(fn.make_constant(0, np.int16, REGISTER_BYTES // 2))
    int32_prefix = fn.make_variable(fn.make_constant(0, np.int32, fn.isa.lanes))

    def store_prefix_sums(address: Vector) -> None:
        fn.store(address, int16_prefix.value, offset=INT16_PREFIX_OFFSET)
        fn.store(address, int32_prefix.value, offset=INT32_PREFIX_OFFSET)

    with fn.for_range(0, packing.chunk_count * CHUNK_BYTES, REGISTER_BYTES) as offset:
        stored = [fn.load(address, np.uint8, REGISTER_BYTES, offset=offset) for address in row_addresses]
        rows = stored if zero_point is None else [(x - zero_point).view(np.int8) for x in stored]
        for row, values in enumerate(rows):
            for half, chunk in enumerate(values.split_lanes(CHUNK_BYTES)):
                fn.store(record.value, chunk, offset=half * record_bytes + row * CHUNK_BYTES)
        ones = fn.make_constant(1, np.uint8, REGISTER_BYTES)
        pair_sums = [dot_pairs_saturating(x, ones) for x in stored]
        if zero_point is None:
            largest_pairs = _compute_largest_pair_sums(pair_sums)
        else:
            pair_sums = [x - 2 * zero_point.astype(np.int16) for x in pair_sums]
            largest_pairs = _compute_largest_pair_sums(list(map(abs, pair_sums)))
            largest_pairs = fn.select(_exceeds_int8(stored, zero_point), _SATURATING_PAIR_SUM, largest_pairs)
            for half, lane_sums in enumerate(_sum_lanes_by_chunk(pair_sums)):
                store_prefix_sums(record.value + half * record_bytes)
                int16_prefix.value = int16_prefix.value + (lane_sums << 7)
                factor = fn.make_constant(128, np.int16, lane_sums.lanes)
                int32_prefix.value = dot_int16(int32_prefix.value, lane_sums, factor)
        squared_norms = _compute_squared_norms([abs(x).view(np.uint8) for x in rows])
        trailers = _compute_trailers(packing, squared_norms, largest_pairs).view(np.int64)
        for half in range(2):
            fn.store(record.value, trailers.extract_lane(2 * half), offset=half * record_bytes + norm_offset)
        record.value += 2 * record_bytes
    if zero_point is not None:
        store_prefix_sums(record.value)
    last_trailer = fn.make_constant([_REJECTED_NORM, ChunkKind.END.value], np.int32)
    fn.store(records + packing.chunk_count * record_bytes, last_trailer, offset=norm_offset)


def _compute_trailers(packing: ActivationPacking, squared_norms: Vector, largest_pairs: Vector) -> Vector:
    """Emit a register in which each half starts with its chunk's norm and kind, from four lanes per chunk."""
    fn = squared_norms.fn
    low, high = interleave_halves(squared_norms, largest_pairs)
    maxima = low.max(high)
    maxima = maxima.max(maxima.shuffle_lanes([lane ^ 2 for lane in range(maxima.lanes)]))
    pair_sums = maxima.shuffle_lanes([lane | 1 for lane in range(maxima.lanes)])
    norms = compute_norm_bound(maxima)
    if packing.zero_point is None:
        is_unsafe = pair_sums > MAX_UNSIGNED_PAIR_SUM
    else:
        is_unsafe = pair_sums > MAX_CENTERED_PAIR_SUM
        norms = fn.select(is_unsafe, _raise_norms(norms, pair_sums), norms)
    kinds = fn.select(is_unsafe, np.int32(ChunkKind.UNSAFE_PAIRS.value), np.int32(ChunkKind.SAFE_PAIRS.value))
    trailers = fn.select(fn.make_constant([True, False] * (maxima.lanes // 2), np.bool_), norms, kinds)
    if packing.marks_zeros:
        is_zero = maxima.shuffle_lanes([lane & ~1 for lane in range(maxima.lanes)]) == 0
        marker = fn.make_constant([_REJECTED_NORM, ChunkKind.ZEROS.value] * (maxima.lanes // 2), np.int32)
        trailers = fn.select(is_zero, marker, trailers)
    return trailers


def _raise_norms(norms: Vector, pair_sums: Vector) -> Vector:
    """Emit norms whose bound also rules out saturation of centered pairs, whose sums reach `pair_sums`.

    A pair times the weights plus 128 is at most the bound plus 128 times the pair's sum. That term takes
    `pair_sums / 256` of the int16 range, so the norm is divided by the remaining fraction.
    """
    remainders = (_SATURATING_PAIR_SUM - pair_sums).astype(np.float32)
    quotients = (norms * _SATURATING_PAIR_SUM).astype(np.float32) / remainders
    return (quotients + 1.0).min(_REJECTED_NORM).astype(np.int32)


def _emit_staging(
    packing: ActivationPacking, sources: Sequence[Vector], targets: Sequence[Vector], padding: Vector
) -> None:
    """Emit the copy of each row's segments to consecutive bytes, followed by a register of `padding`.

    Whole registers are copied, and the next segment overwrites the excess.
    """
    fn = padding.fn
    target_offset = fn.make_variable(0)
    with emit_strided_loops(fn, packing.segment_loops) as source_offset:
        with fn.for_range(0, packing.segment_bytes, REGISTER_BYTES) as index:
            for source, target in zip(sources, targets, strict=True):
                values = fn.load(source, np.uint8, REGISTER_BYTES, offset=source_offset + index)
                fn.store(target, values, offset=target_offset.value + index)
        target_offset.value += packing.segment_bytes
    for target in targets:
        fn.store(target, padding.splat(REGISTER_BYTES), offset=target_offset.value)


def _add_interleaved(a: Vector, b: Vector, group_dtype: type[np.integer]) -> Vector:
    """Emit the sum of the two halves of each 128-bit block, for `a` and `b` in alternating groups."""
    low, high = interleave_halves(a.view(group_dtype), b.view(group_dtype))
    return low.view(a.dtype) + high.view(a.dtype)


def _compute_squared_norms(magnitudes: Sequence[Vector]) -> Vector:
    """Emit four int32 values for each chunk of the uint8 rows, whose maximum is the largest squared norm."""
    fn = magnitudes[0].fn
    partial_sums = []
    for row in magnitudes:
        total = fn.make_constant(0, np.int32, fn.isa.lanes)
        for widened in interleave_halves(row, fn.make_constant(0, np.uint8, REGISTER_BYTES)):
            total = dot_int16(total, widened.view(np.int16), widened.view(np.int16))
        partial_sums.append(total)
    row_pairs = zip(partial_sums[::2], partial_sums[1::2], strict=True)
    return functools.reduce(Vector.max, (_add_interleaved(*pair, np.int64) for pair in row_pairs))


def _compute_largest_pair_sums(rows: Sequence[Vector]) -> Vector:
    """Emit an int32 for each K step: the largest of its non-negative int16 values in any of `rows`."""
    maxima = functools.reduce(Vector.max, rows).view(np.int32)
    return (maxima & 0xFFFF).max(maxima >> 16)


def _exceeds_int8(stored: Sequence[Vector], zero_point: Vector) -> Vector:
    """Emit, for each K step, whether `stored - zero_point` leaves int8 in any row."""
    wide_zero_point = zero_point.astype(np.int32)
    upper_limit = (wide_zero_point + 127).min(255).astype(np.uint8)
    lower_limit = (wide_zero_point - 128).max(0).astype(np.uint8)
    excess_above = functools.reduce(Vector.max, stored).max(upper_limit) - upper_limit
    excess_below = functools.reduce(Vector.min, stored).min(lower_limit) - lower_limit
    return (excess_above | excess_below).view(np.int32) != 0


def _sum_lanes_by_chunk(pair_sums: Sequence[Vector]) -> list[Vector]:
    """Emit, for each of the two chunks, a register that starts with each row's two int16 lane sums."""
    first, second, third = (
        _add_interleaved(*pair, np.int32) for pair in zip(pair_sums[::2], pair_sums[1::2], strict=True)
    )
    first_rows = _add_interleaved(first, second, np.int64)
    last_rows = _add_interleaved(third, third, np.int64)
    return [
        first_rows.shuffle_lanes([*range(start, start + 8), *range(start + 16, start + 24)], last_rows)
        for start in (0, 8)
    ]
