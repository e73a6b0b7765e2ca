"""Load the models of an evaluation, and settle the task, the output and the inputs that they share."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qrun.analysis.quality.task import TASK_NAMES, Task, TaskName, infer_task, select_task_output
from qrun.errors import InputError, ModelError
from qrun.graph.dtypes import is_float
from qrun.graph.ir import Graph, Node, ValueInfo
from qrun.onnx_io.load import ModelSource, load_graph
from qrun.passes.constant_folding import fold_parameter

_BATCH_STATISTICS_PREFIXES = ("DynamicQuantize", "MeanVarianceNormalization")
_TIME_AXIS_PATTERN = re.compile(r"(?i)seq|time|(num_)?frames")


@dataclass(frozen=True)
class LoadedModel:
    """`size_bytes` covers the model file and its external data."""

    name: str
    graph: Graph
    size_bytes: int


@dataclass(frozen=True)
class ModelSet:
    """The models to run: the reference first, if `has_reference`, and then the others in the order given."""

    models: Sequence[LoadedModel]
    has_reference: bool

    @property
    def primary(self) -> LoadedModel:
        """The model for whose inputs the samples are read: the reference, or one with float inputs."""
        if self.has_reference:
            return self.models[0]
        return max(self.models, key=lambda model: any(map(_is_float_input, model.graph.required_inputs)))

    def build_sample_graph(self) -> Graph:
        """Return the primary graph with a dynamic batch axis in place of a fixed batch size above 1."""
        return relax_fixed_batch(self.primary.graph)

    def select_task(self, task_name: TaskName | None, output: str | None) -> Task | None:
        """Return the task from the arguments, or else from the declared shapes. None means unknown."""
        if task_name is not None and task_name not in TASK_NAMES:
            raise InputError(f"unknown task {task_name!r}.", f"Choose {', '.join(TASK_NAMES)}.")
        graph = self.primary.graph
        if output is not None:
            for model in self.models:
                if output not in model.graph.names:
                    names = ", ".join(repr(info.name) for info in model.graph.outputs[:4])
                    raise InputError(f"{model.name} has no tensor {output!r}.", f"Name one such as {names}.")
            graph = replace(graph, outputs=(get_output_info(graph, output),))
        return infer_task(graph) if task_name is None else Task(task_name, select_output(graph, task_name))


def load_model_set(models: Sequence[ModelSource | Graph], reference: ModelSource | Graph | None) -> ModelSet:
    if not models:
        raise InputError("there is no model to evaluate.", "Pass one or more models.")
    loaded = [_load_model(source, f"models[{index}]") for index, source in enumerate(models)]
    if reference is not None:
        loaded.insert(0, _load_model(reference, "reference"))
    return ModelSet(loaded, reference is not None)


def select_output(graph: Graph, task_name: TaskName) -> str:
    if (output := select_task_output(graph, task_name)) is None:
        raise ModelError("the model has no tensor output.", "Name a tensor to measure with --output.")
    return output


def get_output_info(graph: Graph, name: str) -> ValueInfo:
    return next(
        (info for info in graph.outputs if info.name == name), ValueInfo(name, graph.dtypes.get(name))
    )


def has_batch_axis(graph: Graph) -> bool:
    """Return whether axis 0 of each input is a batch axis that takes one sample."""
    shapes = [info.shape for info in graph.required_inputs if info.shape]
    if shapes and all(len(shape) == 1 for shape in shapes):
        return False  # The only axis holds the tokens, features or audio of one sample.
    sizes = (shape[0] for shape in shapes)
    return all(
        size == 1 if isinstance(size, int) else not _TIME_AXIS_PATTERN.match(size or "") for size in sizes
    )


def find_fixed_batch_size(graph: Graph) -> int | None:
    """Return the size above 1 that axis 0 of every input and output has, or None if there is none."""
    shapes = [info.shape or () for info in (*graph.required_inputs, *graph.outputs)]
    sizes = {shape[0] if len(shape) > 1 else None for shape in shapes}
    size = sizes.pop() if len(sizes) == 1 else None
    return size if isinstance(size, int) and size > 1 else None


def has_batch_statistics(graph: Graph) -> bool:
    """Return whether a sample's result may depend on the rest of its batch, as with dynamic quantization."""
    return any(
        node.op_type.startswith(_BATCH_STATISTICS_PREFIXES)
        or node.attributes.get("training_mode")
        or (node.op_type.startswith("Reduce") and _may_reduce_batch_axis(graph, node))
        or any(map(has_batch_statistics, node.subgraphs.values()))
        for node in graph.nodes
    )


def _may_reduce_batch_axis(graph: Graph, node: Node) -> bool:
    axes = node.attributes.get("axes")
    if axes is None and len(node.inputs) > 1 and node.inputs[1]:
        axes = fold_parameter(graph, node.inputs[1])
    return axes is None or not np.size(axes) or not np.all(axes)


def relax_fixed_batch(graph: Graph) -> Graph:
    if find_fixed_batch_size(graph) is None:
        return graph
    inputs = (replace(info, shape=("batch", *(info.shape or ())[1:])) for info in graph.required_inputs)
    return replace(graph, inputs=tuple(inputs))


def _is_float_input(info: ValueInfo) -> bool:
    return info.dtype is not None and is_float(info.dtype)


def _load_model(source: ModelSource | Graph, default_name: str) -> LoadedModel:
    graph = source if isinstance(source, Graph) else load_graph(source)
    if not graph.files:
        return LoadedModel(default_name, graph, _measure_in_memory_size(source, graph))
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else str(graph.files[0])
    return LoadedModel(name, graph, sum(path.stat().st_size for path in dict.fromkeys(graph.files)))


def _measure_in_memory_size(source: object, graph: Graph) -> int:
    if hasattr(source, "ByteSize"):  # A ModelProto.
        return source.ByteSize()
    return sum(constant.nbytes for constant in graph.constants.values())
