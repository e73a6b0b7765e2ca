"""Each form of quantizer is ranked with its own range, and can be kept in float."""

import functools

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import qrun
from tests.analysis.sensitivity.models import (
    FloatModelBuilder,
    make_cnn,
    make_feeds,
    make_mlp,
    measure_ort_sqnr,
    quantize_model,
    scale_initializer,
)
from tests.support.model_builder import ModelBuilder

compare = functools.partial(qrun.compare, backend="numpy")
QONNX = "qonnx.custom_op.general"


def compute_sqnr_db(actual, expected):
    return 10 * np.log10(np.sum(expected**2) / np.sum((actual - expected) ** 2))


def add_linear_quantizer(builder, x, scale, dtype, limits=None, **attributes):
    zero_point = np.zeros(np.shape(scale), dtype)
    quantized = builder.add_node("QuantizeLinear", x, scale, zero_point, **attributes)
    if limits:
        quantized = builder.add_node("Clip", quantized, *np.array(limits, dtype))
    return builder.add_node("DequantizeLinear", quantized, scale, zero_point, **attributes)


def add_qonnx_quantizer(builder, x, scale, bits, **attributes):
    return builder.add_node("Quant", x, scale, np.float32(0), np.float32(bits), domain=QONNX, **attributes)


def add_fake_quantize(builder, x, scale, gain=1):
    limits = np.float32([-8, 7, -8 * gain, 7 * gain]) * scale
    return builder.add_node("FakeQuantize", x, *limits, levels=16, domain="org.openvinotoolkit")


def add_multi_threshold(builder, x, scale, gain=1):
    thresholds = (np.arange(15, dtype=np.float32)[None] + 0.5) * scale
    return builder.add_node("MultiThreshold", x, thresholds, out_scale=float(scale * gain), domain=QONNX)


def add_extended_quantizer(builder, x, scale):
    for op_type in ("ExtendedQuantizeLinear", "ExtendedDequantizeLinear"):
        x = builder.add_node(op_type, x, scale, np.int16(0), domain="com.amd.quark")
    return x


# The function that adds the quantizer, its integer range, and the reported storage type.
FORMS = {
    "fake quantize": (add_fake_quantize, (-8, 7), "int4"),
    "multi-threshold": (add_multi_threshold, (0, 15), "uint4"),
    "extended": (add_extended_quantizer, (-32768, 32767), "int16"),
    "clip": (functools.partial(add_linear_quantizer, dtype=np.int8, limits=(-7, 7)), (-7, 7), "int4"),
    "unsigned clip": (
        functools.partial(add_linear_quantizer, dtype=np.uint8, limits=(0, 127)),
        (0, 127),
        "uint7",
    ),
    "int4": (functools.partial(add_linear_quantizer, dtype=ml_dtypes.int4), (-8, 7), "int4"),
    "int16": (functools.partial(add_linear_quantizer, dtype=np.int16), (-32768, 32767), "int16"),
    "qonnx": (functools.partial(add_qonnx_quantizer, bits=3, narrow=1), (-3, 3), "int3"),
    "unsigned qonnx": (functools.partial(add_qonnx_quantizer, bits=10, signed=0), (0, 1023), "uint10"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["activation", "weight"])
def test_metrics_use_the_range_of_the_quantizer(form, kind):
    add_quantizer, (low, high), storage = FORMS[form]
    x, w = np.random.default_rng(0).normal(0, 1, (2, 32, 32)).astype(np.float32)
    scale = np.float32(2 / (high + 1))

    def build_model(quantized_kind):
        builder = ModelBuilder()
        operands = {"activation": builder.add_feed(x), "weight": builder.add_constant(w)}
        if quantized_kind:
            operands[kind] = add_quantizer(builder, operands[kind], scale)
        return builder.build_model(builder.add_node("MatMul", *operands.values()))

    result = compare(build_model(None), build_model(kind), {"x0": x}, keep_float=1)
    original = x if kind == "activation" else w
    integers = np.rint(original / scale)
    rounded = integers.clip(low, high) * scale
    (finding,) = result.quantizers
    assert (finding.kind, finding.storage) == (kind, storage)
    assert finding.own_sqnr_db == pytest.approx(compute_sqnr_db(rounded, original), abs=1e-3)
    product = rounded @ w if kind == "activation" else x @ rounded
    assert finding.effect_db == pytest.approx(compute_sqnr_db(product, x @ w), abs=1e-3)
    assert finding.clipped == pytest.approx(np.mean((integers < low) | (integers > high)))
    assert finding.codes_used == len(np.unique(integers.clip(low, high))) / (high - low + 1)
    assert (finding.histogram.low, finding.histogram.high) == (low * scale, high * scale)
    assert [node.op_type for node in result.repair.model.graph.node] == ["MatMul"]


@pytest.mark.parametrize("add_quantizer", [add_fake_quantize, add_multi_threshold])
def test_a_quantizer_that_also_rescales_stays_enabled(add_quantizer):
    x = np.random.default_rng(0).uniform(0, 1.5, (8, 8)).astype(np.float32)
    reference, builder = ModelBuilder(), ModelBuilder()
    integers = add_quantizer(builder, builder.add_feed(x), np.float32(0.25), gain=4)
    float_model = reference.build_model(reference.add_node("MatMul", reference.add_feed(x), x))
    result = compare(
        float_model,
        builder.build_model(
            builder.add_node("MatMul", builder.add_node("Mul", integers, np.float32(0.25)), x)
        ),
        {"x0": x},
    )
    assert result.quantizers == []
    assert "stay enabled" in result.notes[0]


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4])
def test_transposed_per_channel_weights_get_their_float_values(op_type, dtype):
    rng = np.random.default_rng(0)
    x, w = (rng.normal(0, 1, shape).astype(np.float32) for shape in ((2, 6, 5, 5), (6, 6, 3, 3)))
    permutation = (2, 3, 1, 0) if op_type == "Conv" else (2, 3, 0, 1)
    stored = w.transpose(permutation)
    scale = np.abs(stored).max((0, 1, 2)) / np.float32(7)
    integers = np.rint(stored / scale)
    reference, builder = ModelBuilder(), ModelBuilder()
    float_model = reference.build_model(reference.add_node(op_type, reference.add_feed(x), w))
    weights = builder.add_node("DequantizeLinear", integers.astype(dtype), scale, axis=3)
    weights = builder.add_node("Transpose", weights, perm=np.argsort(permutation).tolist())
    model = builder.build_model(builder.add_node(op_type, builder.add_feed(x), weights))
    result = compare(float_model, model, {"x0": x}, keep_float=1)
    (finding,) = result.quantizers
    assert (finding.name, finding.float_tensor, finding.scales) == (f"{op_type}0", "c0", 6)
    assert finding.own_sqnr_db == pytest.approx(compute_sqnr_db(integers * scale, stored), abs=1e-3)
    assert result.repair.sqnr_db > 100


def test_an_extended_quantizer_has_its_own_default_axis():
    x, w = np.random.default_rng(0).normal(0, 1, (2, 4, 4, 4)).astype(np.float32)
    scale = np.float32([1, 2, 4, 8]) / 2**15
    reference, builder = ModelBuilder(), ModelBuilder()
    float_model = reference.build_model(reference.add_node("MatMul", reference.add_feed(x), w[0]))
    y = builder.add_feed(x)
    for op_type in ("ExtendedQuantizeLinear", "ExtendedDequantizeLinear"):
        y = builder.add_node(op_type, y, scale, np.zeros(4, np.int16), domain="com.amd.quark")
    (finding,) = compare(
        float_model, builder.build_model(builder.add_node("MatMul", y, w[0])), {"x0": x}
    ).quantizers
    limits = 2**15 * scale[:, None, None]
    assert finding.clipped == np.mean(np.abs(x) > limits)
    assert finding.own_sqnr_db == pytest.approx(compute_sqnr_db(x.clip(-limits, limits), x), abs=0.01)


def make_pooling_cnn():
    builder = FloatModelBuilder(["n", 3, 8, 8])
    x = builder.add_node("Relu", "relu", builder.add_conv("stem", "x", (3, 8)))
    x = builder.add_node("MaxPool", "pool", x, kernel_shape=[2, 2], strides=[2, 2])
    x = builder.add_node("Add", "join", x, builder.add_conv("inner", x, (8, 8)))
    x = builder.add_node("AveragePool", "mean", builder.add_conv("last", x, (8, 8)), kernel_shape=[2, 2])
    x = builder.add_node("Flatten", "flat", builder.add_node("GlobalAveragePool", "global", x))
    return builder.build_model(builder.add_dense("head", x, 8, 10), ["n", 10])


@pytest.mark.parametrize("make_model", [make_cnn, make_pooling_cnn])
def test_a_channels_last_graph_ranks_like_its_source(make_model, tmp_path):
    model = make_model()
    source = scale_initializer(quantize_model(model, "qoperator"), "inner_out_scale", 30)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.log_severity_level = 3
    onnxruntime.InferenceSession(source.SerializeToString(), options)
    optimized = onnx.load(tmp_path / "optimized.onnx")
    assert any(a.name == "channels_last" and a.i for node in optimized.graph.node for a in node.attribute)
    feeds = make_feeds(model)
    result = compare(model, optimized, feeds, keep_float=1000)
    expected = compare(model, source, feeds).quantizers
    assert result.notes == result.matching.unmatched == []
    assert [(f.name, f.kind, f.cause) for f in result.quantizers] == [
        (f.name, f.kind, f.cause) for f in expected
    ]
    assert [f.effect_db for f in result.quantizers] == pytest.approx(
        [f.effect_db for f in expected], abs=0.01
    )
    assert measure_ort_sqnr(model, result.repair.model, feeds) > 100
    repair = compare(model, optimized, feeds, keep_float=1).repair
    assert repair.sqnr_db == pytest.approx(measure_ort_sqnr(model, repair.model, feeds), abs=0.5)


GAINS = np.exp(np.random.default_rng(0).uniform(-3, 3, 32)).astype(np.float32)


def equalize_mlp(model):
    for name, factor in (("dense1_w", GAINS), ("dense1_b", GAINS), ("dense2_w", 1 / GAINS[:, None])):
        model = scale_initializer(model, name, factor)
    return model


def equalize_cnn(model):
    gains = GAINS[:12]
    for name, factor in (("first_w", gains[:, None, None, None]), ("first_b", gains)):
        model = scale_initializer(model, name, factor)
    return scale_initializer(model, "grouped_w", 1 / gains.reshape(3, 4, 1, 1).repeat(2, 0))


def make_grouped_cnn():
    builder = FloatModelBuilder(["n", 3, 6, 6])
    x = builder.add_node("Relu", "relu", builder.add_conv("first", "x", (3, 12)))
    x = builder.add_node("Conv", "grouped", x, builder.add_weights("grouped", (6, 4, 3, 3), 36), group=3)
    return builder.build_model(x, ["n", 6, 4, 4])


def make_separable_cnn():
    builder = FloatModelBuilder(["n", 3, 6, 6])
    x = builder.add_node("Relu", "relu", builder.add_conv("first", "x", (3, 16)))
    x = builder.add_node("Conv", "depthwise", x, builder.add_weights("depthwise", (16, 1, 3, 3), 9), group=16)
    x = builder.add_conv("last", builder.add_node("Relu", "relu2", x), (16, 16), 1)
    return builder.build_model(x, ["n", 16, 4, 4])


def equalize_separable_cnn(model):
    first, second = GAINS[:16, None, None, None], np.sqrt(GAINS[16:, None, None, None])
    factors = {
        "first_w": first,
        "first_b": first.ravel(),
        "depthwise_w": second / first,
        "last_w": 1 / second[..., 0],
    }
    for name, factor in factors.items():
        model = scale_initializer(model, name, factor)
    return model


def smooth_mlp(model):
    model = scale_initializer(model, "dense1_w", GAINS[:, None])
    index, node = next((i, node) for i, node in enumerate(model.graph.node) if node.name == "dense1")
    model.graph.initializer.append(onnx.numpy_helper.from_array(1 / GAINS, "smoothing"))
    multiply = onnx.helper.make_node("Mul", [node.input[0], "smoothing"], ["smoothed"], "smooth")
    node.input[0] = "smoothed"
    model.graph.node.insert(index, multiply)
    return model


@pytest.mark.parametrize("scheme", ["qdq", "dynamic"])
@pytest.mark.parametrize(
    ("make_model", "transform"),
    [
        (make_mlp, equalize_mlp),
        (make_mlp, smooth_mlp),
        (make_grouped_cnn, equalize_cnn),
        (make_separable_cnn, equalize_separable_cnn),
    ],
)
def test_rescaled_weights_rank_as_against_the_rescaled_float_model(make_model, transform, scheme):
    model = make_model()
    rescaled = transform(model)
    feeds = make_feeds(model, 64, seed=2)
    assert measure_ort_sqnr(model, rescaled, feeds) > 100
    quantized_model = quantize_model(rescaled, scheme, weights="QUInt8" if scheme == "dynamic" else "QInt8")
    result = compare(model, quantized_model, feeds)
    expected = {f.tensor: f.effect_db for f in compare(rescaled, quantized_model, feeds).quantizers}
    if transform is equalize_mlp:  # A rescaled bias that is stored in 8 bits has no float values.
        expected.pop("dense1_b_quantized", None)
    assert "rescaled" in result.notes[0]
    assert {f.tensor: f.effect_db for f in result.quantizers} == pytest.approx(expected, abs=1)


def test_two_wrong_weight_scales_are_not_taken_for_equalization():
    model = make_mlp()
    faulty = scale_initializer(quantize_model(model, "dynamic"), "dense1_w_scale", 3)
    result = compare(model, scale_initializer(faulty, "dense2_w_scale", 2), make_feeds(model))
    assert [(f.name, f.cause) for f in result.quantizers[:2]] == [("dense1", "wide"), ("dense2", "wide")]
