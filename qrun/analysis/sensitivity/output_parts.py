"""Find the parts of very different magnitude that an output concatenates, such as boxes and class scores."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from qrun.analysis.adaptive_runner import NUMPY_OPTIONS
from qrun.graph.dtypes import is_float
from qrun.graph.ir import Graph, Node, Value
from qrun.graph.liveness import find_live_inputs
from qrun.graph.op_traits import RESHAPE_OPS
from qrun.numerics.tensor_like import Array
from qrun.runtime.plan import Plan
from qrun.session import Session

_REARRANGING_OPS = RESHAPE_OPS | {"Concat", "Transpose", "Identity", "Cast", "Slice", "Gather", "Split"}
_MIN_MAGNITUDE_RATIO = 8
"""A part this many times smaller than its neighbor holds under 2% of their energy per element."""


@dataclass(frozen=True)
class OutputParts:
    """Part `i` of a tensor is the index range from `offsets[i]` to `offsets[i + 1]` along `axis`."""

    axis: int
    offsets: tuple[int, ...]

    @property
    def ranges(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise(self.offsets))

    def split_tensor(self, tensor: Array) -> list[Array]:
        """Return the parts of `tensor`. If `axis` has another size in it, each part is the entire tensor."""
        if tensor.shape[self.axis : self.axis + 1] != self.offsets[-1:]:
            return [tensor] * len(self.ranges)
        return np.split(tensor, self.offsets[1:-1], self.axis)


def find_output_parts(session: Session, name: str, feeds: Mapping[str, Value]) -> OutputParts | None:
    """Return the parts of the tensor `name`, or None unless a Concat joins ones of very different magnitude.

    Data movement may follow the Concat. The magnitudes are those of a run of `session` on `feeds`.
    """
    nodes = _find_rearranging_nodes(session.graph, name)
    if not any(node.op_type == "Concat" for node in nodes):
        return None
    operands = session.run(feeds, find_live_inputs(nodes))
    plan = Plan(session.graph, operands, [name], NUMPY_OPTIONS)
    tensor = plan.run(operands)[name]
    if not is_float(tensor.dtype) or not tensor.size:
        return None
    # With each float operand filled with its own index, the result shows where each element comes from.
    filled = {
        operand: np.full_like(value, index) if is_float(value.dtype) else value
        for index, (operand, value) in enumerate(operands.items())
    }
    labels = plan.run(filled)[name]
    energies = np.square(np.nan_to_num(tensor.astype(np.float64), posinf=0, neginf=0))
    candidates = (_split_axis(energies, labels, axis) for axis in reversed(range(tensor.ndim)))
    return next(filter(None, candidates), None)


def _find_rearranging_nodes(graph: Graph, name: str) -> list[Node]:
    """Return the nodes that only move values into the tensor `name`, in graph order."""
    names = {name}
    nodes = []
    for node in reversed(graph.nodes):
        if node.op_type in _REARRANGING_OPS and not node.domain and not names.isdisjoint(node.outputs):
            nodes.append(node)
            names.update(node.inputs if node.op_type == "Concat" else node.inputs[:1])
    return nodes[::-1]


def _split_axis(energies: Array, labels: Array, axis: int) -> OutputParts | None:
    """Split `axis` at each index where both the label and the magnitude change, or return None."""
    size = labels.shape[axis]
    label_rows, energy_rows = (np.moveaxis(x, axis, 0).reshape(size, -1) for x in (labels, energies))
    boundaries = (np.flatnonzero((label_rows[1:] != label_rows[:-1]).all(1)) + 1).tolist()
    offsets = [0]
    for start, stop in itertools.pairwise([*boundaries, size]):
        smaller, larger = sorted((energy_rows[offsets[-1] : start].mean(), energy_rows[start:stop].mean()))
        if 0 < smaller * _MIN_MAGNITUDE_RATIO**2 <= larger:
            offsets.append(start)
    return OutputParts(axis, (*offsets, size)) if len(offsets) > 1 else None
