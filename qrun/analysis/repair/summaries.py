"""Describe the edits, the steps and the models of a repair for its report."""

import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx import ModelProto

from qrun.analysis.float_layers import describe_all_layers
from qrun.analysis.repair.edits import METHODS, Edit
from qrun.analysis.repair.output_parts import find_concatenation
from qrun.analysis.repair.results import Change, ModelSummary, SearchStep
from qrun.analysis.repair.rewriter import RewriteContext
from qrun.analysis.repair.sample_split import SampleSplit
from qrun.analysis.repair.trials import Trial
from qrun.analysis.sensitivity.output_measure import OutputMeasure
from qrun.analysis.sensitivity.qdq.quantizers import Quantizer
from qrun.analysis.sensitivity.results import Finding
from qrun.graph.ir import Graph
from qrun.passes.quantized_layer import QuantizedLayer

_LATENCY_RUN_COUNT = 5


def list_changes(
    context: RewriteContext, findings: Mapping[Quantizer, Finding], steps: Sequence[Trial]
) -> list[Change]:
    """Return the edits of the last of `steps`, each with the step that made it."""
    step_indices = {edit: index for index, step in reversed(list(enumerate(steps))) for edit in step.edits}
    return [
        Change(
            method=edit.method,
            name=finding.name if finding else edit.quantizer.source,
            kind="bias" if edit.method == "bias" else edit.quantizer.kind,
            description=_describe_edit(context, edit, finding),
            step=step_indices[edit],
        )
        for edit in sorted(steps[-1].edits, key=step_indices.__getitem__)
        for finding in [findings.get(edit.quantizer)]
    ]


def _describe_edit(context: RewriteContext, edit: Edit, finding: Finding | None) -> str:
    storage = finding.storage if finding else "integers"
    values = np.ones(1) if edit.channel_values is None else edit.channel_values
    match edit.method:
        case "split":
            concatenation = find_concatenation(context.structure, edit.quantizer)
            return f"{len(concatenation.inputs if concatenation else ())} parts with their own scales"
        case "recalibrate" if edit.is_reduced:
            return "7 bits, against saturation"
        case "recalibrate" if edit.range_fraction < 1:
            return f"range clipped to 1/{1 / edit.range_fraction:.0f}"
        case "recalibrate":
            return "range of the samples" if edit.quantizer.kind == "activation" else "quantized again"
        case "per-channel":
            return "one scale per output channel"
        case "fold":
            site = context.fold_sites[edit.quantizer]
            target = "weights" if site.producer and not site.other_consumers else "weights and Mul"
            return f"up to {1 / values.min():.2g}x, in {target if site.weights else 'Mul'}"
        case "bias":
            return f"shifted by up to {np.abs(values).max():.2g}"
        case "widen":
            return f"{storage} to {16 if storage.endswith('8') else 8} bits"
        case "drop" | "float":
            return f"{storage} to float"


def _count_integer_layers(graph: Graph, layer_count: int) -> int:
    layers = describe_all_layers(graph).values()
    return layer_count - sum(
        not isinstance(layer, QuantizedLayer) or max(layer.input.bit_width, layer.weights.bit_width) > 8
        for layer in layers
    )


def summarize_step(trial: Trial, previous: Trial, size: int, layer_count: int) -> SearchStep:
    added_methods = {edit.method for edit in set(trial.edits) - set(previous.edits)}
    return SearchStep(
        methods=[method for method in METHODS if method in added_methods],
        sqnr_db=trial.measurer.get_worst_sqnr_db(trial.reserved_error),
        kl_divergence=trial.reserved_error.kl_divergence,
        size_bytes=size,
        integer_layers=_count_integer_layers(trial.graph, layer_count),
    )


def summarize_model(trial: Trial, size: int, layer_count: int) -> ModelSummary:
    batch = trial.measurer.samples.search[0]
    feeds = trial.measurer.evaluator.io_mapping.rename_feeds(batch.feeds)
    durations = []
    for _ in range(_LATENCY_RUN_COUNT):
        start = time.perf_counter()
        trial.session.run(feeds)
        durations.append(time.perf_counter() - start)
    return ModelSummary(
        sqnr_db=trial.measurer.get_worst_sqnr_db(trial.reserved_error),
        kl_divergence=trial.reserved_error.kl_divergence,
        outputs=trial.reserved_error.summarize_outputs(),
        size_bytes=size,
        integer_layers=_count_integer_layers(trial.graph, layer_count),
        latency_ms=1000 * min(durations) / batch.sample_count,
    )


def generate_sample_notes(
    split: SampleSplit, search_measure: OutputMeasure, output_measure: OutputMeasure
) -> Iterator[str]:
    used_count = split.search_count + split.reserved_count
    if used_count < split.total_count:
        yield f"Used {used_count:,} of the {split.total_count:,} {split.unit}s, evenly spaced."
    if not split.reserved:
        yield (
            "With one sample or batch, none is reserved to verify a change, and fold and bias are not tried."
        )
    if search_measure is not output_measure:
        yield "The quality is measured before the model's final NonMaxSuppression or TopK."


def generate_opset_notes(model: ModelProto, original_graph: Graph) -> Iterator[str]:
    for entry in model.opset_import:
        if not entry.domain and entry.version > original_graph.opsets.get("", entry.version):
            yield (
                f"The opset rises from {original_graph.opsets['']} to {entry.version}, which the new "
                "quantizers need. To keep it, leave widen and per-channel out of the methods."
            )
