"""Inline the bodies of If, Loop and Scan between marker nodes, so that analyses see one list of nodes.

A node with subgraphs becomes, for each body, a `BODY_START` marker, the body's nodes and a `BODY_END` marker,
and then the node itself without its subgraphs. The first output of a marker is a token that the next marker,
or the node, reads. The other outputs of `BODY_START` are the body's inputs, and the other inputs of
`BODY_END` are its outputs. An edit that keeps the order of the nodes keeps each node in its body.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from qrun.graph.editor import GraphEditor, rename_tensors
from qrun.graph.ir import Graph, Node, ValueInfo

BODY_START = "qrun:BodyStart"
BODY_END = "qrun:BodyEnd"
MARKER_OPS = (BODY_START, BODY_END)
ROOT_TOKEN = "qrun:root"
"""An undefined tensor that each `BODY_START` reads, so that no marker counts as a constant."""


@dataclass(frozen=True)
class _BodySignature:
    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]


class _Flattener(GraphEditor):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.nodes: list[Node] = []
        self.dtypes = dict(graph.dtypes)
        self._defined_names = set(graph.names)

    def add_nodes(self, graph: Graph, new_names: Mapping[str, str]) -> None:
        for node in graph.nodes:
            renamed = rename_tensors(node, new_names)
            if node.subgraphs:
                tokens = [self._add_body(renamed, key, new_names) for key in sorted(node.subgraphs)]
                attributes = {k: value for k, value in node.attributes.items() if k not in node.subgraphs}
                renamed = replace(renamed, inputs=(*renamed.inputs, *tokens), attributes=attributes)
            self.nodes.append(renamed)

    def _add_body(self, owner: Node, key: str, outer_names: Mapping[str, str]) -> str:
        """Append the subgraph `key` of `owner` between markers, and return the token of its `BODY_END`."""
        body = owner.subgraphs[key]
        names = dict(outer_names)
        for name in sorted(body.names):
            names[name] = self.make_unique_name(name) if name in self._defined_names else name
            self._defined_names.add(names[name])
            if name in body.dtypes:
                self.dtypes[names[name]] = body.dtypes[name]
        self.constants.update({names[name]: value for name, value in body.constants.items()})
        start, end = (self.make_unique_name(f"{owner.label}_{key}_{suffix}") for suffix in ("start", "end"))
        input_names = (names[info.name] for info in body.required_inputs)
        self.nodes.append(
            Node("", BODY_START, (ROOT_TOKEN, *owner.inputs), (start, *input_names), {"key": key})
        )
        self.add_nodes(body, names)
        output_names = []
        for info in body.outputs:
            name = names.get(info.name, info.name)
            if info.name in body.constants:  # The constant moves to the main graph.
                copy = self.make_unique_name(name)
                self.nodes.append(Node("", "Identity", (name,), (copy,), opset=owner.opset))
                name = copy
            output_names.append(name)
        attributes = {"key": key, "signature": _BodySignature(body.required_inputs, body.outputs)}
        self.nodes.append(Node("", BODY_END, (start, *output_names), (end,), attributes))
        return end


def flatten_subgraphs(graph: Graph) -> Graph:
    """Return `graph` in flat form. A body's tensor is renamed if another graph defines the same name."""
    flattener = _Flattener(graph)
    flattener.add_nodes(graph, {})
    return replace(flattener.build_graph(flattener.nodes), dtypes=flattener.dtypes)


def is_flattened(graph: Graph) -> bool:
    return ROOT_TOKEN in graph.consumers


def restore_subgraphs(graph: Graph) -> Graph:
    """Return the flat `graph` with its bodies as subgraphs again. All constants stay in the main graph."""
    if not is_flattened(graph):
        return graph
    scopes: list[list[Node]] = [[]]
    bodies_by_token: dict[str, tuple[str, Graph]] = {}
    for node in graph.nodes:
        if node.op_type == BODY_START:
            scopes.append([node])
        elif node.op_type == BODY_END:
            start, *nodes = scopes.pop()
            signature = node.attributes["signature"]
            inputs = _rename_infos(signature.inputs, start.outputs[1:])
            outputs = _rename_infos(signature.outputs, node.inputs[1:])
            body = Graph(tuple(nodes), inputs, outputs, {}, graph.opsets)
            bodies_by_token[node.outputs[0]] = node.attributes["key"], body
        elif bodies := dict(bodies_by_token[name] for name in node.inputs if name in bodies_by_token):
            scopes[-1].append(replace(node, inputs=node.inputs[: -len(bodies)]).replace_subgraphs(bodies))
        else:
            scopes[-1].append(node)
    return replace(graph, nodes=tuple(scopes[0]))


def _rename_infos(infos: tuple[ValueInfo, ...], names: tuple[str, ...]) -> tuple[ValueInfo, ...]:
    return tuple(replace(info, name=name) for info, name in zip(infos, names, strict=True))
