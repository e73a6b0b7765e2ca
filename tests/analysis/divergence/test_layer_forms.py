"""`vectors` and `locate` on the quantized layers that no standard integer operator expresses."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qrun
from qrun.passes.pipeline import ARITHMETICS
from tests.passes.test_quantized_layers import LAYERS, QONNX, LayerBuilder, compute_in_float64
from tests.support.device_simulator import build_dynamically_quantized_network, compute_all_tensors
from tests.support.model_builder import make_single_node_model
from tests.support.ort_oracle import run_ort

DTYPES = [(np.uint8, np.int8), (ml_dtypes.uint4, ml_dtypes.int2), (np.uint16, np.int8), (np.int16, np.int16)]


def build_layer(layer, x_dtype, w_dtype, y_dtype=None):
    """Return a builder with one layer that has a float bias, the layer's name and the output's name."""
    op_type, x_shape, w_shape, axis, attributes = LAYERS[layer]
    builder = LayerBuilder()
    x, _ = builder.add_operand(x_dtype, x_shape, is_fed=True)
    w, _ = builder.add_operand(w_dtype, w_shape, axis)
    bias = [] if op_type == "MatMul" else [builder.rng.standard_normal(w_shape[axis], np.float32)]
    name = y = builder.add_node(op_type, x, w, *bias, **attributes)
    if y_dtype:
        scale = np.float32(16 / 2 ** ml_dtypes.iinfo(y_dtype).bits)
        y = builder.add_node("QuantizeLinear", builder.add_node("Relu", y), scale, np.array(1, y_dtype))
    return builder, name, y


def check_round_trip(session, feeds, layers, directory):
    """Check that `locate` accepts the vectors, and blames the last layer for a wrong accumulator."""
    manifest = qrun.write_vectors(directory, layers)
    result = qrun.locate(session, feeds, directory)
    assert result.agrees and not result.ignored
    np.save(directory / manifest["layers"][-1]["files"]["accumulator"], layers[-1].tensors["accumulator"] + 1)
    assert qrun.locate(session, feeds, directory).node == layers[-1].node


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("x_dtype", "w_dtype"), DTYPES)
@pytest.mark.parametrize("arithmetic", ["exact", "literal"])
def test_accumulators_are_exact(layer, x_dtype, w_dtype, arithmetic, tmp_path):
    op_type, _, w_shape, axis, attributes = LAYERS[layer]
    builder, name, y = build_layer(layer, x_dtype, w_dtype, x_dtype)
    session = qrun.Session(builder.build_model(y, opset=25), "numpy", arithmetic=arithmetic)
    (exported,) = qrun.vectors(session, builder.feeds)
    tensors = exported.tensors
    x = tensors["input"] - np.float64(tensors["input_zero_point"])
    w = tensors["weights"] - np.float64(tensors["weight_zero_point"]).reshape(
        -1, *[1] * (len(w_shape) - 1 - axis)
    )
    assert_array_equal(tensors["accumulator"], compute_in_float64(op_type, x, w, **attributes))
    assert (exported.node, exported.names["output"]) == (name, y)
    assert tensors["output_min"] == 1
    limits = np.iinfo(tensors["input"].dtype)
    positive, negative = (
        compute_in_float64(op_type, np.ones_like(x), part, **attributes)
        for part in (w.clip(0), w.clip(None, 0))
    )
    low, high = np.array([limits.min, limits.max]) - int(tensors["input_zero_point"])
    magnitude = max((high * positive + low * negative).max(), -(low * positive + high * negative).min() - 1)
    assert exported.worst_case_bits == int(magnitude).bit_length() + 1
    check_round_trip(session, builder.feeds, [exported], tmp_path)


@pytest.mark.parametrize("layer", ["conv", "transposed", "gemm"])
@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_a_dropped_bias_has_a_standard_reproducer(layer, arithmetic):
    builder, name, y = build_layer(layer, np.uint16, ml_dtypes.int4, np.uint8)
    model = builder.build_model(y)
    builder.constants[builder.nodes[2].input[2]] *= 0
    (device,) = run_ort(builder.build_model(y), builder.feeds)
    session = qrun.Session(model, "numpy", arithmetic=arithmetic)
    assert [exported.node for exported in qrun.vectors(session, builder.feeds)] == [name]
    (divergence,) = qrun.locate(session, builder.feeds, {y: device}, steps=1).departures
    assert (divergence.node, divergence.cause, divergence.pinned) == (name, "bias dropped", True)
    reproducer = divergence.reproducer()
    onnx.checker.check_model(reproducer.model, full_check=True)
    assert_allclose(np.int32(run_ort(reproducer.model, reproducer.inputs)[0]), reproducer.expected[y], atol=1)


@pytest.mark.parametrize("arithmetic", ["exact", "literal"])
def test_a_bias_added_without_its_own_scale(arithmetic):
    builder = LayerBuilder()
    x, x_value = builder.add_operand(np.uint8, (1, 3, 5, 5), is_fed=True)
    w, w_value = builder.add_operand(np.int8, (4, 3, 3, 3), 0)
    x_scale, w_scale = (builder.constants[node.input[1]] for node in builder.nodes)
    bias = np.int32([900, -4000, 70, 2500])
    y = builder.add_node("Conv", x, w, builder.add_node("DequantizeLinear", bias, np.float32(0.001)))
    device = compute_in_float64("Conv", x_value, w_value, bias * x_scale * w_scale).astype(np.float32)
    result = qrun.locate(
        qrun.Session(builder.build_model(y), arithmetic=arithmetic), builder.feeds, {y: device}
    )
    assert (result.node, result.cause) == (y, "bias added without its own scale")


@pytest.mark.parametrize("layer", ["conv", "transposed", "matmul"])
def test_an_ignored_zero_point_in_a_requantized_16_bit_layer(layer):
    op_type, x_shape, w_shape, axis, attributes = LAYERS[layer]
    builder = LayerBuilder()
    x, _ = builder.add_operand(np.uint16, x_shape, is_fed=True)
    w, _ = builder.add_operand(np.int8, w_shape, axis)
    name = builder.add_node(op_type, x, w, **attributes)
    y = builder.add_node("QuantizeLinear", name, np.float32(0.01), np.uint16(30000))
    model = builder.build_model(y)
    builder.constants[builder.nodes[1].input[2]] *= 0
    (device,) = run_ort(builder.build_model(y), builder.feeds)
    (divergence,) = qrun.locate(model, builder.feeds, {y: device}, steps=1).departures
    assert (divergence.node, divergence.cause) == (name, "zero point ignored")
    onnx.checker.check_model(divergence.reproducer().model, full_check=True)


def build_pooled_network(form):
    """Return a builder with a quantizer, MaxPool, Conv and quantizer, and the names of the last three."""
    builder = LayerBuilder()

    def add_quantizer(x, scale):
        if form == "qonnx":
            return builder.add_node("Quant", x, *np.float32([scale, 0, 4]), domain=QONNX, signed=1, narrow=0)
        parameters = np.float32(scale), np.int8(0)
        clipped = builder.add_node(
            "Clip", builder.add_node("QuantizeLinear", x, *parameters), *np.int8([-8, 7])
        )
        return builder.add_node("DequantizeLinear", clipped, *parameters)

    x = builder.add_feed(builder.rng.standard_normal((1, 3, 8, 8), np.float32))
    pool = builder.add_node("MaxPool", add_quantizer(x, 0.25), kernel_shape=[2, 2])
    w = add_quantizer(builder.rng.standard_normal((4, 3, 3, 3), np.float32), 0.25)
    conv = builder.add_node("Conv", pool, w, np.float32([1, -2, 3, 2]))
    return builder, pool, conv, add_quantizer(conv, 0.5)


@pytest.mark.parametrize("form", ["qonnx", "qcdq"])
@pytest.mark.parametrize("arithmetic", ["exact", "literal"])
def test_vectors_hold_the_integers_of_narrow_quantizers(form, arithmetic, tmp_path):
    builder, _, conv, y = build_pooled_network(form)
    session = qrun.Session(builder.build_model(y), "numpy", arithmetic=arithmetic)
    (layer,) = qrun.vectors(session, builder.feeds)
    tensors = layer.tensors
    expected = np.rint((tensors["accumulator"] / 16 + tensors["float_bias"][:, None, None]) * 2).clip(-8, 7)
    assert_array_equal(tensors["output"], expected.astype(np.int8), strict=True)
    assert (tensors["output_min"], tensors["output_max"]) == (-8, 7)
    check_round_trip(session, builder.feeds, [layer], tmp_path / "accumulator")
    qrun.write_vectors(tmp_path / "output", [layer])
    files = json.loads((tmp_path / "output/manifest.json").read_text())["layers"][0]["files"]
    np.save(tmp_path / "output" / files["output"], tensors["output"] // 2)
    (divergence,) = qrun.locate(session, builder.feeds, tmp_path / "output").departures
    assert (divergence.node, divergence.pinned) == (conv, True)
    assert_array_equal(*divergence.reproducer().expected.values(), expected * (0.5 if form == "qonnx" else 1))


@pytest.mark.parametrize("form", ["qonnx", "qcdq"])
def test_a_layer_is_not_blamed_for_the_data_movement_before_it(form):
    builder, pool, _, y = build_pooled_network(form)
    model = builder.build_model(y)
    node = next(node for node in builder.nodes if node.name == pool)
    node.attribute.append(onnx.helper.make_attribute("dilations", [2, 2]))
    node.attribute.append(onnx.helper.make_attribute("pads", [1, 1, 0, 0]))
    dump = qrun.Session(builder.build_model(y), "numpy").run(builder.feeds, [pool, y])
    assert len(qrun.locate(model, builder.feeds, dump).departures) == 1


def test_the_output_of_a_fake_quantizer_is_compared_in_lsb():
    builder = LayerBuilder()
    x, w = builder.add_feed(np.float32([[20000, 3]])), np.float32([[1], [1]])

    def add_quantizer(source):
        return builder.add_node("Quant", source, *np.float32([1, 0, 16]), domain=QONNX, signed=1, narrow=0)

    y = add_quantizer(builder.add_node("MatMul", add_quantizer(x), add_quantizer(w)))
    model = builder.build_model(y)
    for value, steps, agrees in ((20003, 0, True), (20004, 0, False), (20004, 1, True), (20005, 1, False)):
        assert qrun.locate(model, builder.feeds, {y: np.int16([[value]])}, steps=steps).agrees == agrees


def test_a_scale_that_is_computed_at_run_time(tmp_path):
    builder = LayerBuilder()
    x = builder.add_feed(builder.rng.standard_normal((3, 8), np.float32))
    quantized = builder.add_node("DynamicQuantizeLinear", x, outputs=3)
    x = builder.add_node("DequantizeLinear", quantized, f"{quantized}.1", f"{quantized}.2")
    model = builder.build_model(builder.add_node("MatMul", x, builder.add_operand(np.int8, (8, 4))[0]))
    (layer,) = qrun.vectors(model, builder.feeds)
    scale = layer.tensors["input_scale"] * layer.tensors["weight_scale"]
    assert_allclose(layer.tensors["accumulator"] * scale, run_ort(model, builder.feeds)[0], atol=1e-5)
    check_round_trip(model, builder.feeds, [layer], tmp_path)


def test_matmul_nbits_is_exported(tmp_path):
    rng = np.random.default_rng(0)
    x, packed = rng.standard_normal((2, 32), np.float32), rng.integers(0, 256, (3, 2, 8), np.uint8)
    model, feeds = make_single_node_model(
        "MatMulNBits",
        [x, packed, rng.random((3, 2), np.float32)],
        domain="com.microsoft",
        K=32,
        N=3,
        block_size=16,
    )
    (layer,) = qrun.vectors(model, feeds)
    tensors = layer.tensors
    unpacked = np.stack([tensors["weights"] & 15, tensors["weights"] >> 4], -1).reshape(3, 2, 16) - 8.0
    weights = (unpacked * tensors["weight_scale"][..., None]).reshape(3, 32)
    assert_allclose(tensors["output"], tensors["float_input"] @ weights.T, atol=1e-4)
    assert (layer.attributes["bits"], layer.attributes["block_size"]) == (4, 16)
    qrun.write_vectors(tmp_path, [layer], format="c")
    assert qrun.locate(model, feeds, tmp_path).agrees


@pytest.mark.parametrize("arithmetic", ["exact", "literal"])
@pytest.mark.parametrize("is_stored_as_integers", [False, True])
def test_bias_faults_in_an_add_after_matmul(arithmetic, is_stored_as_integers):
    builder = LayerBuilder()
    x, x_value = builder.add_operand(np.uint8, (6, 3), is_fed=True)
    w, w_value = builder.add_operand(np.int8, (3, 4), 1)
    scale = np.float64(builder.constants["c0"]) * builder.constants[builder.nodes[1].input[1]]
    integers = np.int32([9, -40, 7, 25])
    bias = np.float32((integers + 0.4) * scale)
    if is_stored_as_integers:
        bias = builder.add_node("DequantizeLinear", integers, np.float32(0.01))
    y = builder.add_node("Add", bias, builder.add_node("MatMul", x, w))
    session = qrun.Session(builder.build_model(y), "numpy", arithmetic=arithmetic)
    device = np.float32(x_value @ w_value + integers * scale)
    result = qrun.locate(session, builder.feeds, {y: device}, rtol=0, atol=1e-6)
    causes = ("float bias rounded to the accumulator's scale", "bias added without its own scale")
    assert (result.node, result.cause) == (y, causes[is_stored_as_integers])


def test_a_rounded_bias_in_a_dynamically_quantized_layer():
    model, feeds = build_dynamically_quantized_network()
    clean = compute_all_tensors(model, feeds)
    scales = clean["fc2.scales"]
    device = np.float32(clean["fc2.sums"] + np.rint((clean["fc2.y"] - clean["fc2.scaled"]) / scales)) * scales
    result = qrun.locate(model, feeds, {"fc1.y": clean["fc1.y"], "fc2.y": device}, rtol=0, atol=1e-6)
    assert (result.node, result.cause) == ("fc2/y", "float bias rounded to the accumulator's scale")


@pytest.mark.parametrize("form", ["quark", "qonnx"])
@pytest.mark.parametrize("fault", [None, "truncation", "bias dropped"])
def test_faults_between_vendor_quantizers(form, fault):
    builder = LayerBuilder()

    def add_quantizer(x, scale):
        if form == "qonnx":
            return builder.add_node("Quant", x, *np.float32([scale, 0, 8]), domain=QONNX, signed=1, narrow=0)
        parameters = np.float32(scale), np.int8(0)
        quantized = builder.add_node("ExtendedQuantizeLinear", x, *parameters, domain="com.amd.quark")
        return builder.add_node("ExtendedDequantizeLinear", quantized, *parameters, domain="com.amd.quark")

    x, w = (builder.rng.integers(-9, 10, shape).astype(np.float32) for shape in ((1, 3, 7, 8), (4, 3, 3, 3)))
    bias = np.float32([30, -20, 10, 50])
    x_name = add_quantizer(builder.add_feed(x), 1)
    conv = builder.add_node("Conv", x_name, add_quantizer(w, 1), bias)
    y = add_quantizer(conv, 7)
    ratio = compute_in_float64("Conv", x, w, bias * (fault != "bias dropped")) / 7
    quantized = (np.trunc(ratio) if fault == "truncation" else np.rint(ratio)).clip(-128, 127)
    for device in (np.int8(quantized), np.float32(quantized * 7)):
        result = qrun.locate(builder.build_model(y), builder.feeds, {x_name: x, y: device})
        assert result.node == (fault and conv) and (fault or "") in (result.cause or "")
        assert [divergence.span for divergence in result.departures] == [[conv]] * bool(fault)


@pytest.mark.parametrize("group", [1, 2])
def test_saturation_of_channel_pairs_within_a_kernel_tap(group):
    builder = LayerBuilder()
    x = builder.draw_integers(np.uint8, (1, 3 * group, 5, 5)) | 192
    w = builder.draw_integers(np.int8, (4, 3, 2, 2))
    scale = np.float32(1)
    parameters = (scale, np.uint8(3), w, scale, np.int8(0), np.float32(1024), np.uint8(128))
    y = builder.add_node("QLinearConv", builder.add_feed(x), *parameters, group=group)
    windows = np.lib.stride_tricks.sliding_window_view(np.int64(x[0]), (2, 2), (1, 2))
    products = windows.reshape(group, 3, 4, 4, 2, 2).repeat(4 // group, 0) * w[:, :, None, None]
    pairs = (products[:, 0] + products[:, 1]).clip(-32768, 32767) + products[:, 2]
    accumulator = pairs.sum((3, 4)) - 3 * w.sum((1, 2, 3))[:, None, None]
    device = np.uint8((np.rint(accumulator / 1024) + 128).clip(0, 255))[None]
    result = qrun.locate(builder.build_model(y), builder.feeds, {y: device})
    assert (result.node, result.cause) == (y, "openvino-avx2 pair saturation")
