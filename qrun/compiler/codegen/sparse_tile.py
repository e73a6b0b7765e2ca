"""The AVX2 tile that multiplies one row's nonzero activations, as most of a ReLU's outputs are 0.

For each pair of them, it interleaves their two rows of weights and multiplies with `vpmaddubsw`. Activations
that total at most 256 have an int16 sum of products, whatever the weights. Each such partial sum is added to
two int16 accumulators: one wraps around, and the other adds only the high byte. Together they determine the
exact total of up to 256 partial sums.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qrun.compiler.codegen.gemm_microkernel import load_broadcast
from qrun.compiler.codegen.sparse_packing import GROUP_SIZE, INDEX_SCALE, PackedRow, locate_packed_row
from qrun.compiler.ir.microkernels import LANE_BYTES, SPARSE_NR
from qrun.compiler.packing.weights import CACHE_LINE_BYTES
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.intrinsics import dot_int16, dot_pairs_saturating, interleave_halves, pin_to_register
from qrun.jit.vector import Vector

_PAIRS_PER_GROUP = GROUP_SIZE // 2
_MAX_ACTIVATION_TOTAL = 256
_MAX_GROUPS_PER_TOTAL = 256 // GROUP_SIZE
"""In the worst case, each activation has a partial sum of its own."""
_REPEATED_FIELDS = 0x0001_0001_0001_0001
"""A 1 in each of the four 16-bit fields of an int64."""
_PREFETCH_DISTANCE = 3
"""The weights of the group this far ahead are prefetched, because a panel does not fit the L1 cache."""
_NEXT_PANEL_LINE_COUNT = 2
"""The cache lines of the next panel that each group prefetches."""


class SparseStripArguments[Int = Vector, Pointer = Vector](NamedTuple):
    """`capacity` is that of the packed rows. `zeros` has the size of a row's accumulators."""

    capacity: Int
    zeros: Pointer


def emit_sparse_strip(
    fn: FunctionBuilder,
    arguments: SparseStripArguments,
    records: Vector,
    first_row: Vector,
    row_count: Vector,
    panel: Vector,
    prefetch_address: Vector,
    prefetch_stride: Vector,
    target: Vector,
) -> None:
    """Emit `StripFunctions.multiply`. Each row prefetches `prefetch_stride` bytes of the next panel."""
    with fn.for_range(0, row_count) as row:
        packed_row = locate_packed_row(records, first_row + row, arguments.capacity)
        group_count = fn.load(packed_row.group_count)
        totals = target + row * (LANE_BYTES * SPARSE_NR)
        previous_totals = fn.make_variable(arguments.zeros)
        prefetch_cursor = fn.make_variable(prefetch_address + row * prefetch_stride)
        prefetch_step = divmod(prefetch_stride, group_count)[0]
        with fn.for_range(0, group_count, _MAX_GROUPS_PER_TOTAL) as first_group:
            accumulators = _Accumulators(fn)
            with fn.for_range(first_group, (first_group + _MAX_GROUPS_PER_TOTAL).min(group_count)) as group:
                for line in range(_NEXT_PANEL_LINE_COUNT):
                    fn.emit_prefetch(prefetch_cursor.value, line * CACHE_LINE_BYTES)
                prefetch_cursor.value += prefetch_step
                for index in range(GROUP_SIZE):
                    offset = _load_weight_offset(packed_row, group + _PREFETCH_DISTANCE, index)
                    fn.emit_prefetch(panel, offset, level=1)
                _emit_group(packed_row, group, panel, accumulators)
            accumulators.emit_totals(previous_totals.value, totals)
            previous_totals.value = totals


class _Accumulators:
    """The sum modulo 2**16 of a row's partial sums, and the sum of their high bytes plus 128.

    The offset makes the difference of the first and 256 times the second fit int16.
    """

    def __init__(self, fn: FunctionBuilder) -> None:
        self._fn = fn
        lanes = 2 * fn.isa.lanes
        self._low, self._high = (
            [fn.make_variable(fn.make_constant(initial, np.int16, lanes)) for _ in range(SPARSE_NR // lanes)]
            for initial in (0, 128)
        )

    def add_partial_sums(self, partial_sums: Sequence[Vector]) -> None:
        for low, high, partial_sum in zip(self._low, self._high, partial_sums, strict=True):
            low.value = pin_to_register(low.value + partial_sum)
            high.value = pin_to_register(high.value + (partial_sum >> 8))

    def emit_totals(self, source: Vector, target: Vector) -> None:
        """Emit the store to `target` of the exact sums plus the int32 values at `source`."""
        fn = self._fn
        factors = fn.make_constant([1, 256] * fn.isa.lanes, np.int16)
        registers = [
            register
            for low, high in zip(self._low, self._high, strict=True)
            for register in interleave_halves(low.value - (high.value << 8), high.value)
        ]
        for index, register in enumerate(registers):
            offset = index * LANE_BYTES * fn.isa.lanes
            previous = fn.load(source, np.int32, fn.isa.lanes, offset=offset)
            fn.store(target, dot_int16(previous, register, factors), offset=offset)


def _emit_group(row: PackedRow, group: Vector, panel: Vector, accumulators: _Accumulators) -> None:
    """Emit the products of one group of `row`, in partial sums that are as long as its activations allow."""
    fn = panel.fn
    register_bytes = LANE_BYTES * fn.isa.lanes
    pair_sums = fn.load(row.sums, offset=group * GROUP_SIZE)

    def add_pairs(pairs: Sequence[Vector | int], mask: Vector | None = None) -> None:
        """Emit one partial sum over `pairs`, with the activations that `mask` selects."""
        sums: list[Vector] = []
        for pair in pairs:
            offset = (group * _PAIRS_PER_GROUP + pair) * LANE_BYTES
            activations = load_broadcast(row.pairs, offset, np.uint16)
            activations = (activations if mask is None else activations & mask).view(np.uint8)
            weight_rows = [_load_weight_offset(row, group, 2 * pair + index) for index in range(2)]
            products = (
                dot_pairs_saturating(activations, weights)
                for start in range(0, SPARSE_NR, register_bytes)
                for weights in interleave_halves(
                    *(fn.load(panel + start, np.int8, register_bytes, offset=x) for x in weight_rows)
                )
            )
            sums = [pin_to_register(x + sums[index] if sums else x) for index, x in enumerate(products)]
        accumulators.add_partial_sums(sums)

    def emit_fallbacks() -> None:
        half_sums = pair_sums + (pair_sums >> 16) & 0x0000_FFFF_0000_FFFF
        for has_small_halves in fn.if_else(_are_fields_small(half_sums)):
            if has_small_halves:
                with fn.for_range(0, _PAIRS_PER_GROUP, 2) as pair:
                    add_pairs([pair, pair + 1])
                continue
            for has_small_pairs in fn.if_else(_are_fields_small(pair_sums)):
                if has_small_pairs:
                    with fn.for_range(0, _PAIRS_PER_GROUP) as pair:
                        add_pairs([pair])
                    continue
                with fn.for_range(0, GROUP_SIZE) as index:
                    add_pairs([index >> 1], (0xFF << 8 * (index & 1)).astype(np.uint16))

    group_sum = pair_sums * _REPEATED_FIELDS >> 48
    for is_small in fn.if_else(group_sum <= _MAX_ACTIVATION_TOTAL, likely=True):
        if is_small:
            add_pairs(range(_PAIRS_PER_GROUP))
        else:
            emit_fallbacks()


def _load_weight_offset(row: PackedRow, group: Vector, index: Vector | int) -> Vector:
    """Load the offset in the panel of the weights for the activation at `index` in `group`."""
    scaled_index = group.fn.load(row.indices + 2 * GROUP_SIZE * group, np.uint16, offset=2 * index)
    return scaled_index.astype(np.int64) * (SPARSE_NR // INDEX_SCALE)


def _are_fields_small(sums: Vector) -> Vector:
    """Emit whether each 16-bit field of the int64 `sums` is at most `_MAX_ACTIVATION_TOTAL`."""
    return sums + (0x3FFF - _MAX_ACTIVATION_TOTAL) * _REPEATED_FIELDS & 0x4000 * _REPEATED_FIELDS == 0
