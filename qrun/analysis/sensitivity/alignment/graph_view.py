"""A view of a float graph for matching, with constants evaluated and aliases resolved."""

from collections.abc import Mapping
from dataclasses import replace

from qrun.analysis.sensitivity.qdq.remove_quantizers import Bounds
from qrun.graph.ir import Graph, Node
from qrun.graph.op_traits import SHAPE_QUERY_OPS
from qrun.numerics.tensor_like import Array
from qrun.passes.constant_folding import find_constant_tensors
from qrun.passes.quantizers import get_activation_bounds
from qrun.runtime.plan import evaluate_constants


class GraphView:
    """Answers queries on `graph` as if it had no Identity or Dropout nodes and its constants were folded.

    `ignore_layout` also omits each Transpose of an activation, so that a channels-last graph matches.
    """

    def __init__(self, graph: Graph, ignore_layout: bool = False) -> None:
        self.graph = graph
        self.nodes: list[Node] = []
        """The nodes that depend on a graph input, other than Identity and Dropout."""
        self.shape_tensors: set[str] = set()
        """The tensors that hold shape arithmetic."""
        self._alias_sources: dict[str, str] = {}
        self._consumers: dict[str, list[Node]] = {}
        self.constant_names = find_constant_tensors(graph)
        for node in graph.nodes:
            is_layout_change = node.op_type == "Transpose" and node.inputs[0] not in self.constant_names
            if node.op_type in ("Identity", "Dropout") or (ignore_layout and is_layout_change):
                self._alias_sources[node.outputs[0]] = self.resolve_alias(node.inputs[0])
            if not self.constant_names.issuperset(node.reads) and node.outputs[0] not in self._alias_sources:
                self._add_node(node)
        self._output_names = {self.resolve_alias(info.name) for info in graph.outputs}
        self._fold_constants()

    def _fold_constants(self) -> None:
        consumed_constants = [name for name in self._consumers if name in self.constant_names]
        self.constant_values = evaluate_constants(self.graph, consumed_constants)
        """The constants that `nodes` read."""
        self._folded_graph = Graph((), (), (), self.constant_values)

    def replace_constants(self, values: Mapping[str, Array]) -> None:
        """Give the constants in `values` those values."""
        self.graph = replace(self.graph, constants={**self.graph.constants, **values})
        self._fold_constants()

    def _add_node(self, node: Node) -> None:
        self.nodes.append(node)
        reads = dict.fromkeys(map(self.resolve_alias, node.reads))
        for name in reads:
            self._consumers.setdefault(name, []).append(node)
        if node.op_type in SHAPE_QUERY_OPS or all(
            name in self.shape_tensors or name in self.constant_names for name in reads
        ):
            self.shape_tensors.update(node.outputs)

    def resolve_alias(self, name: str) -> str:
        """Return the tensor that `name` is a copy of through Identity and Dropout nodes, or `name` itself."""
        return self._alias_sources.get(name, name)

    def resolve_inputs(self, node: Node) -> list[str]:
        return [self.resolve_alias(name) for name in node.inputs]

    def get_consumers(self, name: str) -> list[Node]:
        return self._consumers.get(name, [])

    def find_value_consumers(self, name: str) -> list[Node]:
        """Return the consumers of `name`, except those that read only its shape."""
        return [node for node in self.get_consumers(name) if node.op_type not in SHAPE_QUERY_OPS]

    def find_sole_consumer(self, name: str) -> Node | None:
        """Return the only node that consumes the values of `name`, or None. A graph output has none."""
        consumers = self.find_value_consumers(name)
        return consumers[0] if len(consumers) == 1 and name not in self._output_names else None

    def get_clamp_bounds(self, node: Node | None) -> Bounds | None:
        """Return the bounds of a Relu, or of a Clip with constant limits. Return None for any other node."""
        if node is None or node.op_type not in ("Relu", "Clip"):
            return None
        return get_activation_bounds(
            self._folded_graph, replace(node, inputs=tuple(self.resolve_inputs(node)))
        )
