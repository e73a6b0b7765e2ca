"""Find the layers that can saturate on AVX2 or overflow int32, from their weights alone."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from qrun.errors import QrunError
from qrun.graph.ir import Graph, Node
from qrun.graph.op_traits import LAYER_OPERAND_NAMES, get_operands_by_name
from qrun.kernels.quantized.integer_layer import get_weight_matrix, is_convolution, uses_saturating_pairs
from qrun.kernels.quantized.internal_domains import LOWERED_LAYER_DOMAIN
from qrun.numerics.maddubs_saturation import count_saturable_pairs
from qrun.numerics.tensor_like import Array
from qrun.numerics.weight_sums import MAX_BYTE_DIFFERENCE, sum_weights_by_sign
from qrun.passes.constant_folding import find_constant_tensors
from qrun.passes.lower_qdq import lower_qdq
from qrun.passes.outer_quantizers import import_outer_quantizers
from qrun.passes.quantized_layer import QuantizedLayer, describe_layers
from qrun.passes.target_arithmetic import is_converted_to_uint8
from qrun.runtime.plan import evaluate_constants

_MAX_UNSATURATED_INPUT = 128
"""Two products of this input and an int8 weight fit in int16."""
_REORDERED_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Hazard:
    """`node` and `op_type` are the original node's.

    `kind` is "avx2-saturation", "int32-overflow", "degenerate-scale", "bias-scale" or "batch-dependence".
    """

    node: str
    op_type: str
    kind: str
    detail: str


def find_hazards(graph: Graph) -> list[Hazard]:
    """Return the hazards of the integer layers of `graph` that have constant weights."""
    return _find_graph_hazards(lower_qdq(graph), graph, {})


def _find_graph_hazards(
    lowered: Graph, original_graph: Graph, outer_constants: Mapping[str, Array]
) -> list[Hazard]:
    """Return the hazards of `lowered`, which is `original_graph` after QDQ lowering, and its subgraphs."""
    constants = {**outer_constants, **lowered.constants}
    constant_names = find_constant_tensors(lowered, lambda node: not node.subgraphs)
    layers = describe_layers(original_graph)
    hazards = []
    for node in lowered.find_required_nodes(info.name for info in lowered.outputs):
        for key, body in node.subgraphs.items():
            original_body = original_graph.producers[next(filter(None, node.outputs))].subgraphs[key]
            hazards += _find_graph_hazards(
                body, import_outer_quantizers(original_body, original_graph), constants
            )
        if node.op_type not in LAYER_OPERAND_NAMES:
            continue
        layer = layers.get(node.origins[0]) if node.origins else None
        max_unsigned_input = 255
        if isinstance(layer, QuantizedLayer):
            if max(layer.input.dtype.itemsize, layer.weights.dtype.itemsize) > 1:
                continue  # 16-bit operands call for an accumulator wider than int32.
            max_unsigned_input = layer.input.maximum - int(
                np.iinfo(np.int8).min if layer.input.dtype == np.int8 else 0
            )
        operands = get_operands_by_name(node.op_type, node.inputs)
        constant_operands = {
            operand_name: constants[name] for operand_name, name in operands.items() if name in constants
        }
        try:
            if "w" not in constant_operands and operands["w"] in constant_names:
                constant_operands["w"] = evaluate_constants(lowered, [operands["w"]])[operands["w"]]
            details = (
                _describe_layer_hazards(
                    node,
                    constant_operands,
                    _get_input_dtype(lowered, operands, constant_operands),
                    original_graph,
                )
                if "w" in constant_operands
                else {}
            )
        except QrunError, ValueError, TypeError, LookupError:  # Running reports a malformed layer.
            continue
        # ort-avx2 does not apply to the layers that ONNX Runtime has no operator for.
        if node.domain == LOWERED_LAYER_DOMAIN or max_unsigned_input <= _MAX_UNSATURATED_INPUT:
            details.pop("avx2-saturation", None)
        op_type = (node.origins or (node,))[0].op_type
        hazards += [Hazard(node.label, op_type, kind, detail) for kind, detail in details.items()]
    return hazards


def _get_input_dtype(
    graph: Graph, operands: Mapping[str, str], constant_operands: Mapping[str, Array]
) -> np.dtype:
    """Return the dtype of the activations. The default is uint8, DynamicQuantizeLinear's output dtype."""
    if "x_zero_point" in constant_operands:
        return constant_operands["x_zero_point"].dtype
    return graph.dtypes.get(operands.get("x", ""), np.dtype(np.uint8))


def _describe_layer_hazards(
    node: Node, constant_operands: Mapping[str, Array], x_dtype: np.dtype, original_graph: Graph
) -> dict[str, str]:
    """Return a description of each hazard of the layer `node`, keyed by hazard kind."""
    details = {}
    w = constant_operands["w"]
    is_unsigned = x_dtype == np.uint8 or is_converted_to_uint8(node, original_graph)
    if is_unsigned and uses_saturating_pairs(node.op_type, w, node.attributes):
        matrix = get_weight_matrix(node.op_type, w, node.attributes)
        if (
            count := _count_convolution_pairs(w)
            if is_convolution(node.op_type)
            else count_saturable_pairs(matrix)
        ):
            pair_count = matrix.size // matrix.shape[-2] * (matrix.shape[-2] // 2)
            details["avx2-saturation"] = f"{count:,} of {pair_count:,} weight pairs can overflow int16"
    bits = (
        compute_worst_case_bits(node, constant_operands, x_dtype)
        if _may_overflow(node, constant_operands)
        else 0
    )
    if bits > 32:
        details["int32-overflow"] = f"the accumulator can need {bits} bits"
    return details


def _count_convolution_pairs(w: Array) -> int:
    """Count the saturable pairs with the channel varying fastest, reordering a few filters at a time."""
    blocks = np.array_split(w, min(len(w), 1 + w.size // _REORDERED_ELEMENTS))
    return sum(count_saturable_pairs(np.moveaxis(x, 1, -1).reshape(len(x), -1).T) for x in blocks)


def _may_overflow(node: Node, constants: Mapping[str, Array]) -> bool:
    """Return whether the number of 8-bit products allows an overflow. It does not read the weights."""
    w = constants["w"]
    k_size = get_weight_matrix(node.op_type, np.broadcast_to(np.int8(0), w.shape), node.attributes).shape[-2]
    max_bias = int(np.abs(np.asarray(constants.get("bias", 0), np.int64)).max(initial=0))
    return k_size * MAX_BYTE_DIFFERENCE**2 + max_bias >= 2**31


def count_signed_bits(low: int, high: int) -> int:
    """Return the width of the narrowest two's complement integer that holds `low` and `high`."""
    return max((value if value >= 0 else ~value).bit_length() for value in (low, high)) + 1


def compute_worst_case_bits(node: Node, constants: Mapping[str, Array], x_dtype: np.dtype) -> int:
    """Return the accumulator width in bits, including the bias, that suffices for every input.

    `constants` maps operand names to the weights and any other constant operands. An input zero point
    that is computed at run time can be any value of `x_dtype`.
    """
    limits = np.iinfo(x_dtype)
    zero_points = [limits.min, limits.max]
    if "x_zero_point" in constants:
        zero_points = [int(constants["x_zero_point"].min()), int(constants["x_zero_point"].max())]
    elif not get_operands_by_name(node.op_type, node.inputs).keys() & {"x_zero_point", "float_x"}:
        zero_points = [0]
    matrix = get_weight_matrix(node.op_type, constants["w"], node.attributes)
    w_zero_point = constants.get("w_zero_point", np.zeros((), matrix.dtype))
    positive_sums, negative_sums = sum_weights_by_sign(matrix, w_zero_point)
    bias = constants.get("bias", 0)
    extremes = np.array(
        [
            (x_at_positive - zero_point) * positive_sums + (x_at_negative - zero_point) * negative_sums + bias
            for zero_point in zero_points
            for x_at_positive, x_at_negative in ((limits.min, limits.max), (limits.max, limits.min))
        ]
    )
    return count_signed_bits(int(extremes.min(initial=0)), int(extremes.max(initial=0)))
