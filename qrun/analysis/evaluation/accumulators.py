"""Combine the scores of consecutive samples into one model's figures."""

import array
import decimal
import math
from dataclasses import replace

import numpy as np

from qrun.analysis.evaluation.model_set import LoadedModel
from qrun.analysis.evaluation.neighbors import NeighborAgreement
from qrun.analysis.evaluation.results import FlippedSample, ModelEvaluation
from qrun.analysis.evaluation.scoring import ModelScore, SampleScore
from qrun.analysis.quality.embeddings import compute_row_cosines
from qrun.analysis.quality.logits import NO_CLASS
from qrun.analysis.quality.task import TaskName
from qrun.errors import InputError

_NORMAL_QUANTILE = 1.959963984540054  # For a two-sided confidence level of 95%.


class Accumulator:
    """Accumulates the scores of the model at `model_index`, against those at index 0 if `is_compared`."""

    def __init__(self, model: LoadedModel, model_index: int, is_compared: bool) -> None:
        self._model = model
        self._model_index = model_index
        self._is_compared = is_compared
        self._latencies_ms = array.array("f")
        self._non_finite_count = 0
        self.sample_count = 0
        self.token_count = 0

    def add_sample(self, sample: SampleScore) -> None:
        score = sample.models[self._model_index]
        if score.latency_ms is not None:
            self._latencies_ms.append(score.latency_ms)
        self._non_finite_count += not score.is_finite
        self._add_score(score, sample.models[0], sample)
        self.sample_count += 1
        self.token_count += score.token_count

    def build_result(self) -> ModelEvaluation:
        return ModelEvaluation(
            model=self._model.name,
            size_bytes=self._model.size_bytes,
            latency_ms=round(float(np.median(self._latencies_ms)), 4),
            non_finite_count=self._non_finite_count,
        )

    def _add_score(self, score: ModelScore, reference: ModelScore, sample: SampleScore) -> None:
        raise NotImplementedError


class _ClassificationAccumulator(Accumulator):
    def __init__(self, model: LoadedModel, model_index: int, is_compared: bool) -> None:
        super().__init__(model, model_index, is_compared)
        self._correct_count: int | None = None
        self._top_k_count: int | None = None
        self._flipped_samples: list[FlippedSample] = []

    def _add_score(self, score: ModelScore, reference: ModelScore, sample: SampleScore) -> None:
        if sample.target is not None:
            self._correct_count = (self._correct_count or 0) + (score.prediction == sample.target)
        if score.is_top_k_hit is not None:
            self._top_k_count = (self._top_k_count or 0) + score.is_top_k_hit
        if self._is_compared and score.prediction != reference.prediction:
            prediction = None if score.prediction == NO_CLASS else score.prediction
            self._flipped_samples.append(
                FlippedSample(
                    self.sample_count,
                    sample.name,
                    sample.text,
                    sample.target,
                    reference.prediction,
                    prediction,
                )
            )

    def build_result(self) -> ModelEvaluation:
        count = self.sample_count
        flipped = self._flipped_samples
        result = replace(
            super().build_result(),
            accuracy=None if self._correct_count is None else self._correct_count / count,
            top5_accuracy=None if self._top_k_count is None else self._top_k_count / count,
        )
        if not self._is_compared:
            return result
        result = replace(result, top1_agreement=(count - len(flipped)) / count, flipped_samples=flipped)
        if self._correct_count is None:
            return replace(result, quality_drop=len(flipped) / count)
        lost_count = sum(sample.reference_prediction == sample.target for sample in flipped)
        gained_count = sum(sample.prediction == sample.target for sample in flipped)
        return replace(
            result,
            accuracy_difference=(gained_count - lost_count) / count,
            accuracy_difference_interval=compute_difference_interval(gained_count, lost_count, count),
            lost_count=lost_count,
            gained_count=gained_count,
            quality_drop=(lost_count - gained_count) / count,
        )


def compute_difference_interval(gained_count: int, lost_count: int, sample_count: int) -> tuple[float, float]:
    """Return a 95% confidence interval for the difference of two accuracies on the same samples.

    This is the Wald interval for paired proportions with one extra sample in each discordant cell, which
    keeps its coverage when few or no samples differ.
    """
    total = sample_count + 2
    gained = (gained_count + 1) / total
    lost = (lost_count + 1) / total
    center = gained - lost
    margin = _NORMAL_QUANTILE * math.sqrt((gained + lost - center * center) / total)
    return max(-1.0, center - margin), min(1.0, center + margin)


class _LanguageModelAccumulator(Accumulator):
    def __init__(self, model: LoadedModel, model_index: int, is_compared: bool) -> None:
        super().__init__(model, model_index, is_compared)
        self._loss_sum = 0.0
        self._reference_loss_sum = 0.0
        self._divergence_sum = 0.0
        self._agreeing_count = 0

    def _add_score(self, score: ModelScore, reference: ModelScore, sample: SampleScore) -> None:
        self._loss_sum += score.negative_log_likelihood
        self._reference_loss_sum += reference.negative_log_likelihood
        self._divergence_sum += score.kl_divergence
        self._agreeing_count += score.agreeing_token_count

    def build_result(self) -> ModelEvaluation:
        count = self.token_count
        if not count:
            raise InputError("no sample has 2 tokens, so nothing is predicted.", "Pass longer sequences.")
        result = replace(super().build_result(), perplexity=_compute_exp(self._loss_sum / count))
        if not self._is_compared:
            return result
        return replace(
            result,
            kl_divergence=self._divergence_sum / count,
            top1_agreement=self._agreeing_count / count,
            quality_drop=_compute_exp((self._loss_sum - self._reference_loss_sum) / count) - 1,
        )


def _compute_exp(x: float) -> float:
    """Return exp(x) with the same bits on every platform, and infinity on overflow."""
    return float(decimal.Context(prec=28, traps=[]).exp(decimal.Decimal(x)))


class _EmbeddingAccumulator(Accumulator):
    def __init__(self, model: LoadedModel, model_index: int, is_compared: bool) -> None:
        super().__init__(model, model_index, is_compared)
        self._cosine_sum = 0.0
        self._min_cosine = math.inf
        self._min_cosine_index = 0
        self._neighbors = NeighborAgreement()

    def _add_score(self, score: ModelScore, reference: ModelScore, sample: SampleScore) -> None:
        if not self._is_compared or score.embedding is None or reference.embedding is None:
            return
        cosine = float(compute_row_cosines(score.embedding, reference.embedding))
        self._cosine_sum += cosine
        if not math.isnan(self._min_cosine) and not cosine >= self._min_cosine:
            self._min_cosine = cosine
            self._min_cosine_index = self.sample_count
        self._neighbors.add_pair(score.embedding, reference.embedding)

    def build_result(self) -> ModelEvaluation:
        if not self._is_compared:
            return super().build_result()
        mean_cosine = self._cosine_sum / self.sample_count
        return replace(
            super().build_result(),
            mean_cosine=mean_cosine,
            min_cosine=self._min_cosine,
            min_cosine_index=self._min_cosine_index,
            neighbor_agreement=math.nan if self._non_finite_count else self._neighbors.compute_agreement(),
            quality_drop=1 - mean_cosine,
        )


ACCUMULATOR_BY_TASK: dict[TaskName, type[Accumulator]] = {
    "classification": _ClassificationAccumulator,
    "language-model": _LanguageModelAccumulator,
    "embedding": _EmbeddingAccumulator,
}
