"""`compare` measures the values that matter for a model's task."""

import functools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import qrun
from tests.analysis.sensitivity.models import FloatModelBuilder, make_feeds, make_mlp, quantize_model
from tests.support.cli_runner import get_cli_error, run_cli
from tests.support.ort_oracle import run_ort

compare = functools.partial(qrun.compare, backend="numpy")
VOCABULARY_SIZE = 48


def compute_sqnr_db(actual, expected):
    return 10 * np.log10(np.sum(expected.astype(float) ** 2) / np.sum((actual - expected).astype(float) ** 2))


def compute_mean_divergence(logits, reference):
    p, q = (np.exp(x.astype(float)) for x in (reference, logits))
    p, q = (x / x.sum(-1, keepdims=True) for x in (p, q))
    return np.mean(np.sum(p * np.log(p / q), -1))


def make_text_model(output_name="logits"):
    """Return a model without attention. Token 0, the padding, has a large embedding."""
    rng = np.random.default_rng(0)
    shapes = {"table": (VOCABULARY_SIZE, 32), "key_w": (32, 32), "hidden_w": (32, 32)}
    shapes["head_w"] = (32, VOCABULARY_SIZE if output_name == "logits" else 16)
    constants = {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    constants["table"][0] *= 10
    constants["key_w"][::16] *= 50
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["embedded"]),
        helper.make_node("MatMul", ["embedded", "key_w"], ["present.0.key"], "key"),
        helper.make_node("MatMul", ["embedded", "hidden_w"], ["hidden"], "hidden"),
        helper.make_node("MatMul", ["hidden", "head_w"], [output_name], "head"),
    ]
    inputs = [
        helper.make_tensor_value_info(name, onnx.TensorProto.INT64, ["batch", "sequence"])
        for name in ("input_ids", "attention_mask")
    ]
    outputs = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", "sequence", size])
        for name, size in ((output_name, shapes["head_w"][1]), ("present.0.key", 32))
    ]
    initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "text", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def make_text_samples():
    """Return samples of different lengths, and the same tokens as one padded batch."""
    lengths = np.array([3, 9, 5, 12])
    mask = (np.arange(20) < lengths[:, None]).astype(np.int64)
    ids = np.random.default_rng(1).integers(1, VOCABULARY_SIZE, mask.shape) * mask
    padded = {"input_ids": ids, "attention_mask": mask}
    return [{k: x[None, i, :n] for k, x in padded.items()} for i, n in enumerate(lengths)], padded


def test_a_language_model_is_ranked_by_the_kl_divergence_of_its_logits(backend):
    model = make_text_model()
    quantized = quantize_model(model, "weight-only", bits=4)
    samples, padded = make_text_samples()
    valid = padded["attention_mask"] == 1
    result = qrun.compare(model, quantized, samples, keep_float=1, backend=backend)
    expected, actual, mixed = (run_ort(m, padded)[0][valid] for m in (model, quantized, result.repair.model))
    assert result.kl_divergence == pytest.approx(compute_mean_divergence(actual, expected), rel=1e-3)
    assert result.repair.kl_divergence == pytest.approx(compute_mean_divergence(mixed, expected), rel=1e-3)
    assert [output.name for output in result.outputs] == ["logits"]
    assert result.outputs[0].top1_agreement == pytest.approx(np.mean(actual.argmax(1) == expected.argmax(1)))
    _, second, last = result.quantizers
    assert second.kl_divergence == pytest.approx(result.repair.kl_divergence, rel=1e-3)
    assert (last.name, last.kl_divergence) == ("key", 0)
    assert result.notes == []


def test_outputs_selects_what_is_measured(tmp_path):
    model = make_text_model()
    paths = tmp_path / "float.onnx", tmp_path / "int4.onnx"
    onnx.save(model, paths[0])
    onnx.save(quantize_model(model, "weight-only", bits=4), paths[1])
    np.savez(tmp_path / "x.npz", **make_text_samples()[1])
    command = "compare", *paths, "-i", tmp_path / "x.npz", "--backend", "numpy"
    assert "KL divergence in nats" in run_cli(*command, "--html", tmp_path / "page.html").stdout
    result = run_cli(*command, "--outputs", "present.0.key", "--json").json
    assert [output["name"] for output in result["outputs"]] == ["present.0.key"]
    assert (result["kl_divergence"], result["quantizers"][0]["name"]) == (None, "key")
    assert "'hidden' is not an output" in get_cli_error(*command, "--outputs", "hidden")


def test_padded_positions_do_not_count():
    model = make_text_model("last_hidden_state")
    samples, padded = make_text_samples()
    quantized = quantize_model(model, "qdq", samples[3], op_types_to_quantize=["MatMul"])
    valid = padded["attention_mask"] == 1
    (expected, _), (actual, _) = (run_ort(m, padded) for m in (model, quantized))
    with_padding, without_padding = (compare(model, quantized, feeds) for feeds in (padded, samples))
    expected_db = compute_sqnr_db(actual[valid], expected[valid])
    assert compute_sqnr_db(actual, expected) < expected_db - 5
    assert with_padding.outputs[0].sqnr_db == pytest.approx(expected_db, abs=0.1)
    for field in ("effect_db", "own_sqnr_db", "accumulated_sqnr_db", "clipped", "cause"):
        assert [getattr(f, field) for f in with_padding.quantizers] == pytest.approx(
            [getattr(f, field) for f in without_padding.quantizers]
        )


def make_concatenating_model(box_gain):
    """Return a model whose output is [n, anchors, 2 coordinates and 6 scores], from two feature maps."""
    builder = FloatModelBuilder(["n", 32])
    rows = []
    for level in "ab":
        boxes = builder.add_dense(f"box_{level}", "x", 32, 2)
        boxes = builder.add_node("Mul", f"gain_{level}", boxes, builder.add_constant(level, [box_gain]))
        row = builder.add_node(
            "Concat", f"row_{level}", boxes, builder.add_dense(f"score_{level}", "x", 32, 6), axis=1
        )
        rows.append(
            builder.add_node("Unsqueeze", f"anchor_{level}", row, builder.add_constant(level * 2, [2]))
        )
    joined = builder.add_node("Concat", "anchors", *rows, axis=2)
    return builder.build_model(builder.add_node("Transpose", "last", joined, perm=[0, 2, 1]), ["n", 2, 8])


@pytest.mark.parametrize(("box_gain", "ranges"), [(50.0, [(0, 2), (2, 8)]), (2.0, [])])
def test_only_parts_of_very_different_magnitude_are_measured_separately(box_gain, ranges):
    model = make_concatenating_model(box_gain)
    quantized = quantize_model(model, "qdq")
    feeds = make_feeds(model)
    (expected,), (actual,) = (run_ort(m, feeds) for m in (model, quantized))
    (output,) = compare(model, quantized, feeds, arithmetic="literal").outputs
    assert [(part.axis, part.start, part.stop) for part in output.parts] == [(2, *each) for each in ranges]
    sqnrs_db = [compute_sqnr_db(actual[..., a:b], expected[..., a:b]) for a, b in ranges or [(0, 8)]]
    assert output.sqnr_db == pytest.approx(min(sqnrs_db), abs=0.2)


def test_effects_are_measured_before_top_k_unless_the_quantizer_follows_it():
    builder = FloatModelBuilder(["n", 32])
    scores = builder.add_dense("head", "x", 32, 64)
    builder.nodes.append(
        helper.make_node("TopK", [scores, builder.add_constant("k", [8])], ["top", "indices"])
    )
    features = builder.add_dense("features", "x", 32, 64)
    selected = builder.add_node("GatherElements", "selected", features, "indices", axis=1)
    model = builder.build_model(builder.add_node("Sigmoid", "last", selected), ["n", 8])
    feeds = make_feeds(model, 64)
    result = compare(model, quantize_model(model, "qdq", feeds), feeds, keep_float=2)
    effects = {finding.name: finding.effect_db for finding in result.quantizers}
    assert result.sqnr_db < 25  # Some indices differ.
    assert min(effects.values()) > 30
    assert effects["last_out"] < 70
    assert "'head_add_out'" in result.notes[0]


def test_the_verdict_gives_the_sum_of_the_shares_in_the_table():
    builder = FloatModelBuilder(["n", 32])
    branches = [builder.add_dense(f"branch{index}", "x", 32, 32) for index in range(12)]
    for index in range(4):
        builder.constants[f"branch{index}_w"] *= 2.2
    model = builder.build_model(builder.add_node("Sum", "sum", *branches), ["n", 32])
    result = compare(model, quantize_model(model, "weight-only", bits=4), make_feeds(model))
    assert result.culprits in (4, 5)
    share = sum(finding.share for finding in result.quantizers[: result.culprits])
    assert f"first {result.culprits} quantizers cause about {share:.0%}" in result.verdict


def test_top_0_measures_the_outputs_and_skips_the_ranking(tmp_path):
    model = make_mlp()
    paths = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    onnx.save(model, paths[0])
    onnx.save(quantize_model(model, "qdq"), paths[1])
    command = "compare", *paths, "--random", "--backend", "numpy", "--json"
    ranked, unranked = run_cli(*command).json, run_cli(*command, "--top", 0).json
    assert (unranked["quantizers"], unranked["swept_samples"]) == ([], 0)
    assert unranked["outputs"] == ranked["outputs"]
    assert run_cli(*command, "--top", 0, "--keep-float", 1).json["repair"]["ranks"] == [1]
