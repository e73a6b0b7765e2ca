"""The discrete Fourier transform (DFT) as a fixed sequence of float64 operations.

A complex tensor is a (real, imaginary) pair of arrays, because NumPy's complex multiplication uses fused
multiply-adds on some CPUs only.
"""

import functools
import math

import numpy as np

from qrun.numerics.tensor_like import Array

type ComplexPair = tuple[Array, Array]

_BLOCK_ELEMENTS = 1 << 15
"""Signals are transformed in blocks of about this many elements, so that temporaries stay in cache."""
_TWIDDLE_CACHE_SIZE = 8
"""A model uses few distinct transform lengths."""


def compute_roots_of_unity(numerators: Array, denominator: int) -> ComplexPair:
    """Return the cosine and sine of 2π * numerators / denominator, without using the C library.

    The results are exact at multiples of π/2.
    """
    numerators = numerators % denominator
    quarter_turns = (8 * numerators + denominator) // (2 * denominator)
    angle = (4 * numerators - quarter_turns * denominator) / denominator * (math.pi / 2)  # Within ±π/4.
    square = angle * angle
    cos = sin = np.ones_like(angle)
    for degree in range(18, 0, -2):  # Taylor series.
        cos = 1 - cos * square / (degree * (degree - 1))
        sin = 1 - sin * square / (degree * (degree + 1))
    sin = sin * angle
    cos_by_quadrant = (cos, 0 - sin, 0 - cos, sin)
    return np.choose(quarter_turns % 4, cos_by_quadrant), np.choose((quarter_turns + 3) % 4, cos_by_quadrant)


def _multiply_complex(a: ComplexPair, b: ComplexPair) -> ComplexPair:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


@functools.lru_cache(_TWIDDLE_CACHE_SIZE)
def _compute_twiddle_factors(length: int) -> ComplexPair:
    return compute_roots_of_unity(-np.arange(length // 2), length)


def _compute_radix_2_fft(signals: ComplexPair) -> ComplexPair:
    """Return the DFT of each column of `signals` by Stockham's algorithm. The length is a power of two."""
    length, column_count = signals[0].shape
    real, imaginary = (part.reshape(1, length * column_count) for part in signals)
    while len(real) < length:
        half = real.shape[1] // 2
        stride = length // (2 * len(real))
        cos, sin = (part[::stride, None] for part in _compute_twiddle_factors(length))
        odd_terms = _multiply_complex((real[:, half:], imaginary[:, half:]), (cos, sin))
        real, imaginary = (
            np.concatenate([part[:, :half] + odd_term, part[:, :half] - odd_term])
            for part, odd_term in zip((real, imaginary), odd_terms, strict=True)
        )
    return real, imaginary


@functools.lru_cache(_TWIDDLE_CACHE_SIZE)
def _compute_chirp(length: int) -> tuple[ComplexPair, ComplexPair]:
    """Return the chirp exp(-iπk²/length), and the DFT of its conjugate as a circular convolution filter.

    The filter is zero-padded to a power of two.
    """
    cos, sin = compute_roots_of_unity(-(np.arange(length)[:, None] ** 2), 2 * length)
    padding = np.zeros(((1 << (2 * length - 2).bit_length()) - 2 * length + 1, 1))
    real, imaginary = (np.concatenate([part, padding, part[:0:-1]]) for part in (cos, -sin))
    return (cos, sin), _compute_radix_2_fft((real, imaginary))


def _compute_fft(signals: ComplexPair) -> ComplexPair:
    """Return the DFT of each column of `signals`.

    A length that is not a power of two uses Bluestein's algorithm: a convolution with a chirp.
    """
    length = len(signals[0])
    if length & (length - 1) == 0:
        return _compute_radix_2_fft(signals)
    chirp, filter_spectrum = _compute_chirp(length)
    padded_length = len(filter_spectrum[0])
    real, imaginary = (
        np.pad(part, ((0, padded_length - length), (0, 0))) for part in _multiply_complex(signals, chirp)
    )
    spectrum = _multiply_complex(_compute_radix_2_fft((real, imaginary)), filter_spectrum)
    # Swapping the real and imaginary parts before and after the DFT gives the unnormalized inverse DFT.
    imaginary, real = _compute_radix_2_fft(spectrum[::-1])
    return _multiply_complex((real[:length] / padded_length, imaginary[:length] / padded_length), chirp)


def compute_dft(real: Array, imaginary: Array, inverse: bool = False) -> ComplexPair:
    """Return the DFT, or the inverse DFT, along the last axis, which must not be empty."""
    length = real.shape[-1]
    if inverse:
        imaginary, real = compute_dft(imaginary, real)
        return real / length, imaginary / length
    rows = np.array([real, imaginary], np.float64).reshape(2, -1, length)
    block_rows = max(1, _BLOCK_ELEMENTS // length)
    for start in range(0, rows.shape[1], block_rows):
        block = rows[:, start : start + block_rows].swapaxes(1, 2)
        block[0], block[1] = _compute_fft((block[0], block[1]))
    return rows[0].reshape(real.shape), rows[1].reshape(real.shape)
