"""A small model runs on NumPy until its time budget is spent, and then natively."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrun
from qrun.analysis.verification import tiered_runner
from qrun.runtime.native.executor import NativeExecutor
from tests.support.model_builder import make_single_node_model


@pytest.mark.parametrize(
    ("budget", "size", "isa", "expected_native_count"),
    [(1e9, 10, "", 0), (0, 10, "", 3), (1e9, 1 << 19, "", 3), (1e9, 10, "portable", 3)],
)
def test_the_backend_depends_on_the_budget_and_the_size(
    budget, size, isa, expected_native_count, monkeypatch
):
    native_runs = []
    run = NativeExecutor.run
    monkeypatch.setattr(NativeExecutor, "run", lambda *arguments: native_runs.append(1) or run(*arguments))
    monkeypatch.setattr(tiered_runner, "NUMPY_BUDGET_SECONDS", budget)
    monkeypatch.setenv("QRUN_ISA", isa)
    x = np.arange(size, dtype=np.float32)
    runner = tiered_runner.TieredRunner(qrun.Session(make_single_node_model("Neg", [x])[0], threads=1))
    for index in range(3):
        assert_array_equal(runner.run({"x0": x + index}, ["y0"])["y0"], -(x + index), strict=True)
    assert len(native_runs) == expected_native_count
