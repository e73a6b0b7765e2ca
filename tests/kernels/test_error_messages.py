"""Errors for invalid inputs and attributes name the node, the cause and a remedy."""

import numpy as np
import pytest
from onnx import TensorProto

import qrun
from tests.kernels.single_node import run_node

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "cause"),
    [
        ("Add", [X, X.T], {}, "do not broadcast"),
        ("Add", [X, np.int64(1)], {}, "types must be equal"),
        ("Div", [np.int64([1, 2]), np.int64([1, 0])], {}, "by zero"),
        ("Div", [np.arange(99), np.arange(99)], {"fed_indices": (0, 1)}, "by zero"),
        ("Where", [X, X, X], {}, "condition is float32"),
        ("Clip", [X, X], {}, "min has shape"),
        ("PRelu", [X[0], X], {}, "slope has shape"),
        ("Gelu", [X], {"approximate": "fast"}, "approximate is 'fast'"),
        ("Softmax", [X], {"axis": 2}, "axis 2 is out of range"),
        ("Cast", [np.array(["one"], object)], {"to": TensorProto.FLOAT}, "'one' is not a number"),
        ("Reshape", [X, [4, -1]], {}, "cannot take the shape"),
        ("Reshape", [X, [-1, -1]], {}, "cannot take the shape"),
        ("Reshape", [X, [-2, -3]], {}, "cannot take the shape"),
        ("Squeeze", [X, [0]], {}, "axes is"),
        ("Unsqueeze", [X, [0, -4]], {}, "repeats an axis"),
        ("Transpose", [X], {"perm": [0, 0]}, "perm is"),
        ("Concat", [X, X.T], {"axis": 0}, "input 1 has"),
        ("Split", [X], {"axis": 1, "outputs": 2, "opset": 13}, "do not split"),
        ("Slice", [X, [0], [1], [0], [0]], {}, "steps"),
        ("Gather", [X, np.int64(2)], {}, "index 2 is out of range"),
        ("Gather", [X, [0, -3]], {"fed_indices": (0, 1)}, "index -3 is out of range"),
        ("Pad", [X, [1, 1]], {}, "pads is"),
        ("Pad", [X, [0, -2, 0, -2]], {}, "removes more"),
        ("Pad", [X, [0, 2**40, 0, 0]], {}, "too large"),
        ("Expand", [X, [2**40, 1, 1]], {}, "too large"),
        ("Tile", [X, [2**20, 2**20]], {}, "too large"),
        ("ConstantOfShape", [[-1]], {}, "shape is"),
        ("SpaceToDepth", [X[None, None]], {"blocksize": 2}, "3 columns"),
        ("ArgMax", [X[:0]], {}, "is empty"),
        ("LayerNormalization", [X, X[:, 0]], {}, "do not broadcast"),
        ("GroupNormalization", [X, X[0], X[0]], {"num_groups": 2}, "num_groups is 2"),
        ("BatchNormalization", [X, X[0], X[0], X[0], X[:, 0]], {}, "var has shape"),
        ("MaxPool", [X[None]], {"kernel_shape": [4]}, "kernel spans 4"),
    ],
)
def test_error_names_node_cause_and_remedy(backend, op_type, inputs, options, cause):
    with pytest.raises(qrun.QrunError, match=cause) as caught:
        run_node(backend, op_type, *inputs, **options)
    assert "'node'" in caught.value.cause
    assert caught.value.remedy
