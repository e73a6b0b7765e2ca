"""`qrun compare` on small models in the forms that exporters write, each with one known fault."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import qrun
from tests.support.cli_runner import get_cli_error, run_cli
from tests.support.ort_oracle import run_ort

CASES = Path(__file__).parent


def get_model_paths(case):
    return CASES / case / "float.onnx", CASES / case / "model.onnx"


def compare_case(case, *options):
    inputs = CASES / case / "test_data_set_0"
    result = run_cli("compare", *get_model_paths(case), "--inputs", inputs, "--json", *options)
    assert result.status == 0, result.stderr
    return result.json


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("compare_suppressed_detections", "wide"),
        ("compare_clipped_codes", "narrow"),
        ("compare_qonnx", "narrow"),
    ],
)
def test_the_faulty_activation_ranks_first(case, cause, backend):
    result = compare_case(case, "--backend", backend)
    assert (result["quantizers"][0]["float_tensor"], result["quantizers"][0]["cause"]) == ("relu1", cause)
    assert len(result["quantizers"]) == 7
    assert result["matching"]["unmatched"] == []


def test_a_weight_inside_an_if_ranks_first(backend, tmp_path):
    path = tmp_path / "mixed.onnx"
    result = compare_case("compare_merged_decoder", "--backend", backend, "--keep-float", 1, "--write", path)
    first = result["quantizers"][0]
    assert (first["kind"], first["float_tensor"]) == ("weight", "constant_3")
    assert result["repair"]["gain_db"] > 10
    onnx.checker.check_model(path, full_check=True)


def test_class_scores_that_became_zero_fail_the_threshold():
    case = "compare_detector_head"
    inputs = CASES / case / "test_data_set_0"
    run = run_cli("compare", *get_model_paths(case), "--inputs", inputs, "--json", "--min-sqnr", 20)
    feeds = {"x": numpy_helper.to_array(onnx.load_tensor(inputs / "input_0.pb"))}
    (expected,), (actual,) = (run_ort(onnx.load(path), feeds) for path in get_model_paths(case))
    box_sqnr_db = 10 * np.log10(np.sum(expected[:, :4] ** 2) / np.sum((actual - expected)[:, :4] ** 2))
    assert not actual[:, 4:].any()
    assert run.status == 1
    (output,) = run.json["outputs"]
    assert output["sqnr_db"] == 0
    assert output["parts"] == [
        {"axis": 1, "start": 0, "stop": 4, "sqnr_db": pytest.approx(box_sqnr_db, abs=0.2), "all_zero": False},
        {"axis": 1, "start": 4, "stop": 17, "sqnr_db": 0, "all_zero": True},
    ]
    first = run.json["quantizers"][0]
    assert (first["name"], first["cause"]) == ("detections", "channels")
    assert first["channel_ranges"]["maxima"] == pytest.approx(expected.max((0, 2)).tolist(), rel=1e-4)
    assert "channels 4 and above (axis 1) are all zero" in run.json["notes"][0]


def test_a_float16_overflow_is_named_and_no_effect_is_exact(backend, tmp_path):
    result = compare_case("compare_float16_overflow", "--backend", backend, "--html", tmp_path / "page.html")
    assert "first tensor that is not finite is 'residual'" in result["notes"][0]
    assert [finding["effect_db"] for finding in result["quantizers"]] == ["NaN"]
    assert result["culprits"] == 0
    assert '"nan"' not in (tmp_path / "page.html").read_text()


def load_integer_input():
    """Return the stored uint8 input, and its float values."""
    directory = CASES / "compare_integer_input"
    quantized = numpy_helper.to_array(onnx.load_tensor(directory / "test_data_set_0/input_0.pb"))
    constants = {
        x.name: numpy_helper.to_array(x) for x in onnx.load(directory / "model.onnx").graph.initializer
    }
    return quantized, (quantized.astype(np.float32) - constants["constant_2"]) * constants["constant_1"]


def test_an_integer_input_is_dequantized():
    result = compare_case("compare_integer_input")
    quantized, values = load_integer_input()
    float_path, quantized_path = get_model_paths("compare_integer_input")
    (expected,) = run_ort(onnx.load(float_path), {"x": values})
    (actual,) = run_ort(onnx.load(quantized_path), {"x": quantized})
    expected_db = 10 * np.log10(np.sum(expected**2) / np.sum((actual - expected) ** 2))
    assert result["sqnr_db"] == pytest.approx(expected_db, abs=0.1)
    assert "narrow" not in [finding["cause"] for finding in result["quantizers"]]
    assert any("dequantized" in note for note in result["notes"])
    for feed in (quantized, values):
        comparison = qrun.compare(float_path, quantized_path, {"x": feed})
        assert comparison.sqnr_db == pytest.approx(expected_db, abs=0.1)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_quantized_values_of_another_dtype_are_rejected(dtype, tmp_path):
    np.save(tmp_path / "x.npy", load_integer_input()[0].astype(dtype))
    error = get_cli_error("compare", *get_model_paths("compare_integer_input"), "-i", tmp_path / "x.npy")
    assert "quantized values" in error
