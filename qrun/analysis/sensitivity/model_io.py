"""The inputs and outputs that two models share, and the batches that go through them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qrun.errors import ModelError
from qrun.graph.ir import Graph, Value, ValueInfo
from qrun.graph.shapes import format_shape
from qrun.runtime.input_validation import validate_feeds

type Feeds = Mapping[str, object]
MODEL_ORDER_REMEDY = "Give the float model first, then a model that was quantized from it."

_MAX_BATCH_ELEMENTS = 1 << 20
"""Limits the elements of a batch's largest input, since all its activations are in memory at once."""
_ELEMENTS_PER_TOKEN = 256
"""The approximate number of floats that one element of an integer input expands to in an embedding."""


@dataclass(frozen=True)
class IoMapping:
    """Maps the quantized model's input and output names to the float model's."""

    inputs: dict[str, str]
    outputs: dict[str, str]

    def rename_feeds(self, feeds: Mapping[str, Value]) -> dict[str, Value]:
        """Return the float model's `feeds` under the quantized model's input names."""
        quantized_names = {reference_name: name for name, reference_name in self.inputs.items()}
        return {quantized_names.get(name, name): value for name, value in feeds.items()}


def match_model_io(reference: Graph, quantized: Graph) -> IoMapping:
    """Match the inputs and outputs of two models. Raise ModelError if their counts or shapes conflict.

    If the models have different numbers of outputs, only those with a common name are matched.
    """
    inputs = _match_io("input", quantized.required_inputs, reference.required_inputs)
    common_names = {info.name for info in quantized.outputs} & {info.name for info in reference.outputs}
    output_lists = quantized.outputs, reference.outputs
    if common_names and len(output_lists[0]) != len(output_lists[1]):
        return IoMapping(
            inputs,
            _match_io("output", *([i for i in infos if i.name in common_names] for infos in output_lists)),
        )
    return IoMapping(inputs, _match_io("output", *output_lists))


def _match_io(
    direction: str, quantized: Sequence[ValueInfo], reference: Sequence[ValueInfo]
) -> dict[str, str]:
    """Map the names in `quantized` to those in `reference`: by name where they agree, else by position."""
    if len(quantized) != len(reference):
        raise ModelError(
            f"the models are unrelated: the number of {direction}s is {len(reference)} in the first and "
            f"{len(quantized)} in the second.",
            MODEL_ORDER_REMEDY,
        )
    reference_by_name = {info.name: info for info in reference}
    unmatched = iter(info for info in reference if info.name not in {other.name for other in quantized})
    pairs = [(info, reference_by_name.get(info.name) or next(unmatched)) for info in quantized]
    for a, b in pairs:
        descriptions = [f"{info.dtype} {format_shape(info.shape or ())}" for info in (b, a)]
        difference = (
            f"{direction} {b.name!r} is {descriptions[0]} in the first and {descriptions[1]} in the second."
        )
        if (
            a.shape
            and b.shape
            and (
                len(a.shape) != len(b.shape) or any(map(_dimensions_conflict, a.shape, b.shape, strict=True))
            )
        ):
            raise ModelError(f"the models are unrelated: {difference}", MODEL_ORDER_REMEDY)
    return {a.name: b.name for a, b in pairs}


def _dimensions_conflict(a: object, b: object) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a != b


@dataclass(frozen=True)
class Batch:
    """The feeds of `sample_count` samples, out of `unsplit_sample_count` that the caller passed together.

    `divisible` is true if there are several samples and both models have a dynamic batch dimension.
    """

    feeds: dict[str, Value]
    sample_count: int
    unsplit_sample_count: int
    divisible: bool

    def slice_samples(self, start: int, count: int) -> Batch:
        """Return up to `count` samples from index `start`, or the entire batch if it is not divisible."""
        if not self.divisible or count >= self.sample_count:
            return self
        # A divisible batch holds only arrays.
        feeds: dict[str, Value] = {
            name: value[start : start + count]
            for name, value in self.feeds.items()
            if isinstance(value, np.ndarray)
        }
        return replace(self, feeds=feeds, sample_count=min(count, self.sample_count - start))


def split_into_batches(samples: Iterable[Feeds], reference: Graph, quantized: Graph) -> Iterator[Batch]:
    """Yield `samples` as validated batches, and split those that exceed `_MAX_BATCH_ELEMENTS`."""
    shapes = [info.shape for graph in (reference, quantized) for info in graph.required_inputs]
    has_dynamic_batch = all(shape and not isinstance(shape[0], int) for shape in shapes)
    for sample in samples:
        feeds = validate_feeds(reference, sample)
        sizes = {len(x) if isinstance(x, np.ndarray) and x.ndim > 1 else 0 for x in feeds.values()}
        sample_count = sizes.pop() if len(sizes) == 1 else 0
        batch = Batch(
            feeds=feeds,
            sample_count=sample_count or 1,
            unsplit_sample_count=sample_count or 1,
            divisible=has_dynamic_batch and sample_count > 1,
        )
        if not batch.divisible:
            yield batch
            continue
        arrays = (x for x in feeds.values() if isinstance(x, np.ndarray))
        element_count = max(
            x.size * (_ELEMENTS_PER_TOKEN if x.dtype in (np.int32, np.int64) else 1) for x in arrays
        )
        batch_size = math.ceil(sample_count / max(1, math.ceil(element_count / _MAX_BATCH_ELEMENTS)))
        yield from (batch.slice_samples(start, batch_size) for start in range(0, sample_count, batch_size))
