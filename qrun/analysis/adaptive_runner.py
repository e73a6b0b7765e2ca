"""Run a graph once, on the NumPy backend wherever compiling would take longer than it saves."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qrun.analysis.mac_count import count_macs
from qrun.graph.ir import Graph, Node, Value
from qrun.runtime.plan import ExecutionOptions, Plan

NUMPY_OPTIONS = ExecutionOptions("numpy")
NUMPY_TIMEOUT_SECONDS = 0.5
"""Below this run time, compiling a graph for a single run does not save time."""
MAX_NUMPY_FLOAT_MACS = 10**7
"""NumPy has no fused multiply-add, so float matrix multiplications above this size are compiled."""
MAX_NUMPY_ELEMENTS = 2 * 10**6
"""A node is compiled if both its first input and its last output have more elements than this."""


class _NumpyTimeoutError(Exception):
    """The run on the NumPy backend exceeded `NUMPY_TIMEOUT_SECONDS`."""


def run_adaptively(
    graph: Graph, feeds: Mapping[str, Value], output_names: Sequence[str], options: ExecutionOptions
) -> dict[str, Any]:
    """Return the values of `output_names`.

    The run starts on the NumPy backend and restarts with `options` after `NUMPY_TIMEOUT_SECONDS`. Both
    backends produce the same bits.
    """
    deadline = time.monotonic() + NUMPY_TIMEOUT_SECONDS

    def check_deadline(node: Node, values: Mapping[str, Value]) -> None:
        if time.monotonic() > deadline and options.backend != NUMPY_OPTIONS.backend:
            raise _NumpyTimeoutError

    with contextlib.suppress(_NumpyTimeoutError):
        return Plan(graph, feeds, output_names, NUMPY_OPTIONS).run(feeds, observer=check_deadline)
    return Plan(graph, feeds, output_names, options).run(feeds)


def should_compile(node: Node, values: Mapping[str, Value]) -> bool:
    """Return whether `node` is expensive enough to compile, judged by its tensor sizes in `values`."""
    tensors = [values.get(name) for name in (*node.inputs, *node.outputs) if name]
    arrays = [x for x in tensors if isinstance(x, np.ndarray)]
    if len(arrays) < len(tensors):
        return False
    if min(arrays[0].size, arrays[-1].size) > MAX_NUMPY_ELEMENTS:
        return True
    return arrays[0].dtype.kind == "f" and count_macs(node, values) > MAX_NUMPY_FLOAT_MACS


def run_node(
    node: Node, values: Mapping[str, Value], options: ExecutionOptions = NUMPY_OPTIONS
) -> dict[str, Any]:
    """Run `node` on its inputs in `values`, and return its outputs by name."""
    plan = Plan(Graph((node,), (), (), {}), node.reads, [*filter(None, node.outputs)], options)
    return plan.run({name: values[name] for name in node.reads})
