"""Emulated target arithmetic against references in Python integers, and the related overflow hazards."""

import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrun
from qrun.analysis.inspection.overflow_hazards import find_hazards
from qrun.passes.target_arithmetic import find_uncovered_nodes
from tests.support.device_simulator import (
    build_dynamically_quantized_network,
    build_small_network,
    compute_conv_accumulator,
    quantize_multiplier,
    requantize_like_gemmlowp,
)
from tests.support.model_builder import make_single_node_model, run_qrun
from tests.support.ort_oracle import run_ort

HALF = Fraction(1, 2)
ONE = np.float32(1)


def round_half_up_twice(accumulator, real_multiplier):
    multiplier, shift = quantize_multiplier(real_multiplier)
    high = math.floor(Fraction(accumulator * 2 ** max(shift, 0) * multiplier, 2**31) + HALF)
    return math.floor(Fraction(high, 2 ** max(-shift, 0)) + HALF)


def round_half_up_once(accumulator, real_multiplier):
    multiplier, shift = quantize_multiplier(real_multiplier)
    return math.floor(accumulator * multiplier * Fraction(2) ** (shift - 31) + HALF)


def round_half_away(accumulator, real_multiplier):
    return int(math.copysign(math.floor(abs(Fraction(accumulator * real_multiplier)) + HALF), accumulator))


ROUNDING_FUNCTIONS = {  # Convolution, matrix product, elementwise.
    "tflite": (requantize_like_gemmlowp, round_half_away, requantize_like_gemmlowp),
    "tflite-ruy": (round_half_up_twice, round_half_up_twice, requantize_like_gemmlowp),
    "cmsis-nn": (requantize_like_gemmlowp, requantize_like_gemmlowp, requantize_like_gemmlowp),
    "cmsis-nn-single": (round_half_up_once, round_half_up_once, round_half_up_once),
}


def apply_rounding(rounding, accumulators, real_multipliers):
    return np.vectorize(
        lambda accumulator, real_multiplier: int(rounding(int(accumulator), float(real_multiplier)))
    )(accumulators, real_multipliers)


@pytest.mark.parametrize("arithmetic", ROUNDING_FUNCTIONS)
def test_conv_and_gemm_round_as_the_target_does(arithmetic, backend):
    rng = np.random.default_rng(1)
    x, w = rng.integers(-9, 9, (1, 3, 9, 9), np.int8), rng.integers(-3, 4, (6, 3, 1, 1), np.int8)
    scales, bias = np.float32([0.25, 0.125, 0.03, 0.1, 2.5, 1e-12]), rng.integers(-9, 9, 6, np.int32)
    x_scale, y_scale, zero = np.float32(0.1), np.float32(0.2), np.int8(3)
    real_multipliers = float(x_scale) * scales.astype(float) / float(y_scale)
    accumulators = (
        (compute_conv_accumulator(x.astype(int) - 3, w.astype(int), 0) + bias[:, None, None]).reshape(6, -1).T
    )
    conv = make_single_node_model(
        "QLinearConv", [x, x_scale, zero, w, scales, np.int8(0), y_scale, zero, bias]
    )
    inputs = [x.reshape(3, -1), x_scale, zero, w[..., 0, 0], scales, np.int8(0), bias, y_scale, zero]
    gemm = make_single_node_model("QGemm", inputs, domain="com.microsoft", transA=1, transB=1)
    for case, rounding in zip((conv, gemm), ROUNDING_FUNCTIONS[arithmetic][:2], strict=True):
        (y,), (exact,) = run_qrun(*case, backend, arithmetic=arithmetic), run_ort(*conv)
        expected = (apply_rounding(rounding, accumulators, real_multipliers) + 3).clip(-128, 127)
        assert_array_equal(y.reshape(6, -1).T if case is conv else y, expected)
        assert np.any(expected != exact.reshape(6, -1).T), "the data needs ties"


@pytest.mark.parametrize("arithmetic", ROUNDING_FUNCTIONS)
@pytest.mark.parametrize("scales", [(0.125, 0.25, 0.5), (0.03, 0.011, 0.04)])
def test_add_and_mul(arithmetic, scales):
    a, b = np.arange(0, 256, 7, np.uint8)[:, None], np.arange(0, 256, 11, np.uint8)
    float32_scales, rounding = np.float32(scales), ROUNDING_FUNCTIONS[arithmetic][2]
    inputs = [
        a,
        float32_scales[0],
        np.uint8(120),
        b,
        float32_scales[1],
        np.uint8(99),
        float32_scales[2],
        np.uint8(101),
    ]
    a_scale, b_scale, y_scale = float32_scales.tolist()
    a, b, common_scale = a.astype(int) - 120, b.astype(int) - 99, 2 * max(a_scale, b_scale)
    accumulator = apply_rounding(rounding, a << 20, a_scale / common_scale) + apply_rounding(
        rounding, b << 20, b_scale / common_scale
    )
    for op_type, expected in (
        ("QLinearAdd", apply_rounding(rounding, accumulator, common_scale / (2**20 * y_scale))),
        ("QLinearMul", apply_rounding(rounding, a * b, a_scale * b_scale / y_scale)),
    ):
        (y,) = run_qrun(
            *make_single_node_model(op_type, inputs, domain="com.microsoft"), arithmetic=arithmetic
        )
        assert_array_equal(y, (expected + 101).clip(0, 255).astype(np.uint8), strict=True)


def test_tflite_quantizes_ties_away_from_zero():
    x = np.float32([-2.5, -0.5, 0.49999997, 0.5, 2.5, np.inf, -1e30])
    (y,) = run_qrun(*make_single_node_model("QuantizeLinear", [x, ONE, np.int8(1)]), arithmetic="tflite")
    assert y.tolist() == [-2, 0, 1, 2, 4, 127, -128]


def sum_saturated_pairs(activations, weights, zero_point):
    products = [int(a) * int(b) for a, b in zip(activations, weights, strict=True)]
    pairs = (sum(products[k : k + 2]) for k in range(0, len(products), 2))
    return sum(min(max(pair, -32768), 32767) for pair in pairs) - zero_point * sum(map(int, weights))


@pytest.mark.parametrize("seed", range(4))
def test_avx2_matrix_products_saturate_in_pairs(seed, backend):
    rng = np.random.default_rng(seed)
    a, b = rng.integers(0, 256, (2, 4, 31 + seed), np.uint8), rng.integers(-128, 128, (31 + seed, 5), np.int8)
    (y,) = run_qrun(
        *make_single_node_model("MatMulInteger", [a, b, np.uint8(77)]), backend, arithmetic="ort-avx2"
    )
    assert y.tolist() == [
        [[sum_saturated_pairs(row, column, 77) for column in b.T] for row in rows] for rows in a
    ]
    assert np.any(y != (a.astype(int) - 77) @ b), "the data needs to saturate"


def test_avx2_convolutions_pair_channels_first_and_padding_takes_part():
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, (1, 6, 4, 4), np.uint8), rng.integers(-128, 128, (4, 3, 3, 3), np.int8)
    inputs = [x, ONE, np.uint8(250), w, ONE, np.int8(0), np.float32(2048), np.uint8(128)]
    (y,) = run_qrun(
        *make_single_node_model("QLinearConv", inputs, pads=[1] * 4, group=2), arithmetic="ort-avx2"
    )
    padded = np.pad(x[0], ((0, 0), (1, 1), (1, 1)), constant_values=250)
    for m, i, j in np.ndindex(4, 4, 4):
        patch = padded[m // 2 * 3 :][:3, i : i + 3, j : j + 3]
        accumulator = sum_saturated_pairs(patch.transpose(1, 2, 0).flat, w[m].transpose(1, 2, 0).ravel(), 250)
        assert y[0, m, i, j] == min(max(round(accumulator / 2048) + 128, 0), 255)


@pytest.mark.parametrize(
    ("op_type", "x", "w"),
    [
        ("ConvInteger", np.full((1, 2, 2, 2), 255, np.uint8), np.full((1, 2, 1, 1), 127, np.int8)),
        ("MatMulInteger", np.full((1, 2), 255, np.uint8), np.full((2, 1), 255, np.uint8)),
        ("MatMulInteger", np.full((1, 2), 127, np.int8), np.full((2, 1), 127, np.int8)),
        ("MatMulInteger", np.full((1, 2), 255, np.uint8), np.full((2, 1), -64, np.int8)),
    ],
)
def test_layers_that_are_exact_on_avx2_have_no_hazard(op_type, x, w):
    model, feeds = make_single_node_model(op_type, [x, w])
    assert_array_equal(run_qrun(model, feeds, arithmetic="ort-avx2")[0], run_ort(model, feeds)[0])
    assert find_hazards(qrun.Session(model).graph) == []


def test_hazards_are_the_layers_that_can_saturate():
    for model, expected in (
        (build_small_network()[0], ["/net/stem", "/net/wide", "/net/classes"]),
        (build_small_network(qdq=True)[0], ["/net/stem", "/net/wide", "/net/classes"]),
        (build_small_network(dtype=np.int8)[0], []),
        (
            build_small_network(qdq=True, dtype=np.int8)[0],
            ["/net/classes"],
        ),  # The stem's output has two consumers.
        (build_dynamically_quantized_network()[0], ["fc1/sums", "fc2/sums"]),
    ):
        hazards = find_hazards(qrun.Session(model).graph)
        assert [(hazard.node, hazard.kind) for hazard in hazards] == [
            (n, "avx2-saturation") for n in expected
        ]


@pytest.mark.parametrize("arithmetic", [*ROUNDING_FUNCTIONS, "ort-avx2"])
def test_every_node_is_compiled_and_matches_numpy(arithmetic):
    model, feeds = build_small_network(qdq=True)
    timings = []
    actual = qrun.Session(model, arithmetic=arithmetic).run(feeds, timings=timings)
    assert {timing.backend for timing in timings} == {"native"}
    for name, expected in qrun.Session(model, "numpy", arithmetic=arithmetic).run(feeds).items():
        assert_array_equal(actual[name], expected, strict=True)


@pytest.mark.parametrize("arithmetic", ROUNDING_FUNCTIONS)
def test_extreme_accumulators_and_shifts(arithmetic, backend):
    rng = np.random.default_rng(0)
    exponents = np.arange(32).repeat(3)
    bias = rng.integers(-(2**31) + 200, 2**31 - 200, exponents.size) >> np.maximum(25 - exponents, 0)
    bias[-4:] = [2**31 - 200, -(2**31) + 200] * 2
    scales = (rng.choice([1, 0.75, 0.99999994], exponents.size) * 2.0**-exponents).astype(np.float32)
    x = np.arange(-20, 20, dtype=np.int8).reshape(1, 1, -1)
    w, zero = np.ones((exponents.size, 1, 1), np.int8), np.int8(0)
    inputs = [x, ONE, zero, w, scales, zero, ONE, zero, bias.astype(np.int32)]
    (y,) = run_qrun(*make_single_node_model("QLinearConv", inputs), backend, arithmetic=arithmetic)
    expected = apply_rounding(ROUNDING_FUNCTIONS[arithmetic][0], x[0] + bias[:, None], scales[:, None])
    assert_array_equal(y[0], expected.clip(-128, 127))


@pytest.mark.parametrize("b_shape", [(40, 37), (3, 40, 5)])
def test_avx2_saturation_with_uneven_pair_counts_and_changing_row_counts(b_shape, backend):
    rng = np.random.default_rng(0)
    b = (rng.integers(-128, 128, b_shape) * rng.uniform(0.4, 1, b_shape[-1])).astype(np.int8)
    b[..., 1] = 127
    model, _ = make_single_node_model("MatMulInteger", [np.zeros((3, 1, 40), np.uint8), b])
    session = qrun.Session(model, backend, arithmetic="ort-avx2")
    for row_count in (5, 9, 400, 1):
        a = rng.integers(128, 256, (3, row_count, 40), np.uint8)
        products = a[..., None].astype(int) * b[..., None, :, :]
        expected = (products[..., ::2, :] + products[..., 1::2, :]).clip(-32768, 32767).sum(-2)
        assert_array_equal(session.run({"x0": a})["y0"], expected)


@pytest.mark.parametrize("k", [33025, 33026])
def test_overflow_is_a_hazard_from_the_smallest_k_that_can_overflow(k):
    model, _ = make_single_node_model(
        "MatMulInteger", [np.zeros((1, k), np.uint8), np.full((k, 1), 255, np.uint8)]
    )
    kinds = [hazard.kind for hazard in find_hazards(qrun.Session(model).graph)]
    assert kinds == ["int32-overflow"] * (k * 255 * 255 >= 2**31)


@pytest.mark.parametrize("qdq", [False, True])
def test_uncovered_nodes(qdq):
    expected = {"exact": [], "ort-avx2": [], "tflite": [], "cmsis-nn": ["pool"]}
    expected["tflite-ruy"] = ["in", "sum", "pool"]
    for arithmetic, names in expected.items():
        session = qrun.Session(build_small_network(qdq)[0], arithmetic=arithmetic)
        assert [node.label for node in find_uncovered_nodes(session.prepared, arithmetic)] == [
            f"/net/{n}" for n in names
        ]
