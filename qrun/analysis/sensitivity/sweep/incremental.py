"""Sweep a graph without quantized subgraphs, reusing the tensors that a quantizer does not affect."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qrun.analysis.quality.logits import SoftmaxCache
from qrun.analysis.quality.parallel import map_in_threads
from qrun.analysis.sensitivity.alignment.model_pair import AlignedModels
from qrun.analysis.sensitivity.effect_estimation import Effect, EffectEstimator, EstimationPolicy
from qrun.analysis.sensitivity.incremental_runner import IncrementalRunner, Override, Perturbation
from qrun.analysis.sensitivity.model_io import Feeds
from qrun.analysis.sensitivity.output_measure import OutputMeasure, OutputNoiseAccumulator
from qrun.analysis.sensitivity.qdq.quantizers import Quantizer
from qrun.analysis.sensitivity.sweep.base import Sweep
from qrun.graph.editor import prune_nodes
from qrun.graph.ir import Value, ValueInfo
from qrun.passes.quantized_layer import LAYER_OPS
from qrun.runtime.plan import Plan
from qrun.session import Session

_MAX_RETAINED_ELEMENTS = 2**25
"""With at most this many weights and stored activations, the plans of the overrides serve later batches."""


class IncrementalSweep(Sweep):
    """Runs, for each quantizer, only the part of the graph that depends on it."""

    def __init__(
        self,
        models: AlignedModels,
        session: Session,
        measure: OutputMeasure,
        policy: EstimationPolicy | None,
        has_statistics: bool,
    ) -> None:
        super().__init__(models, measure, has_statistics)
        self._policy = policy
        self._thread_count = session.options.threads
        self._reference_cache: SoftmaxCache = {}
        """The softmax terms of the current batch's baseline logits."""
        self._latest_effects: dict[Quantizer, tuple[Effect, float]] = {}
        """For each quantizer, its effect and its local noise ratio on the latest batch that estimated it."""
        self._batch_count = 0
        self._overrides: dict[Quantizer, Override] = {}
        self._probe_names = {quantizer: self._result_names[quantizer][0] for quantizer in self.accumulated}
        graph = models.dequantized_graph
        measures = (measure, *measure.later_measures.values())
        measured_names = dict.fromkeys(name for each in measures for name in each.tensors)
        graph = prune_nodes(replace(graph, outputs=tuple(map(ValueInfo, measured_names))))
        # A removed quantizer leaves Identity nodes. Reading their source avoids storing the tensor twice.
        self._alias_sources = {name: self._resolve_alias(name) for name in self._probe_names.values()}
        constant_names = models.dequantized_view.constant_names | graph.constants.keys()
        self._layer_inputs = [
            (name, node, quantizer)
            for quantizer in models.quantizers
            if quantizer.kind == "weight"
            for node in models.find_consumers(quantizer)
            if node.op_type in LAYER_OPS
            and (name := self._resolve_alias(node.inputs[0])) not in constant_names
        ]
        cached_names = (
            *self._alias_sources.values(),
            *(quantizer.source for quantizer in self._activations),
            *(name for name, _, _ in self._layer_inputs),
        )
        self._runner = IncrementalRunner(graph, constant_names, cached_names, session.options)
        self._dequantized_plan = Plan(
            models.dequantized_graph, self._input_names, list(self._runner.stored_names), session.options
        )
        # The session's fused graph lacks some probed tensors, so add the QDQ nodes that compute them.
        prepared_graph = session.prepared
        expanded_graph = models.qdq_graph.graph
        extra_nodes = (node for node in expanded_graph.nodes if node.outputs[0] not in prepared_graph.names)
        combined_graph = replace(
            prepared_graph,
            nodes=(*prepared_graph.nodes, *extra_nodes),
            constants={**expanded_graph.constants, **prepared_graph.constants},
        )
        combined_graph = prune_nodes(
            replace(combined_graph, outputs=tuple(map(ValueInfo, self._alias_sources)))
        )
        self._quantized_plan = Plan(
            models.qdq_graph.restore_packed_weights(combined_graph),
            self._input_names,
            list(self._alias_sources),
            session.options,
        )

    def _resolve_alias(self, name: str) -> str:
        producers = self.models.dequantized_graph.producers
        while (node := producers.get(name)) is not None and node.op_type == "Identity":
            name = node.inputs[0]
        return name

    def _measure_quantizers(self, feeds: Feeds, on_quantizer_done: Callable[[], None]) -> dict[str, Value]:
        feeds = {name: feeds[name] for name in self._input_names}
        baseline = self._dequantized_plan.run(feeds)
        self._add_accumulated_errors(feeds, baseline)
        local_noise = dict.fromkeys(self.effects, 0.0) | self._add_activation_statistics(baseline)
        mac_count = self._estimate_mac_count(baseline)
        weight_count = sum(statistics.sums["values"] for statistics in self.models.statistics.values())
        activation_count = sum(x.size for x in baseline.values() if isinstance(x, np.ndarray))
        if not (retain_plans := weight_count + activation_count <= _MAX_RETAINED_ELEMENTS):
            self._overrides.clear()
        estimator = EffectEstimator(
            baseline=baseline,
            valid_positions=self._valid_positions,
            boundaries=self._select_boundaries(),
            perturb=functools.partial(self._perturb, baseline, retain_plans),
            advance=functools.partial(self._runner.run_segments, baseline),
            measure=functools.partial(self._measure_perturbation, baseline, feeds, self.measure),
        )
        policy = self._policy
        if policy and policy.should_estimate(len(self.effects), mac_count):
            effects = self._estimate_effects(estimator, policy, local_noise, on_quantizer_done)
        else:
            effects = {}
        for quantizer, total in self.effects.items():
            if quantizer not in effects:
                perturbation = estimator.perturb(quantizer, self._runner.segment_count)
                effects[quantizer] = (
                    self._measure_perturbation(baseline, feeds, total.measure, perturbation),
                    1.0,
                )
                on_quantizer_done()
            total.add_fraction(*effects[quantizer])
        self.executed.update(self.effects)
        self._batch_count += 1
        self._reference_cache.clear()
        return self.measure.rename_tensors(baseline)

    def _add_accumulated_errors(self, feeds: Feeds, baseline: Mapping[str, Any]) -> None:
        probes = self._quantized_plan.run(feeds)

        def add_error(quantizer: Quantizer) -> None:
            name = self._probe_names[quantizer]
            self._add_accumulated_error(quantizer, name, probes[name], baseline[self._alias_sources[name]])

        map_in_threads(add_error, self._probe_names, self._thread_count)

    def _add_activation_statistics(self, baseline: Mapping[str, Value]) -> dict[Quantizer, float]:
        """Add `baseline` to each activation quantizer's statistics, and return its local noise ratio."""

        def add_statistics(quantizer: Quantizer) -> tuple[Quantizer, float]:
            x = np.asarray(baseline[quantizer.source])
            return quantizer, self._add_statistics(quantizer, x, self._quantize_activation(quantizer, x))

        quantizers = self._activations if self._has_statistics else []
        return dict(map_in_threads(add_statistics, quantizers, self._thread_count))

    def _estimate_effects(
        self,
        estimator: EffectEstimator,
        policy: EstimationPolicy,
        batch_local_noise: Mapping[Quantizer, float],
        on_quantizer_done: Callable[[], None],
    ) -> dict[Quantizer, Effect]:
        """Return the effects on one batch of the quantizers that `measure` applies to.

        `batch_local_noise` is the noise ratio of each quantizer's own tensor on that batch.
        """
        noise = {
            quantizer: total.noise_ratio * self._batch_count for quantizer, total in self.effects.items()
        }
        significant = set(policy.select_significant(noise))
        repeated: dict[Quantizer, Effect] = {}
        for quantizer, position in self._end_positions.items():
            effect, local_noise = self._latest_effects.get(quantizer, (None, 0.0))
            # A negligible effect is taken to repeat, unless this batch has much more error at the quantizer.
            if effect and quantizer not in significant and batch_local_noise[quantizer] <= 2 * local_noise:
                repeated[quantizer] = effect
            else:
                estimator.add_quantizer(quantizer, position)
            on_quantizer_done()
        estimator.measure_largest_effects(policy, noise)
        estimates = estimator.estimate_effects()
        self.estimated.update(estimates, repeated)
        effects = estimates | estimator.get_measured_effects()
        self._latest_effects |= {
            quantizer: (effect, batch_local_noise[quantizer]) for quantizer, effect in effects.items()
        }
        return effects | repeated

    def _estimate_mac_count(self, baseline: Mapping[str, Value]) -> float:
        """Return the multiply-accumulates of the layers with quantized weights, ignoring strides."""
        mac_count = 0.0
        for name, node, quantizer in self._layer_inputs:
            x = np.asarray(baseline[name])
            channel_count = x.shape[1 if node.op_type.startswith("Conv") else -1]
            mac_count += x.size / max(channel_count, 1) * self.statistics[quantizer].sums["values"]
        return mac_count

    @functools.cached_property
    def _end_positions(self) -> dict[Quantizer, int]:
        """For each quantizer that `measure` applies to, the index of the segment after its last one."""
        positions = {}
        for quantizer, effect in self.effects.items():
            names = [name for member in (quantizer, *quantizer.biases) for name in member.entry_names]
            if effect.measure is self.measure and (indices := self._runner.find_positions(names)):
                positions[quantizer] = indices[-1] + 1
        return dict(sorted(positions.items(), key=operator.itemgetter(1)))

    def _select_boundaries(self) -> list[int]:
        """Return the segment index at which each group ends.

        Groups of sqrt(n) quantizers balance the runs up to the boundaries against the runs after them.
        """
        counts = Counter(self._end_positions.values())
        boundaries = []
        group_size = 0
        last_position = self._runner.segment_count
        for position in range(1, last_position + 1):
            group_size += counts[position]
            # The last segment is a group of its own, since it has the largest layer of a language model.
            if group_size**2 >= len(self.effects) or position >= last_position - 1:
                boundaries.append(position)
                group_size = 0
        return boundaries

    def _perturb(
        self,
        baseline: Mapping[str, Value],
        retain_plans: bool,
        quantizer: Quantizer,
        stop: int,
    ) -> Perturbation:
        """Run with `quantizer` up to the segment `stop`."""
        tensors: dict[str, Value] = {}
        if quantizer.kind == "activation":
            x = np.asarray(baseline[quantizer.source])
            tensors = dict.fromkeys(quantizer.entry_names, self._quantize_activation(quantizer, x).values)
        override = self._overrides.get(quantizer) or self._runner.plan_override(
            tensors, self._compute_rounded_constants(quantizer)
        )
        if retain_plans:
            self._overrides[quantizer] = override
        return self._runner.run_segments(baseline, Perturbation(0, tensors), stop, override)

    def _measure_perturbation(
        self, baseline: Mapping[str, Value], feeds: Feeds, measure: OutputMeasure, perturbation: Perturbation
    ) -> OutputNoiseAccumulator:
        changed = self._runner.run_segments(baseline, perturbation, self._runner.segment_count).tensors
        noise = measure.create_accumulator(self._reference_cache)
        noise.add_batch(
            measure.rename_tensors({**baseline, **changed}), measure.rename_tensors(baseline), feeds
        )
        return noise
