"""Repair a quantized model."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import shape_inference, version_converter

from qrun.analysis.float_layers import describe_all_layers
from qrun.analysis.repair.calibration import collect_calibration
from qrun.analysis.repair.edits import METHODS, Method
from qrun.analysis.repair.folding import find_fold_site
from qrun.analysis.repair.model_export import (
    MAX_SINGLE_FILE_BYTES,
    convert_opset,
    export_repaired_graph,
    find_converted_io,
)
from qrun.analysis.repair.output_parts import find_concatenation, list_unquantized_parts
from qrun.analysis.repair.proposals import Proposer
from qrun.analysis.repair.results import DEFAULT_GOAL_DB, Change, RepairResult, Status
from qrun.analysis.repair.rewriter import RewriteContext
from qrun.analysis.repair.sample_split import split_samples
from qrun.analysis.repair.search import Goal, Search
from qrun.analysis.repair.structure import ModelStructure
from qrun.analysis.repair.summaries import (
    generate_opset_notes,
    generate_sample_notes,
    list_changes,
    summarize_model,
    summarize_step,
)
from qrun.analysis.repair.trials import SampleMeasurer, Trial
from qrun.analysis.sensitivity.alignment.model_pair import AlignedModels
from qrun.analysis.sensitivity.evaluator import ProgressCallback, align_models, create_evaluator
from qrun.analysis.sensitivity.flat_graph import restore_subgraphs
from qrun.analysis.sensitivity.float_io import add_float_io
from qrun.analysis.sensitivity.mixed_precision_export import get_model_size
from qrun.analysis.sensitivity.model_io import Feeds
from qrun.analysis.sensitivity.output_measure import OutputMeasure, OutputNoiseAccumulator
from qrun.analysis.sensitivity.ranking import rank_quantizers
from qrun.errors import InputError, ModelError
from qrun.float_environment import use_default_float_environment
from qrun.graph.ir import Graph
from qrun.onnx_io.load import ModelSource, load_graph, load_proto

SIZE_LIMITED_GOAL_DB = 30.0
"""The goal if the user gives a size to spend, and no target."""
_DEFAULT_SIZE_FACTOR = 1.5
_DEFAULT_EXTRA_BYTES = 1 << 16
"""Lets a tiny model grow by more than `_DEFAULT_SIZE_FACTOR`, since its nodes are most of its size."""
_LAYERS_PER_LOST_LAYER = 10
"""Without a target, more than 90% of the layers keep their 8-bit operands."""
_MAX_FLOAT_LAYER_FRACTION = 0.5
"""Holds for any target, since the float model meets them all."""


@np.errstate(all="ignore")
@use_default_float_environment
def repair(
    float_model: ModelSource | Graph,
    quantized_model: ModelSource,
    samples: Feeds | Iterable[Feeds],
    *,
    target_sqnr: float | None = None,
    max_size: float | None = None,
    methods: Collection[str] = METHODS,
    outputs: Sequence[str] | None = None,
    backend: str = "native",
    threads: int | None = None,
    arithmetic: str = "exact",
    fuse: bool = True,
    progress: ProgressCallback = lambda done, total: None,
) -> RepairResult:
    """Return a more accurate version of `quantized_model`, in its format, or that model if it is sound.

    `samples` and `outputs` are those of `compare`. The search ends when every output has `target_sqnr`
    decibels, or when no edit of `methods` gains any more within `max_size` megabytes. `progress` receives
    the completed units of work, and None as their total.
    """
    allowed_methods = validate_arguments(target_sqnr, max_size, methods)
    evaluator = create_evaluator(
        float_model,
        quantized_model,
        [samples] if isinstance(samples, Mapping) else samples,
        backend=backend,
        threads=threads,
        arithmetic=arithmetic,
        fuse=fuse,
        progress=progress,
    )
    original_graph = evaluator.original_graph
    original_size = get_model_size(quantized_model, original_graph.files)
    max_bytes = None if max_size is None else round(max_size * 1e6)
    if max_bytes is not None and max_bytes < original_size:
        raise InputError(
            f"the size limit is {max_size:g} MB, but the model already has {original_size / 1e6:g} MB.",
            "Raise the limit, since a repair does not shrink a model.",
        )
    batches = evaluator.iterate_batches()
    if (first_batch := next(batches, None)) is None:
        raise InputError("there are no samples.", "Provide at least one sample.")
    measure = evaluator.create_output_measure(first_batch, [outputs] if isinstance(outputs, str) else outputs)
    split = split_samples(
        itertools.chain([first_batch], batches),
        (evaluator.reference.graph, evaluator.quantized.graph),
        measure.metric == "kl_divergence",
    )
    models = align_models(evaluator, split.search[0], measure)
    if not models.all_quantizers and not models.opaque_nodes:
        raise ModelError(
            "the second model has no quantizers.", "Pass a model that was quantized from the first."
        )
    ranking_measure = evaluator.create_ranking_measure(models, split.search[0], measure)
    is_measurable = not ranking_measure.later_measures and evaluator.quantized.graph.names >= set(
        ranking_measure.tensors
    )
    measurer = SampleMeasurer(evaluator, ranking_measure if is_measurable else measure, split)
    notes = list(generate_sample_notes(split, measurer.measure, measure))
    if not split.reserved:  # These fit a value to each channel, which one sample cannot verify.
        allowed_methods -= {"fold", "bias"}
    export_graph = functools.partial(
        export_repaired_graph, original_graph=original_graph, source=quantized_model
    )
    original = Trial((), evaluator.quantized.graph, measurer, export_graph)
    original.session = evaluator.quantized
    original.validate_reference()
    layer_count = len(describe_all_layers(restore_subgraphs(models.dequantized_graph)))
    goal = _create_goal(measurer, target_sqnr, max_bytes, original_size, layer_count)
    has_external_data = len(set(original_graph.files)) > 1

    def get_size(trial: Trial) -> int:
        return original_size if trial is original else trial.exported.compute_size(has_external_data)

    steps = [original]
    changes: list[Change] = []
    status: Status = "sound" if goal.is_reached(original) else "not_improved"
    if status != "sound":
        steps, changes = _run_search(models, original, ranking_measure, allowed_methods, goal, get_size)
    model = None
    final = original
    if len(steps) > 1:
        # The result is judged as it is saved, after any conversion of its opset.
        model = steps[-1].exported.build_proto()
        saved_graph = add_float_io(load_graph(model), evaluator.reference.graph, evaluator.io_mapping)
        is_loadable = saved_graph.names >= set(measurer.measure.tensors)
        final = replace(steps[-1], graph=saved_graph) if is_loadable else steps[-1]
        if final.reserved_error.noise_ratio < original.reserved_error.noise_ratio:
            status = "repaired"
        else:
            notes.append("The changes that the search found did not help on the reserved samples.")
    original.session = evaluator.quantized
    before = after = summarize_model(original, original_size, layer_count)
    if model is None or status != "repaired":
        model = load_proto(quantized_model)
        steps = [original]
        changes = []
        final = original
    else:
        after = summarize_model(final, get_size(steps[-1]), layer_count)
        notes += generate_opset_notes(model, original_graph)
    is_external = has_external_data or after.size_bytes > MAX_SINGLE_FILE_BYTES
    if status == "repaired" and not is_external:
        after = replace(after, size_bytes=model.ByteSize())
    # The sample that chose the changes overstates their gain, so it cannot show that a target is met.
    is_verified = bool(split.reserved) or not changes
    return RepairResult(
        status=status,
        passed=target_sqnr is None
        or (is_verified and goal.get_level_db(final.reserved_error) >= target_sqnr),
        metric=measure.metric,
        target_sqnr_db=target_sqnr,
        max_size_bytes=max_bytes,
        sample_unit=split.unit,
        search_samples=split.search_count,
        reserved_samples=split.reserved_count,
        layers=layer_count,
        before=before,
        after=after,
        changes=changes,
        steps=[
            summarize_step(step, previous, get_size(step), layer_count)
            for previous, step in zip([original, *steps], steps, strict=False)
        ],
        notes=notes,
        model=model,
        uses_external_data=is_external,
        input_files=(*evaluator.reference.graph.files, *original_graph.files),
        identical_file=next(iter(original_graph.files), None) if not changes and not is_external else None,
    )


def validate_arguments(
    target_sqnr: float | None, max_size: float | None, methods: Collection[str]
) -> set[Method]:
    """Return `methods` as a set. Raise InputError if an argument of `repair` is invalid."""
    if target_sqnr is not None and not -100 <= target_sqnr <= 200:
        raise InputError(f"the target SQNR is {target_sqnr:g}.", "Pass a value in decibels, such as 20.")
    if max_size is not None and not 0 < max_size < math.inf:
        raise InputError(f"the size limit is {max_size:g}.", "Pass a positive number of megabytes.")
    names = [methods] if isinstance(methods, str) else list(methods)
    unknown = [name for name in names if name not in METHODS]
    if unknown or not names:
        cause = f"there is no method {unknown[0]!r}." if unknown else "the list of methods is empty."
        raise InputError(cause, f"Choose from {', '.join(METHODS)}.")
    return {method for method in METHODS if method in names}


def _create_goal(
    measurer: SampleMeasurer, target_sqnr: float | None, max_bytes: int | None, size: int, layer_count: int
) -> Goal:
    def get_level_db(error: OutputNoiseAccumulator) -> float:
        uses_divergence = target_sqnr is None and error.kl_divergence is not None
        return error.score_db if uses_divergence else measurer.get_worst_sqnr_db(error)

    max_float_layers = max(1, _MAX_FLOAT_LAYER_FRACTION * layer_count)
    if target_sqnr is not None:
        return Goal(
            level_db=target_sqnr,
            get_level_db=get_level_db,
            is_explicit=True,
            max_bytes=max_bytes or math.inf,
            max_lost_layers=math.inf,
            max_float_layers=max_float_layers,
        )
    return Goal(
        level_db=DEFAULT_GOAL_DB if max_bytes is None else SIZE_LIMITED_GOAL_DB,
        get_level_db=get_level_db,
        is_explicit=False,
        max_bytes=max_bytes or _DEFAULT_SIZE_FACTOR * size + _DEFAULT_EXTRA_BYTES,
        max_lost_layers=max(1, (layer_count - 1) // _LAYERS_PER_LOST_LAYER),
        max_float_layers=max_float_layers,
    )


def _run_search(
    models: AlignedModels,
    original: Trial,
    ranking_measure: OutputMeasure,
    methods: set[Method],
    goal: Goal,
    get_size: Callable[[Trial], int],
) -> tuple[list[Trial], list[Change]]:
    """Diagnose the model of `original`, and return the steps and the changes of its repair."""
    measurer = original.measurer
    evaluator = measurer.evaluator
    sweep = measurer.run_sweep(models, evaluator.quantized, ranking_measure)
    fixed_names = find_converted_io(evaluator.quantized.graph, evaluator.original_graph)
    structure = ModelStructure(models, fixed_names, measurer.measure.tensors)
    editable = set(structure.quantizers)
    findings = {quantizer: x for quantizer, x in rank_quantizers(sweep).items() if quantizer in editable}
    noise = {quantizer: sweep.effects[quantizer].noise_ratio for quantizer in findings}
    del sweep
    concatenations = filter(None, (find_concatenation(structure, quantizer) for quantizer in findings))
    calibration = collect_calibration(
        structure,
        [name for node in concatenations for name in list_unquantized_parts(structure, node)],
        (evaluator.io_mapping.rename_feeds(batch.feeds) for batch in measurer.samples.search),
        evaluator.quantized.options,
    )
    sites = {quantizer: find_fold_site(structure, calibration, quantizer) for quantizer in findings}
    context = RewriteContext(structure, calibration, {key: site for key, site in sites.items() if site})

    @functools.cache
    def supports_opset(opset: int) -> bool:
        try:
            convert_opset(original.exported, opset)
        except RuntimeError, version_converter.ConvertError, shape_inference.InferenceError:
            return False
        return True

    search = Search(
        context=context,
        proposer=Proposer(context, findings, methods, supports_opset),
        original=original,
        findings=findings,
        noise=noise,
        methods=methods,
        goal=goal,
        get_size=get_size,
    )
    search.run()
    return search.steps, list_changes(context, findings, search.steps)
