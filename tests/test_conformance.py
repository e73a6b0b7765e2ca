"""ONNX's own test runner on qrun.backend. docs/conformance.md lists the cases that are expected to fail."""

import fnmatch
import re
import unittest
import warnings
from pathlib import Path

import numpy as np
import onnx.backend.test
import pytest
from numpy.testing import assert_array_equal
from onnx import helper
from onnx.backend.test.loader import load_model_tests

import qrun.backend
from qrun import QrunError
from tests.support.model_builder import make_model

PAGE = (Path(__file__).parents[1] / "docs" / "conformance.md").read_text(encoding="utf-8")
KNOWN_FAILURES = re.findall(r"^\| `(\S+)` \| (\d+) \| (.+) \|$", PAGE, re.MULTILINE)

with warnings.catch_warnings(action="ignore"):  # The case generators overflow on purpose.
    SUITES = onnx.backend.test.BackendTest(qrun.backend, __name__).test_cases
CASES = {
    name.removesuffix("_cpu"): run
    for suite in ("OnnxBackendNodeModelTest", "OnnxBackendSimpleModelTest")
    for name, run in vars(SUITES[suite]).items()
    if name.endswith("_cpu")
}


def mark_known_failure(name):
    marks = [
        pytest.mark.xfail(reason=reason, strict=True)
        for pattern, _, reason in KNOWN_FAILURES
        if fnmatch.fnmatchcase(name, pattern)
    ]
    return pytest.param(name, marks=marks)


parametrize_cases = pytest.mark.parametrize("name", list(map(mark_known_failure, CASES)))


def run_case(name, backend):
    try:
        CASES[name](None, backend=backend)
    except unittest.SkipTest as error:  # The runner would skip a model that qrun cannot run.
        pytest.fail(str(error))


@parametrize_cases
def test_case_on_numpy(name):
    run_case(name, "numpy")


def test_each_known_failure_matches_its_documented_case_count():
    counts = {pattern: int(count) for pattern, count, _ in KNOWN_FAILURES}
    assert counts
    assert {pattern: len(fnmatch.filter(CASES, pattern)) for pattern in counts} == counts


def test_the_sequence_case_that_the_runner_cannot_compare(backend):
    (case,) = (case for case in load_model_tests(kind="node") if case.name == "test_loop16_seq_none")
    ((inputs, (expected,)),) = case.data_sets
    (actual,) = qrun.backend.run_model(case.model, inputs, backend=backend)
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_array_equal(actual_tensor, expected_tensor, strict=True)


def test_inputs_and_outputs_match_by_position_or_by_name():
    a = np.float32([5, 7])
    b = np.float32([1, 2])
    model = make_model([helper.make_node("Sub", ["a", "b"], ["a/b"])], {"a": a, "b": b}, {}, ["a/b"])
    prepared = qrun.backend.prepare(model)
    assert prepared.run([a, b])[0].tolist() == prepared.run({"b": b, "a": a})["a/b"].tolist() == [4, 5]
    with pytest.raises(QrunError, match="one for each of"):
        prepared.run(a)
    with pytest.raises(QrunError, match="Use CPU"):
        qrun.backend.prepare(model, "CUDA")


def test_run_node_follows_the_opset():
    node = helper.make_node("Softmax", ["x"], ["y"])
    x = np.zeros((1, 2, 2), np.float32)
    assert qrun.backend.run_node(node, [x])[0].max() == 0.5
    assert qrun.backend.run_node(node, [x], opset_version=11)[0].max() == 0.25


def test_a_model_with_an_unknown_operator_is_not_compatible():
    for op_type, expected in (("Relu", True), ("Unheard", False)):
        model = make_model([helper.make_node(op_type, ["x"], ["y"])], {"x": np.float32(0)}, {}, ["y"])
        assert qrun.backend.is_compatible(model) is expected
