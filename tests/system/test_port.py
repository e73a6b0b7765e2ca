"""Targets, `locate` and `vectors` against real runtimes and models, a C compiler and a Verilog simulator."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

import qrun
from qrun.cli import main
from tests.support.cli_runner import ROOT
from tests.support.device_simulator import (
    CAUSE_BY_FAULT,
    build_small_network,
    compute_all_tensors,
    get_inputs_and_attributes,
    run_faulty_conv,
    write_dump,
)
from tests.support.model_builder import make_single_node_model, run_qrun
from tests.support.ort_oracle import run_ort
from tests.system.litert import RESOLVERS, run_litert

SHARED = Path(os.environ.get("QRUN_SHARED", Path(__file__).parents[3] / "shared")).resolve()
MOBILENET = SHARED / "models/mobilenetv2_qop/model.onnx"

ORT_DUMP_SCRIPT = """
import sys, numpy, onnxruntime
for directory in sys.argv[1:]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(f"{directory}/model.onnx", options)
    values = session.run(None, dict(numpy.load(f"{directory}/feeds.npz")))
    numpy.savez(f"{directory}/dump.npz", **{info.name: x for info, x in zip(session.get_outputs(), values)})
"""


@pytest.fixture(scope="module")
def mobilenet():
    model = onnx.load(MOBILENET)
    feeds = {"image": np.load(SHARED / "models/photos.npy")[:1]}
    return model, feeds, compute_all_tensors(model, feeds)


def build_two_conv_qdq_model(dtype):
    """Return the test network's first two convolutions and their feeds. Each tensor has one consumer."""
    model, feeds = build_small_network(True, dtype)
    last = next(index for index, node in enumerate(model.graph.node) if node.output[0] == "/net/wide:dq")
    del model.graph.node[last + 1 :]
    model.graph.output[0].name = "/net/wide:dq"
    return model, feeds


def test_ort_avx2_equals_onnx_runtime_on_haswell(tmp_path, mobilenet):
    all_outputs_model = onnx.load(MOBILENET)
    all_outputs_model.graph.output.extend(
        helper.make_empty_tensor_value_info(n.output[0]) for n in all_outputs_model.graph.node[:-1]
    )
    cases = {
        "mobilenet": (all_outputs_model, mobilenet[1]),
        "uint8": build_two_conv_qdq_model(np.uint8),
        "int8": build_two_conv_qdq_model(np.int8),
    }
    for name, (model, feeds) in cases.items():
        (tmp_path / name).mkdir()
        onnx.save(model, tmp_path / name / "model.onnx")
        np.savez(tmp_path / name / "feeds.npz", **feeds)
    command = [
        ROOT / "scripts/on-cpu",
        "haswell",
        "-c",
        ORT_DUMP_SCRIPT,
        *(tmp_path / name for name in cases),
    ]
    subprocess.run(command, check=True, env={**os.environ, "PYTHON": sys.executable})
    for name, (model, feeds) in cases.items():
        dump = np.load(tmp_path / name / "dump.npz")
        for key, value in qrun.Session(model, arithmetic="ort-avx2").run(feeds).items():
            assert_array_equal(value, dump[key], key, strict=True)
        assert qrun.locate(model, feeds, tmp_path / name / "dump.npz").cause == "ort-avx2 pair saturation"


@pytest.mark.parametrize("name", ["mobilenetv2_qdq", "mobilenetv3_qdq", "resnet18_qdq"])
def test_ort_avx2_saturates_in_the_int8_groups_that_onnx_runtime_fuses(tmp_path, name):
    path = SHARED / f"models/{name}.onnx"
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(path, options)
    nodes = onnx.load(tmp_path / "fused.onnx").graph.node
    prepared = qrun.Session(path, arithmetic="ort-avx2").prepared
    shifted = {node.name for node in prepared.nodes if node.attributes.get("as_unsigned")}
    assert shifted == {node.name for node in nodes if node.op_type in ("QLinearConv", "QGemm")}


def draw_scales(rng, count):
    """Return `count` scales, mostly powers of two and short decimals, which produce rounding ties."""
    return rng.choice([0.25, 0.125, 0.1, 0.03, 0.02, *rng.uniform(0.01, 0.3, 3)], count).astype(np.float32)


@pytest.mark.parametrize("arithmetic", RESOLVERS)
@pytest.mark.parametrize("operator", ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"])
@pytest.mark.parametrize("seed", range(6))
def test_tflite_layers_equal_litert(arithmetic, operator, seed):
    rng = np.random.default_rng(seed)
    (x_scale, y_scale) = draw_scales(rng, 2)
    w_scale = draw_scales(rng, 32 if seed % 3 else 1)
    x_zero_point, y_zero_point = rng.integers(-9, 9, 2, np.int8)
    shape = {"CONV_2D": (32, 32, 3, 3), "DEPTHWISE_CONV_2D": (32, 1, 3, 3), "FULLY_CONNECTED": (32, 32)}[
        operator
    ]
    x = rng.integers(-20, 20, (2, 32, 15, 15) if len(shape) == 4 else (400, 32), np.int8)
    w = rng.integers(-3, 4, shape, np.int8)
    bias = rng.integers(-99, 99, 32, np.int32)
    operands = [x, x_scale, x_zero_point, w, w_scale, np.zeros(len(w_scale), np.int8)]
    stride = 1 + seed % 2
    axis = 0
    if operator == "FULLY_CONNECTED":
        case = make_single_node_model(
            "QGemm", [*operands, bias, y_scale, y_zero_point], domain="com.microsoft", transB=1
        )
        (y,) = run_qrun(*case, arithmetic=arithmetic)
        options = ("FullyConnectedOptions", {})
    else:
        attributes = {"group": 32 // shape[1], "strides": [stride] * 2, "auto_pad": "SAME_UPPER"}
        case = make_single_node_model("QLinearConv", [*operands, y_scale, y_zero_point, bias], **attributes)
        x, w, y = (np.moveaxis(value, 1, -1) for value in (x, w, *run_qrun(*case, arithmetic=arithmetic)))
        options = ("Conv2DOptions", {"strideW": stride, "strideH": stride})
        if operator == "DEPTHWISE_CONV_2D":
            w = w.swapaxes(0, 3)
            axis = 3
            options = ("DepthwiseConv2DOptions", {**options[1], "depthMultiplier": 1})
    tensors = [(x, x_scale, x_zero_point, 0), (w, w_scale, 0, axis), (bias, x_scale * w_scale, 0, 0)]
    assert_array_equal(y, run_litert(arithmetic, operator, options, tensors, (y, y_scale, y_zero_point, 0)))


@pytest.mark.parametrize("seed", range(12))
def test_tflite_add_mul_and_quantize_equal_litert(seed):
    rng = np.random.default_rng(seed)
    a, b = np.mgrid[-128:128, -128:128].astype(np.int8)
    (sa, sb, sy), (za, zb, zy) = draw_scales(rng, 3), rng.integers(-20, 20, 3, np.int8)
    for name in ("Add", "Mul"):
        case = make_single_node_model(
            f"QLinear{name}", [a, sa, za, b, sb, zb, sy, zy], domain="com.microsoft"
        )
        tensors = [(a, sa, za, 0), (b, sb, zb, 0)]
        expected = run_litert("tflite", name.upper(), (f"{name}Options", {}), tensors, (a, sy, zy, 0), 2)
        assert_array_equal(run_qrun(*case, arithmetic="tflite")[0], expected)
    x = a * np.float32(0.5) * sa
    expected = run_litert("tflite", "QUANTIZE", None, [(x, None, 0, 0)], (a, sa, za, 0))
    assert_array_equal(
        run_qrun(*make_single_node_model("QuantizeLinear", [x, sa, za]), arithmetic="tflite")[0], expected
    )


@pytest.mark.parametrize("fault", CAUSE_BY_FAULT)
def test_locate_finds_a_fault_in_a_random_layer_of_mobilenet(tmp_path, mobilenet, fault):
    model, feeds, expected_tensors = mobilenet
    rng = np.random.default_rng(list(CAUSE_BY_FAULT).index(fault))
    layers = [node for node in model.graph.node if node.op_type == "QLinearConv"]
    # Not every layer has padding, a zero point or large accumulators. Select one that the fault changes.
    detectable_fault = "gemmlowp" if fault == "bias, gemmlowp" else fault
    for node in (layers[index] for index in rng.permutation(len(layers))):
        if np.any(
            run_faulty_conv(detectable_fault, *get_inputs_and_attributes(model, node, expected_tensors))
            != expected_tensors[node.output[0]]
        ):
            break
    tensors = compute_all_tensors(
        model,
        feeds,
        {node.output[0]: run_faulty_conv(fault, *get_inputs_and_attributes(model, node, expected_tensors))},
    )
    dump = write_dump(tmp_path / "dump", tensors, rng.choice([".npy", ".bin"]), rng.random() < 0.5)
    location = qrun.locate(model, feeds, dump)
    assert [mismatch.node for mismatch in location.departures] == [node.name]
    assert CAUSE_BY_FAULT[fault] in location.cause
    location.departures[0].reproducer().write(tmp_path / "repro")
    assert main(["verify", str(tmp_path / "repro"), "--exact"]) == 0


def test_mobilenet_vectors_equal_conv_integer_and_are_a_matching_dump(tmp_path, mobilenet):
    model, feeds, expected_tensors = mobilenet
    layers = qrun.vectors(model, feeds)
    for layer, node in zip(
        layers[:-1], (n for n in model.graph.node if n.op_type == "QLinearConv"), strict=True
    ):
        (x, _, x_zero_point, w, *_, bias), attributes = get_inputs_and_attributes(
            model, node, expected_tensors
        )
        (accumulator,) = run_ort(*make_single_node_model("ConvInteger", [x, w, x_zero_point], **attributes))
        assert_array_equal(layer.tensors["accumulator"], accumulator + bias[:, None, None], strict=True)
    qrun.write_vectors(tmp_path / "vectors", layers)
    assert qrun.locate(model, feeds, tmp_path / "vectors").agrees
    assert qrun.locate(model, feeds, expected_tensors).agrees


C_PROGRAM = """
int main(void) {
  long checked = 0;
  for (int m = 0; m < @_OUTPUT_DIM1; m++)
    for (int i = 0; i < @_OUTPUT_DIM2; i++)
      for (int j = 0; j < @_OUTPUT_DIM3; j++, checked++) {
        int32_t sum = $_bias[m];
        for (int k = 0; k < @_WEIGHTS_DIM1 * 9; k++) {
          int y = i * @_STRIDES0 + k / 3 % 3 - @_PADS0, x = j * @_STRIDES1 + k % 3 - @_PADS1;
          if (y >= 0 && y < @_INPUT_DIM2 && x >= 0 && x < @_INPUT_DIM3)
            sum += ($_input[(k / 9 * @_INPUT_DIM2 + y) * @_INPUT_DIM3 + x] - $_input_zero_point[0])
                * $_weights[m * @_WEIGHTS_DIM1 * 9 + k];
        }
        int bits = 31 - $_shift[m];
        int64_t q = (((int64_t)sum * $_multiplier[m] + (INT64_C(1) << (bits - 1))) >> bits)
            + $_output_zero_point[0];
        if (sum != $_accumulator[checked]) return 1;
        if ((q < -128 ? -128 : q > 127 ? 127 : q) != $_output[checked]) return 2;
      }
  return checked == @_OUTPUT_SIZE && $_input_scale[0] == 0.021f ? 0 : 3;
}
"""


def export_vectors(directory, format):
    model, feeds = build_small_network(True, np.int8, prefix='../*/"??/\n')
    layers = qrun.vectors(qrun.Session(model, arithmetic="cmsis-nn-single"), feeds)
    qrun.write_vectors(directory, layers, format=format)
    return layers[0], json.loads((directory / "manifest.json").read_text())["layers"][0]


def test_a_c_program_recomputes_a_layer_from_the_headers(tmp_path):
    _, entry = export_vectors(tmp_path, "c")
    prefix = entry["tensors"]["input"]["identifier"].removesuffix("_input")
    headers = sorted(tmp_path.glob("*/*.h"))
    includes = "".join(f'#include "{header}"\n' for header in headers * 2)
    (tmp_path / "main.c").write_text(includes + C_PROGRAM.replace("$", prefix).replace("@", prefix.upper()))
    compiler = ["gcc", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    subprocess.run([*compiler, "-fsyntax-only", *headers], check=True)
    subprocess.run([*compiler, "main.c", "-o", "main"], check=True, cwd=tmp_path)
    subprocess.run([tmp_path / "main"], check=True)


def test_icarus_verilog_reads_the_hex_files(tmp_path):
    layer, entry = export_vectors(tmp_path, "hex")
    blocks = [
        f"reg signed [{8 * values.itemsize - 1}:0] {key}_m [0:{values.size - 1}];\n"
        f'initial begin $readmemh("{entry["files"][key]}", {key}_m);\n'
        f'for (i = 0; i < {values.size}; i = i + 1) $display("%0d", {key}_m[i]); end\n'
        for key, values in layer.tensors.items()
    ]
    (tmp_path / "bench.v").write_text(f"module bench; integer i;\n{''.join(blocks)}endmodule\n")
    subprocess.run(["iverilog", "-o", "bench", "bench.v"], check=True, cwd=tmp_path)
    output = subprocess.run(["vvp", "bench"], check=True, cwd=tmp_path, capture_output=True, text=True).stdout
    values_in_order = np.concatenate(
        [values.ravel().view(f"i{values.itemsize}") for values in layer.tensors.values()]
    )
    assert output.split() == list(map(str, values_in_order))
