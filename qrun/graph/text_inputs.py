"""Recognize the inputs of a text model by the names that exporters give them."""

import re
from typing import Literal

from qrun.graph.dtypes import is_integer
from qrun.graph.ir import Graph, ValueInfo

type InputRole = Literal["token_ids", "attention_mask", "token_types", "positions", "cache", "cache_branch"]

# The first pattern that is found in the lowercase name applies.
_PATTERN_BY_ROLE: dict[InputRole, str] = {
    "cache_branch": r"use_cache",
    "cache": r"^(past|present)(?!.*(len|mask))|key_values|(key|value|kv)_cache",
    "attention_mask": r"(attention|attn|input)_?mask|^masks?(:0)?$",
    "token_types": r"token_?type|segment_?ids|type_ids",
    "positions": r"position",
    "token_ids": r"input_?(word_)?ids|token_?ids|^(ids|tokens)$",
}


def classify_input_name(name: str) -> InputRole | None:
    """Return the role of the input `name`, or None if the name is not a conventional one."""
    return next(
        (role for role, pattern in _PATTERN_BY_ROLE.items() if re.search(pattern, name.lower())), None
    )


def is_cache_name(name: str) -> bool:
    """Return whether the input or output `name` is part of a KV cache."""
    return classify_input_name(name) == "cache"


def find_token_input(graph: Graph) -> ValueInfo | None:
    """Return the input for token IDs: by its name, or as the only wide integer input without a role."""
    unclassified = []
    for info in graph.required_inputs:
        role = classify_input_name(info.name)
        if role == "token_ids":
            return info
        if role is None and info.dtype is not None and is_integer(info.dtype) and info.dtype.itemsize >= 4:
            unclassified.append(info)
    return unclassified[0] if len(unclassified) == 1 else None
