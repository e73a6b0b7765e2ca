"""Build the smallest model that reproduces a divergence, and write it as an ONNX test directory."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto

from qrun.analysis.divergence.replay import Replay
from qrun.graph.ir import Graph, Node, ValueInfo
from qrun.graph.liveness import find_live_inputs
from qrun.kernels.quantized.internal_domains import LOWERED_LAYER_DOMAIN, WIDE_ACCUMULATOR_DOMAIN
from qrun.numerics.tensor_like import Array
from qrun.onnx_io.exporter import export_model
from qrun.passes.integer_forms import find_generating_nodes
from qrun.passes.target_arithmetic import restore_standard_domain
from qrun.runtime.plan import ExecutionOptions, Plan
from qrun.session import Session
from qrun.tensor_io.atomic_write import open_atomic_directory
from qrun.tensor_io.formats.protobuf import serialize_value
from qrun.tensor_io.onnx_test_data import write_test_directory


@dataclass(frozen=True)
class Reproducer:
    """A `model` with the device's `inputs`, qrun's outputs (`expected`) and the device's (`device`)."""

    model: ModelProto
    inputs: dict[str, Array]
    expected: dict[str, Array]
    device: dict[str, Array]

    def write(self, directory: str | os.PathLike[str]) -> None:
        """Write an ONNX test directory atomically to `directory`, which must be new or empty."""
        with open_atomic_directory(Path(directory)) as temporary_directory:
            write_test_directory(
                temporary_directory, self.model.SerializeToString(), [(self.inputs, self.expected)]
            )
            for index, (name, values) in enumerate(self.device.items()):
                (temporary_directory / f"device_output_{index}.pb").write_bytes(serialize_value(values, name))


def make_reproducer(
    replay: Replay,
    subgraph: Sequence[Node],
    tensor: str,
    device: Array,
    values: Mapping[str, Array],
) -> Reproducer:
    """Build a reproducer from `subgraph`, which produces `tensor`.

    The tensors that it consumes from the rest of the model become inputs or initializers.
    """
    nodes = [node for node in subgraph if not replay.varying_names.isdisjoint(node.outputs)] or subgraph[-1:]
    last_node = nodes[-1]
    expected_output = values[tensor]

    def build_reproducer(model_nodes: Sequence[Node]) -> Reproducer:
        live_inputs = find_live_inputs(model_nodes)
        live_values = Plan(replay.graph, values, live_inputs, ExecutionOptions("numpy")).run(values)
        inputs = {name: live_values[name] for name in live_inputs if name in replay.varying_names}
        constants = {name: live_values[name] for name in live_inputs if name not in inputs}
        input_infos = tuple(ValueInfo(name, value.dtype, value.shape) for name, value in inputs.items())
        output = ValueInfo(tensor, expected_output.dtype, expected_output.shape)
        model = export_model(Graph(tuple(model_nodes), input_infos, (output,), constants))
        outputs = Session(model, "numpy", arithmetic=replay.arithmetic).run(inputs)
        return Reproducer(model=model, inputs=inputs, expected=outputs, device={tensor: device})

    # A single integer operator replaces its QDQ group, unless its accumulator wraps and the group's does not.
    # Several such operators could need opsets that conflict with those of the original nodes.
    if len(nodes) == 1 and last_node.domain != LOWERED_LAYER_DOMAIN and "wide" not in last_node.attributes:
        single_node_reproducer = build_reproducer([restore_standard_domain(last_node)])
        if last_node.domain != WIDE_ACCUMULATOR_DOMAIN or np.array_equal(
            single_node_reproducer.expected[tensor], expected_output
        ):
            return single_node_reproducer
    original_graph = replay.original_graph
    helpers = [
        helper for node in nodes for helper in find_generating_nodes(replay.graph, node, original_graph)
    ]
    return build_reproducer(
        original_graph.find_required_nodes([tensor], find_live_inputs([*helpers, *nodes]))
    )
