"""Appending to and padding a key-value cache, and the operators with which `qrun.decoding` keeps one."""

import numpy as np

from qrun.errors import KernelError
from qrun.kernels.common.validation import require_same_type
from qrun.kernels.registry import kernel
from qrun.numerics.cache_buffer import read_cache, write_cache
from qrun.numerics.shape_ops import make_size_vector
from qrun.numerics.tensor_like import TensorLike
from qrun.numerics.windows import pad_constant

DECODING_DOMAIN = "qrun.decoding"


def extend_cache(past: TensorLike | None, new: TensorLike, length: int | None = None) -> TensorLike:
    """Return the first `length` positions of `past` (by default all), followed by those of `new`."""
    if past is None:
        return new
    require_same_type(the_past=past, the_new_keys_or_values=new)
    if past.ndim != 4 or new.ndim != 4 or any(past.shape[i] != new.shape[i] for i in (0, 1, 3)):
        raise KernelError(
            f"the past has shape {list(past.shape)}, but the new keys or values have {list(new.shape)}.",
            "Give the past their batch size, head count and head size.",
        )
    if length is not None and length != past.shape[2]:
        if not 0 <= length < past.shape[2]:
            raise KernelError(
                f"the lengths require {length} cached positions, but the past holds {past.shape[2]}.",
                "Make the attention mask or the sequence lengths cover exactly the past and new tokens.",
            )
        past = past[:, :, :length]
    return np.concatenate([past, new], 2)


def pad_cache(cache: TensorLike, capacity: int) -> TensorLike:
    """Return `cache` zero-padded along the sequence axis to at least `capacity` positions."""
    if capacity <= cache.shape[2]:
        return cache
    return pad_constant(
        cache, ((0, 0), (0, 0), (0, capacity - cache.shape[2]), (0, 0)), np.zeros((), cache.dtype)
    )


@kernel("ReadCache", domain=DECODING_DOMAIN, traceable=True)
def read_past(buffer: TensorLike, past_positions: TensorLike, /) -> TensorLike:
    """Return as many positions of `buffer` as `past_positions` has elements."""
    _require_capacity(buffer, past_positions.size)
    return read_cache(buffer, past_positions.size)


@kernel("WriteCache", domain=DECODING_DOMAIN, traceable=True)
def write_present(
    buffer: TensorLike,
    present: TensorLike,
    past_positions: TensorLike,
    token_ids: TensorLike,
    token: TensorLike,
    /,
) -> TensorLike:
    """Store the positions of `token_ids` from `present` in `buffer`, and return the ordering `token`.

    This is the only kernel that writes to an input. Running it again has no further effect.
    """
    length = past_positions.size + token_ids.shape[-1]
    require_same_type(past=buffer, present=present)
    expected_shape = (*buffer.shape[:-2], length, buffer.shape[-1])
    if present.shape != expected_shape:
        raise KernelError(
            f"the cache output has shape {list(present.shape)}, not {list(expected_shape)}.",
            "Export the model with a cache that grows by one position per token.",
        )
    _require_capacity(buffer, length)
    return write_cache(buffer, present, past_positions.size, token)


def _require_capacity(buffer: TensorLike, length: int) -> None:
    if length > buffer.shape[-2]:
        raise KernelError(
            f"the cache holds {buffer.shape[-2]} positions, but {length} are needed.", "Give a larger cache."
        )


@kernel("LastPosition", domain=DECODING_DOMAIN, traceable=True)
def select_last_position(x: TensorLike, /) -> TensorLike:
    """Return the last index of the second to last axis of `x`. A tensor without that axis is unchanged."""
    return x[..., -1:, :] if x.ndim >= 2 else x


@kernel("CountColumns", domain=DECODING_DOMAIN, traceable=True)
def count_columns(ones: TensorLike, /, *, keepdims: int) -> TensorLike:
    """Return the sum of each row of a matrix of `ones`, as sizes that later kernels can read in a trace."""
    row_count, column_count = ones.shape
    counts = make_size_vector(*[column_count] * row_count).astype(ones.dtype)
    return counts.reshape(-1, 1) if keepdims else counts
