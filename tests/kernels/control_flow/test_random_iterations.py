"""Random operators draw new, reproducible numbers in each iteration of Loop, Scan and SequenceMap."""

import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_array_equal

import qrun

CONSTANTS = "<float[64] half = {" + ", ".join(["0.5"] * 64) + "}, bool train = {1}, float ratio = {0.5}>"
UNIFORM = "r = RandomUniform<shape = [64], seed = 7.0>()"
NODES = {
    "uniform": UNIFORM,
    "unseeded": "r = RandomNormal<shape = [64]>()",
    "uniform_like": "r = RandomUniformLike<seed = 1.5>(x)",
    "normal_like_constant": "r = RandomNormalLike(half)",
    "bernoulli": "r = Bernoulli(x)",
    "multinomial": """axes = Constant<value_ints = [0]>() logits = Unsqueeze(half, axes)
        classes = Multinomial<sample_size = 64>(logits) row = Squeeze(classes, axes) r = Cast<to = 1>(row)""",
    "dropout": "r = Dropout<seed = 3>(x, ratio, train)",
    "dropout_constant": "r = Dropout<seed = 3>(half, ratio, train)",
    "consumer": "noise = RandomUniform<shape = [64]>() scaled = Mul(noise, half) r = Add(scaled, x)",
    "branch": """r = If(train) <then_branch = t () => (float[64] a) { a = RandomUniform<shape = [64]>() },
        else_branch = e () => (float[64] b) { b = RandomNormal<shape = [64]>() }>""",
}
LOOPS = {
    "Loop": """count = Constant<value_int = 4>()
        y = Loop(count, "") <body = b (int64 i, bool c) => (bool c2, float[64] r) CONSTANTS {
            c2 = Identity(c) NODE }>""",
    "Scan": """items = Constant<value_floats = [0.0, 0.0, 0.0, 0.0]>()
        y = Scan(items) <num_scan_inputs = 1, body = b (float item) => (float[64] r) CONSTANTS { NODE }>""",
    "SequenceMap": """items = SequenceConstruct(x, x, x, x)
        rows = SequenceMap(items) <body = b (float[64] item) => (float[64] r) CONSTANTS { NODE }>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(rows)""",
}


def create_session(nodes, backend, opset=21):
    text = f'<ir_version: 10, opset_import: ["" : {opset}]> g (float[64] x) => (y) {{ {nodes} }}'
    return qrun.Session(onnx.parser.parse_model(text), backend=backend)


def run_session(session):
    return session.run({"x": np.full(64, 0.5, np.float32)})["y"]


def draw_uniform(*indices):
    """Return the documented stream of seed 7 for these iteration indices."""
    return np.random.RandomState([7, *indices] if any(indices) else 7).random_sample(64).astype(np.float32)


@pytest.mark.parametrize("node", NODES)
@pytest.mark.parametrize("loop", LOOPS)
def test_iterations_differ_and_runs_repeat(backend, loop, node):
    nodes = LOOPS[loop].replace("CONSTANTS", CONSTANTS).replace("NODE", NODES[node])
    session = create_session(nodes, backend)
    y = run_session(session)
    assert len(np.unique(y, axis=0)) == 4
    assert_array_equal(run_session(session), y, strict=True)
    assert_array_equal(run_session(create_session(nodes, "numpy")), y, strict=True)


def test_the_stream_is_unchanged_outside_a_loop(backend):
    assert_array_equal(run_session(create_session(f"{UNIFORM} y = Identity(r)", backend)), draw_uniform())


def test_nested_loops_seed_the_stream_with_every_index(backend):
    """The inner loop has constant inputs only, and must not be folded."""
    inner = LOOPS["Loop"].replace("CONSTANTS", "").replace("NODE", UNIFORM).replace("y = L", "rows = L")
    nodes = f"""outer_count = Constant<value_int = 3>()
        y = Loop(outer_count, "") <body = outer (int64 j, bool d) => (bool d2, float[4, 64] rows) {{
            d2 = Identity(d) {inner} }}>"""
    expected = [[draw_uniform(outer, inner) for inner in range(4)] for outer in range(3)]
    assert_array_equal(run_session(create_session(nodes, backend)), np.array(expected), strict=True)


def test_batch_entries_of_scan_8_have_their_own_streams(backend):
    nodes = f"""items = Constant<value = float[2, 3] {{0, 0, 0, 0, 0, 0}}>()
        y = Scan("", items) <num_scan_inputs = 1, body = b (float item) => (float[64] r) {{ {UNIFORM} }}>"""
    expected = [[draw_uniform(entry, index) for index in range(3)] for entry in range(2)]
    assert_array_equal(run_session(create_session(nodes, backend, 8)), np.array(expected), strict=True)


def test_a_random_condition_ends_a_loop_without_a_trip_count(backend):
    nodes = f"""start = Constant<value = bool {{1}}>()
        y = Loop("", start) <body = b (int64 i, bool c) => (bool c2, float[64] r) {{
            {UNIFORM} index = Constant<value_int = 0>() first = Gather(r, index)
            limit = Constant<value_float = 0.9>() c2 = Less(first, limit) }}>"""
    last = next(index for index in range(1000) if draw_uniform(index)[0] >= 0.9)
    assert last > 1
    expected = np.array([draw_uniform(index) for index in range(last + 1)])
    assert_array_equal(run_session(create_session(nodes, backend)), expected, strict=True)
