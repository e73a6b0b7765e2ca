"""Write a directory of golden vectors with its manifest, and read one back as a dump."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from qrun.analysis.golden_vectors.results import LayerVectors, OmittedLayer
from qrun.analysis.golden_vectors.selection import select_tensor_keys
from qrun.analysis.golden_vectors.umbrella_header import (
    UMBRELLA_HEADER_NAME,
    format_table_row,
    format_umbrella_header,
)
from qrun.errors import InputError
from qrun.float_environment import use_default_float_environment
from qrun.numerics.quantization import toggle_signedness
from qrun.numerics.tensor_like import Array
from qrun.tensor_io.atomic_write import open_atomic_directory
from qrun.tensor_io.file_names import FileStemGenerator
from qrun.tensor_io.formats.binary import write_npy, write_raw
from qrun.tensor_io.formats.hex_and_c import (
    parse_c_array,
    parse_hex,
    write_c_array,
    write_c_macros,
    write_hex,
)
from qrun.tensor_io.read import read_tensor, wrap_read_errors

MANIFEST_FILE_NAME = "manifest.json"
FORMAT_VERSIONS = (1, 2)
"""Version 2 has `from_uint8`, which a reader must not ignore. Only the layout cmsis-nn needs it."""
_SUFFIXES = {"npy": ".npy", "bin": ".bin", "hex": ".hex", "c": ".h"}
_WRITERS = {"npy": write_npy, "bin": write_raw, "hex": write_hex}
_PARSERS = {".hex": parse_hex, ".h": parse_c_array}
_MAX_STEM_LENGTH = 32
"""Node names are truncated so that C identifiers differ within their 63 significant characters."""
_COMPARED_KEYS = ("output", "accumulator", "input", "input2", "float_input")
_DYNAMIC_QUANTIZATION_KEYS = ("input_scale", "input_zero_point")
"""For ConvInteger and MatMulInteger, the device also computes these tensors at run time."""


class TensorEntry(TypedDict):
    """The manifest's description of one tensor file."""

    dtype: str
    shape: list[int]
    name: NotRequired[str]
    channels_last: NotRequired[bool]
    from_uint8: NotRequired[bool]
    identifier: NotRequired[str]


class LayerEntry(TypedDict):
    """The manifest's description of one layer. `files` has the keys of `tensors` that were written."""

    node: str
    op_type: str
    attributes: Mapping[str, object]
    accumulator_bits: dict[str, int | None]
    files: dict[str, str]
    tensors: dict[str, TensorEntry]
    kernel: NotRequired[str]
    attributes_header: NotRequired[str]


class Manifest(TypedDict):
    """The part of a manifest that is needed to read its directory as a dump."""

    format_version: int
    layers: list[LayerEntry]


@use_default_float_environment
def write_vectors(
    directory: str | os.PathLike[str],
    layers: Iterable[LayerVectors],
    *,
    format: str = "npy",
    arithmetic: str = "exact",
    model_sha256: str | None = None,
    tensors: Sequence[str] = (),
    omitted: Iterable[OmittedLayer] = (),
) -> dict[str, Any]:
    """Write `layers` atomically to `directory`, which must be new or empty, and return the manifest.

    `format` is "npy", "bin", "hex" or "c". `tensors` selects files by key or glob pattern.
    `arithmetic`, `model_sha256` and `omitted` are recorded in the manifest, after `layers` is exhausted.
    """
    if format not in _SUFFIXES:
        raise InputError(f"unknown format {format!r}.", f"Choose one of {', '.join(_SUFFIXES)}.")
    keys = select_tensor_keys(tensors)
    with open_atomic_directory(Path(directory)) as temporary_directory:
        entries = []
        table_rows = []
        for index, layer in enumerate(layers):
            entry = _write_layer(temporary_directory, index, layer, format, keys)
            entries.append(entry)
            if layer.kernel and format == "c":
                identifiers = {key: entry["tensors"][key]["identifier"] for key in entry["files"]}
                table_rows.append(format_table_row(layer, identifiers))
        manifest = {
            "format_version": 2 if any("kernel" in entry for entry in entries) else 1,
            "model_sha256": model_sha256,
            "arithmetic": arithmetic,
            "format": format,
            "layers": entries,
            "omitted": [dataclasses.asdict(layer) for layer in omitted],
        }
        if format == "c":
            paths = (path for entry in entries for path in _list_layer_files(entry))
            (temporary_directory / UMBRELLA_HEADER_NAME).write_text(format_umbrella_header(paths, table_rows))
        (temporary_directory / MANIFEST_FILE_NAME).write_text(json.dumps(manifest, indent=1) + "\n")
    return manifest


def _list_layer_files(entry: LayerEntry) -> list[str]:
    return [name for name in (*entry["files"].values(), entry.get("attributes_header")) if name]


def _write_layer(
    root: Path, index: int, layer: LayerVectors, format: str, keys: Collection[str] | None
) -> LayerEntry:
    """Write the tensors `keys` of `layer` to a new subdirectory of `root`, and return its manifest entry."""
    # The index keeps directory names and C identifiers unique for any node names.
    name_parts = filter(None, FileStemGenerator().make_unique_stem(layer.node).split("_"))
    stem = f"{index:03}_{'_'.join(name_parts)[-_MAX_STEM_LENGTH:].lstrip('_') or 'node'}"
    (root / stem).mkdir()
    files: dict[str, str] = {}
    tensors: dict[str, TensorEntry] = {}
    for key, values in layer.tensors.items():
        tensors[key] = {"dtype": values.dtype.name, "shape": list(values.shape)}
        if key in layer.names:
            tensors[key]["name"] = layer.names[key]
        if key in layer.channels_last:
            tensors[key]["channels_last"] = True
        if key in layer.from_uint8:
            tensors[key]["from_uint8"] = True
        if keys is not None and key not in keys:
            continue
        files[key] = f"{stem}/{key}{_SUFFIXES[format]}"
        with (root / files[key]).open("xb") as file:
            if format == "c":
                tensors[key]["identifier"] = f"layer{stem}_{key}"
                write_c_array(file, tensors[key]["identifier"], values)
            else:
                _WRITERS[format](file, values)
    entry: LayerEntry = {
        "node": layer.node,
        "op_type": layer.op_type,
        "attributes": layer.attributes,
        "accumulator_bits": {"observed": layer.observed_bits, "worst_case": layer.worst_case_bits},
        "files": files,
        "tensors": tensors,
    }
    if layer.kernel:
        entry["kernel"] = layer.kernel
    if format == "c":
        entry["attributes_header"] = f"{stem}/attributes.h"
        with (root / stem / "attributes.h").open("xb") as file:
            write_c_macros(file, f"layer{stem}", dict(_flatten_attributes(layer.attributes)))
    return entry


def _flatten_attributes(attributes: Mapping[str, object]) -> Iterator[tuple[str, int | float]]:
    """Yield a name and value for each numeric attribute, and for each element of a list attribute."""
    for key, value in attributes.items():
        if isinstance(value, list | tuple):
            yield from ((f"{key}{index}", item) for index, item in enumerate(value))
        elif isinstance(value, int | float):
            yield key, value


def read_manifest(directory: Path) -> Manifest | None:
    """Return the manifest in `directory`, or None if it has none in the format of `write_vectors`."""
    if not (directory / MANIFEST_FILE_NAME).is_file():
        return None
    with wrap_read_errors(directory / MANIFEST_FILE_NAME):
        try:
            manifest = json.loads((directory / MANIFEST_FILE_NAME).read_bytes())
        except ValueError as error:
            raise InputError(f"invalid JSON: {error}.", "Export again, or remove it.") from None
        if not isinstance(manifest, dict) or not {"format_version", "layers"} <= manifest.keys():
            return None
        if manifest["format_version"] not in FORMAT_VERSIONS:
            raise InputError(f"its format version is {manifest['format_version']!r}.", "Export again.")
    return Manifest(format_version=manifest["format_version"], layers=manifest["layers"])


def list_manifest_files(directory: Path, manifest: Manifest) -> set[Path]:
    """Return the path of `manifest` in `directory`, and of each file that it lists."""
    with _wrap_manifest_errors(directory):
        names = (name for layer in manifest["layers"] for name in _list_layer_files(layer))
        return {directory / name for name in (MANIFEST_FILE_NAME, UMBRELLA_HEADER_NAME, *names)}


@contextlib.contextmanager
def _wrap_manifest_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{directory / MANIFEST_FILE_NAME} is corrupt: {error}.", "Export the vectors again."
        ) from None


def iter_computed_files(
    directory: Path, manifest: Manifest
) -> Iterator[tuple[str, bool, str, Callable[[], Array]]]:
    """Yield (tensor name, is accumulator, relative path, read function) for each file a device computes.

    An accumulator has the name of its layer's output. The function returns the tensor in the model's
    layout. Deleted files are skipped.
    """
    with _wrap_manifest_errors(directory):
        for key in (*_COMPARED_KEYS, *_DYNAMIC_QUANTIZATION_KEYS):
            for layer in manifest["layers"]:
                if key not in layer["files"] or not (directory / layer["files"][key]).exists():
                    continue
                if key in _DYNAMIC_QUANTIZATION_KEYS and not layer["op_type"].endswith("Integer"):
                    continue
                file = layer["files"][key]
                tensor_entry = layer["tensors"][key]
                if not (directory / file).resolve().is_relative_to(directory.resolve()):
                    raise ValueError(f"{file} is outside the directory")
                name = layer["tensors"]["output" if key == "accumulator" else key].get("name")
                read = functools.partial(
                    _read_tensor_file,
                    directory / file,
                    dtype=np.dtype(tensor_entry["dtype"]),
                    shape=tuple(tensor_entry["shape"]),
                    channels_last=bool(tensor_entry.get("channels_last")),
                    from_uint8=bool(tensor_entry.get("from_uint8")),
                )
                if name is not None:
                    yield str(name), key == "accumulator", file, read


def _read_tensor_file(
    path: Path, dtype: np.dtype, shape: tuple[int, ...], channels_last: bool, from_uint8: bool
) -> Array:
    """Read a tensor file as its manifest entry describes it, and return it in the model's layout."""
    if path.suffix not in _PARSERS:
        values = read_tensor(path, dtype, shape)
    with wrap_read_errors(path):
        try:
            if path.suffix in _PARSERS:
                values = _PARSERS[path.suffix](path.read_text("utf-8-sig"), dtype)
            values = (values[:0] if 0 in shape else values).reshape(shape)  # C pads an empty array.
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(
                f"it does not hold {dtype} {list(shape)}: {error}.",
                "Write it with the dtype and shape in the manifest.",
            ) from None
    if from_uint8:
        values = np.asarray(toggle_signedness(values.astype(np.int8)))
    return np.moveaxis(values, -1, 1) if channels_last else values
