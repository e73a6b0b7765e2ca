"""Pack block-quantized weights into panels with generated code."""

from typing import TYPE_CHECKING

import numpy as np

from qrun.compiler.ir.microkernels import LANE_BYTES
from qrun.compiler.ir.symbolic_shapes import ceil_divide
from qrun.compiler.packing import weights
from qrun.compiler.packing.native_loop import PackingTarget, run_native_loop
from qrun.compiler.packing.weights import STREAM_COUNT
from qrun.numerics.block_quantization import unpack_bits
from qrun.numerics.tensor_like import Array

if TYPE_CHECKING:  # The emitters run only if the code cache misses.
    from qrun.jit.function_builder import FunctionBuilder
    from qrun.jit.vector import Vector

_INTERLEAVING_SWAPS = ((8, 0x0000FF00), (4, 0x00F000F0))
"""Each (shift, mask) swaps bits. They reorder bytes to 0 2 1 3, then nibbles to 0 4 1 5 2 6 3 7."""


def select_scale_bytes(scales: Array) -> int:
    """Return 2 if all float32 `scales` are bfloat16 values, as those of a bfloat16 checkpoint are, else 4."""
    return 4 if np.bitwise_or.reduce(scales.view(np.uint32), axis=None) & 0xFFFF else 2


def emit_block_offset(index: Vector, block_stride: Vector | int, stream_stride: Vector) -> Vector:
    """Emit the byte offset of the packed block `index`, which counts the blocks of all panels.

    Consecutive blocks alternate between `STREAM_COUNT` parts of the packed array.
    """
    index_in_stream, stream = divmod(index, STREAM_COUNT)
    return stream * stream_stride + index_in_stream * block_stride


def pack_blocks(
    w: Array,
    scales: Array,
    zero_points: Array | None,
    *,
    target: PackingTarget,
    bits: int,
    nr: int,
    scale_bytes: int,
    activation_bytes: int,
) -> Array:
    """Return block-quantized `w` [N, blocks, bytes] packed as uint8 [panels, blocks, bytes].

    The panel count is padded to a multiple of `STREAM_COUNT`, and the blocks are in the order of
    `emit_block_offset`.

    For a panel's `nr` columns, each block holds the quantized values, then the scales, then any zero points.
    2-bit values are widened to 4 bits. If a value is half as wide as an activation of `activation_bytes`, a
    lane holds two K steps: the first in the low halves of its elements, and the second in the high halves.
    """
    if bits == 2:
        unpacked = unpack_bits(w, 2)
        w = unpacked[..., 0::2] | unpacked[..., 1::2] << 4
    column_count, block_count, block_bytes = w.shape
    panel_count = ceil_divide(column_count, nr)
    block_stride = nr * (block_bytes + scale_bytes + LANE_BYTES * (zero_points is not None))
    packed = weights.allocate_weights(
        (panel_count + -panel_count % STREAM_COUNT, block_count, block_stride), np.uint8
    )
    run_native_loop(
        target,
        _emit_block_panel,
        packed[:panel_count],
        packed,
        packed.nbytes // STREAM_COUNT,
        block_stride,
        np.ascontiguousarray(w),
        np.ascontiguousarray(scales),
        0 if zero_points is None else np.ascontiguousarray(zero_points),
        column_count,
        block_count,
        block_bytes,
        nr=nr,
        scale_bytes=scale_bytes,
        has_zero_points=zero_points is not None,
        swap_count=2 if bits < 8 else activation_bytes - 1,
    )
    return packed


def _emit_block_panel(
    fn: FunctionBuilder,
    panel_index: Vector,
    _: Vector,
    packed: Vector,
    stream_stride: Vector,
    block_stride: Vector,
    values: Vector,
    scales: Vector,
    zero_points: Vector,
    column_count: Vector,
    block_count: Vector,
    block_bytes: Vector,
    *,
    nr: int,
    scale_bytes: int,
    has_zero_points: bool,
    swap_count: int,
) -> None:
    """Emit the packing of one panel. Columns past `column_count` repeat the last one."""
    row_bytes = LANE_BYTES * nr
    value_bytes = block_bytes * nr
    with fn.for_range(0, block_count) as block:
        target = packed + emit_block_offset(panel_index * block_count + block, block_stride, stream_stride)
        with fn.for_range(0, nr) as column:
            source_block = (panel_index * nr + column).min(column_count - 1) * block_count + block
            source = values + source_block * block_bytes
            lanes = target + column * LANE_BYTES
            with fn.for_range(0, block_bytes, 2 * LANE_BYTES) as start:  # The smallest block has two lanes.
                for offset in (start, start + LANE_BYTES):
                    fn.store(lanes, fn.load(source, np.uint32, offset=offset), offset=offset * nr)
            scale = fn.load(scales, f"u{scale_bytes}", offset=(source_block + 1) * LANE_BYTES - scale_bytes)
            fn.store(target + value_bytes, scale, offset=column * scale_bytes)
            if has_zero_points:
                zero_point = fn.load(zero_points, np.uint8, offset=source_block)
                fn.store(lanes + value_bytes, zero_point.astype(np.int32), offset=nr * scale_bytes)
        with fn.for_range(0, value_bytes, row_bytes) as offset:
            row = fn.load(target, np.uint32, nr, offset=offset)
            for shift, mask in _INTERLEAVING_SWAPS[:swap_count]:
                difference = (row >> shift ^ row) & mask
                row = row ^ difference ^ difference << shift
            fn.store(target, row, offset=offset)
