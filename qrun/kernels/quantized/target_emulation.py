"""Kernels that emulate another runtime's arithmetic for the quantized operators.

A node in `TARGET_DOMAIN` keeps its operator type, inputs and attributes, and gains the attribute `target`.
"""

import numpy as np

from qrun.graph.ir import Node
from qrun.graph.op_traits import LAYER_OPERAND_NAMES, get_operands_by_name
from qrun.kernels.common.quantization import (
    broadcast_quant_param,
    resolve_output_quant_params,
    resolve_per_tensor_input,
    to_float32,
)
from qrun.kernels.quantized.integer_layer import IntegerLayer
from qrun.kernels.quantized.internal_domains import LOWERED_LAYER_DOMAIN, WIDE_ACCUMULATOR_DOMAIN
from qrun.kernels.quantized.quantize_linear import quantize_linear
from qrun.kernels.registry import kernel
from qrun.numerics.fixed_point import round_half_away
from qrun.numerics.shape_ops import broadcast_shapes
from qrun.numerics.target_arithmetic import (
    EXACT_ARITHMETIC,
    TARGETS,
    add_in_fixed_point,
    add_zero_point_and_saturate,
    multiply_in_fixed_point,
)
from qrun.numerics.tensor_like import Array, TensorLike

TARGET_DOMAIN = "qrun.target"


def create_integer_layer(node: Node, operands: dict[str, Array]) -> IntegerLayer:
    """Return the integer layer for `node`, whose operator is in `LAYER_OPERAND_NAMES`, in any domain.

    `operands` maps operand names to values.
    """
    attributes = {
        "wide": node.domain == WIDE_ACCUMULATOR_DOMAIN,
        "lowered": node.domain == LOWERED_LAYER_DOMAIN,
        **node.attributes,
    }
    return IntegerLayer(
        node.op_type, operands, attributes, TARGETS.get(attributes.pop("target", ""), EXACT_ARITHMETIC)
    )


def run_integer_layer(*inputs: Array | None, node: Node, **attributes: object) -> Array:
    """Run a convolution or matrix multiplication. The attributes are read from `node`."""
    integer_layer = create_integer_layer(node, get_operands_by_name(node.op_type, inputs))
    return integer_layer.compute_output(integer_layer.accumulator)


for _op_type in LAYER_OPERAND_NAMES:
    kernel(_op_type, domain=TARGET_DOMAIN, traceable=True)(run_integer_layer)


@kernel("QLinearAdd", domain=TARGET_DOMAIN, traceable=True)
@kernel("QLinearMul", domain=TARGET_DOMAIN, traceable=True)
def qlinear_add_or_mul(
    a: TensorLike,
    a_scale: TensorLike,
    a_zero_point: TensorLike | None,
    b: TensorLike,
    b_scale: TensorLike,
    b_zero_point: TensorLike | None,
    y_scale: TensorLike,
    y_zero_point: TensorLike | None = None,
    /,
    *,
    node: Node,
    target: str,
) -> TensorLike:
    broadcast_shapes(a.shape, b.shape)
    left = resolve_per_tensor_input(a, a_scale, a_zero_point, "A")
    right = resolve_per_tensor_input(b, b_scale, b_zero_point, "B")
    combine = add_in_fixed_point if node.op_type == "QLinearAdd" else multiply_in_fixed_point
    scaling = TARGETS[target].elementwise
    assert scaling is not None, "the pass moves only the nodes for which the target defines a scaling"
    scale, zero_point = resolve_output_quant_params(y_scale, y_zero_point, a.dtype)
    return combine(scaling, left, right, scale, zero_point)


@kernel("QuantizeLinear", domain=TARGET_DOMAIN, traceable=True)
def quantize_linear_ties_away(
    x: TensorLike,
    y_scale: TensorLike,
    y_zero_point: TensorLike | None = None,
    /,
    *,
    node: Node,
    target: str,
    **attributes: int,
) -> TensorLike:
    """Quantize `x`, rounding ties away from zero. Dtypes that the targets lack follow the specification."""
    onnx_result = quantize_linear(x, y_scale, y_zero_point, node=node, **attributes)
    if onnx_result.dtype not in (np.int8, np.uint8, np.int16) or x.dtype != np.float32:
        return onnx_result
    axis = attributes.get("axis", 1)
    block_size = attributes.get("block_size", 0)
    zero_point = np.zeros((), onnx_result.dtype) if y_zero_point is None else y_zero_point
    ratio = x / to_float32(broadcast_quant_param(y_scale, "y_scale", x.shape, axis, block_size))
    return add_zero_point_and_saturate(
        round_half_away(ratio),
        broadcast_quant_param(zero_point, "y_zero_point", x.shape, axis, block_size),
    )
