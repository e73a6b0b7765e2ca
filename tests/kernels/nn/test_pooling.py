"""Pooling operators with random windows against ONNX Runtime."""

import numpy as np
import pytest

from tests.support.ort_oracle import assert_node_matches_ort, make_array_generators

draw_normal, _ = make_array_generators()


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
def test_pooling_with_random_windows_matches_ort(backend, op_type):
    rng = np.random.default_rng(3)
    for case_index in range(18):
        rank = 1 + case_index % 3
        kernel_shape = rng.integers(2, 4, rank)
        options = {
            "kernel_shape": kernel_shape.tolist(),
            "strides": rng.integers(1, 4, rank).tolist(),
            "dilations": rng.integers(1, 3, rank).tolist(),
            "pads": rng.integers(0, [*kernel_shape, *kernel_shape]).tolist(),
            "ceil_mode": int(rng.integers(2)),
        }
        x = draw_normal(2, 3, *rng.integers(5, 9, rank))
        random_bit = int(rng.integers(2))
        if op_type == "MaxPool" and case_index % 2:
            x = (x * 2).astype(np.int8)
            options |= {"outputs": 1 + random_bit, "storage_order": case_index % 4 // 2}
        elif op_type != "MaxPool":
            options |= {"p": 1 + random_bit} if op_type == "LpPool" else {"count_include_pad": random_bit}
        assert_node_matches_ort(backend, op_type, [x], options, 3e-6)
