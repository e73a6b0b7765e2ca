"""Metrics of the difference between an actual and an expected tensor."""

import math
from dataclasses import dataclass, replace

import numpy as np

from qrun.graph.dtypes import is_float, is_integer
from qrun.numerics.tensor_like import Array

_MAX_LISTED_MISMATCHES = 5  # The length of `Diff.worst`, which reports print in full.


@dataclass(frozen=True)
class Tolerance:
    """Integers may differ by `steps` LSB, and floats by `atol + rtol * |expected|`. Defaults are ONNX's.

    `exact` requires bit-identical floats, so 0 and -0 differ. Any NaN matches any other.
    """

    rtol: float = 1e-3
    atol: float = 1e-7
    steps: int = 0
    exact: bool = False


EXACT = Tolerance(0.0, 0.0, exact=True)


@dataclass(frozen=True)
class Mismatch:
    index: tuple[int, ...]
    actual: np.generic | str
    expected: np.generic | str


@dataclass(frozen=True)
class Diff:
    """Of `count` elements, `differing` exceed the tolerance. `worst` lists the largest errors first.

    `problem` says why the values could not be compared, such as a shape mismatch. `region` is the first and
    last index of a differing value along each axis. `max_error` is infinite where only one side is finite;
    SQNR and cosine exclude such pairs. `nan_matches` values are NaN on both sides.
    """

    passed: bool
    problem: str | None = None
    count: int = 0
    differing: int = 0
    max_error: float | None = None
    sqnr_db: float | None = None
    cosine: float | None = None
    first: tuple[int, ...] | None = None
    region: tuple[tuple[int, int], ...] = ()
    worst: tuple[Mismatch, ...] = ()
    nan_matches: int = 0


def compute_sqnr_db(signal_energy: float, noise_energy: float) -> float:
    """Return the SQNR in decibels. The energies are sums of squares, which are additive over samples."""
    if not noise_energy or not signal_energy:
        return -math.inf if noise_energy else math.inf
    return 10 * (math.log10(signal_energy) - math.log10(noise_energy))


def compute_cosine_similarity(dot_product: float, first_energy: float, second_energy: float) -> float:
    """Return the cosine similarity from a dot product and two sums of squares; 1 for two zero vectors."""
    if not first_energy or not second_energy:
        return float(first_energy == second_energy)
    return dot_product / math.sqrt(first_energy) / math.sqrt(second_energy)


def diff_tensors(actual: Array, expected: Array, tolerance: Tolerance = EXACT) -> Diff:
    """Compare `actual` with `expected` elementwise. A different shape or dtype fails the comparison."""
    if actual.shape != expected.shape:
        return Diff(False, f"the shape is {list(actual.shape)}, but {list(expected.shape)} is expected")
    if actual.dtype != expected.dtype:
        return Diff(False, f"the type is {actual.dtype}, but {expected.dtype} is expected")
    flat_actual = actual.ravel()
    flat_expected = expected.ravel()
    with np.errstate(all="ignore"):
        errors, mismatch_mask = _compute_errors(flat_actual, flat_expected, tolerance)
        is_real = actual.dtype.kind not in "Oc"
        sqnr, similarity = _compute_similarity(flat_actual, flat_expected) if is_real else (None, None)
    mismatch_indices = np.flatnonzero(mismatch_mask)
    diff = Diff(
        passed=not mismatch_indices.size,
        count=actual.size,
        differing=mismatch_indices.size,
        max_error=None if actual.dtype.kind == "O" else errors.max(initial=0).item(),
        sqnr_db=sqnr,
        cosine=similarity,
        nan_matches=count_nan_matches(flat_actual, flat_expected),
    )
    if diff.passed:
        return diff

    def unravel_index(flat_index: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(flat_index, actual.shape)))

    order = np.argsort(-errors[mismatch_indices].astype(np.float64), kind="stable")
    worst_indices = mismatch_indices[order[:_MAX_LISTED_MISMATCHES]]
    mask: Array = mismatch_mask.reshape(actual.shape)
    indices_by_axis = (
        np.flatnonzero(np.moveaxis(mask, axis, 0).reshape(size, -1).any(1))
        for axis, size in enumerate(mask.shape)
    )
    return replace(
        diff,
        first=unravel_index(int(mismatch_indices[0])),
        region=tuple((int(indices[0]), int(indices[-1])) for indices in indices_by_axis),
        worst=tuple(
            Mismatch(unravel_index(index), flat_actual[index], flat_expected[index])
            for index in worst_indices
        ),
    )


def count_nan_matches(actual: Array, expected: Array) -> int:
    """Return the number of elements that are NaN in both `actual` and `expected`."""
    with np.errstate(invalid="ignore"):
        return int(np.count_nonzero((actual != actual) & (expected != expected)))


def compute_integer_errors(actual: Array, expected: Array) -> Array:
    """Return `abs(actual - expected)` as uint64, for two arrays of the same integer dtype."""
    # Unsigned subtraction of the smaller from the larger is exact, even across all of int64.
    wide_dtype = np.uint64 if actual.dtype == np.uint64 else np.int64
    pair = actual.astype(wide_dtype), expected.astype(wide_dtype)
    return np.asarray(np.maximum(*pair).view(np.uint64) - np.minimum(*pair).view(np.uint64))


def _compute_errors(actual: Array, expected: Array, tolerance: Tolerance) -> tuple[Array, Array]:
    """Return the absolute error of each element, and a mask of those that exceed `tolerance`."""
    if is_integer(actual.dtype):
        error = compute_integer_errors(actual, expected)
        return error, error > tolerance.steps
    if not is_float(actual.dtype) and actual.dtype.kind != "c":
        mismatch_mask = actual != expected
        return mismatch_mask.astype(np.uint8), mismatch_mask
    a, b = (
        values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
        for values in (actual, expected)
    )
    both_nan = np.isnan(a) & np.isnan(b)
    error = np.where((a == b) | both_nan, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))
    if tolerance.exact:
        signs_differ = (np.signbit(a.real) != np.signbit(b.real)) | (np.signbit(a.imag) != np.signbit(b.imag))
        return error, (error > 0) | (signs_differ & ~both_nan)
    return error, np.isinf(error) | (error > tolerance.atol + tolerance.rtol * np.abs(b))


def _compute_similarity(actual: Array, expected: Array) -> tuple[float, float]:
    """Return the SQNR in decibels and the cosine similarity, over elements that are finite in both."""
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(a) & np.isfinite(b)
    if not finite.all():
        a, b = a[finite], b[finite]
    signal = float(np.sum(b * b))
    noise = float(np.sum((a - b) ** 2))
    return compute_sqnr_db(signal, noise), compute_cosine_similarity(
        float(np.sum(a * b)), signal, float(np.sum(a * a))
    )
