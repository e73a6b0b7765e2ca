"""Add float inputs and outputs to a model whose own are quantized."""

from dataclasses import replace

from qrun.analysis.sensitivity.model_io import IoMapping
from qrun.analysis.sensitivity.qdq.expand_to_qdq import QdqGraph
from qrun.errors import ModelError
from qrun.graph.dtypes import is_float
from qrun.graph.editor import rename_tensors
from qrun.graph.ir import Graph, Node, ValueInfo
from qrun.graph.op_traits import DATA_MOVEMENT_OPS


def add_float_io(quantized: Graph, reference: Graph, io_mapping: IoMapping) -> Graph:
    """Return `quantized` with nodes that convert its inputs and outputs to the float dtypes of `reference`.

    The inputs and outputs keep their names. If none needs conversion, the result is `quantized` itself.
    """
    reference_dtypes = {info.name: info.dtype for info in (*reference.inputs, *reference.outputs)}
    reference_names = io_mapping.inputs | io_mapping.outputs
    converted_io = {
        info.name: replace(info, dtype=dtype)
        for info in (*quantized.required_inputs, *quantized.outputs)
        if (dtype := reference_dtypes.get(reference_names.get(info.name, ""))) is not None
        and info.dtype not in (None, dtype)
        if info.name in io_mapping.inputs or (is_float(dtype) and info.dtype and not is_float(info.dtype))
    }
    if not converted_io:
        return quantized
    qdq_graph = QdqGraph(quantized)
    quantized_names = {name: qdq_graph.make_unique_name(f"{name}_quantized") for name in converted_io}
    input_nodes: list[Node] = []
    output_nodes: list[Node] = []
    for name, info in converted_io.items():
        is_input = name in io_mapping.inputs
        parameter_node = _find_parameter_node(qdq_graph.graph, info, is_input)
        op_type, source, result = (
            ("QuantizeLinear", name, quantized_names[name])
            if is_input
            else ("DequantizeLinear", quantized_names[name], name)
        )
        attributes = {
            key: value for key, value in parameter_node.attributes.items() if key in ("axis", "block_size")
        }
        node = Node(
            f"{name}_{op_type}",
            op_type,
            (source, *parameter_node.inputs[1:]),
            (result,),
            attributes,
            parameter_node.domain,
            parameter_node.opset,
        )
        (input_nodes if is_input else output_nodes).append(node)
    body_nodes = (rename_tensors(node, quantized_names) for node in quantized.nodes)
    inputs, outputs = (
        tuple(converted_io.get(i.name, i) for i in infos) for infos in (quantized.inputs, quantized.outputs)
    )
    nodes = (*input_nodes, *body_nodes, *output_nodes)
    added_constants = {
        name: qdq_graph.constants[name] for node in (*input_nodes, *output_nodes) for name in node.inputs[1:]
    }
    return Graph(nodes, inputs, outputs, {**quantized.constants, **added_constants}, quantized.opsets)


def _find_parameter_node(graph: Graph, io_info: ValueInfo, is_input: bool) -> Node:
    """Return the node with the scale and zero point of the graph input or output `io_info`.

    That is the DequantizeLinear that consumes an input, or the QuantizeLinear that produces an output.
    """
    name = io_info.name
    while node := next(iter(graph.consumers.get(name, ())), None) if is_input else graph.producers.get(name):
        if node.op_type not in DATA_MOVEMENT_OPS:
            break
        name = node.outputs[0] if is_input else node.inputs[0]
    if (
        node is None
        or node.op_type != ("DequantizeLinear" if is_input else "QuantizeLinear")
        or not (io_info.dtype and is_float(io_info.dtype))
        or not all(name in graph.constants for name in node.inputs[1:])
    ):
        raise ModelError(
            f"{'input' if is_input else 'output'} {io_info.name!r} is {io_info.dtype} in the float model "
            "but has another dtype in the quantized model, which has no constant scale for it.",
            "Use a quantized model whose inputs and outputs have the same dtypes as the float model's.",
        )
    return node
