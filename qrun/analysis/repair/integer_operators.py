"""Carry edits of a model's QDQ form back to the integer operators that the form was expanded from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qrun.analysis.sensitivity.qdq.expand_to_qdq import QdqGraph
from qrun.graph.ir import Node
from qrun.graph.op_traits import OPERAND_NAMES
from qrun.passes.quantizers import is_dequantize_node, is_quantize_node

_UNSCALED_OPS = ("MatMulInteger", "ConvInteger")
"""Dynamic quantization follows these with Cast, and a Mul by the product of the operands' scales."""


def has_replaceable_operands(node: Node) -> bool:
    """Return whether `update_operator` supports the operator that `node` was expanded from, if any."""
    return not node.origins or node.origins[0].op_type in OPERAND_NAMES


def update_operator(
    qdq_graph: QdqGraph, operator: Node, edited_nodes: Mapping[Node, Node]
) -> dict[Node, Node]:
    """Return the replacements of source nodes that make `operator` equal to its edited expansion.

    The nodes of `edited_nodes` may differ from the originals only in their parameters or, for
    DynamicQuantizeLinear, in their input.
    """
    expansion = qdq_graph.expansions[operator]
    if expansion[0].origins[0].op_type in _UNSCALED_OPS:
        return _update_unscaled_operator(qdq_graph, operator, edited_nodes)
    operands = _list_operand_names(operator)
    operand_by_node = dict.fromkeys(filter(is_quantize_node, expansion), "y")
    for operand, name in zip(operands, operator.inputs, strict=False):
        # Two operands can be the same tensor. Their nodes are then in the order of the operands.
        nodes = (
            x for x in expansion if is_dequantize_node(x) and x.inputs[0] == name and x not in operand_by_node
        )
        if f"{operand}_scale" in operands and (node := next(nodes, None)):
            operand_by_node[node] = operand
    names: dict[str, str] = {}
    for node in expansion:
        edited = edited_nodes.get(node)
        if edited is not None and node in operand_by_node:
            operand = operand_by_node[node]
            names[f"{operand}_scale"], names[f"{operand}_zero_point"] = edited.inputs[1:]
        elif edited is not None and node.op_type == "DynamicQuantizeLinear":
            names["float_x"] = edited.inputs[0]
    return {operator: _replace_operands(operator, operands, names)}


def _list_operand_names(operator: Node) -> Sequence[str]:
    names = OPERAND_NAMES[operator.op_type]
    if operator.op_type != "QLinearConcat":
        return names
    part_indices = range(len(operator.inputs) // 3)
    return (
        *names,
        *(f"x{index}{suffix}" for index in part_indices for suffix in ("", "_scale", "_zero_point")),
    )


def _replace_operands(node: Node, operands: Sequence[str], names: Mapping[str, str]) -> Node:
    current = dict(zip(operands, node.inputs, strict=False)) | dict(names)
    inputs = [current.get(operand, "") for operand in operands]
    while not inputs[-1]:
        inputs.pop()
    return replace(node, inputs=tuple(inputs))


def _update_unscaled_operator(
    qdq_graph: QdqGraph, multiply: Node, edited_nodes: Mapping[Node, Node]
) -> dict[Node, Node]:
    """Update Mul(Cast(MatMulInteger or ConvInteger), Mul(scale, scale)), whose outer Mul is `multiply`."""
    producers = qdq_graph.source_graph.producers
    factors = {producers[name].op_type: producers[name] for name in multiply.inputs}
    integer_node = producers[factors["Cast"].inputs[0]]
    x, w = (edited_nodes.get(node, node) for node in qdq_graph.expansions[multiply][:2])
    x_zero_point, w_zero_point = ((*node.inputs, "")[2] for node in (x, w))
    w_scale = w.inputs[1]
    scale = qdq_graph.constants.get(w_scale)
    if integer_node.op_type == "ConvInteger" and scale is not None and scale.ndim:
        # The scale broadcasts against the output, and ONNX Runtime accepts only one zero point.
        spatial_rank = qdq_graph.constants[w.inputs[0]].ndim - 2
        w_scale = qdq_graph.add_constant(w_scale, scale.reshape(-1, *[1] * spatial_rank))
        zero_point = qdq_graph.constants.get(w_zero_point)
        if zero_point is not None and (zero_point == zero_point[0]).all():
            w_zero_point = qdq_graph.add_constant(w_zero_point, zero_point[0])
    zero_points = {"x_zero_point": x_zero_point, "w_zero_point": w_zero_point}
    return {
        integer_node: _replace_operands(integer_node, OPERAND_NAMES[integer_node.op_type], zero_points),
        factors["Mul"]: replace(factors["Mul"], inputs=(x.inputs[1], w_scale)),
    }
