"""Match the tensors of the dequantized model with those of the float model, which is the reference.

Matches propagate from the inputs through equal operators. A layer is also recognized by its weights, so
matching resumes after a subgraph that was fused differently. Names only break ties.
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from qrun.analysis.sensitivity.alignment.graph_view import GraphView
from qrun.analysis.sensitivity.alignment.linear_layer import (
    LinearLayer,
    compute_similarity,
    convert_bias_for_node,
    convert_weight_for_node,
    extract_layer,
    iterate_foldings,
)
from qrun.analysis.sensitivity.qdq.remove_quantizers import Bounds
from qrun.graph.dtypes import is_float
from qrun.graph.ir import Node
from qrun.graph.op_traits import RESHAPE_OPS, SELECTION_OPS
from qrun.numerics.tensor_like import Array

MIN_SIMILARITY = 0.5
"""The weight similarity that confirms a match which the graph structure already suggests."""
_MIN_UNANCHORED_SIMILARITY = 0.8
"""The stricter similarity for a match that relies on the values alone."""
_COMMUTATIVE_OPS = ("Add", "Mul", "Max", "Min", "Sum")


@dataclass(frozen=True)
class Counterpart:
    """A constant of the float model, in the layout of the dequantized model's constant that it matches."""

    name: str
    value: Array
    similarity: float


@dataclass
class Matching:
    """Maps the dequantized model's tensors, constants and nodes to the float model's."""

    tensors: dict[str, str] = field(default_factory=dict)
    constants: dict[str, Counterpart] = field(default_factory=dict)
    nodes: dict[Node, list[Node]] = field(default_factory=dict)
    missing_clamps: dict[str, tuple[Node, Bounds]] = field(default_factory=dict)
    """For a tensor, the Relu or Clip that consumes it in the float model only, and that node's bounds."""


def match_graphs(
    dequantized: GraphView, reference: GraphView, inputs: Mapping[str, str], outputs: Mapping[str, str]
) -> Matching:
    """Match two graphs. `inputs` and `outputs` map the I/O names of `dequantized` to those of `reference`."""
    matcher = _Matcher(dequantized, reference)
    for name, reference_name in inputs.items():
        matcher.match_tensor(name, reference_name)
    for node in dequantized.nodes:
        if node not in matcher.nodes and not matcher.match_layer(node):
            matcher.match_node(node)
    for name, reference_name in outputs.items():
        matcher.match_input(dequantized.resolve_alias(name), reference.resolve_alias(reference_name))
    return Matching(matcher.tensors, matcher.constants, matcher.nodes, matcher.missing_clamps)


def find_constant(value: Array, reference: GraphView) -> Counterpart | None:
    """Return the constant of `reference` that quantizes to `value`, possibly reshaped or transposed."""
    candidates = []
    for name, original in {**reference.graph.constants, **reference.constant_values}.items():
        if (
            isinstance(original, np.ndarray)
            and original.size == value.size >= 16
            and is_float(original.dtype)
        ):
            layouts = [original.reshape(value.shape)]
            if original.ndim > 1 and original.swapaxes(-1, -2).shape == value.shape:
                layouts.append(original.swapaxes(-1, -2))
            candidates += [Counterpart(name, layout, compute_similarity(value, layout)) for layout in layouts]
    best = max(candidates, key=lambda candidate: candidate.similarity, default=None)
    return best if best is not None and best.similarity >= _MIN_UNANCHORED_SIMILARITY else None


def find_concatenated_constants(value: Array, reference: GraphView) -> Counterpart | None:
    """Match `value` as three concatenated constants, such as fused query, key and value weights."""
    if value.ndim != 2 or value.shape[1] % 3:
        return None
    parts = [counterpart for part in np.hsplit(value, 3) if (counterpart := find_constant(part, reference))]
    if len(parts) < 3:
        return None
    return Counterpart(
        ", ".join(part.name for part in parts),
        np.hstack([part.value for part in parts]),
        min(part.similarity for part in parts),
    )


class _Matcher(Matching):
    def __init__(self, dequantized: GraphView, reference: GraphView) -> None:
        super().__init__()
        self.dequantized = dequantized
        self.reference = reference
        self.matched_reference_nodes: set[Node] = set()
        self.reference_layers = {
            node: layer for node in reference.nodes if (layer := extract_layer(reference, node))
        }
        self.reference_nodes_by_name = {node.name: node for node in reference.nodes if node.name}

    def match_tensor(self, name: str, reference_name: str) -> None:
        """Record a match. If only the reference clamps the tensor, match the output of that Relu or Clip."""
        self.tensors[name] = reference_name
        clamp = self.reference.find_sole_consumer(reference_name)
        bounds = self.reference.get_clamp_bounds(clamp)
        if clamp is None or bounds is None or self._is_clamped(name):
            return
        self.missing_clamps[name] = clamp, bounds
        self.tensors[name] = clamp.outputs[0]
        self.matched_reference_nodes.add(clamp)

    def _is_clamped(self, name: str) -> bool:
        """Return whether a Relu or Clip consumes `name`, directly or after reshapes."""
        consumer = self.dequantized.find_sole_consumer(name)
        while consumer is not None and consumer.op_type in SELECTION_OPS:
            next_consumer = self.dequantized.find_sole_consumer(consumer.outputs[0])
            if consumer.op_type not in RESHAPE_OPS or next_consumer is None:
                break
            consumer = next_consumer
        return self.dequantized.get_clamp_bounds(consumer) is not None

    def match_input(self, name: str, reference_name: str) -> None:
        """Match corresponding inputs of two matched nodes, unless they are constant or already matched."""
        if (
            name in self.tensors
            or name in self.dequantized.constant_names
            or reference_name in self.reference.constant_names
            or not name
        ):
            return
        clamp = self.reference.graph.producers.get(reference_name)
        bounds = self.reference.get_clamp_bounds(clamp)
        if (
            clamp
            and bounds
            and self.dequantized.get_clamp_bounds(self.dequantized.graph.producers.get(name)) is None
        ):
            self.missing_clamps[name] = clamp, bounds
            self.matched_reference_nodes.add(clamp)
        self.tensors[name] = reference_name

    def find_candidates(self, node: Node) -> Iterable[Node]:
        """Return the reference nodes that consume the counterpart of any input of `node`."""
        matched_inputs = (
            self.tensors[name] for name in self.dequantized.resolve_inputs(node) if name in self.tensors
        )
        return dict.fromkeys(
            consumer for name in matched_inputs for consumer in self.reference.get_consumers(name)
        )

    def match_layer(self, node: Node) -> bool:
        """Match a convolution or matrix multiplication by its weights, and return whether that succeeded."""
        layer = extract_layer(self.dequantized, node)
        if layer is None:
            return False

        def find_best_layer(nodes: Iterable[Node]) -> tuple[float, LinearLayer, Node | None] | None:
            options = []
            for reference_node in nodes:
                if (
                    reference_node in self.reference_layers
                    and self.reference_layers[reference_node].signature == layer.signature
                ):
                    folded, bias_add = self._align_folding(layer, self.reference_layers[reference_node])
                    similarity_score = compute_similarity(layer.weight, folded.weight)
                    is_unmatched = reference_node not in self.matched_reference_nodes
                    # These terms only break ties between layers with equal weights.
                    preference = 0.01 * is_unmatched + 0.001 * self._has_name_prefix(node, reference_node)
                    options.append((similarity_score + preference, folded, bias_add))
            return max(options, key=lambda option: option[0], default=None)

        best = find_best_layer(self.find_candidates(node))
        if best is None or best[0] < MIN_SIMILARITY:
            best_unanchored = find_best_layer(
                reference_node
                for reference_node in self.reference_layers
                if reference_node not in self.matched_reference_nodes
            )
            best = (
                best_unanchored
                if best_unanchored and best_unanchored[0] >= _MIN_UNANCHORED_SIMILARITY
                else best
            )
        if best is None:
            return False
        self._record_layer_match(node, *best)
        return True

    def _align_folding(
        self, layer: LinearLayer, reference_layer: LinearLayer
    ) -> tuple[LinearLayer, Node | None]:
        """Fold into `reference_layer` the same nodes that the quantization tool folded into `layer`.

        Return the folded layer, and the Add node of the dequantized model if the bias was split off into one.
        """
        variants = list(iterate_foldings(self.dequantized, layer))
        reference_variants = list(iterate_foldings(self.reference, reference_layer))
        tail, reference_tail = variants[-1].nodes[1:], reference_variants[-1].nodes[1:]
        splits = [0, 1] if layer.bias is None and tail and tail[0].op_type == "Add" else [0]
        for (folded_count, folded), split in itertools.product(enumerate(reference_variants), splits):
            reference_rest = reference_tail[folded_count:]
            rest = tail[split:]
            has_bias = folded.bias is not None
            if (split and not has_bias) or (has_bias and not split and layer.bias is None):
                continue
            if len(reference_rest) <= len(rest) and all(
                map(self._is_same_affine_node, rest, reference_rest, strict=False)
            ):
                return folded, tail[0] if split else None
        return reference_layer, None

    def _is_same_affine_node(self, dequantized_node: Node, reference_node: Node) -> bool:
        """Return whether two nodes apply the same scale or shift, allowing for a quantized constant."""
        if dequantized_node.op_type != reference_node.op_type:
            return False
        a, b = (
            next(
                view.constant_values[name]
                for name in view.resolve_inputs(node)
                if name in view.constant_values
            )
            for view, node in (
                (self.dequantized, dequantized_node),
                (self.reference, reference_node),
            )
        )
        return a.size == b.size and (a.size < 4 or compute_similarity(a, b) >= _MIN_UNANCHORED_SIMILARITY)

    def _record_layer_match(
        self, node: Node, similarity_score: float, reference_layer: LinearLayer, bias_add: Node | None
    ) -> None:
        inputs = self.dequantized.resolve_inputs(node)
        reference_inputs = self.reference.resolve_inputs(reference_layer.nodes[0])
        self.constants[inputs[1]] = Counterpart(
            reference_inputs[1], convert_weight_for_node(reference_layer, node), similarity_score
        )
        bias_candidates = self.dequantized.resolve_inputs(bias_add) if bias_add else inputs[2:]
        bias = next((name for name in bias_candidates if name in self.dequantized.constant_values), None)
        if (
            bias is not None
            and reference_layer.bias is not None
            and reference_layer.bias.size == self.dequantized.constant_values[bias].size
        ):
            value = convert_bias_for_node(reference_layer.bias, bias_add or node).reshape(
                self.dequantized.constant_values[bias].shape
            )
            name = next(iter(reference_inputs[2:]), "") or f"bias of {reference_layer.nodes[0].label}"
            self.constants[bias] = Counterpart(name, value, 1.0)
        self.matched_reference_nodes.update(reference_layer.nodes)
        self.match_input(inputs[0], reference_inputs[0])
        for matched_node in filter(None, (node, bias_add)):
            self.nodes[matched_node] = list(reference_layer.nodes)
            self.tensors[matched_node.outputs[0]] = reference_layer.output
        self.match_tensor((bias_add or node).outputs[0], reference_layer.output)

    def match_node(self, node: Node) -> None:
        """Match `node` with the best-scoring reference node of the same operator type, if there is one."""
        options = [
            (score, reference_node, inputs)
            for reference_node in self.find_candidates(node)
            or filter(None, [self.reference_nodes_by_name.get(node.name)])
            if reference_node.op_type == node.op_type
            for inputs in self._list_input_orders(reference_node)
            if (score := self._score_match(node, reference_node, inputs)) is not None
        ]
        if not options:
            source = self.dequantized.resolve_inputs(node)[0] if node.inputs else ""
            # Fusing MatMul and Add to Gemm inserts reshapes that the reference does not have.
            if node.op_type in RESHAPE_OPS and source in self.tensors:
                self.tensors[node.outputs[0]] = self.tensors[source]
            return
        _, reference_node, inputs = max(options, key=lambda option: option[0])
        self.nodes[node] = [reference_node]
        self.matched_reference_nodes.add(reference_node)
        for name, reference_name in zip(self.dequantized.resolve_inputs(node), inputs, strict=False):
            if (counterpart := self._compare_constants(name, reference_name)) is not None:
                self.constants.setdefault(name, counterpart)
            elif reference_name:
                self.match_input(name, reference_name)
        for name, reference_name in zip(node.outputs, reference_node.outputs, strict=False):
            if name and reference_name:
                self.match_tensor(name, reference_name)

    def _list_input_orders(self, node: Node) -> list[list[str]]:
        inputs = self.reference.resolve_inputs(node)
        return [inputs, inputs[::-1]] if node.op_type in _COMMUTATIVE_OPS else [inputs]

    def _compare_constants(self, name: str, reference_name: str) -> Counterpart | None:
        """Return the reference constant and its similarity, or None unless both are constants of one size."""
        a = self.dequantized.constant_values.get(name)
        b = self.reference.constant_values.get(reference_name)
        if (
            not isinstance(a, np.ndarray)
            or not isinstance(b, np.ndarray)
            or a.size != b.size
            or a.dtype == object
        ):
            return None
        similarity_score = (
            compute_similarity(a, b) if is_float(a.dtype) else float(np.array_equal(a.ravel(), b.ravel()))
        )
        return Counterpart(reference_name, b.reshape(a.shape), similarity_score)

    def _score_match(self, node: Node, reference_node: Node, reference_inputs: list[str]) -> float | None:
        """Return a score for the agreement of two nodes of one type, or None if their inputs conflict."""
        is_unmatched = reference_node not in self.matched_reference_nodes
        score = 0.5 * is_unmatched + 0.1 * self._has_name_prefix(node, reference_node)
        for name, reference_name in zip(
            self.dequantized.resolve_inputs(node), reference_inputs, strict=False
        ):
            is_shape_tensor = (
                name in self.dequantized.shape_tensors or reference_name in self.reference.shape_tensors
            )
            if name in self.tensors and self.tensors[name] == reference_name:
                score += 2
            elif (counterpart := self._compare_constants(name, reference_name)) is not None:
                score += 2 * counterpart.similarity
            elif is_shape_tensor or not name or not reference_name:
                continue
            elif name in self.tensors or (name in self.dequantized.constant_names) != (
                reference_name in self.reference.constant_names
            ):
                return None
        for name in node.attributes.keys() & reference_node.attributes.keys():
            if isinstance(node.attributes[name], int | float | str | tuple):
                score -= 3 * (node.attributes[name] != reference_node.attributes[name])
        return score

    @staticmethod
    def _has_name_prefix(node: Node, reference_node: Node) -> bool:
        return bool(reference_node.name) and node.name.startswith(reference_node.name)
