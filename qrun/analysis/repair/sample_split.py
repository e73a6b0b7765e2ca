"""Divide the samples into those that choose the changes and those that verify them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from qrun.analysis.sensitivity.model_io import Batch
from qrun.graph.ir import Graph, Value
from qrun.graph.text_inputs import classify_input_name, find_token_input

_RESERVED_INTERVAL = 4
"""One of this many consecutive batches is reserved."""
_SLICES_PER_BATCH = 16
_MAX_BATCHES = 128
_MAX_TOKENS = 2048
"""The logits of the float model stay in memory, at 4 bytes per token and vocabulary entry."""
_WINDOW_TOKENS = 128
_MIN_WINDOW_TOKENS = 2
_RANKED_BATCHES = 8
_RANKED_TOKENS = 128
_MAX_MERGED_ELEMENTS = 1 << 21
"""The ranking holds all activations of a batch in memory."""
_MAX_RANKING_RUNS = 4
"""Each run of the ranking plans a part of the model for each quantizer, whatever its batch size."""


@dataclass(frozen=True, kw_only=True)
class SampleSplit:
    """`search` and `reserved` are disjoint, and `ranking` repeats a few samples of `search`.

    The counts are in `unit`.
    """

    search: list[Batch]
    reserved: list[Batch]
    ranking: list[Batch]
    unit: Literal["sample", "token"]
    search_count: int
    reserved_count: int
    total_count: int


def split_samples(batches: Iterable[Batch], graphs: Sequence[Graph], is_language_model: bool) -> SampleSplit:
    """Split an evenly spaced subset of `batches`, which are valid feeds of `graphs[0]`."""
    token_input = find_token_input(graphs[0]) if is_language_model else None

    def count_units(batch: Batch) -> int:
        return int(np.size(batch.feeds[token_input.name])) if token_input else batch.sample_count  # type: ignore[arg-type]

    slices = (piece for batch in batches for piece in _slice_batch(batch, bool(token_input)))
    token_shapes = [info.shape for info in map(find_token_input, graphs) if info]
    can_cut = not any(shape and isinstance(shape[-1], int) for shape in token_shapes)
    if token_input and can_cut:
        slices = (window for piece in slices for window in _cut_windows(piece, token_input.name))
    selected: list[Batch] = []
    stride = 1
    total_count = 0
    for index, piece in enumerate(slices):
        total_count += count_units(piece)
        if index % stride == 0:
            selected.append(piece)
        is_too_long = token_input and len(selected) > 3 and sum(map(count_units, selected)) > _MAX_TOKENS
        if is_too_long or len(selected) > _MAX_BATCHES:
            del selected[1::2]
            stride *= 2
    # The position rotates from group to group, so that it does not follow a period of the data.
    is_reserved = [
        (index + index // _RESERVED_INTERVAL) % _RESERVED_INTERVAL == 1 for index in range(len(selected))
    ]
    reserved = list(itertools.compress(selected, is_reserved))
    search = list(itertools.compress(selected, (not flag for flag in is_reserved)))
    search_count = sum(map(count_units, search))
    ranking = search
    ranked_count = _RANKED_BATCHES
    if token_input:  # Two short passages represent a text better than a long one.
        ranking = [next(_cut_windows(piece, token_input.name)) for piece in search] if can_cut else search
        ranked_count = -(-_RANKED_TOKENS * len(ranking) // max(sum(map(count_units, ranking)), 1))
    ranking = ranking[:: max(1, len(ranking) // ranked_count)][:ranked_count]
    return SampleSplit(
        search=search,
        reserved=reserved,
        ranking=_merge_batches(ranking, graphs)[:_MAX_RANKING_RUNS],
        unit="token" if token_input else "sample",
        search_count=search_count,
        reserved_count=sum(map(count_units, reserved)),
        total_count=total_count,
    )


def _slice_batch(batch: Batch, is_text: bool) -> Iterator[Batch]:
    size = 1 if is_text else max(1, batch.sample_count // _SLICES_PER_BATCH)
    starts = range(0, batch.sample_count, size) if batch.divisible else [0]
    return (batch.slice_samples(start, size) for start in starts)


def _cut_windows(batch: Batch, token_name: str) -> Iterator[Batch]:
    """Yield the sequence of `batch` as two or more independent ones, unless it is padded or has a past."""
    shape = np.shape(batch.feeds[token_name])  # type: ignore[arg-type]
    arrays = {name: x for name, x in batch.feeds.items() if isinstance(x, np.ndarray) and x.size}
    sequences = {name: x for name, x in arrays.items() if x.shape == shape}
    has_past = any(classify_input_name(name) == "cache" for name in arrays)
    is_padded = any(
        classify_input_name(name) == "attention_mask" and not x.all() for name, x in arrays.items()
    )
    if len(shape) != 2 or shape[1] < 2 * _MIN_WINDOW_TOKENS or has_past or is_padded:
        yield batch
        return
    size = min(_WINDOW_TOKENS, shape[1] // 2)
    for start in range(0, shape[1] - size + 1, size):
        windows = {
            name: x[:, :size] if classify_input_name(name) == "positions" else x[:, start : start + size]
            for name, x in sequences.items()
        }
        yield replace(batch, feeds=batch.feeds | windows)


def _merge_batches(batches: list[Batch], graphs: Sequence[Graph]) -> list[Batch]:
    """Return `batches` as one, if they are small and alike, and the models have a dynamic batch size."""
    shapes = [info.shape for graph in graphs for info in graph.required_inputs]
    if not all(shape and len(shape) > 1 and not isinstance(shape[0], int) for shape in shapes):
        return batches
    feeds: dict[str, Value] = {}
    for name in batches[0].feeds:
        arrays = [x for batch in batches if isinstance(x := batch.feeds.get(name), np.ndarray)]
        if [len(x) for x in arrays] != [batch.sample_count for batch in batches]:
            return batches
        if len({x.shape[1:] for x in arrays}) > 1 or sum(x.size for x in arrays) > _MAX_MERGED_ELEMENTS:
            return batches
        feeds[name] = np.concatenate(arrays)
    return [replace(batches[0], feeds=feeds, sample_count=sum(batch.sample_count for batch in batches))]
