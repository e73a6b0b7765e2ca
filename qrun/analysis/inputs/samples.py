"""Load the input samples of a model from files, or generate them."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, overload

from qrun.analysis.inputs.quantization import find_input_quant_params
from qrun.analysis.inputs.random import generate_random_inputs, get_dimension_names
from qrun.analysis.inputs.splitting import Batch, count_samples, is_oversized_batch, slice_sample
from qrun.errors import InputError
from qrun.graph.ir import Graph, Value, ValueInfo
from qrun.graph.shapes import format_shape, matches_shape
from qrun.runtime.input_validation import validate_feeds
from qrun.tensor_io.formats.image import IMAGE_SUFFIXES, Preprocessing
from qrun.tensor_io.input_specs import SampleResolver, SampleSource, match_entries
from qrun.tensor_io.read import TensorFileReader, load_entry, wrap_read_errors
from qrun.tensor_io.tensor_spec import TensorFileEntry, TensorSpec

if TYPE_CHECKING:
    from qrun.analysis.inputs.text_feeds import TokenSequence


class Sample(NamedTuple):
    """The inputs of one run. `name` identifies their source; `feeds` have the model's dtypes and order.

    `tokens` is the encoded text from which the feeds were built, if any.
    """

    name: str
    feeds: dict[str, Value]
    tokens: TokenSequence | None = None


@dataclass(frozen=True)
class Samples(Sequence[Sample]):
    """A non-empty sequence of samples, loaded on each access so that memory does not grow with its length.

    `files` lists the input files, which no output may overwrite. `notes` lists the warnings issued so far.
    `source_names` has the path of the file or directory of each sample, unless the samples are text.
    """

    loaders: Sequence[Callable[[], Sample]]
    files: Sequence[Path]
    notes: Sequence[str]
    source_names: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.loaders)

    def __iter__(self) -> Iterator[Sample]:
        return (load_sample() for load_sample in self.loaders)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Samples: ...
    def __getitem__(self, index: int | slice) -> Sample | Samples:
        if isinstance(index, slice):
            return Samples(self.loaders[index], self.files, self.notes, self.source_names[index])
        return self.loaders[index]()

    def get_single_sample(self) -> Sample:
        """Return the single sample. Raise InputError if there are several."""
        if len(self) > 1:
            raise InputError(
                f"the inputs hold {len(self):,} samples.", "Pass exactly one sample to this command."
            )
        return self[0]


def load_input_samples(
    graph: Graph,
    specs: Sequence[str | os.PathLike[str]] = (),
    *,
    seed: int | None = None,
    dims: Mapping[str, int] | None = None,
    split: Literal["never", "oversized", "always"] = "never",
    preprocessing: Preprocessing | None = None,
    ignored_key: str = "",
    on_note: Callable[[str], None] = lambda text: None,
) -> Samples:
    """Return the samples that `specs` name, in the syntax of `--inputs`.

    If `seed` is not None, missing inputs are generated at random. `split` selects when each entry along
    axis 0 is a separate sample; "oversized" splits only a batch that exceeds the declared shape.
    `ignored_key` names a tensor in the files that is not an input, such as the targets.
    """
    notes: list[str] = []

    @functools.cache
    def warn(text: str) -> None:
        notes.append(text)
        on_note(text)

    sizes = resolve_dimension_names(graph, dims or {})
    input_specs = {info.name: create_input_spec(info, sizes) for info in graph.inputs}
    if preprocessing and preprocessing.normalizes:
        for info in graph.inputs:
            input_specs[info.name] = replace(
                input_specs[info.name], quant_params=find_input_quant_params(graph, info)
            )
    required_names = [info.name for info in graph.required_inputs]
    resolver = SampleResolver(
        "input", required_names, input_specs, TensorFileReader(preprocessing or Preprocessing(), warn)
    )
    sources = resolver.resolve_samples([os.fspath(spec) for spec in specs]) or [SampleSource("random", list)]
    has_images = any(map(_is_image, resolver.files))
    if preprocessing not in (None, Preprocessing()) and not has_images:
        raise InputError(
            "preprocessing options are set, but no input is an image.",
            "Remove the options: tensor files are not preprocessed.",
        )

    def match_source(source: SampleSource) -> Mapping[str, TensorFileEntry]:
        entries = source.read_entries()
        if ignored_key and ignored_key in (entry.name for entry in entries):
            entries = [entry for entry in entries if entry.name != ignored_key]
            if len(entries) == len(required_names) == 1:  # As in a data set of `images` and `labels`.
                entries = [replace(entries[0], name=None, position=None)]
        if {entry.name for entry in entries}.issuperset(required_names):
            if unknown_names := [
                entry.name for entry in entries if entry.name and entry.name not in input_specs
            ]:
                warn(f"ignored {', '.join(map(repr, unknown_names))}: the model has no such input.")
            entries = [entry for entry in entries if not entry.name or entry.name in input_specs]
        return match_entries(entries, "input", required_names, input_specs)

    @functools.lru_cache(1)  # The samples of a split file are loaded consecutively.
    def open_batches(source: SampleSource) -> dict[str, Batch]:
        batches = {}
        for name, entry in match_source(source).items():
            with wrap_read_errors(entry.path):
                stored = entry.open_rows()
            batches[name] = stored or load_entry(entry, input_specs[name])
        return batches

    @functools.lru_cache(1)
    def read_source(source: SampleSource) -> dict[str, Value]:
        return {name: load_entry(entry, input_specs[name]) for name, entry in match_source(source).items()}

    def load_sample(source: SampleSource, slice_index: int | None) -> Sample:
        label = source.label if slice_index is None else f"{source.label}[{slice_index}]"
        if slice_index is None:
            feeds = read_source(source)
        else:
            batches = open_batches(source).items()
            with wrap_read_errors(Path(label)):
                feeds = {name: slice_sample(batch, input_specs[name], slice_index) for name, batch in batches}
        if seed is not None:
            feeds = {**generate_random_inputs(graph, seed, sizes, feeds, warn), **feeds}
        return Sample(label, _validate_sample(graph, feeds, input_specs, label))

    loaders = []
    source_names = []
    for source in sources:
        sample_count = None
        # An image is one sample, so it need not be decoded to count them.
        if split != "never" and (len(required_names) > 1 or not _is_image(source.label)):
            sample_count = count_samples(open_batches(source), input_specs, split == "always", source.label)
        loaders += [
            functools.partial(load_sample, source, slice_index)
            for slice_index in (range(sample_count) if sample_count else [None])
        ]
        source_names += [source.label] * (sample_count or 1)
    return Samples(loaders, resolver.files, notes, source_names)


def _is_image(path: str | Path) -> bool:
    return os.path.splitext(path)[1].lower() in IMAGE_SUFFIXES


def create_input_spec(info: ValueInfo, dims: Mapping[str, int]) -> TensorSpec:
    """Return the spec of the input `info`, with the sizes in `dims` substituted for dynamic dimensions."""
    shape = None
    if info.shape is not None:
        shape = tuple(
            size if isinstance(size, int) else dims.get(name, size)
            for size, name in zip(info.shape, get_dimension_names(info), strict=True)
        )
    return TensorSpec(info.name, info.dtype, shape, info.kind)


def apply_input_shapes(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> tuple[Graph, dict[str, int]]:
    """Return `graph` with `shapes` for its inputs of unknown rank, and the dimension sizes that they imply.

    `shapes` is keyed by input name. The empty name means the model's only input.
    """
    infos = {info.name: info for info in graph.inputs}
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        info = graph.required_inputs[0] if not name and len(graph.required_inputs) == 1 else infos.get(name)
        if info is None:
            names = ", ".join(repr(info.name) for info in graph.required_inputs[:4])
            raise InputError(
                f"the model has no input {name!r}." if name else "--shape names no input.",
                f"Pass --shape NAME={'x'.join(map(str, shape))} with an input such as {names}.",
            )
        if info.shape is None:
            infos[info.name] = replace(info, shape=shape)
            continue
        if not matches_shape(shape, info.shape):
            raise InputError(
                f"--shape is {format_shape(shape)}, but input {info.name!r} is {format_shape(info.shape)}.",
                "Keep the model's rank and static dimensions.",
            )
        for dimension, size in zip(get_dimension_names(info), shape, strict=True):
            if dimension and sizes.setdefault(dimension, size) != size:
                raise InputError(
                    f"--shape sets the dimension {dimension!r} to both {sizes[dimension]} and {size}.",
                    "Use one size for it.",
                )
    return replace(graph, inputs=tuple(infos.values())) if shapes else graph, sizes


def resolve_dimension_names(graph: Graph, dims: Mapping[str, int]) -> dict[str, int]:
    """Return `dims` keyed by the model's dimension names. A key may be an unambiguous prefix of one."""
    dynamic_names = list(
        dict.fromkeys(name for info in graph.inputs for name in get_dimension_names(info) if name)
    )
    sizes = {}
    for name, size in dims.items():
        matches = (
            [name] if name in dynamic_names else [other for other in dynamic_names if other.startswith(name)]
        )
        if len(matches) != 1:
            raise InputError(
                f"the model has no dynamic dimension {name!r}.",
                f"--dim takes {', '.join(map(repr, dynamic_names))}."
                if dynamic_names
                else "All its dimensions are static, so remove --dim.",
            )
        sizes[matches[0]] = size
    return sizes


def _validate_sample(
    graph: Graph, feeds: Mapping[str, Value], input_specs: Mapping[str, TensorSpec], label: str
) -> dict[str, Value]:
    """Return `feeds` in the model's dtypes and input order. `label` names the sample in errors."""
    missing = [info for info in graph.required_inputs if info.name not in feeds and info.kind != "optional"]
    if missing:
        descriptions = [
            f"{info.name!r} ({info.dtype} {format_shape(info.shape or ())})" for info in missing[:4]
        ]
        more = f" and {len(missing) - 4} more" if len(missing) > 4 else ""
        raise InputError(
            f"missing input{'s' * (len(missing) > 1)}: {', '.join(descriptions)}{more}.",
            "Provide a file for each with --inputs NAME=FILE, or add --random.",
        )
    try:
        validated = validate_feeds(graph, feeds)
    except InputError as error:
        is_batched = any(is_oversized_batch(value, input_specs[name]) for name, value in feeds.items())
        remedy = (
            "Add --split to run each entry along the first axis as a sample." if is_batched else error.remedy
        )
        raise InputError(f"{label}: {error.cause}", remedy) from None
    return {name: validated[name] for name in input_specs if name in validated}
