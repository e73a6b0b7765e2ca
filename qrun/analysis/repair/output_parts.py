"""Find the parts of a concatenated output, such as a detector's boxes and scores."""

from qrun.analysis.repair.structure import ModelStructure
from qrun.analysis.sensitivity.qdq.quantizers import Quantizer
from qrun.graph.ir import Node
from qrun.graph.op_traits import DATA_MOVEMENT_OPS

_PROBABILITY_OPS = ("Sigmoid", "HardSigmoid", "Softmax")


def find_concatenation(structure: ModelStructure, quantizer: Quantizer) -> Node | None:
    """Return the Concat whose result `quantizer` rounds, unless a layer needs that result quantized."""
    if quantizer not in structure.activations:
        return None
    if any(quantizer in (layer.input, layer.weights) for layer in structure.layers.values()):
        return None
    node = _find_computing_node(structure, quantizer.source)
    return node if node is not None and node.op_type == "Concat" else None


def list_unquantized_parts(structure: ModelStructure, concatenation: Node) -> list[str]:
    """Return the inputs of `concatenation` that have no quantizer of their own."""
    constant_names = structure.models.dequantized_view.constant_names
    return [
        name
        for name in dict.fromkeys(concatenation.inputs)
        if name not in constant_names
        and _find_computing_node(structure, name) not in structure.quantizers_by_node
    ]


def is_probability(structure: ModelStructure, name: str) -> bool:
    node = _find_computing_node(structure, name)
    return node is not None and node.op_type in _PROBABILITY_OPS


def _find_computing_node(structure: ModelStructure, name: str) -> Node | None:
    """Return the producer of `name`, looking through data movement."""
    while (node := structure.graph.producers.get(name)) is not None and node.op_type in DATA_MOVEMENT_OPS:
        name = node.inputs[0]
    return node
