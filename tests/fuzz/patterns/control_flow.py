"""If and Loop patterns."""

from onnx import helper, numpy_helper

from tests.fuzz.patterns.elementwise import add_binary, add_unary, add_where
from tests.fuzz.patterns.sizes import emit_size_expression
from tests.fuzz.tensors import BOOL, F32, I64, Tensor, make_dim, make_value_info, replace_item


def emit_body(builder, x):
    """Append float operators that preserve the shape of `x`."""
    for _ in range(builder.draw_choice(0, 1, 2)):
        x = builder.draw_choice(add_unary, add_binary, add_binary, add_where)(builder, x)
    return builder.emit_node("Identity", [x])


def add_if(builder, x):
    x = builder.emit_cast(x, F32)
    branches = {}
    if builder.draw_boolean(0.5):
        condition = builder.create_input([], BOOL)
    else:
        condition = builder.emit_node(
            "Greater", [emit_size_expression(builder)[0], builder.create_constant([3], I64)], dtype=BOOL
        )
    for name in ("then_branch", "else_branch"):
        with builder.enter_subgraph():
            y = emit_body(builder, x)
            value = numpy_helper.from_array(builder.draw_array([3], F32))
            extra = builder.emit_node("Constant", [], [make_dim(3)], F32, value=value)
            extra = builder.emit_node("Neg", [extra]) if builder.draw_boolean(0.5) else extra
            branches[name] = helper.make_graph(
                builder.nodes, name, [], [make_value_info(t.name, F32) for t in (y, extra)]
            )
    result = builder.emit_node("If", [condition], x.dims, F32, **branches)
    builder.append_output([make_dim(3)], F32)
    return result


def add_loop(builder, x):
    x = builder.emit_cast(x, F32)
    axis = builder.draw_axis(x)
    trip_count = builder.draw_choice(0, 1, 2, 3, 4)
    index, condition, state = (
        Tensor(builder.create_name("b"), *item) for item in ((I64, []), (BOOL, []), (F32, x.dims))
    )
    is_growing = builder.draw_boolean(0.4)
    dims = x.dims
    with builder.enter_subgraph():
        item = builder.emit_node(
            "Add", [emit_body(builder, x if is_growing else state), builder.emit_cast(index, F32)]
        )
        updated = (
            builder.emit_node("Concat", [state, item], axis=axis)
            if is_growing
            else builder.emit_node("Tanh", [item])
        )
        outputs = [builder.emit_node("Identity", [condition]), updated, item]
        inputs = [make_value_info(t.name, t.dtype, None if t.dims else []) for t in (index, condition, state)]
        body = helper.make_graph(
            builder.nodes, "body", inputs, [make_value_info(t.name, t.dtype) for t in outputs]
        )
    dims = replace_item(dims, axis, dims[axis] * (trip_count + 1)) if is_growing else dims
    operands = [builder.create_constant(trip_count, I64), builder.create_constant(True), x]
    result = builder.emit_node("Loop", operands, dims, F32, body=body)
    if trip_count:
        return builder.draw_choice(result, builder.append_output([make_dim(trip_count), *x.dims], F32))
    builder.nodes[-1].output.append(builder.create_name("unused"))
    return result
