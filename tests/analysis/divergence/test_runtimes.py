"""`locate` obtains tensors from another runtime, without being misled by the instrumentation."""

import importlib.util
import pickle
import shlex
import sys

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import qrun
from qrun.analysis.divergence.external_runtime import ExternalRuntime, is_exchangeable
from qrun.onnx_io.exporter import export_model
from tests.support.cli_runner import SAMPLES, get_cli_error, run_cli
from tests.support.device_simulator import build_small_network
from tests.support.model_builder import ModelBuilder
from tests.support.ort_oracle import run_ort

WIDE = "/net/wide"
MODEL, FEEDS = build_small_network()
LOCATE_CNN = ("locate", SAMPLES / "cnn/model.onnx", "--inputs", SAMPLES / "cnn/x.npy", "--threads", 1)
WRAPPER = """
import sys
import numpy as np, onnx, onnxruntime
faulty_node, model_path, inputs_path, outputs_path = sys.argv[1:]
model = onnx.load(model_path)
for node in model.graph.node:
    if node.name == faulty_node:
        del node.input[2]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
options.add_session_config_entry("session.x64quantprecision", "1")
session = onnxruntime.InferenceSession(model.SerializeToString(), options)
results = session.run(None, dict(np.load(inputs_path)))
np.savez(outputs_path, **{output.name: value for output, value in zip(session.get_outputs(), results)})
"""


def make_command(directory, source, *arguments):
    script = directory / "my runtime; $HOME.py"
    script.write_text(source)
    return shlex.join([sys.executable, str(script), *arguments]) + " {model} {inputs} {outputs}"


def test_a_command_with_a_planted_fault_and_without(tmp_path):
    result = run_cli(*LOCATE_CNN, "--runtime-command", make_command(tmp_path, WRAPPER, "pointwise"), "--json")
    assert (result.status, result.json["node"], result.json["cause"]) == (1, "pointwise", "bias dropped")
    assert (len(result.json["departures"]), result.json["runtime"]["method"]) == (1, "exposed")
    result = run_cli(*LOCATE_CNN, "--runtime-command", make_command(tmp_path, WRAPPER, "none"))
    assert result.status == 0 and "all match" in result.stdout and "logits: equal" in result.stdout


def test_onnxruntime_is_blamed_only_where_it_saturates():
    session = onnxruntime.InferenceSession(SAMPLES / "cnn/model.onnx")
    (logits,) = session.run(None, {"x": np.load(SAMPLES / "cnn/x.npy")})
    expected = numpy_helper.to_array(onnx.load_tensor(SAMPLES / "cnn/test_data_set_0/output_0.pb"))
    saturates = np.abs(logits - expected).max() > 0.1
    result = run_cli(*LOCATE_CNN, "--runtime", "onnxruntime", "--steps", 1)
    assert result.status == saturates
    assert ("First mismatch: stem (Conv)\n  cause     ort-avx2 pair saturation" in result.stdout) == saturates
    assert max(map(len, result.stdout.splitlines())) <= 80


@pytest.mark.skipif(importlib.util.find_spec("openvino") is None, reason="OpenVINO is not installed")
def test_openvino_never_imports_its_telemetry_package(tmp_path, monkeypatch):
    marker = tmp_path / "imported"
    (tmp_path / "openvino_telemetry.py").write_text(f"open({str(marker)!r}, 'w').close()\nraise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = run_cli(*LOCATE_CNN, "--runtime", "openvino", "--json")
    assert result.json["compared"] > 0 and not marker.exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise ValueError('no such device')", "exited with status 1: ValueError: no such device"),
        ("pass", "wrote no outputs"),
        ("import sys; open(sys.argv[3], 'w').write('text')", "wrote invalid outputs"),
        (
            "import sys, numpy; numpy.savez(sys.argv[3], other=[1])",
            "returned nothing for the output 'logits'",
        ),
    ],
)
def test_a_failing_command_is_an_error(tmp_path, source, message):
    assert message in get_cli_error(*LOCATE_CNN, "--runtime-command", make_command(tmp_path, source))


def test_a_command_that_hangs_is_stopped(tmp_path):
    command = make_command(tmp_path, "import time; time.sleep(600)")
    assert "within 0.2 s" in get_cli_error(*LOCATE_CNN, "--runtime-command", command, "--timeout", 0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "exactly one source"),
        (("--runtime", "onnxruntime", "--dump", "."), "exactly one source"),
        (("--runtime", "onnxruntime", "--layout", "nhwc"), "describe a dump"),
        (("--runtime", "onnxruntime", "--timeout", 0), "the timeout is 0"),
        (("--runtime-command", "run {model} {inputs}"), "lacks {outputs}"),
        (("--runtime-command", "run '{model} {inputs} {outputs}"), "cannot split"),
        (("--runtime-command", "./missing {model} {inputs} {outputs}"), "cannot start './missing'"),
    ],
)
def test_invalid_options(options, message):
    assert message in get_cli_error(*LOCATE_CNN, *options)


def test_a_missing_runtime_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert "openvino is not installed" in get_cli_error(*LOCATE_CNN, "--runtime", "openvino")


@pytest.fixture
def locate_with_fault(monkeypatch):
    """Locate on ONNX Runtime, which drops the bias of WIDE if `is_faulty(output_names)` is true."""

    def locate(is_faulty, model=MODEL):
        def run_model(self, graph, feeds, output_names):
            proto = export_model(graph)
            for node in proto.graph.node:
                if node.name == WIDE and is_faulty(output_names):
                    del node.input[-1]
            return dict(zip(output_names, run_ort(proto, feeds), strict=True))

        monkeypatch.setattr(ExternalRuntime, "run_model", run_model)
        return qrun.locate(qrun.Session(model, "numpy"), FEEDS, runtime="onnxruntime", steps=1)

    return locate


def test_exchangeable_tensors():
    assert is_exchangeable(pickle.loads(pickle.dumps(np.zeros(1, np.uint8))))
    for dtype in (ml_dtypes.int4, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, object):
        assert not is_exchangeable(np.zeros(1, dtype))


def test_a_fault_that_changes_the_shape_of_an_output(monkeypatch):
    builder = ModelBuilder()
    relu = builder.add_node("Relu", builder.add_feed(np.float32([1, -2, 3])))
    model = builder.build_model(builder.add_node("Cast", builder.add_node("NonZero", relu), to=1))

    def run_model(self, graph, feeds, output_names):
        proto = export_model(graph)
        proto.graph.node[0].op_type = "Abs"
        return dict(zip(output_names, run_ort(proto, feeds), strict=True))

    monkeypatch.setattr(ExternalRuntime, "run_model", run_model)
    result = qrun.locate(qrun.Session(model, "numpy"), builder.feeds, runtime="onnxruntime")
    assert (result.agrees, result.node) == (False, relu) and "[1, 3], but [1, 2]" in result.notes[0]


def test_a_fault_that_exposure_hides_is_found_in_isolated_layers(locate_with_fault):
    result = locate_with_fault(lambda names: f"{WIDE}:q" not in names, build_small_network(qdq=True)[0])
    assert (result.node, result.cause, result.runtime.method) == (WIDE, "bias dropped", "isolated")
    assert (len(result.departures), result.inherited) == (1, 0)
    assert result.runtime.exposure_changes_outputs and result.end_to_end[0].differing


def test_a_fault_that_any_second_output_hides_is_found_by_truncation(locate_with_fault):
    result = locate_with_fault(lambda names: len(names) == 1)
    assert (result.node, result.cause, result.runtime.method) == (WIDE, "bias dropped", "truncated")


def test_a_fault_that_only_exposure_causes_is_not_reported(locate_with_fault):
    result = locate_with_fault(lambda names: len(names) > 1)
    assert (result.agrees, result.runtime.method) == (True, "outputs")


def test_a_fault_that_no_method_finds_still_fails(locate_with_fault):
    runs = iter([True])
    result = locate_with_fault(lambda names: next(runs, False))
    assert not result.agrees and result.end_to_end[0].differing
