"""Patterns that end a native region, with operators that run on NumPy."""

from onnx import helper

from tests.fuzz.patterns.elementwise import add_binary, add_unary
from tests.fuzz.tensors import F32, I32, I64, Tensor, check_precondition, make_dim, replace_item


def emit_top_k(builder, x, axis):
    k = builder.draw_choice(1, 1, 2, 3)
    check_precondition(x.dims[axis] >= k)
    dims = replace_item(x.dims, axis, make_dim(k))
    operands = [x, builder.create_constant([k], I64)]
    values = builder.emit_node("TopK", operands, dims, axis=axis, largest=builder.draw_choice(0, 1))
    indices = builder.append_output(dims, I64)
    if builder.draw_boolean(0.3):
        return builder.emit_node("GatherElements", [x, indices], dims, axis=axis)
    return builder.draw_choice(values, values, indices)


def emit_cumulative_sum(builder, x, axis):
    attributes = {"exclusive": builder.draw_choice(0, 1), "reverse": builder.draw_choice(0, 1)}
    return builder.emit_node("CumSum", [x, builder.create_constant(axis, I64)], **attributes)


def emit_scatter(builder, x, axis):
    """Overwrite the minimum along `axis` with the maximum, so that regions and NumPy nodes alternate."""
    dims = replace_item(x.dims, axis, make_dim(1))
    indices = builder.emit_node("ArgMin", [x], dims, I64, axis=axis)
    updates = builder.emit_node("ReduceMax", [x, builder.create_constant([axis], I64)], dims)
    return builder.emit_node("ScatterElements", [x, indices, updates], axis=axis)


def emit_sequence_round_trip(builder, x, axis):
    """Pass `x` through a sequence. SequenceAt may return the very array that a region wrote."""
    other = builder.draw_operand(x.dims, x.dtype, broadcast=False)
    sequence = Tensor(builder.create_name("sequence"), x.dtype, x.dims)
    builder.nodes.append(helper.make_node("SequenceConstruct", [x.name, other.name], [sequence.name]))
    if builder.draw_boolean(0.3):
        dims = replace_item(x.dims, axis, x.dims[axis] * 2)
        return builder.emit_node("ConcatFromSequence", [sequence], dims, axis=axis)
    index = builder.create_constant(builder.draw_choice(0, -2, 1), I64)
    return builder.emit_node("SequenceAt", [sequence, index])


def add_numpy_operator(builder, x):
    x = x if x.dtype in (F32, I32, I64) else builder.emit_cast(x, F32)
    emit_operator = builder.draw_choice(
        emit_top_k, emit_cumulative_sum, emit_scatter, emit_sequence_round_trip
    )
    return emit_operator(builder, x, builder.draw_axis(x))


def add_region_boundary(builder, x):
    """Append a NumPy operator between native ones, with its operand often live across the boundary."""
    before = builder.draw_choice(add_unary, add_binary)(builder, x) if builder.draw_boolean(0.5) else x
    y = add_numpy_operator(builder, before)
    is_broadcastable = all((a == b).all() or (a == 1).all() for a, b in zip(y.dims, x.dims, strict=True))
    if is_broadcastable and builder.draw_boolean(0.7):
        operands = [builder.emit_cast(tensor, F32) for tensor in (builder.draw_choice(x, before), y)]
        return builder.emit_node(builder.draw_choice("Add", "Sub", "Max"), operands)
    return add_unary(builder, y)
