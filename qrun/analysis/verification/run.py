"""Run a model over samples, and summarize, check, time and save its outputs."""

import functools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from qrun.analysis.inputs.samples import Sample
from qrun.analysis.verification.arithmetic_hints import ArithmeticHint, rank_arithmetics
from qrun.analysis.verification.checks import (
    check_computed_tensors,
    get_container_kind,
    have_all_passed,
)
from qrun.analysis.verification.coverage import Coverage
from qrun.analysis.verification.output_summary import OutputSummary, summarize_outputs
from qrun.analysis.verification.tensor_check import Check
from qrun.analysis.verification.tiered_runner import TieredRunner
from qrun.analysis.verification.tolerances import CheckTolerance
from qrun.graph.ir import Value, ValueInfo
from qrun.runtime.step import StepTiming
from qrun.session import Session

if TYPE_CHECKING:
    from qrun.analysis.non_finite import NonFiniteOrigin
    from qrun.analysis.verification.expected_outputs import ExpectedOutputs

SaveCallback = Callable[[Mapping[str, Value], Mapping[str, Value]], None]
"""A callback that saves the inputs and outputs of one sample."""

# `measure_timings` stops at the first of these limits.
_MAX_TIMED_RUNS = 25
_TIMING_BUDGET_NS = 1_000_000_000


@dataclass(frozen=True)
class SampleResult:
    name: str
    inputs: list[ValueInfo]
    outputs: list[OutputSummary]
    checks: list[Check]


@dataclass(frozen=True)
class StepTime:
    nodes: list[str]
    op_type: str
    backend: str
    elapsed_ms: float


@dataclass(frozen=True)
class Timings:
    """The first run includes planning and compilation; `run_ms` and each step's time are medians."""

    load_ms: float
    first_run_ms: float
    run_ms: float
    steps: list[StepTime]


@dataclass
class SampleRunner:
    """Runs samples one at a time without retaining their results.

    `failed` and `coverage` are complete after the last sample. `non_finite_origin` is that of the first
    sample with a NaN or an infinity in its outputs. With `is_tiered`, a small model starts on NumPy.
    """

    session: Session
    outputs: Sequence[str]
    warn: Callable[[str], None]
    top_k: int | None = None
    labels: Mapping[int, str] | None = None
    expectations: ExpectedOutputs | None = None
    tolerance: CheckTolerance = CheckTolerance()
    is_tiered: bool = False
    failed: int = 0
    non_finite_origin: NonFiniteOrigin | None = None
    coverage: Coverage = field(init=False)
    _times_ns: list[int] = field(default_factory=list)
    _first_failure: tuple[Mapping[str, Value], Mapping[str, Value], list[Check]] | None = None

    def __post_init__(self) -> None:
        self.coverage = Coverage(len(self.outputs), list(self.outputs))

    def run_samples(
        self, samples: Iterator[Sample], save: SaveCallback | None = None
    ) -> Iterator[SampleResult]:
        """Run each sample, check it against `expectations`, pass it to `save` and yield its result."""
        output_names = set(self.outputs)
        runner = TieredRunner(self.session) if self.is_tiered else self.session
        for index, sample in enumerate(samples):
            expected_names = self.expectations.get_names(index) if self.expectations else ()
            start_ns = time.perf_counter_ns()
            values = runner.run(sample.feeds, list(dict.fromkeys((*self.outputs, *expected_names))))
            self._times_ns.append(time.perf_counter_ns() - start_ns)
            expected = self.expectations.load_values(index, values) if self.expectations else {}
            compared, checks = check_computed_tensors(
                self.session.graph, output_names, values, expected, self.tolerance
            )
            self.coverage.add_sample(output_names, dict.fromkeys(compared), checks)
            if not have_all_passed(checks):
                self.failed += 1
                self._first_failure = self._first_failure or (sample.feeds, expected, checks)
            outputs = {name: values[name] for name in self.outputs}
            if save:
                save(sample.feeds, outputs)
            inputs = [_create_value_info(name, value) for name, value in sample.feeds.items()]
            summaries = summarize_outputs(outputs, self.top_k, self.labels, self.warn)
            if self.non_finite_origin is None and any(summary.not_finite for summary in summaries):
                self._explain_non_finite_output(sample, outputs)
            yield SampleResult(name=sample.name, inputs=inputs, outputs=summaries, checks=checks)

    @functools.cached_property
    def arithmetic_hint(self) -> ArithmeticHint:
        """Return how the other arithmetics do on the first failed sample. Read it after the last sample."""
        if self._first_failure is None:
            return ArithmeticHint()
        feeds, expected, checks = self._first_failure
        graph = self.session.graph

        def run_checks(candidate: Session) -> list[Check]:
            actual = candidate.run(feeds, list(expected))
            return check_computed_tensors(graph, self.outputs, actual, expected, self.tolerance)[1]

        return rank_arithmetics(self.session, checks, run_checks)

    def _explain_non_finite_output(self, sample: Sample, outputs: Mapping[str, Value]) -> None:
        from qrun.analysis.non_finite import find_non_finite_origin

        self.non_finite_origin = find_non_finite_origin(self.session, sample.feeds, outputs)
        if self.non_finite_origin is not None:
            self.warn(self.non_finite_origin.describe())

    def measure_timings(self, sample: Sample, load_ns: int) -> Timings:
        """Return the timings, after running `sample` repeatedly, with and without per-step timers."""
        later_times_ns = self._times_ns[1:]
        timings_by_step: dict[tuple[object, int], list[StepTiming]] = defaultdict(list)
        deadline_ns = time.perf_counter_ns() + _TIMING_BUDGET_NS
        for _ in range(_MAX_TIMED_RUNS):
            steps: list[StepTiming] = []
            self.session.run(sample.feeds, self.outputs, timings=steps)
            occurrences: Counter[object] = Counter()  # A node may take several steps.
            for step in steps:
                occurrences[step.nodes] += 1
                timings_by_step[step.nodes, occurrences[step.nodes]].append(step)
            start_ns = time.perf_counter_ns()
            self.session.run(sample.feeds, self.outputs)
            later_times_ns.append(time.perf_counter_ns() - start_ns)
            if time.perf_counter_ns() > deadline_ns:
                break
        return Timings(
            load_ms=load_ns / 1e6,
            first_run_ms=self._times_ns[0] / 1e6,
            run_ms=float(np.median(later_times_ns)) / 1e6,
            steps=list(map(_summarize_step_timings, timings_by_step.values())),
        )


def _create_value_info(name: str, value: Value) -> ValueInfo:
    if isinstance(value, np.ndarray):
        return ValueInfo(name, value.dtype, value.shape)
    return ValueInfo(name, kind=get_container_kind(value))


def _summarize_step_timings(timings: Sequence[StepTiming]) -> StepTime:
    step = timings[0]
    nodes = [origin for node in step.nodes for origin in node.origins or (node,)]
    op_type = nodes[0].op_type if nodes else ""
    return StepTime(
        nodes=[node.label for node in nodes],
        op_type=op_type,
        backend=step.backend,
        elapsed_ms=float(np.median([timing.elapsed_ns for timing in timings])) / 1e6,
    )
