"""The immutable graph that every layer above the loader works on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from qrun.graph.shapes import Shape
from qrun.numerics.tensor_like import Array

MICROSOFT = "com.microsoft"


type Dimension = int | str | None
"""A static size, the name of a dynamic dimension, or None for an unnamed one."""

type Value = Array | list[Array] | dict[int | str, object] | None
"""A value in a running graph: a tensor, a sequence, a map or an empty optional."""


@dataclass(frozen=True)
class ValueInfo:
    """The declared type of an input or output. For a sequence or optional, it describes the elements."""

    name: str
    dtype: np.dtype | None = None
    shape: Shape | None = None
    kind: Literal["tensor", "sequence", "optional", "map"] = "tensor"


@dataclass(frozen=True, eq=False)
class Node:
    """One operator call. An omitted optional input or output has the empty name.

    Attributes are numbers, strings, arrays, graphs or tuples of those. For a node that a pass created,
    `origins` lists the original nodes that it replaces. The first is the main one, whose name it takes.
    """

    name: str
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ""
    opset: int = 1
    origins: tuple[Node, ...] = ()

    @cached_property
    def subgraphs(self) -> dict[str, Graph]:
        return {name: value for name, value in self.attributes.items() if isinstance(value, Graph)}

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """The names of the node's inputs and of the tensors that its subgraphs capture."""
        captured = [name for graph in self.subgraphs.values() for name in graph.captures]
        return tuple(dict.fromkeys(filter(None, (*self.inputs, *captured))))

    @property
    def label(self) -> str:
        """The node's name, or its first output's if it has none."""
        return self.name or next(filter(None, self.outputs), self.op_type)

    def replace_subgraphs(self, subgraphs: Mapping[str, Graph]) -> Node:
        """Return a copy in which the attributes named in `subgraphs` hold those graphs."""
        return replace(self, attributes={**self.attributes, **subgraphs})

    def describe(self) -> str:
        """Return the phrase that identifies this node in error messages."""
        main = self.origins[0] if self.origins else self
        return f"node {self.label!r} ({main.op_type}, opset {main.opset})"


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in topological order. An input that is also in `constants` has that value by default.

    `files` are those that the graph was read from: the model file, then any that hold its weights.

    `dtypes` holds the dtypes that loading inferred from the ONNX schemas, including those of a subgraph's
    captures. A missing name means an unknown dtype. A pass that changes a tensor's dtype must drop its entry.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    constants: Mapping[str, Array]
    opsets: Mapping[str, int] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    dtypes: Mapping[str, np.dtype] = field(default_factory=dict)

    def __reduce__(self) -> tuple[object, ...]:
        mappings = dict(self.constants), dict(self.opsets), dict(self.dtypes)
        return _restore_graph, (self.nodes, self.inputs, self.outputs, *mappings)

    @cached_property
    def required_inputs(self) -> tuple[ValueInfo, ...]:
        return tuple(info for info in self.inputs if info.name not in self.constants)

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        """The consumers of each tensor that has any."""
        consumers: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in node.reads:
                consumers.setdefault(name, []).append(node)
        return consumers

    @cached_property
    def names(self) -> frozenset[str]:
        """Every tensor that the graph defines."""
        return frozenset((*(info.name for info in self.inputs), *self.constants, *self.producers))

    @cached_property
    def captures(self) -> tuple[str, ...]:
        """The tensors that a subgraph takes from the graphs around it."""
        used = (*self.consumers, *(info.name for info in self.outputs))
        return tuple(name for name in dict.fromkeys(used) if name not in self.names)

    def find_required_nodes(self, output_names: Iterable[str], input_names: Iterable[str] = ()) -> list[Node]:
        """Return the nodes, in order, that compute `output_names` from the constants and `input_names`."""
        known = set(input_names)
        missing = set(output_names) - known
        needed = []
        for node in reversed(self.nodes):
            if not missing.isdisjoint(node.outputs):
                needed.append(node)
                missing.update(name for name in node.reads if name not in known)
        return needed[::-1]

    def walk_nodes(self) -> Iterable[Node]:
        """Yield the nodes of this graph and of its subgraphs at any depth."""
        for node in self.nodes:
            yield node
            for graph in node.subgraphs.values():
                yield from graph.walk_nodes()


def freeze_array(array: Array) -> Array:
    """Return `array` as a constant: read-only, and copied if it is not aligned to its element size."""
    if not array.flags.aligned:
        array = array.copy()
    array.flags.writeable = False
    return array


def _restore_graph(
    nodes: tuple[Node, ...],
    inputs: tuple[ValueInfo, ...],
    outputs: tuple[ValueInfo, ...],
    constants: dict[str, Array],
    opsets: dict[str, int],
    dtypes: dict[str, np.dtype],
) -> Graph:
    """Rebuild a pickled graph. Constants are frozen again, as Dask delivers writable, unaligned views."""
    frozen = {name: freeze_array(value) for name, value in constants.items()}
    return Graph(nodes, inputs, outputs, frozen, opsets, dtypes=dtypes)
