"""Plan where a GEMM's activations are packed: by each thread for its own block, or all in advance."""

from collections.abc import Callable
from typing import NamedTuple

from qrun.compiler.codegen.launch import Launch, Subroutine
from qrun.compiler.codegen.row_offsets import MAX_BLOCK_ROWS
from qrun.compiler.ir.layout import Address, Buffer
from qrun.compiler.ir.symbolic_shapes import IntLike, ceil_divide
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.vector import Vector


class RowPacking[Int = Vector, Call = Callable[..., None]](NamedTuple):
    """`pack_rows(source, first_row, row_count, target)` packs each `mr` rows to `tile_stride` bytes."""

    pack_rows: Call
    mr: Int
    tile_stride: Int


class _PackingArguments[Int = Vector, Pointer = Vector, Call = Callable[..., None]](NamedTuple):
    """A work item packs one tile of the `row_count` rows at `source` to `records`."""

    packing: RowPacking[Int, Call]
    source: Pointer
    row_count: Int
    records: Pointer


class _LookupArguments[Int = Vector, Pointer = Vector](NamedTuple):
    records: Pointer
    mr: Int
    tile_stride: Int


class _BlockPackingArguments[Int = Vector, Pointer = Vector, Call = Callable[..., None]](NamedTuple):
    """Each thread packs its block to its own `thread_stride` bytes of `records`."""

    pack_rows: Call
    records: Pointer
    thread_stride: Int


def plan_packing_in_advance(
    packing: RowPacking[IntLike, Subroutine], source: Address, row_count: IntLike, cycles_per_tile: IntLike
) -> tuple[Launch, Subroutine]:
    """Return the launch that packs the `row_count` rows at `source`, and `StripFunctions.prepare`."""
    tile_count = ceil_divide(row_count, packing.mr)
    records = Address(Buffer("arena", tile_count * packing.tile_stride))
    launch = Launch(
        emit=emit_packing,
        item_count=tile_count,
        cycles=tile_count * cycles_per_tile,
        arguments=_PackingArguments(packing, source, row_count, records),
    )
    return launch, Subroutine(emit_block_lookup, _LookupArguments(records, packing.mr, packing.tile_stride))


def plan_packing_by_block(
    packing: RowPacking[IntLike, Subroutine], max_mc: int, thread_count: int
) -> Subroutine:
    """Return a `StripFunctions.prepare` that packs a block of up to `max_mc` rows."""
    thread_stride = max_mc // packing.mr * packing.tile_stride
    records = Address(Buffer("arena", thread_count * thread_stride))
    return Subroutine(emit_block_packing, _BlockPackingArguments(packing.pack_rows, records, thread_stride))


def emit_packing(fn: FunctionBuilder, arguments: _PackingArguments, begin: Vector, end: Vector) -> None:
    pack_rows, mr, tile_stride = arguments.packing
    stop_row = (end * mr).min(arguments.row_count)
    with fn.for_range(begin, end, divmod(fn.make_constant(MAX_BLOCK_ROWS), mr)[0]) as tile:
        first_row = tile * mr
        row_count = (stop_row - first_row).min(MAX_BLOCK_ROWS)
        pack_rows(arguments.source, first_row, row_count, arguments.records + tile * tile_stride)


def emit_block_lookup(
    fn: FunctionBuilder,
    arguments: _LookupArguments,
    state: Vector,
    activations: Vector,
    first_row: Vector,
    row_count: Vector,
) -> None:
    """Emit `StripFunctions.prepare`, which records the address of a block that is already packed."""
    fn.store(state, arguments.records + divmod(first_row, arguments.mr)[0] * arguments.tile_stride)


def emit_block_packing(
    fn: FunctionBuilder,
    arguments: _BlockPackingArguments,
    state: Vector,
    activations: Vector,
    first_row: Vector,
    row_count: Vector,
) -> None:
    """Emit `StripFunctions.prepare`, which packs the block and records its address."""
    records = arguments.records + fn.thread_index * arguments.thread_stride
    arguments.pack_rows(activations, first_row, row_count, records)
    fn.store(state, records)
