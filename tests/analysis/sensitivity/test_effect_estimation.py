"""On an expensive batch, the largest effects are measured and the others are estimated."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest

import qrun
from qrun.analysis.sensitivity import effect_estimation
from qrun.analysis.sensitivity.incremental_runner import Perturbation
from tests.analysis.sensitivity.models import (
    FloatModelBuilder,
    make_feeds,
    measure_ort_sqnr,
    quantize_model,
    read_initializers,
    scale_initializer,
)

compare = functools.partial(qrun.compare, backend="numpy", top=4)


@pytest.fixture(autouse=True)
def make_every_batch_expensive(monkeypatch):
    monkeypatch.setattr(effect_estimation, "_MAX_EXHAUSTIVE_MACS", 0)


def make_residual_model():
    builder = FloatModelBuilder(["n", 4, 32])
    x = "x"
    for index in range(10):
        hidden = builder.add_node("Tanh", f"tanh{index}", builder.add_dense(f"up{index}", x, 32, 32))
        x = builder.add_node("Add", f"join{index}", x, builder.add_dense(f"down{index}", hidden, 32, 32))
        builder.constants[f"down{index}_w"] *= np.float32(builder.rng.uniform(0.2, 1))
    return builder.build_model(x, ["n", 4, 32])


def test_the_largest_effects_are_measured_and_the_estimates_are_close(backend):
    model = make_residual_model()
    quantized = quantize_model(model, "weight-only", bits=4, blocked_dequantize=True)
    feeds = make_feeds(model)
    findings = compare(model, quantized, feeds, backend=backend).quantizers
    stored, original = read_initializers(quantized), read_initializers(model)
    assert not any(finding.estimated for finding in findings[:4])
    assert any(finding.estimated for finding in findings)
    for finding in findings:
        name = finding.float_tensor
        rounded = stored[f"{name}_quantized"].astype(np.float32) * stored[f"{name}_scale"].repeat(16, 0)
        expected_db = measure_ort_sqnr(model, scale_initializer(model, name, rounded / original[name]), feeds)
        assert finding.effect_db == pytest.approx(expected_db, abs=2 if finding.estimated else 0.01)
    assert not any(finding.estimated for finding in compare(model, quantized, feeds, top=None).quantizers)


@pytest.mark.parametrize("factor", [1 / 8, 30, np.nan])
def test_a_corrupted_scale_ranks_first_and_does_not_inflate_its_group(factor):
    model = make_residual_model()
    quantized = scale_initializer(quantize_model(model, "dynamic"), "down3_w_scale", factor)
    first, *others = compare(model, quantized, make_feeds(model)).quantizers
    assert (first.name, first.estimated) == ("down3", False)
    assert min(finding.effect_db for finding in others) > 35


def test_a_negligible_quantizer_is_measured_again_when_a_later_batch_is_clipped():
    model = make_residual_model()
    feeds = make_feeds(model)
    quantized = quantize_model(model, "qdq", feeds, op_types_to_quantize=["MatMul"])
    quantized = scale_initializer(quantized, "down3_w_scale", 1.5)
    first_batch = compare(model, quantized, feeds).quantizers
    assert first_batch[0].name == "down3"
    assert next(f for f in first_batch if f.name == "x").share < 0.01
    samples = [feeds, feeds, {"x": feeds["x"] * 8}]
    actual, expected = (
        {f.tensor: f.effect_db for f in compare(model, quantized, samples, top=top).quantizers}
        for top in (4, None)
    )
    assert actual["x"] == pytest.approx(expected["x"], abs=2)
    assert list(actual)[:2] == list(expected)[:2]


def test_a_quantizer_that_changes_only_a_branch_is_estimated_after_the_join():
    """The output is `residual + branch / 100`, so an error in the branch alone has almost no effect."""
    rng = np.random.default_rng(0)
    zeros = np.zeros(1000)
    errors = {
        "early": {"residual": rng.normal(0, 1, 1000), "branch": rng.normal(0, 1, 1000)},
        "late": {"branch": rng.normal(0, 3, 1000)},
    }

    def join_tensors(tensors):
        return tensors.get("joined", tensors.get("residual", zeros) + tensors.get("branch", zeros) / 100)

    estimator = effect_estimation.EffectEstimator(
        baseline=dict.fromkeys(("residual", "branch", "joined"), zeros),
        valid_positions=None,
        boundaries=[1, 2, 3],
        perturb=lambda name, stop: Perturbation(stop, errors[name]),
        advance=lambda perturbation, stop: Perturbation(stop, {"joined": join_tensors(perturbation.tensors)}),
        measure=lambda perturbation: SimpleNamespace(noise_ratio=join_tensors(perturbation.tensors).var()),
    )
    for name in errors:
        estimator.add_quantizer(name, 1)
    effects = estimator.estimate_effects() | estimator.get_measured_effects()
    actual = {name: noise.noise_ratio * fraction for name, (noise, fraction) in effects.items()}
    assert actual == pytest.approx({"early": 1, "late": 0.03**2}, rel=0.2)
