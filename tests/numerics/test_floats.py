"""The accuracy and the summation order of the float primitives."""

import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from qrun.numerics import elementary
from qrun.numerics.dispatch import fma
from qrun.numerics.reductions import reduce_sum


def round_to_float32(value):
    approximation = np.float32(float(value))
    candidates = [
        np.nextafter(approximation, np.float32(-np.inf)),
        approximation,
        np.nextafter(approximation, np.float32(np.inf)),
    ]
    return min(
        candidates,
        key=lambda candidate: (abs(Fraction(float(candidate)) - value), int(candidate.view(np.int32)) & 1),
    )


@pytest.mark.parametrize("scale", [1.0, 2.0**-130])
def test_fma_rounds_once_where_float64_would_round_twice(scale):
    rng = np.random.default_rng(0)
    c = (rng.uniform(1, 2, 300) * scale).astype(np.float32)
    perturbation = rng.integers(1, 5, 300) * 2.0**-23
    a = ((1 + perturbation) * 2.0**-30).astype(np.float32)
    b = ((1 - perturbation) * np.spacing(c).astype(np.float64) * 2.0**29).astype(np.float32)
    expected = [
        round_to_float32(Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)))
        for x, y, z in zip(a, b, c, strict=True)
    ]
    assert np.any((a.astype(np.float64) * b + c).astype(np.float32) != expected), (
        "the data must contain a double-rounding case"
    )
    assert_array_equal(fma(a, b, c), expected)


@pytest.mark.parametrize(
    ("name", "max_magnitude", "max_ulps"),
    [("exp", 88, 1.5), ("erf", 5, 6), ("tanh", 11, 6), ("sin", 9e3, 2.5), ("cos", 9e3, 2.5)],
)
def test_elementary_functions_stay_within_their_ulp_bounds(name, max_magnitude, max_ulps):
    rng = np.random.default_rng(1)
    x = np.concatenate(
        [rng.uniform(-max_magnitude, max_magnitude, 50_000), rng.normal(size=50_000) ** 3 / 4]
    ).astype(np.float32)
    expected = np.array([getattr(math, name)(value) for value in x.tolist()])
    error = np.abs(getattr(elementary, name)(x) - expected) / np.spacing(np.abs(expected).astype(np.float32))
    assert error.max() <= max_ulps


def test_logarithms_match_the_rounded_float64_result():
    x = np.random.default_rng(4).integers(1, 0x7F800000, 20_000, np.int32).view(np.float32)
    assert_array_equal(elementary.log(x), np.array([math.log(value) for value in x.tolist()], np.float32))
    x = np.concatenate([x, -x[x < 1]])
    assert_array_equal(elementary.log1p(x), np.array([math.log1p(value) for value in x.tolist()], np.float32))
    with np.errstate(all="ignore"):
        assert_array_equal(
            elementary.log(np.float32([0, -1, np.inf, np.nan])), [-np.inf, np.nan, np.inf, np.nan]
        )


def test_sine_is_accurate_for_large_arguments():
    x = (10.0 ** np.random.default_rng(2).uniform(4, 38, 5000)).astype(np.float32)
    assert np.abs(elementary.sin(x) - [math.sin(value) for value in x.tolist()]).max() < 2e-7


def test_asymptotes_are_reached_exactly():
    x = np.array([-np.inf, -200, 200, np.inf, np.nan], np.float32)
    with np.errstate(all="ignore"):
        assert_array_equal(elementary.exp(x), [0, 0, np.inf, np.inf, np.nan])
        assert_array_equal(elementary.erf(x), [-1, -1, 1, 1, np.nan])
        assert_array_equal(elementary.tanh(x), [-1, -1, 1, 1, np.nan])


@pytest.mark.parametrize("shape", [(1, 5), (1, 1000), (3, 333), (2, 70_000)])
def test_reduce_sum_uses_sixteen_lanes_then_a_tree_reduction(shape):
    x = np.random.default_rng(3).normal(size=shape).astype(np.float32)
    for row, actual in zip(x, reduce_sum(x, (1,)), strict=True):
        lanes = [np.float32(0)] * 16
        for index, value in enumerate(row):
            lanes[index % 16] += value
        for half in (8, 4, 2, 1):
            lanes = [lanes[index] + lanes[index + half] for index in range(half)]
        assert actual[0] == lanes[0]
