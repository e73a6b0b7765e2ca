"""Matching, metrics and causes, on models that ONNX Runtime's tools quantized."""

import functools

import numpy as np
import onnx
import pytest
from onnx import helper

import qrun
from tests.analysis.sensitivity.models import (
    SCHEMES,
    FloatModelBuilder,
    copy_model,
    make_cnn,
    make_feeds,
    make_mlp,
    measure_ort_sqnr,
    preprocess_with_ort,
    quantize_model,
    read_initializers,
    rename_all,
    scale_initializer,
)
from tests.support.ort_oracle import run_ort

compare = functools.partial(qrun.compare, backend="numpy")


@functools.cache
def make_valid_models(scheme):
    model = make_mlp() if scheme == "weight-only" else make_cnn()
    return model, quantize_model(model, scheme, weights="QUInt8" if scheme == "dynamic" else "QInt8")


def make_lstm():
    builder = FloatModelBuilder([5, "n", 16])
    w, r = builder.add_weights("input", (2, 32, 16), 16), builder.add_weights("state", (2, 32, 8), 8)
    return builder.build_model(
        builder.add_node("LSTM", "lstm", "x", w, r, hidden_size=8, direction="bidirectional"), [5, 2, "n", 8]
    )


def make_mixed_operator_model():
    builder = FloatModelBuilder(["n", 4, 6, 6])
    x = builder.add_conv(
        "first", builder.add_node("Pad", "pad", "x", builder.add_constant("pads", [0, 0, 1, 1] * 2)), (4, 4)
    )
    gated = builder.add_node("Mul", "gate", x, builder.add_node("Sigmoid", "sigmoid", x))
    x = builder.add_node(
        "Concat", "both", gated, builder.add_node("LeakyRelu", "leaky", x, alpha=0.1), axis=1
    )
    x = builder.add_node(
        "Mul", "gain", x, builder.add_constant("gains", builder.rng.uniform(0.5, 2, (8, 1, 1)))
    )
    x = builder.add_node(
        "AveragePool", "mean", builder.add_conv("second", x, (8, 8), 1), kernel_shape=[3, 3], strides=[3, 3]
    )
    x = builder.add_node(
        "Reshape",
        "rows",
        builder.add_node("Transpose", "transpose", x, perm=[0, 2, 3, 1]),
        builder.add_constant("shape", [-1, 32]),
    )
    return builder.build_model(
        builder.add_node("Softmax", "softmax", builder.add_dense("head", x, 32, 10)), ["n", 10]
    )


def make_embedding_model():
    builder = FloatModelBuilder(["n", 4])
    ids = builder.add_node("Cast", "ids", builder.add_node("Abs", "abs", "x"), to=onnx.TensorProto.INT64)
    rows = builder.add_node("Gather", "rows", builder.add_weights("table", (16, 32), 2), ids)
    return builder.build_model(builder.add_dense("head", rows, 32, 8), ["n", 4, 8])


def add_redundant_nodes(model):
    """Imitate a PyTorch export: an Identity before each scale, and a Cast after each QuantizeLinear."""
    nodes = []
    for node in model.graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            nodes.append(helper.make_node("Identity", node.input[1:2], [scale := f"{node.name}_scale"]))
            node.input[1] = scale
        nodes.append(node)
        if node.op_type == "QuantizeLinear":
            nodes.append(
                helper.make_node("Cast", [raw := f"{node.name}_raw"], node.output, to=onnx.TensorProto.UINT8)
            )
            node.output[0] = raw
    model.graph.CopyFrom(
        helper.make_graph(nodes, "net", model.graph.input, model.graph.output, model.graph.initializer)
    )
    return model


SYMMETRIC = {"extra_options": {"ActivationSymmetric": True}, "activations": "QInt8"}
VARIANTS = {
    "qdq": (make_cnn, "qdq", {}),
    "qdq int8 by channel": (make_cnn, "qdq", {"activations": "QInt8", "per_channel": True}),
    "qdq symmetric": (make_cnn, "qdq", SYMMETRIC),
    "qdq 16 bits": (make_cnn, "qdq", {"activations": "QUInt16", "weights": "QInt16"}),
    "qdq contrib": (make_cnn, "qdq", {"activations": "QInt16", "extra_options": {"UseQDQContribOps": True}}),
    "qdq float weights": (
        make_cnn,
        "qdq",
        {"extra_options": {"AddQDQPairToWeight": True, "QuantizeBias": False}},
    ),
    "qdq pair for each consumer": (make_cnn, "qdq", {"extra_options": {"DedicatedQDQPair": True}}),
    "qdq norm kept": (lambda: make_cnn(norm=True), "qdq", {}),
    "qdq norm folded": (lambda: make_cnn(norm=True), "qdq", {"optimize": True, "per_channel": True}),
    "qdq gemm fused": (make_mlp, "qdq", {"optimize": True}),
    "qdq gemm fused, 3-d": (lambda: make_mlp(shape=(2, 4)), "qdq", {"optimize": True}),
    "qdq assorted": (make_mixed_operator_model, "qdq", {}),
    "qdq embedding": (make_embedding_model, "qdq", {}),
    "qdq with redundant nodes": (make_cnn, "qdq", {"redundant_nodes": True}),
    "dynamic embedding": (make_embedding_model, "dynamic", {}),
    "qoperator": (make_cnn, "qoperator", {}),
    "qoperator opset 11": (lambda: make_cnn(opset=11), "qoperator", {"per_channel": True}),
    "qoperator norm folded": (
        lambda: make_cnn(norm=True),
        "qoperator",
        {"optimize": True, "per_channel": True},
    ),
    "qoperator matmul": (make_mlp, "qoperator", {"per_channel": True}),
    "qoperator gemm fused": (make_mlp, "qoperator", {"optimize": True}),
    "qoperator assorted": (make_mixed_operator_model, "qoperator", {}),
    "dynamic conv": (make_cnn, "dynamic", {"weights": "QUInt8"}),
    "dynamic norm folded": (lambda: make_cnn(norm=True), "dynamic", {"optimize": True, "weights": "QUInt8"}),
    "dynamic by channel": (make_mlp, "dynamic", {"per_channel": True, "reduce_range": True}),
    "dynamic fused": (make_mlp, "dynamic", {"fuse": True}),
    "dynamic lstm": (make_lstm, "dynamic", {"per_channel": True}),
    "nbits 4": (make_mlp, "weight-only", {"bits": 4}),
    "blocks 4": (make_mlp, "weight-only", {"bits": 4, "blocked_dequantize": True}),
}


def fuse_with_ort(model, directory):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(directory / "fused.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(directory / "fused.onnx")


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_is_matched_and_converts_back_to_the_float_model(variant, tmp_path):
    build, scheme, options = VARIANTS[variant]
    model = build()
    options = dict(options)
    feeds = make_feeds(model)
    fuse = options.pop("fuse", False)
    redundant_nodes = options.pop("redundant_nodes", False)
    quantized_model = quantize_model(
        preprocess_with_ort(model) if options.pop("optimize", False) else model, scheme, **options
    )
    quantized_model, _ = rename_all(
        fuse_with_ort(quantized_model, tmp_path)
        if fuse
        else add_redundant_nodes(quantized_model)
        if redundant_nodes
        else quantized_model
    )
    result = compare(model, quantized_model, feeds, keep_float=1000, arithmetic="literal")
    assert result.matching.unmatched == []
    assert result.matching.matched_layers == result.matching.layers
    assert result.notes == []
    assert result.sqnr_db == pytest.approx(measure_ort_sqnr(model, quantized_model, feeds), abs=0.5)
    assert not any(
        "Quant" in node.op_type or "QLinear" in node.op_type for node in result.repair.model.graph.node
    )
    assert measure_ort_sqnr(model, result.repair.model, feeds) > 100
    for count in (1, len(result.quantizers) // 2):
        repair = compare(model, quantized_model, feeds, keep_float=count, arithmetic="literal").repair
        onnx.checker.check_model(repair.model, full_check=True)
        assert repair.sqnr_db == pytest.approx(measure_ort_sqnr(model, repair.model, feeds), abs=0.5)


CORRUPTED_SCALES = [
    *((scheme, "inner_w_scale") for scheme in SCHEMES[:3]),
    ("weight-only", "dense1_w_scale"),
    ("qdq", "clip_out_scale"),
    ("qdq", "relu_out_scale"),
    ("qoperator", "expand_out_scale"),
    ("qoperator", "stem_out_scale"),
    ("qoperator", "join_out_scale"),
]


@pytest.mark.parametrize(("factor", "cause"), [(1 / 8, "narrow"), (30, "wide")])
@pytest.mark.parametrize(("scheme", "scale"), CORRUPTED_SCALES)
def test_corrupted_scale_ranks_first_with_its_cause_regardless_of_names(scheme, scale, factor, cause):
    model, quantized_model = make_valid_models(scheme)
    corrupted, names = rename_all(scale_initializer(quantized_model, scale, factor))
    feeds = make_feeds(model)
    result = compare(model, corrupted, feeds, keep_float=1)
    first = result.quantizers[0]
    assert (first.scale_tensor, first.cause, result.culprits) == (names[scale], cause, 1)
    assert measure_ort_sqnr(model, corrupted, feeds) < measure_ort_sqnr(model, quantized_model, feeds) - 6
    assert (
        measure_ort_sqnr(model, result.repair.model, feeds)
        > measure_ort_sqnr(model, quantized_model, feeds) - 2
    )


@pytest.mark.parametrize("scheme", ["qdq", "dynamic", "weight-only"])
def test_one_corrupted_channel_scale_is_detected(scheme):
    model = make_mlp()
    quantized_model = quantize_model(
        model, scheme, **({} if scheme == "weight-only" else {"per_channel": True})
    )
    factor = np.ones_like(read_initializers(quantized_model)["dense1_w_scale"])
    factor[3] = 40
    first = compare(
        model, scale_initializer(quantized_model, "dense1_w_scale", factor), make_feeds(model)
    ).quantizers[0]
    assert (first.name, first.kind, first.cause) == ("dense1", "weight", "wide")


def test_corrupted_bias_scale_is_ranked_separately():
    model, quantized_model = make_valid_models("qdq")
    first = compare(
        model, scale_initializer(quantized_model, "inner_b_quantized_scale", 20), make_feeds(model)
    ).quantizers[0]
    assert (first.name, first.kind) == ("inner", "bias")


@pytest.mark.parametrize("cause", ["outliers", "channels"])
def test_outliers_are_distinguished_from_channel_imbalance(cause):
    factor = np.ones((32, 32))
    factor[(5, 7) if cause == "outliers" else (slice(None), slice(0, 4))] = 300
    inverse_factor = 1 / factor.max(0)[:, None]  # Cancels the enlarged channels in the next layer.
    model = scale_initializer(scale_initializer(make_mlp(), "dense1_w", factor), "dense2_w", inverse_factor)
    causes = {
        (f.name, f.kind): f.cause
        for f in compare(model, quantize_model(model, "dynamic"), make_feeds(model, 64)).quantizers
    }
    assert causes["dense1", "weight"] == cause
    assert cause == "outliers" or causes["relu1_out", "activation"] == "channels"
    assert causes["dense0", "weight"] == "rounding"


def test_metrics_equal_a_numpy_reference(backend):
    builder = FloatModelBuilder(["n", 32])
    w = builder.constants[builder.add_weights("dense", (32, 8), 32)]
    model = builder.build_model(builder.add_node("MatMul", "dense", "x", "dense_w"), ["n", 8])
    quantized_model = copy_model(model)
    scale, zero = np.float32(1 / 64), np.uint8(100)
    quantized_model.graph.initializer.extend(
        map(onnx.numpy_helper.from_array, (scale, zero), "sz", strict=True)
    )
    quantized_model.graph.node[0].input[0] = "y"
    quantized_model.graph.node.insert(0, helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"]))
    quantized_model.graph.node.insert(0, helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"]))
    batches = [make_feeds(model, 4, seed) for seed in range(3)]
    result = qrun.compare(model, quantized_model, batches, backend=backend)

    x = np.concatenate([part["x"] for part in batches]).astype(np.float64)
    unclipped = np.rint(x * 64) + 100
    y = (unclipped.clip(0, 255) - 100) / 64
    expected, actual = x @ w, y @ w
    (output,), (finding,) = result.outputs, result.quantizers
    assert result.samples == 12
    assert output.sqnr_db == pytest.approx(
        10 * np.log10((expected**2).sum() / ((actual - expected) ** 2).sum()), abs=1e-3
    )
    assert output.cosine == pytest.approx(
        (expected * actual).sum() / np.linalg.norm(expected) / np.linalg.norm(actual)
    )
    assert output.max_error == pytest.approx(np.abs(actual - expected).max(), rel=1e-5)
    assert output.top1_agreement == pytest.approx(np.mean(actual.argmax(1) == expected.argmax(1)))
    assert finding.effect_db == pytest.approx(output.sqnr_db)
    assert finding.own_sqnr_db == pytest.approx(10 * np.log10((x**2).sum() / ((y - x) ** 2).sum()))
    assert finding.clipped == pytest.approx(np.mean((unclipped < 0) | (unclipped > 255)))
    assert finding.codes_used == len(np.unique(y)) / 256
    assert finding.error_over_scale == pytest.approx(64 * np.sqrt(np.mean((y - x) ** 2)))
    assert (finding.histogram.low, finding.histogram.high) == (-100 / 64, 155 / 64)
    edges = finding.histogram.start, finding.histogram.stop
    assert finding.histogram.counts == np.histogram(x, len(finding.histogram.counts), edges)[0].tolist()


def test_effects_in_a_deep_model_equal_runs_with_one_weight_rounded(backend):
    model = make_mlp(layers=24)
    quantized_model = quantize_model(model, "weight-only", bits=4, blocked_dequantize=True)
    feeds = make_feeds(model, 2)
    result = qrun.compare(model, quantized_model, feeds, backend=backend)
    initializers = read_initializers(quantized_model)
    assert len(result.quantizers) == 25
    for finding in result.quantizers:
        name = finding.float_tensor
        rounded = initializers[f"{name}_quantized"].astype(np.float32) * initializers[f"{name}_scale"].repeat(
            16, 0
        )
        single_weight_model = scale_initializer(model, name, rounded / read_initializers(model)[name])
        assert finding.effect_db == pytest.approx(
            measure_ort_sqnr(model, single_weight_model, feeds), abs=0.01
        )
    assert [finding.effect_db for finding in result.quantizers] == sorted(
        finding.effect_db for finding in result.quantizers
    )


def test_evenly_spread_noise_has_no_dominant_quantizers():
    builder = FloatModelBuilder(["n", 32])
    x = "x"
    branches = [builder.add_dense(f"branch{index}", x, 32, 32) for index in range(12)]
    model = builder.build_model(builder.add_node("Sum", "sum", *branches), ["n", 32])
    result = compare(model, quantize_model(model, "weight-only", bits=4), make_feeds(model))
    assert result.culprits == 0
    assert result.verdict.startswith("The error is spread over many quantizers")


@pytest.mark.parametrize("form", ["named", "unnamed", "gemm"])
@pytest.mark.parametrize("scheme", ["qdq", "qoperator", "dynamic"])
def test_nodes_to_exclude_make_onnx_runtime_omit_the_dominant_quantizer(scheme, form):
    factor = np.ones(32)
    factor[:2] = 200
    model = scale_initializer(
        scale_initializer(scale_initializer(make_mlp(), "dense1_w", factor), "dense1_b", factor),
        "dense2_w",
        1 / factor[:, None],
    )
    model = preprocess_with_ort(model) if form == "gemm" else model
    for node in model.graph.node:
        if form == "unnamed" and not node.name.startswith("head"):
            node.name = ""
    feeds = make_feeds(model)
    quantized_model = quantize_model(model, scheme)
    repair = compare(model, quantized_model, feeds, keep_float=4).repair
    names = repair.nodes_to_exclude
    assert not any(name.startswith("head") for name in names)
    assert repair.extra_layers == (form == "unnamed" and "dense0_w" not in repair.kept_float)
    assert (
        measure_ort_sqnr(model, quantize_model(model, scheme, nodes_to_exclude=names), feeds)
        > measure_ort_sqnr(model, quantized_model, feeds) + 15
    )


@pytest.mark.parametrize("make_unrelated_model", [lambda: make_cnn(seed=5), make_mlp])
def test_unrelated_models_are_rejected(make_unrelated_model):
    with pytest.raises(qrun.QrunError, match="unrelated"):
        compare(make_cnn(), quantize_model(make_unrelated_model(), "qdq"), make_feeds(make_cnn()))


def test_swapped_models_are_rejected():
    model, quantized_model = make_valid_models("qdq")
    with pytest.raises(qrun.QrunError, match="float model first"):
        compare(quantized_model, model, make_feeds(model))


def test_mixed_precision_model_keeps_other_integer_operators_and_metadata():
    model, quantized_model = make_valid_models("qoperator")
    quantized_model = scale_initializer(quantized_model, "expand_out_scale", 0.1)
    helper.set_model_props(quantized_model, {"classes": "a,b"})
    mixed_precision = compare(model, quantized_model, make_feeds(model), keep_float=1).repair.model
    operators = [node.op_type for node in mixed_precision.graph.node]
    assert [operators.count(name) for name in ("QLinearConv", "Conv", "Clip", "QGemm")] == [1, 2, 1, 1]
    assert [(entry.key, entry.value) for entry in mixed_precision.metadata_props] == [("classes", "a,b")]
    assert run_ort(mixed_precision, make_feeds(model))[0].shape == (8, 10)


def test_scale_mismatch_between_producer_and_consumer_is_detected():
    model, quantized_model = make_valid_models("qoperator")
    quantized_model = copy_model(quantized_model)
    (head,) = (node for node in quantized_model.graph.node if node.op_type == "QGemm")
    quantized_model.graph.initializer.append(
        onnx.numpy_helper.from_array(
            read_initializers(quantized_model)[head.input[1]] / 4, "mismatched_scale"
        )
    )
    head.input[1] = "mismatched_scale"
    first = compare(model, quantized_model, make_feeds(model)).quantizers[0]
    assert (first.name, first.cause) == ("join_out", "narrow")


@pytest.mark.parametrize("quant_type", [0, 1])
def test_four_bit_float_weights_are_read(quant_type):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    builder = FloatModelBuilder(["n", 64])
    model = builder.build_model(builder.add_dense("dense", "x", 64, 16), ["n", 16])
    quantizer = MatMulBnb4Quantizer(copy_model(model), quant_type, 32)
    quantizer.process()
    (finding,) = compare(model, quantizer.model.model, make_feeds(model)).quantizers
    assert finding.effect_db == pytest.approx(
        measure_ort_sqnr(model, quantizer.model.model, make_feeds(model)), abs=0.01
    )
    assert finding.cause == "rounding"
