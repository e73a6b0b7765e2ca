"""Find the tensors that do not depend on a graph's inputs, and compute them ahead of a run."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from qrun.errors import QrunError
from qrun.graph.ir import Graph, Node
from qrun.graph.op_traits import SHAPE_QUERY_OPS, OpTrait, find_op_types
from qrun.kernels.registry import find_kernel
from qrun.numerics.tensor_like import Array

_PARAMETER_OPS = find_op_types(OpTrait.BUILDS_PARAMS)
_MAX_PARAMETER_DEPTH = 4
"""Exporters build a parameter from a few nodes. The limit bounds the recursion on any other graph."""


class FoldableStep(Protocol):
    """A node bound to its kernel. The runtime, a higher layer, implements it."""

    node: Node
    varies_per_iteration: bool

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]: ...


def fold_constants[Step: FoldableStep](steps: Iterable[Step], constants: dict[str, Any]) -> list[Step]:
    """Run each step that reads only `constants`, add its outputs to them, and return the other steps."""
    remaining_steps = []
    with np.errstate(all="ignore"):
        for step in steps:
            if all(name in constants for name in step.node.reads) and not step.varies_per_iteration:
                constants.update(step.run(constants))
            else:
                remaining_steps.append(step)
    return remaining_steps


def find_constant_tensors(graph: Graph, can_fold: Callable[[Node], bool] = lambda node: True) -> set[str]:
    """Return the constants and the tensors computed from them alone, by nodes that `can_fold` accepts."""
    constant_names = set(graph.constants)
    for node in graph.nodes:
        if constant_names.issuperset(node.reads) and can_fold(node):
            constant_names.update(node.outputs)
    return constant_names


def find_varying_tensors(graph: Graph) -> set[str]:
    """Return the tensors that depend on the inputs' values, and not only on constants and shapes."""
    varying_names = {*graph.captures, *(info.name for info in graph.required_inputs)}
    for node in graph.nodes:
        if node.op_type not in SHAPE_QUERY_OPS and not varying_names.isdisjoint(node.reads):
            varying_names.update(filter(None, node.outputs))
    return varying_names


def fold_parameter(graph: Graph, name: str, max_depth: int = _MAX_PARAMETER_DEPTH) -> Array | None:
    """Return the value of the scale, zero point or bias `name`, or None if it is not evidently constant.

    Passes call this on demand, before a plan exists. Unlike `fold_constants`, it runs only operators with the
    trait `BUILDS_PARAMS`, at most `max_depth` in a row, and reports no error for an invalid node.
    """
    node = graph.producers.get(name)
    if node is None or node.domain or node.op_type not in _PARAMETER_OPS or not max_depth:
        return graph.constants.get(name)
    inputs = [fold_parameter(graph, input_name, max_depth - 1) for input_name in node.inputs]
    kernel = find_kernel(node)
    if kernel is None or any(value is None for value in inputs):
        return None
    try:
        with np.errstate(all="ignore"):
            return np.asarray(kernel.function(*inputs, **node.attributes))
    except QrunError, TypeError, ValueError:  # Running the node reports the error, with the node's name.
        return None
