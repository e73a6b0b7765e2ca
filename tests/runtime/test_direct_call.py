"""A repeated run takes a shortcut to the machine code, and keeps every guarantee of the full run."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx.helper import make_node

import qrun
from qrun.runtime.plan import Plan
from tests.support.model_builder import make_model, make_single_node_model


@pytest.mark.parametrize("size", [6, 60_000])
def test_repeated_runs_skip_the_plan_and_return_new_arrays(size, monkeypatch):
    nodes = [make_node("Neg", ["x"], ["n"]), make_node("Reshape", ["n", "shape"], ["b"])]
    nodes.append(make_node("Add", ["x", "x"], ["a"]))
    x = np.arange(size, dtype=np.float32)
    session = qrun.Session(make_model(nodes, {"x": x}, {"shape": np.array([2, -1])}, ["a", "b"]), threads=1)
    results = [session.run({"x": x + index}) for index in (0, 1)]
    monkeypatch.delattr(Plan, "run")
    results += [session.run({"x": x + index}) for index in (2, 3)]
    for index, result in enumerate(results):
        assert list(result) == ["a", "b"]
        assert_array_equal(result["a"], 2 * (x + index), strict=True)
        assert_array_equal(result["b"], -(x + index).reshape(2, -1), strict=True)


def test_feeds_that_need_a_conversion_or_a_copy_get_it_in_every_run():
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    session = qrun.Session(make_single_node_model("Neg", [x])[0], threads=1)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    variants = [x, x.astype(">f4"), x.astype(np.int32), x.T.copy().T, x.repeat(2, 1)[:, ::2], unaligned]
    for feed in [variant for variant in variants for _ in range(3)]:
        result = session.run({"x0": feed})["y0"]
        assert_array_equal(result, -x, strict=True)
        assert result.flags.c_contiguous


def test_a_run_depends_on_the_values_of_a_shape_input():
    x = np.arange(12, dtype=np.float32)
    nodes = [make_node("Reshape", ["x", "shape"], ["r"]), make_node("Neg", ["r"], ["y"])]
    session = qrun.Session(make_model(nodes, {"x": x, "shape": np.array([0])}, {}, ["y"]), threads=1)
    for shape in [(3, 4), (3, 4), (3, 4), (2, 6)]:
        assert_array_equal(session.run({"x": x, "shape": np.array(shape)})["y"], -x.reshape(shape))


def test_an_index_out_of_range_is_reported_in_a_repeated_run():
    table = np.arange(10, dtype=np.float32)
    indices = np.full(100, 3)
    session = qrun.Session(make_single_node_model("Gather", [table, indices], fed_indices=(1,))[0], threads=1)
    for _ in range(3):
        assert_array_equal(session.run({"x1": indices})["y0"], table[indices])
    with pytest.raises(qrun.QrunError, match="Gather"):
        session.run({"x1": indices + 7})
