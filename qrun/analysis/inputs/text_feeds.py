"""Build a text model's feeds from token IDs: the mask, token types, positions and empty KV caches."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from qrun.analysis.inputs.random import infer_head_size
from qrun.analysis.inputs.samples import create_input_spec
from qrun.errors import InputError
from qrun.graph.index_limits import find_index_limit
from qrun.graph.ir import Graph, Value
from qrun.graph.text_inputs import InputRole, classify_input_name, find_token_input
from qrun.numerics.tensor_like import Array
from qrun.passes.constant_folding import fold_parameter
from qrun.tensor_io.tensor_spec import TensorSpec

# The names of tables with one row per absolute position.
_POSITION_TABLE_PATTERN = re.compile(r"(?<!relative_)position_embed|embed_positions|\bwpe\b|cos_cache")
_MAX_POSITION_DEPTH = 12  # Bounds the search from a position table for the origin of its indices.


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """One unpadded sample. `text` is its source, which is empty for a window of a document.

    `padded_length` is the sequence length that the user fixed, for every model with a dynamic one.
    """

    ids: Array
    type_ids: Array
    pad_id: int = 0
    text: str = ""
    padded_length: int | None = None


class TextFeedBuilder:
    """Builds the feeds of `graph` that follow from the tokens. `dims` fixes dynamic dimensions by name.

    `roles` lists those inputs. `fixed_length` is the length to which samples are padded, and `max_length`
    and `vocabulary_size` are the model's limits. Each is None if the model has none, or does not reveal it.
    """

    def __init__(self, graph: Graph, dims: Mapping[str, int] | None = None) -> None:
        token_input = find_token_input(graph)
        if token_input is None or (token_input.shape is not None and len(token_input.shape) not in (1, 2)):
            names = ", ".join(repr(info.name) for info in graph.required_inputs[:4])
            raise InputError(
                f"the model has no input for token IDs, such as 'input_ids'. Its inputs include {names}.",
                "Pass tensor files with --inputs instead of text.",
            )
        self._graph = graph
        self._specs = {info.name: create_input_spec(info, dims or {}) for info in graph.required_inputs}
        self.roles: dict[str, InputRole] = {token_input.name: "token_ids"}
        for name in self._specs:
            if (role := classify_input_name(name)) and role != "token_ids":
                self.roles[name] = role
        *batch_sizes, length = self._specs[token_input.name].shape or (1, None)
        self._batch_size = next((size for size in batch_sizes if isinstance(size, int)), 1)
        self.fixed_length = length if isinstance(length, int) else None
        self.max_length = self.fixed_length or find_position_limit(graph)
        self.vocabulary_size = find_table_size(graph, token_input.name)
        self._constant_feeds = {
            name: self._build_constant_feed(self._specs[name], role)
            for name, role in self.roles.items()
            if role in ("cache", "cache_branch")
        }

    def build_feeds(self, tokens: TokenSequence) -> dict[str, Value]:
        """Return the feeds for `tokens`, padded on the right and repeated if the model's shape is fixed."""
        padding = (0, (self.fixed_length or tokens.padded_length or len(tokens.ids)) - len(tokens.ids))
        rows = {
            "token_ids": np.pad(tokens.ids, padding, constant_values=tokens.pad_id),
            "attention_mask": np.pad(np.ones(len(tokens.ids), np.int64), padding),
            "token_types": np.pad(tokens.type_ids, padding),
            "positions": np.arange(len(tokens.ids) + padding[1]),
        }
        feeds: dict[str, Value] = dict(self._constant_feeds)
        for name, role in self.roles.items():
            if role in rows:
                feeds[name] = self._fit_row(rows[role], self._specs[name], role)
        return feeds

    def _fit_row(self, row: Array, spec: TensorSpec, role: InputRole) -> Array:
        shape = spec.shape or (1, None)
        if role == "attention_mask" and self._constant_feeds and isinstance(shape[-1], int):
            row = np.pad(row, (max(0, shape[-1] - len(row)), 0))  # Mask out a KV cache of fixed length.
        row = row.astype(spec.dtype or np.int64)
        return row if len(shape) == 1 else np.tile(row, (self._batch_size, 1))

    def _build_constant_feed(self, spec: TensorSpec, role: InputRole) -> Array:
        """Return an empty KV cache, or the False that selects a merged decoder's branch without a cache."""
        shape = [size if isinstance(size, int) else None for size in spec.shape or ()]
        if role == "cache_branch":
            return np.zeros([size or 1 for size in shape], spec.dtype)
        if shape and shape[0] is None:
            shape[0] = self._batch_size
        if len(shape) == 4 and shape[3] is None:
            shape[3] = infer_head_size(self._graph, spec.name)
        return np.zeros([size or 0 for size in shape], spec.dtype)


def find_position_limit(graph: Graph) -> int | None:
    """Return the number of positions in the model's position tables, or None if it has none."""
    position_names = (info.name for info in graph.inputs if classify_input_name(info.name) == "positions")
    sizes = [find_table_size(graph, name) for name in position_names]
    first_position = max(
        (
            _find_first_count(graph, node.inputs[1]) or 0
            for node in graph.nodes
            if node.op_type.startswith("Gather") and _POSITION_TABLE_PATTERN.search(node.inputs[0])
        ),
        default=0,
    )
    sizes += (
        len(table) - first_position
        for name, table in graph.constants.items()
        if table.ndim == 2 and _POSITION_TABLE_PATTERN.search(name)
    )
    return min((size for size in sizes if size and size > 1), default=None)


def _find_first_count(graph: Graph, name: str, remaining_depth: int = _MAX_POSITION_DEPTH) -> int | None:
    """Return the first element of `name` if it is a running count of tokens plus a constant, else None.

    RoBERTa and MPNet number their positions this way, from 2, so a table of 514 rows holds 512 tokens.
    """
    node = graph.producers.get(name)
    if node is None or not remaining_depth:
        return None
    if node.op_type == "CumSum":
        return 1
    if node.op_type not in ("Add", "Sub", "Mul", "Cast", "Identity", "Slice"):
        return None
    count = _find_first_count(graph, node.inputs[0], remaining_depth - 1)
    if count is None or node.op_type not in ("Add", "Sub"):  # The other factor of a Mul is the mask.
        return count
    offset = fold_parameter(graph, node.inputs[1])
    if offset is None or offset.size != 1:
        return None
    return count + int(offset.item()) * (1 if node.op_type == "Add" else -1)


def find_table_size(graph: Graph, index_name: str) -> int | None:
    """Return the size of the smallest table that the input `index_name` indexes, if it is known."""
    limit = find_index_limit(graph, index_name)
    return limit if limit != 1 else None  # A limit of 1 stands for an unknown size.
