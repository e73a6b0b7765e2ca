"""Patterns around matrix multiplication."""

import numpy as np

from tests.fuzz.builder import STATIC_SIZES
from tests.fuzz.patterns.windows import draw_window, get_window_dims
from tests.fuzz.tensors import F32, I8, I32, U8, check_precondition, is_static, make_dim, replace_item


def add_matmul(builder, x):
    check_precondition(x.rank >= 1)
    x = builder.emit_float_operand(x)
    column_count = builder.draw_choice(*STATIC_SIZES, 64)
    if is_static(x.dims[-1]) and builder.draw_boolean(0.6):
        dims = [*x.dims[:-1], make_dim(column_count)]
        weights, bias = builder.create_weights((int(x.dims[-1][0]), column_count), 1, x)
        return (
            builder.emit_node("Gemm", [x, weights, bias], dims)
            if x.rank == 2
            else builder.emit_node("MatMul", [x, weights], dims)
        )
    if x.rank >= 2 and builder.draw_boolean(0.5):
        y = builder.draw_operand(x.dims, F32, broadcast=False)
        order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        y = builder.emit_node("Transpose", [y], [y.dims[axis] for axis in order], perm=order)
    else:
        y = builder.draw_operand(
            [*builder.draw_choice(x.dims[:-2], []), x.dims[-1], builder.draw_dim()], F32, broadcast=False
        )
    return builder.emit_node("MatMul", [x, builder.emit_float_operand(y)], [*x.dims[:-1], y.dims[-1]])


def add_dynamic_quantization(builder, x):
    check_precondition(x.rank >= 2)
    quantized = builder.emit_node("DynamicQuantizeLinear", [builder.emit_cast(x, F32)], dtype=U8)
    scale = builder.append_output([], F32)
    zero_point = builder.append_output([], U8)
    dtype = builder.draw_choice(I8, U8)
    channel_count = builder.draw_choice(*STATIC_SIZES)
    if x.rank in (3, 4) and is_static(x.dims[1]) and builder.draw_boolean(0.5):
        window = draw_window(builder, x, allow_dilation=True)
        weights = builder.create_constant(
            builder.draw_array((channel_count, x.dims[1][0], *window["kernel_shape"]), U8)
        )
        dims = [x.dims[0], make_dim(channel_count), *get_window_dims(x, window)]
        accumulators = builder.emit_node(
            "ConvInteger",
            [quantized, weights, zero_point, builder.create_constant(120, U8)],
            dims,
            I32,
            **window,
        )
    else:
        if is_static(x.dims[-1]):
            weights = builder.create_constant(builder.draw_array((x.dims[-1][0], channel_count), dtype))
        else:
            weights = builder.draw_operand([x.dims[-1], builder.draw_dim()], dtype, broadcast=False)
        operands = [
            quantized,
            weights,
            zero_point,
            builder.create_constant(builder.draw_choice(0, 101), dtype),
        ]
        accumulators = builder.emit_node("MatMulInteger", operands, [*x.dims[:-1], weights.dims[-1]], I32)
    return builder.emit_node(
        "Mul",
        [
            builder.emit_cast(accumulators, F32),
            builder.emit_node("Mul", [scale, builder.create_constant(0.002, F32)]),
        ],
    )


def draw_centered_bytes(builder, shape, dtype, center):
    """Return values around `center`, with a random spread and a few outliers, as in a trained model."""
    values = center + builder.draw_choice(2, 8, 20, 60) * builder.numpy_random.standard_t(4, shape)
    return np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def add_wide_integer_layer(builder, _):
    """Add a layer that is wide enough, on values that are small enough, for the bounded GEMM's int16 sums."""
    x_dtype, w_dtype = (builder.draw_choice(U8, I8) for _ in range(2))
    x_zero_point = np.iinfo(x_dtype).min + builder.draw_choice(0, 0, 3, 128, 200, 255)
    w_zero_point = np.iinfo(w_dtype).min + builder.draw_choice(128, 128, 120)
    channel_count = builder.draw_choice(16, 32, 33, 47, 48, 100)
    column_count = builder.draw_choice(32, 39, 48, 50, 64, 77)
    is_convolution = builder.draw_boolean(0.5)
    dims = [builder.draw_dim(), make_dim(channel_count)]
    if is_convolution:
        dims = [make_dim(builder.draw_choice(1, 2)), dims[1], dims[0], builder.draw_dim()]
    x = builder.create_input(dims, x_dtype)
    builder.feeds[x.name] = [
        draw_centered_bytes(builder, array.shape, x_dtype, x_zero_point) for array in builder.feeds[x.name]
    ]
    window = draw_window(builder, x, allow_dilation=True) if is_convolution else {}
    shape = (
        (column_count, channel_count, *window["kernel_shape"]) if window else (channel_count, column_count)
    )
    operands = [
        x,
        builder.create_constant(draw_centered_bytes(builder, shape, w_dtype, w_zero_point)),
        builder.create_constant(x_zero_point, x_dtype),
        builder.create_constant(w_zero_point, w_dtype),
    ]
    dims = [dims[0], make_dim(column_count), *(get_window_dims(x, window) if window else ())]
    sums = builder.emit_node("ConvInteger" if window else "MatMulInteger", operands, dims, I32, **window)
    builder.requested_tensors.append(sums)
    return builder.emit_node("Mul", [builder.emit_cast(sums, F32), builder.create_constant(0.002, F32)])


def add_matmul_nbits(builder, x):
    check_precondition(x.rank >= 2 and is_static(x.dims[-1]))
    feature_count = int(x.dims[-1][0])
    channel_count = builder.draw_choice(*STATIC_SIZES)
    block_size = builder.draw_choice(16, 32)
    block_count = -(-feature_count // block_size)
    quantized = builder.create_constant(builder.draw_array((channel_count, block_count, block_size // 2), U8))
    scales = builder.create_constant(
        builder.numpy_random.uniform(0.01, 0.1, (channel_count, block_count)), F32
    )
    attributes = {
        "K": feature_count,
        "N": channel_count,
        "bits": 4,
        "block_size": block_size,
        "accuracy_level": builder.draw_choice(0, 4),
    }
    dims = [*x.dims[:-1], make_dim(channel_count)]
    return builder.emit_node(
        "MatMulNBits",
        [builder.emit_cast(x, F32), quantized, scales],
        dims,
        domain="com.microsoft",
        **attributes,
    )


def add_recurrence_or_attention(builder, x):
    check_precondition(x.rank == 3 and is_static(x.dims[2]))
    x = builder.emit_cast(x, F32)
    op_type = builder.draw_choice("LSTM", "GRU", "MultiHeadAttention")
    feature_count = int(x.dims[2][0])
    if op_type == "MultiHeadAttention":
        keys = builder.draw_operand(
            replace_item(x.dims, 1, builder.draw_choice(x.dims[1], builder.draw_dim())), F32, broadcast=False
        )
        head_count = builder.draw_choice(*(count for count in (1, 2, 3, 4) if feature_count % count == 0))
        return builder.emit_node(op_type, [x, keys, keys], domain="com.microsoft", num_heads=head_count)
    size = builder.draw_choice(1, 4, 9, 16)
    direction = builder.draw_choice("forward", "reverse", "bidirectional")
    shape = (1 + (direction == "bidirectional"), size * (4 if op_type == "LSTM" else 3))
    weights = [
        builder.create_constant(builder.numpy_random.uniform(-0.3, 0.3, (*shape, width)), F32)
        for width in (feature_count, size)
    ]
    dims = [x.dims[0], make_dim(shape[0]), x.dims[1], make_dim(size)]
    return builder.emit_node(op_type, [x, *weights], dims, hidden_size=size, direction=direction)
