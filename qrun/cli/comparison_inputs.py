"""Load the two models and the samples that `qrun compare` and `qrun repair` take."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from qrun.analysis.inputs.samples import Samples
from qrun.analysis.sensitivity.model_io import Feeds, match_model_io
from qrun.analysis.sensitivity.quantized_inputs import find_integer_inputs
from qrun.cli.options import InputOptions
from qrun.graph.ir import Graph
from qrun.onnx_io.load import load_graph
from qrun.tensor_io.read import READABLE_SUFFIXES

_TYPED_SUFFIXES = frozenset((".npy", ".npz", ".pb", ".safetensors"))
"""The tensor file formats that store a dtype."""


@dataclass(frozen=True)
class SampleFeeds:
    """The feeds of each of `samples`, as a sized collection that can be iterated repeatedly."""

    samples: Samples

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[Feeds]:
        return (sample.feeds for sample in self.samples)


class ComparisonInputs(NamedTuple):
    """The float model and its samples. `files` has those of both models and of the samples."""

    reference: Graph
    feeds: SampleFeeds
    files: list[Path]


def load_comparison_inputs(
    float_model: Path, quantized_model: Path, inputs: InputOptions
) -> ComparisonInputs:
    """Load both models, reject them if they are unrelated, and only then load the samples."""
    reference = load_graph(float_model)
    quantized = load_graph(quantized_model)
    integer_names = find_integer_inputs(reference, quantized, match_model_io(reference, quantized))
    samples = _load_samples(inputs, reference, integer_names, [quantized])
    return ComparisonInputs(
        reference, SampleFeeds(samples), [*reference.files, *quantized.files, *samples.files]
    )


def _load_samples(
    inputs: InputOptions, reference: Graph, integer_names: Collection[str], other_graphs: Sequence[Graph]
) -> Samples:
    """Return the samples for `reference`, in which the inputs in `integer_names` keep their file's dtype.

    Text must also fit `other_graphs`, which may provide the tokenizer.
    """
    samples = inputs.load_samples(reference, split_oversized=True, other_graphs=other_graphs)
    suffixes = {path.suffix.lower() for path in samples.files} & set(READABLE_SUFFIXES)
    if not integer_names or not suffixes or not suffixes <= _TYPED_SUFFIXES:
        return samples
    infos = (replace(info, dtype=None) if info.name in integer_names else info for info in reference.inputs)
    return inputs.load_samples(
        replace(reference, inputs=tuple(infos)), split_oversized=True, other_graphs=other_graphs
    )
