"""Run samples through the float model and through the models that are compared with it."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qrun.analysis.quality.task import infer_task
from qrun.analysis.sensitivity.alignment.model_pair import AlignedModels
from qrun.analysis.sensitivity.flat_graph import is_flattened
from qrun.analysis.sensitivity.float_io import add_float_io
from qrun.analysis.sensitivity.model_io import (
    MODEL_ORDER_REMEDY,
    Batch,
    Feeds,
    IoMapping,
    match_model_io,
    split_into_batches,
)
from qrun.analysis.sensitivity.output_measure import OutputMeasure, OutputNoiseAccumulator
from qrun.analysis.sensitivity.output_parts import find_output_parts
from qrun.analysis.sensitivity.qdq.expand_to_qdq import QdqGraph
from qrun.analysis.sensitivity.qdq.quantizers import find_quantizers
from qrun.analysis.sensitivity.quantized_inputs import InputDequantizer, find_integer_inputs
from qrun.analysis.sensitivity.selection_inputs import find_selection_inputs
from qrun.errors import InputError, ModelError
from qrun.graph.editor import prune_nodes
from qrun.graph.ir import Graph, Value, ValueInfo
from qrun.onnx_io.load import ModelSource, load_graph
from qrun.session import Session

type ProgressCallback = Callable[[int, int | None], None]
"""Receives the completed units of work and their total, if known. A unit is one sample in one model run."""


@dataclass(kw_only=True)
class ModelEvaluator:
    """Runs models on `samples` and reports progress.

    `quantized` runs `original_graph` with float inputs and outputs. `create_session` opens a further model
    with the same options as `reference` and `quantized`.
    """

    reference: Session
    quantized: Session
    original_graph: Graph
    io_mapping: IoMapping
    samples: Iterable[Feeds]
    input_dequantizer: InputDequantizer
    create_session: Callable[..., Session]
    progress: ProgressCallback
    total_units: int | None = None
    completed_units: int = 0
    _latest_run: tuple[Batch, dict[str, Value]] | None = None

    def iterate_batches(self) -> Iterator[Batch]:
        samples = map(self.input_dequantizer.convert_feeds, self.samples)
        return split_into_batches(samples, self.reference.graph, self.quantized.graph)

    def run_reference(self, batch: Batch, measure: OutputMeasure) -> dict[str, Value]:
        """Return the float model's values for the tensors of `measure`."""
        names = list(dict.fromkeys(measure.tensors.values()))
        if self._latest_run is None or self._latest_run[0] is not batch or list(self._latest_run[1]) != names:
            self._latest_run = batch, self.reference.run(batch.feeds, names)
        return self._latest_run[1]

    def run_candidate(self, session: Session, batch: Batch, measure: OutputMeasure) -> dict[str, Value]:
        """Return the tensors of `measure` from a quantized model, by the float model's names."""
        feeds = self.io_mapping.rename_feeds(batch.feeds)
        return measure.rename_tensors(session.run(feeds, list(measure.tensors)))

    def measure_batch(self, batch: Batch, runs: Sequence[tuple[Session, OutputNoiseAccumulator]]) -> None:
        """Run each session of `runs` on `batch`, and add its error to the accumulator paired with it.

        The accumulators must have the same measure.
        """
        expected = self.run_reference(batch, runs[0][1].measure) if runs else {}
        for session, noise in runs:
            noise.add_batch(self.run_candidate(session, batch, noise.measure), expected, batch.feeds)
            self.advance_progress(batch.sample_count)

    def advance_progress(self, units: int) -> None:
        self.completed_units += units
        self.progress(self.completed_units, self.total_units and max(self.total_units, self.completed_units))

    def create_output_measure(self, batch: Batch, output_names: Sequence[str] | None = None) -> OutputMeasure:
        """Return the measure of the float model's `output_names`, with the shapes and magnitudes of `batch`.

        By default, those are the logits of a language model, and all outputs of any other model.
        """
        tensors = self.io_mapping.outputs
        for name in output_names or ():
            if name not in tensors.values():
                examples = ", ".join(map(repr, list(tensors.values())[:5]))
                raise InputError(
                    f"{name!r} is not an output of both models.",
                    f"Name outputs of the float model, such as {examples}.",
                )
        graph = self.reference.graph
        has_shapes = all(info.shape is not None for info in graph.outputs)
        task = infer_task(graph, None if has_shapes else self.reference.run(batch.feeds))
        is_language_model = task and task.name == "language-model" and task.output in tensors.values()
        logits_names = {task.output} if task and is_language_model else set()
        selected_names = set(output_names or logits_names or tensors.values())
        tensors = {name: other for name, other in tensors.items() if other in selected_names}
        if selected_names == logits_names:
            return OutputMeasure(tensors, "kl_divergence", thread_count=self.reference.options.threads)
        return self._create_sqnr_measure(tensors, batch)

    def create_ranking_measure(
        self, models: AlignedModels, batch: Batch, measure: OutputMeasure
    ) -> OutputMeasure:
        """Return the measure before the final NonMaxSuppression or TopK, or `measure` if there is none."""
        graph = models.dequantized_graph
        if is_flattened(graph):
            return measure
        outputs = tuple(map(ValueInfo, measure.tensors))
        counterparts = {
            name: models.matching.tensors.get(models.dequantized_view.resolve_alias(name))
            for name in find_selection_inputs(prune_nodes(replace(graph, outputs=outputs)))
        }
        tensors = {name: other for name, other in counterparts.items() if other}
        if not tensors:
            return measure
        required_nodes = set(graph.find_required_nodes(tensors))
        later_measures = {
            quantizer.source: measure
            for quantizer in models.quantizers
            if required_nodes.isdisjoint(map(graph.producers.get, models.find_result_names(quantizer)))
        }
        return replace(self._create_sqnr_measure(tensors, batch), later_measures=later_measures)

    def _create_sqnr_measure(self, tensors: Mapping[str, str], batch: Batch) -> OutputMeasure:
        parts = {name: find_output_parts(self.reference, name, batch.feeds) for name in tensors.values()}
        return OutputMeasure(tensors, "sqnr", {name: value for name, value in parts.items() if value})


def create_evaluator(
    float_model: ModelSource | Graph,
    quantized_model: ModelSource | Graph,
    samples: Iterable[Feeds],
    *,
    backend: str = "native",
    threads: int | None = None,
    arithmetic: str = "exact",
    fuse: bool = True,
    progress: ProgressCallback = lambda done, total: None,
) -> ModelEvaluator:
    """Open both models. Raise ModelError if their inputs or outputs do not correspond."""
    create_session = functools.partial(
        Session, backend=backend, threads=threads, arithmetic=arithmetic, fuse=fuse
    )
    reference = create_session(float_model)
    original_graph = quantized_model if isinstance(quantized_model, Graph) else load_graph(quantized_model)
    io_mapping = match_model_io(reference.graph, original_graph)
    quantized = create_session(add_float_io(original_graph, reference.graph, io_mapping))
    integer_inputs = find_integer_inputs(reference.graph, original_graph, io_mapping)
    return ModelEvaluator(
        reference=reference,
        quantized=quantized,
        original_graph=original_graph,
        io_mapping=io_mapping,
        samples=samples,
        input_dequantizer=InputDequantizer(integer_inputs, quantized.graph),
        create_session=create_session,
        progress=progress,
    )


def align_models(evaluator: ModelEvaluator, batch: Batch, measure: OutputMeasure) -> AlignedModels:
    """Align the two models, and raise ModelError if they cannot be compared on `batch`."""
    sqnr_measure = replace(measure, metric="sqnr")

    def measure_sqnr(graph: Graph) -> float:
        noise = sqnr_measure.create_accumulator()
        actual = evaluator.run_candidate(evaluator.create_session(graph), batch, measure)
        noise.add_batch(actual, evaluator.run_reference(batch, measure), batch.feeds)
        return noise.sqnr_db

    # The models run afterwards, when the dequantized weights no longer take memory.
    try:
        models = AlignedModels(
            evaluator.reference.graph,
            evaluator.quantized.graph,
            evaluator.io_mapping,
            None,
            measure_sqnr,
            evaluator.reference.options.threads,
        )
    except Exception:
        measure_sqnr(evaluator.quantized.graph)  # For an invalid model, this raises the error of `qrun run`.
        raise
    outputs = evaluator.run_reference(batch, measure).values()
    if not any(isinstance(x, np.ndarray) and x.size and x.dtype.kind not in "Oc" for x in outputs):
        raise ModelError(
            "the outputs have no numeric elements to compare.",
            "Use a model and inputs that produce a nonempty numeric output.",
        )
    if not models.all_quantizers and find_quantizers(QdqGraph(evaluator.reference.graph))[0]:
        raise ModelError("the first model is quantized, and the second is not.", MODEL_ORDER_REMEDY)
    return models
