"""A simulated device: ONNX Runtime, with faults injected into selected QLinearConv nodes."""

import math
import re
from fractions import Fraction

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.model_builder import make_model
from tests.support.ort_oracle import run_ort


def compute_conv_accumulator(
    x, w, pad_value, group=1, strides=(1, 1), pads=(0, 0, 0, 0), dilations=(1, 1), **_
):
    """Return the accumulators of a 2-D convolution of `x`, padded with `pad_value`, and `w`."""
    x = np.pad(x, ((0, 0), (0, 0), pads[0::2], pads[1::2]), constant_values=pad_value)
    output_height, output_width = (
        (x.shape[2 + i] - (w.shape[2 + i] - 1) * dilations[i] - 1) // strides[i] + 1 for i in (0, 1)
    )
    accumulator = 0
    for i, j in np.ndindex(*w.shape[2:]):
        tap = x[:, :, i * dilations[0] :: strides[0], j * dilations[1] :: strides[1]][
            :, :, :output_height, :output_width
        ]
        weights = w[:, :, i, j].reshape(group, -1, w.shape[1])
        accumulator = accumulator + np.einsum(
            "ngcp,gmc->ngmp", tap.reshape(len(x), group, w.shape[1], -1), weights
        )
    return accumulator.reshape(len(x), len(w), output_height, output_width)


def quantize_multiplier(real_multiplier):
    """Return the Q31 multiplier and the shift for `real_multiplier`, computed with exact fractions."""
    shift = math.floor(math.log2(real_multiplier)) + 1
    multiplier = math.floor(Fraction(real_multiplier) * Fraction(2) ** (31 - shift) + Fraction(1, 2))
    return (multiplier // 2, shift + 1) if multiplier == 2**31 else (multiplier, shift)


def requantize_like_gemmlowp(accumulator, real_multiplier):
    """Return `accumulator * real_multiplier` with gemmlowp's two rounding stages."""
    multiplier, shift = quantize_multiplier(real_multiplier)
    product = accumulator * 2 ** max(shift, 0) * multiplier
    offset_product = product + np.where(product >= 0, 2**30, 1 - 2**30)
    high = np.sign(offset_product) * (abs(offset_product) // 2**31)
    divisor = 2 ** max(-shift, 0)
    return np.sign(high) * ((abs(high) + divisor // 2) // divisor)


def run_faulty_conv(fault, inputs, attributes):
    """Return the output of a QLinearConv whose implementation has the defect named by `fault`."""
    x, x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point, bias = inputs
    dtype = y_zero_point.dtype
    x_zero_point = int(x_zero_point)
    y_zero_point = int(y_zero_point)
    if fault == "weights unsigned":
        w = w.view(np.uint8)
    if fault == "weights transposed":
        w = w.transpose(0, 2, 3, 1).reshape(w.shape)
    if fault == "input channels-last":
        x = x.reshape(x.shape[0], *x.shape[2:], x.shape[1]).transpose(0, 3, 1, 2)
    if fault == "input zero point":
        x_zero_point = 0
    w = w.astype(np.int64) - w_zero_point.reshape(-1, 1, 1, 1)
    accumulator = compute_conv_accumulator(
        x.astype(np.int64) - x_zero_point, w, -x_zero_point if fault == "padding" else 0, **attributes
    )
    if not fault.startswith("bias"):
        accumulator += bias[:, None, None]
    if fault == "wrapping sum":
        accumulator = accumulator.astype(np.int16)
    if fault == "saturating sum":
        accumulator = accumulator.clip(-(2**14), 2**14 - 1)
    if fault.endswith("scale"):
        w_scale = np.full_like(w_scale, w_scale[0] if fault == "first scale" else w_scale.max())
    scaled = accumulator.astype(np.float32) * (x_scale * w_scale / y_scale).reshape(-1, 1, 1)
    rounded = {"floor": np.floor, "truncation": np.trunc}.get(fault, np.rint)(scaled).astype(np.int64)
    if fault.endswith("gemmlowp"):
        real_multipliers = (float(x_scale) * float(scale) / float(y_scale) for scale in w_scale)
        rounded = np.stack(
            [
                requantize_like_gemmlowp(accumulator[:, c], real_multiplier)
                for c, real_multiplier in enumerate(real_multipliers)
            ],
            1,
        )
    rounded += 0 if fault == "output zero point" else y_zero_point
    y = (rounded if fault == "wrapping" else rounded.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)).astype(
        dtype
    )
    if fault == "output channels-last":
        return y.transpose(0, 2, 3, 1).reshape(y.shape)
    if fault == "stuck row":
        y[:, 3, 2] ^= 16
    return (y.view(np.uint8) ^ 128).view(dtype) if fault == "top bit" else y


# The text that `locate` must report in `cause` for each injected fault.
CAUSE_BY_FAULT = {
    "bias": "bias dropped",
    "bias, gemmlowp": "bias dropped",
    "first scale": "per-tensor scale",
    "largest scale": "per-tensor scale",
    "input zero point": "zero point ignored",
    "output zero point": "zero point ignored",
    "padding": "padding with 0",
    "floor": "rounding down",
    "truncation": "rounding toward zero",
    "gemmlowp": "cmsis-nn rounding",
    "wrapping": "wrapping in place of saturation",
    "wrapping sum": "16-bit accumulator",
    "saturating sum": "15-bit accumulator",
    "weights unsigned": "sign confusion",
    "top bit": "sign confusion",
    "weights transposed": "layout confusion",
    "input channels-last": "layout confusion",
    "output channels-last": "layout confusion",
}


def compute_all_tensors(model, feeds, replaced=None):
    """Return every node's outputs from ONNX Runtime. The tensors in `replaced` are fed, not computed."""
    replaced = replaced or {}
    nodes = [
        node for node in model.graph.node if node.output[0] not in replaced and node.op_type != "Constant"
    ]
    names = [name for node in nodes for name in node.output]
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    remaining_nodes = [node for node in model.graph.node if node.output[0] not in replaced]
    for part in (copy.graph.node, copy.graph.output, copy.graph.value_info):
        del part[:]
    copy.graph.node.extend(remaining_nodes)
    copy.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    for name, value in replaced.items():
        element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
        copy.graph.input.append(helper.make_tensor_value_info(name, element_type, None))
    return {**dict(zip(names, run_ort(copy, {**feeds, **replaced}), strict=True)), **replaced}


def get_inputs_and_attributes(model, node, tensors):
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    inputs = [
        tensors[name] if name in tensors else numpy_helper.to_array(initializers[name]) for name in node.input
    ]
    return inputs, {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}


def run_device(model, feeds, faults=None):
    """Return every tensor, with the faults injected and their errors propagated to later nodes.

    `faults` maps the names of QLinearConv nodes to values of `fault` for `run_faulty_conv`.
    """
    replaced = {}
    tensors = compute_all_tensors(model, feeds)
    for node in model.graph.node:
        if node.name in (faults or {}):
            replaced[node.output[0]] = run_faulty_conv(
                faults[node.name], *get_inputs_and_attributes(model, node, tensors)
            )
            tensors = compute_all_tensors(model, feeds, replaced)
    return tensors


def write_dump(directory, tensors, suffix=".npy", channels_last=False):
    directory.mkdir()
    for name, value in tensors.items():
        path = directory / (re.sub(r"\W", "_", name) + suffix)
        if channels_last and value.ndim == 4:
            value = value.transpose(0, 2, 3, 1)
        if suffix == ".npy":
            np.save(path, value)
        elif suffix == ".pb":
            onnx.save_tensor(numpy_helper.from_array(value), path)
        else:
            value.tofile(path)
    return directory


def build_small_network(qdq=False, dtype=np.uint8, prefix="/net/"):
    """Return a model and its feeds: three convolutions, a residual sum, a pool and a classifier.

    The QOperator and QDQ forms have the same parameters. Both name a node's quantized output
    `<prefix><node>:q`.
    """
    rng = np.random.default_rng(0)
    nodes = []
    constants = {}

    def add_quant_params(name, scale, zero_point):
        constants[f"{name}:s"] = np.float32(scale)
        constants[f"{name}:z"] = dtype(zero_point + np.iinfo(dtype).min)
        return [f"{name}:s", f"{name}:z"]

    def add_dequantizer(name, **attributes):
        if not any(node.output[0] == f"{name}:dq" for node in nodes):
            inputs = [f"{name}:q", f"{name}:s", f"{name}:z"]
            nodes.append(
                helper.make_node("DequantizeLinear", inputs, [f"{name}:dq"], f"{name}.dq", **attributes)
            )
        return f"{name}:dq"

    def add_layer(name, op_type, sources, scale, zero_point, shape=None, **attributes):
        name = prefix + name
        sources = [prefix + source for source in sources]
        output_params = add_quant_params(name, scale, zero_point)
        weight_and_bias_names = []
        if shape:
            scales = rng.uniform(0.002, 0.004, shape[0]).astype(np.float32)
            weights = rng.integers(-127, 128, shape, np.int8)
            bias = rng.integers(-4000, 4000, shape[0], np.int32)
            weight_and_bias_names = [f"{name}.w", f"{name}.b"]
            for key, quantized, channel_scales in zip(
                weight_and_bias_names,
                (weights, bias),
                (scales, scales * constants[f"{sources[0]}:s"]),
                strict=True,
            ):
                constants.update(
                    {
                        f"{key}:q": quantized,
                        f"{key}:s": channel_scales,
                        f"{key}:z": np.zeros(len(channel_scales), quantized.dtype),
                    }
                )
        if qdq:
            inputs = [
                *map(add_dequantizer, sources),
                *(add_dequantizer(key, axis=0) for key in weight_and_bias_names),
            ]
            nodes.append(helper.make_node(op_type, inputs, [f"{name}:f"], name, **attributes))
            nodes.append(
                helper.make_node("QuantizeLinear", [f"{name}:f", *output_params], [f"{name}:q"], f"{name}.q")
            )
            return
        inputs = [f"{key}:{part}" for key in (*sources, *weight_and_bias_names[:1]) for part in "qsz"]
        bias = [f"{key}:q" for key in weight_and_bias_names[1:]]
        inputs += [*bias, *output_params] if op_type == "Gemm" else [*output_params, *bias]
        if op_type == "Flatten":
            nodes.append(helper.make_node(op_type, inputs[:1], [f"{name}:q"], name))
            return
        domain = None if op_type == "Conv" else "com.microsoft"
        op_type = "QGemm" if op_type == "Gemm" else f"QLinear{op_type}"
        nodes.append(helper.make_node(op_type, inputs, [f"{name}:q"], name, domain=domain, **attributes))

    quantizer_inputs = ["image", *add_quant_params(f"{prefix}in", 0.021, 117)]
    nodes.append(helper.make_node("QuantizeLinear", quantizer_inputs, [f"{prefix}in:q"], f"{prefix}in"))
    add_layer("stem", "Conv", ["in"], 0.019, 101, (8, 3, 3, 3), pads=[1, 1, 1, 1], strides=[2, 2])
    add_layer("wide", "Conv", ["stem"], 0.031, 91, (8, 8, 3, 3), pads=[1, 1, 1, 1])
    add_layer("depthwise", "Conv", ["wide"], 0.023, 131, (8, 1, 3, 3), pads=[1, 1, 1, 1], group=8)
    add_layer("sum", "Add", ["stem", "depthwise"], 0.037, 125)
    add_layer("pool", "GlobalAveragePool", ["sum"], 0.011, 120)
    add_layer("flat", "Flatten", ["pool"], 0.011, 120)
    add_layer("classes", "Gemm", ["flat"], 0.009, 128, (10, 8), transB=1)
    output = add_dequantizer(f"{prefix}classes")
    feeds = {"image": rng.normal(size=(1, 3, 32, 40)).astype(np.float32)}
    return make_model(nodes, feeds, constants, [output]), feeds


def build_dynamically_quantized_network():
    """Return a model of two layers as ONNX Runtime's dynamic quantizer writes them, and its feeds."""
    rng = np.random.default_rng(0)
    nodes = []
    constants = {}
    x = "x"
    for name in ("fc1", "fc2"):
        constants[f"{name}.w"] = rng.integers(-127, 128, (24, 24), np.int8)
        constants[f"{name}.w_scale"] = rng.uniform(0.002, 0.004, 24).astype(np.float32)
        constants[f"{name}.w_zero"] = np.zeros(24, np.int8)
        constants[f"{name}.bias"] = rng.normal(size=24).astype(np.float32)
        quantized, scale, zero_point = (f"{name}.{part}" for part in ("quantized", "scale", "zero"))
        nodes.append(
            helper.make_node("DynamicQuantizeLinear", [x], [quantized, scale, zero_point], f"{name}/quantize")
        )
        for stage, op_type, inputs, attributes in (
            ("sums", "MatMulInteger", [quantized, f"{name}.w", zero_point, f"{name}.w_zero"], {}),
            ("cast", "Cast", [f"{name}.sums"], {"to": 1}),
            ("scales", "Mul", [scale, f"{name}.w_scale"], {}),
            ("scaled", "Mul", [f"{name}.cast", f"{name}.scales"], {}),
            ("y", "Add", [f"{name}.bias", f"{name}.scaled"], {}),
        ):
            nodes.append(
                helper.make_node(op_type, inputs, [f"{name}.{stage}"], f"{name}/{stage}", **attributes)
            )
        x = f"{name}.y"
    feeds = {"x": rng.normal(size=(1, 9, 24)).astype(np.float32)}
    return make_model(nodes, feeds, constants, [x]), feeds
