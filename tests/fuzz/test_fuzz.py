"""Short seeded runs of the fuzzer, and tests that it reports injected defects."""

import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import qrun
from qrun.jit.isa import get_available_isas
from qrun.passes.quantized_layer import LAYER_OPS, describe_layers
from tests.fuzz.generator import generate_case
from tests.fuzz.patterns.exported_layers import LAYER_NAME_PREFIX

PROJECT_DIRECTORY = Path(__file__).parents[2]
EMBEDDED_OUTPUT_SEED = 5181


def run_fuzzer(output_directory, arguments, setup_code=""):
    """Run the fuzzer in a new interpreter, because forking a process with threads is unsafe."""
    code = f"{setup_code}\nimport runpy\nrunpy.run_module('tests.fuzz', run_name='__main__')"
    command = [sys.executable, "-c", code, "--output-directory", output_directory, *arguments.split()]
    return subprocess.run(command, cwd=PROJECT_DIRECTORY, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("profile", "seed", "count"), [("base", EMBEDDED_OUTPUT_SEED, 1), ("extended", 24, 3), ("layers", 0, 2)]
)
def test_random_graphs_have_no_findings(tmp_path, profile, seed, count):
    arguments = f"--profile {profile} --seed {seed} --count {count} --size-factor 4 --minimize-timeout 0"
    result = run_fuzzer(tmp_path, arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith(f"0 of {count} graphs failed\n")
    assert " 0 between the backends" not in result.stdout
    assert " 0 from the plan cache" not in result.stdout
    assert " 0 with ONNX Runtime" not in result.stdout


def test_base_profile_preserves_the_graph_of_a_seed():
    """This graph requests a view of a Conv result that is also an operand of a requested Concat."""
    case = generate_case(EMBEDDED_OUTPUT_SEED, 4, "base")
    producers = {name: node for node in case.nodes for name in node.output}
    assert [producers[name].op_type for name in ("t7", "t24", "t33")] == ["Conv", "Reshape", "Concat"]
    assert producers["t33"].input == ["t32", "t7"]
    assert {"t24", "t44"} <= set(case.outputs)


def list_layer_forms(layer):
    yield layer.node.op_type
    yield f"{layer.input.bit_width}-bit input"
    yield f"{layer.input.float_dtype} scales"
    yield f"input from {layer.input.quantizer.op_type}"
    yield from (f"input through {node.op_type}" for node in layer.input.movements)
    yield from (f"weights through {node.op_type}" for node in layer.weights.movements)
    conditions = {
        f"per-channel {layer.weights.dtype} weights": not layer.stored_weights.is_per_tensor,
        "per-channel input": not layer.stored_input.is_per_tensor,
        "float bias": layer.float_bias,
        "integer bias": layer.integer_bias,
        "no output quantizer": not layer.outputs,
        "requantized output": any(output.is_requantized for output in layer.outputs),
    }
    yield from (form for form, condition in conditions.items() if condition)


def list_running_nodes(graph):
    """Yield the nodes that the outputs of `graph` need, including those of subgraphs."""
    for node in graph.find_required_nodes(info.name for info in graph.outputs):
        yield node
        for body in node.subgraphs.values():
            yield from list_running_nodes(body)


def test_layers_profile_generates_every_form_and_each_is_lowered():
    forms = set()
    for seed in range(80):
        session = qrun.Session(generate_case(seed, 1, "layers").build_model(), "numpy")
        for node, layer in describe_layers(session.graph).items():
            if node.name.startswith(LAYER_NAME_PREFIX):
                forms.update(list_layer_forms(layer))
        for node in session.graph.nodes:
            if any(x.op_type in LAYER_OPS for body in node.subgraphs.values() for x in body.nodes):
                forms.add(f"inside {node.op_type}")
        float_layers = [
            node.name for node in list_running_nodes(session.prepared) if node.op_type in LAYER_OPS
        ]
        assert not [name for name in float_layers if name.startswith(LAYER_NAME_PREFIX)], f"seed {seed}"
    assert forms >= {
        *LAYER_OPS,
        *(f"{bit_width}-bit input" for bit_width in (4, 8, 16)),
        *(f"input through {op_type}" for op_type in ("MaxPool", "Flatten", "Reshape", "Transpose", "Relu")),
        *(f"weights through {op_type}" for op_type in ("Reshape", "Transpose")),
        *(f"per-channel {dtype} weights" for dtype in ("int2", "uint2", "int4", "uint4", "int8")),
        *("input from Quant", "per-channel input", "float16 scales", "inside If", "inside Loop"),
        *("float bias", "integer bias", "no output quantizer", "requantized output"),
    }


def test_oracle_detects_a_lowered_layer_that_omits_its_bias(tmp_path):
    setup_code = """
from qrun.kernels.quantized import lowered_layer
lowered_layer.add_bias = lambda y, bias: y
"""
    arguments = "--profile layers --seed 6 --count 1 --only oracle --minimize-timeout 0"
    assert "Conv differs from ONNX Runtime" in run_fuzzer(tmp_path, arguments, setup_code).stdout


@pytest.mark.skipif("avx2" not in [isa.name for isa in get_available_isas()], reason="needs AVX2")
def test_integer_profile_detects_a_wrong_int16_sum(tmp_path, monkeypatch):
    monkeypatch.setenv("QRUN_ISA", "avx2")
    monkeypatch.setenv("QRUN_CACHE_DIR", str(tmp_path / "cache"))  # It receives the defective machine code.
    setup_code = """
from qrun.compiler.codegen import bounded_tile
sum_int16_pairs = bounded_tile.sum_int16_pairs
bounded_tile.sum_int16_pairs = lambda x: sum_int16_pairs(x) + 1
"""
    arguments = "--profile integer --seed 0 --count 1 --only backends --minimize-timeout 0"
    assert "native differs from numpy" in run_fuzzer(tmp_path, arguments, setup_code).stdout


def test_crash_is_reported_with_its_seed_and_later_seeds_run(tmp_path):
    setup_code = "import os, qrun\nqrun.Session.run = lambda *args: os.abort()"
    result = run_fuzzer(tmp_path, "--seed 7 --count 2 --minimize-timeout 0", setup_code)
    assert result.returncode == 1
    for seed in (7, 8):
        assert f"seed {seed}: SIGABRT in check_backends" in result.stdout
        assert f"seed {seed}: SIGABRT in check_oracle" in result.stdout


def test_internal_error_of_the_tracer_is_a_finding(tmp_path):
    setup_code = """
from qrun.compiler.ir.traced_tensor import TracedTensor
from qrun.runtime.step import Step
original_call = Step.call_kernel
def call_with_defect(step, values):
    if any(isinstance(value, TracedTensor) for value in values.values()):
        raise NameError("injected defect")
    return original_call(step, values)
Step.call_kernel = call_with_defect
"""
    result = run_fuzzer(tmp_path, "--seed 7 --count 1 --only backends --minimize-timeout 0", setup_code)
    assert result.returncode == 1
    assert "seed 7: TracingError" in result.stdout
    assert "injected defect" in result.stdout


def test_wrong_result_is_minimized_and_saved(tmp_path):
    setup_code = """
import qrun
original_run = qrun.Session.run
def run_with_defect(session, feeds, outputs=None):
    results = original_run(session, feeds, outputs)
    return results if outputs is None else {name: value[None] for name, value in results.items()}
qrun.Session.run = run_with_defect
import tests.fuzz.oracle_check
tests.fuzz.oracle_check.create_oracle = lambda model: lambda feeds: None
"""
    result = run_fuzzer(tmp_path, "--seed 7 --count 1 --only oracle", setup_code)
    assert "seed 7: intermediates change an output" in result.stdout
    directory = tmp_path / "7_intermediates_change_an_output"
    assert len(onnx.load(directory / "model.onnx").graph.node) == 1
    assert [path.name for path in directory.glob("*.npz")] == ["feeds_0.npz"]
