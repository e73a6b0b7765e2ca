"""One execution of a graph or a subgraph, whose tensors are computed on demand."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Never

from qrun.analysis.adaptive_runner import run_adaptively
from qrun.graph.ir import Graph, Node
from qrun.passes.constant_folding import find_varying_tensors
from qrun.passes.outer_quantizers import import_outer_quantizers
from qrun.runtime.plan import ExecutionOptions
from qrun.runtime.step import Step


class _SubgraphCalledError(Exception):
    """Stops a control flow operator at its first call of a subgraph."""

    def __init__(self, attribute: str, inputs: tuple[Any, ...]) -> None:
        super().__init__(attribute)
        self.attribute = attribute
        self.inputs = inputs


@dataclass(frozen=True, eq=False)
class Scope:
    """`prepared` is `original` after the passes. `feeds` holds its inputs and the tensors it captures."""

    original: Graph
    prepared: Graph
    feeds: Mapping[str, Any]
    options: ExecutionOptions
    is_subgraph: bool = False

    @cached_property
    def live_nodes(self) -> list[Node]:
        return self.prepared.find_required_nodes(info.name for info in self.prepared.outputs)

    @cached_property
    def varying_names(self) -> set[str]:
        return find_varying_tensors(self.prepared)

    def compute_tensors(self, names: Iterable[str]) -> dict[str, Any]:
        """Return the constants, the feeds, and those of `names` that the graph computes."""
        computed_names = [name for name in dict.fromkeys(names) if name in self.prepared.producers]
        computed = {}
        if computed_names:
            computed = run_adaptively(self.prepared, self.feeds, computed_names, self.options)
        return {**self.prepared.constants, **self.feeds, **computed}

    def get_subgraphs(self, node: Node) -> dict[str, tuple[Graph, Graph]]:
        """Return the original and the prepared form of each subgraph of the prepared `node`, by attribute."""
        source = self.original.producers[next(filter(None, node.outputs))]
        originals = {key: import_outer_quantizers(x, self.original) for key, x in source.subgraphs.items()}
        return {
            key: (body, body if node is source else node.subgraphs[key]) for key, body in originals.items()
        }

    def enter_subgraph(self, node: Node, values: Mapping[str, Any]) -> tuple[str, Scope] | None:
        """Return the attribute and the scope of the first subgraph call of `node`, or None if it makes none.

        `values` holds the inputs of `node`, and the captures of `get_subgraphs`.
        """

        def make_interceptor(attribute: str) -> Any:
            def intercept_call(outer_values: Mapping[str, Any], *inputs: Any) -> Never:
                raise _SubgraphCalledError(attribute, inputs)

            return intercept_call

        try:
            Step(node, {attribute: make_interceptor(attribute) for attribute in node.subgraphs}).run(values)
        except _SubgraphCalledError as call:
            original, prepared = self.get_subgraphs(node)[call.attribute]
            feeds = {name: values[name] for name in prepared.captures}
            feeds |= {info.name: value for info, value in zip(prepared.inputs, call.inputs, strict=False)}
            return call.attribute, Scope(original, prepared, feeds, self.options, is_subgraph=True)
        return None
