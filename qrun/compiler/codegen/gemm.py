"""The loop nest of a GEMM: blocks of rows, panels of columns, and the epilogue after each register tile.

A convolution is an implicit GEMM, whose rows and K each span several strided loops.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from qrun.compiler.codegen.fused_expression import Epilogue, EpilogueEmitter, OperandAccess, offset_to_batch
from qrun.compiler.codegen.gemm_microkernel import (
    Panel,
    Tile,
    TileArguments,
    emit_direct_tile,
    emit_tile_loops,
    store_tile,
)
from qrun.compiler.codegen.loops import emit_ceil_divide, emit_full_and_tail, emit_segment_loop
from qrun.compiler.codegen.row_offsets import RowOffsets
from qrun.compiler.ir.microkernels import LANE_BYTES
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.vector import INDEX, Vector, concatenate_vectors

STRIP_ROWS = 48
"""The rows whose accumulators are buffered for one epilogue loop. It is a multiple of every MR."""


@dataclass(frozen=True)
class TileFormat:
    """The main tile has `mr` rows of `nr` accumulators of `dtype`."""

    mr: int
    nr: int
    dtype: np.dtype


class StripFunctions[Call = Callable[..., None]](NamedTuple):
    """A microkernel's loops as subroutines, which all launches share whatever their epilogue.

    `prepare(state, activations, first_row, row_count)` runs once for a block of rows, and stores an int64
    that locates the block at `state`. `multiply(that value, first_row, row_count, panel, prefetch_address,
    prefetch_stride, target)` stores the accumulators of one strip of the block at `target`.
    """

    prepare: Call
    multiply: Call


class GemmArguments[Int = Vector, Pointer = Vector, Call = Callable[..., None]](NamedTuple):
    """A work item is one panel of NR columns for one block of `mc` rows, in one element of the batch.

    `batch_shape` has the loops in which the weights vary, and `row_shape` the other loops, which form M. The
    groups of a convolution, if there is a `group_count`, are the last batch loop of each operand, but run
    inside a block, because they share its cache lines. `tiles` is a direct tile, which is emitted inline, or
    the functions of another kind of tile.
    """

    tile_format: TileFormat
    tiles: TileArguments[Int] | StripFunctions[Call]
    weight_stride: Int
    has_column_tail: bool
    overlaps_last_panel: bool
    unrolls_epilogue: bool
    batch_shape: tuple[Int, ...]
    row_shape: tuple[Int, ...]
    mc: Int
    block_count: Int
    group_count: Int | None
    panel_count: Int
    column_count: Int
    activations: OperandAccess[Int, Pointer]
    weights: OperandAccess[Int, Pointer]
    panel_stride: Int
    epilogue: Epilogue[Int, Pointer]


def emit_gemm(fn: FunctionBuilder, arguments: GemmArguments, begin: Vector, end: Vector) -> None:
    _GemmEmitter(fn, arguments).emit_items(begin, end)


class _Block(NamedTuple):
    """The rows of the current block, and the operands of the current batch element."""

    first_row: Vector
    row_count: Vector
    offsets: RowOffsets
    activations: OperandAccess
    epilogue: Epilogue


class _GemmEmitter:
    def __init__(self, fn: FunctionBuilder, arguments: GemmArguments) -> None:
        self._fn = fn
        self._arguments = arguments
        self._nr = arguments.tile_format.nr
        self._epilogue_emitter = EpilogueEmitter(fn, arguments.epilogue, self._nr)
        self._strip_buffer = fn.allocate_stack(STRIP_ROWS * self._nr * LANE_BYTES)
        self._block_state = fn.allocate_stack(INDEX.itemsize)

    def emit_items(self, begin: Vector, end: Vector) -> None:
        fn = self._fn
        arguments = self._arguments
        epilogue = arguments.epilogue
        group_count = 1 if arguments.group_count is None else arguments.group_count
        item_shape = (*arguments.batch_shape, arguments.block_count, arguments.panel_count * group_count)
        with emit_segment_loop(fn, item_shape, begin, end) as (
            _,
            (*batch, block_index, first_item),
            item_count,
        ):
            first_row = block_index * arguments.mc
            row_count = (math.prod(arguments.row_shape) - first_row).min(arguments.mc)
            accesses = [
                x for x in (arguments.activations, *epilogue.inputs, epilogue.output) if x is not None
            ]
            offsets = RowOffsets(fn, accesses, arguments.row_shape, first_row, row_count)
            with self._emit_group_loop(first_item, item_count) as (group, first_panel, panel_count):
                indices = [*batch, *group]
                block = _Block(
                    first_row=first_row,
                    row_count=row_count,
                    offsets=offsets,
                    activations=offset_to_batch(arguments.activations, indices),
                    epilogue=epilogue._replace(
                        output=None if epilogue.output is None else offset_to_batch(epilogue.output, indices),
                        inputs=tuple(offset_to_batch(x, indices) for x in epilogue.inputs),
                    ),
                )
                weights = offset_to_batch(arguments.weights, indices).address
                self._emit_panels(block, weights, first_panel, panel_count)
        self._epilogue_emitter.emit_range_update()

    @contextmanager
    def _emit_group_loop(
        self, first_item: Vector, item_count: Vector
    ) -> Iterator[tuple[list[Vector], Vector, Vector]]:
        """Yield the group's index, if there are groups, its first panel and its panel count."""
        if self._arguments.group_count is None:
            yield [], first_item, item_count
            return
        shape = (self._arguments.group_count, self._arguments.panel_count)
        with emit_segment_loop(self._fn, shape, first_item, first_item + item_count) as (_, indices, length):
            yield indices[:1], indices[1], length

    def _emit_panels(self, block: _Block, weights: Vector, first_panel: Vector, panel_count: Vector) -> None:
        """Emit the products of `block` with `panel_count` panels from `first_panel` of `weights`."""
        fn = self._fn
        arguments = self._arguments
        tiles = arguments.tiles
        if isinstance(tiles, StripFunctions):
            tiles.prepare(self._block_state, block.activations.address, block.first_row, block.row_count)
        # The tiles of a panel together prefetch the next one.
        tile_count = emit_ceil_divide(block.row_count, arguments.tile_format.mr)
        prefetch_stride = emit_ceil_divide(arguments.weight_stride, tile_count)
        prefetch_bytes_per_row = divmod(arguments.panel_stride, tile_count * arguments.tile_format.mr)[0]
        with fn.for_range(first_panel, first_panel + panel_count) as panel_index:
            address = weights + panel_index * arguments.panel_stride
            next_address = address + arguments.panel_stride
            column = panel_index * self._nr
            if arguments.overlaps_last_panel:
                column = column.min(arguments.column_count - self._nr)
            if arguments.unrolls_epilogue:
                self._emit_unrolled_tiles(block, Panel(address, next_address, prefetch_stride), column)
            else:
                with fn.for_range(0, block.row_count, STRIP_ROWS) as first_row:
                    row_count = (block.row_count - first_row).min(STRIP_ROWS)
                    prefetch_address = next_address + first_row * prefetch_bytes_per_row
                    self._emit_strip(
                        block, first_row, row_count, (address, prefetch_address, prefetch_stride)
                    )
                    self._emit_strip_epilogue(block, first_row, row_count, column)

    def _emit_strip(
        self, block: _Block, first_row: Vector, row_count: Vector, panel: tuple[Vector, Vector, Vector]
    ) -> None:
        """Emit the products of one strip into the strip buffer. `panel` has the arguments of `Panel`."""
        tiles = self._arguments.tiles
        if isinstance(tiles, StripFunctions):
            tiles.multiply(self._fn.load(self._block_state), first_row, row_count, *panel, self._strip_buffer)
            return
        for row, tile in self._emit_direct_tiles(block, Panel(*panel), first_row, row_count):
            store_tile(self._fn, self._strip_buffer + row * (LANE_BYTES * self._nr), tile)

    def _emit_direct_tiles(
        self, block: _Block, panel: Panel, first_row: Vector | int, row_count: Vector
    ) -> Iterator[tuple[Vector, Tile]]:
        """Yield each tile of `row_count` rows from `first_row` of `block`, after its row relative to that."""
        tiles = self._arguments.tiles
        assert isinstance(tiles, TileArguments)
        for row, mr in emit_tile_loops(self._fn, tiles.config.mr_values, row_count):
            addresses = [
                block.offsets.load_address(block.activations, row + first_row + i) for i in range(mr)
            ]
            yield row, emit_direct_tile(self._fn, tiles, addresses, panel)

    def _emit_unrolled_tiles(self, block: _Block, panel: Panel, column: Vector) -> None:
        """Emit the tiles of `block`, each followed by the epilogue of its registers."""
        for first_row, tile in self._emit_direct_tiles(block, panel, 0, block.row_count):
            for emit_row in self._emit_epilogue_variants(block, column):
                for index, registers in enumerate(tile):
                    emit_row(first_row + index, concatenate_vectors(registers))

    def _emit_strip_epilogue(
        self, block: _Block, first_row: Vector, row_count: Vector, column: Vector
    ) -> None:
        fn = self._fn
        dtype = self._arguments.tile_format.dtype
        for emit_row in self._emit_epilogue_variants(block, column):
            with fn.hoist_invariants(), fn.for_range(0, row_count) as row:
                offset = row * (LANE_BYTES * self._nr)
                emit_row(first_row + row, fn.load(self._strip_buffer, dtype, self._nr, offset=offset))

    def _emit_epilogue_variants(
        self, block: _Block, column: Vector
    ) -> Iterator[Callable[[Vector, Vector], None]]:
        """Yield `emit_row(row, accumulators)` in the code for a full panel, and in that for a tail."""
        emitter = self._epilogue_emitter
        remaining_columns = self._arguments.column_count - column
        for count in emit_full_and_tail(
            self._fn, remaining_columns, self._nr, self._arguments.has_column_tail
        ):
            hoisted = emitter.hoist_invariant_loads(block.epilogue, column, count)

            def emit_row(row: Vector, accumulators: Vector) -> None:
                get_row_offset = partial(block.offsets.load_offset, row=row)
                emitter.emit_vector(block.epilogue, hoisted, get_row_offset, column, count, accumulators)  # noqa: B023

            yield emit_row
