"""Build an int8 QDQ classifier with every operator that the TFLite and CMSIS-NN arithmetics cover."""

from typing import NamedTuple

import numpy as np

from tests.support.model_builder import ModelBuilder

f32 = np.float32


class Activation(NamedTuple):
    """A quantized tensor and its dequantized form. `shape` is channels-last."""

    name: str
    float_name: str
    scale: np.float32
    zero_point: int
    shape: tuple[int, ...]


class Operation(NamedTuple):
    """An operator in TFLite's terms. Each constant is (array, scales, zero point, quantized axis)."""

    operator: str
    options: tuple[str, dict] | None
    inputs: list[Activation]
    constants: list[tuple]
    output: Activation


class ClassifierBuilder(ModelBuilder):
    """Builds the ONNX model, and records the equivalent TFLite `operations`."""

    def __init__(self, seed, dtype):
        super().__init__()
        self.rng = np.random.default_rng(seed)
        self.dtype = dtype
        self.operations = []

    def add_quantizer(self, name, scale, zero_point, shape):
        parameters = f32(scale), self.dtype(zero_point + (128 if self.dtype == np.uint8 else 0))
        quantized = self.add_node("QuantizeLinear", name, *parameters)
        dequantized = self.add_node("DequantizeLinear", quantized, *parameters)
        return Activation(quantized, dequantized, f32(scale), zero_point, shape)

    def record_operation(self, operator, options, inputs, name, output_parameters, constants=()):
        output = self.add_quantizer(name, *output_parameters)
        self.operations.append(Operation(operator, options, inputs, list(constants), output))
        return output

    def draw_parameters(self, scale):
        return scale * self.rng.uniform(1, 1.5), int(self.rng.integers(-30, 0))

    def add_weights(self, x, shape):
        """Return the names of the float weights and bias, their integers, and the weight scales."""
        w = self.rng.integers(-127, 128, shape, np.int8)
        scales = (self.rng.uniform(1, 2, shape[0]) / 80 / np.sqrt(w[0].size)).astype(f32)
        bias = self.rng.integers(-2000, 2000, shape[0], np.int32)
        names = [
            self.add_node("DequantizeLinear", w, scales, np.zeros(shape[0], np.int8), axis=0),
            self.add_node("DequantizeLinear", bias, x.scale * scales, axis=0),
        ]
        return names, w, scales, (bias, x.scale * scales, 0, 0)

    def add_convolution(self, x, channel_count, size, stride=1, *, is_depthwise=False):
        """Add a convolution with SAME padding and a ReLU6."""
        group = x.shape[3] if is_depthwise else 1
        names, w, scales, bias = self.add_weights(x, (channel_count, x.shape[3] // group, size, size))
        y = self.add_node(
            "Conv", x.float_name, *names, group=group, strides=[stride] * 2, auto_pad="SAME_UPPER"
        )
        y = self.add_node("Clip", y, f32(0), f32(6))
        shape = (x.shape[0], -(-x.shape[1] // stride), -(-x.shape[2] // stride), channel_count)
        fields = {"strideW": stride, "strideH": stride, "fusedActivationFunction": 3}
        operator, options, weights = "CONV_2D", "Conv2DOptions", (w.transpose(0, 2, 3, 1), scales, 0, 0)
        if is_depthwise:
            operator, options = "DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions"
            weights = w.transpose(1, 2, 3, 0), scales, 0, 3
            fields["depthMultiplier"] = channel_count // group
        parameters = *self.draw_parameters(0.04), shape
        return self.record_operation(operator, (options, fields), [x], y, parameters, [weights, bias])

    def add_binary(self, op_type, a, b):
        y = self.add_node(op_type, a.float_name, b.float_name)
        parameters = *self.draw_parameters(0.06), a.shape
        return self.record_operation(op_type.upper(), (f"{op_type}Options", {}), [a, b], y, parameters)

    def add_pool(self, op_type, x, size, stride):
        attributes = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "auto_pad": "SAME_UPPER"}
        y = self.add_node(op_type, x.float_name, **attributes)
        shape = (x.shape[0], -(-x.shape[1] // stride), -(-x.shape[2] // stride), x.shape[3])
        fields = {"strideW": stride, "strideH": stride, "filterWidth": size, "filterHeight": size}
        operator = f"{op_type.removesuffix('Pool').upper()}_POOL_2D"
        return self.record_operation(
            operator, ("Pool2DOptions", fields), [x], y, (x.scale, x.zero_point, shape)
        )

    def add_mean(self, x):
        y = self.add_node("ReduceMean", x.float_name, np.array([2, 3]), keepdims=0)
        parameters = *self.draw_parameters(0.03), (x.shape[0], x.shape[3])
        axes = (np.int32([1, 2]),)
        return self.record_operation("MEAN", ("ReducerOptions", {}), [x], y, parameters, [axes])

    def add_classes(self, x, class_count):
        names, w, scales, bias = self.add_weights(x, (class_count, x.shape[1]))
        y = self.add_node("Gemm", x.float_name, *names, transB=1)
        shape = (x.shape[0], class_count)
        logits = self.record_operation(
            "FULLY_CONNECTED",
            ("FullyConnectedOptions", {}),
            [x],
            y,
            (*self.draw_parameters(0.05), shape),
            [(w, scales, 0, 0), bias],
        )
        y = self.add_node("Softmax", logits.float_name)
        options = "SoftmaxOptions", {"beta": 1.0}
        return self.record_operation("SOFTMAX", options, [logits], y, (1 / 256, -128, shape))


def build_classifier(seed=0, dtype=np.int8, batch_size=2):
    """Return the builder, the ONNX model, and the quantized input."""
    builder = ClassifierBuilder(seed, dtype)
    image = builder.add_feed(2 * builder.rng.standard_normal((batch_size, 3, 22, 19), f32))
    x = builder.add_quantizer(image, 0.05, 3, (batch_size, 22, 19, 3))
    stem = builder.add_convolution(x, 8, 3, 2)
    branch = builder.add_convolution(stem, 16, 3, is_depthwise=True)
    branch = builder.add_convolution(branch, 8, 1)
    y = builder.add_binary("Mul", builder.add_binary("Add", stem, branch), branch)
    y = builder.add_pool("AveragePool", builder.add_pool("MaxPool", y, 2, 1), 3, 2)
    y = builder.add_mean(builder.add_convolution(y, 24, 1))
    return builder, builder.build_model(builder.add_classes(y, 10).name), x
