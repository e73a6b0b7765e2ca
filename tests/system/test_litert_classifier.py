"""Mean, average pooling, Softmax and a whole classifier against LiteRT's reference kernels."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrun
from qrun.passes.target_arithmetic import find_uncovered_nodes
from tests.support.classifier_builder import build_classifier
from tests.support.model_builder import ModelBuilder, run_qrun
from tests.system.litert import TfliteBuilder, run_litert

f32 = np.float32


def run_contrib_node(op_type, inputs, backend, arithmetic="tflite", **attributes):
    builder = ModelBuilder()
    y = builder.add_node(
        op_type, builder.add_feed(inputs[0]), *inputs[1:], domain="com.microsoft", **attributes
    )
    case = builder.build_model(y), builder.feeds
    return run_qrun(*case, backend, arithmetic=arithmetic)[0]


@pytest.mark.parametrize("seed", range(3))
def test_every_tensor_of_a_classifier(seed, backend):
    builder, model, x = build_classifier(seed, batch_size=16)
    tflite = TfliteBuilder()
    image = np.moveaxis(builder.feeds["x0"], 1, -1)
    image_index = tflite.add_tensor(image)
    indices = {
        tensor.name: tflite.add_tensor(np.zeros(tensor.shape, np.int8), tensor.scale, tensor.zero_point)
        for tensor in (x, *(operation.output for operation in builder.operations))
    }
    tflite.add_operator("QUANTIZE", None, [image_index], indices[x.name])
    for operator, options, inputs, constants, output in builder.operations:
        operands = [indices[tensor.name] for tensor in inputs]
        operands += [tflite.add_tensor(*constant, is_constant=True) for constant in constants]
        tflite.add_operator(operator, options, operands, indices[output.name])
    expected = tflite.run_model("tflite", {image_index: image}, list(indices.values()))
    session = qrun.Session(model, backend, arithmetic="tflite")
    assert find_uncovered_nodes(session.prepared, "tflite") == []
    actual = session.run(builder.feeds, list(indices))
    for name, values in zip(indices, expected, strict=True):
        assert len(np.unique(values)) > 10, f"{name} needs varied values"
        assert_array_equal(np.moveaxis(actual[name], 1, -1), values, name, strict=True)
    assert_array_equal(session.run(builder.feeds)[session.outputs[0].name], expected[-1], strict=True)


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (7, 7), (5, 6), (32, 32)])
@pytest.mark.parametrize("scales", [(0.1, 0.1), (0.03, 0.002), (0.0278, 0.0205), (0.01, 0.07)])
def test_mean(size, scales, backend):
    x = np.random.default_rng(0).integers(-128, 128, (2, *size, 500), np.int8)
    x_scale, y_scale = f32(scales)
    inputs = [x, x_scale, np.int8(-3), y_scale, np.int8(5)]
    y = run_contrib_node("QLinearGlobalAveragePool", inputs, backend, channels_last=1)
    operands = [(x, x_scale, -3, 0), (np.int32([1, 2]),)]
    options = "ReducerOptions", {"keepDims": True}
    assert_array_equal(y, run_litert("tflite", "MEAN", options, operands, (y, y_scale, 5, 0)), strict=True)


@pytest.mark.parametrize("arithmetic", ["tflite", "cmsis-nn"])
@pytest.mark.parametrize(
    ("size", "stride", "auto_pad"), [(2, 2, "VALID"), (4, 3, "SAME_UPPER"), (9, 1, "VALID")]
)
def test_average_pool(arithmetic, size, stride, auto_pad, backend):
    x = np.random.default_rng(0).integers(-128, 128, (2, 9, 9, 50), np.int8)
    parameters = f32(0.1), np.int8(-7)
    attributes = {
        "kernel_shape": [size] * 2,
        "strides": [stride] * 2,
        "auto_pad": auto_pad,
        "channels_last": 1,
    }
    y = run_contrib_node("QLinearAveragePool", [x, *parameters * 2], backend, arithmetic, **attributes)
    fields = {"strideW": stride, "strideH": stride, "filterWidth": size, "filterHeight": size}
    options = "Pool2DOptions", {**fields, "padding": int(auto_pad == "VALID")}
    expected = run_litert("tflite", "AVERAGE_POOL_2D", options, [(x, *parameters)], (y, *parameters))
    assert_array_equal(y, expected, strict=True)


@pytest.mark.parametrize("row_length", [1, 2, 10, 300])
@pytest.mark.parametrize("scale", [1e-6, 0.01, 0.0625, 0.1, 0.2531, 3, 40])
def test_softmax(row_length, scale, backend):
    x = np.random.default_rng(0).integers(-128, 128, (200_000 // row_length, row_length), np.int8)
    output_parameters = f32(1 / 256), np.int8(-128)
    y = run_contrib_node("QLinearSoftmax", [x, f32(scale), np.int8(9), *output_parameters], backend, opset=13)
    options = "SoftmaxOptions", {"beta": 1.0}
    expected = run_litert("tflite", "SOFTMAX", options, [(x, f32(scale), 9)], (x, *output_parameters))
    assert_array_equal(y, expected, strict=True)
