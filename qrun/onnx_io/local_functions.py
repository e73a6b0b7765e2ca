"""Look up model-local functions, and rename their tensors when a call is inlined."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, defs

from qrun import limits
from qrun.errors import ModelError
from qrun.onnx_io.initializers import decode_text

type _FunctionKey = tuple[str, str, str]
"""The domain, name and overload that identify a function."""


def normalize_domain(domain: str) -> str:
    """Return `domain`, with the alias "ai.onnx" replaced by the default domain ""."""
    return "" if domain == "ai.onnx" else decode_text(domain)


@dataclass(frozen=True)
class Scope:
    """The context in which a node is converted. `depth` counts the enclosing subgraphs and function calls.

    Inside an inlined call, `prefix` is not empty and `names` maps every visible tensor name to its name in
    the resulting graph.
    """

    opsets: Mapping[str, int]
    depth: int = 0
    prefix: str = ""
    names: Mapping[str, str] = field(default_factory=dict)
    arguments: Mapping[str, object] = field(default_factory=dict)
    """The attributes of the call, merged over the function's defaults."""

    def resolve_names(self, names: Iterable[str]) -> tuple[str, ...]:
        """Return the name in the resulting graph for each of `names`. An empty name stays empty."""
        if not self.prefix:
            return tuple(map(decode_text, names))
        for name in names:
            if name and name not in self.names:
                raise ModelError(
                    f"the function called at {self.prefix[:-1]!r} reads {name!r}, which nothing produces.",
                    "A function cannot read its caller's tensors. Pass the tensor as an input.",
                )
        return tuple(name and self.names[name] for name in names)


class FunctionTable:
    """The local functions of a model. Construction rejects recursion and an excessive inlined node count."""

    def __init__(self, model: ModelProto) -> None:
        self._functions: dict[_FunctionKey, FunctionProto] = {}
        for function in model.functions:
            key = (normalize_domain(function.domain), decode_text(function.name), function.overload)
            if not key[0] and defs.has(key[1]):
                continue  # A function cannot override a standard operator.
            if self._functions.setdefault(key, function) != function:
                raise ModelError(
                    f"the model defines the function {key[1]!r} twice, differently.",
                    "Give each definition its own name or overload.",
                )
        self._inlined_node_counts: dict[_FunctionKey, int] = {}
        self._used_names: set[str] = set()
        if self._functions:
            limits.check_node_count(self._count_inlined_nodes(model.graph.node, ()))
            self._used_names.update(iterate_defined_names(model.graph))
            for node in _walk_nodes(model.graph.node):
                self._used_names.update(node.input)
                self._used_names.update(
                    name for body in _get_subgraphs(node) for name in iterate_defined_names(body)
                )

    def find_callee(self, node: NodeProto) -> FunctionProto | None:
        return self._functions.get(_get_callee_key(node)) if self._functions else None

    def make_unique_names(self, prefix: str, names: Iterable[str]) -> dict[str, str]:
        """Map each of `names` to a name that starts with `prefix` and is unique in the model."""
        unique_names = {}
        for name in names:
            stem = unique_name = prefix + decode_text(name)
            while unique_name in self._used_names:
                unique_name = f"{stem}_{len(self._used_names)}"
                stem += "_"
            self._used_names.add(unique_name)
            unique_names[name] = unique_name
        return unique_names

    def _count_inlined_nodes(self, nodes: Iterable[NodeProto], callers: tuple[_FunctionKey, ...]) -> int:
        """Return the node count of `nodes` after inlining. `callers` is the current call stack."""
        limits.check_nesting(len(callers))
        node_count = 0
        for node in _walk_nodes(nodes):
            key = _get_callee_key(node)
            if key in callers:
                raise ModelError(
                    f"the function {key[1]!r} calls itself, and ONNX allows no recursion.",
                    "Express the repetition with Loop or Scan.",
                )
            if key in self._functions and key not in self._inlined_node_counts:
                self._inlined_node_counts[key] = self._count_inlined_nodes(
                    self._functions[key].node, (*callers, key)
                )
            node_count += 1 + self._inlined_node_counts.get(key, 0)
        return node_count


def iterate_defined_names(graph: GraphProto) -> Iterator[str]:
    """Yield the names of the inputs, initializers and node outputs of `graph`, excluding its subgraphs."""
    yield from (info.name for info in graph.input)
    yield from (tensor.name for tensor in graph.initializer)
    yield from (sparse.values.name for sparse in graph.sparse_initializer)
    yield from (name for node in graph.node for name in node.output if name)


def _get_callee_key(node: NodeProto) -> _FunctionKey:
    return normalize_domain(node.domain), decode_text(node.op_type), node.overload


def _get_subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _walk_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield `nodes` and the nodes of their subgraphs at any depth."""
    for node in nodes:
        yield node
        for body in _get_subgraphs(node):
            yield from _walk_nodes(body.node)
