"""Find the scale and zero point with which a model interprets a quantized input."""

import numpy as np

from qrun.graph.ir import Graph, Node, ValueInfo
from qrun.graph.op_traits import (
    SHAPE_QUERY_OPS,
    OpTrait,
    find_op_types,
    get_concat_operands,
    get_operands_by_name,
)
from qrun.passes.constant_folding import fold_parameter
from qrun.tensor_io.tensor_spec import QuantParams

# Operators whose output has the scale and zero point of their first input.
_PRESERVES_QUANTIZATION = find_op_types(OpTrait.FORWARDS_INPUT_PARAMS)


def find_input_quant_params(graph: Graph, info: ValueInfo) -> QuantParams | None:
    """Return the constant parameters on which all consumers of the input agree, or None."""
    if info.dtype is None or info.dtype.itemsize > 2:
        return None
    candidates = []
    pending = [info.name]
    while pending:
        name = pending.pop()
        for node in graph.consumers.get(name, ()):
            if node.op_type in _PRESERVES_QUANTIZATION and node.inputs[0] == name:
                pending += filter(None, node.outputs)
            elif node.op_type not in SHAPE_QUERY_OPS:
                candidates.append(_get_operand_params(graph, node, name, info))
    first = candidates[0] if candidates else None
    all_equal = first is not None and all(
        other is not None
        and np.array_equal(other.scale, first.scale)
        and np.array_equal(other.zero_point, first.zero_point)
        for other in candidates
    )
    return first if all_equal else None


def _get_operand_params(graph: Graph, node: Node, name: str, info: ValueInfo) -> QuantParams | None:
    """Return the parameters that `node` applies to `name`, a tensor that holds values of the input `info`."""
    operands = get_operands_by_name(node.op_type, node.inputs)
    operand_name = next((operand_name for operand_name in operands if operands[operand_name] == name), None)
    scale_name, zero_point_name = (
        operands.get(f"{operand_name}_{suffix}", "") for suffix in ("scale", "zero_point")
    )
    if node.op_type == "QLinearConcat":
        parameters = (operand[1:] for operand in get_concat_operands(node) if operand[0] == name)
        scale_name, zero_point_name = next(parameters, (scale_name, zero_point_name))
    scale = fold_parameter(graph, scale_name) if scale_name else None
    if scale is None or not np.all((scale > 0) & (scale < np.inf)) or node.attributes.get("block_size"):
        return None
    zero_point = (
        fold_parameter(graph, zero_point_name) if zero_point_name else np.zeros(scale.shape, info.dtype)
    )
    if zero_point is None or zero_point.size != scale.size or zero_point.dtype != info.dtype:
        return None
    shape = []
    if scale.size != 1:
        axis = node.attributes.get("axis", 1)
        rank = len(info.shape or ())
        if node.op_type != "DequantizeLinear" or name != info.name or not -rank <= axis < rank:
            return None
        shape = [scale.size if index == axis % rank else 1 for index in range(rank)]
    return QuantParams(scale.astype(np.float32).reshape(shape), zero_point.reshape(shape))
