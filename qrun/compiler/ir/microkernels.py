"""The GEMM microkernels of each instruction set, as data. `qrun.compiler.codegen` emits their loops."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from qrun.compiler.ir.symbolic_shapes import IntLike, SymInt, ceil_divide
from qrun.jit.isa import Isa

LANE_BYTES = 4
"""The size of an accumulator. One K step consumes this many bytes of each operand per accumulator."""
CHUNK_K_STEPS = 4
CHUNK_BYTES = CHUNK_K_STEPS * LANE_BYTES
"""A bounded microkernel has one norm for each chunk of this many elements of K."""
PACKING_LOAD_BYTES = 32
"""The bounded and sparse microkernels load this many activations at a time to pack them."""
SPARSE_NR = 64
"""The columns of a sparse microkernel's panel, whose weights for one element of K fill a cache line."""


@dataclass(frozen=True)
class TileShape:
    """A register tile whose rows have `panel_registers` accumulator registers each.

    `mr_values` has the rows of the main tile, then of the tiles for the remaining rows. `relative_cost` is
    the time per column: a narrow tile needs more loads per multiply-add.
    """

    panel_registers: int
    mr_values: tuple[int, ...]
    relative_cost: float = 1.0


@dataclass(frozen=True, kw_only=True)
class GemmMicrokernel:
    """Multiplies activations of `activation_dtype` by packed weights of `weight_dtype`.

    If `is_bounded`, it accumulates in int16 for as long as the operands' norms prove that exact: see
    `qrun.compiler.codegen.bounded_tile`. If `is_sparse`, it multiplies only the nonzero activations: see
    `qrun.compiler.codegen.sparse_tile`.
    """

    activation_dtype: np.dtype
    weight_dtype: np.dtype
    tile_shapes: tuple[TileShape, ...]
    is_bounded: bool = False
    is_sparse: bool = False

    @property
    def subtracts_zero_point(self) -> bool:
        """Whether the activations' zero point is an operand, which is subtracted while they are packed."""
        return self.is_bounded and self.activation_dtype == np.int8

    def select_tile_shape(self, isa: Isa, column_count: IntLike, is_single_row: bool = False) -> TileShape:
        """Return the tile shape that covers `column_count` columns at the lowest cost."""
        allows_one_row = is_single_row or self.is_sparse
        shapes = [shape for shape in self.tile_shapes if allows_one_row or shape.mr_values != (1,)]
        if isinstance(column_count, SymInt):
            return min(shapes, key=lambda shape: abs(shape.panel_registers - 2))

        def estimate_cost(shape: TileShape) -> float:
            panel_count = ceil_divide(column_count, shape.panel_registers * isa.lanes)
            return panel_count * shape.panel_registers * shape.relative_cost

        return min(shapes, key=estimate_cost)


@dataclass(frozen=True, kw_only=True)
class MicrokernelTable:
    """The microkernels of one instruction set. Without `int8`, 8-bit operands are widened for `int16`.

    `centered_int8` replaces a bounded `int8` if the activations have a zero point, and `sparse_int8` if
    most of them are expected to be 0. `block_int4` and `block_int8` multiply block-quantized weights.
    """

    float32: GemmMicrokernel
    int16: GemmMicrokernel
    int8: GemmMicrokernel | None
    centered_int8: GemmMicrokernel | None = None
    sparse_int8: GemmMicrokernel | None = None
    block_int4: GemmMicrokernel
    block_int8: GemmMicrokernel


def _define_microkernel(
    activation_dtype: npt.DTypeLike, weight_dtype: npt.DTypeLike, *shapes: TileShape, **kinds: bool
) -> GemmMicrokernel:
    return GemmMicrokernel(
        activation_dtype=np.dtype(activation_dtype),
        weight_dtype=np.dtype(weight_dtype),
        tile_shapes=shapes,
        **kinds,
    )


def _define_table(
    shapes: tuple[TileShape, ...], block_shape: TileShape, dot_product_dtype: npt.DTypeLike | None = None
) -> MicrokernelTable:
    """Return a table without bounded microkernels. An 8-bit dot product takes `dot_product_dtype`."""
    return MicrokernelTable(
        float32=_define_microkernel(np.float32, np.float32, *shapes),
        int16=_define_microkernel(np.int16, np.int16, *shapes),
        int8=_define_microkernel(dot_product_dtype, np.int8, *shapes) if dot_product_dtype else None,
        block_int4=_define_microkernel(np.int8, np.uint8, block_shape),
        block_int8=_define_microkernel(
            np.int8 if dot_product_dtype == np.uint8 else np.int16, np.uint8, block_shape
        ),
    )


# A tile's accumulators fit the register file next to one row of weights, the activations and a temporary.
# MR is at most 8, because each row also needs a general-purpose register for its address.
_SHAPES_32_REGISTERS = (
    TileShape(4, (6, 2)),
    TileShape(3, (8, 2), 1.01),
    TileShape(2, (8, 4), 1.06),
    TileShape(1, (8, 4), 1.3),
)
# A single row needs a wide tile, whose independent sums hide the latency of a multiply-add.
_SHAPES_16_REGISTERS = (TileShape(2, (6, 3)), TileShape(1, (8, 4), 1.3), TileShape(8, (1,), 0.5))
_BLOCK_SHAPE_32_REGISTERS = TileShape(2, (6, 2))
_BLOCK_SHAPE_16_REGISTERS = TileShape(2, (6, 2, 1))
BOUNDED_SHAPE = TileShape(2, (6, 4, 2))

_MICROKERNELS_BY_ISA = {
    "avx512vnni": _define_table(_SHAPES_32_REGISTERS, _BLOCK_SHAPE_32_REGISTERS, np.uint8),
    "avxvnni": _define_table(_SHAPES_16_REGISTERS, TileShape(1, (6, 3)), np.uint8),
    "avx2": MicrokernelTable(
        float32=_define_microkernel(np.float32, np.float32, *_SHAPES_16_REGISTERS),
        int16=_define_microkernel(np.int16, np.int16, *_SHAPES_16_REGISTERS),
        int8=_define_microkernel(np.uint8, np.int8, BOUNDED_SHAPE, is_bounded=True),
        centered_int8=_define_microkernel(np.int8, np.uint8, BOUNDED_SHAPE, is_bounded=True),
        sparse_int8=_define_microkernel(np.uint8, np.int8, TileShape(SPARSE_NR // 8, (1,)), is_sparse=True),
        block_int4=_define_microkernel(np.int8, np.uint8, _BLOCK_SHAPE_16_REGISTERS),
        block_int8=_define_microkernel(np.int16, np.uint8, _BLOCK_SHAPE_16_REGISTERS),
    ),
    "neon-dot": _define_table(_SHAPES_32_REGISTERS, _BLOCK_SHAPE_32_REGISTERS, np.int8),
    "neon": _define_table(_SHAPES_32_REGISTERS, _BLOCK_SHAPE_32_REGISTERS),
    "portable": _define_table(_SHAPES_16_REGISTERS, TileShape(1, (6, 3))),
}


def get_microkernels(isa: Isa) -> MicrokernelTable:
    return _MICROKERNELS_BY_ISA[isa.name]
