"""Match each file of a device dump to the model tensor that it holds."""

import csv
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from qrun.analysis.golden_vectors.manifest import iter_computed_files, list_manifest_files, read_manifest
from qrun.errors import InputError
from qrun.graph.ir import Graph
from qrun.numerics.tensor_like import Array
from qrun.tensor_io.file_names import get_natural_sort_key, replace_non_word_characters
from qrun.tensor_io.read import list_tensors, load_entry, read_tensor, wrap_read_errors
from qrun.tensor_io.tensor_spec import TensorSpec

type DumpSource = str | os.PathLike[str] | Mapping[str, Array]
RAW_SUFFIXES = (".bin", ".raw")
_SINGLE_TENSOR_SUFFIXES = (*RAW_SUFFIXES, ".npy", ".pb")
_UNREAD_TENSOR_SUFFIXES = (".safetensors", ".csv", ".tsv", ".dat", ".hex", ".mem", ".pt")
_SNIFFED_BYTES = 4096
"""The length of the file prefix that is read to distinguish a tensor from a log."""
_NUMBER_PATTERN = re.compile(rb"[+-]?(\d[\d.]*(e[+-]?\d+)?|(0x)?[\da-f]+|nan|inf)", re.IGNORECASE)


@dataclass(frozen=True)
class DumpFile:
    """One tensor in a dump, which `read` loads on demand and `label` names in messages.

    `read` returns bytes as uint8 if `raw` is set. `in_model_layout` is set if a manifest specifies the
    layout.
    """

    label: str
    read: Callable[[], Array]
    raw: bool = False
    in_model_layout: bool = False


@dataclass
class Dump:
    """The files of a dump, by the name of the tensor that they hold.

    `accumulators` is keyed by the layer's output tensor. `ignored` lists the files that are not compared.
    `unmatched` lists those of them that may hold a computed tensor, unlike weights and logs.
    """

    tensors: dict[str, list[DumpFile]] = field(default_factory=dict)
    accumulators: dict[str, list[DumpFile]] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)

    def add_unmatched(self, labels: Sequence[str]) -> None:
        self.ignored += labels
        self.unmatched += labels


def open_dump(source: DumpSource, graph: Graph, names: Mapping[str, str]) -> Dump:
    """Match the files of `source` to the tensors of `graph`.

    `names` maps file names to tensor names, or tensor names to file names.
    """
    if isinstance(source, Mapping):
        array_entries = [(key, DumpFile(key, partial(np.asarray, source[key]))) for key in source]
        return _match_entries(array_entries, graph, names)
    path = Path(source)
    manifest = read_manifest(path) if path.is_dir() else None
    with wrap_read_errors(path):
        path.stat()
        paths = sorted(_walk_files(path), key=get_natural_sort_key) if path.is_dir() else [path]
    root = path if path.is_dir() else path.parent
    exported = list_manifest_files(path, manifest) if manifest else set()
    labels = {file: file.relative_to(root).as_posix() for file in paths if file not in exported}
    entries = {file: _list_entries(file, label, file == path) for file, label in labels.items()}
    dump = _match_entries([entry for group in entries.values() for entry in group], graph, names)
    tensor_stems = _index_by_file_stem(graph.producers.keys() - dump.tensors.keys())
    mapped_names = {*names, *names.values()}
    for file, label in labels.items():
        if entries[file]:
            continue
        stems = {label, label.removesuffix(file.suffix)}
        is_named = any(stem in tensor_stems or stem in mapped_names for stem in stems)
        if is_named or file.suffix.lower() in _UNREAD_TENSOR_SUFFIXES or _may_hold_tensor(file):
            dump.add_unmatched([label])
        else:
            dump.ignored.append(label)
    for name, is_accumulator, label, read in iter_computed_files(path, manifest) if manifest else ():
        if name not in graph.names:
            dump.add_unmatched([label])
        elif name not in graph.constants:
            files = dump.accumulators if is_accumulator else dump.tensors
            files.setdefault(name, []).append(DumpFile(label, read, in_model_layout=True))
    return dump


def _may_hold_tensor(path: Path) -> bool:
    """Return whether `path` is unreadable, binary or mostly numbers, unlike a log or a script."""
    try:
        with path.open("rb") as file:
            head = file.read(_SNIFFED_BYTES)
    except OSError:
        return True
    if re.search(rb"[\x00-\x06\x0e-\x1a]", head):
        return True
    tokens = re.findall(rb"[\w.+-]+", head)
    return 2 * sum(map(bool, map(_NUMBER_PATTERN.fullmatch, tokens))) > len(tokens)


def _walk_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files, dangling links and unreadable directories below `directory`, following links."""
    ancestors |= {directory.resolve()}
    for path in directory.iterdir():
        if path.name.startswith("._"):  # macOS stores metadata in such files on other file systems.
            continue
        if not os.path.isdir(path):
            if os.path.isfile(path) or not os.path.exists(path):
                yield path
        elif not os.access(path, os.R_OK | os.X_OK):
            yield path
        elif path.resolve() not in ancestors:
            yield from _walk_files(path, ancestors)


def _index_by_file_stem(tensor_names: Iterable[str]) -> dict[str, list[str]]:
    """Return the tensors that each file name without its extension can denote."""
    index: dict[str, list[str]] = {}
    for name in tensor_names:
        # An unescaped name with slashes becomes a path with subdirectories.
        for stem in {
            name,
            name.lstrip("/"),
            replace_non_word_characters(name),
            re.sub(r"\W", "_", name, flags=re.ASCII),
        }:
            index.setdefault(stem, []).append(name)
    return index


def _list_entries(path: Path, label: str, is_entire_dump: bool) -> list[tuple[str, DumpFile]]:
    """Return the name and file of each tensor in `path`.

    A file with an unknown suffix is read only if it is the entire dump (`is_entire_dump`).
    """
    suffix = path.suffix.lower()
    if suffix in RAW_SUFFIXES:
        return [(label[: -len(suffix)], DumpFile(label, lambda: _read_bytes(path), raw=True))]
    if suffix in _SINGLE_TENSOR_SUFFIXES:
        return [(label[: -len(suffix)], DumpFile(label, lambda: read_tensor(path)))]
    if suffix != ".npz" and not is_entire_dump:
        return []
    return [
        (entry.name, DumpFile(f"{label}:{entry.name}", partial(load_entry, entry, TensorSpec())))
        for entry in list_tensors(path)
        if entry.name
    ]


def _read_bytes(path: Path) -> Array:
    with wrap_read_errors(path):
        return np.fromfile(path, np.uint8)


def _match_entries(entries: list[tuple[str, DumpFile]], graph: Graph, names: Mapping[str, str]) -> Dump:
    """Assign each (file stem, file) of `entries` to a tensor, or raise `InputError` if that is ambiguous."""
    tensor_stems = _index_by_file_stem((*(info.name for info in graph.required_inputs), *graph.producers))
    weight_stems = _index_by_file_stem(graph.constants.keys() - {info.name for info in graph.outputs})
    tensor_by_file = _normalize_name_map(
        names, graph, {text for stem, file in entries for text in (stem, file.label)}
    )
    candidates = [
        [target]
        if (target := tensor_by_file.get(file.label, tensor_by_file.get(stem)))
        else tensor_stems.get(stem, [])
        for stem, file in entries
    ]
    mapped_tensors = set(tensor_by_file.values())
    resolved_tensors = {*mapped_tensors, *(matches[0] for matches in candidates if len(matches) == 1)}
    dump = Dump()
    for (stem, file), matches in zip(entries, candidates, strict=True):
        if stem not in tensor_by_file and file.label not in tensor_by_file:
            matches = [name for name in matches if name not in mapped_tensors]
        if len(matches) > 1:
            matches = [name for name in matches if name not in resolved_tensors] or matches
        if len(matches) > 1:
            raise InputError(
                f"the name of {file.label} is ambiguous: it matches {' and '.join(map(repr, matches))}.",
                "Specify its tensor with --map FILE.",
            )
        if not matches and stem not in tensor_stems and stem not in weight_stems:
            dump.add_unmatched([file.label])
        elif not matches or matches[0] in graph.constants:
            dump.ignored.append(file.label)
        elif matches[0] in dump.tensors:
            raise InputError(
                f"the dump is ambiguous: {dump.tensors[matches[0]][0].label} and {file.label} both hold "
                f"{matches[0]!r}.",
                "Remove one, or choose one with --map FILE.",
            )
        else:
            dump.tensors[matches[0]] = [file]
    return dump


def _normalize_name_map(names: Mapping[str, str], graph: Graph, files: set[str]) -> dict[str, str]:
    """Return `names` as a map from file to tensor, without the entries for files not in `files`."""
    forward_count = sum(file in files and tensor in graph.names for file, tensor in names.items())
    backward_count = sum(file in files and tensor in graph.names for tensor, file in names.items())
    pairs = names.items() if forward_count >= backward_count else [pair[::-1] for pair in names.items()]
    for file, tensor in pairs:
        if file in files and tensor not in graph.names:
            raise InputError(
                f"the name map pairs {file} with the tensor {tensor!r}, which is not in the model.",
                "Use the name of a node output in that entry.",
            )
    if names and not (forward_count or backward_count):
        raise InputError(
            "no entry of the map pairs a file of the dump with a tensor of the model.",
            "Give each file's name as it appears in the dump, then its tensor's name.",
        )
    return {file: tensor for file, tensor in pairs if file in files}


def read_name_map(path: Path) -> dict[str, str]:
    """Read a JSON object, or two names per line separated by a tab, comma, semicolon, `=` or spaces."""
    remedy = 'Write {"file.bin": "tensor"} as JSON, or "file.bin,tensor" on each line.'
    with wrap_read_errors(path):
        try:
            text = path.read_text("utf-8-sig")
            pairs = (
                json.loads(text, object_pairs_hook=list) if text.lstrip()[:1] == "{" else _parse_rows(text)
            )
        except (ValueError, csv.Error) as error:
            raise InputError(f"invalid name map: {error}.", remedy) from None
        for pair in pairs:
            if len(pair) != 2 or not all(isinstance(name, str) for name in pair):
                raise InputError(f"the entry {list(pair)} is not a pair of names.", remedy)
        names = dict(pairs)
        if duplicate := next((first for first, second in pairs if names[first] != second), None):
            raise InputError(
                f"the name map is ambiguous: {duplicate!r} has two entries.", "Keep one of them."
            )
    return names


def _parse_rows(text: str) -> list[list[str]]:
    """Split `text` into rows of fields, with the delimiter that gives the most two-field rows."""
    lines = [line for line in map(str.strip, text.splitlines()) if line.strip(",;") and line[0] != "#"]
    tables = [
        [
            [token.strip() for token in row if token.strip()]
            for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        ]
        for delimiter in "\t,;= "
    ]
    return max(tables, key=lambda rows: sum(len(row) == 2 for row in rows))
