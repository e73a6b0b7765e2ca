"""Find which tensors of a graph depend on an unsupported node."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from qrun.errors import ModelError
from qrun.graph.ir import Graph, Node
from qrun.kernels.registry import find_kernel
from qrun.passes.graph_cache import cache_per_graph

_MAX_SUGGESTED_OUTPUTS = 4


def has_kernel(node: Node) -> bool:
    return find_kernel(node) is not None


def find_computable_outputs(graph: Graph, is_supported: Callable[[Node], bool] = has_kernel) -> list[str]:
    """Return the outputs of `graph` that depend only on nodes that `is_supported` accepts."""
    uncomputable_names: set[str] = set()
    for node in graph.nodes:
        if not (uncomputable_names.isdisjoint(node.reads) and all(map(is_supported, _walk_nodes([node])))):
            uncomputable_names.update(node.outputs)
    return [info.name for info in graph.outputs if info.name not in uncomputable_names]


def require_supported_operators(graph: Graph, output_names: Iterable[str]) -> None:
    """Raise a ModelError that lists every unsupported operator that `output_names` depend on, if any."""
    if _has_all_kernels(graph):
        return
    counts = Counter(
        (node.op_type, node.domain or "ai.onnx", node.opset)
        for node in _walk_nodes(graph.find_required_nodes(output_names))
        if not has_kernel(node)
    )
    if not counts:
        return
    operators = ", ".join(
        f"{op_type} ({domain} {opset}, {count}x)" for (op_type, domain, opset), count in counts.items()
    )
    remedy = "Export it with the operators that docs/operators.md lists, or define these as functions."
    if computable_names := find_computable_outputs(graph):
        examples = ", ".join(map(repr, computable_names[:_MAX_SUGGESTED_OUTPUTS]))
        remedy += f" Or request only outputs that do not need them, such as {examples}."
    raise ModelError(f"the model has unsupported operators: {operators}.", remedy)


@cache_per_graph
def _has_all_kernels(graph: Graph) -> bool:
    """Return whether every node has a kernel, which is quicker to check than which nodes are required."""
    return all(map(has_kernel, _walk_nodes(graph.nodes)))


def _walk_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yield `nodes`, and the nodes that the outputs of their subgraphs depend on, at any depth."""
    for node in nodes:
        yield node
        for body in node.subgraphs.values():
            yield from _walk_nodes(body.find_required_nodes(info.name for info in body.outputs))
