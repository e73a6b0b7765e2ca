"""Last uses, live inputs and live tensor counts."""

from qrun.graph.ir import Graph, Node, ValueInfo
from qrun.graph.liveness import compute_last_use, count_live_tensors, find_live_inputs

BRANCH = Graph((), (), (ValueInfo("a"),), {})
NODES = [
    Node("", "Split", ("x", ""), ("a", "unused", "")),
    Node("", "Add", ("a", "w"), ("b",)),
    Node("", "If", ("b",), ("y",), {"then_branch": BRANCH}),
]


def test_last_use_counts_captures_and_outputs_and_ignores_omitted_names():
    assert compute_last_use(NODES, ["y"]) == {"x": 0, "unused": 0, "w": 1, "a": 2, "b": 2, "y": 3}


def test_live_inputs_are_read_and_not_produced():
    assert find_live_inputs(NODES) == ["x", "w"]
    assert find_live_inputs(NODES[2:]) == ["b", "a"]


def test_live_tensor_count_before_each_node():
    assert count_live_tensors(NODES, compute_last_use(NODES, ["y"])) == [0, 1, 2, 1]
