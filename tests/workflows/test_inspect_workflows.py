"""`qrun inspect` and `qrun profile` on small models in the forms that exporters write."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from qrun.cli import main

CASES = Path(__file__).parent
PROFILE_OPTIONS = ("--backend", "numpy", "--repeats", "1")
INPUT_QUANTIZER = """q = QuantizeLinear(x, scale, zero)
    a = DequantizeLinear(q, scale, zero)"""


def run_json(capsys, command, path):
    assert main([command, str(path), "--json", *(PROFILE_OPTIONS if command == "profile" else ())]) == 0
    return json.loads(capsys.readouterr().out)


def save_model(directory, body, **overrides):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> g (float[1,2,4,4] x) => (float[?,?,?,?] y) {{ {body} }}'
    )
    constants = {
        "scale": np.float32(0.5),
        "zero": np.uint8(0),
        "w": np.ones((2, 2, 3, 3), np.int8),
        "w_scale": np.float32(0.25),
        **overrides,
    }
    model.graph.initializer.extend(numpy_helper.from_array(np.array(v), k) for k, v in constants.items())
    onnx.save(model, directory / "model.onnx")
    return directory / "model.onnx"


def test_a_float_bias_keeps_integer_sums(capsys):
    report = run_json(capsys, "inspect", CASES / "integer_float_bias/model.onnx")
    assert {layer["sums"] for layer in report["quantization"]["layers"]} == {"integer"}
    assert report["float_layers"] == []


def test_macs_and_packed_weights_of_a_transposed_convolution(tmp_path, capsys):
    body = f"""{INPUT_QUANTIZER} c = Clip(w, low, high)
    b = DequantizeLinear(c, w_scale, w_zero) y = ConvTranspose(a, b)"""
    path = save_model(tmp_path, body, low=np.int8(-8), high=np.int8(7), w_zero=np.int8(0))
    (row,) = (row for row in run_json(capsys, "profile", path)["nodes"] if row["op_type"] == "ConvTranspose")
    assert (row["runs_as"], row["macs"]) == ("QLinearConvTranspose", 32 * 18)
    assert row["weight_bytes"] == 36 // 2 + 2 * (4 + 1)
    (layer,) = run_json(capsys, "inspect", path)["quantization"]["layers"]
    assert (layer["activations"], layer["weights"], layer["sums"]) == ("uint8", "4-bit", "integer")


@pytest.mark.parametrize("command", ["inspect", "profile"])
def test_a_weight_only_layer_has_a_reason(command, tmp_path, capsys):
    path = save_model(tmp_path, "b = DequantizeLinear(w, w_scale) y = Conv(x, b)")
    (layer,) = run_json(capsys, command, path)["float_layers"]
    assert layer["reason"] == "its input is not quantized"
    options = (*PROFILE_OPTIONS, "--html", str(tmp_path / "page.html")) if command == "profile" else ()
    assert main([command, str(path), *options]) == 0
    assert layer["remedy"] in capsys.readouterr().out
    assert not options or layer["remedy"] in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("command", ["inspect", "profile"])
def test_a_float_model_has_no_findings(command, tmp_path, capsys):
    path = save_model(tmp_path, "y = Conv(x, w)", w=np.ones((2, 2, 3, 3), np.float32))
    assert run_json(capsys, command, path)["float_layers"] == []


def test_a_layer_in_a_subgraph_reads_outer_quantizers(tmp_path, capsys):
    body = f"""{INPUT_QUANTIZER} b = DequantizeLinear(w, w_scale)
    y = If(flag) <then_branch = t () => (float[?,?,?,?] u) {{ u = Conv(a, b) }},
                  else_branch = e () => (float[?,?,?,?] v) {{ v = Conv(x, b) }}>"""
    report = run_json(capsys, "inspect", save_model(tmp_path, body, flag=True))
    assert sorted(layer["sums"] for layer in report["quantization"]["layers"]) == ["float", "integer"]
    assert len(report["float_layers"]) == 1


@pytest.mark.parametrize(
    ("w_scale", "bias_scale", "expected"),
    [
        (0.25, 0.125, []),
        (0.25, 0.25, ["bias-scale"]),
        (0, 1, ["degenerate-scale"]),
        (0.25, 1e-40, ["degenerate-scale", "bias-scale"]),
    ],
)
def test_scale_hazards(w_scale, bias_scale, expected, tmp_path, capsys):
    body = f"""{INPUT_QUANTIZER} b = DequantizeLinear(w, w_scale)
    c = DequantizeLinear(bias, s) y = Conv(a, b, c)"""
    path = save_model(
        tmp_path, body, w_scale=np.float32(w_scale), s=np.float32(bias_scale), bias=np.ones(2, np.int32)
    )
    assert [hazard["kind"] for hazard in run_json(capsys, "inspect", path)["hazards"]] == expected
    assert main(["inspect", str(path)]) == 0
    assert capsys.readouterr().out.count("Hazard:") == len(expected)


def test_dynamic_quantization_depends_on_the_batch(tmp_path, capsys):
    path = save_model(tmp_path, "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)")
    assert [hazard["kind"] for hazard in run_json(capsys, "inspect", path)["hazards"]] == ["batch-dependence"]
