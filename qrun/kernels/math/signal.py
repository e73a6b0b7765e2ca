"""Signal processing operators: Fourier transforms, window functions and mel filter banks."""

import functools
import math

import numpy as np

from qrun.errors import KernelError
from qrun.graph.dtypes import get_numpy_dtype
from qrun.graph.ir import Node
from qrun.kernels.common.interpolation import convert_saturating, sum_in_order
from qrun.kernels.common.validation import as_scalar, normalize_axis
from qrun.kernels.registry import kernel
from qrun.limits import check_tensor_size
from qrun.numerics.dispatch import to_compute_dtype
from qrun.numerics.fourier import compute_dft, compute_roots_of_unity
from qrun.numerics.matmul_conv import matmul
from qrun.numerics.tensor_like import Array, TensorLike
from qrun.numerics.windows import Window, extract_windows

_MAX_DFT_MATRIX_LENGTH = 512
"""Up to this frame length, STFT multiplies by a DFT matrix, which the native backend can compile."""
_DFT_MATRIX_CACHE_SIZE = 8
"""A model uses few frame lengths, and a matrix takes up to 2 MiB."""


def _read_count(tensor: TensorLike, name: str, minimum: int = 1) -> int:
    """Return the scalar input `name` as an integer that is at least `minimum` and a valid tensor length."""
    value = int(as_scalar(tensor, name).item())
    if value < minimum:
        raise KernelError(f"{name} is {value}.", f"Set it to {minimum} or more.")
    check_tensor_size((value,), 64)
    return value


def _validate_complex_axis(x: TensorLike, allowed_sizes: tuple[int, ...]) -> None:
    """Raise KernelError unless the last axis of `x`, 1 for real or 2 for complex, is in `allowed_sizes`."""
    if x.ndim < 2 or x.shape[-1] not in allowed_sizes:
        raise KernelError(
            f"the input has shape {list(x.shape)}.",
            "End it with an axis of size 1 for real values or 2 for complex ones. "
            "With onesided, a signal is real and a spectrum complex.",
        )


def _compute_dft(x: Array, length: int, inverse: int, onesided: int) -> Array:
    """Return the DFT of `x`, shaped [..., samples, 1 or 2], truncated or zero-padded to `length`."""
    check_tensor_size((*x.shape[:-2], length), 16)
    bins = length // 2 + 1
    truncated = x[..., : bins if inverse and onesided else length, :]
    real, imaginary = parts = np.zeros((2, *x.shape[:-2], length))
    parts[: x.shape[-1], ..., : truncated.shape[-2]] = np.moveaxis(truncated, -1, 0)
    if inverse and onesided:
        mirrored = slice(length - bins, 0, -1)
        real[..., bins:], imaginary[..., bins:] = real[..., mirrored], -imaginary[..., mirrored]
        return compute_dft(real, imaginary, True)[0][..., None]
    real, imaginary = compute_dft(real, imaginary, bool(inverse))
    if x.shape[-1] == 1:  # The DC and Nyquist bins are real; rounding error could flip their phase.
        imaginary[..., :: length if length % 2 else length // 2] = 0
    return np.stack([real, imaginary], -1)[..., : bins if onesided else length, :]


@kernel("DFT", opsets=(17, 19))
def dft_by_attribute(
    x: Array, dft_length: Array | None = None, /, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Array:
    _validate_complex_axis(x, (1, 2) if not onesided else (2,) if inverse else (1,))
    axis = normalize_axis(axis, x.ndim)
    if axis == x.ndim - 1:
        raise KernelError(
            "axis is the last axis, which holds the real and imaginary parts.", "Set it to another axis."
        )
    if dft_length is None:
        dft_length = np.array(2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis])
    y = _compute_dft(np.moveaxis(x, axis, -2), _read_count(dft_length, "dft_length"), inverse, onesided)
    return np.moveaxis(y, -2, axis).astype(x.dtype)


@kernel("DFT", opsets=(20, None))
def dft(
    x: Array,
    dft_length: Array | None = None,
    axis: Array | None = None,
    /,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    signal_axis = -2 if axis is None else int(as_scalar(axis, "axis"))
    return dft_by_attribute(x, dft_length, axis=signal_axis, inverse=inverse, onesided=onesided)


@functools.lru_cache(_DFT_MATRIX_CACHE_SIZE)
def _build_dft_matrix(length: int, bins: int) -> Array:
    """Return the DFT matrix as [length, 2 * bins], with real and imaginary parts interleaved."""
    parts = compute_roots_of_unity(-np.outer(np.arange(length), np.arange(bins)), length)
    return np.stack(parts, -1).reshape(length, 2 * bins).astype(np.float32)


@kernel("STFT", opsets=(17, None), traceable=True)
def stft(
    signal: TensorLike,
    frame_step: TensorLike,
    window: TensorLike | None = None,
    frame_length: TensorLike | None = None,
    /,
    *,
    onesided: int = 1,
) -> TensorLike:
    # PyTorch exports a real signal without the last axis.
    x = to_compute_dtype(signal[..., None] if signal.ndim == 2 else signal)
    _validate_complex_axis(x, (1,) if onesided else (1, 2))
    if frame_length is not None:
        length = _read_count(frame_length, "frame_length")
    else:
        length = int(x.shape[1] if window is None else window.size)
    if x.ndim != 3 or not 0 < length <= x.shape[1] or (window is not None and window.shape != (length,)):
        raise KernelError(
            f"frames of length {length} do not fit a signal of shape {list(signal.shape)}"
            + ("." if window is None else f" and a window of shape {list(window.shape)}."),
            "Give a signal [batch, samples, 1 or 2] of a frame or more, and a window as long as a frame.",
        )
    geometry = Window((length,), (_read_count(frame_step, "frame_step"),), (1,), ((0, 0),))
    frames = extract_windows(x.swapaxes(1, 2), geometry, np.zeros((), x.dtype))
    check_tensor_size(frames.shape, 8)
    if window is not None:
        frames = frames * to_compute_dtype(window)
    if x.shape[2] == 1 and x.dtype == np.float32 and length <= _MAX_DFT_MATRIX_LENGTH:
        bins = length // 2 + 1 if onesided else length
        y = matmul(frames[:, 0], _build_dft_matrix(length, bins)).reshape(
            x.shape[0], frames.shape[2], bins, 2
        )
    else:
        y = _compute_dft(np.moveaxis(np.asarray(frames), 1, -1), length, 0, onesided)
    return y.astype(signal.dtype)


def _build_cosine_window(size: Array, periodic: int, output_datatype: int, *coefficients: float) -> Array:
    """Return the window whose sample n is the sum over k of `coefficients[k] * cos(2π * k * n / period)`."""
    count = _read_count(size, "size", 0)
    sample_index = np.arange(count)
    period = max(1, count if periodic else count - 1)
    terms = (
        weight * compute_roots_of_unity(sample_index * order, period)[0]
        for order, weight in enumerate(coefficients)
    )
    return convert_saturating(sum_in_order(terms), get_numpy_dtype(output_datatype))


@kernel("HannWindow", opsets=(17, None))
def hann_window(size: Array, /, *, output_datatype: int = 1, periodic: int = 1) -> Array:
    return _build_cosine_window(size, periodic, output_datatype, 0.5, -0.5)


@kernel("BlackmanWindow", opsets=(17, None))
def blackman_window(size: Array, /, *, output_datatype: int = 1, periodic: int = 1) -> Array:
    return _build_cosine_window(size, periodic, output_datatype, 0.42, -0.5, 0.08)


@kernel("HammingWindow", opsets=(17, None))
def hamming_window(
    size: Array,
    /,
    *,
    node: Node,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = 1,
    periodic: int = 1,
) -> Array:
    if node.opset < 29:
        alpha, beta = 25 / 46, 21 / 46
    return _build_cosine_window(size, periodic, output_datatype, alpha, -beta)


@kernel("MelWeightMatrix", opsets=(17, None))
def mel_weight_matrix(
    num_mel_bins: Array,
    dft_length: Array,
    sample_rate: Array,
    lower_edge_hertz: Array,
    upper_edge_hertz: Array,
    /,
    *,
    output_datatype: int = 1,
) -> Array:
    """Return triangular filters with their corners on integer bins, as in ONNX Runtime and onnx.reference."""
    bands = _read_count(num_mel_bins, "num_mel_bins")
    length = _read_count(dft_length, "dft_length")
    rate = _read_count(sample_rate, "sample_rate")
    low = float(as_scalar(lower_edge_hertz, "lower_edge_hertz"))
    high = float(as_scalar(upper_edge_hertz, "upper_edge_hertz"))
    if not 0 <= low <= high < math.inf or high * (length + 1) // rate > length // 2 + 1:
        raise KernelError(
            f"the bands run from {low} to {high} Hz.", f"Give ascending edges between 0 and {rate / 2} Hz."
        )
    check_tensor_size((length // 2 + 1, bands), 8)
    hertz = (700 + low) * ((700 + high) / (700 + low)) ** (np.arange(bands + 2) / (bands + 2)) - 700
    corners = np.floor(hertz * (length + 1) / rate)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bin_index = np.arange(length // 2 + 1)[:, None]
    slopes = np.where(
        bin_index < peak, (bin_index - left) / (peak - left), (right - bin_index) / (right - peak)
    )
    return np.where(bin_index == peak, 1, np.where(slopes > 0, slopes, 0)).astype(
        get_numpy_dtype(output_datatype)
    )
