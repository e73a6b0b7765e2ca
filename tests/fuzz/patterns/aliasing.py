"""Patterns whose requested tensors the compiler can store in the buffer of another tensor."""

from tests.fuzz.patterns.boundaries import add_numpy_operator
from tests.fuzz.patterns.elementwise import add_binary, add_unary
from tests.fuzz.patterns.matmul import add_matmul
from tests.fuzz.patterns.movement import (
    add_concat,
    add_gather,
    add_pad,
    add_reshape,
    add_slice,
    add_split,
    add_transpose,
)
from tests.fuzz.patterns.reductions import add_reduction
from tests.fuzz.patterns.sizes import emit_size, emit_vector
from tests.fuzz.patterns.windows import add_convolution, add_pool
from tests.fuzz.tensors import F32, I64, get_onnx_type, is_static, replace_item


def emit_producer(builder, x):
    """Append a pattern whose result is written to memory."""
    patterns = [add_unary, add_binary, add_matmul, add_matmul, add_reduction, add_gather, add_concat]
    if x.rank >= 3 and is_static(x.dims[1]):
        patterns += [add_convolution] * 5 + [add_pool]
    return builder.draw_choice(*patterns)(builder, x)


def emit_view(builder, x):
    patterns = [add_reshape, add_reshape, add_slice, add_split, emit_alias]
    return builder.draw_choice(*patterns, *[add_transpose] * (x.rank >= 2))(builder, x)


def emit_self_concat(builder, x):
    """Concatenate `x` with itself, or with a function of itself."""
    axis = builder.draw_axis(x)
    other = builder.emit_node("Relu", [x]) if x.dtype == F32 and builder.draw_boolean(0.7) else x
    dims = replace_item(x.dims, axis, x.dims[axis] * 2)
    return builder.emit_node("Concat", builder.draw_choice([x, other], [other, x]), dims, axis=axis)


def emit_alias(builder, x):
    """Return a tensor with another name and the value of `x`."""
    match builder.draw_choice("identity", "cast", "duplicate", "reshape", "concat", "transpose", "tile"):
        case "cast":
            return builder.emit_node("Cast", [x], to=get_onnx_type(x.dtype))
        case "duplicate" if builder.nodes and builder.nodes[-1].output == [x.name]:
            node = builder.nodes[-1]
            result = builder.emit_node(node.op_type, [], x.dims, x.dtype, domain=node.domain)
            builder.nodes[-1].input.extend(node.input)
            builder.nodes[-1].attribute.extend(node.attribute)
            return result
        case "reshape" if x.rank:
            shape = emit_vector(builder, [emit_size(builder, x, axis) for axis in range(x.rank)])
            return builder.emit_node("Reshape", [x, shape], allowzero=1)
        case "concat" if x.rank:
            return builder.emit_node("Concat", [x], axis=builder.draw_axis(x))
        case "transpose" if x.rank:
            return builder.emit_node("Transpose", [builder.emit_node("Transpose", [x], x.dims[::-1])], x.dims)
        case "tile" if x.rank:
            return builder.emit_node("Tile", [x, builder.create_constant([1] * x.rank, I64)])
    return builder.emit_node("Identity", [x])


def add_embedded_output(builder, x):
    """Request operands of nested Concat and Pad nodes, or views of them."""
    tensors = [emit_producer(builder, x)]
    for _ in range(builder.draw_choice(1, 1, 2, 3)):
        tensors.append(builder.draw_choice(emit_self_concat, add_concat, add_pad)(builder, tensors[-1]))
    requested = [tensors[0], *(tensor for tensor in tensors[1:] if builder.draw_boolean(0.3))]
    views = [emit_view(builder, tensor) if builder.draw_boolean(0.5) else tensor for tensor in requested]
    builder.requested_tensors += views + [tensor for tensor in requested if builder.draw_boolean(0.2)]
    if builder.draw_boolean(0.3):
        return tensors[-1]
    return builder.draw_choice(add_numpy_operator, add_numpy_operator, emit_producer)(builder, tensors[-1])


def add_aliased_outputs(builder, x):
    """Request one value under several names. It may be a graph input."""
    aliases = [emit_producer(builder, x) if builder.draw_boolean(0.6) else x]
    for _ in range(builder.draw_choice(1, 1, 2)):
        aliases.append(emit_alias(builder, builder.draw_choice(*aliases)))
    builder.requested_tensors += aliases
    return builder.draw_choice(*aliases)
