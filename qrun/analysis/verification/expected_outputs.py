"""Load the expected values that `--expect` specifies."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qrun.analysis.verification.checks import get_output_kind, is_provided_tensor
from qrun.errors import InputError
from qrun.graph.ir import Graph, Value
from qrun.numerics.tensor_like import Array
from qrun.tensor_io.file_names import replace_non_word_characters
from qrun.tensor_io.input_specs import SampleResolver, SampleSource, match_entries
from qrun.tensor_io.read import TensorFileReader, load_entry
from qrun.tensor_io.tensor_spec import TensorFileEntry, TensorSpec, cast_if_representable

_BINARY_SUFFIXES = (".npy", ".npz", ".pb", ".safetensors", ".bin", ".raw")


class ExpectedOutputs:
    """The expected values that `--expect` specifies for `sample_count` samples.

    There is either one source per sample, or one source that stacks all samples along axis 0.
    """

    def __init__(
        self,
        graph: Graph,
        specs: Sequence[str],
        output_names: Sequence[str],
        sample_count: int,
        warn: Callable[[str], None],
    ) -> None:
        if not all(specs):
            raise InputError("--expect has an empty argument.", "Pass a file or a directory.")
        resolver = SampleResolver("output", output_names, graph.names, TensorFileReader(note=warn))
        self._sources = resolver.resolve_samples(specs)
        self.files = resolver.files
        self._graph = graph
        self._output_names = output_names
        self._sample_count = sample_count
        self._warn = warn
        self._get_entries = functools.lru_cache(1)(self._open_source)
        self._stacked_by_name: dict[str, Array] = {}
        if len(self._sources) not in (1, sample_count):
            raise InputError(
                f"--expect has {len(self._sources):,} samples, but the inputs have {sample_count:,}.",
                "Provide one expected result for each sample.",
            )

    def get_names(self, index: int) -> list[str]:
        """Return the names of the expected tensors of sample `index`, which may include intermediates."""
        return list(self._get_entries(index % len(self._sources)))

    def load_values(self, index: int, actual: Mapping[str, Value]) -> dict[str, Value]:
        """Load the expected values of sample `index`. `actual` supplies missing dtypes and shapes."""
        entries = self._get_entries(index % len(self._sources))
        return {name: self._load_value(name, entry, actual[name], index) for name, entry in entries.items()}

    def _open_source(self, index: int) -> Mapping[str, TensorFileEntry]:
        """Return the file entries of source `index` by tensor name. Warn about outputs without one."""
        source = self._sources[index]
        entries = match_entries(source.read_entries(), "output", self._output_names, self._graph.names)
        if not entries:
            raise InputError(
                f"{source.label} holds no expected output.", "Give --expect at least one tensor."
            )
        missing = [name for name in self._output_names if name not in entries]
        self._raise_if_nothing_is_computed(source, entries, missing)
        if missing:
            summary = repr(missing[0]) + (f" and {len(missing) - 1} more" if missing[1:] else "")
            if unmatched := self._find_unmatched_file(source, entries, missing):
                raise InputError(
                    f"{unmatched} matches no tensor of the model, and --expect has nothing for {summary}.",
                    f"Assign each tensor file to its output, as in --expect {missing[0]}=FILE.",
                )
            self._warn(f"--expect has nothing for {summary}.")
        return entries

    def _raise_if_nothing_is_computed(
        self, source: SampleSource, entries: Mapping[str, TensorFileEntry], missing: Sequence[str]
    ) -> None:
        """Reject a sample with only inputs and constants, unless the model has no other selected output."""
        if not all(is_provided_tensor(self._graph, name) for name in entries):
            return
        model_outputs = [info.name for info in self._graph.outputs]
        input_names = {info.name for info in self._graph.inputs}.difference(model_outputs)
        if missing or entries.keys() <= input_names:
            raise InputError(
                f"{source.label} holds only inputs or constants of the model, such as "
                f"{next(iter(entries))!r}, so no output would be compared.",
                f"Give --expect the expected value of an output, such as {[*missing, *model_outputs][0]!r}.",
            )

    def _find_unmatched_file(
        self, source: SampleSource, entries: Mapping[str, TensorFileEntry], missing: Sequence[str]
    ) -> Path | None:
        """Return a file of `source` that matches no tensor and may be meant for one of `missing`."""
        for name, entry in entries.items():
            if entry.position is None and entry.name not in (None, name):
                return entry.path  # Only the order of the arguments would assign it.
        directory = Path(source.label)
        if not directory.is_dir():
            return None
        matched_paths = {entry.path for entry in entries.values()}
        missing_stems = set(map(replace_non_word_characters, missing))
        input_stems = {replace_non_word_characters(info.name) for info in self._graph.inputs}
        for path in sorted(set(directory.iterdir()) - matched_paths):
            stem = replace_non_word_characters(path.stem)
            is_input = stem in input_stems or stem.startswith("input_")
            is_tensor = path.suffix.lower() in _BINARY_SUFFIXES and not path.name.startswith(".")
            if stem in missing_stems or (is_tensor and not is_input):
                return path
        return None

    def _load_value(self, name: str, entry: TensorFileEntry, actual: Any, index: int) -> Value:
        """Load the expected value of `name` for sample `index`, slicing it out of a stacked file."""
        spec = TensorSpec(name, kind=get_output_kind(self._graph, name, actual))
        if not isinstance(actual, np.ndarray):
            first_item = actual[0] if isinstance(actual, list) and actual else None
            return load_entry(entry, replace(spec, dtype=getattr(first_item, "dtype", None)))
        spec = replace(spec, dtype=actual.dtype, shape=actual.shape)
        if len(self._sources) == self._sample_count:
            value = load_entry(entry, spec)
        else:
            sample_shape = actual.shape[1:] if actual.shape[:1] == (1,) else actual.shape
            if name not in self._stacked_by_name:
                self._stacked_by_name[name] = load_entry(
                    entry, replace(spec, shape=(self._sample_count, *sample_shape))
                )
            stacked = self._stacked_by_name[name]
            if stacked.shape[:1] != (self._sample_count,):
                raise InputError(
                    f"{entry.path} has shape {list(stacked.shape)}, for {self._sample_count:,} samples.",
                    "Provide one entry per sample along axis 0, or a directory with one file per sample.",
                )
            value = stacked[index, ...]
            value = value.reshape(actual.shape) if value.shape == sample_shape else value
        # float64 and int64 are NumPy's defaults, so they do not indicate an intended dtype.
        has_default_dtype = isinstance(value, np.ndarray) and value.dtype in (np.float64, np.int64)
        return cast_if_representable(value, actual.dtype) if has_default_dtype else value
