"""`locate` ranks mismatches, separates noise from faults, and reports the end-to-end error."""

import numpy as np
import onnx
import pytest

import qrun
from tests.support.cli_runner import run_cli
from tests.support.model_builder import ModelBuilder

X = np.arange(20, 220, dtype=np.uint8)


def build_chain(length):
    """Return a builder with a chain of uint8 Identity nodes, and their names."""
    builder = ModelBuilder()
    names = [builder.add_feed(X)]
    for _ in range(length):
        names.append(builder.add_node("Identity", names[-1]))
    return builder, names[1:]


def test_a_fault_after_many_noisy_tensors_comes_first(tmp_path, monkeypatch):
    builder, names = build_chain(13)
    dump = {}
    value = X
    for index, name in enumerate(names):
        value = dump[name] = value.copy()
        value[index] += {7: 3, 9: 90}.get(index, 1)
    monkeypatch.chdir(tmp_path)
    onnx.save(builder.build_model(names[-1]), "model.onnx")
    np.save("x.npy", X)
    np.savez("dump.npz", **dump)
    command = ("locate", "model.onnx", "--inputs", "x.npy", "--dump", "dump.npz")
    document = run_cli(*command, "--json").json
    assert [each["node"] for each in document["departures"] if not each["is_noise"]] == [names[7], names[9]]
    assert document["node"] == names[7]
    expected_db = 10 * np.log10(np.sum(X.astype(float) ** 2) / (11 + 3**2 + 90**2))
    assert document["end_to_end"][0]["sqnr_db"] == pytest.approx(expected_db)
    *_, largest, smaller, noise = run_cli(*command).stdout.splitlines()
    assert names[9] in largest and names[7] in smaller and "11 values in 11 tensors" in noise


def test_only_downstream_tensors_inherit_an_error():
    builder, (first, second, third) = build_chain(3)
    branch = builder.add_node("Identity", "x0")
    after_branch = builder.add_node("Identity", branch)
    dump = {first: X + 1, second: X + 2, third: X + 3, branch: X + 9, after_branch: X + 9}
    result = qrun.locate(builder.build_model(third, after_branch), builder.feeds, dump, steps=1)
    assert ([each.node for each in result.departures], result.inherited) == ([branch], 1)


def test_tolerated_errors_that_grow_beyond_the_tolerance_fail():
    builder, names = build_chain(30)
    dump = {name: X + max(0, index - 3) for index, name in enumerate(names)}
    result = qrun.locate(builder.build_model(names[-1]), builder.feeds, dump, steps=1)
    assert not result.agrees and not result.departures
    (output,) = result.end_to_end
    assert (output.differing, output.max_error) == (200, 26)
    assert (result.error_growth[0].node, result.error_growth[0].max_error) == (names[4], 1)
    assert result.error_growth[1].max_error in (10, 11)
