"""Quantized layers in the forms that exporters write. Each of them has an integer lowering."""

import math
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
from onnx import helper

from tests.fuzz.builder import STATIC_SIZES
from tests.fuzz.patterns.windows import draw_window, get_window_dims
from tests.fuzz.tensors import (
    BOOL,
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    QONNX_DOMAIN,
    SUB_BYTE_DTYPES,
    U8,
    U16,
    Tensor,
    check_precondition,
    is_static,
    make_dim,
    make_value_info,
    multiply_dims,
)

LAYER_NAME_PREFIX = "layer"
MAX_CHANNEL_COUNT = 96


@dataclass(frozen=True)
class Layer:
    """A layer without its operands. The weights may have one scale for each index of `channel_axis`."""

    op_type: str
    weight_shape: tuple
    channel_axis: int
    dims: list
    attributes: dict


@dataclass(frozen=True)
class Quantizer:
    """`style` is "qdq", "clip" for Quantize, Clip, Dequantize, or "qonnx". The last two use `bit_width`."""

    style: str
    dtype: np.dtype
    bit_width: int
    scale: np.ndarray
    zero_point: np.ndarray
    axis: int


def compute_range(dtype, bit_width):
    minimum = -(2 ** (bit_width - 1)) if ml_dtypes.iinfo(dtype).min else 0
    return minimum, minimum + 2**bit_width - 1


def draw_quantizer(builder, dtypes, float_dtype, magnitude, shape=(), axis=0):
    """Return a quantizer with parameters of `shape`, whose range is about -`magnitude` to `magnitude`."""
    dtype = builder.draw_choice(*dtypes)
    bit_width = ml_dtypes.iinfo(dtype).bits
    styles = ["qdq", "qdq"] + ["clip"] * (bit_width == 8) + ["qonnx"] * (float_dtype == F32)
    style = builder.draw_choice(*styles)
    if style != "qdq" and bit_width == 8:
        bit_width = builder.draw_choice(2, 3, 4, 6, 7, 8)
    minimum, maximum = compute_range(dtype, bit_width)
    scale = builder.numpy_random.uniform(1, 4, shape) * magnitude / 2**bit_width
    if builder.draw_boolean(0.3):  # Powers of two cause rounding ties.
        scale = 2 ** np.round(np.log2(scale))
    zero_point = np.full(shape, (minimum + maximum + 1) // 2)
    if builder.draw_boolean(0.4):
        zero_point = builder.numpy_random.integers(minimum, maximum + 1, shape)
    scale = np.maximum(scale, np.finfo(float_dtype).tiny)
    return Quantizer(style, dtype, bit_width, np.asarray(scale, float_dtype), np.asarray(zero_point), axis)


def create_parameters(builder, quantizer):
    zero_point = quantizer.zero_point.astype(quantizer.dtype)
    return [builder.create_constant(quantizer.scale), builder.create_constant(zero_point)]


def emit_dequantizer(builder, quantized, quantizer):
    if quantizer.style == "clip":
        bounds = compute_range(quantizer.dtype, quantizer.bit_width)
        bounds = [builder.create_constant(bound, quantizer.dtype) for bound in bounds]
        quantized = builder.emit_node("Clip", [quantized, *bounds])
    operands = [quantized, *create_parameters(builder, quantizer)]
    return builder.emit_node("DequantizeLinear", operands, dtype=quantizer.scale.dtype, axis=quantizer.axis)


def emit_quantizer(builder, x, quantizer):
    """Quantize and dequantize the float tensor `x`."""
    if quantizer.style != "qonnx":
        operands = [x, *create_parameters(builder, quantizer)]
        quantized = builder.emit_node("QuantizeLinear", operands, dtype=quantizer.dtype, axis=quantizer.axis)
        return emit_dequantizer(builder, quantized, quantizer)
    shape = (-1, *[1] * (x.rank - 1 - quantizer.axis)) if quantizer.scale.ndim else ()
    parameters = quantizer.scale.reshape(shape), quantizer.zero_point.reshape(shape), quantizer.bit_width
    return builder.emit_node(
        "Quant",
        [x, *(builder.create_constant(value, F32) for value in parameters)],
        domain=QONNX_DOMAIN,
        signed=int(ml_dtypes.iinfo(quantizer.dtype).min < 0),
        narrow=builder.draw_choice(0, 1),
    )


def draw_activation_quantizer(builder, float_dtype):
    return draw_quantizer(builder, [U8, U8, I8, I8, U16, I16], float_dtype, 4)


def vary_scale_by_channel(builder, quantizer, channel_count):
    scale = (quantizer.scale * builder.numpy_random.uniform(1, 2, channel_count)).astype(
        quantizer.scale.dtype
    )
    return replace(quantizer, scale=scale, zero_point=np.full(channel_count, quantizer.zero_point), axis=1)


def emit_transpose(builder, x, order):
    return builder.emit_node("Transpose", [x], [x.dims[axis] for axis in order], perm=order)


def emit_movement(builder, x):
    """Append a MaxPool, Flatten, Reshape, Transpose or Relu, or nothing."""
    op_type = builder.draw_choice("MaxPool", "Flatten", "Reshape", "Transpose", "Relu", None)
    if op_type == "MaxPool" and 3 <= x.rank <= 5:
        window = draw_window(builder, x, allow_dilation=False)
        return builder.emit_node(op_type, [x], [*x.dims[:2], *get_window_dims(x, window)], **window)
    if op_type == "Flatten":
        axis = builder.draw_choice(1, x.rank - 1)
        dims = [multiply_dims(x.dims[:axis]), multiply_dims(x.dims[axis:])]
        return builder.emit_node(op_type, [x], dims, axis=axis)
    if op_type == "Reshape":
        shape = builder.create_constant([0, 0, -1], I64)
        return builder.emit_node(op_type, [x, shape], [*x.dims[:2], multiply_dims(x.dims[2:])])
    if op_type == "Transpose":
        return emit_transpose(builder, x, builder.random.sample(range(x.rank), x.rank))
    return builder.emit_node(op_type, [x]) if op_type == "Relu" else x


def draw_matrix_layer(builder, x):
    check_precondition(is_static(x.dims[-1]))
    shape = int(x.dims[-1][0]), builder.draw_choice(*STATIC_SIZES)
    dims = [*x.dims[:-1], make_dim(shape[1])]
    if x.rank != 2 or builder.draw_boolean(0.2):
        return Layer("MatMul", shape, 1, dims, {})
    attributes = {name: builder.draw_choice(1.0, 1.0, 1.0, 0.5, -1.5) for name in ("alpha", "beta")}
    if builder.draw_boolean(0.5):
        return Layer("Gemm", shape[::-1], 0, dims, attributes | {"transB": 1})
    return Layer("Gemm", shape, 1, dims, attributes)


def draw_layer(builder, x):
    has_channels = 3 <= x.rank <= 5 and is_static(x.dims[1]) and x.dims[1][0] <= MAX_CHANNEL_COUNT
    if not has_channels or builder.draw_boolean(0.15):
        return draw_matrix_layer(builder, x)
    channel_count = int(x.dims[1][0])
    group = builder.draw_choice(1, 1, channel_count, *(g for g in (2, 3) if channel_count % g == 0))
    group_size = builder.draw_choice(1, 1, 2, 5) if group > 1 else builder.draw_choice(*STATIC_SIZES)
    dims = [x.dims[0], make_dim(group * group_size)]
    window = draw_window(builder, x, allow_dilation=True) | {"group": group}
    if builder.draw_boolean(0.6):
        shape = (group * group_size, channel_count // group, *window["kernel_shape"])
        return Layer("Conv", shape, 0, dims + get_window_dims(x, window), window)
    window["output_padding"] = [builder.random.randrange(stride) for stride in window["strides"]]
    for axis, dim in enumerate(x.dims[2:]):
        extent = (window["kernel_shape"][axis] - 1) * window["dilations"][axis] + 1
        padding = sum(window["pads"][axis :: x.rank - 2]) - window["output_padding"][axis]
        dims.append((dim - 1) * window["strides"][axis] + extent - padding)
    return Layer("ConvTranspose", (channel_count, group_size, *window["kernel_shape"]), 1, dims, window)


def emit_weights(builder, layer, float_dtype):
    """Return the dequantized weights and their quantizer. They may be stored transposed or as a matrix."""
    shape = layer.weight_shape
    axis = layer.channel_axis
    order = list(range(len(shape)))
    storage = builder.draw_choice("plain", "plain", "transposed", "matrix")
    if storage == "transposed":
        builder.random.shuffle(order)
        shape = tuple(shape[order.index(index)] for index in range(len(shape)))
        axis = order[axis]
    elif storage == "matrix":
        shape = (*shape[: axis + 1], math.prod(shape[axis + 1 :]))
    deviation = math.sqrt(shape[axis] / math.prod(shape))
    parameter_shape = builder.draw_choice((), (shape[axis],), (shape[axis],))
    dtypes = [I8, I8, I8, U8, I16, *SUB_BYTE_DTYPES]
    quantizer = draw_quantizer(builder, dtypes, float_dtype, 2 * deviation, parameter_shape, axis)
    if quantizer.style == "qonnx" or builder.draw_boolean(0.5):
        stored = builder.create_constant(builder.numpy_random.normal(0, deviation, shape), float_dtype)
        weights = emit_quantizer(builder, stored, quantizer)
    else:
        minimum, maximum = compute_range(quantizer.dtype, quantizer.bit_width)
        values = builder.numpy_random.integers(minimum, maximum + 1, shape).astype(quantizer.dtype)
        weights = emit_dequantizer(builder, builder.create_constant(values), quantizer)
    if storage == "transposed":
        weights = emit_transpose(builder, weights, order)
    elif storage == "matrix":
        operands = [weights, builder.create_constant(layer.weight_shape, I64)]
        weights = builder.emit_node("Reshape", operands, map(make_dim, layer.weight_shape))
    return weights, quantizer


def emit_bias(builder, layer, x_scale, w_scale):
    """Return no bias, a float one, or an int32 one whose scale may differ from `x_scale * w_scale`."""
    kind = builder.draw_choice(None, "float", "float", "int32", "int32")
    if kind is None or layer.op_type == "MatMul":
        return []
    values = builder.numpy_random.standard_normal(layer.dims[1][0])
    if kind == "float" or x_scale.dtype != F32:
        return [builder.create_constant(values, x_scale.dtype)]
    scale = x_scale.repeat(values.size // x_scale.size) * np.resize(w_scale, values.shape)
    scale *= builder.draw_choice(1, 1, 1, 3)
    quantized = (values / scale).clip(1 - 2**31, 2**31 - 1)
    operands = [builder.create_constant(quantized, I32), builder.create_constant(scale, F32)]
    return [builder.emit_node("DequantizeLinear", operands, dtype=F32, axis=0)]


def emit_layer(builder, layer, operands):
    name = builder.create_name(LAYER_NAME_PREFIX)
    return builder.emit_node(layer.op_type, operands, layer.dims, name=name, **layer.attributes)


def emit_inside_if(builder, emit_result):
    branches = {}
    for name in ("then_branch", "else_branch"):
        with builder.enter_subgraph():
            y = emit_result()
            y = builder.emit_node("Neg", [y]) if name == "else_branch" else y
            branches[name] = helper.make_graph(builder.nodes, name, [], [make_value_info(y.name, y.dtype)])
    return builder.emit_node("If", [builder.create_input([], BOOL)], y.dims, y.dtype, **branches)


def emit_inside_loop(builder, emit_result):
    """Return the sum of the results of all iterations."""
    index, condition, total = (Tensor(builder.create_name("b"), dtype, []) for dtype in (I64, BOOL, F32))
    with builder.enter_subgraph():
        y = builder.emit_cast(emit_result(), F32)
        outputs = [builder.emit_node("Identity", [condition]), builder.emit_node("Add", [y, total])]
        inputs = [make_value_info(t.name, t.dtype, []) for t in (index, condition)]
        inputs.append(make_value_info(total.name, F32))
        output_infos = [make_value_info(t.name, t.dtype) for t in outputs]
        body = helper.make_graph(builder.nodes, "body", inputs, output_infos)
    initial_values = np.int64(builder.draw_choice(1, 2, 3)), True, np.float32(0)
    return builder.emit_node(
        "Loop", list(map(builder.create_constant, initial_values)), y.dims, F32, body=body
    )


def add_exported_layer(builder, x):
    """Append a layer, possibly inside If or Loop. Its quantizers may be outside the subgraph."""
    check_precondition(x.rank >= 2)
    float_dtype = builder.draw_choice(F32, F32, F32, F32, F16)
    x = builder.emit_cast(x, float_dtype)
    x_quantizer = draw_activation_quantizer(builder, float_dtype)
    emit_subgraph = builder.draw_choice(None, None, None, emit_inside_if, emit_inside_loop)
    outer_input = None
    if builder.draw_boolean(0.6):
        outer_input = emit_movement(builder, emit_quantizer(builder, x, x_quantizer))
    layer = draw_layer(builder, outer_input or x)
    is_depthwise = layer.op_type == "Conv" and layer.weight_shape[1] == 1
    if is_depthwise and outer_input is None and x_quantizer.style != "qonnx" and builder.draw_boolean(0.5):
        x_quantizer = vary_scale_by_channel(builder, x_quantizer, layer.attributes["group"])

    def emit_parameters():
        weights, quantizer = emit_weights(builder, layer, float_dtype)
        return [weights, *emit_bias(builder, layer, x_quantizer.scale, quantizer.scale)]

    outer_parameters = emit_parameters() if builder.draw_boolean(0.5) else None

    def emit_result():
        operand = outer_input or emit_quantizer(builder, x, x_quantizer)
        y = emit_layer(builder, layer, [operand, *(outer_parameters or emit_parameters())])
        return builder.emit_node("Relu", [y]) if builder.draw_boolean(0.3) else y

    if emit_subgraph is not None:
        return builder.emit_cast(emit_subgraph(builder, emit_result), F32)
    y = emit_result()
    if builder.draw_boolean(0.5):
        y = emit_quantizer(builder, y, draw_activation_quantizer(builder, float_dtype))
    return builder.emit_cast(y, F32)
