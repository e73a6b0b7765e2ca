"""A MatMulInteger model with a dynamic row count, for tests of the runtime."""

import numpy as np

from tests.support.model_builder import make_single_node_model

rng = np.random.default_rng(0)
WEIGHTS = rng.integers(-128, 128, (300, 200), np.int8)
MODEL, _ = make_single_node_model("MatMulInteger", [np.zeros((1, 300), np.uint8), WEIGHTS])


def is_matmul_correct(session, row_count):
    """Return whether `session`, which runs MODEL, is exact on a seeded input of `row_count` rows."""
    x = np.random.default_rng(row_count).integers(0, 256, (row_count, 300), np.uint8)
    return np.array_equal(session.run({"x0": x})["y0"], x.astype(np.float64) @ WEIGHTS)
