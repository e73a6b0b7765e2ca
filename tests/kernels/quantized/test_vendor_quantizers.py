"""MultiThreshold, FakeQuantize and Quark's extended quantizers against scalar oracles."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qrun
from qrun.errors import KernelError
from tests.support.model_builder import make_single_node_model
from tests.support.ort_oracle import run_on_both_backends

f32 = np.float32
DOMAINS = {
    "MultiThreshold": "qonnx.custom_op.general",
    "FakeQuantize": "org.openvinotoolkit",
    "ExtendedQuantizeLinear": "com.amd.quark",
    "ExtendedDequantizeLinear": "com.amd.quark",
}


def run_operator(op_type, *inputs, expect_native=True, **options):
    model, feeds = make_single_node_model(op_type, inputs, domain=DOMAINS[op_type], **options)
    if expect_native:
        timings = []
        qrun.Session(model).run(feeds, timings=timings)
        assert {(timing.backend, timing.fallback_reason) for timing in timings} == {("native", None)}
    return run_on_both_backends(model, feeds)[0]


@pytest.mark.parametrize("threshold_count", [0, 1, 15, 16, 255])
@pytest.mark.parametrize(
    ("shape", "data_layout", "axis"),
    [
        ((2, 3, 5, 7), "", 1),
        ((2, 5, 7, 3), "NHWC", 3),
        ((2, 9, 3), "", 2),
        ((2, 3, 9), "NCW", 1),
        ((9, 3), "NHWC", 1),
    ],
)
def test_multi_threshold_counts_unsorted_thresholds(shape, data_layout, axis, threshold_count):
    rng = np.random.default_rng(0)
    thresholds = f32(rng.integers(-20, 20, (3, threshold_count)))
    x = f32(rng.integers(-44, 44, shape) / 2)
    x.flat[:3] = np.nan, np.inf, -np.inf
    counts = [sum(x[index] >= thresholds[index[axis]]) for index in np.ndindex(shape)]
    actual = run_operator(
        "MultiThreshold", x, thresholds, out_scale=0.5, out_bias=-3.0, data_layout=data_layout
    )
    assert_array_equal(actual, f32(counts).reshape(shape) / 2 - 3, strict=True)


@pytest.mark.parametrize("fed_indices", [(0,), (0, 1)])
def test_one_row_of_thresholds_applies_to_every_channel(fed_indices):
    operands = f32([[-1, 0, 0.5, 2]]), f32([[0, 1]])
    actual = run_operator("MultiThreshold", *operands, fed_indices=fed_indices, expect_native=False)
    assert actual.tolist() == [[0, 1, 1, 2]]


def test_fake_quantize_rounds_ties_to_even_and_saturates():
    x = f32([-np.inf, 0, 0.5, 1.5, 2.5, 3.5, 4, 9, np.nan])
    actual = run_operator("FakeQuantize", x, *f32([0, 4, 10, 18]), levels=5)
    assert_array_equal(actual, f32([10, 10, 10, 14, 14, 18, 18, 18, np.nan]), strict=True)


def test_fake_quantize_binarizes_an_empty_input_range():
    assert run_operator("FakeQuantize", f32([0, 1, 2]), *f32([1, 1, -5, 5]), levels=2).tolist() == [-5, -5, 5]


@pytest.mark.parametrize(("dtype", "tolerance"), [(f32, 1e-6), (np.float16, 2e-3), (np.float64, 1e-14)])
def test_fake_quantize_selects_the_nearest_level_per_channel(dtype, tolerance):
    rng = np.random.default_rng(1)
    x = rng.uniform(-3, 3, (3, 41)).astype(dtype)
    low, high = (rng.uniform(0.5, 2, (2, 3, 1)) * [[[-1]], [[1]]]).astype(dtype)
    levels = np.linspace(np.float64(low[:, 0]), np.float64(high[:, 0]), 16, axis=1)
    expected = [
        [min(row, key=lambda level: abs(level - value)) for value in values]
        for row, values in zip(levels, x, strict=True)
    ]
    actual = run_operator(
        "FakeQuantize", x, low, high, low, high, levels=16, expect_native=dtype != np.float64
    )
    assert actual.dtype == dtype
    assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32])
def test_extended_quantizers_saturate_and_default_to_axis_0(dtype):
    x = np.tile(f32([0.25, 0.75, -1.25, 100.3, -3e4, 2**23 + 1, 5e9, -5e9]), (2, 1))
    scale = f32([0.5, 2])
    zero_point = dtype([3, 100])
    limits = np.iinfo(dtype)
    rows = list(zip(scale.tolist(), zero_point.tolist(), strict=True))
    expected = [
        [min(max(round(value / s) + z, limits.min), limits.max) for value in x[0].tolist()] for s, z in rows
    ]
    options = {"expect_native": limits.bits < 32}
    quantized = run_operator("ExtendedQuantizeLinear", x, scale, zero_point, **options)
    assert_array_equal(quantized, dtype(expected), strict=True)
    restored = [[(q - z) * s for q in row] for row, (s, z) in zip(expected, rows, strict=True)]
    actual = run_operator("ExtendedDequantizeLinear", quantized, scale, zero_point, **options)
    assert_array_equal(actual, f32(restored), strict=True)


@pytest.mark.parametrize(
    ("dtype", "expected"), [(np.float16, [257, 2048, 65504]), (ml_dtypes.bfloat16, [256, 2048, 2**17])]
)
def test_extended_quantizers_round_to_16_bit_floats(dtype, expected):
    parameters = f32(2), np.zeros((), dtype)
    quantized = run_operator(
        "ExtendedQuantizeLinear", f32([514, 4098, 2**18]), *parameters, expect_native=False
    )
    assert_array_equal(quantized, np.array(expected, dtype), strict=True)
    actual = run_operator("ExtendedDequantizeLinear", quantized, *parameters, expect_native=False)
    assert_array_equal(actual, 2 * f32(expected), strict=True)


@pytest.mark.parametrize(
    ("op_type", "parameters", "attributes", "message"),
    [
        ("MultiThreshold", [f32([0, 1])], {}, r"shape \[2\]"),
        ("MultiThreshold", [f32([[0], [1]])], {}, "2 rows"),
        ("FakeQuantize", f32([0, 1, 0, 1]), {"levels": 1}, "levels is 1"),
        ("ExtendedQuantizeLinear", [f32(1), np.int64(0)], {}, "type is int64"),
        ("ExtendedDequantizeLinear", [f32(1), np.int8(0)], {}, "zero_point"),
    ],
)
def test_invalid_operands_are_rejected(op_type, parameters, attributes, message):
    with pytest.raises(KernelError, match=message):
        run_operator(op_type, np.zeros((2, 3), f32), *parameters, **attributes)
