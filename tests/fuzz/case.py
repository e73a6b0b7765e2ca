"""A test case: a graph, the feeds of each run, and the session options."""

from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper

from tests.fuzz.tensors import QONNX_DOMAIN, make_value_info


@dataclass(frozen=True, kw_only=True)
class Case:
    """`feed_sets` holds the feeds of each run, and `layouts` the memory layout of each of those feeds.

    `outputs` are the graph's outputs. A run also requests `intermediates`, which may repeat a name.
    """

    nodes: list
    initializers: list
    outputs: list
    intermediates: list
    feed_sets: list
    layouts: list
    options: dict
    isa: str
    force_parallel: bool = False  # Wake the worker threads for regions of any size.
    concurrent_callers: bool = False  # Also run one session from two threads at once.

    def build_model(self):
        return build_model(self.nodes, self.initializers, self.feed_sets[0], self.outputs)


def build_model(nodes, initializers, feeds, output_names):
    inputs = [make_value_info(name, value.dtype, [None] * value.ndim) for name, value in feeds.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in output_names]
    graph = helper.make_graph(nodes, "fuzz", inputs, outputs, initializers)
    has_2bit_types = any(x.data_type in (onnx.TensorProto.INT2, onnx.TensorProto.UINT2) for x in initializers)
    versions = {"": 25 if has_2bit_types else 21, "com.microsoft": 1, QONNX_DOMAIN: 1}
    opsets = [helper.make_opsetid(*item) for item in versions.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=13 if has_2bit_types else 10)


def list_consumed_names(node):
    """Return the inputs of `node` and of the nodes in its subgraphs."""
    names = [name for name in node.input if name]
    for attribute in node.attribute:
        names += [name for inner in attribute.g.node for name in list_consumed_names(inner)]
    return names


def prune_case(case):
    """Drop the nodes, initializers, feeds and intermediates that `case.outputs` does not need."""
    needed = {*case.outputs}
    nodes = []
    for node in reversed(case.nodes):
        if needed.intersection(node.output) - case.feed_sets[0].keys():
            nodes.insert(0, node)
            needed.update(list_consumed_names(node))
    produced = {name for node in nodes for name in node.output}
    input_names = needed - produced
    return replace(
        case,
        nodes=nodes,
        initializers=[tensor for tensor in case.initializers if tensor.name in needed],
        feed_sets=[{name: x for name, x in feeds.items() if name in input_names} for feeds in case.feed_sets],
        intermediates=[name for name in case.intermediates if name in produced | input_names],
    )


def save_case(case, directory, description):
    """Write model.onnx, feeds_N.npz for each run, and summary.txt to `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    model = case.build_model()
    onnx.save(model, directory / "model.onnx")
    settings = ("options", "isa", "intermediates", "force_parallel", "concurrent_callers")
    lines = [description, " ".join(f"{name}={getattr(case, name)!r}" for name in settings)]
    for run_index, (feeds, layouts) in enumerate(zip(case.feed_sets, case.layouts, strict=True)):
        np.savez(directory / f"feeds_{run_index}.npz", **feeds)
        lines.append(" ".join(f"{name}{list(x.shape)}:{layouts.get(name, 'c')}" for name, x in feeds.items()))
    lines += [
        line[:400] for line in onnx.printer.to_text(model.graph).replace("}, ", "},\n    ").splitlines()
    ]
    (directory / "summary.txt").write_text("\n".join(lines) + "\n")
