"""Open and parse a model file, and identify its format if it is not an ONNX model."""

import contextlib
import re
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING

from qrun.errors import ModelError
from qrun.onnx_io.snapshot import FileBytes
from qrun.onnx_io.wire_format import StrippedModel, TruncatedError, WireError, strip_weights

if TYPE_CHECKING:
    from onnx import ModelProto

GIT_LFS_POINTER = rb"version https://(git-lfs|hawser)\."
_DOWNLOAD_REMEDY = "Download or copy it again."
_HEADER_BYTES = 512  # Covers every signature below. The last one is tar's, at offset 257.
# The signature, description and suggested fix for each format that users may pass in place of a model.
_OTHER_FORMATS = (
    (GIT_LFS_POINTER, "a Git LFS pointer", "Run `git lfs pull` to fetch the model itself."),
    (
        rb"(?is)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|\?xml)",
        "an HTML or XML web page",
        "Download the model again, from a link to the raw file.",
    ),
    (rb"(?s)....TFL3", "a TensorFlow Lite (LiteRT) model", "Convert it to ONNX, for example with tf2onnx."),
    (rb"(?s)....ORTM", "in ONNX Runtime's own .ort format", "Give the .onnx file that it was made from."),
    (
        rb"PK\x03\x04",
        "a zip archive, such as a PyTorch checkpoint or an .npz file",
        "Unpack the .onnx file in it, or export the network with torch.onnx.export.",
    ),
    (
        rb"\x80[\x02-\x05]",
        "a Python pickle, such as a PyTorch checkpoint",
        "Export it with torch.onnx.export.",
    ),
    (rb"(?s)\x1f\x8b|\xfd7zXZ|BZh|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar", "an archive", "Unpack it first."),
    (rb"GGUF", "a GGUF file", "Export the original network to ONNX."),
    (rb"\x89HDF", "an HDF5 file, such as a Keras model", "Convert it to ONNX, for example with tf2onnx."),
    (rb'(?s).{4}\0{4}\{"', "a safetensors file", "It holds only tensors. Export the network to ONNX."),
    (rb"\x93NUMPY", "a NumPy array", "Name the model first, and pass tensors with --inputs."),
    (rb"\x89PNG|\xff\xd8\xff", "an image", "Name the model first, and pass images with --inputs."),
    (
        rb"(\xef\xbb\xbf)?[\t\n\r -~]+\Z",
        "a text file",
        "Give the model in binary form, as onnx.save writes it.",
    ),
)


@contextlib.contextmanager
def open_model(path: Path) -> Iterator[BufferedReader]:
    """Yield `path` opened for reading. An OSError, also within the block, becomes a ModelError."""
    try:
        if path.is_dir():
            model_paths = sorted(path.glob("*.onnx"))
            example = f", such as {str(model_paths[0])!r}" if model_paths else ""
            raise ModelError(f"{str(path)!r} is a directory.", f"Name an .onnx file{example}.")
        if not path.exists():
            raise ModelError(f"the model {str(path)!r} does not exist.", "Check the path.")
        if not path.is_file():
            raise ModelError(f"{str(path)!r} is not a regular file.", "Save the model to a file first.")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise ModelError(
            f"cannot read {str(error.filename or path)!r}: {error.strerror}.",
            "Check the path, the permissions and the free memory.",
        ) from None


def scan_model(file: BufferedReader) -> StrippedModel:
    """Return the serialized model in `file` without its large weights, and the ranges that hold those."""
    data = FileBytes(file)
    if len(data) == 0:
        raise ModelError(f"{str(file.name)!r} is empty (0 bytes).", _DOWNLOAD_REMEDY)
    try:
        return strip_weights(data)
    except WireError as error:
        raise _make_format_error(file, error) from None


def parse_model(file: BufferedReader, stripped: StrippedModel | None = None) -> ModelProto:
    """Return the model in `file` without its large weights. `stripped` is `scan_model(file)`, if known."""
    from google.protobuf.message import DecodeError
    from onnx import ModelProto

    try:
        try:
            model = ModelProto.FromString((stripped or scan_model(file)).structure)
        except DecodeError:
            # protobuf does not name excessive nesting. A scan of every field raises ModelError for it.
            strip_weights(FileBytes(file), min_field_bytes=0)
            raise
    except (WireError, DecodeError) as error:
        raise _make_format_error(file, error) from None
    if not model.HasField("graph"):
        raise _make_format_error(file, None)
    return model


def _make_format_error(file: BufferedReader, error: Exception | None) -> ModelError:
    """Return the error for a file that is not a model. `error` is None if it parsed but has no graph."""
    name = repr(str(file.name))
    data = FileBytes(file)
    header = data[:_HEADER_BYTES]
    for pattern, description, remedy in _OTHER_FORMATS:
        if re.match(pattern, header):
            return ModelError(f"{name} is not an ONNX model: it is {description}.", remedy)
    if isinstance(error, TruncatedError) and header.startswith(b"\x08"):  # Writers put ir_version first.
        return ModelError(
            f"{name} is truncated: it has {len(data):,} bytes of at least {error.args[0]:,}.",
            _DOWNLOAD_REMEDY,
        )
    reason = "it holds no graph" if error is None else "it does not parse as one"
    return ModelError(
        f"{name} is corrupt, or not an ONNX model: {reason}.",
        "Check that it is the .onnx file, and download or export it again.",
    )
