"""Concat, Split, Slice, Gather, Pad and CenterCropPad: traceable operators that copy along axes."""

import itertools
from collections.abc import Sequence

import numpy as np

from qrun.errors import KernelError
from qrun.graph.ir import Node
from qrun.kernels.common.arguments import normalize_axes, to_int_list, to_size_list
from qrun.kernels.common.validation import as_scalar, normalize_axis, require_same_type, validate_choice
from qrun.kernels.registry import kernel
from qrun.limits import check_tensor_size
from qrun.numerics import windows
from qrun.numerics.shape_ops import broadcast_to, has_known_values, narrow_axis, take
from qrun.numerics.tensor_like import TensorLike

type Integers = TensorLike | Sequence[int]


@kernel("Concat", opsets=(4, None), traceable=True)
def concat(first: TensorLike, /, *rest: TensorLike, axis: int) -> TensorLike:
    axis = normalize_axis(axis, first.ndim)
    for index, other in enumerate(rest, 1):
        require_same_type(**{"input 0": first, f"input {index}": other})
        if other.ndim != first.ndim or _replace_dimension(other, axis, 0) != _replace_dimension(
            first, axis, 0
        ):
            raise KernelError(
                f"input 0 has shape {list(first.shape)}, but input {index} has {list(other.shape)}.",
                f"Their sizes must be equal on every axis but {axis}.",
            )
    if not rest:
        return first
    check_tensor_size([sum(part.size for part in (first, *rest))], first.dtype.itemsize)
    return np.concatenate((first, *rest), axis)


def _replace_dimension(x: TensorLike, axis: int, *replacement: int) -> tuple[int, ...]:
    """Return the shape of `x` with dimension `axis` replaced by the dimensions in `replacement`."""
    return (*x.shape[:axis], *replacement, *x.shape[axis + 1 :])


@kernel("Split", opsets=(2, None), traceable=True)
def split(
    x: TensorLike,
    split_input: TensorLike | None = None,
    /,
    *,
    node: Node,
    axis: int = 0,
    split: Sequence[int] = (),
    num_outputs: int | None = None,
) -> tuple[TensorLike, ...]:
    axis = normalize_axis(axis, x.ndim)
    output_count = len(node.outputs)
    size = x.shape[axis]
    if num_outputs not in (None, output_count):
        raise KernelError(
            f"num_outputs is {num_outputs}, but it has {output_count} outputs.", "Make them equal."
        )
    lengths = to_size_list(split if split_input is None else split_input, "split")
    if not lengths and num_outputs:
        chunk_size = (size + output_count - 1) // output_count
        lengths = [max(0, min(chunk_size, size - index * chunk_size)) for index in range(output_count)]
    lengths = lengths or [size // output_count] * output_count
    if len(lengths) != output_count or sum(lengths) != size:
        raise KernelError(
            f"axis {axis} has {size} values, which do not split into {output_count} outputs "
            f"of sizes {lengths}.",
            f"Give split one size for each output, {size} in all.",
        )
    starts = itertools.accumulate(lengths, initial=0)
    return tuple(narrow_axis(x, axis, start, length) for start, length in zip(starts, lengths, strict=False))


@kernel("Slice", opsets=(10, None), traceable=True)
def slice_(
    x: TensorLike,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
    /,
) -> TensorLike:
    starts, ends = to_int_list(starts, "starts"), to_int_list(ends, "ends")
    axes = normalize_axes(to_int_list(axes, "axes") or range(len(starts)), x.ndim)
    steps = to_int_list(steps, "steps") or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise KernelError(
            f"starts is {starts}, ends {ends}, axes {axes} and steps {steps}.",
            "Give them equal lengths, and no step of 0.",
        )
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        if step > 0:
            start, end = _clamp_slice_index(start, size, 0, size), _clamp_slice_index(end, size, 0, size)
        else:
            start, end = (
                _clamp_slice_index(start, size, 0, size - 1),
                _clamp_slice_index(end, size, -1, size - 1),
            )
        count = (end - start + step - (1 if step > 0 else -1)) // step
        if count > 0:
            x = narrow_axis(x, axis, start, count, step if abs(step) == 1 or count > 1 else 1)
        else:
            x = narrow_axis(x, axis, 0, 0)
    return x


def _clamp_slice_index(index: int, size: int, low: int, high: int) -> int:
    """Resolve a negative slice `index` against `size`, and clamp it to [low, high].

    Exporters write ±2**63 for an unbounded slice.
    """
    if index < -size:
        return min(low, high)
    return min(index + size if index < 0 else index, high)


@kernel("Slice", opsets=(1, 9), traceable=True)
def slice_by_attributes(
    x: TensorLike, /, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> TensorLike:
    return slice_(x, starts, ends, axes)


@kernel("Gather", traceable=True)
def gather(x: TensorLike, indices: TensorLike, /, *, axis: int = 0) -> TensorLike:
    axis = normalize_axis(axis, x.ndim)
    size = x.shape[axis]
    shape = _replace_dimension(x, axis, *indices.shape)
    if indices.dtype.kind not in "iu":
        raise KernelError(f"indices is {indices.dtype}.", "Cast it to int64.")
    if indices.size == 1 and has_known_values(indices):
        index = normalize_index(indices.item(), size, axis)
        return narrow_axis(x, axis, index, 1).reshape(shape)
    check_tensor_size(shape, x.dtype.itemsize)
    return take_with_bounds_check(x, indices, axis)


def take_with_bounds_check(x: TensorLike, indices: TensorLike, axis: int) -> TensorLike:
    """Return `take(x, indices, axis)`, and raise KernelError for an out-of-range index."""
    try:
        return take(x, indices, axis)
    except IndexError:
        index_array = np.asarray(indices)
        for index in (index_array.min(), index_array.max()):
            normalize_index(index.item(), x.shape[axis], axis)
        raise


def normalize_index(index: int, size: int, axis: int) -> int:
    """Return `index` in the range [0, size). `axis` identifies the dimension in the error message."""
    if not -size <= index < size:
        raise KernelError(
            f"index {index} is out of range for axis {axis}, which has {size} entries.",
            f"Keep the indices between {-size} and {size - 1}.",
        )
    return index + size if index < 0 else index


@kernel("Pad", opsets=(11, None), traceable=True)
def pad(
    x: TensorLike,
    pads: Integers,
    value: TensorLike | None = None,
    axes: Integers | None = None,
    /,
    *,
    mode: str = "constant",
) -> TensorLike:
    validate_choice(mode, "mode", ("constant", "reflect", "edge", "wrap"))
    widths = _resolve_pad_widths(x, to_int_list(pads, "pads"), axes)
    added = [(max(before, 0), max(after, 0)) for before, after in widths]
    check_tensor_size([size + sum(pair) for size, pair in zip(x.shape, added, strict=True)], x.dtype.itemsize)
    if mode == "constant":
        if value is None or value.size == 0:
            value = np.full((), "" if x.dtype == object else 0, x.dtype)
        require_same_type(data=x, constant_value=value)
        return _crop_negative_pads(windows.pad_constant(x, added, as_scalar(value, "constant_value")), widths)
    x = _crop_negative_pads(x, widths)
    for axis, (before, after) in enumerate(added):
        if before > 0 or after > 0:
            x = _pad_axis(x, axis, before, after, mode)
    return x


@kernel("Pad", opsets=(2, 10), traceable=True)
def pad_by_attributes(
    x: TensorLike, /, *, pads: Sequence[int], mode: str = "constant", value: float = 0
) -> TensorLike:
    return pad(x, pads, np.asarray(value).astype(x.dtype), mode=mode)


@kernel("CenterCropPad", opsets=(18, None), traceable=True)
def center_crop_pad(x: TensorLike, shape: TensorLike, /, *, axes: Sequence[int] | None = None) -> TensorLike:
    axes = normalize_axes(axes or range(x.ndim), x.ndim)
    targets = to_size_list(shape, "shape")
    if len(targets) != len(axes):
        raise KernelError(f"shape is {targets}.", f"Give one size for each of the axes {axes}.")
    changes = [target - x.shape[axis] for axis, target in zip(axes, targets, strict=True)]
    before = [change // 2 if change > 0 else -(-change // 2) for change in changes]
    return pad(
        x, before + [change - first for change, first in zip(changes, before, strict=True)], None, axes
    )


def _resolve_pad_widths(x: TensorLike, pads: list[int], axes: Integers | None) -> list[tuple[int, int]]:
    """Return the (before, after) padding of every axis of `x`. A negative width removes elements."""
    axes = range(x.ndim) if axes is None else normalize_axes(axes, x.ndim)
    if len(pads) != 2 * len(axes):
        raise KernelError(f"pads is {pads}.", f"Give pads {2 * len(axes)} values: all starts, then all ends.")
    widths_by_axis = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    widths = [widths_by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    if any(size + before + after < 0 for size, (before, after) in zip(x.shape, widths, strict=True)):
        raise KernelError(
            f"pads is {pads}, which removes more than the shape {list(x.shape)} holds.",
            "Remove fewer elements.",
        )
    return widths


def _crop_negative_pads(x: TensorLike, widths: Sequence[tuple[int, int]]) -> TensorLike:
    """Remove the elements that the negative entries of `widths` specify."""
    for axis, (before, after) in enumerate(widths):
        if before < 0 or after < 0:
            start = max(-before, 0)
            x = narrow_axis(x, axis, start, max(x.shape[axis] - start + min(after, 0), 0))
    return x


def _pad_axis(x: TensorLike, axis: int, before: int, after: int, mode: str) -> TensorLike:
    """Pad `axis` with elements of `x`, in `mode` "edge", "reflect" or "wrap"."""
    size = x.shape[axis]
    if size == 0:
        raise KernelError(
            f"axis {axis} is empty, so mode {mode} has nothing to repeat.", "Use mode constant."
        )
    if mode == "edge":
        head = broadcast_to(narrow_axis(x, axis, 0, 1), _replace_dimension(x, axis, before))
        tail = broadcast_to(narrow_axis(x, axis, size - 1, 1), _replace_dimension(x, axis, after))
    elif max(before, after) >= size:
        source_indices = np.pad(np.arange(size), (before, after), "wrap" if mode == "wrap" else "reflect")
        return np.take(x, source_indices, axis)
    elif mode == "reflect":
        head, tail = narrow_axis(x, axis, before, before, -1), narrow_axis(x, axis, size - 2, after, -1)
    else:
        head, tail = narrow_axis(x, axis, size - before, before), narrow_axis(x, axis, 0, after)
    return np.concatenate([part for part in (head, x, tail) if part.shape[axis] > 0], axis)
