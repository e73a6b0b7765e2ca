"""`qrun vectors` and `qrun locate` on small models in the forms that exporters write."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx import numpy_helper

from qrun.cli import main

CASES = Path(__file__).parent


def run_case(command, case, *options):
    inputs = CASES / case / "test_data_set_0/input_0.pb"
    return main([command, str(CASES / case / "model.onnx"), "--inputs", str(inputs), *map(str, options)])


@pytest.mark.parametrize("arithmetic", ["exact", "literal"])
def test_a_span_is_in_execution_order(arithmetic, capsys):
    dump = CASES / "locate_span_order/dump"
    assert run_case("locate", "locate_span_order", "--dump", dump, "--json", "--arithmetic", arithmetic) == 1
    result = json.loads(capsys.readouterr().out)
    assert result["node"] == "conv2"
    assert [name for name in result["departures"][0]["span"] if "conv" in name] == ["conv0", "conv1", "conv2"]


def test_a_float_bias_rounded_to_int32(capsys):
    case = "locate_rounded_float_bias"
    assert run_case("locate", case, "--dump", CASES / case / "dump", "--json") == 1
    result = json.loads(capsys.readouterr().out)
    assert (result["node"], result["cause"]) == ("conv0", "float bias rounded to the accumulator's scale")


@pytest.mark.parametrize(
    ("case", "node", "dtype"),
    [("vectors_transposed_weights", "linear", np.int32), ("vectors_int16_activations", "conv0", np.int64)],
)
def test_a_layer_is_exported_with_its_accumulator(case, node, dtype, tmp_path):
    output_directory = tmp_path / "vectors"
    assert run_case("vectors", case, "--out", output_directory) == 0
    (layer,) = json.loads((output_directory / "manifest.json").read_text())["layers"]
    tensors = {key: np.load(output_directory / file) for key, file in layer["files"].items()}
    assert (layer["node"], tensors["accumulator"].dtype) == (node, dtype)
    expected = numpy_helper.to_array(onnx.load_tensor(CASES / case / "test_data_set_0/output_0.pb"))
    channel_shape = (-1, 1, 1) if layer["op_type"] == "Conv" else (-1,)
    scale = tensors["input_scale"] * tensors["weight_scale"].reshape(channel_shape)
    actual = tensors["accumulator"] * scale
    tolerance = 1e-5 * np.abs(expected).max()
    if "output_scale" in tensors:
        limits = np.iinfo(tensors["output"].dtype)
        bounds = np.array([tensors.get("output_min", limits.min), tensors.get("output_max", limits.max)], int)
        actual = actual.clip(*(bounds - tensors["output_zero_point"]) * tensors["output_scale"])
        tolerance = 1.5 * tensors["output_scale"].item()
    assert_allclose(actual, expected, rtol=0, atol=tolerance)
    assert run_case("locate", case, "--dump", output_directory) == 0
