"""Find the tensor that golden vectors export as a layer's output, and the operands that produce it."""

from dataclasses import dataclass, field

import numpy as np

from qrun.graph.ir import Graph, Node
from qrun.graph.op_traits import get_operands_by_name
from qrun.numerics.quantization import quantize
from qrun.numerics.tensor_like import Array
from qrun.passes.operator_operands import find_operand_names
from qrun.passes.qdq_patterns import find_consumer, get_source_node
from qrun.passes.quantized_layer import LAYER_OPS, find_output_quantizers
from qrun.passes.quantizers import (
    QuantizedTensor,
    UnsupportedQuantizationError,
    describe_quantizer,
    get_activation_bounds,
    is_fake_quantizer,
    is_quantize_node,
)


@dataclass(frozen=True)
class AdjacentOperands:
    """The output ("y") of a node and the operands that adjacent nodes apply for it, by operand name.

    `names` holds tensors of the graph, and `constants` values that the graph does not store.
    `is_fake_quantized` is set if the tensor "y" holds the quantized values as dequantized floats.
    """

    names: dict[str, str]
    constants: dict[str, Array] = field(default_factory=dict)
    is_fake_quantized: bool = False


def find_adjacent_operands(prepared: Graph, original_graph: Graph, node: Node) -> AdjacentOperands:
    """Return the adjacent operands of `node`, which is in `prepared`."""
    result = node.outputs[0]
    if node.op_type in ("ConvInteger", "MatMulInteger"):
        return AdjacentOperands(find_operand_names(prepared, node))
    names = {"y": result}
    clip = find_consumer(prepared, result, "Clip")
    if clip is not None and clip.origins:  # The QDQ group's activation, lowered to quantized values.
        names = {"y_min": clip.inputs[1], "y_max": clip.inputs[2], "y": clip.outputs[0]}
    source = get_source_node(node)
    candidates = find_output_quantizers(original_graph, source) if source.op_type in LAYER_OPS else []
    for quantizer, activation in candidates:
        output = quantizer.outputs[0]
        reads_float_result = (
            result == source.outputs[0] and get_source_node(prepared.producers[output]) is quantizer
        )
        if reads_float_result and is_quantize_node(quantizer):
            names = {**get_operands_by_name("QuantizeLinear", ("", *quantizer.inputs[1:])), "y": output}
        elif not reads_float_result and output != names["y"]:
            continue
        try:
            tensor = describe_quantizer(original_graph, quantizer)
        except UnsupportedQuantizationError:
            break
        if not tensor.is_per_tensor:
            break
        constants = _compute_bounds(original_graph, tensor, activation)
        if is_fake_quantizer(quantizer):
            constants |= {"y_scale": tensor.scale.reshape(()), "y_zero_point": tensor.zero_point.reshape(())}
            return AdjacentOperands({"y": output}, constants, is_fake_quantized=True)
        consumers = original_graph.consumers.get(output, [])
        if [consumer.op_type for consumer in consumers] == ["Clip"] and get_activation_bounds(
            original_graph, consumers[0]
        ):
            names["y"] = consumers[0].outputs[0]  # This Clip sets the quantizer's range.
        return AdjacentOperands(names, constants)
    return AdjacentOperands(names)


def _compute_bounds(graph: Graph, tensor: QuantizedTensor, activation: Node | None) -> dict[str, Array]:
    """Return the range of `tensor` after `activation`, unless it is that of the exported dtype."""
    zero_point = tensor.zero_point.reshape(()).astype(np.int8 if tensor.is_sub_byte else tensor.dtype)
    float_bounds = (activation and get_activation_bounds(graph, activation)) or (-np.inf, np.inf)
    with np.errstate(all="ignore"):
        quantized = quantize(np.array(float_bounds, np.float32), tensor.scale.reshape(()), zero_point)
    bounds = np.clip(np.asarray(quantized), tensor.minimum, tensor.maximum)
    limits = np.iinfo(bounds.dtype)
    return {} if bounds.tolist() == [limits.min, limits.max] else {"y_min": bounds[0], "y_max": bounds[1]}
