"""A C program recomputes every layer from the umbrella header of the layout cmsis-nn."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import qrun
from tests.support.classifier_builder import build_classifier
from tests.support.cli_runner import ROOT, run_cli
from tests.support.model_builder import make_single_node_model

PROGRAM = Path(__file__).with_name("recompute_layers.c")


def recompute_layers(directory):
    """Return the output size of each layer by name, after checking that no value differs."""
    flags = ["-pedantic", "-Wall", "-Wextra", "-Werror", "-I", directory]
    subprocess.run(["gcc", "-std=c99", *flags, PROGRAM, "-o", directory / "main"], check=True)
    output = subprocess.run([directory / "main"], check=True, capture_output=True, encoding="utf-8").stdout
    rows = [line.split("\t") for line in output.splitlines()]
    assert [name for name, _, mismatch_count in rows if mismatch_count != "0"] == []
    return {name: int(size) for name, size, _ in rows}


def test_every_layer_of_the_sample_cnn(tmp_path):
    sample = ROOT / "samples/cnn"
    options = "--out", tmp_path, "--format", "c", "--layout", "cmsis-nn"
    assert run_cli("vectors", sample / "model.onnx", "--inputs", sample / "x.npy", *options).status == 0
    sizes = {"stem": 4096, "depthwise": 4096, "pointwise": 8192, "pool": 2048, "head": 512, "classifier": 10}
    assert recompute_layers(tmp_path) == sizes


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(("arithmetic", "layer_count"), [("tflite", 11), ("cmsis-nn", 10)])
def test_every_kernel(tmp_path, dtype, arithmetic, layer_count):
    builder, model, _ = build_classifier(dtype=dtype)
    layers = qrun.vectors(qrun.Session(model, arithmetic=arithmetic), builder.feeds, layout="cmsis-nn")
    qrun.write_vectors(tmp_path, layers, format="c")
    assert len(recompute_layers(tmp_path)) == layer_count


def test_a_grouped_1d_convolution_with_an_unsafe_name(tmp_path):
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, (2, 6, 20), np.uint8), rng.integers(-127, 128, (4, 3, 3), np.int8)
    scale, zero_point = np.float32(0.01), np.uint8(100)
    inputs = [x, scale, zero_point, w, scale, np.int8(0), 3 * scale, zero_point]
    model, feeds = make_single_node_model(
        "QLinearConv", inputs, group=2, pads=[3, 1], dilations=[2], strides=[2]
    )
    model.graph.node[0].name = name = '*/"??/\\é%s1'
    qrun.write_vectors(tmp_path, qrun.vectors(model, feeds, layout="cmsis-nn"), format="c")
    assert recompute_layers(tmp_path) == {name: 80}
