"""Sliding windows over the spatial axes of [batch, channel, ...] tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qrun.numerics.dispatch import primitive
from qrun.numerics.tensor_like import TensorLike, TypedOperand


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution or pooling window. Each field has one entry per spatial axis.

    `pads` holds non-negative (before, after) pairs.
    """

    kernel_shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]

    @property
    def extents(self) -> tuple[int, ...]:
        """The number of input elements that the dilated window spans along each spatial axis."""
        return tuple(
            (size - 1) * dilation + 1
            for size, dilation in zip(self.kernel_shape, self.dilations, strict=True)
        )

    def get_output_sizes(self, input_sizes: Sequence[int]) -> tuple[int, ...]:
        """Return the number of window positions along each spatial axis of an unpadded input."""
        return tuple(
            (size + before + after - extent) // stride + 1
            for size, (before, after), extent, stride in zip(
                input_sizes, self.pads, self.extents, self.strides, strict=True
            )
        )


@primitive
def pad_constant(x: TensorLike, widths: Sequence[tuple[int, int]], fill: TypedOperand) -> TensorLike:
    """Pad `x` with the scalar `fill`. `widths` holds a (before, after) pair for every axis."""
    if not any(before or after for before, after in widths):
        return x
    sizes_and_widths = list(zip(x.shape, widths, strict=True))
    padded = np.empty_like(x, shape=[before + size + after for size, (before, after) in sizes_and_widths])
    padded[...] = fill
    padded[tuple(slice(before, before + size) for size, (before, _) in sizes_and_widths)] = x
    return padded


@primitive
def extract_windows(x: TensorLike, window: Window, fill: TypedOperand) -> TensorLike:
    """Pad `x` with the scalar `fill`, and return a view [batch, channel, *output_sizes, *kernel_shape]."""
    padded = np.asarray(pad_constant(x, ((0, 0), (0, 0), *window.pads), fill))
    element_strides = (*window.strides, *window.dilations)
    byte_strides = [
        axis_bytes * stride
        for axis_bytes, stride in zip(padded.strides[2:] * 2, element_strides, strict=True)
    ]
    shape = (*x.shape[:2], *window.get_output_sizes(x.shape[2:]), *window.kernel_shape)
    if any(size < extent for size, extent in zip(padded.shape[2:], window.extents, strict=True)):
        raise ValueError("the window is larger than the padded input")
    return np.lib.stride_tricks.as_strided(
        padded, shape, (*padded.strides[:2], *byte_strides), writeable=False
    )
