"""Identify the roles of a decoder's inputs and outputs, from the names that exporters give them."""

import re
from dataclasses import dataclass

import numpy as np

from qrun.errors import ModelError
from qrun.graph.ir import Graph, ValueInfo
from qrun.graph.shapes import format_shape
from qrun.numerics.tensor_like import Array

TOKEN_IDS = "input_ids"
LOGITS = "logits"
BRANCH_CONDITION = "use_cache_branch"
ATTENTION_MASK = "attention_mask"
_DERIVED_INPUTS = (ATTENTION_MASK, "position_ids", "cache_position", "token_type_ids")
"""The inputs that follow from the number of cached and new tokens."""
_PAST_PREFIX = re.compile(r"^past(_key_values)?")
_PRESENT_PREFIX = re.compile(r"^present(_key_values)?")
_EXPORT_REMEDY = "Export a decoder-only text model with onnxruntime-genai or Optimum."


@dataclass(frozen=True)
class CacheTensor:
    """An input with the keys or values of earlier tokens, and the output that extends it.

    The axes end with (batch, head, position, feature) or, at rank 3, (batch, position, feature).
    """

    past: ValueInfo
    present_name: str

    def make_empty_past(self, batch_size: int) -> Array | None:
        """Return a past without positions, or None if the model does not declare its other sizes."""
        shape = list(self.past.shape or ())
        shape[-2] = 0
        shape[max(0, len(shape) - 4)] = batch_size
        sizes = [size for size in shape if isinstance(size, int)]
        return np.empty(sizes, self.past.dtype) if len(sizes) == len(shape) else None


@dataclass(frozen=True)
class DecoderSignature:
    """The inputs and outputs of a decoder. A merged one selects between two graphs with an input."""

    token_ids: ValueInfo
    derived_inputs: tuple[ValueInfo, ...]
    caches: tuple[CacheTensor, ...]
    is_merged: bool

    def make_feeds(self, token_ids: Array, past_length: int) -> dict[str, Array]:
        """Return all feeds but the caches for `token_ids` [batch, token] after `past_length` tokens."""
        batch_size, token_count = token_ids.shape
        positions = np.arange(past_length, past_length + token_count)
        feeds = {TOKEN_IDS: token_ids}
        for info in self.derived_inputs:
            match info.name:
                case "attention_mask":
                    feeds[info.name] = np.ones((batch_size, past_length + token_count), info.dtype)
                case "position_ids":
                    feeds[info.name] = np.tile(positions, (batch_size, 1))
                case "cache_position":
                    feeds[info.name] = positions
                case _:
                    feeds[info.name] = np.zeros_like(token_ids)
        return feeds


def read_signature(graph: Graph) -> DecoderSignature:
    """Return the signature of `graph`, or raise ModelError if it is not that of a decoder."""
    inputs = {info.name: info for info in graph.required_inputs}
    output_names = [info.name for info in graph.outputs]
    if TOKEN_IDS not in inputs:
        raise ModelError(f"the model has no input {TOKEN_IDS!r}, only {list(inputs)}.", _EXPORT_REMEDY)
    if LOGITS not in output_names:
        raise ModelError(f"the model has no output {LOGITS!r}, only {output_names}.", _EXPORT_REMEDY)
    present_names = {
        _PRESENT_PREFIX.sub("", name): name for name in output_names if name.startswith("present")
    }
    caches = []
    for name, info in inputs.items():
        if name in (TOKEN_IDS, BRANCH_CONDITION, *_DERIVED_INPUTS):
            continue
        if not name.startswith("past") or (suffix := _PAST_PREFIX.sub("", name)) not in present_names:
            raise ModelError(
                f"input {name!r} is neither a mask, a position nor a cache with a 'present' output.",
                _EXPORT_REMEDY,
            )
        if info.shape is None or len(info.shape) < 3 or isinstance(info.shape[-2], int):
            shape = "no declared shape" if info.shape is None else f"shape {format_shape(info.shape)}"
            raise ModelError(
                f"the cache input {name!r} has {shape}.",
                "Export it as [batch, head, position, feature], with a dynamic position axis.",
            )
        caches.append(CacheTensor(info, present_names[suffix]))
    return DecoderSignature(
        token_ids=inputs[TOKEN_IDS],
        derived_inputs=tuple(inputs[name] for name in _DERIVED_INPUTS if name in inputs),
        caches=tuple(caches),
        is_merged=BRANCH_CONDITION in inputs,
    )
