"""Elementwise patterns."""

from tests.fuzz.tensors import BOOL, F16, F32, F64, I8, I16, I32, I64, U8, is_static


def add_unary(builder, x):
    if x.dtype == BOOL:
        return builder.emit_node("Not", [x])
    if x.dtype in (I8, U8, I32, I64):
        return builder.emit_node(builder.draw_choice("Abs", "Sign", "Identity", "BitwiseNot"), [x])
    x = builder.emit_float_operand(x)
    if builder.draw_boolean(0.2):
        bounds = builder.draw_choice(None, -1, 0), builder.draw_choice(None, 0.5, 6)
        return builder.emit_node(
            "Clip", [x, *(None if v is None else builder.create_constant(v, F32) for v in bounds)]
        )
    names = "Relu Relu Neg Abs Sigmoid Tanh Erf Floor Ceil Round Sign HardSwish LeakyRelu Identity"
    return builder.emit_node(builder.draw_choice(*names.split(), "Gelu", "Softsign", "Elu"), [x])


def add_binary(builder, x):
    names = ["Add", "Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"]
    x = builder.emit_float_operand(x) if x.dtype.kind == "f" or x.dtype == I16 else x
    y = builder.draw_operand(x.dims, x.dtype)
    if x.dtype == BOOL:
        names = ["And", "Or", "Xor"]
    elif x.dtype == F32:
        y = builder.emit_float_operand(y)
    elif builder.draw_boolean(0.3):
        divisor = builder.create_constant(
            builder.draw_choice(1, 2, 3, 7, 7 if x.dtype == U8 else -3), x.dtype
        )
        return builder.emit_node(builder.draw_choice("Div", "Mod", "BitwiseAnd", "BitwiseXor"), [x, divisor])
    return builder.emit_node(builder.draw_choice(*names), builder.draw_choice([x, y], [y, x]), x.dims)


def add_where(builder, x):
    x = x if x.dtype in (F32, I32, I64, U8) else builder.emit_cast(x, F32)
    op_type = builder.draw_choice("Less", "Greater", "Equal", "LessOrEqual")
    mask = builder.emit_node(op_type, [x, builder.draw_operand(x.dims, x.dtype)], dtype=BOOL)
    mask = builder.draw_operand(x.dims, BOOL) if builder.draw_boolean(0.3) else mask
    y = builder.draw_operand(x.dims, x.dtype)
    return builder.emit_node("Where", [mask, *builder.draw_choice([x, y], [y, x])], x.dims, x.dtype)


def add_cast(builder, x):
    return builder.emit_cast(x, builder.draw_choice(F32, F32, F32, F16, F64, I32, I64, U8, I8, I16, BOOL))


def add_quantizer(builder, x):
    x = builder.emit_cast(x, F32)
    axes = [axis for axis, dim in enumerate(x.dims) if is_static(dim) and dim[0] > 1]
    if not axes or builder.draw_boolean(0.6):
        return builder.emit_qdq(x)
    axis = builder.draw_choice(*axes)
    dtype = builder.draw_choice(U8, I8, I16)
    size = int(x.dims[axis][0])
    parameters = [builder.create_constant(builder.numpy_random.uniform(0.01, 0.1, size), F32)]
    parameters.append(builder.create_constant(builder.draw_array([size], dtype)))
    quantized = builder.emit_node("QuantizeLinear", [x, *parameters], dtype=dtype, axis=axis)
    return builder.emit_node("DequantizeLinear", [quantized, *parameters], dtype=F32, axis=axis)


def add_float_function(builder, x):
    """Append a floating-point operator in float16, float32 or float64."""
    x = builder.emit_cast(x, builder.draw_choice(F32, F32, F32, F16, F64))
    op_type = builder.draw_choice(
        "Div", "Pow", "Mod", "Sum", "Sqrt", "Log", "Exp", "Reciprocal", "Sin", "IsNaN", "Add", "Min"
    )
    if op_type == "Pow":
        return builder.emit_node(
            op_type, [x, builder.create_constant(builder.draw_choice(2, 3, 0.5, -1, 0), x.dtype)]
        )
    if op_type in ("Div", "Mod", "Sum", "Add", "Min"):
        return builder.emit_node(
            op_type, [x, builder.draw_operand(x.dims, x.dtype)], **{"fmod": 1} if op_type == "Mod" else {}
        )
    return builder.emit_node(op_type, [x], dtype=BOOL if op_type == "IsNaN" else x.dtype)
