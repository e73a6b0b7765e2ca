"""Unique names, added constants, renaming and pruning."""

import numpy as np

from qrun.graph.editor import GraphEditor, prune_nodes, rename_tensors
from qrun.graph.ir import Graph, Node, ValueInfo

RELU = Node("relu", "Relu", ("x",), ("y",))


def make_graph(*nodes):
    return Graph(nodes, (ValueInfo("x"),), (ValueInfo("y"),), {"w": np.ones(1)})


def test_unique_names_avoid_tensors_captures_subgraphs_and_each_other():
    body = Graph((Node("", "Neg", ("outer",), ("inner",)),), (), (ValueInfo("inner"),), {})
    editor = GraphEditor(make_graph(Node("", "If", ("x",), ("y",), {"then_branch": body})))
    existing_names = ["x", "y", "w", "outer", "inner"]
    new_names = [editor.make_unique_name(stem) for stem in existing_names * 2]
    assert len({*existing_names, *new_names}) == 15
    assert editor.make_unique_name("unused") == "unused"


def test_build_graph_includes_constants_added_by_a_generator_and_leaves_the_source_unchanged():
    graph = make_graph(RELU)
    editor = GraphEditor(graph)
    edited = editor.build_graph(
        Node("", "Add", ("x", editor.add_constant("w", np.array(value))), ("y",)) for value in [7]
    )
    editor.add_constant("later", np.array(0))
    added_name = edited.nodes[0].inputs[1]
    assert {name: value.item() for name, value in edited.constants.items()} == {"w": 1, added_name: 7}
    assert list(graph.constants) == ["w"]


def test_prune_nodes_removes_unused_nodes():
    assert prune_nodes(make_graph(Node("", "Neg", ("x",), ("unused",)), RELU)).nodes == (RELU,)


def test_rename_tensors_renames_inputs_and_outputs_once():
    node = rename_tensors(Node("", "Clip", ("a", "", "c"), ("b",)), {"a": "b", "b": "a"})
    assert (node.inputs, node.outputs) == (("b", "", "c"), ("a",))
