"""Load and validate an ONNX model. The onnx package is imported only if the graph cache lacks the model."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from qrun.errors import InputError, ModelError
from qrun.graph.ir import Graph
from qrun.graph.topological_sort import raise_if_undefined
from qrun.onnx_io import graph_cache
from qrun.onnx_io.content_hash import ContentHash
from qrun.onnx_io.external_data import ExternalData
from qrun.onnx_io.model_file import open_model, parse_model, scan_model
from qrun.onnx_io.snapshot import ChangeDetector

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from onnx import ModelProto, TensorProto

type ModelSource = str | os.PathLike[str] | ModelProto


def load_graph(source: ModelSource) -> Graph:
    """Return the validated graph of `source`. It keeps no reference to a ModelProto or an open model file."""
    return load_hashable_graph(source)[0]


def load_hashable_graph(source: ModelSource) -> tuple[Graph, ContentHash | None]:
    """Return `load_graph(source)` and, if `source` is a path, the hash of the bytes that were read."""
    with _convert_resource_errors():
        if not isinstance(source, str | os.PathLike):
            with _open_source(source) as (model, external_data):
                return _build_validated_graph(model, external_data), None
        detector = ChangeDetector()
        detector.watch_file(Path(source))
        with detector.reject_changes(), open_model(Path(source)) as file:
            stripped = scan_model(file)
            external_data = ExternalData(file, stripped.weight_ranges, detector)
            key = graph_cache.make_graph_key(stripped.structure)
            graph = graph_cache.read_graph(key, stripped.structure, external_data)
            is_cached = graph is not None
            if graph is None:
                graph = _build_validated_graph(parse_model(file, stripped), external_data)
        if not is_cached:
            graph_cache.write_graph(key, graph, stripped.structure, external_data)
        content_hash = ContentHash(key, external_data.data_by_location)
        return replace(graph, files=tuple(external_data.files)), content_hash


def load_proto(source: ModelSource) -> ModelProto:
    """Validate `source` as `load_graph` does, and return a new ModelProto with all external data inlined."""
    from onnx import ModelProto, TensorProto, numpy_helper

    from qrun.onnx_io.initializers import read_tensor

    with _convert_resource_errors(), _open_source(source) as (model, external_data):
        _build_validated_graph(model, external_data)
        if model is source:
            model = ModelProto()
            model.CopyFrom(source)
        for tensor in walk_tensors(model):
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.raw_data = numpy_helper.from_array(read_tensor(tensor, external_data)).raw_data
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
        return model


@contextlib.contextmanager
def _open_source(source: ModelSource) -> Iterator[tuple[ModelProto, ExternalData]]:
    """Yield the parsed model and the reader of its external data.

    Raises ModelError at the end of the block if one of the model's files has changed.
    """
    from onnx import ModelProto

    detector = ChangeDetector()
    if isinstance(source, ModelProto):
        yield source, ExternalData(None, (), detector)
    elif isinstance(source, str | os.PathLike):
        detector.watch_file(Path(source))
        with detector.reject_changes(), open_model(Path(source)) as file:
            stripped = scan_model(file)
            yield parse_model(file, stripped), ExternalData(file, stripped.weight_ranges, detector)
    else:
        raise InputError(
            f"the model is given as {type(source).__name__}.",
            "Pass a path or an onnx.ModelProto. onnx.load_from_string converts bytes to a ModelProto.",
        )


@contextlib.contextmanager
def _convert_resource_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ModelError(
            "the model does not fit in memory.", "Free memory, or use a machine with more."
        ) from None
    except RecursionError:
        raise ModelError("the model is nested too deeply to read.", "Flatten its control flow.") from None


def _build_validated_graph(model: ModelProto, external_data: ExternalData) -> Graph:
    from qrun.onnx_io.importer import convert_model
    from qrun.onnx_io.schema_check import infer_dtypes

    if not model.graph.output:
        raise ModelError("the model's graph has no outputs.", "Export it again with at least one.")
    graph = convert_model(model, external_data)
    raise_if_undefined(graph)
    return infer_dtypes(graph)


def walk_tensors(message: Message) -> Iterator[TensorProto]:
    """Yield every TensorProto in `message` at any depth."""
    from google.protobuf.message import Message
    from onnx import TensorProto

    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None and field.name != "value_info":
            for child in [value] if isinstance(value, Message) else value:
                yield from walk_tensors(child)
