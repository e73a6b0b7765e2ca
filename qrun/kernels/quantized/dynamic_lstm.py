"""DynamicQuantizeLSTM: an LSTM whose input and recurrent projections are DynamicQuantizeMatMul."""

from typing import Unpack

from qrun.errors import KernelError
from qrun.graph.ir import MICROSOFT
from qrun.kernels.nn.recurrent import Projection, RecurrentAttributes, RecurrentLayer, run_lstm
from qrun.kernels.quantized.matmul import dynamic_quantize_matmul
from qrun.kernels.registry import kernel
from qrun.numerics.tensor_like import TensorLike


def _make_quantized_projection(
    layer: RecurrentLayer,
    name: str,
    input_size: int,
    weights: TensorLike,
    scale: TensorLike,
    zero_point: TensorLike,
) -> Projection:
    """Return the projection by the quantized input `name`, of shape [direction, input_size, 4 * hidden]."""
    direction_count = len(layer.reverse_flags)
    gate_width = 4 * layer.hidden_size
    layer.require_shape(name, weights, direction_count, input_size, gate_width)
    for parameter in (scale, zero_point):
        if parameter.shape not in ((direction_count,), (direction_count, gate_width)):
            raise KernelError(
                f"the scale or zero point of {name} has shape {list(parameter.shape)}.",
                f"Give both shape [{direction_count}] or [{direction_count}, {gate_width}].",
            )
    return lambda rows, index: dynamic_quantize_matmul(rows, weights[index], scale[index], zero_point[index])


@kernel("DynamicQuantizeLSTM", domain=MICROSOFT, traceable=True)
def dynamic_quantize_lstm(
    x: TensorLike,
    w: TensorLike,
    r: TensorLike,
    bias: TensorLike | None,
    sequence_lens: TensorLike | None,
    initial_h: TensorLike | None,
    initial_c: TensorLike | None,
    peepholes: TensorLike | None,
    w_scale: TensorLike,
    w_zero_point: TensorLike,
    r_scale: TensorLike,
    r_zero_point: TensorLike,
    /,
    *,
    input_forget: int = 0,
    **attributes: Unpack[RecurrentAttributes],
) -> tuple[TensorLike, ...]:
    attributes.setdefault("hidden_size", r.shape[-1] // 4)
    layer = RecurrentLayer(**attributes)
    project_input = _make_quantized_projection(layer, "W", x.shape[-1], w, w_scale, w_zero_point)
    project_state = _make_quantized_projection(layer, "R", layer.hidden_size, r, r_scale, r_zero_point)
    return run_lstm(
        layer,
        input_forget,
        project_input,
        project_state,
        x,
        bias,
        sequence_lens,
        initial_h,
        initial_c,
        peepholes,
    )
