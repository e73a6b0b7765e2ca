"""The state that a sweep accumulates, and the quantization of one tensor."""

import abc
import copy
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qrun.analysis.quality.positions import find_valid_positions, select_valid_positions
from qrun.analysis.sensitivity.alignment.model_pair import AlignedModels
from qrun.analysis.sensitivity.error_metrics import NoiseAccumulator
from qrun.analysis.sensitivity.model_io import Feeds
from qrun.analysis.sensitivity.output_measure import OutputMeasure
from qrun.analysis.sensitivity.qdq.quantization_grid import QuantizedTensor
from qrun.analysis.sensitivity.qdq.quantizers import Quantizer
from qrun.analysis.sensitivity.qdq.remove_quantizers import Bounds
from qrun.analysis.sensitivity.range_statistics import RangeStatistics
from qrun.graph.ir import Value
from qrun.numerics.tensor_like import Array


class Sweep(abc.ABC):
    """Accumulates the output error that each quantizer causes on its own, in `effects`.

    `accumulated` holds the error inside the quantized model: at each activation quantizer or, in a
    weight-only model, at the output of each weight's layer.
    """

    def __init__(self, models: AlignedModels, measure: OutputMeasure, has_statistics: bool) -> None:
        self._has_statistics = has_statistics
        self.models = models
        self.measure = measure
        self._activations = [quantizer for quantizer in models.quantizers if quantizer.kind == "activation"]
        self.statistics = models.statistics | {
            quantizer: RangeStatistics() for quantizer in self._activations
        }
        self.effects = {
            quantizer: measure.later_measures.get(quantizer.source, measure).create_accumulator()
            for quantizer in models.quantizers
        }
        self.executed: set[Quantizer] = set()
        """The quantizers that ran for at least one sample."""
        self.estimated: set[Quantizer] = set()
        """The quantizers whose effect on at least one batch is an estimate."""
        self._result_names = {
            quantizer: models.find_result_names(quantizer) for quantizer in models.quantizers
        }
        self.accumulated = {
            quantizer: NoiseAccumulator()
            for quantizer in self._activations or models.quantizers
            if has_statistics and self._result_names[quantizer]
        }
        self._input_names = [info.name for info in models.dequantized_graph.required_inputs]
        self._valid_positions: Array | None = None

    def add_batch(self, feeds: Feeds, on_quantizer_done: Callable[[], None]) -> dict[str, Value]:
        """Measure each quantizer on `feeds`, and return the dequantized model's tensors of `measure`."""
        self._valid_positions = find_valid_positions(feeds)
        return self._measure_quantizers(feeds, on_quantizer_done)

    @abc.abstractmethod
    def _measure_quantizers(
        self, feeds: Feeds, on_quantizer_done: Callable[[], None]
    ) -> dict[str, Value]: ...

    def _compute_rounded_constants(self, quantizer: Quantizer) -> dict[str, Array]:
        """Return the dequantized values of `quantizer`, if it is a constant, and of its biases."""
        constants: dict[str, Array] = {}
        for member in (quantizer, *quantizer.biases):
            if member.kind != "activation":
                values = member.quantize_source(self.models.qdq_graph, self.models.qdq_graph.constants).values
                constants |= dict.fromkeys(member.entry_names, values)
        return constants

    def _add_accumulated_error(self, quantizer: Quantizer, name: str, actual: Array, expected: Array) -> None:
        bounds = self._get_consumer_bounds(name)
        self.accumulated[quantizer].add_batch(
            *(
                _clip_to_bounds(select_valid_positions(x, self._valid_positions), bounds)
                for x in (actual, expected)
            )
        )

    def _get_consumer_bounds(self, name: str) -> Bounds | None:
        """Return the bounds of a Relu or Clip that alone consumes `name`. It discards errors beyond them."""
        view = self.models.dequantized_view
        return view.get_clamp_bounds(view.find_sole_consumer(view.resolve_alias(name)))

    def _quantize_activation(self, quantizer: Quantizer, x: Array) -> QuantizedTensor:
        qdq_graph = self.models.qdq_graph
        names = (name for node in (*quantizer.nodes, *quantizer.dequantize_nodes) for name in node.inputs[1:])
        parameters = {name: qdq_graph.constants[name] for name in names if name in qdq_graph.constants}
        return quantizer.quantize_source(qdq_graph, {**parameters, quantizer.source: x})

    def _add_statistics(self, quantizer: Quantizer, x: Array, quantized_tensor: QuantizedTensor) -> float:
        """Add the activation `x` to the statistics of `quantizer`, and return its noise-to-signal ratio."""
        if not self._has_statistics:
            return 0.0
        consumer_bounds = self._get_consumer_bounds(quantizer.source)
        absorbed_bounds = self.models.originals.absorbed.get(quantizer.entry_names[0])
        original = _clip_to_bounds(x, absorbed_bounds or consumer_bounds)
        rounded = replace(quantized_tensor, values=_clip_to_bounds(quantized_tensor.values, consumer_bounds))
        channel_axis = self._find_channel_axis(quantizer, x)
        valid_positions = self._valid_positions
        if valid_positions is not None and x.shape[:2] == valid_positions.shape and channel_axis == -1:
            original, rounded = original[valid_positions], rounded.select_elements(valid_positions)
        statistics = self.statistics[quantizer]
        earlier = copy.copy(statistics.local_error)
        statistics.add_batch(original, rounded, channel_axis)
        signal = statistics.local_error.signal - earlier.signal
        return (statistics.local_error.noise - earlier.noise) / (signal or 1.0)

    def _find_channel_axis(self, quantizer: Quantizer, x: Array) -> int:
        """Return the axis of the activation `x` along which its magnitudes are compared."""
        models = self.models
        reference_name = models.matching.tensors.get(models.dequantized_view.resolve_alias(quantizer.source))
        for name, parts in self.effects[quantizer].measure.parts.items():
            if models.reference_view.resolve_alias(name) == reference_name and parts.axis < x.ndim:
                return parts.axis
        feeds_convolution = any(node.op_type.startswith("Conv") for node in models.find_consumers(quantizer))
        is_channels_last = quantizer.source in models.qdq_graph.channels_last_ranks
        return 1 if (feeds_convolution or x.ndim > 3) and not is_channels_last else -1


def _clip_to_bounds(x: Array, bounds: Bounds | None) -> Array:
    return x if bounds is None else np.clip(x, *bounds)
