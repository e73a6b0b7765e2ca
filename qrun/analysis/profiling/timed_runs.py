"""Run a session repeatedly, and record the time of each run and of each step."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from qrun.graph.ir import Graph, Node
from qrun.runtime.step import StepTiming
from qrun.session import Session

# By default, the repeat count is the largest in this range that fits the time budget.
_DEFAULT_REPEATS = 20
_MIN_REPEATS = 3  # The smallest count at which the median rejects an outlier.
_TIME_BUDGET_NS = 2_000_000_000
_MAX_INSTRUMENTED_RUNS = 200
"""More runs would hardly move a node's median, and would take memory in proportion to the node count."""
_MIN_WAITING_WINDOW_NS = 250_000_000
"""Windows counts CPU time in ticks of 16 ms, so a shorter window cannot show that a thread waited."""


@dataclass
class TimedRuns:
    """`run_times_ns` and `cpu_time_ns` cover the uninstrumented runs, and the other times the rest.

    `waiting_share` is the fraction of the wall time in which the calling thread had no CPU.
    """

    run_times_ns: list[int] = field(default_factory=list)
    cpu_time_ns: int = 0
    waiting_share: float = 0.0
    instrumented_count: int = 0
    times_ns_by_node: dict[Node, list[int]] = field(default_factory=lambda: defaultdict(list))
    fastest_timings: list[StepTiming] = field(default_factory=list)

    def add_step_timings(self, graph: Graph, timings: list[StepTiming]) -> None:
        elapsed_ns_by_node: dict[Node, int] = defaultdict(int)
        for timing in timings:
            elapsed_ns_by_node[get_source_nodes(graph, timing.nodes[0])[0]] += timing.elapsed_ns
        for node, elapsed_ns in elapsed_ns_by_node.items():
            self.times_ns_by_node[node].append(elapsed_ns)
        fastest_ns = sum(timing.elapsed_ns for timing in self.fastest_timings)
        if not self.instrumented_count or sum(elapsed_ns_by_node.values()) < fastest_ns:
            self.fastest_timings = timings
        self.instrumented_count += 1


def time_runs(
    session: Session,
    feeds: Mapping[str, object],
    repeats: int | None,
    duration_seconds: float | None,
    on_progress: Callable[[int, int], None],
) -> TimedRuns:
    """Run `repeats` times, for `duration_seconds`, or without either a default number of times.

    Per-step timers add overhead, so runs without and with them alternate.
    """
    runs = TimedRuns()
    first_start_ns = time.perf_counter_ns()
    first_thread_time_ns = time.thread_time_ns()
    completed = 0
    total = 1
    while completed < total:
        cpu_start_ns = time.process_time_ns()
        start_ns = time.perf_counter_ns()
        session.run(feeds)
        runs.run_times_ns.append(max(1, time.perf_counter_ns() - start_ns))
        runs.cpu_time_ns += time.process_time_ns() - cpu_start_ns
        if runs.instrumented_count < _MAX_INSTRUMENTED_RUNS:
            timings: list[StepTiming] = []
            session.run(feeds, timings=timings)
            runs.add_step_timings(session.graph, timings)
        completed = len(runs.run_times_ns)
        if duration_seconds is not None:
            is_over = time.perf_counter_ns() - first_start_ns >= duration_seconds * 1e9
            total = max(_MIN_REPEATS, completed + (not is_over))
            on_progress(int((time.perf_counter_ns() - first_start_ns) / 1e9), max(1, round(duration_seconds)))
        else:
            total = repeats or _count_default_repeats(min(runs.run_times_ns))
            on_progress(completed, total)
    if (wall_time_ns := time.perf_counter_ns() - first_start_ns) >= _MIN_WAITING_WINDOW_NS:
        runs.waiting_share = max(0.0, 1 - (time.thread_time_ns() - first_thread_time_ns) / wall_time_ns)
    return runs


def _count_default_repeats(run_time_ns: int) -> int:
    return min(max(_TIME_BUDGET_NS // (2 * run_time_ns), _MIN_REPEATS), _DEFAULT_REPEATS)


def get_source_nodes(graph: Graph, prepared_node: Node) -> list[Node]:
    """Return the nodes of the original `graph` that `prepared_node` replaces, the main node first."""
    return [
        graph.producers[next(filter(None, node.outputs))]
        for node in prepared_node.origins or (prepared_node,)
    ]
