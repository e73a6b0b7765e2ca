"""Decide which nodes `qrun vectors` exports, and why it omits the other layers."""

import difflib
import fnmatch
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from qrun.analysis.float_layers import describe_all_layers
from qrun.analysis.golden_vectors.results import TENSOR_KEYS, OmittedLayer
from qrun.analysis.golden_vectors.scope import Scope
from qrun.errors import InputError
from qrun.graph.ir import Graph, Node
from qrun.graph.op_traits import LAYER_OPERAND_NAMES, OPERAND_NAMES, WEIGHT_POSITIONS
from qrun.passes.integer_forms import IntegerForm, find_integer_forms, list_computed_parameters
from qrun.passes.qdq_patterns import get_source_node
from qrun.passes.quantized_layer import LAYER_OPS, FloatLayer


@dataclass(frozen=True, eq=False)
class Candidate:
    """A prepared `node` that `--nodes` can select, and the `form` that computes it in integers.

    `omission_reason` is set if it cannot be exported. `is_default` is set if it needs no `--nodes`.
    """

    scope: Scope
    node: Node
    form: IntegerForm
    is_default: bool
    omission_reason: str = ""

    def describe_omission(self, reason: str) -> OmittedLayer:
        return OmittedLayer(self.node.label, get_source_node(self.node).op_type, reason)


def is_exported_layer(node: Node) -> bool:
    return node.op_type in LAYER_OPERAND_NAMES or node.op_type == "MatMulNBits"


def find_candidates(scope: Scope, is_extra_layer: Callable[[Scope, Node], bool]) -> Iterator[Candidate]:
    """Yield the candidates of `scope` and of its subgraphs, in execution order.

    `is_extra_layer` selects the nodes without weights that are exported by default.
    """
    parents = [node for node in scope.live_nodes if any(map(_has_layers, node.subgraphs.values()))]
    names = [name for node in parents for name in node.reads]
    names += [x for node in parents for _, body in scope.get_subgraphs(node).values() for x in body.captures]
    has_float_layers = any(node.op_type in LAYER_OPS for node in scope.live_nodes)
    if has_float_layers:
        names += list_computed_parameters(scope.original)
    values = scope.compute_tensors(names)
    forms = find_integer_forms(scope.original, values) if has_float_layers else {}
    descriptions = describe_all_layers(scope.original)
    for node in scope.live_nodes:
        form = forms.get(node) or IntegerForm(node, (), {})
        if node in parents:
            attribute, body_scope = scope.enter_subgraph(node, values) or ("", None)
            if body_scope is not None:
                yield from find_candidates(body_scope, is_extra_layer)
            for body in (body for key, body in node.subgraphs.items() if key != attribute):
                for layer in _walk_live_layers(body):
                    reason = "its subgraph does not run on this input"
                    yield Candidate(scope, layer, IntegerForm(layer, (), {}), True, reason)
        elif is_exported_layer(form.node):
            yield Candidate(scope, node, form, True)
        elif node.op_type in WEIGHT_POSITIONS:
            description = descriptions.get(node)
            reason = description.reason if isinstance(description, FloatLayer) else ""
            yield Candidate(scope, node, form, True, reason or "it has no single integer accumulator")
        elif (is_default := is_extra_layer(scope, node)) or node.op_type in OPERAND_NAMES:
            yield Candidate(scope, node, form, is_default)


def _has_layers(graph: Graph) -> bool:
    return any(node.op_type in WEIGHT_POSITIONS for node in graph.walk_nodes())


def _walk_live_layers(graph: Graph) -> Iterator[Node]:
    for node in graph.find_required_nodes(info.name for info in graph.outputs):
        if node.op_type in WEIGHT_POSITIONS:
            yield node
        for body in node.subgraphs.values():
            yield from _walk_live_layers(body)


def select_candidates(candidates: Sequence[Candidate], patterns: Sequence[str]) -> list[Candidate]:
    """Return the candidates whose names match `patterns`, or the default ones if there are no patterns."""
    if not patterns:
        return [candidate for candidate in candidates if candidate.is_default]
    labels = dict.fromkeys(candidate.node.label for candidate in candidates)
    selected = _match_patterns(
        patterns, labels, "the model has no quantized node", "Omit --nodes to export every layer."
    )
    return [candidate for candidate in candidates if candidate.node.label in selected]


def select_tensor_keys(patterns: Sequence[str]) -> set[str] | None:
    """Return the keys of `LayerVectors.tensors` that match `patterns`, or None, for all, without patterns."""
    remedy = "Use names such as input, weights, bias, accumulator, output or 'output_*'."
    return _match_patterns(patterns, TENSOR_KEYS, "no layer has a tensor", remedy) if patterns else None


def _match_patterns(patterns: Sequence[str], names: Collection[str], cause: str, remedy: str) -> set[str]:
    """Return the `names` that match. Each of `patterns` is a name, or glob patterns separated by commas."""
    selected: set[str] = set()
    for text in [patterns] if isinstance(patterns, str) else patterns:
        for pattern in [text] if text in names else text.split(","):
            matches = [pattern] if pattern in names else fnmatch.filter(names, pattern)
            if not matches:
                suggestions = difflib.get_close_matches(pattern, names, n=1)
                raise InputError(
                    f"{cause} {pattern!r}.", f"Did you mean {suggestions[0]!r}?" if suggestions else remedy
                )
            selected.update(matches)
    return selected
