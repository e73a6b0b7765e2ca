"""Convert a repaired graph to a standard ONNX model with the input's interface and metadata."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper, version_converter

from qrun.analysis.repair.compatibility import decompose_unregistered_nodes, repeat_int8_quantizers
from qrun.analysis.sensitivity.mixed_precision_export import export_with_metadata
from qrun.graph.dtypes import get_bit_width
from qrun.graph.editor import GraphEditor, rename_tensors
from qrun.graph.ir import Graph, Node
from qrun.numerics.tensor_like import Array
from qrun.onnx_io.load import ModelSource
from qrun.tensor_io.atomic_write import open_atomic_file

_MIN_EXTERNAL_ELEMENTS = 1024
"""Shape inference reads smaller tensors, and cannot read external data."""
_MIN_SHARED_BYTES = 1 << 16
_EXTERNAL_ENTRY_BYTES = 320
"""A bound on the bytes that locate one tensor in a data file, whose name has at most 255 of them."""
MAX_SINGLE_FILE_BYTES = 1 << 30


@dataclass(frozen=True)
class ExportedModel:
    """A model whose large initializers are placeholders in `skeleton`, with their values in `weights`."""

    skeleton: ModelProto
    weights: Mapping[str, Array]

    def compute_size(self, is_external: bool) -> int:
        """Return an upper bound on the bytes that the model takes on disk."""
        weight_bytes = sum(map(count_stored_bytes, self.weights.values()))
        entry_bytes = _EXTERNAL_ENTRY_BYTES if is_external or weight_bytes > MAX_SINGLE_FILE_BYTES else 8
        return self.skeleton.ByteSize() + weight_bytes + entry_bytes * len(self.weights)

    def build_proto(self) -> ModelProto:
        model = ModelProto()
        model.CopyFrom(self.skeleton)
        for tensor in model.graph.initializer:
            if tensor.name in self.weights:
                tensor.CopyFrom(numpy_helper.from_array(self.weights[tensor.name], tensor.name))
        return model


def count_stored_bytes(value: Array) -> int:
    return math.ceil(value.size * get_bit_width(value.dtype) / 8)


def export_repaired_graph(graph: Graph, original_graph: Graph, source: ModelSource) -> ExportedModel:
    """Export `graph`, which has float inputs and outputs, with the interface of `original_graph`.

    The model is converted to a later opset if one of its nodes has one.
    """
    graph = replace(graph, outputs=graph.outputs[: len(original_graph.outputs)])
    opsets = (node.opset for node in graph.walk_nodes() if not node.domain)
    opset = max(opsets, default=graph.opsets.get("", 1))
    graph = decompose_unregistered_nodes(_restore_integer_io(graph, original_graph))
    graph = _share_equal_constants(repeat_int8_quantizers(graph, opset))
    return convert_opset(_export_skeleton(graph, source), opset)


def _export_skeleton(graph: Graph, source: ModelSource) -> ExportedModel:
    weights = {
        name: value
        for name, value in graph.constants.items()
        if value.size >= _MIN_EXTERNAL_ELEMENTS and value.dtype.kind != "O"
    }
    small_constants = {name: value for name, value in graph.constants.items() if name not in weights}
    skeleton = export_with_metadata(replace(graph, constants=small_constants), source)
    for name, value in weights.items():
        data_type = helper.np_dtype_to_tensor_dtype(value.dtype)
        skeleton.graph.initializer.add(
            name=name, dims=value.shape, data_type=data_type, data_location=TensorProto.EXTERNAL
        )
    for entry in skeleton.opset_import:
        entry.version = graph.opsets.get(entry.domain, entry.version)
    return ExportedModel(skeleton, weights)


def convert_opset(model: ExportedModel, opset: int) -> ExportedModel:
    """Return `model` with at least `opset`. Raises RuntimeError if an operator has no conversion."""
    if any(not entry.domain and entry.version >= opset for entry in model.skeleton.opset_import):
        return model
    converted = version_converter.convert_version(model.skeleton, opset)
    skeleton = ModelProto()
    skeleton.CopyFrom(model.skeleton)
    # The converter also rewrites the interface and the metadata, so only these fields are taken from it.
    for name in ("node", "initializer"):
        skeleton.graph.ClearField(name)
        getattr(skeleton.graph, name).extend(getattr(converted.graph, name))
    for entry in skeleton.opset_import:
        entry.version = entry.version if entry.domain else opset
    minimum = helper.find_min_ir_version_for(list(skeleton.opset_import), ignore_unknown=True)
    skeleton.ir_version = max(skeleton.ir_version, minimum)
    return replace(model, skeleton=skeleton)


def _restore_integer_io(graph: Graph, original_graph: Graph) -> Graph:
    """Remove the nodes that `add_float_io` added to `original_graph`."""
    declared = {info.name: info for info in (*original_graph.inputs, *original_graph.outputs)}
    names = find_converted_io(graph, original_graph)
    nodes = (
        rename_tensors(node, names)
        for node in graph.nodes
        if node.outputs[0] not in names.values() and not any(name in names.values() for name in node.inputs)
    )
    inputs, outputs = (tuple(declared[x.name] for x in infos) for infos in (graph.inputs, graph.outputs))
    return replace(graph, nodes=tuple(nodes), inputs=inputs, outputs=outputs)


def find_converted_io(graph: Graph, original_graph: Graph) -> dict[str, str]:
    """Map each quantized tensor that `add_float_io` converts in `graph` to the input or output it was."""
    dtypes = {info.name: info.dtype for info in (*original_graph.inputs, *original_graph.outputs)}
    inputs, outputs = (
        [info.name for info in infos if info.dtype != dtypes[info.name]]
        for infos in (graph.inputs, graph.outputs)
    )
    return {
        **{graph.consumers[name][0].outputs[0]: name for name in inputs},
        **{graph.producers[name].inputs[0]: name for name in outputs},
    }


def _share_equal_constants(graph: Graph) -> Graph:
    """Store large constants with the same elements once, such as tied embeddings, and drop unused ones."""
    editor = GraphEditor(graph)
    used_names = {*graph.consumers, *(info.name for info in (*graph.inputs, *graph.outputs))}
    editor.constants = {name: value for name, value in graph.constants.items() if name in used_names}
    input_names = {info.name for info in graph.inputs}
    # The last of equal constants is kept, so that a tied embedding is a view of its output layer's weights.
    names = [
        name
        for name in reversed(graph.consumers)
        if name in graph.constants
        and name not in input_names
        and graph.constants[name].nbytes >= _MIN_SHARED_BYTES
    ]
    first_names: dict[tuple[object, ...], str] = {}
    aliases: dict[str, str] = {}
    reshapes = []
    for name in names:
        value = graph.constants[name]
        other = first_names.setdefault((value.dtype, value.size, value.flat[:256].tobytes()), name)
        if other == name or not np.array_equal(value.ravel(), graph.constants[other].ravel()):
            continue
        del editor.constants[name]
        if value.shape == graph.constants[other].shape and not any(
            n.subgraphs for n in graph.consumers[name]
        ):
            aliases[name] = other
        else:
            shape = editor.add_constant(f"{name}_shape", np.array(value.shape, np.int64))
            reshapes.append(Node("", "Reshape", (other, shape), (name,), opset=graph.opsets.get("", 21)))
    return editor.build_graph((*reshapes, *(rename_tensors(node, aliases) for node in graph.nodes)))


def get_data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def save_model(model: ModelProto, path: Path, is_external: bool, protected_paths: Iterable[Path]) -> None:
    """Write `model` to `path`. With `is_external`, its large initializers go to `get_data_path(path)`."""
    protected_paths = list(protected_paths)
    with open_atomic_file(path, protected_paths) as file:
        if not is_external:
            file.write(model.SerializeToString())
            return
        skeleton = ModelProto()
        skeleton.CopyFrom(model)
        with open_atomic_file(get_data_path(path), protected_paths) as data_file:
            for tensor in skeleton.graph.initializer:
                if math.prod(tensor.dims) >= _MIN_EXTERNAL_ELEMENTS and tensor.HasField("raw_data"):
                    offset = data_file.tell()
                    length = data_file.write(tensor.raw_data)
                    entries = {"location": get_data_path(path).name, "offset": offset, "length": length}
                    for key, value in entries.items():
                        tensor.external_data.add(key=key, value=str(value))
                    tensor.data_location = TensorProto.EXTERNAL
                    tensor.ClearField("raw_data")
            file.write(skeleton.SerializeToString())
            file.flush()
