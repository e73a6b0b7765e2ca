"""Find the neighbors of a node that analyses report with it: its quantizers and activations."""

from collections.abc import Collection, Sequence

from qrun.graph.ir import Graph, Node
from qrun.graph.op_traits import EXACT_OPS, OpTrait, find_op_types, get_operands_by_name
from qrun.passes.quantizers import get_standard_op_type, is_dequantize_node, is_fake_quantizer

_PARAM_PRESERVING_OPS = EXACT_OPS - find_op_types(OpTrait.CONVERTS)


def get_source_node(node: Node) -> Node:
    """Return the node of the original graph that `node` of a prepared graph mainly replaces."""
    return node.origins[0] if node.origins else node


def find_producer(graph: Graph, name: str, *op_types: str) -> Node | None:
    node = graph.producers.get(name)
    return node if node is not None and get_standard_op_type(node) in op_types else None


def find_consumer(graph: Graph, name: str, *op_types: str) -> Node | None:
    """Return the first consumer of `name` whose operator is one of `op_types`."""
    consumers = graph.consumers.get(name, ())
    return next((node for node in consumers if get_standard_op_type(node) in op_types), None)


def find_output_quantizer(graph: Graph, name: str) -> Node | None:
    """Return the QuantizeLinear, of any domain, that consumes `name` directly or through a Relu or Clip."""
    direct = find_consumer(graph, name, "QuantizeLinear")
    if direct is None and (activation := find_consumer(graph, name, "Relu", "Clip")) is not None:
        name = activation.outputs[0] if activation.inputs[0] == name else ""
        direct = find_consumer(graph, name, "QuantizeLinear")
    return direct if direct is not None and direct.inputs[0] == name else None


def is_operand_conversion(node: Node) -> bool:
    """Return whether lowering added `node` only to give a layer an existing operand as integers."""
    source = get_source_node(node)
    return node.op_type in ("Cast", "QuantizeLinear") and source.op_type != node.op_type


def assign_main_nodes(span: Sequence[Node], varying: Collection[str]) -> dict[Node, Node]:
    """Map each input-dependent node of `span` to the node that reports name: its QDQ group's operator."""
    producers = {name: node for node in span for name in node.outputs}
    first_consumers = {name: node for node in reversed(span) for name in node.reads}
    dequantized = {
        name for name, node in producers.items() if is_dequantize_node(node) or is_fake_quantizer(node)
    }
    main_nodes: dict[Node, Node] = {}
    for node in span:
        source = producers.get(node.inputs[0]) if node.inputs else None
        main_nodes[node] = node
        if is_dequantize_node(node) or is_operand_conversion(node):
            main_nodes[node] = first_consumers.get(node.outputs[0]) or main_nodes[source or node]
        elif (
            (get_standard_op_type(node) in ("QuantizeLinear", "Relu", "Clip") or is_fake_quantizer(node))
            and source
            and node.inputs[0] not in dequantized
        ):
            operator = main_nodes[source]
            if len(operator.origins) > 1 or not dequantized.isdisjoint(get_source_node(operator).inputs):
                main_nodes[node] = operator
    return {
        node: main
        for node, main in main_nodes.items()
        if node is span[-1] or any(name in varying for name in main.outputs)
    }


def find_quant_param_names(graph: Graph) -> dict[str, tuple[str, str]]:
    """Return the scale and zero point names of each quantized tensor. An omitted zero point is ""."""
    matches: dict[str, tuple[str, str]] = {}
    for node in graph.nodes:
        names = {
            **get_operands_by_name(get_standard_op_type(node), node.inputs),
            "y": node.outputs[0] if node.outputs else "",
        }
        for operand_name in ("x", "x2", "y"):
            if f"{operand_name}_scale" in names:
                parameters = names[f"{operand_name}_scale"], names.get(f"{operand_name}_zero_point", "")
                matches.setdefault(names[operand_name], parameters)
        if node.op_type == "DynamicQuantizeLinear" and len(node.outputs) == 3:
            matches[node.outputs[0]] = node.outputs[1], node.outputs[2]
        elif node.op_type in _PARAM_PRESERVING_OPS and node.inputs and node.inputs[0] in matches:
            matches.update(dict.fromkeys(node.outputs, matches[node.inputs[0]]))
    return matches
