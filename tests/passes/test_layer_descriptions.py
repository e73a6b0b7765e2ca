"""One description covers the layers of QDQ, QOperator and dynamically quantized models."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrun
from qrun.numerics.weight_sums import sum_weights_by_sign
from qrun.onnx_io.load import load_graph
from qrun.passes.qdq_patterns import find_output_quantizer, find_producer, find_quant_param_names
from qrun.passes.quantized_layer import describe_layers
from tests.support.model_builder import ModelBuilder

f32 = np.float32
W_SCALE = f32([0.5, 0.25, 2])


def describe_only_layer(builder, output):
    (layer,) = describe_layers(load_graph(builder.build_model(output))).values()
    return layer


def test_qlinear_conv_has_its_operands_bias_and_output():
    builder = ModelBuilder()
    x = builder.add_feed(np.zeros((1, 2, 4, 4), np.uint8))
    weights = np.ones((3, 2, 1, 1), np.int8), W_SCALE, np.int8(1)
    y = builder.add_node(
        "QLinearConv", x, f32(4), np.uint8(7), *weights, f32(8), np.uint8(9), np.zeros(3, np.int32)
    )
    layer = describe_only_layer(builder, y)
    assert layer.is_integer_operator
    assert (layer.input.scale, layer.input.zero_point, layer.input.maximum) == (4, 7, 255)
    assert_array_equal(layer.weights.zero_point, np.int8([1, 1, 1]), strict=True)
    assert layer.integer_bias.scale.tolist() == [2, 1, 8]
    assert [(output.tensor.scale, output.tensor.zero_point) for output in layer.outputs] == [(8, 9)]
    assert (layer.operand_names["x"], layer.operand_names["y"]) == (x, y)


def test_a_dynamic_layer_includes_the_scale_and_bias_of_the_surrounding_nodes():
    builder = ModelBuilder()
    x = builder.add_node("DynamicQuantizeLinear", builder.add_feed(np.zeros((1, 2), f32)), outputs=3)
    sums = builder.add_node("MatMulInteger", x, np.ones((2, 3), np.int8), f"{x}.2")
    scale = builder.add_node("Mul", f"{x}.1", W_SCALE)
    bias = builder.add_constant(np.ones(3, f32))
    y = builder.add_node("Add", builder.add_node("Mul", builder.add_node("Cast", sums, to=1), scale), bias)
    layer = describe_only_layer(builder, y)
    assert (layer.input.is_dynamic, layer.input.dtype, layer.input.quantizer.name) == (True, np.uint8, x)
    assert (layer.weights.is_dynamic, layer.float_bias, layer.outputs) == (False, bias, ())
    assert_array_equal(layer.weights.scale, W_SCALE)


def test_a_float8_operator_is_a_float_layer():
    builder = ModelBuilder()
    values = np.ones((2, 2), ml_dtypes.float8_e4m3fn)
    parameters = f32(1), np.zeros((), values.dtype)
    y = builder.add_node(
        "QLinearMatMul", builder.add_feed(values), *parameters, values, *parameters, *parameters
    )
    assert "float8_e4m3fn" in describe_only_layer(builder, y).reason


def test_layers_are_described_once_and_do_not_keep_the_graph_alive():
    builder = ModelBuilder()
    y = builder.add_node(
        "MatMulInteger", builder.add_feed(np.ones((1, 2), np.uint8)), np.ones((2, 2), np.int8)
    )
    graph = load_graph(builder.build_model(y))
    assert describe_layers(graph) is describe_layers(graph)
    reference = weakref.ref(graph)
    del graph
    gc.collect()
    assert reference() is None


def test_patterns_match_extended_quantizers():
    builder = ModelBuilder()
    x = builder.add_feed(np.zeros(2, f32))
    parameters = builder.add_constant(f32(1)), builder.add_constant(np.int16(0))
    quantized = builder.add_node("ExtendedQuantizeLinear", x, *parameters, domain="com.amd.quark")
    y = builder.add_node("ExtendedDequantizeLinear", quantized, *parameters, domain="com.amd.quark")
    graph = load_graph(builder.build_model(y))
    assert find_output_quantizer(graph, x).name == quantized
    assert find_producer(graph, y, "DequantizeLinear").name == y
    assert find_quant_param_names(graph) == {quantized: parameters}


@pytest.mark.parametrize("dtype", [np.uint16, np.int16])
@pytest.mark.parametrize("scale", [1e-44, 0.013, 1e30])
def test_16_bit_max_pool_runs_on_integers_with_the_literal_result(backend, dtype, scale):
    builder = ModelBuilder()
    values = np.random.default_rng(0).permutation(2**16).astype(dtype).reshape(1, 16, 64, 64)
    parameters = f32(scale * 0.99), dtype(12345)
    x = builder.add_node("DequantizeLinear", builder.add_feed(values), *parameters)
    pooled = builder.add_node("MaxPool", x, kernel_shape=[1, 2], strides=[1, 2])
    y = builder.add_node("QuantizeLinear", pooled, *parameters)
    session = qrun.Session(builder.build_model(y), backend)
    assert [node.op_type for node in session.prepared.find_required_nodes([y])] == ["MaxPool"]
    expected = np.maximum(values[..., ::2], values[..., 1::2])
    assert_array_equal(session.run(builder.feeds)[y], expected, strict=True)
    literal = qrun.Session(builder.build_model(y), "numpy", arithmetic="literal")
    assert_array_equal(literal.run(builder.feeds)[y], expected, strict=True)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
@pytest.mark.parametrize("shape", [(70_001, 3), (601, 700), (2, 5, 4), (0, 3)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_weight_sums_equal_those_in_int64(dtype, shape, order):
    rng = np.random.default_rng(0)
    limits = np.iinfo(dtype)
    matrix = np.asarray(rng.integers(limits.min, limits.max + 1, shape), dtype, order)
    zero_point = rng.integers(limits.min, limits.max + 1, shape[-1]).astype(dtype)
    centered = matrix.astype(np.int64) - zero_point
    expected = [np.where(mask, centered, 0).sum(-2) for mask in (centered > 0, centered < 0)]
    assert_array_equal(sum_weights_by_sign(matrix, zero_point), expected)
