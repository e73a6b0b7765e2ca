"""Measure the MACs and the memory of each node in one observed run."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from qrun.analysis.mac_count import count_macs
from qrun.graph.dtypes import get_bit_width
from qrun.graph.ir import Graph, Node, Value
from qrun.numerics.tensor_like import Array, TensorLike
from qrun.runtime.plan import ExecutionOptions, Plan
from qrun.runtime.step import Step
from qrun.session import Session


@dataclass(frozen=True)
class NodeCost:
    """The cost of one node. For a node with subgraphs, `macs` counts those executed inside them.

    `weights` maps each constant operand to its size in bytes. `output` is the type of the first output.
    """

    macs: int
    weights: Mapping[str, int]
    output_bytes: int
    output: str


def measure_node_costs(session: Session, feeds: Mapping[str, object]) -> tuple[dict[Node, NodeCost], int]:
    """Return the cost of each prepared node that runs, and the peak bytes of live inputs and results."""
    costs: dict[Node, NodeCost] = {}
    sizes = {name: count_stored_bytes([value]) for name, value in feeds.items()}
    first_use = dict.fromkeys(sizes, 0)
    last_use = dict.fromkeys(sizes, 0)
    counter = _MacCounter(session.options)

    def record_node(node: Node, values: Mapping[str, TensorLike]) -> None:
        results = {name: values[name] for name in node.outputs if name}
        weights = {name: count_stored_bytes([values[name]]) for name in node.reads if name not in sizes}
        for name, value in results.items():
            sizes[name] = count_stored_bytes([value])
            first_use[name] = len(costs)
        last_use.update((name, len(costs)) for name in (*node.reads, *results) if name in sizes)
        first_output = next(iter(results.values()))
        output_type = (
            f"{first_output.dtype}{list(first_output.shape)}" if hasattr(first_output, "dtype") else ""
        )
        costs[node] = NodeCost(
            macs=counter.count_node_macs(node, values),
            weights=weights,
            output_bytes=count_stored_bytes(results.values()),
            output=output_type,
        )

    outputs = session.run(feeds, observer=record_node)
    live_byte_deltas = [0] * (len(costs) + 2)
    for name, size in sizes.items():
        live_byte_deltas[first_use[name]] += size
        live_byte_deltas[(len(costs) if name in outputs else last_use[name]) + 1] -= size
    return costs, max(itertools.accumulate(live_byte_deltas))


def count_stored_bytes(values: Iterable[object]) -> int:
    """Return the total size of `values` in bytes, with sub-byte dtypes packed as in a file or device."""
    byte_count = 0
    for value in values:
        if isinstance(value, list):
            byte_count += count_stored_bytes(value)
        elif hasattr(value, "dtype") and hasattr(value, "size"):  # A NumPy array or a traced tensor.
            byte_count += -(-value.size * get_bit_width(value.dtype) // 8)
    return byte_count


def collect_constants(graph: Graph) -> list[Array]:
    """Return the constants of `graph` and of its subgraphs at any depth."""
    bodies = (body for node in graph.walk_nodes() for body in node.subgraphs.values())
    return [value for scope in (graph, *bodies) for value in scope.constants.values()]


class _MacCounter:
    """Counts MACs, including those in subgraphs.

    An observer is not called inside subgraphs, so their node is run again with observed bodies.
    """

    def __init__(self, options: ExecutionOptions) -> None:
        self._options = options
        self._plans: dict[Graph, Plan] = {}

    def count_node_macs(self, node: Node, values: Mapping[str, TensorLike]) -> int:
        if not node.subgraphs:
            return count_macs(node, values)
        mac_total = [0]
        # Tracing a loop's body again for each iteration would take longer than running it.
        run_body = functools.partial(
            self._run_subgraph,
            self._options if node.op_type == "If" else ExecutionOptions("numpy"),
            mac_total,
        )
        bodies = {name: functools.partial(run_body, body) for name, body in node.subgraphs.items()}
        Step(node, bodies).run(values)
        return mac_total[0]

    def _run_subgraph(
        self,
        options: ExecutionOptions,
        mac_total: list[int],
        body: Graph,
        scope: Mapping[str, Value],
        *inputs: Value,
    ) -> list[Value]:
        """Run `body`, add its MACs to `mac_total[0]` and return its outputs."""

        def record_node(node: Node, values: Mapping[str, TensorLike]) -> None:
            mac_total[0] += self.count_node_macs(node, values)

        feeds = {name: scope[name] for name in body.captures}
        feeds.update((info.name, value) for info, value in zip(body.inputs, inputs, strict=False))
        output_names = [info.name for info in body.outputs]
        if body not in self._plans:
            self._plans[body] = Plan(body, feeds, output_names, options)
        results = self._plans[body].run(feeds, observer=record_node)
        return [results[name] for name in output_names]
