"""QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear."""

import numpy as np

from qrun.dtype_limits import get_float_limits
from qrun.errors import KernelError
from qrun.graph.dtypes import get_numpy_dtype, is_float, is_integer
from qrun.graph.ir import MICROSOFT, Node
from qrun.kernels.common.quantization import broadcast_quant_param, quantize_scaled_value, to_float32
from qrun.kernels.common.validation import require_same_type
from qrun.kernels.registry import kernel
from qrun.numerics.quantization import dequantize, quantize_dynamically
from qrun.numerics.tensor_like import TensorLike

_DEFAULT_OUTPUT_DTYPE = 2
"""TensorProto.UINT8, which applies when neither `output_dtype` nor a zero point is provided."""


def _require_quantized_dtype(dtype: np.dtype, name: str, max_itemsize: int) -> None:
    if not (is_integer(dtype) and dtype.itemsize <= max_itemsize or is_float(dtype) and dtype.itemsize == 1):
        raise KernelError(
            f"{name} is {dtype}, which is not a quantized type.",
            f"Use integers of up to {8 * max_itemsize} bits or floats of up to 8.",
        )


@kernel("QuantizeLinear", opsets=(10, None), traceable=True)
@kernel("QuantizeLinear", domain=MICROSOFT, traceable=True)
def quantize_linear(
    x: TensorLike,
    y_scale: TensorLike,
    y_zero_point: TensorLike | None = None,
    /,
    *,
    node: Node,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> TensorLike:
    dtype = (
        get_numpy_dtype(output_dtype or _DEFAULT_OUTPUT_DTYPE) if y_zero_point is None else y_zero_point.dtype
    )
    if output_dtype and get_numpy_dtype(output_dtype) != dtype:
        raise KernelError(
            f"output_dtype is {get_numpy_dtype(output_dtype)}, but the zero point's type is {dtype}.",
            "Make them equal, or omit one.",
        )
    _require_quantized_dtype(dtype, "the output", 2)
    scale = broadcast_quant_param(y_scale, "y_scale", x.shape, axis, block_size)
    zero_point: TensorLike = np.zeros((), dtype)
    if y_zero_point is not None:
        zero_point = broadcast_quant_param(y_zero_point, "y_zero_point", x.shape, axis, block_size)
    division_dtype = np.dtype(np.float32)
    if precision:
        division_dtype = get_numpy_dtype(precision)
    elif node.opset >= 23 and scale.dtype.itemsize == 2:
        division_dtype = scale.dtype
    ratio = x.astype(division_dtype) / scale.astype(division_dtype)
    if division_dtype.itemsize < 4:
        ratio = ratio.astype(np.float32)
    if y_zero_point is not None and is_float(dtype) and get_float_limits(dtype).bits < 8:
        ratio = ratio + to_float32(zero_point)
    return quantize_scaled_value(ratio, zero_point, saturate)


@kernel("DequantizeLinear", opsets=(10, None), traceable=True)
@kernel("DequantizeLinear", domain=MICROSOFT, traceable=True)
def dequantize_linear(
    x: TensorLike,
    x_scale: TensorLike,
    x_zero_point: TensorLike | None = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> TensorLike:
    _require_quantized_dtype(x.dtype, "x", 4)
    require_same_type(x=x, x_zero_point=x_zero_point)
    scale = to_float32(broadcast_quant_param(x_scale, "x_scale", x.shape, axis, block_size))
    zero_point: TensorLike = np.zeros((), x.dtype)
    if x_zero_point is not None:
        zero_point = broadcast_quant_param(x_zero_point, "x_zero_point", x.shape, axis, block_size)
    if is_integer(x.dtype):
        y = dequantize(x, scale, zero_point)
    elif get_float_limits(x.dtype).bits < 8:
        y = (to_float32(x) - to_float32(zero_point)) * scale
    elif np.any(to_float32(zero_point) != 0):
        raise KernelError(f"x is {x.dtype}, but its zero point is not 0.", "Set it to 0, or omit it.")
    else:
        y = to_float32(x) * scale
    dtype = get_numpy_dtype(output_dtype) if output_dtype else x_scale.dtype
    if not is_float(dtype):
        raise KernelError(
            f"the output would be {dtype}.", "Make output_dtype, or else x_scale, a float type."
        )
    return y if dtype == np.float32 or dtype.itemsize == 1 else y.astype(dtype)


@kernel("DynamicQuantizeLinear", opsets=(11, None), traceable=True)
def dynamic_quantize_linear(x: TensorLike, /) -> tuple[TensorLike, TensorLike, TensorLike]:
    if x.dtype != np.float32:
        raise KernelError(f"x is {x.dtype}.", "Cast x to float32.")
    return quantize_dynamically(x)
