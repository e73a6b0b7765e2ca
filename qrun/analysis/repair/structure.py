"""Find the layers of a quantized model, and the quantizers whose parameters can be replaced."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np

from qrun.analysis.repair.integer_operators import has_replaceable_operands
from qrun.analysis.repair.parameters import Conventions, IntegerFormat, get_midpoint, infer_conventions
from qrun.analysis.sensitivity.alignment.linear_layer import get_channel_axis
from qrun.analysis.sensitivity.alignment.model_pair import AlignedModels
from qrun.analysis.sensitivity.qdq.quantization_grid import QuantizedTensor as StoredTensor
from qrun.analysis.sensitivity.qdq.quantizers import Quantizer
from qrun.graph.dtypes import is_float, is_integer
from qrun.graph.ir import MICROSOFT, Node
from qrun.numerics.tensor_like import Array
from qrun.passes.quantized_layer import QuantizedLayer, describe_float_operators
from qrun.passes.quantizers import (
    QuantizedTensor,
    UnsupportedQuantizationError,
    describe_quantizer,
    is_dequantize_node,
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    """A Conv, ConvTranspose, MatMul or Gemm of the model's QDQ form, with the quantizers of its operands."""

    node: Node
    dequantize_nodes: tuple[Node | None, ...]
    """The nodes that dequantize the two operands, with None for a float operand."""
    input: Quantizer | None
    weights: Quantizer | None
    """The quantizer of the second operand, which is an activation in attention."""
    output_axis: int | None
    """The output channel axis of the stored weights, or None unless this layer alone reads them, in a known
    layout, and they can be quantized again."""
    bias_name: str
    """The constant that holds the bias, or "" unless it is a vector that this layer alone reads."""
    bias_quantizer: Quantizer | None
    bias_node: Node
    """The node that adds the bias: `node`, or the Add after a MatMul."""

    @property
    def channel_axis(self) -> int:
        """The channel axis of the layer's input and output."""
        return 1 if self.node.op_type.startswith("Conv") else -1


class ModelStructure:
    """The parts of `models` that a repair can change.

    The quantizers of `fixed_names`, which are inputs and outputs of an integer type, are not among them.
    `measured_names` are the tensors on which the error is measured, which count as outputs.
    """

    def __init__(
        self, models: AlignedModels, fixed_names: Collection[str], measured_names: Iterable[str]
    ) -> None:
        self.models = models
        self.graph = models.qdq_graph.graph
        self.output_names = dict.fromkeys((*(info.name for info in self.graph.outputs), *measured_names))
        self.quantizers = [
            quantizer
            for quantizer in models.quantizers
            if not any(name in fixed_names for name in quantizer.quantized_names)
        ]
        self.quantizers_by_node = {
            node: quantizer
            for quantizer in models.all_quantizers
            for node in (*quantizer.nodes, *quantizer.dequantize_nodes)
        }
        self.activations = {
            quantizer: description
            for quantizer in self.quantizers
            if (description := self._describe_activation(quantizer))
        }
        """The static activation quantizers whose range can be replaced."""
        self.weights = {
            quantizer: tensor
            for quantizer in self.quantizers
            if (tensor := self._describe_weights(quantizer))
        }
        """The weights that can be quantized again, except packed ones. `values` are the float model's."""
        self._packed_quantizers = {
            quantizer.source: quantizer
            for quantizer in models.all_quantizers
            if quantizer.source in models.qdq_graph.packed
        }
        self.layers = {
            node: self._build_layer(node, layer if isinstance(layer, QuantizedLayer) else None)
            for node, layer in describe_float_operators(self.graph).items()
        }
        self.layers_by_weights = {
            layer.weights: layer
            for layer in self.layers.values()
            if layer.weights and layer.output_axis is not None
        }
        self.conventions: Conventions = infer_conventions(
            list(self.activations.values()), list(self.weights.values())
        )

    def get_float_values(self, quantizer: Quantizer) -> Array:
        """Return the values of the constant that `quantizer` rounds, from the float model."""
        values = self.graph.constants if quantizer.nodes else self.models.originals.values
        return values[quantizer.source]

    def get_packed_operator(self, quantizer: Quantizer) -> Node | None:
        """Return the operator, such as MatMulNBits, that stores the weights of `quantizer` packed."""
        if quantizer.source not in self.models.qdq_graph.packed:
            return None
        return self.graph.consumers[quantizer.source][0].origins[0]

    def get_activation_format(self, quantizer: Quantizer) -> IntegerFormat:
        description = self.activations[quantizer]
        # A Relu that was folded into a quantizer relies on a zero point at the minimum.
        has_clamp = not self.models.originals.absorbed.keys().isdisjoint(quantizer.quantized_names)
        is_centered = int(description.zero_point.item()) == get_midpoint(description.dtype)
        return IntegerFormat(
            dtype=description.dtype,
            is_symmetric=self.conventions.symmetric_activations and is_centered and not has_clamp,
            is_power_of_two=self.conventions.power_of_two_scales,
        )

    def find_sole_consumer(self, name: str) -> Node | None:
        consumers = self.graph.consumers.get(name, ())
        return consumers[0] if len(consumers) == 1 and name not in self.output_names else None

    def _has_linear_nodes(self, quantizer: Quantizer) -> bool:
        """Return whether `quantizer` consists of standard nodes, whose range is that of their dtype."""
        nodes = (*quantizer.nodes, *quantizer.dequantize_nodes)
        consumers = (
            node for name in quantizer.quantized_names for node in self.graph.consumers.get(name, ())
        )
        return (
            bool(nodes)
            and quantizer.description is None
            and all(node.domain in ("", MICROSOFT) and has_replaceable_operands(node) for node in nodes)
            # The constant of a Pad on quantized values depends on the zero point.
            and not any(node.op_type == "Pad" for node in consumers)
        )

    def is_dynamic_activation(self, quantizer: Quantizer) -> bool:
        return quantizer.is_dynamic and self._has_linear_nodes(quantizer)

    def _describe_activation(self, quantizer: Quantizer) -> QuantizedTensor | None:
        if quantizer.kind != "activation" or quantizer.is_dynamic or not self._has_linear_nodes(quantizer):
            return None
        try:
            description = describe_quantizer(self.graph, quantizer.nodes[0])
        except UnsupportedQuantizationError:
            return None
        return description if description.is_per_tensor else None

    def _describe_weights(self, quantizer: Quantizer) -> StoredTensor | None:
        if quantizer.kind != "weight" or quantizer.is_dynamic or not self._has_linear_nodes(quantizer):
            return None
        if quantizer.nodes and set(self.graph.consumers[quantizer.source]) - set(quantizer.nodes):
            return None
        tensor = quantizer.quantize_source(self.models.qdq_graph, self.graph.constants)
        stored = tensor.quantized
        if not is_integer(stored.dtype) or stored.itemsize > 2 or not stored.size:
            return None
        values = self.get_float_values(quantizer)
        return replace(tensor, values=values) if np.isfinite(values).all() else None

    def _build_layer(self, node: Node, description: QuantizedLayer | None) -> Layer:
        producers = [self.graph.producers.get(name) for name in node.inputs[:2]]
        movements: tuple[Node, ...] = ()
        if description is not None:
            producers = [description.stored_input.quantizer, description.stored_weights.quantizer]
            movements = description.stored_weights.movements
        x, weights = (self.quantizers_by_node.get(each) if each else None for each in producers)
        bias_node = node
        consumer = self.find_sole_consumer(node.outputs[0])
        if node.op_type == "MatMul" and consumer is not None and consumer.op_type == "Add":
            bias_node = consumer
        bias_name, bias_quantizer = self._find_bias(node, bias_node)
        return Layer(
            node=node,
            dequantize_nodes=tuple(each if each and is_dequantize_node(each) else None for each in producers),
            input=x,
            weights=weights or self._packed_quantizers.get(node.inputs[1]),
            output_axis=self._find_output_axis(node, weights, movements) if weights else None,
            bias_name=bias_name,
            bias_quantizer=bias_quantizer,
            bias_node=bias_node,
        )

    def _find_output_axis(self, node: Node, weights: Quantizer, movements: tuple[Node, ...]) -> int | None:
        if weights not in self.weights or len(weights.dequantize_nodes) != 1:
            return None
        path = (*weights.dequantize_nodes, *movements, node)
        names = (*weights.quantized_names, *(step.outputs[0] for step in path[:-1]))
        if tuple(map(self.find_sole_consumer, names)) != path:
            return None
        rank = self.graph.constants[weights.source].ndim
        if node.op_type.startswith("Conv"):
            is_grouped_transpose = node.op_type == "ConvTranspose" and node.attributes.get("group", 1) > 1
            return None if movements or is_grouped_transpose else get_channel_axis(node)
        is_transposed = [(step.op_type, step.attributes.get("perm", (1, 0))) for step in movements] == [
            ("Transpose", (1, 0))
        ]
        if rank != 2 or (movements and not is_transposed):
            return None
        return get_channel_axis(node) ^ is_transposed

    def _find_bias(self, node: Node, bias_node: Node) -> tuple[str, Quantizer | None]:
        operands = node.inputs[2:] if bias_node is node else bias_node.inputs
        name = next((name for name in operands if name != node.outputs[0]), "")
        if not name or self.find_sole_consumer(name) is not bias_node:
            return "", None
        producer = self.graph.producers.get(name)
        if producer is None:
            values = self.graph.constants.get(name)
            return (name if values is not None and values.ndim == 1 and is_float(values.dtype) else ""), None
        quantizer = self.quantizers_by_node.get(producer)
        if (
            quantizer is None
            or quantizer.kind != "bias"
            or quantizer.nodes
            or bias_node is not node
            or not self._has_linear_nodes(quantizer)
            or self.find_sole_consumer(quantizer.source) is not producer
            or self.graph.constants[quantizer.source].ndim != 1
        ):
            return "", None
        return quantizer.source, quantizer
