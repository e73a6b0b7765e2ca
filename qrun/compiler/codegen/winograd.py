"""Integer 3x3 convolution by Winograd's F(4x4, 3x3): 36 multiplications for 16 outputs instead of 144.

The weight transform is scaled to integers, so the loop computes 576 times each result, modulo 2**32. 576 is
9 * 64, and 9 has a modular inverse, so the result is recovered exactly if it fits 26 bits. `pack_winograd`
proves that from the weights. Transformed inputs stay within 100 * 255, which fits int16.

For each of the 36 positions of a transformed tile there is one GEMM: its rows are tiles, its K is the input
channels, and its columns are the filters.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qrun.compiler.codegen.fused_expression import Epilogue, EpilogueEmitter, emit_offset
from qrun.compiler.codegen.gemm_microkernel import (
    Panel,
    TileArguments,
    TileConfig,
    emit_direct_tile,
    emit_tile_loops,
    store_tile,
)
from qrun.compiler.codegen.launch import Launch, LaunchSpec
from qrun.compiler.codegen.loops import (
    emit_full_and_tail,
    emit_segment_loop,
    emit_unravel_index,
    may_have_tail,
)
from qrun.compiler.ir.contractions import Winograd
from qrun.compiler.ir.layout import Address, Buffer, Layout, Loop, make_axis_loops
from qrun.compiler.ir.microkernels import LANE_BYTES, get_microkernels
from qrun.compiler.ir.symbolic_shapes import IntLike, ceil_divide
from qrun.compiler.packing.weights import CACHE_LINE_BYTES, MAX_CACHED_WEIGHT_BYTES
from qrun.compiler.packing.winograd import (
    WINOGRAD_INPUT_TILE_SIZE,
    WINOGRAD_OUTPUT_TILE_SIZE,
    WINOGRAD_POSITION_COUNT,
)
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.isa import Isa
from qrun.jit.vector import Vector

_INVERSE_OF_NINE = pow(9, -1, 2**32)
_CACHED_BLOCK_TILES = 12
_STREAMING_BLOCK_TILES = 16
"""Tiles per block. A small block keeps its scratch memory in cache. A larger one reuses streamed weights."""


def _transform_input_1d(d: Sequence[Vector]) -> list[Vector]:
    """Emit Winograd's B^T d for six inputs. Terms are named for the interpolation points ±1 and ±2."""
    even_1 = d[4] - d[2] * 4
    odd_1 = d[3] - d[1] * 4
    even_2 = d[4] - d[2]
    odd_2 = (d[3] - d[1]) * 2
    return [
        (d[0] - d[2]) * 4 + even_2,
        even_1 + odd_1,
        even_1 - odd_1,
        even_2 + odd_2,
        even_2 - odd_2,
        d[5] - d[3] - odd_2 * 2,
    ]


def _transform_output_1d(m: Sequence[Vector]) -> list[Vector]:
    """Emit Winograd's A^T m for six products. Terms are named for the interpolation points ±1 and ±2."""
    even_1 = m[1] + m[2]
    odd_1 = m[1] - m[2]
    even_2 = m[3] + m[4]
    odd_2 = m[3] - m[4]
    return [m[0] + even_1 + even_2, odd_1 + odd_2 * 2, even_1 + even_2 * 4, odd_1 + odd_2 * 8 + m[5] * 4]


def _transform_2d(
    transform_1d: Callable[[Sequence[Vector]], list[Vector]], load_element: Callable[[int, int], Vector]
) -> Iterator[tuple[int, int, Vector]]:
    """Apply `transform_1d` to the columns of a 6x6 tile, then to its rows. Yield (row, column, value)."""
    indices = range(WINOGRAD_INPUT_TILE_SIZE)
    columns = [transform_1d([load_element(row, column) for row in indices]) for column in indices]
    for row, values in enumerate(zip(*columns, strict=True)):
        yield from ((row, column, value) for column, value in enumerate(transform_1d(values)))


class WinogradArguments[Int = Vector, Pointer = Vector](NamedTuple):
    """A work item is one panel of filters for one block of output tiles: `item_shape` is (blocks, panels).

    `tile_grid` is (images, tile rows, tile columns), and `last_tile_origin` is the (row, column) of the last
    tile's first pixel. All strides are in bytes, and `x_strides` is per (image, row, column).

    Each thread's scratch memory holds the transformed inputs [position, tile, channel], followed by the
    accumulators [position, tile, filter].
    """

    tile_arguments: TileArguments[Int]
    prefetch_stride: Int
    has_filter_tail: bool
    item_shape: tuple[Int, Int]
    tile_grid: tuple[Int, Int, Int]
    last_tile_origin: tuple[Int, Int]
    tiles_per_block: Int
    channel_count: Int
    filter_count: Int
    x: Pointer
    x_strides: tuple[Int, ...]
    weights: Pointer
    weight_position_stride: Int
    scratch: Pointer
    scratch_bytes_per_thread: Int
    input_tile_stride: Int
    input_position_stride: Int
    accumulator_position_stride: Int
    epilogue: Epilogue[Int, Pointer]


def _pad_position_stride(byte_count: IntLike) -> IntLike:
    """Return an odd number of cache lines above `byte_count`, which spreads positions over the cache sets."""
    two_lines = 2 * CACHE_LINE_BYTES
    return (byte_count + CACHE_LINE_BYTES - 1) // two_lines * two_lines + 3 * CACHE_LINE_BYTES


def plan_winograd(
    isa: Isa, spec: LaunchSpec, winograd: Winograd, operands: Sequence[Layout], dtypes: Sequence[np.dtype]
) -> Launch:
    """Return the launch for `winograd` on `operands` of `dtypes`, with `spec` as its epilogue."""
    x, weights = operands
    image_count, filter_count, height, width = spec.shape
    image_loop, filter_loop, height_loop, width_loop = make_axis_loops(range(4), spec.shape, spec.layouts)
    panel_count, _, k_step_count, _ = weights.shape
    tile_size = WINOGRAD_OUTPUT_TILE_SIZE
    tile_grid = (image_count, ceil_divide(height, tile_size), ceil_divide(width, tile_size))
    tile_count = math.prod(tile_grid)
    panel_registers = winograd.tile_shape.panel_registers
    nr = panel_registers * isa.lanes
    mr_values = winograd.tile_shape.mr_values
    mr = mr_values[0]
    if panel_count * weights.strides[0] < MAX_CACHED_WEIGHT_BYTES:
        tiles_per_block = _CACHED_BLOCK_TILES
    else:
        tiles_per_block = 3 * mr if mr == 6 else _STREAMING_BLOCK_TILES  # 16 would leave a partial MR of 6.
    microkernel_calls = ceil_divide(tiles_per_block, mr)
    panel_row_bytes = LANE_BYTES * nr
    input_tile_stride = ceil_divide(k_step_count, isa.lanes) * isa.lanes * LANE_BYTES
    input_position_stride = _pad_position_stride(microkernel_calls * mr * input_tile_stride)
    accumulator_position_stride = _pad_position_stride(microkernel_calls * mr * panel_row_bytes)
    scratch_bytes = WINOGRAD_POSITION_COUNT * (input_position_stride + accumulator_position_stride)
    arguments: WinogradArguments[IntLike, Address] = WinogradArguments(
        tile_arguments=TileArguments(
            config=TileConfig(
                microkernel=get_microkernels(isa).int16,
                mr_values=mr_values,
                panel_registers=panel_registers,
                prefetch_line_count=1,
            ),
            k_loops=(Loop(k_step_count, (LANE_BYTES,)),),
            weight_stride=panel_row_bytes,
        ),
        prefetch_stride=ceil_divide(panel_row_bytes, microkernel_calls),
        has_filter_tail=may_have_tail(filter_count, nr),
        item_shape=(ceil_divide(tile_count, tiles_per_block), panel_count),
        tile_grid=tile_grid,
        last_tile_origin=(height - tile_size, width - tile_size),
        tiles_per_block=tiles_per_block,
        channel_count=x.shape[1],
        filter_count=filter_count,
        x=x.address,
        x_strides=(x.strides[0], *x.strides[2:]),
        weights=weights.address,
        weight_position_stride=weights.strides[1],
        scratch=Address(Buffer("arena", scratch_bytes * winograd.thread_count)),
        scratch_bytes_per_thread=scratch_bytes,
        input_tile_stride=input_tile_stride,
        input_position_stride=input_position_stride,
        accumulator_position_stride=accumulator_position_stride,
        epilogue=spec.plan_epilogue(filter_loop, [image_loop, height_loop, width_loop]),
    )
    # The estimate assumes two multiply-adds per cycle, and that the transforms cost as much as 4 K steps.
    register_count = tile_count * panel_count * panel_registers * WINOGRAD_POSITION_COUNT
    return Launch(
        emit=emit_winograd,
        item_count=math.prod(arguments.item_shape),
        cycles=register_count * (k_step_count + 4) // 2,
        arguments=arguments,
    )


def emit_winograd(fn: FunctionBuilder, arguments: WinogradArguments, begin: Vector, end: Vector) -> None:
    epilogue = arguments.epilogue
    tile_size = WINOGRAD_OUTPUT_TILE_SIZE
    nr = arguments.tile_arguments.config.panel_registers * fn.isa.lanes
    row_bytes = LANE_BYTES * nr
    emitter = EpilogueEmitter(fn, epilogue, nr)
    output_tile = fn.allocate_stack(tile_size * tile_size * row_bytes)
    inputs = arguments.scratch + fn.thread_index * arguments.scratch_bytes_per_thread
    accumulators = inputs + WINOGRAD_POSITION_COUNT * arguments.input_position_stride
    with emit_segment_loop(fn, arguments.item_shape, begin, end) as (_, (block, first_panel), panel_count):
        first_tile = block * arguments.tiles_per_block
        tile_count = (math.prod(arguments.tile_grid) - first_tile).min(arguments.tiles_per_block)
        with fn.for_range(0, tile_count) as tile:
            x_tile = arguments.x + emit_offset(
                _emit_tile_origin(arguments, first_tile + tile), arguments.x_strides
            )
            with fn.for_range(0, arguments.channel_count, 2 * fn.isa.lanes) as channel:
                source = x_tile + channel
                target = inputs + tile * arguments.input_tile_stride + 2 * channel
                _emit_input_transform(fn, arguments, source, target)
        with fn.for_range(first_panel, first_panel + panel_count) as panel:
            _emit_position_gemms(fn, arguments, panel, tile_count, inputs, accumulators)
            with fn.for_range(0, tile_count) as tile:
                with fn.for_range(0, row_bytes, LANE_BYTES * fn.isa.lanes) as offset:
                    source = accumulators + tile * row_bytes + offset
                    _emit_output_transform(fn, arguments, source, output_tile + offset, row_bytes)
                image, top, left = _emit_tile_origin(arguments, first_tile + tile)
                first_filter = panel * nr
                for count in emit_full_and_tail(
                    fn, arguments.filter_count - first_filter, nr, arguments.has_filter_tail
                ):
                    hoisted = emitter.hoist_invariant_loads(epilogue, first_filter, count)
                    with (
                        fn.hoist_invariants(),
                        fn.for_range(0, tile_size) as row,
                        fn.for_range(0, tile_size) as column,
                    ):
                        pixel = fn.load(
                            output_tile, np.int32, nr, offset=(row * tile_size + column) * row_bytes
                        )
                        emitter.emit_vector(
                            epilogue,
                            hoisted,
                            lambda access: emit_offset([image, top + row, left + column], access.row_strides),
                            first_filter,
                            count,
                            pixel,
                        )
    emitter.emit_range_update()


def _emit_tile_origin(arguments: WinogradArguments, tile: Vector) -> list[Vector]:
    """Emit the (image, row, column) of the first pixel of `tile`. An axis's last two tiles may overlap."""
    image, *grid_indices = emit_unravel_index(tile, arguments.tile_grid)
    pairs = zip(grid_indices, arguments.last_tile_origin, strict=True)
    return [image, *((index * WINOGRAD_OUTPUT_TILE_SIZE).min(limit) for index, limit in pairs)]


def _emit_position_gemms(
    fn: FunctionBuilder,
    arguments: WinogradArguments,
    panel: Vector,
    tile_count: Vector,
    inputs: Vector,
    accumulators: Vector,
) -> None:
    """Emit each position's GEMM of the `tile_count` tiles at `inputs` with `panel` into `accumulators`."""
    row_bytes = LANE_BYTES * arguments.tile_arguments.config.panel_registers * fn.isa.lanes
    with fn.for_range(0, WINOGRAD_POSITION_COUNT) as position:
        weights = (
            arguments.weights
            + (panel * WINOGRAD_POSITION_COUNT + position) * arguments.weight_position_stride
        )
        source = inputs + position * arguments.input_position_stride
        target = accumulators + position * arguments.accumulator_position_stride
        position_panel = Panel(weights, weights + arguments.weight_position_stride, arguments.prefetch_stride)
        for first_row, mr in emit_tile_loops(fn, arguments.tile_arguments.config.mr_values, tile_count):
            row_addresses = [source + (first_row + row) * arguments.input_tile_stride for row in range(mr)]
            tile = emit_direct_tile(fn, arguments.tile_arguments, row_addresses, position_panel)
            store_tile(fn, target + first_row * row_bytes, tile)


def _emit_input_transform(
    fn: FunctionBuilder, arguments: WinogradArguments, source: Vector, target: Vector
) -> None:
    """Transform the uint8 6x6 tile at `source` into 36 int16 registers at `target`, one for each position."""
    _, row_stride, column_stride = arguments.x_strides

    def load_element(row: int, column: int) -> Vector:
        pixel = fn.load(source + row * row_stride, np.uint8, 2 * fn.isa.lanes, offset=column * column_stride)
        return pixel.astype(np.int16)

    for _, _, value in _transform_2d(_transform_input_1d, load_element):
        fn.store(target, value)
        target += arguments.input_position_stride


def _emit_output_transform(
    fn: FunctionBuilder, arguments: WinogradArguments, source: Vector, target: Vector, pixel_stride: int
) -> None:
    """Transform the 36 accumulator registers at `source` into a 4x4 tile at `target`, divided by 576."""
    position_stride = arguments.accumulator_position_stride

    def load_element(row: int, column: int) -> Vector:
        row_address = source + row * WINOGRAD_INPUT_TILE_SIZE * position_stride
        return fn.load(row_address, np.int32, fn.isa.lanes, offset=column * position_stride)

    for row, column, value in _transform_2d(_transform_output_1d, load_element):
        offset = (row * WINOGRAD_OUTPUT_TILE_SIZE + column) * pixel_stride
        fn.store(target, value * _INVERSE_OF_NINE >> 6, offset=offset)
