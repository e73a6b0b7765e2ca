"""The scales and optional output parameters of MatMulIntegerToFloat and QGemm, against ONNX Runtime."""

import numpy as np
import pytest

from qrun import QrunError
from tests.support.model_builder import run_qrun
from tests.support.ort_oracle import (
    assert_outputs_match,
    check_contrib_node,
    draw_floats,
    draw_quantized,
    make_contrib_model,
    run_on_both_backends,
    run_ort,
)

ZERO_POINT = np.uint8(121)
SCALE_SHAPES = [(), (4,), (1, 4), (4, 1), (2, 4, 1)]


def check_with_target(op_type, inputs, tolerance):
    """Also check a target arithmetic, which has its own implementation of these operators."""
    check_contrib_node(op_type, inputs, tolerance)
    model, feeds = make_contrib_model(op_type, inputs)
    assert_outputs_match(run_qrun(model, feeds, arithmetic="ort-avx2"), run_ort(model, feeds), tolerance)


@pytest.mark.parametrize("a_shape", SCALE_SHAPES, ids=str)
@pytest.mark.parametrize("b_shape", SCALE_SHAPES, ids=str)
def test_scales_broadcast_against_the_product(a_shape, b_shape):
    rng = np.random.default_rng(0)
    scales = [rng.uniform(0.5, 2, shape).astype(np.float32) for shape in (a_shape, b_shape)]
    inputs = [
        draw_quantized(rng, np.uint8, 2, 4, 7),
        draw_quantized(rng, np.uint8, 7, 4),
        *scales,
        ZERO_POINT,
        ZERO_POINT,
    ]
    check_with_target("MatMulIntegerToFloat", inputs, 3e-7)


@pytest.mark.parametrize("b_shape, scale_count", [((7, 5), 5), ((7,), 3)])
def test_a_vector_scale_follows_the_last_output_axis(b_shape, scale_count):
    rng = np.random.default_rng(0)
    operands = [draw_quantized(rng, np.uint8, 3, 7), draw_quantized(rng, np.uint8, *b_shape)]
    check_contrib_node(
        "MatMulIntegerToFloat", [*operands, draw_floats(rng, scale_count), np.float32(0.5)], 3e-7
    )


def test_the_bias_is_not_scaled_by_a_row_scale():
    """ONNX Runtime multiplies the bias by this scale, unlike the graph that it fuses the operator from."""
    a, b = np.uint8([[1], [1]]), np.uint8([[3, 5]])
    inputs = [a, b, np.float32([[2], [4]]), np.float32(1), None, None, np.float32([100, 200])]
    (actual,) = run_on_both_backends(*make_contrib_model("MatMulIntegerToFloat", inputs))
    assert actual.tolist() == [[106, 210], [112, 220]]


@pytest.mark.parametrize("index, name", [(2, "a_scale"), (4, "a_zero_point")])
def test_a_vector_with_one_value_per_row_is_rejected(backend, index, name):
    inputs = [np.ones((3, 7), np.uint8), np.ones((7, 5), np.uint8), np.float32(1), np.float32(1), ZERO_POINT]
    inputs[index] = np.repeat(inputs[index], 3)
    with pytest.raises(QrunError, match=f"{name} has shape"):
        run_qrun(*make_contrib_model("MatMulIntegerToFloat", inputs), backend)


@pytest.mark.parametrize("y_scale", [None, np.float32(0.3)])
@pytest.mark.parametrize("y_zero_point", [None, ZERO_POINT])
def test_the_zero_point_determines_the_output_type_of_qgemm(y_scale, y_zero_point):
    rng = np.random.default_rng(0)
    a = [draw_quantized(rng, np.uint8, 3, 7), np.float32(0.02), ZERO_POINT]
    b = [
        draw_quantized(rng, np.uint8, 7, 5),
        rng.uniform(0.01, 0.1, 5).astype(np.float32),
        np.repeat(ZERO_POINT, 5),
    ]
    check_with_target("QGemm", [*a, *b, rng.integers(-99, 99, 5, np.int32), y_scale, y_zero_point], 0.0)
