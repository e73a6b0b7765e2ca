"""Integer convolution and matrix multiplication as separate stages that callers can inspect or replace."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, cast

import numpy as np

from qrun.errors import KernelError
from qrun.graph.op_traits import OPERAND_NAMES
from qrun.kernels.common.dtype_promotion import convert_dtype
from qrun.kernels.common.quantization import resolve_output_quant_params, resolve_zero_point, to_float32
from qrun.kernels.common.validation import as_scalar, require_same_type
from qrun.kernels.math.matmul import promote_to_matrices
from qrun.kernels.nn.convolution import broadcast_per_filter, resolve_conv_window
from qrun.kernels.quantized.conv import conv_integer
from qrun.kernels.quantized.lowered_layer import evaluate_layer
from qrun.kernels.quantized.matmul import (
    accumulate_products,
    broadcast_matrix_param,
    broadcast_output_scale,
    check_row_zero_point,
)
from qrun.numerics.maddubs_saturation import compute_convolution_error, compute_matmul_error
from qrun.numerics.quantization import quantize_dynamically, requantize, toggle_signedness
from qrun.numerics.target_arithmetic import (
    TargetArithmetic,
    add_zero_point_and_saturate,
    compute_real_multiplier,
)
from qrun.numerics.tensor_like import Array, TensorLike


def _as_array(x: TensorLike) -> Array:
    """Return `x`, typed for the analyses, which pass arrays. A traced tensor stays traced."""
    return np.asarray(x) if isinstance(x, np.generic) else cast(Array, x)


def is_convolution(op_type: str) -> bool:
    return "Conv" in op_type


def is_depthwise(w: Array, group: int) -> bool:
    """Return whether each group of the convolution has one input and one output channel."""
    return w.shape[:2] == (group, 1)


class IntegerLayer:
    """One invocation of an operator in `LAYER_OPERAND_NAMES`, under the arithmetic of `target`.

    `x` is [batch, channel, ...] or a matrix, and quantization parameters broadcast against the accumulator.
    `restore_output_shape` converts the accumulator's shape to the output's. The output is float without
    `y_scale`, and int32 without any scale. The operands may be traced tensors.

    qrun adds these node attributes to the specification's:

    - `sums_only`: the output is the accumulator.
    - `wide`: the bias is added in int64, so the accumulator cannot wrap.
    - `as_unsigned`: the target converts an int8 input to uint8 before multiplying.
    - `lowered`: the node comes from `LOWERED_LAYER_DOMAIN`, so no sum wraps and `output_dtype` applies.
    """

    def __init__(
        self,
        op_type: str,
        operands: Mapping[str, Array],
        attributes: Mapping[str, Any],
        target: TargetArithmetic,
    ) -> None:
        self.op_type = op_type
        self.target = target
        self.attributes = dict(attributes)
        self.operands = dict(operands)
        if "float_x" in operands:
            quantized = quantize_dynamically(to_float32(operands["float_x"]))
            for name, value in zip(OPERAND_NAMES["DequantizeLinear"], quantized, strict=True):
                self.operands[name] = _as_array(value)
        if op_type == "QGemm" and "y_zero_point" in operands:
            self.operands.setdefault("y_scale", np.ones((), np.float32))
        if op_type == "MatMulIntegerToFloat":
            check_row_zero_point(operands.get("x_zero_point"))
        self.alpha = np.float32(self.attributes.pop("alpha", 1.0))
        self.as_unsigned = self.attributes.pop("as_unsigned", 0)
        self.is_lowered = self.attributes.pop("lowered", 0)
        self.wide = self.attributes.pop("wide", 0) or self.is_lowered
        self.is_transposed = op_type == "QLinearConvTranspose"
        self._output_dtype = self.attributes.pop("output_dtype", None)
        self.outputs_accumulator = self.attributes.pop("sums_only", 0)
        self.x = self.operands["x"]
        self.w = self.operands["w"]
        self.restore_output_shape: Callable[[Array], Array] = lambda y: y
        if not is_convolution(op_type):
            a = self.x.T if attributes.get("transA") else self.x
            a_matrix, b_matrix, restore_shape = promote_to_matrices(
                a, self.w.T if attributes.get("transB") else self.w
            )
            self.x = _as_array(a_matrix)
            self.w = _as_array(b_matrix)
            self.restore_output_shape = lambda y: _as_array(restore_shape(y))
        elif self.attributes.pop("channels_last", 0):
            self.x = np.moveaxis(self.x, -1, 1)
            self.restore_output_shape = lambda y: np.moveaxis(y, 1, -1)
        if self.is_lowered:  # Lowering has validated these operands, which may have 16 bits.
            self.x_zero_point = self.operands["x_zero_point"]
            self.w_zero_point = self.operands["w_zero_point"]
            return
        self.x_zero_point = _as_array(resolve_zero_point(self.x, self.operands.get("x_zero_point"), "x"))
        self.w_zero_point = _as_array(resolve_zero_point(self.w, self.operands.get("w_zero_point"), "w"))

    def _get_channel_operand(self, name: str) -> TensorLike:
        """Return the operand `name`, shaped to broadcast along the accumulator's output channel axis."""
        if is_convolution(self.op_type):
            filter_count = (
                self.w.shape[1] * self.attributes.get("group", 1) if self.is_transposed else self.w.shape[0]
            )
            return broadcast_per_filter(self.operands[name], name, filter_count, self.w.ndim)
        return (
            self.operands[name]
            if "bias" in name
            else broadcast_matrix_param(self.operands[name], name, self.w, -1)
        )

    def broadcast_to_weights(self, parameter: Array) -> Array:
        """Return `parameter`, with one element in all or per output channel, aligned with the operand "w"."""
        trailing_ones = (1,) * (self.w.ndim - 2)
        if parameter.size == 1:
            return parameter.reshape(())
        if self.is_transposed:
            by_group = parameter.reshape(-1, self.w.shape[1], *trailing_ones)
            return by_group.repeat(len(self.w) // len(by_group), 0)
        if is_convolution(self.op_type) or self.attributes.get("transB"):
            return parameter.reshape(-1, 1, *trailing_ones)
        return parameter

    @property
    def accumulator_dtype(self) -> np.dtype:
        """Return the dtype in which a device holds the accumulator: int64 if an operand has 16 bits."""
        return np.dtype(np.int64 if max(self.x.itemsize, self.w.itemsize) == 2 else np.int32)

    @cached_property
    def products(self) -> Array:
        """Return the accumulator before the bias is added. It is int32 unless the layer `is_lowered`."""
        if self.is_lowered:
            operands = {"x": self.x, "w": self.w}
            operands |= {"x_zero_point": self.x_zero_point, "w_zero_point": self.w_zero_point}
            # `x` and `w` of a matrix multiplication are already transposed.
            attributes = self.attributes if is_convolution(self.op_type) else {}
            accumulator = evaluate_layer(self.op_type, operands, attributes, lambda sums, _: sums)
        elif is_convolution(self.op_type):
            accumulator = conv_integer(
                self.x, self.w, self.x_zero_point, self.w_zero_point, **self.attributes
            )
        else:
            accumulator = accumulate_products(self.x, self.x_zero_point, self.w, self.w_zero_point)
        if self.target.saturates_pairs and (error := self._compute_saturation_error()) is not None:
            accumulator = accumulator + error
        return _as_array(accumulator)

    def _compute_saturation_error(self) -> TensorLike | None:
        """Return the change in the accumulator from saturating each pair of products to int16, if any."""
        x = self.x
        zero_point = self.x_zero_point
        if self.as_unsigned and x.dtype == np.int8:
            x = _as_array(toggle_signedness(x))
            zero_point = _as_array(toggle_signedness(zero_point))
        if x.dtype != np.uint8 or not uses_saturating_pairs(self.op_type, self.w, self.attributes):
            return None
        if not is_convolution(self.op_type):
            return compute_matmul_error(x, np.asarray(self.w))
        window, group = resolve_conv_window(x, self.w, **self.attributes)
        return compute_convolution_error(x, zero_point.reshape(()), np.asarray(self.w), window, group)

    @cached_property
    def bias(self) -> Array:
        if "bias" not in self.operands:
            return np.zeros((), np.int32)
        if not self.is_lowered:
            require_same_type(the_sum=self.products, the_bias=self.operands["bias"])
        return _as_array(self._get_channel_operand("bias"))

    @cached_property
    def accumulator(self) -> Array:
        dtype = np.int64 if self.wide else np.int32
        accumulator = self.products.astype(dtype, copy=False) + self.bias.astype(dtype, copy=False)
        if accumulator.shape != self.products.shape:
            raise KernelError(f"the bias has shape {list(self.bias.shape)}.", "Give it one value per column.")
        return accumulator

    @cached_property
    def scales(self) -> tuple[Array, Array]:
        """Return the input scale multiplied by `alpha`, and the weight scale."""
        x_scale = self.operands["x_scale"]
        if self.op_type in ("MatMulIntegerToFloat", "DynamicQuantizeMatMul"):
            return (
                _as_array(broadcast_output_scale(x_scale, "a_scale", self.x, self.w)),
                _as_array(broadcast_output_scale(self.operands["w_scale"], "b_scale", self.x, self.w)),
            )
        row_scale = (
            as_scalar(x_scale, "x_scale")
            if is_convolution(self.op_type)
            else broadcast_matrix_param(x_scale, "a", self.x, -2)
        )
        w_scale = to_float32(self._get_channel_operand("w_scale"))
        return self.alpha * _as_array(to_float32(row_scale)), _as_array(w_scale)

    @cached_property
    def output_parameters(self) -> tuple[Array, Array]:
        if self.is_lowered:
            return self.operands["y_scale"].reshape(()), self.operands["y_zero_point"].reshape(())
        scale, zero_point = resolve_output_quant_params(
            self.operands["y_scale"], self.operands.get("y_zero_point"), self.x.dtype
        )
        return _as_array(scale), _as_array(zero_point)

    @property
    def multiplier(self) -> Array:
        """Return the requantization multiplier, `x_scale * w_scale / y_scale`, in float64."""
        return compute_real_multiplier(*self.scales, self.output_parameters[0])

    def compute_output(self, accumulator: Array) -> Array:
        """Return the operator's output for `accumulator`, which can differ from `self.accumulator`."""
        if self.outputs_accumulator or "x_scale" not in self.operands:
            return self.restore_output_shape(accumulator.astype(self.accumulator_dtype, copy=False))
        scale = self.scales[0] * self.scales[1]
        if "y_scale" not in self.operands:
            y = accumulator.astype(np.float32) * scale
            if "float_bias" in self.operands:
                y = y + _as_array(to_float32(self._get_channel_operand("float_bias")))
            dtype = np.dtype(self._output_dtype or self.operands["x_scale"].dtype)
            return self.restore_output_shape(_as_array(convert_dtype(y, dtype)))
        y_scale, zero_point = self.output_parameters
        if self.op_type == "QGemm" and "y_zero_point" not in self.operands:
            return self.restore_output_shape(accumulator.astype(np.float32) * (scale / y_scale))
        scaling = self.target.convolution if is_convolution(self.op_type) else self.target.matmul
        if scaling is None:
            return self.restore_output_shape(_as_array(requantize(accumulator, scale / y_scale, zero_point)))
        return self.restore_output_shape(
            _as_array(add_zero_point_and_saturate(scaling(accumulator, self.multiplier), zero_point))
        )


def uses_saturating_pairs(op_type: str, w: Array, attributes: Mapping[str, Any]) -> bool:
    """Return whether ONNX Runtime on AVX2 saturates pairs of products of uint8 inputs and `w` to int16."""
    if w.dtype != np.int8 or op_type in ("ConvInteger", "QLinearConvTranspose"):
        return False
    return not (is_convolution(op_type) and is_depthwise(w, attributes.get("group", 1)))


def get_weight_matrix(op_type: str, w: Array, attributes: Mapping[str, Any]) -> Array:
    """Return `w` as [..., K, output channel], with K in the order of storage."""
    if op_type == "QLinearConvTranspose":  # K has every tap, though a stride lets fewer reach one output.
        by_group = w.reshape(attributes.get("group", 1), -1, *w.shape[1:]).swapaxes(1, 2)
        w = by_group.reshape(-1, *by_group.shape[2:])
    if is_convolution(op_type):
        return w.reshape(len(w), -1).T
    return w.T if attributes.get("transB") else w[:, None] if w.ndim == 1 else w
