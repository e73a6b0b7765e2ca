"""Record a dedicated loop nest in a trace, for a primitive that the other IR operations cannot express."""

from collections.abc import Callable, Sequence

import numpy as np

from qrun.compiler.codegen.launch import Launch
from qrun.compiler.codegen.loop_nest import LoopNestSpec
from qrun.compiler.ir import ops as op
from qrun.compiler.ir.traced_tensor import Trace, TracedTensor
from qrun.numerics.tensor_like import Operand


def record_loop_nest(
    trace: Trace,
    plan_launch: Callable[[LoopNestSpec], Launch],
    operands: Sequence[Operand],
    results: Sequence[op.ResultType],
    *,
    fused_tensors: Sequence[TracedTensor] = (),
    prefix_operands: tuple[int, ...] = (),
) -> list[TracedTensor]:
    """Return the `results` of one launch on `operands`, which the scheduler gets from `plan_launch`.

    The operands are in memory with any strides, unless they come from `require_contiguous`. The code
    cache identifies a launch by the name of its `emit` function and the `repr` of its arguments other than
    sizes and addresses, so that name must be unique, and a compile-time integer must be in a dataclass.

    Timings are also attributed to the nodes of `fused_tensors`. See `LoopNest` for `prefix_operands`.
    """
    tensors = [trace.as_tensor(x) for x in operands]
    if any(0 in x.shape for x in tensors):
        raise op.UntraceableError("an empty tensor")
    fused_nodes = tuple(x.origin for x in fused_tensors if x.origin is not None)
    loop_nest = op.LoopNest(plan_launch, tuple(results), fused_nodes, prefix_operands)
    launch = TracedTensor(trace, loop_nest, tensors, (), np.dtype(np.bool_))
    return [
        TracedTensor(trace, op.LoopNestResult(index), (launch,), result.shape, result.dtype)
        for index, result in enumerate(results)
    ]
