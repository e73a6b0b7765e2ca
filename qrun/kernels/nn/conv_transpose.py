"""ConvTranspose, computed as ordinary convolutions (polyphase decomposition).

On each axis, index `i` of the uncropped output is `position * stride + phase`, with `0 <= phase < stride`.
The elements of one phase are an ordinary convolution of the input with a subset of the kernel's taps. Phases
are computed as additional output channels, then interleaved and cropped. If the layer is wide enough, each
phase of a leading axis is a convolution of its own, and the interleaving then needs no copy.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Unpack

import numpy as np

from qrun.errors import KernelError
from qrun.kernels.common.validation import require_same_type
from qrun.kernels.common.window_attributes import resolve_per_axis_attribute, split_padding, validate_auto_pad
from qrun.kernels.nn.convolution import ConvAttributes, broadcast_per_filter, check_kernel_shape
from qrun.kernels.registry import kernel
from qrun.limits import check_tensor_size
from qrun.memory.constant_cache import get_cached_transform
from qrun.numerics.dispatch import to_compute_dtype
from qrun.numerics.matmul_conv import convolve, matmul
from qrun.numerics.reductions import reduce_max
from qrun.numerics.shape_ops import broadcast_to, narrow_axis, take
from qrun.numerics.tensor_like import Array, TensorLike
from qrun.numerics.windows import Window, pad_constant

_MIN_SEPARATE_CHANNELS = 32
_MAX_SEPARATE_PHASES = 4
"""Separate convolutions per phase need enough channels to fill a GEMM tile, and each adds a launch."""


class _PhaseGroup(NamedTuple):
    """Adjacent phases of one axis whose taps have the same offsets.

    Each of these phases computes `position` from the input elements `position - offset`.
    """

    phases: range
    offsets: range


class ConvTransposeAttributes(ConvAttributes, total=False):
    output_padding: Sequence[int]
    output_shape: Sequence[int]


type PhaseFunction = Callable[[TensorLike | None, Window, int], TensorLike]
"""A function of (weights, window, phase count) that convolves the input to [batch, channel, *position].

The channels are ordered (group, phase, filter). The weights are None for phases that no tap reaches.
"""


@kernel("ConvTranspose", traceable=True)
def conv_transpose(
    x: TensorLike,
    w: TensorLike,
    bias: TensorLike | None = None,
    /,
    **attributes: Unpack[ConvTransposeAttributes],
) -> TensorLike:
    require_same_type(X=x, W=w, B=bias)
    polyphase = PolyphaseConvolution(x, w, **attributes)
    promoted = to_compute_dtype(x)
    bias = None if bias is None else to_compute_dtype(bias)

    def convolve_phases(weights: TensorLike | None, window: Window, phase_count: int) -> TensorLike:
        if weights is None:
            y = polyphase.make_zeros(phase_count, promoted.dtype)
        else:
            y = convolve(promoted, weights, window, polyphase.group)
        return y if bias is None else y + polyphase.broadcast_per_filter(bias, "B", phase_count)

    y = polyphase.compute_phases(_guard_finite(w), convolve_phases)
    if isinstance(w, np.ndarray) and not get_cached_transform(_is_all_finite, w):
        # The convolution multiplies a non-finite weight by the zero padding, which yields spurious NaN.
        filter_bias = None if bias is None else np.broadcast_to(bias.reshape(-1), polyphase.filter_count)
        y = np.where(
            np.isnan(np.asarray(y)),
            _scatter_products(np.asarray(promoted), w, filter_bias, polyphase.window, y.shape),
            y,
        )
    y = polyphase.interleave_phases(y)
    return y if y.dtype == x.dtype else y.astype(x.dtype)


class PolyphaseConvolution:
    """The validated geometry of one transposed convolution of `x` with `w`, in float or in integers."""

    def __init__(
        self,
        x: TensorLike,
        w: TensorLike,
        *,
        auto_pad: str = "NOTSET",
        dilations: Sequence[int] | None = None,
        group: int = 1,
        kernel_shape: Sequence[int] | None = None,
        output_padding: Sequence[int] | None = None,
        output_shape: Sequence[int] | None = None,
        pads: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
    ) -> None:
        check_kernel_shape(x, w, kernel_shape)
        if group < 1 or x.shape[1] != w.shape[0] or x.shape[1] % group:
            raise KernelError(
                f"the input has {x.shape[1]} channels, the weights {w.shape[0]}, and group is {group}.",
                "Make the channel counts equal, and group a divisor of them.",
            )
        self.group = group
        self.filter_count = w.shape[1] * group
        self._batch_size = x.shape[0]
        self._input_sizes = x.shape[2:]
        self._rank = x.ndim - 2
        strides = resolve_per_axis_attribute(strides, "strides", self._rank, 1)
        dilations = resolve_per_axis_attribute(dilations, "dilations", self._rank, 1)
        self.window = Window(w.shape[2:], strides, dilations, ())
        self._starts, self._sizes = _compute_crop(
            self._input_sizes, self.window, validate_auto_pad(auto_pad), pads, output_padding, output_shape
        )
        tap_counts = [
            -(-extent // stride) for extent, stride in zip(self.window.extents, strides, strict=True)
        ]
        check_tensor_size((self._batch_size, self.filter_count, *self._sizes), 4)
        check_tensor_size((*w.shape[:2], *tap_counts, *strides), 4)
        # The number of positions to compute on each axis: enough to cover the input and the cropped output.
        self._position_counts = [
            length + max(0, (start + size - 1) // stride + 1 - length)
            for start, size, stride, length in zip(
                self._starts, self._sizes, strides, self._input_sizes, strict=True
            )
        ]
        check_tensor_size((self._batch_size, self.filter_count, *strides, *self._position_counts), 4)

    def broadcast_per_filter(self, value: TensorLike, name: str, phase_count: int) -> TensorLike:
        """Return the parameter `value` repeated per phase, to broadcast against a `PhaseFunction` result."""
        value = broadcast_per_filter(value, name, self.filter_count, 2)
        if not value.ndim:
            return value
        by_group = value.reshape(self.group, 1, -1)
        return broadcast_to(by_group, (self.group, phase_count, by_group.shape[2])).reshape(
            -1, *[1] * self._rank
        )

    def make_zeros(self, phase_count: int, dtype: np.dtype) -> TensorLike:
        """Return the convolution of `phase_count` phases that no tap reaches."""
        shape = (self._batch_size, phase_count * self.filter_count, *self._position_counts)
        return broadcast_to(np.zeros((), dtype), shape)

    def compute_phases(self, w: TensorLike, convolve_phases: PhaseFunction) -> TensorLike:
        """Return the uncropped output as [batch, group, *phase, filter, *position]."""
        *leading_strides, last_stride = self.window.strides
        if (
            self.group > 1
            or self.filter_count * last_stride < _MIN_SEPARATE_CHANNELS
            or math.prod(leading_strides) > _MAX_SEPARATE_PHASES
        ):
            return self._concatenate_groups(w, convolve_phases, ())
        first_count, *other_counts = self._position_counts
        pairs = zip(leading_strides, other_counts, strict=True)
        y = self._concatenate_interleaved(w, convolve_phases, ()).reshape(
            self._batch_size, 1, last_stride, self.filter_count, first_count, *itertools.chain(*pairs)
        )
        return y.transpose(0, 1, *range(5, y.ndim, 2), 2, 3, *range(4, y.ndim, 2))

    def _get_phase_groups(self, axis: int) -> list[_PhaseGroup]:
        window = self.window
        return _group_phases(int(window.kernel_shape[axis]), window.strides[axis], window.dilations[axis])

    def _concatenate_groups(
        self, w: TensorLike, convolve_phases: PhaseFunction, selected: tuple[_PhaseGroup, ...]
    ) -> TensorLike:
        """Return the part of `compute_phases` for the `selected` phase groups of the leading spatial axes."""
        axis = len(selected)
        if axis == self._rank:
            phase_counts = [len(phase_group.phases) for phase_group in selected]
            return self._compute_phase_group(w, convolve_phases, selected).reshape(
                self._batch_size, self.group, *phase_counts, w.shape[1], *self._position_counts
            )
        parts = [
            self._concatenate_groups(w, convolve_phases, (*selected, phase_group))
            for phase_group in self._get_phase_groups(axis)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, 2 + axis)

    def _concatenate_interleaved(
        self, w: TensorLike, convolve_phases: PhaseFunction, selected: tuple[_PhaseGroup, ...]
    ) -> TensorLike:
        """Join the phases of each axis along the next spatial axis, and those of the last along the channels.

        In channels-last memory that is the order of the output, so each convolution writes its final address.
        """
        axis = len(selected)
        if axis == self._rank:
            return self._compute_phase_group(w, convolve_phases, selected)
        phase_groups = self._get_phase_groups(axis)
        is_last_axis = axis == self._rank - 1
        if not is_last_axis:
            phase_groups = [
                _PhaseGroup(range(phase, phase + 1), offsets)
                for phases, offsets in phase_groups
                for phase in phases
            ]
        parts = [self._concatenate_interleaved(w, convolve_phases, (*selected, x)) for x in phase_groups]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, 1 if is_last_axis else 3 + axis)

    def _compute_phase_group(
        self, w: TensorLike, convolve_phases: PhaseFunction, selected: tuple[_PhaseGroup, ...]
    ) -> TensorLike:
        """Return the result of `convolve_phases` for one phase group of each spatial axis."""
        offsets = [phase_group.offsets for phase_group in selected]
        phase_counts = [len(phase_group.phases) for phase_group in selected]
        weights = None
        window = self.window
        if all(offsets):
            weights = get_cached_transform(
                _extract_phase_weights,
                w,
                strides=window.strides,
                dilations=window.dilations,
                selected=selected,
                group=self.group,
            )
            pads = tuple(
                (taps[-1], max(0, count - length - taps[0]))
                for taps, count, length in zip(offsets, self._position_counts, self._input_sizes, strict=True)
            )
            dilations = tuple(taps.step if len(taps) > 1 else 1 for taps in offsets)
            window = Window(tuple(map(len, offsets)), (1,) * self._rank, dilations, pads)
        y = convolve_phases(weights, window, math.prod(phase_counts))
        for axis, count in enumerate(self._position_counts, 2):
            if y.shape[axis] != count:
                y = narrow_axis(y, axis, 0, count)
        return y

    def interleave_phases(self, y: TensorLike) -> TensorLike:
        """Return the result of `compute_phases` as the cropped [batch, filter, *output]."""
        rank = self._rank
        interleaved_axes = [axis for index in range(rank) for axis in (rank + 3 + index, 2 + index)]
        sizes = [
            count * stride for count, stride in zip(self._position_counts, self.window.strides, strict=True)
        ]
        y = y.transpose(0, 1, rank + 2, *interleaved_axes).reshape(
            self._batch_size, self.filter_count, *sizes
        )
        for axis, (start, size) in enumerate(zip(self._starts, self._sizes, strict=True), 2):
            y = narrow_axis(y, axis, start, size)
        return y


def _compute_crop(
    input_sizes: Sequence[int],
    window: Window,
    auto_pad: str,
    pads: Sequence[int] | None,
    output_padding: Sequence[int] | None,
    output_shape: Sequence[int] | None,
) -> tuple[list[int], list[int]]:
    """Return the output's start index in the uncropped result, and its size, for each spatial axis."""
    rank = len(input_sizes)
    pads = resolve_per_axis_attribute(pads, "pads", 2 * rank, 0)
    output_padding = resolve_per_axis_attribute(output_padding, "output_padding", rank, 0)
    if output_shape:  # Some exporters prepend the batch and channel dimensions.
        output_shape = resolve_per_axis_attribute(
            output_shape[2:] if len(output_shape) == rank + 2 else output_shape, "output_shape", rank, 1
        )
    starts, sizes = [], []
    for axis, (length, stride, extent) in enumerate(
        zip(input_sizes, window.strides, window.extents, strict=True)
    ):
        uncropped_size = (length - 1) * stride + extent + output_padding[axis]
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[axis] if output_shape else length * stride
            start = split_padding(max(0, uncropped_size - size), auto_pad == "SAME_UPPER")[0]
        elif auto_pad == "VALID":
            start = 0
            size = uncropped_size
        else:
            start = pads[axis]
            size = uncropped_size - pads[axis] - pads[rank + axis]
        if size < 1 or length < 1:
            raise KernelError(
                f"axis {axis + 2} of the output is empty.", "Use a larger input or smaller pads."
            )
        starts.append(start)
        sizes.append(size)
    return starts, sizes


def _group_phases(kernel_size: int, stride: int, dilation: int) -> list[_PhaseGroup]:
    """Partition the phases of one axis, so that no convolution needs a zero weight: 0 * inf would be NaN."""
    offsets_by_phase: list[list[int]] = [[] for _ in range(stride)]
    for tap in range(kernel_size):
        offsets_by_phase[tap * dilation % stride].append(tap * dilation // stride)
    groups = []
    offset_stride = dilation // math.gcd(stride, dilation)
    for shared_offsets, members in itertools.groupby(range(stride), offsets_by_phase.__getitem__):
        phases = list(members)
        offset_range = (
            range(shared_offsets[0], shared_offsets[-1] + 1, offset_stride) if shared_offsets else range(0)
        )
        groups.append(_PhaseGroup(range(phases[0], phases[-1] + 1), offset_range))
    return groups


def _is_all_finite(w: Array) -> bool:
    return bool(np.isfinite(w).all())


def _guard_finite(w: TensorLike) -> TensorLike:
    """Return `w`. If it is traced and not finite at run time, the compiled code falls back to NumPy.

    The guard is an index that is out of range in that case, which compiled code already checks for.
    """
    if isinstance(w, np.ndarray):
        return w
    is_non_finite = np.where(np.abs(to_compute_dtype(w)) < np.inf, np.float32(0), np.float32(1))
    index = reduce_max(is_non_finite, tuple(range(w.ndim))).astype(np.int32)
    return take(w[None], index.reshape(1), 0)[0]


def _scatter_products(x: Array, w: Array, bias: Array | None, window: Window, shape: Sequence[int]) -> Array:
    """Return the result of `compute_phases`, in `shape`, by scatter-adding each tap's products."""
    rank = x.ndim - 2
    group = shape[1]
    rows = x.reshape(x.shape[0], group, x.shape[1] // group, math.prod(x.shape[2:]))
    weights = to_compute_dtype(w).reshape(group, w.shape[0] // group, *w.shape[1:])
    y = np.zeros(shape, x.dtype)
    for tap in np.ndindex(*window.kernel_shape):
        offsets, phases = zip(
            *map(divmod, np.multiply(tap, window.dilations).tolist(), window.strides, strict=True),
            strict=True,
        )
        products = matmul(weights[(..., *tap)].swapaxes(1, 2), rows)
        products = products.reshape(*products.shape[:3], *x.shape[2:])
        position_slices = [
            slice(offset, offset + length) for offset, length in zip(offsets, x.shape[2:], strict=True)
        ]
        target = y[(..., *phases, slice(None), *position_slices)]
        target += products[tuple(slice(size) for size in target.shape)]
    return y if bias is None else y + bias.reshape(group, *[1] * rank, -1, *[1] * rank)


def _extract_phase_weights(
    w: TensorLike,
    *,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    selected: tuple[_PhaseGroup, ...],
    group: int,
) -> TensorLike:
    """Return the Conv weights of the `selected` phases, with filters ordered (group, *phase, filter)."""
    tap_counts = [phase_group.offsets[-1] + 1 for phase_group in selected]
    w = w if w.dtype.kind in "iu" else to_compute_dtype(w)
    rank = w.ndim - 2
    zero = np.zeros((), w.dtype)
    # Dilate the kernel by inserting zeros, then split each of its axes into (offset, phase).
    channel_shape = (group, w.shape[0] // group, w.shape[1])
    dilated = w.reshape(*channel_shape, *(size for count in w.shape[2:] for size in (count, 1)))
    dilated = pad_constant(
        dilated, [(0, 0)] * 3 + [pair for dilation in dilations for pair in ((0, 0), (0, dilation - 1))], zero
    )
    dilated = dilated.reshape(
        *channel_shape, *(count * dilation for count, dilation in zip(w.shape[2:], dilations, strict=True))
    )
    extents = [tap * stride for tap, stride in zip(tap_counts, strides, strict=True)]
    dilated = pad_constant(
        dilated,
        [(0, 0)] * 3
        + [
            (0, max(0, extent - dilated_size))
            for extent, dilated_size in zip(extents, dilated.shape[3:], strict=True)
        ],
        zero,
    )
    channel_slices = [slice(None)] * 3
    dilated = dilated[(*channel_slices, *[slice(extent) for extent in extents])]
    split_sizes = [size for pair in zip(tap_counts, strides, strict=True) for size in pair]
    split_weights = dilated.reshape(*channel_shape, *split_sizes)
    slices = []
    for phases, offsets in selected:  # The taps are ordered by decreasing offset.
        stop = offsets[0] - 1 if offsets[0] else None
        slices += [slice(None, stop, -offsets.step), slice(phases.start, phases.stop)]
    split_weights = split_weights[(*channel_slices, *slices)]
    order = (0, *range(4, 3 + 2 * rank, 2), 2, 1, *range(3, 3 + 2 * rank, 2))
    filter_count = group * math.prod(split_weights.shape[4::2]) * w.shape[1]
    return split_weights.transpose(order).reshape(filter_count, channel_shape[1], *split_weights.shape[3::2])
