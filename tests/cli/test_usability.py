"""Messages, help, output wildcards and saved test directories, as a new user meets them."""

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.decoding.decoder_models import CACHE_SUFFIXES, make_decoder
from tests.support.cli_runner import SAMPLES, get_cli_error, make_value_info, run_cli, save_model
from tests.support.text_models import save_tokenizer

CNN = (SAMPLES / "cnn/model.onnx", "--inputs", SAMPLES / "cnn/x.npy", "--backend", "numpy")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("word", ["benchmark", "frobnicate", "to-c"])
def test_an_unknown_command_lists_the_commands(word):
    message = get_cli_error(word, "model.onnx")
    assert (
        f"no command or file {word!r}" in message and "verify, profile" in message and "mean" not in message
    )


def test_an_invalid_choice_has_a_plain_message():
    assert "'--backend': 'gpu' is not one of" in get_cli_error(*CNN, "--backend", "gpu")


def test_help_groups_the_shared_options():
    sections = {text.partition(":")[0]: text for text in run_cli("run", "--help").stdout.split("\n\n")}
    for title, option in (
        ("Image", "--mean"),
        ("Input", "--random"),
        ("Tolerance", "--rtol"),
        ("Engine", "--threads"),
    ):
        assert f"  {option}" in sections[f"{title} options"] and option not in sections["Options"]


def test_output_wildcards():
    def list_outputs(pattern):
        return [
            each["name"]
            for each in run_cli(*CNN, "--outputs", pattern, "--json").json["samples"][0]["outputs"]
        ]

    graph = onnx.load(CNN[0]).graph
    activations = {"x"}
    for node in graph.node:
        activations.update(node.output if activations.intersection(node.input) else ())
    assert set(list_outputs("*")) == activations - {"x"}
    assert set(list_outputs("stem*")) == {name for name in activations if name.startswith("stem")}
    assert "no node output matches" in get_cli_error(*CNN, "--outputs", "absent*")


def test_a_non_finite_output_names_its_origin():
    nodes = [
        helper.make_node("Sqrt", ["x"], ["root"], "sqrt"),
        helper.make_node("Neg", ["root"], ["y"], "neg"),
    ]
    save_model("model.onnx", nodes, [make_value_info("x", "float32", [2])], ["y"])
    np.save("x.npy", np.float32([4, -1]))
    result = run_cli("model.onnx", "--inputs", "x.npy", "--backend", "numpy", "--json")
    assert result.json["non_finite_origin"]["node"] == "sqrt" and "'sqrt' (Sqrt)" in result.stderr


def test_a_saved_directory_has_copies_of_the_external_data(tmp_path):
    (tmp_path / "source/data").mkdir(parents=True)
    options = {"save_as_external_data": True, "location": "data/weights", "size_threshold": 64}
    onnx.save(onnx.load(CNN[0]), "source/net.onnx", **options)
    assert run_cli("source/net.onnx", *CNN[1:], "--save", "case/").status == 0
    assert (tmp_path / "case/data/weights").read_bytes() == (tmp_path / "source/data/weights").read_bytes()
    assert run_cli("verify", "case", "--exact", "--backend", "numpy").status == 0


def test_the_text_report_of_a_decoder_lists_its_cache_in_one_line(tmp_path):
    save_tokenizer(tmp_path)
    onnx.save(make_decoder("optimum"), "model.onnx")
    command = "model.onnx", "--text", "w1 w2", "--backend", "numpy"
    report = run_cli(*command).stdout
    assert report.count("output ") == 1 and "output logits" in report
    assert "and 4 KV cache outputs, present.0.key to present.1.value" in report
    assert run_cli(*command, "--outputs", "present*").stdout.count("output present") == 4
    assert "output present.1.key" in run_cli(*command, "--outputs", "logits", "present.1.key").stdout
    document_text = run_cli(*command, "--json").stdout
    assert all(f'"present.{suffix}"' in document_text for suffix in CACHE_SUFFIXES)


def test_compare_suggests_repair_only_for_an_inaccurate_model(tmp_path):
    model = onnx.load(CNN[0])
    scale_name = next(node.input[1] for node in model.graph.node if node.op_type == "QuantizeLinear")
    scale = next(tensor for tensor in model.graph.initializer if tensor.name == scale_name)
    scale.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) / 30, scale_name))
    onnx.save(model, "clipped.onnx")
    for path, is_suggested in (("clipped.onnx", True), (CNN[0], False)):
        report = run_cli("compare", SAMPLES / "cnn_float.onnx", path, *CNN[1:], "--html", "page.html").stdout
        assert ("qrun repair" in report) == is_suggested
        assert ("qrun repair" in (tmp_path / "page.html").read_text(encoding="utf-8")) == is_suggested
