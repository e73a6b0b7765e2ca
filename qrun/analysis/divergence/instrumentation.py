"""Build variants of a graph that make another runtime return intermediate tensors. Nodes keep their names."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from qrun.analysis.adaptive_runner import run_node
from qrun.analysis.divergence.external_runtime import is_exchangeable, is_exchangeable_dtype
from qrun.graph.dtypes import is_float, is_integer
from qrun.graph.editor import GraphEditor
from qrun.graph.ir import Graph, Node, ValueInfo
from qrun.numerics.tensor_like import Array
from qrun.passes.constant_folding import find_varying_tensors
from qrun.passes.quantized_layer import QuantizedLayer, describe_layers, find_output_quantizers
from qrun.passes.quantizers import is_dequantize_node, is_fake_quantizer, is_quantize_node


def list_exposable_tensors(graph: Graph) -> list[str]:
    """Return the input-dependent tensors of `graph` that are outside its QDQ groups, in execution order.

    Exposing a float inside a group would make a runtime compute that group in float.
    """
    nodes = graph.find_required_nodes(info.name for info in graph.outputs)
    internal_nodes = {
        member
        for node in nodes
        if not is_fake_quantizer(node)
        for _, activation in find_output_quantizers(graph, node)
        for member in (node, activation)
    }
    for layer in describe_layers(graph).values():
        if isinstance(layer, QuantizedLayer):
            internal_nodes.update((*layer.input.movements, *layer.weights.movements))
    for node in filter(is_dequantize_node, nodes):
        # An `.npz` file cannot hold 4-bit or float8 tensors, so those are exposed after dequantization.
        if (dtype := graph.dtypes.get(node.inputs[0])) is None or is_exchangeable_dtype(dtype):
            internal_nodes.add(node)
    varying_names = find_varying_tensors(graph)
    output_names = {info.name for info in graph.outputs}
    return [
        name
        for node in nodes
        for name in node.outputs
        if name in output_names or (name in varying_names and node not in internal_nodes)
    ]


def select_exchangeable_tensors(names: Iterable[str], values: Mapping[str, Array]) -> list[str]:
    """Return the `names` of non-empty activations. Runtimes fold shapes and masks, so those are omitted."""
    return [
        name
        for name in names
        if is_exchangeable(value := values[name])
        and value.size
        and (is_float(value.dtype) or (is_integer(value.dtype) and value.itemsize <= 4))
    ]


def select_layer_boundaries(graph: Graph, names: Iterable[str], values: Mapping[str, Array]) -> list[str]:
    """Return the `names` that pass between quantized layers, which a runtime's fusions leave in place."""

    def is_boundary(name: str) -> bool:
        producer = graph.producers[name]
        if any(node.op_type == "DynamicQuantizeLinear" for node in graph.consumers.get(name, ())):
            return True
        is_quantized = is_integer(values[name].dtype) and values[name].itemsize <= 2
        return is_fake_quantizer(producer) or (is_quantized and producer.op_type != "DynamicQuantizeLinear")

    return list(filter(is_boundary, names))


def replace_outputs(graph: Graph, names: Iterable[str], values: Mapping[str, Array]) -> Graph:
    """Return the part of `graph` that computes the outputs `names`, whose types come from `values`."""
    declared = {info.name: info for info in graph.outputs}
    # Sizes stay open, because a runtime's errors can change those that depend on the data.
    outputs = tuple(
        declared.get(name) or ValueInfo(name, values[name].dtype, (None,) * values[name].ndim)
        for name in dict.fromkeys(names)
    )
    nodes = graph.find_required_nodes(info.name for info in outputs)
    used_names = {*(name for node in nodes for name in node.reads), *(info.name for info in outputs)}
    return replace(
        graph,
        nodes=tuple(nodes),
        inputs=tuple(info for info in graph.inputs if info.name in used_names),
        outputs=outputs,
        constants={name: value for name, value in graph.constants.items() if name in used_names},
    )


@dataclass(frozen=True)
class IsolatedLayers:
    """A `graph` whose layers read qrun's values from `feeds`, instead of each other's results.

    `requantizers` has a node for each output that is dequantized, which restores the original tensor.
    """

    graph: Graph
    feeds: dict[str, Array]
    requantizers: dict[str, Node]

    def restore_tensors(self, outputs: Mapping[str, Array], values: Mapping[str, Array]) -> dict[str, Array]:
        """Return the runtime's `outputs` as tensors of the original graph. `values` has the parameters."""
        tensors = {name: value for name, value in outputs.items() if name not in self.requantizers}
        for name, node in self.requantizers.items():
            if name in outputs:
                tensors.update(run_node(node, {**values, name: outputs[name]}))
        return tensors


def isolate_layers(graph: Graph, names: Collection[str], values: Mapping[str, Array]) -> IsolatedLayers:
    """Cut `graph` at each tensor of `names`, which becomes an output and, for its consumers, a new input.

    A runtime chooses a layer's kernel by the QuantizeLinear and DequantizeLinear pairs around it. ONNX
    Runtime, for example, converts a pair from int8 to uint8 only if it has one consumer and is not a model
    output. So both sides of a cut keep their pair.
    """
    editor = GraphEditor(graph)
    # A subgraph refers to a captured tensor by name, so that tensor cannot be cut.
    cut_names = set(names).difference(*(node.reads for node in graph.nodes if node.subgraphs))
    new_names: dict[str, str] = {}
    feeds: dict[str, Array] = {}
    requantizers: dict[str, Node] = {}
    output_values = {info.name: values[info.name] for info in graph.outputs}
    nodes = []
    for node in graph.nodes:
        nodes.append(replace(node, inputs=tuple(new_names.get(name, name) for name in node.inputs)))
        for name in filter(cut_names.__contains__, node.outputs):
            new_names[name] = editor.make_unique_name(f"{name}_input")
            dequantizer = _find_paired_dequantizer(graph, node, values)
            if dequantizer is None:
                feeds[new_names[name]] = output_values[name] = values[name]
                continue
            float_input = editor.make_unique_name(f"{name}_float_input")
            (feeds[float_input],) = run_node(dequantizer, values).values()
            nodes.append(_copy_quantizer(node, float_input, new_names[name]))
            if len(graph.consumers[name]) > 1 or len(graph.consumers.get(dequantizer.outputs[0], ())) > 1:
                output_values[name] = values[name]
                continue
            float_output = editor.make_unique_name(f"{name}_float_output")
            nodes.append(_copy_quantizer(dequantizer, name, float_output))
            requantizers[float_output] = _copy_quantizer(node, float_output, name)
            output_values[float_output] = feeds[float_input]
    inputs = (*graph.inputs, *(ValueInfo(name, value.dtype, value.shape) for name, value in feeds.items()))
    cut_graph = replace(graph, nodes=tuple(nodes), inputs=inputs)
    return IsolatedLayers(replace_outputs(cut_graph, output_values, output_values), feeds, requantizers)


def _find_paired_dequantizer(graph: Graph, node: Node, values: Mapping[str, Array]) -> Node | None:
    """Return the DequantizeLinear after the QuantizeLinear `node`, if `node` inverts it exactly."""
    name = node.outputs[0]
    dequantizer = next(filter(is_dequantize_node, graph.consumers.get(name, ())), None)
    if dequantizer is None or not is_quantize_node(node) or dequantizer.inputs[0] != name:
        return None
    (floats,) = run_node(dequantizer, values).values()
    if not is_exchangeable(floats):
        return None
    operands = {parameter: values[parameter] for parameter in node.inputs[1:] if parameter}
    restored = run_node(node, {**operands, node.inputs[0]: floats})[name]
    return dequantizer if np.array_equal(restored, values[name]) else None


def _copy_quantizer(node: Node, input_name: str, output_name: str) -> Node:
    return replace(node, name=output_name, inputs=(input_name, *node.inputs[1:]), outputs=(output_name,))
