"""The AVX2 loop nest for one row of uint8 activations times the packed weights of a bounded microkernel.

Such a product reads each weight once, so its speed is that of the memory. It therefore reads `STREAM_COUNT`
distant panels in turn.

A K step with a pair that could saturate `vpmaddubsw` is split: the row keeps the two lowest bits of its
values, and a list of extra steps gets the other bits.
"""

import operator
from typing import NamedTuple

import numpy as np

from qrun.compiler.codegen.activation_packing import MAX_CENTERED_PAIR_SUM, MAX_UNSIGNED_PAIR_SUM
from qrun.compiler.codegen.gemm_microkernel import load_broadcast, store_tile
from qrun.compiler.codegen.launch import Launch
from qrun.compiler.codegen.loop_nest import LoopNestSpec, Scratch, emit_scratch_address
from qrun.compiler.ir.layout import Address
from qrun.compiler.ir.microkernels import BOUNDED_SHAPE, CHUNK_BYTES, CHUNK_K_STEPS, LANE_BYTES
from qrun.compiler.ir.symbolic_shapes import IntLike, ceil_divide
from qrun.compiler.packing.weights import MAX_CACHED_WEIGHT_BYTES, STREAM_COUNT
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.intrinsics import (
    dot_int16,
    dot_pairs_saturating,
    pack_mask_bits,
    pin_to_register,
    sum_int16_pairs,
)
from qrun.jit.vector import Vector

_EXTRA_STEP_BYTES = 8
"""An extra step has four values, and the int32 offset of their weights in a panel."""
_LOW_BIT_COUNT = 2
"""Without these bits, a centered value is within ±64, so that every pair is safe."""
_PREFETCH_DISTANCE_BYTES = 256
_CYCLES_PER_CHUNK = 10


class GemvArguments[Int = Vector, Pointer = Vector](NamedTuple):
    """Work item `i` has the panels `i + stream * stream_length`, up to `last_panel`.

    With a `zero_point`, the weights are stored plus 128. The last panel holds the last columns, from
    `last_column` on.
    """

    is_streamed: bool
    row: Pointer
    zero_point: Pointer | None
    chunk_count: Int
    steps: Scratch[Int, Pointer]
    weights: Pointer
    panel_stride: Int
    stream_length: Int
    last_panel: Int
    last_column: Int
    result: Pointer


def plan_gemv(spec: LoopNestSpec) -> Launch:
    """Return the launch for a contiguous row [K], its packed weights, and any scalar zero point."""
    row, weights, *zero_points = spec.operands
    (result,) = spec.results
    panel_count = weights.shape[0]
    chunk_count = ceil_divide(row.shape[0], CHUNK_BYTES)
    stream_length = ceil_divide(panel_count, STREAM_COUNT)
    arguments: GemvArguments[IntLike, Address] = GemvArguments(
        is_streamed=panel_count * weights.strides[0] > MAX_CACHED_WEIGHT_BYTES,
        row=row.address,
        zero_point=zero_points[0].address if zero_points else None,
        chunk_count=chunk_count,
        steps=spec.allocate_scratch(chunk_count * (CHUNK_BYTES + CHUNK_K_STEPS * _EXTRA_STEP_BYTES)),
        weights=weights.address,
        panel_stride=weights.strides[0],
        stream_length=stream_length,
        last_panel=panel_count - 1,
        last_column=result.shape[0] - BOUNDED_SHAPE.panel_registers * spec.isa.lanes,
        result=result.address,
    )
    cycles = panel_count * chunk_count * _CYCLES_PER_CHUNK
    return Launch(emit=emit_gemv, item_count=stream_length, cycles=cycles, arguments=arguments)


def emit_gemv(fn: FunctionBuilder, arguments: GemvArguments, begin: Vector, end: Vector) -> None:
    lanes = fn.isa.lanes
    register_count = BOUNDED_SHAPE.panel_registers
    register_bytes = LANE_BYTES * lanes
    step_stride = register_count * register_bytes
    values = emit_scratch_address(arguments.steps)
    first_extra_step = values + arguments.chunk_count * CHUNK_BYTES
    stop_extra_step, correction = _emit_split_row(fn, arguments, values, first_extra_step, step_stride)
    with fn.for_range(begin, end) as item:
        panels = [
            (item + stream * arguments.stream_length).min(arguments.last_panel)
            for stream in range(STREAM_COUNT)
        ]
        addresses = [arguments.weights + panel * arguments.panel_stride for panel in panels]
        totals = [[fn.make_variable(correction.splat(lanes)) for _ in range(register_count)] for _ in panels]

        def add_step(source: Vector, weight_offset: Vector, factor: int, prefetches: bool) -> None:
            """Emit the addition to all panels of the products with the values at `source`, times `factor`."""
            a = load_broadcast(source, 0, np.uint8)
            factors = fn.make_constant(factor, np.int16, 2 * lanes)
            for address, panel_totals in zip(addresses, totals, strict=True):
                weights = address + weight_offset
                if prefetches:
                    fn.emit_prefetch(weights, _PREFETCH_DISTANCE_BYTES)
                for register, total in enumerate(panel_totals):
                    w = fn.load(weights, np.uint8, register_bytes, offset=register * register_bytes)
                    products = dot_pairs_saturating(*((a, w) if arguments.zero_point is None else (w, a)))
                    total.value = pin_to_register(dot_int16(total.value, products, factors))

        with fn.for_range(0, arguments.chunk_count * CHUNK_K_STEPS) as step:
            add_step(values + step * LANE_BYTES, step * step_stride, 1, arguments.is_streamed)
        with fn.for_range(first_extra_step, stop_extra_step, _EXTRA_STEP_BYTES, may_be_empty=True) as extra:
            weight_offset = fn.load(extra, np.int32, offset=LANE_BYTES).astype(np.int64)
            add_step(extra, weight_offset, 1 << _LOW_BIT_COUNT, prefetches=False)
        for panel, panel_totals in zip(panels, totals, strict=True):
            column = (panel * (register_count * lanes)).min(arguments.last_column)
            store_tile(fn, arguments.result + column * LANE_BYTES, [[x.value for x in panel_totals]])


def _emit_split_row(
    fn: FunctionBuilder, arguments: GemvArguments, target: Vector, first_extra_step: Vector, step_stride: int
) -> tuple[Vector, Vector]:
    """Emit the stores of the row's safe values to `target`, and of the extra steps.

    Return the end of those steps, and the int32 that removes the weights' 128 from each sum.
    """
    extra_step = fn.make_variable(first_extra_step)
    correction = fn.make_variable(fn.make_constant(0, np.int32, fn.isa.lanes))
    zero_point = None if arguments.zero_point is None else fn.load(arguments.zero_point, np.uint8)
    with fn.for_range(0, arguments.chunk_count) as chunk:
        values = fn.load(arguments.row, np.uint8, CHUNK_BYTES, offset=chunk * CHUNK_BYTES).astype(np.int16)
        if zero_point is None:
            is_unsafe_pair = sum_int16_pairs(values) > MAX_UNSIGNED_PAIR_SUM
        else:
            values = values - zero_point.astype(np.int16)
            pair_sums = sum_int16_pairs(values)
            correction.value = correction.value - (pair_sums << 7)
            exceeds_int8 = (values + 128 >> 8).view(np.int32) != 0
            is_unsafe_pair = (abs(pair_sums) > MAX_CENTERED_PAIR_SUM) | exceeds_int8
        is_unsafe = is_unsafe_pair.astype(np.int32).view(np.int64) != 0
        low_bits = (values & (1 << _LOW_BIT_COUNT) - 1).view(np.int64)
        safe_values = fn.select(is_unsafe, low_bits, values.view(np.int64)).view(np.int16)
        fn.store(target, safe_values.astype(np.int8), offset=chunk * CHUNK_BYTES)
        high_bits = (values >> _LOW_BIT_COUNT).astype(np.int8).view(np.int32)
        mask = pack_mask_bits(is_unsafe)
        for step in range(CHUNK_K_STEPS):  # The next step overwrites a safe one.
            weight_offset = (chunk * CHUNK_K_STEPS + step) * step_stride
            fn.store(extra_step.value, high_bits.extract_lane(step))
            fn.store(extra_step.value, weight_offset.astype(np.int32), offset=LANE_BYTES)
            extra_step.value += (mask >> step & 1) * _EXTRA_STEP_BYTES
    return extra_step.value, correction.value.reduce_lanes(operator.add)
