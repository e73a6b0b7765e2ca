"""Patterns that compute with shapes."""

import numpy as np
from onnx import numpy_helper

from tests.fuzz.tensors import F32, I32, I64, Tensor, check_precondition, make_dim


def emit_size(builder, x, axis):
    """Return `x.shape[axis]` as an int64 tensor of shape [1]."""
    if builder.draw_boolean(0.5):
        return builder.emit_node("Shape", [x], [make_dim(1)], I64, start=axis, end=axis + 1)
    shape = builder.emit_node("Shape", [x], [make_dim(x.rank)], I64)
    return builder.emit_node("Gather", [shape, builder.create_constant([axis], I64)], [make_dim(1)])


def emit_size_expression(builder):
    """Return an int64 tensor of shape [1] computed from shapes or fed, and its value in each run."""
    if builder.draw_boolean(0.2):
        value = builder.draw_choice(*builder.dynamic_dims) - builder.draw_choice(0, 0, 1, 4)
        tensor = builder.create_input([make_dim(1)], I64, [np.array([size]) for size in value])
        builder.size_input_names |= {tensor.name}
    else:
        source = builder.draw_choice(*builder.inputs, *builder.tensors[-6:])
        axis = builder.draw_axis(source)
        tensor = emit_size(builder, source, axis)
        value = source.dims[axis]
    functions = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Min": np.minimum, "Max": np.maximum}
    functions |= {"Mod": np.mod, "Div": lambda a, b: np.trunc(a / b).astype(I64)}
    for op_type in builder.random.choices(list(functions), k=builder.draw_choice(0, 1, 1, 2)):
        operand = builder.draw_choice(1, 2, 2, 3, 4, 5, -2)
        tensor = builder.emit_node(op_type, [tensor, builder.create_constant([operand], I64)])
        value = functions[op_type](value, operand)
    return tensor, value


def emit_vector(builder, items):
    parts = [item if isinstance(item, Tensor) else builder.create_constant([item], I64) for item in items]
    return builder.emit_node("Concat", parts, [make_dim(len(parts))], axis=0)


def add_size_arithmetic(builder, x):
    x = x if x.dtype in (F32, I64, I32) else builder.emit_cast(x, F32)
    kind = builder.draw_choice("scalar", "range", "fill", "trilu")
    check_precondition(x.rank > 0)
    if kind == "scalar":
        y = emit_size_expression(builder)[0]
    elif kind == "range":
        limit = builder.emit_node("Squeeze", [emit_size(builder, x, x.rank - 1)], [])
        y = builder.emit_node(
            "Range", [builder.create_constant(0, I64), limit, builder.create_constant(1, I64)], x.dims[-1:]
        )
    elif kind == "fill":
        shape = builder.emit_node("Shape", [x], [make_dim(x.rank)], I64)
        value = np.array([2], x.dtype)
        y = builder.emit_node(
            "ConstantOfShape", [shape], x.dims, x.dtype, value=numpy_helper.from_array(value)
        )
    else:
        check_precondition(x.rank >= 2)
        offset = builder.emit_node("Squeeze", [emit_size_expression(builder)[0]], [])
        return builder.emit_node(
            "Trilu", [x, *builder.draw_choice([], [offset])], upper=builder.draw_choice(0, 1)
        )
    return builder.emit_node(builder.draw_choice("Add", "Sub", "Mul"), [x, builder.emit_cast(y, x.dtype)])
