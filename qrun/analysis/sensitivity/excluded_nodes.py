"""Translate quantizers into the `nodes_to_exclude` of ONNX Runtime's quantizer."""

from collections.abc import Collection, Iterable

from qrun.analysis.sensitivity.alignment.model_pair import AlignedModels
from qrun.analysis.sensitivity.qdq.quantizers import Quantizer
from qrun.graph.ir import Node
from qrun.passes.quantized_layer import LAYER_OPS


def find_nodes_to_exclude(models: AlignedModels, quantizer: Quantizer) -> list[Node]:
    """Return the float model's nodes that a quantization tool must exclude to omit `quantizer`.

    A static activation quantizer remains as long as its producer or any consumer is quantized.
    """
    nodes = models.find_consumers(quantizer)
    clamps: list[Node] = []
    if quantizer.kind == "activation" and not quantizer.is_dynamic:
        tensors = [models.dequantized_view.resolve_alias(name) for name in quantizer.quantized_names]
        nodes = [
            *(
                models.dequantized_view.graph.producers[name]
                for name in tensors
                if name in models.dequantized_view.graph.producers
            ),
            *nodes,
        ]
        clamps = [
            models.matching.missing_clamps[name][0]
            for name in tensors
            if name in models.matching.missing_clamps
        ]
    return [
        *(reference_node for node in nodes for reference_node in models.matching.nodes.get(node, ())),
        *clamps,
    ]


def list_exclusion_names(models: AlignedModels, nodes: Iterable[Node]) -> list[str]:
    """Return the distinct names under which ONNX Runtime's quantizer knows the float model's `nodes`.

    It compares names only, so the empty name excludes every unnamed node.
    """
    names = []
    for node in nodes:
        names.append(node.name)
        # quantize_dynamic first replaces a Gemm with a MatMul of this name, and an Add.
        if node.op_type == "Gemm" and node.name and any(each.is_dynamic for each in models.all_quantizers):
            names.append(f"{node.name}_MatMul")
    return list(dict.fromkeys(names))


def count_extra_layers(models: AlignedModels, nodes: Collection[Node]) -> int:
    """Return the number of other layers that have the name of one of `nodes`, and are excluded with it."""
    names = {node.name for node in nodes}
    layers = (node for node in models.reference_view.nodes if node.op_type in LAYER_OPS)
    return sum(node.name in names and node not in nodes for node in layers)
