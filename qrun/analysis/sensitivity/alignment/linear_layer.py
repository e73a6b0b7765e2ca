"""A canonical form of convolutions and matrix multiplications, with scales and biases folded in."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from qrun.analysis.sensitivity.alignment.graph_view import GraphView
from qrun.graph.ir import Node
from qrun.numerics.tensor_like import Array

_OP_FAMILIES = {"Conv": "Conv", "ConvTranspose": "ConvTranspose", "MatMul": "Gemm", "Gemm": "Gemm"}
_SIMILARITY_SAMPLE_SIZE = 4096
"""Enough elements to estimate a correlation to about 0.02, at a cost independent of the weight's size."""


@dataclass(frozen=True)
class LinearLayer:
    """`nodes` compute weight * input + bias. The weight's first axis is the output channel."""

    nodes: tuple[Node, ...]
    weight: Array
    bias: Array | None

    @property
    def signature(self) -> tuple[str, tuple[int, ...]]:
        return _OP_FAMILIES[self.nodes[0].op_type], self.weight.shape

    @property
    def output(self) -> str:
        return self.nodes[-1].outputs[0]


def get_channel_axis(node: Node) -> int:
    """Return the output channel axis of the weight of `node`."""
    return 0 if node.op_type == "Conv" or node.attributes.get("transB") else 1


def extract_layer(view: GraphView, node: Node) -> LinearLayer | None:
    """Return `node` as a layer, or None unless it is a convolution or matmul with a constant weight."""
    inputs = view.resolve_inputs(node)
    if node.op_type not in _OP_FAMILIES or node.domain or inputs[1] not in view.constant_values:
        return None
    weight = view.constant_values[inputs[1]]
    bias = view.constant_values.get(inputs[2]) if len(inputs) > 2 else None
    if weight.ndim < 2 or (node.op_type == "MatMul" and weight.ndim > 2):
        return None
    weight = _scale_array(weight.swapaxes(0, get_channel_axis(node)), node.attributes.get("alpha", 1))
    return LinearLayer(
        (node,), weight, None if bias is None else _scale_array(bias.ravel(), node.attributes.get("beta", 1))
    )


def convert_weight_for_node(layer: LinearLayer, node: Node) -> Array:
    """Return the weight of `layer` in the layout of `node`, divided by the node's `alpha`."""
    return _scale_array(
        layer.weight.swapaxes(0, get_channel_axis(node)), 1 / (node.attributes.get("alpha") or 1)
    )


def convert_bias_for_node(bias: Array, node: Node) -> Array:
    """Return `bias` divided by the `beta` of `node`."""
    return _scale_array(bias, 1 / (node.attributes.get("beta") or 1))


def _scale_array(x: Array, factor: float) -> Array:
    return x if factor == 1 else x * factor


def iterate_foldings(view: GraphView, layer: LinearLayer) -> Iterator[LinearLayer]:
    """Yield `layer`, then the result of folding in each per-channel scale or shift that follows it."""
    while True:
        yield layer
        consumer = view.find_sole_consumer(layer.output)
        if consumer is None or (affine := _extract_affine(view, consumer, layer)) is None:
            return
        gain, shift = affine
        weight, bias = layer.weight, layer.bias
        if gain is not None:
            weight = weight * gain.reshape(-1, *[1] * (weight.ndim - 1))
            bias = None if bias is None else bias * gain
        if shift is not None:
            bias = shift if bias is None else bias + shift
        layer = replace(layer, nodes=(*layer.nodes, consumer), weight=weight, bias=bias)


def _extract_affine(
    view: GraphView, node: Node, layer: LinearLayer
) -> tuple[Array | None, Array | None] | None:
    """Return the per-channel gain and shift that `node` applies to `layer`, or None if it is not foldable."""
    constants = [
        view.constant_values[name] for name in view.resolve_inputs(node) if name in view.constant_values
    ]
    channel_count = len(layer.weight)
    if (
        len(constants) != len(node.inputs) - 1
        or layer.bias is not None
        and layer.bias.size not in (1, channel_count)
    ):
        return None
    if node.op_type == "BatchNormalization" and constants[0].size == channel_count:
        scale, shift, mean, variance = constants
        gain = scale / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
        return gain, shift - mean * gain
    if node.op_type not in ("Add", "Mul"):
        return None
    operand = constants[0]
    axis = 1 - layer.weight.ndim
    if operand.size != 1 and not (
        operand.ndim >= -axis and operand.shape[axis] == operand.size == channel_count
    ):
        return None
    return (operand.ravel(), None) if node.op_type == "Mul" else (None, operand.ravel())


def compute_similarity(dequantized: Array, original: Array) -> float:
    """Return about 1 if `dequantized` derives from `original`, even with a wrong scale, else about 0."""
    indices = np.linspace(0, dequantized.size - 1, min(dequantized.size, _SIMILARITY_SAMPLE_SIZE)).astype(
        np.int64
    )
    a, b = (
        np.nan_to_num(x.flat[indices].astype(np.float64), posinf=0, neginf=0) for x in (dequantized, original)
    )
    if a.size < 4 or np.ptp(a) == 0 or np.ptp(b) == 0:
        return float(np.allclose(a, b, rtol=0.05))
    correlation = float(np.corrcoef(a, b)[0, 1])
    # Signs survive clipping, coarse quantization and a wrong scale for one channel.
    a_signs, b_signs = np.sign(a[a != 0]), np.sign(b[a != 0])
    sign_covariance = (
        np.mean(a_signs * b_signs) - a_signs.mean() * b_signs.mean() if a_signs.size >= 16 else 0.0
    )
    return max(correlation, 0.9 * float(sign_covariance) + 0.1 * correlation)
