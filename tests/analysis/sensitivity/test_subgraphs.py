"""Quantizers inside If, Loop and Scan are ranked, and can be kept in float."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import qrun
from tests.analysis.sensitivity.models import measure_ort_sqnr

RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(0, 0.3, (16, 16)).astype(np.float32)
FEEDS = {"x": RNG.normal(0, 1, (8, 16)).astype(np.float32)}
CONSTANTS = {"true": np.array(True), "trip_count": np.array(3), "steps": np.ones(3, np.float32)}


def make_info(name, dtype=TensorProto.FLOAT, shape=(8, 16)):
    return helper.make_tensor_value_info(name, dtype, shape)


def make_layer(x, quantized_kinds):
    """Return the nodes and constants that compute "state_out" from `x`."""
    nodes = []
    constants = {"w": WEIGHTS}
    if "activation" in quantized_kinds:
        constants |= {"x_scale": np.float32(1 / 200), "x_zero_point": np.int8(0)}
        nodes.append(helper.make_node("QuantizeLinear", [x, "x_scale", "x_zero_point"], ["q"]))
        nodes.append(helper.make_node("DequantizeLinear", ["q", "x_scale", "x_zero_point"], [x := "dq"]))
    if "weight" in quantized_kinds:
        constants |= {
            "w_q": np.rint(constants.pop("w") * 100).astype(np.int8),
            "w_scale": np.float32(1 / 100),
        }
        nodes.append(helper.make_node("DequantizeLinear", ["w_q", "w_scale"], ["w"]))
    nodes.append(helper.make_node("MatMul", [x, "w"], ["product"], "dense"))
    nodes.append(helper.make_node("Tanh", ["product"], ["state_out"]))
    return nodes, [numpy_helper.from_array(value, name) for name, value in constants.items()]


def make_control_flow_node(op_type, x, output, quantized_kinds):
    if op_type == "If":
        nodes, constants = make_layer(x, quantized_kinds)
        body = helper.make_graph(nodes, "body", [], [make_info("state_out")], constants)
        return helper.make_node("If", ["true"], [output], then_branch=body, else_branch=body)
    if op_type == "Scan":
        nodes, constants = make_layer("state", quantized_kinds)
        inputs = [make_info("state"), make_info("step", shape=())]
        body = helper.make_graph(nodes, "body", inputs, [make_info("state_out")], constants)
        return helper.make_node("Scan", [x, "steps"], [output], body=body, num_scan_inputs=1)
    if op_type == "Loop":
        (nodes, constants), result = make_layer("state", quantized_kinds), "state_out"
    else:
        nodes, constants, result = (
            [make_control_flow_node("If", "state", "inner", quantized_kinds)],
            [],
            "inner",
        )
    nodes.append(helper.make_node("Identity", ["condition"], ["condition_out"]))
    inputs = [
        make_info("i", TensorProto.INT64, ()),
        make_info("condition", TensorProto.BOOL, ()),
        make_info("state"),
    ]
    outputs = [make_info("condition_out", TensorProto.BOOL, ()), make_info(result)]
    body = helper.make_graph(nodes, "loop", inputs, outputs, constants)
    return helper.make_node("Loop", ["trip_count", "true", x], [output], body=body)


def make_model(op_type, *quantized_kinds):
    nodes = [
        make_control_flow_node(op_type, "x", "result", quantized_kinds),
        helper.make_node("Neg", ["result"], ["y"]),
    ]
    constants = [numpy_helper.from_array(value, name) for name, value in CONSTANTS.items()]
    graph = helper.make_graph(nodes, "net", [make_info("x")], [make_info("y")], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


@pytest.mark.parametrize("op_type", ["If", "Loop", "Scan", "If in Loop"])
def test_effects_equal_runs_with_one_quantizer(op_type, backend):
    model = make_model(op_type)
    result = qrun.compare(
        model, make_model(op_type, "activation", "weight"), FEEDS, keep_float=1, backend=backend
    )
    expected = {
        kind: measure_ort_sqnr(model, make_model(op_type, kind), FEEDS) for kind in ("activation", "weight")
    }
    assert [(f.kind, f.cause) for f in result.quantizers] == [
        ("activation", "narrow"),
        ("weight", "rounding"),
    ]
    assert {f.kind: f.effect_db for f in result.quantizers} == pytest.approx(expected, abs=0.01)
    assert result.matching.unmatched == result.matching.float_only == []
    assert ["no sample runs their subgraph" in note for note in result.notes] == [True] * ("If" in op_type)
    onnx.checker.check_model(result.repair.model, full_check=True)
    assert measure_ort_sqnr(model, result.repair.model, FEEDS) == pytest.approx(expected["weight"], abs=0.01)
