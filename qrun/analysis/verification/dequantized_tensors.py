"""Find the quantization of a float tensor that holds dequantized values, to compare it in LSB."""

from dataclasses import replace

from qrun.graph.ir import Graph, Node
from qrun.graph.op_traits import SELECTION_OPS
from qrun.passes.quantizers import (
    QuantizedTensor,
    UnsupportedQuantizationError,
    describe_quantizer,
    is_dequantize_node,
    is_fake_quantizer,
    is_quantize_node,
)


def try_describe_quantizer(graph: Graph, node: Node) -> QuantizedTensor | None:
    """Return the quantization that `node` applies, or None unless it is a constant integer quantizer."""
    if not (is_quantize_node(node) or is_dequantize_node(node) or is_fake_quantizer(node)):
        return None
    try:
        return describe_quantizer(graph, node)
    except UnsupportedQuantizationError:
        return None


def describe_dequantized_tensor(graph: Graph, name: str) -> QuantizedTensor | None:
    """Return the quantization of the float tensor `name`, looking through nodes that select elements."""
    movements: list[Node] = []
    node = graph.producers.get(name)
    while node is not None and not node.domain and (node.op_type in SELECTION_OPS or node.op_type == "Relu"):
        if node.op_type == "MaxPool" and name != node.outputs[0]:  # Its second output holds indices.
            return None
        movements.insert(0, node)
        name = node.inputs[0]
        node = graph.producers.get(name)
    tensor = None if node is None or is_quantize_node(node) else try_describe_quantizer(graph, node)
    return None if tensor is None else replace(tensor, movements=tuple(movements))
