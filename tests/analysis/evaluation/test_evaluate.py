"""`qrun eval` on each task, against NumPy."""

import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from qrun.analysis.evaluation import neighbors
from qrun.analysis.evaluation.accumulators import compute_difference_interval
from qrun.analysis.evaluation.evaluate import evaluate
from qrun.errors import InputError
from qrun.report.units import format_percent
from qrun.session import Session
from tests.support.classifiers import CLASS_COUNT, FEATURE_COUNT, save_classification_case, save_classifier
from tests.support.cli_runner import get_cli_error, make_value_info, run_cli, save_model
from tests.support.text_models import (
    CLS_ID,
    SEP_ID,
    VOCABULARY,
    encode_words,
    make_sentence,
    save_lookup_model,
    save_tokenizer,
)

CLASSIFY = ("eval", "coarse.onnx", "--reference", "float.onnx", "-i", "x.npy", "--backend", "numpy")
SCORE_TEXT = ("eval", "noisy.onnx", "--reference", "float.onnx", "--text-file", "text.txt")


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def remove_latencies(document):
    for model in (document["reference"], *document["models"]):
        assert model.pop("latency_ms") > 0
    return document


def save_text_models(output_name, width, length="sequence"):
    """Write float.onnx and noisy.onnx, and return their tables."""
    rng = np.random.default_rng(1)
    table = rng.normal(size=(len(VOCABULARY), width)).astype(np.float32)
    noisy_table = table + rng.normal(0, 0.5, table.shape).astype(np.float32)
    save_lookup_model("float.onnx", table, output_name)
    save_lookup_model("noisy.onnx", noisy_table, output_name, length, np.int32)
    return table.astype(np.float64), noisy_table.astype(np.float64)


@pytest.mark.parametrize("batch_size", ["batch", 1, 4, 7])
def test_classification_equals_numpy(batch_size):
    targets, reference, scores = save_classification_case(Path(), batch_size=batch_size)
    document = run_cli(*CLASSIFY, "float.onnx", "--targets", "y.npy", "--json").json
    model, identical = document["models"]
    predictions = scores.argmax(axis=1)
    flipped = np.flatnonzero(predictions != reference.argmax(axis=1))
    top5 = np.argsort(-scores, axis=1, kind="stable")[:, :5]
    assert document["task"] == "classification"
    assert (model["model"], model["size_bytes"]) == ("coarse.onnx", Path("coarse.onnx").stat().st_size)
    assert model["accuracy"] == np.mean(predictions == targets)
    assert model["top5_accuracy"] == np.mean((top5 == targets[:, None]).any(axis=1))
    assert document["reference"]["accuracy"] == np.mean(reference.argmax(axis=1) == targets)
    assert model["accuracy_difference"] == pytest.approx(model["accuracy"] - identical["accuracy"])
    assert model["top1_agreement"] == (60 - len(flipped)) / 60 < 1
    assert [(sample["index"], sample["prediction"]) for sample in model["flipped_samples"]] == [
        (index, predictions[index]) for index in flipped
    ]
    assert (identical["top1_agreement"], identical["flipped_samples"]) == (1, [])
    assert [model[key] for key in ("perplexity", "kl_divergence", "min_cosine")] == [None] * 3


def test_max_drop_is_a_gate_with_an_inclusive_limit():
    targets, reference, scores = save_classification_case(Path(), 100)
    drop = int(np.sum(reference.argmax(axis=1) == targets) - np.sum(scores.argmax(axis=1) == targets))
    command = (*CLASSIFY, "--targets", "y.npy", "--max-drop")
    assert run_cli(*command, drop / 100).status == run_cli(*command, f"{drop}%").status == 0
    failure = run_cli(*command, f"{drop - 0.5}%")
    assert failure.status == 1
    assert "FAILED" in failure.stdout
    for value in ("1", "nan", "-0.1", "many"):
        assert "fraction below 1" in get_cli_error(*command, value)


def test_nan_scores_fail_the_gate_and_a_nan_reference_is_an_error():
    save_classification_case(Path())
    save_classifier("coarse.onnx", np.full((FEATURE_COUNT, CLASS_COUNT), np.nan))
    result = run_cli(*CLASSIFY, "--max-drop", 0.99, "--json")
    assert (result.status, result.json["models"][0]["non_finite_count"]) == (1, 60)
    assert "gives NaN" in get_cli_error("eval", "float.onnx", "--reference", "coarse.onnx", "-i", "x.npy")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_scores_fail_the_gate_even_without_a_drop(value):
    save_classifier("float.onnx", np.eye(2))
    save_classifier("coarse.onnx", np.array([[value, 0], [0, 1]]))
    np.save("x.npy", np.float32([[2, 1]]))
    np.save("y.npy", [1])  # The reference is wrong too.
    result = run_cli(*CLASSIFY, "--targets", "y.npy", "--max-drop", 0.01)
    assert result.status == 1
    assert "FAILED: coarse.onnx gives NaN or infinite values." in result.stdout


def test_fixed_batch_is_filled_with_different_samples(monkeypatch):
    targets, reference, _ = save_classification_case(Path(), batch_size=16)
    batches = []
    run = Session.run
    monkeypatch.setattr(Session, "run", lambda self, feeds: batches.append(feeds) or run(self, feeds))
    result = evaluate("float.onnx", {"x": np.load("x.npy")}, targets=targets, backend="numpy")
    assert result.models[0].accuracy == np.mean(reference.argmax(axis=1) == targets)
    assert len(batches) == 1 + 4  # The first batch runs twice.


@pytest.mark.parametrize("op_type", ["DynamicQuantizeLinear", "ReduceMax"])
def test_samples_do_not_share_a_batch_with_dynamic_scales(op_type):
    nodes = [helper.make_node("DynamicQuantizeLinear", ["x"], ["codes", "scale", "zero_point"])]
    if op_type == "ReduceMax":
        nodes = [
            helper.make_node("ReduceMax", ["x"], ["scale"], keepdims=0),
            helper.make_node("QuantizeLinear", ["x", "scale"], ["codes"]),
        ]
    nodes.append(helper.make_node("DequantizeLinear", ["codes", "scale"], ["logits"]))
    save_model(
        "model.onnx", nodes, *([make_value_info(name, np.float32, [2, 2])] for name in ("x", "logits"))
    )
    samples = {"x": np.float32([[0, 1], [1e6, 0]])}  # The scale of the second would erase the first.
    assert evaluate("model.onnx", samples, targets=[1, 0], backend="numpy").models[0].accuracy == 1


def test_fixed_batch_of_text_equals_a_dynamic_one():
    save_tokenizer(Path())
    save_text_models("last_hidden_state", 8)
    model = onnx.load("float.onnx")
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.shape.dim[0].dim_value = 3
    onnx.save(model, "fixed.onnx")
    rng = np.random.default_rng(0)
    texts = [make_sentence(rng, word_count) for word_count in (2, 2, 2, 2, 5, 3, 3)]
    result = evaluate("fixed.onnx", text=texts, reference="float.onnx", backend="numpy")
    assert (result.sample_count, result.models[0].min_cosine) == (7, 1)


def test_evaluation_without_ground_truth_is_an_error():
    save_classification_case(Path())
    assert "nothing to measure against" in get_cli_error("eval", "float.onnx", "-i", "x.npy")
    assert "no reference" in get_cli_error("eval", "float.onnx", "-i", "x.npy", "--max-drop", 0.1)


def test_model_with_quantized_io_takes_the_references_samples():
    _, reference, _ = save_classification_case(Path())
    weights = onnx.numpy_helper.to_array(onnx.load("float.onnx").graph.initializer[0])
    nodes = [
        helper.make_node("DequantizeLinear", ["codes", "scale", "zero_point"], ["x"]),
        helper.make_node("MatMul", ["x", "weights"], ["product"]),
        helper.make_node("QuantizeLinear", ["product", "output_scale", "zero_point"], ["y"]),
    ]
    constants = {"scale": np.float32(0.5), "output_scale": np.float32(128), "zero_point": np.uint8(100)}
    inputs = [make_value_info("codes", np.uint8, [1, FEATURE_COUNT])]
    outputs = [make_value_info("y", np.uint8, [1, CLASS_COUNT])]
    save_model("coarse.onnx", nodes, inputs, outputs, {**constants, "weights": weights})
    expected = np.mean(np.rint(reference / 128).argmax(axis=1) == reference.argmax(axis=1))
    assert run_cli(*CLASSIFY, "--json").json["models"][0]["top1_agreement"] == expected < 1


@pytest.mark.parametrize("op_type", ["Sigmoid", "Identity"])
def test_single_score_is_a_binary_classifier(op_type):
    nodes = [helper.make_node(op_type, ["x"], ["y"])]
    save_model("model.onnx", nodes, [make_value_info("x", np.float32, ["n", 1])], ["y"])
    result = evaluate("model.onnx", {"x": np.float32([[-2], [-0.1], [0.1], [3]])}, targets=[0, 0, 1, 0])
    assert result.models[0].accuracy == 0.75


@pytest.mark.parametrize("length", ["sequence", 8])
def test_language_model_equals_numpy(length):
    save_tokenizer(Path(), adds_special_tokens=False)
    table, noisy_table = save_text_models("logits", len(VOCABULARY), length)
    text = "\n".join(make_sentence(np.random.default_rng(seed), 9) for seed in range(5))
    Path("text.txt").write_text(text)
    ids = np.array(encode_words(text))
    positions = np.array([index for index in range(44) if index % 8 != 7])
    log_p, log_q = (
        (x - np.log(np.exp(x).sum(axis=1, keepdims=True)))[ids[positions]] for x in (table, noisy_table)
    )
    document = run_cli(*SCORE_TEXT, "--context", 8, "--backend", "numpy", "--json").json
    (model,) = document["models"]
    perplexities = [np.exp(-x[np.arange(len(x)), ids[positions + 1]].mean()) for x in (log_p, log_q)]
    assert (document["task"], document["token_count"]) == ("language-model", len(positions))
    assert [document["reference"]["perplexity"], model["perplexity"]] == pytest.approx(perplexities, rel=1e-9)
    assert model["quality_drop"] == pytest.approx(perplexities[1] / perplexities[0] - 1)
    assert model["kl_divergence"] == pytest.approx((np.exp(log_p) * (log_p - log_q)).sum(axis=1).mean())
    assert model["top1_agreement"] == np.mean(log_p.argmax(axis=1) == log_q.argmax(axis=1))
    assert (model["accuracy"], model["flipped_samples"]) == (None, None)


@pytest.mark.parametrize(("length", "block_size"), [("sequence", 1000), (12, 8)])
def test_embedding_equals_numpy(length, block_size, monkeypatch):
    monkeypatch.setattr(neighbors, "BLOCK_SIZE", block_size)
    save_tokenizer(Path())
    tables = save_text_models("last_hidden_state", 5, length)
    rng = np.random.default_rng(2)
    lines = [make_sentence(rng, rng.integers(2, 10)) for _ in range(30)]
    Path("text.txt").write_text("\n".join(lines))
    pooled = np.array(
        [[x[[CLS_ID, *encode_words(line), SEP_ID]].mean(axis=0) for line in lines] for x in tables]
    )
    unit = pooled / np.linalg.norm(pooled, axis=2, keepdims=True)
    cosines = (unit[0] * unit[1]).sum(axis=1)
    blocks = np.split(unit, [8, 16] if block_size == 8 else [], axis=1)
    nearest = np.hstack([(x @ x.mT - 9 * np.eye(x.shape[1])).argmax(axis=2) for x in blocks])
    document = run_cli(*SCORE_TEXT, "--backend", "numpy", "--json", "--html", "page.html").json
    (model,) = document["models"]
    assert document["task"] == "embedding"
    assert [model["mean_cosine"], model["min_cosine"]] == pytest.approx([cosines.mean(), cosines.min()])
    assert model["min_cosine_index"] == cosines.argmin()
    assert model["neighbor_agreement"] == np.mean(nearest[0] == nearest[1])
    assert "Mean cosine against size" in Path("page.html").read_text("utf-8")
    result = evaluate("noisy.onnx", text=lines, reference="float.onnx", backend="numpy")
    assert result.models[0].min_cosine == model["min_cosine"]


def test_task_option_overrides_the_inference():
    _, reference, scores = save_classification_case(Path())
    cosines = (reference * scores).sum(axis=1) / np.prod(np.linalg.norm([reference, scores], axis=2), axis=0)
    document = run_cli(*CLASSIFY, "--task", "embedding", "--json").json
    assert document["models"][0]["min_cosine"] == pytest.approx(cosines.min())
    assert "token IDs" in get_cli_error(*CLASSIFY, "--task", "language-model")


def test_python_api_streams_batches():
    targets, _, scores = save_classification_case(Path())
    samples = np.load("x.npy")

    def iterate_batches():
        return ({"x": batch} for batch in np.split(samples, [7, 8, 40]))

    result = evaluate([onnx.load("coarse.onnx")], iterate_batches(), targets=targets)
    assert result.models[0].accuracy == np.mean(scores.argmax(axis=1) == targets)
    for other_targets in (targets[:-1], [*targets, 0]):
        with pytest.raises(InputError, match="one target per sample"):
            evaluate("coarse.onnx", iterate_batches(), targets=other_targets, backend="numpy")


def test_processes_give_identical_results():
    save_classification_case(Path())
    command = (*CLASSIFY, "--targets", "y.npy", "--json")
    assert remove_latencies(run_cli(*command, "--jobs", 2).json) == remove_latencies(run_cli(*command).json)


def test_cluster_gives_identical_results():
    distributed = pytest.importorskip("distributed")
    save_classification_case(Path())
    command = (*CLASSIFY, "--targets", "y.npy", "--json")
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None, "processes": False}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        document = run_cli(*command, "--scheduler", cluster.scheduler_address).json
    assert remove_latencies(document) == remove_latencies(run_cli(*command).json)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_large_file_is_read_row_by_row(save):
    rng = np.random.default_rng(3)
    weights = rng.integers(-9, 9, (8192, 2))
    samples = rng.integers(0, 2, (256, 8192)).astype(">f4")
    path = "x.npy" if save is np.save else "x.npz"
    save(path, samples)
    np.save("y.npy", (samples @ weights).argmax(axis=1))
    command = ("eval", save_classifier("model.onnx", weights), "-i", path, "--targets", "y.npy", "--json")
    assert run_cli(*command).json["models"][0]["accuracy"] == 1
    tracemalloc.start()
    run_cli(*command)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < samples.nbytes / 2
    Path(path).write_bytes(Path(path).read_bytes()[:-40_000])
    assert "truncated" in get_cli_error(*command[:-1])


def test_page_escapes_names_and_overwrites_no_input():
    save_classification_case(Path())
    Path("labels.txt").write_text("".join(f"<b>{name}\n" for name in "abcdefgh"))
    options = ("--targets", "y.npy", "--labels", "labels.txt", "--html")
    run_cli(*CLASSIFY, *options, "page.html")
    page = Path("page.html").read_text("utf-8")
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    for path in ("y.npy", "x.npy", "labels.txt", "float.onnx"):
        assert path in get_cli_error(*CLASSIFY, *options, path)


@pytest.mark.parametrize(
    ("fraction", "expected"),
    [(595 / 597, "99.66%"), (1, "100.00%"), (0, "0.00%"), (0.99999, "99.999%"), (1e-6, "0.0001%")],
)
def test_only_a_perfect_score_prints_as_100_percent(fraction, expected):
    assert format_percent(fraction) == expected


@pytest.mark.parametrize(("gain", "loss", "count"), [(0.002, 0.01, 600), (0.05, 0.1, 100), (0, 0.004, 300)])
def test_confidence_interval_has_its_coverage(gain, loss, count):
    draws = np.random.default_rng(4).multinomial(count, [gain, loss, 1 - gain - loss], 2000)
    low, high = np.transpose([compute_difference_interval(a, b, count) for a, b, _ in draws])
    assert np.mean((low <= gain - loss) & (gain - loss <= high)) > 0.93
    assert np.mean(high - low) < 4 * np.sqrt((gain + loss + 3 / count) / count)
