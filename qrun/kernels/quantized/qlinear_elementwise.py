"""The com.microsoft elementwise operators with 8-bit quantized inputs and output, and QLinearConcat.

Inputs and output may each be uint8 or int8, since lowered QDQ groups mix the two.
"""

import numpy as np

from qrun.errors import KernelError
from qrun.graph.ir import MICROSOFT
from qrun.kernels.common.quantization import resolve_output_quant_params, resolve_per_tensor_input
from qrun.kernels.common.validation import normalize_axis
from qrun.kernels.registry import kernel
from qrun.limits import check_tensor_size
from qrun.numerics.elementary import sigmoid
from qrun.numerics.quantization import (
    QuantizedTensor,
    add_quantized,
    dequantize,
    multiply_quantized,
    quantize,
)
from qrun.numerics.shape_ops import broadcast_shapes
from qrun.numerics.tensor_like import TensorLike


def _validate_broadcast(*tensors: TensorLike) -> tuple[int, ...]:
    """Return the broadcast shape of `tensors`, after checking it against the tensor size limit."""
    shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
    check_tensor_size(shape, 4)
    return shape


def _is_broadcast_innermost(a: TensorLike, shape: tuple[int, ...]) -> bool:
    """Return whether `a` is broadcast along the last axis of `shape` whose size is not 1."""
    for axis in range(-1, -len(shape) - 1, -1):
        if shape[axis] != 1:
            return bool(-axis > a.ndim or a.shape[axis] == 1)
    return True


@kernel("QLinearAdd", domain=MICROSOFT, traceable=True)
def qlinear_add(
    a: TensorLike,
    a_scale: TensorLike,
    a_zero_point: TensorLike | None,
    b: TensorLike,
    b_scale: TensorLike,
    b_zero_point: TensorLike | None,
    y_scale: TensorLike,
    y_zero_point: TensorLike | None = None,
    /,
) -> TensorLike:
    left = resolve_per_tensor_input(a, a_scale, a_zero_point, "A")
    right = resolve_per_tensor_input(b, b_scale, b_zero_point, "B")
    # The formula is not symmetric near ties, and ONNX Runtime puts the broadcast operand second.
    if _is_broadcast_innermost(a, _validate_broadcast(a, b)):
        left, right = right, left
    return add_quantized(left, right, *resolve_output_quant_params(y_scale, y_zero_point, a.dtype))


@kernel("QLinearMul", domain=MICROSOFT, traceable=True)
def qlinear_mul(
    a: TensorLike,
    a_scale: TensorLike,
    a_zero_point: TensorLike | None,
    b: TensorLike,
    b_scale: TensorLike,
    b_zero_point: TensorLike | None,
    y_scale: TensorLike,
    y_zero_point: TensorLike | None = None,
    /,
) -> TensorLike:
    _validate_broadcast(a, b)
    left = resolve_per_tensor_input(a, a_scale, a_zero_point, "A")
    right = resolve_per_tensor_input(b, b_scale, b_zero_point, "B")
    return multiply_quantized(left, right, *resolve_output_quant_params(y_scale, y_zero_point, a.dtype))


@kernel("QLinearSigmoid", domain=MICROSOFT, traceable=True)
def qlinear_sigmoid(
    x: TensorLike,
    x_scale: TensorLike,
    x_zero_point: TensorLike | None,
    y_scale: TensorLike,
    y_zero_point: TensorLike | None = None,
    /,
) -> TensorLike:
    values = dequantize(*resolve_per_tensor_input(x, x_scale, x_zero_point, "X"))
    return quantize(sigmoid(values), *resolve_output_quant_params(y_scale, y_zero_point, x.dtype))


@kernel("QLinearLeakyRelu", domain=MICROSOFT, traceable=True)
def qlinear_leaky_relu(
    x: TensorLike,
    x_scale: TensorLike,
    x_zero_point: TensorLike | None,
    y_scale: TensorLike,
    y_zero_point: TensorLike | None = None,
    /,
    *,
    alpha: float = 0.01,
) -> TensorLike:
    values = dequantize(*resolve_per_tensor_input(x, x_scale, x_zero_point, "X"))
    activated = np.where(values >= 0.0, values, values * alpha)
    return quantize(activated, *resolve_output_quant_params(y_scale, y_zero_point, x.dtype))


def _requantize_operand(x: QuantizedTensor, scale: TensorLike, zero_point: TensorLike) -> TensorLike:
    """Requantize `x` to `scale` and `zero_point`, unless it already has these parameters."""
    quantized, x_scale, x_zero_point = x
    if quantized.dtype == zero_point.dtype and (x_scale.item(), x_zero_point.item()) == (
        scale.item(),
        zero_point.item(),
    ):
        return quantized
    return quantize(dequantize(*x), scale, zero_point)


@kernel("QLinearWhere", domain=MICROSOFT, traceable=True)
def qlinear_where(
    condition: TensorLike,
    a: TensorLike,
    a_scale: TensorLike,
    a_zero_point: TensorLike | None,
    b: TensorLike,
    b_scale: TensorLike,
    b_zero_point: TensorLike | None,
    y_scale: TensorLike,
    y_zero_point: TensorLike | None = None,
    /,
) -> TensorLike:
    if condition.dtype != np.bool_:
        raise KernelError(f"the condition is {condition.dtype}.", "Cast it to bool.")
    _validate_broadcast(condition, a, b)
    y_parameters = resolve_output_quant_params(y_scale, y_zero_point, a.dtype)
    left = resolve_per_tensor_input(a, a_scale, a_zero_point, "X")
    right = resolve_per_tensor_input(b, b_scale, b_zero_point, "Y")
    return np.where(
        condition, _requantize_operand(left, *y_parameters), _requantize_operand(right, *y_parameters)
    )


@kernel("QLinearConcat", domain=MICROSOFT, traceable=True)
def qlinear_concat(
    y_scale: TensorLike, y_zero_point: TensorLike, /, *inputs: TensorLike, axis: int
) -> TensorLike:
    if not inputs or len(inputs) % 3:
        raise KernelError(
            f"the node has {len(inputs) + 2} inputs.",
            "Give it Y_scale and Y_zero_point, then each quantized tensor with its scale and zero point.",
        )
    parts = [
        resolve_per_tensor_input(x, scale, zero_point, "X")
        for x, scale, zero_point in zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)
    ]
    first = inputs[0]
    axis = normalize_axis(axis, first.ndim)
    for x in inputs[3::3]:
        if x.ndim != first.ndim or any(x.shape[i] != first.shape[i] for i in range(x.ndim) if i != axis):
            raise KernelError(
                f"shapes {list(first.shape)} and {list(x.shape)} cannot be joined along axis {axis}.",
                "Make all their other dimensions equal.",
            )
    y_parameters = resolve_output_quant_params(y_scale, y_zero_point, first.dtype)
    return np.concatenate([_requantize_operand(part, *y_parameters) for part in parts], axis)
