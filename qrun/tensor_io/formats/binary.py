"""Read and write the binary tensor formats: `.npy`, `.npz`, safetensors and raw bytes."""

import contextlib
import functools
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from qrun.errors import InputError
from qrun.graph.dtypes import get_bit_width
from qrun.graph.shapes import format_shape
from qrun.numerics.tensor_like import Array
from qrun.tensor_io.stored_array import StoredArray, open_stored_array
from qrun.tensor_io.tensor_spec import (
    TensorFileEntry,
    TensorSpec,
    format_required_count,
    get_static_size,
    infer_shape,
    reshape_to_spec,
)

_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


@contextlib.contextmanager
def _wrap_parse_errors(format_name: str) -> Iterator[None]:
    """Convert any exception in the block to InputError.

    On corrupt data, NumPy and safetensors raise many exception types, including zlib's and tokenize's.
    """
    try:
        yield
    except Exception as error:
        if "pickle" in str(error):
            raise InputError(
                f"it is not a {format_name} file of numeric data. qrun never loads pickled objects.",
                "Save a numeric array with numpy.save, or several with numpy.savez.",
            ) from None
        raise InputError(
            f"invalid {format_name} file: {error}", "Check that the file is not truncated, or save it again."
        ) from None


def read_numpy(path: Path) -> list[list[TensorFileEntry]]:
    """Return the arrays of an `.npy` or `.npz` file as one sample."""

    @contextlib.contextmanager
    def open_file() -> Iterator[IO[bytes]]:
        with _wrap_parse_errors("NumPy"), path.open("rb") as file:
            yield file

    def decode_file(spec: TensorSpec) -> Array:
        with open_file() as file:
            return _restore_dtype(np.load(file, allow_pickle=False), spec)

    if stored := open_stored_array(open_file):
        return [[TensorFileEntry(path, decode_file, open_rows=lambda: stored)]]
    with _wrap_parse_errors("NumPy"):
        content = np.load(path, allow_pickle=False)
    if isinstance(content, np.ndarray):
        return [[TensorFileEntry(path, functools.partial(_restore_dtype, content))]]

    def decode_member(key: str, spec: TensorSpec) -> Array:
        with _wrap_parse_errors("NumPy"):
            return _restore_dtype(content[key], spec)

    def open_member_rows(key: str) -> StoredArray | None:
        if f"{key}.npy" not in content.zip.namelist():
            return None
        # The member stays open between rows, so that decompression continues instead of restarting.
        open_member = functools.cache(lambda: content.zip.open(f"{key}.npy"))

        @contextlib.contextmanager
        def use_stream() -> Iterator[IO[bytes]]:
            with _wrap_parse_errors("NumPy"):
                yield open_member()

        return open_stored_array(use_stream)

    entries = []
    for key in content.files:
        positional_match = re.fullmatch(r"arr_(\d+)", key)
        position = int(positional_match[1]) if positional_match else None
        entries.append(
            TensorFileEntry(
                path,
                functools.partial(decode_member, key),
                key,
                position,
                is_name_required=not positional_match,
                open_rows=functools.partial(open_member_rows, key),
            )
        )
    return [entries]


def decode_npy(data: bytes, spec: TensorSpec) -> Array:
    with _wrap_parse_errors("NumPy"):
        return _restore_dtype(np.lib.format.read_array(io.BytesIO(data), allow_pickle=False), spec)


def _restore_dtype(values: Array, spec: TensorSpec) -> Array:
    """Convert `values` from its `.npy` storage dtype to the dtype that qrun computes with.

    The format stores strings at a fixed width, and ml_dtypes types such as bfloat16 as void elements.
    """
    if values.dtype.kind in "US":
        return values.astype(str).astype(object)
    if values.dtype.kind != "V":
        return values.astype(values.dtype.newbyteorder("="), order="C", copy=False)
    if spec.dtype is None or not _is_ml_dtype(spec.dtype) or spec.dtype.itemsize != values.itemsize:
        raise InputError(
            f"its elements are records of type {values.dtype}.", "Save an array with a numeric dtype."
        )
    return values.view(spec.dtype)


def _is_ml_dtype(dtype: np.dtype) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def write_npy(file: IO[bytes], values: Array) -> None:
    if values.dtype.kind == "O":
        values = values.astype(str)
    elif _is_ml_dtype(values.dtype):
        values = values.view(f"V{values.itemsize}")
    np.save(file, values, allow_pickle=False)


def write_npz(file: IO[bytes], tensors: Mapping[str, Array]) -> None:
    import zipfile

    # numpy.savez takes names as keywords, so it fails on a tensor called "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, values in tensors.items():
            with archive.open(f"{_sanitize_member_name(name)}.npy", "w", force_zip64=True) as member:
                write_npy(member, values)


def _sanitize_member_name(name: str) -> str:
    return name.replace("\0", "_")  # zipfile truncates a member name at the first NUL.


def read_safetensors(path: Path) -> list[list[TensorFileEntry]]:
    import safetensors

    def decode_entry(entry: Mapping[str, Any], spec: TensorSpec) -> Array:
        with _wrap_parse_errors("safetensors"):
            return np.frombuffer(entry["data"], _SAFETENSORS_DTYPES[entry["dtype"]]).reshape(entry["shape"])

    with _wrap_parse_errors("safetensors"):
        entries = dict(safetensors.deserialize(path.read_bytes()))
    return [
        [
            TensorFileEntry(path, functools.partial(decode_entry, entries[name]), name)
            for name in sorted(entries)
        ]
    ]


def write_safetensors(file: IO[bytes], tensors: Mapping[str, Array]) -> None:
    import safetensors.numpy

    try:
        data = safetensors.numpy.save(dict(tensors))
    except safetensors.SafetensorError as error:
        raise InputError(
            f"safetensors cannot hold these tensors: {error}", "Save them as .npz or .pb."
        ) from None
    file.write(data)


def read_raw(path: Path) -> list[list[TensorFileEntry]]:
    return [[TensorFileEntry(path, functools.partial(_decode_raw, path))]]


def _decode_raw(path: Path, spec: TensorSpec) -> Array:
    """Decode `path` as little-endian values in C order. Sub-byte dtypes are packed as in ONNX."""
    dtype = spec.dtype
    data = path.read_bytes()
    if dtype is None or dtype.kind == "O":
        raise InputError("raw bytes need a numeric type, and the model declares none.", "Use .npy or .pb.")
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return decode_npy(data, spec)
    element_bits = get_bit_width(dtype)
    declared_shape = (None,) if spec.shape is None else spec.shape
    static_size = get_static_size(declared_shape)
    static_byte_count = -(-static_size * element_bits // 8)
    element_count = static_size if len(data) == static_byte_count else len(data) * 8 // element_bits
    if (
        -(-element_count * element_bits // 8) != len(data)
        or infer_shape(element_count, declared_shape) is None
    ):
        element_bytes = len(data) / static_size if static_size else 0
        raise InputError(
            f"its size is {len(data):,} bytes, but {dtype} {format_shape(declared_shape)} takes "
            f"{format_required_count(static_byte_count, declared_shape)} bytes.",
            f"It seems to hold {element_bytes * 8:.0f}-bit values: write it as {dtype}."
            if element_bytes in (1, 2, 4, 8)
            else "Check that the file is complete, has no header, and is meant for this tensor.",
        )
    if element_bits == 8 * dtype.itemsize:
        values = np.frombuffer(data, dtype)
    else:
        from onnx import helper, numpy_helper

        tensor = helper.make_tensor(
            "", helper.np_dtype_to_tensor_dtype(dtype), [element_count], data, raw=True
        )
        values = numpy_helper.to_array(tensor)
    return reshape_to_spec(values.view(np.uint8) != 0 if dtype.kind == "b" else values, spec)


def write_raw(file: IO[bytes], values: Array) -> None:
    if values.dtype.kind == "O":
        raise InputError("text cannot be saved as raw bytes.", "Save it as .json, .npy or .pb.")
    from onnx import numpy_helper

    file.write(numpy_helper.from_array(values).raw_data)
