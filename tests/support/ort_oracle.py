"""ONNX Runtime as an oracle for single-node models, and seeded operands for them."""

import copy

import numpy as np
import pytest
from onnx import numpy_helper

from tests.support.model_builder import make_single_node_model, run_qrun


def make_case(op_type, *inputs, **options):
    return pytest.param(op_type, inputs, options, id=f"{op_type}-{options.get('opset', 21)}")


def assert_node_matches_ort(backend, op_type, inputs, options, tolerance=0.0):
    """Assert that qrun matches ONNX Runtime on one node. `tolerance` is both relative and absolute."""
    model, feeds = make_single_node_model(op_type, inputs, **options)
    for actual, expected in zip(run_qrun(model, feeds, backend), run_ort(model, feeds), strict=True):
        context = f"{[np.shape(value) for value in inputs]} {options}"
        if tolerance and expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=context, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, context, strict=True)


def make_array_generators(seed=0):
    """Return functions that draw float and integer arrays from a new random stream.

    Each test module creates its own stream, so that its data does not depend on other modules.
    """
    rng = np.random.default_rng(seed)

    def draw_normal(*shape, dtype=np.float32):
        return np.asarray(rng.normal(0, 2, shape)).astype(dtype)

    def draw_integers(*shape, dtype=np.int32):
        return rng.integers(-50, 50, shape).astype(dtype)

    return draw_normal, draw_integers


QUANTIZED_DTYPES = (np.uint8, np.int8)
# Random scales almost never give a rounding tie. Powers of two give exact ties, and short decimals give
# near ties.
SCALES = [(0.5, 0.25, 1.0), (0.125, 0.125, 0.25), (0.03, 0.06, 0.12), (0.1, 0.05, 0.1), (0.02, 0.07, 0.04)]
SCALES = [tuple(map(np.float32, triple)) for triple in SCALES]


def draw_quantized(rng, dtype, *shape, reach=128):
    """Return random quantized values within `reach` of the midpoint of the 8-bit `dtype`."""
    return (rng.integers(-reach, reach, shape) + (128 if dtype == np.uint8 else 0)).astype(dtype)


def draw_floats(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def make_contrib_model(op_type, inputs, domain="com.microsoft", **options):
    return make_single_node_model(op_type, inputs, domain=domain, **options)


def assert_outputs_match(actual_outputs, expected_outputs, tolerance=0.0):
    """Assert equality, or for floats an error within `tolerance` times the largest expected magnitude."""
    assert len(actual_outputs) == len(expected_outputs)
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        if tolerance and expected.dtype.kind == "f":
            absolute_tolerance = tolerance * float(np.abs(expected).max(initial=0))
            np.testing.assert_allclose(
                actual, expected, rtol=0, atol=absolute_tolerance, equal_nan=False, strict=True
            )
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


def check_contrib_node(op_type, inputs, tolerance=0.0, **options):
    """Assert that both backends return the same bits and match ONNX Runtime, and return the outputs."""
    model, feeds = make_contrib_model(op_type, inputs, **options)
    results = run_on_both_backends(model, feeds)
    assert_outputs_match(results, run_ort(model, feeds), tolerance)
    return results


def run_on_both_backends(model, feeds):
    results = run_qrun(model, feeds, "numpy")
    native = run_qrun(model, feeds, "native")
    assert [(y.shape, y.tobytes()) for y in native] == [(y.shape, y.tobytes()) for y in results]
    return results


_QUANTIZED_OPERAND_INDICES = {
    # The input index of the activation's zero point (None if the activation is never int8), then the input
    # indices of each weight and its zero point.
    "QLinearConv": (2, [(3, 5)]),
    "QLinearMatMul": (2, [(3, 5)]),
    "QGemm": (2, [(3, 5)]),
    "ConvInteger": (2, [(1, 3)]),
    "MatMulInteger": (2, [(1, 3)]),
    "MatMulIntegerToFloat": (4, [(1, 5)]),
    "DynamicQuantizeMatMul": (None, [(1, 3)]),
    "DynamicQuantizeLSTM": (None, [(1, 9), (2, 11)]),
    "QAttention": (None, [(1, 7)]),
}


def match_weight_signedness(model, feeds, op_types=_QUANTIZED_OPERAND_INDICES):
    """Return an equivalent model in which weights have the signedness of their activations.

    The weights and their zero points are shifted by 128. Without VNNI, ONNX Runtime saturates uint8 times
    int8, and its ConvInteger of int8 times uint8 can differ from its own float Conv. It is exact on operands
    of the same signedness.
    """
    model = copy.deepcopy(model)
    values = {**{t.name: numpy_helper.to_array(t) for t in model.graph.initializer}, **feeds}

    def is_int8(name):
        return name in values and values[name].dtype == np.int8

    for node_index, node in enumerate(model.graph.node):
        zero_point_index, weights = _QUANTIZED_OPERAND_INDICES.get(node.op_type, (None, []))
        names = dict(enumerate(node.input))
        if node.op_type not in op_types:
            continue
        is_signed = is_int8(names[0]) or is_int8(names.get(zero_point_index))
        if is_signed and node.op_type != "ConvInteger":
            continue
        target = np.int8 if is_signed else np.uint8
        for pair in weights:
            if names[pair[0]] not in values or is_int8(names[pair[0]]) == is_signed:
                continue
            node.input.extend([""] * (pair[1] + 1 - len(node.input)))
            for index in pair:
                shifted = np.asarray(values.get(names.get(index), np.int8(0)).view(np.uint8) ^ 128).view(
                    target
                )
                node.input[index] = f"shifted {node_index} {index}"
                model.graph.initializer.append(numpy_helper.from_array(shifted, node.input[index]))
    return model


def run_ort(model, feeds, optimize=False):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = match_weight_signedness(model, feeds)
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
