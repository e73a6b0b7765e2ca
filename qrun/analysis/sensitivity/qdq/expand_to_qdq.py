"""Expand each integer operator to DequantizeLinear, a float operator and QuantizeLinear."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qrun.analysis.sensitivity.qdq.block_weights import UNPACK_FUNCTIONS, PackedWeight
from qrun.analysis.sensitivity.qdq.canonicalize import canonicalize_graph
from qrun.graph.editor import GraphEditor, prune_nodes
from qrun.graph.ir import MICROSOFT, Graph, Node
from qrun.graph.op_traits import (
    EMBEDDING_PARAMETERS,
    RESHAPE_OPS,
    get_concat_operands,
    get_input_names,
    get_quantized_operand,
)

_UNARY_OPS = ("AveragePool", "GlobalAveragePool", "Sigmoid", "LeakyRelu", "Softmax")


def _is_channels_last_node(node: Node) -> bool:
    is_marked = node.op_type.startswith("QLinear") and node.attributes.get("channels_last")
    return bool(is_marked) or node.op_type == "NhwcMaxPool"


def _get_channels_last_permutation(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


class QdqGraph(GraphEditor):
    """A quantized model in QDQ form. Its tensors keep their names, and each new node has its `origins`.

    `expansions` maps each original node to the nodes that replace it. An operator without a QDQ equivalent,
    such as one with computed weight scales, is left unchanged: its `_expand_*` method emits nothing.
    """

    def __init__(self, model: Graph) -> None:
        model = canonicalize_graph(model)
        super().__init__(model)
        self.packed: dict[str, PackedWeight] = {}
        """The packed weights, by the name of the constant that holds their dequantized values."""
        self.bias_scales: dict[str, tuple[str, str]] = {}
        """For each bias with an implicit scale, the input and weight tensors whose scales it multiplies."""
        self.has_channels_last_nodes = any(map(_is_channels_last_node, model.nodes))
        self.channels_last_ranks: dict[str, int] = {}
        """The rank of each tensor whose channels were moved to the last axis for such nodes."""
        self._expanders: dict[str, Callable[[Node], None]] = {
            "QLinearConv": self._expand_conv,
            "QLinearMatMul": self._expand_binary,
            "QLinearAdd": self._expand_binary,
            "QLinearMul": self._expand_binary,
            "QLinearConcat": self._expand_concat,
            "QLinearWhere": self._expand_where,
            "QGemm": self._expand_gemm,
            "MatMulIntegerToFloat": self._expand_matmul_to_float,
            "DynamicQuantizeMatMul": self._expand_dynamic_matmul,
            "DynamicQuantizeLSTM": self._expand_lstm,
            "QAttention": self._expand_attention,
            "QEmbedLayerNormalization": self._expand_embedding,
            "NhwcMaxPool": self._expand_max_pool,
            "Mul": self._expand_rescaled_integer_op,
            **dict.fromkeys(UNPACK_FUNCTIONS, self._expand_packed_weight),
            **{f"QLinear{op_type}": self._expand_unary for op_type in _UNARY_OPS},
        }
        self.expansions = {node: self._expand_node(node) for node in model.nodes}
        self.graph = prune_nodes(
            self.build_graph(new_node for nodes in self.expansions.values() for new_node in nodes)
        )

    def release_packed_weights(self) -> None:
        """Free the dequantized values of the packed weights. Each constant keeps its shape, and holds NaN."""
        for name, weight in self.packed.items():
            weight.retained = None
            values = self.constants[name]
            self.constants[name] = np.broadcast_to(np.array(np.nan, values.dtype), values.shape)
        self.graph = self.build_graph(self.graph.nodes)

    def restore_packed_weights(self, graph: Graph) -> Graph:
        """Return `graph` with the dequantized values of the packed weights that its nodes read."""
        values = {
            name: weight.unpack().values for name, weight in self.packed.items() if name in graph.consumers
        }
        return replace(graph, constants={**graph.constants, **values})

    def _expand_node(self, node: Node) -> list[Node]:
        self._current_node = node
        self._emitted_nodes: list[Node] = []
        expander = self._expanders.get(node.op_type) if node.domain in ("", MICROSOFT) else None
        if expander is not None and _is_channels_last_node(node):
            self._expand_channels_last(node, expander)
        elif expander is not None:
            expander(node)
        nodes = self._emitted_nodes or [node]
        if self.has_channels_last_nodes:
            for new_node in nodes:
                self._propagate_layout(new_node)
        return nodes

    def _propagate_layout(self, node: Node) -> None:
        """Add the outputs of `node` to `channels_last_ranks` if they are channels-last."""
        rank = max((self.channels_last_ranks.get(name, 0) for name in node.inputs), default=0)
        if node.op_type == "Transpose":
            permutation = tuple(node.attributes.get("perm", ()))
            rank = len(permutation) * (permutation == _get_channels_last_permutation(len(permutation)))
        if rank > 2 and node.op_type not in RESHAPE_OPS:
            self.channels_last_ranks.update(dict.fromkeys(node.outputs, rank))

    def _expand_channels_last(self, node: Node, expander: Callable[[Node], None]) -> None:
        """Expand the channels-first form of `node`, between two Transpose nodes."""
        (weights,) = get_input_names(node, "w")
        if weights in self.constants:
            rank = self.constants[weights].ndim
        elif "kernel_shape" in node.attributes:
            rank = len(node.attributes["kernel_shape"]) + 2
        elif not (rank := self.channels_last_ranks.get(node.inputs[0], 0)):
            return
        x = self._emit_node("Transpose", node.inputs[:1], perm=(0, rank - 1, *range(1, rank - 1)))
        y = self.make_unique_name(f"{node.outputs[0]}_channels_first")
        attributes = {key: value for key, value in node.attributes.items() if key != "channels_last"}
        self._current_node = replace(node, inputs=(x, *node.inputs[1:]), outputs=(y,), attributes=attributes)
        expander(self._current_node)
        if len(self._emitted_nodes) == 1:
            self._emitted_nodes.clear()
            return
        self._emit_node("Transpose", (y,), node.outputs, perm=_get_channels_last_permutation(rank))
        self._emitted_nodes = [replace(new_node, origins=(node,)) for new_node in self._emitted_nodes]

    def _expand_max_pool(self, node: Node) -> None:
        self._emit_node("MaxPool", node.inputs, node.outputs, **node.attributes)

    def _emit_node(
        self,
        op_type: str,
        inputs: Sequence[str],
        outputs: Sequence[str] = (),
        domain: str = "",
        **attributes: Any,
    ) -> str:
        """Append a node to the current expansion, and return the name of its first output."""
        names = list(inputs)
        while not names[-1]:
            names.pop()
        outputs = tuple(outputs) or (self.make_unique_name(f"{self._current_node.outputs[0]}_{op_type}"),)
        name = self.make_unique_name(f"{self._current_node.label}_{op_type}")
        opset = self.source_graph.opsets.get(domain, 1)
        self._emitted_nodes.append(
            Node(name, op_type, tuple(names), outputs, attributes, domain, opset, (self._current_node,))
        )
        return outputs[0]

    def _emit_dequantize(self, quantized: str, *parameters: str, axis: int = 0) -> str:
        """Emit a DequantizeLinear with the scale and zero point in `parameters`, and return its output.

        Constant parameters are resized to one shape, since integer operators broadcast them more freely.
        """
        names = list(parameters)
        constant_parameters = {
            index: self.constants[name] for index, name in enumerate(names) if name in self.constants
        }
        size = max((value.size for value in constant_parameters.values()), default=1)
        shape = () if size == 1 else (size,)
        for index, value in constant_parameters.items():
            if value.shape != shape:
                names[index] = self.add_constant(names[index], np.resize(value, shape))
        if shape:
            return self._emit_node("DequantizeLinear", (quantized, *names), axis=axis)
        return self._emit_node("DequantizeLinear", (quantized, *names))

    def _dequantize_bias(self, quantized: str, x: Sequence[str], w: Sequence[str]) -> str:
        """Dequantize a bias with the product of the scales of `x` and `w`. Return "" for an omitted bias."""
        if not quantized:
            return ""
        scale = self.add_constant(
            f"{quantized}_scale", self.constants[x[1]].ravel() * self.constants[w[1]].ravel()
        )
        if quantized in self.bias_scales:  # Layers that share a bias may have different scales.
            quantized = self.add_constant(quantized, self.constants[quantized])
        self.bias_scales[quantized] = (x[0], w[0])
        return self._emit_dequantize(quantized, scale, axis=-1)

    def _are_constants(self, *names: str) -> bool:
        return all(name in self.constants for name in names if name)

    def _emit_and_quantize(self, op_type: str, inputs: Sequence[str], **attributes: Any) -> None:
        """Emit the float operator, and a QuantizeLinear with the current node's output parameters."""
        attributes.pop("channels_last", None)
        result = self._emit_node(op_type, inputs, **attributes)
        x, scale, zero_point = get_input_names(self._current_node, "x", "y_scale", "y_zero_point")
        if not zero_point:  # The output has the dtype of the input. If that is unknown, a constant shows it.
            dtypes = (
                self.constants[name].dtype for name in self._current_node.inputs if name in self.constants
            )
            default_dtype = next((dtype for dtype in dtypes if dtype.itemsize == 1), np.dtype(np.uint8))
            dtype = self.source_graph.dtypes.get(x, default_dtype)
            zero_point = self.add_constant(f"{scale}_zero_point", np.zeros((), dtype))
        self._emit_node("QuantizeLinear", (result, scale, zero_point), self._current_node.outputs)

    def _emit_with_bias(self, op_type: str, inputs: Sequence[str], bias: str, **attributes: Any) -> None:
        result = self._emit_node(op_type, inputs, () if bias else self._current_node.outputs, **attributes)
        if bias:
            self._emit_node("Add", (result, bias), self._current_node.outputs)

    def _expand_conv(self, node: Node) -> None:
        x, w = get_quantized_operand(node, "x"), get_quantized_operand(node, "w")
        (bias,) = get_input_names(node, "bias")
        if not bias or self._are_constants(x[1], w[1], bias):
            inputs = self._emit_dequantize(*x), self._emit_dequantize(*w), self._dequantize_bias(bias, x, w)
            self._emit_and_quantize("Conv", inputs, **node.attributes)

    def _expand_gemm(self, node: Node) -> None:
        x, w = get_quantized_operand(node, "x"), get_quantized_operand(node, "w")
        bias, y_scale, y_zero_point = get_input_names(node, "bias", "y_scale", "y_zero_point")
        if bias and not self._are_constants(x[1], w[1], bias):
            return
        if bool(y_scale) != bool(y_zero_point):  # Either one alone is not a QuantizeLinear.
            return
        attributes = {**node.attributes, "beta": node.attributes.get("alpha", 1.0)}
        weights = self._emit_dequantize(*w, axis=0 if attributes.get("transB") else 1)
        inputs = self._emit_dequantize(*x), weights, self._dequantize_bias(bias, x, w)
        if y_scale:
            self._emit_and_quantize("Gemm", inputs, **attributes)
        else:
            self._emit_node("Gemm", inputs, node.outputs, **attributes)

    def _dequantize_matmul_operands(self, a: Sequence[str], b: Sequence[str]) -> tuple[str, str]:
        """Dequantize `a` per row and `b` per column. Each is a tensor name, a scale and a zero point."""
        return self._emit_dequantize(*a, axis=-2), self._emit_dequantize(*b, axis=-1)

    def _dequantize_operands(self, node: Node, second_operand: str) -> tuple[str, str]:
        """Dequantize the operands "x" and `second_operand` of `node`, and return the float tensors' names."""
        return self._dequantize_matmul_operands(
            get_quantized_operand(node, "x"), get_quantized_operand(node, second_operand)
        )

    def _expand_binary(self, node: Node) -> None:
        inputs = self._dequantize_operands(node, "w" if node.op_type == "QLinearMatMul" else "x2")
        self._emit_and_quantize(node.op_type.removeprefix("QLinear"), inputs)

    def _expand_unary(self, node: Node) -> None:
        op_type = node.op_type.removeprefix("QLinear")
        attributes = dict(node.attributes)
        if attributes.pop("opset", None):
            attributes.setdefault("axis", -1)
        self._emit_and_quantize(
            op_type, [self._emit_dequantize(*get_quantized_operand(node, "x"))], **attributes
        )

    def _expand_concat(self, node: Node) -> None:
        inputs = [self._emit_dequantize(*operand) for operand in get_concat_operands(node)]
        self._emit_and_quantize("Concat", inputs, **node.attributes)

    def _expand_where(self, node: Node) -> None:
        self._emit_and_quantize(
            "Where", (*get_input_names(node, "condition"), *self._dequantize_operands(node, "x2"))
        )

    def _expand_matmul_to_float(self, node: Node) -> None:
        # The scales broadcast against the product, but dequantizing scales A by row and B by column.
        *scale_names, bias = get_input_names(node, "x_scale", "w_scale", "float_bias")
        a_scale, b_scale = (self.constants.get(name, np.ones(())) for name in scale_names)
        if a_scale.shape[-1:] > (1,) or b_scale.shape[-2:-1] > (1,):
            return
        self._emit_with_bias("MatMul", self._dequantize_operands(node, "w"), bias)

    def _expand_dynamic_matmul(self, node: Node) -> None:
        float_x, bias = get_input_names(node, "float_x", "float_bias")
        x = [self.make_unique_name(f"{float_x}_{suffix}") for suffix in ("quantized", "scale", "zero_point")]
        self._emit_node("DynamicQuantizeLinear", [float_x], x)
        self._emit_with_bias(
            "MatMul", self._dequantize_matmul_operands(x, get_quantized_operand(node, "w")), bias
        )

    def _expand_rescaled_integer_op(self, node: Node) -> None:
        """Expand Mul(Cast(MatMulInteger or ConvInteger), Mul(scale, scale)) from dynamic quantization."""
        producers = self.source_graph.producers
        factors = {producers[name].op_type: producers[name] for name in node.inputs[:2] if name in producers}
        integer_node = producers.get(factors["Cast"].inputs[0]) if factors.keys() == {"Cast", "Mul"} else None
        if integer_node is None or integer_node.op_type not in ("MatMulInteger", "ConvInteger"):
            return
        a, b, a_zero_point, b_zero_point = get_input_names(
            integer_node, "x", "w", "x_zero_point", "w_zero_point"
        )
        a_scale, b_scale = factors["Mul"].inputs
        for quantized, other_scale in ((a, b_scale), (b, a_scale)):
            if quantized in producers and other_scale in (
                *producers[quantized].inputs[1:],
                *producers[quantized].outputs,
            ):
                a_scale, b_scale = b_scale, a_scale
                break
        self._current_node = replace(integer_node, outputs=node.outputs)
        if integer_node.op_type == "MatMulInteger":
            inputs = self._dequantize_matmul_operands((a, a_scale, a_zero_point), (b, b_scale, b_zero_point))
        else:
            inputs = (
                self._emit_dequantize(a, a_scale, a_zero_point),
                self._emit_dequantize(b, b_scale, b_zero_point),
            )
        self._emit_with_bias(
            integer_node.op_type.removesuffix("Integer"), inputs, "", **integer_node.attributes
        )

    def _expand_lstm(self, node: Node) -> None:
        """Expand DynamicQuantizeLSTM. Its scales are per direction or per column, so one block spans K."""
        w, r = get_quantized_operand(node, "w"), get_quantized_operand(node, "r")
        if not self._are_constants(*w, *r):
            return
        weights = []
        for quantized, *names in (w, r):
            directions, k, n = self.constants[quantized].shape
            columns = (self.constants[name].reshape(directions, 1, -1) for name in names)
            parameters = [np.broadcast_to(column, (directions, 1, n)).copy() for column in columns]
            inputs = (quantized, *map(self.add_constant, names, parameters, strict=True))
            weights.append(self._emit_node("DequantizeLinear", inputs, axis=1, block_size=k))
        transposed = [self._emit_node("Transpose", [name], perm=(0, 2, 1)) for name in weights]
        x, *float_inputs = get_input_names(
            node, "float_x", "float_bias", "sequence_lengths", "initial_h", "initial_c", "peepholes"
        )
        self._emit_node("LSTM", (x, *transposed, *float_inputs), node.outputs, **node.attributes)

    def _expand_attention(self, node: Node) -> None:
        inputs = (
            *self._dequantize_operands(node, "w"),
            *get_input_names(node, "float_bias", "mask", "past_key"),
        )
        self._emit_node("Attention", inputs, node.outputs, MICROSOFT, **node.attributes)

    def _expand_embedding(self, node: Node) -> None:
        operands = (get_quantized_operand(node, name) for name in EMBEDDING_PARAMETERS)
        tables = [operand[0] and self._emit_dequantize(*operand) for operand in operands]
        input_ids, segment_ids, mask = get_input_names(node, "input_ids", "segment_ids", "mask")
        inputs = (input_ids, segment_ids, *tables, mask)
        self._emit_node("EmbedLayerNormalization", inputs, node.outputs, MICROSOFT, **node.attributes)

    def _expand_packed_weight(self, node: Node) -> None:
        is_gather = node.op_type == "GatherBlockQuantized"
        quantized, scale, zero_point = get_quantized_operand(node, "table" if is_gather else "w")
        x, indices, group_index, bias = get_input_names(
            node, "float_x", "indices", "group_index", "float_bias"
        )
        stored_names = (quantized, scale, zero_point, group_index)
        if not self._are_constants(*stored_names):
            return
        inputs = (
            self.constants[quantized],
            self.constants[scale],
            self.constants.get(zero_point),
            self.constants.get(group_index),
        )
        unpack = functools.partial(UNPACK_FUNCTIONS[node.op_type], inputs, node.attributes)
        unpacked = unpack()
        weights = self.add_constant(f"{quantized}_values", unpacked.values)
        self.packed[weights] = PackedWeight(quantized, scale, unpack, unpacked)
        if is_gather:
            self._emit_node(
                "Gather", (weights, indices), node.outputs, axis=node.attributes.get("gather_axis", 0)
            )
        else:
            self._emit_with_bias("MatMul", (x, weights), bias)
