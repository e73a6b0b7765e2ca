"""Conv, and the validation of the attributes and per-channel parameters that all convolutions share."""

from collections.abc import Sequence
from typing import TypedDict, Unpack

from qrun.errors import KernelError
from qrun.kernels.common.validation import require_same_type
from qrun.kernels.common.window_attributes import resolve_window
from qrun.kernels.registry import kernel
from qrun.limits import check_tensor_size
from qrun.numerics.dispatch import to_compute_dtype
from qrun.numerics.matmul_conv import convolve
from qrun.numerics.tensor_like import TensorLike
from qrun.numerics.windows import Window


class ConvAttributes(TypedDict, total=False):
    """The ONNX attributes that Conv, ConvInteger and QLinearConv share."""

    auto_pad: str
    dilations: Sequence[int]
    group: int
    kernel_shape: Sequence[int]
    pads: Sequence[int]
    strides: Sequence[int]


def check_kernel_shape(x: TensorLike, w: TensorLike, kernel_shape: Sequence[int] | None) -> None:
    """Raise KernelError unless `x` and `w` have the same rank and `kernel_shape` matches `w`."""
    if x.ndim != w.ndim or x.ndim < 3 or 0 in w.shape[2:]:
        raise KernelError(
            f"the input has shape {list(x.shape)} and the weights {list(w.shape)}.",
            "Give both the same rank, 3 or more, and the kernel at least one element.",
        )
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise KernelError(
            f"kernel_shape is {list(kernel_shape)}, but the weights have shape {list(w.shape)}.",
            "Correct kernel_shape, or omit it.",
        )


def resolve_conv_window(
    x: TensorLike,
    w: TensorLike,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> tuple[Window, int]:
    """Validate the `ConvAttributes` against `x` and `w`, and return the window and the group count."""
    check_kernel_shape(x, w, kernel_shape)
    if group < 1 or x.shape[1] % group or w.shape[0] % group:
        raise KernelError(
            f"group {group} does not divide the {x.shape[1]} input channels and {w.shape[0]} filters.",
            "Set group to a divisor of both.",
        )
    if x.shape[1] != w.shape[1] * group:
        raise KernelError(
            f"the input has {x.shape[1]} channels, but the weights expect {w.shape[1] * group}.",
            "Put the channels on axis 1 of the input, or correct the weights or group.",
        )
    window = resolve_window(x.shape, w.shape[2:], strides, dilations, pads, auto_pad)
    check_tensor_size((x.shape[0], w.shape[0], *window.get_output_sizes(x.shape[2:])), 4)
    return window, group


def broadcast_per_filter(value: TensorLike, name: str, filter_count: int, rank: int) -> TensorLike:
    """Reshape the parameter `value` to broadcast along the channel axis of an output of rank `rank`.

    `value` has 1 or `filter_count` elements. `name` identifies it in the error message.
    """
    if value.size == 1:
        return value.reshape(())
    if value.size != filter_count:
        raise KernelError(
            f"{name} has shape {list(value.shape)}, but there are {filter_count} output channels.",
            f"Give {name} 1 or {filter_count} values.",
        )
    return value.reshape(filter_count, *[1] * (rank - 2))


@kernel("Conv", traceable=True)
def conv(
    x: TensorLike, w: TensorLike, bias: TensorLike | None = None, /, **attributes: Unpack[ConvAttributes]
) -> TensorLike:
    require_same_type(X=x, W=w, B=bias)
    y = convolve(to_compute_dtype(x), to_compute_dtype(w), *resolve_conv_window(x, w, **attributes))
    if bias is not None:
        y = y + broadcast_per_filter(to_compute_dtype(bias), "B", w.shape[0], w.ndim)
    return y if y.dtype == x.dtype else y.astype(x.dtype)
