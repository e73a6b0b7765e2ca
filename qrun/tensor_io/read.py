"""Read tensor files of every format. Each failure is an `InputError` that names the file."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from qrun.errors import InputError, QrunError
from qrun.graph.shapes import Shape
from qrun.numerics.tensor_like import Array
from qrun.tensor_io.formats import TEXT_SEPARATORS
from qrun.tensor_io.formats.binary import read_numpy, read_raw, read_safetensors
from qrun.tensor_io.formats.image import IMAGE_SUFFIXES, Preprocessing, read_image
from qrun.tensor_io.tensor_spec import TensorFileEntry, TensorSpec, reshape_to_spec


def _read_protobuf(path: Path) -> list[list[TensorFileEntry]]:
    from qrun.tensor_io.formats.protobuf import read_protobuf  # Importing onnx takes 65 ms.

    return read_protobuf(path)


def _read_json(path: Path) -> list[list[TensorFileEntry]]:
    from qrun.tensor_io.formats.json import read_json

    return read_json(path)


_READERS_BY_SUFFIX = {
    ".npy": read_numpy,
    ".npz": read_numpy,
    ".pb": _read_protobuf,
    ".safetensors": read_safetensors,
    ".bin": read_raw,
    ".raw": read_raw,
    ".json": _read_json,
}
READABLE_SUFFIXES = (*_READERS_BY_SUFFIX, *TEXT_SEPARATORS, *IMAGE_SUFFIXES)


@dataclass(frozen=True)
class TensorFileReader:
    """Opens tensor files by extension. `note` receives user messages, such as image preprocessing."""

    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    note: Callable[[str], None] = lambda text: None

    def read_samples(self, path: Path) -> list[list[TensorFileEntry]]:
        """Return one list of entries for each sample in `path`. Only JSON can hold multiple samples."""
        suffix = path.suffix.lower()
        with wrap_read_errors(path):
            if not path.stat().st_size and suffix not in (".bin", ".raw", ".pb", *TEXT_SEPARATORS):
                raise InputError("it is empty.", "Save it again.")
            if suffix in IMAGE_SUFFIXES:
                entry = TensorFileEntry(
                    path, lambda spec: read_image(path, spec, self.preprocessing, self.note)
                )
                return [[entry]]
            if suffix in TEXT_SEPARATORS:
                from qrun.tensor_io.formats.delimited_text import read_text

                return [[TensorFileEntry(path, lambda spec: read_text(path, spec, self.note))]]
            if suffix not in _READERS_BY_SUFFIX:
                raise InputError(
                    "its extension is not a known tensor format.",
                    f"Use {', '.join((*_READERS_BY_SUFFIX, *TEXT_SEPARATORS))} or an image.",
                )
            return _READERS_BY_SUFFIX[suffix](path)


def read_tensor(path: Path, dtype: np.dtype | None = None, shape: Shape | None = None) -> Array:
    """Return the only tensor in `path`, in C order and native byte order.

    Raw bytes are read as `dtype`, as are text and JSON numbers if `dtype` can represent them. Flat values
    are reshaped to `shape`. A stored dtype, or a stored shape of rank 2 or more, is preserved even if it
    differs from the argument: the caller must validate it.
    """
    tensors = list_tensors(path)
    if len(tensors) != 1:
        raise InputError(f"{path} holds {len(tensors)} tensors.", "Give a file with one.")
    return load_entry(tensors[0], TensorSpec(dtype=dtype, shape=shape))


def list_tensors(path: Path) -> list[TensorFileEntry]:
    """Return an entry for every tensor in `path`, such as the members of an `.npz` file."""
    return [entry for sample in TensorFileReader().read_samples(path) for entry in sample]


def load_entry(entry: TensorFileEntry, spec: TensorSpec) -> Any:
    """Decode `entry` as a value of `spec.kind`, applying the dtype and shape as `read_tensor` does."""
    with wrap_read_errors(entry.path):
        value = entry.decode(spec)
        if isinstance(value, np.ndarray) and value.ndim < 2 and len(spec.shape or ()) != value.ndim:
            return reshape_to_spec(value, spec)
        return value


@contextlib.contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert a QrunError or OSError in the block to an InputError that names `path`."""
    try:
        yield
    except QrunError as error:
        raise InputError(f"cannot read {path}: {error.cause}", error.remedy) from None
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror or error}.", "Check the path and its permissions."
        ) from None
