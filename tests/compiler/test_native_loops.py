"""Loop and Scan nodes that compile to a loop of the dispatcher, and those that must not."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_empty_tensor_value_info, make_graph, make_node, make_tensor_value_info

import qrun
from tests.support.model_builder import make_model

ROWS = np.arange(60, dtype=np.float32).reshape(20, 3) % 7
WEIGHTS = np.array([[0, 1, 0], [0, 0, -1], [1, 0, 0]], np.float32)


def make_body(nodes, input_names, output_names):
    dtypes = {"i": TensorProto.INT64, "cond": TensorProto.BOOL}
    inputs = [make_tensor_value_info(name, dtypes.get(name, TensorProto.FLOAT), None) for name in input_names]
    return make_graph(nodes, "body", inputs, list(map(make_empty_tensor_value_info, output_names)))


def make_loop_model(condition_node):
    """Return a Loop that computes `state = state @ WEIGHTS + rows[i]`, and also stacks `-state`."""
    nodes = [
        condition_node,
        make_node("Gather", ["rows", "i"], ["row"]),
        make_node("MatMul", ["state", "weights"], ["product"]),
        make_node("Add", ["product", "row"], ["next_state"]),
        make_node("Neg", ["next_state"], ["negated"]),
    ]
    body = make_body(nodes, ["i", "cond", "state"], ["next_cond", "next_state", "negated"])
    loop = make_node("Loop", ["count", "true", "initial"], ["final", "stacked"], body=body)
    constants = {"true": True, "false": False, "weights": WEIGHTS, "two": np.int64(2)}
    return make_model([loop], make_loop_feeds(1), constants, ["final", "stacked"])


def make_loop_feeds(count):
    return {"count": np.array(count), "rows": ROWS, "initial": np.ones((1, 3), np.float32)}


def compute_states(count):
    states = [np.ones((1, 3), np.float32)]
    for row in ROWS[:count]:
        states.append(states[-1] @ WEIGHTS + row)
    return np.array(states)


def test_counted_loop_runs_natively(assert_backends_match):
    model = make_loop_model(make_node("Identity", ["cond"], ["next_cond"]))
    assert_backends_match(model, *map(make_loop_feeds, (5, 20, 9, 1)))
    session = qrun.Session(model)
    for count in (7, 13, 0, -1):
        final, stacked = session.run(make_loop_feeds(count)).values()
        states = compute_states(max(count, 0))
        np.testing.assert_array_equal(final, states[-1], strict=True)
        np.testing.assert_array_equal(stacked.reshape(-1, 1, 3), -states[1:], strict=True)


@pytest.mark.parametrize(
    ("op_type", "inputs", "iteration_count"), [("Less", ["i", "two"], 3), ("Identity", ["false"], 1)]
)
def test_condition_ends_the_loop(op_type, inputs, iteration_count):
    model = make_loop_model(make_node(op_type, inputs, ["next_cond"]))
    final = qrun.Session(model).run(make_loop_feeds(10))["final"]
    np.testing.assert_array_equal(final, compute_states(iteration_count)[-1], strict=True)


def test_index_error_in_a_native_loop_names_the_node():
    model = make_loop_model(make_node("Identity", ["cond"], ["next_cond"]))
    with pytest.raises(qrun.QrunError, match="Gather.*index 20 is out of range"):
        qrun.Session(model).run(make_loop_feeds(21))


def test_scan_swaps_states_and_reads_sequences_in_both_directions(assert_backends_match):
    nodes = [
        make_node("Add", ["b", "forward"], ["next_a"]),
        make_node("Identity", ["a"], ["next_b"]),
        make_node("Mul", ["next_a", "backward"], ["product"]),
    ]
    body = make_body(nodes, ["a", "b", "forward", "backward"], ["next_a", "next_b", "product", "next_a"])
    outputs = ["final_a", "final_b", "products", "sums"]
    attributes = {"num_scan_inputs": 2, "scan_input_directions": [0, 1], "scan_output_axes": [1, 0]}
    node = make_node("Scan", ["zeros", "ones", "rows", "rows"], outputs, body=body, **attributes)
    constants = {"zeros": np.zeros(3, np.float32), "ones": np.ones(3, np.float32)}
    model = make_model([node], {"rows": ROWS}, constants, outputs)
    assert_backends_match(model, *({"rows": ROWS[:length]} for length in (20, 6, 11, 1)))
    sums = [constants["ones"], constants["zeros"]]
    for row in ROWS:
        sums.append(sums[-2] + row)
    expected = [sums[-1], sums[-2], (sums[2:] * ROWS[::-1]).T, np.array(sums[2:])]
    for actual, values in zip(qrun.Session(model).run({"rows": ROWS}).values(), expected, strict=True):
        np.testing.assert_array_equal(actual, values, strict=True)


def test_a_loop_with_constant_count_and_state_is_not_unrolled():
    """Only a captured tensor is traced, as in an accumulator that starts at zero."""
    nodes = [make_node("Identity", ["cond"], ["next_cond"]), make_node("Add", ["state", "x"], ["next_state"])]
    body = make_body(nodes, ["i", "cond", "state"], ["next_cond", "next_state"])
    loop = make_node("Loop", ["count", "", "initial"], ["final"], body=body)
    feeds = {"x": ROWS[0]}
    model = make_model(
        [loop], feeds, {"count": np.int64(3000), "initial": np.zeros(3, np.float32)}, ["final"]
    )
    timings = []
    assert qrun.Session(model).run(feeds, timings=timings)["final"].tolist() == [0, 3000, 6000]
    assert len(timings) < 5 and {timing.backend for timing in timings} == {"native"}
