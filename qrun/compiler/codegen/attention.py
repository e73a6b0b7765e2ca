"""The loop nest of fused attention: scores, softmax and weighted values for one tile of query rows at a time.

A tile's scores stay in per-thread scratch memory, so the full score tensor never exists. The query heads that
share a key-value head are interleaved as the rows of the same tiles.

A tile skips keys whose probability is zero: those outside a band entirely, and those at the end of all its
rows in the second product. Adding `0 * value` changes an accumulator only if the value is not finite or the
accumulator is -0. A head with such a value skips nothing, and a tile with such a result is computed again.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qrun.compiler.codegen.attention_operands import (
    LINE_BYTES,
    HeadTensor,
    MatrixFormat,
    MatrixOperand,
    MatrixReader,
    emit_chunk_loop,
    load_padded,
)
from qrun.compiler.codegen.attention_products import PackedHead, StreamedHead, Tile, Tiling
from qrun.compiler.codegen.attention_rows import (
    FLOAT_BYTES,
    RowPass,
    emit_nonzero_stop,
    emit_row_pass,
    get_pass_lanes,
)
from qrun.compiler.codegen.fused_expression import FusedExpression, OperandAccess, emit_offset, plan_access
from qrun.compiler.codegen.launch import Launch
from qrun.compiler.codegen.loop_nest import LoopNestSpec, Scratch, emit_scratch_address
from qrun.compiler.codegen.loops import emit_segment_loop
from qrun.compiler.ir.layout import Address, Layout, make_axis_loops
from qrun.compiler.ir.microkernels import get_microkernels
from qrun.compiler.ir.symbolic_shapes import IntLike, SymInt, ceil_divide
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.isa import Isa
from qrun.jit.vector import Vector
from qrun.numerics.attention import Band
from qrun.numerics.reductions import SUM_LANES

_TILE_ROWS = 24
"""Enough rows to hide the loads of packed keys and values from the level 3 cache."""
_MAX_STREAMED_ROWS = 8
"""Up to this many rows per key-value head, packing would cost more than it saves."""
_TRANSPOSE_REGISTERS = 6
_MAX_STREAMED_VALUE_REGISTERS = 8
_SOFTMAX_CYCLES_PER_VECTOR = 16
_BYTES_PER_CYCLE = 8
"""The memory bandwidth in the cost model."""
_UNBOUNDED = 1 << 40
"""Wider than any band, and small enough to add to an index."""
_NEGATIVE_ZERO_BITS = -(2**31)


@dataclass(frozen=True, kw_only=True)
class Attention:
    """`passes(q @ k.T) @ v`, where `group_size` adjacent heads of q share one head of k and v.

    The operands are q [..., head, query, feature], k and v [..., head, key, feature], and the side inputs of
    `passes` and the conversions, which broadcast to the scores. The batch axes of q, k and v broadcast.
    The operands of a product are float32 after the conversions, or int16 with an int32 result.
    """

    group_size: int
    passes: tuple[RowPass, ...]
    key_conversion: FusedExpression
    value_conversion: FusedExpression


class AttentionArguments[Int = Vector, Pointer = Vector](NamedTuple):
    """A work item is one tile: `item_shape` is (*batch, key-value heads, tiles per head).

    The strides of `queries`, `results` and `side_inputs` are those of these loops without the last, then of
    the head in its group, and of the query. Query i needs only the keys from `i + band[0]` to `i + band[1]`.
    With `trims_zeros`, a mask may leave zeros at the end of a row.
    """

    attention: Attention
    tiling: Tiling
    trims_zeros: bool
    item_shape: tuple[Int, ...]
    row_count: Int
    key_count: Int
    padded_key_count: Int
    score_stride: Int
    band: tuple[Int, Int] | None
    queries: HeadTensor[Int, Pointer]
    keys: MatrixOperand[Int, Pointer]
    values: MatrixOperand[Int, Pointer]
    results: HeadTensor[Int, Pointer]
    side_inputs: tuple[OperandAccess[Int, Pointer], ...]
    scratch: Scratch[Int, Pointer]


def select_tiling(isa: Isa, row_count: IntLike, *, pairs_features: bool, pairs_keys: bool) -> Tiling | None:
    """Return the tiling for `row_count` query rows per key-value head, or None if none is implemented."""
    if not isinstance(row_count, SymInt) and row_count <= _MAX_STREAMED_ROWS:
        if pairs_features or pairs_keys:
            return None
        # The accumulators, the shorter side of the outer product and one element of the other side must fit.
        value_registers = _MAX_STREAMED_VALUE_REGISTERS
        while value_registers * row_count + min(value_registers, row_count) >= isa.register_count:
            value_registers //= 2
        return Tiling(
            is_streamed=True,
            row_count=row_count,
            mr=row_count,
            key_registers=2 if 2 * row_count + _TRANSPOSE_REGISTERS <= isa.register_count else 1,
            value_registers=value_registers,
        )
    registers = max(2, min(SUM_LANES // isa.lanes, isa.register_count // 8))
    tile_shapes = get_microkernels(isa).float32.tile_shapes
    mr = next(shape.mr_values[0] for shape in tile_shapes if shape.panel_registers == registers)
    return Tiling(
        is_streamed=False,
        row_count=ceil_divide(_TILE_ROWS, mr) * mr,
        mr=mr,
        key_registers=registers,
        value_registers=registers,
        pairs_features=pairs_features,
        pairs_keys=pairs_keys,
    )


def _round_up[Int: (int, IntLike)](size: Int, multiple: int) -> Int:
    return ceil_divide(size, multiple) * multiple


def _get_key_alignment(isa: Isa, tiling: Tiling) -> int:
    """Return the power of two at whose multiples both a panel of keys and a vector of a row pass begin."""
    return max(get_pass_lanes(isa), tiling.key_registers * isa.lanes)


def _get_tile_strides(isa: Isa, tiling: Tiling, head_size: int, value_size: int) -> tuple[int, int]:
    """Return the row strides in bytes of a tile's queries and results."""
    result_bytes = _round_up(value_size, tiling.value_registers * isa.lanes) * FLOAT_BYTES
    return _round_up(head_size * FLOAT_BYTES, LINE_BYTES), _round_up(result_bytes, LINE_BYTES)


def plan_attention(attention: Attention, tiling: Tiling, band: Band | None, spec: LoopNestSpec) -> Launch:
    """Return the launch of `attention`. Outside any `band`, the scores need not be computed."""
    isa = spec.isa
    q, k, v, *side_layouts = spec.operands
    (result,) = spec.results
    *batch_shape, head_count, query_count, _ = result.shape
    group_size = attention.group_size
    head_shape = (*batch_shape, head_count // group_size)
    key_count = k.shape[-2]

    def split_groups(layout: Layout, column_count: IntLike) -> Layout:
        """Return `layout` as [*batch, key-value head, head in its group, query, column]."""
        *batch_strides, head, query, column = layout.broadcast_to((*result.shape[:-1], column_count)).strides
        shape = (*head_shape, group_size, query_count, column_count)
        return Layout(layout.address, shape, (*batch_strides, head * group_size, head, query, column))

    def plan_rows(layout: Layout) -> HeadTensor[IntLike, Address]:
        return HeadTensor(layout.address, split_groups(layout, layout.shape[-1]).strides[:-1])

    def plan_heads(layout: Layout) -> HeadTensor[IntLike, Address]:
        return HeadTensor(layout.address, layout.broadcast_to((*head_shape, *layout.shape[-2:])).strides[:-2])

    def plan_matrix(
        index: int, conversion: FusedExpression, has_pairs: bool
    ) -> MatrixOperand[IntLike, Address]:
        layout = spec.operands[index]
        matrix_format = MatrixFormat(
            dtype=np.dtype(np.float32) if has_pairs else spec.dtypes[index],
            feature_count=int(layout.shape[-1]) // (2 if has_pairs else 1),
            row_stride=int(layout.strides[-2]) if tiling.is_streamed else None,
            conversion=conversion,
        )
        past = spec.uncopied_prefixes.get(index)
        return MatrixOperand(
            format=matrix_format,
            row_stride=layout.strides[-2],
            tensor=plan_heads(layout),
            past=None if past is None else plan_heads(past),
            past_length=0 if past is None else past.shape[-2],
        )

    side_inputs = []
    for layout, dtype in zip(side_layouts, spec.dtypes[3:], strict=True):
        grouped = split_groups(layout, key_count)
        *row_loops, column_loop = make_axis_loops(range(len(grouped.shape)), grouped.shape, [grouped])
        side_inputs.append(plan_access(grouped, dtype, 0, column_loop, row_loops))
    keys = plan_matrix(1, attention.key_conversion, tiling.pairs_features)
    values = plan_matrix(2, attention.value_conversion, has_pairs=False)
    head_size = keys.format.feature_count
    query_stride, result_stride = _get_tile_strides(isa, tiling, head_size, values.format.feature_count)
    padded_key_count = _round_up(key_count, _get_key_alignment(isa, tiling))
    # An odd number of cache lines spreads the rows over the cache sets.
    score_stride = _round_up(padded_key_count * FLOAT_BYTES, 2 * LINE_BYTES) + LINE_BYTES
    scratch_bytes = tiling.row_count * (query_stride + result_stride + score_stride)
    key_bounds = None
    if not tiling.is_streamed:
        scratch_bytes += padded_key_count * (head_size * FLOAT_BYTES + result_stride)
        if band is not None:
            left, right = (_UNBOUNDED if width < 0 else min(width, _UNBOUNDED) for width in band[1:])
            key_bounds = (band.offset - left, band.offset + right)
    row_count = query_count * group_size
    has_mask = any(x.pattern != "broadcast" for x in side_inputs)
    arguments: AttentionArguments[IntLike, Address] = AttentionArguments(
        attention=attention,
        tiling=tiling,
        trims_zeros=has_mask and not (tiling.is_streamed or tiling.pairs_keys),
        item_shape=(*head_shape, ceil_divide(row_count, tiling.row_count)),
        row_count=row_count,
        key_count=key_count,
        padded_key_count=padded_key_count,
        score_stride=score_stride,
        band=key_bounds,
        queries=plan_rows(q),
        keys=keys,
        values=values,
        results=plan_rows(result),
        side_inputs=tuple(side_inputs),
        scratch=spec.allocate_scratch(scratch_bytes),
    )
    feature_count = head_size + values.format.feature_count
    cycles_per_key = row_count * (feature_count // 2 + _SOFTMAX_CYCLES_PER_VECTOR) // isa.lanes
    cycles_per_key += ceil_divide(feature_count * FLOAT_BYTES, _BYTES_PER_CYCLE)
    return Launch(
        emit=emit_attention,
        item_count=math.prod(arguments.item_shape),
        cycles=math.prod(head_shape) * key_count * cycles_per_key,
        arguments=arguments,
    )


def emit_attention(fn: FunctionBuilder, arguments: AttentionArguments, begin: Vector, end: Vector) -> None:
    tiling = arguments.tiling
    feature_counts = (x.format.feature_count for x in (arguments.keys, arguments.values))
    query_stride, result_stride = _get_tile_strides(fn.isa, tiling, *feature_counts)
    queries = emit_scratch_address(arguments.scratch)
    results = queries + tiling.row_count * query_stride
    scores = results + tiling.row_count * result_stride
    with emit_segment_loop(fn, arguments.item_shape, begin, end) as (_, indices, tile_count):
        *head_indices, first_tile = indices
        keys = MatrixReader(arguments.keys, head_indices, arguments.side_inputs)
        values = MatrixReader(arguments.values, head_indices, arguments.side_inputs)
        head: PackedHead | StreamedHead
        if tiling.is_streamed:
            head = StreamedHead(tiling, keys, values)
        else:
            panels = scores + tiling.row_count * arguments.score_stride
            head = PackedHead(tiling, keys, values, arguments.key_count, arguments.padded_key_count, panels)
        with fn.for_range(first_tile, first_tile + tile_count) as tile_index:
            first_row = tile_index * tiling.row_count
            row_count = (arguments.row_count - first_row).min(tiling.row_count)
            tile = Tile(
                row_count, queries, query_stride, scores, arguments.score_stride, results, result_stride
            )
            _TileEmitter(arguments, head, head_indices, tile, first_row).emit_tile()
        keys.emit_copy_fence()
        values.emit_copy_fence()


class _TileEmitter:
    """Emits the work of `tile`, which begins at `first_row` of the key-value head at `head_indices`."""

    def __init__(
        self,
        arguments: AttentionArguments,
        head: PackedHead | StreamedHead,
        head_indices: Sequence[Vector],
        tile: Tile,
        first_row: Vector,
    ) -> None:
        self._fn = first_row.fn
        self._arguments = arguments
        self._head = head
        self._head_indices = head_indices
        self._tile = tile
        self._first_row = first_row

    def _emit_row_indices(self, row: Vector | int) -> list[Vector]:
        """Return the (*batch, key-value head, head in its group, query) of `row` of the tile."""
        query, head_in_group = divmod(self._first_row + row, self._arguments.attention.group_size)
        return [*self._head_indices, head_in_group, query]

    def emit_tile(self) -> None:
        fn = self._fn
        arguments = self._arguments
        self._load_queries()
        if not isinstance(self._head, PackedHead) or not (arguments.band or arguments.trims_zeros):
            self._compute_results(fn.make_constant(False, np.bool_))
            self._store_results()
            return
        may_skip = fn.make_variable(self._head.has_finite_values)
        must_repeat = fn.make_variable(may_skip.value)
        with fn.while_loop(lambda: must_repeat.value, at_least_once=True):
            self._compute_results(may_skip.value)
            must_repeat.value = may_skip.value & self._store_results()
            may_skip.value = fn.make_constant(False, np.bool_)

    def _load_queries(self) -> None:
        fn = self._fn
        tile = self._tile
        queries = self._arguments.queries
        mr = self._arguments.tiling.mr
        with fn.for_range(0, divmod(tile.row_count + (mr - 1), mr)[0] * mr) as row:
            indices = self._emit_row_indices(row.min(tile.row_count - 1))
            source = queries.address + emit_offset(indices, queries.strides)
            for feature, count in emit_chunk_loop(
                fn, self._arguments.keys.format.feature_count, fn.isa.lanes
            ):
                vector = load_padded(source, np.dtype(np.float32), count, fn.isa.lanes, feature * FLOAT_BYTES)
                fn.store(tile.queries + row * tile.query_stride, vector, offset=feature * FLOAT_BYTES)

    def _select_keys(self, may_skip: Vector) -> tuple[Vector, Vector]:
        """Return the non-empty range of keys to compute. It starts at a multiple of the key alignment."""
        fn = self._fn
        arguments = self._arguments
        key_count = arguments.key_count
        if arguments.band is None:
            return fn.make_constant(0), key_count
        first_key = self._emit_row_indices(0)[-1] + arguments.band[0]
        last_key = self._emit_row_indices(self._tile.row_count - 1)[-1] + arguments.band[1]
        start = first_key.min(key_count - 1).max(0) & -_get_key_alignment(fn.isa, arguments.tiling)
        stop = ((last_key.max(start) | get_pass_lanes(fn.isa) - 1) + 1).min(key_count)
        return fn.select(may_skip, start, 0), fn.select(may_skip, stop, key_count)

    def _compute_results(self, may_skip: Vector) -> None:
        fn = self._fn
        arguments = self._arguments
        tile = self._tile
        start, stop = self._select_keys(may_skip)
        self._head.compute_scores(tile, start, stop)
        # Each pass runs for all rows before the next, so that the latencies of the rows' reductions overlap.
        reductions: list[Vector] = []
        for row_pass in arguments.attention.passes:
            reduction = fn.allocate_stack(arguments.tiling.row_count * FLOAT_BYTES)
            with fn.for_range(0, tile.row_count) as row:
                earlier = [fn.load(x, np.float32, offset=row * FLOAT_BYTES) for x in reductions]
                address = tile.scores + row * tile.score_stride
                indices = self._emit_row_indices(row)
                value = emit_row_pass(row_pass, address, start, stop, arguments.side_inputs, indices, earlier)
                if value is not None:
                    fn.store(reduction, value, offset=row * FLOAT_BYTES)
            reductions.append(reduction)
        if arguments.trims_zeros:
            nonzero_stop = fn.make_variable(fn.select(may_skip, start + 1, stop))
            with fn.for_range(0, tile.row_count) as row:
                address = tile.scores + row * tile.score_stride
                nonzero_stop.value = emit_nonzero_stop(address, nonzero_stop.value, stop)
            stop = nonzero_stop.value
        with fn.for_range(0, arguments.tiling.row_count * tile.result_stride, LINE_BYTES) as offset:
            fn.store(tile.results, fn.make_constant(0, np.float32, LINE_BYTES // FLOAT_BYTES), offset=offset)
        self._head.accumulate_results(tile, start, stop)

    def _store_results(self) -> Vector:
        """Copy the tile's results to the output, and return whether one of them is -0."""
        fn = self._fn
        lanes = fn.isa.lanes
        tile = self._tile
        results = self._arguments.results
        lowest_bits = fn.make_variable(fn.make_constant(0, np.int32, lanes))
        with fn.for_range(0, tile.row_count) as row:
            source = tile.results + row * tile.result_stride
            target = results.address + emit_offset(self._emit_row_indices(row), results.strides)
            for feature, count in emit_chunk_loop(fn, self._arguments.values.format.feature_count, lanes):
                bits = fn.load(source, np.int32, lanes, offset=feature * FLOAT_BYTES)
                fn.store(target, bits.resize_lanes(count), offset=feature * FLOAT_BYTES)
                lowest_bits.value = lowest_bits.value.min(bits)
        return fn.reduce_any(lowest_bits.value == _NEGATIVE_ZERO_BITS)
