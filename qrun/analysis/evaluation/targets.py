"""Find each sample's class index: in a tensor, a key of an archive, a text table or a directory name."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

import numpy as np

from qrun.analysis.evaluation.class_names import ClassNames
from qrun.analysis.evaluation.target_table import read_target_table
from qrun.errors import InputError
from qrun.graph.ir import Graph
from qrun.numerics.tensor_like import Array
from qrun.tensor_io.formats import TEXT_SEPARATORS
from qrun.tensor_io.formats.json import load_json
from qrun.tensor_io.read import list_tensors, load_entry, wrap_read_errors
from qrun.tensor_io.tensor_spec import TensorSpec

_ARCHIVE_SUFFIXES = (".npz", ".safetensors")
_CONVENTIONAL_KEYS = ("targets", "target", "labels", "label", "y")


@dataclass(frozen=True)
class TargetSource:
    """A file or a directory of classes. `key` names the tensor in an archive."""

    path: Path
    key: str = ""


def find_target_source(spec: str | None, input_specs: Sequence[str], graph: Graph) -> TargetSource | None:
    """Resolve `--targets`: `PATH`, `ARCHIVE:KEY`, or a `KEY` of the archive in `input_specs`.

    Without `spec`, return that archive's tensor with a conventional name, if it has one.
    """
    archives = [Path(text) for text in input_specs if _is_archive(Path(text))]
    input_names = {info.name for info in graph.inputs}
    if spec is None:
        keys = _list_keys(archives[0]) if len(input_specs) == len(archives) == 1 else []
        key = next((key for key in _CONVENTIONAL_KEYS if key in keys and key not in input_names), None)
        return None if key is None else TargetSource(archives[0], key)
    path = Path(spec)
    if _is_archive(path):
        keys = [key for key in _list_keys(path) if key not in input_names]
        candidates = [key for key in keys if key in _CONVENTIONAL_KEYS] or keys
        if len(candidates) != 1:
            raise InputError(
                f"cannot tell which tensor of {path} holds the targets: {', '.join(keys) or 'none is left'}.",
                f"Name one with --targets {path}:KEY.",
            )
        return TargetSource(path, candidates[0])
    if path.exists():
        return TargetSource(path)
    path_text, _, key = spec.rpartition(":")
    if _is_archive(Path(path_text)):
        archives = [Path(path_text)]
    elif len(archives) == 1:
        key = spec
    else:
        raise InputError(f"there is no file or directory {spec}.", "Check the path of --targets.")
    keys = _list_keys(archives[0])
    if key not in keys:
        raise InputError(
            f"--targets {spec} names neither a file nor a tensor of {archives[0]}.",
            f"Check the path, or pass one of {', '.join(keys)}.",
        )
    return TargetSource(archives[0], key)


def _is_archive(path: Path) -> bool:
    return path.suffix.lower() in _ARCHIVE_SUFFIXES and path.is_file()


def _list_keys(archive: Path) -> list[str]:
    return [entry.name for entry in list_tensors(archive) if entry.name]


def read_targets(
    source: TargetSource,
    sample_count: int,
    source_names: Sequence[str],
    classes: ClassNames,
    warn: Callable[[str], None],
) -> Array:
    """Return the class index of each sample. `source_names` has their paths, if they come from files."""
    path = source.path
    if path.is_dir():
        return read_directory_targets(path, source_names, classes, warn)
    if path.suffix.lower() in (*TEXT_SEPARATORS, "", ".labels", ".lst"):
        with wrap_read_errors(path):
            targets = read_target_table(path, sample_count, source_names, classes, warn)
    elif path.suffix.lower() == ".json":
        with wrap_read_errors(path):
            targets = _convert_json_targets(load_json(path), classes)
    else:
        entries = [entry for entry in list_tensors(path) if not source.key or entry.name == source.key]
        # Raw bytes have no dtype, so the number of samples gives their width.
        width = path.stat().st_size // sample_count
        spec = TensorSpec(dtype=np.dtype(f"i{width}" if width in (4, 8) else f"u{2 if width == 2 else 1}"))
        values = load_entry(entries[0], spec)
        with wrap_read_errors(path):
            targets = convert_target_array(np.asarray(values), classes)
    if len(targets) != sample_count:
        raise InputError(
            f"{path} has {len(targets):,} targets, but there are {sample_count:,} samples.",
            "Provide one target per sample, in the same order. Blank lines count as neither.",
        )
    return targets


def _convert_json_targets(root: object, classes: ClassNames) -> Array:
    if isinstance(root, dict) and len(root) == 1:
        (root,) = root.values()
    try:
        if isinstance(root, list):
            return convert_target_array(np.array(root), classes)
    except ValueError:
        pass  # The rows have different lengths.
    raise InputError("it is not a list of targets.", 'Write [3, 0, 7] or ["cat", "dog"].')


def convert_target_array(values: Array, classes: ClassNames | None = None) -> Array:
    """Return int64 class indices for a vector of indices or names, or for a matrix of one-hot rows."""
    classes = classes or ClassNames()
    values = np.atleast_1d(values)
    if (indices := classes.decode_one_hot(values)) is not None:
        return indices
    if values.size != max(values.shape):
        raise InputError(
            f"the targets have shape {list(values.shape)}, and are not one-hot rows with a column per class.",
            "Provide one class index per sample.",
        )
    if values.dtype.kind == "b":
        values = values.astype(np.int64)
    fields = {f"entry {index}": str(value) for index, value in enumerate(values.ravel().tolist())}
    return classes.parse_targets(fields)


def has_class_directories(directory: Path, source_names: Sequence[str]) -> bool:
    """Return whether the samples are files in two or more subdirectories of `directory`."""
    names = [_find_class_directory(directory, name) for name in source_names]
    return None not in names and len(set(names)) > 1 and all(map(os.path.isfile, source_names))


def _find_class_directory(root: Path, source_name: str) -> str | None:
    path = PurePath(os.path.abspath(source_name))
    root_path = os.path.abspath(root)
    parts = path.relative_to(root_path).parts if path.is_relative_to(root_path) else ()
    return parts[0] if len(parts) > 1 else None


def read_directory_targets(
    root: Path, source_names: Sequence[str], classes: ClassNames, warn: Callable[[str], None]
) -> Array:
    """Return the class that the subdirectory of `root` above each sample names."""
    names = [_find_class_directory(root, name) for name in source_names]
    if not names or None in names:
        sample = source_names[names.index(None)] if names else "the text"
        raise InputError(
            f"{sample} is not in a class directory of {root}.",
            f"Put each sample in {root / 'CLASS'}, or pass a file to --targets.",
        )
    directories = sorted(path.name for path in root.iterdir() if path.is_dir() and path.name[0] != ".")
    used_names = list(dict.fromkeys(map(str, names)))
    if all(map(classes.has_name, used_names)):
        index_by_name = {name: classes.find_named_class(name, str(root / name)) for name in used_names}
        order = "class names"
    elif classes.names or all(name.isdecimal() for name in used_names):
        indices = classes.parse_targets({str(root / name): name for name in used_names})
        index_by_name = dict(zip(used_names, indices.tolist(), strict=True))
        order = "class indices"
    elif len(directories) == classes.count:
        index_by_name = {name: index for index, name in enumerate(directories)}
        order = f"classes in sorted order, from {directories[0]!r} to {directories[-1]!r}"
        classes.names.update(enumerate(directories))
    else:
        raise InputError(
            f"{root} has {len(directories)} class directories, but the model has {classes.count} classes.",
            "Name the model's classes with --labels FILE, or name each directory by its class index.",
        )
    warn(f"the targets are the directories of {root}, as {order}.")
    return np.array([index_by_name[str(name)] for name in names], np.int64)
