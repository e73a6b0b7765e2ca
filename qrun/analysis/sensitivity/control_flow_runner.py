"""Run a flattened graph, and let the caller read or replace tensors in each execution of a body."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from qrun.analysis.sensitivity.flat_graph import BODY_END, BODY_START, MARKER_OPS, restore_subgraphs
from qrun.analysis.sensitivity.incremental_runner import Segment
from qrun.graph.ir import Graph, Node
from qrun.graph.liveness import compute_last_use
from qrun.numerics.tensor_like import Array
from qrun.passes.constant_folding import find_constant_tensors
from qrun.runtime.plan import ExecutionOptions
from qrun.runtime.step import Step

type TensorHook = Callable[[str, dict[str, Any]], None]
"""Receives the name of a tensor that was just computed, and the run's values, which it may modify."""


@dataclass
class _Body:
    input_names: tuple[str, ...]
    output_names: tuple[str, ...] = ()
    stages: list[Segment | _ControlFlow] = field(default_factory=list)


@dataclass(frozen=True)
class _ControlFlow:
    node: Node
    bodies: dict[str, _Body]


class ControlFlowRunner:
    """A flattened graph, split into segments at each marker and after each tensor in `hooked_names`.

    A hook can also read the tensors in `retained_names`.
    """

    def __init__(
        self,
        graph: Graph,
        hooked_names: Collection[str],
        retained_names: Collection[str],
        options: ExecutionOptions,
    ) -> None:
        self._hooked_names = hooked_names
        output_names = tuple(info.name for info in graph.outputs)
        self._main = _Body((), output_names)
        constant_names = find_constant_tensors(graph)
        nodes = [node for node in graph.nodes if not constant_names.issuperset(node.reads)]
        last_use = compute_last_use(nodes, (*output_names, *hooked_names, *retained_names))
        owners = {node.outputs: node for node in restore_subgraphs(graph).walk_nodes() if node.subgraphs}
        scopes = [self._main]
        bodies_by_token: dict[str, tuple[str, _Body]] = {}
        pending: list[Node] = []

        def add_segment(stop: int, next_reads: Collection[str]) -> None:
            """End a segment before `nodes[stop]`. It also evaluates the constants among `next_reads`."""
            names = [name for node in pending for name in node.outputs if last_use.get(name, -1) >= stop]
            if names := names + [name for name in next_reads if name in constant_names]:
                scopes[-1].stages.append(Segment(graph, pending, names, constant_names, options))
            pending.clear()

        for index, node in enumerate(nodes):
            if node.op_type not in MARKER_OPS and node.outputs not in owners:
                pending.append(node)
                if any(name in hooked_names for name in node.outputs):
                    add_segment(index + 1, ())
                continue
            add_segment(index, node.reads)
            if node.op_type == BODY_START:
                scopes.append(_Body(node.outputs[1:]))
            elif node.op_type == BODY_END:
                scopes[-1].output_names = node.inputs[1:]
                bodies_by_token[node.outputs[0]] = node.attributes["key"], scopes.pop()
            else:
                bodies = dict(bodies_by_token[name] for name in node.inputs if name in bodies_by_token)
                scopes[-1].stages.append(_ControlFlow(owners[node.outputs], bodies))
        add_segment(len(nodes), output_names)

    def run(
        self, feeds: Mapping[str, Any], constants: Mapping[str, Array], hook: TensorHook
    ) -> dict[str, Any]:
        """Return the graph's outputs with the given `constants` in place of its own."""
        values = dict(feeds)  # Names are unique across the bodies, so they share one scope.
        get_plan = functools.cache(lambda segment: segment.get_plan(constants))

        def run_body(body: _Body, scope: Mapping[str, Any], *inputs: Any) -> list[Any]:
            values.update(zip(body.input_names, inputs, strict=True))
            for stage in body.stages:
                if isinstance(stage, Segment):
                    results = get_plan(stage).run({name: values[name] for name in stage.input_names})
                else:
                    runners = {key: functools.partial(run_body, inner) for key, inner in stage.bodies.items()}
                    results = Step(stage.node, runners).run(values)
                values.update(results)
                for name in results:
                    if name in self._hooked_names:
                        hook(name, values)
            return [values[name] for name in body.output_names]

        outputs = dict(zip(self._main.output_names, run_body(self._main, values), strict=True))
        # `run_body` is in a reference cycle, which would keep the tensors until the next collection.
        values.clear()
        get_plan.cache_clear()
        return outputs
