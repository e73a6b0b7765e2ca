"""Copy into a subgraph the quantizers of its layers' operands, which exporters often leave outside it."""

from dataclasses import replace

from qrun.graph.ir import Graph, Node
from qrun.graph.op_traits import OpTrait, find_op_types
from qrun.passes.constant_folding import find_constant_tensors
from qrun.passes.graph_cache import cache_per_graph
from qrun.passes.quantized_layer import LAYER_OPS, MOVEMENT_OPS, TRANSPARENT_OPS
from qrun.passes.quantizers import is_dequantize_node, is_fake_quantizer

_WEIGHT_PREPARATION_OPS = find_op_types(OpTrait.KEEPS_SHAPE | OpTrait.BUILDS_PARAMS) | MOVEMENT_OPS


def import_outer_quantizers(body: Graph, outer: Graph) -> Graph:
    """Return `body` with the constants that it captures, and the nodes of `outer` that quantize its operands.

    The copies compute the same values under the same names. Each call returns the same graph, so that its
    layers are described once.
    """
    bodies = _get_imported_bodies(outer)
    if body not in bodies:
        bodies[body] = _copy_outer_quantizers(body, outer)
    return bodies[body]


@cache_per_graph
def _get_imported_bodies(outer: Graph) -> dict[Graph, Graph]:
    return {}


def _copy_outer_quantizers(body: Graph, outer: Graph) -> Graph:
    nodes: set[Node] = set()
    for name in _find_captured_operands(body):
        nodes.update(_find_quantizer_chain(outer, name))
    if nodes:
        constant_names = find_constant_tensors(outer, lambda node: node.op_type in _WEIGHT_PREPARATION_OPS)
        nodes.update(
            outer.find_required_nodes(x for node in nodes for x in node.reads if x in constant_names)
        )
    if any(not body.names.isdisjoint((*node.reads, *node.outputs)) for node in nodes):
        nodes.clear()  # The body shadows a name that the copies need.
    copies = tuple(node for node in outer.nodes if node in nodes) if nodes else ()
    body = replace(body, nodes=copies + body.nodes)
    return replace(
        body,
        constants={
            **{x: outer.constants[x] for x in body.captures if x in outer.constants},
            **body.constants,
        },
        dtypes={
            **{x: outer.dtypes[x] for node in copies for x in node.reads if x in outer.dtypes},
            **body.dtypes,
        },
    )


def _find_captured_operands(body: Graph) -> set[str]:
    """Return the captured tensors that a layer at any depth of `body` reads, even indirectly."""
    names: set[str] = set()
    for node in reversed(body.nodes):
        if node.op_type in LAYER_OPS:
            names.update(node.inputs)
        elif node.op_type in TRANSPARENT_OPS and not names.isdisjoint(node.outputs):
            names.update(node.inputs[:1])
        elif (is_dequantize_node(node) or is_fake_quantizer(node)) and not names.isdisjoint(node.outputs):
            names.update(node.inputs)
        for inner_body in node.subgraphs.values():
            names |= _find_captured_operands(inner_body)
    return names.intersection(body.captures)


def _find_quantizer_chain(graph: Graph, name: str) -> list[Node]:
    """Return the quantizer that produces `name` and the data movement after it, or [] if there is none."""
    chain = []
    node = graph.producers.get(name)
    while node is not None and node.op_type in TRANSPARENT_OPS and node.inputs:
        chain.append(node)
        node = graph.producers.get(node.inputs[0])
    return (
        [*chain, node] if node is not None and (is_dequantize_node(node) or is_fake_quantizer(node)) else []
    )
