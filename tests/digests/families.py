"""One small model for each family of operators. Every result of every node is an output.

Sizes are odd, so that both full vectors and tails are covered, and float inputs use all their mantissa bits.
"""

import hashlib
import math

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from tests.support.model_builder import ModelBuilder

f32 = np.float32
EDGE_VALUES = f32(
    [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, -1e-40, 3e38, -3e38, 0.5, 1.5, -2.5, 88.5, -100, 1e9]
)
FAMILIES = {}


class FamilyBuilder(ModelBuilder):
    """Draws its data from a hash function, which no platform and no version of NumPy can change."""

    draw_count = 0

    def draw_integers(self, upper_bound, *shape):
        self.draw_count += 1
        data = hashlib.shake_128(str(self.draw_count).encode()).digest(4 * math.prod(shape))
        return np.frombuffer(data, "<u4").astype(np.int64).reshape(shape) % upper_bound

    def draw_quantized(self, dtype, *shape):
        return self.draw_integers(256, *shape).astype(dtype)

    def draw_floats(self, *shape):
        """Return float32 values between -2 and 2."""
        return ((self.draw_integers(2**32, *shape) - 2**31) / 2**30).astype(f32)

    def draw_scales(self, *shape):
        return (np.abs(self.draw_floats(*shape)) + f32(1)) / f32(128)

    def add_float_input(self, *shape):
        return self.add_feed(self.draw_floats(*shape))

    def add_edge_value_input(self):
        return self.add_feed(np.concatenate([self.draw_floats(300) * f32(4), EDGE_VALUES]))

    def add_contrib_node(self, op_type, *inputs, **attributes):
        return self.add_node(op_type, *inputs, domain="com.microsoft", **attributes)

    def add_nodes(self, op_types, *inputs, **attributes):
        for op_type in op_types.split():
            self.add_node(op_type, *inputs, **attributes)


def register_family(function):
    """Register `function`. Its name without `add_` is the key of the family in digests.json."""
    FAMILIES[function.__name__.removeprefix("add_")] = function
    return function


def build_family(name):
    builder = FamilyBuilder()
    FAMILIES[name](builder)
    outputs = [output for node in builder.nodes for output in node.output]
    return builder.build_model(
        *(name for name in outputs if "ToSequence" not in name), opset=29
    ), builder.feeds


@register_family
def add_elementwise(builder):
    x = builder.add_edge_value_input()
    y = builder.add_feed(np.concatenate([builder.draw_floats(300), EDGE_VALUES[::-1]]))
    builder.add_nodes("Exp Erf Sin Cos Sqrt Reciprocal Round Sign Log Atan Asin Sinh Tan Softplus", x)
    builder.add_nodes("Relu Sigmoid Tanh HardSwish Gelu Elu Mish", x)
    builder.add_nodes("Add Mul Div Max Min Pow Less", x, y)
    builder.add_node("Mod", x, y, fmod=1)
    builder.add_node("Clip", x, f32(0), f32(6))
    for op_type in ("Gelu", "FastGelu", "QuickGelu"):
        builder.add_contrib_node(op_type, x)
    builder.add_node("Sigmoid", builder.add_node("Cast", x, to=TensorProto.FLOAT16))
    for to in (TensorProto.INT32, TensorProto.INT64, TensorProto.UINT8, TensorProto.BFLOAT16):
        builder.add_node("Cast", x, to=to)
    builder.add_nodes(
        "BitwiseXor Div Mod",
        builder.add_feed(builder.draw_quantized(np.int8, 99)),
        builder.draw_quantized(np.int8, 99) | 1,
    )


@register_family
def add_reductions(builder):
    x = builder.add_float_input(3, 6, 7, 37)
    for axes in ([3], [1, 2]):
        builder.add_nodes("ReduceSum ReduceMean ReduceMax ReduceL2 ReduceProd ReduceLogSumExp", x, axes)
    builder.add_nodes("Softmax LogSoftmax ArgMax LpNormalization", x, axis=-1)
    builder.add_node("Softmax", x, axis=1)
    builder.add_node("CumSum", x, 3)
    builder.add_node("TopK", builder.add_node("Round", x), [5], outputs=2)
    builder.add_nodes("MaxPool AveragePool LpPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    builder.add_node("GlobalAveragePool", x)


@register_family
def add_normalizations(builder):
    x = builder.add_float_input(2, 6, 75)
    (scale, bias) = builder.draw_floats(2, 75)
    channels = builder.draw_floats(3, 6)
    builder.add_node("LayerNormalization", x, scale, bias)
    builder.add_nodes("RMSNormalization SimplifiedLayerNormalization", x, scale)
    builder.add_node("InstanceNormalization", x, *channels[:2])
    builder.add_node("GroupNormalization", x, *channels[:2], num_groups=3)
    builder.add_node("BatchNormalization", x, *channels, builder.draw_scales(6))
    builder.add_node("LRN", builder.add_float_input(1, 6, 3, 5), size=3)
    builder.add_contrib_node(
        "SkipLayerNormalization", x, builder.add_float_input(2, 6, 75), scale, bias, outputs=4
    )
    builder.add_contrib_node("SkipSimplifiedLayerNormalization", x, builder.add_float_input(2, 6, 75), scale)
    ids = builder.add_feed(builder.draw_integers(9, 2, 5).astype(np.int32))
    builder.add_contrib_node(
        "EmbedLayerNormalization", ids, "", *builder.draw_floats(2, 9, 75), "", scale, bias
    )


@register_family
def add_float_products(builder):
    a = builder.add_float_input(13, 131)
    image = builder.add_float_input(2, 6, 9, 11)
    builder.add_node("MatMul", builder.add_float_input(2, 13, 13), a)
    builder.add_node("Gemm", a, builder.draw_floats(35, 131), builder.draw_floats(35), transB=1, alpha=0.3)
    builder.add_contrib_node("FusedMatMul", a, a, transA=1, alpha=0.3)
    builder.add_node(
        "Conv", image, builder.draw_floats(19, 6, 3, 3), builder.draw_floats(19), pads=[1] * 4, strides=[2, 1]
    )
    builder.add_node("Conv", image, builder.draw_floats(6, 1, 3, 3), group=6)
    builder.add_node("ConvTranspose", image, builder.draw_floats(6, 5, 3, 3), strides=[2, 2])
    builder.add_node("Einsum", a, builder.draw_floats(131, 7), equation="ik,kj->ji")
    builder.add_node("Det", builder.add_float_input(3, 7, 7))
    builder.add_node("GroupedMatMul", a, builder.draw_floats(3, 131, 5), builder.draw_integers(3, 13, 2))


@register_family
def add_quantizers(builder):
    x = builder.add_feed(
        np.concatenate([(builder.draw_integers(999, 500) - 500).astype(f32) * f32(0.015), EDGE_VALUES])
    )
    for dtype in (np.uint8, np.int8, np.int16, ml_dtypes.int4, ml_dtypes.float8_e4m3fn):
        parameters = f32(0.03), np.array(0 if dtype == ml_dtypes.float8_e4m3fn else 3).astype(dtype)
        builder.add_node("DequantizeLinear", builder.add_node("QuantizeLinear", x, *parameters), *parameters)
    builder.add_node("DynamicQuantizeLinear", builder.add_float_input(333), outputs=3)
    qonnx = {"domain": "qonnx.custom_op.general"}
    builder.add_node("Quant", x, *f32([0.03, 1, 5]), signed=1, narrow=0, rounding_mode="HALF_UP", **qonnx)
    builder.add_node("Trunc", x, *f32([0.03, 0, 8, 0.12, 5]), **qonnx)
    builder.add_node("FloatQuant", x, *f32([0.03, 4, 3, 7, 448]), **qonnx)


@register_family
def add_vendor_quantizers(builder):
    x = builder.add_edge_value_input()
    builder.add_node(
        "FakeQuantize", x, *f32([-3.1, 2.7, -1.3, 0.9]), levels=255, domain="org.openvinotoolkit"
    )
    for threshold_count in (7, 255):
        thresholds = builder.draw_floats(1, threshold_count)
        builder.add_node(
            "MultiThreshold", x, thresholds, out_scale=0.3, out_bias=-1.1, domain="qonnx.custom_op.general"
        )
    for dtype in (np.int8, np.uint16, np.int32, np.uint32, np.float16, ml_dtypes.bfloat16):
        parameters = f32(0.003), np.array(3).astype(dtype)
        quantized = builder.add_node("ExtendedQuantizeLinear", x, *parameters, domain="com.amd.quark")
        builder.add_node("ExtendedDequantizeLinear", quantized, *parameters, domain="com.amd.quark")


@register_family
def add_integer_products(builder):
    """Add full-range uint8 by int8 matrix multiplications, on which the AVX2 `vpmaddubsw` saturates."""
    y = f32(2.1), np.uint8(127)
    a = (builder.add_feed(builder.draw_quantized(np.uint8, 13, 131)), f32(0.1), np.uint8(9))
    b = builder.draw_quantized(np.int8, 131, 35)
    builder.add_node(
        "MatMulInteger",
        builder.add_feed(builder.draw_quantized(np.int8, 13, 131)),
        builder.draw_quantized(np.uint8, 131, 35),
        np.int8(3),
        np.uint8(7),
    )
    builder.add_node("QLinearMatMul", *a, b, builder.draw_scales(35), np.zeros(35, np.int8), *y)
    builder.add_contrib_node(
        "QGemm", *a, b, f32(0.01), np.int8(2), builder.draw_integers(999, 35).astype(np.int32)
    )
    builder.add_contrib_node(
        "DynamicQuantizeMatMul",
        builder.add_float_input(13, 131),
        b,
        builder.draw_scales(35),
        "",
        builder.draw_floats(35),
    )
    image = builder.add_feed(builder.draw_quantized(np.uint8, 2, 19, 9, 11)), f32(0.1), np.uint8(99)
    for filters, group in ((35, 1), (19, 19)):
        w = (
            builder.draw_quantized(np.int8, filters, 19 // group, 3, 3),
            builder.draw_scales(filters),
            np.int8(0),
        )
        builder.add_node(
            "QLinearConv",
            *image,
            *w,
            *y,
            builder.draw_integers(999, filters).astype(np.int32),
            group=group,
            pads=[1] * 4,
        )
    builder.add_node(
        "ConvInteger",
        builder.add_feed(builder.draw_quantized(np.uint8, 1, 3, 9, 11)),
        builder.draw_quantized(np.int8, 17, 3, 3, 3),
        strides=[2, 2],
    )


@register_family
def add_qlinear(builder):
    a = builder.add_feed(builder.draw_quantized(np.uint8, 2, 19, 6, 7)), f32(0.03), np.uint8(121)
    b = (builder.add_feed(builder.draw_quantized(np.uint8, 2, 19, 1, 1)), f32(0.06), np.uint8(99))
    y = (f32(0.06), np.uint8(127))
    for op_type in ("QLinearAdd", "QLinearMul"):
        builder.add_contrib_node(op_type, *a, *b, *y)
    for op_type in ("QLinearSigmoid", "QLinearLeakyRelu", "QLinearGlobalAveragePool"):
        builder.add_contrib_node(op_type, *a, f32(0.005), np.uint8(77))
    builder.add_contrib_node("QLinearConcat", *y, *a, *a, axis=1)
    builder.add_contrib_node("QLinearAveragePool", *a, *y, kernel_shape=[2, 2], pads=[1, 0, 0, 1])
    builder.add_contrib_node("QLinearSoftmax", *a, f32(1 / 256), np.uint8(0), opset=13)


@register_family
def add_qdq(builder):
    """Add an int8 residual block in which one channel has near-zero weights and a bias near 2**31."""

    def add_qdq_pair(x, scale):
        return builder.add_node(
            "DequantizeLinear", builder.add_node("QuantizeLinear", x, scale, np.int8(-7)), scale, np.int8(-7)
        )

    x = add_qdq_pair(builder.add_float_input(1, 9, 7, 7), f32(0.02))
    scales = builder.draw_scales(9) / f32([1e6, *[9] * 8])
    w = builder.add_node("DequantizeLinear", builder.draw_quantized(np.int8, 9, 9, 3, 3), scales, axis=0)
    bias = builder.add_node("DequantizeLinear", np.int32([2**31 - 99, *range(8)]), scales * f32(0.02), axis=0)
    y = add_qdq_pair(builder.add_node("Relu", builder.add_node("Conv", x, w, bias, pads=[1] * 4)), f32(0.03))
    add_qdq_pair(
        builder.add_node("Softmax", add_qdq_pair(builder.add_node("Add", x, y), f32(0.06))), f32(1 / 255)
    )


@register_family
def add_lowered_layers(builder):
    """Add layers with 16-bit activations, a float bias and a transposed convolution."""
    parameters = f32(0.0001), np.uint16(30000)
    x = builder.add_node("QuantizeLinear", builder.add_float_input(1, 150, 5, 5), *parameters)
    x = builder.add_node("DequantizeLinear", x, *parameters)
    for op_type, shape, axis in (("Conv", (9, 150, 3, 3), 0), ("ConvTranspose", (150, 9, 3, 3), 1)):
        weights = builder.draw_quantized(np.int8, *shape)
        w = builder.add_node("DequantizeLinear", weights, builder.draw_scales(9), axis=axis)
        builder.add_node(op_type, x, w, builder.draw_scales(9), strides=[2, 2])


@register_family
def add_packed_weights(builder):
    a = builder.add_float_input(5, 70)
    attributes = {"K": 70, "N": 19, "block_size": 32}
    for bits, level in ((4, 4), (8, 4), (2, 4), (4, 0)):
        weights = builder.draw_quantized(np.uint8, 19, 3, 4 * bits), builder.draw_scales(19, 3)
        zero_points = [builder.draw_quantized(np.uint8, 19, -(-3 * bits // 8))] * (bits != 4)
        builder.add_contrib_node(
            "MatMulNBits", a, *weights, *zero_points, bits=bits, accuracy_level=level, **attributes
        )
    builder.add_contrib_node(
        "MatMulBnb4",
        a,
        builder.draw_quantized(np.uint8, 665),
        builder.draw_scales(42),
        quant_type=1,
        **attributes,
    )
    rows = builder.add_feed(builder.draw_integers(9, 5))
    builder.add_contrib_node(
        "GatherBlockQuantized",
        builder.draw_quantized(np.uint8, 9, 32),
        rows,
        builder.draw_scales(9, 2),
        block_size=32,
    )
    experts = [
        part
        for _ in range(2)
        for part in (builder.draw_quantized(np.uint8, 3, 32, 16), builder.draw_scales(3, 32), "")
    ]
    builder.add_contrib_node(
        "QMoE",
        builder.add_float_input(5, 32),
        builder.add_float_input(5, 3),
        *experts,
        k=2,
        activation_type="silu",
    )
    blocks = np.concatenate(
        [
            builder.draw_scales(3, 1).astype(np.float16).view(np.uint8),
            builder.draw_quantized(np.uint8, 3, 32),
        ],
        1,
    )
    builder.add_node("DequantizePacked", builder.add_feed(blocks.ravel()), format="gguf:q8_0", shape=[3, 32])
    builder.add_node("Pack", builder.add_feed(builder.draw_quantized(np.uint8, 3, 8) & 15), bits=4)


@register_family
def add_attention(builder):
    q, k, v = (builder.add_float_input(2, 5, width) for width in (64, 32, 32))
    rotary_caches = builder.draw_floats(2, 30, 8) / f32(2)
    position_ids = builder.add_feed(builder.draw_integers(30, 2, 5))
    builder.add_node("Attention", q, k, v, q_num_heads=4, kv_num_heads=2, is_causal=1, softcap=3.0)
    builder.add_node("RotaryEmbedding", q, *rotary_caches, position_ids, num_heads=4)
    builder.add_contrib_node("RotaryEmbedding", q, position_ids, *rotary_caches, interleaved=1)
    builder.add_contrib_node(
        "MultiHeadAttention",
        k,
        k,
        v,
        builder.draw_floats(96),
        builder.add_feed(np.int32([5, 3])),
        num_heads=2,
    )
    past = (
        builder.add_float_input(2, 2, 19, 16),
        builder.add_float_input(2, 2, 19, 16),
        builder.add_feed(np.int32([23, 23])),
        builder.add_feed(np.int32(24)),
    )
    builder.add_contrib_node(
        "GroupQueryAttention",
        q,
        k,
        v,
        *past,
        *rotary_caches,
        num_heads=4,
        kv_num_heads=2,
        do_rotary=1,
        outputs=3,
    )
    builder.add_node(
        "LinearAttention", q, k, v, q_num_heads=4, kv_num_heads=2, update_rule="linear", outputs=2
    )
    builder.add_contrib_node("GatedRMSNorm", k, builder.draw_floats(16), v)


@register_family
def add_recurrent(builder):
    x = builder.add_float_input(7, 2, 11)
    attributes = {"hidden_size": 19}
    for op_type, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        w, r = (builder.draw_floats(1, gates * 19, input_size) / f32(4) for input_size in (11, 19))
        builder.add_node(op_type, x, w, r, builder.draw_floats(1, gates * 38), **attributes)
    weights = (
        builder.draw_quantized(np.int8, 2, 11, 76),
        builder.draw_quantized(np.int8, 2, 19, 76),
        *[""] * 5,
    )
    parameters = [builder.draw_scales(2) / f32(4), np.zeros(2, np.int8)] * 2
    builder.add_contrib_node(
        "DynamicQuantizeLSTM", x, *weights, *parameters, direction="bidirectional", **attributes
    )


@register_family
def add_images(builder):
    x = builder.add_float_input(1, 3, 9, 11)
    for mode in ("nearest", "linear", "cubic"):
        builder.add_node("Resize", x, "", f32([1, 1, 1.7, 0.7]), mode=mode)
    builder.add_node("Resize", x, "", f32([1, 1, 0.4, 0.7]), mode="linear", antialias=1)
    builder.add_node(
        "GridSample", x, builder.add_node("AffineGrid", builder.add_float_input(1, 2, 3), [1, 3, 5, 7])
    )
    builder.add_node("RoiAlign", x, f32([[0.3, 1.1, 7.7, 6.2]]), [0], output_height=3, output_width=2)
    builder.add_node(
        "NonMaxSuppression",
        builder.add_float_input(1, 30, 4),
        builder.add_float_input(1, 2, 30),
        [9],
        f32([0.3]),
    )
    builder.add_node("Col2Im", builder.add_float_input(1, 9, 25), [7, 7], [3, 3])


@register_family
def add_signals(builder):
    window = builder.add_node("HannWindow", builder.add_feed(20))
    x = builder.add_float_input(2, 111, 1)
    builder.add_node("STFT", x, 5, window, 20)
    builder.add_node("DFT", x, "", 1)
    builder.add_node("MelWeightMatrix", builder.add_feed(8), 64, 8000, f32(20), f32(4000))
    builder.add_nodes("RandomNormalLike RandomUniformLike", x, seed=1.0)


@register_family
def add_movement(builder):
    x = builder.add_float_input(4, 6, 7)
    indices = builder.add_feed(builder.draw_integers(4, 9, 6, 7))
    builder.add_node(
        "Reshape", builder.add_node("Transpose", builder.add_node("Concat", x, x, axis=1)), [6, -1]
    )
    builder.add_node(
        "Pad", builder.add_node("Slice", x, [-1], [0], [2], [-2]), [0, 1, 2, 0, 2, 1], mode="reflect"
    )
    builder.add_node("GatherElements", x, indices)
    builder.add_node("ScatterElements", x, indices, builder.add_float_input(9, 6, 7), reduction="add")
    builder.add_node("Range", builder.add_feed(f32(0.1)), f32(9), f32(0.3))


@register_family
def add_control_flow(builder):
    body_nodes = [
        helper.make_node("Mul", ["state", "row"], ["product"]),
        helper.make_node("Cos", ["product"], ["next"]),
    ]
    state, row, result = map(helper.make_empty_tensor_value_info, ("state", "row", "next"))
    x = builder.add_float_input(5, 37)
    builder.add_node(
        "Scan",
        builder.add_float_input(37),
        x,
        body=helper.make_graph(body_nodes, "body", [state, row], [result]),
        num_scan_inputs=1,
    )
    builder.add_node("SequenceAt", builder.add_node("SplitToSequence", x), 2)
