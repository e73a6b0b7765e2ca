"""Convolution and pooling patterns."""

from tests.fuzz.builder import STATIC_SIZES
from tests.fuzz.tensors import check_precondition, is_static, make_dim


def draw_window(builder, x, allow_dilation):
    kernel_size = []
    strides = []
    dilations = []
    before = []
    after = []
    is_common = builder.draw_boolean(0.35)
    for _ in x.dims[2:]:
        kernel_size.append(3 if is_common else builder.draw_choice(1, 1, 2, 3, 5))
        strides.append(1 if is_common else builder.draw_choice(1, 1, 2, 3))
        dilations.append(builder.draw_choice(1, 1, 2) if allow_dilation and not is_common else 1)
        before.append(1 if is_common else builder.random.randrange(kernel_size[-1]))
        after.append(
            1 if is_common else builder.draw_choice(kernel_size[-1] - 1 - before[-1], kernel_size[-1] - 1)
        )
    return {"kernel_shape": kernel_size, "strides": strides, "dilations": dilations, "pads": before + after}


def get_window_dims(x, window):
    dims = []
    rank = x.rank - 2
    for axis, dim in enumerate(x.dims[2:]):
        extent = (window["kernel_shape"][axis] - 1) * window["dilations"][axis] + 1
        before = window["pads"][axis]
        stride = window["strides"][axis]
        last_start = dim + before + window["pads"][rank + axis] - extent
        check_precondition(last_start >= 0)
        size = (last_start + (stride - 1) * window.get("ceil_mode", 0)) // stride + 1
        dims.append(size - ((size - 1) * stride >= dim + before) * window.get("ceil_mode", 0))
    return dims


def add_convolution(builder, x):
    check_precondition(3 <= x.rank <= 5 and is_static(x.dims[1]) and x.dims[1][0] <= 96)
    x = builder.emit_float_operand(x)
    channel_count = int(x.dims[1][0])
    window = draw_window(builder, x, allow_dilation=True)
    group = builder.draw_choice(1, 1, 1, channel_count, *(g for g in (2, 3) if channel_count % g == 0))
    filter_count = group * (
        builder.draw_choice(1, 1, 2, 5) if group > 1 else builder.draw_choice(channel_count, *STATIC_SIZES)
    )
    weights, bias = builder.create_weights(
        (filter_count, channel_count // group, *window["kernel_shape"]), 0, x
    )
    dims = [x.dims[0], make_dim(filter_count), *get_window_dims(x, window)]
    y = builder.emit_node("Conv", [x, weights, *builder.draw_choice([bias], [])], dims, group=group, **window)
    return builder.emit_node("Relu", [y]) if builder.draw_boolean(0.3) else y


def add_transposed_convolution(builder, x):
    check_precondition(3 <= x.rank <= 4 and is_static(x.dims[1]))
    x = builder.emit_float_operand(x)
    kernel_size = builder.draw_choice(1, 2, 3)
    stride = builder.draw_choice(1, 2)
    filter_count = builder.draw_choice(1, 3, 8)
    weights, _ = builder.create_weights(
        (int(x.dims[1][0]), filter_count, *[kernel_size] * (x.rank - 2)), 1, x
    )
    dims = [x.dims[0], make_dim(filter_count), *((dim - 1) * stride + kernel_size for dim in x.dims[2:])]
    return builder.emit_node("ConvTranspose", [x, weights], dims, strides=[stride] * (x.rank - 2))


def add_pool(builder, x):
    check_precondition(3 <= x.rank <= 5)
    x = builder.emit_float_operand(x)
    op_type = builder.draw_choice("MaxPool", "AveragePool")
    if builder.draw_boolean(0.25):
        return builder.emit_node("Global" + op_type, [x], [*x.dims[:2], *[make_dim(1)] * (x.rank - 2)])
    window = draw_window(builder, x, allow_dilation=False) | {"ceil_mode": builder.draw_choice(0, 0, 1)}
    if op_type == "AveragePool":
        window["count_include_pad"] = builder.draw_choice(0, 1)
    return builder.emit_node(op_type, [x], [*x.dims[:2], *get_window_dims(x, window)], **window)
