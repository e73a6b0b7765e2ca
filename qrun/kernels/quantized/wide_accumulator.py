"""QLinearConv and QGemm for lowered QDQ groups whose bias could overflow the int32 accumulator.

ONNX Runtime's quantizer gives a channel whose weights are almost zero a bias just below 2**31. The float
operator cannot wrap, so neither do these kernels. Without overflow, they round as the standard kernels do.
"""

from typing import TypedDict, Unpack

import numpy as np

from qrun.kernels.nn.convolution import ConvAttributes, broadcast_per_filter
from qrun.kernels.quantized.conv import conv_integer
from qrun.kernels.quantized.internal_domains import WIDE_ACCUMULATOR_DOMAIN
from qrun.kernels.quantized.matmul import qgemm
from qrun.kernels.registry import kernel
from qrun.numerics.quantization import quantize_ratio
from qrun.numerics.tensor_like import TensorLike
from qrun.numerics.weight_sums import MAX_ACCUMULATOR_MAGNITUDE


class _QGemmAttributes(TypedDict, total=False):
    alpha: float
    transA: int
    transB: int


def _split_bias(bias: TensorLike) -> tuple[TensorLike, TensorLike]:
    """Split `bias` into an int32 part that cannot overflow the accumulator, and an exact float32 part.

    The float32 part has its low 8 bits cleared, so it fits the 24-bit significand.
    """
    float_bias = np.where(
        (bias > MAX_ACCUMULATOR_MAGNITUDE) | (bias < -MAX_ACCUMULATOR_MAGNITUDE), bias & -256, 0
    )
    return bias - float_bias, float_bias.astype(np.float32)


@kernel("QLinearConv", domain=WIDE_ACCUMULATOR_DOMAIN, traceable=True)
def wide_qlinear_conv(
    x: TensorLike, /, *inputs: TensorLike, **attributes: Unpack[ConvAttributes]
) -> TensorLike:
    x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point, bias = inputs
    accumulator = conv_integer(x, w, x_zero_point, w_zero_point, **attributes)
    integer_bias, float_bias = _split_bias(broadcast_per_filter(bias, "B", w.shape[0], w.ndim))
    multiplier = broadcast_per_filter(x_scale * w_scale / y_scale, "w_scale", w.shape[0], w.ndim)
    return quantize_ratio(
        ((accumulator + integer_bias).astype(np.float32) + float_bias) * multiplier, y_zero_point.reshape(())
    )


@kernel("QGemm", domain=WIDE_ACCUMULATOR_DOMAIN, traceable=True)
def wide_qgemm(a: TensorLike, /, *inputs: TensorLike, **attributes: Unpack[_QGemmAttributes]) -> TensorLike:
    a_scale, a_zero_point, b, b_scale, b_zero_point, bias, *y_parameters = inputs
    integer_bias, float_bias = _split_bias(bias)
    one = np.ones((), np.float32)
    accumulator = qgemm(a, one, a_zero_point, b, one, b_zero_point, integer_bias, **attributes) + float_bias
    if not y_parameters:
        return accumulator * (a_scale * b_scale)
    return quantize_ratio(accumulator * (a_scale * b_scale / y_parameters[0]), y_parameters[1].reshape(()))
