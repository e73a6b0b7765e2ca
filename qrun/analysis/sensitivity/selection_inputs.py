"""Find the tensors at which to measure a detector, whose outputs are a discontinuous function of them."""

from qrun.graph.ir import Graph, Node
from qrun.passes.constant_folding import find_varying_tensors
from qrun.passes.quantized_layer import LAYER_OPS

_SELECTING_OPS = ("NonMaxSuppression", "TopK")


def find_selection_inputs(graph: Graph) -> list[str]:
    """Return the tensors that enter the final NonMaxSuppression or TopK and the nodes after it, or [].

    The graph outputs that do not depend on those nodes are included. Any noise can change which boxes
    NonMaxSuppression keeps, or how TopK orders them, so all quantizers before it would have the same effect
    on the outputs. A node that a layer follows, such as the TopK that routes tokens to experts, is not final.
    """
    selecting_nodes = {node for node in graph.nodes if _contains_selection(node)}
    if selecting_nodes:
        layer_outputs = (node.outputs[0] for node in graph.nodes if node.op_type in LAYER_OPS)
        selecting_nodes -= set(graph.find_required_nodes(layer_outputs))
    if not selecting_nodes:
        return []
    result_names: set[str] = set()
    read_names: list[str] = []
    for node in graph.nodes:
        if node in selecting_nodes or not result_names.isdisjoint(node.reads):
            result_names.update(node.outputs)
            read_names += node.reads
    candidates = (find_varying_tensors(graph) - result_names) & graph.producers.keys()
    names = dict.fromkeys((*read_names, *(info.name for info in graph.outputs)))
    return [name for name in names if name in candidates]


def _contains_selection(node: Node) -> bool:
    inner_nodes = (inner for body in node.subgraphs.values() for inner in body.walk_nodes())
    return any(each.op_type in _SELECTING_OPS for each in (node, *inner_nodes))
