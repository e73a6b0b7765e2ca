"""Files that commit 3852519 wrote open with the right values in every later version.

Never regenerate or edit `fixtures/format_v1`: a new format gets a new directory. `conv.onnx` and
`dtypes.onnx` were built with `onnx.helper`. The command line of that commit wrote all other files:

    qrun conv.onnx -i X --save one_sample/y.EXTENSION     and --save one_sample/case/
    qrun conv.onnx -i X -X --save two_samples/y.EXTENSION and --save two_samples/case/
    qrun dtypes.onnx -i CAST_INPUT --save dtypes/NAME     with --outputs as in DTYPE_FILES
    qrun vectors conv.onnx -i X --format FORMAT --out vectors/FORMAT    with --layout nhwc for bin and c
    qrun locate conv.onnx -i X --dump DUMP --repro reproducer

X and CAST_INPUT are the arrays below, as .npy files. DUMP holds `x_q`, and `y_q` computed without the bias.
"""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.support.cli_runner import run_cli

FIXTURES = Path(__file__).parent / "fixtures" / "format_v1"
CONV_MODEL = FIXTURES / "conv.onnx"
X = np.float32([-9, 4, 17, 0, 6, -13, 2, 21]).reshape(1, 2, 2, 2) / 4
WEIGHTS = np.int64([[3, -5], [-7, 2], [1, 4]])
BIAS = np.int64([40, -24, 9])
SAVED_NAMES = [
    *(
        f"y.{suffix}"
        for suffix in ("npy", "npz", "safetensors", "pb", "bin", "raw", "json", "csv", "tsv", "txt")
    ),
    "case",
]
CAST_INPUT = [-7, 0, 3, 5]
CAST_OUTPUTS = {
    **dict.fromkeys(("float16", "bfloat16", "float8", "float64", "int4", "int8", "int64"), CAST_INPUT),
    "bool": [True, False, True, True],
    "nonfinite": ["-Infinity", "NaN", "Infinity", -0.0],
}
DTYPE_FILES = {
    "outputs.npz": list(CAST_OUTPUTS),
    "outputs.json": list(CAST_OUTPUTS),
    "case": list(CAST_OUTPUTS),
    "outputs.safetensors": [name for name in CAST_OUTPUTS if name != "int4"],
    "int4.bin": ["int4"],
}


@pytest.fixture(autouse=True)
def write_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.save("negated.npy", -X)


def compute_quantized_output(x, bias=BIAS):
    """Return `y_q` of `conv.onnx`, a 1x1 convolution with scales 1/4 (x), 1/2 (weights) and 1/2 (y)."""
    accumulator = np.einsum("oc,nchw->nohw", WEIGHTS, np.rint(x * 4)) + bias[:, None, None]
    return np.rint(accumulator / 4) + 128


def compute_output(x):
    return (compute_quantized_output(x) - 128) / 2


def list_output_values(document):
    return [sample["outputs"][0]["values"] for sample in document["samples"]]


@pytest.mark.parametrize("name", SAVED_NAMES)
@pytest.mark.parametrize(
    ("directory", "input_names"), [("one_sample", ["x.npy"]), ("two_samples", ["x.npy", "negated.npy"])]
)
def test_saved_outputs_hold_the_expected_values(directory, input_names, name):
    options = ("--expect", FIXTURES / directory / name, "--exact", "--json")
    document = run_cli(CONV_MODEL, "--inputs", *input_names, *options).json
    assert document["passed"] and document["coverage"]["value_count"] == 12 * len(input_names)
    assert list_output_values(document) == [compute_output(np.load(path)).tolist() for path in input_names]
    assert run_cli(CONV_MODEL, "--inputs", *["negated.npy"] * len(input_names), *options).status == 1


@pytest.mark.parametrize(("name", "output_names"), DTYPE_FILES.items())
def test_saved_outputs_keep_every_dtype(name, output_names):
    np.save("cast_input.npy", np.float32(CAST_INPUT))
    options = ("--outputs", *output_names, "--expect", FIXTURES / "dtypes" / name, "--exact", "--json")
    document = run_cli(FIXTURES / "dtypes.onnx", "--inputs", "cast_input.npy", *options).json
    assert document["passed"] and document["coverage"]["compared_outputs"] == output_names
    actual = {output["name"]: output["values"] for output in document["samples"][0]["outputs"]}
    assert actual == {output_name: CAST_OUTPUTS[output_name] for output_name in output_names}


@pytest.mark.parametrize(
    ("directory", "value_count"),
    [("one_sample/case", 12), ("two_samples/case", 24), ("dtypes/case", 36), ("reproducer", 12)],
)
def test_saved_test_directories_verify(directory, value_count):
    result = run_cli("verify", FIXTURES / directory, "--exact")
    assert result.status == 0 and f"  {value_count} values equal" in result.stdout


def test_saved_test_directory_holds_its_model_and_inputs():
    case = FIXTURES / "two_samples" / "case"
    document = run_cli(case / "model.onnx", "--inputs", case, "--json").json
    assert list_output_values(document) == [compute_output(X).tolist(), compute_output(-X).tolist()]


@pytest.mark.parametrize("vector_format", ["npy", "bin", "hex", "c"])
def test_golden_vectors_are_a_dump(vector_format):
    options = ("--inputs", "x.npy", "--dump", FIXTURES / "vectors" / vector_format, "--json")
    document = run_cli("locate", CONV_MODEL, *options).json
    assert (document["agrees"], document["compared"], document["ignored"]) == (True, 3, [])

    model = onnx.load(CONV_MODEL)
    (bias,) = (tensor for tensor in model.graph.initializer if tensor.name == "bias")
    bias.CopyFrom(numpy_helper.from_array(np.int32(BIAS + [0, 400, 0]), "bias"))
    onnx.save(model, "changed.onnx")
    divergence = run_cli("locate", "changed.onnx", *options).json["departures"][0]
    assert (divergence["node"], divergence["errors"]["by_channel"]) == ("conv", [0, 4, 0])


def test_reproducer_holds_the_expected_and_the_device_output():
    case = FIXTURES / "reproducer"
    arguments = (case / "model.onnx", "--inputs", case, "--expect", case / "device_output_0.pb", "--json")
    document = run_cli(*arguments).json
    assert list_output_values(document) == [compute_quantized_output(X).tolist()]
    diff = document["samples"][0]["checks"][0]["diff"]
    device_output = compute_quantized_output(X, bias=0 * BIAS)
    assert diff["differing"] == 12
    assert [mismatch["expected"] for mismatch in diff["worst"]] == [
        device_output[*mismatch["index"]] for mismatch in diff["worst"]
    ]
