import numpy as np
import pytest

from tests.support.ort_oracle import assert_node_matches_ort, make_case

ML = {"domain": "ai.onnx.ml"}
X = np.float32([[1, -2], [0.5, 3]])
CATEGORIES = {"cats_int64s": [4, 7], "cats_strings": ["a", "é"], **ML}
CASES = [
    make_case("CategoryMapper", np.array([["é", "x", "a"]], object), **CATEGORIES),
    make_case("CategoryMapper", np.int64([7, 0]), default_string="?", **CATEGORIES),
    make_case("Scaler", X, offset=[1.0, 2.0], scale=[0.5, 4.0], **ML),
    make_case("LinearRegressor", X, coefficients=[1.0, 2.0], intercepts=[0.5], **ML),
    make_case(
        "LinearClassifier",
        X,
        coefficients=[1.0, 2.0, 3.0, -1.0],
        intercepts=[0.5, 0.0],
        classlabels_strings=["no", "yes"],
        outputs=2,
        **ML,
    ),
]


@pytest.mark.parametrize(("op_type", "inputs", "options"), CASES)
def test_agrees_with_onnx_runtime(op_type, inputs, options, backend):
    assert_node_matches_ort(backend, op_type, inputs, options)
