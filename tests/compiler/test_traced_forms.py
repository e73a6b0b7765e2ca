"""The usual forms of these operators compile, and one session gives NumPy's bits as the length changes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrun
from tests.support.model_builder import make_single_node_model
from tests.support.ort_oracle import make_array_generators

normal, _ = make_array_generators()


def make_recurrent_weights(gate_count):
    return [normal(2, gate_count * 5, 4) / 4, normal(2, gate_count * 5, 5) / 4, normal(2, gate_count * 10)]


def make_attention_inputs(n):
    return [normal(1, n, 32), normal(1, n, 16), normal(1, n, 16), None, *normal(2, 1, 2, n + 7, 8)]


def make_linear_attention_inputs(n):
    return [*normal(3, 1, n, 8) / 4, normal(1, 2, 4, 4), -abs(normal(1, n, 2)), normal(1, n, 2)]


BIDIRECTIONAL = {"direction": "bidirectional", "hidden_size": 5}
CASES = [
    ("RNN", lambda n: [normal(n, 1, 4), *make_recurrent_weights(1)], BIDIRECTIONAL),
    (
        "GRU",
        lambda n: [normal(n, 2, 4), *make_recurrent_weights(3)],
        {"linear_before_reset": 1, **BIDIRECTIONAL},
    ),
    (
        "LSTM",
        lambda n: [normal(n, 1, 4), *make_recurrent_weights(4), np.int32([n])],
        {"fed_indices": (0, 4), "outputs": 3, **BIDIRECTIONAL},
    ),
    (
        "Attention",
        make_attention_inputs,
        {"fed_indices": range(6), "outputs": 3, "is_causal": 1, "q_num_heads": 4, "kv_num_heads": 2},
    ),
    (
        "RotaryEmbedding",
        lambda n: [normal(1, 2, n, 8), *normal(2, 1, n, 3)],
        {"fed_indices": range(3), "rotary_embedding_dim": 6},
    ),
    (
        "LinearAttention",
        make_linear_attention_inputs,
        {"fed_indices": range(6), "outputs": 2, "q_num_heads": 2, "kv_num_heads": 2},
    ),
    (
        "CausalConvWithState",
        lambda n: [normal(1, 6, n), normal(6, 1, 4)],
        {"activation": "silu", "outputs": 2},
    ),
    ("Resize", lambda n: [normal(1, 3, 4, n), None, np.float32([1, 1, 2, 3])], {}),
    ("Resize", lambda n: [normal(1, 3, 4, n), None, np.float32([1, 1, 2, 4])], {"mode": "linear"}),
    ("Resize", lambda n: [normal(1, 3, n), None, None, np.int64([1, 3, 2 * n])], {"fed_indices": (0, 3)}),
    ("Resize", lambda n: [normal(1, 3, 4, n), None, np.float32([1, 1, 1, 1.5])], {}),
    ("Resize", lambda n: [normal(1, 3, 4, n), None, np.float32([1, 1, 1, 2])], {"mode": "cubic"}),
    ("STFT", lambda n: [normal(1, 30 * n), np.int64(5), normal(20), np.int64(20)], {}),
    ("Einsum", lambda n: [normal(2, n, 5), normal(2, 6, 5)], {"equation": "bqd,bkd->bkq"}),
    ("Trilu", lambda n: [normal(2, n, n), np.int64(1)], {}),
]


@pytest.mark.parametrize(("op_type", "inputs", "options"), CASES, ids=[case[0] for case in CASES])
def test_compiled_form_equals_numpy(op_type, inputs, options):
    model, _ = make_single_node_model(op_type, inputs(3), opset=29, **options)
    native, reference = qrun.Session(model), qrun.Session(model, backend="numpy")
    for length in (3, 10, 21, 1):
        feeds, timings = make_single_node_model(op_type, inputs(length), opset=29, **options)[1], []
        actual = native.run(feeds, timings=timings)
        assert {timing.backend for timing in timings} == {"native"}
        for name, expected in reference.run(feeds).items():
            assert_array_equal(actual[name], expected, strict=True)
