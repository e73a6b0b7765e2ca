"""Time one operator of each family, on a small and a large input, against ONNX Runtime on one thread.

    python -m benchmarks.operators [OPERATOR ...]

Each time includes layout conversions and 10 to 20 µs of Python overhead, which a model incurs once per run.
"""

import sys

import numpy as np
from onnx import TensorProto
from onnx.helper import make_attribute, make_graph, make_node, make_tensor_value_info

from benchmarks import runners
from tests.support.model_builder import make_single_node_model

rng = np.random.default_rng(0)
MIN_SQNR_DB = 60  # Below this, the two runtimes do not compute the same function.
CONTRIB_DOMAIN = {"domain": "com.microsoft"}
UINT8_PARAMS = [np.float32(0.05), np.uint8(120)]
INT8_PARAMS = [np.float32(0.01), np.int8(0)]
OUTPUT_PARAMS = [np.float32(2), np.uint8(128)]


def draw_floats(*shape):
    return rng.standard_normal(shape, np.float32)


def draw_quantized(*shape, dtype=np.uint8):
    return rng.integers(0, 127, shape, dtype)


def make_loop_body():
    """Return the body of a `for` loop that computes `state = tanh(state) + state`."""
    nodes = [
        make_node("Identity", ["condition"], ["next_condition"]),
        make_node("Tanh", ["state"], ["update"]),
        make_node("Add", ["update", "state"], ["next_state"]),
    ]
    types = [(TensorProto.BOOL, []), (TensorProto.FLOAT, None)]
    inputs, outputs = (
        [make_tensor_value_info(name, *value_type) for name, value_type in zip(names, types, strict=True)]
        for names in (("condition", "state"), ("next_condition", "next_state"))
    )
    return make_graph(nodes, "body", [make_tensor_value_info("i", TensorProto.INT64, []), *inputs], outputs)


def build_cases(n):
    """Return each operator's inputs and options, with sizes that grow with `n`."""
    image_shape = (1, 2 * n, n, n)
    matrix = draw_floats(8 * n, 16 * n)
    weights = draw_quantized(16 * n, 8 * n, dtype=np.int8)
    same_padding = {"pads": [1] * 4}
    pool = {"kernel_shape": [3, 3], "strides": [2, 2]}
    both_fed = {"fed_indices": (0, 1)}
    filters = draw_quantized(2 * n, 2 * n, 3, 3, dtype=np.int8)
    nbits_attributes = {
        "K": 16 * n,
        "N": 8 * n,
        "bits": 4,
        "block_size": 32,
        "accuracy_level": 4,
        **CONTRIB_DOMAIN,
    }
    return {
        "QuantizeLinear": ([matrix, *UINT8_PARAMS], {}),
        "DequantizeLinear": ([draw_quantized(*matrix.shape), *UINT8_PARAMS], {}),
        "DynamicQuantizeLinear": ([matrix], {"outputs": 3}),
        "QLinearConv": (
            [draw_quantized(*image_shape), *UINT8_PARAMS, filters, *INT8_PARAMS, *OUTPUT_PARAMS],
            same_padding,
        ),
        "ConvInteger": ([draw_quantized(*image_shape), filters], same_padding),
        "QLinearMatMul": (
            [draw_quantized(*matrix.shape), *UINT8_PARAMS, weights, *INT8_PARAMS, *OUTPUT_PARAMS],
            {},
        ),
        "DynamicQuantizeMatMul": ([matrix, weights, *INT8_PARAMS], CONTRIB_DOMAIN),
        "MatMulNBits": (
            [matrix, draw_quantized(8 * n, n // 2, 16), draw_floats(8 * n, n // 2)],
            nbits_attributes,
        ),
        "QLinearAdd": (
            [
                draw_quantized(*image_shape),
                *UINT8_PARAMS,
                draw_quantized(*image_shape),
                *UINT8_PARAMS,
                *UINT8_PARAMS,
            ],
            {"fed_indices": (0, 3), **CONTRIB_DOMAIN},
        ),
        "QLinearSigmoid": (
            [draw_quantized(*image_shape), *UINT8_PARAMS, np.float32(1 / 256), np.uint8(0)],
            CONTRIB_DOMAIN,
        ),
        "QLinearSoftmax": (
            [draw_quantized(*matrix.shape), *UINT8_PARAMS, np.float32(1 / 256), np.uint8(0)],
            {"opset": 13, **CONTRIB_DOMAIN},
        ),
        "QLinearAveragePool": (
            [draw_quantized(*image_shape), *UINT8_PARAMS, *UINT8_PARAMS],
            {**pool, **CONTRIB_DOMAIN},
        ),
        "Conv": ([draw_floats(*image_shape), draw_floats(*filters.shape)], same_padding),
        "ConvTranspose": (
            [draw_floats(*image_shape), draw_floats(2 * n, n, 4, 4)],
            {"strides": [2, 2], **same_padding},
        ),
        "MatMul": ([matrix, draw_floats(*weights.shape)], {}),
        "Einsum": ([matrix, draw_floats(*weights.shape)], {"equation": "ij,jk->ik", **both_fed}),
        "Attention": (
            [draw_floats(1, 4, 4 * n, 64) for _ in range(3)],
            {"fed_indices": (0, 1, 2), "model_opset": 23},
        ),
        "LSTM": (
            [draw_floats(n, 1, 4 * n), draw_floats(1, 16 * n, 4 * n) / n, draw_floats(1, 16 * n, 4 * n) / n],
            {"hidden_size": 4 * n},
        ),
        "Add": ([matrix, matrix], both_fed),
        "Gelu": ([matrix], {}),
        "Log": ([np.abs(matrix)], {}),
        "Softplus": ([matrix], {}),
        "Pow": ([np.abs(matrix), np.float32(0.75)], {}),
        "Cast": ([matrix], {"to": 10}),
        "Softmax": ([matrix], {}),
        "LogSoftmax": ([matrix], {}),
        "LayerNormalization": ([matrix, draw_floats(16 * n), draw_floats(16 * n)], {}),
        "InstanceNormalization": ([draw_floats(*image_shape), draw_floats(2 * n), draw_floats(2 * n)], {}),
        "ReduceMean": ([matrix, np.array([0])], {}),
        "ArgMax": ([matrix], {"axis": 1}),
        "TopK": ([matrix, np.array([5])], {"outputs": 2}),
        "CumSum": ([matrix, np.array(1)], {}),
        "MaxPool": ([draw_floats(*image_shape)], pool),
        "AveragePool": ([draw_floats(*image_shape)], pool),
        "Resize": (
            [draw_floats(*image_shape), None, np.array([1, 1, 1.5, 1.5], np.float32)],
            {"mode": "linear"},
        ),
        "GridSample": ([draw_floats(*image_shape), draw_floats(1, n, n, 2) / 2], both_fed),
        "Transpose": ([draw_floats(*image_shape)], {"perm": [0, 2, 3, 1]}),
        "Concat": ([matrix, matrix], {"axis": 1, **both_fed}),
        "Pad": ([draw_floats(*image_shape), np.array([0, 0, 2, 2] * 2)], {"mode": "reflect"}),
        "Gather": ([matrix, rng.integers(0, 8 * n, 8 * n)], both_fed),
        "ScatterND": (
            [matrix, np.arange(0, 8 * n, 2)[:, None], matrix[::2].copy()],
            {"fed_indices": (0, 1, 2)},
        ),
        "Loop": (
            [np.array(4 * n), np.array(True), draw_floats(16 * n)],
            {"fed_indices": (2,), "body": make_loop_body()},
        ),
        "STFT": ([draw_floats(1, 16 * n * n, 1), np.array(2 * n), draw_floats(8 * n)], {}),
    }


def measure_operator(op_type, inputs, options):
    options = dict(options)
    opset_attribute = options.pop("opset", None)  # QLinearSoftmax has an attribute of that name.
    model, feeds = make_single_node_model(op_type, inputs, opset=options.pop("model_opset", 21), **options)
    if opset_attribute:
        model.graph.node[0].attribute.append(make_attribute("opset", opset_attribute))
    runner_by_name = {
        "qrun": runners.create_qrun_runner(model, 1),
        "ort": runners.create_ort_runner(model, 1, not runners.has_vnni()),
    }
    sqnr = runners.compute_sqnr_db(*(run(feeds)[0] for run in runner_by_name.values()))
    if sqnr < MIN_SQNR_DB:
        raise SystemExit(f"{op_type} agrees with ONNX Runtime to only {sqnr:.0f} dB")
    times = runners.time_interleaved(runner_by_name, feeds, 2, 0.03)
    return f"{1e3 * times['qrun']:,.0f}", f"{times['ort'] / times['qrun']:.2f}x"


if __name__ == "__main__":
    small = build_cases(8)
    large = build_cases(64)
    runners.print_header("Operator", "Small, µs", "Speed-up", "Large, µs", "Speed-up")
    for name in sys.argv[1:] or small:
        runners.print_row(name, *measure_operator(name, *small[name]), *measure_operator(name, *large[name]))
