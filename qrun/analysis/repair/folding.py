"""Store an activation as `x / s`, with one divisor per channel, and find where `s` folds into weights."""

from dataclasses import dataclass

import numpy as np

from qrun.analysis.repair.calibration import Calibration, ChannelStatistics, find_producing_layer
from qrun.analysis.repair.structure import Layer, ModelStructure
from qrun.analysis.sensitivity.qdq.quantizers import Quantizer
from qrun.graph.ir import Node
from qrun.graph.op_traits import RESHAPE_OPS, SHAPE_QUERY_OPS
from qrun.numerics.tensor_like import Array

_CHANNEL_PRESERVING_OPS = RESHAPE_OPS | {"Identity", "Relu", "MaxPool", "Resize"}
"""Each output channel depends only on the same input channel, if the first two dimensions are unchanged."""
_MIN_DIVISOR = 1 / 64
"""A channel that is nearly constant on the samples may be larger on other data."""
_CHANNEL_HEADROOM = 1.5
"""A channel's own extreme is a noisier estimate than the tensor's, so its range gets this margin."""
_NEGATIVE_RANGE_RATIOS = tuple(2.0**exponent for exponent in range(-4, 5))


@dataclass(frozen=True, kw_only=True)
class FoldSite:
    """The neighbors of a quantizer whose tensor has its channels on `axis`."""

    axis: int
    producer: Layer | None
    """The layer whose weights absorb the division. Without one, a Mul precedes the quantizer."""
    consumers: tuple[Layer, ...]
    """The layers whose weights absorb the multiplication."""
    other_consumers: dict[Node, list[Node]]
    """For each DequantizeLinear, the consumers that read its result through a Mul."""

    @property
    def weights(self) -> list[Quantizer]:
        return [layer.weights for layer in (self.producer, *self.consumers) if layer and layer.weights]


def find_fold_site(
    structure: ModelStructure, calibration: Calibration, quantizer: Quantizer
) -> FoldSite | None:
    """Return where the divisors of `quantizer` would go, or None if its tensor must stay as it is."""
    graph = structure.graph
    statistics = calibration.get_ranges(quantizer)
    if statistics is None or statistics.axis is None or statistics.low.size < 2:
        return None
    if quantizer not in structure.activations and not structure.is_dynamic_activation(quantizer):
        return None
    absorbed = (structure.models.originals.absorbed.get(name) for name in quantizer.quantized_names)
    if any(bounds and bounds[0] != 0 for bounds in absorbed):
        return None
    shape = calibration.shapes[quantizer.entry_names[0]]
    axis = statistics.axis % len(shape)
    movements = _find_movements(structure, calibration, quantizer, axis)
    if movements is None:
        return None
    consumers: list[Layer] = []
    other_consumers: dict[Node, list[Node]] = {}
    for dequantize_node in quantizer.dequantize_nodes:
        name = dequantize_node.outputs[0]
        rank = len(calibration.shapes[dequantize_node.inputs[0]])
        if name in structure.output_names:
            return None
        for node in graph.consumers.get(name, ()):
            layer = structure.layers.get(node)
            if layer and _can_scale_input(layer, name) and layer.channel_axis % rank == axis:
                consumers.append(layer)
            elif layer or node.subgraphs or _is_residual_sum(structure, node):
                return None
            elif node not in movements and node.op_type not in SHAPE_QUERY_OPS:
                other_consumers.setdefault(dequantize_node, []).append(node)
    if not quantizer.is_dynamic and _is_residual_sum(structure, graph.producers.get(quantizer.source)):
        return None
    producer = _find_scalable_producer(structure, quantizer)
    if producer is None and any(
        node.origins and graph.producers.get(node.inputs[0]) in structure.layers
        for node in quantizer.nodes
        if not quantizer.is_dynamic
    ):
        return None  # A Mul between the layer and its quantizer would split an integer operator.
    return FoldSite(axis=axis, producer=producer, consumers=tuple(consumers), other_consumers=other_consumers)


def _find_movements(
    structure: ModelStructure, calibration: Calibration, quantizer: Quantizer, axis: int
) -> set[Node] | None:
    """Return the nodes that move the values of `quantizer`, or None unless all keep the channels apart."""
    graph = structure.graph
    leading_shape = calibration.shapes[quantizer.entry_names[0]][:2]
    movements: set[Node] = set()
    for name in quantizer.quantized_names:
        if name in quantizer.entry_names:
            continue
        node: Node | None = graph.producers[name]
        if node in quantizer.nodes:
            moved_name = node.inputs[0]
            if moved_name in structure.output_names or set(graph.consumers[moved_name]) - set(
                quantizer.nodes
            ):
                return None
            node = graph.producers[moved_name]
            if node in quantizer.dequantize_nodes:
                return None
            if graph.producers.get(node.inputs[0]) not in quantizer.dequantize_nodes:
                return None
        if node is None or node.op_type not in _CHANNEL_PRESERVING_OPS:
            return None
        if axis != 1 or calibration.shapes.get(name, ())[:2] != leading_shape:
            return None
        movements.add(node)
    return movements


def _can_scale_input(layer: Layer, name: str) -> bool:
    node = layer.node
    return layer.output_axis is not None and name not in node.inputs[1:] and not node.attributes.get("transA")


def _is_residual_sum(structure: ModelStructure, node: Node | None) -> bool:
    constant_names = structure.models.dequantized_view.constant_names
    return node is not None and node.op_type == "Add" and constant_names.isdisjoint(node.inputs)


def _find_scalable_producer(structure: ModelStructure, quantizer: Quantizer) -> Layer | None:
    """Return the layer whose result only `quantizer` reads, if its weights and bias can be divided."""
    node = find_producing_layer(structure, quantizer)
    if node is None or quantizer.is_dynamic:
        return None
    layer = structure.layers[node]
    result = node.outputs[0]
    if (
        layer.output_axis is None
        or layer.weights is None
        or quantizer.source in structure.output_names
        or set(structure.graph.consumers[quantizer.source]) - set(quantizer.nodes)
        or (result != quantizer.source and structure.find_sole_consumer(result) is None)
    ):
        return None
    channel_count = structure.graph.constants[layer.weights.source].shape[layer.output_axis]
    has_scalable_bias = layer.bias_name and structure.graph.constants[layer.bias_name].size == channel_count
    return layer if has_scalable_bias or not any(node.inputs[2:]) else None


def compute_divisors(statistics: ChannelStatistics, is_symmetric: bool, is_shared: bool) -> Array:
    """Return each channel's range relative to the largest, as float32.

    With `is_shared`, the result is its square root, which divides the imbalance between the activation and
    weights that have one scale for several of its channels.
    """
    low = -statistics.low.astype(np.float64)
    high = statistics.high.astype(np.float64)
    magnitudes = np.maximum(np.maximum(low, high), np.finfo(np.float32).tiny)
    # All channels share a zero point. Choose the one that wastes the least of their ranges.
    ratios = (1.0,) if is_symmetric else _NEGATIVE_RANGE_RATIOS
    extents = min(
        (np.maximum(high, low / ratio) * (1 + ratio) for ratio in ratios),
        key=lambda candidate: np.sum(candidate / magnitudes),
    )
    divisors = np.clip(_CHANNEL_HEADROOM * extents / extents.max(), _MIN_DIVISOR, 1)
    return (np.sqrt(divisors) if is_shared else divisors).astype(np.float32)


def scale_input_channels(layer: Layer, weights: Array, factors: Array) -> Array:
    """Return the stored `weights` of `layer`, with each input channel multiplied by its factor."""
    assert layer.output_axis is not None
    if layer.node.op_type != "Conv":
        return weights * align_to_axis(factors, 1 - layer.output_axis, weights.ndim)
    group_count = layer.node.attributes.get("group", 1)
    rows = np.repeat(factors.reshape(group_count, -1), len(weights) // group_count, axis=0)
    return weights * rows.reshape(*rows.shape, *[1] * (weights.ndim - 2))


def align_to_axis(vector: Array, axis: int, rank: int) -> Array:
    """Return `vector` in the shape that broadcasts along `axis` of a tensor with `rank` axes."""
    return vector.reshape(-1, *[1] * (rank - 1 - axis % rank))
