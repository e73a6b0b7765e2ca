"""Resolve the arguments of `--inputs` or `--expect` to samples, and match their tensors to a model's."""

import contextlib
import functools
import itertools
import os
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from qrun.errors import InputError
from qrun.tensor_io.file_names import get_natural_sort_key, replace_non_word_characters
from qrun.tensor_io.formats.image import IMAGE_SUFFIXES
from qrun.tensor_io.onnx_test_data import DATA_SET_PREFIX, find_data_sets, find_numbered_files, read_data_set
from qrun.tensor_io.read import READABLE_SUFFIXES, TensorFileReader, wrap_read_errors
from qrun.tensor_io.tensor_spec import TensorFileEntry

_NAME_SEPARATORS = (":=", "=", ":")
_METADATA_SUFFIXES = {".txt", ".csv", ".tsv", ".json"}  # As in README.txt beside class directories.
_LIST_SUFFIXES = (".list", ".lst")
_LIST_DETECTION_BYTES = 1 << 14  # Enough for the first lines, without reading a large table of numbers.
_MAX_LISTED_NAMES = 12  # Keeps an error message short for a model with many inputs or outputs.


class SampleSource(NamedTuple):
    """One sample, loaded lazily. `read_entries()` returns its entries, and `label` names it in reports."""

    label: str
    read_entries: Callable[[], list[TensorFileEntry]]


class SampleResolver:
    """Resolves `[NAME=]PATH` arguments to samples of a model's inputs or outputs.

    `role` is "input" or "output". Unnamed files are assigned to `positional_names` in order, and
    `valid_names` holds every name that an argument may use. `files` accumulates the visited paths.
    """

    def __init__(
        self,
        role: str,
        positional_names: Sequence[str],
        valid_names: Collection[str],
        reader: TensorFileReader,
    ) -> None:
        self._role = role
        self._positional_names = positional_names
        self._valid_names = valid_names
        self._reader = reader
        self.files: list[Path] = []

    def resolve_samples(self, arguments: Sequence[str]) -> list[SampleSource]:
        """Return the samples of `arguments`. Sample `i` combines sample `i` of every argument.

        An argument with one sample is repeated. If the model has one tensor and no argument has a name,
        the samples of the arguments are concatenated instead.
        """
        parsed = [self._parse_argument(argument, Path()) for argument in arguments]
        groups = [self._expand_path(name, path) for name, path in parsed]
        if len(self._positional_names) == 1 and all(name is None for name, _ in parsed):
            return [
                source for group in groups for source in group
            ]  # One sample per file, as in photos/*.jpg.
        sample_count = max(map(len, groups), default=0)
        if any(len(group) not in (1, sample_count) for group in groups):
            counts = ", ".join(
                f"{argument} has {len(group)}" for argument, group in zip(arguments, groups, strict=True)
            )
            raise InputError(
                f"the numbers of samples differ: {counts}.",
                "Pass the same number of samples for each tensor, or one sample to use in every run.",
            )
        largest_group = max(groups, key=len, default=[])
        return [
            _merge_sources(largest_group[index].label, [group[index % len(group)] for group in groups])
            for index in range(sample_count)
        ]

    def _parse_argument(self, argument: str, base_directory: Path) -> tuple[str | None, Path]:
        """Split `argument` into an optional tensor name and a path.

        Both may contain separators, so the split with a valid name and an existing path is preferred.
        """
        splits = [
            (argument[:index], argument[index + len(separator) :])
            for index in range(len(argument), 0, -1)
            for separator in _NAME_SEPARATORS
            if argument.startswith(separator, index)
        ]
        named_splits = [
            (name, path_text) for name, path_text in splits if name in self._valid_names and path_text
        ]
        for name, path_text in (*named_splits, (None, argument)):
            if path := _find_existing_path(path_text, base_directory):
                return name, path
        if named_splits:
            return named_splits[0][0], base_directory / named_splits[0][1]
        for name, path_text in reversed(splits):
            if _find_existing_path(path_text, base_directory):
                raise _make_unknown_name_error(name, self._role, self._positional_names)
        return None, base_directory / argument

    def _parse_list_line(self, line: str, base_directory: Path) -> list[tuple[str | None, Path]]:
        """Return the (name, path) pairs in `line`. A single path needs no quotes, even if it has spaces."""
        with contextlib.suppress(InputError):
            name, path = self._parse_argument(line, base_directory)
            if os.path.exists(path):
                return [(name, path)]
        return [self._parse_argument(token, base_directory) for token in _split_tokens(line)]

    def _expand_path(
        self, name: str | None, path: Path, is_single_sample: bool = False
    ) -> list[SampleSource]:
        """Return the samples in the file or directory `path`, bound to the tensor `name` if it is not None.

        With `is_single_sample`, a file is never expanded as a list file or as multiple JSON samples.
        """
        self.files.append(path)
        if not os.path.exists(path):
            raise InputError(f"there is no file or directory {path}.", "Check the path.")
        if path.is_dir():
            sources = self._expand_directory(path)
        elif not is_single_sample and self._is_list_file(path):
            sources = self._expand_list_file(path)
        elif (
            path.suffix.lower() == ".json"
            and not is_single_sample
            and len(samples := self._reader.read_samples(path)) != 1
        ):
            sources = [SampleSource(f"{path}[{index}]", sample.copy) for index, sample in enumerate(samples)]
        else:
            sources = [SampleSource(str(path), functools.partial(self._read_single_sample, path))]
        if not sources:
            raise InputError(
                f"{path} holds no {self._role}s.",
                "Give tensor files or images; docs/formats.md lists the formats.",
            )
        return sources if name is None else [_bind_source_to_name(name, source) for source in sources]

    def _read_single_sample(self, path: Path) -> list[TensorFileEntry]:
        samples = self._reader.read_samples(path)
        if len(samples) != 1:
            raise InputError(
                f"{path} holds {len(samples)} samples, but one is expected here.",
                "Pass it as a separate argument.",
            )
        return samples[0]

    def _expand_directory(self, directory: Path) -> list[SampleSource]:
        """Return the samples in `directory`.

        An ONNX data set is one sample, as is a directory whose files are named after the model's tensors.
        Otherwise each tensor file is one sample. Without tensor files, the subdirectories are expanded.
        """
        if data_set_paths := find_data_sets(directory):
            return [source for path in data_set_paths for source in self._expand_directory(path)]
        numbered_file_count = len(find_numbered_files(directory, self._role))
        if directory.name.startswith(DATA_SET_PREFIX) or 0 < numbered_file_count <= len(
            self._positional_names
        ):
            self.files += directory.iterdir()
            return [SampleSource(str(directory), functools.partial(read_data_set, directory, self._role))]
        entries = sorted(
            (path for path in directory.iterdir() if not path.name.startswith(".")), key=get_natural_sort_key
        )
        files = [path for path in entries if path.suffix.lower() in READABLE_SUFFIXES and not path.is_dir()]
        if any(path.suffix.lower() != ".txt" for path in files):
            files = [path for path in files if not self._is_list_file(path)]
        names_by_stem = {
            stem: name
            for name in self._positional_names
            for stem in (replace_non_word_characters(name), name)
        }
        if files and len({names_by_stem.get(path.stem) for path in files} - {None}) == len(files):
            return [
                _merge_sources(
                    str(directory),
                    [
                        self._expand_path(names_by_stem[path.stem], path, is_single_sample=True)[0]
                        for path in files
                    ],
                )
            ]
        if {path.suffix.lower() for path in files} <= _METADATA_SUFFIXES and _has_image_classes(entries):
            files = []
        subdirectories = [] if files else [path for path in entries if path.is_dir()]
        if skipped_count := len(entries) - len(files) - len(subdirectories):
            self._reader.note(
                f"{directory}: skipped {skipped_count} of {len(entries)} entries, which are not tensor files."
            )
        if subdirectories:
            return [source for path in subdirectories for source in self._expand_directory(path)]
        return [self._expand_path(None, path, is_single_sample=True)[0] for path in files]

    def _is_list_file(self, path: Path) -> bool:
        """Return whether `path` lists files. A `.txt` file may hold numbers instead, so it is inspected."""
        if path.suffix.lower() != ".txt":
            return path.suffix.lower() in _LIST_SUFFIXES
        from qrun.tensor_io.formats.text_parsing import read_lines

        with wrap_read_errors(path):
            lines = _select_list_lines(read_lines(path, "replace", _LIST_DETECTION_BYTES))
        first_lines = [line.strip("\"',;") for _, line in lines[:2]]
        return any(line.lower().endswith(READABLE_SUFFIXES) for line in first_lines[-1:]) or any(
            "/" in line and _find_existing_path(line, path.parent) for line in first_lines
        )

    def _expand_list_file(self, path: Path) -> list[SampleSource]:
        """Return one sample for each line of the list file `path`."""
        from qrun.tensor_io.formats.text_parsing import read_lines

        sources = []
        with wrap_read_errors(path):
            lines = _select_list_lines(read_lines(path))
        for line_number, line in lines:
            try:
                parsed = self._parse_list_line(line, path.parent)
                parts = [
                    source
                    for name, file in parsed
                    for source in self._expand_path(name, file, is_single_sample=True)
                ]
            except InputError as error:
                raise InputError(f"{path}, line {line_number}: {error.cause}", error.remedy) from None
            sources += [_merge_sources(parts[0].label, parts)] if parts else []
        return sources


def _has_image_classes(entries: Sequence[Path]) -> bool:
    """Return whether two or more of `entries` are directories that contain images."""
    image_directories = (
        entry
        for entry in entries
        if entry.is_dir() and any(path.suffix.lower() in IMAGE_SUFFIXES for path in entry.iterdir())
    )
    return len(list(itertools.islice(image_directories, 2))) == 2


def _select_list_lines(lines: Sequence[str]) -> list[tuple[int, str]]:
    """Return the stripped lines that name files, each with its line number.

    Lines that start with # or % are skipped: Qualcomm's input lists use them to name outputs.
    """
    numbered = enumerate(map(str.strip, lines), 1)
    return [(line_number, line) for line_number, line in numbered if line.strip(",;") and line[0] not in "#%"]


def _split_tokens(line: str) -> list[str]:
    """Split `line` at unquoted spaces, commas and semicolons. A backslash is not an escape character."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace = " \t,;"
    lexer.whitespace_split = True
    lexer.escape = lexer.commenters = ""
    try:
        return list(lexer)
    except ValueError:
        raise InputError(
            "a quotation mark is not closed.",
            "Enclose a path that contains spaces in a pair of quotation marks.",
        ) from None


def _find_existing_path(path_text: str, base_directory: Path) -> Path | None:
    """Return the existing path that `path_text` names, or None.

    A relative path is tried against `base_directory`, then against the working directory.
    """
    path_text = os.path.expanduser(path_text)
    candidates = (base_directory / path_text, Path(path_text), base_directory / path_text.replace("\\", "/"))
    return next((path for path in candidates if path_text and os.path.exists(path)), None)


def _merge_sources(label: str, parts: Sequence[SampleSource]) -> SampleSource:
    """Return one sample that holds the entries of all `parts`."""
    return SampleSource(label, lambda: [entry for part in parts for entry in part.read_entries()])


def _bind_source_to_name(name: str, source: SampleSource) -> SampleSource:
    """Return a sample that assigns the only tensor of `source`, or its tensor called `name`, to `name`."""

    def read_named_entry() -> list[TensorFileEntry]:
        tensors = source.read_entries()
        matches = tensors if len(tensors) == 1 else [entry for entry in tensors if entry.name == name]
        if len(matches) != 1:
            raise InputError(
                f"{source.label} holds {len(tensors)} tensors, and none is called {name!r}.",
                "Give a file with one tensor, or name them as the model does.",
            )
        return [replace(matches[0], name=name, is_name_required=True)]

    return SampleSource(source.label, read_named_entry)


def match_entries(
    tensors: Sequence[TensorFileEntry],
    role: str,
    positional_names: Sequence[str],
    valid_names: Collection[str],
) -> Mapping[str, TensorFileEntry]:
    """Return `tensors` keyed by the model's tensor names.

    An entry is matched by its name if that is in `valid_names`, else by its position in
    `positional_names`, else to the first unassigned name. `role` is "input" or "output".
    """
    matched: dict[str, TensorFileEntry] = {}

    def assign_entry(name: str, entry: TensorFileEntry) -> None:
        if name in matched:
            raise InputError(
                f"{role} {name!r} is given twice, by {matched[name].path} and by {entry.path}.",
                "Pass it once. Put multiple samples in a directory or a list file.",
            )
        matched[name] = entry

    unnamed = []
    for entry in tensors:
        if entry.name is not None and entry.name in valid_names:
            assign_entry(entry.name, entry)
        elif entry.name is not None and entry.is_name_required:
            raise _make_unknown_name_error(entry.name, role, positional_names, f"{entry.path}: ")
        else:
            unnamed.append(entry)
    unassigned_names = (name for name in positional_names if name not in matched)
    for entry in sorted(unnamed, key=lambda entry: entry.position is None):
        candidates = unassigned_names if entry.position is None else iter(positional_names[entry.position :])
        name = next(candidates, None)
        if name is None:
            raise InputError(
                f"{entry.path} is one {role} too many: the model has {len(positional_names)}.",
                _describe_names(role, positional_names),
            )
        assign_entry(name, entry)
    return matched


def _make_unknown_name_error(
    name: str, role: str, positional_names: Sequence[str], prefix: str = ""
) -> InputError:
    return InputError(
        f"{prefix}the model has no {role} {name!r}.",
        f"{_describe_names(role, positional_names)} Use NAME=FILE to assign a file to one of them.",
    )


def _describe_names(role: str, positional_names: Sequence[str]) -> str:
    listed_names = ", ".join(map(repr, positional_names[:_MAX_LISTED_NAMES]))
    if len(positional_names) > _MAX_LISTED_NAMES:
        listed_names += ", ..."
    return f"Its {role}s are {listed_names}." if positional_names else f"It has no {role}s."
