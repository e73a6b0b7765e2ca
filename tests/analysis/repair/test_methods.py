"""Each method repairs the fault that it is for, as ONNX Runtime measures it on other samples."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from qrun.analysis.repair.repair import repair
from tests.analysis.repair.models import (
    count_operators,
    list_methods,
    make_imbalanced_cnn,
    make_imbalanced_mlp,
    measure_unseen_sqnr,
    run_repair,
)
from tests.analysis.sensitivity.models import (
    FloatModelBuilder,
    make_cnn,
    make_feeds,
    make_mlp,
    preprocess_with_ort,
    quantize_model,
    read_initializers,
    scale_initializer,
)
from tests.support.ort_oracle import run_ort


def quantize_well(model, scheme, **options):
    """Quantize `model` with enough calibration samples that little is clipped."""
    return quantize_model(model, scheme, make_feeds(model, 64), **options)


@pytest.mark.parametrize(
    ("scheme", "layer_op"), [("qdq", "Conv"), ("qoperator", "QLinearConv"), ("dynamic", "ConvInteger")]
)
@pytest.mark.parametrize("activation", ["Relu", "HardSwish"])
def test_folding_repairs_imbalanced_channels_in_each_format(scheme, layer_op, activation):
    reference = make_imbalanced_cnn(activation, pool=activation == "Relu")
    quantized = quantize_well(reference, scheme, weights="QUInt8" if scheme == "dynamic" else "QInt8")
    result = run_repair(reference, quantized)
    assert "fold" in list_methods(result)
    assert measure_unseen_sqnr(reference, quantized) < 12
    assert measure_unseen_sqnr(reference, result.model) > 24
    assert count_operators(result.model, layer_op) == result.after.integer_layers == 3


def test_folding_across_relu_adds_no_node():
    reference = make_imbalanced_cnn()
    quantized = quantize_well(reference, "qdq", per_channel=True)
    result = run_repair(reference, quantized, methods=["fold"])
    assert measure_unseen_sqnr(reference, result.model) > measure_unseen_sqnr(reference, quantized) + 10
    assert sorted(node.op_type for node in result.model.graph.node) == sorted(
        node.op_type for node in quantized.graph.node
    )


@pytest.mark.parametrize(
    ("scheme", "layer_op"), [("qdq", "Gemm"), ("qoperator", "QGemm"), ("dynamic", "MatMulInteger")]
)
def test_folding_repairs_an_outlier_unit_of_an_mlp(scheme, layer_op):
    reference = preprocess_with_ort(make_imbalanced_mlp())
    quantized = quantize_well(reference, scheme)
    result = run_repair(reference, quantized, methods=["fold", "per-channel"])
    assert measure_unseen_sqnr(reference, quantized) < 3
    assert measure_unseen_sqnr(reference, result.model) > 15
    assert count_operators(result.model, layer_op) == 2


@pytest.mark.parametrize("scheme", ["qdq", "qoperator"])
@pytest.mark.parametrize(
    ("scale_name", "factor"), [("join_out_scale", 40), ("join_out_scale", 0.1), ("inner_w_scale", 3)]
)
def test_recalibrating_repairs_a_wrong_scale(scheme, scale_name, factor):
    reference = make_cnn()
    broken = scale_initializer(quantize_well(reference, scheme), scale_name, factor)
    result = run_repair(reference, broken, methods=["recalibrate"])
    assert measure_unseen_sqnr(reference, broken) < 15
    assert measure_unseen_sqnr(reference, result.model) > 24


def test_per_channel_weights_raise_an_opset_that_lacks_them():
    reference = make_imbalanced_cnn(opset=11)
    quantized = quantize_well(reference, "qdq")
    result = run_repair(reference, quantized)
    assert "per-channel" in list_methods(result)
    assert [entry.version for entry in result.model.opset_import if not entry.domain] == [13]
    assert measure_unseen_sqnr(reference, result.model) > 24


def test_bias_correction_removes_the_mean_error_of_each_channel():
    builder = FloatModelBuilder(["n", 4, 8, 8])
    shifted = builder.add_node("Add", "shift", "x", builder.add_constant("offset", 30.0))
    y = builder.add_conv("layer", shifted, (4, 4), 1)
    builder.constants["layer_b"] -= 30 * builder.constants["layer_w"].sum((1, 2, 3))
    reference = builder.build_model(y, ["n", 4, 8, 8])
    quantized = quantize_well(reference, "qdq", op_types_to_quantize=["Conv"], reduce_range=True)
    result = run_repair(reference, quantized, methods=["bias"], target_sqnr=60)
    feeds = make_feeds(reference, 16, seed=3)
    expected, before, after = (run_ort(x, feeds)[0] for x in (reference, quantized, result.model))
    assert np.abs((before - expected).mean((0, 2, 3))).max() > 0.1
    assert np.abs((after - expected).mean((0, 2, 3))).max() < 0.02


def test_widening_gives_activations_sixteen_bits():
    reference = make_imbalanced_cnn()
    quantized = quantize_well(reference, "qdq", per_channel=True)
    result = run_repair(reference, quantized, methods=["widen"])
    assert np.uint16 in [value.dtype for value in read_initializers(result.model).values()]
    assert (result.before.integer_layers, result.after.integer_layers) == (3, 2)
    # A runtime may omit a 16-bit quantizer, and with it the Relu that its range stood for.
    assert (count_operators(quantized, "Relu"), count_operators(result.model, "Relu")) == (0, 1)
    assert measure_unseen_sqnr(reference, result.model) > 24


@pytest.mark.parametrize("blocked_dequantize", [False, True])
def test_widening_gives_weights_eight_bits_within_the_size_limit(blocked_dequantize):
    reference = make_mlp()
    quantized = quantize_model(reference, "weight-only", bits=4, blocked_dequantize=blocked_dequantize)
    unlimited = run_repair(reference, quantized, target_sqnr=35, methods=["widen"])
    assert measure_unseen_sqnr(reference, unlimited.model) > 35
    max_bytes = (quantized.ByteSize() + unlimited.model.ByteSize()) // 2
    limited = run_repair(reference, quantized, target_sqnr=35, max_size=max_bytes / 1e6)
    assert not limited.passed
    assert limited.after.size_bytes == limited.model.ByteSize() <= max_bytes
    assert measure_unseen_sqnr(reference, limited.model) > measure_unseen_sqnr(reference, quantized) + 1


def test_tied_embeddings_are_widened_together_and_stored_once():
    rng = np.random.default_rng(0)
    table = rng.normal(0, 1, (4096, 32)).astype(np.float32)
    scales = np.abs(table).max(1, keepdims=True) / 7
    levels = (np.rint(table / scales) + 8).astype(np.uint8)
    packed = (levels[:, ::2] | levels[:, 1::2] << 4).reshape(4096, 1, 16)

    def build_model(nodes, **constants):
        inputs = [helper.make_tensor_value_info("ids", TensorProto.INT64, ["n", 4])]
        outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 4, 4096])]
        initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph(nodes, "tied", inputs, outputs, initializers)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    reference = build_model(
        [
            helper.make_node("Gather", ["table", "ids"], ["h"]),
            helper.make_node("Transpose", ["table"], ["w"]),
            helper.make_node("MatMul", ["h", "w"], ["y"]),
        ],
        table=table,
    )
    common = {"domain": "com.microsoft", "bits": 4, "block_size": 32}
    quantized = build_model(
        [
            helper.make_node("Reshape", ["packed", "shape"], ["table"]),
            helper.make_node("GatherBlockQuantized", ["table", "ids", "scales"], ["h"], **common),
            helper.make_node("MatMulNBits", ["h", "packed", "scales"], ["y"], K=32, N=4096, **common),
        ],
        packed=packed,
        scales=scales,
        shape=np.int64([4096, 16]),
    )
    samples, unseen = ({"ids": rng.integers(0, 4096, (8, 4))} for _ in range(2))
    result = repair(reference, quantized, samples, target_sqnr=30, threads=1)
    onnx.checker.check_model(result.model, full_check=True)
    assert result.model.ByteSize() < table.size + 3 * scales.nbytes
    expected, actual = (run_ort(model, unseen)[0] for model in (reference, result.model))
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("scheme", "op_types"),
    [("qdq", None), ("qoperator", None), ("qdq", ["Conv", "Concat"])],
    ids=["qdq", "qoperator", "without-sigmoid"],
)
def test_splitting_restores_the_scores_of_a_detector(scheme, op_types):
    builder = FloatModelBuilder(["n", 3, 6, 6])
    boxes = builder.add_conv("boxes", "x", (3, 4))
    builder.constants["boxes_b"] += 600
    scores = builder.add_node("Sigmoid", "scores", builder.add_conv("classes", "x", (3, 5)))
    reference = builder.build_model(builder.add_node("Concat", "join", boxes, scores, axis=1), ["n", 9, 6, 6])
    quantized = quantize_well(reference, scheme, op_types_to_quantize=op_types)
    result = run_repair(reference, quantized)
    feeds = make_feeds(reference, seed=3)
    expected, before, after = (run_ort(x, feeds)[0][:, 4:] for x in (reference, quantized, result.model))
    assert not before.any()
    assert np.abs(after - expected).max() < 0.05
    assert "split" in list_methods(result)
    assert result.after.integer_layers == 2


def test_float_is_limited_to_half_of_the_layers():
    reference = make_cnn()
    quantized = quantize_well(reference, "qoperator")
    result = run_repair(reference, quantized, methods=["float"], target_sqnr=120)
    assert not result.passed
    assert result.after.integer_layers == 2
    assert measure_unseen_sqnr(reference, result.model) > measure_unseen_sqnr(reference, quantized)


def test_weights_get_seven_bits_where_the_target_saturates():
    builder = FloatModelBuilder(["n", 32])
    weights = builder.add_constant("w", np.repeat(builder.rng.choice([-1.0, 1.0], (16, 8)), 2, axis=0))
    reference = builder.build_model(builder.add_node("MatMul", "layer", "x", weights), ["n", 8])
    quantized = quantize_well(reference, "qoperator")
    assert run_repair(reference, quantized).status == "sound"
    result = run_repair(reference, quantized, arithmetic="ort-avx2")
    # Two products of 255 and 64 fit in int16.
    assert np.abs(read_initializers(result.model)["w_quantized"]).max() == 64
    assert measure_unseen_sqnr(reference, result.model) > 24
