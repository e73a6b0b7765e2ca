"""`qrun repair` writes a faithful file, reports it, and rejects bad input."""

import html

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime.quantization import quantize_dynamic

from qrun.analysis.repair.repair import repair
from qrun.errors import InputError
from tests.analysis.repair.models import make_imbalanced_cnn, measure_unseen_sqnr, run_repair
from tests.analysis.sensitivity.models import (
    FloatModelBuilder,
    copy_model,
    make_cnn,
    make_feeds,
    make_mlp,
    measure_ort_sqnr,
    quantize_model,
    read_initializers,
    rename_all,
    scale_initializer,
)
from tests.decoding.decoder_models import make_decoder
from tests.support.cli_runner import SAMPLES, get_cli_error, run_cli
from tests.support.ort_oracle import run_ort
from tests.support.text_models import save_tokenizer

COMMAND = "repair", "float.onnx", "int8.onnx", "--inputs", "x.npy", "--threads", 1


@pytest.fixture(scope="module")
def broken_pair():
    reference = make_imbalanced_cnn()
    return reference, quantize_model(reference, "qdq", make_feeds(reference, 64), per_channel=True)


@pytest.fixture
def saved_pair(broken_pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(broken_pair[0], "float.onnx")
    onnx.save(broken_pair[1], "int8.onnx")
    np.save("x.npy", make_feeds(broken_pair[0], 16, seed=2)["x"])
    return broken_pair


def test_report_describes_the_written_model(saved_pair, tmp_path):
    reference, quantized = saved_pair
    result = run_cli(*COMMAND, "--output", "fixed.onnx", "--json")
    document = result.json
    assert (result.status, document["status"], document["written"]) == (0, "repaired", "fixed.onnx")
    assert (document["search_samples"], document["reserved_samples"]) == (12, 4)
    reserved = {"x": np.load("x.npy")[[1, 4, 11, 14]]}
    for key, name in (("before", "int8.onnx"), ("after", "fixed.onnx")):
        assert document[key]["size_bytes"] == (tmp_path / name).stat().st_size
        expected = measure_ort_sqnr(reference, onnx.load(name), reserved)
        assert document[key]["sqnr_db"] == pytest.approx(expected, abs=0.3)


def test_backend_and_threads_do_not_change_the_file(saved_pair, tmp_path):
    run_cli(*COMMAND, "--output", "native.onnx", "--target-sqnr", 40)
    run_cli(*COMMAND[:-1], 2, "--output", "numpy.onnx", "--target-sqnr", 40, "--backend", "numpy")
    assert (tmp_path / "native.onnx").read_bytes() == (tmp_path / "numpy.onnx").read_bytes()
    assert (tmp_path / "native.onnx").read_bytes() != (tmp_path / "int8.onnx").read_bytes()


def test_missed_target_writes_the_best_model_and_exits_with_1(saved_pair):
    reference, quantized = saved_pair
    result = run_cli(*COMMAND, "-o", "fixed.onnx", "--target-sqnr", 90, "--methods", "fold,bias")
    assert result.status == 1
    assert "The target of 90 dB is missed." in result.stdout
    assert measure_unseen_sqnr(reference, onnx.load("fixed.onnx")) > 24


def test_sound_model_is_copied_unchanged(tmp_path):
    model = SAMPLES / "cnn" / "model.onnx"
    arguments = SAMPLES / "cnn_float.onnx", model, "--inputs", SAMPLES / "cnn" / "x.npy"
    result = run_cli("repair", *arguments, "-o", tmp_path / "out.onnx", "--html", tmp_path / "page.html")
    assert result.status == 0
    assert "The model is sound, so it is left unchanged." in result.stdout
    assert (tmp_path / "out.onnx").read_bytes() == model.read_bytes()


def test_change_that_is_worse_on_the_reserved_samples_is_discarded():
    reference = make_cnn()
    feeds = make_feeds(reference, 16)
    quantized = quantize_model(reference, "qdq", {"x": 30 * feeds["x"]})
    feeds["x"][[1, 4, 11, 14]] *= 30  # The ranges fit only the samples that will be reserved.
    result = repair(reference, quantized, feeds, methods=["recalibrate"], threads=1)
    assert (result.status, result.changes) == ("not_improved", [])
    assert "reserved samples" in result.notes[-1]
    assert result.model == quantized


def test_metadata_and_external_data_are_kept(tmp_path):
    reference = make_mlp()
    quantized = scale_initializer(quantize_model(reference, "qdq"), "dense1_w_scale", 3)
    helper.set_model_props(quantized, {"labels": "a,b"})
    quantized.doc_string = "An MLP."
    onnx.save(copy_model(quantized), tmp_path / "in.onnx", save_as_external_data=True, location="x.onnx.data")
    result = repair(reference, tmp_path / "in.onnx", make_feeds(reference, 16), threads=1)
    with pytest.raises(InputError, match="would overwrite an input"):
        result.save(tmp_path / "x.onnx")
    result.save(tmp_path / "out.onnx")
    files = sorted(tmp_path.iterdir())
    assert [file.name for file in files] == ["in.onnx", "out.onnx", "out.onnx.data", "x.onnx.data"]
    assert sum(file.stat().st_size for file in files[1:3]) <= result.after.size_bytes
    written = onnx.load(tmp_path / "out.onnx")
    assert (written.metadata_props, written.doc_string) == (quantized.metadata_props, "An MLP.")
    assert measure_unseen_sqnr(reference, written) > measure_unseen_sqnr(reference, quantized) + 10


def test_integer_inputs_and_outputs_are_kept(broken_pair):
    reference, quantized = broken_pair
    model = copy_model(quantized)
    first = next(node for node in model.graph.node if node.input[0] == "x")
    last = next(node for node in model.graph.node if node.output[0] == "head_out")
    constants = read_initializers(model)
    x_scale, x_zero_point, y_scale, y_zero_point = map(constants.get, (*first.input[1:], *last.input[1:]))
    for info, name in ((model.graph.input[0], first.output[0]), (model.graph.output[0], last.input[0])):
        info.name = name
        info.type.tensor_type.elem_type = TensorProto.UINT8
    model.graph.node.remove(first)
    model.graph.node.remove(last)
    result = run_repair(reference, model)
    feeds = make_feeds(reference, seed=3)
    x = np.clip(np.rint(feeds["x"] / x_scale) + x_zero_point, 0, 255).astype(np.uint8)
    (y,) = run_ort(result.model, {model.graph.input[0].name: x})
    (expected,) = run_ort(reference, feeds)
    error = (y.astype(np.float32) - y_zero_point) * y_scale - expected
    assert np.linalg.norm(error) < 0.07 * np.linalg.norm(expected)


def test_page_escapes_names_and_draws_each_step(saved_pair, tmp_path):
    onnx.save(rename_all(saved_pair[0], "<script>[b]{}")[0], "float.onnx")
    document = run_cli(*COMMAND, "-o", "fixed.onnx", "--html", "page.html", "--json").json
    page = (tmp_path / "page.html").read_text()
    assert page.count("<script>") == 1
    assert all(html.escape(change["name"]) in page for change in document["changes"])
    assert page.count("<circle") == 2 * len(document["steps"]) >= 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "int8.onnx"], "would overwrite an input"),
        (["-o", "x.npy"], "would overwrite an input"),
        (["-o", "out.onnx", "--html", "float.onnx"], "would overwrite an input"),
        (["-o", "out.onnx", "--html", "out.onnx"], "both write"),
        (["-o", "."], "is a directory"),
        (["-o", "out.onnx", "--html", "x.npy/page.html"], "x.npy is not a directory"),
        (["-o", "out.onnx", "--methods", "fold", "prune"], "no method 'prune'"),
        (["-o", "out.onnx", "--target-sqnr", "nan"], "target SQNR is nan"),
        (["-o", "out.onnx", "--max-size", "0"], "size limit is 0"),
        (["-o", "out.onnx", "--max-size", "0.001"], "already has"),
    ],
)
def test_bad_arguments_change_no_file(saved_pair, tmp_path, arguments, message):
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in get_cli_error(*COMMAND, *arguments)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents


def test_model_without_quantizers_is_rejected(saved_pair):
    assert "no quantizers" in get_cli_error(
        "repair", "float.onnx", "float.onnx", "-i", "x.npy", "-o", "o.onnx"
    )


def test_ort_can_optimize_int8_quantizers_next_to_data_movement():
    import onnxruntime

    builder = FloatModelBuilder(["n", 4, 4, 4])
    x = builder.add_node("Transpose", "turn", builder.add_node("Tanh", "tanh", "x"), perm=[0, 2, 3, 1])
    y = builder.add_conv("layer", builder.add_node("Transpose", "turn_again", x, perm=[0, 2, 3, 1]), (4, 4))
    rows = builder.add_node("Reshape", "rows", y, builder.add_constant("shape", [0, 4, 16]))
    y = builder.add_node("Sigmoid", "scores", builder.add_node("Transpose", "columns", rows, perm=[0, 2, 1]))
    reference = builder.build_model(y, ["n", 16, 4], opset=21)
    quantized = quantize_model(reference, "qdq", activations="QInt8", op_types_to_quantize=["Conv"])
    result = run_repair(reference, scale_initializer(quantized, "layer_w_scale", 3))
    feeds = make_feeds(reference, seed=3)
    (actual,) = onnxruntime.InferenceSession(result.model.SerializeToString()).run(None, feeds)
    (expected,) = run_ort(reference, feeds)
    assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize("sample_index", [0, 1], ids=["searched", "reserved"])
def test_sample_with_nan_is_rejected(saved_pair, tmp_path, sample_index):
    samples = np.load("x.npy")
    samples[sample_index] = np.nan
    np.save("x.npy", samples)
    assert "'x' holds NaN" in get_cli_error(*COMMAND, "-o", "out.onnx", "--backend", "numpy")
    assert not (tmp_path / "out.onnx").exists()


def test_one_sample_does_not_verify_a_target(saved_pair, tmp_path):
    np.save("x.npy", np.load("x.npy")[:1])
    result = run_cli(*COMMAND, "-o", "out.onnx", "--target-sqnr", 25, "--backend", "numpy")
    assert result.status == 1
    assert "The target of 25 dB is not verified" in result.stdout
    assert (tmp_path / "out.onnx").exists()


def test_tokenizer_beside_the_quantized_model_is_found(tmp_path):
    paths = tmp_path / "float" / "model.onnx", tmp_path / "int8" / "model.onnx"
    save_tokenizer(paths[1].parent)
    paths[0].parent.mkdir()
    reference = make_decoder("no_cache")
    onnx.save(reference, paths[0])
    quantize_dynamic(paths[0], paths[1], op_types_to_quantize=["MatMul"])
    options = "--text", "w1 w2 w3 w4 w5 w6", "--backend", "numpy", "--json"
    assert run_cli("repair", *paths, *options, "-o", tmp_path / "out.onnx").json["sample_unit"] == "token"
