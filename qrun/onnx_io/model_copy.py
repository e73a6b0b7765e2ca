"""Copy a model file with its external data, without loading the weights."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from onnx import TensorProto

from qrun.errors import ModelError
from qrun.onnx_io.external_data import resolve_data_path
from qrun.onnx_io.load import walk_tensors
from qrun.onnx_io.model_file import open_model, parse_model
from qrun.onnx_io.wire_format import MODEL_FILE_LOCATION


def copy_model_files(files: Sequence[Path], destination: Path) -> None:
    """Copy the model of `Graph.files` to `destination`, and its data files to the same relative paths."""
    model_path, *data_paths = files
    shutil.copyfile(model_path, destination)
    for location in _list_data_locations(model_path) if data_paths else ():
        source = resolve_data_path(model_path, location)  # It rejects paths outside the model's directory.
        target = destination.parent / os.path.normpath(PureWindowsPath(location).as_posix())
        if target == destination:
            raise ModelError(
                f"the model's external data file is named {location!r}, as its copy must be.",
                "Save the model again with another name for its data file.",
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)


def _list_data_locations(model_path: Path) -> set[str]:
    with open_model(model_path) as file:
        model = parse_model(file)
    return {
        os.fsdecode(entry.value)
        for tensor in walk_tensors(model)
        if tensor.data_location == TensorProto.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location"
    } - {MODEL_FILE_LOCATION}
