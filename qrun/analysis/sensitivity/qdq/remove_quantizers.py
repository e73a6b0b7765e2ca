"""Remove quantizers from a model in QDQ form."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from qrun.analysis.sensitivity.qdq.expand_to_qdq import QdqGraph
from qrun.analysis.sensitivity.qdq.quantization_grid import run_dequantize
from qrun.analysis.sensitivity.qdq.quantizers import Quantizer
from qrun.graph.editor import prune_nodes
from qrun.graph.ir import Graph, Node
from qrun.numerics.tensor_like import Array
from qrun.passes.quantizers import is_dequantize_node

type Bounds = tuple[float, float]
RELU_BOUNDS: Bounds = (0.0, math.inf)


@dataclass
class OriginalValues:
    """The float values and clamps that quantization removed, by the name of the quantized tensor."""

    values: dict[str, Array] = field(default_factory=dict)
    absorbed: dict[str, Bounds] = field(default_factory=dict)
    """The Relu or Clip that was folded into a QuantizeLinear, as its bounds."""


def remove_quantizers(qdq_graph: QdqGraph, removed: Iterable[Quantizer], originals: OriginalValues) -> Graph:
    """Return the graph in which the tensors of the `removed` quantizers are float, under the same names.

    An integer operator that uses none of those tensors stays an integer operator.
    """
    quantizers_by_tensor = {
        name: member
        for quantizer in removed
        for member in (quantizer, *quantizer.biases)
        for name in member.quantized_names
    }
    constants = {name: originals.values[name] for name in quantizers_by_tensor if name in originals.values}
    nodes: list[Node] = []
    for node, expansion in qdq_graph.expansions.items():
        if any(
            name in quantizers_by_tensor
            for expanded_node in expansion
            for name in (*expanded_node.inputs, *expanded_node.outputs)
        ):
            nodes += (
                _convert_node_to_float(expanded_node, quantizers_by_tensor, originals, qdq_graph, constants)
                for expanded_node in expansion
            )
        else:
            nodes.append(node)
    graph = prune_nodes(qdq_graph.build_graph(nodes))
    inputs = tuple(info for info in graph.inputs if info.name not in constants)
    # Quantized tensors became float under the same names, so the inferred dtypes no longer hold.
    return replace(graph, inputs=inputs, constants={**graph.constants, **constants}, dtypes={})


def _convert_node_to_float(
    node: Node,
    quantizers_by_tensor: Mapping[str, Quantizer],
    originals: OriginalValues,
    qdq_graph: QdqGraph,
    constants: dict[str, Array],
) -> Node:
    """Return the float equivalent of `node`, and add any constants that it needs to `constants`."""

    def make_node(op_type: str, *inputs: str, **attributes: float) -> Node:
        opset = qdq_graph.source_graph.opsets.get("", 1)
        return Node(node.name, op_type, (node.inputs[0], *inputs), node.outputs[:1], attributes, "", opset)

    def add_constant(suffix: str, value: Array) -> str:
        name = qdq_graph.make_unique_name(f"{node.outputs[0]}_{suffix}")
        constants[name] = value
        return name

    quantizer = quantizers_by_tensor.get(node.outputs[0])
    if quantizer is not None and node in quantizer.nodes:
        bounds = originals.absorbed.get(node.outputs[0])
        if bounds is None or bounds == RELU_BOUNDS:
            return make_node("Identity" if bounds is None else "Relu")
        if qdq_graph.source_graph.opsets.get("", 1) < 11:
            return make_node("Clip", min=bounds[0], max=bounds[1])
        dtype = qdq_graph.constants.get(node.inputs[1], np.float32(0)).dtype
        return make_node(
            "Clip",
            *(
                add_constant(suffix, np.array(bound, dtype))
                for suffix, bound in zip(("min", "max"), bounds, strict=True)
            ),
        )
    if not node.inputs or node.inputs[0] not in quantizers_by_tensor:
        return node
    if quantizers_by_tensor[node.inputs[0]].is_fake:  # Its consumers already read float values.
        return node
    if is_dequantize_node(node) or node.op_type == "Clip":
        return make_node("Identity")
    if node.op_type == "Pad" and len(node.inputs) > 2 and node.inputs[2] in qdq_graph.constants:
        pad_value = run_dequantize(
            quantizers_by_tensor[node.inputs[0]].dequantize_nodes[0],
            qdq_graph.constants[node.inputs[2]],
            qdq_graph.constants,
        )
        return replace(
            node, inputs=(*node.inputs[:2], add_constant("value", pad_value.values), *node.inputs[3:])
        )
    return node
