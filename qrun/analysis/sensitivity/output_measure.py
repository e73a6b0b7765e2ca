"""Measure the output error that matters for a model's task."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qrun.analysis.metrics import compute_cosine_similarity, compute_sqnr_db
from qrun.analysis.quality.logits import SoftmaxCache, compute_kl_divergence, find_top_classes
from qrun.analysis.quality.positions import find_valid_positions, select_valid_positions
from qrun.analysis.sensitivity.error_metrics import NoiseAccumulator, compute_energy
from qrun.analysis.sensitivity.output_parts import OutputParts
from qrun.analysis.sensitivity.results import Metric, OutputQuality, PartQuality
from qrun.graph.dtypes import is_float
from qrun.graph.ir import Value
from qrun.numerics.tensor_like import Array

_SCORE_KEYWORDS = ("logit", "prob", "score")


@dataclass(frozen=True)
class OutputMeasure:
    """Defines the error of a quantized model against its float model.

    `tensors` maps the quantized model's measured tensors to the float model's. With the `metric`
    "kl_divergence", it holds only a language model's logits. `parts` lists, by the float model's names, the
    tensors that are measured part by part. Padded positions never count.

    If `tensors` precede the outputs, `later_measures` has the measure of the outputs for each quantizer that
    does not affect `tensors`, by its source tensor. `thread_count` threads measure large tensors.
    """

    tensors: Mapping[str, str]
    metric: Metric = "sqnr"
    parts: Mapping[str, OutputParts] = field(default_factory=dict)
    later_measures: Mapping[str, OutputMeasure] = field(default_factory=dict)
    thread_count: int = 1

    def rename_tensors(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """Return the measured tensors among the quantized model's `values`, by the float model's names."""
        return {reference_name: values[name] for name, reference_name in self.tensors.items()}

    def create_accumulator(self, reference_cache: SoftmaxCache | None = None) -> OutputNoiseAccumulator:
        return OutputNoiseAccumulator(self, reference_cache)


class OutputNoiseAccumulator:
    """The error under `measure`, accumulated over batches.

    Outputs that are not float are labels. They count only if no output is float. Accumulators that all
    receive the same single batch of expected values may share a `reference_cache`.
    """

    def __init__(self, measure: OutputMeasure, reference_cache: SoftmaxCache | None = None) -> None:
        self.measure = measure
        self._reference_cache = reference_cache
        self.output_noise: dict[str, list[NoiseAccumulator]] = {}
        """The noise of each part of each output. Most outputs are one part."""
        self._label_names: set[str] = set()
        self._divergence_sum = 0.0
        self._position_count = 0

    def add_batch(
        self, actual: Mapping[str, Any], expected: Mapping[str, Value], feeds: Mapping[str, object]
    ) -> None:
        """Accumulate the error of each real-valued measured tensor. All names are the float model's."""
        valid_positions = find_valid_positions(feeds)
        for name in dict.fromkeys(self.measure.tensors.values()):
            value = expected[name]
            if isinstance(value, np.ndarray) and value.dtype.kind not in "Oc":
                if not is_float(value.dtype):
                    self._label_names.add(name)
                self._add_output(name, actual[name], value, valid_positions)

    def add_fraction(self, other: OutputNoiseAccumulator, fraction: float) -> None:
        """Accumulate the batches of `other`, which has the same measure, with `fraction` of their error."""
        self._label_names |= other._label_names
        self._divergence_sum += fraction * other._divergence_sum
        self._position_count += other._position_count
        for name, parts in other.output_noise.items():
            accumulators = self.output_noise.setdefault(name, [NoiseAccumulator() for _ in parts])
            for accumulator, part in zip(accumulators, parts, strict=True):
                accumulator.add_fraction(part, fraction)

    def _add_output(self, name: str, actual: Array, expected: Array, valid_positions: Array | None) -> None:
        parts = self.measure.parts.get(name)
        pairs = zip(*(parts.split_tensor(x) if parts else [x] for x in (actual, expected)), strict=True)
        accumulators = self.output_noise.setdefault(
            name, [NoiseAccumulator() for _ in (parts.ranges if parts else [name])]
        )
        for accumulator, pair in zip(accumulators, pairs, strict=True):
            valid_actual, valid_expected = (select_valid_positions(x, valid_positions) for x in pair)
            accumulator.add_batch(valid_actual, valid_expected, thread_count=self.measure.thread_count)
            if self.measure.metric == "kl_divergence":
                self._add_divergence(valid_actual, valid_expected)

    def _add_divergence(self, logits: Array, reference: Array) -> None:
        divergence = math.nan
        if logits.shape == reference.shape:
            values = compute_kl_divergence(
                logits, reference, self.measure.thread_count, self._reference_cache
            )
            divergence = math.fsum(values.flat)
        self._divergence_sum += math.inf if math.isnan(divergence) else divergence
        self._position_count += math.prod(reference.shape[:-1])

    @property
    def kl_divergence(self) -> float | None:
        """The mean KL divergence per position in nats, or None if that is not the metric."""
        is_measured = self.measure.metric == "kl_divergence"
        return self._divergence_sum / max(self._position_count, 1) if is_measured else None

    @property
    def noise_ratio(self) -> float:
        """The error to minimize: `kl_divergence`, or else the mean noise-to-signal ratio of the outputs.

        Small errors of independent quantizers add up in it.
        """
        return self._compute_mean_ratio() if self.kl_divergence is None else self.kl_divergence

    @property
    def score_db(self) -> float:
        """`noise_ratio` in decibels, with higher values for smaller errors. Without KL it is `sqnr_db`."""
        return compute_sqnr_db(1.0, self.noise_ratio)

    @property
    def sqnr_db(self) -> float:
        """The SQNR, with equal weight for each output, and for each part within an output."""
        return compute_sqnr_db(1.0, self._compute_mean_ratio())

    def _compute_mean_ratio(self) -> float:
        names = [name for name in self.output_noise if name not in self._label_names] or self.output_noise
        ratios = [
            sum(part.noise_ratio for part in self.output_noise[name]) / len(self.output_noise[name])
            for name in names
        ]
        return sum(ratios) / max(len(ratios), 1)


@dataclass
class _OutputSums:
    noise: NoiseAccumulator = field(default_factory=NoiseAccumulator)
    dot_product: float = 0.0
    actual_energy: float = 0.0
    max_error: float = 0.0
    match_count: int = 0
    prediction_count: int = 0
    nonzero_part_indices: set[int] = field(default_factory=set)


class OutputQualityAccumulator(OutputNoiseAccumulator):
    """Also accumulates each output's cosine similarity, largest absolute error and top-1 agreement."""

    def __init__(self, measure: OutputMeasure) -> None:
        super().__init__(measure)
        self._sums: dict[str, _OutputSums] = {}

    def _add_output(self, name: str, actual: Array, expected: Array, valid_positions: Array | None) -> None:
        super()._add_output(name, actual, expected, valid_positions)
        sums = self._sums.setdefault(name, _OutputSums())
        parts = self.measure.parts.get(name)
        if parts:
            sums.nonzero_part_indices.update(
                index for index, part in enumerate(parts.split_tensor(actual)) if part.any()
            )
        a, b = sums.noise.add_batch(*(select_valid_positions(x, valid_positions) for x in (actual, expected)))
        error = float(np.abs(a - b).max(initial=0))
        sums.max_error = max(sums.max_error, math.inf if math.isnan(error) else error)
        sums.dot_product += float(np.sum(np.multiply(a, b, dtype=np.float64)))
        sums.actual_energy += compute_energy(a)
        if not is_float(expected.dtype):
            matches = np.asarray(a == b)
        elif not parts and b.size > 1 and self._holds_class_scores(name, expected.shape):
            matches = np.asarray(find_top_classes(a.squeeze()) == find_top_classes(b.squeeze()))
        else:
            return
        sums.match_count += int(np.sum(matches))
        sums.prediction_count += matches.size

    def _holds_class_scores(self, name: str, shape: tuple[int, ...]) -> bool:
        """Return whether the output `name` has one axis of classes. At rank 3 they are per token."""
        if len(shape) > 2 and math.prod(shape[2:]) == 1:
            shape = shape[:2]
        is_named = self.measure.metric == "kl_divergence" or any(
            keyword in name.lower() for keyword in _SCORE_KEYWORDS
        )
        return (len(shape) in (1, 2) or (len(shape) == 3 and is_named)) and shape[-1] > 1

    def summarize_outputs(self) -> list[OutputQuality]:
        return [
            OutputQuality(
                name=name,
                sqnr_db=min(part.sqnr_db for part in self.output_noise[name]),
                cosine=compute_cosine_similarity(sums.dot_product, sums.noise.signal, sums.actual_energy),
                max_error=sums.max_error,
                top1_agreement=sums.match_count / sums.prediction_count if sums.prediction_count else None,
                parts=list(self._summarize_parts(name)),
            )
            for name, sums in self._sums.items()
        ]

    def _summarize_parts(self, name: str) -> Iterator[PartQuality]:
        if parts := self.measure.parts.get(name):
            for index, (noise, bounds) in enumerate(zip(self.output_noise[name], parts.ranges, strict=True)):
                is_zero = index not in self._sums[name].nonzero_part_indices
                yield PartQuality(parts.axis, *bounds, sqnr_db=noise.sqnr_db, all_zero=is_zero)
