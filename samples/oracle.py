"""Compute the samples' expected values element by element from the specification, without qrun."""

import numpy as np

f32 = np.float32


def saturate(value, dtype):
    return min(max(value, np.iinfo(dtype).min), np.iinfo(dtype).max)


def round_and_saturate(value, zero_point):
    """Round `value` with ties to even, then add `zero_point` and saturate to its dtype."""
    return saturate(round(float(value)) + int(zero_point), zero_point.dtype)


def quantize(x, scale, zero_point):
    quantized = [round_and_saturate(f32(value) / scale, zero_point) for value in x.flat]
    return np.array(quantized, zero_point.dtype).reshape(x.shape)


def dequantize(x, scales, zero_points, axis=0):
    scales, zero_points = (np.broadcast_to(values, x.shape[axis]) for values in (scales, zero_points))
    y = np.zeros(x.shape, f32)
    for index in np.ndindex(x.shape):
        y[index] = f32(int(x[index]) - int(zero_points[index[axis]])) * scales[index[axis]]
    return y


def dynamic_quantize(x):
    low, high = min(f32(0), *x.flat), max(f32(0), *x.flat)
    scale = (high - low) / f32(255) if high > low else f32(1)
    zero_point = np.uint8(round_and_saturate(-low / scale, np.uint8(0)))
    return quantize(x, scale, zero_point), scale, zero_point


def convolve(x, w, bias, stride=1, pad=0, group=1):
    """Return a 2-D convolution in the dtype of `x`, which is int64 or float64."""
    filters, group_channels, size, _ = w.shape
    x = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    y = np.zeros((len(x), filters, *((length - size) // stride + 1 for length in x.shape[2:])), x.dtype)
    for n, m, row, column in np.ndindex(y.shape):
        first_channel = m // (filters // group) * group_channels
        top = row * stride
        left = column * stride
        window = x[n, first_channel : first_channel + group_channels, top : top + size, left : left + size]
        y[n, m, row, column] = (window * w[m]).sum() + bias[m]
    return y


def requantize(accumulator, x_scale, w_scales, y_scale, y_zero_point):
    """Return `accumulator` quantized to `y_scale`. `w_scales` is a scalar or has one value per channel."""
    multipliers = np.broadcast_to(x_scale * w_scales / y_scale, accumulator.shape[1])
    y = np.zeros(accumulator.shape, y_zero_point.dtype)
    for index in np.ndindex(accumulator.shape):
        y[index] = round_and_saturate(f32(accumulator[index]) * multipliers[index[1]], y_zero_point)
    return y


def subtract_zero_point(quantized, zero_point):
    return quantized.astype(np.int64) - int(zero_point)


def conv_transpose(x, w, bias, stride, pad, output_padding):
    """Return a 2-D transposed convolution. It is exact only if float32 holds every sum without rounding."""
    size = w.shape[2]
    unpadded_shape = [(length - 1) * stride + size + output_padding for length in x.shape[2:]]
    y = np.zeros((len(x), w.shape[1], *unpadded_shape)) + bias[:, None, None]
    for n, channel, row, column in np.ndindex(x.shape):
        top, left = row * stride, column * stride
        y[n, :, top : top + size, left : left + size] += x[n, channel, row, column] * w[channel]
    return y[:, :, pad : unpadded_shape[0] - pad, pad : unpadded_shape[1] - pad].astype(f32)


def max_pool(x):
    """Return the maximum of each 2x2 window, at stride 2."""
    batch, channels, height, width = x.shape
    return x.reshape(batch, channels, height // 2, 2, width // 2, 2).max(axis=(3, 5))
