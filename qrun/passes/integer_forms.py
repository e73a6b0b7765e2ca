"""Give analyses the integer operands of the layers that a prepared graph still computes in float.

Such layers remain under `literal` arithmetic, inside a QDQ group that requantizes, and where a scale is
computed at run time.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from qrun.graph.editor import rename_tensors
from qrun.graph.ir import Graph, Node
from qrun.graph.op_traits import LAYER_OPERAND_NAMES, get_operands_by_name
from qrun.kernels.quantized.internal_domains import LOWERED_LAYER_DOMAIN
from qrun.numerics.tensor_like import Array
from qrun.passes.lower_qdq import lower_qdq
from qrun.passes.quantizers import is_dequantize_node
from qrun.passes.target_arithmetic import move_to_target_domain


@dataclass(frozen=True)
class IntegerForm:
    """An integer `node` that computes a float layer's output, up to rounding.

    It reads tensors of the original graph, `constants`, and the outputs of `helpers`, which are in order.
    """

    node: Node
    helpers: tuple[Node, ...]
    constants: dict[str, Array]


def list_computed_parameters(graph: Graph) -> list[str]:
    """Return the scales and zero points of DequantizeLinear nodes that are not constants of `graph`."""
    names = (name for node in graph.nodes if is_dequantize_node(node) for name in node.inputs[1:])
    return [name for name in dict.fromkeys(names) if name and name not in graph.constants]


def find_integer_forms(graph: Graph, values: Mapping[str, Array]) -> dict[Node, IntegerForm]:
    """Return the integer form of each layer of the original `graph` that has one.

    The computed scales and zero points that `values` holds count as constants.
    """
    parameters = {name: values[name] for name in list_computed_parameters(graph) if name in values}
    lowered = lower_qdq(replace(graph, constants={**graph.constants, **parameters}))
    # The prefix separates these tensors from those that lowering generated for the prepared graph.
    new_names = {name: f"integer form of {name}" for name in lowered.names if name not in graph.names}
    forms = {}
    for node in lowered.nodes:
        if not node.origins or node.op_type not in LAYER_OPERAND_NAMES:
            continue
        source = node.origins[0]
        operands = get_operands_by_name(node.op_type, node.inputs)
        inputs = tuple(
            "" if operand.startswith("y_") else operands.get(operand, "")
            for operand in LAYER_OPERAND_NAMES[node.op_type]
        )
        layer = replace(node, inputs=inputs, outputs=source.outputs)
        if node.domain != LOWERED_LAYER_DOMAIN:
            layer = move_to_target_domain(layer, wide=1)
        helpers = find_generating_nodes(lowered, layer, graph)
        forms[source] = IntegerForm(
            node=rename_tensors(layer, new_names),
            helpers=tuple(rename_tensors(helper, new_names) for helper in helpers),
            constants={
                new_names[name]: lowered.constants[name]
                for reader in (*helpers, layer)
                for name in reader.inputs
                if name in new_names and name in lowered.constants
            },
        )
    return forms


def find_generating_nodes(lowered: Graph, node: Node, original_graph: Graph) -> list[Node]:
    """Return the nodes of `lowered`, in order, that compute the inputs of `node` that lowering generated."""
    nodes = []
    for name in node.inputs:
        if name not in original_graph.names and (producer := lowered.producers.get(name)) is not None:
            nodes += [*find_generating_nodes(lowered, producer, original_graph), producer]
    return list(dict.fromkeys(nodes))
