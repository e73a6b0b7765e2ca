"""Sort nodes topologically, and reject cycles and undefined tensors."""

import heapq
from collections.abc import Sequence

from qrun.errors import ModelError
from qrun.graph.ir import Graph, Node


def sort_nodes(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Return `nodes` with each after the producers of its inputs, in their original order where possible."""
    producer = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
    if all(producer.get(name, -1) < index for index, node in enumerate(nodes) for name in node.reads):
        return tuple(nodes)
    sources = [[producer[name] for name in node.reads if name in producer] for node in nodes]
    consumers: list[list[int]] = [[] for _ in nodes]
    for index, source_indices in enumerate(sources):
        for source in source_indices:
            consumers[source].append(index)
    in_degrees = [len(source_indices) for source_indices in sources]
    ready = [index for index, count in enumerate(in_degrees) if count == 0]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for consumer in consumers[index]:
            in_degrees[consumer] -= 1
            if in_degrees[consumer] == 0:
                heapq.heappush(ready, consumer)
    if len(order) < len(nodes):
        # Every unsorted node has an unsorted producer, so following producers reaches a cycle.
        index = next(index for index, count in enumerate(in_degrees) if count)
        seen = set()
        while index not in seen:
            seen.add(index)
            index = next(source for source in sources[index] if in_degrees[source])
        raise ModelError(
            f"the graph has a cycle: {nodes[index].describe()} depends on its own output.",
            "An ONNX graph is acyclic: express the feedback with Loop or Scan.",
        )
    return tuple(order)


def raise_if_undefined(graph: Graph) -> None:
    """Raise `ModelError` if the top-level `graph` uses a tensor that it does not define."""
    if not graph.captures:
        return
    name = graph.captures[0]
    usage = "the graph lists the output"
    while name in graph.consumers:
        node = graph.consumers[name][0]
        usage = f"{node.describe()} reads"
        if name in node.inputs:
            break
        graph = next(body for body in node.subgraphs.values() if name in body.captures)
    raise ModelError(
        f"{usage} {name!r}, which nothing produces.",
        "Add it as an input or initializer, or export the model again.",
    )
