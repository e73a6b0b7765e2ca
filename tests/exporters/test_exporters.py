"""The files that real exporters write run in integers, and each layer matches a float64 oracle."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import qrun
from qrun.passes.quantized_layer import FloatLayer, QuantizedLayer, describe_layers
from tests.support.model_builder import make_model

MODEL_DIRECTORY = Path(__file__).with_name("models")
SAMPLES = np.load(MODEL_DIRECTORY / "inputs.npy")
LAYER_OP_TYPES = ["Conv", "Conv", "ConvTranspose", "Gemm"]
INTEGER_OP_TYPES = ["QLinearConv", "QLinearConv", "QLinearConvTranspose", "QGemm"]
# The bit widths of the activations and the weights, as export_models.py configures them.
BIT_WIDTHS = {
    "onnxruntime_8bit": (8, 8),
    "onnxruntime_16bit": (16, 8),
    "nncf": (8, 8),
    "brevitas_qcdq": (6, 4),
    "brevitas_qonnx": (6, 4),
    "pytorch_qat": (8, 8),
}
MODEL_NAMES = [*BIT_WIDTHS, "pytorch_qat_fake"]


def load_model(name):
    return onnx.load(MODEL_DIRECTORY / f"{name}.onnx")


def test_every_exported_file_is_tested():
    assert {path.stem for path in MODEL_DIRECTORY.glob("*.onnx")} == {"float", *MODEL_NAMES}


@pytest.mark.parametrize("name", BIT_WIDTHS)
def test_every_layer_runs_as_an_integer_operator(name):
    session = qrun.Session(load_model(name), "numpy")
    layers = list(describe_layers(session.graph).values())
    assert [type(layer) for layer in layers] == [QuantizedLayer] * len(LAYER_OP_TYPES)
    assert {(layer.input.bit_width, layer.weights.bit_width) for layer in layers} == {BIT_WIDTHS[name]}
    op_types = [node.op_type for node in session.prepared.find_required_nodes(["y"])]
    assert [x for x in op_types if x in LAYER_OP_TYPES + INTEGER_OP_TYPES] == INTEGER_OP_TYPES


def test_unconverted_pytorch_qat_has_7_bit_inputs_and_float_transposed_weights():
    """Eager-mode QAT has no module for ConvTranspose2d, so only `convert` quantizes those weights."""
    graph = qrun.Session(load_model("pytorch_qat_fake"), "numpy").graph
    conv, depthwise, transposed, _ = describe_layers(graph).values()
    assert [(layer.input.minimum, layer.input.maximum) for layer in (conv, depthwise)] == [(0, 127)] * 2
    assert isinstance(transposed, FloatLayer)
    assert transposed.reason == "its weight tensor is not quantized"


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_both_backends_return_the_same_bits(name):
    reference, native = (qrun.Session(load_model(name), backend) for backend in ("numpy", "native"))
    for sample in SAMPLES:
        timings = []
        actual = native.run({"x": sample}, timings=timings)["y"]
        assert actual.tobytes() == reference.run({"x": sample})["y"].tobytes()
        assert not any(timing.fallback_reason for timing in timings)


def compute_in_float64(node, operands):
    feeds = {name: operands[name].astype(np.float64) for name in node.input}
    return ReferenceEvaluator(make_model([node], feeds, {}, node.output)).run(None, feeds)[0]


def find_output_quantizer(model, layer):
    """Return the QuantizeLinear after `layer`, or None, and whether a Relu precedes it."""
    consumers = {node.input[0]: node for node in model.graph.node if node.input}
    node = consumers.get(layer.output[0])
    has_relu = node is not None and node.op_type == "Relu"
    node = consumers[node.output[0]] if has_relu else node
    return node if node is not None and node.op_type == "QuantizeLinear" else None, has_relu


def quantize_in_float64(x, scale, zero_point):
    """Quantize per tensor, or along axis 1."""
    limits = np.iinfo(zero_point.dtype)
    shape = (-1, *[1] * (x.ndim - 2))
    return (np.rint(x / scale.reshape(shape)) + zero_point.reshape(shape)).clip(limits.min, limits.max)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_each_layer_matches_a_float64_oracle_on_the_same_inputs(name, backend):
    """A float result is within rounding error, and a quantized result within 1 LSB."""
    model = load_model(name)
    session = qrun.Session(model, backend)
    layers = [node for node in model.graph.node if node.op_type in LAYER_OP_TYPES]
    assert [node.op_type for node in layers] == LAYER_OP_TYPES
    names = [name for node in model.graph.node for name in node.output]
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    for sample in SAMPLES:
        values = constants | session.run({"x": sample}, names)
        for layer in layers:
            expected = compute_in_float64(layer, values)
            assert_allclose(values[layer.output[0]], expected, rtol=0, atol=1e-6 * np.abs(expected).max())
            quantizer, has_relu = find_output_quantizer(model, layer)
            if quantizer is not None:
                parameters = (values[name] for name in quantizer.input[1:])
                expected = quantize_in_float64(expected.clip(0) if has_relu else expected, *parameters)
                assert_allclose(values[quantizer.output[0]], expected, rtol=0, atol=1)


def make_per_channel_input_model(x_scale, x_zero_point, weights, group, axis=1, is_transposed=False):
    """Return a padded Conv whose input has per-axis parameters, and its feeds."""
    feeds = {"x": np.random.default_rng(0).integers(0, 256, (4, 4, 4, 4), np.uint8)}
    constants = {
        "x_scale": np.float32(x_scale),
        "x_zero_point": np.uint8(x_zero_point),
        "w": weights,
        "w_scale": np.float32(0.25),
    }
    order = [0, 2, 1, 3] if is_transposed else None
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "x_scale", "x_zero_point"], ["x_float"], axis=axis),
        helper.make_node("Transpose" if is_transposed else "Identity", ["x_float"], ["moved"], perm=order),
        helper.make_node("DequantizeLinear", ["w", "w_scale"], ["w_float"]),
        helper.make_node("Conv", ["moved", "w_float"], ["y"], group=group, pads=[1] * 4),
    ]
    return make_model(nodes, feeds, constants, ["y"]), feeds


@pytest.mark.parametrize(
    ("x_scale", "x_zero_point", "group", "options", "reason"),
    [
        ([1, 2, 4, 8], [7] * 4, 4, {}, None),
        ([1, 2, 4, 8], [7] * 4, 4, {"axis": -3}, None),
        ([1, 1, 4, 4], [7] * 4, 2, {}, None),
        ([1, 2, 4, 4], [7] * 4, 2, {}, "its input has several scales"),
        ([1, 2, 4, 8], [7] * 4, 4, {"axis": 2}, "its input has several scales"),
        ([1, 2, 4, 8], [7] * 4, 4, {"is_transposed": True}, "its input has several scales"),
        ([1, 2, 4, 8], [7, 7, 7, 9], 4, {}, "its input has several zero points"),
    ],
)
def test_input_scales_may_differ_only_between_groups(backend, x_scale, x_zero_point, group, options, reason):
    """NNCF quantizes the input of a depthwise Conv per channel. With these scales, float32 is exact."""
    weights = np.random.default_rng(1).integers(-128, 128, (8, 4 // group, 3, 3), np.int8)
    model, feeds = make_per_channel_input_model(x_scale, x_zero_point, weights, group, **options)
    session = qrun.Session(model, backend)
    (layer,) = describe_layers(session.graph).values()
    assert getattr(layer, "reason", None) == reason
    assert_array_equal(session.run(feeds)["y"], ReferenceEvaluator(model).run(None, feeds)[0], strict=True)
