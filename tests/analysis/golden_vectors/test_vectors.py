"""Exported vectors match ONNX Runtime and independent integer arithmetic."""

import hashlib
import itertools
import json
import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import helper, numpy_helper

import qrun
from qrun.cli import main
from tests.support.device_simulator import (
    build_dynamically_quantized_network,
    build_small_network,
    compute_all_tensors,
    get_inputs_and_attributes,
    quantize_multiplier,
    requantize_like_gemmlowp,
)
from tests.support.model_builder import make_model, make_single_node_model
from tests.support.ort_oracle import run_ort

MODEL, FEEDS = build_small_network()
LAYERS = ["/net/stem", "/net/wide", "/net/depthwise", "/net/classes"]


@pytest.fixture
def export_vectors(tmp_path, capsys):
    def run_command(model, *options, feeds=FEEDS, output_name="out"):
        onnx.save(model, tmp_path / "model.onnx")
        np.savez(tmp_path / "feeds.npz", **feeds)
        args = [
            "vectors",
            tmp_path / "model.onnx",
            "--inputs",
            tmp_path / "feeds.npz",
            "--out",
            tmp_path / output_name,
        ]
        status = main([*map(str, args), *options])
        return status, "".join(capsys.readouterr())

    return run_command


@pytest.mark.parametrize("qdq", [False, True])
@pytest.mark.parametrize("arithmetic", ["exact", "literal"])
def test_accumulators_equal_conv_integer_plus_bias(qdq, arithmetic, backend):
    tensors = compute_all_tensors(MODEL, FEEDS)
    session = qrun.Session(build_small_network(qdq)[0], backend, arithmetic=arithmetic)
    layers = qrun.vectors(session, FEEDS)
    assert [layer.node for layer in layers] == LAYERS
    for layer, node in zip(layers[:3], MODEL.graph.node[1:4], strict=True):
        (x, x_scale, x_zero, w, w_scale, _, y_scale, y_zero, bias), attributes = get_inputs_and_attributes(
            MODEL, node, tensors
        )
        (accumulator,) = run_ort(*make_single_node_model("ConvInteger", [x, w, x_zero], **attributes))
        expected = {
            **{"input": x, "input_scale": x_scale, "input_zero_point": x_zero, "weights": w, "bias": bias},
            **{"weight_scale": w_scale, "output_scale": y_scale, "output_zero_point": y_zero},
            **{"accumulator": accumulator + bias[:, None, None], "output": tensors[node.output[0]]},
        }
        for key, value in expected.items():
            assert_array_equal(layer.tensors[key], value, key, strict=True)
        pairs = [quantize_multiplier(float(x_scale) * float(scale) / float(y_scale)) for scale in w_scale]
        assert list(zip(layer.tensors["multiplier"], layer.tensors["shift"], strict=True)) == pairs


def test_outputs_follow_the_arithmetic():
    (layer,) = qrun.vectors(qrun.Session(MODEL, "numpy", arithmetic="cmsis-nn"), FEEDS, nodes=["*wide"])
    tensors = layer.tensors
    for channel, scale in enumerate(tensors["weight_scale"]):
        multiplier = float(tensors["input_scale"]) * float(scale) / float(tensors["output_scale"])
        scaled = requantize_like_gemmlowp(tensors["accumulator"][0, channel].astype(np.int64), multiplier)
        assert_array_equal(
            tensors["output"][0, channel], (scaled + int(tensors["output_zero_point"])).clip(0, 255)
        )


def test_dynamic_layers_have_their_scales():
    model, feeds = build_dynamically_quantized_network()
    tensors = compute_all_tensors(model, feeds)
    layer = qrun.vectors(model, feeds)[1].tensors
    assert_array_equal(layer["input"], tensors["fc2.quantized"], strict=True)
    assert_array_equal(layer["accumulator"], tensors["fc2.sums"], strict=True)
    result = layer["accumulator"].astype(np.float32) * (layer["input_scale"] * layer["weight_scale"])
    assert_array_equal(result + layer["float_bias"], tensors["fc2.y"])


@pytest.mark.parametrize("seed", range(8))
def test_widths_equal_a_search_over_extreme_inputs(seed):
    rng = np.random.default_rng(seed)
    w = rng.integers(-128, 128, (5, 3), np.int8)
    bias = rng.integers(-9999, 9999, 3, np.int32)
    zero_point = seed * 30
    x = rng.integers(0, 256 >> seed, (2, 5), np.uint8)
    one = np.float32(1)
    inputs = [x, one, np.uint8(zero_point), w, one, np.int8(0), bias, one, np.uint8(0)]
    (layer,) = qrun.vectors(*make_single_node_model("QGemm", inputs, domain="com.microsoft"))
    for actual_bits, rows in (
        (layer.observed_bits, x),
        (layer.worst_case_bits, [*itertools.product((0, 255), repeat=5)]),
    ):
        accumulator = (np.array(rows, int) - zero_point) @ w + bias
        assert actual_bits == next(
            n
            for n in range(1, 33)
            if -(2 ** (n - 1)) <= accumulator.min() and accumulator.max() < 2 ** (n - 1)
        )


def test_an_activation_and_a_float_bias_within_a_group(tmp_path):
    rng = np.random.default_rng(0)
    constants = {"s": np.float32(0.125), "z": np.int8(-9), "w": rng.integers(-9, 9, (4, 2, 1, 1), np.int8)}
    constants["b"] = np.float32([1, -1, 0.5, 2])
    feeds = {"x": rng.integers(-40, 40, (1, 2, 5, 5), np.int8)}
    for bias in ([], ["b"]):
        nodes = [
            helper.make_node("DequantizeLinear", ["x", "s", "z"], ["xf"]),
            helper.make_node("DequantizeLinear", ["w", "s"], ["wf"]),
            helper.make_node("Conv", ["xf", "wf", *bias], ["c"], "conv"),
            helper.make_node("Relu", ["c"], ["r"], "relu"),
            helper.make_node("QuantizeLinear", ["r", "s", "z"], ["y"]),
        ]
        model = make_model(nodes, feeds, constants, ["y"])
        (layer,) = qrun.vectors(model, feeds)
        (y,) = run_ort(model, feeds)
        assert_array_equal(layer.tensors["output"], y, strict=True)
        assert ("float_bias" in layer.tensors) == bool(bias)
        qrun.write_vectors(tmp_path / str(bias), [layer])
        result = qrun.locate(model, feeds, tmp_path / str(bias))
        assert result.agrees and result.compared == 3
        result = qrun.locate(model, feeds, {"y": np.minimum(y, 0)})
        assert (result.node, result.departures[0].pinned) == ("conv", True)
        assert_array_equal(result.departures[0].reproducer().expected["y"], y, strict=True)


def test_4_bit_weights_have_accumulators_and_unsupported_layers_warn(export_vectors, tmp_path):
    w = np.arange(-6, 6).reshape(3, 4)
    feeds = {"x": np.uint8([[1, 200, 7]])}
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "s"], ["xf"]),
        helper.make_node("DequantizeLinear", ["w", "s"], ["wf"]),
        helper.make_node("MatMul", ["xf", "wf"], ["y"], "quantized"),
        helper.make_node("Gemm", ["y", "wf"], ["z"], "floats", transB=1),
    ]
    model = make_model(nodes, feeds, {"s": np.float32(0.5), "w": w.astype(ml_dtypes.int4)}, ["z"])
    status, text = export_vectors(model, feeds=feeds)
    assert status == 0 and "skipped 1 Gemm" in text
    assert_array_equal(np.load(tmp_path / "out/000_quantized/accumulator.npy"), feeds["x"] @ w)
    assert qrun.locate(model, feeds, tmp_path / "out").agrees


def load_tensor_file(directory, layer, key):
    path = directory / layer["files"][key]
    tensor_entry = layer["tensors"][key]
    if path.suffix == ".npy":
        return np.load(path)
    if path.suffix == ".bin":
        values = np.fromfile(path, tensor_entry["dtype"])
    elif path.suffix == ".hex":
        tokens = [int(line, 16) for line in path.read_text().splitlines()]
        values = np.array(tokens, f"u{np.dtype(tensor_entry['dtype']).itemsize}").view(tensor_entry["dtype"])
    else:
        tokens = re.findall(r"([-+.\de]+)f?,", path.read_text().partition("{")[2])
        values = np.array([float(token) for token in tokens]).astype(tensor_entry["dtype"])
    return values.reshape(tensor_entry["shape"])


@pytest.mark.parametrize("layout", ["model", "nhwc"])
@pytest.mark.parametrize("format", ["npy", "bin", "hex", "c"])
@pytest.mark.parametrize(
    "network",
    [build_small_network(), build_small_network(True, np.int8), build_dynamically_quantized_network()],
)
def test_each_format_round_trips_and_matches_as_a_dump(export_vectors, tmp_path, network, format, layout):
    model, feeds = network
    assert export_vectors(model, "--format", format, "--layout", layout, feeds=feeds)[0] == 0
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["model_sha256"] == hashlib.sha256(model.SerializeToString()).hexdigest()
    session = qrun.Session(model, "numpy")
    for entry, layer in zip(manifest["layers"], qrun.vectors(session, feeds), strict=True):
        for key, value in layer.tensors.items():
            expected = value.transpose(0, 2, 3, 1) if layout == "nhwc" and value.ndim == 4 else value
            assert_array_equal(load_tensor_file(tmp_path / "out", entry, key), expected, strict=True)
    result = qrun.locate(session, feeds, tmp_path / "out")
    assert result.agrees and result.compared > 2 * len(manifest["layers"])


@pytest.mark.parametrize("qdq", [False, True])
def test_locate_checks_the_accumulators_in_a_directory(export_vectors, tmp_path, qdq):
    model = build_small_network(qdq)[0]
    export_vectors(model)
    path = tmp_path / "out/001_net_wide/accumulator.npy"
    np.save(path, np.load(path).astype(np.int16).astype(np.int32))
    result = qrun.locate(model, FEEDS, tmp_path / "out")
    assert [(divergence.node, divergence.cause) for divergence in result.departures] == [
        ("/net/wide", "16-bit accumulator")
    ]


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("manifest.json", '"layers": [', '"layers": [3,'),
        ("manifest.json", '"uint8"', '"object"'),
        ("manifest.json", '"shape": [', '"shape": ["a",'),
        ("manifest.json", '"000_net_stem/output.hex"', '"../model.onnx"'),
        ("manifest.json", '"format_version": 1', '"format_version": 3'),
        ("manifest.json", "}", ""),
        ("000_net_stem/output.hex", "\n", "\nxx\n"),
        ("000_net_stem/output.hex", "\n", "\n00\n"),
    ],
)
def test_corrupt_directory_is_rejected(export_vectors, tmp_path, file, old, new):
    export_vectors(MODEL, "--format", "hex")
    path = tmp_path / "out" / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(qrun.QrunError, match="manifest.json|.hex"):
        qrun.locate(MODEL, FEEDS, tmp_path / "out")


def test_nodes_selects_layers_and_other_quantized_nodes():
    layers = qrun.vectors(MODEL, FEEDS, nodes=["/net/sum,/net/st*"])
    assert [layer.node for layer in layers] == ["/net/stem", "/net/sum"]
    assert_array_equal(layers[1].tensors["input2"], compute_all_tensors(MODEL, FEEDS)["/net/depthwise:q"])


def test_any_names_give_safe_and_distinct_files(export_vectors, tmp_path):
    model, _ = build_small_network(prefix='../*/"??/\x1b[1m\né')
    for node, name in zip(model.graph.node[1:4], ("../a", "..\\A", "é" * 400), strict=True):
        node.name = name
    status, text = export_vectors(model, "--format", "c")
    layers = json.loads((tmp_path / "out/manifest.json").read_text())["layers"]
    assert status == 0 and "\x1b" not in text and layers[0]["node"] == "../a"
    paths = [path for layer in layers for path in layer["files"].values()]
    names = [tensor_entry["identifier"] for layer in layers for tensor_entry in layer["tensors"].values()]
    assert len({name.lower()[:63] for name in names}) == len({path.lower() for path in paths}) == len(paths)
    assert all(re.fullmatch(r"\w+/\w+\.h", path, re.ASCII) for path in paths)
    assert all(re.fullmatch(r"[a-z]\w+", name, re.ASCII) for name in names)


def test_failed_export_leaves_the_file_system_unchanged(export_vectors, tmp_path):
    status, text = export_vectors(MODEL, "--nodes", "/net/wid")
    assert status == 2 and "Did you mean '/net/wide'" in text
    zero_scale_model = build_small_network()[0]
    scale = next(tensor for tensor in zero_scale_model.graph.initializer if tensor.name == "/net/classes:s")
    scale.CopyFrom(numpy_helper.from_array(np.float32(0), scale.name))
    status, text = export_vectors(zero_scale_model)
    assert status == 2 and "/net/classes" in text
    assert (
        export_vectors(make_single_node_model("Relu", [np.float32([1])])[0], feeds={"x0": np.float32([1])})[0]
        == 2
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["feeds.npz", "model.onnx"]
    (tmp_path / "out").mkdir()
    (tmp_path / "out/manifest.json").write_text("existing")
    assert export_vectors(MODEL)[0] == 2 and (tmp_path / "out/manifest.json").read_text() == "existing"
