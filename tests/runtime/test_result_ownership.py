"""Writing into a result changes neither later runs nor the inputs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import helper, numpy_helper

import qrun
from tests.support.model_builder import ModelBuilder, make_model


def assert_runs_are_independent(session, feeds, expected):
    for _ in range(3):
        (actual,) = session.run(feeds).values()
        assert_array_equal(actual, expected, strict=True)
        actual[...] = -1


@pytest.mark.parametrize("size", [4, 10_000])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_constant_folded_in_a_branch_is_copied(size, depth, backend):
    value = np.arange(size, dtype=np.float32)
    nodes = [
        helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(value)),
        helper.make_node("Add", ["c", "c"], ["y0"]),
    ]
    for level in range(depth):
        branch = helper.make_graph(nodes, "branch", [], [helper.make_empty_tensor_value_info(f"y{level}")])
        nodes = [helper.make_node("If", ["flag"], [f"y{level + 1}"], then_branch=branch, else_branch=branch)]
    feeds = {"flag": np.array(True)}
    model = make_model(nodes, feeds, {}, [f"y{depth}"])
    assert_runs_are_independent(qrun.Session(model, backend=backend), feeds, 2 * value)


@pytest.mark.parametrize("size", [4, 10_000])
def test_an_element_of_a_folded_sequence_is_copied(size, backend):
    graph = ModelBuilder()
    value = np.arange(size, dtype=np.float32)
    sequence = graph.add_node("SequenceConstruct", graph.add_node("Neg", value), value)
    model = graph.build_model(graph.add_node("SequenceAt", sequence, graph.add_feed(np.int64(0))))
    assert_runs_are_independent(qrun.Session(model, backend=backend), graph.feeds, -value)


def test_an_element_of_an_input_sequence_is_copied(backend):
    value = np.arange(4, dtype=np.float32)
    model = make_model([helper.make_node("SequenceAt", ["s", "i"], ["y"])], {}, {"i": np.int64(0)}, ["y"])
    model.graph.input.append(helper.make_tensor_sequence_value_info("s", 1, None))
    assert_runs_are_independent(qrun.Session(model, backend=backend), {"s": [value.copy()]}, value)
