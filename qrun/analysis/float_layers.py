"""Find the layers of a quantized model that accumulate in float, with the reason and the remedy."""

from collections.abc import Iterator
from dataclasses import dataclass

from qrun.graph.ir import Graph, Node
from qrun.graph.op_traits import WEIGHT_POSITIONS
from qrun.passes.outer_quantizers import import_outer_quantizers
from qrun.passes.quantized_layer import FloatLayer, QuantizedLayer, describe_layers
from qrun.passes.quantizers import is_fake_quantizer

DYNAMIC_OPS = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
_OP_TYPES_BY_FORMAT = {
    "QDQ": ("DequantizeLinear", "ExtendedDequantizeLinear"),
    "dynamic": DYNAMIC_OPS,
    "weight-only": ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized"),
    "QONNX": ("Quant", "IntQuant", "BipolarQuant", "FloatQuant", "Trunc", "MultiThreshold"),
    "integer": ("MatMulInteger", "ConvInteger", "MatMulIntegerToFloat", "QAttention"),
}
_INT8_ACCURACY_LEVEL = 4


@dataclass(frozen=True)
class FloatLayerFinding:
    """A layer that accumulates in float. `remedy` is the change that would make it integer."""

    node: str
    op_type: str
    reason: str
    remedy: str


def get_quantization_format(node: Node) -> str:
    """Return the quantization format that the operator of `node` indicates, or "" if there is none."""
    if node.op_type.startswith("QLinear") or node.op_type == "QGemm":
        return "QOperator"
    default = "fake quantization" if is_fake_quantizer(node) else ""
    return next((name for name, op_types in _OP_TYPES_BY_FORMAT.items() if node.op_type in op_types), default)


def walk_graphs(graph: Graph) -> Iterator[Graph]:
    """Yield `graph` and its subgraphs as QDQ lowering reads them, with the quantizers of outer scopes."""
    yield graph
    for node in graph.nodes:
        for body in node.subgraphs.values():
            yield from walk_graphs(import_outer_quantizers(body, graph))


def describe_all_layers(graph: Graph) -> dict[Node, QuantizedLayer | FloatLayer]:
    """Describe the layers at any depth of `graph`, except other integer operators such as QAttention."""
    layers = {}
    for scope in walk_graphs(graph):
        recognized = describe_layers(scope)
        for node in scope.nodes:
            if layer := recognized.get(node) or _describe_other_float_layer(node):
                layers[node] = layer
    return layers


def find_float_layers(graph: Graph, arithmetic: str = "exact") -> list[FloatLayerFinding]:
    """Return the layers that accumulate in float under `arithmetic`, or [] if nothing is quantized."""
    if not any(map(get_quantization_format, graph.walk_nodes())):
        return []
    findings = []
    for node, layer in describe_all_layers(graph).items():
        if isinstance(layer, FloatLayer):
            findings.append(FloatLayerFinding(node.label, node.op_type, layer.reason, layer.remedy))
        elif arithmetic == "literal" and not layer.is_integer_operator:
            reason = "literal arithmetic lowers no layer"
            findings.append(FloatLayerFinding(node.label, node.op_type, reason, "Use --arithmetic exact."))
    return findings


def _describe_other_float_layer(node: Node) -> FloatLayer | None:
    """Describe `node` if it multiplies by weights in float and QDQ lowering does not cover its operator."""
    if node.op_type == "MatMulNBits":
        if node.attributes.get("accuracy_level") == _INT8_ACCURACY_LEVEL:
            return None
        return FloatLayer(
            node,
            "only its weights are quantized",
            "Set accuracy_level=4, which quantizes its input to int8 at run time.",
        )
    if node.op_type == "MatMulBnb4":
        return FloatLayer(node, "its weights are 4-bit floats", "Use MatMulNBits with accuracy_level=4.")
    if node.op_type not in WEIGHT_POSITIONS or get_quantization_format(node):
        return None
    remedy = (
        "Quantize it dynamically, to DynamicQuantizeLSTM."
        if node.op_type == "LSTM"
        else "Export it as Conv, MatMul or Gemm nodes, and quantize those."
    )
    return FloatLayer(node, f"{node.op_type} is a float operator", remedy)
