"""Summary statistics and top-k classes of a model's outputs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from qrun.graph.ir import Value
from qrun.numerics.tensor_like import Array

_PART_SIZE = 1 << 15


@dataclass(frozen=True)
class RankedClass:
    """One of the top-k classes: its index, score and label."""

    index: int
    value: np.generic
    label: str | None


@dataclass(frozen=True)
class OutputSummary:
    """The summary of one tensor. Statistics cover the finite values; `top` has the top-k classes per row.

    An element of a sequence is named `name[index]`. An empty sequence or optional has no `values`. A map
    is summarized as the vector of its values, and `keys` has the key of each.
    """

    name: str
    dtype: np.dtype | None = None
    shape: tuple[int, ...] | None = None
    min: np.generic | None = None
    max: np.generic | None = None
    mean: float | None = None
    std: float | None = None
    not_finite: int = 0
    top: list[list[RankedClass]] | None = None
    values: Array | None = None
    keys: list[int | str] | None = None


def summarize_outputs(
    outputs: Mapping[str, Value],
    top_k: int | None,
    labels: Mapping[int, str] | None,
    warn: Callable[[str], None],
) -> list[OutputSummary]:
    """Return a summary of each tensor in `outputs`, with ranked classes unless `top_k` is None."""
    summaries = [output for name, value in outputs.items() for output in _summarize_value(name, value)]
    if top_k is None:
        return summaries
    from qrun.tensor_io.labels import align_labels

    scores = [reshape_to_class_scores(output.values) for output in summaries]
    class_counts = {rows.shape[1] for rows in scores if rows is not None}
    labels_by_class_count = align_labels(labels, class_counts, warn) if labels else {}

    def get_labels(output: OutputSummary, class_count: int) -> Mapping[int, str]:
        key_labels = {index: str(key) for index, key in enumerate(output.keys or ()) if key != index}
        return labels_by_class_count.get(class_count, key_labels)

    return [
        output
        if rows is None
        else replace(output, top=_rank_classes(rows, top_k, get_labels(output, rows.shape[1])))
        for output, rows in zip(summaries, scores, strict=True)
    ]


def _summarize_value(name: str, value: object) -> Iterator[OutputSummary]:
    if isinstance(value, np.ndarray):
        yield _summarize_tensor(name, value)
    elif not value:
        yield OutputSummary(name)
    elif isinstance(value, dict) and all(getattr(item, "shape", None) == () for item in value.values()):
        yield replace(_summarize_tensor(name, np.stack(list(value.values()))), keys=list(value))
    elif isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _summarize_value(f"{name}[{key}]", item)
    else:
        raise TypeError(f"cannot summarize {name!r}: it has type {type(value).__name__}")


def _summarize_tensor(name: str, values: Array) -> OutputSummary:
    summary = OutputSummary(name=name, dtype=values.dtype, shape=values.shape, values=values)
    if values.dtype.kind in "Oc":
        return summary
    is_finite = np.isfinite(values)
    finite = values if is_finite.all() else values[is_finite]
    summary = replace(summary, not_finite=values.size - finite.size)
    if not finite.size:
        return summary
    # Widening one part at a time keeps the temporaries in the cache.
    parts = np.array_split(finite.ravel(), -(-finite.size // _PART_SIZE))
    with np.errstate(all="ignore"):
        mean = sum(part.astype(np.float64).sum() for part in parts) / finite.size
        variance = sum(np.square(part.astype(np.float64) - mean).sum() for part in parts) / finite.size
        return replace(summary, min=finite.min(), max=finite.max(), mean=mean, std=np.sqrt(variance))


def reshape_to_class_scores(values: Array | None) -> Array | None:
    """Return `values` as [rows, classes], or None if it is empty or has no ordering.

    The class axis is the last one with a size above 1, as in [1, 1000, 1, 1].
    """
    if values is None or values.dtype.kind in "Oc" or not values.size:
        return None
    class_count = next(
        (size for size in values.shape[:0:-1] if size > 1), values.size if values.ndim < 2 else 1
    )
    return values.reshape(-1, class_count)


def _rank_classes(rows: Array, top_k: int, labels: Mapping[int, str]) -> list[list[RankedClass]]:
    """Return the `top_k` classes of each row. Ties go to the lower index, as in ArgMax; NaN ranks last."""
    orders = (np.argsort(-row.astype(np.float64), kind="stable")[:top_k].tolist() for row in rows)
    return [
        [RankedClass(index, row[index], labels.get(index)) for index in order]
        for row, order in zip(rows, orders, strict=True)
    ]
