"""Connect a dump to the float tensors that hold quantized values.

A fake quantizer writes such tensors, and so does data movement between a DequantizeLinear and its layer.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from qrun.analysis.divergence.dump_files import DumpFile
from qrun.analysis.verification.dequantized_tensors import describe_dequantized_tensor
from qrun.graph.dtypes import is_integer
from qrun.graph.editor import GraphEditor
from qrun.graph.ir import Graph, Node
from qrun.graph.op_traits import LAYER_OPERAND_NAMES, get_quantized_operand
from qrun.numerics.tensor_like import Array
from qrun.passes.qdq_patterns import get_source_node
from qrun.passes.quantized_layer import TRANSPARENT_OPS, QuantizedLayer, describe_float_operators
from qrun.passes.quantizers import QuantizedTensor, is_fake_quantizer

_MIXED_PRECISION_OPSET = 23
"""From this opset, the input and the scale of QuantizeLinear may have different float types."""


def find_quantized_floats(graph: Graph) -> dict[str, QuantizedTensor]:
    """Return the quantization of each such tensor of `graph`, by name."""
    tensors = {}
    for name in (
        *(node.outputs[0] for node in graph.nodes if is_fake_quantizer(node)),
        *(info.name for info in graph.outputs),
    ):
        tensor = describe_dequantized_tensor(graph, name)
        if tensor and tensor.is_per_tensor and (tensor.movements or is_fake_quantizer(tensor.quantizer)):
            tensors[name] = tensor
    for layer in describe_float_operators(graph).values():
        if isinstance(layer, QuantizedLayer) and layer.input.movements:
            tensors[layer.node.inputs[0]] = layer.stored_input
    return tensors


def dequantize_dump_file(file: DumpFile, tensor: QuantizedTensor, golden: Array) -> DumpFile:
    """Return `file` as floats like `golden` if it holds the integers of `tensor`, and otherwise unchanged."""
    values = file.read()
    if file.raw and values.size == golden.size and tensor.dtype.itemsize == 1:
        values = values.view(np.int8 if tensor.is_sub_byte else tensor.dtype)
    elif file.raw or not is_integer(values.dtype):
        return file
    parameter_shape: tuple[int, ...] = ()
    if not tensor.is_per_tensor:  # The parameters apply along axis 1 of the model's layout.
        if values.shape != ((golden.size,) if file.raw else golden.shape):
            return file
        values = values.reshape(golden.shape)
        parameter_shape = (-1, *[1] * (golden.ndim - 2))
    centered = values.astype(np.float32) - tensor.zero_point.astype(np.float32).reshape(parameter_shape)
    floats = (centered * tensor.scale.reshape(parameter_shape)).astype(golden.dtype)
    return replace(file, read=lambda: floats, raw=False)


def read_dumped_movements(prepared: Graph, original_graph: Graph, dumped_names: Collection[str]) -> Graph:
    """Return `prepared` with each layer reading the dumped floats of the data movement in front of it.

    Lowering moves the integers instead, which would bypass the device's values of those floats.
    """
    editor = GraphEditor(prepared)
    replacements = {}
    per_channel_inputs = {
        node: layer.stored_input
        for node, layer in describe_float_operators(original_graph).items()
        if isinstance(layer, QuantizedLayer) and not layer.stored_input.is_per_tensor
    }
    for layer in prepared.nodes:
        if not layer.origins or layer.op_type not in LAYER_OPERAND_NAMES:
            continue
        for operand in ("x", "w"):
            name, *parameters = get_quantized_operand(layer, operand)
            attributes: Mapping[str, object] = {}
            if operand == "x" and (stored_input := per_channel_inputs.get(get_source_node(layer))):
                # The integer layer has these scales folded into its weight scales.
                parameters = [
                    editor.add_constant(name, parameter)
                    for parameter in (stored_input.scale, stored_input.zero_point)
                ]
                attributes = {"axis": 1}
            elif not parameters[0] or np.size(prepared.constants.get(parameters[0], ())) != 1:
                continue
            for movement in _walk_generated_movements(prepared, original_graph, name):
                float_name = get_source_node(movement).outputs[0]
                if float_name in dumped_names:
                    replacements[movement] = replace(
                        movement,
                        op_type="QuantizeLinear",
                        inputs=(float_name, *parameters),
                        attributes=attributes,
                        opset=_MIXED_PRECISION_OPSET,
                    )
    return editor.build_graph(replacements.get(node, node) for node in prepared.nodes)


def _walk_generated_movements(prepared: Graph, original_graph: Graph, name: str) -> Iterator[Node]:
    while name not in original_graph.names and (node := prepared.producers.get(name)):
        if get_source_node(node).op_type not in TRANSPARENT_OPS:
            return
        yield node
        name = node.inputs[0]
