"""Search the subgraph that produces a mismatched tensor for fault models that reproduce the dump."""

from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qrun.analysis.divergence.fault_models import (
    ARITHMETIC_DETAIL,
    FAULT_FAMILIES,
    GLOBAL_FAULT_FAMILIES,
    FaultCandidates,
    FaultModel,
    generate_operand_faults,
    generate_rounding_faults,
    generate_target_faults,
)
from qrun.analysis.divergence.layer_lookup import find_accumulator_scale, find_stored_integers
from qrun.analysis.divergence.node_invocation import NodeInvocation, make_invocation
from qrun.analysis.divergence.replay import Replay, Scope
from qrun.analysis.divergence.tolerance import DumpTolerance
from qrun.analysis.verification.dequantized_tensors import try_describe_quantizer
from qrun.errors import QrunError
from qrun.graph.dtypes import is_integer
from qrun.graph.ir import Node
from qrun.graph.liveness import find_live_inputs
from qrun.graph.op_traits import EXACT_OPS
from qrun.numerics.tensor_like import Array
from qrun.passes.qdq_patterns import get_source_node, is_operand_conversion
from qrun.passes.quantizers import get_standard_op_type, is_dequantize_node, is_fake_quantizer

_MAX_SEARCH_ELEMENTS = 6_000_000
"""Above this many recomputed elements per fault model, only the last node is searched individually."""
_NODE_OVERHEAD_ELEMENTS = 4_000
"""The fixed cost of running a node, as an equivalent number of elements."""
_MAX_UNBUDGETED_NODES = 3
"""A subgraph with at most this many arithmetic nodes is searched in full, whatever it costs."""
_LITERAL_ARITHMETIC = FaultModel("literal arithmetic (float rounding)", ARITHMETIC_DETAIL)


@dataclass(frozen=True)
class FaultMatch:
    """A fault model that reproduces the dump at `node`, or at every applicable node if `node` is None."""

    node: Node | None
    fault_model: FaultModel


class FaultSearch:
    """The search for the cause of one mismatched tensor.

    `device` is the dumped value of `tensor`, and `values` holds every tensor of `subgraph` as recomputed.
    If the expected value is more than 1 LSB outside the tolerance, the search sets `near_match` to the
    first fault model that comes within that 1 LSB.
    """

    def __init__(
        self,
        replay: Replay,
        subgraph: Sequence[Node],
        tensor: str,
        device: Array,
        values: Scope,
        tolerance: DumpTolerance,
    ) -> None:
        self.replay = replay
        self.subgraph = subgraph
        self.tensor = tensor
        self.device = device
        self.values = values
        self.tolerance = tolerance
        self.suspects = dict.fromkeys(node for node in subgraph if self._is_suspect(node))
        arithmetic_nodes = [
            node
            for node in self.suspects
            if get_standard_op_type(node) not in EXACT_OPS
            and not replay.varying_names.isdisjoint(node.outputs)
        ]
        self.exceeds_budget = (
            len(arithmetic_nodes) > _MAX_UNBUDGETED_NODES
            and self._estimate_search_cost() > _MAX_SEARCH_ELEMENTS
        )
        self.is_within_one_lsb = self._is_within_one_lsb(values[tensor])
        self.near_match: FaultMatch | None = None
        self._invocations: dict[Node, NodeInvocation] = {}

    def _is_suspect(self, node: Node) -> bool:
        """Return whether fault models should be applied to `node`."""
        if node.subgraphs or not all(isinstance(self.values[name], np.ndarray) for name in node.reads):
            return False
        if is_operand_conversion(node):
            return False
        if is_dequantize_node(node):
            return True
        if node.op_type in EXACT_OPS - {"MaxPool"}:
            return node is self.subgraph[-1]
        return is_fake_quantizer(node) or not self.replay.varying_names.isdisjoint(node.outputs)

    def _estimate_search_cost(self) -> int:
        """Return the number of elements recomputed to try one fault model at every suspect node."""
        downstream_cost = 0
        total_cost = 0
        for node in reversed(self.subgraph):
            if not self.replay.varying_names.isdisjoint(node.outputs):
                downstream_cost += _NODE_OVERHEAD_ELEMENTS + sum(
                    np.size(self.values[name]) for name in node.outputs if name
                )
                total_cost += downstream_cost if node in self.suspects else 0
        return total_cost

    def find_matches(self, only: Collection[FaultModel] | None = None) -> list[FaultMatch]:
        """Return the matches of the first search that has any. `only` restricts the fault models."""
        return next(filter(None, map(list, self._generate_searches(only))), [])

    def _generate_searches(self, only: Collection[FaultModel] | None) -> Iterator[Iterator[FaultMatch]]:
        """Yield lazy searches in order of preference: single nodes first, then all nodes at once."""
        suspects = [*reversed(self.suspects)][: 1 if self.exceeds_budget else None]
        for family in FAULT_FAMILIES:
            yield (match for node in suspects for match in self._search_node(node, family, only))
        if (path := self.replay.alternative_paths.get(self.tensor)) and self.subgraph[-1] is not path[-1]:
            yield iter(self._with_subgraph(path).find_matches(only))
        if not self.exceeds_budget and (
            self.near_match or (self.is_within_one_lsb and (only is None or _LITERAL_ARITHMETIC in only))
        ):
            yield self._search_original_graph()
        if len(self.suspects) > 1:
            for family in (generate_target_faults,) if self.exceeds_budget else GLOBAL_FAULT_FAMILIES:
                yield self._search_all_nodes(family, only)

    def _with_subgraph(self, subgraph: Sequence[Node]) -> FaultSearch:
        """Return a search for the same tensor, recomputed through another `subgraph`."""
        values = self.replay.run_nodes(subgraph, self.values)
        return FaultSearch(self.replay, subgraph, self.tensor, self.device, values, self.tolerance)

    def _search_original_graph(self) -> Iterator[FaultMatch]:
        """Yield the matches that need QDQ groups to be evaluated in float, which can explain 1 LSB."""
        lowered = [node for node in self.subgraph if len(node.origins) > 1]
        if not lowered or self.tensor not in self.replay.original_graph.producers:
            return
        literal = self._with_subgraph(
            self.replay.original_graph.find_required_nodes([self.tensor], find_live_inputs(self.subgraph))
        )
        if self.near_match is None:
            if self.tolerance.is_match(self.device, literal.values[self.tensor]):
                yield FaultMatch(lowered[0] if len(lowered) == 1 else None, _LITERAL_ARITHMETIC)
            return
        group = self.near_match.node
        cause = self.near_match.fault_model.cause
        for node in group.origins if group else ():
            if node in literal.suspects:
                same_cause = [
                    fault_model
                    for fault_model, _ in generate_operand_faults(literal._get_invocation(node))
                    if fault_model.cause == cause
                ]
                for match in literal._search_node(node, generate_operand_faults, same_cause):
                    detail = f"{match.fault_model.detail}; the group is computed in float"
                    yield FaultMatch(group, FaultModel(cause, detail))

    def _get_invocation(self, node: Node) -> NodeInvocation:
        """Return the invocation of `node`, as an integer layer if it has an integer equivalent."""
        if node not in self._invocations:
            produces_tensor = node.outputs[0] == self.tensor
            mismatch_mask = (
                self.tolerance.compute_mismatch_mask(self.device, self.values[self.tensor])
                if produces_tensor
                else None
            )
            form = self.replay.integer_forms.get(node)
            values = self.replay.run_nodes(form.helpers, self.values) if form else self.values
            invocation = self._bind_node(form.node if form else node, values, mismatch_mask)
            graph = self.replay.original_graph
            source = get_source_node(node)
            if "float_bias" in invocation.operands:
                bias_name = (*source.inputs, "")[2]
                invocation = replace(invocation, stored_bias=find_stored_integers(graph, bias_name, values))
            elif "bias" in invocation.operands and node.op_type == "Add":
                bias_index = invocation.node.inputs.index("bias")
                invocation = replace(
                    invocation,
                    stored_bias=find_stored_integers(graph, node.inputs[bias_index], values),
                    accumulator_scale=find_accumulator_scale(graph, node, bias_index, values),
                )
            self._invocations[node] = invocation
        return self._invocations[node]

    def _bind_node(self, node: Node, values: Scope, mismatch_mask: Array | None = None) -> NodeInvocation:
        quantization = try_describe_quantizer(self.replay.graph, node)
        return make_invocation(node, values, self.replay.varying_names, mismatch_mask, quantization)

    def _search_node(
        self,
        node: Node,
        family: Callable[[NodeInvocation], FaultCandidates],
        only: Collection[FaultModel] | None,
    ) -> Iterator[FaultMatch]:
        """Yield one match for each cause in `family` that reproduces the dump when applied to `node`."""
        produces_tensor = node.outputs[0] == self.tensor
        causes = set()
        if family is generate_rounding_faults and produces_tensor and not self.is_within_one_lsb:
            family = generate_target_faults  # A rounding mode changes a value by at most 1 LSB.
        for fault_model, compute in family(self._get_invocation(node)):
            if fault_model.cause in causes or (only is not None and fault_model not in only):
                continue
            try:
                confirmed = self._confirm_fault(node, fault_model, compute())
            except QrunError, ValueError:  # The fault model does not apply to these dtypes or shapes.
                continue
            if confirmed is not None:
                causes.add(fault_model.cause)
                yield FaultMatch(node, confirmed)

    def _confirm_fault(
        self, node: Node, fault_model: FaultModel, faulty: NodeInvocation | Array
    ) -> FaultModel | None:
        """Return `fault_model` if `faulty` reproduces the dump, extended by a rounding mode if needed."""
        result = self._propagate_output(node, faulty)
        if result is None:
            return None
        if self.tolerance.is_match(self.device, result):
            return fault_model
        if self.is_within_one_lsb or not self._is_within_one_lsb(result):
            return None
        self.near_match = self.near_match or FaultMatch(node, fault_model)
        if isinstance(faulty, NodeInvocation):  # The device may also round differently from qrun.
            for rounding, compute in generate_rounding_faults(faulty):
                result = self._propagate_output(node, compute())
                if result is not None and self.tolerance.is_match(self.device, result):
                    suffix = f"with {rounding.cause}, where {rounding.detail}"
                    return FaultModel(fault_model.cause, f"{fault_model.detail}; {suffix}")
        return None

    def _propagate_output(self, node: Node, faulty: NodeInvocation | Array) -> Array | None:
        """Return the value of `tensor` if `node` outputs `faulty`, or None if that cannot change it."""
        name = node.outputs[0]
        output = _get_output(faulty)
        if name == self.tensor:
            return output
        if output.shape != self.values[name].shape or np.array_equal(output, self.values[name]):
            return None
        changed = {name: output.astype(self.values[name].dtype)}
        return self.replay.rerun_dependents(self.subgraph, self.values, changed)[self.tensor]

    def _is_within_one_lsb(self, result: Array) -> bool:
        """Return whether `result` is quantized, and within the tolerance plus 1 LSB of the dump."""
        relaxed = self.replay.get_tolerance(self.tensor, DumpTolerance(self.tolerance.max_lsb + 1))
        is_quantized = is_integer(result.dtype) or self.replay.get_lsb(self.tensor) is not None
        return is_quantized and relaxed.is_match(self.device, result)

    def _search_all_nodes(
        self, family: Callable[[NodeInvocation], FaultCandidates], only: Collection[FaultModel] | None
    ) -> Iterator[FaultMatch]:
        """Yield the matches in `family` applied to all nodes at once, as with a bug in a shared kernel."""
        node_counts = Counter(
            fault_model for node in self.suspects for fault_model, _ in family(self._get_invocation(node))
        )
        causes = set()
        for fault_model, count in node_counts.items():
            if count < 2 or fault_model.cause in causes or (only is not None and fault_model not in only):
                continue
            scope: Scope = ChainMap({}, self.values)
            try:
                for node in self.subgraph:
                    candidates = family(self._bind_node(node, scope)) if node in self._invocations else ()
                    compute = dict(candidates).get(fault_model)
                    if compute is None or len(node.outputs) > 1:
                        scope.update(self.replay.run_node(node, scope))
                    if compute is not None:
                        scope[node.outputs[0]] = _get_output(compute())
            except QrunError, ValueError:
                continue
            if self.tolerance.is_match(self.device, scope[self.tensor]):
                causes.add(fault_model.cause)
                yield FaultMatch(None, fault_model)


def _get_output(faulty: NodeInvocation | Array) -> Array:
    return faulty.output if isinstance(faulty, NodeInvocation) else faulty
