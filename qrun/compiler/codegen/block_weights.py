"""Read a panel of block-quantized weights: from the layout of `pack_blocks`, or from an unpacked copy."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np

from qrun.compiler.codegen.gemm_microkernel import TileConfig, load_panel_row, store_tile
from qrun.compiler.ir.microkernels import LANE_BYTES
from qrun.compiler.packing.blocks import emit_block_offset
from qrun.compiler.packing.weights import CACHE_LINE_BYTES, STREAM_COUNT
from qrun.jit.vector import Vector

UNPACKED_BYTES = 14336
"""The unpacked weights that the tiles of a strip share. They stay in the L1 cache."""
_PREFETCH_DISTANCE_BYTES = 2048
"""The distance within each stream of blocks."""


class BlockWeights(NamedTuple):
    """The emitters of one block's loads. Each returns a register for each register of columns.

    `load_values(row, half)` unpacks the K step in the low (0) or high (1) halves of a packed row.
    """

    load_values: Callable[[Vector, int], list[Vector]]
    load_scales: Callable[[], list[Vector]]
    load_zero_points: Callable[[], list[Vector]]


type BlockLoop = AbstractContextManager[tuple[Vector, BlockWeights]]
"""Emits a loop over blocks, and yields the index and the weights of the current one."""


class PackedPanel:
    """The panel of `weights` that would start at `panel_address` if its blocks were consecutive."""

    def __init__(
        self, config: TileConfig, weights: Vector, stream_stride: Vector, panel_address: Vector
    ) -> None:
        assert config.block_format is not None
        self.fn = weights.fn
        self.config = config
        self.format = config.block_format
        self._weights = weights
        self._stream_stride = stream_stride
        activation_bytes = config.microkernel.activation_dtype.itemsize
        nr = self.fn.isa.lanes * config.panel_registers
        self.value_dtype = np.dtype(f"u{activation_bytes}")
        self.row_bytes = LANE_BYTES * nr
        self.value_row_count = self.format.size * self.format.bits // 8 // LANE_BYTES
        self.steps_per_row = 8 * activation_bytes // self.format.bits
        self._scale_offset = self.value_row_count * self.row_bytes
        self._zero_point_offset = self._scale_offset + nr * self.format.scale_bytes
        zero_point_bytes = self.row_bytes * self.format.has_zero_points
        self.block_bytes = self._zero_point_offset + zero_point_bytes
        self.unpacked_block_bytes = (
            self._scale_offset * self.steps_per_row + self.row_bytes + zero_point_bytes
        )
        self._first_index = divmod(panel_address - weights, self.block_bytes)[0]

    def locate_block(self, block: Vector) -> Vector:
        """Emit the address of `block`, which may be in a later panel."""
        offset = emit_block_offset(self._first_index + block, self.block_bytes, self._stream_stride)
        return self._weights + offset

    def bind_loads(self, address: Vector) -> BlockWeights:
        """Return the loads of the block at `address`."""
        lanes = self.fn.isa.lanes
        bits = self.format.bits
        scale_bytes = self.format.scale_bytes

        def load_values(row: Vector, half: int) -> list[Vector]:
            packed = load_panel_row(self.config, address, row, np.uint16)
            return [(x >> bits * half).view(self.value_dtype) & 2**bits - 1 for x in packed]

        def load_scales() -> list[Vector]:
            offsets = range(self._scale_offset, self._zero_point_offset, lanes * scale_bytes)
            stored = (self.fn.load(address, f"u{scale_bytes}", lanes, offset=offset) for offset in offsets)
            return [(x if scale_bytes == 4 else x.astype(np.uint32) << 16).view(np.float32) for x in stored]

        return BlockWeights(
            load_values,
            load_scales,
            lambda: load_panel_row(self.config, address + self._zero_point_offset, 0, np.int32),
        )

    @contextmanager
    def emit_block_loop(
        self, first_block: Vector, stop_block: Vector
    ) -> Iterator[tuple[Vector, BlockWeights]]:
        """Emit a `BlockLoop` that prefetches every stream."""
        with self.fn.for_range(first_block, stop_block) as block:
            address = self.locate_block(block)
            for offset in range(0, self.block_bytes, CACHE_LINE_BYTES):
                self.fn.emit_prefetch(address, _PREFETCH_DISTANCE_BYTES + offset)
            yield block, self.bind_loads(address)


class UnpackedPanel:
    """Up to `capacity` blocks of `panel` on the stack.

    A block has a row for each K step, then one of float32 scales, then any zero points.
    """

    def __init__(self, panel: PackedPanel) -> None:
        self._panel = panel
        self._address = panel.fn.allocate_stack(UNPACKED_BYTES)
        self._scale_row = panel.value_row_count * panel.steps_per_row
        self.capacity = UNPACKED_BYTES // panel.unpacked_block_bytes

    def emit_unpacking(self, first_block: Vector, stop_block: Vector) -> None:
        panel = self._panel
        fn = panel.fn
        with fn.for_range(first_block, stop_block) as block:
            weights = panel.bind_loads(panel.locate_block(block))
            address = self._address + (block - first_block) * panel.unpacked_block_bytes
            with fn.for_range(0, panel.value_row_count) as row:
                steps = [weights.load_values(row, half) for half in range(panel.steps_per_row)]
                store_tile(fn, address + row * (panel.steps_per_row * panel.row_bytes), steps)
            parameters = [weights.load_scales()]
            if panel.format.has_zero_points:
                parameters.append(weights.load_zero_points())
            store_tile(fn, address + self._scale_row * panel.row_bytes, parameters)

    @contextmanager
    def emit_block_loop(
        self, first_block: Vector, stop_block: Vector, tile_index: Vector
    ) -> Iterator[tuple[Vector, BlockWeights]]:
        """Emit a `BlockLoop` in which each tile prefetches one stream of the blocks from `stop_block` on."""
        panel = self._panel
        config = panel.config
        prefetch_stride = panel.block_bytes // STREAM_COUNT
        next_blocks = panel.locate_block(stop_block + tile_index)
        with panel.fn.for_range(first_block, stop_block) as block:
            index = block - first_block
            for offset in range(0, prefetch_stride, CACHE_LINE_BYTES):
                panel.fn.emit_prefetch(next_blocks + index * prefetch_stride, offset)
            address = self._address + index * panel.unpacked_block_bytes
            weights = BlockWeights(
                lambda row, half: load_panel_row(
                    config, address, row * panel.steps_per_row + half, panel.value_dtype
                ),
                lambda: load_panel_row(config, address, self._scale_row, np.float32),
                lambda: load_panel_row(config, address, self._scale_row + 1, np.int32),
            )
            yield block, weights
