"""Obtain a dump from another runtime, without letting the instrumentation change what it computes.

Exposing a tensor as an output can disable a fusion or select another kernel. So the unmodified model runs
first, and these methods are tried in order:

- "exposed" makes every tensor outside the QDQ groups an output. It counts if the outputs do not change.
- "boundaries" does the same with only the tensors between quantized layers.
- "outputs" compares only the unmodified model's outputs. It counts if they agree.
- "isolated" runs each layer on qrun's values of its inputs. It counts if it finds more than 1-LSB noise.
- "truncated" bisects with models that end at one tensor, and counts under the same condition.

If none counts, the result is that of "exposed" or, if the runtime rejects that model, of "outputs".
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from qrun.analysis.divergence import instrumentation
from qrun.analysis.divergence.dump_analysis import LocateResult, RuntimeReport, analyze_dump
from qrun.analysis.divergence.dump_files import Dump, DumpFile
from qrun.analysis.divergence.end_to_end import EndToEndError, measure_final_errors
from qrun.analysis.divergence.external_runtime import ExternalRuntime, RuntimeFailureError, is_exchangeable
from qrun.analysis.divergence.replay import Replay, compute_tensors
from qrun.analysis.divergence.tolerance import DumpTolerance
from qrun.errors import InputError
from qrun.graph.ir import Graph
from qrun.numerics.tensor_like import Array
from qrun.passes.quantizers import is_dequantize_node, is_quantize_node
from qrun.session import Session

type Tensors = dict[str, Array]


class RuntimeComparison:
    """Compares `runtime` with `session` on `feeds`. `on_run` receives the number of completed runs."""

    def __init__(
        self,
        session: Session,
        feeds: Mapping[str, Array],
        runtime: ExternalRuntime,
        tolerance: DumpTolerance,
        on_run: Callable[[int], None],
    ) -> None:
        self._session = session
        self._graph = graph = session.graph
        self._feeds = feeds
        self._runtime = runtime
        self._tolerance = tolerance
        self._on_run = on_run
        self._run_count = 0
        self._notes: list[str] = []
        self._output_names = [info.name for info in graph.outputs]
        self._outputs = self._run_runtime(graph.files[0] if graph.files else graph, feeds)
        exposable_names = instrumentation.list_exposable_tensors(graph)
        quantizers = [node for node in graph.nodes if is_quantize_node(node) or is_dequantize_node(node)]
        parameter_names = [name for node in quantizers for name in node.inputs[1:] if name]
        self._golden = compute_tensors(
            session, feeds, [*self._output_names, *exposable_names, *parameter_names]
        )
        self._exposed_names = instrumentation.select_exchangeable_tensors(exposable_names, self._golden)
        self._boundary_names = instrumentation.select_layer_boundaries(
            graph, self._exposed_names, self._golden
        )
        self._validate_outputs()
        self._end_to_end = self._measure_output_errors()

    def _validate_outputs(self) -> None:
        """Raise an error unless the unmodified run returned each output that an `.npz` file can hold."""
        names = [
            name
            for name in self._output_names
            if name in self._graph.producers and is_exchangeable(self._golden[name])
        ]
        if not names:
            raise InputError(
                "no output of the model is a computed tensor that an .npz file can hold.",
                "Cast an output to a NumPy type, or dump the tensors yourself and use --dump.",
            )
        if missing := next((name for name in names if name not in self._outputs), None):
            raise InputError(
                f"{self._runtime.name} returned nothing for the output {missing!r}.",
                "Make it save every output of {model} to {outputs}, by name or in order.",
            )
        self._outputs = {name: self._outputs[name] for name in names}

    def _has_expected_shape(self, name: str, value: Array) -> bool:
        """Return whether `value` has qrun's shape, which an error before NonZero, for example, can change."""
        # Some runtimes return a scalar with shape [1].
        return (value.shape or (1,)) == (self._golden[name].shape or (1,))

    def _measure_output_errors(self) -> list[EndToEndError]:
        replay, _ = self._create_replay(self._outputs)
        decoded = {name: tensors[0].to_model_layout({}) for name, tensors in replay.dump_tensors.items()}
        errors = measure_final_errors(replay, decoded, self._tolerance)
        for name, value in self._outputs.items():
            if not self._has_expected_shape(name, value):
                expected = self._golden[name]
                self._notes.append(
                    f"output {name!r} has shape {list(value.shape)}, but {list(expected.shape)} is expected."
                )
                count = max(value.size, expected.size, 1)
                errors.append(
                    EndToEndError(
                        tensor=name,
                        node=self._graph.producers[name].label,
                        is_output=True,
                        is_quantized=False,
                        count=count,
                        differing=count,
                        max_error=math.inf,
                        sqnr_db=-math.inf,
                    )
                )
        return errors

    def locate_mismatches(self) -> LocateResult:
        """Return the result of the first method that counts."""
        exposed = self._expose_tensors(self._exposed_names)
        changes_outputs = exposed is not None and not self._keeps_outputs(exposed)
        method, result = self._select_method(exposed)
        report = RuntimeReport(self._runtime.name, method, changes_outputs, self._run_count)
        return replace(result, runtime=report, notes=[*self._notes, *result.notes])

    def _select_method(self, exposed: Tensors | None) -> tuple[str, LocateResult]:
        if exposed is not None and self._keeps_outputs(exposed):
            return "exposed", self._analyze_tensors(exposed)
        if self._boundary_names and {*self._boundary_names, *self._outputs} != {*self._exposed_names}:
            boundaries = self._expose_tensors(self._boundary_names)
            if boundaries is not None and self._keeps_outputs(boundaries):
                return "boundaries", self._analyze_tensors(boundaries)
        if not any(error.differing for error in self._end_to_end):
            return "outputs", self._analyze_tensors(self._outputs)
        if (isolated := self._analyze_isolated_layers()) and _exceeds_noise(isolated):
            return "isolated", isolated
        if exposed is None:
            return "outputs", self._analyze_tensors(self._outputs)
        if (truncated := self._bisect_truncated_models(exposed)) and _exceeds_noise(truncated):
            return "truncated", truncated
        return "exposed", self._analyze_tensors(exposed)

    def _run_runtime(self, model: Path | Graph, feeds: Mapping[str, Array]) -> Tensors:
        graph = self._graph if isinstance(model, Path) else model
        used_feeds = {info.name: feeds[info.name] for info in graph.inputs if info.name in feeds}
        self._run_count += 1
        outputs = self._runtime.run_model(model, used_feeds, [info.name for info in graph.outputs])
        self._on_run(self._run_count)
        return outputs

    def _try_variant(self, graph: Graph, feeds: Mapping[str, Array], description: str) -> Tensors | None:
        """Return the outputs of an instrumented `graph`, or None and add a note if the runtime fails."""
        try:
            outputs = self._run_runtime(graph, feeds)
        except RuntimeFailureError as error:
            self._notes.append(f"with {description}, {error.cause}")
            return None
        required_names = self._outputs.keys() & {info.name for info in graph.outputs}
        if not outputs or required_names - outputs.keys():
            self._notes.append(f"with {description}, {self._runtime.name} omitted outputs.")
            return None
        return outputs

    def _expose_tensors(self, names: Sequence[str]) -> Tensors | None:
        if self._outputs.keys() >= set(names):
            return self._outputs
        graph = instrumentation.replace_outputs(self._graph, [*self._output_names, *names], self._golden)
        outputs = self._try_variant(graph, self._feeds, "tensors exposed")
        if outputs is not None and (missing_count := len(set(names) - outputs.keys())):
            self._notes.append(f"{self._runtime.name} omitted {missing_count:,} of the exposed tensors.")
        return outputs

    def _keeps_outputs(self, tensors: Tensors) -> bool:
        """Return whether `tensors` has the unmodified model's outputs, up to the tolerance for floats."""
        tolerance = replace(self._tolerance, max_lsb=0)
        return all(tolerance.is_match(tensors[name], value) for name, value in self._outputs.items())

    def _analyze_isolated_layers(self) -> LocateResult | None:
        names = [*(self._boundary_names or self._exposed_names), *self._outputs]
        layers = instrumentation.isolate_layers(self._graph, names, self._golden)
        outputs = self._try_variant(layers.graph, {**self._feeds, **layers.feeds}, "layers isolated")
        if outputs is None:
            return None
        return self._analyze_tensors(layers.restore_tensors(outputs, self._golden), is_isolated=True)

    def _bisect_truncated_models(self, exposed: Tensors) -> LocateResult | None:
        """Analyze the first tensor that differs between `exposed` and a model whose only output it is.

        Its inputs do not differ, so their values in `exposed` are those that its node read.
        """
        suspect = next(
            name for name, value in self._outputs.items() if not np.array_equal(value, exposed[name], True)
        )
        value = self._outputs[suspect]
        candidates = self._list_ancestors(suspect, exposed)
        while candidates:
            name = candidates[len(candidates) // 2]
            graph = instrumentation.replace_outputs(self._graph, [name], self._golden)
            outputs = self._try_variant(graph, self._feeds, "the model truncated")
            if outputs is None:
                return None
            ancestors = set(self._list_ancestors(name, exposed))
            if np.array_equal(outputs[name], exposed[name], equal_nan=True):
                candidates = [other for other in candidates if other != name and other not in ancestors]
            else:
                suspect = name
                value = outputs[name]
                candidates = [other for other in candidates if other in ancestors]
        tensors = {name: exposed[name] for name in self._list_ancestors(suspect, exposed)}
        if not self._has_expected_shape(suspect, value):
            return None
        return replace(self._analyze_tensors({**tensors, suspect: value}), uncompared_outputs=[])

    def _list_ancestors(self, name: str, tensors: Tensors) -> list[str]:
        """Return the names in `tensors` that `name` depends on, in execution order."""
        nodes = self._graph.find_required_nodes([name])[:-1]
        return [output for node in nodes for output in node.outputs if output in tensors]

    def _create_replay(self, tensors: Tensors, is_isolated: bool = False) -> tuple[Replay, Dump]:
        dump = Dump(
            {
                name: [DumpFile(name, partial(np.asarray, value), in_model_layout=True)]
                for name, value in tensors.items()
                if name in self._graph.producers and self._has_expected_shape(name, value)
            }
        )
        return Replay(self._session, self._feeds, dump, self._golden, is_isolated), dump

    def _analyze_tensors(self, tensors: Tensors, is_isolated: bool = False) -> LocateResult:
        replay, dump = self._create_replay(tensors, is_isolated)
        return analyze_dump(replay, dump, "model", self._tolerance, self._end_to_end)


def _exceeds_noise(result: LocateResult) -> bool:
    return not all(divergence.is_noise for divergence in result.departures)
