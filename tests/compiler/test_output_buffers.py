"""Outputs that a Concat or Pad also consumes, and the verifier that checks every schedule."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrun
from tests.support.model_builder import ModelBuilder
from tests.support.ort_oracle import run_ort


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("view", [None, "Flatten", "Identity", "Transpose"])
@pytest.mark.parametrize("consumer", ["Concat", "Pad"])
def test_an_output_that_feeds_another_output_has_its_own_memory(consumer, view, threads):
    rng = np.random.default_rng(0)
    graph = ModelBuilder()
    x = graph.add_feed(rng.integers(-4, 5, (1, 8, 16, 16)).astype(np.float32))
    conv = graph.add_node("Conv", x, rng.integers(-4, 5, (16, 8, 1, 1)).astype(np.float32))
    if consumer == "Concat":
        joined = graph.add_node("Concat", conv, graph.add_node("Relu", conv), axis=1)
    else:
        joined = graph.add_node("Pad", conv, np.array([0, 1, 2, 0, 0, 3, 0, 1]))
    top = graph.add_node("TopK", joined, np.array([3]), outputs=2)
    model = graph.build_model(top, conv if view is None else graph.add_node(view, conv))
    session = qrun.Session(model, threads=threads)
    for height in (16, 9, 23):
        feeds = {x: rng.integers(-4, 5, (1, 8, height, 16)).astype(np.float32)}
        for actual, expected in zip(session.run(feeds).values(), run_ort(model, feeds), strict=True):
            assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("op_type", ["Concat", "Pad", "Reshape"])
def test_a_long_chain_of_copies_compiles(op_type):
    graph = ModelBuilder()
    x = np.arange(4, dtype=np.float32)
    last = graph.add_node("Neg", graph.add_feed(x))
    for index in range(1100):
        if op_type == "Concat":
            last = graph.add_node("Concat", last, np.zeros(1, np.float32), axis=0)
        elif op_type == "Pad":
            last = graph.add_node("Pad", last, np.array([0, 1]))
        else:
            last = graph.add_node("Reshape", last, np.array([4] if index % 2 else [2, 2]))
    expected = -x if op_type == "Reshape" else np.pad(-x, (0, 1100))
    assert_array_equal(qrun.Session(graph.build_model(last)).run(graph.feeds)[last], expected, strict=True)


def count_calls_to_plan_concat(input_count):
    import cProfile
    import pstats

    graph = ModelBuilder()
    x = graph.add_feed(np.ones(3, np.float32))
    parts = [graph.add_node("Add", x, np.float32(index)) for index in range(input_count)]
    joined = graph.add_node("Concat", *parts, axis=0)
    session = qrun.Session(graph.build_model(joined))
    with cProfile.Profile() as profile:
        actual = session.run(graph.feeds)[joined]
    assert_array_equal(actual, np.arange(1, input_count + 1, dtype=np.float32).repeat(3), strict=True)
    return pstats.Stats(profile).total_calls


def test_planning_a_concat_is_linear_in_its_input_count():
    count_calls_to_plan_concat(2)  # Compiles the native function.
    assert count_calls_to_plan_concat(400) < 4.4 * count_calls_to_plan_concat(100)
