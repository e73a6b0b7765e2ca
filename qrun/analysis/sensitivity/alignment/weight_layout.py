"""Follow a stored weight through the Transpose and Reshape nodes between its quantizer and its layer."""

from dataclasses import dataclass, replace

import numpy as np

from qrun.analysis.sensitivity.alignment.graph_view import GraphView
from qrun.analysis.sensitivity.alignment.linear_layer import get_channel_axis
from qrun.graph.ir import Node
from qrun.graph.op_traits import RESHAPE_OPS
from qrun.numerics.tensor_like import Array
from qrun.runtime.plan import evaluate_constants

_LAYOUT_OPS = RESHAPE_OPS | {"Transpose", "Identity"}


@dataclass(frozen=True)
class WeightLayout:
    """For each element of the weight that `layer` reads, its flat index in a tensor of `stored_shape`."""

    layer: Node
    indices: Array
    stored_shape: tuple[int, ...]

    def convert_to_stored(self, weight: Array) -> Array:
        """Return `weight`, which has the layer's layout, in the stored layout."""
        stored = np.empty(weight.size, weight.dtype)
        stored[self.indices] = weight
        return stored.reshape(self.stored_shape)

    def find_channel_axis(self) -> int:
        """Return the stored axis along which the layer's first two output channels differ."""
        channels = np.moveaxis(self.indices, get_channel_axis(self.layer), 0)
        return int(np.argmax(np.unravel_index(channels[:2][-1].flat[0], self.stored_shape)))


def find_stored_name(view: GraphView, name: str) -> str:
    """Return the tensor that the constant `name` is a transposed or reshaped copy of, or `name` itself."""
    while (node := view.graph.producers.get(name)) is not None and node.op_type in _LAYOUT_OPS:
        name = node.inputs[0]
    return name


def find_weight_layout(view: GraphView, layer: Node, source: str) -> WeightLayout | None:
    """Return the layout of the weight of `layer` if it is a rearranged copy of the constant `source`."""
    name = view.resolve_inputs(layer)[1]
    if name == source or find_stored_name(view, name) != source or not view.graph.constants[source].size:
        return None
    stored = view.graph.constants[source]
    constants = {**view.graph.constants, source: np.arange(stored.size).reshape(stored.shape)}
    indices = evaluate_constants(replace(view.graph, constants=constants), [name])[name]
    return WeightLayout(layer, indices, stored.shape)
