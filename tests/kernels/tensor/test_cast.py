"""Cast on values that ONNX Runtime leaves to the CPU, and to dtypes that it has no kernel for."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.kernels.single_node import run_node


def test_float_to_integer_is_deterministic(backend):
    x = np.float32([np.nan, np.inf, -3e30, -1.9, 300.7])
    assert run_node(backend, "Cast", x, to=TensorProto.INT32).tolist() == [0, 2**31 - 1, -(2**31), -1, 300]
    assert run_node(backend, "Cast", x, to=TensorProto.INT64).tolist() == [0, 2**63 - 1, -(2**63), -1, 300]
    assert run_node(backend, "Cast", x, to=TensorProto.UINT8).tolist() == [0, 255, 0, 255, 44]


@pytest.mark.parametrize(
    ("to", "ulp"),
    [(TensorProto.FLOAT16, 2**-10), (TensorProto.BFLOAT16, 2**-7), (TensorProto.FLOAT8E5M2, 0.25)],
)
def test_float64_rounds_once(backend, to, ulp):
    x = np.array([1 + ulp / 2 + 2**-40, 1 + ulp / 2, -1 - 1.5 * ulp + 2**-40])
    assert run_node(backend, "Cast", x, to=to).astype(float).tolist() == [1 + ulp, 1, -1 - ulp]
    assert float(run_node(backend, "Cast", x[0], to=to)) == 1 + ulp


@pytest.mark.parametrize(
    ("round_mode", "saturate", "expected"),
    [
        ("up", 1, [0, 127, 128, 128, 254, 255]),
        ("down", 1, [0, 127, 127, 127, 254, 255]),
        ("nearest", 0, [255, 127, 127, 128, 255, 255]),
    ],
)
def test_cast_to_powers_of_two(backend, round_mode, saturate, expected):
    x = np.float32([0, 1, 1.25, 1.5, np.inf, np.nan])
    y = run_node(
        backend, "Cast", x, to=TensorProto.FLOAT8E8M0, opset=24, round_mode=round_mode, saturate=saturate
    )
    assert y.view(np.uint8).tolist() == expected


@pytest.mark.parametrize(
    ("to", "expected"),
    [
        (TensorProto.INT4, [0, -8, -2, 0, 3, 7, 0, 0, 0]),
        (TensorProto.UINT4, [0, 0, 0, 0, 3, 7, 8, 0, 0]),
        (TensorProto.INT2, [0, 0, -2, 0, 0, 0, 0, 0, 0]),
        (TensorProto.UINT2, [0, 0, 0, 0, 3, 0, 0, 0, 0]),
    ],
)
def test_floats_out_of_range_cast_to_zero_in_narrow_integers(backend, to, expected):
    x = np.float32([-9, -8.5, -2, -0.5, 3, 7.5, 8, np.inf, np.nan])
    assert run_node(backend, "Cast", x, to=to, opset=25).astype(np.int32).tolist() == expected
