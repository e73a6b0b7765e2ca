"""Write the sample test directories: `python samples/make_samples.py [OUT_DIR]`.

Weights and inputs are seeded random numbers. Expected values come from oracle.py.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import oracle
from onnx import helper, numpy_helper

f32 = np.float32


def build_model(nodes, inputs, constants, outputs, batch=None):
    def make_value_info(name, value):
        shape = [batch, *value.shape[1:]] if batch else value.shape
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)

    graph = helper.make_graph(
        nodes,
        "sample",
        [make_value_info(*item) for item in inputs.items()],
        [make_value_info(*item) for item in outputs.items()],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    onnx.checker.check_model(model, full_check=True)
    return model


def write_test_directory(directory, model, data_sets):
    """Write `model` and `data_sets`, each a pair of dictionaries (inputs, outputs), to `directory`."""
    for data_set_index, tensors in enumerate(data_sets):
        data_set_directory = directory / f"test_data_set_{data_set_index}"
        data_set_directory.mkdir(parents=True, exist_ok=True)
        for prefix, values in zip(("input", "output"), tensors, strict=True):
            for index, (name, value) in enumerate(values.items()):
                onnx.save_tensor(
                    numpy_helper.from_array(np.asarray(value), name),
                    data_set_directory / f"{prefix}_{index}.pb",
                )
    onnx.save(model, directory / "model.onnx")


def write_operator(output_directory, op_type, constants, data_sets, **attributes):
    inputs, outputs = data_sets[0]
    node = helper.make_node(op_type, [*inputs, *constants], list(outputs), op_type.lower(), **attributes)
    write_test_directory(
        output_directory / op_type.lower(), build_model([node], inputs, constants, outputs), data_sets
    )


def write_qlinear_conv(output_directory, rng):
    x = rng.integers(0, 256, (1, 4, 7, 7), np.uint8)
    constants = {
        "x_scale": f32(0.02),
        "x_zero_point": np.uint8(121),
        "w": rng.integers(-127, 128, (6, 2, 3, 3), np.int8),
        "w_scale": rng.uniform(0.002, 0.006, 6).astype(f32),
        "w_zero_point": np.zeros(6, np.int8),
        "y_scale": f32(0.04),
        "y_zero_point": np.uint8(127),
        "bias": rng.integers(-5000, 5000, 6, np.int32),
    }
    accumulator = oracle.convolve(
        oracle.subtract_zero_point(x, constants["x_zero_point"]),
        constants["w"],
        constants["bias"],
        stride=2,
        pad=1,
        group=2,
    )
    y = oracle.requantize(
        accumulator,
        constants["x_scale"],
        constants["w_scale"],
        constants["y_scale"],
        constants["y_zero_point"],
    )
    write_operator(
        output_directory,
        "QLinearConv",
        constants,
        [({"x": x}, {"y": y})],
        strides=[2, 2],
        pads=[1] * 4,
        group=2,
    )


def write_qlinear_matmul(output_directory, rng):
    a = rng.integers(0, 256, (2, 3, 16), np.uint8)
    constants = {
        "a_scale": f32(0.03),
        "a_zero_point": np.uint8(113),
        "b": rng.integers(-127, 128, (16, 5), np.int8),
        "b_scale": f32(0.005),
        "b_zero_point": np.int8(-3),
        "y_scale": f32(0.07),
        "y_zero_point": np.uint8(131),
    }
    accumulator = oracle.subtract_zero_point(a, constants["a_zero_point"]) @ oracle.subtract_zero_point(
        constants["b"], constants["b_zero_point"]
    )
    y = oracle.requantize(
        accumulator,
        constants["a_scale"],
        constants["b_scale"],
        constants["y_scale"],
        constants["y_zero_point"],
    )
    write_operator(output_directory, "QLinearMatMul", constants, [({"a": a}, {"y": y})])


def write_conv_transpose(output_directory, rng):
    # Multiples of 1/8, so that no order of summation rounds.
    x, w, bias = (rng.integers(-16, 17, shape).astype(f32) / 8 for shape in ((1, 2, 3, 3), (2, 3, 3, 3), 3))
    y = oracle.conv_transpose(x, w, bias, stride=2, pad=1, output_padding=1)
    attributes = {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1]}
    write_operator(
        output_directory, "ConvTranspose", {"w": w, "bias": bias}, [({"x": x}, {"y": y})], **attributes
    )


def write_dequantize_linear(output_directory, rng):
    x = rng.integers(-128, 128, (2, 3, 4), np.int8)
    constants = {"x_scale": f32([0.1, 0.02, 0.003]), "x_zero_point": np.int8([-5, 0, 17])}
    y = oracle.dequantize(x, *constants.values(), axis=1)
    write_operator(output_directory, "DequantizeLinear", constants, [({"x": x}, {"y": y})], axis=1)


def write_dynamic_quantize_linear(output_directory, rng):
    mixed = rng.normal(size=(3, 4)).astype(f32)
    data_sets = [
        ({"x": x}, dict(zip(("y", "y_scale", "y_zero_point"), oracle.dynamic_quantize(x), strict=True)))
        for x in (mixed, abs(mixed), -abs(mixed), np.zeros_like(mixed))
    ]
    write_operator(output_directory, "DynamicQuantizeLinear", {}, data_sets)


class NetworkPairBuilder:
    """Builds a float network and its QDQ form layer by layer, and evaluates both on the input `x`."""

    def __init__(self, x, rng):
        self.rng = rng
        self.float_nodes = []
        self.float_constants = {}
        self.nodes = []
        self.constants = {}
        self.values = x.astype(np.float64)
        self.calibrate_range()
        self.quantized = oracle.quantize(x, self.scale, self.zero_point)
        self.add_quantizer("x")

    def calibrate_range(self):
        low, high = min(self.values.min(), 0), max(self.values.max(), 0)
        self.scale = f32(f"{(high - low) / 255:.3g}")
        self.zero_point = np.uint8(min(round(-low / self.scale), 255))

    def add_dequantizer(self, name, scale, zero_point, output, **attributes):
        self.constants |= {f"{name}_scale": scale, f"{name}_zero_point": zero_point}
        inputs = [f"{name}_quantized", f"{name}_scale", f"{name}_zero_point"]
        self.nodes.append(
            helper.make_node("DequantizeLinear", inputs, [output], f"{name}_dequantize", **attributes)
        )

    def add_quantizer(self, name):
        inputs = [name, f"{name}_scale", f"{name}_zero_point"]
        self.nodes.append(
            helper.make_node("QuantizeLinear", inputs, [f"{name}_quantized"], f"{name}_quantize")
        )
        self.add_dequantizer(name, self.scale, self.zero_point, f"{name}_dequantized")
        self.last_output = name

    def add_node(self, op_type, name, weights=(), dequantized=True, **attributes):
        sources = (self.last_output, f"{self.last_output}_dequantized" if dequantized else self.last_output)
        for nodes, source in zip((self.float_nodes, self.nodes), sources, strict=True):
            nodes.append(helper.make_node(op_type, [source, *weights], [f"{name}_out"], name, **attributes))
        self.last_output = f"{name}_out"

    def add_weights(self, name, shape):
        """Add random weights and bias to both networks, with one scale for each output channel.

        Return the float (weights, bias), the quantized (weights, bias) and the weight scales.
        """
        w = self.rng.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape).astype(f32)
        bias = self.rng.normal(0, 0.1, shape[0]).astype(f32)
        scales = abs(w).reshape(shape[0], -1).max(axis=1) / f32(127)
        quantized = np.stack(
            [oracle.quantize(row, scale, np.int8(0)) for row, scale in zip(w, scales, strict=True)]
        )
        quantized_bias = np.rint(bias / (self.scale * scales)).astype(np.int32)
        for suffix, value, quantized_value, scale in (
            ("w", w, quantized, scales),
            ("b", bias, quantized_bias, self.scale * scales),
        ):
            tensor = f"{name}_{suffix}"
            self.float_constants[tensor] = value
            self.constants[f"{tensor}_quantized"] = quantized_value
            self.add_dequantizer(tensor, scale, np.zeros(shape[0], quantized_value.dtype), tensor, axis=0)
        return (w, bias), (quantized, quantized_bias), scales

    def finish_layer(self, accumulator, w_scales):
        x_scale = self.scale
        self.calibrate_range()
        self.quantized = oracle.requantize(accumulator, x_scale, w_scales, self.scale, self.zero_point)
        self.add_quantizer(self.last_output)

    def add_conv_relu(self, name, filters, size, stride=1, group=1):
        float_parameters, quantized, scales = self.add_weights(
            name, (filters, self.values.shape[1] // group, size, size)
        )
        geometry = (stride, size // 2, group)
        attributes = {"strides": [stride] * 2, "pads": [size // 2] * 4, "group": group}
        self.add_node("Conv", name, (f"{name}_w", f"{name}_b"), **attributes)
        self.add_node("Relu", f"{name}_relu", dequantized=False)
        # The range starts at 0, so the zero point is 0 and saturation implements the quantized Relu.
        self.values = np.maximum(oracle.convolve(self.values, *float_parameters, *geometry), 0)
        self.finish_layer(
            oracle.convolve(
                oracle.subtract_zero_point(self.quantized, self.zero_point), *quantized, *geometry
            ),
            scales,
        )

    def add_movement_node(self, op_type, name, function, **attributes):
        self.add_node(op_type, name, **attributes)
        self.values = function(self.values)
        self.quantized = function(self.quantized)
        self.add_quantizer(self.last_output)

    def add_classifier(self, name, classes):
        (w, bias), (quantized, quantized_bias), scales = self.add_weights(
            name, (classes, self.values.shape[1])
        )
        self.add_node("Gemm", name, (f"{name}_w", f"{name}_b"), transB=1)
        self.values = self.values @ w.T + bias
        self.finish_layer(
            oracle.subtract_zero_point(self.quantized, self.zero_point) @ quantized.T + quantized_bias, scales
        )
        self.float_nodes[-1].output[0] = self.nodes[-1].output[0] = "logits"
        return oracle.dequantize(self.quantized, self.scale, self.zero_point)


def write_cnn(output_directory, rng):
    x = rng.uniform(-1, 1, (1, 3, 32, 32)).astype(f32)
    builder = NetworkPairBuilder(x, rng)
    builder.add_conv_relu("stem", 16, 3, stride=2)
    builder.add_conv_relu("depthwise", 16, 3, group=16)
    builder.add_conv_relu("pointwise", 32, 1)
    builder.add_movement_node("MaxPool", "pool", oracle.max_pool, kernel_shape=[2, 2], strides=[2, 2])
    builder.add_conv_relu("head", 32, 3, stride=2)
    builder.add_movement_node("Flatten", "flatten", lambda values: values.reshape(len(values), -1))
    inputs = {"x": x}
    outputs = {"logits": builder.add_classifier("classifier", 10)}
    write_test_directory(
        output_directory / "cnn",
        build_model(builder.nodes, inputs, builder.constants, outputs, "batch"),
        [(inputs, outputs)],
    )
    np.save(output_directory / "cnn" / "x.npy", x)
    onnx.save(
        build_model(builder.float_nodes, inputs, builder.float_constants, outputs, "batch"),
        output_directory / "cnn_float.onnx",
    )


if __name__ == "__main__":
    directory = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    for write_sample in (
        write_qlinear_conv,
        write_qlinear_matmul,
        write_conv_transpose,
        write_dequantize_linear,
        write_dynamic_quantize_linear,
        write_cnn,
    ):
        write_sample(directory, np.random.default_rng(0))
