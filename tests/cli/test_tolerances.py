"""Tolerances in LSB and thresholds for `verify` and `--expect`, and `verify` on `.npz` data."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.support.cli_runner import SAMPLES, get_cli_error, run_cli
from tests.support.model_builder import ModelBuilder

SCORES = np.float32([[4, 3, 2, 1, 0], [0, 1, 7, 7, 2]])


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check_both_commands(builder, output, expected, *options):
    """Return the exit status, which `verify` and `--expect` must agree on, and the first check."""
    onnx.save(builder.build_model(output), "model.onnx")
    np.savez("inputs.npz", **builder.feeds)
    np.savez("outputs.npz", **{output: expected})
    options = (*options, "--backend", "numpy")
    run = run_cli("model.onnx", "--inputs", "inputs.npz", "--expect", "outputs.npz", "--json", *options)
    assert run_cli("verify", "model.onnx", "inputs.npz", "outputs.npz", *options).status == run.status
    return run.status, run.json["samples"][0]["checks"][0]


def check_identity(actual, expected, *options):
    builder = ModelBuilder()
    return check_both_commands(
        builder, builder.add_node("Identity", builder.add_feed(actual)), expected, *options
    )


@pytest.mark.parametrize("form", ["uint8", "uint16", "per channel", "reshaped", "qonnx"])
@pytest.mark.parametrize(("error_lsb", "steps", "status"), [(1, 0, 1), (1, 1, 0), (2, 1, 1), (-2, 2, 0)])
def test_steps_apply_to_dequantized_outputs(form, error_lsb, steps, status):
    builder = ModelBuilder()
    quantized = np.array([[60000, 7]], np.uint16) if form == "uint16" else np.uint8([[100, 7]])
    scale = np.float32([0.3, 0.001]) if form == "per channel" else np.float32(0.3)
    if form == "qonnx":
        x = builder.add_feed(quantized * scale)
        y = builder.add_node(
            "Quant", x, scale, *np.float32([0, 8]), domain="qonnx.custom_op.general", signed=1, narrow=0
        )
    else:
        y = builder.add_node("DequantizeLinear", builder.add_feed(quantized), scale)
    if form == "reshaped":
        y = builder.add_node("Flatten", y)
    expected = np.float32(quantized + np.array([error_lsb, 0])) * scale
    options = ("--steps", steps) if steps else ("--exact",)
    assert check_both_commands(builder, y, expected, *options)[0] == status


def test_steps_do_not_apply_to_other_floats():
    assert check_identity(SCORES, SCORES + 1, "--steps", 1)[0] == 1


def test_sqnr_and_cosine_thresholds():
    actual = np.float32([3, 4, 0.5])
    expected = np.float32([3, 4, 0])  # The SQNR is 20 dB, and the cosine 0.99504.
    for options, status in (
        (("--min-sqnr", 19.9), 0),
        (("--min-sqnr", 20.1), 1),
        (("--min-cosine", 0.995), 0),
        (("--min-cosine", 0.9951), 1),
        (("--min-sqnr", 20.1, "--min-cosine", 0.9), 1),
    ):
        assert check_identity(actual, expected, *options)[0] == status


def test_the_sqnr_of_a_quantized_output_excludes_its_zero_point():
    builder = ModelBuilder()
    y = builder.add_node("QuantizeLinear", builder.add_feed(np.float32([3, 5])), np.float32(1), np.uint8(200))
    status, check = check_both_commands(builder, y, np.uint8([203, 204]), "--min-sqnr", 20)
    assert (status, check["thresholds"][0]["value"]) == (1, pytest.approx(10 * np.log10(25)))


@pytest.mark.parametrize(
    ("actual", "top_k", "status"),
    [
        ([[9, 0, 0, 0, 0], [0, 0, 0, 9, 0]], 1, 0),
        ([[8, 9, 0, 0, 0], [0, 0, 8, 9, 0]], 1, 1),
        ([[8, 9, 0, 0, 0], [0, 0, 8, 9, 0]], 2, 0),
        ([[0, 9, 0, 0, 0], [0, 0, 8, 9, 9]], 2, 1),
        ([[0, 0, 0, 0, 0], [0, 0, 0, 0, 0]], 1, 1),
        ([[9, 0, 0, 0, 0], [0, 0, 0, 9, 0]], 5, 1),
    ],
)
def test_top_k_agreement(actual, top_k, status):
    assert check_identity(np.float32(actual), SCORES, "--top-k", top_k)[0] == status


@pytest.mark.parametrize("option", [("--min-sqnr", 1), ("--min-cosine", 0.5), ("--top-k", 1)])
def test_thresholds_excuse_neither_nan_nor_labels(option):
    assert check_identity(np.float32([9, 2, np.nan]), np.float32([9, 2, 1]), *option)[0] == 1
    assert check_identity(np.int64([900, 5]), np.int64([901, 5]), *option)[0] == 1


def test_invalid_thresholds():
    assert "replace --exact" in get_cli_error("verify", SAMPLES, "--min-sqnr", 3, "--steps", 1)
    assert "--min-cosine is 99" in get_cli_error("verify", SAMPLES, "--min-cosine", 99)
    assert "--min-sqnr is nan" in get_cli_error("verify", SAMPLES, "--min-sqnr", "nan")


def test_the_closest_arithmetic_is_named_without_a_match():
    command = (SAMPLES / "cnn/model.onnx", "--inputs", SAMPLES / "cnn/x.npy", "--backend", "numpy")
    run_cli(*command, "--arithmetic", "ort-avx2", "--save", "y.npy")
    np.save("y.npy", np.load("y.npy") + np.eye(1, 10, dtype=np.float32) / 100)
    assert "The closest is ort-avx2: 1 of 10 values differ" in run_cli(*command, "--expect", "y.npy").stdout


@pytest.fixture
def cnn_arrays():
    Path("model.onnx").write_bytes((SAMPLES / "cnn/model.onnx").read_bytes())
    paths = (SAMPLES / f"cnn/test_data_set_0/{role}_0.pb" for role in ("input", "output"))
    return [numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]


@pytest.mark.parametrize("layout", ["named", "paired", "stacked"])
def test_verify_finds_npz_files_next_to_the_model(cnn_arrays, layout):
    x, logits = cnn_arrays
    for index, expected in enumerate((logits, logits + 1)):
        if layout == "paired":
            np.savez(f"inputs_{index}", x=x)
            np.savez(f"outputs_{index}", logits=expected)
        else:
            arrays = (
                {"x": x, "logits": expected} if layout == "named" else {"inputs": [x], "outputs": [expected]}
            )
            np.savez(f"data_{index}", **arrays)
        for path in (".", "model.onnx"):
            result = run_cli("verify", path, "--json", "--backend", "numpy")
            assert (result.status, len(result.json["cases"][0]["data_sets"])) == (index, index + 1)


def test_verify_rejects_incomplete_npz_data(cnn_arrays):
    x, logits = cnn_arrays
    for arrays, message in (
        ({"x": x}, "no expected outputs for data.npz"),
        ({"logits": logits}, "no inputs for data.npz"),
        ({"x": x, "logit": logits}, "'logit', which is not a tensor"),
        ({}, "data.npz"),
    ):
        np.savez("data", **arrays)
        assert message in get_cli_error("verify", "model.onnx", "data.npz")
    assert "does not follow a model" in get_cli_error("verify", "data.npz")
