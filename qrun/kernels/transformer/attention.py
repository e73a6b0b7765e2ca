"""The standard Attention operator, and its preview variant FlexAttention."""

import functools
import math
import operator

import numpy as np

from qrun.errors import KernelError
from qrun.graph.dtypes import get_numpy_dtype
from qrun.graph.ir import Node
from qrun.kernels.common.masks import make_band_mask
from qrun.kernels.common.validation import require_same_type
from qrun.kernels.registry import Body, kernel
from qrun.kernels.transformer.attention_core import (
    compute_attention,
    compute_scores,
    masked_softmax,
    merge_heads,
    split_heads,
)
from qrun.numerics.attention import Band, matmul_grouped_heads
from qrun.numerics.dispatch import to_compute_dtype
from qrun.numerics.shape_ops import make_index_range, make_size_scalar
from qrun.numerics.tensor_like import Array, TensorLike
from qrun.numerics.windows import pad_constant


def _append_to_past(past: TensorLike, new: TensorLike, name: str) -> TensorLike:
    """Return `new` appended to the cache input `name` along the sequence axis."""
    if past.ndim != 4 or (*past.shape[:2], past.shape[3]) != (*new.shape[:2], new.shape[3]):
        raise KernelError(
            f"{name} has shape {list(past.shape)}, but the new keys or values have {list(new.shape)}.",
            "Make them equal on every axis except the sequence axis.",
        )
    return np.concatenate([past, new], axis=2)


def _pad_mask(mask: TensorLike, key_count: int) -> TensorLike:
    """Pad the last axis of `mask` to `key_count`, so that the keys beyond its end are masked out."""
    if mask.ndim == 0 or mask.shape[-1] >= key_count:
        return mask
    masked_value = np.array(False if mask.dtype == bool else -math.inf, mask.dtype)
    return pad_constant(mask, [(0, 0)] * (mask.ndim - 1) + [(0, key_count - mask.shape[-1])], masked_value)


@kernel("Attention", opsets=(23, None), traceable=True)
def attention(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    attn_mask: TensorLike | None = None,
    past_key: TensorLike | None = None,
    past_value: TensorLike | None = None,
    nonpad_kv_seqlen: TensorLike | None = None,
    /,
    *,
    node: Node,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> tuple[TensorLike, ...]:
    require_same_type(Q=q, K=k, past_key=past_key)
    require_same_type(V=v, past_value=past_value)
    if qk_matmul_output_mode not in range(4) or min(left_window_size, right_window_size) < -1:
        raise KernelError(
            f"qk_matmul_output_mode is {qk_matmul_output_mode}, and the window sizes are "
            f"{left_window_size} and {right_window_size}.",
            "Set the mode between 0 and 3, and each window size to -1 or more.",
        )
    if (past_key is None) != (past_value is None) or not (past_key is None or nonpad_kv_seqlen is None):
        raise KernelError(
            "the combination of past_key, past_value and nonpad_kv_seqlen is invalid.",
            "Give both past_key and past_value, or nonpad_kv_seqlen, or none of them.",
        )
    has_merged_heads = q.ndim != 4
    if has_merged_heads:
        q = split_heads(q, q_num_heads, "q_num_heads")
        k = split_heads(k, kv_num_heads, "kv_num_heads")
        v = split_heads(v, kv_num_heads, "kv_num_heads")
    past_length = 0
    if past_key is not None and past_value is not None:
        k = _append_to_past(past_key, k, "past_key")
        v = _append_to_past(past_value, v, "past_value")
        past_length = past_key.shape[2]

    query_count = q.shape[2]
    key_count = k.shape[2]
    bias = None
    masks = []
    promoted_q = to_compute_dtype(q)
    if attn_mask is not None and attn_mask.dtype == bool:
        masks.append(_pad_mask(attn_mask, key_count))
    elif attn_mask is not None:
        bias = _pad_mask(attn_mask.astype(promoted_q.dtype), key_count)
    band = None
    if is_causal or max(left_window_size, right_window_size) >= 0:
        band = Band(past_length, left_window_size, 0 if is_causal else right_window_size)
    if nonpad_kv_seqlen is not None:
        valid_key_counts = nonpad_kv_seqlen.astype(np.int32).reshape(-1, 1, 1, 1)
        masks.append(make_index_range(key_count) < valid_key_counts)
        if band is not None:  # The position of the first query differs between sequences.
            query_offsets = valid_key_counts - make_size_scalar(query_count, np.int32)
            masks.append(make_band_mask(query_count, key_count, query_offsets, band.left, band.right))
            band = None
    result = compute_attention(
        promoted_q,
        to_compute_dtype(k),
        v.astype(promoted_q.dtype),
        scale=scale,
        softcap=softcap,
        bias=bias,
        allowed=functools.reduce(operator.and_, masks) if masks else None,
        band=band,
        softmax_dtype=get_numpy_dtype(softmax_precision) if softmax_precision else None,
    )
    outputs = ((merge_heads(result.y) if has_merged_heads else result.y).astype(q.dtype), k, v)
    return (*outputs, result[1 + qk_matmul_output_mode].astype(q.dtype)) if any(node.outputs[3:]) else outputs


def _apply_modifier(x: TensorLike, body: Body | None, name: str) -> TensorLike:
    """Apply the optional subgraph attribute `name` to `x`. It must preserve the shape and dtype."""
    if body is None:
        return x
    results = body(x)
    if [(y.shape, y.dtype) for y in results] != [(x.shape, x.dtype)]:
        raise KernelError(
            f"{name} changes the shape or dtype of its input.",
            f"Return one {x.dtype} tensor of shape {list(x.shape)}.",
        )
    return results[0]


@kernel("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    q: Array,
    k: Array,
    v: Array,
    /,
    *,
    prob_mod: Body | None = None,
    scale: float | None = None,
    score_mod: Body | None = None,
    softmax_precision: int = 0,
) -> TensorLike:
    require_same_type(Q=q, K=k, V=v)
    scores = compute_scores(to_compute_dtype(q), to_compute_dtype(k), v, scale)
    dtype = get_numpy_dtype(softmax_precision) if softmax_precision else scores.dtype
    probabilities = masked_softmax(
        to_compute_dtype(_apply_modifier(scores.astype(dtype), score_mod, "score_mod"))
    )
    probabilities = _apply_modifier(probabilities.astype(dtype), prob_mod, "prob_mod")
    return matmul_grouped_heads(probabilities.astype(scores.dtype), to_compute_dtype(v)).astype(q.dtype)
