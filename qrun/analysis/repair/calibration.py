"""Measure the per-channel ranges and means of the float model's tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from qrun.analysis.repair.structure import ModelStructure
from qrun.analysis.sensitivity.flat_graph import is_flattened
from qrun.analysis.sensitivity.qdq.quantizers import Quantizer
from qrun.graph.ir import Graph, Node, Value
from qrun.numerics.tensor_like import Array
from qrun.runtime.plan import ExecutionOptions, Plan

_ELEMENTWISE_OPS = frozenset(
    (
        *("Identity", "Relu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf", "Gelu", "Mish"),
        *("Elu", "Selu", "Softplus", "Add", "Sub", "Mul", "Div"),
    )
)
_GRID_SIZE = 4096
_SATURATION_TOLERANCE = 2.0**-15
"""A function counts as constant where it varies by less than this fraction of its range."""


class ChannelStatistics:
    """The minimum, maximum and mean of each index of `axis`, accumulated over batches.

    If `axis` is None or its size varies, the tensor counts as one channel.
    """

    def __init__(self, axis: int | None) -> None:
        self.axis = axis
        self.low: Array = np.zeros(1, np.float32)
        self.high: Array = np.zeros(1, np.float32)
        self._sums: Array = np.zeros(1)
        self._count = 0

    def add_batch(self, x: Array) -> None:
        if not x.size:
            return
        if self.axis is not None and (x.ndim < 2 or (self._count and x.shape[self.axis] != self.low.size)):
            self.axis = None
            self.low = self.low.min(keepdims=True)
            self.high = self.high.max(keepdims=True)
            self._sums = np.zeros(1)
        x = np.ascontiguousarray(x, np.float32)
        axes = tuple(axis for axis in range(x.ndim) if self.axis is None or axis != self.axis % x.ndim)
        self.low = np.minimum(self.low, x.min(axes))
        self.high = np.maximum(self.high, x.max(axes))
        self._sums = self._sums + x.sum(axes, np.float64)
        self._count += x.size // self.low.size

    @property
    def mean(self) -> Array:
        return self._sums / self._count

    @property
    def is_valid(self) -> bool:
        """Whether the tensor had finite values, not all zero."""
        return bool(0 < np.max(self.high - self.low) < np.inf)


@dataclass
class Calibration:
    """The statistics and shapes of the float model's tensors, under the quantized model's names."""

    statistics: dict[str, ChannelStatistics] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def get_ranges(self, quantizer: Quantizer) -> ChannelStatistics | None:
        """Return the statistics of the values that `quantizer` must represent, if they are usable."""
        statistics = self.statistics.get(quantizer.entry_names[0])
        return statistics if statistics and statistics.is_valid else None


def collect_calibration(
    structure: ModelStructure,
    extra_names: Iterable[str],
    batches: Iterable[Mapping[str, Value]],
    options: ExecutionOptions,
) -> Calibration:
    """Measure each activation quantizer's input, each layer's output and `extra_names` on `batches`.

    A model whose activations are not quantized, or are quantized in a subgraph, is not measured.
    """
    graph = structure.models.dequantized_graph
    activations = [quantizer for quantizer in structure.quantizers if quantizer.kind == "activation"]
    calibration = Calibration()
    if not activations or is_flattened(graph):
        return calibration
    axes: dict[str, int | None] = dict.fromkeys(extra_names)
    axes |= {quantizer.entry_names[0]: None for quantizer in activations}
    for layer in structure.layers.values():
        axes[layer.bias_node.outputs[0]] = layer.channel_axis
        if layer.input is not None:
            axes[layer.input.entry_names[0]] = layer.channel_axis
    for quantizer in activations:
        if layer_node := find_producing_layer(structure, quantizer):
            axes[quantizer.entry_names[0]] = structure.layers[layer_node].channel_axis
    names = dict.fromkeys((*axes, *(name for quantizer in activations for name in quantizer.quantized_names)))
    sources = {name: _skip_identities(graph, name) for name in names if name in graph.names}
    shared = {
        (sources[name], axis): ChannelStatistics(axis) for name, axis in axes.items() if name in sources
    }
    input_names = [info.name for info in graph.required_inputs]
    plan = Plan(graph, input_names, list(dict.fromkeys(sources.values())), options)
    for feeds in batches:
        values = plan.run({name: feeds[name] for name in input_names})
        for (source, _), statistics in shared.items():
            statistics.add_batch(values[source])
        calibration.shapes = calibration.shapes or {name: values[sources[name]].shape for name in sources}
    calibration.statistics = {name: shared[sources[name], axes[name]] for name in axes if name in sources}
    for quantizer in structure.activations:
        if ranges := calibration.get_ranges(quantizer):
            _exclude_saturated_values(structure, quantizer, ranges)
    return calibration


def find_producing_layer(structure: ModelStructure, quantizer: Quantizer) -> Node | None:
    """Return the layer whose result `quantizer` rounds, directly or after a Relu or a Clip from zero."""
    producer = structure.graph.producers.get(quantizer.source)
    bounds = structure.models.dequantized_view.get_clamp_bounds(producer)
    if producer is not None and bounds is not None and bounds[0] == 0:
        producer = structure.graph.producers.get(producer.inputs[0])
    return producer if producer in structure.layers else None


def _skip_identities(graph: Graph, name: str) -> str:
    while (node := graph.producers.get(name)) is not None and node.op_type == "Identity":
        name = node.inputs[0]
    return name


def _exclude_saturated_values(
    structure: ModelStructure, quantizer: Quantizer, statistics: ChannelStatistics
) -> None:
    """Narrow `statistics` to where the consumers of `quantizer` vary, such as above -3 for HardSwish."""
    graph = structure.models.dequantized_graph
    constants = structure.models.dequantized_view.constant_values
    resolve_alias = structure.models.dequantized_view.resolve_alias
    functions = dict.fromkeys(quantizer.entry_names)
    pending = list(functions)
    for name in pending:
        for node in graph.consumers.get(name, ()):
            operands = (resolve_alias(operand) for operand in node.reads if operand not in functions)
            is_unary = all(operand in constants and constants[operand].size == 1 for operand in operands)
            if is_unary and node.op_type in _ELEMENTWISE_OPS and node.outputs[0] not in functions:
                functions[node.outputs[0]] = None
                pending.append(node.outputs[0])
    results = [
        name
        for name in functions
        if name in structure.output_names
        or any(node.outputs[0] not in functions for node in graph.consumers.get(name, ()))
    ]
    grid = np.linspace(float(statistics.low.min()), float(statistics.high.max()), _GRID_SIZE)
    feeds = dict.fromkeys(quantizer.entry_names, grid.astype(structure.activations[quantizer].float_dtype))
    varies_from_first = np.zeros(_GRID_SIZE, bool)
    varies_from_last = np.zeros(_GRID_SIZE, bool)
    for result in Plan(graph, feeds, results, ExecutionOptions("numpy")).run(feeds).values():
        y = result.ravel().astype(np.float64)
        tolerance = _SATURATION_TOLERANCE * np.ptp(y)
        varies_from_first |= ~(np.abs(y - y[0]) <= tolerance)
        varies_from_last |= ~(np.abs(y - y[-1]) <= tolerance)
    low = grid[max(int(np.argmax(varies_from_first)) - 1, 0)]
    high = grid[-max(int(np.argmax(varies_from_last[::-1])), 1)]
    statistics.low = np.maximum(statistics.low, min(float(low), 0.0))
    statistics.high = np.minimum(statistics.high, max(float(high), 0.0))
