"""Convert a `Graph` to an ONNX ModelProto."""

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TypeProto, helper, numpy_helper

from qrun.graph.ir import Graph, Node, ValueInfo
from qrun.onnx_io.schema_check import get_attribute_types


def export_model(graph: Graph) -> ModelProto:
    """Return `graph` as a model that imports each domain at the highest opset among its nodes."""
    nodes = sorted(graph.walk_nodes(), key=lambda node: node.opset)
    # The default domain is imported even if no node uses it. Opset 21 has every integer type except int2.
    opsets = {"": graph.opsets.get("", 21)} | {node.domain: node.opset for node in nodes}
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    # Before IR version 4, every initializer had to be an input too.
    ir_version = max(4, helper.find_min_ir_version_for(imports, ignore_unknown=True))
    return helper.make_model(
        _export_graph(graph, "main"), opset_imports=imports, ir_version=ir_version, producer_name="qrun"
    )


def _export_graph(graph: Graph, name: str) -> GraphProto:
    inputs, outputs = (
        [helper.make_value_info(info.name, _export_type(info)) for info in infos]
        for infos in (graph.inputs, graph.outputs)
    )
    initializers = [numpy_helper.from_array(np.asarray(value), key) for key, value in graph.constants.items()]
    return helper.make_graph(
        [_export_node(node) for node in graph.nodes], name, inputs, outputs, initializers
    )


def _export_type(info: ValueInfo) -> TypeProto:
    if info.dtype is None:
        return TypeProto()
    tensor = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(info.dtype), info.shape)
    if info.kind == "sequence":
        return helper.make_sequence_type_proto(tensor)
    return helper.make_optional_type_proto(tensor) if info.kind == "optional" else tensor


def _export_node(node: Node) -> NodeProto:
    proto = helper.make_node(node.op_type, node.inputs, node.outputs, node.name, domain=node.domain or None)
    attribute_types = get_attribute_types(node.op_type, node.opset, node.domain)
    for name, value in node.attributes.items():
        is_empty_list = isinstance(value, tuple) and not value
        attribute_type = getattr(AttributeProto, attribute_types.get(name, "INTS")) if is_empty_list else None
        proto.attribute.append(
            helper.make_attribute(name, _export_attribute(name, value), attr_type=attribute_type)
        )
    return proto


def _export_attribute(name: str, value: object) -> object:
    match value:
        case tuple():
            return [_export_attribute(name, item) for item in value]
        case np.ndarray():
            return numpy_helper.from_array(value)
        case Graph():
            return _export_graph(value, name)
        case ValueInfo():
            return _export_type(value)
    return value
