"""The generic loop nest operation: several results, scratch memory, and results that are written in place."""

import numpy as np
import pytest

import qrun
from qrun.compiler.codegen.fused_expression import emit_offset
from qrun.compiler.codegen.launch import Launch
from qrun.compiler.codegen.loop_nest import emit_scratch_address
from qrun.compiler.codegen.loops import emit_item_loop
from qrun.compiler.ir.ops import ResultType
from qrun.compiler.lowering.loop_nest import record_loop_nest
from qrun.compiler.lowering.primitives import LOWERINGS
from tests.support.model_builder import ModelBuilder


def emit_double_and_negate(fn, arguments, begin, end):
    shape, scratch, tensors = arguments
    with emit_item_loop(fn, shape, begin, end) as indices:
        x, doubled, negated = (address + emit_offset(indices, strides) for address, strides in tensors)
        fn.store(emit_scratch_address(scratch), fn.load(x, np.float32))
        value = fn.load(emit_scratch_address(scratch), np.float32)
        fn.store(doubled, value * 2.0)
        fn.store(negated, -value)


def plan_double_and_negate(spec):
    rows, columns = shape = spec.operands[0].shape
    tensors = tuple((x.address, x.strides) for x in (*spec.operands, *spec.results))
    return Launch(emit_double_and_negate, rows * columns, 1, (shape, spec.allocate_scratch(4), tensors))


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_results_reach_outputs_and_concatenations(dense, order, monkeypatch):
    def lower_negative(trace, x):
        results = [ResultType(x.shape, x.dtype, order, dense)] * 2
        return record_loop_nest(trace, plan_double_and_negate, [x], results)[1]

    monkeypatch.setitem(LOWERINGS, np.negative, lower_negative)
    builder = ModelBuilder()
    x = builder.add_feed(np.zeros((2, 3), np.float32))
    negated = builder.add_node("Neg", x)
    joined = builder.add_node("Concat", x, builder.add_node("Neg", negated), axis=1)
    session = qrun.Session(builder.build_model(negated, joined))
    for shape in [(2, 3), (5, 7), (4, 9)]:
        value = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        results = session.run({x: value})
        np.testing.assert_array_equal(results[negated], -value)
        np.testing.assert_array_equal(results[joined], np.hstack([value, value]))
