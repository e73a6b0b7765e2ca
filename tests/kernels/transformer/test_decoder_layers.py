"""Mixtures of experts and gated layers, as onnxruntime-genai writes them, against ONNX Runtime."""

import numpy as np
import pytest

from qrun import QrunError
from tests.support.model_builder import run_qrun
from tests.support.ort_oracle import (
    assert_outputs_match,
    check_contrib_node,
    draw_floats,
    make_contrib_model,
    run_on_both_backends,
)

TOLERANCE = 1e-5
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = {**SWIGLU, "activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 2.0}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("normalize", [0, 1])
@pytest.mark.parametrize(
    "attributes",
    [{"activation_type": name} for name in ("relu", "gelu", "silu", "identity")] + [SWIGLU, CLAMPED],
)
def test_float_experts(rng, attributes, normalize):
    width = 12 * (1 + attributes.get("swiglu_fusion", 0))
    layers = [
        draw_floats(rng, 4, width, 8),
        draw_floats(rng, 4, width),
        draw_floats(rng, 4, 8, 12),
        draw_floats(rng, 4, 8),
    ]
    inputs = [draw_floats(rng, 2, 5, 8), draw_floats(rng, 10, 4), *layers]
    check_contrib_node(
        "MoE", inputs, TOLERANCE, fed_indices=(0, 1), k=2, normalize_routing_weights=normalize, **attributes
    )


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize(
    "bits, block_size, level", [(4, 0, 0), (8, 0, 0), (4, 32, 0), (4, 32, 4), (8, 32, 0)]
)
def test_quantized_experts(rng, bits, block_size, level, zero_points):
    layers, packed_zero_points = [], []
    for width in (128, 64):
        shape = (4, width, 2) if block_size else (4, width)
        scales = (rng.random(shape, np.float32) + 1) / 2 ** (bits + 2)
        layers += [rng.integers(0, 256, (4, width, 8 * bits), np.uint8), scales, draw_floats(rng, 4, width)]
        packed_zero_points.append(rng.integers(0, 256, (*shape[:-1], shape[-1] * bits // 8), np.uint8))
    inputs = [
        draw_floats(rng, 3, 64),
        draw_floats(rng, 3, 4),
        *layers,
        None,
        None,
        None,
        *packed_zero_points * zero_points,
    ]
    attributes = {"expert_weight_bits": bits, "accuracy_level": level, **CLAMPED}
    attributes |= {"block_size": block_size} if block_size else {}
    for normalize in (1, 0):
        check_contrib_node(
            "QMoE",
            inputs,
            TOLERANCE,
            fed_indices=(0, 1),
            k=2,
            normalize_routing_weights=normalize,
            **attributes,
        )
        weighted_inputs = [*inputs, *[None] * (14 - len(inputs)), np.abs(draw_floats(rng, 3, 4))]
        check_contrib_node(
            "QMoE",
            weighted_inputs,
            TOLERANCE,
            fed_indices=(0, 1),
            k=2,
            normalize_routing_weights=normalize,
            **attributes,
        )


@pytest.mark.parametrize("queries, keys, values", [(2, 2, 2), (4, 2, 2), (2, 2, 4)])
def test_linear_attention(rng, queries, keys, values):
    inputs = [
        draw_floats(rng, 2, 5, queries * 4),
        draw_floats(rng, 2, 5, keys * 4) / 2,
        draw_floats(rng, 2, 5, values * 3),
    ]
    inputs += [draw_floats(rng, 2, values, 4, 3), *rng.random((2, 2, 5, values), np.float32)]
    check_contrib_node(
        "LinearAttention",
        inputs,
        TOLERANCE,
        outputs=2,
        q_num_heads=queries,
        kv_num_heads=values,
        state_window=0,
    )


def test_causal_convolution(rng):
    inputs = [
        draw_floats(rng, 2, 6, 5),
        draw_floats(rng, 6, 1, 4),
        draw_floats(rng, 6),
        draw_floats(rng, 2, 6, 3),
    ]
    check_contrib_node(
        "CausalConvWithState", inputs, TOLERANCE, fed_indices=(0, 3), outputs=2, ndim=1, activation="silu"
    )


def test_gates(rng):
    x, y = draw_floats(rng, 2, 2, 5, 12)
    check_contrib_node(
        "LinearAttentionGate", [x, *draw_floats(rng, 2, 12), y], TOLERANCE, fed_indices=(0, 3), outputs=2
    )
    check_contrib_node("GatedAdd", [x, y, draw_floats(rng, 2, 5, 1)], TOLERANCE, fed_indices=(0, 1, 2))
    check_contrib_node("GatedRMSNorm", [x, draw_floats(rng, 4), y], TOLERANCE, fed_indices=(0, 2))
    check_contrib_node(
        "GatedRMSNorm",
        [x, draw_floats(rng, 12), y],
        TOLERANCE,
        fed_indices=(0, 2),
        activation="sigmoid",
        epsilon=0.1,
    )


@pytest.mark.parametrize("layout", [0, 1])
def test_multimodal_rotary_embedding(rng, layout):
    inputs = [draw_floats(rng, 2, 5, 40), rng.integers(0, 9, (3, 2, 5)), *draw_floats(rng, 2, 9, 8)]
    attributes = {"mrope_section": [4, 3, 1], "mrope_layout": layout, "rotary_embedding_dim": 16}
    check_contrib_node("MRotaryEmbedding", inputs, TOLERANCE, fed_indices=(0, 1), num_heads=2, **attributes)


@pytest.mark.parametrize("scale", [0.0, 0.7, 2.0])
def test_scale_applies_to_multimodal_rotary_embedding_only(rng, scale):
    x, caches = draw_floats(rng, 2, 5, 40), draw_floats(rng, 2, 9, 8)
    positions = rng.integers(0, 9, (3, 2, 5))
    attributes = {"rotary_embedding_dim": 16, "num_heads": 2, "scale": scale, "is_packed_batching": 1}
    check_contrib_node(
        "MRotaryEmbedding", [x, positions, *caches], TOLERANCE, mrope_section=[4, 3, 1], **attributes
    )
    check_contrib_node("RotaryEmbedding", [x, positions[0], *caches], TOLERANCE, **attributes)


def generate_quantized_experts(rng, bits, block_size, feature_count=512):
    """Return the inputs of a QMoE node with 2 SwiGLU experts and `feature_count` features."""
    inputs = [draw_floats(rng, 3, feature_count), draw_floats(rng, 3, 2)]
    for width in (2 * feature_count, feature_count):
        scales = (rng.random((2, width, feature_count // block_size), np.float32) + 1) / 2 ** (bits + 4)
        inputs += [rng.integers(0, 256, (2, width, feature_count * bits // 8), np.uint8), scales, None]
    return inputs


@pytest.mark.parametrize("bits, block_size", [(4, 32), (4, 512), (8, 512)])
def test_quantized_experts_with_the_limit_before_the_activation(rng, bits, block_size):
    attributes = {"expert_weight_bits": bits, "block_size": block_size, "accuracy_level": 4, **CLAMPED}
    inputs = generate_quantized_experts(rng, bits, block_size)
    check_contrib_node(
        "QMoE", inputs, TOLERANCE, fed_indices=(0, 1), swiglu_limit_after_activation=0, **attributes
    )


def test_2bit_experts_keep_float_activations_at_level_4(rng):
    """At 96 features, ONNX Runtime does not use its approximate lookup-table kernel."""
    attributes = {"expert_weight_bits": 2, "block_size": 32, "accuracy_level": 4, **SWIGLU}
    check_contrib_node(
        "QMoE", generate_quantized_experts(rng, 2, 32, 96), TOLERANCE, fed_indices=(0, 1), **attributes
    )


def test_the_limit_after_the_activation_follows_the_schema(rng):
    """ONNX Runtime implements it on GPUs only, so the expected values come from the schema's formula."""
    x, fc1_weights, fc2_weights = (
        draw_floats(rng, 5, 8),
        draw_floats(rng, 1, 24, 8),
        draw_floats(rng, 1, 8, 12),
    )
    gate, linear = x @ fc1_weights[0, ::2].T, x @ fc1_weights[0, 1::2].T
    hidden = np.minimum(gate / (1 + np.exp(-1.702 * gate)), 2) * (linear.clip(-2, 2) + 1)
    inputs = [x, draw_floats(rng, 5, 1), fc1_weights, None, fc2_weights]
    node = make_contrib_model("MoE", inputs, swiglu_limit_after_activation=1, **CLAMPED)
    assert_outputs_match(run_on_both_backends(*node), [hidden @ fc2_weights[0].T], TOLERANCE)


def test_a_block_size_that_contradicts_the_scales_is_rejected(rng, backend):
    node = make_contrib_model("QMoE", generate_quantized_experts(rng, 4, 32), block_size=64, **SWIGLU)
    with pytest.raises(QrunError, match="block_size is 64"):
        run_qrun(*node, backend)


@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.parametrize("channel_shape", [(6,), (2, 3)])
def test_causal_convolution_with_channels_last(rng, channel_shape, with_state):
    state = draw_floats(rng, 2, 4, *channel_shape) if with_state else None
    inputs = [draw_floats(rng, 2, 5, *channel_shape), draw_floats(rng, 6, 1, 3), draw_floats(rng, 6), state]
    attributes = {"channels_last": 1, "dilation": 2, "state_length": 0, "state_channels_last": -1}
    check_contrib_node("CausalConvWithState", inputs, TOLERANCE, fed_indices=(0, 3), outputs=2, **attributes)


@pytest.mark.parametrize(
    "name",
    ["ndim", "state_length", "state_channels_last", "state_update_capacity", "input_channels"]
    + ["input_channel_offset"],
)
def test_gpu_attributes_of_causal_convolution_are_rejected(rng, backend, name):
    node = make_contrib_model(
        "CausalConvWithState", [draw_floats(rng, 2, 6, 5), draw_floats(rng, 6, 1, 4)], **{name: 2}
    )
    with pytest.raises(QrunError, match=f"{name} is 2"):
        run_qrun(*node, backend)


def test_a_projected_gate_is_rejected(rng, backend):
    with pytest.raises(QrunError, match="gate_weight is defined for GPUs only"):
        run_qrun(
            *make_contrib_model("GatedAdd", [*draw_floats(rng, 3, 2, 4), draw_floats(rng, 4, 1)]), backend
        )
