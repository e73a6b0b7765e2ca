"""Vectorized lookups in a table of 256 bytes.

x86's `pshufb` indexes 16 entries, and returns 0 for a negative index. Without AVX-512 VBMI, each half of the
table is therefore stored as 8 rows, each XORed with its predecessor. An index that is decremented by 16 per
row selects an entry from every row up to its own, and the XOR of those is the original entry.
"""

import functools
import operator

import numpy as np
import numpy.typing as npt

from qrun.jit.isa import Isa
from qrun.jit.vector import Vector, concatenate_vectors

TABLE_BYTES = 256
_ROW_BYTES = 16
_ROWS_PER_HALF = 8


def _uses_row_differences(isa: Isa) -> bool:
    return isa.has_feature("avx2") and not isa.has_feature("avx512vbmi")


def pack_table(isa: Isa, values: npt.NDArray[np.uint8]) -> npt.NDArray[np.uint8]:
    """Return the 256 `values` in the layout that `look_up_bytes` reads on `isa`."""
    if not _uses_row_differences(isa):
        return values
    rows = values.reshape(2, _ROWS_PER_HALF, _ROW_BYTES).swapaxes(0, 1)
    return np.concatenate([rows[:1], rows[1:] ^ rows[:-1]]).ravel()


def look_up_bytes(indices: Vector, table: Vector) -> Vector:
    """Return the entries at uint8 `indices` of the result of `pack_table` at the address `table`."""
    isa = indices.fn.isa
    if not indices.lanes:
        return look_up_bytes(indices.splat(_ROW_BYTES), table).extract_lane(0)
    lanes = 4 * isa.lanes
    if isa.has_feature("avx512vbmi"):
        look_up = _look_up_with_permutes
    elif _uses_row_differences(isa) and indices.lanes <= _ROW_BYTES:
        look_up = _look_up_both_halves
        lanes = _ROW_BYTES
    elif _uses_row_differences(isa):
        look_up = _look_up_with_shuffles
    else:
        look_up = _look_up_with_tbl if isa.family == "arm" else _look_up_scalars
    registers = [look_up(register, table) for register in indices.split_lanes(lanes)]
    return concatenate_vectors(registers).resize_lanes(indices.lanes)


def _select_half(indices: Vector, lower_half: Vector, upper_half: Vector) -> Vector:
    return indices.fn.select(indices.view(np.int8) < 0, upper_half, lower_half)


def _look_up_with_permutes(indices: Vector, table: Vector) -> Vector:
    fn = indices.fn
    rows = [fn.load(table, np.uint8, 64, offset=start) for start in range(0, TABLE_BYTES, 64)]
    halves = (
        fn.call_function("llvm.x86.avx512.vpermi2var.qi.512", np.uint8, 64, first, indices, second)
        for first, second in (rows[:2], rows[2:])
    )
    return _select_half(indices, *halves)


def _combine_row_differences(rows: list[Vector], indices: Vector) -> Vector:
    """Return the entries at the low 7 bits of `indices` in the half table whose differences are `rows`."""
    lanes = indices.lanes
    intrinsic = "llvm.x86.avx512.pshuf.b.512" if lanes == 64 else "llvm.x86.avx2.pshuf.b"
    terms = (
        indices.fn.call_function(intrinsic, np.uint8, lanes, row, (indices & 127) - _ROW_BYTES * row_index)
        for row_index, row in enumerate(rows)
    )
    return functools.reduce(operator.xor, terms)


def _look_up_with_shuffles(indices: Vector, table: Vector) -> Vector:
    repeated_lanes = [lane % _ROW_BYTES for lane in range(indices.lanes)]
    rows = [
        indices.fn.load(table, np.uint8, _ROW_BYTES, offset=start).shuffle_lanes(repeated_lanes)
        for start in range(0, TABLE_BYTES, _ROW_BYTES)
    ]
    return _select_half(indices, *(_combine_row_differences(rows[half::2], indices) for half in (0, 1)))


def _look_up_both_halves(indices: Vector, table: Vector) -> Vector:
    """Look up 16 `indices` in one half of the table in each 128-bit block of an AVX2 register."""
    lanes = 2 * _ROW_BYTES
    rows = [indices.fn.load(table, np.uint8, lanes, offset=start) for start in range(0, TABLE_BYTES, lanes)]
    halves = _combine_row_differences(rows, concatenate_vectors([indices, indices]))
    return _select_half(indices, *halves.split_lanes(_ROW_BYTES))


def _look_up_with_tbl(indices: Vector, table: Vector) -> Vector:
    """Emit ARM's `tbl`, which indexes four rows and returns 0 for an index beyond them."""
    fn = indices.fn
    rows = [fn.load(table, np.uint8, _ROW_BYTES, offset=start) for start in range(0, TABLE_BYTES, _ROW_BYTES)]
    terms = (
        fn.call_function(
            "llvm.aarch64.neon.tbl4.v16i8", np.uint8, 16, *rows[first : first + 4], indices - 16 * first
        )
        for first in range(0, len(rows), 4)
    )
    return functools.reduce(operator.or_, terms)


def _look_up_scalars(indices: Vector, table: Vector) -> Vector:
    fn = indices.fn
    scratch = fn.allocate_stack(indices.lanes)
    fn.store(scratch, indices)
    with fn.for_range(0, indices.lanes) as lane:
        index = fn.load(scratch, np.uint8, offset=lane).astype(np.int64)
        fn.store(scratch, fn.load(table, np.uint8, offset=index), offset=lane)
    return fn.load(scratch, np.uint8, indices.lanes)
