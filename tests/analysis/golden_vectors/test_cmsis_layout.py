"""The layout cmsis-nn, tensor selection, and the list of omitted layers."""

import itertools

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import qrun
from qrun.analysis.golden_vectors.results import TENSOR_KEYS
from tests.support.classifier_builder import build_classifier
from tests.support.cli_runner import ROOT, run_cli
from tests.support.device_simulator import build_dynamically_quantized_network, quantize_multiplier
from tests.support.model_builder import make_single_node_model

SAMPLE = ROOT / "samples/cnn"
EXPORT_SAMPLE = ("vectors", SAMPLE / "model.onnx", "--inputs", SAMPLE / "x.npy", "--out")


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_arguments_are_those_of_the_tflite_model(dtype):
    builder, model, _ = build_classifier(dtype=dtype)
    layers = qrun.vectors(qrun.Session(model, "numpy", arithmetic="tflite"), builder.feeds, layout="cmsis-nn")
    assert [layer.kernel for layer in layers] == [
        *("convolution", "depthwise_convolution", "convolution", "add", "mul", "max_pool", "average_pool"),
        *("convolution", "mean", "fully_connected", "softmax"),
    ]
    for layer, (_, _, inputs, constants, output) in zip(layers, builder.operations, strict=True):
        tensors = layer.tensors
        assert tensors.keys() <= set(TENSOR_KEYS)
        assert (tensors["input"].shape, tensors["input"].dtype) == (inputs[0].shape, np.int8)
        assert (tensors["output"].shape, tensors["output"].dtype) == (output.shape, np.int8)
        if layer.kernel != "max_pool":
            assert (tensors["input_offset"], tensors["output_offset"]) == (
                -inputs[0].zero_point,
                output.zero_point,
            )
        if "weights" in tensors:
            (weights, scales, *_), (bias, *_) = constants
            assert_array_equal(tensors["weights"], weights, strict=True)
            assert_array_equal(tensors["bias"], bias, strict=True)
            parts = [
                quantize_multiplier(float(inputs[0].scale) * float(x) / float(output.scale)) for x in scales
            ]
            assert list(zip(tensors["multiplier"], tensors["shift"], strict=True)) == parts
        if "convolution" in layer.kernel:
            bounds = output.zero_point, min(127, output.zero_point + round(6 / output.scale))
            assert (tensors["output_min"], tensors["output_max"]) == bounds


def test_each_input_is_the_previous_output_even_across_a_flatten():
    layers = qrun.vectors(SAMPLE / "model.onnx", {"x": np.load(SAMPLE / "x.npy")}, layout="cmsis-nn")
    for previous, layer in itertools.pairwise(layers):
        assert_array_equal(layer.tensors["input"], previous.tensors["output"], strict=True)
    tensors = layers[-1].tensors
    sums = tensors["weights"] @ (tensors["input"].ravel().astype(int) + tensors["input_offset"])
    assert_array_equal(tensors["accumulator"][0], sums + tensors["bias"])


@pytest.mark.parametrize("format", ["c", "bin"])
def test_the_directory_is_a_dump(tmp_path, format):
    result = run_cli(*EXPORT_SAMPLE, tmp_path, "--layout", "cmsis-nn", "--format", format, "--json")
    assert (result.json["format_version"], result.json["arithmetic"]) == (2, "cmsis-nn")
    session = qrun.Session(SAMPLE / "model.onnx", arithmetic="cmsis-nn")
    location = qrun.locate(session, {"x": np.load(SAMPLE / "x.npy")}, tmp_path)
    assert location.agrees
    assert location.compared >= 12


def test_tensors_selects_the_files(tmp_path):
    manifest = run_cli(*EXPORT_SAMPLE, tmp_path, "--tensors", "accumulator", "input_*", "--json").json
    assert manifest["format_version"] == 1
    assert {path.stem for path in tmp_path.glob("*/*")} == {"accumulator", "input_scale", "input_zero_point"}
    location = qrun.locate(SAMPLE / "model.onnx", {"x": np.load(SAMPLE / "x.npy")}, tmp_path)
    assert (location.agrees, location.compared) == (True, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--tensors", "weigths"), "Did you mean 'weights'?"),
        (("--layout", "cmsis-nn", "--arithmetic", "ort-avx2"), "cmsis-nn-single"),
    ],
)
def test_invalid_options_write_nothing(tmp_path, options, message):
    result = run_cli(*EXPORT_SAMPLE, tmp_path / "out", *options)
    assert result.status == 2
    assert message in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_omitted_layers_are_printed_and_listed(tmp_path):
    builder, model, _ = build_classifier()
    onnx.save(model, tmp_path / "model.onnx")
    options = "--out", tmp_path / "out", "--layout", "cmsis-nn", "--json"
    np.save(tmp_path / "x.npy", builder.feeds["x0"])
    result = run_cli("vectors", tmp_path / "model.onnx", "--inputs", tmp_path / "x.npy", *options)
    (omitted,) = result.json["omitted"]
    assert omitted["op_type"] == "ReduceMean"
    assert f"skipped 1 ReduceMean ('{omitted['node']}')" in result.stderr


def test_a_model_without_a_fitting_layer_is_rejected_with_the_reason():
    x, scale = np.zeros((1, 1, 2, 2), np.uint8), np.float32(1)
    asymmetric = make_single_node_model("QLinearConv", [*[x, scale, np.uint8(3)] * 2, scale, np.uint8(0)])
    for case, reason in (
        (asymmetric, "not symmetric"),
        (build_dynamically_quantized_network(), "8-bit output"),
    ):
        with pytest.raises(qrun.QrunError, match=reason):
            qrun.vectors(*case, layout="cmsis-nn")
