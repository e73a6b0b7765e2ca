"""Switch a lowered graph to another runtime's arithmetic, and find the nodes that cannot be switched."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qrun.graph.ir import MICROSOFT, Graph, Node
from qrun.graph.op_traits import (
    EXACT_OPS,
    LAYER_OPERAND_NAMES,
    OPERAND_NAMES,
    get_operands_by_name,
    get_quantized_operand,
)
from qrun.kernels.quantized.internal_domains import LOWERED_LAYER_DOMAIN, WIDE_ACCUMULATOR_DOMAIN
from qrun.kernels.quantized.target_emulation import TARGET_DOMAIN
from qrun.numerics.fixed_point_reductions import is_softmax_supported
from qrun.numerics.quantization import convert_to_int8
from qrun.numerics.target_arithmetic import TARGETS
from qrun.numerics.tensor_like import Array
from qrun.passes.constant_folding import find_varying_tensors, fold_parameter

_INTERNAL_ATTRIBUTES = ("target", "as_unsigned")
_QDQ_PAIR = ["QuantizeLinear", "DequantizeLinear"]
_NEVER_ROUNDS = EXACT_OPS | {"ConvInteger", "MatMulInteger"}
_SAME_IN_ONNX_RUNTIME = frozenset(
    (*OPERAND_NAMES, "DynamicQuantizeLinear", "GatherBlockQuantized", "Add", "Sub", "Mul", "Div", "Sqrt")
) - {"QLinearReduceMean"}
_POOL_OPS = ("QLinearAveragePool", "QLinearGlobalAveragePool")
_SOFTMAX_REQUIREMENT = "needs an 8-bit input, and an output with scale 1/256 and the lowest zero point"


def apply_target_arithmetic(lowered: Graph, original_graph: Graph, arithmetic: str) -> Graph:
    """Return `lowered` with the kernels of `arithmetic`. `original_graph` precedes QDQ lowering."""
    varying = find_varying_tensors(lowered)
    nodes = []
    for node in lowered.nodes:
        if node.subgraphs:
            sources = original_graph.producers[next(filter(None, node.outputs))].subgraphs
            bodies = {
                key: apply_target_arithmetic(body, sources[key], arithmetic)
                for key, body in node.subgraphs.items()
            }
            node = node.replace_subgraphs(bodies)
        elif (
            not varying.isdisjoint(node.outputs)
            and has_target_kernel(node, arithmetic)
            and not find_parameter_conflict(lowered, node, arithmetic)
        ):
            node = move_to_target_domain(node, target=arithmetic)
            if TARGETS[arithmetic].saturates_pairs and is_converted_to_uint8(node, original_graph):
                node = move_to_target_domain(node, as_unsigned=1)
        nodes.append(node)
    return replace(lowered, nodes=tuple(nodes))


def move_to_target_domain(node: Node, **added: str | int) -> Node:
    """Return `node` in the domain of the target emulation kernels, with the attributes `added`."""
    attributes = {**node.attributes, **added}
    if node.domain == LOWERED_LAYER_DOMAIN:
        attributes["lowered"] = 1
    return replace(node, domain=TARGET_DOMAIN, attributes=attributes, origins=node.origins or (node,))


def restore_standard_domain(node: Node) -> Node:
    """Return `node` as an operator that a model file can hold. Opset 1 implies com.microsoft."""
    if node.domain not in (TARGET_DOMAIN, WIDE_ACCUMULATOR_DOMAIN):
        return node
    attributes = {key: value for key, value in node.attributes.items() if key not in _INTERNAL_ATTRIBUTES}
    return replace(node, domain=MICROSOFT if node.opset == 1 else "", attributes=attributes)


def has_target_kernel(node: Node, arithmetic: str) -> bool:
    target = TARGETS[arithmetic]
    if node.domain == LOWERED_LAYER_DOMAIN:  # No target is known to run these forms in integers.
        return False
    if node.op_type in LAYER_OPERAND_NAMES:
        return target.saturates_pairs or "y_scale" in get_operands_by_name(node.op_type, node.inputs)
    if node.op_type in ("QLinearAdd", "QLinearMul"):
        return target.elementwise is not None
    if node.op_type in (*_POOL_OPS, "QLinearSoftmax"):
        return target.has_integer_reductions
    if node.op_type == "QLinearReduceMean":
        return target.has_mean
    return node.op_type == "QuantizeLinear" and target.rounds_ties_away


def find_parameter_conflict(graph: Graph, node: Node, arithmetic: str) -> str:
    """Return why the target's pool or Softmax cannot take the scales and zero points of `node`, or ""."""
    target = TARGETS[arithmetic]
    is_mean = node.op_type == "QLinearGlobalAveragePool" and target.has_mean
    if not target.has_integer_reductions or is_mean or node.op_type not in (*_POOL_OPS, "QLinearSoftmax"):
        return ""
    x, y = (_fold_quant_params(graph, node, operand) for operand in ("x", "y"))
    if x is None or y is None:
        return "needs constant scalars as its scales and zero points"
    if node.op_type == "QLinearSoftmax":
        return "" if is_softmax_supported(x[0], *y) else _SOFTMAX_REQUIREMENT
    if x[0].item() == y[0].item() and convert_to_int8(x[1]).item() == convert_to_int8(y[1]).item():
        return ""
    return "cannot rescale, but its input and output have different scales or zero points"


def _fold_quant_params(graph: Graph, node: Node, operand: str) -> tuple[Array, Array] | None:
    """Return the scale and the zero point of `operand` if they are constant, and valid for 8-bit values."""
    _, scale_name, zero_point_name = get_quantized_operand(node, operand)
    scale = fold_parameter(graph, scale_name)
    zero_point = fold_parameter(graph, zero_point_name)
    if not zero_point_name and (dtype := graph.dtypes.get(node.inputs[0])) is not None:
        zero_point = np.zeros((), dtype)
    if scale is None or zero_point is None or scale.size != 1 or zero_point.size != 1:
        return None
    return (scale, zero_point) if zero_point.dtype in (np.int8, np.uint8) else None


def explain_uncovered_nodes(prepared: Graph, arithmetic: str) -> list[str]:
    """Return a sentence for each pool or Softmax that the target could run only with other parameters."""
    sentences = []
    for graph, node in _walk_uncovered_nodes(prepared, arithmetic) if arithmetic in TARGETS else ():
        conflict = find_parameter_conflict(graph, node, arithmetic)
        if node.op_type == "Softmax" and TARGETS[arithmetic].has_integer_reductions:
            conflict = _SOFTMAX_REQUIREMENT
        if conflict:
            sentences.append(f"In {arithmetic}, {node.describe()} {conflict}.")
    return sentences


def is_converted_to_uint8(layer: Node, original_graph: Graph) -> bool:
    """Return whether ONNX Runtime on x86 converts the int8 activations of `layer` to uint8.

    It converts a QuantizeLinear and DequantizeLinear pair that has one consumer, and fuses the nodes
    between two such pairs.
    """
    if not layer.origins or layer.origins[0].op_type not in ("Conv", "MatMul", "Gemm"):
        return False
    quantized = "y_scale" in get_operands_by_name(layer.op_type, layer.inputs)
    sides = (layer.inputs[0], layer.outputs[0]) if quantized else layer.inputs[:1]
    return all(_is_convertible_pair(quantized_name, original_graph) for quantized_name in sides)


def _is_convertible_pair(quantized_name: str, graph: Graph) -> bool:
    quantizer = graph.producers.get(quantized_name)
    consumers = graph.consumers.get(quantized_name, [])
    if quantizer is None or [node.op_type for node in (quantizer, *consumers)] != _QDQ_PAIR:
        return False
    zero_point = graph.constants.get(
        get_operands_by_name("QuantizeLinear", quantizer.inputs).get("y_zero_point", "")
    )
    outputs = [info.name for info in graph.outputs]
    values = consumers[0].outputs[0]
    uses = len(graph.consumers.get(values, ())) + (values in outputs)
    return (
        zero_point is not None and zero_point.dtype == np.int8 and quantized_name not in outputs and uses == 1
    )


def find_uncovered_nodes(prepared: Graph, arithmetic: str) -> list[Node]:
    """Return the nodes that round, and are not known to match the runtime that `arithmetic` emulates."""
    return [node for _, node in _walk_uncovered_nodes(prepared, arithmetic)] if arithmetic in TARGETS else []


def _walk_uncovered_nodes(graph: Graph, arithmetic: str) -> Iterator[tuple[Graph, Node]]:
    varying = find_varying_tensors(graph)
    for node in graph.find_required_nodes(info.name for info in graph.outputs):
        for body in node.subgraphs.values():
            yield from _walk_uncovered_nodes(body, arithmetic)
        if node.op_type in _NEVER_ROUNDS or varying.isdisjoint(node.outputs):
            continue
        if arithmetic == "ort-avx2":
            covered = node.op_type in _SAME_IN_ONNX_RUNTIME and node.domain != LOWERED_LAYER_DOMAIN
        elif arithmetic == "tflite-ruy":  # Its vector Add and Mul break a few ties unlike the nearest rule.
            covered = node.domain == TARGET_DOMAIN and node.op_type in LAYER_OPERAND_NAMES
        else:
            covered = node.domain == TARGET_DOMAIN
        if not covered:
            yield graph, node
