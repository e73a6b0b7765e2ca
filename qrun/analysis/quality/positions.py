"""Distinguish the valid positions of a token sequence from its padding."""

from collections.abc import Mapping

import numpy as np

from qrun.graph.text_inputs import InputRole, classify_input_name
from qrun.numerics.tensor_like import Array


def find_valid_positions(feeds: Mapping[str, object]) -> Array | None:
    """Return a boolean [batch, sequence] mask of the tokens that are not padding, or None without a mask.

    A decoder's attention mask also covers its KV cache, and only the new tokens' part is returned.
    """
    arrays: dict[InputRole | None, Array] = {}
    for name, value in feeds.items():
        if isinstance(value, np.ndarray) and value.ndim == 2:
            arrays.setdefault(classify_input_name(name), value)
    mask = arrays.get("attention_mask")
    if mask is None or not ((mask == 0) | (mask == 1)).all():
        return None
    token_count = arrays.get("token_ids", mask).shape[1]
    return mask[:, max(0, mask.shape[1] - token_count) :] != 0


def select_valid_positions(tensor: Array, valid_positions: Array | None) -> Array:
    """Return the valid positions of a [batch, sequence, ...] `tensor`, as [position, ...].

    `tensor` is returned unchanged if `valid_positions` is None or does not match its leading axes.
    """
    if valid_positions is None or tensor.shape[:2] != valid_positions.shape:
        return tensor
    return tensor.reshape(-1, *tensor.shape[2:]) if valid_positions.all() else tensor[valid_positions]
