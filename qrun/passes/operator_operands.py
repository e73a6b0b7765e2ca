"""Describe the operands of the operators that take integers, such as QLinearConv and MatMulInteger."""

from collections.abc import Mapping

import numpy as np

from qrun.dtype_limits import get_integer_limits
from qrun.graph.dtypes import is_float, is_integer
from qrun.graph.ir import Graph, Node
from qrun.graph.op_traits import get_operands_by_name
from qrun.passes.constant_folding import fold_parameter
from qrun.passes.qdq_patterns import find_consumer, find_producer
from qrun.passes.quantizers import QuantizedTensor, UnsupportedQuantizationError

_ACCUMULATOR_OPS = ("ConvInteger", "MatMulInteger")


def find_operand_names(graph: Graph, node: Node) -> dict[str, str]:
    """Return the tensor name of each operand of the integer layer `node`, and of its output "y".

    ConvInteger and MatMulInteger also get the scales and the bias that the surrounding nodes apply.
    """
    names = {**get_operands_by_name(node.op_type, node.inputs), "y": node.outputs[0]}
    return names | _find_dynamic_operands(graph, node) if node.op_type in _ACCUMULATOR_OPS else names


def _find_dynamic_operands(graph: Graph, node: Node) -> dict[str, str]:
    """Match `Add(Mul(Cast(accumulator), Mul(x_scale, w_scale)), bias)`, which quantization tools write."""
    quantizer = find_producer(graph, node.inputs[0], "DynamicQuantizeLinear")
    matches = {"x_scale": quantizer.outputs[1]} if quantizer and len(quantizer.outputs) > 1 else {}
    cast = find_consumer(graph, node.outputs[0], "Cast")
    rescale = cast and find_consumer(graph, cast.outputs[0], "Mul")
    if cast is None or rescale is None:
        return matches
    scales = find_producer(graph, _get_other_input(rescale, cast.outputs[0]), "Mul")
    if scales is not None and not matches:
        matches["x_scale"] = _find_static_input_scale(graph, node, scales)
    if scales is None and not matches:
        return matches
    if scales is not None and matches["x_scale"] in scales.inputs:
        matches["w_scale"] = _get_other_input(scales, matches["x_scale"])
    if (add := find_consumer(graph, rescale.outputs[0], "Add")) is not None:
        bias = _get_other_input(add, rescale.outputs[0])
        reshape = find_producer(graph, bias, "Reshape")
        if (stored := reshape.inputs[0] if reshape else bias) in graph.constants:
            matches["float_bias"] = stored
    return matches


def _find_static_input_scale(graph: Graph, node: Node, scales: Node) -> str:
    """Return the input of the Mul `scales` that belongs to the first operand of `node`.

    That is the first, unless the quantizer of an operand shows otherwise. The operand may have no quantizer,
    such as rows that were gathered from a quantized table.
    """
    first, second = scales.inputs[0], scales.inputs[-1]
    producers = (graph.producers.get(name) for name in node.inputs[:2])
    is_swapped = any(
        producer and other_scale in (*producer.inputs[1:], *producer.outputs)
        for producer, other_scale in zip(producers, (second, first), strict=True)
    )
    return second if is_swapped else first


def _get_other_input(node: Node, operand: str) -> str:
    return node.inputs[node.inputs[0] == operand]


def describe_integer_operand(
    graph: Graph, node: Node, names: Mapping[str, str], operand: str
) -> QuantizedTensor | None:
    """Describe the operand "x", "w" or "y" of `node`, or return None if it is absent or malformed.

    `names` is the result of `find_operand_names`. An operand whose dtype is unknown also gives None.
    """
    quantizer = node
    if operand == "x":
        quantizer = find_producer(graph, names.get("x", ""), "DynamicQuantizeLinear") or node
    scale_name = names.get(f"{operand}_scale", "")
    zero_point_name = names.get(f"{operand}_zero_point", "")
    scale = fold_parameter(graph, scale_name) if scale_name else np.ones((), np.float32)
    zero_point = fold_parameter(graph, zero_point_name) if zero_point_name else np.zeros(())
    is_dynamic = scale is None or zero_point is None
    dtype = zero_point.dtype if zero_point_name and zero_point is not None else None
    if operand == "x" and (quantizer is not node or "float_x" in names):
        dtype = np.dtype(np.uint8)
        is_dynamic = True
        scale = None
    for name in (names.get(operand, ""), zero_point_name):
        if dtype is None:
            dtype = graph.constants[name].dtype if name in graph.constants else graph.dtypes.get(name)
    if dtype is not None and is_float(dtype) and dtype.itemsize == 1:
        raise UnsupportedQuantizationError(f"it has {dtype} operands", "Quantize to int8.")
    scale = np.array(np.nan) if scale is None else scale
    zero_point = np.zeros(()) if zero_point is None else zero_point
    if dtype is None or not is_integer(dtype) or not is_float(scale.dtype):
        return None
    size = max(scale.size, zero_point.size)
    if not {scale.size, zero_point.size} <= {1, size}:
        return None
    shape = () if size == 1 else (size,)
    limits = get_integer_limits(dtype)
    return QuantizedTensor(
        quantizer=quantizer,
        scale=np.resize(scale.astype(np.float32), shape),
        zero_point=np.resize(zero_point.astype(dtype), shape),
        minimum=int(limits.min),
        maximum=int(limits.max),
        axis=_get_parameter_axis(node, operand),
        is_dynamic=is_dynamic,
    )


def _get_parameter_axis(node: Node, operand: str) -> int:
    """Return the axis of `operand` along which its parameters may vary: rows or output channels."""
    if operand == "x":
        return -1 if node.attributes.get("transA") else -2
    return 0 if "Conv" in node.op_type or node.attributes.get("transB") else -1
