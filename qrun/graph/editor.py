"""Build edited copies of an immutable graph."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from qrun.graph.ir import Graph, Node
from qrun.numerics.tensor_like import Array


class GraphEditor:
    """Allocates names and collects constants for copies of `source_graph` that have other nodes."""

    def __init__(self, source_graph: Graph) -> None:
        self.source_graph = source_graph
        self.constants = dict(source_graph.constants)
        # A name that a subgraph defines would shadow a new tensor of the enclosing graph.
        bodies = (body for node in source_graph.walk_nodes() for body in node.subgraphs.values())
        self._used_names = {*source_graph.names, *source_graph.captures}.union(*(b.names for b in bodies))

    def make_unique_name(self, stem: str) -> str:
        """Reserve and return `stem`, with a numeric suffix if the name is in use."""
        name = stem
        while name in self._used_names:
            name = f"{name}_{len(self._used_names)}"
        self._used_names.add(name)
        return name

    def add_serial_number(self, stem: str) -> str:
        """Return `stem:N`, the form that marks a tensor as generated. The name is not reserved."""
        return f"{stem}:{len(self._used_names)}"

    def add_constant(self, stem: str, value: Array) -> str:
        """Add `value` to the constants under a unique name made from `stem`, and return that name."""
        name = self.make_unique_name(stem)
        self.constants[name] = np.asarray(value)
        return name

    def build_graph(self, nodes: Iterable[Node]) -> Graph:
        """Return `source_graph` with `nodes`, which are in topological order, and the constants so far."""
        nodes = tuple(nodes)  # A generator may still add constants.
        return replace(self.source_graph, nodes=nodes, constants=dict(self.constants))


def prune_nodes(graph: Graph) -> Graph:
    """Return `graph` without the nodes that no output depends on."""
    return replace(graph, nodes=tuple(graph.find_required_nodes(info.name for info in graph.outputs)))


def rename_tensors(node: Node, new_names: Mapping[str, str]) -> Node:
    """Return a copy of `node` with its inputs and outputs renamed. Subgraph captures keep their names."""
    return replace(
        node,
        inputs=tuple(new_names.get(name, name) for name in node.inputs),
        outputs=tuple(new_names.get(name, name) for name in node.outputs),
    )
