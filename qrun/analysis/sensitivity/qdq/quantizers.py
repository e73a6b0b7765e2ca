"""List the quantizers of a model in QDQ form."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from qrun.analysis.sensitivity.qdq.canonicalize import is_quantized_node
from qrun.analysis.sensitivity.qdq.expand_to_qdq import QdqGraph
from qrun.analysis.sensitivity.qdq.quantization_grid import (
    QuantizedTensor,
    get_quantization_axis,
    narrow_range,
    recover_integers,
    run_dequantize,
)
from qrun.analysis.sensitivity.results import QuantizerKind
from qrun.graph.ir import MICROSOFT, Graph, Node
from qrun.graph.op_traits import DATA_MOVEMENT_OPS, OpTrait, find_op_types
from qrun.numerics.tensor_like import Array
from qrun.passes import quantizers as descriptions
from qrun.passes.quantized_layer import describe_layers
from qrun.passes.quantizers import (
    UnsupportedQuantizationError,
    describe_quantizer,
    is_dequantize_node,
    is_fake_quantizer,
    is_quantize_node,
)
from qrun.runtime.step import Step

_QUANTIZATION_PRESERVING_OPS = DATA_MOVEMENT_OPS | {"Relu"}
_SHAPE_OR_INDEX_OPS = find_op_types(OpTrait.READS_SHAPE | OpTrait.RETURNS_INDICES)
_MAX_THRESHOLD_OFFSET = 0.51
"""Half of an LSB, with a margin for float32 rounding."""


@dataclass(eq=False)
class Quantizer:
    """One rounding of one tensor, which several nodes may repeat with the same parameters."""

    kind: QuantizerKind
    entry_names: list[str]
    """The quantized tensors where it starts: a constant, or the outputs of nodes with the same input."""
    quantize_node: Node | None = None
    """The node that rounds the float values. A constant that is stored quantized has none."""
    nodes: list[Node] = field(default_factory=list)
    """`quantize_node` and the nodes that repeat its rounding."""
    quantized_names: list[str] = field(default_factory=list)
    """Every tensor that holds its quantized values."""
    dequantize_nodes: list[Node] = field(default_factory=list)
    """The DequantizeLinear nodes, or the fake quantizers themselves. Packed weights have none."""
    biases: list[Quantizer] = field(default_factory=list)
    """The biases that are kept in float together with it."""
    description: descriptions.QuantizedTensor | None = None
    """The parameters and range of a fake quantizer, or of a quantizer whose range a Clip sets."""

    @property
    def integer_range(self) -> tuple[int, int] | None:
        return (self.description.minimum, self.description.maximum) if self.description else None

    @property
    def source(self) -> str:
        """The name of the float tensor that is quantized, or of the constant that is stored quantized."""
        return self.quantize_node.inputs[0] if self.quantize_node else self.entry_names[0]

    @property
    def is_dynamic(self) -> bool:
        return self.quantize_node is not None and self.quantize_node.op_type == "DynamicQuantizeLinear"

    @property
    def is_fake(self) -> bool:
        """Whether one node both quantizes and dequantizes, so that `quantized_names` are float tensors."""
        return self.quantize_node is not None and is_fake_quantizer(self.quantize_node)

    def find_mismatched_dequantize(self, graph: Graph) -> Node | None:
        """Return a DequantizeLinear whose parameters differ from those of `quantize_node`, or None."""
        if self.quantize_node is None or not is_quantize_node(self.quantize_node):
            return None
        quantize_node = self.quantize_node
        return next(
            (node for node in self.dequantize_nodes if not _have_same_params(graph, node, quantize_node)),
            None,
        )

    def quantize_source(self, qdq_graph: QdqGraph, values: Mapping[str, Array]) -> QuantizedTensor:
        """Return the source tensor in quantized and dequantized form.

        `values` holds the constants and, for an activation, the source tensor and any computed parameters.
        """
        if self.source in qdq_graph.packed:
            return qdq_graph.packed[self.source].unpack()
        dequantize_node = self.find_mismatched_dequantize(qdq_graph.graph) or self.dequantize_nodes[0]
        if self.quantize_node is None:
            quantized = qdq_graph.constants[self.source]
        else:
            with np.errstate(all="ignore"):
                outputs = Step(self.quantize_node, {}).run(values)
            quantized = outputs[self.entry_names[0]]
            values = outputs if self.is_dynamic else values
        if self.description is None:
            return run_dequantize(dequantize_node, quantized, values)
        if self.is_fake:
            return recover_integers(quantized, self.description)
        limits = self.description.minimum, self.description.maximum
        clipped = np.clip(quantized, *limits).astype(quantized.dtype, copy=False)
        return narrow_range(run_dequantize(dequantize_node, clipped, values), *limits)


def _is_rounding_node(node: Node) -> bool:
    return is_quantize_node(node) or is_fake_quantizer(node) or node.op_type == "DynamicQuantizeLinear"


def find_quantizers(qdq_graph: QdqGraph) -> tuple[list[Quantizer], list[str]]:
    """Return the quantizers in graph order, and the labels of the quantize nodes that cannot be removed."""
    graph = qdq_graph.graph
    quantizers: list[Quantizer] = []
    opaque_nodes: list[str] = []
    quantizers_by_tensor: dict[str, Quantizer] = {}
    by_source: dict[str, list[Quantizer]] = {}
    seen: set[str] = set()
    for node in graph.nodes:
        starts: list[tuple[str, Node | None]] = [
            (name, None) for name in node.reads if name in graph.constants and name not in seen
        ]
        seen.update(name for name, _ in starts)
        if _is_rounding_node(node):
            starts.append((node.outputs[0], node))
        elif node.domain not in ("", MICROSOFT) and is_quantized_node(node) and not is_dequantize_node(node):
            opaque_nodes.append(node.label)
        for name, quantize_node in starts:
            try:
                quantizer = _build_quantizer(qdq_graph, name, quantize_node)
            except UnsupportedQuantizationError:
                quantizer = None
            if quantizer is None:
                opaque_nodes += (
                    [(quantize_node.origins or (quantize_node,))[0].label] if quantize_node else []
                )
                continue
            siblings = by_source.setdefault(quantizer.source, [])
            if existing := _find_equivalent_quantizer(graph, quantizer, quantizers_by_tensor, siblings):
                existing.entry_names += quantizer.entry_names if quantizer.source == existing.source else []
                existing.nodes += quantizer.nodes
                existing.quantized_names += quantizer.quantized_names
                existing.dequantize_nodes += quantizer.dequantize_nodes
            else:
                quantizers.append(quantizer)
                siblings.append(quantizer)
            quantizers_by_tensor.update(dict.fromkeys(quantizer.quantized_names, existing or quantizer))
    return quantizers, opaque_nodes


def _build_quantizer(qdq_graph: QdqGraph, entry_name: str, quantize_node: Node | None) -> Quantizer | None:
    """Follow the quantized tensor `entry_name` through data movement to its DequantizeLinear nodes.

    Return None if there are none, or if anything else depends on the quantized values.
    """
    graph = qdq_graph.graph
    if entry_name in qdq_graph.packed:
        return Quantizer("weight", [entry_name], quantized_names=[entry_name])
    outputs = {info.name for info in graph.outputs}
    kind: QuantizerKind = (
        "activation" if quantize_node and quantize_node.inputs[0] not in graph.constants else "weight"
    )
    quantizer = Quantizer(
        kind=kind,
        entry_names=[entry_name],
        quantize_node=quantize_node,
        nodes=[quantize_node] if quantize_node else [],
        quantized_names=[entry_name],
    )
    if quantize_node and is_fake_quantizer(quantize_node):
        quantizer.description = describe_quantizer(graph, quantize_node)
        if not _approximates_identity(graph, quantize_node):
            return None
        quantizer.dequantize_nodes.append(quantize_node)
        quantizer.kind = "bias" if _is_float_bias(graph, quantizer) else kind
        return quantizer
    for name in quantizer.quantized_names:
        if name in outputs:
            return None
        for node in graph.consumers.get(name, ()):
            if node.inputs[:1] != (name,):
                return None
            if is_dequantize_node(node):
                quantizer.dequantize_nodes.append(node)
            elif node.op_type == "Clip" and graph.constants.keys() >= set(node.inputs[1:]) - {""}:
                quantizer.quantized_names += node.outputs
            elif node.op_type in DATA_MOVEMENT_OPS:
                quantizer.quantized_names += node.outputs if node.op_type == "Split" else node.outputs[:1]
            elif node.op_type not in _SHAPE_OR_INDEX_OPS:
                return None
    if not quantizer.dequantize_nodes:
        return None
    computed_parameters = quantize_node.outputs[1:] if quantize_node else ()
    consumers = (node for name in computed_parameters for node in graph.consumers.get(name, ()))
    if not outputs.isdisjoint(computed_parameters) or not set(consumers) <= set(quantizer.dequantize_nodes):
        return None
    unmoved_names = {entry_name}
    for node in map(graph.producers.__getitem__, quantizer.quantized_names[1:]):
        if node.op_type in ("Identity", "Clip") and node.inputs[0] in unmoved_names:
            unmoved_names.update(node.outputs)
    for node in (*quantizer.nodes, *quantizer.dequantize_nodes):
        for name in filter(None, node.inputs[1:]):
            if name not in graph.constants and name not in computed_parameters:
                return None
            follows_data_movement = is_dequantize_node(node) and node.inputs[0] not in unmoved_names
            if follows_data_movement and name in graph.constants and graph.constants[name].size > 1:
                return None
    producers = (graph.producers[name] for name in quantizer.quantized_names[1:])
    clips = [node for node in producers if node.op_type == "Clip"]
    if clips:
        quantizer.description = _describe_clipped_range(graph, quantizer, clips)
        if quantizer.description is None:
            return None
    is_int32 = quantize_node is None and graph.constants[entry_name].dtype == np.int32
    if is_int32 or _is_float_bias(graph, quantizer):
        quantizer.kind = "bias"
    return quantizer


def _approximates_identity(graph: Graph, node: Node) -> bool:
    """Return whether the fake quantizer `node` only rounds. One that also rescales cannot be removed."""
    parameters = [graph.constants.get(name) for name in node.inputs[1:]]
    if any(value is None for value in parameters):
        return False
    values = [np.asarray(value) for value in parameters]
    if node.op_type == "FakeQuantize":  # The input range, and then the output range.
        return bool(np.all(values[0] == values[2]) and np.all(values[1] == values[3]))
    if node.op_type != "MultiThreshold":
        return True
    # Threshold k must lie between output levels k and k + 1.
    positions = (values[0] - node.attributes.get("out_bias", 0.0)) / node.attributes.get("out_scale", 1.0)
    return bool(np.all(np.abs(positions - np.arange(positions.shape[1]) - 0.5) <= _MAX_THRESHOLD_OFFSET))


def _describe_clipped_range(
    graph: Graph, quantizer: Quantizer, clips: list[Node]
) -> descriptions.QuantizedTensor | None:
    """Describe `quantizer`, or return None unless `clips` is one Clip that all its values pass through."""
    clip = clips[0]
    earlier_names = quantizer.quantized_names[: quantizer.quantized_names.index(clip.outputs[0])]
    if len(clips) > 1 or any(len(graph.consumers[name]) > 1 for name in earlier_names):
        return None
    # The description reads the range from a Clip directly before the DequantizeLinear.
    node = quantizer.dequantize_nodes[0]
    return describe_quantizer(graph, replace(node, inputs=(clip.outputs[0], *node.inputs[1:])))


def _is_float_bias(graph: Graph, quantizer: Quantizer) -> bool:
    """Return whether `quantizer` rounds a float constant that only layers read, as their bias."""
    name = quantizer.dequantize_nodes[0].outputs[0]
    consumers = graph.consumers.get(name, ())
    return (
        quantizer.kind == "weight"
        and quantizer.quantize_node is not None
        and bool(consumers)
        and all(node in describe_layers(graph) and node.inputs[2:] == (name,) for node in consumers)
    )


def _find_equivalent_quantizer(
    graph: Graph,
    quantizer: Quantizer,
    quantizers_by_tensor: Mapping[str, Quantizer],
    siblings: list[Quantizer],
) -> Quantizer | None:
    """Return the quantizer that already rounds the source of `quantizer` in the same way, if any."""
    node = quantizer.quantize_node
    if node is None:
        return None

    def is_same_rounding(other: Quantizer, other_node: Node) -> bool:
        if other.integer_range != quantizer.integer_range or not _have_same_params(graph, other_node, node):
            return False
        if not is_fake_quantizer(node) and not is_fake_quantizer(other_node):
            return True
        # Fake quantizers may have further parameters, and a rounding mode.
        return (other_node.op_type, other_node.attributes) == (node.op_type, node.attributes) and all(
            np.array_equal(graph.constants[a], graph.constants[b])
            for a, b in zip(other_node.inputs[1:], node.inputs[1:], strict=False)
        )

    for sibling in siblings:
        other_node = sibling.quantize_node
        if other_node and other_node.op_type == node.op_type and is_same_rounding(sibling, other_node):
            return sibling
    producer = graph.producers.get(node.inputs[0])
    while producer is not None and producer.op_type in _QUANTIZATION_PRESERVING_OPS:
        producer = graph.producers.get(producer.inputs[0])
    if producer is None or quantizer.is_dynamic:
        return None
    if is_fake_quantizer(producer):
        earlier = quantizers_by_tensor.get(producer.outputs[0])
    else:
        earlier = quantizers_by_tensor.get(producer.inputs[0]) if is_dequantize_node(producer) else None
    return earlier if earlier and is_same_rounding(earlier, producer) else None


def _have_same_params(graph: Graph, a: Node, b: Node) -> bool:
    def get_parameters(node: Node) -> list[Array]:
        values = [graph.constants.get(name, np.zeros(())) for name in (*node.inputs[1:], "", "")[:2]]
        return [value.astype(np.float32).ravel() for value in values]

    is_per_axis = not is_fake_quantizer(a) and not is_fake_quantizer(b) and get_parameters(a)[0].size > 1
    if is_per_axis and get_quantization_axis(a) != get_quantization_axis(b):
        return False
    return all(map(np.array_equal, get_parameters(a), get_parameters(b), strict=True))
