"""Find the factors of per-channel gains that must cancel between a layer's input and the layer before it."""

from collections.abc import Iterator, Mapping

import numpy as np

from qrun.analysis.sensitivity.alignment.equalization import ChannelGains, GainFit, cancel_gains
from qrun.analysis.sensitivity.alignment.graph_matching import Matching
from qrun.analysis.sensitivity.alignment.graph_view import GraphView
from qrun.analysis.sensitivity.alignment.linear_layer import get_channel_axis
from qrun.graph.ir import Node
from qrun.graph.op_traits import RESHAPE_OPS
from qrun.numerics.tensor_like import Array

_GAIN_PRESERVING_OPS = RESHAPE_OPS | {
    "Relu",
    "LeakyRelu",
    "PRelu",
    "MaxPool",
    "AveragePool",
    "GlobalAveragePool",
    "Pad",
    "Transpose",
}


class GainPaths:
    """Corrects the gains in `fits`, which has the layers of `view` whose weights were rescaled.

    `vector_lsbs` has the LSB of each quantized constant, by name.
    """

    def __init__(
        self,
        view: GraphView,
        matching: Matching,
        fits: Mapping[Node, GainFit],
        vector_lsbs: Mapping[str, Array],
    ) -> None:
        self._view = view
        self._matching = matching
        self._fits = fits
        self._vector_lsbs = vector_lsbs
        self._vectors: dict[str, tuple[Array, ChannelGains]] = {}

    def correct_gains(self) -> dict[str, Array]:
        """Make the gains cancel on each path, and return the corrected values of the constants on them."""
        corrected: set[ChannelGains] = set()
        for layer in self._fits:
            factors = [self._get_gains(layer)[0], *self._iterate_factors(layer)]
            if not self._is_depthwise(layer) and cancel_gains(factors):
                corrected.update(factors)
        for layer in self._fits:
            # No later layer compensates these output gains, so they may be constant.
            if (output_gains := self._get_gains(layer)[1]) not in corrected:
                cancel_gains([output_gains])
        return {
            name: original * gains.values.reshape(original.shape).astype(original.dtype)
            for name, (original, gains) in self._vectors.items()
            if gains in corrected
        }

    def _get_gains(self, layer: Node) -> tuple[ChannelGains, ChannelGains]:
        """Return the gains of the input channels and of the output channels of `layer`."""
        axis = get_channel_axis(layer)
        return self._fits[layer].axis_gains[1 - axis], self._fits[layer].axis_gains[axis]

    def _is_depthwise(self, layer: Node) -> bool:
        return 1 < self._fits[layer].group_count == len(self._fits[layer].original)

    def _iterate_factors(self, layer: Node) -> Iterator[ChannelGains]:
        """Yield the gains on the way back from the input of `layer`, up to a node that mixes channels."""
        view = self._view
        name = view.resolve_alias(layer.inputs[0])
        while (node := view.graph.producers.get(name)) is not None:
            inputs = view.resolve_inputs(node)
            constant_names = [each for each in inputs if each in view.constant_values]
            name = next((each for each in inputs if each not in view.constant_names), "")
            if node in self._fits:
                input_gains, output_gains = self._get_gains(node)
                if not self._is_depthwise(node):
                    yield output_gains
                    return
                yield input_gains  # With one weight row per channel, these hold the entire gain.
            elif constant_names and (node.op_type == "Mul" or "LayerNorm" in node.op_type):
                if view.constant_values[constant_names[0]].size > 1:
                    yield self._get_vector_gains(constant_names[0])
                if node.op_type != "Mul":
                    return
            elif node.op_type not in _GAIN_PRESERVING_OPS and not (node.op_type == "Add" and constant_names):
                return

    def _get_vector_gains(self, name: str) -> ChannelGains:
        """Return the ratio of the constant `name` to its counterpart, or to 1 if smoothing added it."""
        if name not in self._vectors:
            values = self._view.constant_values[name]
            counterpart = self._matching.constants.get(name)
            original = counterpart.value if counterpart else np.ones_like(values)
            flat = values.ravel().astype(np.float64)
            rounding_variance = np.square(self._vector_lsbs.get(name, 0.0), dtype=np.float64) / 12
            is_known = (flat != 0) & (original.ravel() != 0)
            self._vectors[name] = (
                original,
                ChannelGains(
                    np.where(is_known, flat / original.ravel(), 0),
                    np.where(is_known, rounding_variance / flat**2, np.inf),
                ),
            )
        return self._vectors[name][1]
