"""Pack constant 8-bit weights into panels with generated code, and compute the norms of their chunks."""

import functools
import math
from typing import TYPE_CHECKING, cast

import numpy as np

from qrun.compiler.ir.microkernels import CHUNK_BYTES, CHUNK_K_STEPS, LANE_BYTES, GemmMicrokernel
from qrun.compiler.ir.symbolic_shapes import ceil_divide
from qrun.compiler.packing import weights
from qrun.compiler.packing.native_loop import PackingTarget, run_native_loop
from qrun.numerics.tensor_like import Array

if TYPE_CHECKING:  # The emitters run only if the code cache misses.
    from qrun.jit.function_builder import FunctionBuilder
    from qrun.jit.vector import Vector

NORM_BYTES = 4
_OFFSET_BYTES = 8
_SIGN_BITS = 0x80808080


def pack_byte_panels(
    w: Array,
    *,
    target: PackingTarget,
    microkernel: GemmMicrokernel,
    nr: int,
    k_rank: int,
    overlaps_last_panel: bool,
) -> Array:
    """Return 8-bit `w` [..., *K, N] in the layout of `pack_panels`. uint8 values stand for `w - 128`.

    For a bounded `microkernel`, K is flattened and padded to whole chunks, and each panel ends with further K
    steps that hold one int32 norm per chunk, followed by a 1.
    """
    batch_rank = w.ndim - 1 - k_rank
    column_count = w.shape[-1]
    k_offsets = _compute_offsets(w, range(batch_rank, w.ndim - 1))
    if microkernel.is_bounded:
        k_offsets = k_offsets.ravel()
    multiples = {-1: CHUNK_BYTES if microkernel.is_bounded else LANE_BYTES}
    k_masks, k_offsets = (
        np.ascontiguousarray(weights.pad_to_multiples(x, multiples))
        for x in (np.full(k_offsets.shape, 0xFF, np.uint8), k_offsets)
    )
    k_step_count = k_offsets.size // LANE_BYTES
    row_bytes = LANE_BYTES * nr
    norm_bytes = NORM_BYTES * (k_step_count // CHUNK_K_STEPS + 1) if microkernel.is_bounded else 0
    batch_offsets = _compute_offsets(w, range(batch_rank))
    panel_count = ceil_divide(column_count, nr)
    packed = weights.allocate_weights(
        (*batch_offsets.shape, panel_count, k_step_count + ceil_divide(norm_bytes, row_bytes), row_bytes),
        microkernel.weight_dtype,
    )
    first_columns = np.arange(panel_count) * nr
    if overlaps_last_panel:
        first_columns[-1] = column_count - nr
    columns = np.minimum(first_columns[:, None] + np.arange(nr), column_count - 1)
    if packed.size:
        run_native_loop(
            target,
            _emit_byte_panel,
            packed.reshape(-1, math.prod(packed.shape[-2:])),
            w,
            np.ascontiguousarray(np.add.outer(batch_offsets, columns * w.strides[-1])),
            k_offsets,
            k_masks,
            k_step_count,
            _SIGN_BITS if w.dtype == np.uint8 else 0,
            nr=nr,
            is_bounded=microkernel.is_bounded,
            is_unsigned=microkernel.weight_dtype == np.uint8,
        )
    return packed


def _compute_offsets(array: Array, axes: range) -> Array:
    """Return the byte offset in `array` of each index of `axes`."""
    offsets = (np.arange(array.shape[axis]) * array.strides[axis] for axis in axes)
    return np.asarray(functools.reduce(np.add.outer, offsets, np.zeros((), np.int64)))


def _emit_byte_panel(
    fn: FunctionBuilder,
    panel_index: Vector,
    panel: Vector,
    source: Vector,
    column_offsets: Vector,
    k_offsets: Vector,
    k_masks: Vector,
    k_step_count: Vector,
    source_sign_bits: Vector,
    *,
    nr: int,
    is_bounded: bool,
    is_unsigned: bool,
) -> None:
    """Emit the copy of the bytes at each sum of a column's and a K index's offset into `panel`, as int8."""
    row_bytes = LANE_BYTES * nr
    panel_columns = column_offsets + panel_index * (nr * _OFFSET_BYTES)
    first_offset = fn.load(panel_columns)
    expected_offsets = fn.make_constant(range(nr)) + first_offset
    has_adjacent_columns = ~fn.reduce_any(fn.load(panel_columns, lanes=nr) != expected_offsets)
    with fn.for_range(0, k_step_count) as k_step:
        rows = [
            source + fn.load(k_offsets, offset=(k_step * LANE_BYTES + index) * _OFFSET_BYTES)
            for index in range(LANE_BYTES)
        ]
        mask = fn.load(k_masks, np.uint32, offset=k_step * LANE_BYTES)
        target = panel + k_step * row_bytes

        def store_lanes(lanes: Vector, column: Vector | int) -> None:
            fn.store(target, (lanes ^ source_sign_bits.astype(np.uint32)) & mask, offset=column * LANE_BYTES)

        def load_lanes(offset: Vector, count: int) -> Vector:
            """Emit the lanes of `count` adjacent columns, or a scalar lane for 0."""
            lanes = fn.load(rows[0], np.uint8, count, offset=offset).astype(np.uint32)
            for index, row in enumerate(rows[1:], 1):
                lanes = lanes | fn.load(row, np.uint8, count, offset=offset).astype(np.uint32) << 8 * index
            return lanes

        has_adjacent_k = (rows[1] == rows[0] + 1) & (rows[2] == rows[0] + 2) & (rows[3] == rows[0] + 3)
        for is_vectorized in fn.if_else(has_adjacent_columns):
            if is_vectorized:
                store_lanes(load_lanes(first_offset, nr), 0)
                continue
            for is_one_load in fn.if_else(has_adjacent_k):
                with fn.for_range(0, nr) as column:
                    offset = fn.load(panel_columns, offset=column * _OFFSET_BYTES)
                    lane = (
                        fn.load(rows[0], np.uint32, offset=offset) if is_one_load else load_lanes(offset, 0)
                    )
                    store_lanes(lane, column)
    if is_bounded:
        _emit_chunk_norms(fn, panel, k_step_count, row_bytes, is_unsigned)


def _emit_chunk_norms(
    fn: FunctionBuilder, panel: Vector, k_step_count: Vector, row_bytes: int, is_unsigned: bool
) -> None:
    """Emit the stores of an upper bound on each chunk's Euclidean norm in any int16 lane of `panel`.

    With `is_unsigned`, the weights are then stored plus 128. Otherwise the activations are the unsigned
    operand, so only weights of the same sign add up, and the norm is that of the larger side.
    """
    norm_address = fn.make_variable(panel + k_step_count * row_bytes)
    register_bytes = LANE_BYTES * fn.isa.lanes
    with fn.for_range(0, k_step_count, CHUNK_K_STEPS) as first_step:
        largest = fn.make_variable(fn.make_constant(0, np.int32, register_bytes // 2))
        with fn.for_range(0, row_bytes, register_bytes) as register_offset:
            chunk = panel + first_step * row_bytes + register_offset
            registers = [
                fn.load(chunk, np.int8, register_bytes, offset=step * row_bytes)
                for step in range(CHUNK_K_STEPS)
            ]
            sides = (
                [registers] if is_unsigned else [[x.max(0) for x in registers], [x.min(0) for x in registers]]
            )
            for side in sides:
                squares = sum(map(_sum_pair_squares, side[1:]), _sum_pair_squares(side[0]))
                largest.value = largest.value.max(squares)
            if is_unsigned:
                for step, register in enumerate(registers):
                    fn.store(chunk, register.view(np.uint8) ^ 0x80, offset=step * row_bytes)
        fn.store(norm_address.value, compute_norm_bound(largest.value.reduce_lanes(lambda a, b: a.max(b))))
        norm_address.value += NORM_BYTES
    fn.store(norm_address.value, fn.make_constant(1, np.int32))


def _sum_pair_squares(x: Vector) -> Vector:
    """Emit the int32 sum of the squares of each two adjacent elements of int8 `x`, in a fixed order."""
    from qrun.jit.intrinsics import dot_int16, interleave_halves
    from qrun.jit.vector import concatenate_vectors

    zero = x.fn.make_constant(0, np.int32, x.fn.isa.lanes)
    magnitudes = [half.view(np.int16) for half in interleave_halves(abs(x), zero.view(np.int8))]
    return concatenate_vectors([dot_int16(zero, half, half) for half in magnitudes])


def compute_norm_bound(squared_norm: Vector) -> Vector:
    """Emit the smallest int32 above the square root of `squared_norm`, which float32 must hold exactly."""
    root = cast("Vector", np.sqrt(squared_norm.astype(np.float32)))
    return root.astype(np.int32) + 1
