"""The AVX2 register tile that multiplies bytes exactly, by proving at run time that int16 sums suffice.

`vpmaddubsw` does twice the multiplications of `vpmaddwd`, but it saturates each sum of two products to int16.
Each chunk of K takes the first of three paths that is exact for it, so no result depends on the choice:

1. By Cauchy-Schwarz, a lane's sum over a chunk is at most the product of the activations' and the weights'
   norms. Chunks accumulate in int16 while the total of these bounds stays within 32,767.
2. If no pair of activations can saturate, the products of each K step are widened to int32 at once.
3. Otherwise the operands are widened to int16 first.

With unsigned activations, the first bound also rules out saturation. Centered activations are the signed
operand, and are multiplied by the weights plus 128. Their prefix sums remove the 128 again, and their norms
are raised where that term could saturate.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from qrun.compiler.codegen.activation_packing import (
    INT16_PREFIX_OFFSET,
    INT32_PREFIX_OFFSET,
    RECORD_ROWS,
    REGISTER_BYTES,
    ChunkKind,
    get_record_format,
)
from qrun.compiler.codegen.gemm_microkernel import (
    Panel,
    Tile,
    TileArguments,
    assign_row,
    create_accumulators,
    emit_tile_loops,
    load_broadcast,
    load_panel_row,
    read_accumulators,
    store_tile,
)
from qrun.compiler.ir.microkernels import CHUNK_BYTES, CHUNK_K_STEPS, LANE_BYTES
from qrun.compiler.ir.symbolic_shapes import ceil_divide
from qrun.compiler.packing.byte_panels import NORM_BYTES
from qrun.compiler.packing.weights import CACHE_LINE_BYTES
from qrun.jit.function_builder import FunctionBuilder, Variable
from qrun.jit.intrinsics import dot_int16, dot_pairs_saturating, pin_to_register, sum_int16_pairs
from qrun.jit.vector import Vector

_INT16_MAX = 32767


class BoundedStripArguments[Int = Vector, Pointer = Vector](NamedTuple):
    """Packed tiles are `tile_stride` bytes apart. `zeros` has the size of a tile's accumulators."""

    tile_arguments: TileArguments[Int]
    tile_stride: Int
    zeros: Pointer
    zero_point: Pointer | None


def emit_bounded_strip(
    fn: FunctionBuilder,
    arguments: BoundedStripArguments,
    records: Vector,
    first_row: Vector,
    row_count: Vector,
    panel_address: Vector,
    prefetch_address: Vector,
    prefetch_stride: Vector,
    target: Vector,
) -> None:
    """Emit `StripFunctions.multiply` for the packed tiles at `records`."""
    config = arguments.tile_arguments.config
    emitter = _TileEmitter(fn, arguments, Panel(panel_address, prefetch_address, prefetch_stride))
    for row, mr in emit_tile_loops(fn, config.mr_values, row_count):
        tile_index, row_in_tile = divmod(first_row + row, RECORD_ROWS)
        tile_records = records + tile_index * arguments.tile_stride
        cursor = _Cursor(
            arguments.tile_arguments,
            panel_address,
            tile_records,
            0 if mr == config.mr_values[0] else row_in_tile,
        )
        emitter.emit_tile(cursor, mr, target + row * (config.panel_registers * REGISTER_BYTES))


class _Cursor:
    """The current chunk of the weights at `panel`, and of the rows from `first_row` of `records`."""

    def __init__(
        self, arguments: TileArguments, panel: Vector, records: Vector, first_row: Vector | int
    ) -> None:
        self._fn = fn = records.fn
        self._format = get_record_format(arguments.config.microkernel.subtracts_zero_point)
        self._weight_stride = CHUNK_K_STEPS * arguments.config.panel_registers * REGISTER_BYTES
        self._first_row = first_row
        self._record = fn.make_variable(records)
        self._weight_norm = fn.make_variable(panel + arguments.k_loops[0].size * self._weight_stride)
        self.weights = fn.make_variable(panel)

    @property
    def activations(self) -> Vector:
        """The address of the chunk's values in the tile's first row."""
        return self._record.value + self._first_row * CHUNK_BYTES

    def load_kind(self) -> Vector:
        return self._fn.load(self._record.value, np.int32, offset=self._format.kind_offset)

    def load_bound(self) -> Vector:
        """Load the bound on the chunk's int16 sums. Past the last chunk, it exceeds `_INT16_MAX`."""
        activation_norm = self._fn.load(self._record.value, np.int32, offset=self._format.norm_offset)
        return activation_norm * self._fn.load(self._weight_norm.value, np.int32)

    def load_prefix_sums(self, row: int, dtype: type[np.integer]) -> Vector:
        """Load 128 times the sum of the activations of `row` before the chunk, for each lane of `dtype`."""
        offset = INT16_PREFIX_OFFSET if dtype == np.int16 else INT32_PREFIX_OFFSET
        return load_broadcast(self._record.value, offset + (self._first_row + row) * LANE_BYTES, dtype)

    def advance(self) -> None:
        self._record.value += self._format.byte_count
        self._weight_norm.value += NORM_BYTES
        self.weights.value += self._weight_stride


class _TileEmitter:
    def __init__(self, fn: FunctionBuilder, arguments: BoundedStripArguments, panel: Panel) -> None:
        self._fn = fn
        self._config = arguments.tile_arguments.config
        self._is_centered = self._config.microkernel.subtracts_zero_point
        self._panel = panel
        self._zeros = arguments.zeros
        self._widened = fn.allocate_stack(2 * RECORD_ROWS * CHUNK_BYTES)
        constants = [fn.make_constant(1, np.int16, REGISTER_BYTES // 2)]
        if arguments.zero_point is not None:
            zero_point = fn.load(arguments.zero_point, np.uint8)
            constants += [
                zero_point.splat(REGISTER_BYTES),
                zero_point.astype(np.int16).splat(REGISTER_BYTES // 2),
            ]
        self._constants = fn.allocate_stack(len(constants) * REGISTER_BYTES)
        """Registers for which the tile has no room: int16 ones, then the zero point as uint8 and as int16."""
        store_tile(fn, self._constants, [constants])

    def _load_constant(self, index: int, dtype: type[np.integer]) -> Vector:
        lanes = REGISTER_BYTES // np.dtype(dtype).itemsize
        return self._fn.load(self._constants, dtype, lanes, offset=index * REGISTER_BYTES)

    def emit_tile(self, cursor: _Cursor, mr: int, totals: Vector) -> None:
        """Emit the product of `mr` rows, and store its int32 results at `totals`, row by row."""
        fn = self._fn
        previous_totals = fn.make_variable(self._zeros)

        def add_to_totals(sums: Tile) -> None:
            for index, register in enumerate(register for row in sums for register in row):
                offset = index * REGISTER_BYTES
                widened = sum_int16_pairs(register) if register.dtype == np.int16 else register
                total = widened + fn.load(previous_totals.value, np.int32, fn.isa.lanes, offset=offset)
                fn.store(totals, pin_to_register(total), offset=offset)

        with fn.while_loop(lambda: cursor.load_kind() != ChunkKind.END.value, at_least_once=True):
            for fits_int16 in fn.if_else(cursor.load_bound() <= _INT16_MAX, likely=True):
                emit_chunks = self._emit_int16_chunks if fits_int16 else self._emit_int32_chunks
                add_to_totals(emit_chunks(cursor, mr))
            previous_totals.value = totals

    def _emit_prefetch(self, mr: int) -> None:
        """Emit the prefetches of one chunk. A smaller tile, often the only one, prefetches every line."""
        chunk_line_count = CHUNK_K_STEPS * self._config.panel_registers * REGISTER_BYTES // CACHE_LINE_BYTES
        self._panel.emit_prefetch(self._config.prefetch_line_count if mr == RECORD_ROWS else chunk_line_count)

    def _create_accumulators(self, cursor: _Cursor, mr: int, dtype: type[np.integer]) -> list[list[Variable]]:
        """Return accumulators that start at the prefix sums, or at 0 if the activations are not centered."""
        zero = self._fn.make_constant(0, np.int32, self._fn.isa.lanes).view(dtype)
        rows = [cursor.load_prefix_sums(row, dtype) if self._is_centered else zero for row in range(mr)]
        return create_accumulators(self._config, rows)

    def _finish_sums(
        self, cursor: _Cursor, accumulators: list[list[Variable]], dtype: type[np.integer]
    ) -> Tile:
        """Return the values of `accumulators` from `_create_accumulators`, minus the current prefix sums."""
        sums = read_accumulators(accumulators)
        if self._is_centered:
            for row, registers in enumerate(sums):
                prefix_sums = cursor.load_prefix_sums(row, dtype)
                sums[row] = [pin_to_register(x - prefix_sums) for x in registers]
        return sums

    def _emit_byte_products(
        self, cursor: _Cursor, accumulators: list[list[Variable]], convert: Callable[[Vector], Vector]
    ) -> None:
        """Emit the addition of `convert(int16 pair sums)` for one chunk to `accumulators`."""
        microkernel = self._config.microkernel
        for k_step in range(CHUNK_K_STEPS):
            registers = load_panel_row(self._config, cursor.weights.value, k_step, microkernel.weight_dtype)
            for row in range(len(accumulators)):
                offset = row * CHUNK_BYTES + k_step * LANE_BYTES
                a = load_broadcast(cursor.activations, offset, microkernel.activation_dtype)
                operands = ((w, a) if self._is_centered else (a, w) for w in registers)
                _accumulate_row(accumulators, row, (convert(dot_pairs_saturating(*x)) for x in operands))

    def _emit_int16_chunks(self, cursor: _Cursor, mr: int) -> Tile:
        """Emit the loop over as many chunks as int16 sums can hold, at least one, and return those sums."""
        fn = self._fn
        accumulators = self._create_accumulators(cursor, mr, np.int16)
        headroom = fn.make_variable(_INT16_MAX - cursor.load_bound())

        def emit_chunk() -> None:
            self._emit_prefetch(mr)
            self._emit_byte_products(cursor, accumulators, lambda products: products)
            cursor.advance()
            headroom.value = headroom.value - cursor.load_bound()

        is_peeled = not self._is_centered and mr == RECORD_ROWS
        if is_peeled:  # This saves the additions to 0.
            emit_chunk()
        with fn.while_loop(lambda: headroom.value >= 0, at_least_once=not is_peeled):
            emit_chunk()
        return self._finish_sums(cursor, accumulators, np.int16)

    def _emit_int32_chunks(self, cursor: _Cursor, mr: int) -> Tile:
        """Emit the loop over chunks with a large bound, at least one, and return their sums."""
        fn = self._fn
        accumulators = self._create_accumulators(cursor, mr, np.int32)
        zero = fn.make_constant(0, np.int32, fn.isa.lanes)

        def can_continue() -> Vector:
            is_in_tile = cursor.load_kind() != ChunkKind.END.value
            return is_in_tile & (cursor.load_bound() > _INT16_MAX)

        def widen_products(products: Vector) -> Vector:
            return dot_int16(zero, products, self._load_constant(0, np.int16))

        with fn.while_loop(can_continue, at_least_once=True):
            self._emit_prefetch(mr)
            kind = cursor.load_kind()
            with fn.if_then(kind != ChunkKind.ZEROS.value) if self._config.skips_zeros else nullcontext():
                is_main_tile = mr == self._config.mr_values[0]  # The others do not justify a third path.
                for is_safe in fn.if_else(kind == ChunkKind.SAFE_PAIRS.value) if is_main_tile else [False]:
                    if is_safe:
                        self._emit_byte_products(cursor, accumulators, widen_products)
                    else:
                        self._emit_widened_chunk(cursor, accumulators)
            cursor.advance()
        return self._finish_sums(cursor, accumulators, np.int32)

    def _emit_widened_chunk(self, cursor: _Cursor, accumulators: list[list[Variable]]) -> None:
        fn = self._fn
        odd_offset = RECORD_ROWS * CHUNK_BYTES
        pair_dtype = np.uint16 if self._is_centered else np.int16
        zero = fn.make_constant(0, np.int32, fn.isa.lanes)
        for index in range(ceil_divide(len(accumulators) * CHUNK_BYTES, REGISTER_BYTES)):
            offset = index * REGISTER_BYTES
            values = fn.load(cursor.activations, np.uint8, REGISTER_BYTES, offset=offset)
            for parity in range(2):
                fn.store(
                    self._widened,
                    self._widen_activations(values, parity),
                    offset=offset + parity * odd_offset,
                )
        with fn.for_range(0, CHUNK_K_STEPS) as k_step:
            for parity in range(2):
                packed = load_panel_row(self._config, cursor.weights.value, k_step, pair_dtype)
                registers = [_extract_bytes(x, parity) for x in packed]
                for row in range(len(accumulators)):
                    offset = k_step * LANE_BYTES + (row * CHUNK_BYTES + parity * odd_offset)
                    a = load_broadcast(self._widened, offset, np.int16)
                    _accumulate_row(accumulators, row, (dot_int16(zero, a, w) for w in registers))

    def _widen_activations(self, values: Vector, parity: int) -> Vector:
        """Emit the packed bytes of `values` at even or odd indices as int16, minus the zero point."""
        if not self._is_centered:
            return _extract_bytes(values.view(np.uint16), parity)
        # A centered value may have wrapped around, so the stored value is restored first.
        stored = values + self._load_constant(1, np.uint8)
        return _extract_bytes(stored.view(np.uint16), parity) - self._load_constant(2, np.int16)


def _accumulate_row(accumulators: list[list[Variable]], row: int, terms: Iterable[Vector]) -> None:
    """Emit the addition of `terms` to `row` of `accumulators`."""
    assign_row(accumulators, row, (x.value + term for x, term in zip(accumulators[row], terms, strict=True)))


def _extract_bytes(pairs: Vector, parity: int) -> Vector:
    """Emit the low or high byte of each of the 16-bit `pairs` as int16, extended according to their dtype."""
    return (pairs >> 8 if parity else pairs << 8 >> 8).view(np.int16)
