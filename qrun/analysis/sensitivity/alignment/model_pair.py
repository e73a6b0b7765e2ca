"""Recover the original weights and the absorbed activation functions from the float model."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from statistics import median

import numpy as np

from qrun.analysis.quality.parallel import map_in_threads
from qrun.analysis.sensitivity.alignment.equalization import GainFit, fit_channel_gains
from qrun.analysis.sensitivity.alignment.gain_paths import GainPaths
from qrun.analysis.sensitivity.alignment.graph_matching import (
    MIN_SIMILARITY,
    Counterpart,
    find_concatenated_constants,
    find_constant,
    match_graphs,
)
from qrun.analysis.sensitivity.alignment.graph_view import GraphView
from qrun.analysis.sensitivity.alignment.linear_layer import extract_layer, get_channel_axis
from qrun.analysis.sensitivity.alignment.weight_layout import find_stored_name, find_weight_layout
from qrun.analysis.sensitivity.flat_graph import ROOT_TOKEN, flatten_subgraphs, restore_subgraphs
from qrun.analysis.sensitivity.model_io import MODEL_ORDER_REMEDY, IoMapping
from qrun.analysis.sensitivity.qdq.canonicalize import is_quantized_node
from qrun.analysis.sensitivity.qdq.expand_to_qdq import QdqGraph
from qrun.analysis.sensitivity.qdq.quantizers import Quantizer, find_quantizers
from qrun.analysis.sensitivity.qdq.remove_quantizers import OriginalValues, remove_quantizers
from qrun.analysis.sensitivity.range_statistics import RangeStatistics
from qrun.errors import ModelError
from qrun.graph.dtypes import is_float
from qrun.graph.ir import Graph, Node
from qrun.graph.op_traits import SELECTION_OPS, SHAPE_QUERY_OPS
from qrun.numerics.tensor_like import Array

_CANCELLATION_MARGIN_DB = 6
"""An output SQNR this far above that of the mismatched weights shows that their errors cancel."""
_RESCALING_MARGIN_DB = 3
"""Removing the rounding of rescaled weights gains more, unless a wrong scale dominates the error."""


class AlignedModels:
    """A quantized model aligned with its float model.

    `all_quantizers` lists the removable quantizers, and `quantizers` those of them that are ranked.
    `opaque_nodes` names the quantize nodes that cannot be removed. `dequantized_graph` is the model with its
    quantizers removed and the float weights restored. `measure_sqnr` evaluates a graph on one batch, and
    `output_sqnr_db` is its result for `quantized`, if known. If a subgraph has quantizers, all graphs here
    are flattened.
    """

    def __init__(
        self,
        reference: Graph,
        quantized: Graph,
        io_mapping: IoMapping,
        output_sqnr_db: float | None,
        measure_sqnr: Callable[[Graph], float],
        thread_count: int = 1,
    ) -> None:
        measure_quantized = functools.partial(measure_sqnr, quantized)
        bodies = (body for node in quantized.nodes for body in node.subgraphs.values())
        if any(is_quantized_node(node) for body in bodies for node in body.walk_nodes()):
            reference, quantized = flatten_subgraphs(reference), flatten_subgraphs(quantized)
        self.qdq_graph = qdq_graph = QdqGraph(quantized)
        self.all_quantizers, self.opaque_nodes = find_quantizers(qdq_graph)
        self._quantizers_by_tensor = {
            name: quantizer for quantizer in self.all_quantizers for name in quantizer.quantized_names
        }
        self._dequantized_constants: dict[Quantizer, Array] = {}
        for quantizer in self.all_quantizers:
            if quantizer.source in qdq_graph.packed:
                self._dequantized_constants[quantizer] = qdq_graph.constants[quantizer.source]
            elif quantizer.kind != "activation":
                self._dequantized_constants[quantizer] = quantizer.quantize_source(
                    qdq_graph, qdq_graph.constants
                ).values
        stored_quantizers = [
            quantizer for quantizer in self._dequantized_constants if not quantizer.quantize_node
        ]
        self.originals = OriginalValues(
            {quantizer.source: self._dequantized_constants[quantizer] for quantizer in stored_quantizers}
        )
        ignore_layout = qdq_graph.has_channels_last_nodes
        self.dequantized_view = GraphView(
            remove_quantizers(qdq_graph, self.all_quantizers, self.originals), ignore_layout
        )
        self.reference_view = GraphView(reference, ignore_layout)
        inputs = {**io_mapping.inputs, ROOT_TOKEN: ROOT_TOKEN}
        self.matching = match_graphs(self.dequantized_view, self.reference_view, inputs, io_mapping.outputs)
        self._channel_axes = {
            quantizer: self._match_constant(quantizer) for quantizer in self._dequantized_constants
        }
        self._raise_if_unrelated()
        self._assign_absorbed_clamps()
        self.statistics: dict[Quantizer, RangeStatistics] = {}
        self._measure_constants(self._dequantized_constants, thread_count)
        self.rescaled = self._rescale_float_weights(measure_sqnr)
        """The quantizers of the weights that equalization or smoothing multiplied by per-channel gains."""
        self.altered = self._find_altered_weights(
            measure_quantized if output_sqnr_db is None else lambda: output_sqnr_db
        )
        """The quantizers of weights and biases that were deliberately changed before quantization."""
        self.quantizers = [
            quantizer
            for quantizer in self.all_quantizers
            if quantizer.kind == "activation"
            or (quantizer in self.statistics and quantizer not in self.altered)
        ]
        self._attach_biases()
        for quantizer in stored_quantizers:
            if (
                quantizer not in self.altered
                and (original := self._get_original_values(quantizer)) is not None
            ):
                self.originals.values[quantizer.source] = original
        # The dequantized weights are as large as the float model, and a sweep needs only one at a time.
        self._dequantized_constants.clear()
        qdq_graph.release_packed_weights()
        self.dequantized_view.replace_constants(self.originals.values)
        self.dequantized_graph = remove_quantizers(qdq_graph, self.all_quantizers, self.originals)

    def find_consumers(self, quantizer: Quantizer) -> list[Node]:
        """Return the dequantized model's nodes that compute with the values of `quantizer`."""
        direct_consumers = self.dequantized_view.find_value_consumers(
            self.dequantized_view.resolve_alias(quantizer.entry_names[0])
        )
        if quantizer.kind != "activation" and direct_consumers:
            return direct_consumers
        names = [node.outputs[0] for node in quantizer.dequantize_nodes]
        consumers: list[Node] = []
        for name in names:
            for node in self.dequantized_view.graph.consumers.get(name, ()):
                if node.outputs[0] in self.dequantized_view.constant_names:
                    names += node.outputs
                elif node.op_type not in SHAPE_QUERY_OPS and node.op_type != "Identity":
                    consumers.append(node)
        return list(dict.fromkeys(consumers))

    def find_result_names(self, quantizer: Quantizer) -> list[str]:
        """Return the first float tensors that depend on `quantizer`: for a constant, its layers' outputs."""
        is_activation = quantizer.kind == "activation"
        nodes = quantizer.dequantize_nodes if is_activation else self.find_consumers(quantizer)
        return [node.outputs[0] for node in nodes]

    def _get_original_values(self, quantizer: Quantizer) -> Array | None:
        """Return the float values of a constant before quantization, or None if it has no counterpart."""
        if quantizer.quantize_node:
            return self.qdq_graph.constants[quantizer.source]
        counterpart = self.matching.constants.get(quantizer.source)
        dtype = self._dequantized_constants[quantizer].dtype
        return counterpart.value.astype(dtype, copy=False) if counterpart else None

    def _find_layer(self, quantizer: Quantizer) -> Node | None:
        consumers = self.find_consumers(quantizer)
        return next((node for node in consumers if extract_layer(self.dequantized_view, node)), None)

    def _match_constant(self, quantizer: Quantizer) -> int:
        """Match a constant that no matched node reads directly, and return its output channel axis."""
        constants = self.matching.constants
        view = self.dequantized_view
        layer = self._find_layer(quantizer)
        layout = find_weight_layout(view, layer, quantizer.source) if layer else None
        if layout and (counterpart := constants.get(view.resolve_inputs(layout.layer)[1])):
            name = find_stored_name(self.reference_view, counterpart.name)
            value = layout.convert_to_stored(counterpart.value)
            constants.setdefault(quantizer.source, replace(counterpart, name=name, value=value))
        values = self._dequantized_constants[quantizer]
        if quantizer.source not in constants and (
            counterpart := find_constant(values, self.reference_view)
            or find_concatenated_constants(values, self.reference_view)
        ):
            constants[quantizer.source] = counterpart
        if layout:
            return layout.find_channel_axis()
        return get_channel_axis(layer) if layer else 0

    def _measure_constants(self, quantizers: Collection[Quantizer], thread_count: int = 1) -> None:
        results = map_in_threads(self._compute_statistics, quantizers, thread_count)
        self.statistics |= {
            quantizer: statistics
            for quantizer, statistics in zip(quantizers, results, strict=True)
            if statistics
        }

    def _compute_statistics(self, quantizer: Quantizer) -> RangeStatistics | None:
        if (original := self._get_original_values(quantizer)) is None:
            return None
        quantized_tensor = quantizer.quantize_source(self.qdq_graph, self.qdq_graph.constants)
        statistics = RangeStatistics()
        statistics.add_batch(original, quantized_tensor, self._channel_axes[quantizer])
        return statistics

    def _rescale_float_weights(self, measure_sqnr: Callable[[Graph], float]) -> list[Quantizer]:
        """Apply to the float weights the gains of equalization or smoothing, and return their quantizers.

        Such gains cancel across layers, whereas a wrong scale, which is also a gain, corrupts the output.
        """
        originals = {
            quantizer: values
            for quantizer in self.statistics
            if not quantizer.quantize_node and (values := self._get_original_values(quantizer)) is not None
        }
        if not any(self.statistics[quantizer].is_mismatched for quantizer in originals):
            return []
        fitted, corrected_vectors = self._fit_gains(originals)
        if not fitted:
            return []
        # A bias or a normalization weight has one value per gain, so its dequantized value is the estimate.
        vectors = {
            quantizer: self._dequantized_constants[quantizer]
            for quantizer, original in originals.items()
            if original.squeeze().ndim < 2 and self.statistics[quantizer].is_mismatched
        }

        def measure_with(values: Mapping[Quantizer, Array]) -> float:
            overrides = {quantizer.source: value for quantizer, value in values.items()}
            candidate = replace(self.originals, values=self.originals.values | overrides)
            return measure_sqnr(
                restore_subgraphs(remove_quantizers(self.qdq_graph, self.all_quantizers, candidate))
            )

        rescaled_sqnr_db = measure_with(originals | fitted | vectors | corrected_vectors)
        # Smoothing also changes float constants, which the unscaled weights then contradict.
        is_required = rescaled_sqnr_db > measure_with(originals) + _CANCELLATION_MARGIN_DB
        if not is_required and not (
            len(fitted) > 1 and rescaled_sqnr_db > measure_with({}) + _RESCALING_MARGIN_DB
        ):
            return []
        biases = {quantizer: values for quantizer, values in vectors.items() if quantizer.kind == "bias"}
        for quantizer, values in (fitted | biases | corrected_vectors).items():
            counterpart = self.matching.constants.get(
                quantizer.source, Counterpart(quantizer.source, values, 1.0)
            )
            self.matching.constants[quantizer.source] = replace(counterpart, value=values)
            self._measure_constants([quantizer])
        return list(fitted)

    def _fit_gains(
        self, originals: Mapping[Quantizer, Array]
    ) -> tuple[dict[Quantizer, Array], dict[Quantizer, Array]]:
        """Return the float values of the rescaled weights, and of the quantized vectors that cancel them."""
        fits: dict[Quantizer, GainFit] = {}
        layer_fits: dict[Node, GainFit] = {}
        for quantizer, original in originals.items():
            layer = self._find_layer(quantizer)
            group_count = layer.attributes.get("group", 1) if layer else 1
            if fit := fit_channel_gains(original, self._dequantized_constants[quantizer], group_count):
                fits[quantizer] = fit
                if layer and self.dequantized_view.resolve_inputs(layer)[1] == quantizer.source:
                    layer_fits[layer] = fit
        vectors = {
            quantizer.source: quantizer
            for quantizer, values in self._dequantized_constants.items()
            if not quantizer.quantize_node and values.squeeze().ndim == 1 and quantizer not in fits
        }
        lsbs = {
            name: quantizer.quantize_source(self.qdq_graph, self.qdq_graph.constants).params.lsb.max()
            for name, quantizer in vectors.items()
        }
        corrected = GainPaths(self.dequantized_view, self.matching, layer_fits, lsbs).correct_gains()
        return (
            {quantizer: fit.compute_values() for quantizer, fit in fits.items()},
            {vectors[name]: values for name, values in corrected.items() if name in vectors},
        )

    def _raise_if_unrelated(self) -> None:
        """Raise ModelError if under half of the weights match, or of the nodes if there are no weights."""
        values = {**self.dequantized_view.constant_values, **self.originals.values}
        weights = [
            name
            for name, value in values.items()
            if isinstance(value, np.ndarray)
            and is_float(value.dtype)
            and value.size >= 16
            and value.squeeze().ndim > 1
            and name in self.dequantized_view.graph.constants
            and np.ptp(value) != 0
        ]
        counterparts = [self.matching.constants.get(name) for name in weights]
        if weights:
            matched_count = sum(c is not None and c.similarity >= MIN_SIMILARITY for c in counterparts)
            total_count = len(weights)
            noun = "weights"
        else:
            matched_count = len(self.matching.nodes)
            total_count = len(self.dequantized_view.nodes)
            noun = "nodes"
        if 2 * matched_count < total_count:
            raise ModelError(
                f"the models are unrelated: {matched_count:,} of the {total_count:,} {noun} of the second "
                "resemble any of the first.",
                MODEL_ORDER_REMEDY,
            )

    def _find_altered_weights(self, measure_output_sqnr: Callable[[], float]) -> list[Quantizer]:
        """Return the quantizers of weights and biases that were trained or transformed beyond a gain.

        Such changes preserve the output, whereas a single wrong scale corrupts it.
        """
        mismatched = [
            quantizer
            for quantizer, statistics in self.statistics.items()
            if quantizer.kind == "weight" and statistics.is_mismatched
        ]
        if self.rescaled:  # The gains of a vector cannot be told apart from its rounding.
            return [
                quantizer
                for quantizer in mismatched
                if self._dequantized_constants[quantizer].squeeze().ndim < 2
            ]
        weight_sqnrs_db = [self.statistics[quantizer].local_error.sqnr_db for quantizer in mismatched]
        if len(mismatched) < 2 or measure_output_sqnr() < median(weight_sqnrs_db) + _CANCELLATION_MARGIN_DB:
            return []
        return mismatched + [
            quantizer
            for quantizer, statistics in self.statistics.items()
            if quantizer.kind == "bias" and statistics.is_mismatched
        ]

    def _attach_biases(self) -> None:
        """Merge each bias into another quantizer, unless its error is its own.

        A valid bias joins its layer's weights. A mismatched bias whose scale is the product of the input and
        weight scales joins the quantizer that supplied the wrong factor.
        """
        stored_quantizers = {quantizer.source: quantizer for quantizer in self._dequantized_constants}
        for bias in [quantizer for quantizer in self.quantizers if quantizer.kind == "bias"]:
            input_quantizer, weight_quantizer = (
                self._quantizers_by_tensor.get(name)
                for name in self.qdq_graph.bias_scales.get(bias.source, ("", ""))
            )
            statistics = self.statistics[bias]
            owner: Quantizer | None
            if statistics.is_mismatched or statistics.sums["clipped"]:
                if weight_quantizer in self.statistics and self.statistics[weight_quantizer].is_mismatched:
                    owner = weight_quantizer
                else:
                    owner = input_quantizer if statistics.is_mismatched else None
            else:
                operands = (
                    find_stored_name(self.dequantized_view, name)
                    for node in self.find_consumers(bias)
                    for name in self.dequantized_view.resolve_inputs(node)[1:2]
                )
                owner = weight_quantizer or next(map(stored_quantizers.get, operands), None)
            if owner is not None and owner is not bias and owner in self.quantizers:
                owner.biases.append(bias)
                self.quantizers.remove(bias)

    def _assign_absorbed_clamps(self) -> None:
        """Assign each missing Relu or Clip to the preceding quantizer, looking through `SELECTION_OPS`."""
        last_quantize_nodes: dict[str, list[Node]] = {}
        for node in self.qdq_graph.graph.nodes:
            quantizer = self._quantizers_by_tensor.get(node.outputs[0])
            if quantizer is not None and node in quantizer.nodes and not quantizer.is_dynamic:
                source = self.dequantized_view.resolve_alias(node.inputs[0])
                earlier = last_quantize_nodes.get(source, [])
                last_quantize_nodes[source] = [
                    *(other for other in earlier if other.inputs[0] == node.inputs[0]),
                    node,
                ]
        for name, (_, bounds) in self.matching.missing_clamps.items():
            while (
                name not in last_quantize_nodes
                and (producer := self.dequantized_view.graph.producers.get(name))
                and producer.op_type in SELECTION_OPS
            ):
                name = self.dequantized_view.resolve_alias(producer.inputs[0])
                if self.dequantized_view.find_sole_consumer(name) is not producer:
                    name = ""
            self.originals.absorbed.update(
                {node.outputs[0]: bounds for node in last_quantize_nodes.get(name, ())}
            )
