"""Count the multiply-accumulates (MACs) of a node's convolutions and matmuls, including padding."""

import math
from collections.abc import Mapping
from typing import Any

from qrun.graph.ir import MICROSOFT, Node
from qrun.graph.op_traits import WEIGHT_POSITIONS
from qrun.numerics.tensor_like import TensorLike


def count_macs(node: Node, values: Mapping[str, Any]) -> int:
    """Return the MAC count of `node`. `values` holds its inputs and outputs by name."""
    inputs: dict[int, TensorLike] = {index: values[name] for index, name in enumerate(node.inputs) if name}
    op_type = node.op_type
    y = values.get(node.outputs[0])
    if op_type in ("RNN", "GRU", "LSTM", "DynamicQuantizeLSTM"):
        return math.prod(inputs[0].shape[:2]) * (inputs[1].size + inputs[2].size)
    if y is None:
        return 0
    if op_type in ("Attention", "QAttention", "MultiHeadAttention", "GroupQueryAttention"):
        return _count_attention_macs(node, inputs, y.size)
    if op_type == "Einsum":
        return _count_einsum_macs(
            node.attributes["equation"], [value.shape for value in inputs.values()], y.size
        )
    if op_type not in WEIGHT_POSITIONS:
        return 0
    x = inputs[0]
    w = inputs[WEIGHT_POSITIONS[op_type]]
    if "Conv" in op_type:
        return (x if op_type.endswith("ConvTranspose") else y).size * math.prod(w.shape[1:])
    transposed = node.attributes.get("transA") and x.ndim > 1
    transposed_k_axis = 0 if node.attributes.get("transBatchA") else -2
    return y.size * x.shape[transposed_k_axis if transposed else -1]


def _count_attention_macs(node: Node, inputs: Mapping[int, TensorLike], output_size: int) -> int:
    """Return the MACs of Q @ K.T, of the product with V and of any input projection, ignoring masks."""
    query = inputs[0]

    def get_past_length(input_index: int) -> int:
        return inputs[input_index].shape[-2] if input_index in inputs else 0

    if node.op_type == "GroupQueryAttention":
        return 2 * output_size * int(inputs[6].item())
    if node.op_type == "MultiHeadAttention":
        key = inputs.get(1, query)
        key_length = key.shape[2 if key.ndim == 4 else 1] + get_past_length(6)
        return (query.size // (3 if query.ndim == 5 else 1) + output_size) * key_length
    if node.domain != MICROSOFT:
        return (query.size + output_size) * (inputs[1].shape[-2] + get_past_length(4))
    token_count = math.prod(query.shape[:2])
    weights = inputs[1]
    query_size = (token_count * weights.shape[1] - output_size) // 2
    key_length = query.shape[1] + get_past_length(8 if node.op_type == "QAttention" else 4)
    return token_count * weights.size + (query_size + output_size) * key_length


def _count_einsum_macs(equation: str, shapes: list[tuple[int, ...]], output_size: int) -> int:
    """Return `output_size` times the product of the reduced dimensions, per operand after the first."""
    terms, arrow, output_term = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for term, shape in zip(terms.split(","), shapes, strict=False):
        before, _, after = term.partition("...")
        for label, size in (*zip(before, shape, strict=False), *zip(after[::-1], shape[::-1], strict=False)):
            sizes[label] = max(size, sizes.get(label, 0))
    reduced_labels = (
        label for label in sizes if (label not in output_term if arrow else terms.count(label) > 1)
    )
    return output_size * math.prod(sizes[label] for label in reduced_labels) * (len(shapes) - 1)
