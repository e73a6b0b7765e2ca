"""The register tile for block-quantized weights, which scales each block's integer sum in float32."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qrun.compiler.codegen.block_weights import (
    UNPACKED_BYTES,
    BlockLoop,
    BlockWeights,
    PackedPanel,
    UnpackedPanel,
)
from qrun.compiler.codegen.gemm_microkernel import (
    TileArguments,
    emit_tile_loops,
    load_broadcast,
    store_tile,
)
from qrun.compiler.ir.microkernels import LANE_BYTES
from qrun.jit.function_builder import FunctionBuilder, Variable
from qrun.jit.intrinsics import (
    dot_int8,
    dot_int16,
    dot_pairs_saturating,
    fused_multiply_add,
    pin_to_register,
    sum_int16_pairs,
)
from qrun.jit.vector import Vector

_MAX_UNROLLED_ROWS = 4
"""Panel rows per iteration within a block. The 16 products of 4-bit and 8-bit values then fit int16."""
_SCRATCH_REGISTERS = 4
"""The registers for the weights, the activations and a temporary."""


class _MemoryVariable:
    """A `Variable` of one register of `dtype` at `address`, for which the register file has no room."""

    def __init__(self, address: Vector, dtype: type[np.generic]) -> None:
        self._address = address
        self._dtype = dtype

    @property
    def value(self) -> Vector:
        return self._address.fn.load(self._address, self._dtype, self._address.fn.isa.lanes)

    @value.setter
    def value(self, new_value: Vector) -> None:
        self._address.fn.store(self._address, new_value)


class BlockStripArguments[Int = Vector, Pointer = Vector](NamedTuple):
    """`matrices` has the address and the row stride of the activations' values, scales and sums.

    The `weights` are the unsigned operand and have the layout of `pack_blocks`, with streams of
    `stream_stride` bytes. The sums correct for their zero point, and already include the default one.
    """

    tile_arguments: TileArguments[Int]
    matrices: tuple[tuple[Pointer, Int], ...]
    weights: Pointer
    stream_stride: Int


def emit_block_preparation(
    fn: FunctionBuilder,
    arguments: tuple[()],
    state: Vector,
    activations: Vector,
    first_row: Vector,
    row_count: Vector,
) -> None:
    """Emit `StripFunctions.prepare`, which only records the first row."""
    fn.store(state, first_row)


def emit_block_strip(
    fn: FunctionBuilder,
    arguments: BlockStripArguments,
    block_row: Vector,
    first_row: Vector,
    row_count: Vector,
    panel_address: Vector,
    prefetch_address: Vector,
    prefetch_stride: Vector,
    target: Vector,
) -> None:
    """Emit `StripFunctions.multiply` for block-quantized weights."""
    _StripEmitter(fn, arguments, panel_address).emit_strip(block_row + first_row, row_count, target)


class _StripEmitter:
    def __init__(self, fn: FunctionBuilder, arguments: BlockStripArguments, panel_address: Vector) -> None:
        self._fn = fn
        self._arguments = arguments.tile_arguments
        self._matrices = arguments.matrices
        self._config = config = arguments.tile_arguments.config
        assert config.block_format is not None
        self._format = config.block_format
        self._activation_dtype = config.microkernel.activation_dtype
        self._row_bytes = LANE_BYTES * fn.isa.lanes * config.panel_registers
        self._panel = PackedPanel(config, arguments.weights, arguments.stream_stride, panel_address)

    def _fits_registers(self, mr: int) -> bool:
        """Return whether a tile has room for its float32 accumulators next to its integer ones."""
        return 2 * mr * self._config.panel_registers + _SCRATCH_REGISTERS <= self._fn.isa.register_count

    def emit_strip(self, first_row: Vector, row_count: Vector, target: Vector) -> None:
        """Emit the tiles of a strip, which accumulate at `target`, for one range of blocks after another.

        A main tile that fills the register file reads weights that are unpacked once for the strip.
        """
        fn = self._fn
        main_mr, *tail_mr_values = self._config.mr_values
        block_count = self._arguments.k_loops[0].size
        zeros = fn.make_constant(0, np.float32, self._row_bytes // LANE_BYTES)
        with fn.for_range(0, row_count) as row:
            fn.store(target, zeros, offset=row * self._row_bytes)
        range_size: Vector | int = block_count
        unpacked = None
        if not self._fits_registers(main_mr) and self._panel.unpacked_block_bytes <= UNPACKED_BYTES:
            unpacked = UnpackedPanel(self._panel)
            has_main_tile = row_count > main_mr - (tail_mr_values or [main_mr])[0]
            range_size = fn.select(has_main_tile, unpacked.capacity, block_count)
        with fn.for_range(0, block_count, range_size) as first_block:
            stop_block = (first_block + range_size).min(block_count)
            if unpacked is not None:
                with fn.if_then(has_main_tile):
                    unpacked.emit_unpacking(first_block, stop_block)
            for row, mr in emit_tile_loops(fn, self._config.mr_values, row_count):
                rows = [first_row + (row + index).min(row_count - 1) for index in range(mr)]
                addresses = [[address + x * stride for address, stride in self._matrices] for x in rows]
                if unpacked is not None and mr == main_mr:
                    blocks = unpacked.emit_block_loop(first_block, stop_block, divmod(row, mr)[0])
                else:
                    blocks = self._panel.emit_block_loop(first_block, stop_block)
                self._emit_tile(addresses, blocks, target + row * self._row_bytes)

    def _emit_tile(
        self, row_addresses: Sequence[Sequence[Vector]], blocks: BlockLoop, totals: Vector
    ) -> None:
        """Emit the addition of one tile's products with `blocks` to the float32 `totals`."""
        fn = self._fn
        mr = len(row_addresses)
        accumulators = self._move_to_registers(self._locate_variables(totals, mr, np.float32))
        with blocks as (block, weights):
            block_sums = self._emit_block_sums([x[0] for x in row_addresses], block, weights)
            for (_, scales, sums), sum_row, row in zip(row_addresses, block_sums, accumulators, strict=True):
                a_scale = load_broadcast(scales, block * LANE_BYTES, np.float32)
                addends = [load_broadcast(sums, block * LANE_BYTES, np.int32)] * len(row)
                if self._format.has_zero_points:
                    addends = [addends[0] * zero_point for zero_point in weights.load_zero_points()]
                for block_sum, addend, w_scale, accumulator in zip(
                    sum_row, addends, weights.load_scales(), row, strict=True
                ):
                    product = pin_to_register((block_sum + addend).astype(np.float32))
                    accumulator.value = fused_multiply_add(product, a_scale * w_scale, accumulator.value)
        if self._fits_registers(mr):
            store_tile(fn, totals, [[accumulator.value for accumulator in row] for row in accumulators])

    def _locate_variables(
        self, address: Vector, mr: int, dtype: type[np.generic]
    ) -> list[list[_MemoryVariable]]:
        """Return the registers of a tile of `mr` rows that is stored at `address`."""
        offsets = range(0, self._row_bytes, LANE_BYTES * self._fn.isa.lanes)
        return [
            [_MemoryVariable(address + (row * self._row_bytes + x), dtype) for x in offsets]
            for row in range(mr)
        ]

    def _move_to_registers(
        self, tile: list[list[_MemoryVariable]]
    ) -> Sequence[Sequence[Variable | _MemoryVariable]]:
        """Return a copy of `tile` in registers if there is room, and otherwise `tile`."""
        if not self._fits_registers(len(tile)):
            return tile
        return [[self._fn.make_variable(x.value) for x in row] for row in tile]

    def _emit_block_sums(
        self, row_addresses: Sequence[Vector], block: Vector, weights: BlockWeights
    ) -> Iterator[list[Vector]]:
        """Emit the products of one block. The result yields each row's int32 sums."""
        fn = self._fn
        block_offset = block * (self._format.size * self._activation_dtype.itemsize)
        if self._panel.value_row_count <= _MAX_UNROLLED_ROWS:
            return self._emit_products(row_addresses, block_offset, fn.make_constant(0), weights)
        mr = len(row_addresses)
        buffer = fn.allocate_stack(mr * self._row_bytes)
        store_tile(
            fn, buffer, [[fn.make_constant(0, np.int32, fn.isa.lanes)] * self._config.panel_registers] * mr
        )
        totals = self._move_to_registers(self._locate_variables(buffer, mr, np.int32))
        with fn.for_range(0, self._panel.value_row_count, _MAX_UNROLLED_ROWS) as first_row:
            partial_sums = self._emit_products(row_addresses, block_offset, first_row, weights)
            for total_row, sum_row in zip(totals, partial_sums, strict=True):
                for total, partial_sum in zip(total_row, sum_row, strict=True):
                    total.value = total.value + partial_sum
        return ([total.value for total in row] for row in totals)

    def _emit_products(
        self,
        row_addresses: Sequence[Vector],
        block_offset: Vector,
        first_row: Vector,
        weights: BlockWeights,
    ) -> Iterator[list[Vector]]:
        """Emit the products with the unrolled panel rows from `first_row`. The result yields int32 sums."""
        fn = self._fn
        is_uint4 = self._format.bits == 4
        uses_int16 = is_uint4 and fn.isa.uses_maddubs
        zero = fn.make_constant(0, np.int32, fn.isa.lanes).view(np.int16 if uses_int16 else np.int32)
        sums = [[zero] * self._config.panel_registers for _ in row_addresses]
        for row, half in np.ndindex(
            min(self._panel.value_row_count, _MAX_UNROLLED_ROWS), self._panel.steps_per_row
        ):
            registers = weights.load_values(first_row + row, half)
            offset = block_offset + ((first_row + row) * self._panel.steps_per_row + half) * LANE_BYTES
            for tile_row, (address, sum_row) in enumerate(zip(row_addresses, sums, strict=True)):
                a = load_broadcast(address, offset, self._activation_dtype)
                for index, w in enumerate(registers):
                    if uses_int16:
                        total = sum_row[index] + dot_pairs_saturating(w, a)
                    elif self._activation_dtype == np.int16:
                        total = dot_int16(sum_row[index], a, w.view(np.int16))
                    else:
                        total = dot_int8(sum_row[index], w, a, a_is_uint4=is_uint4)
                    sum_row[index] = pin_to_register(total, tile_row * len(registers) + index)
        return ([sum_int16_pairs(x) for x in sum_row] if uses_int16 else sum_row for sum_row in sums)
