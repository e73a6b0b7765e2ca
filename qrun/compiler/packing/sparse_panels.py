"""Pack constant 8-bit weights for the sparse microkernel, by transposing them with generated code."""

import math
from typing import TYPE_CHECKING

import numpy as np

from qrun.compiler.ir.microkernels import SPARSE_NR
from qrun.compiler.packing import weights
from qrun.compiler.packing.native_loop import PackingTarget, run_native_loop
from qrun.numerics.tensor_like import Array

if TYPE_CHECKING:  # The emitter runs only if the code cache misses.
    from qrun.jit.function_builder import FunctionBuilder
    from qrun.jit.vector import Vector

_TILE_SIZE = 16
"""The code transposes tiles of this many columns and elements of K."""
_OFFSET_BYTES = 8


def pack_sparse_panels(w: Array, *, target: PackingTarget, k_rank: int) -> Array:
    """Return 8-bit `w` [..., *K, N] as int8 [..., panels, K, `SPARSE_NR`]. uint8 values stand for `w - 128`.

    K is a multiple of 16. The last panel holds the last `SPARSE_NR` columns.
    """
    batch_rank = w.ndim - 1 - k_rank
    batch_shape = w.shape[:batch_rank]
    k_shape = w.shape[batch_rank:-1]
    k_size = math.prod(k_shape)
    column_count = w.shape[-1]
    # With K in memory order, the filters of a convolution need no copy.
    k_order = sorted(range(k_rank), key=lambda axis: -w.strides[batch_rank + axis])
    filters = np.ascontiguousarray(w.transpose(*range(batch_rank), -1, *(batch_rank + x for x in k_order)))
    row_offsets = np.arange(k_size, dtype=np.int64).reshape(k_shape).transpose(k_order).ravel() * SPARSE_NR
    first_columns = np.arange(0, column_count, SPARSE_NR).clip(max=column_count - SPARSE_NR)
    first_filters = np.add.outer(np.arange(math.prod(batch_shape)) * column_count, first_columns)
    # The microkernel's interleaving takes groups of four columns from the two halves of a register in turn.
    columns = np.arange(SPARSE_NR).reshape(-1, 4, 2, 4).swapaxes(1, 2).ravel()
    packed = weights.allocate_weights((*batch_shape, len(first_columns), k_size, SPARSE_NR), np.int8)
    run_native_loop(
        target,
        _emit_sparse_panel,
        packed.reshape(-1, k_size * SPARSE_NR),
        filters,
        np.add.outer(first_filters, columns) * k_size,
        row_offsets,
        k_size,
        0x80 if w.dtype == np.uint8 else 0,
    )
    return packed


def _emit_sparse_panel(
    fn: FunctionBuilder,
    panel_index: Vector,
    panel: Vector,
    filters: Vector,
    filter_offsets: Vector,
    row_offsets: Vector,
    k_size: Vector,
    sign_bit: Vector,
) -> None:
    """Emit the copy of byte `k` of each of the panel's filters to the row at `row_offsets[k]` of `panel`."""
    from qrun.jit.vector import transpose_vectors

    with fn.for_range(0, k_size, _TILE_SIZE) as first_k, fn.for_range(0, SPARSE_NR, _TILE_SIZE) as column:
        offsets = filter_offsets + (panel_index * SPARSE_NR + column) * _OFFSET_BYTES
        tile = [
            fn.load(
                filters + first_k, np.uint8, _TILE_SIZE, offset=fn.load(offsets, offset=x * _OFFSET_BYTES)
            )
            for x in range(_TILE_SIZE)
        ]
        for index, row in enumerate(transpose_vectors(tile)):
            row_offset = fn.load(row_offsets + first_k * _OFFSET_BYTES, offset=index * _OFFSET_BYTES)
            fn.store(panel + column, row ^ sign_bit.astype(np.uint8), offset=row_offset)
