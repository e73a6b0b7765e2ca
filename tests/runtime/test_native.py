"""Retracing for dynamic shapes, input layouts, result ownership and ISA selection on the native backend."""

import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx.helper import make_node

import qrun
from qrun.runtime.native.tracer import Tracer
from tests.support.matmul_model import MODEL, WEIGHTS, is_matmul_correct, rng
from tests.support.model_builder import make_model


def test_a_second_trace_serves_all_later_lengths(monkeypatch):
    traces = []
    trace_region = Tracer.trace_region
    monkeypatch.setattr(
        Tracer, "trace_region", lambda *arguments: traces.append(1) or trace_region(*arguments)
    )
    nodes = [make_node("Softmax", ["x"], ["p"]), make_node("Shape", ["p"], ["shape"], end=1)]
    nodes += [
        make_node("Concat", ["shape", "rest"], ["new"], axis=0),
        make_node("Reshape", ["p", "new"], ["y"]),
    ]
    session = qrun.Session(make_model(nodes, {"x": np.float32(0)}, {"rest": np.array([2, -1])}, ["y"]))
    for rows in range(3, 60):
        y = session.run({"x": np.zeros((rows, 8), np.float32)})["y"]
        assert_array_equal(y, np.full((rows, 2, 4), 0.125, np.float32), strict=True)
    assert len(traces) == 2


@pytest.mark.parametrize(
    "change_layout", [np.asfortranarray, lambda x: x[::-1].copy()[::-1], lambda x: np.repeat(x, 2, 1)[:, ::2]]
)
def test_inputs_may_have_any_strides(change_layout):
    session, x = qrun.Session(MODEL), rng.integers(0, 256, (9, 300), np.uint8)
    for feed in (x, change_layout(x), change_layout(x), x):
        assert_array_equal(session.run({"x0": feed})["y0"], x.astype(np.int64) @ WEIGHTS)


def test_results_share_no_memory():
    nodes = [
        make_node("Neg", ["x"], ["a"]),
        make_node("Identity", ["a"], ["b"]),
        make_node("Identity", ["x"], ["c"]),
    ]
    session, x = qrun.Session(make_model(nodes, {"x": np.float32(0)}, {}, "abc")), np.ones(50, np.float32)
    arrays = [x, *session.run({"x": x}).values(), *session.run({"x": x}).values()]
    assert not any(np.shares_memory(a, b) for index, a in enumerate(arrays) for b in arrays[:index])


def test_an_instruction_set_that_the_cpu_lacks_is_rejected(monkeypatch):
    monkeypatch.setenv("QRUN_ISA", "avx2" if os.uname().machine in ("aarch64", "arm64") else "neon")
    with pytest.raises(qrun.QrunError, match="this CPU lacks"):
        is_matmul_correct(qrun.Session(MODEL), 2)
