"""Slice and Pad on random arguments and edge cases."""

import numpy as np
import pytest

from tests.kernels.single_node import run_node
from tests.support.ort_oracle import assert_node_matches_ort, make_array_generators

normal, _ = make_array_generators()
INT64_MAX = 2**63 - 1
IMAGE = normal(2, 4, 3, 6)


def test_random_slices(backend):
    random = np.random.default_rng(1)
    for _ in range(40):
        starts, ends = random.choice([*range(-8, 9), -INT64_MAX], (2, 2))
        steps = random.choice([-3, -2, -1, 1, 2, 3, 2**40], 2)
        assert_node_matches_ort(backend, "Slice", [IMAGE, starts, ends, [-1, 1], steps], {})


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_random_pads(backend, mode):
    random = np.random.default_rng(2)
    for _ in range(10):
        assert_node_matches_ort(
            backend, "Pad", [normal(2, 5, 6), random.integers(-1, 3, 4), None, [-1, 1]], {"mode": mode}
        )


def test_reflection_wider_than_the_input(backend):
    y = run_node(backend, "Pad", np.float32([0, 1, 2]), [4, 3], mode="reflect")
    assert y.tolist() == [0, 1, 2, 1, 0, 1, 2, 1, 0, 1]
