"""The QONNX quantizers against Python's decimal rounding, ml_dtypes' small floats and worked examples."""

import decimal

import ml_dtypes
import numpy as np
import pytest

from qrun import QrunError
from tests.support.ort_oracle import make_contrib_model, run_on_both_backends

MODES = {"ROUND": "HALF_EVEN", "half_even": "HALF_EVEN", "CEIL": "CEILING", "floor": "FLOOR"}
MODES |= {mode: mode for mode in ("UP", "DOWN", "HALF_UP", "HALF_DOWN")}


def run_operator(op_type, *inputs, domain="qonnx.custom_op.general", **attributes):
    return run_on_both_backends(
        *make_contrib_model(op_type, list(map(np.float32, inputs)), domain, **attributes)
    )[0].tolist()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "signed, narrow, low, high", [(1, 0, -8, 7), (1, 1, -7, 7), (0, 0, 0, 15), (0, 1, 0, 14)]
)
def test_the_zero_point_is_added_before_rounding(mode, signed, narrow, low, high):
    x = np.arange(-80, 80) / 8
    shifted = (decimal.Decimal(min(max(2 * value + 3, low), high)) for value in x.tolist())
    expected = [(int(value.to_integral_value(f"ROUND_{MODES[mode]}")) - 3) / 2 for value in shifted]
    assert run_operator("Quant", x, 0.5, 3, 4, signed=signed, narrow=narrow, rounding_mode=mode) == expected


@pytest.mark.parametrize("domain", ["qonnx.custom_op.general", "onnx.brevitas", "finn.custom_op.general"])
def test_one_signed_bit_is_a_sign(domain):
    x = [-3, -1e-9, -0.0, 0, 0.1]
    assert run_operator("IntQuant", x, 2, 0, 1, domain=domain, signed=1, narrow=0) == [-2, -2, 2, 2, 2]
    assert run_operator("BipolarQuant", x, 2, domain=domain) == [-2, -2, 2, 2, 2]


def test_parameters_broadcast():
    y = run_operator("Quant", [-9, 0.3, 9], [[1], [0.25], [2]], 0, [[2], [4], [1]], signed=1, narrow=0)
    assert y == [[-2, 0, 1], [-2, 0.25, 1.75], [-2, 2, 2]]


def test_both_versions_of_trunc():
    x = [-40, -0.5, 1.7, 1.8, 5, 40]  # The quantized values are -80, -1, 3, 4, 10 and 80.
    assert run_operator("Trunc", x, 0.5, 0, 8, 6) == [-10, -0.5, 0, 0.5, 1, 10]
    assert run_operator("Trunc", x, 0.5, 0, 8, 2, 4) == [-16, -2, 0, 2, 4, 14]
    assert run_operator("Trunc", x, 0.5, 4, 8, 2, 4, signed=0, rounding_mode="ROUND") == [-2, 0, 2, 2, 6, 28]


@pytest.mark.parametrize(
    "dtype, layout",
    [
        (ml_dtypes.float8_e4m3fn, (4, 3, 7)),
        (ml_dtypes.float8_e5m2, (5, 2, 15)),
        (ml_dtypes.float4_e2m1fn, (2, 1, 1)),
    ],
)
def test_small_floats(dtype, layout):
    max_value = float(ml_dtypes.finfo(dtype).max)
    x = np.outer(np.arange(-32, 33), 2.0 ** np.arange(-22, 14)).ravel()
    expected = x.clip(-max_value, max_value).astype(dtype).astype(float) / 4
    assert run_operator("FloatQuant", x / 4, 0.25, *layout, max_value) == expected.tolist()


def test_overflow_without_saturation():
    inputs = [-9, 5.1, 7], 1, 2, 1, 1, 6
    assert run_operator("FloatQuant", *inputs, saturation=0, has_inf=1) == [-np.inf, 6, np.inf]
    np.testing.assert_equal(run_operator("FloatQuant", *inputs, saturation=0, has_nan=1), [np.nan, 6, np.nan])


@pytest.mark.parametrize("bits, mode, cause", [(0, "ROUND", "bit width is 0"), (4, "NEAR", "one of ROUND")])
def test_invalid_bit_width_and_rounding_mode_are_rejected(bits, mode, cause):
    with pytest.raises(QrunError, match=cause):
        run_operator("Quant", [1], 1, 0, bits, rounding_mode=mode)
