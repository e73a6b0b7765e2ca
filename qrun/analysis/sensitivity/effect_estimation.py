"""Estimate the small effects of a large model, and measure only the largest ones.

Measuring a quantizer runs the rest of the network. Instead, each quantizer runs only to the end of its
segment. The sum of a segment's errors runs on to the end of its group of segments, and the sum of the group's
errors from there to the outputs. Independent errors add up in energy, so the output noise is divided among
the segments, and then among their quantizers, in proportion to their errors at those two boundaries.
"""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from qrun.analysis.quality.positions import select_valid_positions
from qrun.analysis.sensitivity.error_metrics import compute_energy
from qrun.analysis.sensitivity.incremental_runner import Perturbation
from qrun.analysis.sensitivity.output_measure import OutputNoiseAccumulator
from qrun.analysis.sensitivity.qdq.quantizers import Quantizer
from qrun.graph.dtypes import is_float
from qrun.graph.ir import Value
from qrun.numerics.tensor_like import Array

type Effect = tuple[OutputNoiseAccumulator, float]
"""An output error on one batch, and the fraction of it that a quantizer causes."""

_MAX_EXHAUSTIVE_MACS = 2e11
"""Up to this product of a batch's multiply-accumulates and the quantizer count, no effect is estimated."""
_MIN_SIGNIFICANT_RATIO = 0.01
"""An effect 20 dB below the largest one is negligible."""
_MIN_REMAINING_FRACTION = 0.4
"""A group runs again once less of its noise remains, since the subtraction is then too imprecise."""
_MAX_CACHED_BYTES = 64 << 20
"""Perturbations up to this total size are kept, so that a measurement resumes at the segment's end."""


@dataclass(frozen=True)
class EstimationPolicy:
    """Measure up to `max_measured_count` of the largest effects, and at least `min_measured_count`."""

    min_measured_count: int
    max_measured_count: int

    def should_estimate(self, quantizer_count: int, mac_count: float) -> bool:
        """Return whether estimates save much time on a batch of `mac_count` multiply-accumulates."""
        is_expensive = mac_count * quantizer_count > _MAX_EXHAUSTIVE_MACS
        return is_expensive and quantizer_count > 2 * self.max_measured_count

    def select_significant(self, noise: Mapping[Quantizer, float]) -> list[Quantizer]:
        """Return the quantizers whose `noise` is not negligible, in descending order of it."""
        ranked = sorted(noise, key=noise.__getitem__, reverse=True)
        return [
            quantizer
            for index, quantizer in enumerate(ranked)
            if index < self.min_measured_count
            or noise[quantizer] >= _MIN_SIGNIFICANT_RATIO * noise[ranked[0]]
        ]


@dataclass
class _Subgroup:
    """The quantizers that end at one segment and are not measured yet."""

    weights: dict[Quantizer, float] = field(default_factory=dict)
    """The relative energy of each quantizer's error at the segment's end."""
    errors: dict[str, Array] = field(default_factory=dict)
    """The sum of those errors, for each tensor."""
    gain: float = 1.0
    """The factor from `weights` to relative energies at the group's boundary."""


@dataclass
class _Group:
    """The subgroups that run on to one boundary, by the index of the segment after each."""

    subgroups: dict[int, _Subgroup] = field(default_factory=dict)
    noise: OutputNoiseAccumulator | None = None
    """The output error of the latest run of all their errors."""
    remaining_fraction: float = 1.0
    """The fraction of `noise` that the quantizers measured since then do not explain."""

    def compute_weights(self) -> dict[Quantizer, float]:
        """Return the relative energy of each quantizer's error at the boundary."""
        return {
            quantizer: subgroup.gain * weight
            for subgroup in self.subgroups.values()
            for quantizer, weight in subgroup.weights.items()
        }


@dataclass(kw_only=True)
class EffectEstimator:
    """Finds the effects on one batch, whose unperturbed tensors are `baseline`.

    `boundaries` has the segment index at which each group ends, in ascending order up to the segment count.
    `perturb` runs a quantizer up to a segment index, `advance` runs a perturbation on to one, and `measure`
    runs it on to the outputs.
    """

    baseline: Mapping[str, Value]
    valid_positions: Array | None
    boundaries: Sequence[int]
    perturb: Callable[[Quantizer, int], Perturbation]
    advance: Callable[[Perturbation, int], Perturbation]
    measure: Callable[[Perturbation], OutputNoiseAccumulator]
    measured: dict[Quantizer, OutputNoiseAccumulator] = field(default_factory=dict)
    _groups: dict[int, _Group] = field(default_factory=dict)
    _positions: dict[Quantizer, int] = field(default_factory=dict)
    _cached_perturbations: dict[Quantizer, Perturbation] = field(default_factory=dict)
    _cached_byte_count: int = 0

    def add_quantizer(self, quantizer: Quantizer, position: int) -> None:
        """Run `quantizer` up to the segment `position`, and add it to the subgroup that ends there.

        If it changes only some of that subgroup's tensors, such as a branch but not the residual, its energy
        is not comparable with the others'. It then runs one segment further.
        """
        perturbation = self.perturb(quantizer, position)
        if position < self.boundaries[-1]:
            earlier_names = self._get_subgroup(position).errors.keys()
            if perturbation.tensors and perturbation.tensors.keys() < earlier_names:
                position += 1
                perturbation = self.advance(perturbation, position)
        errors = self._compute_errors(perturbation) if position < self.boundaries[-1] else None
        weight = math.nan if errors is None else self._compute_relative_energy(errors)
        if errors is None or not math.isfinite(weight):
            self.measured[quantizer] = self.measure(perturbation)
            return
        self._positions[quantizer] = position
        subgroup = self._get_subgroup(position)
        subgroup.weights[quantizer] = weight
        _add_errors(subgroup.errors, errors)
        self._cached_byte_count += sum(np.asarray(x).nbytes for x in perturbation.tensors.values())
        if self._cached_byte_count <= _MAX_CACHED_BYTES:
            self._cached_perturbations[quantizer] = perturbation

    def _get_group(self, position: int) -> _Group:
        boundary = self.boundaries[bisect.bisect_left(self.boundaries, position)]
        return self._groups.setdefault(boundary, _Group())

    def _get_subgroup(self, position: int) -> _Subgroup:
        return self._get_group(position).subgroups.setdefault(position, _Subgroup())

    def measure_largest_effects(
        self, policy: EstimationPolicy, earlier_noise: Mapping[Quantizer, float]
    ) -> None:
        """Measure quantizers until all that `policy` selects are measured.

        The noise of a quantizer is that on this batch plus `earlier_noise`, the sum over the earlier batches.
        """
        while True:
            estimates = self.estimate_effects()
            noise = {
                quantizer: earlier_noise[quantizer] + effect.noise_ratio * fraction
                for quantizer, (effect, fraction) in (self.get_measured_effects() | estimates).items()
            }
            selected = policy.select_significant(noise)[: policy.max_measured_count]
            if (quantizer := next((each for each in selected if each in estimates), None)) is None:
                return
            self._measure_quantizer(quantizer)

    def get_measured_effects(self) -> dict[Quantizer, Effect]:
        return {quantizer: (noise, 1.0) for quantizer, noise in self.measured.items()}

    def estimate_effects(self) -> dict[Quantizer, Effect]:
        """Return the effect of each quantizer that is not measured, as a fraction of its group's."""
        estimates: dict[Quantizer, Effect] = {}
        for boundary, group in self._groups.items():
            if not group.compute_weights():
                continue
            if group.noise is None:
                group.noise = self._measure_group(group, boundary)
                group.remaining_fraction = 1.0
            weights = group.compute_weights()
            if group.noise is None or not math.isfinite(group.noise.noise_ratio):
                for quantizer in weights:
                    self._measure_quantizer(quantizer)
            elif len(weights) == 1 and group.remaining_fraction == 1:
                self.measured[next(iter(weights))] = group.noise
                group.subgroups.clear()
            else:
                gain = group.remaining_fraction / (math.fsum(weights.values()) or 1.0)
                estimates |= {
                    quantizer: (group.noise, gain * weight) for quantizer, weight in weights.items()
                }
        return estimates

    def _measure_group(self, group: _Group, boundary: int) -> OutputNoiseAccumulator | None:
        """Set each subgroup's gain, and return the effect of all errors, or None if they cannot be added."""
        total_errors: dict[str, Array] = {}
        for position, subgroup in group.subgroups.items():
            if not subgroup.weights:
                continue
            errors: dict[str, Array] | None = subgroup.errors
            if position < boundary:
                errors = self._compute_errors(
                    self.advance(self._apply_errors(position, subgroup.errors), boundary)
                )
            energy = math.nan if errors is None else self._compute_relative_energy(errors)
            if errors is None or not math.isfinite(energy):
                return None
            subgroup.gain = energy / (math.fsum(subgroup.weights.values()) or 1.0)
            _add_errors(total_errors, errors)
        return self.measure(self._apply_errors(boundary, total_errors))

    def _measure_quantizer(self, quantizer: Quantizer) -> None:
        position = self._positions[quantizer]
        perturbation = self._cached_perturbations.pop(quantizer, None) or self.perturb(quantizer, position)
        self.measured[quantizer] = effect = self.measure(perturbation)
        subgroup = self._get_subgroup(position)
        del subgroup.weights[quantizer]
        for name, error in (self._compute_errors(perturbation) or {}).items():
            subgroup.errors[name] -= error
        group = self._get_group(position)
        if group.noise and group.noise.noise_ratio:
            group.remaining_fraction -= effect.noise_ratio / group.noise.noise_ratio
        if not group.remaining_fraction >= _MIN_REMAINING_FRACTION:
            group.noise = None

    def _apply_errors(self, position: int, errors: Mapping[str, Array]) -> Perturbation:
        """Return the perturbation before the segment `position` that adds `errors` to the baseline."""
        tensors: dict[str, Value] = {}
        for name, error in errors.items():
            expected = np.asarray(self.baseline[name])
            tensors[name] = np.asarray(expected + error).astype(expected.dtype, copy=False)
        return Perturbation(position, tensors)

    def _compute_errors(self, perturbation: Perturbation) -> dict[str, Array] | None:
        """Return the differences from the baseline, or None if more than float values changed."""
        errors = {}
        for name, actual in perturbation.tensors.items():
            expected = self.baseline[name]
            if not isinstance(actual, np.ndarray) or not isinstance(expected, np.ndarray):
                return None
            if is_float(expected.dtype) and actual.shape == expected.shape:
                errors[name] = np.subtract(
                    actual, expected, dtype=np.promote_types(expected.dtype, np.float32)
                )
            elif not np.array_equal(actual, expected):
                return None
        return errors

    def _compute_relative_energy(self, errors: Mapping[str, Array]) -> float:
        """Return the energy of `errors`. If they have tokens, each token's is relative to its own signal.

        A transformer normalizes each token, so the error of a token with large values has little effect.
        """
        pairs = [(error, np.asarray(self.baseline[name])) for name, error in errors.items()]
        if not pairs or any(x.ndim != 3 or x.shape[:2] != pairs[0][0].shape[:2] for x, _ in pairs):
            return math.fsum(compute_energy(error) for error, _ in pairs)
        noise, signal = (
            select_valid_positions(np.sum([np.square(x).sum(-1) for x in tensors], 0), self.valid_positions)
            for tensors in zip(*pairs, strict=True)
        )
        return float(np.sum(noise / np.where(signal > 0, signal, 1), dtype=np.float64))


def _add_errors(totals: dict[str, Array], errors: Mapping[str, Array]) -> None:
    for name, error in errors.items():
        totals[name] = totals.get(name, 0) + error
