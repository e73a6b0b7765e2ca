"""`--text`, `--text-file` and `--shape`, which every command that runs a model shares."""

import json

import numpy as np
import onnx
import pytest

from tests.decoding.decoder_models import make_decoder
from tests.support.cli_runner import get_cli_error, make_value_info, run_cli, save_identity_model
from tests.support.text_models import (
    CLS_ID,
    PAD_ID,
    SEP_ID,
    VOCABULARY,
    encode_words,
    save_lookup_model,
    save_tokenizer,
)

LONG_TEXT = "w1 w2 w3 w4 w5 w6 w7 w8 w9"


def save_echo_model(directory, length="sequence", extra_inputs=()):
    """Write a model whose outputs y0 to y3 are the IDs, mask, token types and positions."""
    save_tokenizer(directory)
    names = ["input_ids", "attention_mask", "token_type_ids", "position_ids"]
    inputs = [make_value_info(name, np.int32, ["batch", length]) for name in names]
    return save_identity_model(directory / "onnx" / "model.onnx", *inputs, *extra_inputs)


def run_and_load(tmp_path, *arguments):
    """Run a model, and return the outputs of each sample and the standard error."""
    result = run_cli(*arguments, "--backend", "numpy", "--save", tmp_path / "outputs.json")
    assert result.status == 0, result
    outputs = json.loads((tmp_path / "outputs.json").read_text())
    return outputs if isinstance(outputs, list) else [outputs], result.stderr


def test_text_is_neither_padded_nor_truncated_by_the_tokenizer_file(tmp_path):
    (short, long), _ = run_and_load(tmp_path, save_echo_model(tmp_path), "--text", "w0", LONG_TEXT)
    assert short == {"y0": [[CLS_ID, 4, SEP_ID]], "y1": [[1, 1, 1]], "y2": [[0, 0, 0]], "y3": [[0, 1, 2]]}
    assert long["y0"] == [[CLS_ID, *encode_words(LONG_TEXT), SEP_ID]]


@pytest.mark.parametrize(
    ("length", "options"), [(5, []), ("sequence", ["--dim", "seq=5"]), ("n", ["--shape", "input_ids=1x5"])]
)
def test_fixed_length_is_padded_and_masked(tmp_path, length, options):
    (outputs,), _ = run_and_load(tmp_path, save_echo_model(tmp_path, length), "--text", "w0", *options)
    assert outputs["y0"] == [[CLS_ID, 4, SEP_ID, PAD_ID, PAD_ID]]
    assert outputs["y1"] == [[1, 1, 1, 0, 0]]


def test_long_text_is_cut_only_on_request(tmp_path):
    model = save_echo_model(tmp_path, 5)
    assert "has 11 tokens, but the model's limit is 5" in get_cli_error(model, "--text", LONG_TEXT)
    (outputs,), stderr = run_and_load(tmp_path, model, "--text", LONG_TEXT, "--truncate")
    assert outputs["y0"] == [[CLS_ID, 5, 6, 7, SEP_ID]]
    assert "truncated 1 of 1 samples to 5 tokens" in stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_file_has_one_sample_per_line(tmp_path, encoding, newline):
    (tmp_path / "lines.txt").write_text("w0 w1\n\nw2\n \n", encoding, newline=newline)
    outputs, _ = run_and_load(tmp_path, save_echo_model(tmp_path), "--text-file", tmp_path / "lines.txt")
    assert [sample["y0"] for sample in outputs] == [[[CLS_ID, 4, 5, SEP_ID]], [[CLS_ID, 6, SEP_ID]]]


def test_context_cuts_a_language_models_document_into_windows(tmp_path):
    save_tokenizer(tmp_path, adds_special_tokens=False)
    model = save_lookup_model(tmp_path / "model.onnx", np.eye(len(VOCABULARY)), "logits")
    outputs, _ = run_and_load(tmp_path, model, "--text", f"{LONG_TEXT}\nw0", "--context", 4)
    windows = [np.argmax(sample["logits"][0], axis=1).tolist() for sample in outputs]
    assert windows == [[5, 6, 7, 8], [9, 10, 11, 12], [13, 4]]


@pytest.mark.parametrize("form", ["genai", "optimum", "merged"])
def test_decoder_gets_an_empty_cache(tmp_path, form):
    save_tokenizer(tmp_path, adds_special_tokens=False)
    onnx.save(make_decoder(form), tmp_path / "model.onnx")
    (outputs,), _ = run_and_load(tmp_path, tmp_path / "model.onnx", "--text", "w0 w1 w2")
    assert np.shape(outputs["present.0.key"])[2] == 3


def test_other_inputs_come_from_files(tmp_path):
    model = save_echo_model(tmp_path, extra_inputs=[make_value_info("gain", np.float32, [1])])
    np.save(tmp_path / "gain.npy", np.float32([2.5]))
    assert "missing input: 'gain'" in get_cli_error(model, "--text", "w0")
    outputs, _ = run_and_load(tmp_path, model, "--text", "w0", "w1", "--inputs", tmp_path / "gain.npy")
    assert [(sample["y0"][0][1], sample["y4"]) for sample in outputs] == [(4, [2.5]), (5, [2.5])]


def test_tokenizer_is_found_above_a_relative_path(tmp_path, monkeypatch):
    directory = save_echo_model(tmp_path).parent / "results"
    directory.mkdir()
    monkeypatch.chdir(directory)
    (outputs,), _ = run_and_load(tmp_path, "../model.onnx", "--text", "w0")
    assert outputs["y0"] == [[CLS_ID, 4, SEP_ID]]


def test_text_errors_name_the_cause(tmp_path):
    model = save_lookup_model(tmp_path / "a" / "b" / "model.onnx", np.ones((6, 2)), "hidden")
    assert "no tokenizer.json" in get_cli_error(model, "--text", "w0")
    assert "invalid tokenizer" in get_cli_error(model, "--text", "w0", "--tokenizer", __file__)
    save_tokenizer(tmp_path)
    assert "vocabulary size is 6" in get_cli_error(model, "--text", "w9", "--tokenizer", tmp_path)
    assert "there is no text" in get_cli_error(model, "--random", "--tokenizer", tmp_path)
    image_model = save_identity_model(tmp_path / "image.onnx", make_value_info("x", np.float32, [1, 3]))
    assert "no input for token IDs" in get_cli_error(image_model, "--text", "w0")


@pytest.mark.parametrize("declared_shape", [["n", 3, None], None])
def test_shape_sets_the_dynamic_dimensions(tmp_path, declared_shape):
    model = save_identity_model(tmp_path / "model.onnx", make_value_info("x", np.float32, declared_shape))
    (outputs,), _ = run_and_load(tmp_path, model, "--random", "--shape", "x=2x3x5")
    assert np.shape(outputs["y0"]) == (2, 3, 5)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [("x=1x4x1", "but input 'x' is"), ("z=1", "no input 'z'"), ("x=1x3x2", "both 1 and 2"), ("x=a", "'a'")],
)
def test_shape_errors_name_the_cause(tmp_path, shape, cause):
    model = save_identity_model(tmp_path / "model.onnx", make_value_info("x", np.float32, ["n", 3, "n"]))
    assert cause in get_cli_error(model, "--random", "--shape", shape)
