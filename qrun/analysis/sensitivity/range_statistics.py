"""Accumulate statistics on how a tensor's float values use the range of its quantizer."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from qrun.analysis.sensitivity.error_metrics import NoiseAccumulator, compute_energy, iterate_row_chunks
from qrun.analysis.sensitivity.qdq.quantization_grid import QuantizedTensor, QuantParams
from qrun.analysis.sensitivity.results import ChannelRanges, Histogram
from qrun.numerics.tensor_like import Array

_BIN_COUNT = 96
"""The number of histogram bins. It is even, so that doubling the range merges pairs of bins."""


class RangeStatistics:
    """The error and range usage of one quantizer, accumulated over batches.

    An element is *mismatched* if it dequantizes far from the nearest representable value, which means that it
    was quantized with other parameters. It is *far* if its magnitude exceeds a sixteenth of the range.
    """

    def __init__(self) -> None:
        self.local_error = NoiseAccumulator()
        self.sums: defaultdict[str, float] = defaultdict(float)
        """Element counts and energies, by the names that `add_batch` uses."""
        self.range_utilization: Array = np.zeros((), np.float32)
        """For each scale, the fraction of its range that the values reach."""
        self.group_noise: Array = np.zeros(())
        """For each scale, the energy of the error."""
        self._channel_sums: Array = np.zeros(())
        self._channel_limits: Array = np.zeros((2, 0))
        self._used_levels = np.zeros(0, bool)
        self._bin_counts = np.zeros(_BIN_COUNT, np.int64)
        self._histogram_range: tuple[float, float] | None = None
        self._representable_range = math.inf, -math.inf

    def add_batch(self, original: Array, quantized_tensor: QuantizedTensor, channel_axis: int) -> None:
        """Accumulate the statistics of the float tensor `original` and its `quantized_tensor`."""
        params = quantized_tensor.params
        self.storage = quantized_tensor.storage
        self.bits = params.bits
        self._level_count = params.level_count
        self.scale_count = params.scale.size
        if not original.size:
            return
        if not np.ndim(self.group_noise):
            self.range_utilization = np.zeros(self.scale_count, np.float32)
            self.group_noise = np.zeros(self.scale_count)
        if self.scale_count == 1:  # Otherwise the first chunk would set the histogram's range.
            self._extend_histogram(_replace_non_finite(np.array([original.min(), original.max()])), params)
        columns = *params.bounds, params.lsb, params.scale, params.zero_point
        shape = params.blocked_shape or original.shape or (1,)
        channel_axis = channel_axis % original.ndim if original.ndim else 0
        if params.blocked_shape and channel_axis:
            channel_axis = 2
        channel_count = shape[channel_axis] if len(shape) > 1 else 0
        # The rows are the sum of the exponents, the nonzero count, the negated minimum and the maximum.
        channel_table = np.repeat([[0], [0], [-np.inf], [-np.inf]], channel_count, axis=1)
        arrays = [x.reshape(shape) for x in (original, quantized_tensor.values, quantized_tensor.quantized)]
        indices = np.array(params.group_indices, copy=None, ndmin=len(shape))
        for chunk in _iterate_chunks(shape, indices.shape):
            x, y, quantized = (array[chunk] for array in arrays)
            group_indices = indices[
                tuple(
                    part if size > 1 else slice(None) for part, size in zip(chunk, indices.shape, strict=True)
                )
            ]
            y, x = self.local_error.add_batch(y, np.ascontiguousarray(x))
            low, high, lsb, scale, zero_point = (column.take(group_indices) for column in columns)
            error = y - x
            self._add_errors(x, error, low, high, lsb)
            self._add_group_statistics(x, error, low, high, lsb, group_indices)
            self._add_used_levels(quantized)
            magnitudes = np.abs(x / lsb)
            nonzero = magnitudes > 0
            self._add_to_sums(
                nonzero=np.count_nonzero(nonzero), far=np.count_nonzero(magnitudes > 2**self.bits / 16)
            )
            x = _replace_non_finite(x / scale + zero_point if self.scale_count > 1 else x)
            self._add_histogram(x, params)
            if channel_count:
                channels = channel_table[:, chunk[channel_axis]]
                other_axes = tuple(axis for axis in range(x.ndim) if axis != channel_axis)
                # With binary exponents in place of the magnitudes, outliers have little weight.
                channels[:2] += _sum_exponents(magnitudes, nonzero, other_axes)
                np.maximum(channels[2:], [-x.min(other_axes), x.max(other_axes)], out=channels[2:])
        if self.bits > 16:  # Only the latest batch is counted.
            self.sums["distinct_value_count"] = np.unique(quantized_tensor.quantized).size
        if channel_count:
            self._add_channels(channel_table)

    def _add_to_sums(self, **increments: float | np.integer) -> None:
        for name, increment in increments.items():
            self.sums[name] += float(increment)

    def _add_errors(self, x: Array, error: Array, low: Array, high: Array, lsb: Array) -> None:
        nearest = np.minimum(np.maximum(x, low), high)
        clipping_error = nearest - x
        clipped = np.abs(clipping_error) > lsb / 2
        deviation = np.abs(error - clipping_error)
        mismatched = deviation > 1.5 * lsb
        if mismatched.any():  # The second term allows for float storage, whose LSB grows with the value.
            mismatched = deviation > 1.5 * lsb + 0.07 * np.abs(nearest)
        if clipped_count := np.count_nonzero(clipped):
            self._add_to_sums(clipped=clipped_count, clipped_noise=compute_energy(error[clipped]))
        if mismatched.any():
            x, error = x[mismatched], error[mismatched]
            self._add_to_sums(
                mismatched_noise=compute_energy(error),
                mismatched_signal=compute_energy(x),
                mismatched_product=float(np.sum(np.multiply(error, x, dtype=np.float64))),
            )

    def _add_group_statistics(
        self, x: Array, error: Array, low: Array, high: Array, lsb: Array, indices: Array
    ) -> None:
        axes = tuple(axis for axis, size in enumerate(indices.shape) if size == 1)
        minimum, maximum = x.min(axes, keepdims=True), x.max(axes, keepdims=True)
        utilization = np.maximum(np.where(low < 0, minimum / low, 0), np.where(high > 0, maximum / high, 0))
        np.maximum.at(self.range_utilization, indices.ravel(), utilization.astype(np.float32).ravel())
        noise = np.square(error, dtype=np.float64).sum(axes, keepdims=True)
        np.add.at(self.group_noise, indices.ravel(), noise.ravel())
        squared_lsb = np.square(np.where(lsb > 0, lsb, np.inf), dtype=np.float64)
        self._add_to_sums(values=x.size, squared_lsb_error=np.sum(noise / squared_lsb))

    def _add_used_levels(self, quantized: Array) -> None:
        if self.bits > 16:
            return
        if not self._used_levels.size:
            self._used_levels = np.zeros(2**self.bits, bool)
        if not self._used_levels.all():
            self._used_levels[quantized.view(f"u{quantized.itemsize}") & (self._used_levels.size - 1)] = True

    def _add_channels(self, channel_table: Array) -> None:
        sums, limits = channel_table[:2], channel_table[2:]
        if np.ndim(self._channel_sums) == 0:
            self._channel_sums, self._channel_limits = sums, limits
        elif self._channel_sums.shape == sums.shape:
            self._channel_sums += sums
            self._channel_limits = np.maximum(self._channel_limits, limits)
        else:  # An axis whose size varies between batches is not a channel axis.
            self._channel_sums = self._channel_limits = np.zeros((2, 0))

    def _extend_histogram(self, x: Array, params: QuantParams) -> tuple[float, float]:
        """Make the histogram cover `x` and the representable range, and return its new range."""
        minimum, maximum = float(x.min()), float(x.max())
        low, high = params.lowest, params.highest
        if self.scale_count == 1:
            low, high = (float(bound[0]) for bound in params.bounds)
        if params.bits > 16 or not math.isfinite(high - low):  # Such a range would put all values in one bin.
            low, high = minimum, maximum
        self._representable_range = (
            min(self._representable_range[0], low),
            max(self._representable_range[1], high),
        )
        minimum, maximum = min(low, minimum), max(high, maximum)
        if self._histogram_range is None:
            margin = (maximum - minimum) / 40 or 1.0
            self._histogram_range = minimum - margin, maximum + margin
        start, stop = self._histogram_range
        while minimum < start or maximum > stop:  # Doubling the range merges pairs of bins.
            merged = self._bin_counts.reshape(-1, 2).sum(1)
            empty = np.zeros(_BIN_COUNT // 2, np.int64)
            self._bin_counts = np.concatenate((empty, merged) if minimum < start else (merged, empty))
            start, stop = (2 * start - stop, stop) if minimum < start else (start, 2 * stop - start)
        self._histogram_range = start, stop
        return start, stop

    def _add_histogram(self, x: Array, params: QuantParams) -> None:
        start, stop = self._extend_histogram(x, params)
        bins = (x.ravel() - start) * (_BIN_COUNT / (stop - start))
        self._bin_counts += _count_bins(_replace_non_finite(bins.clip(0, _BIN_COUNT - 1)).astype(np.uint8))

    def get_ratio(self, numerator: str, denominator: str = "values") -> float:
        """Return the ratio of two entries of `sums`, or 0 if the denominator is 0."""
        return self.sums[numerator] / self.sums[denominator] if self.sums[denominator] else 0.0

    def get_noise_fraction(self, noise: float) -> float:
        """Return the energy `noise` as a fraction of this quantizer's total error energy."""
        return noise / self.local_error.noise if self.local_error.noise else 0.0

    @property
    def is_mismatched(self) -> bool:
        return self.get_noise_fraction(self.sums["mismatched_noise"]) > 0.25

    @property
    def used_level_fraction(self) -> float:
        used_count = np.count_nonzero(self._used_levels) + self.sums["distinct_value_count"]
        return float(used_count) / self._level_count

    @property
    def channel_magnitudes(self) -> tuple[float, float]:
        """The typical magnitude in LSB of the channel at the lower quartile, and of the largest channel."""
        if np.ndim(self._channel_sums) == 0:
            return 1.0, 1.0
        exponents, counts = self._channel_sums[:, self._channel_sums[1] >= 4]
        magnitudes = 2 ** (exponents / counts - 0.5)
        return (
            (float(np.quantile(magnitudes, 0.25)), float(magnitudes.max())) if magnitudes.size else (1.0, 1.0)
        )

    def build_channel_ranges(self) -> ChannelRanges:
        negated_minima, maxima = self._channel_limits
        return ChannelRanges(minima=(-negated_minima).tolist(), maxima=maxima.tolist())

    def build_histogram(self) -> Histogram:
        if self._histogram_range is None:
            return Histogram(start=0.0, stop=1.0, counts=[0] * _BIN_COUNT, low=0.0, high=1.0, unit="value")
        start, stop = self._histogram_range
        low, high = self._representable_range
        return Histogram(
            start=start,
            stop=stop,
            counts=self._bin_counts.tolist(),
            low=low,
            high=high,
            unit="code" if self.scale_count > 1 else "value",
        )


def _iterate_chunks(shape: tuple[int, ...], group_shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Yield one slice per axis for each cache-sized chunk of a tensor, whose scales have `group_shape`."""
    chunk = [slice(None)] * len(shape)
    # A chunk that holds entire groups reads each scale once.
    axis = 2 if len(shape) == 3 and group_shape[1] == 1 < group_shape[2] else 1
    inner_shape = (*shape[axis:], *shape[1:axis])
    if len(shape) > 2 and len(inner_chunks := list(iterate_row_chunks(inner_shape))) > 1:
        for index, inner_chunk in itertools.product(range(shape[0]), inner_chunks):
            chunk[axis] = inner_chunk
            yield slice(index, index + 1), *chunk[1:]
    else:
        yield from ((rows, *chunk[1:]) for rows in iterate_row_chunks(shape))


def _sum_exponents(magnitudes: Array, nonzero: Array, axes: tuple[int, ...]) -> list[Array]:
    """Return the sums over `axes` of the binary exponents of the `nonzero` `magnitudes`, and their counts."""
    counts = nonzero.view(np.uint8).sum(axes, np.int32)
    if magnitudes.dtype != np.float32 or not magnitudes.max() < np.inf:
        return [np.frexp(magnitudes)[1].sum(axes), counts]
    # Reading the exponent field is several times faster than `np.frexp`.
    return [(magnitudes.view(np.int32) >> 23).sum(axes, np.int32) - 126 * counts, counts]


def _count_bins(bins: Array) -> Array:
    """Return `np.bincount` of the uint8 `bins`. It counts pairs of them, which halves the slow increments."""
    pair_counts = np.bincount(bins[: bins.size & ~1].view(np.uint16), minlength=256 * _BIN_COUNT)
    table = pair_counts.reshape(_BIN_COUNT, 256)[:, :_BIN_COUNT]
    return table.sum(0) + table.sum(1) + np.bincount(bins[bins.size & ~1 :], minlength=_BIN_COUNT)


def _replace_non_finite(x: Array) -> Array:
    """Return `x` with 0 for each NaN and infinity."""
    is_finite = np.isfinite(x)
    return x if is_finite.all() else np.where(is_finite, x, np.zeros((), x.dtype))
