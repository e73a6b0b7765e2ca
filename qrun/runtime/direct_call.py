"""A shortcut from `Session.run` to machine code, for feeds like those of an earlier run.

Validation, plan lookup, guards and alias checks depend only on the feeds' signature, and take longer than a
small model. A direct call repeats a run without them.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from qrun.numerics.tensor_like import Array

type DirectCall = Callable[[Mapping[str, Any]], dict[str, Array] | None]
"""Returns the results for feeds of one signature, or None if the full run must report an error."""


def make_feed_signature(feeds: Any) -> Hashable | None:
    """Return the name, shape, strides and dtype of each feed, or None unless all are aligned arrays."""
    if type(feeds) is not dict:
        return None
    signature: list[object] = []
    for name, value in feeds.items():
        if type(value) is not np.ndarray or not value.flags.aligned:
            return None
        signature += (name, value.shape, value.strides, value.dtype)
    return tuple(signature)
