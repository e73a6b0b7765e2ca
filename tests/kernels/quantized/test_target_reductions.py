"""Mean, average pooling and Softmax under the TFLite and CMSIS-NN arithmetics."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import qrun
from qrun.passes.target_arithmetic import explain_uncovered_nodes, find_uncovered_nodes
from tests.support.classifier_builder import build_classifier
from tests.support.cli_runner import ROOT, run_cli
from tests.support.model_builder import ModelBuilder, run_qrun

f32 = np.float32


def build_group(op_type, x, x_parameters, y_parameters, *inputs, opset=21, **attributes):
    builder = ModelBuilder()
    dequantized = builder.add_node("DequantizeLinear", builder.add_feed(x), *x_parameters)
    y = builder.add_node(
        "QuantizeLinear", builder.add_node(op_type, dequantized, *inputs, **attributes), *y_parameters
    )
    return builder.build_model(y, opset=opset), builder.feeds


def divide_ties_away(total, count):
    return np.sign(total) * ((np.abs(total) + count // 2) // count)


def test_mean_equals_the_stored_litert_result():
    case = ROOT / "tests/workflows/run_tflite_mean"
    assert run_cli("verify", case, "--arithmetic", "tflite", "--exact").status == 0
    assert run_cli("verify", case, "--exact").status == 1


@pytest.mark.parametrize("arithmetic", ["tflite", "cmsis-nn", "cmsis-nn-single"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("count_include_pad", [0, 1])
def test_average_pool_divides_the_int8_sum(arithmetic, dtype, count_include_pad, backend):
    x = np.random.default_rng(0).integers(-128, 128, (1, 9, 5, 6))
    offset = 128 if dtype == np.uint8 else 0
    parameters = f32(0.1), dtype(offset + 21)
    attributes = {"kernel_shape": [2, 2], "pads": [1, 0, 0, 1], "count_include_pad": count_include_pad}
    case = build_group("AveragePool", (x + offset).astype(dtype), parameters, parameters, **attributes)

    def sum_windows(values, fill):
        padded = np.pad(values, [(0, 0), (0, 0), (1, 0), (0, 1)], constant_values=fill)
        return sliding_window_view(padded, (2, 2), (2, 3)).sum((4, 5))

    mean = divide_ties_away(sum_windows(x, 21 * count_include_pad), sum_windows(x * 0 + 1, count_include_pad))
    (y,) = run_qrun(*case, backend, arithmetic=arithmetic)
    assert_array_equal(y, (mean + offset).astype(dtype), strict=True)


def test_cmsis_nn_pools_globally(backend):
    x = np.random.default_rng(0).integers(-128, 128, (2, 50, 2, 3), np.int8)
    parameters = f32(0.1), np.int8(-21)
    (y,) = run_qrun(
        *build_group("GlobalAveragePool", x, parameters, parameters), backend, arithmetic="cmsis-nn"
    )
    assert_array_equal(y, divide_ties_away(x.sum((2, 3), keepdims=True), 6))


@pytest.mark.parametrize(
    ("op_type", "y_parameters", "reason"),
    [
        ("GlobalAveragePool", (f32(0.05), np.int8(0)), "cannot rescale"),
        ("GlobalAveragePool", (f32(0.1), np.int8(1)), "cannot rescale"),
        ("Softmax", (f32(1 / 255), np.int8(-128)), "scale 1/256"),
        ("Softmax", (f32(1 / 256), np.int8(0)), "lowest zero point"),
    ],
)
def test_parameters_that_the_target_rejects_are_flagged_and_run_exactly(op_type, y_parameters, reason):
    x = np.random.default_rng(0).integers(-128, 128, (2, 5, 2, 3), np.int8)
    model, feeds = build_group(op_type, x, (f32(0.1), np.int8(0)), y_parameters)
    session = qrun.Session(model, "numpy", arithmetic="cmsis-nn")
    (sentence,) = explain_uncovered_nodes(session.prepared, "cmsis-nn")
    assert reason in sentence
    assert f"'{op_type}1'" in sentence
    assert_array_equal(*session.run(feeds).values(), *run_qrun(model, feeds, "numpy"))


@pytest.mark.parametrize(("opset", "axes"), [(11, (1, 2)), (13, (1,))])
def test_softmax_is_within_1_lsb_of_the_real_function(opset, axes, backend):
    x = np.random.default_rng(0).integers(0, 256, (40, 7, 3), np.uint8)
    case = build_group(
        "Softmax", x, (f32(0.05), np.uint8(3)), (f32(1 / 256), np.uint8(0)), opset=opset, axis=1
    )
    exponentials = np.exp(x * np.float64(f32(0.05)))
    expected = (256 * exponentials / exponentials.sum(axes, keepdims=True)).clip(max=255)
    assert np.abs(run_qrun(*case, backend, arithmetic="tflite")[0] - expected).max() < 0.51


@pytest.mark.parametrize("row_length", [512, 5000])
def test_softmax_of_a_long_uniform_row_is_zero(row_length, backend):
    x = np.zeros((1, row_length), np.int8)
    case = build_group("Softmax", x, (f32(0.05), np.int8(0)), (f32(1 / 256), np.int8(-128)))
    assert np.all(run_qrun(*case, backend, arithmetic="cmsis-nn")[0] == -128)


def test_a_whole_classifier_is_covered_and_compiled():
    builder, model, _ = build_classifier()
    session = qrun.Session(model, arithmetic="tflite")
    timings = []
    (actual,) = session.run(builder.feeds, timings=timings).values()
    assert find_uncovered_nodes(session.prepared, "tflite") == []
    assert {timing.backend for timing in timings} == {"native"}
    assert_array_equal(actual, *run_qrun(model, builder.feeds, "numpy", arithmetic="tflite"), strict=True)
