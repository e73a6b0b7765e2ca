"""Dropped results and sessions release their memory at once, without the cycle collector."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import qrun
from tests.support.model_builder import ModelBuilder, make_single_node_model

MIB = 1 << 20


@pytest.fixture
def get_traced_bytes():
    gc.collect()
    gc.disable()
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    gc.enable()


def test_dropped_results_are_pooled_up_to_a_limit_and_freed_with_their_session(get_traced_bytes):
    model, feeds = make_single_node_model("Neg", [np.ones(MIB, np.float32)])
    qrun.Session(model).run(feeds)
    baseline = get_traced_bytes()
    session = qrun.Session(model)
    results = [session.run(feeds) for _ in range(50)]
    assert get_traced_bytes() - baseline > 199 * MIB
    last_result = results.pop()
    del results
    assert get_traced_bytes() - baseline < 70 * MIB
    del session, last_result
    assert get_traced_bytes() - baseline < MIB


def test_a_dropped_session_frees_its_weights_and_inputs(get_traced_bytes, backend):
    graph = ModelBuilder()
    x = graph.add_feed(np.ones((1, 2048), np.uint8))
    weights = np.random.default_rng(0).integers(-128, 128, (2048, 2048), np.int8)
    product = graph.add_node("MatMulInteger", x, weights, np.uint8(3), np.ones(2048, np.int8))
    top_values = graph.add_node("TopK", graph.add_node("Cast", product, to=1), [2], outputs=2)
    model = graph.build_model(graph.add_node("Neg", top_values))

    def run_new_session():
        session = qrun.Session(model, backend=backend)
        for row_count in (2, 3, 4):
            value = np.ones((row_count, 2048), np.uint8)
            session.run({x: value})
            reference = weakref.ref(value)
            del value
            assert reference() is None

    run_new_session()
    baseline = get_traced_bytes()
    run_new_session()
    assert get_traced_bytes() - baseline < MIB
