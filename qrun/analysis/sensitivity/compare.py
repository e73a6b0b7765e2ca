"""Compare a quantized model with its float model."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized

import numpy as np

from qrun.analysis.non_finite import find_non_finite_origin
from qrun.analysis.sensitivity.alignment.model_pair import AlignedModels
from qrun.analysis.sensitivity.diagnosis import compute_verdict
from qrun.analysis.sensitivity.effect_estimation import EstimationPolicy
from qrun.analysis.sensitivity.evaluator import (
    ModelEvaluator,
    ProgressCallback,
    align_models,
    create_evaluator,
)
from qrun.analysis.sensitivity.excluded_nodes import (
    count_extra_layers,
    find_nodes_to_exclude,
    list_exclusion_names,
)
from qrun.analysis.sensitivity.flat_graph import restore_subgraphs
from qrun.analysis.sensitivity.mixed_precision_export import (
    build_mixed_precision_graph,
    export_with_metadata,
    get_model_size,
)
from qrun.analysis.sensitivity.mixed_precision_search import count_candidates, select_float_quantizers
from qrun.analysis.sensitivity.model_io import Batch, Feeds
from qrun.analysis.sensitivity.notes import (
    generate_coverage_notes,
    generate_output_notes,
    generate_sweep_notes,
)
from qrun.analysis.sensitivity.output_measure import OutputMeasure, OutputQualityAccumulator
from qrun.analysis.sensitivity.qdq.quantizers import Quantizer
from qrun.analysis.sensitivity.ranking import (
    rank_quantizers,
    summarize_matching,
)
from qrun.analysis.sensitivity.results import Comparison, Finding, Repair
from qrun.analysis.sensitivity.sweep import create_sweep
from qrun.errors import InputError, ModelError
from qrun.float_environment import use_default_float_environment
from qrun.graph.ir import Graph
from qrun.onnx_io.load import ModelSource

DEFAULT_TOP = 10
DEFAULT_SWEEP_SAMPLES = 64
"""The default number of samples to rank on. Each costs one partial run per quantizer."""


@np.errstate(all="ignore")
@use_default_float_environment
def compare(
    float_model: ModelSource | Graph,
    quantized_model: ModelSource,
    samples: Feeds | Iterable[Feeds],
    *,
    outputs: Sequence[str] | None = None,
    top: int | None = DEFAULT_TOP,
    keep_float: int = 0,
    sweep_samples: int = DEFAULT_SWEEP_SAMPLES,
    backend: str = "native",
    threads: int | None = None,
    arithmetic: str = "exact",
    fuse: bool = True,
    progress: ProgressCallback = lambda done, total: None,
) -> Comparison:
    """Measure the outputs on all `samples`, and rank the quantizers on the first `sweep_samples`.

    `samples` are feeds for the float model, each a single sample or a batch. A feed with the dtype of the
    quantized model's integer input is dequantized. `outputs` names the float model's outputs to measure: by
    default the logits of a language model, and all outputs of any other. On a large model, at most the `top`
    largest effects are measured and the others are estimated. With None all are measured, and 0 skips the
    ranking unless `keep_float` needs it.

    `keep_float` is the number of top-ranked quantizers to keep in float in a mixed-precision model, which is
    measured by reading `samples` again. `progress` receives the completed units of work and their total, or
    None if that is unknown.
    """
    samples = [samples] if isinstance(samples, Mapping) else samples
    _validate_arguments(samples, top, keep_float, sweep_samples)
    rank = top != 0 or keep_float > 0
    evaluator = create_evaluator(
        float_model,
        quantized_model,
        samples,
        backend=backend,
        threads=threads,
        arithmetic=arithmetic,
        fuse=fuse,
        progress=progress,
    )
    batch_iterator = evaluator.iterate_batches()
    if (first_batch := next(batch_iterator, None)) is None:
        raise InputError("there are no samples.", "Provide at least one sample.")
    measure = evaluator.create_output_measure(first_batch, [outputs] if isinstance(outputs, str) else outputs)
    models = align_models(evaluator, first_batch, measure)
    ranking_measure = evaluator.create_ranking_measure(models, first_batch, measure) if rank else measure
    if isinstance(samples, Sized):
        total_sample_count = len(samples) * first_batch.unsplit_sample_count
        sweep_units = min(total_sample_count, sweep_samples) * len(models.quantizers) * rank
        evaluator.total_units = total_sample_count * (2 if keep_float else 1) + sweep_units
    candidate_count = count_candidates(keep_float)
    policy = None if top is None else EstimationPolicy(candidate_count, max(top, candidate_count))
    sweep = create_sweep(models, evaluator.quantized, ranking_measure, policy) if rank else None
    quality = OutputQualityAccumulator(measure)
    dequantized_noise = dataclasses.replace(ranking_measure, metric="sqnr").create_accumulator()
    origin_notes: list[str] = []
    sample_count = swept_count = 0
    for batch in itertools.chain([first_batch], batch_iterator):
        origin_notes += _measure_quantized_model(evaluator, batch, quality, find_origin=not origin_notes)
        sample_count += batch.sample_count
        if sweep and swept_count < sweep_samples:
            sweep_batch = batch.slice_samples(0, sweep_samples - swept_count)
            dequantized_outputs = sweep.add_batch(
                evaluator.io_mapping.rename_feeds(sweep_batch.feeds),
                functools.partial(evaluator.advance_progress, sweep_batch.sample_count),
            )
            expected = evaluator.run_reference(sweep_batch, ranking_measure)
            dequantized_noise.add_batch(dequantized_outputs, expected, sweep_batch.feeds)
            swept_count += sweep_batch.sample_count
    if sweep is None:
        session = evaluator.create_session(restore_subgraphs(models.dequantized_graph))
        evaluator.measure_batch(first_batch, [(session, dequantized_noise)])
    findings = rank_quantizers(sweep) if sweep else {}
    dominant_count, verdict = 0, "The quantizers are not ranked."
    if findings and origin_notes and dequantized_noise.noise_ratio == math.inf:
        verdict = "The outputs are not finite even without the quantizers, so no quantizer is the cause."
        findings = {quantizer: _discard_exact_effect(finding) for quantizer, finding in findings.items()}
    elif sweep:
        # The measured noise is comparable with the effects only if both refer to the outputs.
        measured_noise = quality.noise_ratio if ranking_measure is measure else math.inf
        dominant_count, verdict = compute_verdict(list(findings.values()), measured_noise)
    output_qualities = quality.summarize_outputs()
    notes = [*origin_notes, *generate_output_notes(output_qualities)]
    notes += generate_coverage_notes(evaluator, models, quality, dequantized_noise.sqnr_db)
    notes += generate_sweep_notes(sweep, measure) if sweep else ()
    del sweep
    result = Comparison(
        samples=sample_count,
        swept_samples=swept_count,
        sqnr_db=quality.sqnr_db,
        kl_divergence=quality.kl_divergence,
        outputs=output_qualities,
        matching=summarize_matching(models, dequantized_noise.sqnr_db),
        verdict=verdict,
        culprits=dominant_count,
        quantizers=list(findings.values()),
        repair=None,
        notes=notes,
    )
    if not keep_float:
        return result
    if not findings:
        raise ModelError("no quantizer can be kept in float.", "Run without --keep-float to see the reason.")
    search_measure = measure if ranking_measure.later_measures else ranking_measure
    measure_selections = functools.partial(
        _measure_selections, evaluator, models, search_measure, swept_count
    )
    selected = select_float_quantizers(list(findings), keep_float, measure_selections)
    repair = _build_mixed_precision_model(
        evaluator,
        models,
        {quantizer: findings[quantizer] for quantizer in selected},
        quality,
        quantized_model,
    )
    return dataclasses.replace(result, repair=repair)


def _measure_quantized_model(
    evaluator: ModelEvaluator, batch: Batch, quality: OutputQualityAccumulator, find_origin: bool
) -> list[str]:
    """Add the error on `batch` to `quality`. With `find_origin`, return a note for each non-finite model."""
    measure = quality.measure
    expected = evaluator.run_reference(batch, measure)
    actual = evaluator.run_candidate(evaluator.quantized, batch, measure)
    quality.add_batch(actual, expected, batch.feeds)
    evaluator.advance_progress(batch.sample_count)
    runs = {
        "float": (evaluator.reference, batch.feeds, expected),
        "quantized": (
            evaluator.quantized,
            evaluator.io_mapping.rename_feeds(batch.feeds),
            {name: actual[reference_name] for name, reference_name in measure.tensors.items()},
        ),
    }
    return [
        f"{origin.describe()} This is in the {model} model."
        for model, run in runs.items()
        if find_origin and (origin := find_non_finite_origin(*run))
    ]


def _discard_exact_effect(finding: Finding) -> Finding:
    """Return `finding` with an unknown effect if it is exact, which a NaN in both runs also causes."""
    return dataclasses.replace(finding, effect_db=math.nan) if finding.effect_db == math.inf else finding


def _measure_selections(
    evaluator: ModelEvaluator,
    models: AlignedModels,
    measure: OutputMeasure,
    sample_count: int,
    selections: Sequence[list[Quantizer]],
) -> list[float]:
    """Return the score in dB on the first `sample_count` samples, with each of `selections` in float."""
    graphs = (
        build_mixed_precision_graph(models.qdq_graph, selection, models.originals, measure.tensors)
        for selection in selections
    )
    runs = [(evaluator.create_session(graph), measure.create_accumulator()) for graph in graphs]
    evaluator.total_units = evaluator.total_units and evaluator.total_units + sample_count * len(runs)
    for batch in evaluator.iterate_batches():
        evaluator.measure_batch(trial_batch := batch.slice_samples(0, sample_count), runs)
        if (sample_count := sample_count - trial_batch.sample_count) <= 0:
            break
    return [noise.score_db for _, noise in runs]


def _build_mixed_precision_model(
    evaluator: ModelEvaluator,
    models: AlignedModels,
    selected: Mapping[Quantizer, Finding],
    baseline: OutputQualityAccumulator,
    source: ModelSource,
) -> Repair:
    """Build the model that keeps the `selected` quantizers in float, and measure it.

    `baseline` is the error of the quantized model, which was loaded from `source`.
    """
    graph = build_mixed_precision_graph(models.qdq_graph, list(selected), models.originals)
    model = export_with_metadata(graph, source)
    quality = OutputQualityAccumulator(baseline.measure)
    session = evaluator.create_session(model)
    for batch in evaluator.iterate_batches():
        evaluator.measure_batch(batch, [(session, quality)])
    excluded = dict.fromkeys(
        node for quantizer in selected for node in find_nodes_to_exclude(models, quantizer)
    )
    return Repair(
        ranks=[finding.rank for finding in selected.values()],
        kept_float=[finding.name for finding in selected.values()],
        outputs=quality.summarize_outputs(),
        sqnr_db=quality.sqnr_db,
        kl_divergence=quality.kl_divergence,
        gain_db=0.0 if quality.score_db == baseline.score_db else quality.score_db - baseline.score_db,
        bytes_before=get_model_size(source, evaluator.original_graph.files),
        bytes_after=model.ByteSize(),
        nodes_to_exclude=list_exclusion_names(models, excluded),
        unnamed_nodes=sum(not node.name for node in excluded),
        extra_layers=count_extra_layers(models, excluded),
        model=model,
    )


def _validate_arguments(
    samples: Iterable[Feeds], top: int | None, keep_float: int, sweep_samples: int
) -> None:
    if top is not None and top < 0:
        raise InputError(f"top is {top}.", "Set it to 0 or more.")
    if keep_float < 0:
        raise InputError(f"keep_float is {keep_float}.", "Set it to 0 or more.")
    if sweep_samples < 1:
        raise InputError(f"sweep_samples is {sweep_samples}.", "Set it to 1 or more.")
    if keep_float and isinstance(samples, Iterator):
        raise InputError(
            "keep_float reads the samples more than once, but samples is an iterator.",
            "Pass a list, or an object whose __iter__ returns a new iterator.",
        )
