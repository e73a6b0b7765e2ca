"""Find degenerate scales, mismatched bias scales and quantizers whose result depends on the batch."""

from collections.abc import Iterator

import numpy as np

from qrun.analysis.float_layers import DYNAMIC_OPS, walk_graphs
from qrun.analysis.inspection.overflow_hazards import Hazard
from qrun.dtype_limits import get_float_limits
from qrun.graph.dtypes import is_float
from qrun.graph.ir import Graph, Node
from qrun.graph.op_traits import get_concat_operands, get_input_names
from qrun.passes.constant_folding import fold_parameter
from qrun.passes.quantized_layer import QuantizedLayer, describe_layers
from qrun.passes.quantizers import (
    UnsupportedQuantizationError,
    describe_quantizer,
    is_dequantize_node,
)

_QONNX_SCALED_OPS = ("Quant", "IntQuant", "BipolarQuant", "FloatQuant", "Trunc")
_BIAS_SCALE_TOLERANCE_ULPS = 8


def find_quantizer_hazards(graph: Graph) -> list[Hazard]:
    """Return the hazards of the quantizers of `graph` and its subgraphs."""
    hazards: list[Hazard] = []
    for scope in walk_graphs(graph):
        hazards += _find_degenerate_scales(scope)
        for layer in describe_layers(scope).values():
            if isinstance(layer, QuantizedLayer) and not layer.is_integer_operator:
                hazards += _find_bias_scale_mismatch(scope, layer)
        hazards += [
            Hazard(node.label, node.op_type, "batch-dependence", f"one scale for all of {node.inputs[0]!r}")
            for node in scope.nodes
            if node.op_type in DYNAMIC_OPS and node.inputs and node.inputs[0] not in scope.constants
        ]
    return list(dict.fromkeys(hazards))  # A subgraph holds copies of outer quantizers.


def _list_scale_names(node: Node) -> list[str]:
    if node.op_type in _QONNX_SCALED_OPS:
        return list(node.inputs[1:2])
    names = list(get_input_names(node, "x_scale", "x2_scale", "w_scale", "y_scale"))
    if node.op_type == "QLinearConcat":
        names += [scale_name for _, scale_name, _ in get_concat_operands(node)]
    return names


def _find_degenerate_scales(graph: Graph) -> Iterator[Hazard]:
    """Yield a hazard for each constant scale with a zero or denormal element, at its first consumer."""
    visited_names = {""}
    for node in graph.nodes:
        for name in _list_scale_names(node):
            scale = None if name in visited_names else fold_parameter(graph, name)
            visited_names.add(name)
            if scale is None or not is_float(scale.dtype):
                continue
            zero_count = np.count_nonzero(scale == 0)
            denormal_count = (
                np.count_nonzero(np.abs(scale) < get_float_limits(scale.dtype).smallest_normal) - zero_count
            )
            counts = {"zero": zero_count, "denormal": denormal_count}
            if summary := " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count):
                detail = f"{summary} of {scale.size:,} in {name!r}"
                yield Hazard(node.label, node.op_type, "degenerate-scale", detail)


def _find_bias_scale_mismatch(graph: Graph, layer: QuantizedLayer) -> Iterator[Hazard]:
    """Yield a hazard if `layer` has an int32 bias whose scale is not that of its accumulator."""
    node = layer.node
    dequantizer = graph.producers.get(layer.float_bias)
    if dequantizer is None or not is_dequantize_node(dequantizer):
        return
    try:
        bias = describe_quantizer(graph, dequantizer)
    except UnsupportedQuantizationError:  # `_find_degenerate_scales` reports a zero scale.
        return
    expected_scale = (layer.input.scale.astype(np.float64) * layer.weights.scale).reshape(-1)
    if bias.dtype != np.int32 or len({bias.scale.size, expected_scale.size} - {1}) > 1:
        return
    ratios = bias.scale.reshape(-1) / expected_scale
    worst_ratio = ratios[np.argmax(np.abs(np.log(ratios)))]
    if abs(worst_ratio - 1) > _BIAS_SCALE_TOLERANCE_ULPS * float(get_float_limits(bias.float_dtype).eps):
        detail = f"the bias scale is {worst_ratio:.7g} times x_scale * w_scale"
        yield Hazard(node.label, node.op_type, "bias-scale", detail)
