"""Save named tensors in the format that the file extension selects."""

import contextlib
import functools
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from qrun.errors import InputError
from qrun.graph.ir import Value
from qrun.numerics.tensor_like import Array
from qrun.tensor_io.atomic_write import open_atomic_file
from qrun.tensor_io.formats import TEXT_SEPARATORS
from qrun.tensor_io.formats.binary import write_npy, write_npz, write_raw, write_safetensors
from qrun.tensor_io.formats.delimited_text import write_text_table
from qrun.tensor_io.formats.json import to_json_lists

type SampleWriter = Callable[[Mapping[str, Value]], None]

_ARCHIVE_WRITERS = {".npz": write_npz, ".safetensors": write_safetensors}
_SINGLE_TENSOR_WRITERS: dict[str, Callable[[IO[bytes], Array], None]] = {
    ".npy": write_npy,
    ".bin": write_raw,
    ".raw": write_raw,
    **{
        suffix: functools.partial(write_text_table, separator=separator)
        for suffix, separator in TEXT_SEPARATORS.items()
    },
}
_WRITABLE_SUFFIXES = (*_ARCHIVE_WRITERS, ".json", ".pb", *_SINGLE_TENSOR_WRITERS)


@contextlib.contextmanager
def open_sample_writer(
    path: Path, names: Sequence[str], sample_count: int, protected_paths: Iterable[Path] = ()
) -> Iterator[SampleWriter]:
    """Yield a callback that saves one sample's tensors. Call it `sample_count` times.

    The file is created atomically at the end of the block. JSON stores multiple samples as a list. The other
    formats stack them along axis 0, which replaces a leading axis of size 1.
    """
    suffix = path.suffix.lower()
    if suffix not in _WRITABLE_SUFFIXES:
        raise InputError(
            f"cannot write {path}: its extension is not a known tensor format.",
            f"Use {', '.join(_WRITABLE_SUFFIXES)}, or end it with / for an ONNX test directory.",
        )
    if len(names) != 1 and suffix not in (*_ARCHIVE_WRITERS, ".json"):
        raise InputError(
            f"a {suffix} file holds one tensor, but there are {len(names)} outputs.",
            "Save as .npz, .safetensors or .json, or choose one with --outputs NAME.",
        )
    with open_atomic_file(path, protected_paths) as file:
        if suffix == ".json":
            yield from _stream_json_samples(file, sample_count)
            return
        tensors: dict[str, Value] = {}
        if sample_count == 1:
            yield tensors.update
        else:
            yield from _stack_samples(tensors, path)
        if suffix == ".pb":
            from qrun.tensor_io.formats.protobuf import serialize_value

            file.write(serialize_value(tensors[names[0]], names[0]))
        elif suffix in _ARCHIVE_WRITERS:
            _ARCHIVE_WRITERS[suffix](
                file, {name: _require_tensor(name, value) for name, value in tensors.items()}
            )
        else:
            _SINGLE_TENSOR_WRITERS[suffix](file, _require_tensor(names[0], tensors[names[0]]))


def _require_tensor(name: str, value: Value) -> Array:
    if not isinstance(value, np.ndarray):
        raise InputError(
            f"{name!r} is a sequence, a map or an empty optional, not a tensor.",
            "Save as .json, or as a test directory: --save DIR/.",
        )
    return value


def _stream_json_samples(file: IO[bytes], sample_count: int) -> Iterator[SampleWriter]:
    """Yield a callback that appends a sample to `file`, then terminate the JSON document."""
    prefix = "[" if sample_count > 1 else ""

    def add_sample(tensors: Mapping[str, Value]) -> None:
        nonlocal prefix
        file.write((prefix + json.dumps(dict(tensors), default=to_json_lists)).encode())
        prefix = ",\n"

    yield add_sample
    file.write(b"]\n" if sample_count > 1 else b"\n")


@dataclass
class _SampleSpool:
    """A temporary file with the raw bytes of one tensor's samples. `shape` is the shape of one sample."""

    dtype: np.dtype
    shape: tuple[int, ...]
    file: IO[bytes]
    sample_count: int = 0


def _stack_samples(stacked_tensors: dict[str, Value], path: Path) -> Iterator[SampleWriter]:
    """Yield a callback that collects a sample, then store the stacked samples in `stacked_tensors`.

    Samples are spooled to temporary files next to `path`, so memory use does not grow with their count.
    """
    spools: dict[str, _SampleSpool] = {}
    with contextlib.ExitStack() as stack:

        def add_sample(tensors: Mapping[str, Value]) -> None:
            for name, value in tensors.items():
                value = _require_tensor(name, value)
                if name not in spools:
                    file = stack.enter_context(tempfile.TemporaryFile(dir=path.resolve().parent))
                    spools[name] = _SampleSpool(value.dtype, value.shape, file)
                spool = spools[name]
                if value.shape != spool.shape or value.dtype.hasobject:
                    raise InputError(
                        f"the samples of {name!r} cannot be stacked: they are strings or differ in shape.",
                        "Save as .json, or as a test directory: --save DIR/.",
                    )
                spool.file.write(value.tobytes())
                spool.sample_count += 1

        yield add_sample
        for name, spool in spools.items():
            shape = (spool.sample_count, *(spool.shape[1:] if spool.shape[:1] == (1,) else spool.shape))
            spool.file.flush()
            stacked_tensors[name] = (
                np.memmap(spool.file, spool.dtype, "r", shape=shape)
                if all(shape)
                else np.empty(shape, spool.dtype)
            )
