"""The table that lowers NumPy functions and the primitives of `qrun.numerics` to the trace IR.

Each lowering takes the `Trace`, then the arguments of the function that it replaces. Data movement and
min/max reductions move a signedness toggle from their operand to their result, where a later toggle can
cancel it.
"""

import functools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from qrun.compiler.ir import ops as op
from qrun.compiler.ir.layout import Layout, replace_item
from qrun.compiler.ir.ops import UntraceableError
from qrun.compiler.ir.shape_tensor import ShapeTensor, make_shape_tensor
from qrun.compiler.ir.symbolic_shapes import IntLike, get_size_hint
from qrun.compiler.ir.traced_tensor import ScanLoop, Trace, TracedTensor
from qrun.compiler.lowering import contractions, selection, transformer
from qrun.compiler.lowering.conversion_placement import sink_dequantization
from qrun.compiler.lowering.elementwise import lower_elementwise
from qrun.numerics import block_quantization, matmul_conv, reductions, scan, shape_ops, windows
from qrun.numerics.quantization import toggle_signedness
from qrun.numerics.shape_ops import broadcast_shapes
from qrun.numerics.tensor_like import Operand, TensorLike


def _lower_broadcast_to(trace: Trace, x: TensorLike, shape: Sequence[int]) -> TracedTensor:
    x = trace.as_tensor(x)
    shape = tuple(shape)
    if broadcast_shapes(x.shape, shape) != shape or any(size < 0 for size in shape):
        raise UntraceableError(f"a broadcast from {list(x.shape)} to {list(shape)}")
    return (
        x if x.shape == shape else x.apply_movement(op.View(lambda layout: layout.broadcast_to(shape)), shape)
    )


def _lower_moveaxis(
    trace: Trace, x: TracedTensor, source: int | Sequence[int], destination: int | Sequence[int]
) -> TracedTensor:
    sources = normalize_axis_tuple(source, x.ndim)
    destinations = normalize_axis_tuple(destination, x.ndim)
    permutation = [axis for axis in range(x.ndim) if axis not in sources]
    for index, axis in sorted(zip(destinations, sources, strict=True)):
        permutation.insert(index, axis)
    return x.transpose(permutation)


def _lower_concatenate(trace: Trace, arrays: Sequence[TensorLike], axis: int = 0) -> TracedTensor:
    parts = [trace.as_tensor(array) for array in arrays]
    first = parts[0]
    axis = normalize_axis_index(axis, first.ndim)
    if any(
        x.dtype != first.dtype
        or x.ndim != first.ndim
        or replace_item(x.shape, axis, 0) != replace_item(first.shape, axis, 0)
        for x in parts
    ):
        raise UntraceableError("a concatenation of mismatched dtypes or shapes")
    parts = [x for x in parts if x.shape[axis] != 0]
    if len(parts) <= 1:  # If every part is empty along `axis`, the result has the shape of `first`.
        return parts[0] if parts else first
    if all(x.is_signedness_toggle for x in parts):
        return _lower_concatenate(trace, [x.operands[0] for x in parts], axis).toggle_signedness()
    shape = replace_item(first.shape, axis, sum(x.shape[axis] for x in parts))
    return TracedTensor(trace, op.Concatenate(axis), parts, shape, first.dtype)


def _lower_stack(trace: Trace, arrays: Sequence[TensorLike], axis: int = 0) -> TracedTensor:
    parts = [trace.as_tensor(array) for array in arrays]
    axis = normalize_axis_index(axis, parts[0].ndim + 1)
    return _lower_concatenate(trace, [x.reshape(*x.shape[:axis], 1, *x.shape[axis:]) for x in parts], axis)


def _lower_take(trace: Trace, x: TensorLike, indices: TensorLike, axis: int) -> TracedTensor:
    x = trace.as_tensor(x)
    indices = trace.as_tensor(indices)
    if indices.dtype not in (np.int32, np.int64):
        raise UntraceableError(f"indices of dtype {indices.dtype}")
    if x.is_signedness_toggle:
        return _lower_take(trace, x.operands[0], indices, axis).toggle_signedness()
    axis = normalize_axis_index(axis, x.ndim)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return TracedTensor(trace, op.Take(axis), (x, indices), shape, x.dtype)


def _lower_pad(
    trace: Trace, x: TensorLike, widths: Sequence[tuple[IntLike, IntLike]], fill: Operand
) -> TracedTensor:
    x = trace.as_tensor(x)
    fill_value = fill.astype(x.dtype) if hasattr(fill, "astype") else x.dtype.type(fill)
    if len(widths) != x.ndim or fill_value.size != 1 or any(width < 0 for pair in widths for width in pair):
        raise UntraceableError(
            f"padding of shape {list(x.shape)} by {widths} with {fill_value.size} fill values"
        )
    if not any(before or after for before, after in widths):
        return x
    if x.is_signedness_toggle:
        return _lower_pad(trace, x.operands[0], widths, toggle_signedness(fill_value)).toggle_signedness()
    shape = [before + size + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    operands = (x, trace.as_tensor(fill_value.reshape(())))
    padded = TracedTensor(trace, op.Pad(tuple(widths)), operands, shape, x.dtype)
    width_slots = (trace.shape_env.get_slot(width) for pair in widths for width in pair)
    return trace.deduplicate_tensor(padded, op.Pad, *width_slots)


def _lower_sliding_window(trace: Trace, x: TensorLike, window: windows.Window, fill: Operand) -> TracedTensor:
    """Return the view [batch, channel, *output positions, *kernel_shape] of `x` padded with `fill`."""
    padded = _lower_pad(trace, x, ((0, 0), (0, 0), *window.pads), fill)
    shape = (*x.shape[:2], *window.get_output_sizes(x.shape[2:]), *window.kernel_shape)
    if any(size <= 0 for size in shape):
        raise UntraceableError("a window larger than its input")

    def make_window_layout(layout: Layout) -> Layout:
        pairs = zip(layout.strides[2:] * 2, (*window.strides, *window.dilations), strict=True)
        return Layout(
            layout.address, shape, (*layout.strides[:2], *(stride * step for stride, step in pairs))
        )

    return padded.apply_movement(op.View(make_window_layout), shape)


def _lower_reduction(
    kind: op.ReductionKind, trace: Trace, x: TensorLike, axes: Sequence[int]
) -> TracedTensor:
    x = sink_dequantization(trace.as_tensor(x))
    axes = tuple(sorted(normalize_axis_tuple(axes, x.ndim)))
    if x.is_signedness_toggle and kind != "sum":
        return _lower_reduction(kind, trace, x.operands[0], axes).toggle_signedness()
    if x.dtype == np.float16 or (x.dtype == np.bool_ and kind == "sum"):
        raise UntraceableError(f"a reduction of {x.dtype}")
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return trace.deduplicate_tensor(
        TracedTensor(trace, op.Reduce(kind, axes), (x,), shape, x.dtype), kind, axes
    )


def _lower_value_range(trace: Trace, x: TracedTensor) -> tuple[TracedTensor, TracedTensor]:
    while isinstance(x.operation, op.Reshape | op.Transpose):
        x = x.operands[0]
    bounds = trace.deduplicate_tensor(
        TracedTensor(trace, op.ValueRange(), (x,), (2,), x.dtype), op.ValueRange
    )

    def select_bound(index: int) -> TracedTensor:
        view = op.View(lambda layout: Layout(layout.slice_axis(0, index, 1).address, (), ()))
        return trace.deduplicate_tensor(bounds.apply_movement(view, ()), op.View, index)

    return select_bound(0), select_bound(1)


def _lower_index_range(trace: Trace, count: IntLike) -> TracedTensor:
    """Return 0, 1, ..., `count - 1` as a slice of a constant, which is long enough for `count` to grow."""
    capacity = 4 << max(10, get_size_hint(count).bit_length())
    return trace.as_tensor(np.arange(capacity, dtype=np.int32)).slice_axis(0, 0, count)


def _lower_scalar(trace: Trace, size: IntLike, dtype: npt.DTypeLike) -> TensorLike:
    return ShapeTensor(trace, np.array(size, object), np.dtype(np.int64)).astype(dtype)


def _lower_has_known_values(trace: Trace, x: TracedTensor | ShapeTensor) -> bool:
    try:
        x.get_known_values()
    except UntraceableError:
        return False
    return True


def _lower_scan(
    trace: Trace, sequence: TensorLike, *states: TensorLike, step: scan.ScanBody
) -> list[TracedTensor]:
    """Trace `step` once as the body of a `ScanLoop`, and return every value of each of `states`."""
    if trace.scan_loop is not None:
        raise UntraceableError("a nested scan")
    sequence = trace.as_tensor(sequence)
    iteration_count = sequence.shape[0]
    buffers = [
        TracedTensor(trace, op.ScanBuffer(), (trace.as_tensor(x),), (iteration_count + 1, *x.shape), x.dtype)
        for x in states
    ]
    trace.scan_loop = ScanLoop(iteration_count)
    try:
        current_item = op.View(lambda layout: layout.index_by_iteration(0))
        item, *old_states = (
            TracedTensor(trace, current_item, (x,), x.shape[1:], x.dtype) for x in (sequence, *buffers)
        )
        new_states = [trace.as_tensor(x) for x in step(tuple(old_states), item)]
        if [(x.shape, x.dtype) for x in new_states] != [(x.shape, x.dtype) for x in old_states]:
            raise UntraceableError("a scan state that changes its shape or dtype")
        assignments = [
            TracedTensor(trace, op.Assign(), (state, buffer), state.shape, state.dtype)
            for state, buffer in zip(new_states, buffers, strict=True)
        ]
    finally:
        trace.scan_loop = None
    identity = op.View(lambda layout: layout)
    return [TracedTensor(trace, identity, (x, *assignments), x.shape, x.dtype) for x in buffers]


LOWERINGS: dict[object, op.ArrayFunction] = {
    op.Elementwise: lower_elementwise,
    **selection.LOWERINGS,
    np.broadcast_to: _lower_broadcast_to,
    np.moveaxis: _lower_moveaxis,
    np.concatenate: _lower_concatenate,
    np.stack: _lower_stack,
    np.take: _lower_take,
    shape_ops.take: _lower_take,
    shape_ops.defer_constant: lambda trace, value, companion: trace.as_tensor(value),
    np.transpose: lambda trace, x, axes=None: x.transpose(axes),
    np.swapaxes: lambda trace, x, first, second: x.swapaxes(first, second),
    windows.pad_constant: _lower_pad,
    windows.extract_windows: _lower_sliding_window,
    reductions.reduce_sum: functools.partial(_lower_reduction, "sum"),
    reductions.reduce_max: functools.partial(_lower_reduction, "max"),
    reductions.reduce_min: functools.partial(_lower_reduction, "min"),
    reductions.reduce_range: _lower_value_range,
    scan.scan: _lower_scan,
    shape_ops.has_known_values: _lower_has_known_values,
    shape_ops.make_size_scalar: _lower_scalar,
    shape_ops.make_size_vector: lambda trace, *sizes: make_shape_tensor(trace, sizes, np.dtype(np.int64)),
    shape_ops.make_index_range: _lower_index_range,
    shape_ops.reshape_primitive: lambda trace, x, *shape: trace.as_tensor(x).reshape(shape),
    shape_ops.broadcast_to_primitive: lambda trace, x, *shape: _lower_broadcast_to(trace, x, shape),
    shape_ops.narrow_primitive: lambda trace, x, axis, start, count, step: trace.as_tensor(x).slice_axis(
        axis, start, count, int(step)
    ),
    matmul_conv.integer_matmul: contractions.lower_integer_matmul,
    matmul_conv.convolve: contractions.lower_convolution,
    matmul_conv.integer_convolve: contractions.lower_integer_convolution,
    block_quantization.block_matmul: contractions.lower_block_matmul,
    **transformer.LOWERINGS,
}
