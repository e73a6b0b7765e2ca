"""MoE and QMoE: each token passes through the k feed-forward networks (experts) that a router selects."""

from collections.abc import Callable
from typing import TypedDict, Unpack

import numpy as np

from qrun.errors import KernelError
from qrun.graph.ir import MICROSOFT
from qrun.kernels.common.dtype_promotion import convert_dtype, to_float
from qrun.kernels.common.validation import validate_choice
from qrun.kernels.math.matmul import matmul
from qrun.kernels.nn import activation
from qrun.kernels.quantized.block_quantized import MAX_INT8_BLOCK_SIZE, matmul_nbits
from qrun.kernels.registry import kernel
from qrun.numerics.block_quantization import unpack_bits
from qrun.numerics.dispatch import clamp, clamp_max
from qrun.numerics.reductions import reduce_sum
from qrun.numerics.tensor_like import Array, TensorLike

type Projection = Callable[[TensorLike, int], TensorLike]
"""Applies the weights and bias of the expert with the index in the second argument to a matrix of tokens."""

_ACTIVATIONS: dict[str, Callable[[TensorLike], TensorLike]] = {
    "relu": activation.relu,
    "gelu": lambda x: activation.gelu(x, approximate="tanh"),
    "silu": activation.swish,
    "identity": lambda x: x,
}


class _MixtureAttributes(TypedDict, total=False):
    """The attributes that MoE and QMoE share."""

    k: int
    normalize_routing_weights: int
    use_sparse_mixer: int
    activation_type: str
    activation_alpha: float
    activation_beta: float
    swiglu_fusion: int
    swiglu_limit: float
    swiglu_limit_after_activation: int


def _route_tokens(logits: Array, weights: Array | None, k: int, normalize: int) -> tuple[Array, Array]:
    """Return the indices of each token's top `k` experts and their routing weights.

    Ties select the lower index. The routing weights come from `weights`, or else from the softmax of
    `logits`.
    """
    if not 0 < k <= logits.shape[1]:
        raise KernelError(f"k is {k}.", f"Set it between 1 and the {logits.shape[1]} experts.")
    expert_indices = np.argsort(-logits, axis=1, kind="stable")[:, :k]
    routing_weights = np.take_along_axis(
        np.asarray(activation.softmax(logits, (1,))) if weights is None else weights, expert_indices, 1
    )
    weight_sum = reduce_sum(routing_weights, (1,))
    return expert_indices, routing_weights / np.where(
        weight_sum == 0, 1, weight_sum
    ) if normalize else routing_weights


def _run_experts(
    x: Array,
    router_logits: Array,
    router_weights: Array | None,
    expert_count: int,
    projections: list[Projection | None],
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = np.inf,
    swiglu_limit_after_activation: int = 0,
) -> Array:
    """Route each token of `x`, and return the weighted sum of its experts' outputs.

    `projections` holds the layers fc1, fc2 and the optional fc3.
    """
    validate_choice(activation_type, "activation_type", (*_ACTIVATIONS, "swiglu", "geglu"))
    if use_sparse_mixer:
        raise KernelError("use_sparse_mixer is defined for GPUs only.", "Export with top-k routing.")
    if swiglu_limit_after_activation and activation_type != "swiglu":
        raise KernelError(
            f"swiglu_limit_after_activation is set, but activation_type is {activation_type!r}.",
            "Set swiglu_limit_after_activation to 0, or activation_type to 'swiglu'.",
        )
    rows = to_float(x).reshape(-1, x.shape[-1])
    fc1, fc2, fc3 = projections
    if router_logits.shape != (len(rows), expert_count) or fc1 is None or fc2 is None:
        raise KernelError(
            f"router_probs has shape {list(router_logits.shape)}, "
            f"for {len(rows)} tokens and {expert_count} experts.",
            "Give it one row per token and one column per expert, and provide the weights of fc1 and fc2.",
        )

    def compute_hidden(tokens: Array, expert: int) -> TensorLike:
        gate = fc1(tokens, expert)
        linear = None if fc3 is None else fc3(tokens, expert)
        if activation_type in _ACTIVATIONS:
            gate = _ACTIVATIONS[activation_type](gate)
            return gate if linear is None else gate * linear
        if linear is None:
            gate, linear = (
                np.split(np.asarray(gate), 2, 1) if swiglu_fusion == 2 else (gate[:, ::2], gate[:, 1::2])
            )
        if activation_type == "geglu":
            return _ACTIVATIONS["gelu"](gate) * linear
        if swiglu_limit_after_activation:
            gate = clamp_max(activation.swish(gate, alpha=activation_alpha), swiglu_limit)
        else:
            gate = activation.swish(clamp_max(gate, swiglu_limit), alpha=activation_alpha)
        return gate * (clamp(linear, -swiglu_limit, swiglu_limit) + activation_beta)

    provided_weights = None if router_weights is None else to_float(router_weights)
    expert_indices, routing_weights = _route_tokens(
        to_float(router_logits), provided_weights, k, normalize_routing_weights
    )
    y = np.zeros_like(rows)
    for expert in np.unique(expert_indices).tolist():  # Expert outputs are summed in index order.
        tokens, rank = np.nonzero(expert_indices == expert)
        y[tokens] += fc2(compute_hidden(rows[tokens], expert), expert) * routing_weights[tokens, rank, None]
    return convert_dtype(y.reshape(x.shape), x.dtype)


def _make_float_projection(weights: Array | None, bias: Array | None) -> Projection | None:
    if weights is None:
        return None

    def apply_expert(rows: TensorLike, expert: int) -> TensorLike:
        y = matmul(rows, to_float(weights[expert]).T)
        return y if bias is None else y + to_float(bias[expert])

    return apply_expert


@kernel("MoE", domain=MICROSOFT)
def moe(
    x: Array,
    router_probs: Array,
    fc1_weights: Array,
    fc1_bias: Array | None,
    fc2_weights: Array,
    fc2_bias: Array | None = None,
    fc3_weights: Array | None = None,
    fc3_bias: Array | None = None,
    /,
    **attributes: Unpack[_MixtureAttributes],
) -> Array:
    layers = ((fc1_weights, fc1_bias), (fc2_weights, fc2_bias), (fc3_weights, fc3_bias))
    projections = [_make_float_projection(*layer) for layer in layers]
    return _run_experts(x, router_probs, None, len(fc1_weights), projections, **attributes)


def _make_quantized_projection(
    weights: Array | None,
    scales: Array | None,
    bias: Array | None,
    zero_points: Array | None,
    bits: int,
    accuracy_level: int,
    block_size: int,
) -> Projection | None:
    """Return the projection by quantized `weights`, or None if the layer is absent.

    `scales` is [expert, N, block], or [expert, N] with `zero_points` packed along N.
    """
    if weights is None:
        return None
    if bits not in (2, 4, 8) or scales is None:
        raise KernelError(f"the experts have {bits} bits.", "Quantize them to 2, 4 or 8 bits, with scales.")
    output_size = weights.shape[1]
    input_size = weights.shape[2] * 8 // bits
    if block_size > 0 and scales.ndim == 3 and scales.shape[2] * block_size != input_size:
        raise KernelError(
            f"block_size is {block_size}, but scales of shape {list(scales.shape)} "
            f"cover {input_size} features.",
            "Set block_size to the size that the weights were quantized with.",
        )

    def apply_expert(rows: TensorLike, expert: int) -> TensorLike:
        expert_zero_points = None if zero_points is None else zero_points[expert]
        if scales.ndim == 3:
            # ONNX Runtime quantizes the activations always for 8 bits, on request for 4, never for 2,
            # and only where a block fits its int8 kernels.
            scale_block_size = input_size // scales.shape[2]
            requests_int8 = bits == 8 or (bits == 4 and accuracy_level == 4)
            uses_int8 = requests_int8 and scale_block_size <= MAX_INT8_BLOCK_SIZE
            # The copy keeps the unpacked weights from being cached, at many times the model's memory.
            y = matmul_nbits(
                rows,
                weights[expert].copy(),
                scales[expert],
                expert_zero_points,
                K=input_size,
                N=output_size,
                bits=bits,
                block_size=scale_block_size,
                accuracy_level=4 if uses_int8 else 0,
            )
        else:
            zero_point = (
                2 ** (bits - 1)
                if expert_zero_points is None
                else unpack_bits(expert_zero_points, bits)[:output_size]
            )
            quantized = unpack_bits(weights[expert], bits).T.astype(np.float32)
            y = matmul(rows, (quantized - zero_point) * to_float(scales[expert]))
        return y if bias is None else y + to_float(bias[expert])

    return apply_expert


@kernel("QMoE", domain=MICROSOFT)
def qmoe(
    x: Array,
    router_probs: Array,
    fc1_weights: Array,
    /,
    *other_inputs: Array | None,
    quant_type: str = "int",
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,
    accuracy_level: int = 0,
    weights_prepacked: int = -1,
    **attributes: Unpack[_MixtureAttributes],
) -> Array:
    """Run a mixture of experts with quantized weights.

    The inputs from `fc1_weights` on are the weights, scales and bias of each of fc1, fc2 and fc3, then the
    three layers' zero points, then router_weights.
    """
    if quant_type != "int" or weights_prepacked == 1 or len(other_inputs) > 12:
        raise KernelError(
            "the experts use a GPU-only weight format.", "Export the model for the CPU, with integers."
        )
    inputs = [fc1_weights, *other_inputs, *[None] * (12 - len(other_inputs))]
    bit_widths = (fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits)
    projections = [
        _make_quantized_projection(
            weights, scales, bias, zero_points, bits or expert_weight_bits, accuracy_level, block_size
        )
        for weights, scales, bias, zero_points, bits in zip(
            *(inputs[i:9:3] for i in range(3)), inputs[9:12], bit_widths, strict=True
        )
    ]
    if inputs[12] is None:  # Unlike in MoE, ONNX Runtime then takes the softmax over the top k experts only.
        attributes["normalize_routing_weights"] = 1
    return _run_experts(x, router_probs, inputs[12], len(fc1_weights), projections, **attributes)
