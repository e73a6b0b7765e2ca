"""The state of a random graph under construction, and the primitives that patterns build it with."""

import contextlib
import itertools
import math
import random

import numpy as np
from onnx import helper, numpy_helper

from tests.fuzz.tensors import (
    BOOL,
    EMPTY_RUN,
    F32,
    I8,
    I32,
    RUN_COUNT,
    U8,
    Tensor,
    check_precondition,
    get_onnx_type,
    is_static,
    make_dim,
    multiply_dims,
)

MAX_ELEMENT_COUNT = 60_000
STATIC_SIZES = [1, 1, 2, 3, 3, 4, 5, 7, 8, 8, 9, 12, 16, 16, 17, 24, 32, 32, 33, 40]


class GraphBuilder:
    """Accumulates nodes, initializers and feeds. `seed` and the order of the calls determine every draw."""

    def __init__(self, seed, size_factor):
        self.size_factor = size_factor
        self.max_element_count = MAX_ELEMENT_COUNT * size_factor**2
        self.random = random.Random(seed)
        self.numpy_random = np.random.default_rng(seed)
        self.name_counter = itertools.count()
        self.nodes = []
        self.initializers = []
        self.inputs = []
        self.tensors = []
        self.feeds = {}
        self.has_special_values = self.draw_boolean(0.15)
        self.dynamic_dims = self.draw_dynamic_dims()
        self.quantized_ratio = self.draw_choice(0, 0.3, 0.9, 1)
        self.subgraph_depth = 0
        self.requested_tensors = []  # Patterns list here the tensors that a run must return.
        self.size_input_names = set()  # These inputs must not become data operands.

    def draw_boolean(self, probability):
        return self.random.random() < probability

    def draw_choice(self, *options):
        return self.random.choice(options)

    def draw_dynamic_dims(self):
        """Return 4 dimensions: equal in run 1, mostly unequal later, and as in run 2 in the last run."""
        sizes = self.numpy_random.integers(2, self.draw_choice(6, 10, 20) * self.size_factor, (4, RUN_COUNT))
        sizes[:, 1] = np.where(self.numpy_random.random(4) < 0.8, sizes[0, 1], sizes[:, 1])
        sizes[:, 3] = np.where(self.numpy_random.random(4) < 0.5, 1, sizes[:, 3])
        sizes[self.random.randrange(4), 4] = self.draw_choice(16, 17, 31, 32, 33, 64, 65)
        if self.draw_boolean(0.5):
            sizes[self.random.randrange(4), EMPTY_RUN] = 0
        if self.draw_boolean(0.2):
            sizes[:, [0, 3]] = sizes[:, [3, 0]]
        sizes[:, -1] = sizes[:, 2]
        return list(sizes)

    def draw_dim(self, dynamic_ratio=0.5):
        return (
            self.draw_choice(*self.dynamic_dims)
            if self.draw_boolean(dynamic_ratio)
            else make_dim(self.draw_choice(*STATIC_SIZES))
        )

    def draw_array(self, shape, dtype):
        if dtype == BOOL:
            return np.asarray(self.numpy_random.random(shape) < 0.5)
        if dtype.kind in "iu":
            limits = (np.iinfo(dtype).min, np.iinfo(dtype).max + 1) if dtype.itemsize == 1 else (-40, 40)
            return np.asarray(self.numpy_random.integers(*limits, shape)).astype(dtype)
        array = np.asarray(self.numpy_random.standard_normal(shape) * 1.5)
        if self.draw_boolean(0.2):
            array = np.asarray(np.round(array * 2) / 2)
        if self.has_special_values:
            special = self.numpy_random.choice([np.nan, np.inf, -np.inf, -0.0, 0.0, 1e-41, 3e38, -3e9], shape)
            array = np.where(self.numpy_random.random(shape) < 0.03, special, array)
        return array.astype(dtype)

    def draw_axis(self, x):
        check_precondition(x.rank > 0)
        return self.random.randrange(x.rank)

    def create_name(self, prefix):
        return f"{prefix}{next(self.name_counter)}"

    def create_constant(self, value, dtype=None):
        array = np.asarray(value, dtype)
        name = self.create_name("c")
        self.initializers.append(numpy_helper.from_array(array, name))
        return Tensor(name, array.dtype, [make_dim(size) for size in array.shape])

    def create_input(self, dims, dtype, arrays=None):
        check_precondition(multiply_dims(dims) <= self.max_element_count)
        tensor = Tensor(self.create_name("x"), dtype, list(dims))
        shapes = [[max(0, int(dim[run_index])) for dim in dims] for run_index in range(RUN_COUNT)]
        self.feeds[tensor.name] = arrays or [self.draw_array(shape, dtype) for shape in shapes]
        self.inputs.append(tensor)
        return tensor

    def emit_node(self, op_type, inputs, dims=None, dtype=None, **attributes):
        """Append a node and return its output. `dims` and `dtype` default to those of the first input."""
        dims = inputs[0].dims if dims is None else list(dims)
        check_precondition(len(dims) <= 6)
        check_precondition(multiply_dims(dims) <= self.max_element_count)
        for dim in dims:
            check_precondition(dim >= 1)
        result = Tensor(self.create_name("t"), inputs[0].dtype if dtype is None else dtype, dims)
        names = [x.name if x else "" for x in inputs]
        self.nodes.append(helper.make_node(op_type, names, [result.name], **attributes))
        self.tensors.append(result)
        return result

    def append_output(self, dims, dtype):
        """Append an output to the last node."""
        result = Tensor(self.create_name("t"), dtype, dims)
        self.nodes[-1].output.append(result.name)
        self.tensors.append(result)
        return result

    def emit_cast(self, x, dtype):
        return x if x.dtype == dtype else self.emit_node("Cast", [x], dtype=dtype, to=get_onnx_type(dtype))

    def draw_operand(self, dims, dtype, broadcast=True):
        """Return an existing tensor, a constant or a new input whose shape is or broadcasts to `dims`."""

        def is_compatible(y):
            pairs = zip(reversed(y.dims), reversed(dims), strict=False)
            is_matching = all((a == b).all() or (broadcast and (a == 1).all()) for a, b in pairs)
            return (
                y.dtype == dtype
                and is_matching
                and (y.rank <= len(dims) if broadcast else y.rank == len(dims))
            )

        candidates = [
            y for y in self.inputs + self.tensors if is_compatible(y) and y.name not in self.size_input_names
        ]
        if candidates and self.draw_boolean(0.6):
            return self.draw_choice(*candidates)
        if broadcast and self.draw_boolean(0.5):
            shape = [int(dim[0]) if is_static(dim) and self.draw_boolean(0.6) else 1 for dim in dims]
            return self.create_constant(self.draw_array(shape[self.random.randint(0, len(dims)) :], dtype))
        if broadcast:  # A size may broadcast in some runs only.
            ratios = [self.draw_choice(0, 0, 0, 0.3, 1) for _ in dims]
            dims = [
                np.where(self.numpy_random.random(RUN_COUNT) < ratio, 1, dim)
                for ratio, dim in zip(ratios, dims, strict=True)
            ]
        return self.create_input(dims, dtype)

    def draw_quantization(self):
        dtype = self.draw_choice(U8, U8, I8)
        offset = self.draw_choice(0, 128, 128, self.random.randrange(256)) + np.iinfo(dtype).min
        scale = self.draw_choice(2.0**-5, 2.0**-3, self.random.uniform(0.01, 0.1))
        return self.create_constant(scale, F32), self.create_constant(offset, dtype), np.float32(scale)

    def emit_qdq(self, x, quantization=None):
        quantization = quantization or self.draw_quantization()
        quantized = self.emit_node("QuantizeLinear", [x, *quantization[:2]], dtype=quantization[1].dtype)
        result = self.emit_node("DequantizeLinear", [quantized, *quantization[:2]], dtype=F32)
        result.quantization = quantization
        return result

    def emit_float_operand(self, x):
        x = self.emit_cast(x, F32)
        return self.emit_qdq(x) if not x.quantization and self.draw_boolean(self.quantized_ratio) else x

    def create_weights(self, shape, axis, x):
        """Return float weights and bias, or dequantized ones if `x` is dequantized."""
        channel_count = shape[axis]
        if not x.quantization:
            weights = self.numpy_random.standard_normal(shape) / math.sqrt(math.prod(shape) / channel_count)
            return self.create_constant(weights, F32), self.create_constant(
                self.numpy_random.random(channel_count), F32
            )
        dtype = self.draw_choice(I8, I8, U8)
        parameter_shape = self.draw_choice((), (channel_count,))
        limit = self.draw_choice(20, 64, 128)
        offset = 128 * (dtype == U8)
        scale = (
            self.numpy_random.uniform(0.5, 2, parameter_shape)
            / limit
            / math.sqrt(math.prod(shape) / channel_count)
        )
        zero_point = self.numpy_random.integers(-9, 9, parameter_shape) * self.draw_boolean(0.3) + offset
        quantized = self.numpy_random.integers(-limit, limit, shape) + offset
        operands = map(self.create_constant, (quantized, scale, zero_point), (dtype, F32, dtype), strict=True)
        weights = self.emit_node("DequantizeLinear", list(operands), dtype=F32, axis=axis)
        bias = self.numpy_random.integers(-999, 999, channel_count), scale.astype(F32) * x.quantization[2]
        return weights, self.emit_node(
            "DequantizeLinear",
            list(map(self.create_constant, bias, (I32, F32), strict=True)),
            dtype=F32,
            axis=0,
        )

    @contextlib.contextmanager
    def enter_subgraph(self):
        check_precondition(self.subgraph_depth < 2)
        saved = self.nodes, self.tensors
        self.nodes = []
        self.tensors = list(self.tensors)
        self.subgraph_depth = self.subgraph_depth + 1
        try:
            yield
        finally:
            (self.nodes, self.tensors) = saved
            self.subgraph_depth = self.subgraph_depth - 1
