"""Finding and computing the tensors that do not depend on the inputs."""

import numpy as np

from qrun.graph.ir import Graph, Node, ValueInfo
from qrun.passes.constant_folding import (
    find_constant_tensors,
    find_varying_tensors,
    fold_constants,
    fold_parameter,
)
from qrun.runtime.step import Step


def make_node(op_type, inputs, output):
    return Node("", op_type, tuple(inputs.split()), (output,), opset=21)


NODES = (
    make_node("Mul", "w w", "square"),
    make_node("Neg", "square", "negated"),
    make_node("Shape", "x", "shape"),
    make_node("Add", "x negated", "y"),
)
GRAPH = Graph(NODES, (ValueInfo("x"),), (ValueInfo("y"),), {"w": np.array([2, 3], np.float32)})


def test_fold_constants_computes_constant_steps_and_returns_the_others():
    constants = dict(GRAPH.constants)
    remaining_steps = fold_constants((Step(node, {}) for node in NODES), constants)
    assert tuple(step.node for step in remaining_steps) == NODES[2:]
    assert constants["negated"].tolist() == [-4, -9]


def test_step_that_varies_per_iteration_is_not_folded():
    step = Step(NODES[0], {})
    step.varies_per_iteration = True
    assert fold_constants([step], dict(GRAPH.constants)) == [step]


def test_shape_of_an_input_is_neither_constant_nor_varying():
    assert find_constant_tensors(GRAPH) == {"w", "square", "negated"}
    assert find_varying_tensors(GRAPH) == {"x", "y"}


def test_rejected_node_stops_constant_propagation():
    assert find_constant_tensors(GRAPH, lambda node: node.op_type != "Mul") == {"w"}


def test_fold_parameter_is_limited_by_operator_and_depth():
    assert fold_parameter(GRAPH, "square").tolist() == [4, 9]
    assert fold_parameter(GRAPH, "square", max_depth=0) is None
    assert fold_parameter(GRAPH, "negated") is None


def test_fold_parameter_returns_none_for_an_invalid_node():
    constants = {"w": np.ones(2, np.float32), "shape": np.array([3])}
    assert fold_parameter(Graph((make_node("Reshape", "w shape", "y"),), (), (), constants), "y") is None
