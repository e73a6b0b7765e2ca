"""The com.microsoft Attention, QAttention and MultiHeadAttention of BERT, GPT-2 and Whisper."""

import itertools
from collections.abc import Sequence
from typing import TypedDict, Unpack

import numpy as np

from qrun.errors import KernelError
from qrun.graph.ir import MICROSOFT, Node
from qrun.kernels.common.validation import as_scalar, require_same_type
from qrun.kernels.math.matmul import matmul
from qrun.kernels.quantized.matmul import matmul_integer_to_float
from qrun.kernels.registry import kernel
from qrun.kernels.transformer.attention_core import (
    AttentionResult,
    compute_attention,
    merge_heads,
    split_heads,
)
from qrun.kernels.transformer.kv_cache import extend_cache, pad_cache
from qrun.numerics.attention import Band
from qrun.numerics.dispatch import to_compute_dtype
from qrun.numerics.shape_ops import make_index_range, reshape
from qrun.numerics.tensor_like import TensorLike


class _ScoreAttributes(TypedDict, total=False):
    """The attributes that control the scaling and masking of the scores."""

    unidirectional: int
    scale: float
    mask_filter_value: float


class _SelfAttentionAttributes(_ScoreAttributes, total=False):
    """The attributes of Attention and QAttention."""

    num_heads: int
    qkv_hidden_sizes: Sequence[int]
    past_present_share_buffer: int
    do_rotary: int
    rotary_embedding_dim: int


def _expand_padding_mask(mask: TensorLike, batch_size: int, query_count: int, key_count: int) -> TensorLike:
    """Convert a padding `mask` of any supported rank to booleans that broadcast to the scores' shape."""
    if mask.ndim == 1 and mask.shape[0] in (batch_size, 2 * batch_size, 3 * batch_size + 2):
        # A 1-D mask holds each sequence's end index and, with 2 * batch_size entries, then its start index.
        key_indices = reshape(make_index_range(key_count), (1, 1, 1, key_count))
        bounds = mask.astype(np.int32)[:, None, None, None]
        visible = key_indices < bounds[:batch_size]
        return visible & (key_indices >= bounds[batch_size:]) if mask.shape[0] == 2 * batch_size else visible
    if mask.ndim in (2, 3):
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    if mask.ndim == 4 and mask.shape[2] == mask.shape[3] >= key_count >= query_count:
        return mask[:, :, key_count - query_count : key_count, :key_count] > 0
    raise KernelError(
        f"the mask has shape {list(mask.shape)}, for a batch of {batch_size} with {key_count} keys.",
        "Give it shape [batch], [2 * batch], [batch, key] or [batch, query, key].",
    )


def _attend_with_cache(
    qkv: Sequence[TensorLike],
    past: Sequence[TensorLike | None],
    past_length: TensorLike | None,
    mask: TensorLike | None,
    attention_bias: TensorLike | None,
    *,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> tuple[AttentionResult, list[TensorLike]]:
    """Append to the `past` keys and values, and return the attention result and the present caches.

    With `past_length`, the past tensors are preallocated buffers of which that many positions are valid.
    """
    length = None if past_length is None else as_scalar(past_length, "past_sequence_length").item()
    q = qkv[0]
    k, v = (extend_cache(old, new, length) for old, new in zip(past, qkv[1:], strict=True))
    query_count = q.shape[2]
    key_count = k.shape[2]
    bias = None if attention_bias is None else to_compute_dtype(attention_bias)
    if mask is not None:
        visible = _expand_padding_mask(mask, q.shape[0], query_count, key_count)
        mask_bias = np.where(visible, np.float32(0), np.float32(mask_filter_value))
        bias = mask_bias if bias is None else bias + mask_bias
    # A single query attends to every key, also in cross-attention.
    band = Band(key_count - qkv[1].shape[2], right=0) if unidirectional and query_count > 1 else None
    result = compute_attention(
        to_compute_dtype(q),
        to_compute_dtype(k),
        to_compute_dtype(v),
        scale=scale or None,
        bias=bias,
        band=band,
    )
    if length is None or past[0] is None:
        return result, [k, v]
    return result, [pad_cache(cache, past[0].shape[2]) for cache in (k, v)]


def _compute_self_attention(
    projected: TensorLike,
    mask: TensorLike | None,
    past: TensorLike | None,
    attention_bias: TensorLike | None,
    past_length: TensorLike | None,
    *,
    node: Node,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    **score_attributes: Unpack[_ScoreAttributes],
) -> tuple[TensorLike, ...]:
    """Return the outputs of Attention or QAttention from the `projected` queries, keys and values."""
    if do_rotary:
        raise KernelError(
            "do_rotary is defined for GPUs only.", "Export with RotaryEmbedding and MultiHeadAttention nodes."
        )
    sizes = qkv_hidden_sizes or [projected.shape[-1] // 3] * 3
    if len(sizes) != 3 or min(sizes) < 1 or sum(sizes) != projected.shape[-1]:
        raise KernelError(
            f"the weights have {projected.shape[-1]} columns, which do not split into {list(sizes)}.",
            "Set qkv_hidden_sizes to the widths of query, key and value.",
        )
    if past is not None and (past.ndim != 5 or past.shape[0] != 2):
        raise KernelError(
            f"past has shape {list(past.shape)}.", "Give it shape [2, batch, head, position, size]."
        )
    boundaries = (0, sizes[0], sizes[0] + sizes[1], sum(sizes))
    result, present = _attend_with_cache(
        [
            split_heads(projected[..., start:stop], num_heads, "num_heads")
            for start, stop in itertools.pairwise(boundaries)
        ],
        (None, None) if past is None else (past[0], past[1]),
        past_length if past_present_share_buffer else None,
        mask,
        attention_bias,
        **score_attributes,
    )
    y = merge_heads(result.y).astype(projected.dtype)
    return (y, np.stack(present)) if any(node.outputs[1:]) else (y,)


@kernel("Attention", domain=MICROSOFT, traceable=True)
def attention(
    x: TensorLike,
    weights: TensorLike,
    bias: TensorLike | None = None,
    mask_index: TensorLike | None = None,
    past: TensorLike | None = None,
    attention_bias: TensorLike | None = None,
    past_sequence_length: TensorLike | None = None,
    /,
    *,
    node: Node,
    **attributes: Unpack[_SelfAttentionAttributes],
) -> tuple[TensorLike, ...]:
    require_same_type(input=x, bias=bias)
    projected = matmul(to_compute_dtype(x), to_compute_dtype(weights))
    projected = (projected if bias is None else projected + to_compute_dtype(bias)).astype(x.dtype)
    return _compute_self_attention(
        projected, mask_index, past, attention_bias, past_sequence_length, node=node, **attributes
    )


@kernel("QAttention", domain=MICROSOFT, traceable=True)
def qattention(
    x: TensorLike,
    weights: TensorLike,
    bias: TensorLike,
    x_scale: TensorLike,
    w_scale: TensorLike,
    mask_index: TensorLike | None = None,
    x_zero_point: TensorLike | None = None,
    w_zero_point: TensorLike | None = None,
    past: TensorLike | None = None,
    /,
    *,
    node: Node,
    **attributes: Unpack[_SelfAttentionAttributes],
) -> tuple[TensorLike, ...]:
    projected = matmul_integer_to_float(x, weights, x_scale, w_scale, x_zero_point, w_zero_point, bias)
    return _compute_self_attention(projected, mask_index, past, None, None, node=node, **attributes)


def _separate_heads(
    query: TensorLike,
    key: TensorLike | None,
    value: TensorLike | None,
    bias: TensorLike | None,
    num_heads: int,
) -> list[TensorLike]:
    """Return query, key and value as [batch, head, position, size], with `bias` added."""
    if key is None and value is None and query.ndim == 5 and query.shape[3] == 3:
        parts = [query[:, :, :, index].swapaxes(1, 2) for index in range(3)]
    elif key is not None and value is None and key.ndim == 5 and key.shape[3] == 2:
        parts = [
            split_heads(query, num_heads, "num_heads"),
            *(key[:, :, :, i].swapaxes(1, 2) for i in range(2)),
        ]
    elif key is not None and value is not None:
        parts = [x if x.ndim == 4 else split_heads(x, num_heads, "num_heads") for x in (query, key, value)]
    else:
        raise KernelError("key or value is missing.", "Give both, or pack them on axis 3 of a rank-5 input.")
    if bias is None:
        return parts
    widths = [part.shape[1] * part.shape[3] for part in parts]
    if bias.shape != (sum(widths),):
        raise KernelError(f"bias has shape {list(bias.shape)}.", f"Give it {sum(widths)} values.")
    # Keys and values that arrive with a head axis come from a cache, and have their biases already.
    for index in range(1 if key is not None and key.ndim == 4 else 3):
        part_bias = bias[sum(widths[:index]) :][: widths[index]].reshape(parts[index].shape[1], 1, -1)
        parts[index] = (to_compute_dtype(parts[index]) + to_compute_dtype(part_bias)).astype(query.dtype)
    return parts


@kernel("MultiHeadAttention", domain=MICROSOFT, traceable=True)
def multi_head_attention(
    query: TensorLike,
    key: TensorLike | None = None,
    value: TensorLike | None = None,
    bias: TensorLike | None = None,
    key_padding_mask: TensorLike | None = None,
    attention_bias: TensorLike | None = None,
    past_key: TensorLike | None = None,
    past_value: TensorLike | None = None,
    past_sequence_length: TensorLike | None = None,
    cache_indirection: TensorLike | None = None,
    /,
    *,
    node: Node,
    num_heads: int,
    **score_attributes: Unpack[_ScoreAttributes],
) -> tuple[TensorLike, ...]:
    if cache_indirection is not None:
        raise KernelError("cache_indirection is unsupported.", "Export the model without beam search.")
    require_same_type(query=query, key=key, value=value, bias=bias)
    qkv = _separate_heads(query, key, value, bias, num_heads)
    result, present = _attend_with_cache(
        qkv,
        (past_key, past_value),
        past_sequence_length,
        key_padding_mask,
        attention_bias,
        **score_attributes,
    )
    y = merge_heads(result.y).astype(query.dtype)
    return (y, *present, result.masked.astype(query.dtype)) if any(node.outputs[3:]) else (y, *present)
