"""Remove the redundant nodes that exporters insert around quantizers."""

from dataclasses import replace

from qrun.graph.dtypes import get_numpy_dtype
from qrun.graph.ir import Graph, Node
from qrun.passes.constant_folding import find_constant_tensors
from qrun.passes.quantizers import is_dequantize_node, is_quantize_node
from qrun.runtime.plan import evaluate_constants

_QUANTIZED_OP_SUBSTRINGS = (
    "Quant",
    "Dequantize",
    "MultiThreshold",
    "QLinear",
    "Integer",
    "QGemm",
    "QAttention",
    "NBits",
)


def is_quantized_node(node: Node) -> bool:
    return any(substring in node.op_type for substring in _QUANTIZED_OP_SUBSTRINGS)


def canonicalize_graph(graph: Graph) -> Graph:
    """Fold the constant operands of quantized operators, and replace no-op casts after QuantizeLinear."""

    def is_quantizer_part(node: Node) -> bool:
        """Return whether `node` is a quantized operator, or a Clip that sets the range of one."""
        consumers = graph.consumers.get(node.outputs[0], ()) if node.op_type == "Clip" else ()
        return is_quantized_node(node) or any(
            is_dequantize_node(consumer) and consumer.inputs[0] == node.outputs[0] for consumer in consumers
        )

    constant_names = find_constant_tensors(
        graph, lambda node: len(node.outputs) == 1 and not is_quantizer_part(node)
    )
    operands = (name for node in graph.nodes if is_quantizer_part(node) for name in node.reads)
    folded_names = dict.fromkeys(
        name for name in operands if name in constant_names and name in graph.producers
    )
    constants = {**graph.constants, **evaluate_constants(graph, list(folded_names))}

    def is_noop_cast(node: Node) -> bool:
        producer = graph.producers.get(node.inputs[0]) if node.op_type == "Cast" else None
        if producer is not None and producer.op_type == "Clip":
            producer = graph.producers.get(producer.inputs[0])
        if producer is None or not is_quantize_node(producer) or len(producer.inputs) < 3:
            return False
        zero_point = constants.get(producer.inputs[2])
        return zero_point is not None and zero_point.dtype == get_numpy_dtype(node.attributes["to"])

    nodes = (
        replace(node, op_type="Identity", attributes={}) if is_noop_cast(node) else node
        for node in graph.nodes
        if node.outputs[0] not in folded_names
    )
    return replace(graph, nodes=tuple(nodes), constants=constants)
