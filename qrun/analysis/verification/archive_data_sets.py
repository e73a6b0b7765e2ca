"""Read data sets from `.npz` files, which hold inputs, expected outputs or both, by name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from qrun.errors import InputError
from qrun.graph.ir import Graph
from qrun.numerics.tensor_like import Array
from qrun.tensor_io.file_names import get_natural_sort_key
from qrun.tensor_io.read import list_tensors, load_entry
from qrun.tensor_io.tensor_spec import TensorFileEntry, TensorSpec

_REMEDY = "Save the model's inputs and outputs under their names, in one .npz file or in one file each."


@dataclass(frozen=True)
class DataSet:
    """The inputs of one run and its expected outputs, which are decoded on demand."""

    name: str
    inputs: list[TensorFileEntry]
    outputs: list[TensorFileEntry]


def find_archives(model_path: Path) -> list[Path]:
    """Return the `.npz` files next to `model_path`. Among several models, each has the file of its stem."""
    paths = [path for path in model_path.parent.iterdir() if not path.name.startswith(".")]
    archives = sorted(filter(is_archive, paths), key=get_natural_sort_key)
    has_other_models = any(path.suffix == ".onnx" and path.name != model_path.name for path in paths)
    return [path for path in archives if not has_other_models or path.stem == model_path.stem]


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def read_archive_data_sets(paths: Sequence[Path], graph: Graph) -> list[DataSet]:
    """Return a data set for each file with inputs and outputs. The other files are paired in order."""
    parts = [_read_archive(path, graph) for path in paths]
    input_parts = [part for part in parts if not part.outputs]
    output_parts = [part for part in parts if not part.inputs and graph.required_inputs]
    if len(input_parts) != len(output_parts):
        count = min(len(input_parts), len(output_parts))
        unpaired = (input_parts[count:] or output_parts[count:])[0]
        missing = "inputs" if unpaired.outputs else "expected outputs"
        raise InputError(f"there are no {missing} for {unpaired.name}.", _REMEDY)
    complete_parts = [part for part in parts if part.outputs and (part.inputs or not graph.required_inputs)]
    return complete_parts + [
        replace(output_part, inputs=input_part.inputs)
        for input_part, output_part in zip(input_parts, output_parts, strict=True)
    ]


def _read_archive(path: Path, graph: Graph) -> DataSet:
    entries = {entry.name: entry for entry in list_tensors(path)}
    if entries.keys() == {"inputs", "outputs"} and graph.names.isdisjoint(entries):
        # The ONNX model zoo's early layout stacks the inputs in one array, and the outputs in another.
        return DataSet(path.name, _unstack_entry(entries["inputs"]), _unstack_entry(entries["outputs"]))
    if not entries:
        raise InputError(f"{path.name} is empty.", _REMEDY)
    for name in entries:
        if name not in graph.names:
            raise InputError(f"{path.name} holds {name!r}, which is not a tensor of the model.", _REMEDY)
    input_names = {info.name for info in graph.inputs}
    output_names = {info.name for info in graph.outputs}
    return DataSet(
        path.name,
        [entry for name, entry in entries.items() if name in input_names],
        [entry for name, entry in entries.items() if name not in input_names or name in output_names],
    )


def _unstack_entry(entry: TensorFileEntry) -> list[TensorFileEntry]:
    def make_entry(index: int, value: Array) -> TensorFileEntry:
        return TensorFileEntry(entry.path, lambda spec: value, position=index)

    stacked = load_entry(entry, TensorSpec())
    return [make_entry(index, stacked[index, ...]) for index in range(len(stacked) if stacked.ndim else 0)]
