"""RNN, GRU and LSTM against ONNX Runtime."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from qrun import QrunError
from tests.support.model_builder import make_single_node_model, run_qrun
from tests.support.ort_oracle import run_ort

GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}


def make_recurrent_model(op_type, lengths=None, direction="forward", **attributes):
    rng = np.random.default_rng(0)
    direction_count = 1 + (direction == "bidirectional")
    row_count = GATE_COUNTS[op_type] * 5
    shapes = [
        (6, 3, 4),
        (direction_count, row_count, 4),
        (direction_count, row_count, 5),
        (direction_count, 2 * row_count),
        (direction_count, 3, 5),
    ]
    shapes += [(direction_count, 3, 5), (direction_count, 15)] * (op_type == "LSTM")
    inputs = [rng.uniform(-0.7, 0.7, shape).astype(np.float32) for shape in shapes]
    inputs.insert(4, lengths and np.array(lengths, np.int32))
    attributes = {"hidden_size": 5, "direction": direction, **attributes}
    return make_single_node_model(
        op_type, inputs, fed_indices=(0, 4, 5), outputs=2 + (op_type == "LSTM"), **attributes
    )


def assert_matches_ort(model, feeds, backend):
    for actual, expected in zip(run_qrun(model, feeds, backend), run_ort(model, feeds), strict=True):
        assert_allclose(actual, expected, rtol=1e-5, atol=2e-6, strict=True)


@pytest.mark.parametrize("op_type", GATE_COUNTS)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, [6, 6, 6], [2, 6, 0]])
def test_directions_and_lengths(op_type, direction, lengths, backend):
    assert_matches_ort(*make_recurrent_model(op_type, lengths, direction), backend)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("RNN", {"clip": 0.3}),
        ("GRU", {"clip": 0.3}),
        ("LSTM", {"clip": 0.3}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Relu"]}),
        ("RNN", {"activations": ["Softplus"]}),
        (
            "GRU",
            {"activations": ["HardSigmoid", "Softsign"], "activation_alpha": [0.3], "activation_beta": [0.4]},
        ),
        ("LSTM", {"activations": ["Sigmoid", "Elu", "LeakyRelu"], "activation_alpha": [0.7, 0.2]}),
        (
            "GRU",
            {
                "activations": ["Affine", "ScaledTanh"],
                "activation_alpha": [0.3, 0.8],
                "activation_beta": [0.4, 1.5],
            },
        ),
    ],
)
def test_attributes(op_type, attributes, backend):
    assert_matches_ort(*make_recurrent_model(op_type, **attributes), backend)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"hidden_size": 4}, "W has shape"),
        ({"direction": "sideways"}, "direction is 'sideways'"),
        ({"lengths": [7, 1, 1]}, "between 0 and 6"),
        ({"activations": ["Tanh"]}, "List 3 activations"),
        ({"activations": ["Tanh", "Tanh", "Cube"]}, "'Cube'"),
    ],
)
def test_invalid_attributes_and_lengths_are_rejected(attributes, message):
    with pytest.raises(QrunError, match=message):
        run_qrun(*make_recurrent_model("LSTM", **attributes))
