"""Run a graph again with a few tensors changed, reusing what they do not affect."""

import functools
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from qrun.graph.ir import Graph, Node, Value, ValueInfo
from qrun.graph.liveness import compute_last_use, count_live_tensors, find_last_indices, find_live_inputs
from qrun.numerics.tensor_like import Array
from qrun.passes.constant_folding import find_varying_tensors
from qrun.runtime.plan import ExecutionOptions, Plan

_MIN_SEGMENT_NODES = 10
"""Longer segments run faster, because fewer tensors are materialized at their boundaries."""
_MAX_SEGMENT_NODES = 24
"""Shorter segments are cheaper to plan again. Neither limit counts Identity nodes or shape arithmetic."""


class Segment:
    """Consecutive `nodes` of `graph` that compute `output_names`, with the constant nodes that they need."""

    def __init__(
        self,
        graph: Graph,
        nodes: Sequence[Node],
        output_names: Sequence[str],
        constant_names: Collection[str],
        options: ExecutionOptions,
    ) -> None:
        self.input_names = [name for name in find_live_inputs(nodes) if name not in constant_names]
        self._output_names = output_names
        self._options = options
        required_nodes = tuple(graph.find_required_nodes(output_names, self.input_names))
        read_names = (*(name for node in required_nodes for name in node.reads), *output_names)
        constants = {name: graph.constants[name] for name in read_names if name in graph.constants}
        inputs, outputs = (tuple(map(ValueInfo, names)) for names in (self.input_names, output_names))
        self.graph = Graph(required_nodes, inputs, outputs, constants, graph.opsets)

    @functools.cached_property
    def default_plan(self) -> Plan:
        return Plan(self.graph, self.input_names, self._output_names, self._options)

    def get_plan(self, constants: Mapping[str, Array]) -> Plan:
        """Return a plan that uses `constants` in place of the segment's own."""
        if self.graph.names.isdisjoint(constants):
            return self.default_plan
        return Plan(self._override_constants(constants), self.input_names, self._output_names, self._options)

    def plan_affected_nodes(
        self, changed_names: Collection[str], constants: Mapping[str, Array], stored_names: Collection[str]
    ) -> tuple[Plan, list[str]]:
        """Return a plan for the outputs that `changed_names` or `constants` affect, and its input names.

        The plan reads the unaffected tensors in `stored_names`, so that it need not compute them.
        """
        affected_names = {*changed_names, *constants}
        for node in self.graph.nodes:
            if not affected_names.isdisjoint(node.reads):
                affected_names.update(node.outputs)
        graph = self._override_constants(constants)
        known_names = {
            name
            for name in graph.names - graph.constants.keys()
            if name in changed_names or (name in stored_names and name not in affected_names)
        }
        output_names = [name for name in self._output_names if name in affected_names]
        nodes = graph.find_required_nodes(output_names, known_names)
        read_names = dict.fromkeys((*(name for node in nodes for name in node.reads), *output_names))
        input_names = [name for name in read_names if name in known_names]
        return Plan(graph, input_names, output_names, self._options), input_names

    def _override_constants(self, constants: Mapping[str, Array]) -> Graph:
        overrides = {name: value for name, value in constants.items() if name in self.graph.names}
        nodes = tuple(node for node in self.graph.nodes if node.outputs[0] not in overrides)
        return replace(self.graph, nodes=nodes, constants={**self.graph.constants, **overrides})


@dataclass(frozen=True)
class Perturbation:
    """The live tensors that differ from the baseline before the segment with index `position`."""

    position: int
    tensors: dict[str, Value]


@dataclass(frozen=True)
class Override:
    """The plans of the segments that read other values than the baseline, by segment index."""

    plans: dict[int, tuple[Plan, list[str]]]


class IncrementalRunner:
    """A graph split into consecutive segments, each with its own plan.

    Only a segment with an override is planned again, and only segments whose inputs changed are run. Each run
    takes a `baseline` with the values of `stored_names` from a run without overrides. Those are the tensors
    at the boundaries, and `cached_names`.
    """

    def __init__(
        self,
        graph: Graph,
        constant_names: Collection[str],
        cached_names: Iterable[str],
        options: ExecutionOptions,
    ) -> None:
        output_names = [info.name for info in graph.outputs]
        nodes = [node for node in graph.nodes if not all(name in constant_names for name in node.reads)]
        last_use = compute_last_use(nodes, output_names)
        offsets = _find_segment_offsets(nodes, last_use, find_varying_tensors(graph))
        self._segments: list[Segment] = []
        for start, stop in itertools.pairwise(offsets):
            produced_names = [name for node in nodes[start:stop] for name in node.outputs]
            live_names = [name for name in produced_names if last_use.get(name, -1) >= stop]
            self._segments.append(Segment(graph, nodes[start:stop], live_names, constant_names, options))
        input_names = [segment.input_names for segment in self._segments]
        self._last_positions = find_last_indices((*input_names, output_names))
        self.stored_names = dict.fromkeys((*self._last_positions, *cached_names))
        self.segment_count = len(self._segments)

    def find_positions(self, names: Collection[str]) -> list[int]:
        """Return the indices of the segments that compute one of `names`, or hold it as a constant."""
        return [
            index
            for index, segment in enumerate(self._segments)
            if any(name in segment.graph.producers or name in segment.graph.constants for name in names)
        ]

    def plan_override(self, tensor_names: Collection[str], constants: Mapping[str, Array]) -> Override:
        """Plan the runs in which the tensors `tensor_names` are fed, and `constants` replace the graph's."""
        plans: dict[int, tuple[Plan, list[str]]] = {}
        for index in self.find_positions([*tensor_names, *constants]):
            segment = self._segments[index]
            # An earlier override may have changed any input.
            changed_names = {*tensor_names, *(segment.input_names if plans else ())}
            plans[index] = segment.plan_affected_nodes(changed_names, constants, self.stored_names)
        return Override(plans)

    def run_segments(
        self,
        baseline: Mapping[str, Value],
        perturbation: Perturbation,
        stop: int,
        override: Override | None = None,
    ) -> Perturbation:
        """Propagate `perturbation` up to the segment with index `stop`."""
        changed = dict(perturbation.tensors)
        for index in range(perturbation.position, stop):
            segment = self._segments[index]
            if override and index in override.plans:
                plan, input_names = override.plans[index]
            elif not changed.keys().isdisjoint(segment.input_names):
                plan, input_names = segment.default_plan, segment.input_names
            else:
                continue
            changed |= plan.run(
                {name: (changed if name in changed else baseline)[name] for name in input_names}
            )
            if not override or index >= max(override.plans, default=0):
                changed = {
                    name: x for name, x in changed.items() if self._last_positions.get(name, -1) > index
                }
        return Perturbation(stop, changed)


def _find_segment_offsets(
    nodes: list[Node], last_use: Mapping[str, int], varying_names: Collection[str]
) -> list[int]:
    """Return the index of each segment's first node, then `len(nodes)`. Split where few tensors are live."""
    # The other tensors are shapes, which cost nothing to pass on, so they count as dead at once.
    shape_indices = {
        name: index for index, node in enumerate(nodes) for name in node.outputs if name not in varying_names
    }
    live_counts = count_live_tensors(nodes, {**last_use, **shape_indices})
    candidates = [
        index + 1
        for index, node in enumerate(nodes)
        if node.op_type != "Identity" and node.outputs[0] in varying_names
    ]
    offsets = [0]
    while len(candidates) > _MAX_SEGMENT_NODES:
        offsets.append(min(candidates[_MIN_SEGMENT_NODES:_MAX_SEGMENT_NODES], key=live_counts.__getitem__))
        candidates = candidates[candidates.index(offsets[-1]) + 1 :]
    return [*offsets, len(nodes)]
