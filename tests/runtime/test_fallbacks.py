"""Only untraceable nodes and model errors fall back to NumPy, and `profile` says why."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qrun
from qrun.compiler.lowering import contractions
from qrun.errors import KernelError
from tests.support.cli_runner import run_cli as run_command
from tests.support.model_builder import ModelBuilder, make_single_node_model
from tests.support.ort_oracle import run_ort


@pytest.mark.parametrize("error_type", [NameError, AttributeError, TypeError, ValueError, KeyError])
@pytest.mark.parametrize("is_first_node", [True, False])
def test_a_bug_in_the_compiler_is_raised(error_type, is_first_node, monkeypatch):
    def raise_error(*arguments, **options):
        raise error_type("typo")

    monkeypatch.setattr(contractions, "build_gemm", raise_error)
    graph = ModelBuilder()
    x = graph.add_feed(np.ones((3, 4), np.float32))
    y = graph.add_node(
        "MatMul", x if is_first_node else graph.add_node("Neg", x), np.ones((4, 5), np.float32)
    )
    with pytest.raises(RuntimeError, match="MatMul.*typo"):
        qrun.Session(graph.build_model(y)).run(graph.feeds)


def test_an_invalid_model_is_a_kernel_error_whatever_tracing_raises():
    graph = ModelBuilder()
    y = graph.add_node(
        "Transpose", graph.add_node("Neg", graph.add_feed(np.ones((3, 4), np.float32))), perm=[0, 0]
    )
    with pytest.raises(KernelError, match="Transpose"):
        qrun.Session(graph.build_model(y)).run(graph.feeds)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_kernel_that_needs_concrete_sizes_runs_on_changing_shapes(mode):
    model, _ = make_single_node_model(
        "Resize", [np.float32(0), None, np.float32([1, 1, 1.5, 0.7])], mode=mode
    )
    session = qrun.Session(model)
    for size in (6, 7, 10):
        feeds = {"x0": np.random.default_rng(size).random((1, 2, size, size + 3), np.float32)}
        assert_allclose(session.run(feeds)["y0"], run_ort(model, feeds)[0], atol=1e-5, strict=True)


@pytest.mark.parametrize("step", [2**63 - 1, -(2**63), 2**62])
@pytest.mark.parametrize("is_fed", [False, True])
def test_a_slice_step_near_the_int64_limit_on_changing_shapes(step, is_fed):
    start, end = (1, 2**63 - 1) if step > 0 else (-2, -(2**63))
    graph = ModelBuilder()
    x = graph.add_feed(np.float32(0))
    steps = graph.add_feed([step]) if is_fed else [step]
    y = graph.add_node("Neg", graph.add_node("Slice", graph.add_node("Abs", x), [start], [end], [0], steps))
    session = qrun.Session(graph.build_model(y))
    for row_count in (5, 6, 9, 4):
        value = np.arange(row_count * 3, dtype=np.float32).reshape(-1, 3)
        assert_array_equal(session.run({**graph.feeds, x: value})[y], -value[start:end:step], strict=True)


def test_profile_gives_the_reason_for_each_fallback(tmp_path):
    graph = ModelBuilder()
    x = graph.add_feed(np.ones((4, 4), np.float32))
    wide = graph.add_node("Cast", graph.add_node("Neg", x), to=onnx.TensorProto.DOUBLE)
    onnx.save(graph.build_model(graph.add_node("Det", wide)), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", graph.feeds[x])
    arguments = ("profile", tmp_path / "model.onnx", "-i", tmp_path / "x.npy")
    nodes = run_command(*arguments, "--json").json["nodes"]
    reasons = {node["op_type"]: node["fallback_reason"] for node in nodes}
    assert reasons["Neg"] is None
    assert "float64" in reasons["Cast"]
    assert reasons["Det"] == "the operator has no native implementation"
    text = run_command(*arguments).stdout
    assert reasons["Cast"] in text and reasons["Det"] in text
