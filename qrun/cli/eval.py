"""`qrun eval`: measure the quality, size and latency of models."""

import contextlib
import decimal
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from qrun.analysis.evaluation.class_names import ClassNames
from qrun.analysis.evaluation.evaluate import ExecutionSettings, evaluate_samples, probe_task
from qrun.analysis.evaluation.model_set import has_batch_axis, load_model_set
from qrun.analysis.evaluation.targets import (
    TargetSource,
    find_target_source,
    has_class_directories,
    read_directory_targets,
    read_targets,
)
from qrun.analysis.inputs.samples import Samples
from qrun.analysis.inputs.tokenizer import list_model_directories
from qrun.cli.options import EngineOptions, InputOptions, JsonFlag
from qrun.errors import InputError
from qrun.graph.ir import Graph
from qrun.numerics.tensor_like import Array
from qrun.report.console import print_note, show_progress
from qrun.report.evaluation import print_evaluation
from qrun.report.json import print_json, to_json_object
from qrun.tensor_io.atomic_write import check_file_target, write_text
from qrun.tensor_io.labels import align_labels, read_labels

EXAMPLES = (
    "qrun eval int8.onnx --reference float.onnx -i x.npy --targets y.txt",
    "qrun eval a.onnx b.onnx --inputs photos/ --resize 256 --html report.html",
    "qrun eval int4.onnx --reference float.onnx --text-file book.txt",
    "qrun eval int8.onnx --reference float.onnx -i test.npz --max-drop 0.5%",
)


@dataclass(frozen=True)
class EvaluationOptions:
    """Options that say what to measure, and against what."""

    reference: Annotated[
        Path | None, Option(metavar="FLOAT", help="The model to measure the others against.")
    ] = None
    targets: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="Each sample's class: a tensor or text file, a key of the input .npz, or a directory with "
            "one subdirectory per class.",
        ),
    ] = None
    labels: Annotated[Path | None, Option(metavar="FILE", help="Names of the classes, one per line.")] = None
    task: Annotated[
        Literal["classification", "language-model", "embedding"] | None,
        Option(metavar="NAME", help="classification, language-model or embedding.  [default: inferred]"),
    ] = None
    output: Annotated[
        str | None, Option(metavar="NAME", help="The tensor to measure.  [default: inferred]")
    ] = None
    max_drop: Annotated[
        str | None,
        Option(metavar="X", help="Exit with 1 if a model loses more than X, such as 0.01 or 1%, of quality."),
    ] = None
    html: Annotated[Path | None, Option(metavar="FILE", help="Write an HTML report with charts.")] = None
    jobs: Annotated[int, Option("--jobs", "-j", metavar="N", min=1, help="Local worker processes.")] = 1
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on the workers of this Dask scheduler.")
    ] = None


def run_command(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="ONNX files.", show_default=False)],
    options: EvaluationOptions,
    inputs: InputOptions,
    engine: EngineOptions,
    as_json: JsonFlag = False,
) -> int:
    """Measure accuracy, perplexity or embedding quality, with size and latency, in one row per model."""
    max_drop = _parse_max_drop(options)
    settings = ExecutionSettings(
        jobs=options.jobs, scheduler=options.scheduler, **engine.get_session_arguments()
    )
    model_set = load_model_set(models, options.reference)
    graphs = [model.graph for model in model_set.models]
    graph = model_set.build_sample_graph()
    task = model_set.select_task(options.task, options.output)
    if options.targets and not inputs.inputs and not inputs.has_text and Path(options.targets).is_dir():
        inputs = replace(inputs, inputs=[options.targets])
    if not (inputs.inputs or inputs.has_text or inputs.random):
        raise InputError("there are no samples.", "Pass --inputs, --text or --text-file.")
    target_source = None
    if options.targets or task is None or task.name == "classification":
        target_source = find_target_source(options.targets, inputs.inputs or (), graph)
    samples = replace(inputs, split=inputs.split or has_batch_axis(graph)).load_samples(
        graph,
        split_oversized=True,
        is_document=task is not None and task.name == "language-model",
        other_graphs=graphs,
        ignored_key=target_source.key if target_source else "",
    )
    protected_paths = [path for other in graphs for path in other.files] + list(samples.files)
    protected_paths += filter(None, [options.labels, target_source.path if target_source else None])
    if options.html:
        check_file_target(options.html, protected_paths)
    task, class_count = probe_task(model_set, task, options.output, samples[0], settings)
    classes = ClassNames(class_count, _load_class_names(options.labels, graph, class_count))
    targets = None
    if options.targets or task.name == "classification":
        targets = _load_targets(target_source, options, inputs, samples, classes)
    with show_progress("Evaluating", len(samples)) as update_progress:
        result = evaluate_samples(model_set, task, samples, targets, settings, update_progress)
    if options.html:
        from qrun.report.evaluation_html import render_evaluation_page

        write_text(
            options.html, render_evaluation_page(result, samples, classes.names, max_drop), protected_paths
        )
    passed = None if max_drop is None else not result.find_models_above(max_drop)
    if as_json:
        print_json({**to_json_object(result), "max_drop": max_drop, "passed": passed})
    else:
        print_evaluation(result, classes.names, max_drop, is_task_inferred=options.task is None)
    return int(passed is False)


def _parse_max_drop(options: EvaluationOptions) -> float | None:
    """Return `--max-drop` as a fraction. Reject a bare 1 or more: meant as a percentage, it never fails."""
    if options.max_drop is None:
        return None
    if options.reference is None:
        raise InputError("--max-drop is set, but there is no reference.", "Add --reference FLOAT.")
    text = options.max_drop.strip()
    with contextlib.suppress(decimal.InvalidOperation):
        number = decimal.Decimal(text.removesuffix("%"))
        if number.is_finite() and number >= 0 and (text.endswith("%") or number < 1):
            return float(number / 100 if text.endswith("%") else number)
    raise InputError(
        f"--max-drop is {text!r}.", "Pass a fraction below 1, such as 0.01, or a percentage, such as 1%."
    )


def _load_class_names(path: Path | None, graph: Graph, class_count: int | None) -> dict[int, str]:
    """Return the names in `path`, or by default those of a Hugging Face config.json that fits the model."""
    if path is not None:
        labels = read_labels(path)
        return dict(align_labels(labels, {class_count}, print_note)[class_count]) if class_count else labels
    for directory in list_model_directories(graph):
        with contextlib.suppress(InputError):
            labels = read_labels(directory / "config.json")
            if len(labels) == class_count:
                return labels
    return {}


def _load_targets(
    source: TargetSource | None,
    options: EvaluationOptions,
    inputs: InputOptions,
    samples: Samples,
    classes: ClassNames,
) -> Array | None:
    if source is not None:
        if options.targets is None:
            print_note(f"the targets are {source.key!r} of {source.path}.")
        return read_targets(source, len(samples), samples.source_names, classes, print_note)
    root = Path(inputs.inputs[0]) if inputs.inputs and len(inputs.inputs) == 1 else None
    if root is None or not root.is_dir() or not has_class_directories(root, samples.source_names):
        return None
    try:
        return read_directory_targets(root, samples.source_names, classes, print_note)
    except InputError as error:
        if options.reference is None:
            raise
        print_note(f"accuracy is not measured: {error.cause} {error.remedy}")  # They may not be classes.
        return None
