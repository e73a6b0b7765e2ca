"""Mutated models either run or raise QrunError, with the same result on both backends."""

import pytest

from tests.support.model_fuzzer import load_seed_models, make_mutant, run_mutant


@pytest.fixture(autouse=True)
def limit_tensor_size(monkeypatch):
    monkeypatch.setenv("QRUN_MAX_TENSOR_BYTES", str(1 << 24))


def run_mutants(seeds, backend, path):
    results = {}
    for seed in seeds:
        data, feeds = make_mutant(seed, load_seed_models())
        path.write_bytes(data)
        results[seed] = run_mutant(path, feeds, backend)
    return results


def test_a_mutated_model_runs_or_is_rejected(tmp_path):
    results = list(run_mutants(range(1000), "numpy", tmp_path / "model.onnx").values())
    assert 200 < results.count(None) < 800, "20% to 80% of the mutants should be rejected"


def test_the_backends_agree_on_mutated_models(tmp_path):
    seeds = range(1000, 1050)
    path = tmp_path / "model.onnx"
    assert run_mutants(seeds, "native", path) == run_mutants(seeds, "numpy", path)
