"""Infer a model's quantization formats and per-layer data types from its graph."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from qrun.analysis.float_layers import DYNAMIC_OPS, describe_all_layers, get_quantization_format
from qrun.graph.dtypes import get_bit_width
from qrun.graph.ir import Graph, Node
from qrun.graph.op_traits import (
    WEIGHT_POSITIONS,
    OpTrait,
    find_op_types,
    get_input_names,
    get_operands_by_name,
)
from qrun.numerics.tensor_like import Array
from qrun.passes.quantized_layer import FloatLayer, QuantizedLayer
from qrun.passes.quantizers import (
    QuantizedTensor,
    UnsupportedQuantizationError,
    describe_quantizer,
    is_dequantize_node,
    is_fake_quantizer,
)

_TRANSPARENT_OPS = find_op_types(OpTrait.FORWARDS_SCHEME)


@dataclass(frozen=True)
class LayerGroup:
    """Convolutions or matmuls with the same quantization.

    `sums`, the accumulator type, is "integer" or "float".
    """

    op_type: str
    activations: str
    weights: str
    granularity: str
    sums: str
    nodes: int


@dataclass(frozen=True)
class QuantizationScheme:
    """`formats` is empty for a float model."""

    formats: list[str]
    layers: list[LayerGroup]


def find_scheme(graph: Graph) -> QuantizationScheme:
    descriptions = describe_all_layers(graph)
    formats: Counter[str] = Counter()
    layers: Counter[tuple[str, str, str, str, str]] = Counter()
    for scope in _walk_scopes(graph, {}, {}):
        for node in scope.graph.nodes:
            formats[scope.get_format(node)] += 1
            if len(node.inputs) > WEIGHT_POSITIONS.get(node.op_type, len(node.inputs)):
                layers[scope.describe_layer(node, descriptions.get(node))] += 1
    if formats["QDQ"]:
        del formats["weight-only QDQ"]
    if formats["QOperator"] or formats["dynamic"]:  # These formats also use Q/DQ nodes at model I/O.
        formats["QDQ"] = sum(
            isinstance(layer, QuantizedLayer) and not layer.is_integer_operator
            for layer in descriptions.values()
        )
        del formats["weight-only QDQ"]
    if formats["dynamic"]:
        del formats["integer"]
    return QuantizationScheme(
        [name for name, count in formats.most_common() if name and count],
        [LayerGroup(*key, count) for key, count in layers.most_common()],
    )


@dataclass(frozen=True)
class _GraphScope:
    """A graph with its constants and producers, including those that it captures from outer scopes."""

    graph: Graph
    constants: Mapping[str, Array]
    producers: Mapping[str, Node]

    def get_format(self, node: Node) -> str:
        """Return the quantization format that `node` indicates, or "" if there is none."""
        if node.op_type == "DequantizeLinear" and node.inputs and node.inputs[0] in self.constants:
            return "weight-only QDQ"
        return get_quantization_format(node)

    def describe_layer(
        self, node: Node, layer: QuantizedLayer | FloatLayer | None
    ) -> tuple[str, str, str, str, str]:
        """Return the fields of `LayerGroup` except `nodes`. `layer` is None for other integer operators."""
        if isinstance(layer, QuantizedLayer):
            is_dynamic = layer.input.quantizer.op_type in DYNAMIC_OPS
            return (
                node.op_type,
                "dynamic uint8" if is_dynamic else _describe_tensor(layer.stored_input)[0],
                *_describe_tensor(layer.stored_weights),
                "integer",
            )
        attributes = node.attributes
        quant_format = self.get_format(node)
        x = node.inputs[0]
        w = node.inputs[WEIGHT_POSITIONS[node.op_type]]
        if quant_format == "weight-only":
            bnb4_dtype = "nf4" if attributes.get("quant_type") else "fp4"
            weights = bnb4_dtype if node.op_type == "MatMulBnb4" else f"{attributes.get('bits', 4)}-bit"
            granularity = f"blocks of {attributes.get('block_size')}"
            activations = "dynamic int8" if layer is None else self.describe_operand(x)[0]
        elif quant_format:
            operands = get_operands_by_name(node.op_type, node.inputs)
            producer = self.producers.get(x)
            is_dynamic = quant_format == "dynamic" or (
                producer is not None and producer.op_type in DYNAMIC_OPS
            )
            activations = (
                "dynamic uint8" if is_dynamic else self.get_dtype_name(x, operands.get("x_zero_point", ""))
            )
            weights = self.get_dtype_name(w, operands.get("w_zero_point", ""))
            scale, zero_point = get_input_names(node, "w_scale", "w_zero_point")
            # An operator without scales shows the granularity in its zero point.
            granularity = self.get_granularity(scale or zero_point)
            if node.op_type == "DynamicQuantizeLSTM" and scale in self.constants:
                granularity = "per channel" if self.constants[scale].ndim > 1 else "per tensor"
        else:
            activations = self.describe_operand(x)[0]
            weights, granularity = self.describe_operand(w)
            if "?" in (activations, weights):  # A float operator's two operands have the same dtype.
                shared_dtype = self.get_dtype_name(x, w)
                activations, weights = (
                    shared_dtype if dtype_name == "?" else dtype_name for dtype_name in (activations, weights)
                )
        return (
            node.op_type,
            activations,
            weights,
            granularity,
            "integer" if layer is None else "float",
        )

    def describe_operand(self, name: str) -> tuple[str, str]:
        """Return the dtype and granularity of the quantized source of the float tensor `name`.

        If it is not quantized, return its own dtype and "".
        """
        producer = self.producers.get(name)
        while producer is not None and producer.op_type in _TRANSPARENT_OPS and producer.inputs:
            producer = self.producers.get(producer.inputs[0])
        if producer is None or len(producer.inputs) < 2:
            return self.get_dtype_name(name), ""
        if is_dequantize_node(producer) or is_fake_quantizer(producer):
            with contextlib.suppress(UnsupportedQuantizationError):
                return _describe_tensor(describe_quantizer(self.graph, producer))
        if is_fake_quantizer(producer):
            return "n-bit", self.get_granularity(producer.inputs[1])
        if is_dequantize_node(producer):  # Blocked, float8, or with parameters computed at run time.
            block_size = producer.attributes.get("block_size")
            granularity = (
                f"blocks of {block_size}" if block_size else self.get_granularity(producer.inputs[1])
            )
            return self.get_dtype_name(producer.inputs[0], *producer.inputs[2:]), granularity
        return self.get_dtype_name(name), ""

    def get_dtype_name(self, *names: str) -> str:
        """Return the dtype of the first of `names` that has a known dtype, or "?"."""
        return next((str(self.graph.dtypes[name]) for name in names if name in self.graph.dtypes), "?")

    def get_granularity(self, name: str) -> str:
        """Return the granularity of the scale or zero point `name`, or "" if it is not a constant."""
        if name not in self.constants:
            return ""
        return "per tensor" if self.constants[name].size == 1 else "per channel"


def _describe_tensor(tensor: QuantizedTensor) -> tuple[str, str]:
    """Return the type and granularity of `tensor`. The type is a bit width if no dtype states it."""
    granularity = "per channel" if not tensor.is_per_tensor else "" if tensor.is_dynamic else "per tensor"
    is_full_range_qonnx = get_quantization_format(
        tensor.quantizer
    ) == "QONNX" and not tensor.quantizer.attributes.get("narrow")
    if is_full_range_qonnx and (tensor.minimum, tensor.maximum) == (-1, 1):  # Bipolar: 0 is not a level.
        return "1-bit", granularity
    if is_fake_quantizer(tensor.quantizer) or tensor.bit_width < get_bit_width(tensor.dtype):
        return f"{tensor.bit_width}-bit", granularity
    return str(tensor.dtype), granularity


def _walk_scopes(
    graph: Graph, constants: Mapping[str, Array], producers: Mapping[str, Node]
) -> Iterator[_GraphScope]:
    """Yield the scopes of `graph` and its subgraphs. `constants` and `producers` are the outer scope's."""

    def merge_scope[T](outer: Mapping[str, T], local: Mapping[str, T]) -> dict[str, T]:
        return {**{name: outer[name] for name in graph.captures if name in outer}, **local}

    scope = _GraphScope(
        graph,
        merge_scope(constants, graph.constants),
        merge_scope(producers, graph.producers),
    )
    yield scope
    for node in graph.nodes:
        for body in node.subgraphs.values():
            yield from _walk_scopes(body, scope.constants, scope.producers)
