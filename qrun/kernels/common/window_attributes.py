"""Validation of the window attributes that convolutions and pooling operators share."""

from collections.abc import Sequence

from qrun.errors import KernelError
from qrun.limits import check_tensor_size
from qrun.numerics.windows import Window

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def resolve_per_axis_attribute(
    values: Sequence[int] | None, name: str, count: int, minimum: int
) -> tuple[int, ...]:
    """Return the attribute `name` as `count` values of at least `minimum`, which is also the default."""
    if not values:
        return (minimum,) * count
    if len(values) != count or min(values) < minimum:
        raise KernelError(
            f"{name} is {list(values)}.", f"Give {name} {count} values, each {minimum} or more."
        )
    return tuple(values)


def validate_auto_pad(auto_pad: str) -> str:
    if auto_pad and auto_pad not in AUTO_PADS:
        raise KernelError(f"auto_pad is {auto_pad!r}.", f"Set it to one of {', '.join(AUTO_PADS)}.")
    return auto_pad or "NOTSET"


def split_padding(total: int, extra_at_end: bool) -> tuple[int, int]:
    """Split `total` into (before, after). If it is odd, `extra_at_end` selects the larger side."""
    half = total // 2
    return (half, total - half) if extra_at_end else (total - half, half)


def resolve_window(
    shape: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
    ceil_mode: int = 0,
) -> Window:
    """Return the window over a [batch, channel, ...] tensor, with `auto_pad` resolved to explicit padding.

    With `ceil_mode`, the end padding grows to cover the last, partial window.
    """
    spatial_shape = shape[2:]
    rank = len(shape) - 2
    auto_pad = validate_auto_pad(auto_pad)
    if rank < 1:
        raise KernelError(f"the input has shape {list(shape)}.", "Give it batch, channel and spatial axes.")
    explicit_pads = resolve_per_axis_attribute(pads, "pads", 2 * rank, 0)
    unpadded = Window(
        resolve_per_axis_attribute(kernel_shape, "kernel_shape", rank, 1),
        resolve_per_axis_attribute(strides, "strides", rank, 1),
        resolve_per_axis_attribute(dilations, "dilations", rank, 1),
        (),
    )
    widths = []
    for axis, (size, extent, stride) in enumerate(
        zip(spatial_shape, unpadded.extents, unpadded.strides, strict=True)
    ):
        before, after = (explicit_pads[axis], explicit_pads[rank + axis]) if auto_pad == "NOTSET" else (0, 0)
        if auto_pad.startswith("SAME"):
            total = max(0, (size - 1) // stride * stride + extent - size)
            before, after = split_padding(total, auto_pad == "SAME_UPPER")
        elif ceil_mode and auto_pad == "NOTSET":
            last_start = -((extent - size - before - after) // stride) * stride
            if 0 <= last_start < size + before:  # A window may not start in the end padding.
                after = last_start + extent - size - before
        if size + before + after < extent:
            raise KernelError(
                f"the kernel spans {extent} elements on axis {axis + 2}, but the padded input has "
                f"{size + before + after}.",
                "Use a larger input or more padding.",
            )
        widths.append((before, after))
    check_tensor_size(
        [*shape[:2], *(size + sum(pair) for size, pair in zip(spatial_shape, widths, strict=True))], 1
    )
    return Window(unpadded.kernel_shape, unpadded.strides, unpadded.dilations, tuple(widths))
