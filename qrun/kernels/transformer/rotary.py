"""RotaryEmbedding, and the rotation that other attention operators share."""

import numpy as np

from qrun.errors import KernelError
from qrun.kernels.common.arguments import require_broadcast_to
from qrun.kernels.common.validation import require_same_type
from qrun.kernels.registry import kernel
from qrun.kernels.tensor.concat_slice_pad import gather
from qrun.kernels.transformer.attention_core import merge_heads, split_heads
from qrun.numerics.dispatch import to_compute_dtype
from qrun.numerics.tensor_like import TensorLike


def rotate_pairs(x: TensorLike, cos: TensorLike, sin: TensorLike, interleaved: int) -> TensorLike:
    """Rotate pairs of features on the last axis of `x`, one pair per angle. Other features are unchanged.

    `cos` and `sin` broadcast against `x` on the other axes. A pair consists of adjacent features if
    `interleaved`, and otherwise of one feature from each half of the rotated features.
    """
    pair_count = cos.shape[-1]
    if sin.shape != cos.shape or 2 * pair_count > x.shape[-1]:
        raise KernelError(
            f"the cosines have shape {list(cos.shape)} and the sines {list(sin.shape)}, "
            f"for heads of size {x.shape[-1]}.",
            "Give both caches the same shape, with a last dimension of at most half the head size.",
        )
    require_broadcast_to((*x.shape[:-1], pair_count), cos_cache=cos)
    if interleaved:
        first, second = x[..., 0 : 2 * pair_count : 2], x[..., 1 : 2 * pair_count : 2]
    else:
        first, second = x[..., :pair_count], x[..., pair_count : 2 * pair_count]
    parts = [first * cos - second * sin, first * sin + second * cos]
    if interleaved:
        parts = [np.stack(parts, axis=-1).reshape(*x.shape[:-1], 2 * pair_count)]
    if 2 * pair_count < x.shape[-1]:
        parts.append(x[..., 2 * pair_count :])
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


@kernel("RotaryEmbedding", opsets=(23, None), traceable=True)
def rotary_embedding(
    x: TensorLike,
    cos_cache: TensorLike,
    sin_cache: TensorLike,
    position_ids: TensorLike | None = None,
    /,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> TensorLike:
    require_same_type(X=x, cos_cache=cos_cache, sin_cache=sin_cache)
    heads = x if x.ndim == 4 else split_heads(x, num_heads, "num_heads")
    rotary_size = rotary_embedding_dim or heads.shape[3]
    if cos_cache.ndim != (3 if position_ids is None else 2) or 2 * cos_cache.shape[-1] != rotary_size:
        raise KernelError(
            f"cos_cache has shape {list(cos_cache.shape)}, but {rotary_size} features are rotated.",
            "Give the caches shape [position, features / 2] with position_ids, "
            "and [batch, position, features / 2] without.",
        )
    if position_ids is not None:
        cos_cache = gather(cos_cache, position_ids)
        sin_cache = gather(sin_cache, position_ids)
    y = rotate_pairs(
        to_compute_dtype(heads),
        to_compute_dtype(cos_cache)[:, None],
        to_compute_dtype(sin_cache)[:, None],
        interleaved,
    )
    return (y if x.ndim == 4 else merge_heads(y)).astype(x.dtype)
