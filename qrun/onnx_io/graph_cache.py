"""The on-disk cache of validated graphs, with which a model loads without the onnx package.

A graph depends on the model file's structure but not on the values of its large weights, so the structure is
the key. An entry refers to constants by their offsets in the model's files, from which each load reads them.
"""

import hashlib
import importlib.util
import os
import pickle
from collections.abc import Mapping

import numpy as np

from qrun import limits
from qrun.graph.ir import Graph
from qrun.jit import code_cache
from qrun.memory.array_references import Call, NotCacheableError, Reference, ReferencePickler, load_object
from qrun.numerics.tensor_like import Array
from qrun.onnx_io.external_data import ExternalData

_MAX_ATTRIBUTE_FLOATS = 16
"""A longer list of floats is a set of weights, such as those of a tree ensemble."""


def make_graph_key(structure: bytes) -> str:
    """Return the entry name for the serialized model `structure`, the limits and the installed libraries."""
    libraries = list(map(_identify_installation, ("onnx", "ml_dtypes")))
    return code_cache.make_entry_name(
        "graph", hashlib.sha256(structure).digest(), libraries, limits.list_overrides()
    )


def _identify_installation(package: str) -> object:
    """Return a value that changes when `package` is reinstalled. Reading its version would be much slower."""
    spec = importlib.util.find_spec(package)
    status = os.stat(spec.origin) if spec and spec.origin else None
    return status and (status.st_ino, status.st_size, status.st_mtime_ns)


def read_graph(key: str, structure: bytes, external_data: ExternalData) -> Graph | None:
    """Return the graph stored under `key`, with its constants read from the model's files, or None."""
    if (entry := code_cache.read_entry(key)) is None:
        return None
    sizes, content = pickle.loads(entry)
    if any(len(external_data.read_location(location)) != size for location, size in sizes.items()):
        return None
    buffers = _view_buffers(external_data.data_by_location)

    def resolve_reference(source: str | slice) -> object:
        return structure[source] if isinstance(source, slice) else buffers[source]

    graph = load_object(content, resolve_reference)
    assert isinstance(graph, Graph)
    return graph


def write_graph(key: str, graph: Graph, structure: bytes, external_data: ExternalData) -> None:
    """Store `graph` under `key`, unless it has weights that had to be decoded, such as 4-bit ones."""
    buffers = _view_buffers(external_data.data_by_location)
    pickler = _GraphPickler(structure, buffers)
    content = pickler.dump_object(graph)
    # The key does not cover `buffers`, so the entry must depend on them only through views.
    if content is not None and pickler.view_count == external_data.tensor_count:
        sizes = {location: buffer.size for location, buffer in buffers.items()}
        code_cache.write_entry(key, pickle.dumps((sizes, content)))


def _view_buffers(data_by_location: Mapping[str, memoryview]) -> dict[str, Array]:
    return {location: np.frombuffer(data, np.uint8) for location, data in data_by_location.items()}


class _GraphPickler(ReferencePickler):
    """Refers to the large constants in `buffers`, and to the small ones in `structure`."""

    def __init__(self, structure: bytes, buffers: Mapping[str, Array]) -> None:
        sources = [(buffer, Reference(location)) for location, buffer in buffers.items()]
        super().__init__(sources, len(structure) + sum(buffer.size for buffer in buffers.values()))
        self._structure = structure
        self._search_start = 0

    def persistent_id(self, value: object) -> object:
        if type(value) is tuple and len(value) > _MAX_ATTRIBUTE_FLOATS and type(value[0]) is float:
            raise NotCacheableError("an attribute holds weights")
        return super().persistent_id(value)

    def reduce_by_value(self, array: Array) -> Call:
        if array.dtype.hasobject or not array.size:
            return super().reduce_by_value(array)
        content = array.tobytes()
        # Constants mostly come in the order of the file. Any equal bytes serve as well as the original ones.
        start = self._structure.find(content, self._search_start)
        if start < 0 and (start := self._structure.find(content)) < 0:
            return super().reduce_by_value(array)
        self._search_start = start
        return Call(np.ndarray, array.shape, array.dtype, Reference(slice(start, start + len(content))))
