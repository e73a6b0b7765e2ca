"""A node with its operand values, which can be rerun with modified operands or attributes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from qrun.analysis.adaptive_runner import run_node
from qrun.graph.dtypes import is_integer
from qrun.graph.ir import Node
from qrun.graph.op_traits import LAYER_OPERAND_NAMES, OPERAND_NAMES
from qrun.kernels.common.quantization import broadcast_quant_param
from qrun.kernels.quantized.integer_layer import IntegerLayer
from qrun.kernels.quantized.target_emulation import create_integer_layer
from qrun.numerics.quantization import quantize_dynamically
from qrun.numerics.target_arithmetic import subtract_zero_point
from qrun.numerics.tensor_like import Array
from qrun.passes.quantizers import QuantizedTensor, get_standard_op_type, is_dequantize_node

_FLOAT_OPERAND_NAMES = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), ("x", "w", "bias")),
    "MaxPool": ("x",),
    "DynamicQuantizeLinear": ("float_x",),
}


def make_invocation(
    node: Node,
    values: Mapping[str, Array],
    varying_names: Collection[str],
    mismatch_mask: Array | None = None,
    quantization: QuantizedTensor | None = None,
) -> NodeInvocation:
    """Bind `node` to its inputs in `values`, keyed by operand name or, without one, by input index.

    `varying_names` are the tensors that depend on the model's inputs.
    """
    op_type = get_standard_op_type(node)
    operand_names = OPERAND_NAMES.get(op_type) or _FLOAT_OPERAND_NAMES.get(op_type, ())
    is_constant = [bool(name) and name not in varying_names for name in node.inputs]
    if is_dequantize_node(node) and is_constant[0]:
        operand_names = ("w", "w_scale", "w_zero_point")
    elif node.op_type in ("Add", "Mul") and is_constant.count(True) == 1:
        # Dynamically quantized models apply the weights' scale and the bias in separate nodes.
        constant, other = (values[node.inputs[is_constant.index(flag)]] for flag in (True, False))
        if constant.size == max(constant.shape, default=0) and (node.op_type == "Add" or other.size == 1):
            operand_name = "bias" if node.op_type == "Add" else "w_scale"
            operand_names = (operand_name, "") if is_constant[0] else ("", operand_name)
    keys = [
        operand_name or str(index)
        for index, operand_name in enumerate((*operand_names, *[""] * len(node.inputs)))
    ]
    operands = {key: values[name] for key, name in zip(keys, node.inputs, strict=False) if name}
    constant_terms = [
        key
        for key, flag in zip(keys, is_constant, strict=False)
        if flag and key in ("x", "x2") and node.op_type == "QLinearAdd"
    ]
    # Inputs are renamed to operand names, because a model may use one tensor for two operands.
    renamed = replace(
        node, inputs=tuple(key if name else "" for key, name in zip(keys, node.inputs, strict=False))
    )
    return NodeInvocation(
        node=renamed,
        operands=operands,
        constant_terms=tuple(constant_terms),
        mismatch_mask=mismatch_mask,
        quantization=quantization,
    )


@dataclass(frozen=True, eq=False)
class NodeInvocation:
    """A `node` whose inputs are the keys of `operands`.

    `constant_terms` names the constant addends that act as a bias. `mismatch_mask` marks the output
    elements that mismatch the dump, if they are known. `accumulator` overrides an integer layer's
    accumulator. `quantization` describes the node if it is a quantizer.

    `stored_bias` holds the integers that the model dequantizes to the node's float bias. For an Add of a
    bias to a layer's result, `accumulator_scale` is that layer's `x_scale * w_scale`, in the bias's shape.
    """

    node: Node
    operands: Mapping[str, Array]
    constant_terms: tuple[str, ...] = ()
    mismatch_mask: Array | None = field(default=None, repr=False)
    accumulator: Array | None = field(default=None, repr=False)
    stored_bias: Array | None = field(default=None, repr=False)
    accumulator_scale: Array | None = field(default=None, repr=False)
    quantization: QuantizedTensor | None = field(default=None, repr=False)

    def __getitem__(self, operand_name: str) -> Array:
        return self.operands[operand_name]

    def with_operands(self, node: Node | None = None, /, **operands: Array) -> NodeInvocation:
        """Return a copy with `node` and `operands` replaced. New operands reset `accumulator`."""
        accumulator = None if operands else self.accumulator
        return NodeInvocation(
            node or self.node,
            {**self.operands, **operands},
            accumulator=accumulator,
            quantization=self.quantization,
        )

    def with_accumulator(self, accumulator: Array) -> NodeInvocation:
        return NodeInvocation(self.node, self.operands, accumulator=accumulator)

    @cached_property
    def layer(self) -> IntegerLayer | None:
        return (
            create_integer_layer(self.node, dict(self.operands))
            if self.node.op_type in LAYER_OPERAND_NAMES
            else None
        )

    def _get_accumulator(self, layer: IntegerLayer) -> Array:
        return layer.accumulator if self.accumulator is None else self.accumulator

    @cached_property
    def output(self) -> Array:
        """Return the node's first output."""
        if self.layer is not None:
            return self.layer.compute_output(self._get_accumulator(self.layer))
        return next(iter(run_node(self.node, self.operands).values()))

    @cached_property
    def unrounded_outputs(self) -> dict[str, tuple[Array, Array]]:
        """Return the output in LSB before rounding, and its zero point, for each common evaluation order.

        The keys describe the orders. The result is empty unless the node quantizes its output.
        """
        if not is_integer(self.output.dtype) or self.output.itemsize > 2:
            return {}
        operands = dict(self.operands)
        if self.node.op_type == "DynamicQuantizeLinear":
            _, operands["y_scale"], operands["y_zero_point"] = map(
                np.asarray, quantize_dynamically(self["float_x"])
            )
        if "y_scale" not in operands:
            return {}
        attributes = self.node.attributes

        def broadcast_to_output(parameter: Array) -> Array:
            axis = self.quantization.axis if self.quantization else attributes.get("axis", 1)
            block_size = attributes.get("block_size", 0)
            return np.asarray(broadcast_quant_param(parameter, "", self.output.shape, axis, block_size))

        zero_point = broadcast_to_output(operands.get("y_zero_point", np.zeros((), self.output.dtype)))
        scale = broadcast_to_output(operands["y_scale"]).astype(np.float32)
        unrounded_by_order = {
            f"in {dtype.__name__}": self._compute_unrounded(scale, dtype)
            for dtype in (np.float32, np.float64)
        }
        if (layer := self.layer) is not None:
            multiplier = (layer.scales[0] * layer.scales[1] / scale).astype(np.float64)
            unrounded_by_order["in float64 from a float32 multiplier"] = layer.restore_output_shape(
                self._get_accumulator(layer) * multiplier
            )
        elif "float_x" in operands:
            unrounded_by_order["with the reciprocal of the scale"] = self["float_x"] * (1 / scale)
        return {
            method: (np.asarray(ratio), zero_point)
            for method, ratio in unrounded_by_order.items()
            if ratio is not None
        }

    def _compute_unrounded(self, y_scale: Array, dtype: type[np.floating]) -> Array | None:
        """Return the output in LSB before rounding, computed in `dtype`, or None for other operators."""

        def get_offset_values_and_scale(key: str) -> tuple[Array, Array]:
            zero_point = self.operands.get(f"{key}_zero_point", np.zeros((), np.int32))
            return subtract_zero_point(self[key], zero_point).astype(dtype), self[f"{key}_scale"].astype(
                dtype
            )

        op_type = self.node.op_type
        y_scale = y_scale.astype(dtype)
        if (layer := self.layer) is not None:
            multiplier = layer.scales[0].astype(dtype) * layer.scales[1].astype(dtype) / y_scale
            return layer.restore_output_shape(self._get_accumulator(layer).astype(dtype) * multiplier)
        if "float_x" in self.operands:
            return self["float_x"].astype(dtype) / y_scale
        if op_type in ("QLinearAdd", "QLinearMul"):
            a, a_scale = get_offset_values_and_scale("x")
            b, b_scale = get_offset_values_and_scale("x2")
            if op_type == "QLinearMul":
                return a * b * (a_scale * b_scale / y_scale)
            return (a * a_scale + b * b_scale) / y_scale
        if op_type == "QLinearGlobalAveragePool":
            x, scale = get_offset_values_and_scale("x")
            axes = range(1, x.ndim - 1) if self.node.attributes.get("channels_last") else range(2, x.ndim)
            accumulator = x.astype(np.int64).sum(tuple(axes), keepdims=True)
            return accumulator.astype(dtype) * (scale / (y_scale * (x.size // max(1, accumulator.size))))
        return None
