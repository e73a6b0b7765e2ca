"""`evaluate`: stream samples through several models, and return each one's quality, size and latency."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import numpy.typing as npt

from qrun.analysis.evaluation import executors
from qrun.analysis.evaluation.accumulators import ACCUMULATOR_BY_TASK
from qrun.analysis.evaluation.model_runner import ModelRunner
from qrun.analysis.evaluation.model_set import ModelSet, get_output_info, has_batch_axis, load_model_set
from qrun.analysis.evaluation.results import Evaluation
from qrun.analysis.evaluation.scoring import Scorer
from qrun.analysis.evaluation.targets import convert_target_array
from qrun.analysis.inputs.samples import Sample, create_input_spec
from qrun.analysis.inputs.splitting import count_samples, slice_sample
from qrun.analysis.inputs.text import TextSource, load_text_samples
from qrun.analysis.quality.task import Task, TaskName, infer_task
from qrun.cpu_count import count_usable_cpus
from qrun.errors import InputError
from qrun.float_environment import use_default_float_environment
from qrun.graph.ir import Graph
from qrun.numerics.tensor_like import Array
from qrun.onnx_io.load import ModelSource
from qrun.runtime.input_validation import validate_feeds
from qrun.session import Session

_MAX_CHUNK_SAMPLES = 64
_MAX_CHUNK_BYTES = 1 << 22
_MIN_CHUNK_COUNT = 64  # Enough to balance the workers' load.

type ProgressCallback = Callable[[int, int | None], None]


@dataclass(frozen=True, kw_only=True)
class ExecutionSettings:
    """Where the models run, and the arguments of their sessions."""

    jobs: int = 1
    scheduler: str | None = None
    backend: str = "native"
    threads: int | None = None
    arithmetic: str = "exact"
    fuse: bool = True

    def __post_init__(self) -> None:
        if self.jobs < 1:
            raise InputError(f"jobs is {self.jobs}.", "Pass 1 or more.")
        if self.jobs > 1 and self.scheduler:
            raise InputError("--jobs and --scheduler are both set.", "Pass one of them.")

    def make_session_factory(self) -> Callable[..., Session]:
        threads = self.threads
        if threads is None and self.scheduler:
            threads = 1  # Dask runs one task for each thread of a worker.
        elif threads is None and self.jobs > 1:
            threads = max(1, count_usable_cpus() // self.jobs)
        return functools.partial(
            Session, backend=self.backend, threads=threads, arithmetic=self.arithmetic, fuse=self.fuse
        )


@use_default_float_environment
def evaluate(
    models: ModelSource | Sequence[ModelSource],
    samples: Mapping[str, object] | Iterable[Mapping[str, object]] | None = None,
    *,
    text: str | Sequence[str] | None = None,
    reference: ModelSource | None = None,
    targets: npt.ArrayLike | None = None,
    task: TaskName | None = None,
    output: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    context: int | None = None,
    truncate: bool = False,
    jobs: int = 1,
    scheduler: str | None = None,
    backend: str = "native",
    threads: int | None = None,
    arithmetic: str = "exact",
    fuse: bool = True,
    progress: ProgressCallback = lambda done, total: None,
) -> Evaluation:
    """Measure `models` on `samples` or `text`, against `targets`, `reference` or both.

    `samples` is a dict of feeds or an iterable of them, in which each entry along the batch axis is a sample.
    Each string of `text` is a sample or, for a language model, a document. `targets` has one class index per
    sample. The other arguments are the options of `qrun eval`. `progress(done, total)` follows each sample.
    """
    if (samples is None) == (text is None):
        raise InputError("evaluate needs either samples or text.", "Pass exactly one of them.")
    settings = ExecutionSettings(
        jobs=jobs, scheduler=scheduler, backend=backend, threads=threads, arithmetic=arithmetic, fuse=fuse
    )
    is_sequence = isinstance(models, Sequence) and not isinstance(models, str | bytes)
    model_set = load_model_set(models if is_sequence else [models], reference)  # type: ignore[arg-type,list-item]
    graph = model_set.build_sample_graph()
    selected_task = model_set.select_task(task, output)
    stream: Iterable[Sample]
    if samples is not None:
        batches = iter([samples] if isinstance(samples, Mapping) else samples)
        stream = _split_batches(graph, batches)
        if selected_task is None and (first_sample := next(stream, None)):
            selected_task = probe_task(model_set, None, output, first_sample, settings)[0]
            stream = itertools.chain([first_sample], stream)
    else:
        is_document = selected_task is not None and selected_task.name == "language-model"
        texts = [text] if isinstance(text, str) else list(text or ())
        source = TextSource(
            texts, None, Path(tokenizer) if tokenizer else None, context, truncate, is_document
        )
        stream = load_text_samples(graph, source, other_graphs=[model.graph for model in model_set.models])
        if selected_task is None and stream:
            selected_task = probe_task(model_set, None, output, stream[0], settings)[0]
    if selected_task is None:
        raise _make_empty_error()
    target_array = None if targets is None else convert_target_array(np.asarray(targets))
    return evaluate_samples(model_set, selected_task, stream, target_array, settings, progress)


def probe_task(
    model_set: ModelSet, task: Task | None, output: str | None, sample: Sample, settings: ExecutionSettings
) -> tuple[Task, int | None]:
    """Return `task`, inferred if it is None, and the number of classes if the output has class scores.

    The primary model runs on `sample` only if it does not declare the shape of its output.
    """
    model = model_set.primary
    graph = model.graph
    create_session = settings.make_session_factory()
    if task is None:
        graph = replace(graph, outputs=(get_output_info(graph, output),)) if output else graph
        if not all(
            info.shape and all(isinstance(size, int) for size in info.shape[1:]) for info in graph.outputs
        ):
            task = infer_task(graph, create_session(graph).run(sample.feeds))
    if task is None:
        raise InputError(
            f"cannot infer the task of {model.name} from its outputs.",
            "Choose one with --task. For other models, such as detectors, use `qrun compare`.",
        )
    if task.name != "classification":
        return task, None
    class_sizes = [size for size in (get_output_info(graph, task.output).shape or ())[1:] if size != 1]
    if len(class_sizes) == 1 and isinstance(class_sizes[0], int):
        return task, class_sizes[0]
    scores = next(ModelRunner(model, model.graph, task, create_session).run_samples([sample])).values
    return task, len(scores) if scores.ndim else None


def evaluate_samples(
    model_set: ModelSet,
    task: Task,
    samples: Iterable[Sample],
    targets: Array | None,
    settings: ExecutionSettings,
    progress: ProgressCallback,
) -> Evaluation:
    """Return the figures of `model_set`. Scores are added in sample order, wherever they were computed."""
    _validate_ground_truth(task, model_set.has_reference, targets is not None)
    create_session = settings.make_session_factory()
    runners = [
        ModelRunner(model, model_set.primary.graph, task, create_session) for model in model_set.models
    ]
    scorer = Scorer(task.name, runners, model_set.has_reference)
    accumulators = [
        ACCUMULATOR_BY_TASK[task.name](model, index, model_set.has_reference and index > 0)
        for index, model in enumerate(model_set.models)
    ]
    total = len(samples) if isinstance(samples, Sized) else None
    pairs = _pair_with_targets(samples, targets, total)
    batches = itertools.batched(pairs, max(runner.samples_per_run for runner in runners), strict=False)
    if settings.scheduler:
        scores = executors.score_on_cluster(scorer, _group_into_chunks(batches, total), settings.scheduler)
    elif settings.jobs > 1:
        scores = executors.score_in_processes(scorer, _group_into_chunks(batches, total), settings.jobs)
    else:
        scores = executors.score_serially(scorer, batches)
    with contextlib.closing(scores):
        for done, score in enumerate(scores, 1):
            for accumulator in accumulators:
                accumulator.add_sample(score)
            progress(done, total)
    if not accumulators[0].sample_count:
        raise _make_empty_error()
    results = [accumulator.build_result() for accumulator in accumulators]
    return Evaluation(
        task=task.name,
        output=task.output,
        sample_count=accumulators[0].sample_count,
        token_count=accumulators[0].token_count or None,
        reference=results.pop(0) if model_set.has_reference else None,
        models=results,
    )


def _make_empty_error() -> InputError:
    return InputError("there are no samples.", "Pass at least one.")


def _validate_ground_truth(task: Task, has_reference: bool, has_targets: bool) -> None:
    if has_targets and task.name != "classification":
        raise InputError(
            f"targets are set, but the task is {task.name}.", "Remove them, or pass --task classification."
        )
    if task.name != "language-model" and not (has_reference or has_targets):
        raise InputError(
            f"the task {task.name} has nothing to measure against.",
            "Add --reference FLOAT" + (", --targets FILE or both." if task.name == "classification" else "."),
        )


def _split_batches(graph: Graph, batches: Iterable[Mapping[str, object]]) -> Iterator[Sample]:
    specs = {info.name: create_input_spec(info, {}) for info in graph.inputs}
    unshaped_graph = replace(graph, inputs=tuple(replace(info, shape=None) for info in graph.inputs))
    for batch_index, batch in enumerate(batches):
        label = f"samples[{batch_index}]"
        feeds = validate_feeds(unshaped_graph, batch)
        sample_count = count_samples(feeds, specs, has_batch_axis(graph), label)
        if sample_count is None:
            yield Sample(label, feeds)
        for index in range(sample_count or 0):
            entry = {name: slice_sample(value, specs[name], index) for name, value in feeds.items()}
            yield Sample(f"{label}[{index}]", entry)


def _pair_with_targets(
    samples: Iterable[Sample], targets: Array | None, total: int | None
) -> Iterator[tuple[Sample, int | None]]:
    if targets is None:
        yield from ((sample, None) for sample in samples)
        return
    count = 0
    if total in (None, len(targets)):
        for count, sample in enumerate(samples, 1):
            if count > len(targets):
                break
            yield sample, int(targets[count - 1])
    if (total or count) != len(targets):
        sample_count = total or (count if count < len(targets) else "more")
        raise InputError(
            f"there are {len(targets):,} targets, but {sample_count} samples.", "Pass one target per sample."
        )


def _group_into_chunks(batches: Iterable[executors.Chunk], total: int | None) -> Iterator[executors.Chunk]:
    """Join consecutive `batches` into chunks for the workers. `total` is the number of samples."""
    max_length = min(_MAX_CHUNK_SAMPLES, max(1, total // _MIN_CHUNK_COUNT)) if total else _MAX_CHUNK_SAMPLES
    chunk: list[tuple[Sample, int | None]] = []
    byte_count = 0
    for batch in batches:
        chunk += batch
        byte_count += sum(
            getattr(value, "nbytes", 0) for sample, _ in batch for value in sample.feeds.values()
        )
        if len(chunk) >= max_length or byte_count >= _MAX_CHUNK_BYTES:
            yield chunk
            chunk = []
            byte_count = 0
    if chunk:
        yield chunk
