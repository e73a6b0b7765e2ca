"""The integer form of the quantized layers that no standard operator expresses.

QDQ lowering creates these nodes. Beyond the standard operators, they accept 16-bit operands, a float bias, a
float output and transposed convolution, and their accumulator never wraps. Without `y_scale`, the result is
`float32(accumulator) * (x_scale * w_scale) + float_bias`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from qrun.graph.ir import Node
from qrun.graph.op_traits import get_operands_by_name
from qrun.kernels.common.dtype_promotion import convert_dtype
from qrun.kernels.common.quantization import to_float32
from qrun.kernels.math.matmul import add_bias, promote_to_matrices, transpose_operands
from qrun.kernels.nn.conv_transpose import PolyphaseConvolution
from qrun.kernels.nn.convolution import broadcast_per_filter, resolve_conv_window
from qrun.kernels.quantized.exact_sums import convolve_exactly, matmul_exactly
from qrun.kernels.quantized.internal_domains import LOWERED_LAYER_DOMAIN
from qrun.kernels.quantized.matmul import broadcast_matrix_param
from qrun.kernels.registry import kernel
from qrun.numerics.quantization import requantize
from qrun.numerics.tensor_like import TensorLike
from qrun.numerics.windows import Window

type GetParameter = Callable[[str], TensorLike]
"""Returns the named operand, reshaped to broadcast against the accumulator."""
type OutputStage = Callable[[TensorLike, GetParameter], TensorLike]
"""An elementwise function of the accumulator, which includes the integer bias."""


@kernel("QLinearConv", domain=LOWERED_LAYER_DOMAIN, traceable=True)
@kernel("QLinearConvTranspose", domain=LOWERED_LAYER_DOMAIN, traceable=True)
@kernel("QLinearMatMul", domain=LOWERED_LAYER_DOMAIN, traceable=True)
@kernel("MatMulIntegerToFloat", domain=LOWERED_LAYER_DOMAIN, traceable=True)
@kernel("QGemm", domain=LOWERED_LAYER_DOMAIN, traceable=True)
def run_lowered_layer(
    *inputs: TensorLike | None,
    node: Node,
    alpha: float = 1.0,
    output_dtype: str = "float32",
    **attributes: Any,
) -> TensorLike:
    operands = get_operands_by_name(node.op_type, inputs)

    def scale_accumulator(accumulator: TensorLike, get_parameter: GetParameter) -> TensorLike:
        x_scale = get_parameter("x_scale") * alpha
        scale = x_scale * get_parameter("w_scale")
        if "y_scale" in operands:
            return requantize(accumulator, scale / get_parameter("y_scale"), get_parameter("y_zero_point"))
        y = accumulator.astype(np.float32) * scale
        if "float_bias" in operands:
            y = add_bias(y, to_float32(get_parameter("float_bias")))
        return convert_dtype(y, np.dtype(output_dtype))

    return evaluate_layer(node.op_type, operands, attributes, scale_accumulator)


def evaluate_layer(
    op_type: str, operands: Mapping[str, TensorLike], attributes: Mapping[str, Any], output_stage: OutputStage
) -> TensorLike:
    """Return `output_stage` of the exact accumulator of the layer, in the shape of the layer's output."""
    x = operands["x"]
    w = operands["w"]
    x_zero_point = operands["x_zero_point"].reshape(())
    max_bias = int(np.abs(np.asarray(operands.get("bias", 0), np.int64)).max(initial=0))

    def finish_accumulator(accumulator: TensorLike, get_parameter: GetParameter) -> TensorLike:
        if "bias" in operands:
            accumulator = add_bias(accumulator, get_parameter("bias").astype(accumulator.dtype))
        return output_stage(accumulator, get_parameter)

    def convolve(weights: TensorLike, window: Window, group: int, get_parameter: GetParameter) -> TensorLike:
        w_zero_point = get_parameter("w_zero_point").reshape(-1)
        return convolve_exactly(x, x_zero_point, weights, w_zero_point, window, group, headroom=max_bias)

    if op_type == "QLinearConvTranspose":
        polyphase = PolyphaseConvolution(x, w, **attributes)

        def convolve_phases(weights: TensorLike | None, window: Window, phase_count: int) -> TensorLike:
            def get_phase_parameter(name: str) -> TensorLike:
                return polyphase.broadcast_per_filter(operands[name], name, phase_count)

            if weights is None:
                return finish_accumulator(
                    polyphase.make_zeros(phase_count, np.dtype(np.int32)), get_phase_parameter
                )
            accumulator = convolve(weights, window, polyphase.group, get_phase_parameter)
            return finish_accumulator(accumulator, get_phase_parameter)

        return polyphase.interleave_phases(polyphase.compute_phases(w, convolve_phases))
    if op_type == "QLinearConv":
        window, group = resolve_conv_window(x, w, **attributes)
        get_filter_parameter = functools.partial(_get_filter_parameter, operands)
        return finish_accumulator(convolve(w, window, group, get_filter_parameter), get_filter_parameter)
    if op_type == "QGemm":
        x, w = transpose_operands(x, w, attributes.get("transA", 0), attributes.get("transB", 0))
    a, b, restore_shape = promote_to_matrices(x, w)

    def get_column_parameter(name: str) -> TensorLike:
        return operands[name] if "bias" in name else broadcast_matrix_param(operands[name], name, b, -1)

    accumulator = matmul_exactly(a, x_zero_point, b, get_column_parameter("w_zero_point"), headroom=max_bias)
    return restore_shape(finish_accumulator(accumulator, get_column_parameter))


def _get_filter_parameter(operands: Mapping[str, TensorLike], name: str) -> TensorLike:
    return broadcast_per_filter(operands[name], name, operands["w"].shape[0], operands["w"].ndim)
