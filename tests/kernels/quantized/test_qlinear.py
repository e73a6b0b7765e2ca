"""The com.microsoft operators on 8-bit quantized tensors equal ONNX Runtime bit for bit."""

import numpy as np
import pytest
from onnx.helper import make_attribute

from qrun import QrunError
from tests.support.model_builder import run_qrun
from tests.support.ort_oracle import (
    QUANTIZED_DTYPES,
    assert_outputs_match,
    check_contrib_node,
    draw_floats,
    draw_quantized,
    make_contrib_model,
    run_on_both_backends,
    run_ort,
)

pytestmark = pytest.mark.parametrize("dtype", QUANTIZED_DTYPES)

# The scales of two inputs and an output. Their simple ratios produce many rounding ties.
SCALES = [(0.5, 0.25, 1.0), (0.125, 0.125, 0.25), (0.03, 0.06, 0.12), (0.1, 0.05, 0.1), (0.02, 0.07, 0.04)]
SCALES = [tuple(map(np.float32, triple)) for triple in SCALES]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def generate_zero_points(rng, dtype, count):
    return list(draw_quantized(rng, dtype, count, reach=40))


@pytest.mark.parametrize("op_type", ["QLinearAdd", "QLinearMul"])
@pytest.mark.parametrize(
    "shapes", [[(61, 67), (61, 67)], [(61, 1), (1, 67)], [(67,), (61, 1)], [(), (999,)], [(1, 1), (99, 1)]]
)
def test_binary(rng, dtype, op_type, shapes):
    for a_scale, b_scale, y_scale in SCALES:
        a, b = (
            draw_quantized(rng, dtype, *shape, reach=128 if op_type == "QLinearAdd" else 30)
            for shape in shapes
        )
        a_zero_point, b_zero_point, y_zero_point = draw_quantized(rng, dtype, 3, reach=9)
        check_contrib_node(
            op_type,
            [a, a_scale, a_zero_point, b, b_scale, b_zero_point, y_scale, y_zero_point],
            fed_indices=(0, 3),
        )


@pytest.mark.parametrize(
    "op_type, attributes",
    [("QLinearSigmoid", {}), ("QLinearLeakyRelu", {}), ("QLinearLeakyRelu", {"alpha": 0.5})],
)
def test_activations_on_every_quantized_value(rng, dtype, op_type, attributes):
    for x_scale, _, y_scale in SCALES:
        x_zero_point, y_zero_point = generate_zero_points(rng, dtype, 2)
        y_scale = y_scale / np.float32(32) if op_type == "QLinearSigmoid" else y_scale
        check_contrib_node(
            op_type,
            [np.arange(256).astype(dtype), x_scale, x_zero_point, y_scale, y_zero_point],
            **attributes,
        )


def test_concat_and_where(rng, dtype):
    for a_scale, b_scale, y_scale in SCALES:
        a_zero_point, b_zero_point, y_zero_point = generate_zero_points(rng, dtype, 3)
        a, b = draw_quantized(rng, dtype, 2, 9, 31)
        check_contrib_node(
            "QLinearConcat",
            [
                y_scale,
                y_zero_point,
                a,
                a_scale,
                a_zero_point,
                b[:, :7],
                b_scale,
                b_zero_point,
                a,
                y_scale,
                y_zero_point,
            ],
            fed_indices=(2, 5, 8),
            axis=-1,
        )
        check_contrib_node(
            "QLinearWhere",
            [
                rng.random((9, 1)) < 0.5,
                a,
                a_scale,
                a_zero_point,
                b[0],
                b_scale,
                b_zero_point,
                y_scale,
                y_zero_point,
            ],
            fed_indices=(0, 1, 4),
        )


@pytest.mark.parametrize(
    "attributes",
    [
        {"kernel_shape": [2, 2], "strides": [2, 2]},
        {"kernel_shape": [3, 2], "pads": [1, 0, 2, 1]},
        {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "count_include_pad": 1, "channels_last": 1},
        {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1},
        {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1},
        {"kernel_shape": [2, 3], "strides": [1, 2], "auto_pad": "SAME_LOWER"},
        {"kernel_shape": [8, 6]},
        {"kernel_shape": [4], "pads": [1, 2]},
    ],
)
def test_average_pool(rng, dtype, attributes):
    for x_scale, _, y_scale in SCALES[1:4]:
        x = draw_quantized(rng, dtype, *(2, 17, 8, 6)[: 2 + len(attributes["kernel_shape"])])
        x_zero_point, y_zero_point = generate_zero_points(rng, dtype, 2)
        check_contrib_node(
            "QLinearAveragePool", [x, x_scale, x_zero_point, y_scale, y_zero_point], **attributes
        )


@pytest.mark.parametrize("channels_last", [0, 1])
def test_global_average_pool(rng, dtype, channels_last):
    for x_scale, y_scale, _ in SCALES:
        x, (x_zero_point, y_zero_point) = (
            draw_quantized(rng, dtype, 33, 4, 2, 4),
            generate_zero_points(rng, dtype, 2),
        )
        check_contrib_node(
            "QLinearGlobalAveragePool",
            [x, x_scale, x_zero_point, y_scale, y_zero_point],
            channels_last=channels_last,
        )


def test_reduce_mean_rounds_the_exact_mean(rng, dtype):
    """ONNX Runtime has the schema but no kernel."""
    x, (x_zero_point, y_zero_point) = (
        draw_quantized(rng, dtype, 2, 99, 2),
        generate_zero_points(rng, dtype, 2),
    )
    inputs = [x, np.float32(0.5), x_zero_point, np.float32(0.5), y_zero_point]
    (y,) = run_on_both_backends(*make_contrib_model("QLinearReduceMean", inputs, axes=[-1, 0], keepdims=0))
    expected = np.rint((x - np.float64(x_zero_point)).mean((0, 2))) + y_zero_point
    np.testing.assert_array_equal(y, expected.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype))


def test_max_pool_with_channels_last(rng, dtype):
    x = draw_quantized(rng, dtype, 2, 8, 7, 19)
    check_contrib_node(
        "NhwcMaxPool", [x], kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 0, 0], ceil_mode=1
    )


@pytest.mark.parametrize("opset, axis", [(13, -1), (13, 1), (11, 1)])
@pytest.mark.parametrize("levels", [255, 256])
def test_softmax(rng, dtype, opset, axis, levels):
    for x_scale, _, _ in SCALES:
        inputs = [
            draw_quantized(rng, dtype, 40, 3, 5),
            x_scale,
            dtype(3),
            np.float32(1 / levels),
            dtype(np.iinfo(dtype).min),
        ]
        model, feeds = make_contrib_model("QLinearSoftmax", inputs, axis=axis)
        model.graph.node[0].attribute.append(make_attribute("opset", opset))
        assert_outputs_match(run_on_both_backends(model, feeds), run_ort(model, feeds))


def test_quantize_and_dequantize(rng, dtype):
    scales, zero_points = np.float32([0.5, 0.03, 0.1]), draw_quantized(rng, dtype, 3, reach=9)
    halves = rng.integers(-600, 600, (99, 3)).astype(np.float32) / 2 * scales
    (y,) = check_contrib_node("QuantizeLinear", [halves, scales, zero_points], axis=1)
    check_contrib_node("DequantizeLinear", [y, scales, zero_points], axis=1)


def generate_weights(rng, *shape):
    """Return small int8 weights: without VNNI, ONNX Runtime saturates on weights of more than 7 bits."""
    return draw_quantized(rng, np.int8, *shape, reach=4)


@pytest.mark.parametrize("attributes", [{}, {"alpha": 0.5, "transA": 1, "transB": 1}])
def test_gemm(rng, dtype, attributes):
    for a_scale, b_scale, y_scale in SCALES:
        a = draw_quantized(rng, dtype, 21, 21, reach=20)
        b = generate_weights(rng, 21, 21)
        a_zero_point, y_zero_point = draw_quantized(rng, dtype, 2, reach=3)
        b_scale, bias = b_scale * np.float32([1, 2, 0.5] * 7), rng.integers(-50, 50, 21, np.int32)
        inputs = [a, a_scale, a_zero_point, b, b_scale, np.zeros(21, np.int8), bias]
        check_contrib_node("QGemm", [*inputs, y_scale / np.float32(2), y_zero_point], **attributes)
        check_contrib_node("QGemm", inputs, **attributes)


def test_convolution_with_channels_last(rng, dtype):
    for x_scale, w_scale, y_scale in SCALES:
        x = draw_quantized(rng, dtype, 2, 7, 6, 4, reach=20)
        w = generate_weights(rng, 6, 2, 3, 3)
        x_zero_point, y_zero_point = draw_quantized(rng, dtype, 2, reach=3)
        inputs = [
            x,
            x_scale,
            x_zero_point,
            w,
            w_scale,
            np.int8(0),
            y_scale,
            y_zero_point,
            rng.integers(-50, 50, 6, np.int32),
        ]
        check_contrib_node("QLinearConv", inputs, channels_last=1, group=2, pads=[1, 0, 1, 2])


def test_matmuls_with_float_outputs(rng, dtype):
    b, bias = draw_quantized(rng, dtype, 37, 19, reach=64), draw_floats(rng, 19)
    scales, zero_points = np.abs(draw_floats(rng, 19)), draw_quantized(rng, dtype, 19, reach=9)
    check_contrib_node(
        "MatMulIntegerToFloat",
        [draw_quantized(rng, np.uint8, 2, 5, 37), b, SCALES[2][0], scales, np.uint8(9), zero_points, bias],
    )
    halves = rng.integers(-200, 311, (2, 5, 37)).astype(np.float32) / 2
    halves.flat[:2] = -100, 155  # The scale is 1, so every second value is a tie.
    check_contrib_node("DynamicQuantizeMatMul", [halves, b, scales, zero_points, bias])


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_lstm(rng, dtype, direction, per_channel):
    count = 2 if direction == "bidirectional" else 1
    w, r = (
        draw_quantized(rng, dtype, count, 9, 20, reach=64),
        draw_quantized(rng, dtype, count, 5, 20, reach=64),
    )
    shape = (count, 20) if per_channel else (count,)
    scale = (rng.random(shape, np.float32) + 1) / 256
    zero_point = np.full(shape, 0 if dtype == np.int8 else 120, dtype)
    states = [*draw_floats(rng, 2, count, 3, 5), draw_floats(rng, count, 15) if per_channel else None]
    inputs = [
        draw_floats(rng, 4, 3, 9),
        w,
        r,
        draw_floats(rng, count, 40),
        None,
        *states,
        scale,
        zero_point,
        scale,
        zero_point,
    ]
    check_contrib_node("DynamicQuantizeLSTM", inputs, 1e-5, outputs=3, hidden_size=5, direction=direction)


@pytest.mark.parametrize("segments", [False, True])
def test_embedding(rng, dtype, segments):
    ids, segment_ids, mask = (rng.integers(0, high, (2, 7), np.int32) for high in (11, 2, 2))
    tables = [draw_quantized(rng, dtype, *shape) for shape in ((11, 37), (9, 37), (2, 37), (37,), (37,))]
    scales, zero_points = list(rng.random(5, np.float32)), generate_zero_points(rng, dtype, 5)
    if not segments:
        segment_ids = tables[2] = scales[2] = zero_points[2] = None
    check_contrib_node(
        "QEmbedLayerNormalization", [ids, segment_ids, *tables, mask, *scales, *zero_points], outputs=2
    )


def test_errors_name_the_cause(dtype):
    x, scale, zero_point = np.zeros((2, 3), dtype), np.float32(1), dtype(0)
    for op_type, inputs, attributes, cause in [
        (
            "QLinearAdd",
            [x, scale, zero_point, x.T, scale, zero_point, scale, zero_point],
            {},
            "do not broadcast",
        ),
        (
            "QLinearMul",
            [x, np.ones(3, np.float32), zero_point, x, scale, zero_point, scale, zero_point],
            {},
            "A_scale has shape",
        ),
        ("QLinearConcat", [scale, zero_point, x, scale], {"axis": 0}, "has 4 inputs"),
        (
            "QLinearConcat",
            [scale, zero_point, x, scale, zero_point, x.T, scale, zero_point],
            {"axis": 0},
            "cannot be joined",
        ),
        ("QLinearGlobalAveragePool", [x, scale, zero_point, scale, zero_point], {}, "spatial axes"),
    ]:
        with pytest.raises(QrunError, match=f"(?s)'node'.*{cause}"):
            run_qrun(*make_contrib_model(op_type, inputs, **attributes))
