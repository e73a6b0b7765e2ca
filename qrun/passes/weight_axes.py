"""Follow the shape of constant weights, and per-channel scales, to the output channels of a layer."""

import math
from dataclasses import replace

import numpy as np

from qrun.errors import QrunError
from qrun.graph.ir import Graph, Node
from qrun.graph.op_traits import OpTrait, find_op_types
from qrun.kernels.registry import find_kernel
from qrun.numerics.tensor_like import Array
from qrun.passes.constant_folding import fold_parameter
from qrun.passes.quantizers import QuantizedTensor, UnsupportedQuantizationError, is_fake_quantizer

_SAME_SHAPE_OPS = find_op_types(OpTrait.KEEPS_SHAPE)
_MOVEMENT_OPS = find_op_types(OpTrait.LOWERS_UNCHANGED) - {"MaxPool"}
_BROADCASTING_OPS = frozenset(("Add", "Sub", "Mul", "Div"))
_CHANNEL_PRESERVING_OPS = frozenset(("Identity", "MaxPool"))
_MAX_DEPTH = 10
"""Exporters prepare weights with a few nodes. The limit bounds the recursion on any other graph."""


def find_constant_shape(graph: Graph, name: str, max_depth: int = _MAX_DEPTH) -> tuple[int, ...] | None:
    """Return the shape of `name` if it is a constant, possibly scaled, quantized or rearranged."""
    if name in graph.constants:
        return graph.constants[name].shape
    node = graph.producers.get(name)
    if node is None or not node.inputs or not max_depth:
        return None
    if node.op_type in _SAME_SHAPE_OPS:
        return find_constant_shape(graph, node.inputs[0], max_depth - 1)
    if node.op_type in _MOVEMENT_OPS:
        shape = find_constant_shape(graph, node.inputs[0], max_depth - 1)
        moved = None if shape is None else _apply_movement(graph, node, np.broadcast_to(np.int8(0), shape))
        return None if moved is None else moved.shape
    if node.op_type not in _BROADCASTING_OPS and not is_fake_quantizer(node):
        return None
    shapes = []
    for input_name in node.inputs:
        if (shape := find_constant_shape(graph, input_name, max_depth - 1)) is None:
            return None
        shapes.append(shape)
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


def _apply_movement(graph: Graph, node: Node, values: Array) -> Array | None:
    """Return what `node` makes of `values` in place of its first input, or None if that is not known."""
    parameters = {name: fold_parameter(graph, name) for name in node.inputs[1:] if name}
    kernel = find_kernel(node)
    if kernel is None or node.op_type not in _MOVEMENT_OPS or any(x is None for x in parameters.values()):
        return None
    try:
        return np.asarray(kernel.function(values, *map(parameters.get, node.inputs[1:]), **node.attributes))
    except QrunError, TypeError, ValueError:  # Running the node reports the error, with the node's name.
        return None


def get_output_channel_view(layer: Node, weights: Array) -> Array:
    """Return `weights`, of rank 2 or more, as [group, output channel, ...]. Only ConvTranspose has groups."""
    if layer.op_type != "ConvTranspose":
        is_first_axis = layer.op_type == "Conv" or layer.attributes.get("transB")
        return np.moveaxis(weights, 0 if is_first_axis else -1, 0)[None]
    group = layer.attributes.get("group", 1)
    if group < 1 or len(weights) % group:
        raise UnsupportedQuantizationError(f"group is {group}", "Make group a divisor of the channel count.")
    return weights.reshape(group, len(weights) // group, *weights.shape[1:]).swapaxes(1, 2)


def align_to_output_channels(graph: Graph, layer: Node, weights: QuantizedTensor) -> QuantizedTensor:
    """Return `weights` with one scale and zero point in all, or for each output channel of `layer`."""
    if weights.is_per_tensor:
        return weights
    # Label each weight with the index of its scale, and move the labels as the graph moves the weights.
    indices = None
    shape = find_constant_shape(graph, weights.quantizer.outputs[0])
    if shape and -len(shape) <= weights.axis < len(shape) and shape[weights.axis] == weights.scale.size:
        trailing_ones = (1,) * (len(shape) - 1 - weights.axis % len(shape))
        labels = np.arange(weights.scale.size, dtype=np.int32).reshape(-1, *trailing_ones)
        indices = np.broadcast_to(labels, shape)
    for node in weights.movements:
        indices = None if indices is None else _apply_movement(graph, node, indices)
    if indices is None or indices.ndim < 2 or not indices.size:
        raise UnsupportedQuantizationError(
            "its second operand has several scales, but is not a constant matrix", "Quantize it per tensor."
        )
    view = get_output_channel_view(layer, indices)
    # An axis of stride 0 repeats one label, so one index of it is enough.
    view = view[:, :, *(slice(None) if stride else slice(1) for stride in view.strides[2:])]
    by_channel = view.reshape(math.prod(view.shape[:2]), -1)
    channel_indices = by_channel[:, 0]
    if not np.all(by_channel == channel_indices[:, None]):
        raise UnsupportedQuantizationError(
            "its weight scales vary within an output channel",
            f"Set the axis of {weights.quantizer.label!r} to that of the output channels.",
        )
    if np.array_equal(channel_indices, np.arange(weights.scale.size)):
        return weights
    return replace(
        weights, scale=weights.scale[channel_indices], zero_point=weights.zero_point[channel_indices]
    )


def align_input_to_output_channels(
    layer: Node, x: QuantizedTensor, shape: tuple[int, ...]
) -> QuantizedTensor:
    """Return the input `x` with one zero point, and one scale in all or for each output channel of `layer`.

    `shape` is that of the weights, or () if they are not constant.

    NNCF gives the input of a depthwise convolution one scale per channel. Each sum still has one scale.
    """
    if x.is_per_tensor:
        return x
    remedy = "Quantize the input per tensor."
    group = layer.attributes.get("group", 1)
    is_per_channel = (
        layer.op_type == "Conv"
        and len(shape) > 2
        and x.axis in (1, 1 - len(shape))
        and x.scale.size == group * shape[1]
        and shape[0] % group == 0
        and all(node.op_type in _CHANNEL_PRESERVING_OPS for node in x.movements)
    )
    if not is_per_channel or np.ptp(x.scale.reshape(group, -1), axis=1).any():
        raise UnsupportedQuantizationError("its input has several scales", remedy)
    if np.any(x.zero_point != x.zero_point[0]):
        raise UnsupportedQuantizationError(
            "its input has several zero points", "Quantize the input symmetrically, or per tensor."
        )
    scale = x.scale[:: shape[1]].repeat(shape[0] // group)
    return replace(x, scale=scale, zero_point=x.zero_point[:1].reshape(()))
