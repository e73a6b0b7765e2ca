"""An execution plan: the steps that compute some tensors of a graph from others, prepared for many runs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qrun.errors import KernelError
from qrun.float_environment import use_default_float_environment
from qrun.graph.ir import Graph
from qrun.graph.liveness import compute_last_use
from qrun.kernels.registry import uses_external_kernel
from qrun.memory.constant_cache import MIN_REGISTERED_ELEMENTS, make_read_only, register_constant
from qrun.passes.constant_folding import fold_constants
from qrun.runtime.direct_call import DirectCall
from qrun.runtime.step import Observer, Step, StepTiming, SubgraphRunner, run_step


class ExecutionOptions(NamedTuple):
    backend: str = "native"
    threads: int = 1
    fuse: bool = True


class _ValueScope(dict[str, Any]):
    """A run's values, with the constants as a fallback. Copying the constants in would slow small models."""

    __slots__ = ("constants",)
    constants: Mapping[str, Any]

    def __missing__(self, name: str) -> Any:
        return self.constants[name]


class Plan:
    """Computes `output_names` from `input_names`, which may be any tensors: their producers do not run.

    With `get_cache_key`, whose result must determine the other arguments except `options`, the native backend
    keeps its compiled regions on disk.
    """

    @use_default_float_environment
    def __init__(
        self,
        graph: Graph,
        input_names: Collection[str],
        output_names: Sequence[str],
        options: ExecutionOptions,
        get_cache_key: Callable[[], object] | None = None,
    ) -> None:
        self.options = options
        self.output_names = tuple(output_names)
        constants = {name: value for name, value in graph.constants.items() if name not in input_names}
        steps = (
            Step(node, {name: _make_subgraph_runner(body, options) for name, body in node.subgraphs.items()})
            for node in graph.find_required_nodes(output_names, input_names)
        )
        self.steps = fold_constants(steps, constants)
        self.last_use = compute_last_use([step.node for step in self.steps], output_names)
        self.constants = {name: value for name, value in constants.items() if name in self.last_use}
        for value in self.constants.values():
            make_read_only(value)
            if isinstance(value, np.ndarray) and value.size >= MIN_REGISTERED_ELEMENTS:
                register_constant(value)
        self._native = None
        if options.backend == "native":
            from qrun.runtime.native.executor import NativeExecutor  # The NumPy backend works without LLVM.

            dynamic_axes = [
                (info.name, axis)
                for info in graph.inputs
                for axis, size in enumerate(info.shape or ())
                if not isinstance(size, int)
            ]
            self._native = NativeExecutor(
                self.steps,
                self.constants,
                self.last_use,
                options.threads,
                options.fuse,
                dynamic_axes,
                None if uses_external_kernel(graph) else get_cache_key,  # No key covers a user's source.
            )

    @use_default_float_environment
    def run(
        self,
        feeds: Mapping[str, Any],
        timings: list[StepTiming] | None = None,
        observer: Observer | None = None,
    ) -> dict[str, Any]:
        """Return the outputs, which may share memory with the feeds, the constants and each other."""
        values = _ValueScope(feeds)
        values.constants = self.constants
        with np.errstate(all="ignore"):
            if self._native is None:
                self._run_on_numpy(values, timings, observer)
            else:
                self._native.run(values, timings, observer)
        return {name: values[name] for name in self.output_names}

    def bind_direct_call(self, feeds: Mapping[str, Any]) -> DirectCall | None:
        """Return a shortcut for later runs with the signature of `feeds`, which have just run, if any."""
        return None if self._native is None else self._native.bind_direct_call(feeds, self.output_names)

    def _run_on_numpy(
        self, values: dict[str, Any], timings: list[StepTiming] | None, observer: Observer | None
    ) -> None:
        for index, step in enumerate(self.steps):
            run_step(step, values, timings)
            if observer is not None:
                observer(step.node, values)
            for name in (*step.node.reads, *step.node.outputs):
                if self.last_use.get(name) == index:
                    values.pop(name, None)


def evaluate_constants(graph: Graph, names: Sequence[str]) -> dict[str, Any]:
    """Return the values of the tensors in `names`, which must not depend on a graph input."""
    return Plan(graph, (), names, ExecutionOptions("numpy")).run({})


def _trace_steps(plan: Plan, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Call the kernels of a loop body on traced `feeds`. After an error, the loop's node runs on NumPy."""
    values = {**plan.constants, **feeds}
    for step in plan.steps:
        if not step.kernel.traceable or step.varies_per_iteration:
            raise KernelError(f"its body has {step.node.describe()}, which runs on NumPy", "")
        values.update(step.call_kernel(values))
    return values


def _make_subgraph_runner(graph: Graph, options: ExecutionOptions) -> SubgraphRunner:
    """Return a function that runs `graph` on the enclosing scope's values and its own inputs."""
    names = [info.name for info in graph.inputs]
    output_names = [info.name for info in graph.outputs]
    plans: list[Plan] = []  # Made on first use: a branch that is never taken must not fail.

    def run_subgraph(scope: Mapping[str, Any], *inputs: Any) -> list[Any]:
        if not plans:
            plans.append(Plan(graph, {*names[: len(inputs)], *graph.captures}, output_names, options))
        feeds = {**{name: scope[name] for name in graph.captures}, **dict(zip(names, inputs, strict=False))}
        is_traced = any(hasattr(value, "apply_primitive") for value in feeds.values())
        results = _trace_steps(plans[0], feeds) if is_traced else plans[0].run(feeds)
        return [results[name] for name in output_names]

    return run_subgraph
