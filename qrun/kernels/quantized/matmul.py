"""Matrix multiplication of quantized tensors."""

import numpy as np

from qrun.errors import KernelError
from qrun.graph.dtypes import is_float
from qrun.graph.ir import MICROSOFT
from qrun.kernels.common.quantization import (
    quantize_scaled_value,
    resolve_output_quant_params,
    resolve_zero_point,
    to_float32,
)
from qrun.kernels.common.validation import as_scalar, require_8bit, require_same_type
from qrun.kernels.math.matmul import add_bias, promote_to_matrices, transpose_operands
from qrun.kernels.registry import kernel
from qrun.numerics import matmul_conv
from qrun.numerics.quantization import quantize_dynamically, requantize
from qrun.numerics.shape_ops import broadcast_shapes
from qrun.numerics.tensor_like import TensorLike


def broadcast_matrix_param(parameter: TensorLike, name: str, matrix: TensorLike, axis: int) -> TensorLike:
    """Reshape `parameter` to broadcast against `matrix`.

    It has one value, or one per row if `axis` is -2, or one per column if `axis` is -1.
    """
    if parameter.size == 1:
        return parameter.reshape(())
    original_shape = parameter.shape
    if parameter.ndim == 1:
        parameter = parameter[:, None] if axis == -2 else parameter[None]
    expected_shape = [*matrix.shape[:-2], 1, 1]
    expected_shape[axis] = matrix.shape[axis]
    if parameter.ndim > len(expected_shape) or any(
        size not in (1, expected)
        for size, expected in zip(parameter.shape[::-1], expected_shape[::-1], strict=False)
    ):
        raise KernelError(
            f"{name} has shape {list(original_shape)}, but its operand has shape {list(matrix.shape)}.",
            f"Give {name} one value, or one for each {'row' if axis == -2 else 'column'}.",
        )
    return parameter


def accumulate_products(
    a: TensorLike, a_zero_point: TensorLike | None, b: TensorLike, b_zero_point: TensorLike | None
) -> TensorLike:
    """Return `(a - a_zero_point) @ (b - b_zero_point)` in int32."""
    a_zero_point = broadcast_matrix_param(resolve_zero_point(a, a_zero_point, "a"), "a_zero_point", a, -2)
    b_zero_point = broadcast_matrix_param(resolve_zero_point(b, b_zero_point, "b"), "b_zero_point", b, -1)
    return matmul_conv.integer_matmul(a, a_zero_point, b, b_zero_point)


def _broadcast_scales(
    a: TensorLike, a_scale: TensorLike, b: TensorLike, b_scale: TensorLike
) -> tuple[TensorLike, TensorLike]:
    """Return `a_scale` per row of `a` and `b_scale` per column of `b`, as float32."""
    return to_float32(broadcast_matrix_param(a_scale, "a_scale", a, -2)), to_float32(
        broadcast_matrix_param(b_scale, "b_scale", b, -1)
    )


def broadcast_output_scale(scale: TensorLike, name: str, a: TensorLike, b: TensorLike) -> TensorLike:
    """Return a scale of MatMulIntegerToFloat as float32, broadcastable to the product of `a` and `b`.

    ONNX Runtime fuses this operator from `Cast(MatMulInteger(a, b)) * (a_scale * b_scale)`, so either scale
    broadcasts against the product: a 1-D scale applies to its columns.
    """
    if scale.size == 1:
        return to_float32(scale.reshape(()))
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if scale.ndim == 1 and shape[-1] == 1:  # The product with a 1-D B has no column axis.
        scale = scale[:, None]
    if scale.ndim > len(shape) or any(
        size not in (1, expected) for size, expected in zip(scale.shape[::-1], shape[::-1], strict=False)
    ):
        raise KernelError(
            f"{name} has shape {list(scale.shape)}, but the product has shape {list(shape)}.",
            f"Give {name} one value, shape [{shape[-1]}] for the columns or [{shape[-2]}, 1] for the rows.",
        )
    return to_float32(scale[None] if scale.ndim == 1 else scale)


def check_row_zero_point(a_zero_point: TensorLike | None) -> None:
    """Reject a 1-D `a_zero_point` of MatMulIntegerToFloat, which its schema defines per column of A."""
    if a_zero_point is not None and a_zero_point.ndim == 1 and a_zero_point.size != 1:
        raise KernelError(
            f"a_zero_point has shape {list(a_zero_point.shape)}: one value per column of A is unsupported.",
            "Give a_zero_point one value, or shape [M, 1] for the rows.",
        )


@kernel("MatMulInteger", opsets=(10, None), traceable=True)
def matmul_integer(
    a: TensorLike,
    b: TensorLike,
    a_zero_point: TensorLike | None = None,
    b_zero_point: TensorLike | None = None,
    /,
) -> TensorLike:
    a, b, restore_shape = promote_to_matrices(a, b)
    return restore_shape(accumulate_products(a, a_zero_point, b, b_zero_point))


def _subtract_zero_point(quantized: TensorLike, zero_point: TensorLike, name: str, axis: int) -> TensorLike:
    """Return integer or float8 `quantized` minus `zero_point`, in float32."""
    require_same_type(**{name: quantized, f"{name}_zero_point": zero_point})
    return to_float32(quantized) - to_float32(
        broadcast_matrix_param(zero_point, f"{name}_zero_point", quantized, axis)
    )


@kernel("QLinearMatMul", opsets=(10, None), traceable=True)
def qlinear_matmul(
    a: TensorLike,
    a_scale: TensorLike,
    a_zero_point: TensorLike,
    b: TensorLike,
    b_scale: TensorLike,
    b_zero_point: TensorLike,
    y_scale: TensorLike,
    y_zero_point: TensorLike,
    /,
) -> TensorLike:
    a, b, restore_shape = promote_to_matrices(a, b)
    a_scale, b_scale = _broadcast_scales(a, a_scale, b, b_scale)
    if any(x is not None and is_float(x.dtype) and x.dtype.itemsize == 1 for x in (a, b, y_zero_point)):
        accumulator = matmul_conv.matmul(
            _subtract_zero_point(a, a_zero_point, "a", -2), _subtract_zero_point(b, b_zero_point, "b", -1)
        )
        ratio = accumulator * (a_scale * b_scale / to_float32(as_scalar(y_scale, "y_scale")))
        return restore_shape(quantize_scaled_value(ratio, as_scalar(y_zero_point, "y_zero_point")))
    y_scale, y_zero_point = resolve_output_quant_params(y_scale, y_zero_point, a.dtype)
    return restore_shape(
        requantize(
            accumulate_products(a, a_zero_point, b, b_zero_point), a_scale * b_scale / y_scale, y_zero_point
        )
    )


@kernel("QGemm", domain=MICROSOFT, traceable=True)
def qgemm(
    a: TensorLike,
    a_scale: TensorLike,
    a_zero_point: TensorLike,
    b: TensorLike,
    b_scale: TensorLike,
    b_zero_point: TensorLike,
    c: TensorLike | None = None,
    y_scale: TensorLike | None = None,
    y_zero_point: TensorLike | None = None,
    /,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> TensorLike:
    a, b = transpose_operands(a, b, transA, transB)
    accumulator = accumulate_products(a, a_zero_point, b, b_zero_point)
    if c is not None:
        require_same_type(the_sum=accumulator, C=c)
        accumulator = add_bias(accumulator, c)
    a_scale, b_scale = _broadcast_scales(a, a_scale, b, b_scale)
    multiplier = alpha * a_scale * b_scale
    if y_scale is not None:
        multiplier = multiplier / to_float32(as_scalar(y_scale, "y_scale"))
    # As in ONNX Runtime, y_zero_point alone determines the output type.
    if y_zero_point is None:
        return accumulator.astype(np.float32) * multiplier
    require_8bit(y_zero_point=y_zero_point)
    return requantize(accumulator, multiplier, as_scalar(y_zero_point, "y_zero_point"))


@kernel("MatMulIntegerToFloat", domain=MICROSOFT, traceable=True)
def matmul_integer_to_float(
    a: TensorLike,
    b: TensorLike,
    a_scale: TensorLike,
    b_scale: TensorLike,
    a_zero_point: TensorLike | None = None,
    b_zero_point: TensorLike | None = None,
    bias: TensorLike | None = None,
    /,
) -> TensorLike:
    a, b, restore_shape = promote_to_matrices(a, b)
    check_row_zero_point(a_zero_point)
    a_multiplier = broadcast_output_scale(a_scale, "a_scale", a, b)
    b_multiplier = broadcast_output_scale(b_scale, "b_scale", a, b)
    y = accumulate_products(a, a_zero_point, b, b_zero_point).astype(np.float32) * (
        a_multiplier * b_multiplier
    )
    if bias is not None:
        y = add_bias(y, to_float32(bias))
    return restore_shape(y if a_scale.dtype == np.float32 else y.astype(a_scale.dtype))


@kernel("DynamicQuantizeMatMul", domain=MICROSOFT, traceable=True)
def dynamic_quantize_matmul(
    a: TensorLike,
    b: TensorLike,
    b_scale: TensorLike,
    b_zero_point: TensorLike | None = None,
    bias: TensorLike | None = None,
    /,
) -> TensorLike:
    quantized, scale, zero_point = quantize_dynamically(to_float32(a))
    return matmul_integer_to_float(quantized, b, scale, b_scale, zero_point, b_zero_point, bias)
