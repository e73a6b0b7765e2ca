"""The two matrix products of attention, for one tile of query rows.

Each accumulator starts at +0 and adds its terms in index order with fused multiply-adds, as `matmul` does.
`PackedHead` repacks a head's keys and values once for many tiles. `StreamedHead` reads them where they are,
once, for a single tile of a few rows.

Either product of a `PackedHead` may instead be of int16 operands. Two adjacent terms then fill the 32 bits of
one float32, and are moved as one, as are the int32 accumulators.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qrun.compiler.codegen.attention_operands import (
    LINE_BYTES,
    TRANSPOSED_FEATURES,
    MatrixReader,
    emit_chunk_loop,
)
from qrun.compiler.codegen.attention_rows import FLOAT_BYTES
from qrun.compiler.codegen.fused_expression import Offset
from qrun.compiler.codegen.gemm_microkernel import multiply_add
from qrun.compiler.ir.symbolic_shapes import ceil_divide
from qrun.jit.function_builder import FunctionBuilder, Variable
from qrun.jit.intrinsics import fused_multiply_add
from qrun.jit.vector import Vector

_PACKED_BLOCK_KEYS = 128
"""The keys whose probabilities and one panel of whose values stay in the level 1 cache together."""
_STREAMED_BLOCK_KEYS = 16
_PREFETCH_BYTES = 4096
"""How far a streamed matrix is prefetched. Its rows are not read in address order, which the CPU needs."""

type Accumulators = list[list[Variable]]
"""The registers of a microkernel, by row and then by column."""


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """A tile has up to `row_count` query rows, and a microkernel computes `mr` of them.

    A microkernel spans `key_registers` registers of scores, or `value_registers` registers of results.
    `pairs_features` and `pairs_keys` state that the first and the second product are of int16 operands.
    """

    is_streamed: bool
    row_count: int
    mr: int
    key_registers: int
    value_registers: int
    pairs_features: bool = False
    pairs_keys: bool = False


class Tile(NamedTuple):
    """The addresses of float32 matrices in scratch memory, and their row strides in bytes.

    `row_count` rows are valid. The others, up to a multiple of MR, repeat the last query.
    """

    row_count: Vector
    queries: Vector
    query_stride: int
    scores: Vector
    score_stride: Vector
    results: Vector
    result_stride: int


def _make_accumulators(
    fn: FunctionBuilder, row_count: int, register_count: int, load: Callable[[int, int], Vector] | None = None
) -> Accumulators:
    zero = fn.make_constant(0, np.float32, fn.isa.lanes)
    return [
        [fn.make_variable(zero if load is None else load(row, column)) for column in range(register_count)]
        for row in range(row_count)
    ]


def _multiply_add(accumulator: Vector, a: Vector, b: Vector, has_pairs: bool) -> Vector:
    if not has_pairs:
        return fused_multiply_add(a, b, accumulator)
    a, b = (x.splat(accumulator.lanes).view(np.int16) for x in (a, b))
    return multiply_add(accumulator.view(np.int32), a, b).view(np.float32)


def _accumulate_outer_product(
    accumulators: Accumulators,
    load_scalar: Callable[[int], Vector],
    load_vector: Callable[[int], Vector],
    has_pairs: bool,
) -> None:
    """Add the product of each row's scalar and each column's vector. The shorter side stays in registers."""
    rows = range(len(accumulators))
    columns = range(len(accumulators[0]))
    is_tall = len(rows) >= len(columns)
    resident = [load_vector(column) for column in columns] if is_tall else [load_scalar(row) for row in rows]
    for outer in rows if is_tall else columns:
        operand = load_scalar(outer) if is_tall else load_vector(outer)
        for inner, other in enumerate(resident):
            accumulator = accumulators[outer][inner] if is_tall else accumulators[inner][outer]
            accumulator.value = _multiply_add(accumulator.value, operand, other, has_pairs)


def _store_accumulators(accumulators: Accumulators, address: Vector, row_stride: Offset) -> None:
    fn = address.fn
    for row, registers in enumerate(accumulators):
        for column, register in enumerate(registers):
            fn.store(address, register.value, offset=row * row_stride + column * fn.isa.lanes * FLOAT_BYTES)


def _multiply_value_block(
    tile: Tile,
    first_row: Offset,
    row_count: int,
    first_feature: Offset,
    register_count: int,
    keys: tuple[Vector, Vector],
    prepare_row: Callable[[Vector], Callable[[int], Vector]],
    has_pairs: bool = False,
) -> None:
    """Add the probabilities of the range `keys` times their values to a microkernel's part of the results.

    `prepare_row(key)` returns the function that loads each register of that key's values. With `has_pairs`,
    `keys` and `key` count pairs of keys.
    """
    fn = tile.results.fn
    lanes = fn.isa.lanes
    results = tile.results + (first_row * tile.result_stride + first_feature * FLOAT_BYTES)
    score_rows = [tile.scores + (first_row + row) * tile.score_stride for row in range(row_count)]

    def load_result(row: int, column: int) -> Vector:
        offset = row * tile.result_stride + column * lanes * FLOAT_BYTES
        return fn.load(results, np.float32, lanes, offset=offset)

    accumulators = _make_accumulators(fn, row_count, register_count, load_result)
    with fn.for_range(*keys) as key:
        _accumulate_outer_product(
            accumulators,
            lambda row: fn.load(score_rows[row], np.float32, offset=key * FLOAT_BYTES),
            prepare_row(key),
            has_pairs,
        )
    _store_accumulators(accumulators, results, tile.result_stride)


class PackedHead:
    """A head's keys as panels of [feature, key], and its values as panels of [key, feature], at `scratch`.

    Both have `padded_key_count` keys. `has_finite_values` is false if a value is infinite or NaN.
    """

    def __init__(
        self,
        tiling: Tiling,
        keys: MatrixReader,
        values: MatrixReader,
        key_count: Vector,
        padded_key_count: Vector,
        scratch: Vector,
    ) -> None:
        self._fn = scratch.fn
        self._tiling = tiling
        self._head_size = keys.format.feature_count
        self._value_size = values.format.feature_count
        self._key_nr = tiling.key_registers * self._fn.isa.lanes
        self._value_nr = tiling.value_registers * self._fn.isa.lanes
        self._keys = scratch
        self._values = scratch + padded_key_count * (self._head_size * FLOAT_BYTES)
        self._value_stride = padded_key_count * FLOAT_BYTES
        """The bytes per feature: a panel begins at its first feature times this."""
        self._pack_keys(keys, key_count, padded_key_count)
        self.has_finite_values = self._pack_values(values, key_count)

    def _pack_keys(self, keys: MatrixReader, key_count: Vector, padded_key_count: Vector) -> None:
        fn = self._fn
        lanes = fn.isa.lanes
        nr = self._key_nr
        with fn.for_range(0, padded_key_count, lanes) as key:
            rows = [keys.address + (key + i).min(key_count - 1) * keys.row_stride for i in range(lanes)]
            panel = self._keys + ((key & -nr) * self._head_size + (key & nr - 1)) * FLOAT_BYTES
            for feature, count in emit_chunk_loop(fn, self._head_size, TRANSPOSED_FEATURES):
                for index, vector in enumerate(keys.load_transposed(rows.__getitem__, feature, count)):
                    fn.store(panel, vector, offset=(feature + index) * (nr * FLOAT_BYTES))

    def _pack_values(self, values: MatrixReader, key_count: Vector) -> Vector:
        """Pack `values`, and return whether all of them are finite."""
        fn = self._fn
        lanes = fn.isa.lanes
        nr = self._value_nr
        zero = fn.make_constant(0, np.float32, lanes)
        difference_bits = fn.make_variable(zero.view(np.int32))  # x - x is +0 exactly if x is finite.
        step = 2 if self._tiling.pairs_keys else 1
        with fn.for_range(0, key_count, step) as key:
            # After an odd count, the last key is repeated. Its second probability is 0.
            rows = [values.address + (key + i).min(key_count - 1) * values.row_stride for i in range(step)]
            for feature, count in emit_chunk_loop(fn, self._value_size, nr):
                target = self._values + feature * self._value_stride + key * (nr * FLOAT_BYTES // step)
                for start in range(0, nr, lanes):
                    vector = zero
                    if start < count:
                        length = min(lanes, count - start)
                        vector, *paired = (values.load_features(row, feature + start, length) for row in rows)
                        if paired:
                            order = [lane + half for lane in range(lanes) for half in (0, lanes)]
                            vector = vector.shuffle_lanes(order, *paired)
                        else:
                            difference_bits.value = difference_bits.value | (vector - vector).view(np.int32)
                    fn.store(target, vector, offset=start * FLOAT_BYTES)
        return ~fn.reduce_any(difference_bits.value != 0)

    def compute_scores(self, tile: Tile, start: Vector, stop: Vector) -> None:
        """Write the scores of the keys [start, stop), rounded up to whole panels."""
        fn = self._fn
        lanes = fn.isa.lanes
        nr = self._key_nr
        with fn.for_range(start, stop, nr) as key, fn.for_range(0, tile.row_count, self._tiling.mr) as row:
            panel = self._keys + key * (self._head_size * FLOAT_BYTES)
            queries = tile.queries + row * tile.query_stride
            accumulators = _make_accumulators(fn, self._tiling.mr, self._tiling.key_registers)
            with fn.for_range(0, self._head_size * FLOAT_BYTES, FLOAT_BYTES) as offset:
                _accumulate_outer_product(
                    accumulators,
                    lambda i: fn.load(queries, np.float32, offset=offset + i * tile.query_stride),
                    lambda i: fn.load(panel, np.float32, lanes, offset=offset * nr + i * lanes * FLOAT_BYTES),
                    self._tiling.pairs_features,
                )
            scores = tile.scores + row * tile.score_stride + key * FLOAT_BYTES
            _store_accumulators(accumulators, scores, tile.score_stride)

    def accumulate_results(self, tile: Tile, start: Vector, stop: Vector) -> None:
        """Add the probabilities of the keys [start, stop) times their values to the results."""
        fn = self._fn
        lanes = fn.isa.lanes
        tiling = self._tiling
        if tiling.pairs_keys:
            start = start >> 1
            stop = stop + 1 >> 1
        with (
            fn.for_range(start, stop, _PACKED_BLOCK_KEYS) as block,
            fn.for_range(0, self._value_size, self._value_nr) as feature,
            fn.for_range(0, tile.row_count, tiling.mr) as row,
        ):
            panel = self._values + feature * self._value_stride

            def prepare_row(key: Vector) -> Callable[[int], Vector]:
                offset = key * (self._value_nr * FLOAT_BYTES)
                return lambda i: fn.load(panel, np.float32, lanes, offset=offset + i * lanes * FLOAT_BYTES)

            keys = (block, stop.min(block + _PACKED_BLOCK_KEYS))
            _multiply_value_block(
                tile, row, tiling.mr, feature, tiling.value_registers, keys, prepare_row, tiling.pairs_keys
            )


class StreamedHead:
    """A head's keys and values in their own memory. Keys are transposed in registers."""

    def __init__(self, tiling: Tiling, keys: MatrixReader, values: MatrixReader) -> None:
        self._fn = keys.address.fn
        self._tiling = tiling
        self._keys = keys
        self._values = values

    def compute_scores(self, tile: Tile, start: Vector, stop: Vector) -> None:
        """Write the scores of the keys [start, stop), rounded up to whole panels."""
        fn = self._fn
        nr = self._tiling.key_registers * fn.isa.lanes
        row_stride = self._keys.row_stride
        with fn.for_range(start, stop, nr) as key:
            key_count = (stop - key).min(nr)
            block = self._keys.emit_block_address(key, key + key_count)
            for is_full in fn.if_else(key_count == nr, likely=True):
                indices = [i if is_full else (key_count - 1).min(i) for i in range(nr)]
                self._multiply_key_block(tile, key, block, [index * row_stride for index in indices])

    def _multiply_key_block(self, tile: Tile, key: Vector, block: Vector, offsets: Sequence[Offset]) -> None:
        """Write the scores of the keys from `key` on, whose rows are at `offsets` from `block`."""
        fn = self._fn
        lanes = fn.isa.lanes
        matrix_format = self._keys.format
        accumulators = _make_accumulators(fn, self._tiling.mr, self._tiling.key_registers)
        bytes_per_feature = len(offsets) * matrix_format.dtype.itemsize
        for feature, count in emit_chunk_loop(fn, matrix_format.feature_count, TRANSPOSED_FEATURES):
            if matrix_format.row_stride == matrix_format.row_bytes:
                _prefetch_bytes(block + feature * bytes_per_feature, count * bytes_per_feature)
            queries = tile.queries + feature * FLOAT_BYTES
            for column in range(self._tiling.key_registers):
                rows = [block + offset for offset in offsets[column * lanes :][:lanes]]
                for index, vector in enumerate(self._keys.load_transposed(rows.__getitem__, feature, count)):
                    for row, registers in enumerate(accumulators):
                        query = fn.load(
                            queries, np.float32, offset=row * tile.query_stride + index * FLOAT_BYTES
                        )
                        registers[column].value = fused_multiply_add(query, vector, registers[column].value)
        _store_accumulators(accumulators, tile.scores + key * FLOAT_BYTES, tile.score_stride)

    def accumulate_results(self, tile: Tile, start: Vector, stop: Vector) -> None:
        """Add the probabilities of the keys [start, stop) times their values to the results."""
        fn = self._fn
        nr = self._tiling.value_registers * fn.isa.lanes
        with fn.for_range(start, stop, _STREAMED_BLOCK_KEYS) as key:
            keys = (key, stop.min(key + _STREAMED_BLOCK_KEYS))
            block = self._values.emit_block_address(*keys)
            for feature, count in emit_chunk_loop(fn, self._values.format.feature_count, nr):
                self._multiply_value_columns(tile, keys, block, feature, count)

    def _multiply_value_columns(
        self, tile: Tile, keys: tuple[Vector, Vector], block: Vector, feature: Offset, count: int
    ) -> None:
        """Accumulate `count` features from `feature` on, for the range `keys`, whose rows are at `block`."""
        lanes = self._fn.isa.lanes
        values = self._values
        itemsize = values.format.dtype.itemsize

        def prepare_row(key: Vector) -> Callable[[int], Vector]:
            row = block + (key - keys[0]) * values.row_stride
            if values.format.row_stride == values.format.row_bytes:
                _prefetch_bytes(row + feature * itemsize, count * itemsize)
            return lambda i: values.load_features(row, feature + i * lanes, min(lanes, count - i * lanes))

        _multiply_value_block(tile, 0, self._tiling.mr, feature, ceil_divide(count, lanes), keys, prepare_row)


def _prefetch_bytes(address: Vector, byte_count: int) -> None:
    """Prefetch the `byte_count` bytes that lie `_PREFETCH_BYTES` after `address`."""
    for offset in range(0, byte_count, LINE_BYTES):
        address.fn.emit_prefetch(address, _PREFETCH_BYTES + offset, level=1)
