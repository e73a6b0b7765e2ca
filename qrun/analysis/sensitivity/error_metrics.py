"""Accumulate the error of tensors against their references over any number of samples."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from qrun.analysis.metrics import compute_sqnr_db
from qrun.analysis.quality.parallel import map_in_threads
from qrun.graph.dtypes import is_float
from qrun.numerics.tensor_like import Array

_CHUNK_SIZE = 1 << 16
"""The elements that are processed at once, so that the temporary arrays stay in the L2 cache."""
_MIN_PARALLEL_SIZE = 1 << 20
"""With fewer elements, starting a thread costs more than it saves."""


def iterate_row_chunks(shape: tuple[int, ...]) -> Iterator[slice]:
    """Yield slices of the first axis of `shape`, each with one row or at most `_CHUNK_SIZE` elements."""
    row_count = max(1, _CHUNK_SIZE // max(1, math.prod(shape[1:])))
    return (slice(start, start + row_count) for start in range(0, shape[0], row_count))


def compute_energy(x: Array) -> float:
    """Return the sum of the squares of `x`, computed in float64."""
    flat = np.ravel(x, "K")
    chunks = (flat[rows] for rows in iterate_row_chunks(flat.shape))
    return sum((float(np.square(chunk, dtype=np.float64).sum()) for chunk in chunks), 0.0)


@np.errstate(invalid="ignore")
def _compute_error_energy(actual: Array, expected: Array) -> float:
    """Return the energy of `actual - expected`. Contiguous operands need no temporary of their full size."""
    if not (actual.flags.c_contiguous and expected.flags.c_contiguous):
        return compute_energy(actual - expected)
    a, b = actual.ravel(), expected.ravel()
    return sum((compute_energy(a[rows] - b[rows]) for rows in iterate_row_chunks(a.shape)), 0.0)


class NoiseAccumulator:
    """The signal and noise energies of one tensor, summed over batches.

    A shape mismatch counts as 0 dB, and a NaN or infinity that differs from the reference as infinite noise.
    """

    def __init__(self) -> None:
        self.signal = self.noise = 0.0
        self.has_shape_mismatch = False

    def add_batch(self, actual: Array, expected: Array, *, thread_count: int = 1) -> tuple[Array, Array]:
        """Accumulate the error of `actual` against `expected`, and return both as they were compared."""
        compute_dtype = np.float32 if is_float(expected.dtype) and expected.itemsize <= 4 else np.float64
        if actual.shape != expected.shape:
            self.has_shape_mismatch = True
            actual = np.zeros(expected.shape)
        a: Array = actual.astype(compute_dtype, copy=False)
        b: Array = expected.astype(compute_dtype, copy=False)
        tasks = [functools.partial(compute_energy, b), functools.partial(_compute_error_energy, a, b)]
        thread_count = thread_count if b.size >= _MIN_PARALLEL_SIZE else 1
        signal, noise = map_in_threads(lambda task: task(), tasks, thread_count)
        if not math.isfinite(signal):
            a = np.where(np.isfinite(b), a, np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.inf))
            b = np.nan_to_num(b, posinf=0, neginf=0)
            signal, noise = compute_energy(b), _compute_error_energy(a, b)
        self.signal += signal
        self.noise += math.inf if math.isnan(noise) else noise
        return a, b

    def add_fraction(self, other: NoiseAccumulator, fraction: float) -> None:
        """Accumulate the signal of `other`, and `fraction` of its noise."""
        self.signal += other.signal
        self.noise += fraction * other.noise
        self.has_shape_mismatch |= other.has_shape_mismatch

    @property
    def sqnr_db(self) -> float:
        return compute_sqnr_db(self.signal, self.noise)

    @property
    def noise_ratio(self) -> float:
        if not self.noise or not self.signal:
            return math.inf if self.noise else 0.0
        return self.noise / self.signal
