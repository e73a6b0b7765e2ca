"""Profile a model's time, MACs and memory, attributed to the nodes of the original graph."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from qrun.analysis.float_layers import FloatLayerFinding, find_float_layers
from qrun.analysis.profiling.latency import Latency, get_cpu_name, summarize_latency
from qrun.analysis.profiling.node_cost import (
    NodeCost,
    collect_constants,
    count_stored_bytes,
    measure_node_costs,
)
from qrun.analysis.profiling.scopes import ScopeProfile, aggregate_by_scope
from qrun.analysis.profiling.timed_runs import get_source_nodes, time_runs
from qrun.errors import InputError
from qrun.graph.ir import Graph, Node
from qrun.graph.op_traits import get_input_names
from qrun.kernels.registry import find_kernel
from qrun.passes.quantized_layer import QuantizedLayer, describe_layers
from qrun.runtime.step import StepTiming
from qrun.session import Session


@dataclass
class NodeProfile:
    """One node of the original graph. A step's time is attributed only to its main node, so times add up.

    `status` is "timed" for such a main node, and "fused" for a node that runs only inside `fused_into`.
    A "folded" node is computed before the run or only aliases memory. No output needs an "unused" node.
    `fallback_reason` says why the native backend runs the node on NumPy.
    """

    name: str
    op_type: str
    status: Literal["timed", "fused", "folded", "unused"] = "unused"
    runs_as: str | None = None
    backend: str | None = None
    time_ms: float = 0.0
    share: float = 0.0
    macs: int = 0
    gmacs_per_second: float | None = None
    weight_bytes: int = 0
    output_bytes: int = 0
    output: str = ""
    steps: int = 0
    fused: list[str] = field(default_factory=list)
    fused_into: str | None = None
    outside_promise: bool = False
    fallback_reason: str | None = None
    weights: Mapping[str, int] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class OperatorProfile:
    op_type: str
    nodes: int
    timed_nodes: int
    time_ms: float
    share: float
    macs: int
    gmacs_per_second: float | None
    weight_bytes: int
    output_bytes: int


@dataclass(frozen=True)
class TraceEvent:
    """One step of the fastest timed run. `start_ns` is relative to the start of that run."""

    node: NodeProfile
    backend: str
    start_ns: int
    elapsed_ns: int


@dataclass(frozen=True)
class Profile:
    """`time_ms` is the median of uninstrumented runs; `node_time_ms` sums the nodes' instrumented times."""

    cpu: str
    backend: str
    threads: int
    arithmetic: str
    inputs: dict[str, list[int]]
    repeats: int
    warmup: int
    time_ms: float
    min_ms: float
    max_ms: float
    latency: Latency
    node_time_ms: float
    macs: int
    gmacs_per_second: float | None
    weight_bytes: int
    peak_activation_bytes: int
    operators: list[OperatorProfile]
    scopes: list[ScopeProfile]
    nodes: list[NodeProfile]
    float_layers: list[FloatLayerFinding]
    spans: list[TraceEvent] = field(repr=False)


def profile_session(
    session: Session,
    feeds: Mapping[str, object],
    repeats: int | None = None,
    warmup: int = 2,
    on_progress: Callable[[int, int], None] = lambda completed, total: None,
    duration_seconds: float | None = None,
) -> Profile:
    """Profile `session` on `feeds`, for `repeats` runs or `duration_seconds`. The default suits the model."""
    if (repeats is not None and repeats < 1) or warmup < 0:
        raise InputError(
            f"repeats is {repeats} and warmup is {warmup}.", "Pass repeats >= 1 and warmup >= 0."
        )
    if duration_seconds is not None and repeats is not None:
        raise InputError("--repeats and --duration both set the number of runs.", "Remove one of them.")
    if duration_seconds is not None and not 0 < duration_seconds < math.inf:
        raise InputError(f"--duration is {duration_seconds}.", "Pass a positive number of seconds.")
    graph = session.graph
    rows = {node: NodeProfile(node.label, node.op_type) for node in graph.nodes}
    for node in graph.find_required_nodes(info.name for info in graph.outputs):
        rows[node].status = "folded"
    for node, row in rows.items():
        row.outside_promise = _is_outside_determinism_guarantee(node)
    for index in range(warmup):
        session.run(feeds, timings=[] if index % 2 else None)
    runs = time_runs(session, feeds, repeats, duration_seconds, on_progress)
    samples_ms = [elapsed_ns / 1e6 for elapsed_ns in runs.run_times_ns]
    costs, peak_activation_bytes = measure_node_costs(session, feeds)
    _record_costs(graph, rows, costs)
    spans = _record_steps(graph, rows, runs.fastest_timings)
    for node, node_times_ns in runs.times_ns_by_node.items():
        rows[node].time_ms = (
            statistics.median(node_times_ns + [0] * (runs.instrumented_count - len(node_times_ns))) / 1e6
        )
    node_time_ms = sum(row.time_ms for row in rows.values())
    for row in rows.values():
        row.share = row.time_ms / node_time_ms if node_time_ms else 0.0
        row.gmacs_per_second = _compute_gmacs_per_second(row.macs, row.time_ms)
    time_ms = statistics.median(samples_ms)
    macs = sum(row.macs for row in rows.values())
    return Profile(
        cpu=get_cpu_name(),
        backend=session.options.backend,
        threads=session.options.threads,
        arithmetic=session.arithmetic,
        inputs={name: list(value.shape) for name, value in feeds.items() if hasattr(value, "shape")},
        repeats=len(samples_ms),
        warmup=warmup,
        time_ms=time_ms,
        min_ms=min(samples_ms),
        max_ms=max(samples_ms),
        latency=summarize_latency(samples_ms, runs.cpu_time_ns / 1e6 / len(samples_ms), runs.waiting_share),
        node_time_ms=node_time_ms,
        macs=macs,
        gmacs_per_second=_compute_gmacs_per_second(macs, time_ms),
        weight_bytes=count_stored_bytes(collect_constants(graph)),
        peak_activation_bytes=peak_activation_bytes,
        operators=_aggregate_by_operator(list(rows.values())),
        scopes=aggregate_by_scope(rows.values()),
        nodes=list(rows.values()),
        float_layers=find_float_layers(graph, session.arithmetic),
        spans=spans,
    )


def _is_outside_determinism_guarantee(node: Node) -> bool:
    """Return whether `node`, or a node in its subgraphs, can give different bits on another machine."""
    subgraph_nodes = (member for body in node.subgraphs.values() for member in body.walk_nodes())
    return any(kernel and not kernel.exact for kernel in map(find_kernel, (node, *subgraph_nodes)))


def _record_costs(graph: Graph, rows: Mapping[Node, NodeProfile], costs: Mapping[Node, NodeCost]) -> None:
    """Copy each prepared node's cost to the row of its main source node."""
    layers = describe_layers(graph)
    for prepared_node, cost in costs.items():
        source_node = get_source_nodes(graph, prepared_node)[0]
        row = rows[source_node]
        weights = dict(cost.weights)
        layer = layers.get(source_node)
        (weight_name,) = get_input_names(prepared_node, "w")
        if prepared_node.origins and isinstance(layer, QuantizedLayer) and weight_name in weights:
            # Lowering widens narrower weights to one byte each.
            weights[weight_name] = -(-weights[weight_name] * min(layer.weights.bit_width, 8) // 8)
        # A float node with another consumer runs in addition to its lowered form. Count its MACs once.
        if row.runs_as is None or prepared_node.origins:
            row.runs_as = prepared_node.op_type
            row.macs = cost.macs
            row.output = cost.output
            row.weights = weights
            row.weight_bytes = sum(weights.values())
            row.output_bytes = cost.output_bytes


def _record_steps(
    graph: Graph, rows: Mapping[Node, NodeProfile], timings: Sequence[StepTiming]
) -> list[TraceEvent]:
    """Set the status, backend and fusion fields of `rows` from `timings`, and return the trace events."""
    events = []
    fused_by_main_node: dict[Node, dict[Node, None]] = defaultdict(dict)
    for timing in timings:
        main_node, *fused_nodes = dict.fromkeys(
            node for member in timing.nodes for node in get_source_nodes(graph, member)
        )
        row = rows[main_node]
        row.status = "timed"
        row.steps += 1
        row.backend = timing.backend if row.backend in (None, timing.backend) else "both"
        row.fallback_reason = row.fallback_reason or timing.fallback_reason
        fused_by_main_node[main_node].update(dict.fromkeys(fused_nodes))
        events.append(
            TraceEvent(row, timing.backend, timing.start_ns - timings[0].start_ns, timing.elapsed_ns)
        )
    for main_node, members in fused_by_main_node.items():
        rows[main_node].fused = [node.label for node in members]
        for row in (rows[node] for node in members):
            if row.status not in ("timed", "fused"):
                row.status = "fused"
                row.fused_into = main_node.label
                row.backend = rows[main_node].backend
    return events


def _aggregate_by_operator(nodes: Sequence[NodeProfile]) -> list[OperatorProfile]:
    """Return the totals of each operator type, the slowest first."""
    groups = defaultdict(list)
    for node in nodes:
        groups[node.op_type].append(node)
    operators = []
    for op_type, group in groups.items():
        time_ms = sum(node.time_ms for node in group)
        macs = sum(node.macs for node in group)
        # Keying by name counts shared weights once.
        weights = {name: size for node in group for name, size in node.weights.items()}
        timed = [node for node in group if node.status == "timed"]
        operators.append(
            OperatorProfile(
                op_type=op_type,
                nodes=len(group),
                timed_nodes=len(timed),
                time_ms=time_ms,
                share=sum(node.share for node in group),
                macs=macs,
                gmacs_per_second=_compute_gmacs_per_second(sum(node.macs for node in timed), time_ms),
                weight_bytes=sum(weights.values()),
                output_bytes=sum(node.output_bytes for node in group),
            )
        )
    return sorted(operators, key=lambda operator: (-operator.time_ms, -operator.nodes))


def _compute_gmacs_per_second(macs: int, time_ms: float) -> float | None:
    return macs / time_ms / 1e6 if macs and time_ms else None
