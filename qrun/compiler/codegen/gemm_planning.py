"""Plan the launches of a GEMM: its loops, its blocks of rows, and where its activations are packed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qrun.compiler.codegen.activation_packing import emit_packed_rows, plan_activation_packing
from qrun.compiler.codegen.block_tile import BlockStripArguments, emit_block_preparation, emit_block_strip
from qrun.compiler.codegen.bounded_tile import BoundedStripArguments, emit_bounded_strip
from qrun.compiler.codegen.fused_expression import OperandAccess, plan_access
from qrun.compiler.codegen.gemm import GemmArguments, StripFunctions, TileFormat, emit_gemm
from qrun.compiler.codegen.gemm_microkernel import TileArguments, TileConfig, select_mr_values
from qrun.compiler.codegen.launch import Launch, LaunchSpec, Subroutine
from qrun.compiler.codegen.loops import may_have_tail
from qrun.compiler.codegen.packed_rows import RowPacking, plan_packing_by_block, plan_packing_in_advance
from qrun.compiler.codegen.row_offsets import MAX_BLOCK_ROWS
from qrun.compiler.codegen.sparse_packing import compute_row_stride, emit_sparse_rows, plan_sparse_packing
from qrun.compiler.codegen.sparse_tile import SparseStripArguments, emit_sparse_strip
from qrun.compiler.ir.contractions import Gemm
from qrun.compiler.ir.layout import (
    Address,
    Buffer,
    Layout,
    Loop,
    coalesce_loops,
    make_axis_loops,
    make_unit_loop,
    pad_loops,
)
from qrun.compiler.ir.microkernels import CHUNK_BYTES, CHUNK_K_STEPS, LANE_BYTES
from qrun.compiler.ir.symbolic_shapes import (
    IntLike,
    ceil_divide,
    get_size_hint,
    guard_equal_or_false,
    sym_max,
)
from qrun.compiler.packing.weights import MAX_CACHED_WEIGHT_BYTES, STREAM_COUNT
from qrun.jit.isa import Isa

_MAX_BLOCK_BYTES = 300_000
"""A block's activations are read again for each panel, so they must stay in the L2 cache."""
_LARGE_MC = 48
_SMALL_MC = 24
"""Rows per block (MC). Streamed weights need tall blocks for reuse, and short ones balance threads better."""
_MAX_PREFETCHED_BLOCKS = 4
"""With more row blocks than this, cached weights are reused too often for prefetching to pay."""
_MAX_UNROLLED_K_STEPS = 64
_MIN_UNROLLED_ROWS = 49
"""Unrolling the epilogue justifies its compile time if the K loop is short and there are many rows."""
_MAX_UNROLLED_LOOP_SIZE = 8
_MIN_UNROLLED_LOOP_ROWS = 4096
"""The same holds for the innermost loop over K, as in the first layers of an image model."""
_MIN_ROW_LOOP_COUNT = 2
"""Rows that coalesce to one loop get another of size 1, so that both cases share their code."""
_MIN_BLOCKS_PER_THREAD = 12
"""With fewer blocks, threads share most of them, so a launch of its own packs each one once."""
_PACKED_BYTES_PER_CYCLE = 6
_ZERO_TILE = np.zeros((6, 16), np.int32)
"""At least the accumulators of a bounded or sparse tile."""


class _LoopNest(NamedTuple):
    """A GEMM's loops except those over K.

    Each has the strides of the epilogue's operands, then of the activations, then of the weights.
    `operand_loops` are `batch_loops`, followed by any loop over a convolution's groups.
    """

    batch_loops: list[Loop]
    operand_loops: list[Loop]
    row_loops: list[Loop]
    column_loop: Loop
    group_count: IntLike
    column_count: IntLike

    @property
    def row_shape(self) -> tuple[IntLike, ...]:
        return tuple(loop.size for loop in self.row_loops)

    @property
    def row_count(self) -> IntLike:
        return math.prod(self.row_shape)


class _Blocking(NamedTuple):
    """`block_count` blocks of `mc` rows, at most `max_mc`. `is_streamed` weights do not stay in the cache."""

    mc: IntLike
    max_mc: int
    block_count: IntLike
    is_streamed: bool


def plan_gemm(
    isa: Isa, spec: LaunchSpec, gemm: Gemm, operands: Sequence[Layout], dtypes: Sequence[np.dtype]
) -> list[Launch]:
    """Return the launches for `gemm` on `operands` of `dtypes`, with `spec` as its epilogue."""
    a, weights = operands[:2]
    is_packed = len(weights.shape) == len(spec.shape) + 3
    nest = _plan_loop_nest(spec, gemm, a, weights, is_packed)
    panel_registers = gemm.tile_shape.panel_registers
    nr = panel_registers * isa.lanes
    panel_count = ceil_divide(nest.column_count, nr)
    panel_stride = weights.strides[-3] if is_packed else LANE_BYTES * nr
    k_loops, k_steps_per_iteration = _plan_k_loops(a, gemm)
    k_step_count = math.prod(loop.size for loop in k_loops) * k_steps_per_iteration
    weight_stride = weights.strides[-2] * (CHUNK_K_STEPS if gemm.microkernel.is_bounded else 1)
    if gemm.microkernel.is_sparse:  # Its only iteration spans the panel.
        weight_stride = panel_stride
    weight_bytes = math.prod(map(get_size_hint, (nest.group_count, panel_count, panel_stride)))
    is_streamed = is_packed and weight_bytes > MAX_CACHED_WEIGHT_BYTES
    blocking = _plan_blocks(gemm, nest.row_count, LANE_BYTES * get_size_hint(k_step_count), is_streamed)
    config = TileConfig(
        microkernel=gemm.microkernel,
        mr_values=select_mr_values(gemm.tile_shape, nest.row_count),
        panel_registers=panel_registers,
        prefetch_line_count=_select_prefetch_line_count(gemm, blocking) if is_packed else 0,
        block_format=gemm.block_format,
        skips_zeros=gemm.skips_zeros,
        unrolled_k_steps=_select_unrolled_k_steps(gemm, k_loops, nest.row_count),
    )
    a_index = len(spec.layouts)
    unit_loop = make_unit_loop(a_index + 2)
    activations = plan_access(a, dtypes[0], a_index, unit_loop, nest.row_loops, nest.operand_loops)
    tile_arguments = TileArguments(config, tuple(k_loops), weight_stride)
    tiles: TileArguments[IntLike] | StripFunctions[Subroutine] = tile_arguments
    packing_launches: list[Launch] = []
    if gemm.block_format:
        tiles = _plan_block_strips(tile_arguments, operands)
    elif gemm.microkernel.is_bounded or gemm.microkernel.is_sparse:
        packing_launches, tiles = _plan_packed_strips(
            gemm, tile_arguments, operands, activations, nest, blocking
        )
    if isinstance(tiles, StripFunctions):  # These find their rows themselves.
        activations = activations._replace(row_strides=())
    arguments: GemmArguments[IntLike, Address, Subroutine] = GemmArguments(
        tile_format=TileFormat(config.mr_values[0], nr, config.accumulator_dtype),
        tiles=tiles,
        weight_stride=weight_stride,
        has_column_tail=may_have_tail(nest.column_count, nr) and not gemm.overlaps_last_panel,
        overlaps_last_panel=gemm.overlaps_last_panel,
        # An unrolled epilogue takes the accumulators directly from registers, but is emitted once per row.
        unrolls_epilogue=(
            get_size_hint(k_step_count) <= _MAX_UNROLLED_K_STEPS
            and get_size_hint(nest.row_count) >= _MIN_UNROLLED_ROWS
            and spec.is_cheap
            and isinstance(tiles, TileArguments)
        ),
        batch_shape=tuple(loop.size for loop in nest.batch_loops),
        row_shape=nest.row_shape,
        mc=blocking.mc,
        block_count=blocking.block_count,
        group_count=nest.group_count if len(nest.operand_loops) > len(nest.batch_loops) else None,
        panel_count=panel_count,
        column_count=nest.column_count,
        activations=activations,
        weights=plan_access(weights, dtypes[1], a_index + 1, unit_loop, (), nest.operand_loops),
        panel_stride=panel_stride,
        epilogue=spec.plan_epilogue(nest.column_loop, nest.row_loops, nest.operand_loops),
    )
    # The estimate assumes two multiply-adds per cycle, and that loading a panel costs as much as 8 rows.
    total_panel_count = math.prod(loop.size for loop in nest.operand_loops) * panel_count
    register_count = total_panel_count * (nest.row_count + 8) * panel_registers
    cycles = register_count * (k_step_count // 2 + spec.cycles_per_vector)
    item_count = total_panel_count * blocking.block_count
    return [*packing_launches, Launch(emit_gemm, item_count, cycles, arguments)]


def _plan_loop_nest(spec: LaunchSpec, gemm: Gemm, a: Layout, weights: Layout, is_packed: bool) -> _LoopNest:
    rank = len(spec.shape)
    group_count = a.shape[gemm.vector_axis - rank - gemm.k_rank]
    column_count = spec.shape[gemm.vector_axis] // group_count

    def broadcast_outer_axes(layout: Layout, inner_rank: int) -> Layout:
        outer = Layout(layout.address, layout.shape[:-inner_rank], layout.strides[:-inner_rank])
        return outer.broadcast_to(spec.shape)

    a_index = len(spec.layouts)
    layouts = [
        *spec.layouts,
        broadcast_outer_axes(a, gemm.k_rank),
        broadcast_outer_axes(weights, 3 if is_packed else 2),
    ]
    loops = make_axis_loops(range(rank), spec.shape, layouts)
    column_loop = loops.pop(gemm.vector_axis)
    group_strides = [stride * column_count for stride in column_loop.strides[:a_index]]
    group_loops = coalesce_loops([Loop(group_count, (*group_strides, *column_loop.strides[a_index:]))])
    batch_loops, row_loops = _split_batch_loops(loops)
    return _LoopNest(
        batch_loops=batch_loops,
        operand_loops=[*batch_loops, *group_loops],
        row_loops=pad_loops(row_loops, _MIN_ROW_LOOP_COUNT, len(layouts)),
        column_loop=column_loop,
        group_count=group_count,
        column_count=column_count,
    )


def _plan_blocks(gemm: Gemm, row_count: IntLike, row_bytes: int, is_streamed: bool) -> _Blocking:
    """Return blocks of equal size, which avoid a last one that loads all weights for a few rows."""
    max_mc = _select_max_mc(row_count, row_bytes, is_streamed)
    block_count = ceil_divide(row_count, max_mc)
    main_mr = gemm.tile_shape.mr_values[0]
    mc = ceil_divide(row_count, sym_max(block_count, 1) * main_mr) * main_mr
    return _Blocking(mc, max_mc, block_count, is_streamed)


def _select_prefetch_line_count(gemm: Gemm, blocking: _Blocking) -> int:
    """Return `TileConfig.prefetch_line_count` for packed weights."""
    if gemm.microkernel.is_bounded:  # Few variants of its tile are worth more than an omitted prefetch.
        return 1 if get_size_hint(blocking.mc) >= _SMALL_MC else CHUNK_K_STEPS
    is_reused = not blocking.is_streamed and get_size_hint(blocking.block_count) > _MAX_PREFETCHED_BLOCKS
    return int(bool(gemm.block_format) or not is_reused)


def _select_unrolled_k_steps(gemm: Gemm, k_loops: Sequence[Loop], row_count: IntLike) -> int:
    """Return `TileConfig.unrolled_k_steps`."""
    if gemm.block_format or gemm.microkernel.is_bounded or gemm.microkernel.is_sparse:
        return 1
    size = k_loops[-1].size
    is_short = isinstance(size, int) and size <= _MAX_UNROLLED_LOOP_SIZE
    return int(size) if is_short and get_size_hint(row_count) >= _MIN_UNROLLED_LOOP_ROWS else 1


def _plan_block_strips(
    tile_arguments: TileArguments[IntLike], operands: Sequence[Layout]
) -> StripFunctions[Subroutine]:
    a, weights, *parameters = operands
    matrices = tuple((x.address, x.strides[0]) for x in (a, *parameters))
    stream_stride = weights.shape[-3] * weights.strides[-3] // STREAM_COUNT
    arguments = BlockStripArguments(tile_arguments, matrices, weights.address, stream_stride)
    return StripFunctions(Subroutine(emit_block_preparation, ()), Subroutine(emit_block_strip, arguments))


def _plan_packed_strips(
    gemm: Gemm,
    tile_arguments: TileArguments[IntLike],
    operands: Sequence[Layout],
    rows: OperandAccess[IntLike, Address],
    nest: _LoopNest,
    blocking: _Blocking,
) -> tuple[list[Launch], StripFunctions[Subroutine]]:
    """Return any launch that packs the activations of a bounded or sparse `gemm`, and its strip functions."""
    a, _, *parameters = operands
    byte_loops = coalesce_loops(make_axis_loops(range(-gemm.k_rank, 0), a.shape, [a]))
    zeros = Address(Buffer("constant", array=_ZERO_TILE))
    mr = gemm.tile_shape.mr_values[0]
    packing: RowPacking[IntLike, Subroutine]
    if gemm.microkernel.is_sparse:
        lists = plan_sparse_packing(rows, nest.row_shape, byte_loops)
        packing = RowPacking(Subroutine(emit_sparse_rows, lists), mr, compute_row_stride(lists.capacity))
        multiply = Subroutine(emit_sparse_strip, SparseStripArguments(lists.capacity, zeros))
    else:
        zero_point = parameters[0].address if parameters else None
        chunks = plan_activation_packing(gemm, rows, nest.row_shape, byte_loops, zero_point)
        packing = RowPacking(Subroutine(emit_packed_rows, chunks), mr, chunks.tile_stride)
        strip_arguments = BoundedStripArguments(tile_arguments, chunks.tile_stride, zeros, zero_point)
        multiply = Subroutine(emit_bounded_strip, strip_arguments)
    has_few_blocks = get_size_hint(blocking.block_count) < _MIN_BLOCKS_PER_THREAD * gemm.thread_count
    if gemm.thread_count > 1 and has_few_blocks and not nest.operand_loops:
        cycles_per_tile = mr * math.prod(a.shape[-gemm.k_rank :]) // _PACKED_BYTES_PER_CYCLE
        launch, prepare = plan_packing_in_advance(packing, rows.address, nest.row_count, cycles_per_tile)
        return [launch], StripFunctions(prepare, multiply)
    return [], StripFunctions(plan_packing_by_block(packing, blocking.max_mc, gemm.thread_count), multiply)


def _split_batch_loops(loops: Sequence[Loop]) -> tuple[list[Loop], list[Loop]]:
    """Return the loops in which the weights vary, and the other loops. The weights' stride is the last."""
    batch_loops: list[Loop] = []
    row_loops: list[Loop] = []
    for loop in loops:
        shares_weights = guard_equal_or_false(loop.size, 1) or guard_equal_or_false(loop.strides[-1], 0)
        (row_loops if shares_weights else batch_loops).append(loop)
    return coalesce_loops(batch_loops), coalesce_loops(row_loops)


def _select_max_mc(row_count: IntLike, row_bytes: int, is_streamed: bool) -> int:
    """Return the most rows of `row_bytes` in a block, as a multiple of every MR."""
    if is_streamed:
        cached_row_count = _MAX_BLOCK_BYTES // max(1, row_bytes)
        return min(MAX_BLOCK_ROWS, max(_LARGE_MC + _SMALL_MC, cached_row_count // _SMALL_MC * _SMALL_MC))
    return _LARGE_MC if get_size_hint(row_count) > 2 * _LARGE_MC else _SMALL_MC


def _plan_k_loops(a: Layout, gemm: Gemm) -> tuple[list[Loop], IntLike]:
    """Return the loops over K with the strides of `a`, and the K steps of 4 bytes in one iteration.

    An iteration consumes a K step, a chunk of packed activations, a quantization block, or a sparse row.
    """
    k_size = math.prod(a.shape[-gemm.k_rank :])
    if gemm.block_format:
        block_bytes = gemm.block_format.size * gemm.microkernel.activation_dtype.itemsize
        return [Loop(a.shape[-2], (a.strides[-2],))], block_bytes // LANE_BYTES
    if gemm.microkernel.is_bounded:
        return [Loop(ceil_divide(k_size, CHUNK_BYTES), ())], CHUNK_K_STEPS
    if gemm.microkernel.is_sparse:
        return [], k_size // LANE_BYTES
    *outer_loops, inner_loop = make_axis_loops(range(-gemm.k_rank, 0), a.shape, [a])
    kr = LANE_BYTES // gemm.microkernel.activation_dtype.itemsize
    if kr > 1:
        inner_loop = Loop(ceil_divide(inner_loop.size, kr), (LANE_BYTES,))
    return coalesce_loops([*outer_loops, inner_loop]) or [inner_loop], 1
