"""Which QDQ groups become integer operators, and that they then move a result by rounding only."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import qrun
from tests.support.model_builder import ModelBuilder
from tests.support.ort_oracle import QUANTIZED_DTYPES, draw_quantized, run_ort


class Qdq(ModelBuilder):
    """Builds a QDQ model. Scales are powers of two by default, so floats are exact."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def add_input(self, dtype, *shape, scale=0.25):
        name = self.add_feed(draw_quantized(self.rng, dtype, *shape, reach=16))
        return self.add_node("DequantizeLinear", name, np.float32(scale), get_midpoint(dtype))

    def add_weights(self, dtype, *shape, axis=None):
        """The dequantized weights, and their scales."""
        scale = np.float32(0.125 if axis is None else 2.0 ** -self.rng.integers(2, 5, shape[axis]))
        values, zero_point = (
            draw_quantized(self.rng, dtype, *shape, reach=6),
            np.full(scale.shape, get_midpoint(dtype)),
        )
        return self.add_node("DequantizeLinear", values, scale, zero_point, axis=axis or 0), scale

    def add_bias(self, count, scale):
        return self.add_node("DequantizeLinear", self.rng.integers(-99, 99, count, np.int32), scale, axis=0)

    def add_conv(self, x, dtype=np.int8, bias_factor=1.0):
        w, scale = self.add_weights(dtype, 4, 4, 3, 3, axis=0)
        return self.add_node(
            "Conv", x, w, self.add_bias(4, scale * np.float32(0.25 * bias_factor)), pads=[1] * 4
        )

    def quantize(self, x, dtype, scale=0.25):
        return self.add_node("QuantizeLinear", x, np.float32(scale), get_midpoint(dtype))

    def add_qdq_pair(self, x, dtype):
        return self.add_node(
            "DequantizeLinear", self.quantize(x, dtype), np.float32(0.25), get_midpoint(dtype)
        )

    def run(self, output, backend="numpy", **options):
        """The result, and the operators that compute it."""
        session = qrun.Session(self.build_model(output), backend=backend, **options)
        return session.run(self.feeds)[output], [
            n.op_type for n in session.prepared.find_required_nodes([output])
        ]

    def check(self, output, operators, backend="numpy"):
        """The group runs as `operators`, and equals ONNX Runtime's run of the graph as it is original_ops."""
        result, actual_ops = self.run(output, backend)
        assert actual_ops == operators
        np.testing.assert_array_equal(result, run_ort(self.build_model(output), self.feeds)[0], strict=True)
        assert len(np.unique(result)) > 2

    def check_literal(self, output):
        result, actual_ops = self.run(output)
        literal, original_ops = self.run(output, arithmetic="literal")
        assert actual_ops == original_ops
        np.testing.assert_array_equal(result, literal, strict=True)


def get_midpoint(dtype):
    return dtype(131 if dtype == np.uint8 else -3)


@pytest.fixture
def g():
    return Qdq()


every_sign = pytest.mark.parametrize("a, b, y", list(itertools.product(QUANTIZED_DTYPES, repeat=3)))


@every_sign
def test_convolution(g, a, b, y, backend):
    g.check(g.quantize(g.add_conv(g.add_input(a, 2, 4, 5, 5), b), y), ["QLinearConv"], backend)


@every_sign
def test_matmul(g, a, b, y, backend):
    product = g.add_node("MatMul", g.add_input(a, 2, 5, 9), g.add_weights(b, 9, 7, axis=1)[0])
    g.check(g.quantize(product, y), ["QLinearMatMul"], backend)
    g.check(product, ["MatMulIntegerToFloat"], backend)
    g.check(
        g.quantize(g.add_node("MatMul", g.add_input(a, 2, 5, 9), g.add_input(b, 2, 9, 3)), y),
        ["QLinearMatMul"],
    )


@every_sign
def test_gemm(g, a, b, y, backend):
    w, scale = g.add_weights(b, 7, 9, axis=0)
    product = g.add_node("Gemm", g.add_input(a, 5, 9), w, g.add_bias(7, scale * np.float32(0.25)), transB=1)
    g.check(g.quantize(product, y), ["QGemm"], backend)
    g.check(product, ["QGemm"], backend)
    halved = g.add_node("Gemm", g.add_input(a, 7, 5), g.add_weights(b, 7, 9)[0], transA=1, alpha=0.5)
    g.check(g.quantize(halved, y), ["QGemm"])


@every_sign
@pytest.mark.parametrize("op_type", ["Add", "Mul"])
def test_binary_operators_add_the_zero_point_before_rounding(g, a, b, y, op_type, backend):
    output = g.quantize(g.add_node(op_type, g.add_input(a, 9, 31), g.add_input(b, 31)), y, scale=0.5)
    left, right = ((x - np.float64(get_midpoint(x.dtype.type))) / 4 for x in g.feeds.values())
    steps = (left + right if op_type == "Add" else left * right) * 2
    assert np.any(steps % 1 == 0.5)
    result, actual_ops = g.run(output, backend)
    assert actual_ops == [f"QLinear{op_type}"]
    np.testing.assert_array_equal(result, np.rint(steps + get_midpoint(y)).astype(y), strict=True)


@every_sign
def test_concat(g, a, b, y, backend):
    joined = g.add_node("Concat", g.add_input(a, 3, 9), g.add_input(b, 3, 5, scale=0.125), axis=1)
    g.check(g.quantize(joined, y), ["QLinearConcat"], backend)


@pytest.mark.parametrize("a, y", list(itertools.product(QUANTIZED_DTYPES, repeat=2)))
def test_averages(g, a, y, backend):
    """Each window has an odd number of cells, so no mean is a tie."""
    x = g.add_input(a, 2, 9, 5, 5)
    g.check(g.quantize(g.add_node("GlobalAveragePool", x), y), ["QLinearGlobalAveragePool"], backend)
    pooled = g.add_node("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
    g.check(g.quantize(pooled, y), ["QLinearAveragePool"], backend)
    overhang = g.add_node(
        "AveragePool", x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1, count_include_pad=1
    )
    g.check_literal(g.quantize(overhang, y))


def test_the_mean_of_a_huge_image_does_not_wrap(g):
    g.feeds["x"] = np.full((1, 1, 2**23 + 2**16), 255, np.uint8)
    mean = g.add_node("GlobalAveragePool", g.add_node("DequantizeLinear", "x", np.float32(1)))
    assert g.run(g.add_node("QuantizeLinear", mean, np.float32(1)))[0].item() == 255


@pytest.mark.parametrize("op_type, lowered, tail", [("Conv", "QLinearConv", (1, 1)), ("Gemm", "QGemm", ())])
def test_the_bias_of_a_dead_channel_does_not_wrap(g, op_type, lowered, tail, backend):
    """As ONNX Runtime's quantizer writes it: tiny weight scales, and biases just short of 2**31."""
    scale, bias = np.float32([2**-26, 2**-27, 0.125]), np.int32([2**31 - 9, -(2**31), 77])
    w = g.add_node("DequantizeLinear", draw_quantized(g.rng, np.int8, 3, 9, *tail, reach=9), scale, axis=0)
    inputs = g.add_input(np.uint8, 20, 9, *tail), w, g.add_node("DequantizeLinear", bias, scale / 4, axis=0)
    y = g.add_node(op_type, *inputs, **{} if tail else {"transB": 1})
    g.check(g.quantize(y, np.uint8), [lowered], backend)
    np.testing.assert_allclose(g.run(y, backend)[0], run_ort(g.build_model(y), g.feeds)[0], rtol=1e-6)


@pytest.mark.parametrize(
    "op_type, inputs, attributes",
    [
        ("MaxPool", [], {"kernel_shape": [2, 2], "pads": [1, 0, 0, 1]}),
        ("Reshape", [[4, -1]], {}),
        ("Transpose", [], {}),
        ("Gather", [[3, 0]], {"axis": 1}),
        ("Slice", [[1], [3], [2]], {}),
        ("DepthToSpace", [], {"blocksize": 2}),
    ],
)
def test_movements_work_on_quantized_values_only_between_equal_parameters(g, op_type, inputs, attributes):
    moved = g.add_node(op_type, g.add_input(np.int8, 1, 4, 5, 5), *inputs, **attributes)
    g.check(g.quantize(moved, np.int8), [op_type])
    g.check_literal(g.quantize(moved, np.int8, scale=0.5))
    g.check_literal(g.quantize(moved, np.uint8))


@pytest.mark.parametrize("dtype", QUANTIZED_DTYPES)
def test_relu_and_clip_act_on_quantized_values(g, dtype, backend):
    y = g.add_conv(g.add_input(dtype, 2, 4, 5, 5))
    relu, lowest = g.add_node("Relu", y), dtype(np.iinfo(dtype).min)
    g.check(g.quantize(relu, dtype), ["QLinearConv", "Clip"], backend)
    g.check(g.add_node("QuantizeLinear", relu, np.float32(0.25), lowest), ["QLinearConv"], backend)
    for bounds in ([np.float32(-1.125), np.float32(6)], ["", np.float32(0.3)]):
        g.check(g.quantize(g.add_node("Clip", y, *bounds), dtype), ["QLinearConv", "Clip"], backend)
    nan_clip = g.add_node("Clip", y, "", np.float32(np.nan))
    g.check(g.quantize(nan_clip, dtype), ["QLinearConv", "Clip", "QuantizeLinear"], backend)


def test_an_int8_tensor_with_two_consumers(g, backend):
    """ONNX Runtime leaves this residual block in float."""
    x = g.add_qdq_pair(g.add_conv(g.add_input(np.int8, 1, 4, 5, 5)), np.int8)
    y = g.quantize(g.add_node("Add", x, g.add_qdq_pair(g.add_conv(x), np.int8)), np.int8)
    g.check(y, ["QLinearConv", "QLinearConv", "QLinearAdd"], backend)


def test_requesting_every_tensor_changes_none(g, backend):
    """Here the integer operator and the floats break ties differently."""
    total = g.add_node("Add", g.add_input(np.int8, 99, 99, scale=0.1), g.add_input(np.int8, 99, scale=0.1))
    y = g.quantize(total, np.int8, scale=0.2)
    session, names = qrun.Session(g.build_model(y), backend=backend), [node.output[0] for node in g.nodes]
    everything = session.run(g.feeds, outputs=names)
    np.testing.assert_array_equal(everything[y], session.run(g.feeds)[y])
    literal = dict(zip(names, run_ort(g.build_model(*names), g.feeds), strict=True))
    np.testing.assert_array_equal(everything[total], literal[total], strict=True)
    assert np.abs(everything[y].astype(int) - literal[y]).max() == 1
    np.testing.assert_array_equal(g.run(y, backend, arithmetic="literal")[0], literal[y], strict=True)


def test_parameters_as_pytorch_exports_them(g):
    x = g.add_node("Cast", g.quantize(g.add_input(np.uint8, 1, 4, 5, 5), np.uint8), to=TensorProto.UINT8)
    x = g.add_node("DequantizeLinear", x, g.add_node("Identity", np.float32(0.25)))
    w, scale = g.add_weights(np.int8, 4, 4, 1, 1, axis=0)
    zeros = g.add_node("ConstantOfShape", [4], value=numpy_helper.from_array(np.int32([0])))
    zeros, scale = g.add_node("Cast", zeros, to=TensorProto.INT32), g.add_node("Mul", scale, np.float32(0.25))
    y = g.add_node(
        "Conv", x, w, g.add_node("DequantizeLinear", np.int32([5, -70, 9, 0]), scale, zeros, axis=0)
    )
    g.check(g.quantize(y, np.uint8, 2), ["DequantizeLinear", "QuantizeLinear", "Cast", "QLinearConv"])


def test_weights_that_the_graph_quantizes_and_clips(g):
    parameters = np.float32([0.5, 0.25, 0.125]), np.zeros(3, np.int8)
    w = g.add_node("QuantizeLinear", g.rng.standard_normal((9, 3), np.float32), *parameters)
    w = g.add_node("DequantizeLinear", g.add_node("Clip", w, np.int8(-7), np.int8(7)), *parameters)
    y = g.quantize(g.add_node("MatMul", g.add_input(np.int8, 5, 9), w), np.int8)
    g.check(y, ["QuantizeLinear", "Clip", "QLinearMatMul"])


def test_a_group_inside_a_branch(g):
    inner = g.quantize(g.add_conv(g.add_input(np.int8, 1, 4, 5, 5)), np.int8)
    expected = run_ort(g.build_model(inner), g.feeds)[0]
    branch = helper.make_graph(g.nodes, "branch", [], [helper.make_empty_tensor_value_info(inner)])
    g.nodes, g.feeds["which"] = [], np.array(True)
    session = qrun.Session(g.build_model(g.add_node("If", "which", then_branch=branch, else_branch=branch)))
    assert "QLinearConv" in [node.op_type for node in session.prepared.walk_nodes()]
    np.testing.assert_array_equal(*session.run(g.feeds).values(), expected, strict=True)


def test_groups_that_integers_would_change_stay_literal(g):
    image, rows = g.add_input(np.uint8, 1, 4, 5, 5), g.add_input(np.uint8, 5, 9)
    for y in [
        g.add_node("Conv", image, g.add_weights(np.int8, 4, 4, 1, 1, axis=1)[0]),
        g.add_node("MatMul", rows, g.add_weights(np.int8, 9, 9, axis=0)[0]),
        g.add_node("MatMul", rows, g.rng.standard_normal((9, 9), np.float32)),
        g.add_node("Softmax", rows),
    ]:
        g.check_literal(g.quantize(y, np.uint8))


@pytest.mark.parametrize("op_type, scale", [("Add", 1e-9), ("Mul", 1e-42)])
def test_the_tiny_scale_of_a_dead_tensor_keeps_zero_at_its_zero_point(g, op_type, scale):
    y = g.add_node(op_type, g.add_input(np.uint8, 9, scale=0.1), g.add_input(np.uint8, 9, scale=0.3))
    for x in g.feeds.values():
        x[:] = get_midpoint(np.uint8)
    assert g.run(g.quantize(y, np.uint8, scale))[0].tolist() == [get_midpoint(np.uint8)] * 9
