"""`qrun profile` as a benchmark and a gate. A simulated clock replaces every measured time."""

import itertools
import json
import types

import numpy as np
import pytest
from onnx import helper

from qrun.analysis.profiling import timed_runs
from qrun.analysis.profiling.latency import estimate_median_interval
from qrun.analysis.verification import run
from qrun.runtime.step import StepTiming
from qrun.session import Session
from tests.support.cli_runner import get_cli_error, make_value_info, run_cli, save_model

NAMES = ("/layers.0/fc1/Neg", "/layers.0/fc2/Neg", "/layers.1/fc1/Neg", "/layers.1/fc2/Neg")
PROFILE = ("profile", "model.onnx", "--backend", "numpy", "--warmup", 0)
GATE = ("--baseline", "baseline.json", "--max-regression", 10)


class SimulatedMachine:
    """Uninstrumented runs take the times of `run_times_ms` in a cycle, and nodes those of `node_times_ms`."""

    def __init__(self):
        self.now_ns = 0
        self.cpu_share = 1.0
        self.configure([10])

    def configure(self, run_times_ms, node_times_ms=((1, 2, 3, 4),)):
        self.run_times_ms = itertools.cycle(run_times_ms)
        self.node_times_ms = itertools.cycle(node_times_ms)


@pytest.fixture(autouse=True)
def simulated_machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = [helper.make_node("Neg", [f"t{i}"], [f"t{i + 1}"], name) for i, name in enumerate(NAMES)]
    save_model("model.onnx", nodes, [make_value_info("t0", "float32", ["n"])], ["t4"])
    simulated_machine = SimulatedMachine()
    run_session = Session.run

    def run_simulated(session, feeds, outputs=None, *, timings=None, observer=None):
        if timings is not None:
            for node, time_ms in zip(
                session.prepared.nodes, next(simulated_machine.node_times_ms), strict=True
            ):
                timings.append(StepTiming((node,), "numpy", simulated_machine.now_ns, int(time_ms * 1e6)))
                simulated_machine.now_ns += int(time_ms * 1e6)
        elif observer is None:
            simulated_machine.now_ns += int(next(simulated_machine.run_times_ms) * 1e6)
        return run_session(session, feeds, outputs, observer=observer)

    def get_cpu_time_ns():
        return int(simulated_machine.now_ns * simulated_machine.cpu_share)

    clock = types.SimpleNamespace(
        perf_counter_ns=lambda: simulated_machine.now_ns,
        process_time_ns=get_cpu_time_ns,
        thread_time_ns=get_cpu_time_ns,
    )
    monkeypatch.setattr(Session, "run", run_simulated)
    for module in (timed_runs, run):
        monkeypatch.setattr(module, "time", clock)
    return simulated_machine


def save_baseline(document):
    with open("baseline.json", "w") as file:
        json.dump(document, file)


def test_latency_statistics(simulated_machine):
    simulated_machine.configure(range(1, 102))
    document = run_cli(*PROFILE, "--repeats", 101, "--json").json
    latency = document["latency"]
    assert latency["samples_ms"] == list(range(1, 102)) and document["cpu"]
    assert latency["percentiles_ms"] == pytest.approx({"p50": 51, "p90": 91, "p95": 96, "p99": 100})
    assert (latency["runs_per_second"], latency["cpu_ms"]) == pytest.approx((1000 / 51, 51))
    assert latency["is_noisy"]


def test_duration_sets_the_number_of_runs():
    assert run_cli(*PROFILE, "--duration", 1, "--json").json["repeats"] == 50
    assert run_cli(*PROFILE, "--duration", 5, "--json").json["repeats"] == 300  # Only 200 are instrumented.


def test_a_busy_machine_is_reported(simulated_machine):
    assert "noisy" not in run_cli(*PROFILE).stdout
    simulated_machine.cpu_share = 0.6
    assert "other work had the CPU 40% of the time" in run_cli(*PROFILE).stdout


def test_repeated_layers_are_grouped_by_scope():
    scopes = run_cli(*PROFILE, "--json").json["scopes"]
    rows = [(scope["scope"], scope["instances"], scope["time_ms"]) for scope in scopes]
    assert rows == [("/layers.*/fc2", 2, 6), ("/layers.*/fc1", 2, 4)]


@pytest.mark.parametrize(
    ("run_times_ms", "status", "is_noisy"),
    [
        ([10], 0, False),
        ([10.9], 0, False),
        ([11.1], 1, False),
        ([5], 0, False),
        ([400], 1, False),
        ([10, 14], 0, True),
        ([20] * 20 + [10] * 1000, 0, False),
    ],
)
def test_the_gate(simulated_machine, run_times_ms, status, is_noisy):
    save_baseline(run_cli(*PROFILE, "--json").json)
    simulated_machine.configure(run_times_ms)
    result = run_cli(*PROFILE, *GATE)
    assert (result.status, "too noisy to judge the median" in result.stdout) == (status, is_noisy)
    assert ("FAILED" if status else "PASSED") in result.stdout


@pytest.mark.parametrize(("run_time_ms", "status"), [(20, 0), (24, 1)])
def test_the_gate_uses_cpu_time_on_a_shared_cpu(simulated_machine, run_time_ms, status):
    save_baseline(run_cli(*PROFILE, "--json").json)
    simulated_machine.configure([run_time_ms])
    simulated_machine.cpu_share = 0.5
    result = run_cli(*PROFILE, *GATE)
    assert result.status == status and "too noisy to judge the median" in result.stdout


def test_nodes_are_compared_with_a_baseline_that_has_no_samples(simulated_machine):
    document = run_cli(*PROFILE, "--json").json
    del document["latency"], document["cpu"]
    document["nodes"][0]["name"] = "old name"
    save_baseline(document | {"backend": "native"})
    simulated_machine.configure([15], [(1, 7, 3, 4)])
    result = run_cli(*PROFILE, "--baseline", "baseline.json", "--json")
    comparison = result.json["baseline"]
    assert (result.status, comparison["passed"], comparison["change_percent"]) == (0, None, 50)
    changes = [(node["name"], node["change_ms"]) for node in comparison["nodes"]]
    assert changes[:3] == [(NAMES[1], 5), ("old name", -1), (NAMES[0], 1)]
    assert comparison["differences"] == ["backend numpy (baseline: native)"]


def test_invalid_gates():
    assert "Add --baseline" in get_cli_error(*PROFILE, "--max-regression", 5)
    assert "both set" in get_cli_error(*PROFILE, "--repeats", 5, "--duration", 1)
    assert "baseline.json" in get_cli_error(*PROFILE, *GATE)
    document = run_cli(*PROFILE, "--json").json
    save_baseline(document)
    assert "input shapes" in get_cli_error(*PROFILE, *GATE, "--dim", "n=5")
    assert "overwrite an input" in get_cli_error(*PROFILE, *GATE, "--html", "baseline.json")
    for invalid in ([], {"error": "text"}, document | {"time_ms": 0}, document | {"nodes": 3}):
        save_baseline(invalid)
        assert "not a profile" in get_cli_error(*PROFILE, *GATE)


def test_timings_rank_steps_by_their_median(simulated_machine):
    simulated_machine.configure([10], [(50, 2, 3, 4), (1, 50, 3, 4), (1, 2, 3, 4), (1, 2, 50, 4)])
    steps = run_cli("model.onnx", "--random", "--backend", "numpy", "--timings", "--json").json["timings"][
        "steps"
    ]
    assert [step["elapsed_ms"] for step in steps] == [1, 2, 3, 4]


def test_the_median_interval_has_its_stated_coverage():
    samples = np.random.default_rng(0).lognormal(size=(2000, 20))  # The true median is 1.
    intervals = [np.median(row) * np.array(estimate_median_interval(row.tolist())) for row in samples]
    assert 0.94 < np.mean([low <= 1 <= high for low, high in intervals]) < 0.98
