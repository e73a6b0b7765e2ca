"""Expanding an integer operator to QDQ form keeps its meaning."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrun
from qrun.analysis.sensitivity.qdq.expand_to_qdq import QdqGraph
from tests.support.model_builder import make_single_node_model
from tests.support.ort_oracle import run_ort

A = np.arange(9, dtype=np.uint8).reshape(3, 3)
HALF, ZERO = np.float32(0.5), np.uint8(0)


@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        ("QGemm", [A, HALF, ZERO, A, HALF, ZERO, None, np.float32(8)]),
        ("MatMulIntegerToFloat", [A, A, np.float32([1, 2, 4]), HALF, ZERO, ZERO]),
    ],
)
def test_unusual_scales_keep_their_meaning(op_type, inputs):
    model, feeds = make_single_node_model(op_type, inputs, domain="com.microsoft")
    expanded = QdqGraph(qrun.Session(model).graph).graph
    assert_array_equal(qrun.Session(expanded).run(feeds)["y0"], run_ort(model, feeds)[0], strict=True)
