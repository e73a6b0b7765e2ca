"""The arena planner keeps live buffers apart for every input size, and reuses the memory of dead ones."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from onnx import TensorProto
from onnx.helper import make_node, make_tensor_value_info

import qrun
from qrun.compiler.ir.layout import ARENA_PADDING_BYTES
from qrun.errors import KernelError
from qrun.runtime.native import arena
from qrun.runtime.native.arena import LiveRange, find_live_ranges, plan_memory
from tests.support.model_builder import make_model

MIB = 1 << 20
# A buffer has two steps that use it, and a size.
BUFFERS = st.tuples(st.integers(0, 9), st.integers(0, 9), st.integers(0, 9000))


@pytest.mark.parametrize("max_sharing_buffers", [3, 128])
@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.lists(BUFFERS, min_size=1, max_size=12))
def test_live_buffers_are_disjoint(max_sharing_buffers, descriptions):
    buffers = sorted((min(a, b), max(a, b), size) for a, b, size in descriptions)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arena, "_MAX_SHARING_BUFFERS", max_sharing_buffers)
        offsets, arena_bytes = plan_memory([LiveRange(*x[:2]) for x in buffers], [x[2] for x in buffers])
    extents = [(start, start + x[2], *x[:2]) for start, x in zip(offsets, buffers, strict=True)]
    assert all(start % 64 == 0 and stop + ARENA_PADDING_BYTES <= arena_bytes for start, stop, *_ in extents)
    for a, b in itertools.combinations(extents, 2):
        assert a[1] <= b[0] or b[1] <= a[0] or a[3] < b[2] or b[3] < a[2]


def test_a_chain_needs_two_buffers():
    live_ranges = list(find_live_ranges(list(itertools.pairwise(range(30)))).values())
    assert plan_memory(live_ranges, [MIB] * 30)[1] == 2 * MIB + ARENA_PADDING_BYTES


def test_a_long_lived_small_buffer_does_not_occupy_the_memory_of_a_large_one():
    """Each of 30 layers has a large temporary, and a small result that lives until the end."""
    live_ranges = [x for step in range(0, 60, 2) for x in (LiveRange(step, step), LiveRange(step + 1, 60))]
    assert (
        plan_memory(live_ranges, [144 * MIB, 8 * MIB] * 30)[1] <= (144 + 30 * 8) * MIB + ARENA_PADDING_BYTES
    )


def test_the_arena_follows_the_live_maximum_for_shapes_other_than_the_traced_one(monkeypatch):
    """One square tensor is live at a time. It is smaller than `x` for the traced lengths."""
    requests = []
    reserve_bytes = arena.Arena.reserve_bytes
    monkeypatch.setattr(
        arena.Arena, "reserve_bytes", lambda self, size: requests.append(size) or reserve_bytes(self, size)
    )
    nodes = []
    for layer in range(8):
        nodes += [
            make_node("Transpose", [f"x{layer}"], [f"t{layer}"]),
            make_node("MatMul", [f"x{layer}", f"t{layer}"], [f"square{layer}"]),
            make_node("MatMul", [f"square{layer}", f"x{layer}"], [f"x{layer + 1}"]),
        ]
    session = qrun.Session(make_model(nodes, {"x0": np.float32(0)}, {}, ["x8"]), threads=1)
    for length in (2, 3, 600, 40, 601):
        x = np.eye(length, 16, dtype=np.float32)
        assert_array_equal(session.run({"x0": x})["x8"], x)
    assert max(requests) < 1.5 * 601 * 601 * 4


def test_a_session_runs_small_inputs_after_it_ran_out_of_memory(monkeypatch):
    allocate_arena_memory = arena.allocate_arena_memory

    def allocate_within_limit(byte_count):
        if byte_count > 1 << 16:
            raise MemoryError
        return allocate_arena_memory(byte_count)

    monkeypatch.setattr(arena, "allocate_arena_memory", allocate_within_limit)
    nodes = [make_node("MatMul", ["x", "w"], ["hidden"]), make_node("MatMul", ["hidden", "w"], ["y"])]
    model = make_model(nodes, {}, {"w": np.ones((8, 8), np.float32)}, ["y"])
    model.graph.input.append(make_tensor_value_info("x", TensorProto.FLOAT, ["rows", 8]))
    session = qrun.Session(model, threads=1)
    for row_count in (20, 21, 22):
        y = session.run({"x": np.ones((row_count, 8), np.float32)})["y"]
        assert_array_equal(y, np.full((row_count, 8), 64))
        with pytest.raises(KernelError, match="out of memory"):
            session.run({"x": np.ones((20_000, 8), np.float32)})
