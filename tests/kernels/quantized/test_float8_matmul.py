"""QLinearMatMul on float8 operands."""

import ml_dtypes
import numpy as np

from tests.kernels.single_node import run_node


def test_qlinear_matmul_on_float8_saturates_to_the_output_dtype(backend):
    float8 = ml_dtypes.float8_e4m3fn
    a = np.array([[1.5, -2], [448, 448]], float8)
    b = np.array([[4], [0.5]], float8)
    scale = np.float32(1)
    zero_point = np.zeros((), float8)
    for y_zero_point, expected in ((zero_point, [2.5, 448]), (np.uint8(3), [5, 255])):
        y = run_node(
            backend,
            "QLinearMatMul",
            a,
            scale,
            zero_point,
            b,
            scale,
            zero_point,
            2 * scale,
            y_zero_point,
            opset=29,
        )
        assert (y.dtype, y.astype(float).ravel().tolist()) == (y_zero_point.dtype, expected)
