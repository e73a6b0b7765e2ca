"""LinearAttention and CausalConvWithState: layers that carry a state of fixed size between tokens."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from qrun.errors import KernelError
from qrun.graph.ir import Node
from qrun.kernels.common.validation import require_same_type, validate_choice
from qrun.kernels.nn.convolution import conv
from qrun.kernels.registry import kernel
from qrun.kernels.transformer.attention_core import split_heads
from qrun.limits import check_tensor_size
from qrun.numerics.dispatch import to_compute_dtype
from qrun.numerics.elementary import exp
from qrun.numerics.matmul_conv import matmul
from qrun.numerics.scan import scan
from qrun.numerics.shape_ops import broadcast_to, move_axis, narrow_axis, reshape
from qrun.numerics.tensor_like import TensorLike

_MAX_CHUNK_STATE_ELEMENTS = 1 << 23
"""The maximum total size of the per-token states of one chunk of tokens, which bounds memory use."""

_INPUTS_BY_UPDATE_RULE = {
    "linear": (),
    "gated": ("decay",),
    "delta": ("beta",),
    "gated_delta": ("decay", "beta"),
}
"""The optional inputs that each update_rule requires."""


def _get_initial_state(past_state: TensorLike | None, shape: tuple[int, ...], dtype: np.dtype) -> TensorLike:
    """Return `past_state` after validating its `shape`, or zeros if it is None."""
    check_tensor_size(shape, 4)
    if past_state is None:
        return broadcast_to(np.zeros((), dtype), shape)
    if past_state.shape != shape:
        raise KernelError(f"past_state has shape {list(past_state.shape)}.", f"Give it shape {list(shape)}.")
    return past_state


def _to_token_major(x: TensorLike, head_count: int, name: str, repeat_count: int = 1) -> TensorLike:
    """Return `x` as [token, batch, head, feature], with each head repeated `repeat_count` times."""
    x = move_axis(split_heads(to_compute_dtype(x), head_count, name), 2, 0)
    repeated = broadcast_to(x[:, :, :, None], (*x.shape[:3], repeat_count, x.shape[3]))
    return reshape(repeated, (*x.shape[:2], head_count * repeat_count, x.shape[3]))


def _update_state(
    feature_counts: tuple[int, ...], states: Sequence[TensorLike], step_input: TensorLike
) -> list[TensorLike]:
    """Return the state after one token.

    The last axis of `step_input` concatenates key, value, decay factors and beta, whose sizes are
    `feature_counts`. An absent input has size 0.
    """
    (state,) = states
    boundaries = [sum(feature_counts[:count]) for count in range(5)]
    key, value, decay, beta = (
        step_input[..., start:end] if start < end else step_input
        for start, end in itertools.pairwise(boundaries)
    )
    if feature_counts[2]:
        state = state * decay[..., None]
    if feature_counts[3]:
        value = beta * (value - matmul(key[:, :, None], state)[:, :, 0])
    return [state + key[..., None] * value[:, :, None]]


@kernel("LinearAttention", opsets=(27, None), traceable=True)
def linear_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    past_state: TensorLike | None = None,
    decay: TensorLike | None = None,
    beta: TensorLike | None = None,
    /,
    *,
    node: Node,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
) -> tuple[TensorLike, ...]:
    require_same_type(query=query, key=key, value=value, decay=decay, beta=beta)
    required_inputs = _INPUTS_BY_UPDATE_RULE[
        validate_choice(update_rule, "update_rule", _INPUTS_BY_UPDATE_RULE)
    ]
    if required_inputs != ("decay",) * (decay is not None) + ("beta",) * (beta is not None):
        raise KernelError(
            f"the inputs do not match update_rule {update_rule}.",
            f"Of decay and beta, give {' and '.join(required_inputs) or 'neither'}.",
        )
    head_count = v_num_heads or kv_num_heads
    if (
        min(q_num_heads, kv_num_heads, head_count) < 1
        or head_count % kv_num_heads
        or q_num_heads % kv_num_heads
        or (v_num_heads and q_num_heads != kv_num_heads)
    ):
        raise KernelError(
            f"there are {q_num_heads} query heads, {kv_num_heads} key heads and {head_count} value heads.",
            "Make the query or the value heads a multiple of the key heads, and the others equal to them.",
        )
    q = _to_token_major(query, q_num_heads, "q_num_heads", head_count // kv_num_heads)
    k = _to_token_major(key, kv_num_heads, "kv_num_heads", head_count // kv_num_heads)
    token_inputs: list[TensorLike | None] = [
        k,
        _to_token_major(value, head_count, "the value head count"),
        None,
        None,
    ]
    if decay is not None:
        token_inputs[2] = exp(_to_token_major(decay, head_count, "the decay's head count"))
    if beta is not None:
        is_beta_shared = beta.shape[-1] == 1
        token_inputs[3] = _to_token_major(
            beta,
            1 if is_beta_shared else head_count,
            "beta's head count",
            head_count if is_beta_shared else 1,
        )
    length, batch_size = q.shape[:2]
    feature_counts = tuple(0 if tensor is None else int(tensor.shape[3]) for tensor in token_inputs)
    key_size, value_size, decay_size, beta_size = feature_counts
    provided_inputs = [tensor for tensor in token_inputs if tensor is not None]
    if (
        q.shape[3] != key_size
        or decay_size not in (0, 1, key_size)
        or beta_size > 1
        or any(tensor.shape[:2] != q.shape[:2] for tensor in provided_inputs)
    ):
        shapes = [list(x.shape) for x in (query, key, value, decay, beta) if x is not None]
        raise KernelError(
            f"the inputs have shapes {shapes}.",
            "Use the same batch size and sequence length for all inputs, the same head size for query and "
            "key, one beta per head, and one decay per head or per key feature.",
        )
    initial_state = _get_initial_state(
        past_state, (batch_size, head_count, key_size, value_size), query.dtype
    )
    step_inputs = np.concatenate(provided_inputs, axis=3)
    q = reshape(q, (length, batch_size, head_count, q.shape[2] // head_count, key_size))
    returns_all_states = any(node.outputs[2:])
    check_tensor_size((length if returns_all_states else 1, *initial_state.shape), 4)

    tokens_per_chunk = max(1, _MAX_CHUNK_STATE_ELEMENTS // max(1, int(initial_state.size)))
    state = to_compute_dtype(initial_state)
    outputs = []
    all_states = []
    for first_token in range(
        0,
        int(max(1, (length + tokens_per_chunk - 1) // tokens_per_chunk)) * tokens_per_chunk,
        tokens_per_chunk,
    ):
        token_count = min(tokens_per_chunk, length - first_token)
        (chunk_states,) = scan(
            narrow_axis(step_inputs, 0, first_token, token_count),
            state,
            step=functools.partial(_update_state, feature_counts),
        )
        outputs.append(matmul(narrow_axis(q, 0, first_token, token_count), chunk_states[1:]))
        all_states += [chunk_states[1:]] * returns_all_states
        state = chunk_states[-1]
    y = np.concatenate(outputs) * (scale or 1 / math.sqrt(key_size))
    y = y.swapaxes(0, 1).reshape(batch_size, length, head_count * q.shape[3] * value_size).astype(query.dtype)
    results = (y, state.astype(initial_state.dtype))
    return (
        (*results, np.concatenate(all_states).swapaxes(0, 1).astype(initial_state.dtype))
        if returns_all_states
        else results
    )


@kernel("CausalConvWithState", opsets=(27, None), traceable=True)
def causal_conv_with_state(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    past_state: TensorLike | None = None,
    /,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[TensorLike, TensorLike]:
    require_same_type(input=x, weight=weight, bias=bias, past_state=past_state)
    validate_choice(activation, "activation", ("none", "silu", "swish"))
    if (
        x.ndim != 3
        or weight.ndim != 3
        or weight.shape[:2] != (x.shape[1], 1)
        or min(weight.shape[2], dilation) < 1
    ):
        raise KernelError(
            f"input has shape {list(x.shape)} and weight {list(weight.shape)}, with dilation {dilation}.",
            "Give them shapes [batch, channels, length] and [channels, 1, k], with k and dilation 1 or more.",
        )
    state_length = (weight.shape[2] - 1) * dilation
    padded_x = np.concatenate(
        [_get_initial_state(past_state, (*x.shape[:2], state_length), x.dtype), x], axis=2
    )
    present_state = narrow_axis(padded_x, 2, x.shape[2], state_length)
    if x.size == 0:
        return x, present_state
    bias = None if bias is None else to_compute_dtype(bias)
    y = conv(
        to_compute_dtype(padded_x),
        to_compute_dtype(weight),
        bias,
        dilations=(dilation,),
        group=weight.shape[0],
    )
    return (y if activation == "none" else y / (1.0 + exp(-y))).astype(x.dtype), present_state
