"""Reduce the outputs of all models on one sample to a few numbers. Workers run this part."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qrun.analysis.evaluation.model_runner import ModelOutput, ModelRunner
from qrun.analysis.inputs.samples import Sample
from qrun.analysis.quality.logits import compute_top_k_hits, find_top_classes, score_logits
from qrun.analysis.quality.task import TaskName
from qrun.errors import InputError, ModelError
from qrun.float_environment import use_default_float_environment
from qrun.numerics.tensor_like import Array

TOP_K = 5


@dataclass(frozen=True, kw_only=True)
class ModelScore:
    """One model's result on one sample. For a language model, the sums are over `token_count` tokens."""

    latency_ms: float | None
    is_finite: bool
    prediction: int = 0
    is_top_k_hit: bool | None = None
    token_count: int = 0
    negative_log_likelihood: float = 0.0
    kl_divergence: float = 0.0
    agreeing_token_count: int = 0
    embedding: Array | None = None


@dataclass(frozen=True)
class SampleScore:
    """`models` is in the order of `ModelSet.models`."""

    name: str
    text: str | None
    target: int | None
    models: Sequence[ModelScore]


@dataclass(frozen=True)
class Scorer:
    """Scores samples with each of `runners`, the first of which is the reference if `has_reference`."""

    task_name: TaskName
    runners: Sequence[ModelRunner]
    has_reference: bool

    @use_default_float_environment
    def score_samples(self, samples: Sequence[tuple[Sample, int | None]]) -> list[SampleScore]:
        """Return the scores of each pair of a sample and its target."""
        outputs = [runner.run_samples(sample for sample, _ in samples) for runner in self.runners]
        return [self._score_sample(sample, target, outputs) for sample, target in samples]

    def _score_sample(
        self, sample: Sample, target: int | None, outputs: Sequence[Iterator[ModelOutput]]
    ) -> SampleScore:
        """Score the next item of each runner's `outputs`."""
        reference = None
        scores = []
        for index, runner in enumerate(self.runners):
            output = next(outputs[index])
            if reference and output.values.shape != reference.values.shape:
                raise ModelError(
                    f"on {sample.name}, {runner.name} gives values of shape {list(output.values.shape)}, "
                    f"but the reference gives {list(reference.values.shape)}.",
                    "Pass variants of one model, or name a common output with --output.",
                )
            scores.append(self._score_output(output, reference, sample, target))
            if self.has_reference and not index:
                reference = output
                if not scores[0].is_finite:
                    raise ModelError(
                        f"the reference {runner.name} gives NaN or infinite values on {sample.name}.",
                        "Check the sample with `qrun run`, which names the first node that produces them.",
                    )
        return SampleScore(sample.name, sample.tokens.text if sample.tokens else None, target, scores)

    def _score_output(
        self, output: ModelOutput, reference: ModelOutput | None, sample: Sample, target: int | None
    ) -> ModelScore:
        values = output.values
        if self.task_name == "embedding":
            is_finite = bool(np.isfinite(values).all())
            return ModelScore(latency_ms=output.latency_ms, is_finite=is_finite, embedding=values)
        if self.task_name == "language-model":
            return _score_tokens(output, reference)
        if not values.ndim:  # The model outputs a class index.
            return ModelScore(latency_ms=output.latency_ms, is_finite=True, prediction=int(values))
        score = ModelScore(
            latency_ms=output.latency_ms,
            is_finite=bool(np.isfinite(values.max())),  # A score of -inf only excludes its class.
            prediction=int(find_top_classes(values)),
        )
        if target is not None and target >= len(values):
            raise InputError(
                f"the target of {sample.name} is {target}, but the model has {len(values)} classes.",
                "Number the classes from 0.",
            )
        if target is None or len(values) <= TOP_K:
            return score
        return replace(score, is_top_k_hit=bool(compute_top_k_hits(values, np.array(target), TOP_K)))


def _score_tokens(output: ModelOutput, reference: ModelOutput | None) -> ModelScore:
    scores = score_logits(output.values, reference.values if reference else None, output.next_tokens)
    assert scores.negative_log_likelihood is not None
    score = ModelScore(
        latency_ms=output.latency_ms,
        is_finite=bool(np.isfinite(scores.negative_log_likelihood).all()),
        token_count=len(output.values),
        negative_log_likelihood=float(scores.negative_log_likelihood.sum()),
    )
    if reference is None or scores.kl_divergence is None:
        return score
    agreements = find_top_classes(output.values) == find_top_classes(reference.values)
    return replace(
        score, kl_divergence=float(scores.kl_divergence.sum()), agreeing_token_count=int(agreements.sum())
    )
