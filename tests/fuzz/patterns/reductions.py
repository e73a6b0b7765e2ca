"""Reduction and normalization patterns."""

from tests.fuzz.tensors import F32, I32, I64, check_precondition, is_static, make_dim


def add_reduction(builder, x):
    check_precondition(x.rank > 0)
    x = x if x.dtype in (F32, I32, I64) else builder.emit_cast(x, F32)
    keepdims = builder.draw_choice(0, 1, 1)
    names = ["ReduceSum", "ReduceMax", "ReduceMin", "ArgMax", *["ReduceMean", "ReduceL2"] * (x.dtype == F32)]
    op_type = builder.draw_choice(*names)
    axes = builder.random.sample(
        range(x.rank), 1 if op_type == "ArgMax" else builder.random.randint(1, x.rank)
    )
    dims = [
        make_dim(1) if axis in axes else dim
        for axis, dim in enumerate(x.dims)
        if keepdims or axis not in axes
    ]
    if op_type == "ArgMax":
        return builder.emit_node(op_type, [x], dims, I64, axis=axes[0], keepdims=keepdims)
    y = builder.emit_node(op_type, [x, builder.create_constant(axes, I64)], dims, keepdims=keepdims)
    return (
        builder.emit_node(builder.draw_choice("Sub", "Mul"), [x, y])
        if keepdims and builder.draw_boolean(0.6)
        else y
    )


def add_normalization(builder, x):
    x = builder.emit_float_operand(x)
    axis = builder.draw_axis(x)
    op_type = builder.draw_choice(
        "Softmax", "Softmax", "LogSoftmax", "LayerNormalization", "LayerNormalization", "CumSum"
    )
    if op_type == "CumSum":
        return builder.emit_node(op_type, [x, builder.create_constant(axis, I64)])
    if op_type != "LayerNormalization":
        return builder.emit_node(op_type, [x], axis=axis)
    parameters = [
        builder.draw_operand(x.dims[axis:], F32, broadcast=False) for _ in range(builder.draw_choice(1, 2))
    ]
    return builder.emit_node(op_type, [x, *parameters], axis=axis, epsilon=0.01)


def add_channel_operator(builder, x):
    check_precondition(x.rank >= 3 and is_static(x.dims[1]))
    x = builder.emit_float_operand(x)
    op_type = builder.draw_choice("InstanceNormalization", "BatchNormalization", "DepthToSpace")
    if op_type == "DepthToSpace":
        check_precondition(x.rank == 4 and x.dims[1][0] % 4 == 0)
        dims = [x.dims[0], x.dims[1] // 4, x.dims[2] * 2, x.dims[3] * 2]
        return builder.emit_node(op_type, [x], dims, blocksize=2, mode=builder.draw_choice("DCR", "CRD"))
    parameters = builder.numpy_random.uniform(
        0.5, 2, (4 if op_type == "BatchNormalization" else 2, x.dims[1][0])
    )
    return builder.emit_node(
        op_type, [x, *(builder.create_constant(row, F32) for row in parameters)], epsilon=0.01
    )
