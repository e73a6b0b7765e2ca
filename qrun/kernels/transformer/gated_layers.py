"""The com.microsoft operators of decoders with linear attention or short convolutions, such as Qwen3.5."""

import math
from typing import TypedDict, Unpack

from qrun.errors import KernelError
from qrun.graph.ir import MICROSOFT, Node
from qrun.kernels.common.arguments import require_broadcast_to
from qrun.kernels.common.dtype_promotion import apply_in_float, convert_dtype, to_float
from qrun.kernels.common.validation import require_same_type, validate_choice
from qrun.kernels.nn.activation import swish
from qrun.kernels.nn.normalization import DEFAULT_EPSILON, rms_norm
from qrun.kernels.nn.recurrent_activations import resolve_activations
from qrun.kernels.registry import kernel
from qrun.kernels.transformer.linear_attention import causal_conv_with_state, linear_attention
from qrun.numerics.elementary import sigmoid
from qrun.numerics.tensor_like import TensorLike


class _LinearAttentionAttributes(TypedDict, total=False):
    chunk_size: int
    scale: float
    update_rule: str
    v_num_heads: int


class _CausalConvAttributes(TypedDict, total=False):
    activation: str
    dilation: int


def _reject_state_window(state_window: int) -> None:
    if state_window:
        raise KernelError(f"state_window is {state_window}.", "Export the model with state_window=0.")


@kernel("LinearAttention", domain=MICROSOFT, traceable=True)
def contrib_linear_attention(
    *inputs: TensorLike,
    node: Node,
    q_num_heads: int,
    kv_num_heads: int,
    state_window: int = 0,
    **attributes: Unpack[_LinearAttentionAttributes],
) -> tuple[TensorLike, ...]:
    """Run the standard LinearAttention.

    In this domain, `kv_num_heads` counts the value heads, which may outnumber the query and key heads.
    """
    _reject_state_window(state_window)
    if q_num_heads < kv_num_heads:
        attributes["v_num_heads"] = kv_num_heads
        kv_num_heads = inputs[1].shape[-1] * q_num_heads // inputs[0].shape[-1]
    return linear_attention(
        *inputs, node=node, q_num_heads=q_num_heads, kv_num_heads=kv_num_heads, **attributes
    )


@kernel("CausalConvWithState", domain=MICROSOFT, traceable=True)
def contrib_causal_conv_with_state(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    past_state: TensorLike | None = None,
    /,
    *,
    ndim: int = 1,
    channels_last: int = 0,
    state_window: int = 0,
    state_length: int = 0,
    state_channels_last: int = -1,
    state_update_capacity: int = 0,
    input_channels: int = 0,
    input_channel_offset: int = 0,
    **attributes: Unpack[_CausalConvAttributes],
) -> tuple[TensorLike, TensorLike]:
    """Run the standard CausalConvWithState.

    With `channels_last`, the input and the states are [batch, position, *channel axes].
    """
    _reject_state_window(state_window)
    for name, value, default in (
        ("ndim", ndim, 1),
        ("state_length", state_length, 0),
        ("state_channels_last", state_channels_last, -1),
        ("state_update_capacity", state_update_capacity, 0),
        ("input_channels", input_channels, 0),
        ("input_channel_offset", input_channel_offset, 0),
    ):
        if value != default:
            raise KernelError(
                f"{name} is {value}, which is not defined for CPUs.",
                f"Export the model with {name}={default}.",
            )
    if not channels_last:
        return causal_conv_with_state(x, weight, bias, past_state, **attributes)
    channel_shape = x.shape[2:]

    def to_channels_first(tensor: TensorLike, name: str) -> TensorLike:
        if tensor.ndim < 3 or tensor.shape[2:] != channel_shape:
            raise KernelError(
                f"{name} has shape {list(tensor.shape)}, but channels_last is 1.",
                "Give input and past_state shape [batch, position, ...], with the same channel axes.",
            )
        return tensor.reshape(*tensor.shape[:2], math.prod(channel_shape)).swapaxes(1, 2)

    def to_channels_last(tensor: TensorLike) -> TensorLike:
        return tensor.swapaxes(1, 2).reshape(tensor.shape[0], tensor.shape[2], *channel_shape)

    x = to_channels_first(x, "input")
    past_state = None if past_state is None else to_channels_first(past_state, "past_state")
    y, present_state = causal_conv_with_state(x, weight, bias, past_state, **attributes)
    return to_channels_last(y), to_channels_last(present_state)


@kernel("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(
    a: TensorLike, dt_bias: TensorLike, decay_scale: TensorLike, b: TensorLike | None = None, /
) -> tuple[TensorLike, ...]:
    require_broadcast_to(a.shape, dt_bias=dt_bias, decay_scale=decay_scale)
    (softplus,) = resolve_activations(["Softplus"], (), ())
    decay = apply_in_float(lambda a: softplus(a + to_float(dt_bias)) * to_float(decay_scale), a)
    return (decay,) if b is None else (decay, apply_in_float(sigmoid, b))


@kernel("GatedRMSNorm", domain=MICROSOFT, traceable=True)
def gated_rms_norm(
    x: TensorLike,
    scale: TensorLike,
    gate: TensorLike,
    /,
    *,
    activation: str = "silu",
    epsilon: float = DEFAULT_EPSILON,
) -> TensorLike:
    validate_choice(activation, "activation", ("silu", "swish", "sigmoid"))
    if x.ndim == 0 or gate.shape != x.shape or scale.ndim != 1 or not scale.size or x.shape[-1] % scale.size:
        raise KernelError(
            f"X has shape {list(x.shape)}, scale {list(scale.shape)} and gate {list(gate.shape)}.",
            "Give gate the shape of X, and scale a length that divides their last dimension.",
        )
    y, _ = rms_norm(x.reshape(x.size // scale.size, scale.size), scale, (1,), epsilon)
    return convert_dtype(
        y.reshape(x.shape) * (sigmoid if activation == "sigmoid" else swish)(to_float(gate)), x.dtype
    )


@kernel("GatedAdd", domain=MICROSOFT, traceable=True)
def gated_add(
    x: TensorLike, y: TensorLike, gate: TensorLike, gate_weight: TensorLike | None = None, /
) -> TensorLike:
    if gate_weight is not None:
        raise KernelError(
            "gate_weight is defined for GPUs only.", "Export the gate as MatMul and Sigmoid nodes."
        )
    require_same_type(X=x, Y=y, gate=gate)
    require_broadcast_to(x.shape, Y=y, gate=gate)
    return convert_dtype(
        to_float(x) + to_float(convert_dtype(to_float(y) * to_float(gate), x.dtype)), x.dtype
    )
