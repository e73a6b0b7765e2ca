"""Relate a tensor or a bias to its quantized layer, through the descriptions that `qrun.passes` makes."""

from collections.abc import Mapping

import numpy as np

from qrun.analysis.verification.dequantized_tensors import try_describe_quantizer
from qrun.graph.ir import Graph, Node
from qrun.numerics.tensor_like import Array
from qrun.passes.qdq_patterns import find_consumer
from qrun.passes.quantized_layer import QuantizedLayer, describe_layers, find_output_quantizers
from qrun.passes.quantizers import is_dequantize_node, is_fake_quantizer

_MAX_RESCALING_NODES = 2
"""A Cast and a Mul stand between a MatMulInteger or a ConvInteger and the Add of its bias."""


def index_layers_by_result(graph: Graph) -> dict[str, Node]:
    """Return the layer behind each tensor that holds a layer's result, activated or quantized."""
    layers = {}
    for layer in describe_layers(graph):
        pairs = find_output_quantizers(graph, layer)
        for node in (layer, *(node for pair in pairs for node in pair if node)):
            activation = find_consumer(graph, node.outputs[0], "Relu", "Clip")
            layers.update(dict.fromkeys((activation or node).outputs[:1] + node.outputs[:1], layer))
    return layers


def find_stored_integers(graph: Graph, name: str, values: Mapping[str, Array]) -> Array | None:
    """Return the integers behind the float tensor `name`, if a quantizer produces it."""
    node = graph.producers.get(name)
    if node is not None and is_dequantize_node(node):
        return values[node.inputs[0]]
    if node is None or not is_fake_quantizer(node):
        return None
    # A bias of more than 16 bits has no description. QONNX has the scale in its second input.
    tensor = try_describe_quantizer(graph, node)
    scale = values[node.inputs[1]] if tensor is None else tensor.scale
    bias = values[name]
    return np.rint(bias / _reshape_like(scale, bias)) if scale.size in (1, bias.size) else None


def find_accumulator_scale(
    graph: Graph, add: Node, bias_index: int, values: Mapping[str, Array]
) -> Array | None:
    """Return `x_scale * w_scale` in the shape of the bias, if `add` adds that bias to a layer's result."""
    layers = describe_layers(graph)
    node = graph.producers.get(add.inputs[1 - bias_index])
    if node not in layers:
        node = _find_rescaled_layer(graph, node)
    layer = layers.get(node) if node else None
    if not isinstance(layer, QuantizedLayer):
        return None
    names = layer.operand_names
    if layer.input.is_dynamic or layer.weights.is_dynamic:
        if not {names.get("x_scale"), names.get("w_scale")} <= values.keys():
            return None
        scale = values[names["x_scale"]] * values[names["w_scale"]]
    else:
        scale = layer.input.scale * layer.weights.scale
    bias = values[add.inputs[bias_index]]
    return _reshape_like(np.asarray(scale), bias) if scale.size in (1, bias.size) else None


def _find_rescaled_layer(graph: Graph, node: Node | None) -> Node | None:
    """Return the integer operator whose description includes the bias that follows `node`."""
    for _ in range(_MAX_RESCALING_NODES):
        node = graph.producers.get(node.inputs[0]) if node and node.inputs else None
    layer = describe_layers(graph).get(node) if node else None
    has_bias = isinstance(layer, QuantizedLayer) and layer.is_integer_operator and layer.float_bias
    return node if has_bias else None


def _reshape_like(parameter: Array, bias: Array) -> Array:
    return parameter.reshape(bias.shape if parameter.size > 1 else ())
