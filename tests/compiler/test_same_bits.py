"""Seeded random cases for every native loop nest. QRUN_TEST_SEEDS sets the number of seeds."""

import os
import zlib

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from tests.support.model_builder import ModelBuilder, make_model, make_single_node_model

QUANTIZED_DTYPES = [np.uint8, np.int8]


@pytest.fixture(params=range(int(os.environ.get("QRUN_TEST_SEEDS", "3"))))
def rng(request):
    return np.random.default_rng(zlib.crc32(f"{request.node.name}".encode()))


def draw_choice(rng, *choices):
    return choices[rng.integers(len(choices))]


def draw_integers(rng, shape, dtype):
    return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))


def draw_floats(rng, *shape):
    return np.asarray(rng.normal(size=shape), np.float32)


def draw_scale(rng, low=-6, shape=()):
    return np.asarray(rng.choice([1, 1, 0.96], shape) * 2.0 ** rng.integers(low, low + 3, shape), np.float32)


def draw_larger_input(rng, x, axes):
    """Return random data with the dtype of `x`, slightly larger along `axes`."""
    shape = [size + rng.integers(1, 9) * (axis in axes) for axis, size in enumerate(x.shape)]
    return draw_floats(rng, *shape) if x.dtype == np.float32 else draw_integers(rng, shape, x.dtype)


def add_resized_feeds(rng, feeds, axes):
    return [feeds, *({**feeds, "x0": draw_larger_input(rng, feeds["x0"], axes)} for _ in range(2))]


def draw_convolution(rng, kind):
    """Return a random input shape, weight shape and attributes for a convolution of `kind`."""
    rank = draw_choice(rng, 1, 2, 2, 2, 3)
    group, channels, filters = {
        "dense": (1, draw_choice(rng, 4, 5, 16, 35), draw_choice(rng, 1, 7, 16, 40, 64, 70)),
        "image": (1, draw_choice(rng, 1, 2, 3), draw_choice(rng, 8, 24)),
        "grouped": (draw_choice(rng, 2, 3), draw_choice(rng, 1, 4, 6), draw_choice(rng, 2, 5, 17)),
        "depthwise": (draw_choice(rng, 3, 16, 24, 72), 1, 1),
        "large_depthwise": (draw_choice(rng, 3, 16, 40), 1, 1),
    }[kind]
    kernel, dilations = rng.integers(1, 6 if rank < 3 else 3, rank), rng.choice([1, 1, 1, 2], rank)
    if kind == "large_depthwise" and rank < 3:
        kernel[-1] = rng.integers(9, 24)
        kernel[0] = rng.integers(65, 100) if rank == 1 else rng.integers(8, 14)
    sizes = (kernel - 1) * dilations + rng.integers(1, (40, 16, 5)[rank - 1], rank)
    attributes = {
        "strides": rng.choice([1, 1, 2, 3], rank),
        "dilations": dilations,
        "pads": rng.integers(0, 3, 2 * rank),
    }
    attributes = {name: values.tolist() for name, values in attributes.items()}
    return (
        (draw_choice(rng, 1, 2), group * channels, *sizes),
        (group * filters, channels, *kernel),
        {"group": group, **attributes},
    )


@pytest.mark.parametrize("kind", ["dense", "image", "grouped", "depthwise", "large_depthwise"])
def test_quantized_convolution(assert_backends_match, rng, kind):
    x_shape, w_shape, attributes = draw_convolution(rng, kind)
    x_type, w_type, y_type = (draw_choice(rng, *QUANTIZED_DTYPES) for _ in range(3))
    channel = draw_choice(rng, (), w_shape[:1])
    w_zero_point = draw_choice(
        rng, draw_integers(rng, channel, w_type), np.full(channel, 128 * (w_type == np.uint8), w_type)
    )
    inputs = [draw_integers(rng, x_shape, x_type), draw_scale(rng), draw_integers(rng, (), x_type)]
    inputs += [
        draw_integers(rng, w_shape, w_type),
        draw_scale(rng, shape=channel),
        w_zero_point,
        draw_scale(rng, -1),
        draw_integers(rng, (), y_type),
    ]
    inputs.append(rng.integers(-999, 999, w_shape[0], np.int32))
    model, feeds = make_single_node_model(
        "QLinearConv", inputs, fed_indices=draw_choice(rng, (0,), (0,), (0, 1, 2), range(9)), **attributes
    )
    assert_backends_match(model, *add_resized_feeds(rng, feeds, draw_choice(rng, (0,), (2, 3, 4))))


@pytest.mark.parametrize("kind", ["dense", "image", "grouped", "depthwise", "large_depthwise"])
def test_float_convolution(assert_backends_match, rng, kind):
    x_shape, w_shape, attributes = draw_convolution(rng, kind)
    inputs = [draw_floats(rng, *x_shape), draw_floats(rng, *w_shape), draw_floats(rng, w_shape[0])]
    model, feeds = make_single_node_model(
        "Conv", inputs, fed_indices=draw_choice(rng, (0,), (0,), (0, 1, 2)), **attributes
    )
    assert_backends_match(model, *add_resized_feeds(rng, feeds, (2, 3, 4)))


@pytest.mark.parametrize("weights", ["random", "at the bound", "past the bound"])
def test_winograd_convolution_is_exact(assert_backends_match, rng, weights):
    channels, filters, w_type = (
        draw_choice(rng, 33, 48, 64),
        draw_choice(rng, 32, 40, 70),
        draw_choice(rng, *QUANTIZED_DTYPES),
    )
    x = draw_integers(
        rng, (1, channels, draw_choice(rng, 15, 16, 28), 16), draw_choice(rng, *QUANTIZED_DTYPES)
    )
    w, w_zero_point = draw_integers(rng, (filters, channels, 3, 3), w_type), draw_integers(rng, (), w_type)
    if weights != "random":  # 114 channels of the largest quantized values sum to just under 2**25.
        x = np.full((1, 114 + (weights == "past the bound"), 16, 16), 255, np.uint8)
        w, w_zero_point = np.full((32, x.shape[1], 3, 3), -128, np.int8), np.int8(0)
    model, feeds = make_single_node_model(
        "ConvInteger", [x, w, draw_integers(rng, (), x.dtype), w_zero_point], pads=[1, 1, 1, 1]
    )
    assert_backends_match(model, *add_resized_feeds(rng, feeds, (2, 3)))


def test_transposes(assert_backends_match, rng):
    x = draw_integers(
        rng,
        [draw_choice(rng, 4, 16, 21, 50) for _ in range(3)],
        draw_choice(rng, np.uint8, np.int16, np.int32, np.int64),
    )
    model, feeds = make_single_node_model(
        "Transpose", [x], perm=draw_choice(rng, [0, 2, 1], [2, 1, 0], [1, 2, 0])
    )
    assert_backends_match(model, *add_resized_feeds(rng, feeds, (1, 2)))


def test_space_to_depth_of_few_channels(assert_backends_match, rng):
    block_size = draw_choice(rng, 2, 3)
    shape = (2, draw_choice(rng, 1, 2, 3), 5 * block_size, draw_choice(rng, 16, 41) * block_size)
    x = draw_integers(rng, shape, draw_choice(rng, np.uint8, np.int32))
    assert_backends_match(*make_single_node_model("SpaceToDepth", [x], blocksize=block_size))


def test_large_float_matmul_of_two_inputs(assert_backends_match, rng):
    inputs = [draw_floats(rng, 2, 131, 260), draw_floats(rng, 260, draw_choice(rng, 256, 263))]
    model, feeds = make_single_node_model("MatMul", inputs, fed_indices=(0, 1))
    resized_feeds = (
        {"x0": draw_floats(rng, 2, rows, k), "x1": draw_floats(rng, k, columns)}
        for rows, k, columns in [(140, 300, 270), (129, 257, 288), (3, 5, 7)]
    )
    assert_backends_match(model, feeds, *resized_feeds)


def test_transposed_convolution(assert_backends_match, rng):
    x_shape, (filters, channels, *kernel), attributes = draw_convolution(
        rng, draw_choice(rng, "dense", "grouped", "depthwise")
    )
    group = attributes["group"]
    attributes["pads"] = [0] * len(attributes["pads"])
    inputs = [
        draw_floats(rng, *x_shape),
        draw_floats(rng, channels * group, filters // group, *kernel),
        draw_floats(rng, filters),
    ]
    model, feeds = make_single_node_model("ConvTranspose", inputs, **attributes)
    assert_backends_match(model, *add_resized_feeds(rng, feeds, (2,)))


@pytest.mark.parametrize("op_type", ["MatMulInteger", "MatMul"])
def test_matmul(assert_backends_match, rng, op_type):
    rows, k, columns = (
        draw_choice(rng, 1, 3, 17, 260),
        draw_choice(rng, 1, 7, 64, 301),
        draw_choice(rng, 1, 10, 48, 131),
    )
    a_batch, b_batch = draw_choice(rng, ((), ()), ((2,), ()), ((2, 1), (3,)), ((3,), (3,)))
    inputs = [draw_floats(rng, *a_batch, rows, k), draw_floats(rng, *b_batch, k, columns)]
    if op_type == "MatMulInteger":
        inputs = [draw_integers(rng, x.shape, draw_choice(rng, *QUANTIZED_DTYPES)) for x in inputs]
        inputs += [
            draw_integers(rng, (), inputs[0].dtype),
            draw_integers(rng, draw_choice(rng, (), columns), inputs[1].dtype),
        ]
    model, feeds = make_single_node_model(
        op_type, inputs, fed_indices=draw_choice(rng, (0,), (0, 1), range(4))
    )
    assert_backends_match(model, *add_resized_feeds(rng, feeds, (len(a_batch),)))


@pytest.mark.parametrize("sign", [1, -1])
def test_largest_four_bit_products_never_saturate(assert_backends_match, sign):
    inputs = [
        np.full((5, 128), sign, np.float32),
        np.full((9, 1, 64), 255, np.uint8),
        np.ones((9, 1), np.float32),
    ]
    attributes = {"K": 128, "N": 9, "bits": 4, "block_size": 128, "accuracy_level": 4}
    assert_backends_match(
        *make_single_node_model("MatMulNBits", inputs, domain="com.microsoft", **attributes)
    )


def test_block_quantized_matmul(assert_backends_match, rng):
    bits, size, blocks = (
        draw_choice(rng, 2, 4, 4, 8),
        draw_choice(rng, 32, 64, 128),
        draw_choice(rng, 1, 3, 6),
    )
    k, columns = blocks * size - draw_choice(rng, 0, 5), draw_choice(rng, 3, 32, 75)
    inputs = [
        draw_floats(rng, draw_choice(rng, 1, 2, 13), k),
        draw_integers(rng, (columns, blocks, size * bits // 8), np.uint8),
    ]
    inputs += [
        draw_floats(rng, columns, blocks),
        draw_choice(rng, None, draw_integers(rng, (columns, -(-blocks * bits // 8)), np.uint8)),
    ]
    attributes = {"K": k, "N": columns, "bits": bits, "block_size": size, "accuracy_level": 4}
    model, feeds = make_single_node_model("MatMulNBits", inputs, domain="com.microsoft", **attributes)
    assert_backends_match(model, *add_resized_feeds(rng, feeds, (0,)))


@pytest.mark.parametrize(("bits", "has_zero_points"), [(4, False), (4, True), (8, False)])
@pytest.mark.parametrize("low_bit", [0, 1])
def test_bfloat16_block_scales(assert_backends_match, bits, has_zero_points, low_bit):
    """Scales are stored in 16 bits unless one has a `low_bit`. K spans several ranges of unpacked blocks."""
    rng = np.random.default_rng(bits)
    columns, blocks = 83, 51
    scales = draw_floats(rng, columns, blocks).view(np.uint32) & 0xFFFF0000
    scales[-1, -1] |= low_bit << 15
    inputs = [
        draw_floats(rng, 1, blocks * 32),
        draw_integers(rng, (columns, blocks, 4 * bits), np.uint8),
        scales.view(np.float32),
        draw_integers(rng, (columns, 26), np.uint8) if has_zero_points else None,
    ]
    attributes = {"K": blocks * 32, "N": columns, "bits": bits, "block_size": 32, "accuracy_level": 4}
    model, feeds = make_single_node_model("MatMulNBits", inputs, domain="com.microsoft", **attributes)
    assert_backends_match(model, feeds, {"x0": draw_floats(rng, 15, blocks * 32)})


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
def test_pooling(assert_backends_match, rng, op_type):
    shape, (_, _, *kernel), attributes = draw_convolution(rng, "depthwise")
    pads = [min(pad, size - 1) for pad, size in zip(attributes["pads"], kernel * 2, strict=True)]
    x = (
        draw_floats(rng, *shape)
        if op_type == "AveragePool"
        else draw_choice(rng, draw_floats(rng, *shape), draw_integers(rng, shape, np.int8))
    )
    model, feeds = make_single_node_model(
        op_type, [x], kernel_shape=kernel, strides=attributes["strides"], pads=pads
    )
    assert_backends_match(model, *add_resized_feeds(rng, feeds, (2, 3)))


def test_reductions_in_any_memory_order(assert_backends_match, rng):
    x = draw_floats(rng, *(draw_choice(rng, 1, 3, 16, 37, 70) for _ in range(3)))
    nodes = [
        make_node("Transpose", ["x0"], ["transposed"], perm=rng.permutation(3).tolist()),
        make_node("Abs", ["transposed"], ["positive"]),
    ]
    nodes += [
        make_node(op, [source, "axes"], [op])
        for op, source in (("ReduceMean", "positive"), ("ReduceMax", "transposed"))
    ]
    axes = rng.permutation(3)[: rng.integers(1, 4)]
    model = make_model(
        nodes, {"x0": x}, {"axes": axes}, ["ReduceMean", "ReduceMax", *draw_choice(rng, [], ["positive"])]
    )
    assert_backends_match(model, *add_resized_feeds(rng, {"x0": x}, (1, 2)))


def test_elementary_functions_on_special_values(assert_backends_match, rng):
    special = np.array(
        [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-42, -1e-42, 88.7, -103.5, 3e38, 0.5, -2.5], np.float32
    )
    x = np.concatenate(
        [special, draw_floats(rng, 300) * 5, draw_integers(rng, 301, np.int32).view(np.float32)]
    )
    names = rng.permutation(
        [
            "Exp",
            "Log",
            "Softplus",
            "Erf",
            "Tanh",
            "Sigmoid",
            "Sin",
            "Cos",
            "Gelu",
            "Relu",
            "Round",
            "Sqrt",
            "Sign",
        ]
    )[:4].tolist()
    nodes = [make_node(name, ["x0"], [name]) for name in names]
    nodes.append(
        make_node(
            "Cast",
            ["x0"],
            ["cast"],
            to=draw_choice(rng, TensorProto.INT32, TensorProto.UINT8, TensorProto.INT64),
        )
    )
    nodes.append(make_node("QuantizeLinear", ["x0", "scale", "zero_point"], ["quantized"]))
    constants = {
        "scale": draw_scale(rng),
        "zero_point": draw_integers(rng, (), draw_choice(rng, *QUANTIZED_DTYPES, np.int16)),
    }
    assert_backends_match(make_model(nodes, {"x0": x}, constants, [*names, "cast", "quantized"]), {"x0": x})


def test_float16_rounds_after_every_node(assert_backends_match, rng):
    x = draw_integers(rng, (draw_choice(rng, 3, 40), 37), np.uint16).view(np.float16)
    nodes = [
        make_node("Mul", ["x0", "w"], ["a"]),
        make_node("Tanh", ["a"], ["b"]),
        make_node("Transpose", ["b"], ["c"]),
    ]
    nodes += [make_node("MatMul", ["w", "c"], ["y"]), make_node("Transpose", ["x0"], ["transposed"])]
    assert_backends_match(
        make_model(
            nodes, {"x0": x}, {"w": draw_floats(rng, 1, 37).astype(np.float16)}, ["a", "y", "transposed"]
        ),
        {"x0": x},
    )


@pytest.mark.parametrize("reuses_product", [False, True])
def test_long_chain_of_16_bit_quantizers_after_a_matmul(assert_backends_match, rng, reuses_product):
    builder = ModelBuilder()
    x = builder.add_feed(rng.standard_normal((7, 19), np.float32))
    y = product = builder.add_node("MatMul", x, rng.standard_normal((19, rng.integers(1, 90)), np.float32))
    for op_type in ("Neg", "Erf", "Exp", "Sqrt", "Sin", "Neg", "Tanh"):
        parameters = np.float32(rng.uniform(1e-4, 1e-3)), np.uint16(rng.integers(20000, 40000))
        quantized = builder.add_node("QuantizeLinear", builder.add_node(op_type, y), *parameters)
        y = builder.add_node("DequantizeLinear", quantized, *parameters)
    output = builder.add_node("Add", y, product) if reuses_product else y
    assert_backends_match(builder.build_model(output), builder.feeds)


def test_int64_converts_to_float_with_one_rounding(assert_backends_match):
    # Each magnitude is a power of two or a float32 tie, which a second rounding would move by one ulp.
    magnitudes = [2**bit + tie * 2**bit // 2**24 for bit in range(63) for tie in (0, 1, 3)]
    values = [
        sign * magnitude + offset for magnitude in magnitudes for sign in (1, -1) for offset in (-1, 0, 1)
    ]
    builder = ModelBuilder()
    x = builder.add_feed(np.repeat(np.int64([*values, 2**63 - 1, -(2**63)]), 33))
    assert_backends_match(
        builder.build_model(builder.add_node("Cast", x, to=TensorProto.FLOAT)), builder.feeds
    )


def test_dynamic_quantization_and_lookup_tables(assert_backends_match, rng):
    x = draw_floats(rng, draw_choice(rng, 1, 5, 300), draw_choice(rng, 3, 64, 100)) + draw_choice(
        rng, -9, 0, 9
    )
    nodes = [
        make_node("Neg", ["x0"], ["negated"]),
        make_node(
            "DynamicQuantizeLinear", [draw_choice(rng, "x0", "negated")], ["quantized", "scale", "zero_point"]
        ),
        make_node("DequantizeLinear", ["quantized", "s", "z"], ["dequantized"]),
        make_node("HardSwish", ["dequantized"], ["activated"]),
        make_node("QuantizeLinear", ["activated", "s", "zy"], ["y"]),
    ]
    constants = {
        "s": draw_scale(rng),
        "z": draw_integers(rng, (), np.uint8),
        "zy": draw_integers(rng, (), draw_choice(rng, *QUANTIZED_DTYPES)),
    }
    assert_backends_match(
        make_model(nodes, {"x0": x}, constants, ["y", "scale", "zero_point"]),
        *add_resized_feeds(rng, {"x0": x}, (0, 1)),
    )


def test_recurrence(assert_backends_match, rng):
    hidden, size = draw_choice(rng, 3, 16, 20), draw_choice(rng, 2, 9)
    inputs = [
        draw_floats(rng, draw_choice(rng, 1, 4), draw_choice(rng, 1, 3), size),
        draw_floats(rng, 2, 4 * hidden, size),
        draw_floats(rng, 2, 4 * hidden, hidden),
    ]
    model, feeds = make_single_node_model(
        "LSTM", inputs, outputs=3, hidden_size=hidden, direction="bidirectional"
    )
    assert_backends_match(model, *add_resized_feeds(rng, feeds, (0,)))


def test_random_graphs(assert_backends_match, rng):
    """Exercise fusion, views and in-place concatenation in random combinations."""
    channels = draw_choice(rng, 3, 8, 20)
    x = draw_floats(rng, draw_choice(rng, 1, 2), channels, 6, 6)
    names = ["x0"]
    nodes = []
    constants = {
        "axes": np.array([draw_choice(rng, 1, 2, 3)]),
        "pads": np.array([0, 0, 1, 1] * 2),
        "one": np.array([1, 1]),
    }
    constants |= {
        "end": np.array([-1, -1]),
        "spatial": np.array([2, 3]),
        "s": draw_scale(rng),
        "z": draw_integers(rng, (), draw_choice(rng, *QUANTIZED_DTYPES)),
    }
    for index in range(10):
        a, b, y, t, w = (
            draw_choice(rng, *names[-3:]),
            draw_choice(rng, *names),
            f"y{index}",
            f"t{index}",
            f"w{index}",
        )
        choice = rng.integers(9)
        constants[w] = (
            draw_floats(rng, channels, *{0: (channels, 3, 3), 1: (1, 3, 3)}.get(choice, (2 * channels, 1, 1)))
            / 4
        )
        nodes += [
            [make_node("Conv", [a, w], [y], pads=[1] * 4)],
            [make_node("Conv", [a, w], [y], pads=[1] * 4, group=channels)],
            [make_node("Concat", [a, b], [t], axis=1), make_node("Conv", [t, w], [y])],
            [make_node(draw_choice(rng, "Add", "Sub", "Max"), [a, b], [y])],
            [make_node("ReduceMean", [b, "axes"], [t]), make_node("Sub", [a, t], [y])],
            [make_node("Transpose", [a], [y], perm=[0, 1, 3, 2])],
            [make_node("Pad", [a, "pads"], [t]), make_node("Slice", [t, "one", "end", "spatial"], [y])],
            [
                make_node("QuantizeLinear", [a, "s", "z"], [t]),
                make_node("DequantizeLinear", [t, "s", "z"], [y]),
            ],
            [make_node("MatMul", [a, b], [t]), make_node("Softmax", [t], [y], axis=draw_choice(rng, 1, 3))],
        ][choice]
        names.append(y)
    model = make_model(nodes, {"x0": x}, constants, [names[-1], draw_choice(rng, *names[1:-1])])
    feeds = [{"x0": x}, *({"x0": draw_floats(rng, 2, channels, size, size)} for size in (9, 17, 3))]
    assert_backends_match(model, *feeds, fuse=bool(rng.integers(4)))


@pytest.mark.parametrize("multiplier", [2.0**-24, 0.5, 0.75, 4.0, 1e30])
@pytest.mark.parametrize("zero_point", [np.uint8(0), np.int8(-128), np.uint8(7)], ids=repr)
def test_the_largest_accumulators_saturate(assert_backends_match, multiplier, zero_point):
    x, one = np.ones((1, 4, 3, 3), zero_point.dtype), np.float32(1)
    bias = np.resize(np.int32([2**31 - 1, -(2**31), 2**30, 300, -1]), 40)
    weights = np.zeros((40, 4, 1, 1), np.int8)
    inputs = [x, np.float32(multiplier), zero_point, weights, one, np.int8(0), one, zero_point, bias]
    assert_backends_match(*make_single_node_model("QLinearConv", inputs))
