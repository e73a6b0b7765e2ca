"""GEMM register tiles: MR rows of activations times one panel of NR weight columns.

A K step is one multiply-add per accumulator. It consumes 4 bytes of each operand: one float32, two int16 or
four 8-bit values. This module has what all tiles share, and the tile that accumulates in 32 bits directly.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from qrun.compiler.codegen.loops import emit_strided_loops
from qrun.compiler.ir.contractions import BlockFormat
from qrun.compiler.ir.layout import Loop
from qrun.compiler.ir.microkernels import LANE_BYTES, GemmMicrokernel, TileShape
from qrun.compiler.ir.symbolic_shapes import IntLike, SymInt
from qrun.compiler.packing.weights import CACHE_LINE_BYTES
from qrun.jit.function_builder import FunctionBuilder, Variable
from qrun.jit.intrinsics import dot_int8, dot_int16, fused_multiply_add, pin_to_register
from qrun.jit.vector import Vector

type Tile = list[list[Vector]]
"""The registers of each row of a tile."""


@dataclass(frozen=True, kw_only=True)
class TileConfig:
    """A `microkernel` with the choices of one launch that its code depends on.

    `mr_values` and `panel_registers` are as in `TileShape`. The main tile prefetches `prefetch_line_count`
    cache lines of the next panel in each iteration over K. Unless `unrolled_k_steps` is 1, it is the size of
    the innermost loop over K, which a direct tile unrolls. See `Gemm` for the other fields.
    """

    microkernel: GemmMicrokernel
    mr_values: tuple[int, ...]
    panel_registers: int
    prefetch_line_count: int
    block_format: BlockFormat | None = None
    skips_zeros: bool = False
    unrolled_k_steps: int = 1

    @property
    def accumulator_dtype(self) -> np.dtype:
        is_float = self.block_format or self.microkernel.weight_dtype == np.float32
        return np.dtype(np.float32 if is_float else np.int32)


class TileArguments[Int = Vector](NamedTuple):
    """A tile and its traversal of K. All strides are in bytes.

    `k_loops` have the activations' strides. The weights advance by `weight_stride` per iteration, which is a
    K step, a chunk or a quantization block.
    """

    config: TileConfig
    k_loops: tuple[Loop[Int], ...]
    weight_stride: Int


class Panel:
    """The weights at `address`. Its tiles together prefetch the panel at `next_address`.

    Each iteration over K advances the prefetched address by `prefetch_stride` bytes.
    """

    def __init__(self, address: Vector, next_address: Vector, prefetch_stride: Vector) -> None:
        self.address = address
        self._prefetch_address = address.fn.make_variable(next_address)
        self._prefetch_stride = prefetch_stride

    def emit_prefetch(self, line_count: int) -> None:
        """Emit the prefetches of one iteration over K."""
        for line in range(line_count):
            self.address.fn.emit_prefetch(self._prefetch_address.value, CACHE_LINE_BYTES * line)
        if line_count:
            self._prefetch_address.value += self._prefetch_stride


def select_mr_values(shape: TileShape, row_count: IntLike) -> tuple[int, ...]:
    """Return the MR values of `shape`, or only `row_count` if that is a constant that fits one tile."""
    if not isinstance(row_count, SymInt) and row_count <= shape.mr_values[0]:
        return (row_count,)
    return shape.mr_values


def emit_tile_loops(
    fn: FunctionBuilder, mr_values: Sequence[int], row_count: Vector
) -> Iterator[tuple[Vector, int]]:
    """Emit a loop over tiles for each of `mr_values`, and yield the first row and the MR inside each loop.

    The last tile may extend past `row_count` by less than its MR.
    """
    next_row = fn.make_variable(0)
    for mr, next_mr in zip(mr_values, (*mr_values[1:], mr_values[-1]), strict=True):
        # A larger tile runs only while the smaller ones would cover as many rows.
        leftover_rows = max(mr - next_mr, next_mr) if mr > next_mr else 0
        with fn.while_loop(lambda: next_row.value < row_count - leftover_rows):  # noqa: B023
            first_row = next_row.value
            yield first_row, mr
            next_row.value = first_row + mr


def store_tile(fn: FunctionBuilder, address: Vector, tile: Tile) -> None:
    """Emit stores of the registers of `tile` to `address`, in row-major order."""
    for index, register in enumerate(register for row in tile for register in row):
        fn.store(address, register, offset=index * LANE_BYTES * fn.isa.lanes)


def multiply_add(accumulator: Vector, a: Vector, b: Vector) -> Vector:
    """Emit one K step: add to each lane of `accumulator` the dot product of its 4 bytes of `a` and `b`."""
    if b.dtype == np.float32:
        return fused_multiply_add(a, b, accumulator)
    return dot_int16(accumulator, a, b) if b.dtype == np.int16 else dot_int8(accumulator, a, b)


def load_broadcast(address: Vector, offset: Vector | int, dtype: npt.DTypeLike) -> Vector:
    """Load 4 bytes into every 32-bit lane of a register, and return it viewed as `dtype`."""
    fn = address.fn
    value = fn.load(address, np.float32 if dtype == np.float32 else np.int32, offset=offset)
    return value.splat(fn.isa.lanes).view(dtype)


def load_panel_row(
    config: TileConfig, address: Vector, row: Vector | int, dtype: npt.DTypeLike
) -> list[Vector]:
    """Load the registers of `row` of the packed panel at `address`. A row has 4 bytes for each column."""
    fn = address.fn
    register_bytes = LANE_BYTES * fn.isa.lanes
    lanes = register_bytes // np.dtype(dtype).itemsize
    return [
        fn.load(address, dtype, lanes, offset=(row * config.panel_registers + index) * register_bytes)
        for index in range(config.panel_registers)
    ]


def create_accumulators(config: TileConfig, initial_by_row: Sequence[Vector]) -> list[list[Variable]]:
    """Return the accumulators of a tile, in which each row starts at its element of `initial_by_row`."""
    return [[x.fn.make_variable(x) for _ in range(config.panel_registers)] for x in initial_by_row]


def assign_row(accumulators: list[list[Variable]], row: int, values: Iterable[Vector]) -> None:
    """Emit `values` one by one into `row` of `accumulators`, each of which keeps a register of its own."""
    for column, (accumulator, value) in enumerate(zip(accumulators[row], values, strict=True)):
        accumulator.value = pin_to_register(value, row * len(accumulators[row]) + column)


def read_accumulators(accumulators: list[list[Variable]]) -> Tile:
    return [[accumulator.value for accumulator in row] for row in accumulators]


def emit_direct_tile(
    fn: FunctionBuilder, arguments: TileArguments, row_addresses: Sequence[Vector], panel: Panel
) -> Tile:
    """Emit the K loops of a float32, int16 or 8-bit tile whose products accumulate in 32 bits."""
    config = arguments.config
    zero = fn.make_constant(0, config.accumulator_dtype, fn.isa.lanes)
    accumulators = create_accumulators(config, [zero] * len(row_addresses))
    weight_address = fn.make_variable(panel.address)
    *outer_loops, inner_loop = arguments.k_loops
    step_count = config.unrolled_k_steps
    with emit_strided_loops(fn, arguments.k_loops if step_count == 1 else outer_loops) as first_offset:
        for step in range(step_count):
            k_offset = first_offset + step * inner_loop.strides[0]
            panel.emit_prefetch(config.prefetch_line_count)
            weights = load_panel_row(config, weight_address.value, 0, config.microkernel.weight_dtype)
            for row, address in enumerate(row_addresses):
                a = load_broadcast(address, k_offset, config.microkernel.activation_dtype)
                totals = (
                    multiply_add(x.value, a, b) for x, b in zip(accumulators[row], weights, strict=True)
                )
                assign_row(accumulators, row, totals)
            weight_address.value += arguments.weight_stride
    return read_accumulators(accumulators)
