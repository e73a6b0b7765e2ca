"""Write the quantized model with some quantizers left in float."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
from onnx import ModelProto, helper

from qrun.analysis.sensitivity.flat_graph import BODY_END, restore_subgraphs
from qrun.analysis.sensitivity.qdq.expand_to_qdq import QdqGraph
from qrun.analysis.sensitivity.qdq.quantizers import Quantizer
from qrun.analysis.sensitivity.qdq.remove_quantizers import OriginalValues, remove_quantizers
from qrun.errors import ModelError
from qrun.graph.editor import rename_tensors
from qrun.graph.ir import Graph, Node
from qrun.onnx_io.exporter import export_model
from qrun.onnx_io.load import ModelSource
from qrun.onnx_io.model_file import open_model, parse_model

_MAX_CONSTANT_BYTES = 2**31 - 2**24
"""The 2 GiB limit of a protobuf message, less 16 MiB for the nodes and metadata."""


def build_mixed_precision_graph(
    qdq_graph: QdqGraph,
    selected: Sequence[Quantizer],
    originals: OriginalValues,
    retained_names: Collection[str] = (),
) -> Graph:
    """Return the quantized graph with the `selected` quantizers and their biases in float.

    The graph outputs and the tensors in `retained_names` keep their names.
    """
    graph = remove_quantizers(qdq_graph, selected, originals)
    # Rename float tensors with names such as "weight_quantized", and drop each removed node's Identity.
    removed = [member for quantizer in selected for member in (quantizer, *quantizer.biases)]
    fixed_names = {*retained_names, *(info.name for info in graph.outputs)}
    fixed_names.update(
        name for node in graph.nodes for body in node.subgraphs.values() for name in body.captures
    )
    fixed_names.update(name for node in graph.nodes if node.op_type == BODY_END for name in node.inputs)
    new_names = {
        name: qdq_graph.make_unique_name(f"{name.removesuffix('_quantized').removesuffix('_values')}_float")
        for quantizer in removed
        for name in quantizer.quantized_names
        if name not in fixed_names
    }
    original_nodes = set(qdq_graph.source_graph.nodes)
    nodes: list[Node] = []
    for node in graph.nodes:
        renamed = rename_tensors(node, new_names)
        if node.op_type == "Identity" and node not in original_nodes and node.outputs[0] not in fixed_names:
            new_names[node.outputs[0]] = renamed.inputs[0]
        else:
            nodes += _decompose_for_opset(renamed, qdq_graph)
    used_names = fixed_names | {name for node in nodes for name in node.reads}
    constants = {
        new_names.get(name, name): value for name, value in {**qdq_graph.constants, **graph.constants}.items()
    }
    inputs = tuple(
        info for info in graph.inputs if info.name in used_names or info.name not in graph.constants
    )
    used_constants = {name: value for name, value in constants.items() if name in used_names}
    return restore_subgraphs(Graph(tuple(nodes), inputs, graph.outputs, used_constants, graph.opsets))


def _decompose_for_opset(node: Node, qdq_graph: QdqGraph) -> Iterator[Node]:
    """Yield `node`, or Cast, Sub and Mul nodes if it is a DequantizeLinear that its opset cannot express.

    DequantizeLinear has `axis` from opset 13 and `block_size` from opset 21.
    """
    required_opset = 21 if "block_size" in node.attributes else 13 if "axis" in node.attributes else 0
    if node.op_type != "DequantizeLinear" or node.domain or node.opset >= required_opset:
        yield node
        return
    quantized, scale, zero_point = (qdq_graph.constants.get(name) for name in (*node.inputs, "")[:3])
    assert scale is not None, "only constant parameters get an axis"
    axis = node.attributes["axis"]
    trailing_rank = -1 - axis if axis < 0 or quantized is None else quantized.ndim - 1 - axis
    shape = scale.shape if required_opset == 21 else (-1, *[1] * trailing_rank)
    operations = [("Mul", scale)] if zero_point is None else [("Sub", zero_point), ("Mul", scale)]
    value = qdq_graph.make_unique_name(f"{node.outputs[0]}_cast")
    onnx_dtype = helper.np_dtype_to_tensor_dtype(scale.dtype)
    yield Node(f"{node.name}_Cast", "Cast", node.inputs[:1], (value,), {"to": onnx_dtype}, "", node.opset)
    for op_type, operand in operations:
        constant_name = qdq_graph.add_constant(
            f"{node.outputs[0]}_{op_type}", np.reshape(operand, shape).astype(scale.dtype)
        )
        result = (
            node.outputs[0] if op_type == "Mul" else qdq_graph.make_unique_name(f"{node.outputs[0]}_centered")
        )
        yield Node(f"{node.name}_{op_type}", op_type, (value, constant_name), (result,), {}, "", node.opset)
        value = result


def export_with_metadata(graph: Graph, source: ModelSource) -> ModelProto:
    """Return `graph` as a ModelProto with the description and metadata of `source`."""
    if (size := sum(value.nbytes for value in graph.constants.values())) > _MAX_CONSTANT_BYTES:
        raise ModelError(
            f"the mixed-precision model holds {size / 2**30:.1f} GiB of weights, but an ONNX file holds "
            "at most 2 GiB.",
            "Omit --keep-float, and pass nodes_to_exclude from --json to the quantization tool.",
        )
    source = source if isinstance(source, ModelProto) else _read_model_metadata(Path(source))
    model = export_model(graph)
    model.ir_version = max(model.ir_version, source.ir_version)
    model.graph.name = source.graph.name or model.graph.name
    model.metadata_props.extend(source.metadata_props)
    for field in ("doc_string", "domain", "model_version"):
        if source.HasField(field):
            setattr(model, field, getattr(source, field))
    return model


def _read_model_metadata(path: Path) -> ModelProto:
    """Parse the model at `path` without loading its external data."""
    with open_model(path) as file:
        return parse_model(file)


def get_model_size(source: ModelSource, files: Sequence[Path]) -> int:
    """Return the size of `source` in bytes. For a path, `files` lists the model and external data files."""
    if isinstance(source, ModelProto):
        return source.ByteSize()
    return sum(file.stat().st_size for file in set(files))
