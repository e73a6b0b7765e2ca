"""Derive edits from the diagnosis of each quantizer, and estimate what they cost."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qrun.analysis.repair.calibration import find_producing_layer
from qrun.analysis.repair.edits import Edit, Method, list_removed_quantizers
from qrun.analysis.repair.folding import compute_divisors
from qrun.analysis.repair.output_parts import find_concatenation, list_unquantized_parts
from qrun.analysis.repair.packed_weights import can_widen_operator
from qrun.analysis.repair.rewriter import INT16_OPSET, PER_AXIS_OPSET, RewriteContext
from qrun.analysis.repair.structure import Layer
from qrun.analysis.sensitivity.qdq.quantizers import Quantizer
from qrun.analysis.sensitivity.results import Finding
from qrun.dtype_limits import get_integer_limits

_RANGE_FAULTS = ("narrow", "wide", "mismatch")
_MAX_RANGE_RATIO = 0.7
"""Recalibrating is worth a trial if it shrinks the range to this fraction, which gains 3 dB."""
_MAX_FOLDED_NOISE = 0.6
"""Folding is worth a trial if it is expected to leave this fraction of the rounding noise."""
_WIDE_LAYER_COST = 0.5
"""The work of a layer with 16-bit inputs, relative to one in float."""
_FLOAT_RESULT_COST = 0.25
"""The same for a layer that loses only its 8-bit result, which some runtimes then compute in float."""
_MIN_COST = 0.005
"""The cost of float elementwise operators, as a fraction of the model's."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Upgrade:
    """Edits that buy precision. `noise_reduction` and `added_bytes` are estimates."""

    edits: tuple[Edit, ...]
    noise_reduction: float
    added_bytes: int
    lost_layers: frozenset[Layer]
    """The layers whose inputs or weights then have more than 8 bits."""

    @property
    def float_layers(self) -> frozenset[Layer]:
        return self.lost_layers if self.edits[0].method == "float" else frozenset()

    @property
    def key(self) -> tuple[Method, Quantizer]:
        return self.edits[0].method, self.edits[0].quantizer


class Proposer:
    """Proposes edits of the allowed `methods`. `supports_opset` tells whether the model converts to one."""

    def __init__(
        self,
        context: RewriteContext,
        findings: Mapping[Quantizer, Finding],
        methods: Collection[Method],
        supports_opset: Callable[[int], bool],
    ) -> None:
        self._context = context
        self._structure = structure = context.structure
        self._findings = findings
        self._methods = methods
        self._supports_opset = supports_opset
        self._consumers: dict[Quantizer, list[Layer]] = {quantizer: [] for quantizer in structure.quantizers}
        self._tied_weights: dict[str, list[Quantizer]] = {}
        for layer in structure.layers.values():
            for quantizer in (layer.input, layer.weights):
                if quantizer in self._consumers:
                    self._consumers[quantizer].append(layer)
        for quantizer in structure.quantizers:
            if packed := structure.models.qdq_graph.packed.get(quantizer.source):
                self._tied_weights.setdefault(packed.scale, []).append(quantizer)
        mac_counts = {layer: self._count_macs(layer) for layer in structure.layers.values()}
        total = sum(mac_counts.values()) or 1
        # A small layer in float also costs conversions, so the layer count has the same weight as the MACs.
        self._work_fractions = {
            layer: (count / total + 1 / len(mac_counts)) / 2 for layer, count in mac_counts.items()
        }

    def propose_rewrites(self, quantizers: Iterable[Quantizer]) -> list[Edit]:
        """Return the edits for `quantizers` that keep every layer's bit width."""
        edits = [edit for quantizer in quantizers for edit in self._propose_rewrites(quantizer)]
        folded = (edit.quantizer for edit in edits if edit.method == "fold")
        per_channel = {edit.quantizer for edit in edits if edit.method == "per-channel"}
        weights = dict.fromkeys(
            x for quantizer in folded for x in self._context.fold_sites[quantizer].weights
        )
        return edits + [
            Edit("per-channel", x) for x in weights if x not in per_channel and self._can_split_scale(x)
        ]

    def _propose_rewrites(self, quantizer: Quantizer) -> Iterator[Edit]:
        structure = self._structure
        cause = self._findings[quantizer].cause
        if quantizer.kind != "activation":
            is_bias = any(layer.bias_quantizer is quantizer for layer in structure.layers.values())
            is_requantizable = is_bias or quantizer in structure.weights
            if "recalibrate" in self._methods and cause in _RANGE_FAULTS and is_requantizable:
                yield Edit("recalibrate", quantizer)
            if self._can_split_scale(quantizer):
                yield Edit("per-channel", quantizer)
        elif "split" in self._methods and cause != "rounding" and self._can_split_parts(quantizer):
            yield Edit("split", quantizer)
        elif self._can_drop(quantizer) and not (cause in _RANGE_FAULTS and self.can_recalibrate(quantizer)):
            yield Edit("drop", quantizer)
        else:
            fold = self._propose_fold(quantizer)
            yield from [fold] if fold else []
            if self.can_recalibrate(quantizer) and (
                cause in _RANGE_FAULTS or (not fold and self._get_range_ratio(quantizer) < _MAX_RANGE_RATIO)
            ):
                yield Edit("recalibrate", quantizer)

    def propose_reduced_ranges(self) -> list[Edit]:
        """Return an edit for each layer's weights that can saturate `vpmaddubsw`, in graph order."""
        structure = self._structure
        if "recalibrate" not in self._methods or structure.conventions.reduced_weight_range:
            return []
        return [
            Edit("recalibrate", weights, is_reduced=True)
            for weights, layer in structure.layers_by_weights.items()
            if structure.weights[weights].quantized.dtype == np.int8 and not self._is_depthwise(layer)
        ]

    def can_recalibrate(self, quantizer: Quantizer) -> bool:
        return (
            "recalibrate" in self._methods
            and quantizer in self._structure.activations
            and self._context.calibration.get_ranges(quantizer) is not None
        )

    def _get_range_ratio(self, quantizer: Quantizer) -> float:
        statistics = self._context.calibration.statistics[quantizer.entry_names[0]]
        integer_format = self._structure.get_activation_format(quantizer)
        scale, _ = integer_format.compute_parameters(statistics.low.min(), statistics.high.max())
        return float(scale / self._structure.activations[quantizer].scale.item())

    def _can_split_parts(self, quantizer: Quantizer) -> bool:
        concatenation = find_concatenation(self._structure, quantizer)
        statistics = self._context.calibration.statistics
        return concatenation is not None and all(
            name in statistics and statistics[name].is_valid
            for name in list_unquantized_parts(self._structure, concatenation)
        )

    def _can_split_scale(self, quantizer: Quantizer) -> bool:
        """Return whether `quantizer` rounds weights with one scale, which could be one per channel."""
        return (
            "per-channel" in self._methods
            and quantizer in self._structure.layers_by_weights
            and self._structure.weights[quantizer].params.scale.size == 1
            and self._can_use_opset(quantizer, PER_AXIS_OPSET)
        )

    def _can_use_opset(self, quantizer: Quantizer, opset: int) -> bool:
        nodes = (*quantizer.nodes, *quantizer.dequantize_nodes)
        return all(node.domain or node.origins for node in nodes) or self._supports_opset(opset)

    def _can_drop(self, quantizer: Quantizer) -> bool:
        """Return whether `quantizer` stands between two operators that are not layers."""
        structure = self._structure
        return (
            "drop" in self._methods
            and quantizer.kind == "activation"
            and not quantizer.is_dynamic
            and not self._consumers[quantizer]
            and quantizer.source in structure.graph.producers
            and find_producing_layer(structure, quantizer) is None
            and not any(node.outputs[0] in structure.output_names for node in quantizer.dequantize_nodes)
        )

    def _propose_fold(self, quantizer: Quantizer) -> Edit | None:
        site = self._context.fold_sites.get(quantizer)
        if site is None or "fold" not in self._methods:
            return None
        structure = self._structure
        is_shared = any(not self._is_depthwise(layer) for layer in site.consumers) or any(
            structure.weights[weights].params.scale.size == 1 and not self._can_split_scale(weights)
            for weights in site.weights
        )
        is_symmetric = not quantizer.is_dynamic and structure.get_activation_format(quantizer).is_symmetric
        statistics = self._context.calibration.statistics[quantizer.entry_names[0]]
        divisors = compute_divisors(statistics, is_symmetric, is_shared)
        return Edit("fold", quantizer, divisors) if np.mean(divisors * divisors) < _MAX_FOLDED_NOISE else None

    def _is_depthwise(self, layer: Layer) -> bool:
        assert layer.weights is not None
        return layer.node.op_type == "Conv" and self._structure.weights[layer.weights].values.shape[1] == 1

    def list_upgrades(self, edits: Sequence[Edit], noise: Mapping[Quantizer, float]) -> list[Upgrade]:
        """Return the ways to lower the `noise` of each quantizer after `edits`, with more bits or float."""
        finished = {edit.quantizer for edit in edits if edit.method in ("widen", "drop", "float")}
        removed = set(list_removed_quantizers(edits))
        upgrades = []
        for quantizer in self._structure.quantizers:
            if quantizer in finished or not noise.get(quantizer):
                continue
            packed = self._structure.models.qdq_graph.packed.get(quantizer.source)
            group = self._tied_weights[packed.scale] if packed else [quantizer]
            if quantizer is not group[0]:
                continue
            if quantizer not in removed and self._can_drop(quantizer):
                upgrades.append(self._build_upgrade("drop", group, noise))
                continue
            if "widen" in self._methods and quantizer not in removed and all(map(self._can_widen, group)):
                upgrades.append(self._build_upgrade("widen", group, noise))
            if "float" in self._methods:
                # ONNX Runtime quantizes float weights again if they are between two static quantizers.
                inputs = (layer.input for layer in self._consumers[quantizer] if quantizer.kind == "weight")
                static_inputs = [
                    x for x in inputs if x in self._consumers and not x.is_dynamic and x not in removed
                ]
                upgrades.append(self._build_upgrade("float", [*group, *dict.fromkeys(static_inputs)], noise))
        return upgrades

    def get_bit_width(self, quantizer: Quantizer) -> int:
        if quantizer in self._structure.activations:
            return int(get_integer_limits(self._structure.activations[quantizer].dtype).bits)
        statistics = self._structure.models.statistics.get(quantizer)
        return statistics.bits if statistics else 8

    def _can_widen(self, quantizer: Quantizer) -> bool:
        structure = self._structure
        if operator := structure.get_packed_operator(quantizer):
            return can_widen_operator(operator, structure.get_float_values(quantizer).ndim)
        bits = self.get_bit_width(quantizer)
        if quantizer not in structure.activations:
            return quantizer in structure.weights and bits < 8
        # Integer operators, and operators that move quantized values, need not have a 16-bit form.
        nodes = (*quantizer.nodes, *quantizer.dequantize_nodes)
        is_plain = len(quantizer.quantized_names) == len(quantizer.nodes) and not any(
            x.origins for x in nodes
        )
        return is_plain and (bits < 8 or (bits == 8 and self._can_use_opset(quantizer, INT16_OPSET)))

    def _build_upgrade(
        self, method: Method, group: list[Quantizer], noise: Mapping[Quantizer, float]
    ) -> Upgrade:
        first = group[0]
        bits = self.get_bit_width(first)
        added_bytes = 0
        if first.kind != "activation" and not first.nodes:
            values = self._structure.get_float_values(first)
            added_bytes = values.size * ((8 if method == "widen" else 8 * values.itemsize) - bits) // 8
            if method == "float":  # Tied weights in float differ in layout, so they are stored separately.
                added_bytes += sum(values.nbytes for other in group[1:] if other.kind == "weight")
        lost_layers = {layer for quantizer in group for layer in self._consumers[quantizer]}
        # An integer operator such as QLinearConv does not exist without a quantized result.
        producers = (find_producing_layer(self._structure, x) for x in group if _is_operator_result(x))
        lost_layers.update(self._structure.layers[node] for node in producers if node)
        return Upgrade(
            edits=tuple(Edit(method, quantizer) for quantizer in group),
            noise_reduction=math.fsum(noise.get(quantizer, 0) for quantizer in group),
            added_bytes=added_bytes,
            lost_layers=frozenset(() if method == "widen" and bits < 8 else lost_layers),
        )

    def compute_cost(self, upgrade: Upgrade, lost_layers: Collection[Layer], model_bytes: int) -> float:
        """Return the added fraction of the model's size, plus that of its work which leaves 8 bits."""
        edit = upgrade.edits[0]
        work = math.fsum(self._work_fractions[x] for x in upgrade.lost_layers if x not in lost_layers)
        producer = find_producing_layer(self._structure, edit.quantizer)
        if producer is not None and self._structure.layers[producer] not in lost_layers:
            work += _FLOAT_RESULT_COST * self._work_fractions[self._structure.layers[producer]]
        factor = _WIDE_LAYER_COST if edit.method == "widen" else 1
        return factor * (work + _MIN_COST) + upgrade.added_bytes / model_bytes

    def _count_macs(self, layer: Layer) -> int:
        """Return the MACs of `layer` for one batch or, if the model was not calibrated, for one position."""
        if layer.weights is None or layer.weights.kind != "weight":
            return 0
        shape = self._context.calibration.shapes.get(layer.bias_node.outputs[0])
        position_count = math.prod(shape) // max(shape[layer.channel_axis], 1) if shape else 1
        return self._structure.get_float_values(layer.weights).size * position_count


def _is_operator_result(quantizer: Quantizer) -> bool:
    """Return whether an integer operator of the model, not a QuantizeLinear, does the rounding."""
    return quantizer.kind == "activation" and not quantizer.is_dynamic and bool(quantizer.nodes[0].origins)
