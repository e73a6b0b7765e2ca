"""Lower quantized layers, and other DequantizeLinear, operator, QuantizeLinear groups, to integer operators.

Only the node that writes a group's result is replaced. The float nodes stay, and run only for another
consumer, so requesting a float intermediate never changes what the integer operator computes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qrun.graph.dtypes import get_element_type
from qrun.graph.editor import GraphEditor
from qrun.graph.ir import MICROSOFT, Graph, Node
from qrun.graph.op_traits import LAYER_OPERAND_NAMES
from qrun.kernels.quantized.internal_domains import LOWERED_LAYER_DOMAIN, WIDE_ACCUMULATOR_DOMAIN
from qrun.numerics.fixed_point_reductions import is_softmax_supported
from qrun.numerics.quantization import quantize
from qrun.numerics.target_arithmetic import EXACT_ARITHMETIC, TargetArithmetic
from qrun.numerics.tensor_like import Array
from qrun.passes.constant_folding import fold_parameter
from qrun.passes.outer_quantizers import import_outer_quantizers
from qrun.passes.quantized_layer import (
    MOVEMENT_OPS,
    QuantizedLayer,
    describe_float_operators,
    is_multiplier_accurate,
)
from qrun.passes.quantizers import (
    QuantizedTensor,
    UnsupportedQuantizationError,
    describe_quantizer,
    get_activation_bounds,
    is_dequantize_node,
    is_fake_quantizer,
    is_quantize_node,
)

_MAX_ADD_SCALE_RATIO = 1024
"""QLinearAdd works on raw quantized values, and cancels terms of 255 times this ratio of scales."""
_MAX_MOVED_SCALE = 1e30
"""With a larger scale, dequantizing can overflow, so quantizing again would not restore the values."""
_LAYER_OP_TYPES = {
    "Conv": "QLinearConv",
    "ConvTranspose": "QLinearConvTranspose",
    "MatMul": "QLinearMatMul",
    "Gemm": "QGemm",
}
_STANDARD_OPSETS = {"QLinearConv": 10, "QLinearMatMul": 21}
"""The other integer layer operators are in com.microsoft."""
_GENERATED_OPSET = 21


@dataclass(frozen=True)
class IntegerOp:
    """The integer operator that replaces a float operator. `sources` are the nodes that it looks through."""

    op_type: str
    inputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    domain: str = MICROSOFT
    opset: int = 1
    sources: tuple[Node, ...] = ()


def lower_qdq(graph: Graph, target: TargetArithmetic = EXACT_ARITHMETIC) -> Graph:
    """Return `graph` with integer operators. Every tensor of `graph` keeps its name.

    Softmax and ReduceMean are lowered only if `target` computes them in integers.
    """
    lowering = _Lowering(graph, target)
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            lowering.lower_node(node)
    return lowering.build_graph(lowering.nodes)


class _Lowering(GraphEditor):
    def __init__(self, graph: Graph, target: TargetArithmetic) -> None:
        super().__init__(graph)
        self._target = target
        self.nodes: list[Node] = []
        self._layers = {
            node: layer
            for node, layer in describe_float_operators(graph).items()
            if isinstance(layer, QuantizedLayer)
        }
        self._requantized_outputs = {
            output.tensor.quantizer: (layer, output)
            for layer in self._layers.values()
            for output in layer.outputs
            if output.is_requantized
        }
        self._integer_names: dict[Node, str] = {}
        """For a quantizer or a movement node, the tensor that holds its output as integers."""

    def lower_node(self, node: Node) -> None:
        """Append `node`, or the nodes that replace it, to `nodes`."""
        if node.subgraphs:
            bodies = {
                name: lower_qdq(import_outer_quantizers(body, self.source_graph), self._target)
                for name, body in node.subgraphs.items()
            }
            self.nodes.append(node.replace_subgraphs(bodies))
        elif node in self._requantized_outputs:
            layer, output = self._requantized_outputs[node]
            self._add_group(
                self._lower_layer(layer, output.tensor), layer.node, output.activation, output.tensor
            )
        elif node in self._layers and not self._is_only_requantized(self._layers[node]):
            self._add_node(self._lower_layer(self._layers[node], None), node, node.outputs[0])
        elif not (is_quantize_node(node) and self._try_lower_group(node)):
            self.nodes.append(node)

    def _is_only_requantized(self, layer: QuantizedLayer) -> bool:
        """Return whether `layer` is a standard Conv that only requantizing nodes consume."""
        if layer.node.op_type != "Conv" or not layer.is_standard:
            return False
        producers = {layer.node, *(output.activation for output in layer.outputs if output.activation)}
        consumers = {x for node in producers for x in self.source_graph.consumers.get(node.outputs[0], ())}
        return bool(consumers) and consumers - producers <= self._requantized_outputs.keys()

    def _add_node(
        self, integer_op: IntegerOp, operator: Node, output: str, tail: Sequence[Node] = ()
    ) -> None:
        origins = tuple(dict.fromkeys((operator, *integer_op.sources, *tail)))
        self.nodes.append(
            Node(
                name=operator.label,
                op_type=integer_op.op_type,
                inputs=integer_op.inputs,
                outputs=(output,),
                attributes=integer_op.attributes,
                domain=integer_op.domain,
                opset=integer_op.opset,
                origins=origins,
            )
        )

    def _add_intermediate(self, integer_op: IntegerOp, operator: Node) -> str:
        """Add a node for `operator` that writes a new tensor, and return that tensor's name."""
        name = self.make_unique_name(self.add_serial_number(operator.outputs[0]))
        self._add_node(integer_op, operator, name)
        return name

    def _add_group(
        self, integer_op: IntegerOp, operator: Node, activation: Node | None, y: QuantizedTensor
    ) -> None:
        """Add the nodes that compute the output of the QuantizeLinear of `y`."""
        output = y.quantizer.outputs[0]
        if activation is None:
            return self._add_node(integer_op, operator, output, [y.quantizer])
        float_bounds = np.array(get_activation_bounds(self.source_graph, activation), np.float32)
        bounds = np.asarray(quantize(float_bounds, y.scale.reshape(()), y.zero_point.reshape(())))
        limits = np.iinfo(y.dtype)
        if bounds.tolist() == [limits.min, limits.max]:
            return self._add_node(integer_op, operator, output, [activation, y.quantizer])
        # Quantizing is monotonic, so clipping the quantized values equals quantizing the clipped values.
        unclipped = self._add_intermediate(integer_op, operator)
        bound_names = [self._add_parameter(operator.outputs[0], bound) for bound in bounds]
        clip = IntegerOp("Clip", (unclipped, *bound_names), domain="", opset=13)
        self._add_node(clip, activation, output, [y.quantizer])

    def _add_parameter(self, name: str, value: Array) -> str:
        """Return `name` if that constant is `value`, and otherwise the name of a new constant."""
        return (
            name
            if self.constants.get(name) is value
            else self.add_constant(self.add_serial_number(name), value)
        )

    def _get_parameter_names(self, tensor: QuantizedTensor) -> tuple[str, str]:
        """Return the names of the scale and the zero point of `tensor`. Sub-byte types become int8."""
        scale_name, zero_point_name = (*tensor.quantizer.inputs, "", "")[1:3]
        zero_point = tensor.zero_point.astype(np.int8) if tensor.is_sub_byte else tensor.zero_point
        return self._add_parameter(scale_name, tensor.scale), self._add_parameter(zero_point_name, zero_point)

    def _get_integer_name(self, tensor: QuantizedTensor) -> str:
        """Return the name of the integers behind `tensor`, and add the nodes that compute them."""
        quantizer = tensor.quantizer
        if quantizer not in self._integer_names:
            name = quantizer.inputs[0]
            if is_fake_quantizer(quantizer):
                # Its output lies on the grid, so quantizing that output is exact.
                inputs: tuple[str, ...] = (quantizer.outputs[0], *self._get_parameter_names(tensor))
                recover = IntegerOp("QuantizeLinear", inputs, {"axis": tensor.axis}, "", _GENERATED_OPSET)
                name = self._add_intermediate(recover, quantizer)
            elif tensor.is_sub_byte:
                widen = IntegerOp(
                    "Cast", (name,), {"to": get_element_type(np.dtype(np.int8))}, "", _GENERATED_OPSET
                )
                name = self._add_intermediate(widen, quantizer)
            self._integer_names[quantizer] = name
        name = self._integer_names[quantizer]
        for node in tensor.movements:
            if node not in self._integer_names:
                if node.op_type == "Relu":
                    lowest = np.array(
                        tensor.zero_point.item(), np.int8 if tensor.is_sub_byte else tensor.dtype
                    )
                    move = IntegerOp("Clip", (name, self._add_parameter(name, lowest)), domain="", opset=13)
                else:
                    inputs = (name, *node.inputs[1:])
                    move = IntegerOp(node.op_type, inputs, dict(node.attributes), "", node.opset)
                self._integer_names[node] = self._add_intermediate(move, node)
            name = self._integer_names[node]
        return name

    def _lower_layer(self, layer: QuantizedLayer, y: QuantizedTensor | None) -> IntegerOp:
        """Return the operator that computes `layer`: quantized as `y`, or in float if `y` is None."""
        node = layer.node
        attributes = dict(node.attributes)
        beta = attributes.pop("beta", 1.0)
        names = {
            "x": self._get_integer_name(layer.stored_input),
            "w": self._get_integer_name(layer.stored_weights),
        }
        for operand, tensor in (("x", layer.input), ("w", layer.weights), ("y", y)):
            if tensor is not None:
                names[f"{operand}_scale"], names[f"{operand}_zero_point"] = self._get_parameter_names(tensor)
        if layer.integer_bias is not None:
            name = layer.integer_bias.quantizer.inputs[0]
            names["bias"] = self._add_parameter(name, np.asarray(fold_parameter(self.source_graph, name)))
        elif layer.float_bias:
            names["float_bias"] = layer.float_bias
            if beta != 1:
                factor = self._add_parameter("beta", np.array(beta, layer.input.float_dtype))
                scale_bias = IntegerOp("Mul", (layer.float_bias, factor), domain="", opset=_GENERATED_OPSET)
                names["float_bias"] = self._add_intermediate(scale_bias, node)
        if layer.input.float_dtype != np.float32:
            attributes["output_dtype"] = layer.input.float_dtype.name
        op_type = (
            "MatMulIntegerToFloat"
            if node.op_type == "MatMul" and y is None
            else _LAYER_OP_TYPES[node.op_type]
        )
        opset = _STANDARD_OPSETS.get(op_type, 1)
        if not layer.is_standard or (node.op_type == "Conv" and y is None):
            domain = LOWERED_LAYER_DOMAIN
        elif layer.needs_wide_accumulator:
            domain = WIDE_ACCUMULATOR_DOMAIN
        else:
            domain = "" if op_type in _STANDARD_OPSETS else MICROSOFT
        inputs = [names.get(operand, "") for operand in LAYER_OPERAND_NAMES[op_type]]
        while not inputs[-1]:
            inputs.pop()
        return IntegerOp(op_type, tuple(inputs), attributes, domain, opset, layer.operand_nodes)

    def _try_lower_group(self, quantizer: Node) -> bool:
        """Lower the operator other than a layer that `quantizer` consumes, and return whether that worked."""
        graph = self.source_graph
        source = quantizer.inputs[0]
        operator = graph.producers.get(source)
        activation = None
        if operator is not None and get_activation_bounds(graph, operator) is not None:
            activation = operator
            source = activation.inputs[0]
            operator = graph.producers.get(source)
        if operator is None or operator.domain or operator.op_type not in _GROUP_REWRITES:
            return False
        is_movement = operator.op_type in MOVEMENT_OPS
        match_tensor = self._match_movable_tensor if is_movement else self._match_standard_tensor
        y = match_tensor(quantizer)
        input_names = (
            operator.inputs[:1] if is_movement or operator.op_type == "ReduceMean" else operator.inputs
        )
        dequantizers = [graph.producers.get(name) for name in input_names]
        matches = [match_tensor(node) for node in dequantizers if node and is_dequantize_node(node)]
        inputs = [match for match in matches if match is not None]
        if y is None or source != operator.outputs[0] or not inputs or len(inputs) < len(input_names):
            return False
        integer_op = _GROUP_REWRITES[operator.op_type](self, operator, inputs, y)
        if integer_op is not None:
            sources = tuple(x.quantizer for x in inputs)
            self._add_group(replace(integer_op, sources=sources), operator, activation, y)
        return integer_op is not None

    def _match_standard_tensor(self, node: Node) -> QuantizedTensor | None:
        """Describe the QuantizeLinear or DequantizeLinear `node` if it is 8-bit and per tensor."""
        tensor = self._match_movable_tensor(node)
        return tensor if tensor is not None and tensor.is_standard else None

    def _match_movable_tensor(self, node: Node) -> QuantizedTensor | None:
        """Describe `node` if it is per tensor, and quantizing its dequantized values restores them."""
        graph = self.source_graph
        try:
            tensor = describe_quantizer(graph, node)
        except UnsupportedQuantizationError:
            return None
        # Which groups are lowered decides output bits, so it must not depend on dtype inference.
        producer = graph.producers.get(node.inputs[0])
        has_stated_dtype = (
            is_quantize_node(node)
            or any(node.inputs[2:])
            or producer is None
            or producer.op_type in ("Cast", "QuantizeLinear")
        )
        is_restored = (
            tensor.float_dtype == np.float32 and not tensor.is_sub_byte and tensor.dtype.itemsize <= 2
        )
        return tensor if is_restored and tensor.is_per_tensor and has_stated_dtype else None

    def _list_operand_names(self, inputs: Sequence[QuantizedTensor]) -> list[str]:
        return [name for x in inputs for name in (x.quantizer.inputs[0], *self._get_parameter_names(x))]

    def lower_binary(self, node: Node, inputs: list[QuantizedTensor], y: QuantizedTensor) -> IntegerOp | None:
        if len(inputs) != 2:
            return None
        a, b = inputs
        if node.op_type == "Add":
            is_accurate = max(a.scale.item(), b.scale.item()) <= _MAX_ADD_SCALE_RATIO * y.scale.item()
        else:
            is_accurate = is_multiplier_accurate(a, b, y)
        if not is_accurate:
            return None
        return IntegerOp(
            f"QLinear{node.op_type}", (*self._list_operand_names(inputs), *self._get_parameter_names(y))
        )

    def lower_concat(self, node: Node, inputs: list[QuantizedTensor], y: QuantizedTensor) -> IntegerOp | None:
        names = (*self._get_parameter_names(y), *self._list_operand_names(inputs))
        return IntegerOp("QLinearConcat", names, dict(node.attributes))

    def lower_average_pool(
        self, node: Node, inputs: list[QuantizedTensor], y: QuantizedTensor
    ) -> IntegerOp | None:
        attributes = dict(node.attributes)
        is_dilated = any(dilation != 1 for dilation in attributes.pop("dilations", ()))
        # QLinearAveragePool divides by the overhang of ceil_mode too, which AveragePool does not.
        if is_dilated or (attributes.get("ceil_mode") and attributes.get("count_include_pad")):
            return None
        names = (*self._list_operand_names(inputs), *self._get_parameter_names(y))
        return IntegerOp(f"QLinear{node.op_type}", names, attributes)

    def lower_mean(self, node: Node, inputs: list[QuantizedTensor], y: QuantizedTensor) -> IntegerOp | None:
        axes = node.attributes.get("axes", ())
        if any(node.inputs[1:]):
            axes = fold_parameter(self.source_graph, node.inputs[1])
        if not self._target.has_mean or axes is None:
            return None
        if not np.size(axes) and node.attributes.get("noop_with_empty_axes"):
            return None
        attributes = {"axes": tuple(np.ravel(axes).tolist()), "keepdims": node.attributes.get("keepdims", 1)}
        names = (*self._list_operand_names(inputs), *self._get_parameter_names(y))
        return IntegerOp("QLinearReduceMean", names, attributes)

    def lower_softmax(
        self, node: Node, inputs: list[QuantizedTensor], y: QuantizedTensor
    ) -> IntegerOp | None:
        if not (
            self._target.has_integer_reductions
            and is_softmax_supported(inputs[0].scale, y.scale, y.zero_point)
        ):
            return None
        attributes = {"opset": node.opset, "axis": node.attributes.get("axis", -1 if node.opset >= 13 else 1)}
        names = (*self._list_operand_names(inputs), *self._get_parameter_names(y))
        return IntegerOp("QLinearSoftmax", names, attributes)

    def lower_data_movement(
        self, node: Node, inputs: list[QuantizedTensor], y: QuantizedTensor
    ) -> IntegerOp | None:
        (x,) = inputs
        if x.dtype != y.dtype or x.scale.item() > _MAX_MOVED_SCALE:
            return None
        if (x.scale.item(), x.zero_point.item()) != (y.scale.item(), y.zero_point.item()):
            return None
        names = (x.quantizer.inputs[0], *node.inputs[1:])
        return IntegerOp(node.op_type, names, dict(node.attributes), "", node.opset)


type _Rewrite = Callable[[_Lowering, Node, list[QuantizedTensor], QuantizedTensor], IntegerOp | None]
_GROUP_REWRITES: dict[str, _Rewrite] = {
    **dict.fromkeys(("Add", "Mul"), _Lowering.lower_binary),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool"), _Lowering.lower_average_pool),
    "Concat": _Lowering.lower_concat,
    "ReduceMean": _Lowering.lower_mean,
    "Softmax": _Lowering.lower_softmax,
    **dict.fromkeys(MOVEMENT_OPS, _Lowering.lower_data_movement),
}
