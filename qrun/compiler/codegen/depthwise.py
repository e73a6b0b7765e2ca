"""The loop nest of a depthwise convolution, vectorized along the channels and tiled along the width."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qrun.compiler.codegen.fused_expression import Epilogue, EpilogueEmitter, emit_offset
from qrun.compiler.codegen.gemm_microkernel import multiply_add
from qrun.compiler.codegen.launch import Launch, LaunchSpec
from qrun.compiler.codegen.loops import emit_full_and_tail, emit_item_loop, may_have_tail
from qrun.compiler.ir.contractions import Depthwise
from qrun.compiler.ir.layout import Address, Layout, make_axis_loops, make_unit_loop
from qrun.compiler.ir.microkernels import LANE_BYTES
from qrun.compiler.ir.symbolic_shapes import IntLike, SymInt, ceil_divide
from qrun.jit.function_builder import FunctionBuilder, Variable
from qrun.jit.intrinsics import pin_to_register
from qrun.jit.isa import Isa
from qrun.jit.vector import Vector, concatenate_vectors

_MAX_TILE_WIDTH = 8
"""Each output pixel of a tile needs an accumulator register, next to one row of filter taps."""
_MAX_PANEL_REGISTERS = 4
"""Four registers of accumulators fill one register of 8-bit results in the epilogue."""
_MAX_UNROLLED_TAPS = 64
_MAX_SEGMENT_TAPS = 7
"""A larger filter loops over its rows, and over segments of a row whose weights fit the registers."""


@dataclass(frozen=True, kw_only=True)
class DepthwiseMicrokernel:
    """Computes `tile_width` adjacent output pixels, which share the loads of their input columns.

    `stride` and `dilation` are along the width. The epilogue runs on panels of `panel_registers` registers of
    channels, the last of which may be partial if `has_channel_tail`.
    """

    kernel_shape: tuple[int, int]
    stride: int
    dilation: int
    tile_width: int
    panel_registers: int
    has_channel_tail: bool
    weight_dtype: np.dtype


class DepthwiseArguments[Int = Vector, Pointer = Vector](NamedTuple):
    """A work item is one panel of channels in one output row: `item_shape` is (images, rows, panels).

    The strides of `x` are in bytes: per image and per output row, per filter row, and per input pixel.
    """

    microkernel: DepthwiseMicrokernel
    item_shape: tuple[Int, Int, Int]
    output_width: Int
    channel_count: Int
    x: Pointer
    x_outer_strides: tuple[Int, Int]
    x_filter_row_stride: Int
    x_pixel_stride: Int
    weights: Pointer
    epilogue: Epilogue[Int, Pointer]


def _select_even_tile_size(size: int, max_tile_size: int) -> int:
    """Return the smallest tile size that covers `size` with as few tiles as `max_tile_size` does."""
    return ceil_divide(size, ceil_divide(size, max_tile_size))


def plan_depthwise(
    isa: Isa, spec: LaunchSpec, depthwise: Depthwise, operands: Sequence[Layout], dtypes: Sequence[np.dtype]
) -> Launch:
    """Return the launch for `depthwise` on `operands` of `dtypes`, with `spec` as its epilogue."""
    x, weights = operands
    loops = make_axis_loops(range(len(spec.shape)), spec.shape, spec.layouts)
    if len(loops) == 3:  # A 1-D convolution has height 1.
        loops.insert(2, make_unit_loop(len(spec.layouts)))
    image_loop, channel_loop, height_loop, width_loop = loops
    if isinstance(width_loop.size, SymInt):
        tile_width = _MAX_TILE_WIDTH if width_loop.size >= _MAX_TILE_WIDTH else 1
    else:
        tile_width = _select_even_tile_size(width_loop.size, _MAX_TILE_WIDTH)
    channel_count = int(channel_loop.size)
    channel_registers = ceil_divide(channel_count, isa.lanes)
    panel_registers = _select_even_tile_size(channel_registers, _MAX_PANEL_REGISTERS)
    if panel_registers == 3 and not isa.has_mask_registers:
        panel_registers = 4
    x_row_stride = x.strides[-2]
    arguments: DepthwiseArguments[IntLike, Address] = DepthwiseArguments(
        microkernel=DepthwiseMicrokernel(
            kernel_shape=depthwise.kernel_shape,
            stride=depthwise.strides[1],
            dilation=depthwise.dilations[1],
            tile_width=tile_width,
            panel_registers=panel_registers,
            has_channel_tail=may_have_tail(channel_count, panel_registers * isa.lanes),
            weight_dtype=dtypes[1],
        ),
        item_shape=(image_loop.size, height_loop.size, ceil_divide(channel_registers, panel_registers)),
        output_width=width_loop.size,
        channel_count=channel_count,
        x=x.address,
        x_outer_strides=(x.strides[0], x_row_stride * depthwise.strides[0]),
        x_filter_row_stride=x_row_stride * depthwise.dilations[0],
        x_pixel_stride=x.strides[-1],
        weights=weights.address,
        epilogue=spec.plan_epilogue(channel_loop, [image_loop, height_loop, width_loop]),
    )
    cycles_per_vector = math.prod(depthwise.kernel_shape) // 3 + spec.cycles_per_vector
    cycles = math.prod(spec.shape) * cycles_per_vector // isa.lanes
    return Launch(
        emit=emit_depthwise, item_count=math.prod(arguments.item_shape), cycles=cycles, arguments=arguments
    )


def emit_depthwise(fn: FunctionBuilder, arguments: DepthwiseArguments, begin: Vector, end: Vector) -> None:
    microkernel = arguments.microkernel
    epilogue = arguments.epilogue
    tile_width = microkernel.tile_width
    panel_lanes = microkernel.panel_registers * fn.isa.lanes
    x_itemsize = 4 if microkernel.weight_dtype == np.float32 else 1
    emitter = EpilogueEmitter(fn, epilogue, panel_lanes)
    tile_buffer = fn.allocate_stack(tile_width * panel_lanes * LANE_BYTES)
    with emit_item_loop(fn, arguments.item_shape, begin, end) as (image, row, panel):
        first_channel = panel * panel_lanes
        remaining_channels = arguments.channel_count - first_channel
        with fn.for_range(0, arguments.output_width, tile_width) as tile_start:
            first_pixel = tile_start.min(
                arguments.output_width - tile_width
            )  # The last two tiles may overlap.
            x_tile = arguments.x + emit_offset([image, row], arguments.x_outer_strides)
            x_tile += first_pixel * microkernel.stride * arguments.x_pixel_stride
            with fn.for_range(0, remaining_channels.min(panel_lanes), fn.isa.lanes) as lane:
                x_channels = x_tile + (first_channel + lane) * x_itemsize
                accumulators = _emit_tile(fn, arguments, x_channels, first_channel + lane)
                for index, accumulator in enumerate(accumulators):
                    fn.store(tile_buffer, accumulator, offset=(lane + index * panel_lanes) * LANE_BYTES)
            for count in emit_full_and_tail(
                fn, remaining_channels, panel_lanes, microkernel.has_channel_tail
            ):
                hoisted = emitter.hoist_invariant_loads(epilogue, first_channel, count)
                with fn.hoist_invariants(), fn.for_range(0, tile_width) as pixel:
                    offset = pixel * (LANE_BYTES * panel_lanes)
                    accumulator = fn.load(tile_buffer, accumulators[0].dtype, panel_lanes, offset=offset)
                    emitter.emit_vector(
                        epilogue,
                        hoisted,
                        lambda access: emit_offset([image, row, first_pixel + pixel], access.row_strides),
                        first_channel,
                        count,
                        accumulator,
                    )
    emitter.emit_range_update()


def _emit_tile(
    fn: FunctionBuilder, arguments: DepthwiseArguments, x: Vector, channel: Vector
) -> list[Vector]:
    """Emit one register of channels, from `channel`, of the tile whose input starts at the address `x`.

    Return each pixel's accumulator. Taps are added row by row, left to right, which is the specified order
    of the float sum. A K step covers the `kr` filter rows whose weights fill one lane.
    """
    microkernel = arguments.microkernel
    lanes = fn.isa.lanes
    kernel_height, kernel_width = microkernel.kernel_shape
    kr = LANE_BYTES // microkernel.weight_dtype.itemsize
    k_step_count = ceil_divide(kernel_height, kr)
    weights = arguments.weights + channel * (LANE_BYTES * k_step_count * kernel_width)
    zero = fn.make_constant(0, np.float32 if kr == 1 else np.int32, lanes)
    accumulators = [fn.make_variable(zero) for _ in range(microkernel.tile_width)]
    is_unrolled = kernel_height * kernel_width <= _MAX_UNROLLED_TAPS
    segment_width = kernel_width if is_unrolled else _select_even_tile_size(kernel_width, _MAX_SEGMENT_TAPS)
    for k_step, row_count in _emit_segments(fn, kernel_height, kr, is_unrolled):
        rows = [x + (k_step * kr + row) * arguments.x_filter_row_stride for row in range(row_count)]
        for segment, tap_count in _emit_segments(fn, kernel_width, segment_width, is_unrolled):
            first_tap = segment * segment_width
            offset = first_tap * microkernel.dilation * arguments.x_pixel_stride
            segment_weights = weights + (k_step * kernel_width + first_tap) * (LANE_BYTES * lanes)
            _emit_taps(arguments, accumulators, [row + offset for row in rows], segment_weights, tap_count)
    return [accumulator.value for accumulator in accumulators]


def _emit_segments(
    fn: FunctionBuilder, size: int, segment_size: int, is_unrolled: bool
) -> Iterator[tuple[Vector | int, int]]:
    """Yield the index and the size of each segment of `size`. Unless `is_unrolled`, full ones form a loop."""
    full_count, remainder = divmod(size, segment_size)
    if is_unrolled or full_count < 2:
        yield from ((index, segment_size) for index in range(full_count))
    else:
        with fn.for_range(0, full_count) as index:
            yield index, segment_size
    if remainder:
        yield full_count, remainder


def _emit_taps(
    arguments: DepthwiseArguments,
    accumulators: list[Variable],
    row_addresses: list[Vector],
    weights: Vector,
    tap_count: int,
) -> None:
    """Emit one K step for `tap_count` adjacent taps, which share the loads of their input columns."""
    fn = weights.fn
    microkernel = arguments.microkernel
    lanes = fn.isa.lanes
    kr = LANE_BYTES // microkernel.weight_dtype.itemsize
    uses_by_input_column: dict[int, list[tuple[Variable, Vector]]] = {}
    for tap in range(tap_count):
        tap_weights = fn.load(weights, microkernel.weight_dtype, lanes * kr, offset=tap * LANE_BYTES * lanes)
        for pixel, accumulator in enumerate(accumulators):
            input_column = pixel * microkernel.stride + tap * microkernel.dilation
            uses_by_input_column.setdefault(input_column, []).insert(0, (accumulator, tap_weights))
    for input_column, uses in sorted(uses_by_input_column.items()):
        values = _load_interleaved_rows(fn, row_addresses, input_column * arguments.x_pixel_stride, kr)
        for accumulator, tap_weights in uses:
            accumulator.value = pin_to_register(multiply_add(accumulator.value, values, tap_weights))


def _load_interleaved_rows(
    fn: FunctionBuilder, row_addresses: list[Vector], offset: Vector, kr: int
) -> Vector:
    """Load one pixel from up to `kr` rows, interleaved so that each channel's values share a 32-bit lane."""
    lanes = fn.isa.lanes
    if kr == len(row_addresses) == 2 and fn.isa.uses_maddubs:
        # Broadcasts are plain loads, so this takes one blend and one shuffle within 128-bit blocks.
        first, second = (fn.load(address, offset=offset).splat(4) for address in row_addresses)
        both = pin_to_register(first.shuffle_lanes([0, 5, 2, 7], second).view(np.uint8))
        sources = [channel // 4 * 16 + row * 8 + channel for channel in range(lanes) for row in range(2)]
        indices = [index for source in sources for index in (source, both.lanes)]
        return both.shuffle_lanes(indices, fn.make_constant(0, np.uint8, both.lanes)).view(np.int16)
    rows = [
        fn.load(address, np.float32 if kr == 1 else np.uint8, lanes, offset=offset)
        for address in row_addresses
    ]
    if kr == 1:
        return rows[0]
    if len(rows) == 1:
        return rows[0].astype(np.int32).view(np.uint8 if kr == 4 else np.int16)
    # A missing row repeats the last one, and is multiplied by a weight of zero.
    interleaved = concatenate_vectors(rows).shuffle_lanes(
        [min(row, len(rows) - 1) * lanes + lane for lane in range(lanes) for row in range(kr)]
    )
    return interleaved if kr == 4 else interleaved.astype(np.int16)
