"""Run one model on a sample, and reduce its output to what the task measures."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qrun.analysis.evaluation.model_set import (
    LoadedModel,
    find_fixed_batch_size,
    get_output_info,
    has_batch_statistics,
    relax_fixed_batch,
    select_output,
)
from qrun.analysis.inputs.samples import Sample
from qrun.analysis.inputs.text_feeds import TextFeedBuilder
from qrun.analysis.quality.embeddings import pool_embeddings
from qrun.analysis.quality.positions import find_valid_positions
from qrun.analysis.quality.task import Task
from qrun.analysis.sensitivity.float_io import add_float_io
from qrun.analysis.sensitivity.model_io import IoMapping, match_model_io
from qrun.errors import InputError, ModelError, QrunError
from qrun.graph.dtypes import is_float, is_integer
from qrun.graph.ir import Graph, Value, ValueInfo
from qrun.graph.op_traits import DATA_MOVEMENT_OPS
from qrun.graph.text_inputs import find_token_input
from qrun.numerics.tensor_like import Array
from qrun.session import Session

_WARMUP_SHAPE_COUNT = 2  # The first two shapes can each cause a compilation, and later ones rarely do.
_SIGMOID_OPS = ("Sigmoid", "QLinearSigmoid", "HardSigmoid")
_VALUE_PRESERVING_OPS = {*DATA_MOVEMENT_OPS, "QuantizeLinear", "DequantizeLinear", "Cast"}


@dataclass(frozen=True)
class ModelOutput:
    """`values` is [class] scores or a scalar class index, [position, vocabulary] logits, or an embedding.

    `next_tokens` has a language model's target at each position. `latency_ms` is None if the run compiled.
    """

    values: Array
    next_tokens: Array | None
    latency_ms: float | None


class ModelRunner:
    """Runs `model` on samples that were read for the graph `primary`. It is picklable until its first run."""

    def __init__(
        self, model: LoadedModel, primary: Graph, task: Task, create_session: Callable[..., Session]
    ) -> None:
        self.name = model.name
        graph = model.graph
        # Exporters give inner tensors generic names, so another model's output name counts only as an output.
        output_names = {info.name for info in graph.outputs}
        is_inner_tensor = task.output not in {info.name for info in primary.outputs}
        has_output = task.output in (graph.names if is_inner_tensor else output_names)
        self._task = task if has_output else Task(task.name, select_output(graph, task.name))
        self._source_names = _match_inputs(model, primary)
        self._graph = _add_conversions(graph, primary, self._source_names, self._task)
        self._fixed_batch_size = size = find_fixed_batch_size(graph)
        self.samples_per_run = size if size and not has_batch_statistics(graph) else 1
        self._batched_names = {info.name for info in graph.required_inputs} if size else set()
        self._create_session = create_session
        self._warm_shapes: set[tuple[object, ...]] = set()

    @functools.cached_property
    def _session(self) -> Session:
        return self._create_session(self._graph, outputs=[self._task.output])

    @functools.cached_property
    def _text_feed_builder(self) -> TextFeedBuilder:
        return TextFeedBuilder(self._graph)

    def run_samples(self, samples: Iterable[Sample]) -> Iterator[ModelOutput]:
        """Yield the output for each of `samples`. Consecutive ones of equal shapes share a fixed batch."""
        pairs = ((sample, self._build_feeds(sample)) for sample in samples)
        if self.samples_per_run == 1:
            for pair in pairs:
                yield from self._run_batch([pair])
            return
        for _, group in itertools.groupby(pairs, lambda pair: self._get_batch_key(pair[1])):
            for batch in itertools.batched(group, self.samples_per_run, strict=False):
                yield from self._run_batch(batch)

    def _get_batch_key(self, feeds: Mapping[str, Value]) -> object:
        """Return a value that is equal for the samples that can share a run."""
        if feeds.keys() != self._batched_names:
            return object()  # An input without a batch axis can differ between samples.
        return [getattr(value, "shape", None) for value in feeds.values()]

    def _run_batch(self, batch: Sequence[tuple[Sample, dict[str, Value]]]) -> list[ModelOutput]:
        """Run the model once on the pairs of a sample and its feeds in `batch`."""
        sample, feeds = batch[0]
        size = self._fixed_batch_size
        with self._wrap_errors(sample.name if len(batch) == 1 else f"{sample.name} to {batch[-1][0].name}"):
            if size is None:
                return [self._reduce_output(sample, feeds, *self._run_timed(feeds))]
            rows = [batch[index % len(batch)][1] for index in range(size)]
            stacked = {
                name: np.concatenate([np.asarray(row[name]) for row in rows])
                for name in self._batched_names & feeds.keys()
            }
            output, latency_ms = self._run_timed(feeds | stacked)
            if output.shape[:1] != (size,):
                raise self._make_shape_error(output, f"the batch size {size} on its first axis")
            return [
                self._reduce_output(*pair, output[index : index + 1], latency_ms)
                for index, pair in enumerate(batch)
            ]

    @contextlib.contextmanager
    def _wrap_errors(self, sample_name: str) -> Iterator[None]:
        try:
            yield
        except QrunError as error:
            raise type(error)(f"{self.name}, on {sample_name}: {error.cause}", error.remedy) from None

    def _reduce_output(
        self, sample: Sample, feeds: Mapping[str, Value], output: Array, latency_ms: float | None
    ) -> ModelOutput:
        if self._task.name == "classification":
            return ModelOutput(self._select_scores(output), None, latency_ms)
        is_valid = _find_sample_positions(sample, feeds, output)
        if self._task.name == "language-model":
            return ModelOutput(*self._select_predictions(output, feeds, is_valid), latency_ms)
        vectors = pool_embeddings(output, None if is_valid is None else is_valid[None])
        if len(vectors) != 1:
            raise self._make_shape_error(output, "one embedding, or one for each token")
        return ModelOutput(vectors[0], None, latency_ms)

    def _build_feeds(self, sample: Sample) -> dict[str, Value]:
        """Return the feeds of `sample`. For a fixed batch size, they are one row of the batch."""
        feeds: dict[str, Value] = {}
        if sample.tokens:
            with self._wrap_errors(sample.name):
                feeds = self._text_feed_builder.build_feeds(sample.tokens)
            feeds |= {name: np.asarray(feeds[name])[:1] for name in self._batched_names & feeds.keys()}
        for info in self._graph.inputs:
            source_name = self._source_names.get(info.name, info.name)
            if info.name in feeds or source_name not in sample.feeds:
                continue
            value = sample.feeds[source_name]
            is_float_input = info.dtype is not None and is_float(info.dtype)
            if is_float_input and isinstance(value, np.ndarray) and is_float(value.dtype):
                value = value.astype(info.dtype, copy=False)
            feeds[info.name] = value
        return feeds

    def _run_timed(self, feeds: Mapping[str, Value]) -> tuple[Array, float | None]:
        session = self._session
        shapes = tuple(getattr(value, "shape", None) for value in feeds.values())
        is_warm = shapes in self._warm_shapes or len(self._warm_shapes) >= _WARMUP_SHAPE_COUNT
        if not is_warm:
            if not self._warm_shapes:  # The first sample runs twice, so that even a single one is timed.
                session.run(feeds)
                is_warm = True
            self._warm_shapes.add(shapes)
        start_ns = time.perf_counter_ns()
        output = session.run(feeds)[self._task.output]
        latency_ms = (time.perf_counter_ns() - start_ns) / 1e6
        if not isinstance(output, np.ndarray) or not (is_float(output.dtype) or is_integer(output.dtype)):
            raise ModelError(
                f"output {self._task.output!r} is not a numeric tensor.", "Name another with --output."
            )
        return output, latency_ms if is_warm else None

    def _select_scores(self, output: Array) -> Array:
        scores = np.squeeze(output)
        if scores.ndim > 1 or not scores.size:
            raise self._make_shape_error(output, "one score for each class")
        if scores.ndim == 0 and is_float(scores.dtype):  # A binary classifier has one score, for class 1.
            return np.array([self._binary_threshold, float(scores)])
        return scores.astype(np.float64) if scores.ndim else scores.astype(np.int64)

    @functools.cached_property
    def _binary_threshold(self) -> float:
        """0.5 if the output is a probability, or 0 if it is a logit."""
        node = self._graph.producers.get(self._task.output)
        while node and node.op_type in _VALUE_PRESERVING_OPS:
            node = self._graph.producers.get(node.inputs[0])
        return 0.5 if node and node.op_type in _SIGMOID_OPS else 0.0

    def _select_predictions(
        self, output: Array, feeds: Mapping[str, Value], is_valid: Array | None
    ) -> tuple[Array, Array]:
        """Return the logits at each position that a valid token follows, and those tokens."""
        token_input = find_token_input(self._graph)
        token_ids = feeds[token_input.name] if token_input else None
        if not isinstance(token_ids, np.ndarray):
            raise ModelError("the model has no input for token IDs.", "Choose another --task.")
        has_repeated_rows = (token_ids == np.atleast_2d(token_ids)[0]).all()  # They fill a fixed batch.
        if output.shape[:-1] != token_ids.shape:
            raise self._make_shape_error(output, "logits for each token")
        sequences = output.reshape(-1, *output.shape[-2:])
        if len(sequences) > 1 and not has_repeated_rows:
            raise self._make_shape_error(output, "one sequence in each sample")
        logits = sequences[0, :-1]
        next_tokens = np.atleast_2d(token_ids)[0, 1:]
        if is_valid is not None and not is_valid.all():
            is_predicted = is_valid[:-1] & is_valid[1:]
            logits = logits[is_predicted]
            next_tokens = next_tokens[is_predicted]
        if next_tokens.size and not 0 <= next_tokens.min() <= next_tokens.max() < logits.shape[1]:
            raise self._make_shape_error(output, f"a logit for token ID {next_tokens.max()}")
        return logits, next_tokens

    def _make_shape_error(self, output: Array, requirement: str) -> InputError:
        return InputError(
            f"output {self._task.output!r} has shape {list(output.shape)}, "
            f"but the task {self._task.name} needs {requirement}.",
            "Choose another --task or --output, or measure it with `qrun compare`.",
        )


def _find_sample_positions(sample: Sample, feeds: Mapping[str, Value], output: Array) -> Array | None:
    """Return a mask of the sample's positions that are not padding, or None if it is not a sequence."""
    is_valid = find_valid_positions(feeds)
    if is_valid is not None:
        return is_valid[0]
    if sample.tokens and output.ndim == 3:
        return np.arange(output.shape[1]) < len(sample.tokens.ids)
    return None


def _match_inputs(model: LoadedModel, primary: Graph) -> dict[str, str]:
    """Map the inputs of `model` to those of `primary`, unless they have the same names or take tokens."""
    names = {info.name for info in model.graph.required_inputs}
    if names <= {info.name for info in primary.inputs} or (
        find_token_input(primary) and len(names) != len(primary.required_inputs)
    ):
        return {}
    try:
        graphs = (replace(relax_fixed_batch(graph), outputs=()) for graph in (primary, model.graph))
        return match_model_io(*graphs).inputs
    except ModelError as error:
        raise ModelError(f"{model.name}: {error.cause}", "Pass models that take the same inputs.") from None


def _add_conversions(graph: Graph, primary: Graph, source_names: Mapping[str, str], task: Task) -> Graph:
    """Return `graph` with float inputs wherever `primary` has them, and an output that is not quantized."""
    primary_dtypes = {info.name: info.dtype for info in primary.inputs}
    inputs = [
        ValueInfo(info.name, dtype)
        for info in graph.required_inputs
        if _is_quantized(info)
        and (dtype := primary_dtypes.get(source_names.get(info.name, info.name))) is not None
        and is_float(dtype)
    ]
    output = get_output_info(graph, task.output)
    # Quantization keeps the order of class scores, so they need no scale.
    has_class_scores = task.name == "classification" and (output.shape or (0,))[-1] != 1
    needs_scale = _is_quantized(output) and not has_class_scores
    outputs = [ValueInfo(output.name, np.dtype(np.float32))] if needs_scale else []
    io_mapping = IoMapping(*({info.name: info.name for info in infos} for infos in (inputs, outputs)))
    return add_float_io(graph, Graph((), tuple(inputs), tuple(outputs), {}), io_mapping)


def _is_quantized(info: ValueInfo) -> bool:
    return info.dtype is not None and is_integer(info.dtype) and info.dtype.itemsize <= 2
