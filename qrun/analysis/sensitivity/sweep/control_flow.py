"""Sweep a graph that has quantizers inside If, Loop or Scan."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from qrun.analysis.sensitivity.alignment.model_pair import AlignedModels
from qrun.analysis.sensitivity.control_flow_runner import ControlFlowRunner
from qrun.analysis.sensitivity.flat_graph import MARKER_OPS
from qrun.analysis.sensitivity.model_io import Feeds
from qrun.analysis.sensitivity.output_measure import OutputMeasure
from qrun.analysis.sensitivity.qdq.quantizers import Quantizer
from qrun.analysis.sensitivity.sweep.base import Sweep
from qrun.graph.ir import Value
from qrun.numerics.tensor_like import Array
from qrun.session import Session


class ControlFlowSweep(Sweep):
    """Runs a flattened graph in full for each quantizer, which rounds in every execution of its body."""

    def __init__(
        self, models: AlignedModels, session: Session, measure: OutputMeasure, has_statistics: bool
    ) -> None:
        super().__init__(models, measure, has_statistics)
        result_names = {name for names in self._result_names.values() for name in names}
        entry_names = {name for quantizer in self._activations for name in quantizer.entry_names}
        source_names = [quantizer.source for quantizer in self._activations]
        self._probe_names = {name for quantizer in self.accumulated for name in self._result_names[quantizer]}
        self._runner = ControlFlowRunner(
            models.dequantized_graph, result_names | entry_names, source_names, session.options
        )
        self._quantized_runner = ControlFlowRunner(
            models.qdq_graph.restore_packed_weights(models.qdq_graph.graph),
            self._probe_names,
            (),
            session.options,
        )

    def _record_probes(
        self, runner: ControlFlowRunner, feeds: Feeds
    ) -> tuple[dict[str, Value], dict[str, list[Array]]]:
        """Return the outputs, and for each hooked tensor that was computed, its values if it is a probe."""
        history: defaultdict[str, list[Array]] = defaultdict(list)

        def record_value(name: str, values: Mapping[str, Any]) -> None:
            history[name] += [values[name]] if name in self._probe_names else []

        return runner.run(feeds, {}, record_value), history

    def _measure_quantizers(self, feeds: Feeds, on_quantizer_done: Callable[[], None]) -> dict[str, Value]:
        outputs, expected = self._record_probes(self._runner, feeds)
        _, actual = self._record_probes(self._quantized_runner, feeds)
        for quantizer in self.effects:
            name = next((name for name in self._result_names[quantizer] if name in expected), None)
            if name is None and self._is_observable(quantizer):
                self._add_effect(quantizer, outputs, outputs, feeds)
            else:
                self.executed.add(quantizer)
                self._add_effect(quantizer, self._run_with_quantizer(quantizer, feeds), outputs, feeds)
            if name is not None and quantizer in self.accumulated:
                for actual_value, expected_value in zip(actual[name], expected[name], strict=False):
                    self._add_accumulated_error(quantizer, name, actual_value, expected_value)
            on_quantizer_done()
        return self.measure.rename_tensors(outputs)

    def _add_effect(
        self, quantizer: Quantizer, actual: Mapping[str, Value], expected: Mapping[str, Value], feeds: Feeds
    ) -> None:
        effect = self.effects[quantizer]
        effect.add_batch(
            effect.measure.rename_tensors(actual), effect.measure.rename_tensors(expected), feeds
        )

    def _is_observable(self, quantizer: Quantizer) -> bool:
        """Return whether a hook shows that `quantizer` ran. It does not if a marker reads a weight."""
        return quantizer.kind == "activation" or not any(
            node.op_type in MARKER_OPS for node in self.models.find_consumers(quantizer)
        )

    def _run_with_quantizer(self, quantizer: Quantizer, feeds: Feeds) -> dict[str, Value]:
        def round_tensor(name: str, values: dict[str, Any]) -> None:
            if name in quantizer.entry_names:
                quantized_tensor = self._quantize_activation(quantizer, values[quantizer.source])
                self._add_statistics(quantizer, values[quantizer.source], quantized_tensor)
                values[name] = quantized_tensor.values

        return self._runner.run(feeds, self._compute_rounded_constants(quantizer), round_tensor)
