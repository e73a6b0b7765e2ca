"""A model that loads from the graph and plan caches gives the answer of its current files and options."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

import qrun
from qrun.errors import KernelError, ModelError
from qrun.jit import llvm_backend
from qrun.jit.isa import get_available_isas
from qrun.kernels import registry
from qrun.onnx_io import importer
from qrun.runtime.native.tracer import Tracer
from tests.support.cli_runner import ROOT, SAMPLES
from tests.support.model_builder import make_model

rng = np.random.default_rng(0)
WEIGHTS = rng.integers(-128, 128, (256, 48), np.int8)
SMALL_WEIGHTS = rng.integers(-128, 128, (256, 8), np.int8)
"""Too small for the scanner to move out of the model's structure."""
X = rng.integers(0, 256, (5, 256), np.uint8)
ZERO_POINT = 3


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("QRUN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("QRUN_DUMP_DIR", raising=False)
    return tmp_path / "cache" / "code"


@pytest.fixture
def called_names(monkeypatch):
    """The names of the expensive functions that have been called."""
    names = []

    def record_calls(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: names.append(name) or function(*arguments))

    record_calls(Tracer, "trace_region")
    record_calls(importer, "convert_model")
    return names


def save_model(directory, is_external=False):
    """The column sums that correct for the zero point depend on the weights, and are stored in the plan."""
    nodes = [
        make_node("MatMulInteger", ["x", "w", "zero_point"], ["product"]),
        make_node("Add", ["product", "bias"], ["y"]),
        make_node("MatMulInteger", ["x", "v"], ["z"]),
    ]
    constants = {"w": WEIGHTS, "v": SMALL_WEIGHTS, "zero_point": np.uint8(ZERO_POINT)}
    model = make_model(nodes, {}, constants | {"bias": np.arange(48, dtype=np.int32)}, ["y", "z"])
    model.graph.input.append(helper.make_tensor_value_info("x", TensorProto.UINT8, ["rows", 256]))
    onnx.save(model, directory / "m.onnx", save_as_external_data=is_external, location="w.bin")
    return directory / "m.onnx"


def assert_correct_results(path, weights=WEIGHTS, small_weights=SMALL_WEIGHTS, x=X, **options):
    results = qrun.Session(path, threads=1, **options).run({"x": x})
    assert_array_equal(results["y"], (x.astype(np.int64) - ZERO_POINT) @ weights + np.arange(48))
    assert_array_equal(results["z"], x.astype(np.int64) @ small_weights)


def replace_bytes(path, old, new):
    """Change the content of `path`, but neither its size nor its modification time."""
    status = path.stat()
    content = path.read_bytes()
    assert content.count(old) == 1 and len(old) == len(new)
    path.write_bytes(content.replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("is_external", [False, True])
def test_a_second_session_neither_parses_nor_traces(is_external, tmp_path, called_names):
    path = save_model(tmp_path, is_external)
    assert_correct_results(path)
    assert called_names == ["convert_model", "trace_region"]
    assert_correct_results(path)
    assert_correct_results(path, x=np.tile(X, (2, 1))[:7])
    assert len(called_names) == 2
    assert qrun.Session(path).graph.files == (path, *([tmp_path / "w.bin"] * is_external))


def test_a_cached_convolutional_network_gives_the_stored_output(called_names):
    """A launch that gains a constant which the cache cannot store would silently make every start slow."""
    (data_set, *_) = sorted((SAMPLES / "cnn").glob("test_data_set_*"))
    x, expected = (
        numpy_helper.to_array(onnx.load_tensor(data_set / f"{kind}_0.pb")) for kind in ("input", "output")
    )
    for _ in range(2):
        session = qrun.Session(SAMPLES / "cnn" / "model.onnx", threads=1)
        assert_array_equal(*session.run({session.inputs[0].name: x}).values(), expected)
    assert called_names == ["convert_model", "trace_region"]


def test_a_new_process_needs_neither_onnx_nor_the_tracer(tmp_path):
    path = save_model(tmp_path)
    np.save(tmp_path / "x.npy", X)
    script = """
import json, sys, numpy, qrun
y = qrun.Session(sys.argv[1], threads=1).run({"x": numpy.load("x.npy")})["y"]
print(json.dumps([y.tolist(), sorted({"onnx", "qrun.runtime.native.tracer"} & set(sys.modules))]))
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    for expected_module_count in (2, 0):
        output = subprocess.check_output([sys.executable, "-c", script, path], cwd=tmp_path, env=environment)
        y, modules = json.loads(output)
        assert_array_equal(y, (X.astype(np.int64) - ZERO_POINT) @ WEIGHTS + np.arange(48))
        assert len(modules) == expected_module_count


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("name", ["weights", "small_weights"])
def test_one_changed_weight_byte_changes_the_answer(name, is_external, tmp_path):
    path = save_model(tmp_path, is_external)
    assert_correct_results(path)
    original = WEIGHTS if name == "weights" else SMALL_WEIGHTS
    changed = original.copy()
    changed[100, 7] ^= 0x55
    replace_bytes(tmp_path / "w.bin" if is_external else path, original.tobytes(), changed.tobytes())
    assert_correct_results(path, **{name: changed})


@pytest.mark.parametrize("dtype", [np.bool_, np.float32])
def test_a_constant_that_is_copied_from_a_data_file_is_not_stale(dtype, tmp_path):
    """Booleans are normalized, and the floats are unaligned, so neither is a view of the file."""
    tensor = numpy_helper.from_array(np.zeros(4, dtype), "w")
    onnx.external_data_helper.set_external_data(tensor, "w.bin", offset=1)
    tensor.ClearField("raw_data")
    model = make_model([], {}, {}, ["w"])
    model.graph.initializer.append(tensor)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    for expected in (np.array([0, 0, 0, 0], dtype), np.array([1, 0, 1, 1], dtype)):
        (tmp_path / "w.bin").write_bytes(b"\0" + expected.tobytes())
        assert_array_equal(qrun.Session(tmp_path / "m.onnx").run({})["w"], expected, strict=True)


def test_a_truncated_data_file_is_rejected_with_a_warm_cache(tmp_path):
    path = save_model(tmp_path, is_external=True)
    assert_correct_results(path)
    os.truncate(tmp_path / "w.bin", 100)
    with pytest.raises(ModelError, match="too short"):
        qrun.Session(path)


def test_each_arithmetic_has_its_own_plan(tmp_path):
    """The quotient is 2.5: `exact` rounds the tie to even, and `tflite` away from zero."""
    one = np.float32(1)
    constants = {"s": one, "z": np.int8(0), "w": np.ones((1, 1, 1, 1), np.int8), "y_scale": 2 * one}
    node = make_node("QLinearConv", ["x", "s", "z", "w", "s", "z", "y_scale", "z"], ["y"])
    feeds = {"x": np.full((1, 1, 2, 2), 5, np.int8)}
    onnx.save(make_model([node], feeds, constants, ["y"]), tmp_path / "m.onnx")
    for arithmetic, expected in [("exact", 2), ("tflite", 3)] * 2:
        assert_array_equal(qrun.Session(tmp_path / "m.onnx", arithmetic=arithmetic).run(feeds)["y"], expected)


def test_each_instruction_set_has_its_own_plan(tmp_path, monkeypatch, called_names):
    path = save_model(tmp_path)
    names = list(dict.fromkeys([get_available_isas()[0].name, "portable"]))
    for name in names * 2:
        monkeypatch.setenv("QRUN_ISA", name)
        assert_correct_results(path)
    assert called_names.count("trace_region") == len(names)


def test_other_outputs_and_overridden_defaults_have_their_own_plans(tmp_path):
    model = onnx.load(path := save_model(tmp_path))
    model.graph.input.append(helper.make_tensor_value_info("bias", TensorProto.INT32, [48]))
    onnx.save(model, path)
    product = (X.astype(np.int64) - ZERO_POINT) @ WEIGHTS
    for _ in range(2):
        assert_correct_results(path)
        session = qrun.Session(path, threads=1)
        assert_array_equal(session.run({"x": X}, ["product"])["product"], product)
        assert_array_equal(session.run({"x": X, "bias": np.ones(48, np.int32)})["y"], product + 1)


def test_a_lookup_table_is_relocated(tmp_path, called_names):
    nodes = [
        make_node("DequantizeLinear", ["x", "half"], ["real"]),
        make_node("Neg", ["real"], ["negated"]),
        make_node("Add", ["negated", "limit"], ["reflected"]),
        make_node("QuantizeLinear", ["reflected", "half"], ["table_result"]),
        make_node("MatMulInteger", ["table_result", "w"], ["y"]),
    ]
    constants = {"half": np.float32(0.5), "limit": np.float32(127.5), "w": WEIGHTS}
    onnx.save(make_model(nodes, {"x": X}, constants, ["y"]), tmp_path / "m.onnx")
    for _ in range(2):
        y = qrun.Session(tmp_path / "m.onnx", threads=1).run({"x": X})["y"]
        assert_array_equal(y, (255 - X.astype(np.int64)) @ WEIGHTS)
    assert called_names.count("trace_region") == 1


def test_truncated_or_evicted_entries_are_rebuilt(tmp_path, cache_directory, monkeypatch):
    path = save_model(tmp_path)
    monkeypatch.setattr(llvm_backend, "_loaded_functions", type(llvm_backend._loaded_functions)())
    assert_correct_results(path)
    entries = sorted(cache_directory.iterdir())
    assert len(entries) > 3
    for index, entry in enumerate(entries):
        os.truncate(entry, entry.stat().st_size // 2) if index % 2 else entry.unlink()
        llvm_backend._loaded_functions.clear()
        assert_correct_results(path)


def test_a_read_only_cache_is_used_and_not_changed(tmp_path, cache_directory, monkeypatch, called_names):
    """The permission bits do not restrict root, so creating a file fails as on a read-only file system."""

    def reject_write(*arguments, **options):
        raise OSError(30, "Read-only file system")

    path = save_model(tmp_path)
    assert_correct_results(path)
    entries = {entry: entry.read_bytes() for entry in cache_directory.iterdir()}
    monkeypatch.setattr("tempfile.mkstemp", reject_write)
    assert_correct_results(path)
    assert len(called_names) == 2
    assert_correct_results(path, x=X[:1])
    assert {entry: entry.read_bytes() for entry in cache_directory.iterdir()} == entries


def test_the_cache_holds_no_weights(tmp_path, cache_directory, called_names):
    """The first model packs its weights, and the second dequantizes them by constant folding."""
    assert_correct_results(save_model(tmp_path))
    nodes = [
        make_node("Cast", ["x"], ["real"], to=TensorProto.FLOAT),
        make_node("DequantizeLinear", ["w", "scale"], ["matrix"]),
        make_node("Mul", ["real", "matrix"], ["y"]),
    ]
    constants = {"w": WEIGHTS.reshape(48, 256), "scale": np.float32(1)}
    onnx.save(make_model(nodes, {"x": X}, constants, ["y"]), tmp_path / "float.onnx")
    for _ in range(2):
        y = qrun.Session(tmp_path / "float.onnx", threads=1).run({"x": X[:1]})["y"]
        assert_array_equal(y, X[:1].astype(np.float32) * constants["w"])
    assert called_names.count("trace_region") == 2
    content = b"".join(entry.read_bytes() for entry in cache_directory.iterdir())
    for weights in (WEIGHTS, SMALL_WEIGHTS):
        for fragment in (weights[0, :8], weights[:8, 0], weights[:4, :2].T, weights[:2, :4].T):
            for dtype in (np.int8, np.int16, np.float32):
                assert fragment.astype(dtype).tobytes() not in content


def make_subgraph(nodes, input_names, output_names, initializers=()):
    inputs, outputs = (list(map(helper.make_empty_tensor_value_info, x)) for x in (input_names, output_names))
    return helper.make_graph(nodes, "body", inputs, outputs, initializers)


def test_the_cache_reveals_no_small_parameters(tmp_path, cache_directory, called_names):
    """Entries hold these by value: attributes, typed fields, folded constants and subgraph initializers."""
    listed, typed, folded, inner = np.random.default_rng(1).uniform(1, 2, (4, 8)).astype(np.float32)
    body_nodes = [make_node("Add", ["state", "inner"], ["next"]), make_node("Identity", ["cond"], ["keep"])]
    initializers = [numpy_helper.from_array(inner, "inner")]
    body = make_subgraph(body_nodes, ["i", "cond", "state"], ["keep", "next"], initializers)
    nodes = [
        make_node("Constant", [], ["listed"], value_floats=listed.tolist()),
        make_node("Neg", ["folded"], ["negated"]),
        make_node("Sum", ["x", "listed", "typed", "negated"], ["confidential_name"]),
        make_node("Loop", ["count", "", "confidential_name"], ["y"], body=body),
    ]
    feeds = {"x": np.zeros(8, np.float32)}
    model = make_model(nodes, feeds, {"folded": folded, "count": np.int64(2)}, ["y"])
    model.graph.initializer.append(helper.make_tensor("typed", TensorProto.FLOAT, [8], typed))
    onnx.save(model, tmp_path / "m.onnx")
    for _ in range(2):
        y = qrun.Session(tmp_path / "m.onnx", threads=1).run(feeds)["y"]
        assert_array_equal(y, listed + typed - folded + inner + inner)
    assert called_names == ["convert_model", "trace_region"]
    content = b"".join(entry.read_bytes() for entry in cache_directory.iterdir())
    assert b"confidential_name" not in content
    for values in (listed, typed, folded, -folded, inner):
        for dtype in ("<f4", ">f8"):  # A pickle stores a Python float as the latter.
            assert values[:2].astype(dtype).tobytes()[:8] not in content


@pytest.mark.parametrize("is_in_loop", [False, True])
def test_a_changed_user_kernel_that_is_folded_or_in_a_subgraph_is_not_stale(is_in_loop, tmp_path, request):
    node = make_node("Scale", ["state" if is_in_loop else "w"], ["scaled"], domain="user")
    nodes = [node, make_node("Neg", ["scaled"], ["negated"]), make_node("Mul", ["negated", "x"], ["y"])]
    if is_in_loop:
        body = make_subgraph(
            [node, make_node("Identity", ["cond"], ["keep"])], ["i", "cond", "state"], ["keep", "scaled"]
        )
        nodes[0] = make_node("Loop", ["count", "", "x"], ["looped"], body=body)
        nodes[1].input[0] = "looped"
    feeds = {"x": np.ones(3, np.float32)}
    model = make_model(nodes, feeds, {"w": np.ones(3, np.float32), "count": np.int64(1)}, ["y"])
    model.opset_import.append(helper.make_opsetid("user", 1))
    onnx.save(model, tmp_path / "m.onnx")

    def unregister_kernel():
        registry._KERNELS.pop(("user", "Scale"), None)
        registry._find_kernel.cache_clear()

    request.addfinalizer(unregister_kernel)
    for factor in (2, 3):
        unregister_kernel()
        registry.kernel("Scale", domain="user", traceable=True)(lambda x, /, factor=factor: x * factor)
        assert_array_equal(qrun.Session(tmp_path / "m.onnx", threads=1).run(feeds)["y"], [-factor] * 3)


def test_a_plan_that_was_traced_under_a_higher_limit_is_not_used(tmp_path, monkeypatch):
    feeds = {"x": np.ones(1, np.float32)}
    model = make_model([make_node("Expand", ["x", "shape"], ["y"])], feeds, {"shape": [1000]}, ["y"])
    onnx.save(model, tmp_path / "m.onnx")
    monkeypatch.setenv("QRUN_MAX_TENSOR_BYTES", "100")
    first, second = (qrun.Session(tmp_path / "m.onnx", threads=1) for _ in range(2))
    with monkeypatch.context() as context:
        context.delenv("QRUN_MAX_TENSOR_BYTES")
        assert_array_equal(first.run(feeds)["y"], np.ones(1000))
    with pytest.raises(KernelError, match="too large"):
        second.run(feeds)
