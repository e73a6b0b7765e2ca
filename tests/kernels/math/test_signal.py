"""DFT and STFT against numpy.fft."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.kernels.single_node import run_node
from tests.support.ort_oracle import make_array_generators

normal, _ = make_array_generators()


@pytest.mark.parametrize("length", [1, 2, 3, 8, 12, 31, 400, 1024])
def test_fourier_transforms_match_numpy_in_float64(length):
    x, size = normal(3, 13, 2, dtype=np.float64), np.int64(length)
    z = x[..., 0] + 1j * x[..., 1]
    for signal, options, expected in (
        (x, {}, np.fft.fft(z, length)),
        (x, {"inverse": 1}, np.fft.ifft(z, length)),
        (x[..., :1], {"onesided": 1}, np.fft.rfft(z.real, length)),
        (x, {"inverse": 1, "onesided": 1}, np.fft.irfft(z, length)),
    ):
        y = run_node("numpy", "DFT", signal, size, opset=29, **options)
        assert_allclose(y @ [1, 1j][: y.shape[-1]], expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("parts", "onesided"), [(1, 1), (1, 0), (2, 0)])
@pytest.mark.parametrize("length", [15, 20, 600])
def test_stft_matches_numpy(length, parts, onesided, backend):
    x, window = normal(2, 700, parts), normal(length) / length
    frames = np.lib.stride_tricks.sliding_window_view(x @ [1, 1j][:parts], length, 1)[:, ::7] * window
    y = run_node(backend, "STFT", x, np.int64(7), window, opset=29, onesided=onesided)
    assert_allclose(y @ [1, 1j], (np.fft.rfft if onesided else np.fft.fft)(frames), rtol=0, atol=2e-6)
