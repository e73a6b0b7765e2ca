"""Patterns that move or select elements."""

import numpy as np

from tests.fuzz.patterns.elementwise import add_binary, add_unary
from tests.fuzz.patterns.sizes import emit_size, emit_size_expression, emit_vector
from tests.fuzz.tensors import (
    EMPTY_RUN,
    F32,
    I8,
    I32,
    I64,
    U8,
    check_precondition,
    is_static,
    make_dim,
    multiply_dims,
    replace_item,
)


def add_concat(builder, x):
    axis = builder.draw_axis(x)
    parts = [x]
    for _ in range(builder.draw_choice(1, 1, 2, 3)):
        dim = builder.draw_choice(x.dims[axis], x.dims[axis], builder.draw_dim())
        part = builder.draw_operand(replace_item(x.dims, axis, dim), x.dtype, broadcast=False)
        part = (
            builder.draw_choice(add_unary, add_binary)(builder, part)
            if x.dtype == F32 and builder.draw_boolean(0.4)
            else part
        )
        parts.insert(
            builder.random.randint(0, len(parts)),
            builder.emit_float_operand(part) if x.quantization else part,
        )
    return builder.emit_node(
        "Concat", parts, replace_item(x.dims, axis, sum(p.dims[axis] for p in parts)), axis=axis
    )


def add_split(builder, x):
    axis = builder.draw_axis(x)
    first = (x.dims[axis] + 1) // 2
    check_precondition(x.dims[axis] >= 2)
    head = builder.emit_node("Split", [x], replace_item(x.dims, axis, first), axis=axis, num_outputs=2)
    return builder.draw_choice(
        head, builder.append_output(replace_item(x.dims, axis, x.dims[axis] - first), x.dtype)
    )


def add_pad(builder, x):
    check_precondition(x.rank > 0 and x.dtype in (F32, I32, I64, U8, I8))
    mode = builder.draw_choice("constant", "constant", "constant", "edge", "reflect", "wrap")
    widths = [
        builder.draw_choice(0, 0, 0, 1, 1, 2, -1 if mode == "constant" else 0) for _ in range(2 * x.rank)
    ]
    items = list(widths)
    sizes = list(widths)
    if mode == "constant" and builder.draw_boolean(0.3):
        index = builder.random.randrange(len(widths))
        items[index], sizes[index] = emit_size_expression(builder)
    for index, size in enumerate(sizes):
        check_precondition(x.dims[index % x.rank] > (abs(size) if mode in ("reflect", "wrap") else -size))
    fill = (
        builder.draw_choice([], [builder.create_constant(builder.draw_array((), x.dtype))])
        if mode == "constant"
        else []
    )
    dims = [dim + sizes[axis] + sizes[x.rank + axis] for axis, dim in enumerate(x.dims)]
    pads = builder.create_constant(widths, I64) if items == widths else emit_vector(builder, items)
    return builder.emit_node("Pad", [x, pads, *fill], dims, mode=mode)


def add_slice(builder, x):
    axis = builder.draw_axis(x)
    step = builder.draw_choice(1, 1, 1, 2, 3, -1, -1, -2)
    options = (
        [(0, 0, 1, 2, -1, -2, -3), (2**63 - 1, 2**31, -1, 1, 3)]
        if step > 0
        else [(-1, -2, 3, 99), (-(2**63), 0, -4)]
    )
    bounds = []
    for values in options:
        value = builder.draw_choice(*values)
        bounds.append(
            emit_size_expression(builder)
            if builder.draw_boolean(0.3)
            else (builder.create_constant([value], I64), make_dim(value))
        )
    (start, starts), (stop, stops) = bounds
    dim = np.array(
        [
            len(range(max(size, 0))[a:b:step])
            for size, a, b in zip(x.dims[axis], starts.tolist(), stops.tolist(), strict=True)
        ]
    )
    # With a negative step, ONNX and Python clamp a start below -size differently.
    check_precondition((starts >= -x.dims[axis]) | (step > 0))
    operands = [x, start, stop, builder.create_constant([axis], I64), builder.create_constant([step], I64)]
    return builder.emit_node("Slice", operands, replace_item(x.dims, axis, dim))


def add_transpose(builder, x):
    check_precondition(x.rank >= 2)
    order = builder.random.sample(range(x.rank), x.rank)
    return builder.emit_node("Transpose", [x], [x.dims[axis] for axis in order], perm=order)


def add_reshape(builder, x):
    axis = builder.draw_axis(x)
    kind = builder.draw_choice("merge", "merge", "split", "swap", "flatten", "unsqueeze", "squeeze")
    if kind == "flatten":
        return builder.emit_node(
            "Flatten", [x], [multiply_dims(x.dims[:axis]), multiply_dims(x.dims[axis:])], axis=axis
        )
    if kind == "unsqueeze":
        return builder.emit_node(
            "Unsqueeze",
            [x, builder.create_constant([axis], I64)],
            [*x.dims[:axis], make_dim(1), *x.dims[axis:]],
        )
    if kind == "squeeze":
        check_precondition((x.dims[axis] == 1).all())
        return builder.emit_node(
            "Squeeze", [x, builder.create_constant([axis], I64)], x.dims[:axis] + x.dims[axis + 1 :]
        )
    sizes = [
        (int(dim[0]) if is_static(dim) else emit_size(builder, x, i), dim) for i, dim in enumerate(x.dims)
    ]
    if kind == "merge":
        sizes[axis : axis + 2] = [(-1, multiply_dims(x.dims[axis : axis + 2]))]
    elif kind == "swap":
        builder.random.shuffle(sizes)
    else:
        factor = builder.draw_choice(2, 2, 3, 4)
        check_precondition(x.dims[axis] % factor == 0)
        sizes[axis : axis + 1] = builder.random.sample(
            [(factor, make_dim(factor)), (-1, x.dims[axis] // factor)], 2
        )
    return builder.emit_node(
        "Reshape", [x, emit_vector(builder, [item for item, _ in sizes])], [dim for _, dim in sizes]
    )


def add_expand(builder, x):
    if x.rank and builder.draw_boolean(0.3):
        repeats = [builder.draw_choice(1, 1, 2, 3) for _ in x.dims]
        return builder.emit_node(
            "Tile",
            [x, builder.create_constant(repeats, I64)],
            [d * r for d, r in zip(x.dims, repeats, strict=True)],
        )
    dims = [make_dim(1)] * builder.draw_choice(0, 0, 1) + x.dims
    check_precondition(len(dims) > 0)
    sizes = [emit_size_expression(builder) if (dim == 1).all() else (1, dim) for dim in dims]
    return builder.emit_node(
        "Expand", [x, emit_vector(builder, [item for item, _ in sizes])], [dim for _, dim in sizes]
    )


def add_gather(builder, x):
    axis = builder.draw_axis(x)
    dtype = builder.draw_choice(I64, I64, I32)
    if builder.draw_boolean(0.5):
        limit = int(np.delete(x.dims[axis], EMPTY_RUN).min())
        indices = builder.create_constant(
            builder.numpy_random.integers(-limit, limit, builder.draw_choice((), (1,), (3,), (2, 2))), dtype
        )
    else:
        dims = [builder.draw_dim() for _ in range(builder.draw_choice(0, 1, 1, 2))]
        limits = np.maximum(x.dims[axis], 1)
        arrays = [
            np.asarray(builder.numpy_random.integers(-n, n, [dim[i] for dim in dims]), dtype)
            for i, n in enumerate(limits)
        ]
        indices = builder.create_input(dims, dtype, arrays)
    return builder.emit_node(
        "Gather", [x, indices], [*x.dims[:axis], *indices.dims, *x.dims[axis + 1 :]], axis=axis
    )


def add_resize(builder, x):
    check_precondition(x.rank == 4)
    x = builder.emit_float_operand(x)
    scales = [1, 1, builder.draw_choice(1, 2, 3), builder.draw_choice(2, 1.5)]
    dims = [(dim * scale).astype(I64) for dim, scale in zip(x.dims, scales, strict=True)]
    return builder.emit_node(
        "Resize",
        [x, None, builder.create_constant(scales, F32)],
        dims,
        mode=builder.draw_choice("nearest", "linear"),
    )
