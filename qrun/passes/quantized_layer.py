"""Recognize the convolutions and matrix multiplications whose operands are quantized.

Exporters write the same layer in many ways. `describe_layers` turns each into a `QuantizedLayer`, or gives
the reason that it has no integer form.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from qrun.graph.ir import Graph, Node
from qrun.graph.op_traits import LAYER_OPERAND_NAMES, OpTrait, find_op_types
from qrun.numerics.tensor_like import Array
from qrun.numerics.weight_sums import MAX_ACCUMULATOR_MAGNITUDE, MAX_BYTE_DIFFERENCE, sum_weights_by_sign
from qrun.passes.constant_folding import fold_parameter
from qrun.passes.graph_cache import cache_per_graph
from qrun.passes.operator_operands import describe_integer_operand, find_operand_names
from qrun.passes.quantizers import (
    QuantizedTensor,
    UnsupportedQuantizationError,
    describe_quantizer,
    get_activation_bounds,
    is_dequantize_node,
    is_fake_quantizer,
    is_quantize_node,
)
from qrun.passes.weight_axes import (
    align_input_to_output_channels,
    align_to_output_channels,
    find_constant_shape,
    get_output_channel_view,
)

LAYER_OPS = frozenset(("Conv", "ConvTranspose", "MatMul", "Gemm"))
MOVEMENT_OPS = find_op_types(OpTrait.LOWERS_UNCHANGED)
TRANSPARENT_OPS = MOVEMENT_OPS | {"Relu"}
"""The operators that may stand between a quantizer and its layer. Relu clips at the zero point."""
_SCALE_TOLERANCE = 1e-6
"""Scales that differ by a few float32 roundings count as equal."""
_MAX_MOVEMENT_COUNT = 16
"""Exporters put a few such nodes after a quantizer. The limit keeps the pass linear on any graph."""


@dataclass(frozen=True, kw_only=True, eq=False)
class QuantizedLayer:
    """A convolution or matrix multiplication that can accumulate in integers.

    `node` is a float operator of `LAYER_OPS` behind quantizers, whose `input` has one scale, or an integer
    operator of `LAYER_OPERAND_NAMES`. Per-channel parameters of `weights` are in the order of the output
    channels.
    """

    node: Node
    input: QuantizedTensor
    weights: QuantizedTensor
    stored_input: QuantizedTensor
    """`input` as its quantizer has it. If it has several scales, they are factors of `weights.scale`, and
    `input.scale` is 1."""
    stored_weights: QuantizedTensor
    """`weights` as its quantizer has them, before any Transpose or Reshape."""
    integer_bias: QuantizedTensor | None
    """The bias, if it is int32 with the accumulator's scale. Any other bias is added in float."""
    needs_wide_accumulator: bool
    """Whether 8-bit products plus `integer_bias` could overflow int32."""
    is_standard: bool
    """Whether ONNX Runtime's 8-bit operators accept its operands and bias as they are."""
    outputs: tuple[LayerOutput, ...]
    """The quantizers of the layer's result."""
    operand_names: Mapping[str, str] = field(default_factory=dict)
    """For an integer operator, the tensor behind each operand name, such as "x", "w_scale" or "y"."""

    @property
    def is_integer_operator(self) -> bool:
        """Whether the model states the integer operator, so that the layer needs no lowering."""
        return self.node.op_type not in LAYER_OPS

    @property
    def float_bias(self) -> str:
        """The name of the bias that is added in float, or "" if there is none."""
        if self.is_integer_operator:
            return self.operand_names.get("float_bias", "")
        return self.node.inputs[2] if len(self.node.inputs) > 2 and self.integer_bias is None else ""

    @property
    def operand_nodes(self) -> tuple[Node, ...]:
        """The quantizers and data movement in front of `node`."""
        operands = filter(None, (self.input, self.weights, self.integer_bias))
        nodes = (node for operand in operands for node in (operand.quantizer, *operand.movements))
        return tuple(node for node in nodes if node is not self.node)


@dataclass(frozen=True, kw_only=True, eq=False)
class LayerOutput:
    """A quantizer of a layer's result, directly or after `activation`, a Relu or Clip."""

    tensor: QuantizedTensor
    activation: Node | None
    is_requantized: bool
    """Whether the accumulator is scaled straight to quantized values, and not through the float result."""


class FloatLayer(NamedTuple):
    """A layer that runs in float, why, and the change to the model that would make it integer."""

    node: Node
    reason: str
    remedy: str


type LayerDescriptions = Mapping[Node, QuantizedLayer | FloatLayer]


@cache_per_graph
def describe_layers(graph: Graph) -> LayerDescriptions:
    """Describe each convolution and matrix multiplication of `graph` in order, not those of its subgraphs.

    An integer operator is omitted if it is malformed, or if the dtype of an operand is unknown.
    """
    layers = {
        **describe_float_operators(graph),
        **_describe_nodes(graph, LAYER_OPERAND_NAMES, _describe_integer_operator),
    }
    return {node: layers[node] for node in graph.nodes if node in layers}


@cache_per_graph
def describe_float_operators(graph: Graph) -> LayerDescriptions:
    """Return the part of `describe_layers` that lowering needs: Conv, ConvTranspose, MatMul and Gemm."""
    return _describe_nodes(graph, LAYER_OPS, _describe_float_operator)


def _describe_nodes(
    graph: Graph, op_types: Collection[str], describe: Callable[[Graph, Node], QuantizedLayer | None]
) -> LayerDescriptions:
    layers: dict[Node, QuantizedLayer | FloatLayer] = {}
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            if node.op_type in op_types and len(node.inputs) > 1 and len(node.outputs) == 1:
                try:
                    if layer := describe(graph, node):
                        layers[node] = layer
                except UnsupportedQuantizationError as error:
                    layers[node] = FloatLayer(node, error.reason, error.remedy)
    return layers


def _describe_integer_operator(graph: Graph, node: Node) -> QuantizedLayer | None:
    names = find_operand_names(graph, node)
    x = describe_integer_operand(graph, node, names, "x")
    weights = describe_integer_operand(graph, node, names, "w")
    if x is None or weights is None:
        return None
    y = describe_integer_operand(graph, node, names, "y") if "y_zero_point" in names else None
    integer_bias = None
    if "bias" in names and x.is_per_tensor:
        limits = np.iinfo(np.int32)
        integer_bias = QuantizedTensor(
            quantizer=node,
            scale=np.asarray(x.scale * weights.scale),
            zero_point=np.zeros(weights.scale.shape, np.int32),
            minimum=limits.min,
            maximum=limits.max,
            is_dynamic=x.is_dynamic or weights.is_dynamic,
        )
    return QuantizedLayer(
        node=node,
        input=x,
        weights=weights,
        stored_input=x,
        stored_weights=weights,
        integer_bias=integer_bias,
        needs_wide_accumulator=False,  # The specification lets these operators wrap.
        is_standard=True,
        outputs=(LayerOutput(tensor=y, activation=None, is_requantized=True),) if y else (),
        operand_names=names,
    )


def _describe_float_operator(graph: Graph, node: Node) -> QuantizedLayer | None:
    if node.domain:
        return None
    stored_input = _describe_operand(graph, node.inputs[0], "input")
    stored_weights = _describe_operand(graph, node.inputs[1], "weight tensor")
    weight_shape = find_constant_shape(graph, node.inputs[1]) or ()
    x = align_input_to_output_channels(node, stored_input, weight_shape)
    if node.op_type == "Gemm" and node.attributes.keys() - {"alpha", "beta", "transA", "transB"}:
        raise UnsupportedQuantizationError(
            "it has the attribute broadcast", "Convert the model to opset 7 or later."
        )
    if x.float_dtype != stored_weights.float_dtype:
        raise UnsupportedQuantizationError(
            "its operands have different float types", "Give both scales one type."
        )
    weights = align_to_output_channels(graph, node, stored_weights)
    if not is_multiplier_accurate(x, weights, None):
        raise UnsupportedQuantizationError(
            "the product of its scales is outside the range of float32", "Calibrate its quantizers again."
        )
    if not stored_input.is_per_tensor:
        x, weights = _fold_input_scales(x, weights)
    integer_bias, bias_magnitudes = _match_integer_bias(graph, node, x, weights)
    bounds = _bound_accumulators(graph, node, weights, weight_shape, int(bias_magnitudes.max(initial=0)))
    if bias_magnitudes.size != 1 and bounds.size not in (1, bias_magnitudes.size):
        raise UnsupportedQuantizationError(
            "its bias does not fit its weights", "Give it one value per channel."
        )
    needs_wide_accumulator = bool(np.any(bounds + bias_magnitudes >= 2**31))
    if node.op_type.startswith("Conv") and math.prod(weight_shape[2:]) * MAX_BYTE_DIFFERENCE**2 >= 2**31:
        raise UnsupportedQuantizationError(
            "one channel of its kernel could overflow a 32-bit accumulator", "Use a smaller kernel."
        )
    is_standard = (
        node.op_type != "ConvTranspose"
        and x.is_standard
        and stored_input.is_per_tensor
        and weights.is_standard
        and (integer_bias is not None or not any(node.inputs[2:]))
        and not (needs_wide_accumulator and bounds.max() > MAX_ACCUMULATOR_MAGNITUDE)
    )
    layer = QuantizedLayer(
        node=node,
        input=x,
        weights=weights,
        stored_input=stored_input,
        stored_weights=stored_weights,
        integer_bias=integer_bias,
        needs_wide_accumulator=needs_wide_accumulator,
        is_standard=is_standard,
        outputs=(),
    )
    return replace(layer, outputs=_describe_outputs(graph, layer))


def _fold_input_scales(
    x: QuantizedTensor, weights: QuantizedTensor
) -> tuple[QuantizedTensor, QuantizedTensor]:
    """Return `x` with scale 1, and `weights` with the product of both scales for each output channel."""
    scale = x.scale * weights.scale
    zero_point = np.broadcast_to(weights.zero_point, scale.shape).copy()
    return replace(x, scale=np.ones((), np.float32)), replace(weights, scale=scale, zero_point=zero_point)


def _describe_operand(graph: Graph, name: str, description: str) -> QuantizedTensor:
    """Describe the quantizer that produces `name`, possibly through data movement."""
    movements: list[Node] = []
    node = graph.producers.get(name)
    while node is not None and _is_movement(node, name) and len(movements) < _MAX_MOVEMENT_COUNT:
        movements.insert(0, node)
        name = node.inputs[0]
        node = graph.producers.get(name)
    if node is None or not (is_dequantize_node(node) or is_fake_quantizer(node)):
        source = "" if node is None else f": it comes from {node.op_type} {node.label!r}"
        raise UnsupportedQuantizationError(
            f"its {description} is not quantized{source}",
            f"Put QuantizeLinear and DequantizeLinear directly before its {description}.",
        )
    tensor = describe_quantizer(graph, node)
    if tensor.dtype.itemsize > 2:
        raise UnsupportedQuantizationError(
            f"its {description} is {tensor.dtype}", "Quantize it to 16 bits or fewer."
        )
    return replace(tensor, movements=tuple(movements))


def _is_movement(node: Node, output_name: str) -> bool:
    return (
        node.op_type in TRANSPARENT_OPS
        and not node.domain
        and bool(node.inputs)
        and node.outputs[0] == output_name
    )


def _match_integer_bias(
    graph: Graph, node: Node, x: QuantizedTensor, weights: QuantizedTensor
) -> tuple[QuantizedTensor | None, Array]:
    """Return the bias of `node` if it can be added to the accumulator as it is, and its magnitudes."""
    no_match = None, np.zeros(1, np.int64)
    dequantizer = graph.producers.get(node.inputs[2]) if len(node.inputs) > 2 else None
    if dequantizer is None or not is_dequantize_node(dequantizer):
        return no_match
    if node.attributes.get("alpha", 1.0) != 1 or node.attributes.get("beta", 1.0) != 1:
        return no_match
    try:
        bias = describe_quantizer(graph, dequantizer)
    except UnsupportedQuantizationError:
        return no_match
    values = fold_parameter(graph, dequantizer.inputs[0])
    if values is None or values.dtype != np.int32 or values.ndim != 1 or bias.zero_point.any():
        return no_match
    if not {bias.scale.size, weights.scale.size} <= {1, values.size} or bias.float_dtype != x.float_dtype:
        return no_match
    if not np.all(np.abs(bias.scale / (x.scale * weights.scale) - 1) <= _SCALE_TOLERANCE):
        return no_match
    return bias, np.abs(values.astype(np.int64))


def _bound_accumulators(
    graph: Graph, node: Node, weights: QuantizedTensor, shape: tuple[int, ...], max_bias: int
) -> Array:
    """Return a bound on a sum of byte products, per channel where a loose bound could overflow."""
    if len(shape) < 2 or 0 in shape:
        return np.array([MAX_ACCUMULATOR_MAGNITUDE])
    view = get_output_channel_view(node, np.broadcast_to(np.int8(0), shape))
    k = shape[-2] if node.op_type == "MatMul" else math.prod(view.shape[2:])
    loose_bound = k * MAX_BYTE_DIFFERENCE**2
    is_stored = weights.is_standard and weights.quantizer.inputs[0] in graph.constants
    if max_bias + loose_bound < 2**31 or not is_stored:
        return np.array([loose_bound])
    channels = get_output_channel_view(node, graph.constants[weights.quantizer.inputs[0]])
    matrix = channels.reshape(math.prod(view.shape[:2]), -1).T
    positive_sums, negative_sums = sum_weights_by_sign(matrix, weights.zero_point.reshape(-1))
    return MAX_BYTE_DIFFERENCE * (positive_sums - negative_sums)


def _describe_outputs(graph: Graph, layer: QuantizedLayer) -> tuple[LayerOutput, ...]:
    outputs = []
    for quantizer, activation in find_output_quantizers(graph, layer.node):
        try:
            y = describe_quantizer(graph, quantizer)
        except UnsupportedQuantizationError:
            continue
        is_supported = y.dtype in (np.uint8, np.int8) or y.dtype.itemsize == layer.input.dtype.itemsize == 2
        is_requantized = (
            is_quantize_node(quantizer)
            and is_supported
            and y.is_per_tensor
            and y.float_dtype == layer.input.float_dtype == np.float32
            and not layer.float_bias
            and is_multiplier_accurate(layer.input, layer.weights, y)
        )
        outputs.append(LayerOutput(tensor=y, activation=activation, is_requantized=is_requantized))
    return tuple(outputs)


def find_output_quantizers(graph: Graph, node: Node) -> list[tuple[Node, Node | None]]:
    """Return each quantizer of the result of `node`, with the Relu or constant Clip before it, if any."""

    def find_consumers(producer: Node) -> list[Node]:
        name = producer.outputs[0] if producer.outputs else ""
        return [consumer for consumer in graph.consumers.get(name, ()) if consumer.inputs[:1] == (name,)]

    activations = [each for each in find_consumers(node) if get_activation_bounds(graph, each) is not None]
    return [
        (consumer, activation)
        for activation in (None, *activations)
        for consumer in find_consumers(activation or node)
        if is_quantize_node(consumer) or is_fake_quantizer(consumer)
    ]


def is_multiplier_accurate(a: QuantizedTensor, b: QuantizedTensor, y: QuantizedTensor | None) -> bool:
    """Return whether float32 computes `a.scale * b.scale / y.scale` without overflow or harmful underflow."""
    divisor = np.float32(1) if y is None else y.scale
    exact = a.scale.astype(np.float64) * b.scale / divisor
    negligible = 2.0**-48  # Times any int32 accumulator, this is far below one LSB.
    return bool(np.all(np.abs(a.scale * b.scale / divisor - exact) <= _SCALE_TOLERANCE * exact + negligible))
