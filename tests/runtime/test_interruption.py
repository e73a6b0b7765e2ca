"""Long native work returns to Python often enough for Ctrl-C, and splitting it changes no result."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qrun
from qrun.jit.thread_pool import ThreadPool
from tests.support.model_builder import make_single_node_model
from tests.support.ort_oracle import run_ort


@pytest.fixture
def native_calls(monkeypatch):
    calls = []
    run = ThreadPool.run

    def record_calls(self, call_ranges, *arguments):
        call_ranges = list(call_ranges)
        calls.extend(call_ranges)
        return run(self, call_ranges, *arguments)

    monkeypatch.setattr(ThreadPool, "run", record_calls)
    return calls


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("timings", [None, []])
def test_one_large_matmul_takes_several_calls(threads, timings, native_calls):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, (2048, 2048)).astype(np.float32) for _ in range(2))
    model, feeds = make_single_node_model("MatMul", [a, b])
    assert_array_equal(qrun.Session(model, threads=threads).run(feeds, timings=timings)["y0"], a @ b)
    assert len(native_calls) > 1


@pytest.mark.parametrize("cycle_budget", [1, 3000, 100_000])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_loop_is_split_between_and_within_iterations(cycle_budget, threads, native_calls, monkeypatch):
    rng = np.random.default_rng(0)
    x, w, r = (rng.normal(0, 0.2, shape).astype("f") for shape in ((200, 3, 8), (1, 256, 8), (1, 256, 64)))
    model, feeds = make_single_node_model("LSTM", [x, w, r], hidden_size=64)
    unsplit = qrun.Session(model, threads=1).run(feeds)["y0"]
    unsplit_call_count = len(native_calls)
    monkeypatch.setattr("qrun.runtime.native.program._CYCLES_BETWEEN_SIGNALS", cycle_budget)
    monkeypatch.setattr("qrun.jit.thread_pool._MIN_CYCLES_TO_WAKE_WORKERS", 0)
    actual = qrun.Session(model, threads=threads).run(feeds)["y0"]
    assert len(native_calls) > 2 * unsplit_call_count
    assert_array_equal(actual, unsplit, strict=True)
    assert_allclose(actual, run_ort(model, feeds)[0], atol=1e-5)


@pytest.mark.parametrize(("op_type", "dtype"), [("MatMul", np.int64), ("MatMulInteger", np.int8)])
def test_numpy_matmul_and_packing_work_in_blocks(op_type, dtype, backend, monkeypatch):
    monkeypatch.setattr("qrun.numerics.matmul_conv._MAX_BLAS_MACS", 200_000)
    monkeypatch.setattr("qrun.numerics.matmul_conv._MAX_SCALAR_MACS", 200_000)
    monkeypatch.setattr("qrun.compiler.packing.weights._MAX_COPY_BYTES", 1)
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-128, 128, shape).astype(dtype) for shape in ((2, 23, 300), (300, 100)))
    model, feeds = make_single_node_model(op_type, [a, b])
    assert_array_equal(qrun.Session(model, backend=backend).run(feeds)["y0"], a.astype(np.int64) @ b)
