"""Save a model with its inputs and outputs as an ONNX test directory."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from qrun.analysis.verification.run import SaveCallback
from qrun.graph.ir import Graph
from qrun.onnx_io.model_copy import copy_model_files
from qrun.tensor_io.atomic_write import open_atomic_directory
from qrun.tensor_io.onnx_test_data import write_data_set


@contextlib.contextmanager
def open_test_directory_writer(path: Path, graph: Graph) -> Iterator[SaveCallback]:
    """Create an ONNX test directory for `graph` at `path`, and yield a callback that adds a data set."""
    kinds = {info.name: info.kind for info in (*graph.inputs, *graph.outputs)}
    data_set_indices = itertools.count()
    with open_atomic_directory(path) as directory:
        copy_model_files(graph.files, directory / "model.onnx")
        yield lambda inputs, outputs: write_data_set(
            directory, next(data_set_indices), inputs, outputs, kinds
        )
