"""The com.microsoft GroupQueryAttention of Llama-like decoders, with its key-value cache."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from qrun.errors import KernelError
from qrun.graph.ir import MICROSOFT
from qrun.kernels.common.validation import as_scalar, require_same_type, validate_choice
from qrun.kernels.nn.normalization import rms_normalization
from qrun.kernels.registry import kernel
from qrun.kernels.transformer.attention_core import (
    AttentionResult,
    compute_attention,
    expand_band,
    merge_heads,
    split_heads,
)
from qrun.kernels.transformer.kv_cache import extend_cache, pad_cache
from qrun.kernels.transformer.rotary import rotate_pairs
from qrun.kernels.transformer.rotary_contrib import gather_rotary_cache
from qrun.limits import check_tensor_size
from qrun.numerics.attention import Band
from qrun.numerics.block_quantization import unpack_bits
from qrun.numerics.dispatch import clamp, to_compute_dtype
from qrun.numerics.quantization import quantize_ratio
from qrun.numerics.shape_ops import make_index_range, make_size_scalar
from qrun.numerics.tensor_like import Array, TensorLike
from qrun.numerics.windows import pad_constant


class _TokenCounts(NamedTuple):
    """The token counts of one sequence in one invocation."""

    cached: int
    """The tokens that earlier invocations processed."""
    new: int
    """The tokens of this invocation, excluding padding."""
    stored: int
    """The input positions that are written to the cache, which can include padding."""


def _count_tokens(
    seqlens_k: TensorLike,
    total_length: int,
    query_seqlens: TensorLike | None,
    batch_size: int,
    query_count: int,
) -> list[_TokenCounts]:
    """Return the token counts of each sequence, after validating them against the input's dimensions."""
    lengths = [last_index + 1 for last_index in seqlens_k.reshape(-1).tolist()]
    if query_seqlens is not None:
        counts_by_sequence = [
            _TokenCounts(length - new_count, new_count, new_count)
            for length, new_count in zip(lengths, query_seqlens.tolist(), strict=False)
        ]
    else:  # Only an initial prompt can be shorter than the input, which is then right-padded.
        counts_by_sequence = [
            _TokenCounts(length - query_count, query_count, query_count)
            if length >= query_count
            else _TokenCounts(0, length, query_count)
            for length in lengths
        ]
    if len(counts_by_sequence) != batch_size or any(
        token_counts.cached < 0 or not 0 <= token_counts.new <= query_count
        for token_counts in counts_by_sequence
    ):
        raise KernelError(
            f"the sequence lengths are {lengths}, for a batch of {batch_size} with {query_count} new tokens.",
            "Give seqlens_k each sequence's length minus 1, counting cached and new tokens.",
        )
    if any(length > total_length for length in lengths):
        raise KernelError(
            f"total_sequence_length is {total_length}, but the sequence lengths are {lengths}.",
            "Set it to the longest of them.",
        )
    return counts_by_sequence


@dataclass(frozen=True)
class _CacheFormat:
    """The element format of a cache: floats, or symmetrically quantized values of 8 or 4 bits."""

    dtype: np.dtype
    scale: TensorLike | None
    bits: int

    @classmethod
    def from_attributes(
        cls, dtype: np.dtype, mode: str, scale: TensorLike | None, bits: int, head_count: int
    ) -> _CacheFormat:
        if validate_choice(mode, "the cache's quant_type", ("NONE", "PER_TENSOR", "PER_CHANNEL")) == "NONE":
            return cls(dtype, None, 0)
        if scale is None or bits not in (4, 8):
            raise KernelError(
                f"the cache is quantized, but a scale is missing or kv_cache_bit_width ({bits}) is invalid.",
                "Give k_scale, v_scale and a kv_cache_bit_width of 4 or 8.",
            )
        scale = (
            as_scalar(scale, "the cache's scale")
            if mode == "PER_TENSOR"
            else scale.reshape(head_count, 1, -1)
        )
        return cls(dtype, to_compute_dtype(scale), bits)

    def encode_values(self, x: TensorLike) -> TensorLike:
        if self.scale is None:
            return x.astype(self.dtype)
        if self.bits == 8:
            return quantize_ratio(x / self.scale, np.int8(0))
        quantized = quantize_ratio(clamp(x / self.scale, -8.0, 7.0), np.uint8(8))
        return quantized[..., ::2] | quantized[..., 1::2] << 4

    def decode_cache(self, cache: TensorLike) -> TensorLike:
        if self.scale is None:
            return to_compute_dtype(cache)
        if self.bits == 8:
            return to_compute_dtype(cache) * self.scale
        return (to_compute_dtype(unpack_bits(cast(Array, cache), 4)) - 8.0) * self.scale


def _count_resident_tokens(length: int, capacity: int, window_size: int) -> int:
    """Return how many of the last `length` tokens a sliding-window cache holds.

    A full cache evicts `capacity - window_size + 1` tokens at a time.
    """
    eviction_size = capacity - window_size + 1
    return length if length <= capacity else length + (capacity - length) // eviction_size * eviction_size


def _attend_with_sink(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    sink: TensorLike | None,
    bias: TensorLike | None,
    band: Band | None,
    *,
    scale: float | None,
    softcap: float,
) -> AttentionResult:
    """Compute attention with an optional sink: an extra, unmasked key with score `sink` and value zero."""
    if sink is None:
        return compute_attention(q, k, v, bias=bias, band=band, scale=scale, softcap=softcap)
    key_count = k.shape[2]
    is_sink = make_index_range(key_count + 1) == make_size_scalar(key_count, np.int32)
    sink_bias = np.where(is_sink, to_compute_dtype(sink).reshape(-1, 1, 1), np.float32(0))
    if bias is None:
        bias = sink_bias
    else:
        bias = pad_constant(bias, (*[(0, 0)] * (bias.ndim - 1), (0, 1)), np.float32(0)) + sink_bias
    allowed = None if band is None else expand_band(band, q, key_count + 1) | is_sink
    y, *stages = compute_attention(
        q,
        pad_cache(k, key_count + 1),
        pad_cache(v, key_count + 1),
        bias=bias,
        allowed=allowed,
        scale=scale,
        softcap=softcap,
    )
    return AttentionResult(y, *(stage[..., :key_count] for stage in stages))


def _split_inputs(
    query: TensorLike, key: TensorLike | None, value: TensorLike | None, num_heads: int, kv_num_heads: int
) -> list[TensorLike]:
    """Return query, key and value as [batch, head, position, feature], from separate or packed inputs."""
    if key is not None and value is not None:
        if key.shape[:2] != query.shape[:2] or value.shape[:2] != query.shape[:2]:
            raise KernelError(
                f"query has shape {list(query.shape)}, key {list(key.shape)} and value {list(value.shape)}.",
                "Give key and value the batch size and sequence length of query, or a sequence length of 0.",
            )
        key_and_value = (split_heads(x, kv_num_heads, "kv_num_heads") for x in (key, value))
        return [split_heads(query, num_heads, "num_heads"), *key_and_value]
    if key is not None or value is not None or min(num_heads, kv_num_heads) < 1:
        raise KernelError("the keys or values are missing.", "Give both, or pack both after the query heads.")
    packed = split_heads(query, num_heads + 2 * kv_num_heads, "num_heads + 2 * kv_num_heads")
    return [
        packed[:, :num_heads],
        packed[:, num_heads : num_heads + kv_num_heads],
        packed[:, num_heads + kv_num_heads :],
    ]


def _read_shared_cache(past: TensorLike | None, length: int, kv_num_heads: int) -> TensorLike:
    """Return the first `length` positions of a cache that another layer has already extended."""
    if past is None or past.ndim != 4 or past.shape[1] != kv_num_heads or past.shape[2] < length:
        problem = "is missing" if past is None else f"has shape {list(past.shape)}"
        raise KernelError(
            f"key and value are empty, but past_key or past_value {problem}.",
            f"Give both {kv_num_heads} heads and at least {length} positions, the new tokens included.",
        )
    return _slice_first_positions(past, length)


@kernel("GroupQueryAttention", domain=MICROSOFT, traceable=True)
def group_query_attention(
    query: TensorLike,
    key: TensorLike | None,
    value: TensorLike | None,
    past_key: TensorLike | None,
    past_value: TensorLike | None,
    seqlens_k: TensorLike,
    total_sequence_length: TensorLike,
    cos_cache: TensorLike | None = None,
    sin_cache: TensorLike | None = None,
    position_ids: TensorLike | None = None,
    attention_bias: TensorLike | None = None,
    head_sink: TensorLike | None = None,
    k_scale: TensorLike | None = None,
    v_scale: TensorLike | None = None,
    q_norm_weight: TensorLike | None = None,
    k_norm_weight: TensorLike | None = None,
    query_seqlens: TensorLike | None = None,
    /,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    sliding_window_cache: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> tuple[TensorLike, ...]:
    """Compute attention over the cached and the new tokens, and return the output and the new caches.

    If `key` and `value` are empty, the past inputs are another layer's present outputs, and already include
    the new tokens.
    """
    require_same_type(query=query, key=key, value=value)
    shares_cache = all(x is not None and x.ndim == 3 and x.shape[1] == 0 for x in (key, value))
    if shares_cache and sliding_window_cache:
        raise KernelError(
            "key and value are empty, but sliding_window_cache is 1.",
            "Give key and value the new tokens, or share a cache that holds every position.",
        )
    if shares_cache:
        q = to_compute_dtype(split_heads(query, num_heads, "num_heads"))
        k = v = None
    else:
        q, k, v = map(to_compute_dtype, _split_inputs(query, key, value, num_heads, kv_num_heads))
    if q_norm_weight is not None:
        q = rms_normalization(q, to_compute_dtype(q_norm_weight), epsilon=q_norm_epsilon or qk_norm_epsilon)
    if k is not None and k_norm_weight is not None:
        k = rms_normalization(k, to_compute_dtype(k_norm_weight), epsilon=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary and (cos_cache is None or sin_cache is None):
        raise KernelError(
            "do_rotary is set, but cos_cache or sin_cache is missing.", "Give cos_cache and sin_cache."
        )
    if head_sink is None and smooth_softmax == 1:
        head_sink = np.zeros(1, np.float32)
    batch_size, _, query_count, _ = q.shape
    total_length = as_scalar(total_sequence_length, "total_sequence_length").item()
    capacity = 0 if past_key is None else past_key.shape[2]
    if sliding_window_cache and not 0 < local_window_size <= capacity:
        raise KernelError(
            f"the cache holds {capacity} positions, and local_window_size is {local_window_size}.",
            "With sliding_window_cache, give a past that is at least as long as the window.",
        )
    capacity = capacity if sliding_window_cache else max(capacity, total_length)
    check_tensor_size((batch_size, kv_num_heads, capacity, q.shape[3]), 4)
    cache_formats = [
        _CacheFormat.from_attributes(query.dtype, mode, cache_scale, kv_cache_bit_width, kv_num_heads)
        for mode, cache_scale in ((k_quant_type, k_scale), (v_quant_type, v_scale))
    ]

    def count_resident(length: int) -> int:
        return _count_resident_tokens(length, capacity, local_window_size) if sliding_window_cache else length

    def attend_sequences(token_counts: _TokenCounts, batch_index: int | None) -> list[TensorLike]:
        """Return the outputs for the sequence at `batch_index`, or for the entire batch if it is None."""

        def select_batch[T: TensorLike | None](x: T) -> T | TensorLike:
            return (
                x if x is None or batch_index is None or x.shape[0] == 1 else x[batch_index : batch_index + 1]
            )

        queries = select_batch(q)
        keys = select_batch(k)
        offset = count_resident(token_counts.cached)
        if token_counts.cached > 0 and (past_key is None or past_value is None):
            raise KernelError(
                "seqlens_k counts cached tokens, but there is no past.", "Give past_key and past_value."
            )
        if do_rotary and cos_cache is not None and sin_cache is not None:
            first_position = token_counts.cached
            ids = select_batch(position_ids)
            if position_ids is not None and query_count == total_length and query_seqlens is None:
                # An initial prompt has consecutive positions, starting at the first position ID.
                first_position = position_ids.reshape(-1)[0].item()
                ids = None
            cos, sin = (
                gather_rotary_cache(cache, first_position, query_count, ids)
                for cache in (cos_cache, sin_cache)
            )
            queries = rotate_pairs(queries, cos, sin, rotary_interleaved)
            keys = None if keys is None else rotate_pairs(keys, cos, sin, rotary_interleaved)
        key_count = offset + token_counts.new
        if keys is None or v is None:  # The cache is shared.
            caches = [
                _read_shared_cache(select_batch(past), key_count, kv_num_heads)
                for past in (past_key, past_value)
            ]
        else:
            caches = [
                extend_cache(
                    select_batch(past),
                    cache_format.encode_values(_slice_first_positions(new, token_counts.stored)),
                    offset,
                )
                for past, new, cache_format in zip(
                    (past_key, past_value), (keys, select_batch(v)), cache_formats, strict=True
                )
            ]
        keys, values = (
            cache_format.decode_cache(_slice_first_positions(cache, key_count))
            for cache_format, cache in zip(cache_formats, caches, strict=True)
        )
        bias = select_batch(attention_bias)
        band = None
        if bias is not None:
            bias = to_compute_dtype(
                bias[..., token_counts.cached - offset : token_counts.cached + token_counts.new]
            )
        if causal and (query_count > 1 or local_window_size > 0):
            band = Band(offset, max(local_window_size, 0) - 1, 0)
        result = _attend_with_sink(
            queries, keys, values, head_sink, bias, band, scale=scale or None, softcap=softcap
        )
        if sliding_window_cache:
            caches = [
                cache[:, :, key_count - count_resident(token_counts.cached + token_counts.new) : key_count]
                for cache in caches
            ]
        outputs = [
            merge_heads(result.y).astype(query.dtype),
            *(pad_cache(cache, capacity) for cache in caches),
        ]
        if qk_output:
            scores = result.masked if qk_output == 1 else result.probabilities
            if band is not None:
                scores = np.where(expand_band(band, queries, key_count), scores, 0.0)
            score_pads = (
                (0, 0),
                (0, 0),
                (0, 0),
                (token_counts.cached - offset, total_length - token_counts.cached - token_counts.new),
            )
            outputs.append(pad_constant(scores, score_pads, np.float32(0)).astype(query.dtype))
        return outputs

    counts_by_sequence = _count_tokens(seqlens_k, total_length, query_seqlens, batch_size, query_count)
    if all(token_counts == counts_by_sequence[0] for token_counts in counts_by_sequence[1:]):
        return tuple(
            attend_sequences(
                counts_by_sequence[0] if counts_by_sequence else _TokenCounts(0, query_count, query_count),
                None,
            )
        )
    outputs_by_sequence = [attend_sequences(counts, index) for index, counts in enumerate(counts_by_sequence)]
    return tuple(np.concatenate(parts) for parts in zip(*outputs_by_sequence, strict=True))


def _slice_first_positions(x: TensorLike, count: int) -> TensorLike:
    """Return the first `count` positions of the [batch, head, position, feature] tensor `x`."""
    return x if count == x.shape[2] else x[:, :, :count]
