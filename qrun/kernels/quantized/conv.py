"""ConvInteger and QLinearConv."""

from typing import Unpack

import numpy as np

from qrun.errors import KernelError
from qrun.graph.ir import MICROSOFT
from qrun.kernels.common.quantization import resolve_output_quant_params, resolve_zero_point, to_float32
from qrun.kernels.common.validation import as_scalar
from qrun.kernels.nn.convolution import ConvAttributes, broadcast_per_filter, resolve_conv_window
from qrun.kernels.registry import kernel
from qrun.numerics.matmul_conv import integer_convolve
from qrun.numerics.quantization import requantize
from qrun.numerics.shape_ops import move_axis
from qrun.numerics.tensor_like import TensorLike


@kernel("ConvInteger", opsets=(10, None), traceable=True)
def conv_integer(
    x: TensorLike,
    w: TensorLike,
    x_zero_point: TensorLike | None = None,
    w_zero_point: TensorLike | None = None,
    /,
    **attributes: Unpack[ConvAttributes],
) -> TensorLike:
    window, group = resolve_conv_window(x, w, **attributes)
    x_zero_point = as_scalar(resolve_zero_point(x, x_zero_point, "x"), "x_zero_point")
    w_zero_point = broadcast_per_filter(
        resolve_zero_point(w, w_zero_point, "w"), "w_zero_point", w.shape[0], 2
    )
    return integer_convolve(x, x_zero_point, w, w_zero_point, window, group)


@kernel("QLinearConv", opsets=(10, None), traceable=True)
@kernel("QLinearConv", domain=MICROSOFT, traceable=True)
def qlinear_conv(
    x: TensorLike,
    x_scale: TensorLike,
    x_zero_point: TensorLike,
    w: TensorLike,
    w_scale: TensorLike,
    w_zero_point: TensorLike,
    y_scale: TensorLike,
    y_zero_point: TensorLike,
    bias: TensorLike | None = None,
    /,
    *,
    channels_last: int = 0,
    **attributes: Unpack[ConvAttributes],
) -> TensorLike:
    if channels_last:
        x = move_axis(x, -1, 1)
    accumulator = conv_integer(x, w, x_zero_point, w_zero_point, **attributes)
    if bias is not None:
        if bias.dtype != np.int32:
            raise KernelError(
                f"the bias is {bias.dtype}.", "Quantize it to int32 with scale x_scale * w_scale."
            )
        accumulator = accumulator + broadcast_per_filter(bias, "B", w.shape[0], w.ndim)
    y_scale, y_zero_point = resolve_output_quant_params(y_scale, y_zero_point, x.dtype)
    scale = to_float32(as_scalar(x_scale, "x_scale")) * to_float32(
        broadcast_per_filter(w_scale, "w_scale", w.shape[0], w.ndim)
    )
    y = requantize(accumulator, scale / y_scale, y_zero_point)
    return move_axis(y, 1, -1) if channels_last else y
