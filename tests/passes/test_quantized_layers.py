"""Every exporter's form of a quantized layer runs in integers, and matches a float64 oracle."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import qrun
from qrun.passes.quantized_layer import LAYER_OPS, describe_layers
from tests.support.model_builder import ModelBuilder, make_model

QONNX = "qonnx.custom_op.general"
# The operator, the shapes of its input and weights, the weights' channel axis, and its attributes.
LAYERS = {
    "conv": ("Conv", (2, 40, 7, 6), (9, 40, 3, 3), 0, {"pads": [1, 0, 2, 1]}),
    "grouped": ("Conv", (1, 96, 6, 6), (8, 48, 3, 3), 0, {"group": 2, "strides": [2, 1]}),
    "depthwise": ("Conv", (1, 9, 6, 6), (9, 1, 3, 3), 0, {"group": 9, "pads": [1] * 4}),
    "transposed": ("ConvTranspose", (2, 6, 4, 5), (6, 5, 4, 3), 1, {"strides": [2, 2], "pads": [1] * 4}),
    "transposed with gaps": ("ConvTranspose", (1, 6, 5), (6, 5, 2), 1, {"strides": [3]}),
    "matmul": ("MatMul", (2, 5, 700), (700, 19), 1, {}),
    "gemm": ("Gemm", (5, 33), (19, 33), 0, {"transB": 1}),
}


class LayerBuilder(ModelBuilder):
    """Each method returns a tensor's name and its exact value in float64."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def draw_integers(self, dtype, shape):
        limits = ml_dtypes.iinfo(dtype)
        return self.rng.integers(limits.min, limits.max + 1, shape).astype(dtype)

    def add_operand(self, dtype, shape, axis=None, *, is_fed=False, scale_dtype=np.float32):
        parameter_shape = () if axis is None else (shape[axis],)
        quantized = self.draw_integers(dtype, shape)
        zero_point = self.draw_integers(dtype, parameter_shape)
        scale = (self.rng.uniform(1, 2, parameter_shape) / 2 ** ml_dtypes.iinfo(dtype).bits).astype(
            scale_dtype
        )
        source = self.add_feed(quantized) if is_fed else quantized
        name = self.add_node("DequantizeLinear", source, scale, zero_point, axis=axis or 0)
        aligned = [
            x.astype(np.float64).reshape(-1, *[1] * (len(shape) - 1 - (axis or 0)))
            for x in (scale, zero_point)
        ]
        return name, (quantized.astype(np.float64) - aligned[1]) * aligned[0]


def compute_in_float64(op_type, *operands, **attributes):
    feeds = {f"x{index}": operand for index, operand in enumerate(operands)}
    node = helper.make_node(op_type, list(feeds), ["y"], **attributes)
    return ReferenceEvaluator(make_model([node], feeds, {}, ["y"])).run(None, feeds)[0]


def run_in_integers(model, feeds):
    """Return the only output, after checking that no float layer runs and that the backends agree."""
    results = []
    for backend in ("numpy", "native"):
        session = qrun.Session(model, backend=backend)
        required = session.prepared.find_required_nodes([session.outputs[0].name])
        inner = [x for node in required for body in node.subgraphs.values() for x in body.walk_nodes()]
        assert not any(node.op_type in LAYER_OPS for node in (*required, *inner))
        timings = []
        results += session.run(feeds, timings=timings).values()
    assert not any(timing.fallback_reason for timing in timings if not timing.nodes[0].subgraphs)
    assert_array_equal(*results, strict=True)
    return results[0]


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=0, atol=1e-6 * np.abs(expected).max())


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("x_dtype", "w_dtype"),
    [
        (np.uint8, np.int8),
        (np.int8, ml_dtypes.int4),
        (np.uint8, ml_dtypes.uint2),
        (np.uint16, np.int8),
        (np.int16, np.uint8),
        (np.uint16, np.int16),
    ],
)
def test_a_float_bias_and_no_output_quantizer(layer, x_dtype, w_dtype):
    op_type, x_shape, w_shape, axis, attributes = LAYERS[layer]
    builder = LayerBuilder()
    x, x_value = builder.add_operand(x_dtype, x_shape, is_fed=True)
    w, w_value = builder.add_operand(w_dtype, w_shape, axis)
    bias = [] if op_type == "MatMul" else [builder.rng.standard_normal(w_shape[axis], np.float32)]
    y = builder.add_node(op_type, x, w, *bias, **attributes)
    expected = compute_in_float64(op_type, x_value, w_value, *map(np.float64, bias), **attributes)
    assert_close(run_in_integers(builder.build_model(y, opset=25), builder.feeds), expected)


@pytest.mark.parametrize("layer", ["conv", "transposed", "transposed with gaps", "gemm"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint16])
def test_an_integer_bias_and_an_output_quantizer(layer, dtype):
    op_type, x_shape, w_shape, axis, attributes = LAYERS[layer]
    builder = LayerBuilder()
    x, x_value = builder.add_operand(dtype, x_shape, is_fed=True)
    w, w_value = builder.add_operand(ml_dtypes.int4, w_shape, axis)
    x_scale, w_scale = (builder.constants[node.input[1]] for node in builder.nodes)
    bias = builder.rng.integers(-500, 500, w_shape[axis], np.int32)
    dequantized_bias = builder.add_node("DequantizeLinear", bias, x_scale * w_scale, axis=0)
    y = builder.add_node("Relu", builder.add_node(op_type, x, w, dequantized_bias, **attributes))
    exact = compute_in_float64(op_type, x_value, w_value, bias * np.float64(x_scale) * w_scale, **attributes)
    y_scale = np.float32(exact.max() / (np.iinfo(dtype).max - 9))
    model = builder.build_model(builder.add_node("QuantizeLinear", y, y_scale, dtype(5)))
    errors = run_in_integers(model, builder.feeds) - (np.maximum(exact, 0) / y_scale + 5)
    assert np.abs(errors).max() < 0.52


@pytest.mark.parametrize(
    ("dtype", "k"),
    [(np.uint16, 128), (np.uint16, 129), (np.uint16, 900), (np.int16, 40_000), (np.uint8, 70_000)],
)
@pytest.mark.parametrize("op_type", ["MatMul", "Conv"])
@pytest.mark.parametrize("is_fed", [False, True])
def test_extreme_sums_are_exact_beyond_32_bits(dtype, k, op_type, is_fed):
    builder = LayerBuilder()
    limits, one = np.iinfo(dtype), np.float32(1)
    quantized_x = np.full((1, k) if op_type == "MatMul" else (1, k, 1), limits.max, dtype)
    weights = np.full((k, 1) if op_type == "MatMul" else (1, k, 1), 127, np.int8)
    x = builder.add_node("DequantizeLinear", builder.add_feed(quantized_x), one, dtype(limits.min))
    w = builder.add_node(
        "DequantizeLinear", builder.add_feed(weights) if is_fed else weights, one, np.int8(-128)
    )
    y = builder.add_node(op_type, builder.add_node("Identity", x), w)
    expected = np.float32((int(limits.max) - int(limits.min)) * 255 * k)
    assert run_in_integers(builder.build_model(y), builder.feeds).item() == expected


def test_data_movement_between_the_quantizers_and_the_layer():
    builder = LayerBuilder()
    x, x_value = builder.add_operand(np.uint8, (2, 3, 4, 4), is_fed=True)
    x = builder.add_node("Flatten", builder.add_node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]))
    w, w_value = builder.add_operand(np.int8, (7, 3, 2, 2), 0)
    w = builder.add_node("Transpose", builder.add_node("Reshape", w, [7, 12]))
    y = builder.add_node("Gemm", x, w, np.arange(7, dtype=np.float32), alpha=0.5, beta=2.0)
    pooled = x_value.reshape(2, 3, 2, 2, 2, 2).max((3, 5)).reshape(2, 12)
    expected = 0.5 * pooled @ w_value.reshape(7, 12).T + 2 * np.arange(7)
    assert_close(run_in_integers(builder.build_model(y), builder.feeds), expected)


def test_a_reshape_that_mixes_channels_stays_in_float():
    builder = LayerBuilder()
    x, _ = builder.add_operand(np.uint8, (2, 6), is_fed=True)
    w, _ = builder.add_operand(np.int8, (4, 6), 0)
    model = builder.build_model(builder.add_node("MatMul", x, builder.add_node("Reshape", w, [6, 4])))
    (layer,) = describe_layers(qrun.Session(model).graph).values()
    assert "vary within an output channel" in layer.reason


def test_float16_scales():
    builder = LayerBuilder()
    x, x_value = builder.add_operand(np.int8, (5, 33), is_fed=True, scale_dtype=np.float16)
    w, w_value = builder.add_operand(np.int8, (33, 7), 1, scale_dtype=np.float16)
    actual = run_in_integers(builder.build_model(builder.add_node("MatMul", x, w)), builder.feeds)
    assert actual.dtype == np.float16
    assert_allclose(actual, x_value @ w_value, rtol=2.0**-11 * 1.01)


@pytest.mark.parametrize(("bits", "signed", "zero_point"), [(8, 1, 0), (4, 0, 3), (3, 1, -1), (12, 0, 100)])
def test_qonnx_quantizers(bits, signed, zero_point):
    builder = LayerBuilder()
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)

    def add_quant(source, value, scale):
        parameters = scale, np.float32(zero_point), np.float32(bits)
        name = builder.add_node("Quant", source, *parameters, domain=QONNX, signed=signed, narrow=0)
        quantized = np.rint(np.clip(value / scale + np.float32(zero_point), low, high))
        return name, (quantized.astype(np.float64) - zero_point) * scale

    x_value, w_value = (builder.rng.standard_normal(shape, np.float32) for shape in ((2, 5, 6), (4, 5, 3)))
    x, x_value = add_quant(builder.add_feed(x_value), x_value, np.float32(3 / 2**bits))
    w, w_value = add_quant(w_value, w_value, np.float32([3, 4, 5, 6]).reshape(4, 1, 1) / 2**bits)
    actual = run_in_integers(builder.build_model(builder.add_node("Conv", x, w)), builder.feeds)
    assert_close(actual, compute_in_float64("Conv", x_value, w_value))


def test_a_clip_sets_the_range_and_bit_width():
    builder = LayerBuilder()
    x, _ = builder.add_operand(np.uint8, (2, 6), is_fed=True)
    parameters = np.float32(0.1), np.int8(0)
    w = builder.add_node("QuantizeLinear", np.ones((6, 4), np.float32), *parameters)
    w = builder.add_node(
        "DequantizeLinear", builder.add_node("Clip", w, np.int8(-7), np.int8(7)), *parameters
    )
    (layer,) = describe_layers(
        qrun.Session(builder.build_model(builder.add_node("MatMul", x, w))).graph
    ).values()
    assert (layer.weights.minimum, layer.weights.maximum, layer.weights.bit_width) == (-7, 7, 4)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_layer_in_a_branch_whose_quantizers_are_outside(depth):
    builder = LayerBuilder()
    x, x_value = builder.add_operand(np.uint8, (5, 33), is_fed=True)
    w, w_value = builder.add_operand(np.int8, (7, 33), 0)
    condition = builder.add_feed(True)
    node = helper.make_node("MatMul", [x, builder.add_node("Transpose", w)], ["y0"])
    for level in range(depth):
        output = helper.make_tensor_value_info(f"y{level}", onnx.TensorProto.FLOAT, None)
        branch = helper.make_graph([node], "branch", [], [output])
        node = helper.make_node("If", [condition], [f"y{level + 1}"], then_branch=branch, else_branch=branch)
    builder.nodes.append(node)
    assert_close(run_in_integers(builder.build_model(f"y{depth}"), builder.feeds), x_value @ w_value.T)


def test_sixteen_bit_attention_with_a_changing_sequence_length():
    builder = LayerBuilder()
    operands = [builder.add_operand(np.uint16, (2, 2), is_fed=True)[0] for _ in range(2)]
    model = builder.build_model(builder.add_node("MatMul", *operands))
    session = qrun.Session(model)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    for k in (5, 60, 128, 129, 300, 2000, 7):
        feeds = dict(
            zip(
                builder.feeds,
                map(builder.draw_integers, [np.uint16] * 2, [(3, k), (k, 4)], strict=True),
                strict=True,
            )
        )
        a, b = (
            (np.float64(feeds[name]) - constants[zero_point]) * constants[scale]
            for name, scale, zero_point in (node.input for node in model.graph.node[:2])
        )
        assert_close(*session.run(feeds).values(), a @ b)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16])
def test_a_relu_between_the_quantizer_and_the_layer(dtype):
    builder = LayerBuilder()
    x, x_value = builder.add_operand(dtype, (5, 33), is_fed=True)
    w, w_value = builder.add_operand(np.int8, (33, 7), 1)
    y = builder.add_node("MatMul", builder.add_node("Relu", x), w)
    assert x_value.min() < 0 < x_value.max()
    assert_close(run_in_integers(builder.build_model(y), builder.feeds), np.maximum(x_value, 0) @ w_value)
