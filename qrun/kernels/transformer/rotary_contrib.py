"""The com.microsoft RotaryEmbedding and MRotaryEmbedding, which index cosine and sine caches by position."""

from collections.abc import Callable, Sequence
from typing import TypedDict, Unpack

import numpy as np

from qrun.errors import KernelError
from qrun.graph.ir import MICROSOFT
from qrun.kernels.common.validation import require_same_type
from qrun.kernels.registry import kernel
from qrun.kernels.transformer.attention_core import merge_heads, split_heads
from qrun.kernels.transformer.rotary import rotate_pairs
from qrun.numerics.dispatch import to_compute_dtype
from qrun.numerics.shape_ops import narrow_axis
from qrun.numerics.tensor_like import Array, TensorLike


class _RotaryAttributes(TypedDict, total=False):
    """The attributes that RotaryEmbedding and MRotaryEmbedding share."""

    interleaved: int
    num_heads: int
    rotary_embedding_dim: int
    is_packed_batching: int


def gather_rotary_cache(
    cache: TensorLike, first_position: int, token_count: int, position_ids: TensorLike | None
) -> TensorLike:
    """Return rows of a cosine or sine `cache`, shaped to broadcast against [batch, head, position, pair].

    The rows are those at `position_ids` or, if it is None, `token_count` rows from `first_position`.
    """
    min_position = first_position
    max_position = first_position + token_count - 1
    if position_ids is not None:
        position_ids = np.asarray(position_ids)  # The range check needs the values, so it stops tracing.
        min_position = position_ids.min(initial=0)
        max_position = position_ids.max(initial=0)
    if cache.ndim != 2 or min_position < 0 or max_position >= cache.shape[0]:
        raise KernelError(
            f"position {min_position if min_position < 0 else max_position} is outside the rotary cache "
            f"of shape {list(cache.shape)}.",
            "Use a shorter sequence, or export the model for a longer context.",
        )
    return to_compute_dtype(
        narrow_axis(cache, 0, first_position, token_count)
        if position_ids is None
        else cache[position_ids][:, None]
    )


def _apply_rotary_embedding(
    x: TensorLike,
    cos_cache: TensorLike,
    sin_cache: TensorLike,
    gather_rows: Callable[[TensorLike, int, int], TensorLike],
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
) -> TensorLike:
    """Rotate the heads of `x`. `gather_rows(cache, batch_size, token_count)` returns each token's row."""
    require_same_type(input=x, cos_cache=cos_cache, sin_cache=sin_cache)
    heads = x
    if x.ndim != 4:
        heads = split_heads(x, num_heads or x.shape[-1] // max(1, 2 * cos_cache.shape[-1]), "num_heads")
    batch_size, _, token_count, head_size = heads.shape
    pair_count = (rotary_embedding_dim or head_size) // 2
    cos, sin = (
        gather_rows(cache, batch_size, token_count)[..., :pair_count] for cache in (cos_cache, sin_cache)
    )
    y = rotate_pairs(to_compute_dtype(heads), cos, sin, interleaved)
    return (y if x.ndim == 4 else merge_heads(y)).astype(x.dtype)


def _require_position_shape(position_ids: TensorLike, *shape: int) -> None:
    if position_ids.shape != shape:
        raise KernelError(
            f"position_ids has shape {list(position_ids.shape)}.", f"Give it shape {list(shape)}."
        )


@kernel("RotaryEmbedding", domain=MICROSOFT, traceable=True)
def rotary_embedding(
    x: TensorLike,
    position_ids: TensorLike,
    cos: TensorLike,
    sin: TensorLike,
    /,
    *,
    scale: float = 1.0,
    **attributes: Unpack[_RotaryAttributes],
) -> TensorLike:
    """Rotate `x` by position. If `position_ids` has one element, it is the first token's position.

    `scale` has no effect, as in ONNX Runtime.
    """

    def gather_rows(cache: TensorLike, batch_size: int, token_count: int) -> TensorLike:
        if position_ids.size == 1:
            return gather_rotary_cache(cache, position_ids.item(), token_count, None)
        _require_position_shape(position_ids, batch_size, token_count)
        return gather_rotary_cache(cache, 0, token_count, position_ids)

    return _apply_rotary_embedding(x, cos, sin, gather_rows, **attributes)


@kernel("MRotaryEmbedding", domain=MICROSOFT)
def mrotary_embedding(
    x: Array,
    position_ids: Array,
    cos: Array,
    sin: Array,
    /,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    scale: float = 1.0,
    **attributes: Unpack[_RotaryAttributes],
) -> TensorLike:
    """Rotate each feature pair of `x` by one of its token's three positions: time, height or width.

    `scale` multiplies the cosines and sines, so it does not apply to the features that are not rotated.
    """
    if len(mrope_section) != 3 or min(mrope_section) < 0 or not 0 < sum(mrope_section) <= cos.shape[-1]:
        raise KernelError(
            f"mrope_section is {list(mrope_section)}.", f"Give three counts that add up to {cos.shape[-1]}."
        )
    section_by_pair = np.repeat(np.arange(3), mrope_section)
    if mrope_layout:
        index_in_section, section = np.divmod(np.arange(len(section_by_pair)), 3)
        section_by_pair = np.where(index_in_section < np.array(mrope_section)[section], section, 0)

    def gather_rows(cache: TensorLike, batch_size: int, token_count: int) -> TensorLike:
        _require_position_shape(position_ids, 3, batch_size, token_count)
        rows = [
            gather_rotary_cache(cache[:, : len(section_by_pair)], 0, token_count, ids) for ids in position_ids
        ]
        return np.choose(section_by_pair, rows) * scale

    return _apply_rotary_embedding(x, cos, sin, gather_rows, **attributes)
