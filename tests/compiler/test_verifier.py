"""The schedule verifier accepts exactly the valid uses of memory."""

import numpy as np
import pytest

import qrun
from qrun.compiler.ir.layout import Buffer, Layout
from qrun.compiler.scheduling.scheduler import Schedule
from qrun.compiler.scheduling.verifier import ScheduleError, Write, verify_memory_plan, verify_writes
from tests.support.model_builder import ModelBuilder


def make_output(shape=(4, 6), order=(1, 0)):
    return Layout.make_dense(Buffer("external", 4 * int(np.prod(shape))), shape, 4, order)


def test_writes_are_accepted_if_and_only_if_they_cover_each_element_once():
    rng = np.random.default_rng(0)
    outcomes = set()
    for _ in range(500):
        output = make_output((2, 4), tuple(rng.permutation(2).tolist()))
        write_counts = np.zeros((2, 4), int)
        writes = []
        for _ in range(rng.integers(1, 4)):
            start, step = rng.integers((0, 1), (3, 3)).tolist()
            columns = range(start, 4, step)[: rng.integers(1, 5)]
            write_counts[:, columns] += 1
            writes.append(Write(output.slice_axis(1, start, len(columns), step), 4))
        is_valid = bool((write_counts == 1).all())
        outcomes.add(is_valid)
        if is_valid:
            verify_writes(writes, [output])
        else:
            with pytest.raises(ScheduleError, match="exactly once"):
                verify_writes(writes, [output])
    assert outcomes == {False, True}


def test_outputs_must_not_share_or_partly_fill_a_buffer():
    output = make_output()
    with pytest.raises(ScheduleError, match="share"):
        verify_writes([Write(output, 4)], [output, output.slice_axis(0, 0, 2)])
    with pytest.raises(ScheduleError, match="not dense"):
        verify_writes([Write(output, 4)], [output.slice_axis(0, 0, 2)])
    with pytest.raises(ScheduleError, match="input or a constant"):
        verify_writes([Write(output, 4), Write(make_output(), 4)], [output])


@pytest.mark.parametrize(
    ("offset", "is_valid"), [(0, False), (63, False), (64, True), (65, False), (-64, False)]
)
def test_live_buffers_must_be_disjoint_and_inside_the_arena(offset, is_valid):
    first, second, third = (Buffer("arena", 64) for _ in range(3))
    arguments = ([[first], [second], [first, second], [third]], {first: 0, second: offset, third: 32}, 128)
    if is_valid:
        verify_memory_plan(*arguments)
    else:
        with pytest.raises(ScheduleError, match="step 1"):
            verify_memory_plan(*arguments)


def test_a_session_does_not_run_an_invalid_schedule(monkeypatch):
    graph = ModelBuilder()
    padded = graph.add_node("Pad", graph.add_feed(np.ones(8, np.float32)), np.array([1, 2]))
    monkeypatch.setattr(Schedule, "_fill_borders", lambda *arguments: None)
    with pytest.raises(ScheduleError):
        qrun.Session(graph.build_model(padded)).run(graph.feeds)
