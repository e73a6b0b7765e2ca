"""Rewrite the valid or customary patterns that `onnx.checker` or ONNX Runtime rejects."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from qrun.graph.editor import GraphEditor
from qrun.graph.ir import Graph, Node
from qrun.passes.quantizers import (
    UnsupportedQuantizationError,
    describe_quantizer,
    is_dequantize_node,
    is_quantize_node,
)

_PROPAGATING_OPS = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")
"""ONNX Runtime repeats a quantizer on the other side of these operators."""
_OUTPUT_DTYPE_OPSET = 21


def repeat_int8_quantizers(graph: Graph, opset: int) -> Graph:
    """Repeat each int8 quantizer across the adjacent `_PROPAGATING_OPS`, which changes no value.

    From opset 21, ONNX Runtime 1.32 gives its own copies an `output_dtype` of int8. On x86 it then converts
    their zero points to uint8, and fails to load the model.
    """
    if opset < _OUTPUT_DTYPE_OPSET:
        return graph
    editor = GraphEditor(graph)
    output_names = {info.name for info in graph.outputs}

    def create_pair(template: Node, source: str, result: str) -> list[Node]:
        quantized = editor.make_unique_name(f"{result}_quantized")
        return [
            Node("", op_type, (x, *template.inputs[1:]), (y,), {}, template.domain, template.opset)
            for op_type, x, y in (
                ("QuantizeLinear", source, quantized),
                ("DequantizeLinear", quantized, result),
            )
        ]

    dequantizers = {node.outputs[0]: node for node in graph.nodes if is_dequantize_node(node)}
    new_nodes = {node: [node] for node in graph.nodes}
    movements = [node for node in graph.nodes if node.op_type in _PROPAGATING_OPS and not node.domain]
    for node in movements:
        name = node.outputs[0]
        is_quantized = name not in output_names and all(map(is_quantize_node, graph.consumers.get(name, ())))
        if not is_quantized and (template := dequantizers.get(node.inputs[0])) and _is_int8(graph, template):
            moved = editor.make_unique_name(f"{name}_moved")
            new_nodes[node] = [
                replace(node, outputs=(moved, *node.outputs[1:])),
                *create_pair(template, moved, name),
            ]
            dequantizers[name] = template
    quantizers = {node.inputs[0]: node for node in graph.nodes if is_quantize_node(node)}
    for node in reversed(movements):
        name = node.outputs[0]
        is_private = name not in output_names and len(graph.consumers.get(name, ())) == 1
        template = quantizers.get(name) if is_private and node.inputs[0] not in dequantizers else None
        if template and _is_int8(graph, template):
            rounded = editor.make_unique_name(f"{node.inputs[0]}_rounded")
            new_nodes[node] = [
                *create_pair(template, node.inputs[0], rounded),
                replace(node, inputs=(rounded, *node.inputs[1:])),
            ]
            quantizers[node.inputs[0]] = template
    return editor.build_graph(node for nodes in new_nodes.values() for node in nodes)


def _is_int8(graph: Graph, node: Node) -> bool:
    """Return whether `node` has one constant scale and an int8 zero point, and rounds an activation."""
    parameters = node.inputs[1:]
    if (
        len(parameters) < 2
        or not graph.constants.keys() >= set(parameters)
        or node.inputs[0] in graph.constants
    ):
        return False
    try:
        description = describe_quantizer(graph, node)
    except UnsupportedQuantizationError:
        return False
    return description.is_per_tensor and description.dtype == np.int8


def decompose_unregistered_nodes(graph: Graph) -> Graph:
    """Write SimplifiedLayerNormalization as standard operators, with the statistics in float32.

    onnxruntime-genai puts it in the standard domain, where `onnx.checker` rejects it. ONNX Runtime fuses the
    standard operators to it again.
    """
    editor = GraphEditor(graph)
    nodes: list[Node] = []

    def emit_node(origin: Node, op_type: str, *inputs: str, **attributes: object) -> str:
        output = editor.make_unique_name(f"{origin.outputs[0]}_{op_type}")
        nodes.append(Node(output, op_type, inputs, (output,), attributes, opset=origin.opset))
        return output

    for node in graph.nodes:
        is_unregistered = (node.domain, node.op_type) == ("", "SimplifiedLayerNormalization")
        gain = graph.constants.get(node.inputs[1]) if is_unregistered else None
        if gain is None or any(node.outputs[1:]) or node.attributes.get("axis", -1) != -1:
            nodes.append(node)
            continue
        x = node.inputs[0]
        if gain.dtype != np.float32:
            x = emit_node(node, "Cast", x, to=TensorProto.FLOAT)
        exponent, epsilon, axes = (
            editor.add_constant(f"{node.outputs[0]}_constant", np.asarray(value))
            for value in (np.float32(2), np.float32(node.attributes.get("epsilon", 1e-5)), np.array([-1]))
        )
        squares = emit_node(node, "Pow", x, exponent)
        if node.opset >= 18:
            mean = emit_node(node, "ReduceMean", squares, axes)
        else:
            mean = emit_node(node, "ReduceMean", squares, axes=(-1,))
        y = emit_node(node, "Div", x, emit_node(node, "Sqrt", emit_node(node, "Add", mean, epsilon)))
        if gain.dtype != np.float32:
            y = emit_node(node, "Cast", y, to=helper.np_dtype_to_tensor_dtype(gain.dtype))
        nodes.append(Node(node.name, "Mul", (y, node.inputs[1]), node.outputs[:1], opset=node.opset))
    return editor.build_graph(nodes)
