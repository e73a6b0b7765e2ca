"""The float operators that ONNX Runtime's optimizers write, against ONNX Runtime."""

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
    run_ort,
)

TOLERANCE = 2e-6


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_gelu_family(rng):
    x, bias = draw_floats(rng, 3, 5, 37) * 3, draw_floats(rng, 37)
    for op_type, inputs in [
        ("Gelu", [x]),
        ("BiasGelu", [x, bias]),
        ("FastGelu", [x]),
        ("FastGelu", [x, bias]),
    ]:
        check_contrib_node(op_type, inputs, TOLERANCE)
    check_contrib_node("QuickGelu", [x], TOLERANCE)
    check_contrib_node("QuickGelu", [x], TOLERANCE, alpha=1.0)


@pytest.mark.parametrize(
    "a, b, attributes",
    [
        ((2, 5, 3), (5, 4), {"transA": 1, "alpha": 0.3}),
        ((5,), (2, 4, 5), {"transA": 1, "transB": 1}),
        ((3, 2, 6, 5), (5, 2, 6, 4), {"transBatchA": 1, "transBatchB": 1}),
        ((5, 2, 3), (4, 2, 5), {"transBatchA": 1, "transBatchB": 1, "transA": 1, "transB": 1}),
    ],
)
def test_matmul(rng, a, b, attributes):
    for op_type in ("FusedMatMul", "TransposeMatMul")[: 1 if "transBatchA" in attributes else 2]:
        check_contrib_node(
            op_type, [draw_floats(rng, *a), draw_floats(rng, *b)], TOLERANCE, fed_indices=(0, 1), **attributes
        )


@pytest.mark.parametrize(
    "name, parameters",
    [("Relu", {}), ("Tanh", {}), ("Softsign", {}), ("LeakyRelu", {"alpha": 0.2}), ("Elu", {"alpha": 0.5})]
    + [("HardSigmoid", {"alpha": 0.3, "beta": 0.4}), ("Selu", {"alpha": 2.0, "gamma": 3.0})],
)
def test_gemm(rng, name, parameters):
    attributes = {f"activation_{key}": value for key, value in parameters.items()}
    inputs = [draw_floats(rng, 3, 7), draw_floats(rng, 5, 7), draw_floats(rng, 5)]
    check_contrib_node("FusedGemm", inputs, TOLERANCE, transB=1, beta=0.5, activation=name, **attributes)


@pytest.mark.parametrize(
    "name, parameters",
    [("Relu", []), ("Sigmoid", []), ("LeakyRelu", [0.2]), ("Clip", [0.0, 2.0]), ("HardSigmoid", [0.3, 0.4])],
)
def test_convolution(rng, name, parameters):
    inputs = [
        draw_floats(rng, 2, 3, 6, 5),
        draw_floats(rng, 4, 3, 3, 3),
        draw_floats(rng, 4),
        draw_floats(rng, 2, 4, 6, 5),
    ]
    attributes = {"activation_params": parameters} if parameters else {}
    for count in (2, 4):
        check_contrib_node(
            "FusedConv", inputs[:count], TOLERANCE, pads=[1] * 4, activation=name, **attributes
        )


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, TOLERANCE), (np.float16, 2e-3)])
@pytest.mark.parametrize(
    "op_type, parameter_count", [("SkipLayerNormalization", 3), ("SkipSimplifiedLayerNormalization", 2)]
)
def test_normalization_of_a_residual_sum(rng, op_type, parameter_count, dtype, tolerance):
    x, skip = draw_floats(rng, 2, 2, 5, 37).astype(dtype)
    parameters = list(draw_floats(rng, parameter_count, 37).astype(dtype))
    check_contrib_node(op_type, [x, skip[0], parameters[0]], tolerance, fed_indices=(0, 1))
    model, feeds = make_contrib_model(
        op_type, [x, skip, *parameters], fed_indices=(0, 1), outputs=4, epsilon=0.1
    )
    assert_outputs_match(run_on_both_backends(model, feeds), run_ort(model, feeds), tolerance)


def test_simplified_normalization(rng):
    inputs = [draw_floats(rng, 2, 5, 37), draw_floats(rng, 5, 37)]
    check_contrib_node(
        "SimplifiedLayerNormalization", inputs, TOLERANCE, domain="", outputs=2, axis=1, epsilon=0.1
    )


def test_embedding(rng):
    ids, segment_ids, mask, position_ids = (rng.integers(0, high, (2, 7), np.int32) for high in (11, 2, 2, 9))
    word, position, segment, gamma, beta = (draw_floats(rng, *rows, 37) for rows in ([11], [9], [2], [], []))
    check_contrib_node(
        "EmbedLayerNormalization", [ids, None, word, position, None, gamma, beta], TOLERANCE, outputs=2
    )
    inputs = [ids, segment_ids, word, position, segment, gamma, beta, mask, position_ids]
    check_contrib_node("EmbedLayerNormalization", inputs, TOLERANCE, outputs=3)
    with pytest.raises(QrunError, match="Keep input_ids between 0 and 10"):
        run_qrun(*make_contrib_model("EmbedLayerNormalization", [ids - 11, *inputs[1:]]))
