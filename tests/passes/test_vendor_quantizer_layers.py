"""A Conv after MultiThreshold, FakeQuantize or Quark's quantizers runs in integers if its levels allow it."""

import numpy as np
import onnx
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import qrun
from qrun.passes.quantized_layer import describe_layers
from tests.support.cli_runner import run_cli
from tests.support.model_builder import ModelBuilder

f32 = np.float32


# Each function returns the name of the quantized tensor, and its exact value in float64.
def add_fake_quantize(builder, name, x, low, high, levels):
    low, high = f32(low), f32(high)
    y = builder.add_node(
        "FakeQuantize", name, low, high, low, high, levels=levels, domain="org.openvinotoolkit"
    )
    step = (np.float64(high) - low) / (levels - 1)
    return y, np.rint((np.float64(x).clip(low, high) - low) / step) * step + low


def add_multi_threshold(builder, name, x, count, scale, bias):
    thresholds = np.random.default_rng(1).standard_normal((x.shape[1], count), f32)
    y = builder.add_node(
        "MultiThreshold", name, thresholds, out_scale=scale, out_bias=bias, domain="qonnx.custom_op.general"
    )
    return y, (x[..., None] >= thresholds[:, None, None]).sum(-1) * scale + bias


def add_extended_pair(builder, name, x, scale, zero_point):
    quantized = builder.add_node(
        "ExtendedQuantizeLinear", name, f32(scale), zero_point, domain="com.amd.quark"
    )
    y = builder.add_node(
        "ExtendedDequantizeLinear", quantized, f32(scale), zero_point, domain="com.amd.quark"
    )
    scale, offset = (np.float64(value).reshape(-1, 1, 1, 1) for value in (scale, zero_point))
    limits = np.iinfo(zero_point.dtype)
    return y, np.rint(x / scale).clip(limits.min - offset, limits.max - offset) * scale


WEIGHT_LIMITS = np.linspace(1, 3, 6).reshape(6, 1, 1, 1)
FAKE_WEIGHTS = (add_fake_quantize, -WEIGHT_LIMITS, WEIGHT_LIMITS, 255)
EXTENDED_WEIGHTS = (add_extended_pair, 2.0 ** -np.arange(3, 9), np.zeros(6, np.int8))
INTEGER_CASES = {
    "symmetric": ((add_fake_quantize, -1.28, 1.27, 256), FAKE_WEIGHTS),
    "asymmetric": ((add_fake_quantize, -37 * 0.013, 218 * 0.013, 256), FAKE_WEIGHTS),
    "unsigned thresholds": ((add_multi_threshold, 255, 1.0, 0.0), FAKE_WEIGHTS),
    "signed thresholds": ((add_multi_threshold, 15, 0.25, -2.0), FAKE_WEIGHTS),
    "descending thresholds": ((add_multi_threshold, 3, -1.0, 1.0), FAKE_WEIGHTS),
    "bipolar": ((add_multi_threshold, 1, 2.0, -1.0), (add_fake_quantize, -0.5, 0.5, 2)),
    "extended 16-bit": ((add_extended_pair, 2.0**-13, np.uint16(30000)), EXTENDED_WEIGHTS),
    "extended 8-bit": ((add_extended_pair, 2.0**-5, np.int8(-3)), EXTENDED_WEIGHTS),
}


def build_conv(input_quantizer, weight_quantizer):
    """Return the builder, the name of a padded Conv's output, and its value in float64."""
    rng = np.random.default_rng(0)
    builder = ModelBuilder()
    x = rng.standard_normal((2, 5, 6, 7), f32)
    w = rng.standard_normal((6, 5, 3, 3), f32)
    x_name, x = input_quantizer[0](builder, builder.add_feed(x), x, *input_quantizer[1:])
    w_name, w = weight_quantizer[0](builder, builder.add_constant(w), w, *weight_quantizer[1:])
    patches = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    return (
        builder,
        builder.add_node("Conv", x_name, w_name, pads=[1] * 4),
        np.einsum("nchwij,fcij->nfhw", patches, w),
    )


def run_and_list_operators(model, feeds):
    """Return the only output, which both backends must agree on, and the operators that compute it."""
    sessions = [qrun.Session(model, backend=backend) for backend in ("numpy", "native")]
    name = sessions[0].outputs[0].name
    results = [session.run(feeds)[name] for session in sessions]
    assert_array_equal(*results, strict=True)
    return results[0], {node.op_type for node in sessions[0].prepared.find_required_nodes([name])}


@pytest.mark.parametrize("case", INTEGER_CASES)
def test_conv_runs_in_integers(case):
    builder, y, expected = build_conv(*INTEGER_CASES[case])
    actual, op_types = run_and_list_operators(builder.build_model(y), builder.feeds)
    assert op_types & {"Conv", "QLinearConv"} == {"QLinearConv"}
    assert_allclose(actual, expected, rtol=0, atol=1e-6 * np.abs(expected).max())


@pytest.mark.parametrize("is_pooled", [False, True])
def test_depthwise_conv_accepts_a_per_channel_fake_quantizer(is_pooled):
    rng = np.random.default_rng(0)
    builder = ModelBuilder()
    x = rng.standard_normal((2, 6, 4, 4), f32)
    w = rng.standard_normal((6, 1, 1, 1), f32)
    limits = WEIGHT_LIMITS.reshape(1, 6, 1, 1)
    x_name, x = add_fake_quantize(builder, builder.add_feed(x), x, -limits, limits, 255)
    if is_pooled:
        x_name = builder.add_node("MaxPool", x_name, kernel_shape=[2, 2], strides=[2, 2])
        x = x.reshape(2, 6, 2, 2, 2, 2).max((3, 5))
    w_name, w = add_fake_quantize(builder, builder.add_constant(w), w, *FAKE_WEIGHTS[1:])
    model = builder.build_model(builder.add_node("Conv", x_name, w_name, group=6))
    actual, op_types = run_and_list_operators(model, builder.feeds)
    assert "Conv" not in op_types
    assert_allclose(actual, x * w.reshape(6, 1, 1), rtol=1e-6, atol=1e-7)


def test_conv_requantizes_to_an_extended_quantizer():
    builder, y, value = build_conv(*INTEGER_CASES["extended 16-bit"])
    y, expected = add_extended_pair(builder, y, value, 2.0**-11, np.int16(5))
    actual, op_types = run_and_list_operators(builder.build_model(y), builder.feeds)
    assert "Conv" not in op_types
    assert_allclose(actual, expected, rtol=0, atol=2.0**-11)


@pytest.mark.parametrize(
    ("quantizer", "reason"),
    [
        ((add_fake_quantize, -1, 1, 256), "not an integer"),
        ((add_fake_quantize, -1.2801, 1.27, 256), "not an integer"),
        ((add_multi_threshold, 7, 1.0, 0.25), "not an integer"),
        ((add_multi_threshold, 7, 0.0, 1.0), "scale"),
        ((add_extended_pair, 2.0**-20, np.int32(0)), "int32"),
    ],
)
def test_other_levels_stay_in_float(quantizer, reason):
    builder, y, expected = build_conv(quantizer, FAKE_WEIGHTS)
    model = builder.build_model(y)
    (layer,) = describe_layers(qrun.Session(model).graph).values()
    assert reason in layer.reason
    actual, op_types = run_and_list_operators(model, builder.feeds)
    assert "Conv" in op_types
    assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("case", ["asymmetric", "signed thresholds", "extended 16-bit"])
def test_vectors_exports_the_layer(tmp_path, case):
    builder, y, value = build_conv(*INTEGER_CASES[case])
    add_quantizer, *parameters = INTEGER_CASES[case][0]
    y, _ = add_quantizer(builder, y, value, *parameters)
    onnx.save(builder.build_model(y), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", builder.feeds["x0"])
    result = run_cli(
        "vectors", tmp_path / "model.onnx", "--inputs", tmp_path / "x.npy", "--out", tmp_path / "v", "--json"
    )
    assert result.status == 0, result.stderr
    assert len(result.json["layers"]) == 1
