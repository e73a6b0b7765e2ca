"""Read and write ONNX test directories: a model, and data sets of numbered input and output files."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from qrun.errors import InputError
from qrun.graph.ir import Value
from qrun.tensor_io.file_names import get_natural_sort_key
from qrun.tensor_io.read import TensorFileReader, wrap_read_errors
from qrun.tensor_io.tensor_spec import TensorFileEntry

DATA_SET_PREFIX = "test_data_set"

_DATA_FILE = re.compile(r"(input|output)(_.*|\d*)\.pb", re.IGNORECASE)
_NUMBERED_FILE = re.compile(r"(input|output)_\d+\.\w+")


def find_data_sets(directory: Path) -> list[Path]:
    """Return the data sets in `directory`, or none if it has neither a model nor a `test_data_set*` entry."""
    paths = [path for path in directory.iterdir() if not path.name.startswith(".")]
    if not any(path.suffix == ".onnx" or path.name.startswith(DATA_SET_PREFIX) for path in paths):
        return []
    return sorted(filter(is_data_set, paths), key=get_natural_sort_key)


def is_data_set(path: Path) -> bool:
    """Return whether `path` is named `test_data_set*`, or holds input or output files and no model.

    A dangling link and a directory of misnamed files count, so that they are reported and not skipped.
    """
    if path.name.startswith(DATA_SET_PREFIX):
        return os.path.lexists(path) and not os.path.isfile(path)
    try:
        names = [name for name in os.listdir(path) if not name.startswith(".")]
    except OSError:
        return False
    if any(name.endswith(".onnx") for name in names):
        return False
    roles = {match[1] for name in names if (match := _NUMBERED_FILE.fullmatch(name))}
    return len(roles) == 2 or any(map(is_data_file, names))


def is_data_file(name: str) -> bool:
    """Return whether the file name `name` denotes a `.pb` input or output, correctly numbered or not."""
    return _DATA_FILE.fullmatch(name) is not None


def find_numbered_files(data_set: Path, role: str) -> dict[int, Path]:
    """Return the `.pb` files of `role` ("input" or "output"), by ascending index in the file name."""
    matches = (re.fullmatch(rf"{role}_(\d+)\.pb", name) for name in os.listdir(data_set))
    return dict(sorted((int(match[1]), data_set / match[0]) for match in matches if match))


def read_data_set(data_set: Path, role: str) -> list[TensorFileEntry]:
    """Return the tensors of `role`. Raises `InputError` for a file of that role that would not be read."""
    with wrap_read_errors(data_set):
        files = find_numbered_files(data_set, role)
        names = set(os.listdir(data_set)) - {path.name for path in files.values()}
    for name in sorted(names):
        if is_data_file(name) and name.lower().startswith(role):
            raise InputError(
                f"{data_set / name} is not named {role}_N.pb with a unique number N.",
                "Rename it, or move it out of the data set.",
            )
    return [
        replace(TensorFileReader().read_samples(path)[0][0], position=index) for index, path in files.items()
    ]


def find_model_file(directory: Path) -> Path:
    """Return the path of `model.onnx` in `directory`, or else of its only `.onnx` file."""
    if os.path.lexists(directory / "model.onnx"):
        return directory / "model.onnx"
    models = sorted(path for path in directory.glob("*.onnx") if not path.name.startswith("."))
    if len(models) != 1:
        description = f"several models: {', '.join(path.name for path in models)}" if models else "no model"
        raise InputError(f"{directory} holds {description}.", "Put the model to run there as model.onnx.")
    return models[0]


def write_test_directory(
    directory: Path, model: bytes, samples: Iterable[tuple[Mapping[str, Value], Mapping[str, Value]]]
) -> None:
    """Write the serialized `model`, and one data set for each (inputs, outputs) pair, into `directory`.

    `directory` must exist. Use `open_atomic_directory` to make the write atomic.
    """
    (directory / "model.onnx").write_bytes(model)
    for index, (inputs, outputs) in enumerate(samples):
        write_data_set(directory, index, inputs, outputs)


def write_data_set(
    directory: Path,
    data_set_index: int,
    inputs: Mapping[str, Value],
    outputs: Mapping[str, Value],
    kinds: Mapping[str, str] | None = None,
) -> None:
    """Write one data set. `inputs` and `outputs` must be in the graph's order.

    `kinds` maps names to `ValueInfo.kind`, since a non-empty optional cannot be recognized by its value.
    """
    from qrun.tensor_io.formats.protobuf import serialize_value

    data_set = directory / f"{DATA_SET_PREFIX}_{data_set_index}"
    data_set.mkdir()
    for role, values in (("input", inputs), ("output", outputs)):
        for index, (name, value) in enumerate(values.items()):
            data = serialize_value(value, name, (kinds or {}).get(name, "tensor"))
            (data_set / f"{role}_{index}.pb").write_bytes(data)
