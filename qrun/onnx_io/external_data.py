"""Read the bytes of tensors that are stored outside the ModelProto."""

import os
import re
from collections.abc import Sequence
from io import BufferedReader
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from qrun.errors import ModelError
from qrun.onnx_io.model_file import GIT_LFS_POINTER
from qrun.onnx_io.snapshot import ChangeDetector, FileRange, get_snapshot_size, map_snapshot, read_snapshot
from qrun.onnx_io.wire_format import MODEL_FILE_LOCATION

if TYPE_CHECKING:
    from onnx import TensorProto

_SAVE_REMEDY = "Save the model again with onnx.save(..., save_as_external_data=True)."

_MAX_MAPPED_FILES = 32  # A mapping keeps its file open, and some exporters write a file for every tensor.
_MIN_MAPPED_BYTES = 32 << 20  # A smaller file saves too little memory to justify a temporary copy.
_MAX_LFS_POINTER_BYTES = 1024  # The Git LFS specification requires a pointer to be smaller than this.


class ExternalData:
    """Reads the external data of one model. `model_file` is None for an in-memory ModelProto.

    `weight_ranges` are the parts of the model file that hold large weights. `files` lists the model file,
    followed by each data file that has been read, and `data_by_location` has the content that has been read.
    `tensor_count` counts the tensors that have been read from it.
    """

    def __init__(
        self, model_file: BufferedReader | None, weight_ranges: Sequence[FileRange], detector: ChangeDetector
    ) -> None:
        self._model_file = model_file
        self._weight_ranges = weight_ranges
        self._detector = detector
        self._mapped_count = 0
        self.tensor_count = 0
        self.files = [] if model_file is None else [Path(model_file.name)]
        self.data_by_location: dict[str, memoryview] = {}

    def read_tensor_bytes(self, tensor: TensorProto, label: str, default_length: int) -> memoryview:
        """Return the bytes that `tensor` refers to. `label` names the tensor in errors.

        `default_length` applies if the reference has no length.
        """
        if self._model_file is None:
            raise ModelError(
                f"{label} is stored as external data, and a ModelProto does not record its directory.",
                "Pass the model's path, or let onnx.load read the external data.",
            )
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = os.fsdecode(entries.get("location", ""))
        try:
            offset = int(entries.get("offset") or 0)
            length = int(entries.get("length") or 0) or default_length
        except ValueError:
            offset = length = -1
        if not location or offset < 0 or length < 0:
            raise ModelError(f"{label} has an invalid reference to external data: {entries}.", _SAVE_REMEDY)
        data = self.read_location(location)
        if offset + length > len(data):
            raise ModelError(
                f"the external data file {location!r} is too short: it has {len(data):,} bytes, "
                f"but {label} ends at byte {offset + length:,}.",
                "Download or copy it again, from the same export as the model.",
            )
        self.tensor_count += 1
        return data[offset : offset + length]

    def read_location(self, location: str) -> memoryview:
        """Return the content of the data file `location`, or the weights of the model file."""
        assert self._model_file is not None
        if location not in self.data_by_location:
            if location == MODEL_FILE_LOCATION:
                data = self._make_snapshot(self._model_file, self._weight_ranges)
            else:
                data = self._read_data_file(resolve_data_path(self.files[0], location))
            self.data_by_location[location] = data
        return self.data_by_location[location]

    def _make_snapshot(self, file: BufferedReader, ranges: Sequence[FileRange]) -> memoryview:
        should_map = get_snapshot_size(ranges) >= _MIN_MAPPED_BYTES and self._mapped_count < _MAX_MAPPED_FILES
        if should_map and (data := map_snapshot(file, ranges)) is not None:
            self._mapped_count += 1
            return data
        return read_snapshot(file, ranges)

    def _read_data_file(self, path: Path) -> memoryview:
        self.files.append(path)
        self._detector.watch_file(path)
        with path.open("rb") as file:
            data = self._make_snapshot(file, [FileRange(0, os.fstat(file.fileno()).st_size, 0)])
        if len(data) < _MAX_LFS_POINTER_BYTES and re.match(GIT_LFS_POINTER, data):
            raise ModelError(
                f"the external data file {str(path)!r} is a Git LFS pointer.",
                "Run `git lfs pull` to fetch it.",
            )
        return data


def resolve_data_path(model_path: Path, location: str) -> Path:
    """Return the resolved path of the data file `location`.

    Raises ModelError for a path outside the model's directory or Hugging Face cache, so that a model cannot
    read the user's other files.
    """
    outside_error = ModelError(
        f"the external data path {location!r} leads outside the model's directory.",
        f"Keep the data in that directory, under a relative path. {_SAVE_REMEDY}",
    )
    windows_path = PureWindowsPath(location)  # Accepts backslashes, which Windows exporters write.
    relative_path = Path(os.path.normpath(windows_path.as_posix()))
    if windows_path.anchor or relative_path.parts[:1] == ("..",) or "\0" in location:
        raise outside_error
    directories = (model_path.parent.resolve(), model_path.resolve().parent)
    data_path = next(
        (directory / relative_path for directory in directories if (directory / relative_path).is_file()),
        None,
    )
    if data_path is None:
        raise ModelError(
            f"the external data file {location!r} is missing from {str(model_path.parent)!r}.",
            "Copy it next to the model, under that name: it holds the weights.",
        )
    data_path = data_path.resolve()
    if not any(
        data_path.is_relative_to(root) for root in (*directories, *_get_hub_blob_directories(directories[0]))
    ):
        raise outside_error
    return data_path


def _get_hub_blob_directories(directory: Path) -> list[Path]:
    """Return the blob directories that symbolic links in the Hugging Face snapshot `directory` may point to.

    These are the repository's own and the one that the entire cache shares.
    """
    repositories = [parent.parent for parent in directory.parents if parent.name == "snapshots"]
    return [root / "blobs" for repository in repositories for root in (repository, repository.parent)]
