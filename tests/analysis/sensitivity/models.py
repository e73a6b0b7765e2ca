"""Small float models, and their quantizations as ONNX Runtime's tools write them."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support.ort_oracle import run_ort

SCHEMES = ("qdq", "qoperator", "dynamic", "weight-only")


class FloatModelBuilder:
    """Builds a float model. The output of each node is the node's name plus "_out"."""

    def __init__(self, shape, seed=0):
        self.rng = np.random.default_rng(seed)
        self.shape = shape
        self.nodes = []
        self.constants = {}

    def add_constant(self, name, value):
        value = np.asarray(value)
        self.constants[name] = value.astype(np.float32) if value.dtype.kind == "f" else value
        return name

    def add_node(self, op_type, name, *inputs, **attributes):
        self.nodes.append(helper.make_node(op_type, inputs, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def add_weights(self, name, shape, fan_in):
        return self.add_constant(f"{name}_w", self.rng.normal(0, (2 / fan_in) ** 0.5, shape))

    def add_bias(self, name, size):
        return self.add_constant(f"{name}_b", self.rng.normal(0, 0.2, size))

    def add_conv(self, name, x, channels, kernel_size=3, bias=True):
        w = self.add_weights(
            name,
            (channels[1], channels[0], kernel_size, kernel_size),
            channels[0] * kernel_size * kernel_size,
        )
        return self.add_node(
            "Conv", name, x, w, *[self.add_bias(name, channels[1])] * bias, pads=[kernel_size // 2] * 4
        )

    def add_batch_norm(self, name, x, channels):
        gain = self.rng.uniform(0.6, 1.6, channels) * self.rng.choice([-1, 1], channels)
        values = gain, *self.rng.normal(0, 0.3, (2, channels)), self.rng.uniform(0.5, 2, channels)
        return self.add_node(
            "BatchNormalization",
            name,
            x,
            *(self.add_constant(f"{name}_{i}", v) for i, v in enumerate(values)),
        )

    def add_dense(self, name, x, fan_in, output_size):
        product = self.add_node("MatMul", name, x, self.add_weights(name, (fan_in, output_size), fan_in))
        return self.add_node("Add", f"{name}_add", product, self.add_bias(name, output_size))

    def add_relu6(self, name, x):
        return self.add_node("Clip", name, x, self.add_constant("zero", 0.0), self.add_constant("six", 6.0))

    def build_model(self, output, shape, opset=17):
        io_infos = [
            [helper.make_tensor_value_info(n, TensorProto.FLOAT, s)]
            for n, s in (("x", self.shape), (output, shape))
        ]
        initializers = [numpy_helper.from_array(value, name) for name, value in self.constants.items()]
        graph = helper.make_graph(self.nodes, "net", *io_infos, initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def make_cnn(seed=0, norm=False, opset=17):
    builder = FloatModelBuilder(["n", 3, 6, 6], seed)
    x = builder.add_conv("stem", "x", (3, 8), bias=not norm)
    x = builder.add_node("Relu", "relu", builder.add_batch_norm("norm", x, 8) if norm else x)
    x = builder.add_node("MaxPool", "pool", x, kernel_shape=[2, 2], strides=[2, 2])
    y = builder.add_conv(
        "inner", builder.add_relu6("clip", builder.add_conv("expand", x, (8, 12), 1)), (12, 8)
    )
    x = builder.add_node("Add", "join", x, builder.add_batch_norm("norm2", y, 8) if norm else y)
    x = builder.add_node("Flatten", "flat", x)
    return builder.build_model(
        builder.add_node(
            "Gemm",
            "head",
            x,
            builder.add_weights("head", (10, 72), 72),
            builder.add_bias("head", 10),
            transB=1,
        ),
        ["n", 10],
        opset,
    )


def make_mlp(seed=0, shape=("n",), layers=3):
    builder = FloatModelBuilder([*shape, 32], seed)
    x = "x"
    for index in range(layers):
        x = builder.add_node("Relu", f"relu{index}", builder.add_dense(f"dense{index}", x, 32, 32))
    return builder.build_model(builder.add_dense("head", x, 32, 16), [*shape, 16])


def make_feeds(model, rows=8, seed=1):
    shape = [dim.dim_value or rows for dim in model.graph.input[0].type.tensor_type.shape.dim]
    return {"x": np.random.default_rng(seed).normal(0, 1, shape).astype(np.float32)}


def preprocess_with_ort(model):
    """Return `model` with BatchNormalization folded, and MatMul and Add fused to Gemm."""
    from onnxruntime.quantization import quant_pre_process

    with tempfile.TemporaryDirectory() as directory:
        onnx.save(model, path := Path(directory, "model.onnx"))
        quant_pre_process(path, result := Path(directory, "ready.onnx"), skip_symbolic_shape=True)
        return onnx.load(result)


def quantize_model(model, scheme, feeds=None, *, activations="QUInt8", weights="QInt8", **options):
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        batches = iter([feeds or make_feeds(model)])

        def get_next(self):
            return next(self.batches, None)

    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as directory:
            onnx.save(model, source := Path(directory, "float.onnx"))
            path = Path(directory, "quantized.onnx")
            if scheme == "weight-only":
                return _quantize_weights(model, **options)
            if scheme == "dynamic":
                q.quantize_dynamic(source, path, weight_type=q.QuantType[weights], **options)
            else:
                quant_format = q.QuantFormat.QDQ if scheme == "qdq" else q.QuantFormat.QOperator
                types = {"activation_type": q.QuantType[activations], "weight_type": q.QuantType[weights]}
                q.quantize_static(source, path, Reader(), quant_format, **types, **options)
            return onnx.load(path)
    finally:
        logging.disable(logging.NOTSET)


def _quantize_weights(model, bits=8, block_size=16, blocked_dequantize=False):
    """Quantize each MatMul's weights in blocks along K, as MatMulNBits or with a DequantizeLinear."""
    model = copy_model(model)
    nodes = []
    initializers = read_initializers(model)
    for node in model.graph.node:
        if node.op_type == "MatMul" and (name := node.input[1]) in initializers:
            w = initializers.pop(name)
            half = 2 ** (bits - 1)
            blocks = w.T.reshape(w.shape[1], -1, block_size)
            scale = np.abs(blocks).max(2, keepdims=True) / (half - 1)
            quantized_weights = np.rint(blocks / scale)
            names = [f"{name}_quantized", f"{name}_scale"]
            if blocked_dequantize:
                dtype = helper.tensor_dtype_to_np_dtype(TensorProto.INT4 if bits == 4 else TensorProto.INT8)
                initializers.update(
                    zip(
                        names,
                        (
                            quantized_weights.reshape(w.T.shape).T.astype(np.int8).astype(dtype),
                            scale[..., 0].T,
                        ),
                        strict=True,
                    )
                )
                nodes.append(
                    helper.make_node("DequantizeLinear", names, [name], axis=0, block_size=block_size)
                )
            else:
                quantized_weights = (quantized_weights + half).astype(np.uint8)
                initializers.update(
                    zip(
                        names,
                        (
                            quantized_weights
                            if bits == 8
                            else quantized_weights[..., ::2] | quantized_weights[..., 1::2] << 4,
                            scale[..., 0],
                        ),
                        strict=True,
                    )
                )
                sizes = {"K": w.shape[0], "N": w.shape[1], "bits": bits, "block_size": block_size}
                node = helper.make_node(
                    "MatMulNBits",
                    [node.input[0], *names],
                    node.output,
                    f"{node.name}_Q",
                    domain="com.microsoft",
                    **sizes,
                )
        nodes.append(node)
    graph = helper.make_graph(
        nodes,
        "net",
        model.graph.input,
        model.graph.output,
        [numpy_helper.from_array(v, n) for n, v in initializers.items()],
    )
    return helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )


def copy_model(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def read_initializers(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def scale_initializer(model, name, factor):
    """Return a copy of `model` with the initializer `name` multiplied by `factor`."""
    model = copy_model(model)
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    value = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(value * factor, value.dtype), name))
    return model


def rename_all(model, pattern="t{}"):
    """Return a copy of `model` with every tensor and node renamed, and a map from old names to new."""
    model = copy_model(model)
    names = {"": ""}

    def get_new_name(name):
        return names.setdefault(name, pattern.format(len(names)))

    graph = model.graph
    for item in (*graph.initializer, *graph.input, *graph.output, *graph.value_info, *graph.node):
        item.name = get_new_name(item.name)
    for node in graph.node:
        node.input[:] = list(map(get_new_name, node.input))
        node.output[:] = list(map(get_new_name, node.output))
    return model, names


def measure_ort_sqnr(reference, model, feeds):
    (expected,) = run_ort(reference, feeds)
    (actual,) = run_ort(
        model, dict(zip((info.name for info in model.graph.input), feeds.values(), strict=True))
    )
    noise = np.sum((actual.astype(np.float64) - expected) ** 2)
    return 10 * np.log10(np.sum(expected.astype(np.float64) ** 2) / noise) if noise else np.inf
