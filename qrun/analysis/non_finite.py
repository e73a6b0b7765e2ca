"""Find the node at which a NaN or an infinity in a model's outputs originates."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from qrun.graph.dtypes import is_float
from qrun.graph.ir import Node, Value
from qrun.graph.liveness import compute_last_use
from qrun.runtime.input_validation import validate_feeds
from qrun.runtime.plan import Plan
from qrun.session import Session

type NonFiniteKind = Literal["NaN", "infinite"]

_SEGMENT_NODE_COUNT = 32
"""The nodes per plan. All of their results are in memory at once."""


@dataclass(frozen=True)
class NonFiniteOrigin:
    """`tensor` is the first non-finite tensor on the path to `output`, and `node` computes it.

    `node` and `op_type` are None if `tensor` is an input or a constant of the model.
    """

    output: str
    tensor: str
    kind: NonFiniteKind
    dtype: str
    node: str | None
    op_type: str | None

    def describe(self) -> str:
        """Return a sentence that names the output and the origin."""
        prefix = f"Output {self.output!r} is not finite."
        values = f"{self.kind} {self.dtype} values"
        if self.node is None:
            return f"{prefix} The input or constant {self.tensor!r} holds {values}."
        return (
            f"{prefix} The first tensor that is not finite is {self.tensor!r}: node {self.node!r} "
            f"({self.op_type}) produces {values}."
        )


@dataclass(frozen=True)
class _Source:
    """The origin of a tensor's non-finite values. `is_mask` marks infinities that a constant supplies."""

    tensor: str
    kind: NonFiniteKind
    dtype: str
    node: Node | None
    order: int
    is_mask: bool = False


def classify_non_finite(value: object) -> NonFiniteKind | None:
    """Return "NaN" if `value` is a float tensor with a NaN, "infinite" if with an infinity, else None."""
    if not isinstance(value, np.ndarray) or not is_float(value.dtype):
        return None
    with np.errstate(invalid="ignore"):
        if np.isfinite(value).all():
            return None
        return "NaN" if np.isnan(value).any() else "infinite"


def find_non_finite_origin(
    session: Session, feeds: Mapping[str, object], outputs: Mapping[str, object]
) -> NonFiniteOrigin | None:
    """Return the origin for the first of `outputs` that is not finite, or None if all are finite.

    `outputs` are results of `session` on `feeds`. The model runs again only if one is not finite. Non-finite
    values that do not reach that output, such as those of an attention mask before Softmax, are not an
    origin. A node with subgraphs is reported as a whole.
    """
    output_name = next((name for name, value in outputs.items() if classify_non_finite(value)), None)
    if output_name is None:
        return None
    feeds_by_name = validate_feeds(session.graph, feeds)
    constants = session.prepared.constants
    sources: dict[str, _Source | None] = {}

    def get_source(name: str) -> _Source | None:
        if name not in sources:
            value = feeds_by_name.get(name, constants.get(name))
            kind = classify_non_finite(value)
            is_mask = kind == "infinite" and name not in feeds_by_name
            sources[name] = kind and _Source(name, kind, _get_dtype_name(value), None, -1, is_mask)
        return sources[name]

    for order, (node, values) in enumerate(_iterate_node_results(session, feeds_by_name, output_name)):
        for name in filter(None, node.outputs):
            if (kind := classify_non_finite(values[name])) is None:
                sources[name] = None
                continue
            inherited = [source for source in map(get_source, node.reads) if source]
            if kind == "NaN":  # A mask holds no NaN, so this node made one from it.
                inherited = [source for source in inherited if not source.is_mask]
            is_mask = kind == "infinite" and node.op_type in ("Constant", "ConstantOfShape")
            local_source = _Source(name, kind, _get_dtype_name(values[name]), node, order, is_mask)
            sources[name] = min(inherited, key=lambda s: (s.is_mask, s.order), default=local_source)
    if (source := get_source(output_name)) is None:
        return None  # A random operator gave other values in the second run.
    original_node = source.node and (source.node.origins or (source.node,))[0]
    return NonFiniteOrigin(
        output=output_name,
        tensor=source.tensor,
        kind=source.kind,
        dtype=source.dtype,
        node=original_node.label if original_node else None,
        op_type=original_node.op_type if original_node else None,
    )


def _get_dtype_name(value: object) -> str:
    return np.asarray(value).dtype.name


def _iterate_node_results(
    session: Session, feeds: Mapping[str, Value], output_name: str
) -> Iterator[tuple[Node, Mapping[str, Value]]]:
    """Yield each node that `output_name` needs, in order, with a mapping that holds its results."""
    graph = session.prepared
    nodes: Sequence[Node] = graph.find_required_nodes([output_name], feeds)
    last_use = compute_last_use(nodes, [output_name])
    values = dict(feeds)
    stop = 0
    for segment in itertools.batched(nodes, _SEGMENT_NODE_COUNT, strict=False):
        result_names = [name for node in segment for name in node.outputs if name]
        values |= Plan(graph, set(values), result_names, session.options).run(values)
        yield from ((node, values) for node in segment)
        stop += len(segment)
        values = {name: value for name, value in values.items() if last_use.get(name, -1) >= stop}
